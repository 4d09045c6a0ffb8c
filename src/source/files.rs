//! What the sources of files have in common.

use std::fmt::Display;

use serde::de::DeserializeOwned;

use crate::model::{Classify, ErrorClass, Fault};
use crate::store::Store;

#[derive(Debug, thiserror::Error)]
pub enum FilesError {
    #[error(
        "the input folder {0} does not exist; correct `source.path`, or run with --follow to wait \
         for it"
    )]
    NoFolder(String),
    #[error("{0}")]
    Setting(&'static str),
    #[error("the saved position cannot be read: {0}; restore the job's state, or `reset` the job")]
    Position(String),
}

impl Classify for FilesError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::NoFolder(_) | Self::Setting(_) => ErrorClass::Usage,
            Self::Position(_) => ErrorClass::Failed,
        }
    }
}

/// Refuses an input folder that is missing.
pub fn require_folder(store: &Store) -> Result<(), Fault> {
    if store.exists() {
        return Ok(());
    }
    Err(FilesError::NoFolder(store.location("")).into())
}

/// Reads the saved position of a source of this `kind`, in any format up to `newest`.
pub fn read_position<T: DeserializeOwned>(
    saved: &serde_json::Value,
    kind: &str,
    newest: u32,
) -> Result<T, Fault> {
    if saved["format"].as_u64() > Some(newest.into()) {
        return Err(bad_position("a newer Spanferry wrote it"));
    }
    T::deserialize(saved)
        .map_err(|error| bad_position(format!("it is not a {kind} source's ({error})")))
}

pub fn bad_position(cause: impl Display) -> Fault {
    FilesError::Position(cause.to_string()).into()
}
