//! Proves that the target equals a source whose writers have stopped, and ends the job.
//!
//! All whose cost follows the size of the data is done while the writers still run. Once they
//! stop, only the rows that the log names from then on are left to compare.

mod cascades;
mod changed;
mod cleanup;
mod listener;
mod sequences;
mod watch;
mod witness;
mod writers;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use indicatif::ProgressBar;
use serde::Serialize;
use tokio_util::sync::CancellationToken;

pub use cleanup::Leftovers;
pub use witness::witnessed;

use super::pipeline_file::PipelineFile;
use super::verify::balance::Balance;
use super::verify::pair::Member;
use super::verify::proof::{Proof, Proofs};
use super::verify::sides::Sides;
use super::verify::{self, TableReport};
use super::{Request, open, status, stored, submit};
use crate::model::{Fault, Timestamp};
use crate::source::live::LiveError;
use changed::Changed;
use listener::Listener;
use sequences::Sequences;

const PAUSE: Duration = Duration::from_millis(100);
/// Under `state.path`. It tells a cutover's fence from that of a `cleanup` without one.
const RECEIPT: &str = "verify/cutover.json";

#[derive(Clone, Debug)]
pub struct Options {
    /// Neither stops the writers nor waits for them, alters no sequence and leaves the job alone.
    pub dry_run: bool,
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
    sides: Sides,
    options: &'a Options,
    balance: Balance,
    changed: Changed,
    sequences: Sequences,
    is_frozen: bool,
    /// What it is waiting for, in case it runs out of time.
    waiting: String,
}

pub async fn cutover(file: &PipelineFile, options: &Options) -> Result<Outcome, Fault> {
    let standing = status(file).await?;
    if standing.sealed {
        if has_receipt(file).await? {
            return Ok(Outcome { cut_over: true, earlier: true, ..Outcome::default() });
        }
        let message = "the job was cleaned up without a cutover; `spanferry reset` starts it over";
        return Err(LiveError::Failed(message.into()).into());
    }
    if !standing.running && standing.position.is_some() {
        submit(file, Request::CatchUp(None)).await?;
    }
    let sides = Sides { runs_job: true, ..Sides::open(file).await? };
    if standing.position.is_none() {
        let obstacle = Some("the job has never run; start it with `spanferry run`".into());
        return Ok(Outcome { obstacle, ..Outcome::default() });
    }
    let (sequences, balance) = (Sequences::find(&sides).await?, Balance::open().await?);
    let (changed, waiting) = (Changed::default(), String::new());
    let mut cutover =
        Cutover { sides, options, balance, changed, sequences, is_frozen: false, waiting };
    let mut outcome = Outcome::default();
    match cutover.run(&mut outcome).await {
        Ok(()) => outcome.cut_over = !options.dry_run,
        Err(Halt::Obstacle(obstacle)) => outcome.obstacle = Some(obstacle),
        Err(Halt::Fault(fault)) => return Err(fault),
    }
    for table in cutover.changed.differing.keys() {
        Proofs::withdraw(&cutover.sides.state, table).await?;
    }
    let report = verify::Report::of(&file.name, cutover.changed.differing.into_values().collect());
    (outcome.mismatches, outcome.tables) = (report.mismatches, report.tables);
    (outcome.rechecked, outcome.sequences) =
        (cutover.changed.compared, cutover.sequences.statements);
    Ok(outcome)
}

async fn has_receipt(file: &PipelineFile) -> Result<bool, Fault> {
    Ok(open::state(file).await?.read(RECEIPT).await?.is_some())
}

