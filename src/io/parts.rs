//! The files of one writer. With checkpoints each is staged under a hidden name, and takes its own
//! once a checkpoint covers it.
//!
//! An owner file beside the staged ones holds the folder's mark, which is raised after a checkpoint
//! commits and before any of its files is published. So it is the checkpoint's, or the one before
//! while all of that checkpoint's files are still staged. Anything else is refused.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::destination::Destination;
use crate::beam::{BoxError, Mark, Publisher, Source, SourceOutput};
use crate::store::{Generation, Store, StoreError, versioned};

const PREFIX: &str = "part-";
const STAGED: &str = ".staged";
const RENAMES_AT_ONCE: usize = 8;

/// With a generation, a name that no other run gives a file.
pub fn name(
    time: u64,
    worker: usize,
    number: u64,
    generation: Option<u64>,
    extension: &str,
) -> String {
    let run = generation.map(|generation| format!("-g{generation}")).unwrap_or_default();
    format!("{PREFIX}{time:020}-{worker}-{number}{run}.{extension}")
}

/// Without checkpoints, another writer to the folder may have given its file the same name.
pub async fn write(store: &Store, name: &str, stages: bool, bytes: Bytes) -> Result<(), BoxError> {
    if stages {
        return Ok(store.write(&staged(name), bytes).await?);
    }
    match store.swap(name, bytes, None).await {
        Err(StoreError::Conflict { location }) => {
            Err(format!("{location} is another writer's; give each a folder of its own").into())
        }
        written => Ok(written.map(drop)?),
    }
}

/// It has another extension, so that no pattern for the finished files matches it.
fn staged(name: &str) -> String {
    format!("{STAGED}/{name}.tmp")
}

async fn refuse_old(store: &Store) -> Result<(), BoxError> {
    let Some(old) = store.list(PREFIX).await?.into_iter().next() else { return Ok(()) };
    let remedy = "remove its parts, or write to another folder";
    Err(format!("{} is from an earlier run; {remedy}", store.location(&old.name)).into())
}

/// Fails if the folder has parts. With checkpoints, that is for [`Parts`] to judge.
pub struct NoOldParts(pub Arc<Destination>);

impl Source for NoOldParts {
    type Item = ();

    async fn run(self, out: SourceOutput<()>) -> Result<(), BoxError> {
        match out.checkpoint_context() {
            None => refuse_old(self.0.store().await?).await,
            Some(_) => Ok(()),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Owner {
    state: String,
    step: String,
    mark: u64,
}

pub struct Parts {
    pub folder: Arc<Destination>,
    pub extension: &'static str,
}

impl Parts {
    fn owner_name(&self) -> String {
        format!("{STAGED}/{}.owner", self.extension)
    }

    fn behind(&self) -> BoxError {
        format!(
            "{} lacks output that the checkpoint counts on: it is another folder, or was emptied, \
             restored, or copied without its {STAGED}/. Use the first, or start anew with another \
             state path and folder",
            self.folder.location
        )
        .into()
    }

    /// The folder's mark, which is none only while nothing is published. It is not beyond `mark`.
    async fn reached(&self, mark: Mark<'_>) -> Result<Option<(u64, Generation)>, BoxError> {
        let (store, folder) = (self.folder.store().await?, &self.folder.location);
        let Some((owner, stored)) = versioned::read::<Owner>(store, &self.owner_name()).await?
        else {
            return if mark.number == 0 { Ok(None) } else { Err(self.behind()) };
        };
        let refusal = if owner.state != mark.state {
            format!(
                "{folder} is from an earlier run with another state, or from another pipeline; \
                 remove it with its {STAGED}/, or write to another folder"
            )
        } else if owner.step != mark.step {
            format!("step `{}` writes to {folder}; give each a folder of its own", owner.step)
        } else if owner.mark > mark.number {
            format!(
                "{folder} is ahead of the checkpoint. Unless a later run has taken over, the state \
                 was restored; use the latest, or start anew with another state path and folder"
            )
        } else {
            return Ok(Some((owner.mark, stored)));
        };
        Err(refusal.into())
    }

    async fn list_staged(&self) -> Result<HashSet<String>, BoxError> {
        let staged = self.folder.store().await?.list(&format!("{STAGED}/")).await?;
        Ok(staged.into_iter().map(|object| object.name).collect())
    }

    /// A staged name of the mark's that is not there.
    async fn missing(&self, mark: Mark<'_>) -> Result<Option<String>, BoxError> {
        let found = self.list_staged().await?;
        Ok(mark.tokens.iter().map(|name| staged(name)).find(|name| !found.contains(name)))
    }

    fn generation_of(&self, staged: &str) -> Option<u64> {
        staged.strip_suffix(&format!(".{}.tmp", self.extension))?.rsplit_once("-g")?.1.parse().ok()
    }
}

#[async_trait]
impl Publisher for Parts {
    fn kind(&self) -> String {
        format!("output to .{} files", self.extension)
    }

    async fn admit(&self, mark: Mark<'_>) -> Result<(), BoxError> {
        // Before the mark is read, since a running pipeline raises that and then takes the files.
        let is_staged = !mark.tokens.is_empty() && self.missing(mark).await?.is_none();
        match self.reached(mark).await? {
            None => refuse_old(self.folder.store().await?).await,
            Some((reached, _)) if reached + u64::from(is_staged) >= mark.number => Ok(()),
            Some(_) => Err(self.behind()),
        }
    }

    async fn recover(&self, mark: Mark<'_>, generation: u64) -> Result<(), BoxError> {
        self.publish(mark).await?;
        for name in self.list_staged().await? {
            if self.generation_of(&name).is_some_and(|its| its < generation) {
                self.folder.store().await?.delete(&name).await?;
            }
        }
        Ok(())
    }

    async fn prepare(&self, mark: Mark<'_>) -> Result<(), BoxError> {
        self.reached(mark).await?;
        let Some(missing) = self.missing(mark).await? else { return Ok(()) };
        Err(format!(
            "{} was written, but process 0 does not find it. Either a later run has taken over, or \
             the folder must be in GCS or on a disk that all processes share",
            self.folder.store().await?.location(&missing)
        )
        .into())
    }

    async fn publish(&self, mark: Mark<'_>) -> Result<(), BoxError> {
        let store = self.folder.store().await?;
        let owner = Owner { state: mark.state.into(), step: mark.step.into(), mark: mark.number };
        loop {
            let (reached, stored) = self.reached(mark).await?.unzip();
            if reached == Some(mark.number) {
                break;
            }
            match store.swap(&self.owner_name(), versioned::encode(&owner), stored).await {
                Err(StoreError::Conflict { .. }) => {}
                swapped => break swapped.map(drop)?,
            }
        }
        let renames = Vec::from_iter(mark.tokens.iter().map(|it| store.rename(staged(it), it)));
        Ok(futures::stream::iter(renames).buffer_unordered(RENAMES_AT_ONCE).try_collect().await?)
    }
}
