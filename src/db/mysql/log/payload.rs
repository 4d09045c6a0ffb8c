//! Unpacks a compressed transaction, one event at a time.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use super::sent::{HEADER_BYTES, Sent};
use crate::db::mysql::input::Input;

const ZSTD: usize = 0;
const UNCOMPRESSED: usize = 255;

pub struct Payload {
    events: Box<dyn BufRead + Send + Sync>,
    event: Vec<u8>,
}

impl Payload {
    pub fn open(data: &[u8]) -> io::Result<Self> {
        let (compression, bytes) = contents(Input(data)).ok_or(ErrorKind::InvalidData)?;
        let bytes = Cursor::new(bytes.to_vec());
        let events: Box<dyn BufRead + Send + Sync> = match compression {
            UNCOMPRESSED => Box::new(bytes),
            ZSTD => Box::new(BufReader::new(zstd::Decoder::with_buffer(bytes)?)),
            _ => return Err(io::Error::other("its compression is unknown")),
        };
        Ok(Self { events, event: Vec::new() })
    }

    pub fn is_over(&mut self) -> io::Result<bool> {
        Ok(self.events.fill_buf()?.is_empty())
    }

    pub fn next(&mut self) -> io::Result<Sent<'_>> {
        let mut header = [0; HEADER_BYTES];
        self.events.read_exact(&mut header)?;
        let size = Sent::of_header(&header).map_or(0, |sent| u64::from(sent.size));
        self.event.clear();
        header.as_slice().chain(&mut self.events).take(size).read_to_end(&mut self.event)?;
        // The events of a payload have no checksum.
        Sent::read(&self.event).ok_or(ErrorKind::UnexpectedEof.into())
    }
}

/// How the events are compressed, and their bytes. Numbered fields come before those.
fn contents(mut input: Input<'_>) -> Option<(usize, &[u8])> {
    const END: usize = 0;
    const SIZE: usize = 1;
    const COMPRESSION: usize = 2;
    let (mut size, mut compression) = (None, None);
    loop {
        match input.packed()? {
            END => return (size? == input.0.len()).then_some((compression?, input.0)),
            SIZE => size = Input(input.string()?).packed(),
            COMPRESSION => compression = Input(input.string()?).packed(),
            _ => _ = input.string()?,
        }
    }
}
