//! Cuts an Avro container into its blocks, and finds the next sound one after a flaw.

use std::{collections::VecDeque, sync::Arc};

use super::avro_events::Plan;
use super::unit::{Skipped, Unit};
use super::unpack::{Pending, Unpacker};
use crate::format::avro::container::{Codec, Marker};
use crate::format::avro::{AvroError, Input};
use crate::format::{Block, Content, LARGEST_RECORD};

/// A larger block is split between its records, into parts of about a quarter of this.
const LARGE_BLOCK: usize = 1 << 20;
/// A block's count and size take at most this many bytes.
const LONGEST_HEAD: usize = 20;

pub struct Blocks {
    pub plan: Arc<Plan>,
    codec: Codec,
    marker: Marker,
    parts: VecDeque<Block>,
    skipped: Option<Skipped>,
}

impl Blocks {
    pub fn new(plan: Arc<Plan>, codec: Codec, marker: Marker) -> Self {
        Self { plan, codec, marker, parts: VecDeque::new(), skipped: None }
    }

    pub fn next(&mut self, input: &mut Unpacker) -> Result<Option<Unit>, Pending> {
        loop {
            if let Some(part) = self.parts.pop_front() {
                return Ok(Some(Unit::Block(part)));
            }
            if let Some(skipped) = &mut self.skipped {
                let unit = skipped.through(&self.marker, input)?;
                self.skipped = None;
                return Ok(Some(unit));
            }
            input.fill_unit(LONGEST_HEAD)?;
            if input.buffer.is_empty() && input.flaw.is_none() {
                return Ok(None);
            }
            let mut head = Input(&input.buffer);
            let cause = match (head.length(), head.length()) {
                (Err(AvroError::Cut), _) | (Ok(_), Err(AvroError::Cut)) => "is cut off",
                (Ok(records), Ok(size @ ..=LARGEST_RECORD)) => {
                    let start = input.buffer.len() - head.0.len();
                    let end = start + size;
                    if !input.fill_unit(end + self.marker.len())? {
                        "is cut off"
                    } else if !self.resembles_marker(&input.buffer[end..]) {
                        "is corrupt: it does not end in the file's marker"
                    } else if let Some(damage) = self.open(input, records, start, end) {
                        return Ok(Some(Unit::Damaged(damage)));
                    } else {
                        continue;
                    }
                }
                (Ok(_), Ok(_)) => "passes the limit of 128 MiB",
                _ => "is corrupt: its length is invalid",
            };
            self.skipped = Some(Skipped::new(format!("the Avro block {cause}"), input));
        }
    }

    /// A marker with a few wrong bytes still shows where the next block starts.
    fn resembles_marker(&self, found: &[u8]) -> bool {
        self.marker.iter().zip(found).filter(|(one, other)| one == other).count() >= 12
    }

    /// Takes a block from the input and queues its records, or gives what is wrong with it.
    fn open(
        &mut self,
        input: &mut Unpacker,
        records: usize,
        start: usize,
        end: usize,
    ) -> Option<Content> {
        let (offset, whole) = (input.offset, input.take(end + self.marker.len()).freeze());
        let cause = match self.codec.decompress(&whole.slice(start..end)) {
            _ if whole[end..] != self.marker => "it does not end in the file's marker".into(),
            Err(error) => format!("it cannot be decompressed: {error}"),
            Ok(bytes) if records > bytes.len() || (records == 0) != bytes.is_empty() => {
                "its size does not fit its count of records".into()
            }
            Ok(bytes) => self.queue(Block { records: records as u64, offset, bytes }).err()?,
        };
        Some(Content::damaged(corrupt(records as u64, offset, cause), &whole))
    }

    fn queue(&mut self, block: Block) -> Result<(), String> {
        if block.bytes.len() <= LARGE_BLOCK {
            self.parts.extend((block.records > 0).then_some(block));
            return Ok(());
        }
        let parts = self.plan.split(&block, LARGE_BLOCK / 4);
        self.parts = parts.map_err(|cause| cause.to_string())?.into();
        Ok(())
    }
}

pub fn corrupt(records: u64, offset: u64, cause: impl std::fmt::Display) -> String {
    format!("the Avro block of {records} records at byte {offset} is corrupt: {cause}")
}
