//! A pipeline file's source, as a collection of changes.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures::FutureExt;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::{DeadLetter, RowChange};
use crate::beam::{
    self, AsyncParDo, BoxError, Epoch, Exchange, FlatMap, Flatten, Map, PCollection, PTransform,
    ParDo, Partition, PerEpoch, Pipeline, Read, Reshuffle, Resumption, SourceOutput,
};
use crate::config::{PipelineFile, RunSettings};
use crate::connect;
use crate::model::{Fault, Row, Shape, Timestamp, Version};
use crate::retry::patiently;
use crate::run::binding::{BindingError, Origin};
use crate::run::error::JobError;
use crate::run::feed::Feed;
use crate::run::read::{Assignment, Decode, Fetch, Task};
use crate::source::{
    Context, Feedback, Fetcher, HeldRows, KeyPage, Placement, Search, StaleRows, TableEvents, Work,
};
use crate::store::Store;

const SLICE_WEIGHT: usize = 8 << 20;
/// How many workers a slice is cut for.
const SHARES: usize = 8;
const BETWEEN_ACKNOWLEDGEMENTS: Duration = Duration::from_secs(1);
/// With checkpoints, how often an idle source moves on, so that what they held back can leave.
const BETWEEN_IDLE_TIMES: Duration = Duration::from_millis(100);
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
/// With checkpoints a run goes on from the last one, and input is acknowledged only once one covers
/// it. Without them, every run starts with all files or with a fresh copy of the tables. Each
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
        let fetcher = connect::fetcher(file, &connect::live::any_drivers(file)?);
        Ok(Self { file: file.clone(), fetcher, follow: false })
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
        let assignments =
            Read::known_as("a position in a source of changes", slices).expand(pipeline.clone());
        let [free, addressed] =
            Partition::by(|it: &Assignment| usize::from(worker_of(it).is_some()))
                .expand(assignments);
        let addressed =
            Exchange::by(|it: &Assignment| worker_of(it).unwrap_or(0)).expand(addressed);
        let assignments = Flatten::of([Reshuffle.expand(free), addressed]).expand(pipeline.clone());
        let fetched = AsyncParDo::new(Fetch::new(self.fetcher, None)).expand(assignments);
        let notes = PerEpoch.expand(Exchange::by(|_: &Vec<u8>| 0).expand(fetched.notes));
        Map::new(move |epoch| _ = noted.send(epoch)).expand(notes);

        // The source does not know how many workers there are, so its choice of them is not taken.
        let chunks = Map::new(|(_, chunk)| Task::Source(Work::Chunk(chunk))).expand(fetched.chunks);
        let tasks = Flatten::of([fetched.tasks, Reshuffle.expand(chunks)]).expand(pipeline);
        let decoded = ParDo::new(decode).expand(tasks);
        Changes {
            rows: FlatMap::new(RowChange::all_of).expand(decoded.batches),
            severe: Map::new(DeadLetter).expand(decoded.letters),
        }
    }
}

/// The worker that has to fetch it, as it keeps something from one fetch to the next.
fn worker_of(assignment: &Assignment) -> Option<u64> {
    match assignment.task {
        Task::Source(Work::FetchOn { worker, .. }) => Some(worker as u64),
        _ => None,
    }
}

struct Slices {
    file: PipelineFile,
    follow: bool,
    /// What each time's fetches noted, if it had any.
    notes: mpsc::UnboundedReceiver<Epoch<Vec<u8>>>,
}

/// What a checkpoint has of the source.
#[derive(PartialEq, Serialize, Deserialize)]
struct Position {
    source: Identity,
    json: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Identity {
    job: String,
    kind: String,
    origins: Vec<Origin>,
}

impl Identity {
    fn of(file: &PipelineFile) -> Result<Self, Fault> {
        let connect::Identity { name, source, .. } = connect::identity(file);
        Ok(Self { job: name, kind: source, origins: Origin::of(file)? })
    }

    /// Refuses a position that was saved for another source.
    fn admit(&self, Self { job, kind, origins }: &Self) -> Result<(), BoxError> {
        let other = match Origin::check(origins, &self.origins) {
            _ if (job, kind) != (&self.job, &self.kind) => format!("the {kind} source of `{job}`"),
            Err(BindingError::OtherSource { stored, given }) => format!("{stored}, not {given}"),
            checked => return Ok(checked?),
        };
        let remedy = "undo that change, or start anew with another state path";
        Err(format!("its checkpoint is of {other}; {remedy}").into())
    }
}

impl beam::Source for Slices {
    type Item = Assignment;

    const RESUMPTION: Resumption = Resumption::Position;

