//! The protocol's packets: three bytes of size, a number that counts up from each command, and a body.

use std::io::{self, ErrorKind};
use std::ops::Range;

use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::db::driver::socket::Socket;

/// A body of this size goes on in the next packet.
pub const FULL: usize = 0xFF_FFFF;
/// The highest `max_allowed_packet` of any server.
pub const LARGEST: usize = 1 << 30;
const HEADER: usize = 4;
/// Most connections get only short replies, so the buffer doubles from the one size to the other.
const FIRST_BYTES: usize = 8 << 10;
const BUFFER_BYTES: usize = 128 << 10;
/// A buffer that has grown beyond this shrinks again.
const MOST_KEPT_BYTES: usize = 2 << 20;

pub struct Packets {
    socket: Box<dyn Socket>,
    buffer: Vec<u8>,
    /// The body of the packet that was taken last.
    body: Range<usize>,
    unread: Range<usize>,
    /// How many unread bytes the next packet is known to need.
    wanted: usize,
    /// That of the next packet, in either direction.
    pub number: u8,
}

impl Packets {
    pub fn new(socket: Box<dyn Socket>, number: u8) -> Self {
        Self { socket, buffer: vec![0; FIRST_BYTES], body: 0..0, unread: 0..0, wanted: 0, number }
    }

    /// Drops what is unread, so that nothing from before TLS can pass for having come by it.
    pub fn into_socket(self) -> Box<dyn Socket> {
        self.socket
    }

    /// Moves on to the next packet, if all of it has arrived.
    #[inline]
    pub fn advance(&mut self) -> io::Result<bool> {
        let Some(size) = self.size_at(0, self.number)? else { return Ok(false) };
        if size == FULL {
            return self.join();
        }
        self.body = self.unread.start + HEADER..self.unread.start + HEADER + size;
        (self.unread.start, self.number) = (self.body.end, self.number.wrapping_add(1));
        Ok(true)
    }

    /// What [`Packets::advance`] came to, until more is received.
    #[inline]
    pub fn body(&self) -> &[u8] {
        &self.buffer[self.body.clone()]
    }

    pub async fn next(&mut self) -> io::Result<&[u8]> {
        while !self.advance()? {
            self.receive().await?;
        }
        Ok(self.body())
    }

    /// Waits for more bytes, once [`Packets::advance`] has found too few.
    pub async fn receive(&mut self) -> io::Result<()> {
        let was_filled = self.unread.end == self.buffer.len();
        let usual = BUFFER_BYTES.min(self.buffer.len() << usize::from(was_filled));
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
        }
        (self.body, self.unread) = (0..0, 0..self.unread.len());
        let size = usual.max(self.wanted).max(self.unread.end + 1);
        if self.buffer.len() < size {
            self.buffer.resize(size, 0);
        } else if self.buffer.len() > MOST_KEPT_BYTES && size == BUFFER_BYTES {
            self.buffer.truncate(size);
            self.buffer.shrink_to_fit();
        }
        match self.socket.read(&mut self.buffer[self.unread.end..]).await? {
            0 => return Err(io::Error::new(ErrorKind::UnexpectedEof, "connection closed")),
            size => self.unread.end += size,
        }
        Ok(())
    }

    /// Whether the server has neither sent more nor closed the connection, as far as is known by now.
    pub fn is_quiet(&mut self) -> bool {
        self.wanted = 0;
        self.unread.is_empty()
            && tokio::task::unconstrained(self.receive()).now_or_never().is_none()
    }

    pub async fn send(&mut self, body: &[u8]) -> io::Result<()> {
        let empty_end = body.len().is_multiple_of(FULL).then_some(&[][..]);
        for part in body.chunks(FULL).chain(empty_end) {
            let [low, middle, high, ..] = part.len().to_le_bytes();
            self.socket.write_all(&[&[low, middle, high, self.number], part].concat()).await?;
            self.number = self.number.wrapping_add(1);
        }
        self.socket.flush().await
    }

    /// The size of the packet that starts so far into the unread bytes, if all of it has arrived.
    #[inline]
    fn size_at(&mut self, offset: usize, number: u8) -> io::Result<Option<usize>> {
        let unread = &self.buffer[self.unread.start + offset..self.unread.end];
        let size = match unread.first_chunk() {
            Some(&[low, middle, high, found]) if found == number => {
                u32::from_le_bytes([low, middle, high, 0]) as usize
            }
            Some(_) => return Err(io::Error::other("packet out of order")),
            None => 0,
        };
        self.wanted = offset + HEADER + size;
        Ok((unread.len() >= HEADER + size).then_some(size))
    }

    /// Makes one body of a run of full packets and the one that ends it, if all have arrived.
    #[cold]
    fn join(&mut self) -> io::Result<bool> {
        let (mut full, mut number) = (0, self.number);
        let last = loop {
            match self.size_at(full * (HEADER + FULL), number)? {
                None => return Ok(false),
                Some(FULL) if full * FULL > LARGEST => {
                    return Err(io::Error::other("packet larger than any server sends"));
                }
                Some(FULL) => (full, number) = (full + 1, number.wrapping_add(1)),
                Some(size) => break size,
            }
        };
        let start = self.unread.start + HEADER;
        for part in 1..=full {
            let (from, size) =
                (start + part * (HEADER + FULL), if part < full { FULL } else { last });
            self.buffer.copy_within(from..from + size, start + part * FULL);
        }
        self.body = start..start + full * FULL + last;
        (self.unread.start, self.number) = (self.body.end + full * HEADER, number.wrapping_add(1));
        Ok(true)
    }
}
