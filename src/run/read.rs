//! The first steps: a slice's work becomes batches of changes.

use std::sync::{Arc, Mutex};

use futures::future::{BoxFuture, FutureExt};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::beam::{self, AsyncDoFn, BoxError, DoFn};
use crate::dead_letter::{Letter, Tally};
use crate::format::{Chunk, Decoder, flat};
use crate::model::{Batch, Reason, Refusal, Tag, VersionKind};
use crate::schema::cache::SchemaCache;
use crate::source::{Fetcher, Run, Work};

/// Fetches wait for their source's own limit on connections, not for this.
const FETCHES_AT_ONCE: usize = 64;

/// A share of an epoch, for any worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Task {
    Source(Work),
    /// Letters to send through the job again.
    Replay(Vec<Letter>),
}

/// A task, and how often the job has asked so far that the target's schema be read again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub task: Task,
    pub reloads: u64,
}

beam::outputs! {
    pub struct FetchOutputs => Fetches {
        tasks: Task,
        /// Each with the worker that is to decode it.
        chunks: (usize, Chunk),
        notes: Vec<u8>,
    }
}

/// Does what a task needs from the network: a part of the source, or the target's new schema.
#[derive(Clone)]
pub struct Fetch {
    fetcher: Option<Arc<dyn Fetcher>>,
    catalog: Option<Arc<SchemaCache>>,
    /// The highest count of reloads, and when this process first heard of it. The workers share it,
    /// or each would wait for a read of its own.
    reloaded: Arc<Mutex<Option<(u64, Instant)>>>,
}

impl Fetch {
    pub fn new(fetcher: Option<Arc<dyn Fetcher>>, catalog: Option<Arc<SchemaCache>>) -> Self {
        Self { fetcher, catalog, reloaded: Arc::default() }
    }
}

impl AsyncDoFn for Fetch {
    type Input = Assignment;
    type Outputs = FetchOutputs;

    fn concurrency(&self) -> usize {
        FETCHES_AT_ONCE
    }

    fn process(&mut self, work: Assignment) -> BoxFuture<'static, Result<FetchOutputs, BoxError>> {
        let Assignment { task, reloads } = work;
        let (fetcher, catalog) = (self.fetcher.clone(), self.catalog.clone());
        let mut newest = beam::lock(&self.reloaded);
        if reloads > newest.map_or(0, |(known, _)| known) {
            *newest = Some((reloads, Instant::now()));
        }
        let reloaded = *newest;
        async move {
            if let Some((catalog, (_, since))) = catalog.zip(reloaded) {
                catalog.read_after(since).await?;
            }
            let mut out = FetchOutputs::default();
            if let Task::Source(Work::Fetch(wanted) | Work::FetchOn { task: wanted, .. }) = &task {
                let fetched =
                    fetcher.ok_or("this source has nothing to fetch with")?.fetch(wanted).await?;
                out.tasks.extend(fetched.batches.into_iter().map(Work::Changes).map(Task::Source));
                out.tasks.extend(fetched.whole.into_iter().map(Work::Whole).map(Task::Source));
                out.chunks.extend(fetched.chunks);
                out.notes.emit(fetched.note);
            } else {
                out.tasks.emit(task);
            }
            Ok(out)
        }
        .boxed()
    }
}

beam::outputs! {
    pub struct DecodeOutputs => Decodes {
        batches: Batch,
        /// These two are for the ordered sink.
        whole: Batch,
        runs: Run,
        letters: Letter,
        read: Tally,
    }
}

/// Decodes chunks and reopens letters, and counts the records that are read for the first time.
#[derive(Clone, Default)]
pub struct Decode {
    /// See [`Version::count_restarts`](crate::model::Version::count_restarts).
    restarts: Vec<i64>,
    /// Whether the job's source has [`VersionKind::Log`], which compares with no other kind.
    is_ordered: bool,
    decoder: Decoder,
    reader: flat::Reader,
}

