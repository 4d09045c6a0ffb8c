//! Errors that every engine shares.

use crate::model::{Classify, ErrorClass, Remedy};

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
        "the target's `{table}` does not fit the source, so {}. `spanferry schema PIPELINE --apply{}` \
         runs these statements and what goes with them; or adapt the mapping:\n{};",
        Self::PAUSED, if *loses { " --yes" } else { "" }, statements.join(";\n")
    )]
    Paused { table: String, statements: Vec<String>, loses: bool },
    #[error(
        "the source has renamed {old} to {new}, and [mapping] has rules for the old name only, so {}. \
         Move or remove them, and start the job again",
        Self::PAUSED
    )]
    Renamed { old: String, new: String },
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    Failed(String),
}

impl LiveError {
    /// A job's status has these words while it is [`LiveError::Paused`].
    pub const PAUSED: &str = "the job is paused before its next change";
}

impl Classify for LiveError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Settings(_) => ErrorClass::Usage,
            Self::Unavailable(_) => ErrorClass::Unavailable,
            Self::LogLost(_) | Self::Paused { .. } | Self::Renamed { .. } | Self::Failed(_) => {
                ErrorClass::Failed
            }
        }
    }

    fn remedy(&self) -> Option<Remedy> {
        match self {
            Self::LogLost(_) => Some(Remedy::Recopy),
            Self::Paused { loses: false, .. } => Some(Remedy::Schema),
            Self::Paused { loses: true, .. } => Some(Remedy::LossySchema),
            _ => None,
        }
    }
}
