//! The job's own objects under `state.path`: JSON, each with the version of its format.

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::{Classify, ErrorClass, Fault};
use crate::store::{Generation, Store};

const FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("{location} cannot be read: {cause}. Restore it, or remove it to read all input again")]
    Unreadable { location: String, cause: serde_json::Error },
    #[error("{location} has format {format}, which this release cannot read; use a newer release")]
    LaterFormat { location: String, format: u32 },
}

impl Classify for DecodeError {
    fn class(&self) -> ErrorClass {
        ErrorClass::Failed
    }
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    format: u32,
    #[serde(flatten)]
    content: &'a T,
}

pub fn encode<T: Serialize>(content: &T) -> Bytes {
    // Only a map whose keys are not text can fail, and no stored type has one.
    serde_json::to_vec(&Versioned { format: FORMAT, content }).unwrap_or_default().into()
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8], location: String) -> Result<T, DecodeError> {
    #[derive(Deserialize)]
    struct Format {
        format: u32,
    }
    match serde_json::from_slice(bytes) {
        Ok(Format { format }) if format > FORMAT => {
            Err(DecodeError::LaterFormat { location, format })
        }
        read => read
            .and_then(|_| serde_json::from_slice(bytes))
            .map_err(|cause| DecodeError::Unreadable { location, cause }),
    }
}

pub async fn read<T: DeserializeOwned>(
    store: &Store,
    name: &str,
) -> Result<Option<(T, Generation)>, Fault> {
    let Some((bytes, generation)) = store.read(name).await? else { return Ok(None) };
    Ok(Some((decode(&bytes, store.location(name))?, generation)))
}
