//! What can keep the storage target from being written.

use crate::model::{Classify, ErrorClass};

#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    #[error("{0}")]
    Setting(&'static str),
    #[error(
        "{0} holds files of another job, or of this one before its state was lost; give \
         `target.path` an empty folder"
    )]
    Taken(String),
    #[error(
        "this process does not see what process 0 wrote to `target.path` and `state.path`; put \
         both in GCS, or on a disk that all processes share"
    )]
    Unshared,
    #[error("{file} is damaged: {cause}; restore it")]
    Damaged { file: String, cause: String },
    #[error("{0}, and so has no commit timestamp; `reset` the job")]
    OutOfTimestamps(&'static str),
    #[error(
        "the source's log is behind the one that {0} was written from, as that of another server \
         may be, so its changes would count as older; give the job an empty `target.path` and \
         `state.path`"
    )]
    Rewound(String),
    #[error("the source does not suit a storage target: {0}")]
    Unsuitable(String),
    #[error(
        "an outage of `target.path` or `state.path` kept changes from being written; run the job \
         again to resume from the checkpoint"
    )]
    Interrupted,
}

impl Classify for StorageError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Setting(_) | Self::Taken(_) | Self::Unshared | Self::Unsuitable(_) => {
                ErrorClass::Usage
            }
            _ => ErrorClass::Failed,
        }
    }
}
