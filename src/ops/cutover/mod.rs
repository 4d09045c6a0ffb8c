//! Proves that the target equals a source whose writers have stopped, and ends the job.
//!
//! # Why it is right
//!
//! It is enough that each row was found equal at some time after its last change on either side.
//! Every table is verified afresh while the writers still run. From before that begins, the tracker
//! learns of each row that changes, and has it compared again:
//!
//! - A change of the source is in its log, which the cutover reads by itself (`listener`). Where
//!   the log names no rows, or only the catalog tells of a change, the table is compared whole.
//! - A cascade that the log leaves out is followed by the source's foreign keys (`tracker`).
//! - A change of the target is in the notes that the job leaves for each commit (`run::watch`).
//!
//! The proof ends in a round after which nothing is left to compare, no open transaction has
//! written (`Writers`), and the log has nothing new. They are asked in that order, so a transaction
//! is seen either while it is open or once it has committed. Only the rows that changed last are
//! compared in the freeze, so the downtime does not grow with the data.
//!
//! With `[rollback]` it also prepares the way back (`rollback`). Given that way's file, it is a
//! cutback (`cutback`).

mod cutback;
mod links;
mod listener;
mod preconditions;
pub mod rollback;
mod sequences;
mod tracker;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use indicatif::ProgressBar;
use serde::Serialize;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::verify::sides::Sides;
use super::verify::{self, TableReport};
use crate::config::PipelineFile;
use crate::db::driver::LiveError;
use crate::model::{Fault, Remedy, Timestamp};
use crate::run::reverse::{self, RECEIPT, Receipt};
use crate::run::state::Refusal;
use crate::run::watch::Watch;
use crate::run::{Request, status, submit};
use crate::store::versioned;
use cutback::Cutback;
use links::Links;
use preconditions::Writers;
use rollback::Preparation;
use sequences::Sequences;
use tracker::Tracker;

/// InnoDB renews its list of transactions only once that has gone unread for 100 ms.
const PAUSE: Duration = Duration::from_millis(120);
/// Changed rows are compared before the freeze until that takes less than this, or so many times.
const SHORT_ROUND: Duration = Duration::from_secs(3);
const MOST_ROUNDS: usize = 4;

#[derive(Clone, Debug)]
pub struct Options {
    /// Neither stops the writers nor waits for them, alters no sequence and leaves the job alone.
    pub dry_run: bool,
    /// Accepts a target that lacks rules, defaults or views which `schema` would give it.
    pub allow_schema_differences: bool,
    /// The most that it takes from the freeze on.
    pub timeout: Duration,
    /// How long the source must go unwritten for its writers to count as stopped.
    pub quiet: Duration,
    pub stop: CancellationToken,
    pub progress: ProgressBar,
}

#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    /// The job is fenced, and the application may move to the target.
    pub cut_over: bool,
    /// An earlier command did that, and nothing was compared now.
    pub earlier: bool,
    /// What kept it from that, with the remedy.
    pub obstacle: Option<String>,
    /// Keys that differ.
    pub mismatches: u64,
    /// Changed rows that were compared again.
    pub rechecked: u64,
    /// From the freeze to the end.
    pub frozen_seconds: f64,
    /// The DDL that moves sequences past the copied keys.
    pub sequences: Vec<String>,
    /// The tables that differ.
    pub tables: Vec<TableReport>,
}

/// Why the steps stopped short.
enum Halt {
    Obstacle(String),
    /// An obstacle that stays until it is mended: by this remedy, or else as `check` says.
    Unfit(String, Option<Remedy>),
    Fault(Fault),
}

impl From<Fault> for Halt {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Halt {
    fn end(self) -> Result<Outcome, Fault> {
        match self {
            Self::Obstacle(it) | Self::Unfit(it, _) => {
                Ok(Outcome { obstacle: Some(it), ..Outcome::default() })
            }
            Self::Fault(fault) => Err(fault),
        }
    }
}

/// Where the application moves.
enum Direction {
    There { sequences: Sequences, rollback: Option<Preparation> },
    Back(Cutback),
}

struct Cutover<'a> {
    sides: &'a Sides,
    options: &'a Options,
    tracker: Tracker<'a>,
    direction: &'a mut Direction,
    /// How many commits the job had made when the verification ended.
    commits: u64,
    /// Each table, as it was last compared whole.
    verified: BTreeMap<String, TableReport>,
    /// What it is waiting for, in case it runs out of time.
    waiting: String,
    frozen: Duration,
}

