//! Errors of the system, as opposed to outcomes of a change.

use std::{error::Error, fmt, sync::Arc};

use super::Remedy;

/// What an error means for the job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorClass {
    /// It may pass by itself, so it is waited out.
    Unavailable,
    /// The pipeline file or the command is wrong.
    Usage,
    /// Anything else. The job stops with its checkpoint where it was.
    Failed,
}

/// An error that knows its class, and so converts into a [`Fault`].
pub trait Classify: Error + Send + Sync + 'static {
    fn class(&self) -> ErrorClass;

    /// Whether it only lost to another transaction, so that the next try may come soon.
    fn is_conflict(&self) -> bool {
        false
    }

    /// The step that its message names, unless the user must choose or starting again is enough.
    fn remedy(&self) -> Option<Remedy> {
        None
    }
}

/// Any module's error, with its class. Its message names the cause, the place and the remedy.
#[derive(Clone, Debug)]
pub struct Fault {
    class: ErrorClass,
    pub(crate) is_conflict: bool,
    pub(crate) remedy: Option<Remedy>,
    cause: Arc<dyn Error + Send + Sync>,
}

impl Fault {
    /// What it means for the job.
    pub fn class(&self) -> ErrorClass {
        self.class
    }

    /// The module's own error, if it is an `E`.
    pub(crate) fn downcast_ref<E: Error + 'static>(&self) -> Option<&E> {
        self.cause.downcast_ref()
    }
}

impl<E: Classify> From<E> for Fault {
    fn from(cause: E) -> Self {
        let (class, is_conflict, remedy) = (cause.class(), cause.is_conflict(), cause.remedy());
        Self { class, is_conflict, remedy, cause: Arc::new(cause) }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cause.fmt(f)
    }
}

impl Error for Fault {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.cause.source()
    }
}
