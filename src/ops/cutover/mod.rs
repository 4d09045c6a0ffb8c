//! Proves that the target equals a source whose writers have stopped, and ends the job.
//!
//! Every table is verified afresh while the writers still run. From before that begins, a tracker
//! learns of each row that changes: from the source's log, by the source's foreign keys, and from
//! the job's own commits. So each row is compared at least once after its last change, and when the
//! writers have stopped only the latest changes are left to compare.

mod changed;
mod children;
mod fitness;
mod links;
mod listener;
mod sequences;
mod spellings;
mod tracker;
mod writers;

use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use indicatif::ProgressBar;
use serde::Serialize;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::verify::sides::Sides;
use super::verify::{self, TableReport};
use crate::config::PipelineFile;
use crate::connect;
use crate::db::driver::LiveError;
use crate::model::{Fault, Timestamp};
use crate::run::watch::Watch;
use crate::run::{Request, status, submit};
use crate::store::versioned;
use changed::Changed;
use links::Links;
use sequences::Sequences;
use tracker::Tracker;
use writers::Writers;

/// InnoDB renews its list of transactions only once that has gone unread for 100 ms.
const PAUSE: Duration = Duration::from_millis(120);
/// Changed rows are compared before the freeze until that takes less than this, or so many times.
const SHORT_ROUND: Duration = Duration::from_secs(3);
const MOST_ROUNDS: usize = 4;
/// Under `state.path`. It tells a cutover's fence from that of a `cleanup` without one.
pub const RECEIPT: &str = "verify/cutover.json";

#[derive(Clone, Debug)]
pub struct Options {
    /// Neither stops the writers nor waits for them, alters no sequence and leaves the job alone.
    pub dry_run: bool,
    /// Accepts a target that lacks unique indexes or foreign keys which `schema` would give it.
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
    Fault(Fault),
}

impl From<Fault> for Halt {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

struct Cutover<'a> {
    sides: &'a Sides,
    options: &'a Options,
    tracker: Tracker<'a>,
    sequences: &'a mut Sequences,
    /// How many commits the job had made when the verification ended.
    commits: u64,
    /// What it is waiting for, in case it runs out of time.
    waiting: String,
}

pub async fn cutover(file: &PipelineFile, options: &Options) -> Result<Outcome, Fault> {
    let standing = status(file).await?;
    if standing.sealed {
        if has_receipt(file).await? {
            return Ok(Outcome { cut_over: true, earlier: true, ..Outcome::default() });
        }
        let message = "the job was cleaned up without a cutover, so nothing proved the target, and it \
            applies nothing more; `spanferry verify` compares it with the source";
        return Err(LiveError::Failed(message.into()).into());
    }
    if !standing.running && standing.position.is_some() {
        submit(file, Request::CatchUp(None)).await?;
    }
    let sides = Sides::open(file, true).await?;
    if standing.position.is_none() {
        let obstacle = Some("the job has never run; start it with `spanferry run`".into());
        return Ok(Outcome { obstacle, ..Outcome::default() });
    }
    let (mut changed, mut sequences) = (Changed::default(), Sequences::find(&sides).await?);
    let mut outcome = Outcome::default();
    match run(&sides, options, &mut changed, &mut sequences, &mut outcome).await {
        Ok(()) => outcome.cut_over = !options.dry_run,
        Err(Halt::Obstacle(obstacle)) => outcome.obstacle = Some(obstacle),
        Err(Halt::Fault(fault)) => return Err(fault),
    }
    let report = verify::Report::of(&file.name, changed.differing.into_values().collect());
    (outcome.mismatches, outcome.tables) = (report.mismatches, report.tables);
    (outcome.rechecked, outcome.sequences) = (changed.compared, sequences.statements);
    Ok(outcome)
}

pub async fn has_receipt(file: &PipelineFile) -> Result<bool, Fault> {
    Ok(connect::state(file).await?.read(RECEIPT).await?.is_some())
}

async fn run(
    sides: &Sides,
    options: &Options,
    changed: &mut Changed,
    sequences: &mut Sequences,
    outcome: &mut Outcome,
) -> Result<(), Halt> {
    options.stop.run_until_cancelled(admit(sides, options)).await.ok_or_else(interrupted)??;
    let links = Arc::new(Links::of(sides));
    let watch = Watch::begin(&sides.state, links.referred_columns(sides)).await?;
    let preparing = async {
        let (tracker, waiting) =
            (Tracker::start(sides, links, &watch, changed).await?, String::new());
        let mut cutover = Cutover { sides, options, tracker, sequences, commits: 0, waiting };
        cutover.prepare().await.map(|()| cutover)
    };
    let result = match options.stop.run_until_cancelled(preparing).await {
        Some(Ok(mut cutover)) if !options.dry_run => cutover.freeze(outcome).await,
        Some(result) => result.map(drop),
        None => Err(interrupted()),
    };
    // A request that stays behind lapses by itself.
    if let Err(fault) = watch.end().await {
        tracing::warn!("{fault}");
    }
    result
}

/// What can be refused before any row is read.
async fn admit(sides: &Sides, options: &Options) -> Result<(), Halt> {
    Writers::default().find(sides).await?;
    fitness::require_every_table(sides).await?;
    if !options.allow_schema_differences {
        fitness::require_rules(sides).await?;
    }
    for pair in sides.pairs.values().flatten() {
        if !sides.await_copy(pair).await? {
            return Err(Halt::Obstacle(format!("the job is still copying `{}`", pair.table.name)));
        }
    }
    Ok(())
}

