//! Why a run ended early.

use std::any::Any;
use std::fmt;

/// Any error that a user's code returns.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The pipeline or its options are wrong, and nothing ran.
    Invalid,
    /// A transform returned an error or panicked.
    Transform,
    /// A peer has another token, version or pipeline, and nothing ran.
    Refused,
    /// A peer died, froze or was cut off. Running the pipeline again waits for it.
    PeerLost,
    /// The run failed in another process.
    PeerFailed,
    /// A checkpoint could not be read or saved, or a later run has taken over its store.
    Checkpoint,
    /// The operating system denied a thread or a socket.
    System,
}

/// The first failure of a run.
pub struct Error {
    kind: ErrorKind,
    transform: Option<String>,
    cause: BoxError,
}

impl Error {
    pub(super) fn new(kind: ErrorKind, cause: impl Into<BoxError>) -> Self {
        Self { kind, transform: None, cause: cause.into() }
    }

    pub(super) fn in_transform(name: &str, cause: BoxError) -> Self {
        Self { kind: ErrorKind::Transform, transform: Some(name.to_owned()), cause }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The name of the transform that failed, after those of the composites around it: `a/b`.
    pub fn transform(&self) -> Option<&str> {
        self.transform.as_deref()
    }

    /// The error that the transform returned, or its panic's message. Other kinds have none.
    pub fn into_cause(self) -> Option<BoxError> {
        self.transform.map(|_| self.cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.transform {
            Some(name) => write!(f, "transform `{name}` failed: {}", self.cause),
            None => self.cause.fmt(f),
        }
    }
}

/// This is what `main` prints, so it is the message too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.cause.source()
    }
}

pub(super) fn from_panic(payload: Box<dyn Any + Send>) -> BoxError {
    let message = (payload.downcast_ref::<String>().map(String::as_str))
        .or_else(|| payload.downcast_ref::<&str>().copied())
        .unwrap_or("no message");
    format!("panicked: {message}").into()
}
