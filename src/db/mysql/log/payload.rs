//! Unpacks a compressed transaction, one event at a time.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use mysql_async::binlog::events::{
    BinlogEventHeader, Event as Sent, FormatDescriptionEvent, TransactionPayloadEvent,
};
use mysql_async::binlog::{BinlogVersion, TransactionPayloadCompressionType as Compression};

/// Where an event's header has its size.
const SIZE_AT: usize = 9;

pub struct Payload {
    events: Box<dyn BufRead + Send + Sync>,
    /// It says that events have no checksum, as those in a payload do not.
    format: FormatDescriptionEvent<'static>,
}

impl Payload {
    pub fn open(sent: &Sent) -> io::Result<Self> {
        let payload = sent.read_event::<TransactionPayloadEvent<'_>>()?;
        let bytes = Cursor::new(payload.payload_raw().to_vec());
        let events: Box<dyn BufRead + Send + Sync> = match payload.algorithm() {
            Compression::NONE => Box::new(bytes),
            Compression::ZSTD => Box::new(BufReader::new(zstd::Decoder::with_buffer(bytes)?)),
        };
        Ok(Self { events, format: FormatDescriptionEvent::new(BinlogVersion::Version4) })
    }

    pub fn next(&mut self) -> io::Result<Option<Sent>> {
        if self.events.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut event = vec![0; BinlogEventHeader::LEN];
        self.events.read_exact(&mut event)?;
        let size = u32::from_le_bytes(std::array::from_fn(|at| event[SIZE_AT + at])) as usize;
        let rest = size.saturating_sub(event.len()) as u64;
        self.events.by_ref().take(rest).read_to_end(&mut event)?;
        // The library panics at an event that is cut short.
        if event.len() != size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Sent::read(&self.format, &event[..]).map(Some)
    }
}
