//! The migration's writer, for a user's pipeline.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::target_mark::TargetMark;
use super::{DeadLetter, RowChange};
use crate::beam::{
    BoxError, Carried, Count, DoFn, FlatMap, Flatten, Map, Output, PCollection, PTransform, ParDo,
    Partition, Publish, Read, Resumption, Source, SourceOutput, WorkerContext, clock,
};
use crate::config::PipelineFile;
use crate::connect;
use crate::format::flat;
use crate::model::{Batch, Fault, Timestamp};
use crate::sink::Sink;
use crate::sink::guarded::TableSink;
use crate::sink::guarded::outcome::Success;
use crate::sink::guarded::repair::{Repaired, Settled, Signal};

/// The tagged outputs of [`WriteSpanner`]. Every change ends in exactly one.
#[derive(Clone)]
#[non_exhaustive]
pub struct Written {
    /// The transactions that applied changes, or found them superseded.
    pub success: PCollection<Committed>,
    /// Changes that still waited for another, such as a parent, when the input ended or when too
    /// many waited to keep in memory.
    pub retry: PCollection<DeadLetter>,
    /// Changes that only a person can mend.
    pub severe: PCollection<DeadLetter>,
    /// Changes that the mapping drops.
    pub skipped: PCollection<DeadLetter>,
}

/// What one transaction did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Committed {
    /// Changes that it wrote.
    pub applied: u64,
    /// Changes for which the same or a newer version was written.
    pub superseded: u64,
    /// When it committed, if it wrote anything.
    pub at: Option<Timestamp>,
}

/// Writes changes to the `[target]` of a pipeline file, Spanner or the embedded one, as a migration
/// does: in batches, parents first, behind shadow tables, and waiting out outages.
///
/// The changes of a time are written once that time is complete, and it finishes only when each has
/// been committed, has a letter, or waits. Writing a change again, or an older one, does nothing. The
/// file's `[mapping]` applies to changes from a source. Changes that the pipeline made outrank
/// those of every earlier run, by process 0's clock, so after a restart a row may pass through old
/// values before it is current again.
///
/// With checkpoints, a change that the pipeline made is written only once a checkpoint has it, as
/// by [`AfterCheckpoint`](crate::beam::AfterCheckpoint), so the target never shows what a restart
/// would take back. Waiting changes are saved too. After a restart some changes are written, and
/// come out of [`Written`], a second time. A run that resumes compares versions as if it had not
/// stopped; only one that follows the end of the input outranks the last. A row in the target's
/// `spanferry_jobs` binds it to the state, so another or a restored target is refused.
///
/// A waiting change is tried again as later ones are written. A delete whose cascade would reach
/// other rows waits for their own deletes, or for the end of the input.
///
/// ```no_run
/// # use spanferry::{beam::*, job::{PipelineFile, Value, io::*}};
/// # async fn example() -> Result<(), BoxError> {
/// let (pipeline, file) = (Pipeline::new(), PipelineFile::load("pipeline.toml").await?);
/// let row = RowChange::upsert("singers", 0, [("id", Value::Int(1)), ("name", Value::Text("Ada"))]);
/// let written = pipeline.apply("rows", Create::of([row])).apply("write", WriteSpanner::open(&file).await?);
/// written.severe.apply("file", WriteDeadLetters::to("dlq"));
/// # Ok(()) }
/// ```
pub struct WriteSpanner(TableSink, TargetMark);

impl WriteSpanner {
    /// Connects, and reads the target's schema. The runtime must outlive the pipeline's run.
    /// `max_rows_per_second` holds for each process.
    pub async fn open(file: &PipelineFile) -> Result<Self, Fault> {
        if file.target.is_ordered() {
            let message = "`consistency = \"transaction\"` is for a migration; remove it from the \
                file that `WriteSpanner` is given";
            return Err(crate::run::error::JobError::Unsupported(message).into());
        }
        let mapping = connect::mapping(file).await?;
        let catalog = connect::catalog(file, &mapping, connect::target(file).await?).await?;
        let sink = connect::sink::with_tables(file, mapping, catalog.clone(), None, 1);
        sink.begin(None);
        Ok(Self(sink, TargetMark(catalog)))
    }
}

impl PTransform<PCollection<RowChange>> for WriteSpanner {
    type Output = Written;

