//! What can go wrong with a store.

use crate::model::{Classify, ErrorClass};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// An outage, a timeout or a full disk. A write may have landed all the same.
    #[error("{location} is unavailable: {cause}")]
    Unavailable { location: String, cause: String },
    #[error("{location} was changed by another writer")]
    Conflict { location: String },
    #[error("access to {location} was refused: {cause}; check the credentials and permissions")]
    Denied { location: String, cause: String },
    #[error("{location} does not exist; check the path")]
    Missing { location: String },
    #[error("{location} cannot be used: {cause}")]
    Invalid { location: String, cause: &'static str },
    #[error("{location}: line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8")]
    NotText { location: String, line: usize },
    #[error("{location}: {cause}")]
    Failed { location: String, cause: String },
}

/// A read or listing that ran in the background has panicked.
impl From<tokio::task::JoinError> for StoreError {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::Failed { location: "a background read".into(), cause: error.to_string() }
    }
}

impl Classify for StoreError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Unavailable { .. } => ErrorClass::Unavailable,
            Self::Missing { .. } | Self::Invalid { .. } | Self::NotText { .. } => ErrorClass::Usage,
            Self::Conflict { .. } | Self::Denied { .. } | Self::Failed { .. } => ErrorClass::Failed,
        }
    }
}