pub async fn cutover(file: &PipelineFile, options: &Options) -> Result<Outcome, Fault> {
    let job = status(file).await?;
    if job.sealed {
        if let Some(reversed) = reverse::begun(file).await?
            && Receipt::read(&reversed).await?.is_some()
        {
            let message = "the job was cut back, so Spanner lacks what the old database has taken \
                since; `spanferry reset` starts the migration over";
            return Err(LiveError::Failed(message.into()).into());
        }
        if Receipt::read(file).await?.is_some() {
            return Ok(Outcome { cut_over: true, earlier: true, ..Outcome::default() });
        }
        let message = "the job was cleaned up before anything proved the two sides equal, and it \
            applies nothing more; `spanferry verify` compares them";
        return Err(LiveError::Failed(message.into()).into());
    }
    if !job.running && job.position.is_some() {
        submit(file, Request::CatchUp(None)).await?;
    }
    if job.position.is_none() {
        // A mistake in the file or in either schema says more than this.
        Sides::open(file, true).await?;
        return Halt::Obstacle("the job has never run; start it with `spanferry run`".into()).end();
    }
    let (sides, mut direction) = match unless_stopped(options, admit(file, options)).await {
        Ok(admitted) => admitted,
        Err(halt) => {
            if let Halt::Unfit(_, remedy) = halt {
                Refusal::note(file, remedy).await;
            }
            return halt.end();
        }
    };
    Refusal::forget_if(file, |_| true).await;
    let links = Links::of(&sides);
    let watch = Watch::begin(&sides.state, links.referred_columns(&sides)).await?;
    let starting = async { Ok(Tracker::start(&sides, &links, &watch).await?) };
    let outcome = match unless_stopped(options, starting).await {
        Ok(tracker) => {
            let (commits, verified, waiting, frozen) = Default::default();
            let (sides, direction) = (&sides, &mut direction);
            Cutover { sides, options, tracker, direction, commits, verified, waiting, frozen }
                .run()
                .await
        }
        Err(halt) => halt.end(),
    };
    // A request that stays behind lapses by itself.
    if let Err(fault) = watch.end().await {
        tracing::warn!("{fault}");
    }
    if let Direction::There { rollback: Some(rollback), .. } = &direction
        && let Err(fault) = rollback.withdraw(file).await
    {
        tracing::warn!("the change stream stays until `spanferry cleanup`: {fault}");
    }
    outcome
}

/// Refuses what can be refused before any row is read.
async fn admit(file: &PipelineFile, options: &Options) -> Result<(Sides, Direction), Halt> {
    if file.is_reversed {
        let sides = Sides::open(file, true).await?;
        Writers::default().find(&sides).await?;
        let cutback = Cutback::check(&sides).await?;
        return Ok((sides, Direction::Back(cutback)));
    }
    let schemas = preconditions::await_deploy(file).await?;
    let sides = Sides::open(file, true).await?;
    let (differences, wanted) = schemas.differences().await?;
    preconditions::require_all(&sides, &differences, options).await?;
    let rollback = Preparation::check(&sides).await?.filter(|_| !options.dry_run);
    if let Some(rollback) = &rollback {
        rollback.create_tables().await?;
    }
    let sequences = Sequences::find(&sides, &wanted).await?;
    Ok((sides, Direction::There { sequences, rollback }))
}

async fn unless_stopped<T>(
    options: &Options,
    step: impl Future<Output = Result<T, Halt>>,
) -> Result<T, Halt> {
    let interrupted = || Fault::from(LiveError::Failed("the cutover was interrupted".into()));
    options.stop.run_until_cancelled(step).await.ok_or_else(interrupted)?
}