fn interrupted() -> Halt {
    Halt::Fault(LiveError::Failed("the cutover was interrupted".into()).into())
}

impl Cutover<'_> {
    async fn freeze(&mut self, outcome: &mut Outcome) -> Result<(), Halt> {
        let Options { stop, timeout, .. } = self.options;
        let (file, frozen) = (&self.sides.file, Instant::now());
        let proving = tokio::time::timeout(*timeout, self.prove());
        let mut result = match stop.run_until_cancelled(proving).await {
            Some(Ok(result)) => result,
            Some(Err(_)) => Err(Halt::Obstacle(format!("after {timeout:?}, {}", self.waiting))),
            None => Err(interrupted()),
        };
        if result.is_ok() {
            result = self.fence().await.map_err(Halt::from);
        }
        if let (Err(_), Some(command)) = (&result, &file.cutover.unfreeze)
            && let Err(fault) = call("unfreeze", command, &file.base).await
        {
            tracing::error!("{fault}; the source's writers may still be stopped");
        }
        outcome.frozen_seconds = frozen.elapsed().as_secs_f64();
        result
    }

    async fn fence(&self) -> Result<(), Fault> {
        let receipt = serde_json::json!({"proven": Timestamp::now().to_string()});
        self.sides.state.write(RECEIPT, versioned::encode(&receipt)).await?;
        match submit(&self.sides.file, Request::Seal).await {
            // The seal is saved, so the writers must not be let back in.
            Err(_) if status(&self.sides.file).await.is_ok_and(|it| it.sealed) => Ok(()),
            result => result.map(drop),
        }
    }

    /// While the writers still run.
    async fn prepare(&mut self) -> Result<(), Halt> {
        tracing::info!("verifying every table");
        self.verify(Vec::from_iter(self.sides.pairs.keys().cloned()), true).await?;
        self.commits = status(&self.sides.file).await?.ledger.commits;
        tracing::info!("comparing the rows that have changed meanwhile");
        self.tracker.hear_catalog().await?;
        self.tracker.catch_up().await?;
        self.compare_whole().await?;
        self.require_no_letters(false).await?;
        self.sequences.advance(self.sides, true, self.options.dry_run).await?;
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

    /// From the freeze on.
    async fn prove(&mut self) -> Result<(), Halt> {
        if let Some(command) = &self.sides.file.cutover.freeze {
            self.waiting = "the freeze command has not ended".into();
            call("freeze", command, &self.sides.file.base).await?;
        }
        self.waiting = "the job has not applied the rest of the log; see `spanferry status`".into();
        let mut writers = Writers::default();
        writers.find(self.sides).await?;
        self.tracker.hear_log().await?;
        self.tracker.hear_catalog().await?;
        loop {
            let quiet_until = Instant::now() + self.options.quiet.max(PAUSE);
            let is_settled = self.drain().await?;
            if is_settled {
                self.tracker.hear_job().await?;
                self.tracker.compare_rows().await?;
                self.compare_whole().await?;
                self.sequences.advance(self.sides, false, false).await?;
                fitness::require_same_target(self.sides).await?;
            }
            tokio::time::sleep_until(quiet_until).await;
            // In this order, a transaction that commits in between is heard.
            let mut written = writers.find(self.sides).await?;
            written.extend(self.tracker.hear_log().await?);
            written.extend(self.tracker.hear_catalog().await?);
            self.tracker.hear_job().await?;
            if written.is_empty() && is_settled && self.tracker.changed.is_empty() {
                self.require_notes().await?;
                return self.require_no_letters(true).await;
            }
            if !written.is_empty() {
                let tables = Vec::from_iter(written).join(", ");
                self.waiting =
                    format!("the source is still being written ({tables}); stop its writers");
            }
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
        let (mut compared, ()) = tokio::try_join!(verifying, self.tracker.keep_up(&ended))?;
        let changed = &mut *self.tracker.changed;
        for (table, report) in compared.reports {
            match sides.pairs.get(&table) {
                Some(Ok(pair)) if report.is_equal() => {
                    changed.add(pair, compared.changing.remove(&table).unwrap_or_default());
                    changed
                        .whole
                        .extend((pair.is_numbered() && report.changing > 0).then_some(table));
                }
                _ => drop(changed.differing.insert(table, report)),
            }
        }
        self.require_no_difference()
    }

    /// Compares the tables that have changed in ways that name no rows.
    async fn compare_whole(&mut self) -> Result<(), Halt> {
        self.require_no_difference()?;
        match Vec::from_iter(std::mem::take(&mut self.tracker.changed.whole)) {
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
        let differing = &self.tracker.changed.differing;
        let unproven = differing.values().find_map(|it| Some((&it.table, it.error.as_ref()?)));
        Err(Halt::Obstacle(match unproven {
            Some((table, cause)) => format!("`{table}` was not compared: {cause}"),
            None if differing.is_empty() => return Ok(()),
            None => {
                "the target does not equal the source; mend it with `spanferry verify --repair`"
                    .into()
            }
        }))
    }

    async fn require_notes(&self) -> Result<(), Halt> {
        if self.tracker.notes > 0 || status(&self.sides.file).await?.ledger.commits == self.commits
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
