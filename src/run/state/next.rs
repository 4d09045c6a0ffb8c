//! The one command that takes a job further.

use serde::Serialize;

use super::{Facts, PIPELINE, Stage};
use crate::model::{Wait, WaitKind};
use crate::run::status::Status;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Next {
    pub command: String,
    /// What it does, to be read after the command.
    pub purpose: &'static str,
}

impl Next {
    fn new(words: &str, purpose: &'static str) -> Option<Self> {
        Some(Self { command: format!("spanferry {words}"), purpose })
    }

    pub(super) fn naming(self, pipeline: &str) -> Self {
        let command = self.command.replacen(&format!(" {PIPELINE}"), &format!(" {pipeline}"), 1);
        Self { command, ..self }
    }

    /// The remedy that a message gives as a whole command.
    fn named_in(cause: &str) -> Option<Self> {
        let quoted = cause.split("`spanferry ").skip(1).filter_map(|rest| rest.split_once('`'));
        let is_plain = |word: &str| word.bytes().all(|it| it.is_ascii_lowercase() || it == b'-');
        // A table's name may stand in the message too, and must not pass for a command.
        let words = quoted.map(|(words, _)| words).find(|words| {
            words.contains(PIPELINE) && words.split(' ').all(|it| it == PIPELINE || is_plain(it))
        })?;
        Self::new(words, "is the remedy that the message names")
    }
}

/// `None` while there is nothing to do but wait.
pub fn step(facts: &Facts, stage: Stage, gravest: Option<&Wait>, status: &Status) -> Option<Next> {
    let start = |purpose| match (&facts.server, stage) {
        (Some(server), _) => Next::new(&format!("job resume {}", server.name), purpose),
        (_, Stage::FlowingBack) => Next::new("reverse PIPELINE --follow", purpose),
        _ if facts.is_live => Next::new("run PIPELINE --follow", purpose),
        _ => Next::new("run PIPELINE", purpose),
    };
    let letters = || {
        let purpose = "shows the letters. Mend their causes and replay them, or discard them";
        Next::new("dlq list PIPELINE", purpose)
    };
    if let Some(Wait { kind, cause, .. }) = gravest {
        match kind {
            WaitKind::Failed | WaitKind::SchemaChange => {
                let again = "starts the job again, once you have mended the cause";
                return Next::named_in(cause).or_else(|| start(again));
            }
            WaitKind::Silent if facts.server.is_some() => {
                let name = facts.server.as_ref().map_or("", |server| &server.name);
                return Next::new(&format!("job pause {name}"), "ends its process. Then resume it");
            }
            WaitKind::Silent => return start("takes over from the checkpoint"),
            WaitKind::Resume => return start("goes on from the checkpoint"),
            WaitKind::Breaker => return letters(),
            WaitKind::Throttle => {}
            _ => return None,
        }
    }
    let cleanup =
        || Next::new("cleanup PIPELINE", "removes whatever is left of the job on both sides");
    match stage {
        Stage::New => Next::new("check PIPELINE", "finds what would go wrong in a run"),
        Stage::CleanedUp => None,
        Stage::CutOver | Stage::CutBack => cleanup(),
        _ if status.ledger.totals.severe > 0 => letters(),
        Stage::FlowingBack if !status.running => start("keeps the old database current"),
        _ if !status.running => start("goes on from the checkpoint"),
        Stage::FlowingBack if !status.progress.warnings.is_empty() => {
            Next::new("verify PIPELINE", "compares every row of the old database with Spanner")
        }
        Stage::FlowingBack => Next::new(
            "cutback PIPELINE",
            "returns to the old database, should you need to, once Spanner's writers have stopped",
        ),
        Stage::Copying => None,
        _ if !facts.can_cut_over => None,
        Stage::Verified => Next::new(
            "cutover PIPELINE",
            "ends the migration, once the source's writers have stopped",
        ),
        Stage::Following if facts.verification.as_ref().is_some_and(|it| !it.equal) => {
            Next::new("verify PIPELINE --repair", "has the job read the rows that differ again")
        }
        Stage::Following => Next::new("verify PIPELINE", "compares every row with the source"),
    }
}
