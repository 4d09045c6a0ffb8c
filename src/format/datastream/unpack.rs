//! A file's bytes as they arrive, with gzip and UTF-16 undone a little at a time.

use std::{
    collections::VecDeque,
    io::{self, BufRead, ErrorKind, Read},
};

use bytes::{Buf, Bytes, BytesMut};
use encoding_rs::{DecoderResult, Encoding, UTF_8};
use flate2::bufread::MultiGzDecoder;

/// The most that one gzip file may expand to. Datastream's files end at about 1 GB.
const LARGEST_EXPANSION: u64 = 16 << 30;
const STEP: usize = 256 << 10;

/// The reader has to wait: for more input, or just for its next turn.
pub struct Pending;

#[derive(Default)]
pub struct Unpacker {
    /// What is unpacked and not yet taken.
    pub buffer: BytesMut,
    /// How many bytes were taken before `buffer`.
    pub offset: u64,
    /// Why the content ends early, once it has.
    pub flaw: Option<String>,
    /// How many more bytes to unpack in this turn.
    pub allowance: usize,
    plain: Arrivals,
    gzip: Option<Box<MultiGzDecoder<Arrivals>>>,
    utf16: Option<encoding_rs::Decoder>,
    /// Lines end in a lone CR.
    is_classic_mac: bool,
    is_over: bool,
    scratch: Vec<u8>,
}

/// Pieces of a file. Reading past them would block, unless the last has arrived.
#[derive(Default)]
struct Arrivals {
    pieces: VecDeque<Bytes>,
    is_complete: bool,
}

impl Unpacker {
    fn arrivals(&mut self) -> &mut Arrivals {
        self.gzip.as_mut().map_or(&mut self.plain, |gzip| gzip.get_mut())
    }

    pub fn feed(&mut self, piece: Bytes, is_last: bool) {
        let arrivals = self.arrivals();
        arrivals.pieces.extend((!piece.is_empty()).then_some(piece));
        arrivals.is_complete = is_last;
    }

    pub fn is_hungry(&mut self) -> bool {
        let arrivals = self.arrivals();
        arrivals.pieces.is_empty() && !arrivals.is_complete
    }

    pub fn is_gzip(&self) -> bool {
        self.gzip.is_some()
    }

    /// From the buffer's start on, the file is gzip.
    pub fn start_gzip(&mut self) {
        let mut arrivals = std::mem::take(&mut self.plain);
        arrivals.pieces.push_front(self.buffer.split().freeze());
        (self.gzip, self.is_over) = (Some(Box::new(MultiGzDecoder::new(arrivals))), false);
    }

    /// From the buffer's start on, the content is text. UTF-8 passes through without a copy.
    pub fn start_text(&mut self) {
        if let Some((encoding, _)) = Encoding::for_bom(&self.buffer)
            && encoding != UTF_8
        {
            self.utf16 = Some(encoding.new_decoder_with_bom_removal());
            let raw = self.buffer.split();
            self.append(&raw, self.is_over);
        }
    }

    pub fn start_classic_mac(&mut self) {
        self.is_classic_mac = true;
        end_lines_in_lf(&mut self.buffer);
    }

    /// Makes the buffer hold `size` bytes. Gives false if the content ends before that.
    pub fn fill(&mut self, size: usize) -> Result<bool, Pending> {
        while self.buffer.len() < size && !self.is_over {
            if self.allowance == 0 {
                return Err(Pending);
            }
            let unpacked = self.unpack_more()?;
            self.allowance = self.allowance.saturating_sub(unpacked);
        }
        Ok(self.buffer.len() >= size)
    }

    /// Unpacks all the rest without keeping it, so that `flaw` tells whether the file is sound.
    pub fn pass_over_rest(&mut self) -> Result<(), Pending> {
        loop {
            self.offset += self.buffer.len() as u64;
            self.buffer.clear();
            if !self.fill(1)? {
                return Ok(());
            }
        }
    }