    fn expand(self, changes: PCollection<RowChange>) -> Written {
        let pipeline = changes.pipeline().clone();
        let lineage = Read::from(Lineage).expand(pipeline.clone());
        let batching = ParDo::new(IntoBatches::default()).side_input(&lineage, |into, lineage| {
            into.lineage = lineage.into_iter().max().unwrap_or(0)
        });

        // A global result comes at the end of time, and so after every change.
        let the_end = Count::globally()
            .expand(Read::known_as("the end of each run", Once).expand(pipeline.clone()));
        let last_pass = Signal {
            settled: Settled::Wholly,
            thorough: true,
            patient: true,
            spill: true,
            ..Signal::default()
        };
        // A source gives its changes again after a restart, with the same versions.
        let [read, made] =
            Partition::by(|it: &RowChange| usize::from(it.is_made())).expand(changes);
        let carried = Carried::default();
        let changes = Flatten::of([read, carried.clone().expand(made)]).expand(pipeline);
        let batches = batching.expand(changes);
        let outcomes =
            self.0.wire(batches, Map::new(move |_: u64| last_pass.clone()).expand(the_end));

        ParDo::new(KeepWaiting(carried, flat::Reader::default())).expand(outcomes.retry);

        let committed = |success: Success| {
            let (total, at) = (success.tally.total(), success.commit.map(|(at, _)| at));
            Committed { applied: total.applied, superseded: total.superseded, at }
        };
        let success = Map::new(committed).expand(outcomes.success);
        let wrote = |it: Committed| (it.applied + it.superseded > 0).then(|| "rows".to_owned());
        Publish(Arc::new(self.1)).expand(FlatMap::new(wrote).expand(success.clone()));
        Written {
            success,
            retry: Map::new(DeadLetter).expand(outcomes.spilled),
            severe: Map::new(DeadLetter).expand(outcomes.severe),
            skipped: Map::new(DeadLetter).expand(outcomes.skipped),
        }
    }
}

/// Puts the changes that wait in memory into checkpoints.
#[derive(Clone)]
struct KeepWaiting(Carried<RowChange>, flat::Reader);

impl DoFn for KeepWaiting {
    type Input = Repaired;
    type Outputs = ();

    fn process(&mut self, repaired: Repaired, (): &mut ()) -> Result<(), BoxError> {
        if self.0.is_kept() {
            repaired.released.into_iter().for_each(|id| self.0.set(id, None));
            for waiting in repaired.held {
                let reopened = waiting.letter.reopen(&mut self.1);
                let (shape, change) = reopened.map_err(|letter| letter.refusal.message.clone())?;
                self.0.set(waiting.id, Some(RowChange::redelivered(shape, change)));
            }
        }
        Ok(())
    }
}

/// One element in every run.
struct Once;

impl Source for Once {
    type Item = ();

    const RESUMPTION: Resumption = Resumption::Afresh;

    async fn run(self, mut out: SourceOutput<()>) -> Result<(), BoxError> {
        out.emit((), 0).await;
        Ok(())
    }
}

/// The second after the run began, or the run that it resumes. It waits for that second, so that a
/// later run gets a greater one.
struct Lineage;

impl Source for Lineage {
    type Item = u32;

    async fn run(self, mut out: SourceOutput<u32>) -> Result<(), BoxError> {
        let next = out.checkpoint_context().map_or_else(clock, |it| it.began) / 1000 + 1;
        let rest = (next * 1000).saturating_sub(clock()).min(1000);
        tokio::time::sleep(Duration::from_millis(rest)).await;
        out.emit(next.try_into()?, 0).await;
        Ok(())
    }
}

#[derive(Clone, Default)]
struct IntoBatches {
    lineage: u32,
    worker: usize,
    generation: Arc<OnceLock<u64>>,
    made: u64,
    bundle: Vec<RowChange>,
}

impl DoFn for IntoBatches {
    type Input = RowChange;
    type Outputs = Output<Batch>;

    fn setup(&mut self, worker: &WorkerContext) -> Result<(), BoxError> {
        (self.worker, self.generation) = (worker.index(), worker.generation());
        Ok(())
    }

    fn process(&mut self, change: RowChange, _: &mut Output<Batch>) -> Result<(), BoxError> {
        self.bundle.push(change);
        Ok(())
    }

    fn finish_bundle(&mut self, out: &mut Output<Batch>) -> Result<(), BoxError> {
        let start = self.generation.get().map(|it| format!(".{it}")).unwrap_or_default();
        let place: Arc<str> = format!("run {}{start}, worker {}", self.lineage, self.worker).into();
        let mut batches = Vec::new();
        self.bundle
            .drain(..)
            .for_each(|change| change.join(&mut batches, self.lineage, &place, &mut self.made));
        out.extend(batches);
        Ok(())
    }
}