impl Cutover<'_> {
    async fn run(&mut self, outcome: &mut Outcome) -> Result<(), Halt> {
        let Options { stop, timeout, dry_run, .. } = self.options;
        let interrupted =
            || Halt::Fault(LiveError::Failed("the cutover was interrupted".into()).into());
        let mut listener =
            stop.run_until_cancelled(self.prepare()).await.ok_or_else(interrupted)??;
        if *dry_run {
            return Ok(());
        }
        let (file, frozen) = (self.sides.file.clone(), Instant::now());
        let proving = tokio::time::timeout(*timeout, self.prove(&mut listener));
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
        self.sides.state.write(RECEIPT, stored::encode(&receipt)).await?;
        submit(&self.sides.file, Request::Seal).await.map(drop)
    }

    /// While the writers still run.
    async fn prepare(&mut self) -> Result<Listener, Halt> {
        let proofs = self.verify_unproven().await?;
        let mut listener = Listener::start(&self.sides).await?;
        self.sides.catch_up().await?;
        // The log will not name the rows that the job has yet to copy into these.
        let unlogged = self.sides.unsettled().await?.into_iter().filter_map(|(shard, table)| {
            let (pair, _) = self.sides.member(&shard, &table)?;
            (!pair.is_logged()).then(|| pair.table.name.clone())
        });
        let unlogged: Vec<_> = unlogged.collect();
        tracing::info!("comparing the rows that have changed since they were verified");
        for (name, pair) in &self.sides.pairs {
            if let Ok(pair) = pair
                && !self.sides.await_copy(pair).await?
            {
                return Err(Halt::Obstacle(format!("the job is still copying `{name}`")));
            }
            match (pair, proofs.tables.get(name)) {
                (Ok(pair), Some(proof))
                    if pair.is_keyed() && !pair.members.iter().any(Member::may_strand_rows) =>
                {
                    self.changed
                        .compare_since(&self.sides, pair, proof.since, &mut self.balance)
                        .await?;
                }
                _ => drop(self.changed.whole.insert(name.clone())),
            }
        }
        self.compare_changed().await?;
        self.require_no_letters(false).await?;
        self.sequences.advance(&self.sides, true, self.options.dry_run).await?;
        self.changed.hear(&self.sides, listener.writes().await?);
        self.sides.catch_up().await?;
        self.compare_changed().await?;
        self.changed.whole.extend(unlogged);
        if writers::find(&self.sides).await?.are_hidden {
            tracing::warn!(
                "the source does not show open transactions to this user, so end them when you \
                 stop the writers; or grant SELECT on performance_schema, or PROCESS"
            );
        }
        Ok(listener)
    }

    /// From the freeze on.
    async fn prove(&mut self, listener: &mut Listener) -> Result<(), Halt> {
        self.is_frozen = true;
        if let Some(command) = &self.sides.file.cutover.freeze {
            self.waiting = "the freeze command has not ended".into();
            call("freeze", command, &self.sides.file.base).await?;
        }
        self.waiting = "the job has not applied the rest of the log; see `spanferry status`".into();
        self.changed.hear(&self.sides, listener.writes().await?);
        loop {
            let quiet_until = tokio::time::Instant::now() + self.options.quiet;
            let is_settled = self.drain().await?;
            if is_settled {
                self.compare_changed().await?;
                self.sequences.advance(&self.sides, false, false).await?;
            }
            tokio::time::sleep_until(quiet_until.max(tokio::time::Instant::now())).await;
            let mut written = writers::find(&self.sides).await?.open;
            written.extend(self.changed.hear(&self.sides, listener.writes().await?));
            written.extend(self.rewritten().await?);
            if written.is_empty() && is_settled && self.changed.is_empty() {
                return self.require_no_letters(true).await;
            }
            if !written.is_empty() {
                let tables = Vec::from_iter(written).join(", ");
                self.waiting =
                    format!("the source is still being written ({tables}); stop its writers");
            }
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Verifies each table that has no clean verification under today's definitions.
    async fn verify_unproven(&mut self) -> Result<Proofs, Halt> {
        let latest = Proofs::latest(&self.sides.state).await?;
        let unproven = self.sides.pairs.iter().filter(|(name, pair)| {
            // One from before the job's first run says nothing of its copy.
            let holds = |proof: &&Proof| proof.report.is_equal() && proof.since != (0, 0);
            let proof = latest.tables.get(*name).filter(holds);
            pair.as_ref()
                .ok()
                .zip(proof)
                .is_none_or(|(pair, it)| it.fingerprint != pair.fingerprint())
        });
        let unproven: Vec<_> = unproven.map(|(name, _)| name.clone()).collect();
        if !unproven.is_empty() {
            tracing::info!("verifying {}", unproven.join(", "));
            self.verify(&unproven, false).await?;
        }
        Ok(Proofs::latest(&self.sides.state).await?)
    }

    /// `again` is for tables that were verified, and have changed in ways that name no rows.
    async fn verify(&mut self, tables: &[String], again: bool) -> Result<(), Halt> {
        let progress = self.options.progress.clone();
        let options = verify::Options {
            tables: Vec::new(),
            repair: false,
            totals: !again,
            restart: again,
            progress,
        };
        for (table, report) in verify::compare(&self.sides, tables, &options).await? {
            // Before the freeze, the log names the rows that kept changing if it names any.
            let is_named = !self.is_frozen
                && matches!(self.sides.pairs.get(&table), Some(Ok(pair)) if !pair.is_numbered());
            if !report.is_equal() {
                self.changed.differing.insert(table, report);
            } else if report.changing > 0 && again && !is_named {
                self.changed.whole.insert(table);
            }
        }
        self.require_no_difference()
    }

    async fn compare_changed(&mut self) -> Result<(), Halt> {
        self.changed.compare_heard(&self.sides, &mut self.balance).await?;
        let whole = Vec::from_iter(std::mem::take(&mut self.changed.whole));
        if !whole.is_empty() {
            self.verify(&whole, true).await?;
        }
        self.require_no_difference()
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

    /// The tables whose rows have changed unlogged since this was last asked.
    async fn rewritten(&mut self) -> Result<BTreeSet<String>, Fault> {
        let mut writes = listener::Writes::default();
        for shard in &mut self.sides.shards {
            let catalog = shard.driver.catalog().await?;
            let shapes = |of: &crate::source::live::Catalog| {
                Vec::from_iter(of.tables.iter().map(|it| it.shape()))
            };
            if shapes(&catalog) != shapes(&shard.catalog) {
                return Err(listener::interrupted());
            }
            for (old, new) in shard.catalog.tables.iter().zip(&catalog.tables) {
                if shard.driver.rewritten(old, new) {
                    let table = (shard.name.clone(), new.name.clone());
                    writes.tables.insert(table, listener::Written::Unknown);
                }
            }
            shard.catalog = catalog;
        }
        Ok(self.changed.hear(&self.sides, writes))
    }

    fn require_no_difference(&self) -> Result<(), Halt> {
        if self.changed.differing.is_empty() {
            return Ok(());
        }
        let remedy =
            "the target does not equal the source; mend it with `spanferry verify --repair`";
        Err(Halt::Obstacle(remedy.into()))
    }

    /// While the source is written, changes may wait for a moment.
    async fn require_no_letters(&self, is_final: bool) -> Result<(), Halt> {
        let ledger = status(&self.sides.file).await?.ledger;
        let mut pairs = self.sides.pairs.values().flatten();
        if pairs.any(|pair| pair.dropped_in(&ledger) != pair.dropped) {
            return Err(Halt::Obstacle("letters were discarded meanwhile; start again".into()));
        }
        let totals = ledger.totals;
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