impl Decode {
    pub fn new(restarts: Vec<i64>, is_ordered: bool) -> Self {
        Self { restarts, is_ordered, ..Self::default() }
    }

    fn reopen(&mut self, letters: Vec<Letter>, out: &mut DecodeOutputs) -> Vec<Batch> {
        let mut batches: Vec<Batch> = Vec::new();
        for letter in letters {
            match letter.reopen(&mut self.reader) {
                Err(letter) => out.letters.emit(*letter),
                Ok((shape, change))
                    if (change.version.kind() == VersionKind::Log) != self.is_ordered =>
                {
                    let message = "it came from another kind of source, so its age against the target's row is unknown";
                    let letter =
                        Letter::of(&shape, "", &change, Refusal::new(Reason::Refused, message));
                    out.letters.emit(letter.moved_to(Tag::Severe));
                }
                Ok((shape, change)) => {
                    match batches.iter_mut().rev().take(16).find(|batch| batch.shape == shape) {
                        Some(batch) => batch.changes.push(change),
                        None => batches.push(Batch {
                            shape,
                            place: "".into(),
                            changes: vec![change].into(),
                        }),
                    }
                }
            }
        }
        batches
    }
}

impl DoFn for Decode {
    type Input = Task;
    type Outputs = DecodeOutputs;

    fn process(&mut self, task: Task, out: &mut DecodeOutputs) -> Result<(), BoxError> {
        let (is_new, mut read) = (matches!(task, Task::Source(_)), Tally::default());
        let batches = match task {
            Task::Replay(letters) => self.reopen(letters, out),
            Task::Source(Work::Changes(batch)) => vec![batch],
            Task::Source(Work::Lines(lines)) => {
                let mut parsed = lines.parse()?.into_iter();
                return parsed.try_for_each(|work| self.process(Task::Source(work), out));
            }
            Task::Source(Work::Whole(batch)) => {
                read.table(&batch.shape.table).read += batch.changes.len() as u64;
                out.whole.emit(batch);
                Vec::new()
            }
            Task::Source(Work::Run(run)) => {
                out.runs.emit(run);
                Vec::new()
            }
            Task::Source(Work::Fetch(_) | Work::FetchOn { .. }) => {
                return Err("a task reached decoding unfetched".into());
            }
            Task::Source(Work::Chunk(chunk)) => {
                let decoded = self.decoder.decode(&chunk);
                for letter in decoded.undecodable.into_iter().map(Letter::from) {
                    read.table(&letter.table).read += 1;
                    out.letters.emit(letter);
                }
                decoded.batches
            }
        };
        for mut batch in batches.into_iter().filter(|batch| !batch.changes.is_empty()) {
            if is_new {
                read.table(&batch.shape.table).read += batch.changes.len() as u64;
            }
            if !self.restarts.is_empty() {
                for change in &mut batch.changes {
                    change.version.count_restarts(&self.restarts);
                }
            }
            out.batches.emit(batch);
        }
        out.read.emit(read);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::db::embedded;
    use crate::schema::cache::Guarding;

    #[tokio::test(start_paused = true)]
    async fn the_workers_of_a_process_share_each_read_of_the_schema() {
        let target = embedded::in_memory("CREATE TABLE t (id INT64) PRIMARY KEY (id)").unwrap();
        let schema = target.schema().await.unwrap();
        let guarding = Guarding { prefix: "shadow_".into(), ..Guarding::default() };
        let catalog = SchemaCache::new(target, schema, guarding);
        let mut workers = vec![Fetch::new(None, Some(catalog.clone())); 2];
        for (worker, reloads, reads) in [(0, 1, true), (1, 1, false), (1, 2, true), (0, 2, false)] {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let (before, task) = (catalog.current(), Task::Replay(Vec::new()));
            workers[worker].process(Assignment { task, reloads }).await.unwrap();
            assert_eq!(!Arc::ptr_eq(&before, &catalog.current()), reads, "{worker} {reloads}");
        }
    }
}
