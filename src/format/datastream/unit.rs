//! The pieces that lines and Avro blocks are both cut into.

use bytes::BytesMut;

use super::unpack::{Pending, Unpacker};
use crate::format::{Block, Content, LARGEST_KEPT};

/// The least that a file is cut into. Units do not depend on how the file arrives, so a run that
/// resumes finds the same ones.
pub enum Unit {
    Lines(BytesMut),
    Block(Block),
    Damaged(Content),
}

/// Input that is passed over up to the next delimiter.
pub struct Skipped {
    message: String,
    start: u64,
    kept: Vec<u8>,
}

impl Skipped {
    pub fn new(message: String, input: &Unpacker) -> Self {
        Self { message, start: input.offset, kept: Vec::new() }
    }

    /// Passes over the input through `delimiter`, or to its end.
    pub fn through(&mut self, delimiter: &[u8], input: &mut Unpacker) -> Result<Unit, Pending> {
        loop {
            let has_more = input.fill(delimiter.len())?;
            let found = memchr::memmem::find(&input.buffer, delimiter);
            let taken = input.take(match found {
                Some(at) => at + delimiter.len(),
                None if has_more => input.buffer.len() + 1 - delimiter.len(),
                None => input.buffer.len(),
            });
            let room = LARGEST_KEPT + 1 - self.kept.len();
            self.kept.extend_from_slice(&taken[..taken.len().min(room)]);
            if found.is_some() || !has_more {
                let flaw = input.flaw.take_if(|_| found.is_none());
                let cause = flaw.as_ref().unwrap_or(&self.message);
                let message = format!("{cause} (bytes {} to {})", self.start, input.offset);
                return Ok(Unit::Damaged(Content::damaged(message, &self.kept)));
            }
        }
    }
}
