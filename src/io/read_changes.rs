//! A pipeline file's source, as a collection of changes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::FutureExt;
use tokio::sync::mpsc;

use super::{DeadLetter, RowChange};
use crate::beam::{
    self, AsyncParDo, BoxError, Epoch, Exchange, FlatMap, Map, PCollection, PTransform, ParDo,
    PerEpoch, Pipeline, Read, Reshuffle, SourceOutput,
};
use crate::config::PipelineFile;
use crate::connect;
use crate::model::{Fault, Row, Shape, Timestamp, Version};
use crate::retry::patiently;
use crate::run::error::JobError;
use crate::run::feed::Feed;
use crate::run::read::{Assignment, Decode, Fetch, Task};
use crate::source::{
    Context, Feedback, Fetcher, HeldRows, KeyPage, Placement, Search, StaleRows, TableEvents,
};
use crate::store::Store;

const SLICE_WEIGHT: usize = 8 << 20;
/// How many workers a slice is cut for.
const SHARES: usize = 8;
const BETWEEN_ACKNOWLEDGEMENTS: Duration = Duration::from_secs(1);
const IDLE: Duration = Duration::from_millis(5);

/// The tagged outputs of [`ReadChanges`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Changes {
    /// Under the source's names. A change of a primary key is a delete and an insert.
    pub rows: PCollection<RowChange>,
    /// What could not be decoded.
    pub severe: PCollection<DeadLetter>,
}

/// Reads the `[source]` of a pipeline file: Datastream's or TiCDC's files, MySQL or PostgreSQL.
///
/// Every run starts from the beginning, with all files or with a fresh copy of the tables, and each
/// slice of input gets the next time. Changes arrive at least once and in any order, and their
/// versions tell the newest; [`LatestPerKey`](crate::beam::LatestPerKey) makes a table of them.
///
/// Only a target knows which rows were touched by a `TRUNCATE`, by DDL that changes values, or by a
/// cascade that the source does not log, so each ends the run. Give the file a name that no migration has: a replication slot
/// and a subscription serve one reader.
///
/// ```no_run
/// # use spanferry::{beam::*, job::{PipelineFile, io::*}};
/// # async fn example() -> Result<(), BoxError> {
/// let (pipeline, file) = (Pipeline::new(), PipelineFile::load("pipeline.toml").await?);
/// let changes = pipeline.apply("read", ReadChanges::open(&file).await?.follow());
/// changes.rows.apply("print", Map::new(|change: RowChange| println!("{change:?}")));
/// # Ok(()) }
/// ```
pub struct ReadChanges {
    file: PipelineFile,
    fetcher: Option<Arc<dyn Fetcher>>,
    follow: bool,
}

impl ReadChanges {
    /// A transform that reads what the source holds now, and ends.
    pub async fn open(file: &PipelineFile) -> Result<Self, Fault> {
        Ok(Self { file: file.clone(), fetcher: connect::fetcher(file).await?, follow: false })
    }

    /// Goes on without end.
    #[must_use]
    pub fn follow(mut self) -> Self {
        self.follow = true;
        self
    }
}

impl PTransform<Pipeline> for ReadChanges {
    type Output = Changes;

    fn expand(self, pipeline: Pipeline) -> Changes {
        let decode = Decode::new(connect::restarts(&self.file), false);
        let (noted, notes) = mpsc::unbounded_channel();
        let slices = Slices { file: self.file, follow: self.follow, notes };
        let assignments = Reshuffle.expand(Read::from(slices).expand(pipeline));
        let fetched = AsyncParDo::new(Fetch::new(self.fetcher, None)).expand(assignments);
        let notes = PerEpoch.expand(Exchange::by(|_: &Vec<u8>| 0).expand(fetched.notes));
        Map::new(move |epoch| _ = noted.send(epoch)).expand(notes);

        let decoded = ParDo::new(decode).expand(fetched.tasks);
        Changes {
            rows: FlatMap::new(RowChange::all_of).expand(decoded.batches),
            severe: Map::new(DeadLetter).expand(decoded.letters),
        }
    }
}

struct Slices {
    file: PipelineFile,
    follow: bool,
    /// What each time's fetches noted, if it had any.
    notes: mpsc::UnboundedReceiver<Epoch<Vec<u8>>>,
}

impl beam::Source for Slices {
    type Item = Assignment;

    async fn run(mut self, mut out: SourceOutput<Assignment>) -> Result<(), BoxError> {
        let scratch = tempfile::tempdir()?;
        let context = Context {
            job: self.file.name.clone(),
            base: self.file.base.clone(),
            position: None,
            state: Store::local(scratch.path()),
            generation: 1,
            started: Timestamp::now(),
            follow: self.follow,
            workers: SHARES,
            processes: 1,
            target: Arc::new(NoTarget),
        };
        let source = patiently(|| connect::source(self.file.clone(), context.clone())).await?;
        let mut feed = Feed::new(source, None);
        let (mut finished, mut notes) = (0, BTreeMap::new());
        let mut acknowledged_at = Instant::now();
        loop {
            out.room().await;
            while finished < out.time() && out.finished(finished).now_or_never().is_some() {
                while let Ok(epoch) = self.notes.try_recv() {
                    notes.insert(epoch.time, epoch.elements);
                }
                feed.feedback(Feedback::Finished(notes.remove(&finished).unwrap_or_default()))?;
                finished += 1;
            }
            let is_due = acknowledged_at.elapsed() >= BETWEEN_ACKNOWLEDGEMENTS;
            if (is_due || feed.source.awaits_save()) && feed.at_boundary() {
                feed.position().await?;
                feed.saved().await?;
                acknowledged_at = Instant::now();
            }
            let slice = match feed.next(SLICE_WEIGHT).await {
                Ok(slice) => slice,
                Err(fault) => {
                    feed.wait_out(fault).await?;
                    continue;
                }
            };
            if !slice.work.is_empty() {
                let assign = |work| Assignment { task: Task::Source(work), reloads: 0 };
                out.emit_all(slice.work.into_iter().map(assign).collect(), slice.weight).await;
                out.advance_to(out.time() + 1).await;
            } else if slice.caught_up && finished == out.time() && !self.follow {
                return Ok(feed.source.close().await?);
            } else {
                tokio::time::sleep(IDLE).await;
            }
        }
    }
}

struct NoTarget;

const NEEDS_A_TARGET: JobError = JobError::Unsupported(
    "the source truncated, altered or cascaded into a table without logging its rows, and only a \
     migration's target can tell which they were; run the pipeline again to start from a fresh copy",
);

impl Placement for NoTarget {}

#[async_trait]
impl HeldRows for NoTarget {
    async fn rows_where(&self, _: Search<'_>) -> Result<Vec<Row>, Fault> {
        Err(NEEDS_A_TARGET.into())
    }

    async fn keys_below(&self, _: &Arc<Shape>, _: &StaleRows) -> Result<KeyPage, Fault> {
        Err(NEEDS_A_TARGET.into())
    }
}

#[async_trait]
impl TableEvents for NoTarget {
    async fn raise_floor(&self, _: &Arc<Shape>, _: &Version) -> Result<(), Fault> {
        Err(NEEDS_A_TARGET.into())
    }
}
