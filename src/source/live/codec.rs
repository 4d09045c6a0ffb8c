//! How the messages between a live source's workers and processes are packed.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::db::driver::LiveError;

pub fn encode<T: Serialize>(message: &T) -> Result<Vec<u8>, LiveError> {
    bincode::serialize(message).map_err(garbled)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, LiveError> {
    bincode::deserialize(bytes).map_err(garbled)
}

fn garbled(error: bincode::Error) -> LiveError {
    LiveError::Failed(format!(
        "a message between workers is garbled: {error}; run one release everywhere"
    ))
}
