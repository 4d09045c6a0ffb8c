//! Datastream's events, in Avro and in JSON lines.
//!
//! A source feeds a file to a [`Cutter`], which gives [`Chunk`]s; any worker's [`Decoder`] turns a
//! chunk into changes.

mod assembler;
mod avro_events;
mod blocks;
mod cutter;
pub(super) mod envelope;
mod json_events;
mod json_line;
mod lines;
mod unit;
mod unpack;

use std::sync::Arc;

use foldhash::HashMap;

pub use avro_events::Plans;
pub use cutter::{Cut, Cutter, Step};
pub use envelope::{change_type, is_made_up};

use super::{Chunk, Content, Decoded, Undecodable};
use crate::model::{Batch, Change, RowArena, Shape};
use assembler::Assembler;

/// An envelope alone takes about this many bytes of JSON.
const USUAL_LINE: usize = 512;

/// Decodes chunks. It remembers the schemas and shapes that it has met.
#[derive(Clone, Default)]
pub struct Decoder {
    plans: Plans,
    assembler: Assembler,
}

impl Decoder {
    pub fn decode(&mut self, chunk: &Chunk) -> Decoded {
        let mut out = Collector::new(chunk);
        match &chunk.content {
            Content::JsonLines(bytes) => json_events::decode(bytes, &mut self.assembler, &mut out),
            Content::Avro { schema, blocks } => match self.plans.get(schema) {
                Ok(plan) => plan.decode(blocks, &mut self.assembler, &mut out),
                Err(message) => out.refuse(chunk.first_record, message, &[]),
            },
            Content::Damaged { message, raw } => {
                out.refuse(chunk.first_record, message.clone(), raw);
            }
        }
        out.finish()
    }
}

/// Sorts the changes of a chunk into a batch for each shape.
struct Collector<'a> {
    chunk: &'a Chunk,
    decoded: Decoded,
    /// Holds the rows and details of all the changes.
    rows: RowArena,
    /// About how many changes there will be.
    expected: usize,
    /// The position of each batch, by the address of its shape.
    batches: HashMap<usize, usize>,
}

impl<'a> Collector<'a> {
    fn new(chunk: &'a Chunk) -> Self {
        let (expected, size) = match &chunk.content {
            Content::Avro { blocks, .. } => blocks.iter().fold((0, 0), |(records, size), block| {
                (records + block.records as usize, size + block.bytes.len())
            }),
            Content::JsonLines(bytes) => (bytes.len() / USUAL_LINE, bytes.len() / 2),
            Content::Damaged { .. } => (0, 0),
        };
        let (rows, expected) = (RowArena::with_capacity(size.min(1 << 20)), expected.min(8_192));
        Self { chunk, decoded: Decoded::default(), rows, expected, batches: HashMap::default() }
    }

    fn finish(mut self) -> Decoded {
        let changes = self.decoded.batches.iter_mut().flat_map(|batch| &mut batch.changes);
        self.rows.close(changes.flat_map(|change| [&mut change.row, &mut change.details]));
        self.decoded
    }

    /// The changes of this shape so far.
    #[inline]
    fn changes(&mut self, shape: &Arc<Shape>) -> &mut Vec<Change> {
        let index = match self.decoded.batches.last() {
            Some(last) if Arc::ptr_eq(&last.shape, shape) => self.decoded.batches.len() - 1,
            _ => self.position(shape),
        };
        &mut self.decoded.batches[index].changes
    }

    fn position(&mut self, shape: &Arc<Shape>) -> usize {
        let batches = &mut self.decoded.batches;
        *self.batches.entry(Arc::as_ptr(shape).addr()).or_insert_with(|| {
            let (shape, place) = (Arc::clone(shape), Arc::clone(&self.chunk.place));
            let changes = Vec::with_capacity(std::mem::take(&mut self.expected)).into();
            batches.push(Batch { shape, place, changes });
            batches.len() - 1
        })
    }

    fn refuse(&mut self, record: u64, message: String, raw: &[u8]) {
        self.decoded.undecodable.push(Undecodable::new(&self.chunk.place, record, message, raw));
    }

    /// Takes back all that was found from this record on.
    fn forget_from(&mut self, record: u64) {
        for batch in &mut self.decoded.batches {
            let kept = batch.changes.partition_point(|change| change.record < record);
            batch.changes.truncate(kept);
        }
        self.decoded.batches.retain(|batch| !batch.changes.is_empty());
        self.batches.clear();
        self.decoded.undecodable.retain(|undecodable| undecodable.record < record);
    }
}
