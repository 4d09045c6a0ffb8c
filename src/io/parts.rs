//! The files of one writer. With checkpoints each is staged under a hidden name, and takes its own
//! once a checkpoint covers it.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};

use super::write_files::Destination;
use crate::beam::{BoxError, Publisher, Resumption, Source, SourceOutput};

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

/// It has another extension, so that no pattern for the finished files matches it.
pub fn staged(name: &str) -> String {
    format!("{STAGED}/{name}.tmp")
}

fn generation_of(staged: &str) -> Option<u64> {
    staged.rsplit_once("-g")?.1.split('.').next()?.parse().ok()
}

pub struct Parts(pub Arc<Destination>);

impl Parts {
    async fn refuse_old(&self) -> Result<(), BoxError> {
        let store = self.0.store().await?;
        let Some(old) = store.list(PREFIX).await?.into_iter().next() else { return Ok(()) };
        let remedy = "remove its parts, or write to another folder";
        Err(format!("{} is from an earlier run; {remedy}", store.location(&old.name)).into())
    }

    async fn list_staged(&self) -> Result<HashSet<String>, BoxError> {
        let staged = self.0.store().await?.list(&format!("{STAGED}/")).await?;
        Ok(staged.into_iter().map(|object| object.name).collect())
    }
}

/// Without checkpoints, it fails if the folder has parts.
impl Source for Parts {
    type Item = ();

    const RESUMPTION: Resumption = Resumption::Afresh;

    async fn run(self, out: SourceOutput<()>) -> Result<(), BoxError> {
        if out.has_checkpoints() { Ok(()) } else { self.refuse_old().await }
    }
}

#[async_trait]
impl Publisher for Parts {
    fn place(&self) -> String {
        self.0.location.trim_end_matches('/').to_owned()
    }

    async fn check(&self, names: &[String]) -> Result<(), BoxError> {
        let found = self.list_staged().await?;
        let Some(missing) = names.iter().map(|name| staged(name)).find(|it| !found.contains(it))
        else {
            return Ok(());
        };
        Err(format!(
            "{} was written, but process 0 does not find it. Either a later run has taken over, or \
             the folder must be in GCS or on a disk that all processes share",
            self.0.store().await?.location(&missing)
        )
        .into())
    }

    async fn publish(&self, names: &[String]) -> Result<(), BoxError> {
        let store = self.0.store().await?;
        let renames = Vec::from_iter(names.iter().map(|name| store.rename(staged(name), name)));
        Ok(futures::stream::iter(renames).buffer_unordered(RENAMES_AT_ONCE).try_collect().await?)
    }

    async fn recover(&self, generation: u64, is_new: bool) -> Result<(), BoxError> {
        if is_new {
            self.refuse_old().await?;
        }
        for name in self.list_staged().await? {
            if generation_of(&name).is_some_and(|its| its < generation) {
                self.0.store().await?.delete(&name).await?;
            }
        }
        Ok(())
    }
}