    async fn run(self, out: SourceOutput<Assignment>) -> Result<(), BoxError> {
        let Self { file, follow, notes } = self;
        let (scratch, identity) = (tempfile::tempdir()?, Identity::of(&file)?);
        let (state, generation) = match out.checkpoint_context() {
            None => (Store::local(scratch.path()), 1),
            Some(it) => {
                let side = "with checkpoints, changes cannot feed a side input; join them";
                let step = xxhash_rust::xxh3::xxh3_64(it.step.ok_or(side)?.as_bytes());
                let state = Store::open(&it.location, Path::new("")).await?;
                (state.child(&format!("sources/{step:016x}")), it.generation)
            }
        };
        let stored: Option<Position> = out.position()?;
        stored.iter().try_for_each(|stored| identity.admit(&stored.source))?;
        let context = Context {
            job: file.name.clone(),
            base: file.base.clone(),
            position: stored.as_ref().map(|it| serde_json::from_str(&it.json)).transpose()?,
            state,
            generation,
            started: Timestamp::now(),
            follow,
            workers: SHARES,
            processes: 1,
            budget: RunSettings::default().budget(),
            target: Arc::new(NoTarget),
        };
        let source = patiently(|| connect::source(file.clone(), context.clone())).await?;
        let reading = Reading {
            feed: Feed::new(source, None),
            out,
            identity,
            notes,
            noted: BTreeMap::new(),
            unfinished: VecDeque::new(),
            stored,
            unsaved: None,
            acknowledged_at: Instant::now(),
        };
        reading.run(follow).await
    }
}

struct Reading {
    feed: Feed,
    out: SourceOutput<Assignment>,
    identity: Identity,
    notes: mpsc::UnboundedReceiver<Epoch<Vec<u8>>>,
    noted: BTreeMap<u64, Vec<Vec<u8>>>,
    /// The times of the slices that the source has not heard back about.
    unfinished: VecDeque<u64>,
    /// The last position, unless a slice has followed it.
    stored: Option<Position>,
    /// The time of the last position, until the source is told that it is durable.
    unsaved: Option<u64>,
    acknowledged_at: Instant,
}

impl Reading {
    async fn run(mut self, follow: bool) -> Result<(), BoxError> {
        let mut moved_at = Instant::now();
        loop {
            self.out.room().await;
            self.report_finished()?;
            self.acknowledge().await?;
            let slice = match self.feed.next(SLICE_WEIGHT).await {
                Ok(slice) => slice,
                Err(fault) => {
                    self.feed.wait_out(fault).await?;
                    continue;
                }
            };
            if !slice.work.is_empty() {
                let assign = |work| Assignment { task: Task::Source(work), reloads: 0 };
                self.out.emit_all(slice.work.into_iter().map(assign).collect(), slice.weight).await;
                self.unfinished.push_back(self.out.time());
                self.stored = None;
            } else if slice.caught_up && self.unfinished.is_empty() && !follow {
                return self.close().await;
            } else {
                tokio::time::sleep(IDLE).await;
                if !self.out.has_checkpoints() || moved_at.elapsed() < BETWEEN_IDLE_TIMES {
                    continue;
                }
            }
            self.out.advance_to(self.out.time() + 1).await;
            moved_at = Instant::now();
        }
    }

    fn report_finished(&mut self) -> Result<(), Fault> {
        let is_finished = |time: &mut u64| self.out.finished(*time).now_or_never().is_some();
        while let Some(time) = self.unfinished.pop_front_if(is_finished) {
            while let Ok(epoch) = self.notes.try_recv() {
                self.noted.insert(epoch.time, epoch.elements);
            }
            self.feed.feedback(Feedback::Finished(self.noted.remove(&time).unwrap_or_default()))?;
        }
        Ok(())
    }

    /// Gives a position if one is due, and tells the source once that is durable.
    async fn acknowledge(&mut self) -> Result<(), BoxError> {
        if !self.out.has_checkpoints() {
            let is_due = self.acknowledged_at.elapsed() >= BETWEEN_ACKNOWLEDGEMENTS;
            if (is_due || self.feed.source.awaits_save()) && self.feed.at_boundary() {
                self.feed.position().await?;
                self.feed.saved().await?;
                self.acknowledged_at = Instant::now();
            }
            return Ok(());
        }
        if self.unsaved.take_if(|time| self.out.saved(*time).now_or_never().is_some()).is_some() {
            self.feed.saved().await?;
        }
        let is_urgent = self.unsaved.is_none() && self.feed.source.awaits_save();
        // No checkpoint waits for an idle source, but its position moves too.
        let is_stale = self.stored.is_some()
            && self.unsaved.is_none()
            && self.acknowledged_at.elapsed() >= BETWEEN_ACKNOWLEDGEMENTS;
        let is_wanted = self.stored.is_none() && self.out.wants_position();
        if !(is_urgent || is_stale || is_wanted) {
            return Ok(());
        }
        // A position lies after the finished slices, and has to cover all that were emitted.
        if let Some(&last) = self.unfinished.back() {
            self.out.finished(last).await;
            self.report_finished()?;
        }
        if self.feed.at_boundary() {
            self.give_position().await?;
            if is_urgent {
                self.out.hurry();
            }
        }
        Ok(())
    }

    async fn give_position(&mut self) -> Result<u64, BoxError> {
        let json = self.feed.position().await?.to_string();
        let (position, time) = (Position { source: self.identity.clone(), json }, self.out.time());
        if self.stored.as_ref() != Some(&position) {
            self.out.set_position(&position)?;
        }
        (self.stored, self.unsaved, self.acknowledged_at) =
            (Some(position), Some(time), Instant::now());
        self.out.advance_to(time + 1).await;
        Ok(time)
    }

    async fn close(mut self) -> Result<(), BoxError> {
        if self.out.has_checkpoints() {
            let time = self.give_position().await?;
            self.out.hurry();
            self.out.saved(time).await;
            self.feed.saved().await?;
        }
        Ok(self.feed.source.close().await?)
    }
}

struct NoTarget;

const NEEDS_A_TARGET: JobError = JobError::Unsupported(
    "the source truncated, altered or cascaded into a table without logging its rows, and only a \
     migration's target can tell which they were; run the pipeline again to start from a fresh copy, \
     with a new state path if it has one",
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
