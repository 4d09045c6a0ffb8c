//! Writes each worker's letters and audit lines of an epoch to their folders.

use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::beam::{AsyncDoFn, BoxError, Epoch, Output, WorkerContext};
use crate::dead_letter::{Folder, Letter, LetterFile, Owner, Stamp, Tally};
use crate::model::Tag;
use crate::sink::guarded::committer::Success;

const WRITES_AT_ONCE: usize = 8;
/// A replay reads a file whole, so none holds more than this.
const LARGEST_FILE: usize = 16 << 20;

/// A letter file that is durable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filed {
    pub file: LetterFile,
    pub letters: Tally,
}

/// Where a worker's files go, and under which names.
#[derive(Clone)]
pub struct Filer {
    folder: Folder,
    /// Process 0 tells every process, once it has claimed the checkpoint.
    owner: watch::Receiver<Option<Arc<Owner>>>,
    worker: usize,
}

impl Filer {
    pub fn new(folder: Folder, owner: watch::Receiver<Option<Arc<Owner>>>) -> Self {
        Self { folder, owner, worker: 0 }
    }

    async fn stamp(&mut self, epoch: u64) -> Result<Stamp, BoxError> {
        let owner = self.owner.wait_for(Option::is_some).await?.as_deref().cloned();
        Ok(Stamp { owner: owner.unwrap_or_default(), epoch })
    }
}

/// Files letters under their tags.
#[derive(Clone)]
pub struct FileLetters(pub Filer);

impl AsyncDoFn for FileLetters {
    type Input = Epoch<Letter>;
    type Outputs = Output<Filed>;

    fn setup(&mut self, worker: &WorkerContext) -> Result<(), BoxError> {
        self.0.worker = worker.index();
        Ok(())
    }

    fn concurrency(&self) -> usize {
        WRITES_AT_ONCE
    }

    fn process(
        &mut self,
        epoch: Epoch<Letter>,
    ) -> BoxFuture<'static, Result<Output<Filed>, BoxError>> {
        let mut filer = self.0.clone();
        async move {
            let (stamp, mut filed) = (filer.stamp(epoch.time).await?, Vec::new());
            for (tag, letters) in files(&epoch.elements) {
                let part = format!("w{}n{}", filer.worker, filed.len());
                let file = filer.folder.write(&stamp, &part, tag, &letters).await?;
                filed.push(Filed { file, letters: letters.into_iter().collect() });
            }
            Ok(filed.into_iter().collect())
        }
        .boxed()
    }
}

fn files(letters: &[Letter]) -> Vec<(Tag, Vec<&Letter>)> {
    let mut files: Vec<(Tag, Vec<&Letter>)> = Vec::new();
    for tag in Tag::ALL {
        let mut weight = LARGEST_FILE;
        for letter in letters.iter().filter(|letter| letter.tag == tag) {
            match files.last_mut().filter(|_| weight < LARGEST_FILE) {
                Some((_, file)) => file.push(letter),
                None => {
                    files.push((tag, vec![letter]));
                    weight = 0;
                }
            }
            weight += letter.weight();
        }
    }
    files
}

/// Files a line for each commit under `success/`.
#[derive(Clone)]
pub struct FileAudit(pub Filer);

impl AsyncDoFn for FileAudit {
    type Input = Epoch<Success>;
    type Outputs = Output<Filed>;

    fn setup(&mut self, worker: &WorkerContext) -> Result<(), BoxError> {
        self.0.worker = worker.index();
        Ok(())
    }

    fn concurrency(&self) -> usize {
        WRITES_AT_ONCE
    }

    /// It gives nothing, but its epoch is not reported until the lines are durable.
    fn process(
        &mut self,
        epoch: Epoch<Success>,
    ) -> BoxFuture<'static, Result<Output<Filed>, BoxError>> {
        let mut filer = self.0.clone();
        async move {
            let lines: String = epoch.elements.iter().filter_map(audit_line).collect();
            if !lines.is_empty() {
                let stamp = filer.stamp(epoch.time).await?;
                filer
                    .folder
                    .write_lines(&stamp, &format!("w{}", filer.worker), "success", lines.into())
                    .await?;
            }
            Ok(Output::default())
        }
        .boxed()
    }
}

fn audit_line(success: &Success) -> Option<String> {
    let (at, _) = success.commit?;
    let tables = &success.tables;
    let line = serde_json::json!({"commit_timestamp": at.to_string(), "rows": success.rows, "tables": tables, "format": 1});
    Some(format!("{line}\n"))
}
