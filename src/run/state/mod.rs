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
use self::next::Situation;
use self::notes::Copies;
pub use self::notes::{Done, Failure, Refusal, Starting, Step, Verification};
use super::checkpoint::{Consistency, Head};
use super::reverse::{self, Receipt, Saved};
use super::status::Status;
use crate::config::PipelineFile;
use crate::connect;
use crate::model::{Fault, Timestamp, Wait, WaitKind};
use crate::source::Progress;

/// Stands for the pipeline file in messages, and wherever its path is not known.
pub const PIPELINE: &str = "PIPELINE";
/// A start or a reply that takes longer than this needs a person.
const PATIENCE_SECONDS: f64 = 30.0;
/// A slot that nothing has read for the first is warned of. From the second, it needs a person.
const IDLE_SLOT_SECONDS: [f64; 2] = [3_600.0, 86_400.0];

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
    /// The same, and the last comparison found every row equal.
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
    pub name: String,
    pub status: Status,
    /// That of `reverse`, once a cutover has prepared it. The next four are then its own too.
    pub way_back: Option<Status>,
    pub starting: Option<Starting>,
    pub failure: Option<Failure>,
    pub verification: Option<Verification>,
    pub has_receipt: bool,
    pub done: Option<Done>,
    pub refusal: Option<Refusal>,
    pub is_live: bool,
    /// The source keeps its log for the job, however long that is away.
    pub has_slot: bool,
    /// Whether `verify` and `cutover` apply.
    pub can_cut_over: bool,
    pub server: Option<Served>,
}

/// What the job's server knows.
#[derive(Clone, Debug)]
pub struct Served {
    /// Why it has no run. That outranks what the last run left behind.
    pub wait: Option<Wait>,
}

impl Facts {
    /// It writes nothing.
    pub async fn read(file: &PipelineFile) -> Result<Self, Fault> {
        let (mut state, identity) = (connect::state(file).await?, connect::identity(file));
        let (head, done) = tokio::try_join!(Head::read(&state), Done::read(&state))?;
        if let Some(head) = &head {
            head.check_identity(&identity, &state)?;
        }
        let is_live = file.source.live().is_some();
        let mut facts = Self {
            status: Status::beside(head, &state).await?,
            can_cut_over: is_live && file.target.folder().is_none(),
            has_slot: identity.source == "postgres",
            name: identity.name,
            is_live,
            done,
            ..Self::default()
        };
        if facts.status.sealed {
            let reversed = reverse::begun(file).await?;
            facts.has_receipt = Receipt::read(reversed.as_ref().unwrap_or(file)).await?.is_some();
            if let Some(reversed) = reversed {
                state = connect::state(&reversed).await?;
                facts.way_back = Some(Status::read(&state).await?);
            }
        }
        (facts.refusal, facts.starting, facts.failure, facts.verification) = tokio::try_join!(
            Refusal::read(&state),
            Starting::read(&state),
            Failure::read(&state, facts.current().generation),
            Verification::read(&state)
        )?;
        if let Some(last) = facts.verification.as_mut().filter(|_| !facts.status.sealed) {
            last.outdated = last.copies.is_some_and(|then| then != Copies::of(&facts.status));
        }
        Ok(facts)
    }

    /// The status of the direction that the job has now.
    pub fn current(&self) -> &Status {
        self.way_back.as_ref().unwrap_or(&self.status)
    }

    fn differs(&self) -> bool {
        self.verification.as_ref().is_some_and(|it| !it.equal)
    }

    fn has_done(&self, step: Step, since: Option<Timestamp>) -> bool {
        self.done.as_ref().is_some_and(|done| done.step == step && Some(done.at) >= since)
    }

