//! Why the server, or its client, did not do what was asked.

use crate::model::{Classify, ErrorClass, Fault, Finding};
use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("{0}")]
    Malformed(String),
    #[error("the body is over {0} bytes")]
    TooLarge(usize),
    #[error(
        "the token is missing or wrong; send `Authorization: Bearer <token>`. It is the server's \
         SPANFERRY_API_TOKEN, or is in the file that the server named when it started"
    )]
    Unauthorized,
    #[error("{0}")]
    Forbidden(&'static str),
    #[error("there is no job named {0:?}")]
    NoJob(String),
    #[error("{0}")]
    Conflict(String),
    #[error("the pipeline was refused, and nothing changed")]
    Refused(Vec<Finding>),
    #[error("{0}")]
    Unavailable(String),
    /// The command line or the environment is wrong.
    #[error("{0}")]
    Usage(String),
    #[error("{0}")]
    Failed(String),
}

impl Classify for ControlError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Unavailable(_) => ErrorClass::Unavailable,
            Self::Failed(_) => ErrorClass::Failed,
            _ => ErrorClass::Usage,
        }
    }
}

impl From<Fault> for ControlError {
    fn from(fault: Fault) -> Self {
        match fault.class() {
            ErrorClass::Unavailable => Self::Unavailable(fault.to_string()),
            ErrorClass::Usage => Self::Usage(fault.to_string()),
            ErrorClass::Failed => Self::Failed(fault.to_string()),
        }
    }
}

impl From<StoreError> for ControlError {
    fn from(error: StoreError) -> Self {
        Fault::from(error).into()
    }
}
