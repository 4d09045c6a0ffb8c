//! How far a shard has come, for the job and its checkpoint.

use tokio::time::Instant;

use super::Shard;
use crate::db::driver::LogPosition;
use crate::db::target::TargetError;
use crate::model::{ErrorClass, Fault, Timestamp, Version, Wait, WaitKind};
use crate::retry::Backoff;
use crate::source::live::Saved;
use crate::source::{LogReach, Progress, Retention};

/// The time that the job has reached is saved in this many steps over its log's retention, so that
/// an idle job writes few checkpoints.
const TIME_STEPS: u32 = 100;
const REMOVALS_AT_ONCE: usize = 32;

/// Whether work is held back until the position is durable.
#[derive(Default)]
pub struct Save {
    pub wanted: bool,
    /// What the position last given holds, and whether it was the wanted one.
    given: Option<(LogPosition, Option<String>, bool)>,
    /// The objects that it makes needless.
    spent: Vec<String>,
    /// The accepted schema that the durable position names.
    accepted: Option<String>,
}

/// Lasts from a failed call until the log arrives again. Each shard has its own pauses, so that the
/// others go on meanwhile.
pub struct Outage {
    /// The target's too, since a shard searches it for a cascade's rows.
    of: WaitKind,
    cause: String,
    backoff: Backoff,
    rests_until: Instant,
}

impl Outage {
    pub fn has_rested(&self) -> bool {
        Instant::now() >= self.rests_until
    }
}

impl Shard {
    pub(super) fn has_passed_goals(&self) -> bool {
        let reached = |goal| self.db.driver.reaches(&self.scanner.mark.position, goal);
        self.scanner.is_between_transactions()
            && self.goals.iter().chain(&self.further_goals).all(reached)
    }

    pub(super) fn is_quiet(&self) -> bool {
        let is_halted = self.order.whole.as_ref().is_some_and(|it| it.halt.is_some());
        !is_halted && !self.save.wanted && !self.is_at_barrier() && self.adopt_by.is_none()
    }

    pub fn is_caught_up(&self) -> bool {
        self.has_read_all()
            && (self.db.context.follow || !(self.deploys.is_busy() || self.keyless.is_merging()))
    }

    pub(super) fn has_read_all(&self) -> bool {
        let scanned = &self.scanner.mark.position;
        (!self.db.context.follow || self.scanner.is_drained())
            && self.scanner.is_open()
            && self.outage.is_none()
            && self.is_quiet()
            && self.has_passed_goals()
            && !self.copier.is_busy()
            && !self.keyless.has_due()
            && !self.rereads.is_busy(&self.db, scanned)
            && !self.inspector.is_busy(&self.db, scanned)
    }

    pub fn is_settled(&self) -> bool {
        self.is_quiet()
            && self.scanner.is_between_transactions()
            && self.copier.is_empty()
            && !self.keyless.has_due()
            && self.plans.recopy.is_empty()
            && self.rereads.is_settled()
    }

    pub fn log_reach(&self) -> LogReach {
        let is_held = self.is_at_barrier() || self.save.wanted;
        let number = |version: &Version| version.transaction().unwrap_or(0);
        LogReach {
            lineage: self.scanner.mark.lineage,
            transaction: number(&self.scanner.begun().1),
            continues: self.scanner.rows_given() > 0 && !is_held,
            rereading: self.rereads.rereading().map(number),
        }
    }

    pub fn is_at_boundary(&self) -> bool {
        !self.reach.inside
    }

    /// The same after each unfinished slice, oldest first.
    pub fn boundaries(&self) -> impl Iterator<Item = bool> {
        self.flights.iter().map(|reach| !reach.inside)
    }

    /// Whether its position covers all that this run and earlier ones have written.
    pub fn covers_target(&self) -> bool {
        self.unsaved_until.is_none()
            && !self.rereads.has_read_ahead
            && self.flights.is_empty()
            && self.is_at_boundary()
    }

    /// Whether it waits for nothing but its log.
    pub fn is_resting(&self) -> bool {
        let lacks_log =
            || self.scanner.is_asked() && self.outage.is_none() && !self.has_passed_goals();
        self.flights.is_empty()
            && self.is_settled()
            && (self.db.context.follow || lacks_log())
            && !self.deploys.is_busy()
    }

    pub async fn position(&mut self) -> Result<Saved, Fault> {
        let keyless = self.keyless.save(self.finished).await?;
        let mut plans = self.plans.clone();
        plans.stale.extend(self.keyless.behind().cloned());
        let step = self.retention.map(|kept| i64::from(kept.div_ceil(TIME_STEPS).max(1)));
        let saved = Saved {
            as_of: self.reach.as_of.zip(step).map(|(time, step)| time - time % step),
            shard: self.db.settings.shard.clone(),
            mark: self.reach.mark.clone(),
            accepted: self.accepted_name.clone(),
            plans,
            copies: self.copier.saved(),
            rereads: self.rereads.all().cloned().collect(),
            keyless,
        };
        self.save.spent.append(&mut self.rereads.spent);
        self.save.spent.append(&mut self.keyless.spent);
        self.save.given =
            Some((saved.mark.position.clone(), saved.accepted.clone(), self.save.wanted));
        Ok(saved)
    }