impl Cutover<'_> {
    async fn run(mut self) -> Result<Outcome, Fault> {
        let mut result = unless_stopped(self.options, self.prepare()).await;
        if result.is_ok() && !self.options.dry_run {
            result = self.freeze().await;
        }
        self.note_comparison(result.is_ok()).await;
        let cut_over = result.is_ok() && !self.options.dry_run;
        let outcome = result.map_or_else(Halt::end, |()| Ok(Outcome::default()))?;
        let differing = self.tracker.differing.into_values().collect();
        let verify::Report { mismatches, tables, .. } =
            verify::Report::of(&self.sides.file.name, differing);
        Ok(Outcome {
            cut_over,
            mismatches,
            tables,
            rechecked: self.tracker.compared,
            frozen_seconds: self.frozen.as_secs_f64(),
            sequences: match self.direction {
                Direction::There { sequences, .. } => std::mem::take(&mut sequences.statements),
                Direction::Back(_) => Vec::new(),
            },
            ..outcome
        })
    }

    /// Has the job's state show what was found, in place of an older `verify`.
    async fn note_comparison(&mut self, has_passed: bool) {
        let mut tables = std::mem::take(&mut self.verified);
        if tables.is_empty() {
            return;
        }
        // The rows that kept changing have been compared since.
        tables.values_mut().filter(|_| has_passed).for_each(|table| table.changing = 0);
        tables.extend(self.tracker.differing.clone());
        let report = verify::Report::of(&self.sides.file.name, tables.into_values().collect());
        if let Err(fault) = report.note(&self.sides.state).await {
            tracing::warn!("`spanferry status` will not show this comparison: {fault}");
        }
    }

    /// The steps while the writers still run.
    async fn prepare(&mut self) -> Result<(), Halt> {
        tracing::info!("verifying every table");
        self.verify(Vec::from_iter(self.sides.pairs.keys().cloned()), true).await?;
        self.commits = status(&self.sides.file).await?.ledger.commits;
        tracing::info!("comparing the rows that have changed meanwhile");
        self.tracker.read_catalog().await?;
        self.tracker.catch_up().await?;
        self.compare_whole().await?;
        self.require_no_letters(false).await?;
        if let Direction::Back(cutback) = self.direction {
            cutback.require_fit(self.sides).await?;
        }
        if let Direction::There { sequences, rollback } = self.direction {
            sequences.advance(self.sides, true, self.options.dry_run).await?;
            if let Some(rollback) = rollback {
                tracing::info!("creating the change stream for the way back");
                rollback.create_stream().await?;
            }
        }
        // A table that must be compared whole yet again is being written, and is left to the freeze.
        for _ in 0..MOST_ROUNDS {
            let began = Instant::now();
            self.tracker.catch_up().await?;
            self.require_no_difference()?;
            if began.elapsed() < SHORT_ROUND {
                break;
            }
        }
        Ok(())
    }

    /// The downtime. Unless it ends in the fence, the writers are let back in.
    async fn freeze(&mut self) -> Result<(), Halt> {
        let (options, file, began) = (self.options, &self.sides.file, Instant::now());
        let proving = tokio::time::timeout(options.timeout, unless_stopped(options, self.prove()));
        let result = match proving.await {
            Ok(Ok(())) => self.fence().await.map_err(Halt::from),
            Ok(halted) => halted,
            Err(_) => Err(Halt::Obstacle(format!("after {:?}, {}", options.timeout, self.waiting))),
        };
        if let (Err(_), Some(command)) = (&result, &file.cutover.unfreeze)
            && let Err(fault) = call("unfreeze", command, &file.base).await
        {
            tracing::error!("{fault}; the writers may still be stopped");
        }
        self.frozen = began.elapsed();
        result
    }

    /// Stops the writers, and compares what has changed until nothing more does.
    async fn prove(&mut self) -> Result<(), Halt> {
        if let Some(command) = &self.sides.file.cutover.freeze {
            self.waiting = "the freeze command has not ended".into();
            call("freeze", command, &self.sides.file.base).await?;
        }
        self.waiting = "the job has not applied the rest of the log; see `spanferry status`".into();
        let mut writers = Writers::default();
        self.find_writes(&mut writers).await?;
        loop {
            let quiet_until = Instant::now() + self.options.quiet.max(PAUSE);
            let is_settled = self.drain().await?;
            if is_settled {
                self.tracker.read_notes().await?;
                self.tracker.compare_rows().await?;
                self.compare_whole().await?;
                match self.direction {
                    Direction::There { sequences, .. } => {
                        sequences.advance(self.sides, false, false).await?;
                    }
                    Direction::Back(cutback) => {
                        cutback.advance_counters(self.sides).await?;
                        cutback.require_fit(self.sides).await?;
                    }
                }
                preconditions::require_same_target(self.sides).await?;
            }
            tokio::time::sleep_until(quiet_until).await;
            let written = self.find_writes(&mut writers).await?;
            self.tracker.read_notes().await?;
            if !written.is_empty() {
                let tables = Vec::from_iter(written).join(", ");
                let side = if self.sides.file.is_reversed { "a side" } else { "the source" };
                self.waiting =
                    format!("{side} is still being written ({tables}); stop its writers");
            } else if is_settled && self.tracker.is_empty() {
                self.require_notes().await?;
                return self.require_no_letters(true).await;
            }
        }
    }

    /// What the source's writers have open, or have committed since the last call, for people.
    async fn find_writes(&mut self, writers: &mut Writers) -> Result<BTreeSet<String>, Halt> {
        // In this order, a transaction that commits in between is in the log.
        let mut written = writers.find(self.sides).await?;
        written.extend(self.tracker.read_log().await?);
        written.extend(self.tracker.read_catalog().await?);
        Ok(written)
    }

    async fn fence(&self) -> Result<(), Fault> {
        let mut receipt = Receipt { proven: Timestamp::now().to_string(), rollback: false };
        if let Direction::There { rollback: Some(rollback), .. } = &self.direction {
            // Another cutover has got there first, and the way back may have begun.
            if status(&self.sides.file).await?.sealed {
                return Ok(());
            }
            rollback.mark_start(self.sides).await?;
            receipt.rollback = true;
        }
        self.sides.state.write(RECEIPT, versioned::encode(&receipt)).await?;
        match submit(&self.sides.file, Request::Seal).await {
            // The seal is saved, so the writers must not be let back in.
            Err(_) if status(&self.sides.file).await.is_ok_and(|it| it.sealed) => Ok(()),
            result => result.map(drop),
        }
    }

    /// Compares these tables from the start. What kept changing is left to be compared again.
    async fn verify(&mut self, tables: Vec<String>, totals: bool) -> Result<(), Halt> {
        let (sides, progress) = (self.sides, self.options.progress.clone());
        let options =
            verify::Options { tables: Vec::new(), repair: false, totals, restart: true, progress };
        let ended = CancellationToken::new();
        let verifying = async {
            let _ending = ended.drop_guard_ref();
            verify::compare(sides, &tables, &options).await
        };
        let (compared, ()) = tokio::try_join!(verifying, self.tracker.keep_up(&ended))?;
        for (table, state) in compared {
            self.verified.insert(table.clone(), state.report.clone());
            match sides.pairs.get(&table) {
                Some(Ok(pair)) if state.report.is_equal() => {
                    let is_unkeyed = pair.is_numbered() && state.report.changing > 0;
                    self.tracker.add(pair, state.changing);
                    self.tracker.whole.extend(is_unkeyed.then_some(table));
                }
                _ => drop(self.tracker.differing.insert(table, state.report)),
            }
        }
        self.require_no_difference()
    }

    /// Compares the tables that have changed in ways that name no rows.
    async fn compare_whole(&mut self) -> Result<(), Halt> {
        self.require_no_difference()?;
        match Vec::from_iter(std::mem::take(&mut self.tracker.whole)) {
            whole if whole.is_empty() => Ok(()),
            whole => self.verify(whole, false).await,
        }
    }

    /// Says whether the job has nothing left to do.
    async fn drain(&mut self) -> Result<bool, Fault> {
        self.sides.catch_up().await?;
        let unsettled = self.sides.unsettled().await?;
        if let Some((_, table)) = unsettled.first() {
            self.waiting = format!("the job is still copying or mending `{table}`");
        }
        Ok(unsettled.is_empty())
    }

    fn require_no_difference(&self) -> Result<(), Halt> {
        let differing = &self.tracker.differing;
        let unproven = differing.values().find_map(|it| Some((&it.table, it.error.as_ref()?)));
        Err(Halt::Obstacle(match unproven {
            Some((table, cause)) => format!("`{table}` was not compared: {cause}"),
            None if differing.is_empty() => return Ok(()),
            None if self.sides.file.is_reversed => {
                "the old database (the source) does not equal Spanner (the target); mend any letters \
                 of `spanferry dlq list`, then write each other row that differs again in Spanner, \
                 or mend it in the old database"
                    .into()
            }
            None => {
                "the target does not equal the source; mend any letters of `spanferry dlq list`, \
                 then the rest with `spanferry verify --repair`"
                    .into()
            }
        }))
    }

    /// Without notes, a commit could have changed a row after it was compared.
    async fn require_notes(&self) -> Result<(), Halt> {
        if self.tracker.notes > 0
            || self.sides.file.is_reversed
            || status(&self.sides.file).await?.ledger.commits == self.commits
        {
            return Ok(());
        }
        let obstacle = "the job does not tell which rows it writes; restart it with this release";
        Err(Halt::Obstacle(obstacle.into()))
    }

    /// While the source is written, changes may wait for a moment.
    async fn require_no_letters(&self, is_final: bool) -> Result<(), Halt> {
        let totals = status(&self.sides.file).await?.ledger.totals;
        if totals.severe == 0 && (totals.retry == 0 || !(is_final || self.options.dry_run)) {
            return Ok(());
        }
        Err(Halt::Obstacle(format!(
            "{} retry and {} severe letters remain; see `spanferry dlq list`, and replay or discard them",
            totals.retry, totals.severe
        )))
    }
}

/// Runs one of the user's commands. Its output goes to standard error, to keep the result apart.
async fn call(name: &str, command: &[String], folder: &Path) -> Result<(), Fault> {
    let Some((program, arguments)) = command.split_first() else { return Ok(()) };
    let mut command = tokio::process::Command::new(program);
    command.args(arguments).current_dir(folder).stdin(Stdio::null()).stdout(std::io::stderr());
    let cause = match command.kill_on_drop(true).status().await {
        Ok(status) if status.success() => return Ok(()),
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    Err(LiveError::Failed(format!("the {name} command `{program}` failed: {cause}")).into())
}