    fn stage(&self) -> Stage {
        let Status { sealed, saved_at, progress, ledger, .. } = &self.status;
        let is_verified = self.verification.as_ref().is_some_and(Verification::is_proof);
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
            None if is_verified && !ledger.needs_attention() => Stage::Verified,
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
    /// Those of the warnings that need a person.
    pub problems: Vec<String>,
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
    pub fn of(facts: Facts, pipeline: &str, now: Timestamp) -> Self {
        let (stage, mut status) = (facts.stage(), facts.current().clone());
        let mut waits = std::mem::take(&mut status.progress.waits);
        let mut warnings = status.progress.warnings.clone();
        warnings.retain(|warning| waits.iter().all(|wait| wait.cause != *warning));
        // The way back gives no advice.
        let is_way_back = stage == Stage::FlowingBack;
        let mut problems =
            if is_way_back { warnings.clone() } else { status.progress.problems.clone() };
        if let Some(wait) = why_not_running(&facts, &status) {
            (waits, status.running, status.paused) = (vec![wait], false, None);
        }
        if is_way_back || stage == Stage::CutBack {
            let reason = why_inconsistent(&facts, &status).filter(|_| is_way_back).map(Into::into);
            status.consistent = reason.is_none();
            let all = Consistency { consistent: status.consistent, reason, ..Default::default() };
            status.consistency = [(String::new(), all)].into();
        }
        if stage.is_final() {
            (waits, warnings, problems) = Default::default();
        }
        if !status.running || stage.is_final() {
            (status.progress.lag_seconds, status.metrics.records_per_second) = (None, None);
        }
        waits.sort_by_key(|wait| wait.kind);
        let is_starting = waits.first().is_some_and(|wait| wait.kind == WaitKind::Start);
        if let Some((warning, is_problem)) = cost_of_standing(&facts, stage, &status, now) {
            problems.extend((is_problem && !is_starting).then(|| warning.clone()));
            warnings.push(warning);
        }
        let with_path =
            |text: &String| text.replace(&format!(" {PIPELINE}"), &format!(" {pipeline}"));
        let shown = |Wait { kind, cause, since, .. }: &Wait| Waiting {
            kind: *kind,
            cause: with_path(cause),
            since: since.map(to_the_second),
            seconds: since.map(|it| now.seconds_since(it)),
        };
        let waiting: Vec<_> = waits.iter().map(shown).collect();
        let needs_attention = waiting.iter().any(Waiting::needs_a_person)
            || !problems.is_empty()
            || status.ledger.needs_attention()
            || (stage != Stage::New && facts.differs())
            || status.progress.copying.iter().any(|table| table.error.is_some());
        let next = Situation { facts: &facts, stage, status: &status }.next(waits.first());
        Self {
            stage,
            activity: activity(stage, waits.first(), status.running),
            // Once the job has ended, there is nothing that a person could do about it.
            needs_attention: needs_attention && !stage.is_final(),
            waiting,
            warnings: warnings.iter().map(with_path).collect(),
            problems: problems.iter().map(with_path).collect(),
            age_seconds: status.as_of.map(|it| now.seconds_since(it)),
            next: next.map(|it| it.naming(pipeline)),
            verification: facts.verification,
            status,
        }
    }

    /// Whether its figures and letters are those of the way back.
    pub fn is_way_back(&self) -> bool {
        matches!(self.stage, Stage::FlowingBack | Stage::CutBack)
    }
}

fn to_the_second(time: Timestamp) -> String {
    Timestamp::new(time.seconds(), 0).to_string()
}

/// `None` for a job that runs, or was stopped in good order.
fn why_not_running(facts: &Facts, status: &Status) -> Option<Wait> {
    let failed = facts.failure.as_ref().map(Failure::wait);
    match (facts.server.as_ref().and_then(|it| it.wait.clone()), failed) {
        (Some(wait), Some(Wait { since, remedy, .. })) if wait.kind == WaitKind::Failed => {
            Some(Wait { since, remedy, ..wait })
        }
        (Some(wait), _) => Some(wait),
        (None, failed) => {
            let cause = "its process has given no sign of life: it was killed, is frozen, has lost \
                a peer of its cluster, or goes by another clock";
            let heard_at = status.heard_at.filter(|_| !status.running);
            let ended = failed.or(heard_at.map(|at| WaitKind::Silent.because(cause).since(at)));
            let starting = facts.starting.as_ref().filter(|_| !status.running).map(Starting::wait);
            // What an earlier process left is of the past.
            ended.into_iter().chain(starting).max_by_key(|wait| wait.since)
        }
    }
}

/// The way back writes only whole transactions, so little can keep it from being consistent.
fn why_inconsistent(
    facts: &Facts,
    Status { ledger, progress, running, .. }: &Status,
) -> Option<&'static str> {
    if ledger.totals.severe + ledger.totals.skipped > 0 {
        Some("rows of Spanner's transactions are letters")
    } else if facts.differs() {
        Some("the last comparison found a difference")
    } else if !running {
        // Only a run finds the doubts, so its end must not clear them.
        Some("`reverse` is not running, so nothing watches the two sides")
    } else {
        let is_doubt = |warning: &String| !Progress::tells_of_a_purge(warning);
        progress.warnings.iter().any(is_doubt).then_some("the way back has a warning")
    }
}

/// What comes of a job that does not run, and whether that needs a person. It goes by the clock,
/// since no run is there to look.
fn cost_of_standing(
    facts: &Facts,
    stage: Stage,
    status: &Status,
    now: Timestamp,
) -> Option<(String, bool)> {
    let saved_at = status.saved_at?;
    let (since, seconds) = (to_the_second(saved_at), now.seconds_since(saved_at));
    let slot = "its replication slot keeps all of the log, which can fill the source's disk";
    if stage.is_final() {
        let letters = status.ledger.totals.retry + status.ledger.totals.severe;
        (letters > 0)
            .then(|| (format!("the job has ended with letters unapplied: {letters}"), false))
    } else if status.running {
        None
    } else if stage == Stage::FlowingBack {
        let slot = if facts.has_slot { format!(", and {slot}") } else { String::new() };
        let last = Saved::read(status.position.as_ref()).map(|it| it.last_change().timestamp());
        let since = last.map_or(since, to_the_second);
        Some((format!("nothing has flowed back since {since}{slot}"), true))
    } else if facts.has_slot && seconds > IDLE_SLOT_SECONDS[0] {
        let warning =
            format!("the job has not advanced since {since}, and {slot}; run it, or clean it up");
        Some((warning, seconds > IDLE_SLOT_SECONDS[1]))
    } else {
        None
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
