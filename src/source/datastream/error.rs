//! What can keep Datastream's files from being read.

use crate::model::{Classify, ErrorClass};

#[derive(Debug, thiserror::Error)]
pub enum DatastreamError {
    #[error(
        "`source.pattern` matches the folder {0}, but not the files within it; end it in `/**` to \
         read them, or narrow it so that it matches only files"
    )]
    MatchesFolder(String),
    #[error("the subscription {name} is unavailable: {cause}")]
    Unavailable { name: String, cause: String },
    #[error(
        "the subscription {name} cannot be used: {cause}; check its name, and that the job has \
         the role Pub/Sub Subscriber on it"
    )]
    Subscription { name: String, cause: String },
    #[error(
        "the files that {0} told of were read, but Pub/Sub cannot show that it has no more, so the \
         target may lack changes; set `source.path` to the folder that Datastream writes to, or \
         run with `--follow`"
    )]
    Unproven(String),
    #[error("the list of files to read is garbled: {0}; run one release everywhere")]
    Garbled(String),
}

impl DatastreamError {
    pub fn garbled(cause: impl std::fmt::Display) -> Self {
        Self::Garbled(cause.to_string())
    }
}

impl Classify for DatastreamError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::MatchesFolder(_) | Self::Unproven(_) => ErrorClass::Usage,
            Self::Unavailable { .. } => ErrorClass::Unavailable,
            Self::Subscription { .. } | Self::Garbled(_) => ErrorClass::Failed,
        }
    }
}