    /// Like `fill`, for a unit that is then taken whole. The rest of its piece needs no copy.
    pub fn fill_unit(&mut self, size: usize) -> Result<bool, Pending> {
        if self.is_verbatim()
            && (1..size).contains(&self.buffer.len())
            && let Some(piece) = self.plain.pieces.front_mut()
            && let lacking = size - self.buffer.len()
            && lacking < piece.len()
        {
            self.buffer.extend_from_slice(&piece[..lacking]);
            piece.advance(lacking);
        }
        self.fill(size)
    }

    /// What follows the buffer, as far as that has arrived and needs no unpacking.
    pub fn upcoming(&self) -> &[u8] {
        self.plain.pieces.front().filter(|_| self.is_verbatim()).map_or(&[], |piece| piece)
    }

    fn is_verbatim(&self) -> bool {
        self.gzip.is_none() && self.utf16.is_none() && !self.is_classic_mac
    }

    pub fn take(&mut self, size: usize) -> BytesMut {
        self.offset += size as u64;
        self.buffer.split_to(size)
    }

    fn unpack_more(&mut self) -> Result<usize, Pending> {
        let Some(gzip) = &mut self.gzip else {
            let piece = match self.plain.pieces.pop_front() {
                None if !self.plain.is_complete => return Err(Pending),
                piece => piece.unwrap_or_default(),
            };
            let (size, is_last) =
                (piece.len(), self.plain.is_complete && self.plain.pieces.is_empty());
            if self.buffer.is_empty() && self.is_verbatim() {
                (self.buffer, self.is_over) = (piece.into(), is_last);
            } else {
                self.append(&piece, is_last);
            }
            return Ok(size);
        };
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.resize((2 * scratch.len()).clamp(8 << 10, STEP), 0);
        let result = gzip.read(&mut scratch);
        let size = *result.as_ref().unwrap_or(&0);
        let unpacked = self.offset + self.buffer.len() as u64;
        self.flaw = match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(Pending),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                Some(format!("the gzip file is cut off after {unpacked} bytes of content"))
            }
            Err(error) => Some(format!("the gzip file is corrupt: {error}")),
            Ok(_) if unpacked > LARGEST_EXPANSION => {
                Some("the gzip file expands past the limit of 16 GiB; split it".into())
            }
            Ok(_) => None,
        };
        self.append(&scratch[..size], size == 0 || self.flaw.is_some());
        self.scratch = scratch;
        Ok(size)
    }

    fn append(&mut self, mut bytes: &[u8], is_last: bool) {
        let start = self.buffer.len();
        self.is_over = is_last;
        match &mut self.utf16 {
            None => self.buffer.extend_from_slice(bytes),
            Some(decoder) => loop {
                let mut text = [0; 4_096];
                let (result, read, written) =
                    decoder.decode_to_utf8_without_replacement(bytes, &mut text, is_last);
                bytes = &bytes[read..];
                self.buffer.extend_from_slice(&text[..written]);
                match result {
                    DecoderResult::InputEmpty => break,
                    DecoderResult::OutputFull => {}
                    // This is not UTF-8 either, so its line becomes a letter.
                    DecoderResult::Malformed(..) => self.buffer.extend_from_slice(&[0xFF]),
                }
            },
        }
        if self.is_classic_mac {
            end_lines_in_lf(&mut self.buffer[start..]);
        }
    }
}

fn end_lines_in_lf(text: &mut [u8]) {
    text.iter_mut().filter(|byte| **byte == b'\r').for_each(|byte| *byte = b'\n');
}

impl BufRead for Arrivals {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        match self.pieces.front() {
            Some(piece) => Ok(piece),
            None if self.is_complete => Ok(&[]),
            None => Err(ErrorKind::WouldBlock.into()),
        }
    }

    fn consume(&mut self, size: usize) {
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(size);
        }
        self.pieces.pop_front_if(|piece| piece.is_empty());
    }
}

impl Read for Arrivals {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let size = self.fill_buf()?.read(out)?;
        self.consume(size);
        Ok(size)
    }
}
