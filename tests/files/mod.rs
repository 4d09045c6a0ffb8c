//! Datastream's files: their formats, and the source that reads them.

mod acknowledgement;
mod avro;
pub mod bucket;
mod flat;
mod json;
mod lanes;
pub mod mutations;
pub mod properties;
mod saved;
pub mod source;

use std::io::Write;

use spanferry::internal::format::Decoded;
use spanferry::internal::model::{Change, Op, Row, Shape, Value};

use properties::{cut, decode_cuts, shown};

use crate::support::sample;

fn decode(file: &[u8]) -> Decoded {
    decode_cuts(&cut(file, 100_000, 200_000, 1))
}

fn read(file: &[u8]) -> Vec<String> {
    shown(&decode(file))
}

fn notes() -> Shape {
    sample::shape("notes", &["id", "text"], &["id"])
}

fn inserts(ids: std::ops::Range<i64>) -> Vec<Change> {
    let row = |id| Row::of([Value::Int(id), Value::Text("é")]);
    ids.map(|id| sample::change(Op::Insert, id as u64, row(id))).collect()
}

/// How [`inserts`] are [`shown`].
fn rows(ids: std::ops::Range<i64>) -> Vec<String> {
    ids.map(|id| format!("{id}, \"é\"")).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}
