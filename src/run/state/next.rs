//! The one command that takes a job further.

use serde::Serialize;

use super::{Facts, PIPELINE, Stage, Step};
use crate::model::{Remedy, Wait, WaitKind};
use crate::run::reverse::Saved;
use crate::run::status::Status;
use crate::source::Progress;

const AGAIN: &str = "starts the job again, once you have mended the cause";
const GOES_ON: &str = "goes on from the checkpoint";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Next {
    pub command: String,
    /// What it does, to be read after the command.
    pub purpose: &'static str,
}

impl Next {
    pub(super) fn naming(self, pipeline: &str) -> Self {
        let command = self.command.replacen(&format!(" {PIPELINE}"), &format!(" {pipeline}"), 1);
        Self { command, ..self }
    }
}

fn next(words: &str, purpose: &'static str) -> Option<Next> {
    Some(Next { command: format!("spanferry {words}"), purpose })
}

fn letters() -> Option<Next> {
    next(
        "dlq list PIPELINE",
        "shows the letters. Mend their causes and replay them, or discard them",
    )
}

/// A job, with the figures of the direction that it has now.
pub struct Situation<'a> {
    pub facts: &'a Facts,
    pub stage: Stage,
    pub status: &'a Status,
}

impl Situation<'_> {
    /// `None` while there is nothing to do but wait.
    pub fn next(&self, gravest: Option<&Wait>) -> Option<Next> {
        let Some(wait) = gravest else { return self.by_stage() };
        match wait.kind {
            WaitKind::Failed | WaitKind::SchemaChange => self.mend(wait),
            WaitKind::Silent => self.restart("takes over from the checkpoint"),
            WaitKind::Resume => self.start(GOES_ON),
            WaitKind::Breaker => letters(),
            WaitKind::Throttle => self.by_stage(),
            _ => None,
        }
    }

    /// A run by hand would be a second copy of a job that a server runs.
    fn is_served(&self) -> bool {
        self.facts.server.is_some() || self.status.is_served
    }

    fn start(&self, purpose: &'static str) -> Option<Next> {
        match self.stage {
            _ if self.is_served() => next(&format!("job resume {}", self.facts.name), purpose),
            Stage::FlowingBack => next("reverse PIPELINE --follow", purpose),
            _ if self.facts.is_live => next("run PIPELINE --follow", purpose),
            _ => next("run PIPELINE", purpose),
        }
    }

    /// For a job that may still have its process, which a server does not replace unasked.
    fn restart(&self, purpose: &'static str) -> Option<Next> {
        if !self.is_served() {
            return self.start(purpose);
        }
        let purpose = "ends its process. Update the job if its file has changed, then resume it";
        next(&format!("job pause {}", self.facts.name), purpose)
    }

    fn mend(&self, wait: &Wait) -> Option<Next> {
        let has_failed = wait.kind == WaitKind::Failed;
        let is_applied = has_failed && self.facts.has_done(Step::Schema, wait.since);
        match wait.remedy {
            Some(Remedy::Recopy) => next(
                "recopy PIPELINE --all",
                "copies every table again, and follows the log from now on",
            ),
            Some(Remedy::Schema) if !is_applied => {
                next("schema PIPELINE --apply", "brings the target to the source's schema")
            }
            Some(Remedy::LossySchema) if !is_applied => next(
                "schema PIPELINE --apply --yes",
                "DELETES the data of what the source has dropped or replaced, also in the target. \
                 Read the statements first",
            ),
            Some(Remedy::Reset) => next(
                "reset PIPELINE",
                "starts over, which OVERWRITES or deletes the target's rows. Run it only if the \
                 application has not moved there",
            ),
            Some(Remedy::Letters) if self.status.ledger.totals.severe > 0 => letters(),
            Some(Remedy::GiveUp) => next(
                "cleanup PIPELINE",
                "ENDS the way back for good, and removes what is left of the job. Run it only if \
                 the changes are gone",
            ),
            _ if has_failed => self.start(AGAIN),
            _ => self.restart(AGAIN),
        }
    }

    fn by_stage(&self) -> Option<Next> {
        let Self { facts, stage, status } = *self;
        let totals = &status.ledger.totals;
        // A copy, or a log that has not been read yet, brings most of what letters wait for.
        let is_stuck = stage != Stage::Copying && (status.running || !facts.is_live);
        match stage {
            Stage::New if facts.can_cut_over && facts.done.is_none() => next(
                "schema PIPELINE --apply",
                "creates the target's tables. If they are there, start the job with `run --follow`",
            ),
            Stage::New => {
                self.start("starts the job. To find what would go wrong, run `check` first")
            }
            Stage::CleanedUp => None,
            Stage::CutOver | Stage::CutBack if facts.has_done(Step::Cleanup, status.saved_at) => {
                None
            }
            Stage::CutOver | Stage::CutBack => {
                next("cleanup PIPELINE", "removes whatever is left of the job on both sides")
            }
            _ if totals.severe > 0 || (totals.retry > 0 && is_stuck) => letters(),
            Stage::FlowingBack if !status.running => self.start("keeps the old database current"),
            _ if !status.running => self.start(GOES_ON),
            Stage::FlowingBack => self.on_the_way_back(),
            Stage::Following | Stage::Verified if facts.can_cut_over => self.on_the_way_there(),
            _ => None,
        }
    }

    fn on_the_way_there(&self) -> Option<Next> {
        let refusal = self.facts.refusal.as_ref();
        let lacks_rules = refusal.is_some_and(|it| {
            it.remedy == Some(Remedy::Schema) && !self.facts.has_done(Step::Schema, Some(it.at))
        });
        match &self.facts.verification {
            Some(last) if last.differing.values().any(|&mismatches| mismatches > 0) => {
                next("verify PIPELINE --repair", "has the job read the rows that differ again")
            }
            Some(last) if !last.equal => next(
                "verify PIPELINE",
                "compares again, once you have mended what its report names",
            ),
            _ if lacks_rules || self.facts.has_done(Step::Tables, None) => {
                next("schema PIPELINE --apply", "adds the indexes and constraints")
            }
            _ if refusal.is_some_and(|it| it.remedy.is_none()) => next(
                "check PIPELINE",
                "lists what made `cutover` refuse, with the remedies. Run it until it finds no \
                 problem",
            ),
            Some(last) if last.complete => next(
                "cutover PIPELINE",
                "compares every row again and ends the migration, once the source's writers have \
                 stopped",
            ),
            _ => next("verify PIPELINE", "compares every row with the source"),
        }
    }

    fn on_the_way_back(&self) -> Option<Next> {
        let Status { position, progress, .. } = self.status;
        if self.facts.differs() {
            let purpose = "compares again. First write each row that differs again in Spanner, or \
                mend it in the old database";
            next("verify PIPELINE", purpose)
        } else if Saved::read(position.as_ref()).is_ok_and(|it| !it.notices.is_empty()) {
            next("verify PIPELINE", "compares every row of the old database with Spanner")
        } else if progress.warnings.iter().any(|it| !Progress::tells_of_a_purge(it)) {
            next("check PIPELINE", "lists what keeps rows from coming back, with the remedies")
        } else {
            let purpose = "returns to the old database, should you need to, once Spanner's writers \
                have stopped";
            next("cutback PIPELINE", purpose)
        }
    }
}
