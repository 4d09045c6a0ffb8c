//! Cuts text into runs of whole lines.

use super::unit::{Skipped, Unit};
use super::unpack::{Pending, Unpacker};
use crate::format::LARGEST_RECORD;

/// A unit is the whole lines within this many bytes, or one longer line.
const RUN: usize = 16 << 10;

#[derive(Default)]
pub struct Lines {
    /// No line ends in this many bytes of the buffer.
    searched: usize,
    skipped: Option<Skipped>,
}

impl Lines {
    pub fn next(&mut self, input: &mut Unpacker) -> Result<Option<Unit>, Pending> {
        loop {
            if let Some(skipped) = &mut self.skipped {
                let unit = skipped.through(b"\n", input)?;
                *self = Self::default();
                return Ok(Some(unit));
            }
            // A unit that ends in the next piece is joined alone, so the rest of that needs no copy.
            if let (0, held @ 1..RUN) = (self.searched, input.buffer.len())
                && let Some((start, [_, ..])) = input.upcoming().split_at_checked(RUN - held)
                && let Some(end) = memchr::memrchr(b'\n', start)
                && input.fill_unit(held + end + 1)?
            {
                return Ok(Some(Unit::Lines(input.take(held + end + 1))));
            }
            let has_more = input.fill(RUN.max(self.searched + 1))?;
            let buffer = &input.buffer[..];
            let end = match self.searched {
                0 => memchr::memrchr(b'\n', &buffer[..RUN.min(buffer.len())]),
                searched => memchr::memchr(b'\n', &buffer[searched..]).map(|at| searched + at),
            };
            let size = end.map_or(buffer.len(), |end| end + 1);
            if end.is_none() && self.searched == 0 && has_more {
                self.searched = RUN;
            } else if size > LARGEST_RECORD || (end.is_none() && !has_more && input.flaw.is_some())
            {
                let message = "the line passes the limit of 128 MiB".into();
                self.skipped = Some(Skipped::new(message, input));
            } else if end.is_none() && has_more {
                self.searched = size;
            } else {
                self.searched = 0;
                return Ok((size > 0).then(|| Unit::Lines(input.take(size))));
            }
        }
    }
}
