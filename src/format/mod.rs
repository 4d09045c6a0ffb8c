//! Bytes to changes and back.

pub mod avro;
pub mod datastream;
pub mod flat;
pub mod json;
pub mod sql;
pub mod ticdc;

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use datastream::Decoder;

use crate::model::Batch;

/// The most bytes in a line, or in an Avro block before or after decompression. Datastream's
/// events end at 100 MB.
pub const LARGEST_RECORD: usize = 128 << 20;
/// The most levels of arrays and objects in a value. MySQL's JSON ends at 100.
pub const DEEPEST_NESTING: usize = 128;
/// The most bytes of undecodable input that a letter keeps.
const LARGEST_KEPT: usize = 1 << 20;

/// Whole records of one file, cut so that any worker can decode them alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    /// The file.
    pub place: Arc<str>,
    /// The number of its first record within the file, counted from 1.
    pub first_record: u64,
    /// Replaces the `stream_name` of its events.
    pub stream: Option<Arc<str>>,
    pub content: Content,
}

/// The records of a [`Chunk`], decompressed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Content {
    /// An event a line. A blank line has a number, but is no record.
    JsonLines(Bytes),
    Avro {
        schema: Arc<str>,
        blocks: Vec<Block>,
    },
    /// Input that its source has already found to be undecodable.
    Damaged {
        message: String,
        raw: Bytes,
    },
}

/// Avro records, one after another.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub records: u64,
    /// Where in the file its block starts.
    pub offset: u64,
    pub bytes: Bytes,
}

/// One record, or a stretch of a file, that cannot be decoded. It counts as one record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Undecodable {
    pub place: Arc<str>,
    pub record: u64,
    /// The cause. It gives the bytes' place in the file where `raw` does not hold them.
    pub message: String,
    pub raw: Bytes,
}

/// What a chunk held.
#[derive(Debug, Default)]
pub struct Decoded {
    pub batches: Vec<Batch>,
    pub undecodable: Vec<Undecodable>,
}

impl Content {
    /// Undecodable input, with as much of it as a letter keeps.
    pub fn damaged(message: String, raw: &[u8]) -> Self {
        let (message, raw) = keep(message, raw);
        Self::Damaged { message, raw }
    }
}

impl Undecodable {
    fn new(place: &Arc<str>, record: u64, message: String, raw: &[u8]) -> Self {
        let (message, raw) = keep(message, raw);
        Self { place: Arc::clone(place), record, message, raw }
    }
}

fn keep(mut message: String, raw: &[u8]) -> (String, Bytes) {
    if raw.len() > LARGEST_KEPT {
        message.push_str("; the letter keeps the first MiB, and the file has the rest");
    }
    (message, Bytes::copy_from_slice(&raw[..raw.len().min(LARGEST_KEPT)]))
}
