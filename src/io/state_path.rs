//! A pipeline's checkpoints, in a folder or in GCS.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::destination::Destination;
use crate::beam::{BoxError, CheckpointStore};
use crate::store::fenced::Fenced;
use crate::store::{Store, versioned};

const HEAD: &str = "pipeline.json";
const FENCED: &str = "a later run has taken over its state, so this one stops; nothing is lost";

/// Keeps a pipeline's checkpoints in a folder or under `gs://bucket/prefix`, which no other
/// pipeline may use. As with a migration, each start fences the run before it.
///
/// ```
/// # use spanferry::{beam::*, job::io::*};
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path().to_str().unwrap();
/// for expected in [vec![7], vec![]] {
///     let pipeline = Pipeline::new();
///     let numbers = pipeline.apply("numbers", Create::of([7])).apply("collect", Collect);
///     pipeline.run(&RunOptions::default().checkpoints(StatePath::new(folder)))?;
///     assert_eq!(numbers.take(), expected);
/// }
/// # Ok::<(), BoxError>(())
/// ```
pub struct StatePath {
    folder: Destination,
    claimed: Mutex<Option<(Fenced, u64)>>,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    generation: u64,
    head: Option<serde_json::Value>,
}

impl StatePath {
    /// It opens nothing until the pipeline runs.
    pub fn new(location: &str) -> Self {
        Self { folder: Destination::new(location.to_owned()), claimed: Mutex::default() }
    }

    async fn segments(&self) -> Result<Store, BoxError> {
        Ok(self.folder.store().await?.child("segments"))
    }
}

#[async_trait]
impl CheckpointStore for StatePath {
    fn location(&self) -> String {
        self.folder.location.clone()
    }

    async fn head(&self) -> Result<Option<serde_json::Value>, BoxError> {
        let stored = versioned::read::<Stored>(self.folder.store().await?, HEAD).await?;
        Ok(stored.and_then(|(stored, _)| stored.head))
    }

    async fn claim(&self) -> Result<u64, BoxError> {
        let (store, admit) =
            (self.folder.store().await?, |it: Option<Stored>| Ok(it.unwrap_or_default()));
        let (fenced, stored) = Fenced::claim(store, HEAD, admit, |it| &mut it.generation).await?;
        *self.claimed.lock().await = Some((fenced, stored.generation));
        Ok(stored.generation)
    }

    async fn commit(&self, generation: u64, head: serde_json::Value) -> Result<(), BoxError> {
        let mut claimed = self.claimed.lock().await;
        // Runs that were given the same options share this store.
        let own = claimed.as_mut().filter(|(_, latest)| *latest == generation);
        let (fenced, _) = own.ok_or(FENCED)?;
        let is_saved = fenced.save(&Stored { generation, head: Some(head) }).await?;
        if is_saved { Ok(()) } else { Err(FENCED.into()) }
    }

    async fn write(&self, name: &str, bytes: Vec<u8>) -> Result<(), BoxError> {
        Ok(self.segments().await?.write(name, bytes.into()).await?)
    }

    async fn read(&self, name: &str) -> Result<Option<Vec<u8>>, BoxError> {
        Ok(self.segments().await?.read(name).await?.map(|(bytes, _)| bytes.into()))
    }

    async fn list(&self) -> Result<Vec<String>, BoxError> {
        Ok(self.segments().await?.list("").await?.into_iter().map(|it| it.name).collect())
    }

    async fn delete(&self, name: &str) -> Result<(), BoxError> {
        Ok(self.segments().await?.delete(name).await?)
    }
}
