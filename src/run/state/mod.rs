//! A job's state, worked out in one place for `status`, the API, the metrics and the page.
//!
//! [`Facts`] are what is stored about a job. [`State::of`] turns them into its stage, what it waits
//! for, the age of its figures, whether it needs a person, and the next step. Whatever shows a job
//! shows that, and judges nothing by itself.

mod next;
mod notes;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use self::next::Next;
pub use self::notes::{Failure, Verification};
use super::reverse::{self, Receipt};
use super::status::Status;
use crate::config::PipelineFile;
use crate::connect;
use crate::model::{Fault, Timestamp, Wait, WaitKind};

/// Stands for the pipeline file in messages, and wherever its path is not known.
pub const PIPELINE: &str = "PIPELINE";
/// A start or a reply that takes longer than this needs a person.
const PATIENCE_SECONDS: f64 = 30.0;

/// How far the migration has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// It has never run.
    New,
    /// Tables of a live source are being copied.
    Copying,
    /// It applies the source's changes.
    Following,
    /// The same, and the last `verify` found every table equal.
    Verified,
    CutOver,
    /// `reverse` applies the target's changes to the old database.
    FlowingBack,
    CutBack,
    /// `cleanup` ended it without a cutover.
    CleanedUp,
}

impl Stage {
    /// For people. Its code has `_` for the space.
    pub fn name(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Copying => "copying",
            Self::Following => "following",
            Self::Verified => "verified",
            Self::CutOver => "cut over",
            Self::FlowingBack => "flowing back",
            Self::CutBack => "cut back",
            Self::CleanedUp => "cleaned up",
        }
    }

    /// Whether no run is due.
    pub fn is_final(self) -> bool {
        matches!(self, Self::CutOver | Self::CutBack | Self::CleanedUp)
    }
}

/// What the job is doing about its stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Running,
    /// It goes on by itself once the cause has passed.
    Waiting,
    /// It goes on only when a person acts.
    Paused,
    Failed,
    /// It was killed or is frozen.
    Silent,
    Stopped,
    Finished,
}

/// What is stored about a job.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub status: Status,
    /// That of `reverse`, once a cutover has prepared it. The next three are then its own too.
    pub way_back: Option<Status>,
    pub failure: Option<Failure>,
    pub verification: Option<Verification>,
    pub has_receipt: bool,
    pub is_live: bool,
    /// Whether `verify` and `cutover` apply.
    pub can_cut_over: bool,
    pub server: Option<Served>,
}

/// What the job's server knows.
#[derive(Clone, Debug)]
pub struct Served {
    pub name: String,
    /// Why it has no run. That outranks what the last run left behind.
    pub wait: Option<Wait>,
}

impl Facts {
    /// It writes nothing.
    pub async fn read(file: &PipelineFile) -> Result<Self, Fault> {
        let (state, is_live) = (connect::state(file).await?, file.source.live().is_some());
        let (status, failure, verification) = tokio::try_join!(
            Status::read(&state),
            Failure::read(&state),
            Verification::read(&state)
        )?;
        let can_cut_over = is_live && file.target.folder().is_none();
        let mut facts =
            Self { status, failure, verification, is_live, can_cut_over, ..Self::default() };
        if facts.status.sealed {
            let reversed = reverse::begun(file).await?;
            facts.has_receipt = Receipt::read(reversed.as_ref().unwrap_or(file)).await?.is_some();
            if let Some(reversed) = reversed {
                let state = connect::state(&reversed).await?;
                facts.way_back = Some(Status::read(&state).await?);
                (facts.failure, facts.verification) =
                    tokio::try_join!(Failure::read(&state), Verification::read(&state))?;
            }
        }
        Ok(facts)
    }

    fn stage(&self) -> Stage {
        let Status { sealed, saved_at, progress, ledger, .. } = &self.status;
        let is_verified = self.verification.as_ref().is_some_and(|it| it.equal && it.complete);
        match &self.way_back {
            Some(back) if back.sealed && self.has_receipt => Stage::CutBack,
            Some(back) if back.sealed => Stage::CutOver,
            Some(_) => Stage::FlowingBack,
            None if *sealed && self.has_receipt => Stage::CutOver,
            None if *sealed => Stage::CleanedUp,
            None if saved_at.is_none() => Stage::New,
            None if self.is_live
                && (progress.position.is_none() || !progress.copying.is_empty()) =>
            {
                Stage::Copying
            }
            None if is_verified && ledger.totals.severe == 0 => Stage::Verified,
            None => Stage::Following,
        }
    }
}

/// A [`Wait`] as it is shown.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Waiting {
    pub kind: WaitKind,
    pub cause: String,
    pub since: Option<String>,
    pub seconds: Option<f64>,
}

