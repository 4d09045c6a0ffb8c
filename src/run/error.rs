//! What can go wrong with a job as a whole.

use super::binding::BindingError;
use crate::beam;
use crate::model::{Classify, ErrorClass, Remedy};

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("a later run of this job has taken over, so this one stops; nothing is lost")]
    Fenced,
    #[error("the run was stopped before its end; run it again to resume from the checkpoint")]
    Stopped,
    #[error(
        "this job was cut over or cleaned up, so it applies nothing more: the target's rows are \
         the application's now. To migrate again, give a new job another target"
    )]
    Sealed,
    #[error(
        "{location} is the checkpoint of a job whose {what} is `{stored}`, not `{given}`. Resuming \
         from it would leave out what it has read: give this job its own `state.path`"
    )]
    OtherJob { location: String, what: &'static str, stored: String, given: String },
    #[error(
        "{read} records were read and {accounted} have an outcome, so no checkpoint is saved. A \
         step of your own must give one event for each that it takes; without one, this is a bug"
    )]
    Unbalanced { read: u64, accounted: u64 },
    #[error(
        "paused after {letters} severe letters within a minute (`dead_letters.pause_after`). See \
         `spanferry dlq list PIPELINE`, mend the cause, then run `spanferry dlq replay PIPELINE` or \
         start the job again"
    )]
    Paused { letters: u64 },
    #[error(
        "{location} was written by a process of the cluster, but process 0 does not find it; put \
         `dead_letters.path` in GCS or on a disk that all share"
    )]
    UnsharedLetters { location: String },
    #[error(
        "{location} lacks the checkpoint that process 0 has written; put `state.path` in GCS or on \
         a disk that all processes share"
    )]
    UnsharedState { location: String },
    #[error(
        "the job stopped before it had finished with the letters. It takes that up again when it \
         is resumed"
    )]
    Unfinished,
    #[error("the running job has another mapping than this file; restart it, then replay")]
    OtherMapping,
    #[error(transparent)]
    Binding(#[from] BindingError),
    #[error("{0}")]
    Unsupported(&'static str),
    /// What the running job answered to a request.
    #[error("{message}")]
    Answered { message: String, is_usage: bool, remedy: Option<Remedy> },
    #[error("{message}")]
    Dataflow { kind: beam::ErrorKind, message: String },
    #[error("the dataflow ended before its epochs did")]
    Interrupted,
    #[error(transparent)]
    ClusterOptions(beam::Error),
    #[error("cannot run the job in a child process: {0}")]
    Child(std::io::Error),
    #[error("the job's process ended with {0}; run it again to resume from the checkpoint")]
    Killed(std::process::ExitStatus),
}

impl Classify for JobError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::OtherJob { .. }
            | Self::Binding(_)
            | Self::UnsharedLetters { .. }
            | Self::UnsharedState { .. }
            | Self::OtherMapping
            | Self::ClusterOptions(_)
            | Self::Unsupported(_)
            | Self::Dataflow {
                kind: beam::ErrorKind::Invalid | beam::ErrorKind::Refused, ..
            }
            | Self::Answered { is_usage: true, .. } => ErrorClass::Usage,
            _ => ErrorClass::Failed,
        }
    }

    fn remedy(&self) -> Option<Remedy> {
        match self {
            Self::Paused { .. } => Some(Remedy::Letters),
            Self::Binding(error) => error.remedy(),
            Self::Answered { remedy, .. } => *remedy,
            _ => None,
        }
    }
}