    /// Says whether the durable position names another accepted schema than before.
    pub fn saved(&mut self) -> bool {
        let Some((position, accepted, was_wanted)) = self.save.given.take() else { return false };
        self.scanner.confirm(&position);
        self.save.wanted &= !was_wanted;
        std::mem::replace(&mut self.save.accepted, accepted) != self.save.accepted
    }

    /// Removes the objects that the durable position has made needless.
    pub async fn tidy(&mut self) -> Result<(), Fault> {
        let (spent, state) = (&mut self.save.spent, &self.db.context.state);
        while !spent.is_empty() {
            let names = spent.split_off(spent.len().saturating_sub(REMOVALS_AT_ONCE));
            futures::future::try_join_all(names.iter().map(|name| state.delete(name))).await?;
        }
        Ok(())
    }

    /// The stored schemas that are still needed.
    pub fn schemas_in_use(&self) -> impl Iterator<Item = &String> {
        self.save.accepted.iter().chain(&self.accepted_name)
    }

    pub(super) fn is_untidy(&self) -> bool {
        !self.save.spent.is_empty()
    }

    /// Closes the log, and tells the server how far the job has durably come.
    pub async fn close(&mut self) -> Result<(), Fault> {
        self.scanner.close();
        match self.save.accepted {
            Some(_) => self.db.driver.confirm(&self.scanner.confirmed()).await,
            None => Ok(()),
        }
    }

    pub fn failures(&self) -> impl Iterator<Item = String> {
        self.copier.failures().map(str::to_owned).chain(self.inspector.failures())
    }

    /// A log is opened in the background, so a call that passes does not show that the source is back.
    pub(super) fn note_outage(&mut self, result: &Result<(), Fault>) {
        match result {
            Err(fault) if fault.class() == ErrorClass::Unavailable => {
                let mut backoff = self.outage.take().map(|it| it.backoff).unwrap_or_default();
                let rests_until = Instant::now() + backoff.pause_after(fault);
                let of = match fault.downcast_ref::<TargetError>() {
                    Some(_) => WaitKind::Target,
                    None => WaitKind::Source,
                };
                self.outage = Some(Outage { of, cause: fault.to_string(), backoff, rests_until });
            }
            _ if self.scanner.is_open() || self.barrier.pause.is_some() => self.outage = None,
            _ => {}
        }
    }

    fn waits(&self) -> Vec<Wait> {
        let known = || self.db.driver.cause_of_silence();
        let cause = || known().unwrap_or_else(|| "the source's log sends nothing".into());
        let silent = || self.scanner.silence().map(|_| cause());
        let causes = [
            match &self.outage {
                Some(outage) => (outage.of, Some(outage.cause.clone())),
                None => (WaitKind::Source, silent()),
            },
            (
                WaitKind::Throttle,
                self.copier.throttle.cause.clone().filter(|_| !self.copier.is_empty()),
            ),
        ];
        let wait =
            |(kind, cause): (WaitKind, Option<String>)| Some(kind.because(self.db.name(cause?)));
        let pause = self.barrier.pause.iter().map(|(wait, _)| wait.clone());
        pause.chain(causes.into_iter().filter_map(wait)).collect()
    }

    pub fn progress(&self) -> Progress {
        let behind = self.flights.front().and_then(|oldest| oldest.behind).or(self.reach.behind);
        let age = |time: Timestamp| (Timestamp::now().seconds() - time.seconds()).max(0) as f64;
        let is_known = self.scanner.is_open() || behind.is_some();
        let throttled = self.copier.throttle.cause.iter().filter(|_| !self.copier.is_empty());
        let paused = self.barrier.pause.iter().map(|(wait, _)| wait.cause.clone());
        let found = |is_problem: bool| {
            self.warnings.0.iter().filter(move |it| it.is_problem == is_problem).map(|it| &it.text)
        };
        let problems = self.deploys.refusals.iter().chain(found(true)).map(|it| self.db.name(it));
        let problems = Vec::from_iter(problems.chain(self.inspector.failures()));
        let advice = throttled.chain(found(false)).map(|it| self.db.name(it));
        let copying = self.copier.progress(&self.db);
        let (done, total) = self.copier.totals(&copying);
        let retention =
            self.reach.as_of.zip(self.retention).map(|(needed_from, kept_seconds)| Retention {
                shard: self.db.settings.shard.clone(),
                needed_from,
                kept_seconds,
                is_stream: false,
            });
        Progress {
            retention: Vec::from_iter(retention),
            done,
            total,
            waits: self.waits(),
            lag_seconds: match behind {
                _ if let Some(silence) = self.scanner.silence() => {
                    is_known.then(|| silence.as_secs_f64().max(behind.map_or(0.0, age)))
                }
                Some(_) if self.flights.is_empty() && self.is_caught_up() => Some(0.0),
                _ => is_known.then(|| behind.map_or(0.0, age)),
            },
            position: self.accepted_name.as_ref().map(|_| self.db.name(&self.reach.mark.position)),
            warnings: paused.chain(problems.iter().cloned()).chain(advice).collect(),
            problems,
            copying,
        }
    }
}