impl Waiting {
    fn needs_a_person(&self) -> bool {
        match self.kind {
            WaitKind::Resume | WaitKind::Throttle => false,
            WaitKind::Start | WaitKind::Reply => self.seconds > Some(PATIENCE_SECONDS),
            _ => true,
        }
    }
}

/// A job as it is now.
#[derive(Clone, Debug, Serialize)]
pub struct State {
    pub stage: Stage,
    pub activity: Activity,
    /// The gravest first.
    pub waiting: Vec<Waiting>,
    /// Those of the progress that `waiting` does not tell.
    pub warnings: Vec<String>,
    pub needs_attention: bool,
    /// How old the figures are.
    pub age_seconds: Option<f64>,
    pub verification: Option<Verification>,
    pub next: Option<Next>,
    /// The figures: those of the way back, if there is one. Only a running job has a lag and a rate.
    #[serde(flatten)]
    pub status: Status,
}

impl State {
    /// `pipeline` is how commands name the file.
    pub fn of(mut facts: Facts, pipeline: &str, now: Timestamp) -> Self {
        let stage = facts.stage();
        let mut status = facts.way_back.take().unwrap_or_else(|| std::mem::take(&mut facts.status));
        let mut waits = std::mem::take(&mut status.progress.waits);
        let mut warnings = status.progress.warnings.clone();
        warnings.retain(|warning| waits.iter().all(|wait| wait.cause != *warning));
        if let Some(wait) = why_not_running(&facts, &status).filter(|_| !stage.is_final()) {
            (waits, status.running, status.paused) = (vec![wait], false, None);
        }
        if stage.is_final() {
            (waits, warnings) = Default::default();
        }
        if !status.running || stage.is_final() {
            (status.progress.lag_seconds, status.metrics.records_per_second) = (None, None);
        }
        if matches!(stage, Stage::FlowingBack | Stage::CutBack) {
            // It writes only whole transactions, but for their letters.
            let is_whole = status.ledger.totals.severe + status.ledger.totals.skipped == 0;
            status.consistent = stage == Stage::CutBack || (is_whole && warnings.is_empty());
        }
        waits.sort_by_key(|wait| wait.kind);
        let with_path =
            |text: &String| text.replace(&format!(" {PIPELINE}"), &format!(" {pipeline}"));
        let shown = |Wait { kind, cause, since }: &Wait| Waiting {
            kind: *kind,
            cause: with_path(cause),
            since: since.map(|it| Timestamp::new(it.seconds(), 0).to_string()),
            seconds: since.map(|it| now.seconds_since(it)),
        };
        let waiting: Vec<_> = waits.iter().map(shown).collect();
        let is_migrating = !stage.is_final() && stage != Stage::New;
        let differs = is_migrating && facts.verification.as_ref().is_some_and(|it| !it.equal);
        let is_at_risk = !stage.is_final()
            && (status.progress.is_log_in_danger()
                || (stage == Stage::FlowingBack && !warnings.is_empty())
                || status.progress.copying.iter().any(|table| table.error.is_some()));
        Self {
            stage,
            activity: activity(stage, waits.first(), status.running),
            needs_attention: waiting.iter().any(Waiting::needs_a_person)
                || status.ledger.needs_attention()
                || differs
                || is_at_risk,
            waiting,
            warnings: warnings.iter().map(with_path).collect(),
            age_seconds: status.as_of.map(|it| now.seconds_since(it)),
            next: next::step(&facts, stage, waits.first(), &status).map(|it| it.naming(pipeline)),
            verification: facts.verification,
            status,
        }
    }
}

/// `None` for a job that runs, or was stopped in good order.
fn why_not_running(facts: &Facts, status: &Status) -> Option<Wait> {
    let failure = facts.failure.as_ref().filter(|it| it.generation == status.generation);
    match (facts.server.as_ref().and_then(|it| it.wait.clone()), failure) {
        (Some(wait), Some(failure)) if wait.kind == WaitKind::Failed => {
            Some(wait.since(failure.at))
        }
        (Some(wait), _) => Some(wait),
        (None, Some(failure)) => Some(WaitKind::Failed.because(&failure.cause).since(failure.at)),
        (None, None) => {
            let cause = "its process has given no sign of life: it was killed, is frozen, or has \
                lost a peer of its cluster";
            status
                .heard_at
                .filter(|_| !status.running)
                .map(|since| WaitKind::Silent.because(cause).since(since))
        }
    }
}

fn activity(stage: Stage, gravest: Option<&Wait>, is_running: bool) -> Activity {
    use WaitKind::{Breaker, Failed, Resume, SchemaChange, Silent};
    match gravest.map(|wait| wait.kind) {
        _ if stage.is_final() => Activity::Finished,
        Some(Failed) => Activity::Failed,
        Some(Silent) => Activity::Silent,
        Some(Resume | SchemaChange | Breaker) => Activity::Paused,
        Some(_) => Activity::Waiting,
        None if is_running => Activity::Running,
        None => Activity::Stopped,
    }
}
