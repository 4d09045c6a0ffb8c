//! What can keep Datastream's files from being read.

use crate::model::{Classify, ErrorClass};
use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum DatastreamError {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(
        "the input folder {0} does not exist; correct `source.path`, or run with --follow to wait \
         for it"
    )]
    NoFolder(String),
    #[error("{0}")]
    Setting(&'static str),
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
    #[error("the saved position cannot be read: {0}; restore the job's state, or `reset` the job")]
    Position(String),
}

impl Classify for DatastreamError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Store(error) => error.class(),
            Self::NoFolder(_) | Self::Setting(_) | Self::MatchesFolder(_) => ErrorClass::Usage,
            Self::Unavailable { .. } => ErrorClass::Unavailable,
            Self::Subscription { .. } | Self::Position(_) => ErrorClass::Failed,
        }
    }
}
