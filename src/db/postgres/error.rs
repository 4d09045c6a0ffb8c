//! What can go wrong with a PostgreSQL source, and which of it passes by itself.

use std::io;
use std::time::Duration;

use crate::model::{Classify, ErrorClass};

#[derive(Debug, thiserror::Error)]
pub enum PostgresError {
    #[error("PostgreSQL source: {0}")]
    Settings(String),
    #[error("cannot connect to PostgreSQL at {place}: {cause}")]
    Connect { place: String, cause: io::Error },
    #[error("the connection to PostgreSQL broke: {0}")]
    Io(#[from] io::Error),
    #[error("PostgreSQL did not answer for {} seconds", .0.as_secs())]
    Silent(Duration),
    #[error(transparent)]
    Server(#[from] ServerError),
    #[error("PostgreSQL sent {0}")]
    Protocol(String),
    #[error("{cause}. {remedy}")]
    Unfit { cause: String, remedy: String },
    /// The catalog is read again on the next attempt.
    #[error("a table was altered in the source while it was being read")]
    Altered,
    #[error("the standby has replayed its log to {end}, and the job is at {goal}")]
    Replaying { end: String, goal: String },
    #[error(
        "{0}. An earlier run of the job still holds the slot, and may be frozen. End that run, or \
         give the PID to `pg_terminate_backend`; the server itself does so after `wal_sender_timeout`"
    )]
    SlotHeld(String),
    /// Leaves the driver as [`LiveError::LogLost`](crate::db::driver::LiveError).
    #[error("{0}")]
    LogLost(String),
}

/// Its detail is left out, since that may quote a row.
#[derive(Debug, Default, thiserror::Error)]
#[error("PostgreSQL: {message} (SQLSTATE {code})")]
pub struct ServerError {
    pub code: String,
    pub message: String,
}

impl PostgresError {
    /// Whether the server sent a SQLSTATE that starts with one of these.
    pub fn has_code(&self, codes: &[&str]) -> bool {
        matches!(self, Self::Server(error) if codes.iter().any(|code| error.code.starts_with(code)))
    }
}

/// A table or column that is no longer there.
pub const UNDEFINED: [&str; 2] = ["42P01", "42703"];

/// Lost connections, conflicts, shortages, a slot in use, a held lock, cancels and restarts.
const PASSING: [&str; 11] =
    ["08", "40", "53000", "53100", "53200", "53300", "55006", "55P03", "57014", "57P0", "25P03"];

impl Classify for PostgresError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Settings(_) => ErrorClass::Usage,
            // This is how TLS reports a refused certificate.
            Self::Connect { cause, .. } | Self::Io(cause)
                if cause.kind() == io::ErrorKind::InvalidData =>
            {
                ErrorClass::Failed
            }
            Self::Connect { .. }
            | Self::Io(_)
            | Self::Silent(_)
            | Self::Altered
            | Self::SlotHeld(_)
            | Self::Replaying { .. } => ErrorClass::Unavailable,
            Self::Server(_) if self.has_code(&PASSING) => ErrorClass::Unavailable,
            Self::Server(_) | Self::Protocol(_) | Self::Unfit { .. } | Self::LogLost(_) => {
                ErrorClass::Failed
            }
        }
    }
}
