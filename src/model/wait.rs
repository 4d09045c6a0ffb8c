//! What keeps a job from going on.

use serde::{Deserialize, Serialize};

use super::{Remedy, Timestamp};

/// The kinds of wait, the gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitKind {
    /// The last run ended with an error.
    Failed,
    /// The run neither ended nor gives any sign of life.
    Silent,
    /// Its server is about to start it again.
    Restart,
    /// A person has paused it on its server.
    Resume,
    /// The target has yet to get a change of the source's schema.
    SchemaChange,
    /// The circuit breaker has tripped.
    Breaker,
    Source,
    Target,
    /// Its process has yet to take the checkpoint.
    Start,
    /// A call takes long, and has not failed.
    Reply,
    /// The copy spares the source. The log is still followed.
    Throttle,
}

impl WaitKind {
    /// Its name in JSON and in metrics.
    pub fn code(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    pub fn because(self, cause: impl ToString) -> Wait {
        Wait { kind: self, cause: cause.to_string(), since: None, remedy: None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub kind: WaitKind,
    /// For people, with the remedy.
    pub cause: String,
    /// A source leaves it out, and the run's heartbeat fills it in.
    pub since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<Remedy>,
}

impl Wait {
    pub fn since(self, since: Timestamp) -> Self {
        Self { since: Some(since), ..self }
    }
}

impl Timestamp {
    /// To the millisecond, and 0 if `earlier` is later, as by another machine's clock.
    pub(crate) fn seconds_since(self, earlier: Self) -> f64 {
        let millis = |it: Self| it.seconds() as f64 * 1e3 + f64::from(it.nanos() / 1_000_000);
        (millis(self) - millis(earlier)).max(0.0) / 1e3
    }
}
