//! Errors that every engine shares.

use crate::model::{Classify, ErrorClass};

#[derive(Debug, thiserror::Error)]
pub enum LiveError {
    #[error("{0}")]
    Settings(String),
    /// The log no longer holds the job's position, for the cause given.
    #[error(
        "{0}. Changes may be missing, so the job stops here. Run `spanferry recopy PIPELINE \
         --all` to copy every table again and follow the log from now on"
    )]
    LogLost(String),
    /// The source has changed its schema, and the target has yet to follow.
    #[error(
        "table `{table}` has changed in the source, and the job is paused before its next change. \
         Apply this to the target, or adapt the mapping:\n{};", statements.join(";\n")
    )]
    Paused { table: String, statements: Vec<String> },
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
}

impl Classify for LiveError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Settings(_) => ErrorClass::Usage,
            Self::Unavailable(_) => ErrorClass::Unavailable,
            Self::LogLost(_) | Self::Paused { .. } | Self::Failed(_) => ErrorClass::Failed,
        }
    }
}
