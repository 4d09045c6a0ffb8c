//! Keeps the client library from unpacking a compressed transaction whole.
//!
//! The library does that before it shows the event, and gives no access to its packets. So the
//! log's connection passes through a tap, which changes the event's type to one that the library
//! does not know. The library logs in as it would without the tap, over a socket of the same kind:
//! on a Unix socket it sends a password as it is, which must never go on in clear text.

use std::io;
use std::net::Ipv4Addr;

use mysql_async::{Conn, Opts, OptsBuilder};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, UnixListener, UnixStream};

use super::relay::{Packet, dial, private_folder};

/// The type of a compressed transaction.
pub const PAYLOAD: u8 = 40;
/// What the tap makes of it. Neither server uses this type.
pub const PACKED: u8 = 150;
/// The commands that ask for the log, from an offset and after GTIDs.
const DUMPS: [u8; 2] = [0x12, 0x1E];
/// A packet of this size is continued by the next.
const FULL_PACKET: usize = 0xFF_FFFF;
const HEADER_BYTES: usize = 4;
/// After the packet's header come a zero and the event's time.
const TYPE_AT: usize = HEADER_BYTES + 5;
const BUFFER_BYTES: usize = 64 << 10;

/// Connects through a tap of its own, which ends with the connection. `options` have no TLS.
pub async fn open(options: &Opts) -> mysql_async::Result<Conn> {
    let tapped = OptsBuilder::from_opts(options.clone()).compression(None);
    let (conn, _) = match options.socket() {
        Some(socket) => {
            // Whoever can connect may be given the client's certificate.
            let folder = private_folder()?;
            let path = folder.path().join("log").display().to_string();
            let (listener, server) =
                (UnixListener::bind(&path)?, UnixStream::connect(socket).await?);
            let accept = async { Ok(tokio::spawn(carry(listener.accept().await?.0, server))) };
            tokio::try_join!(Conn::new(tapped.socket(Some(path))), accept)?
        }
        None => {
            // Whoever connects first gets only a way to the server, and has yet to log in.
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let own = listener.local_addr()?;
            let host = options.ip_or_hostname().trim_matches(['[', ']']);
            let server = dial(host, options.tcp_port()).await?;
            let accept = async {
                let client = listener.accept().await?.0;
                client.set_nodelay(true)?;
                Ok(tokio::spawn(carry(client, server)))
            };
            let tapped = tapped.ip_or_hostname(own.ip().to_string()).tcp_port(own.port());
            tokio::try_join!(Conn::new(tapped), accept)?
        }
    };
    Ok(conn)
}

/// Either end learns of a broken connection by its own being closed.
async fn carry(client: impl AsyncRead + AsyncWrite, server: impl AsyncRead + AsyncWrite) {
    let (mut from_client, mut to_client) = tokio::io::split(client);
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let request = async {
        loop {
            let packet = Packet::read(&mut from_client).await?;
            if packet.number == 0 && packet.body.first().is_some_and(|it| DUMPS.contains(it)) {
                return io::Result::Ok(packet);
            }
            packet.write(&mut to_server).await?;
        }
    };
    // When the client asks for the log it has had every answer, so the server is between packets.
    let request = tokio::select! {
        request = request => request,
        _ = tokio::io::copy(&mut from_server, &mut to_client) => return,
    };
    let Ok(request) = request else { return };
    let asking = async {
        request.write(&mut to_server).await?;
        tokio::io::copy(&mut from_client, &mut to_server).await
    };
    tokio::select! {
        _ = asking => {}
        _ = rename_payloads(&mut from_server, &mut to_client) => {}
    }
}

async fn rename_payloads(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<()> {
    let (mut buffer, mut place) = (vec![0; BUFFER_BYTES], Place::default());
    loop {
        let size = from.read(&mut buffer).await?;
        if size == 0 {
            return Ok(());
        }
        place.pass(&mut buffer[..size]);
        to.write_all(&buffer[..size]).await?;
    }
}

/// A place in the server's packets.
#[derive(Default)]
struct Place {
    /// From the start of the packet's header.
    at: usize,
    size: usize,
    is_continued: bool,
    is_event: bool,
}

impl Place {
    fn pass(&mut self, mut bytes: &mut [u8]) {
        while let Some(byte) = bytes.first_mut() {
            match self.at {
                0..=2 => self.size |= usize::from(*byte) << (8 * self.at),
                HEADER_BYTES => self.is_event = *byte == 0 && !self.is_continued,
                TYPE_AT if self.is_event && *byte == PAYLOAD => *byte = PACKED,
                _ => {}
            }
            let end = HEADER_BYTES + self.size;
            let step = if self.at <= TYPE_AT { 1 } else { bytes.len().min(end - self.at) };
            (self.at, bytes) = (self.at + step, &mut bytes[step..]);
            if self.at == end {
                *self = Self { is_continued: self.size == FULL_PACKET, ..Self::default() };
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_type_of_a_payload_changes_however_the_bytes_arrive() {
        let packet = |size: usize, first, kind| {
            let mut body = vec![first, 0, 0, 0, 0, kind];
            body.resize(size, PAYLOAD);
            [&(size as u32).to_le_bytes()[..], &body].concat()
        };
        let log = |kind| {
            let short = [packet(0, 0, 0), packet(3, 0, 0), packet(9, 0xFF, PAYLOAD)];
            let long = [packet(FULL_PACKET, 0, kind), packet(9, 0, PAYLOAD)];
            [short.concat(), packet(20, 0, kind), long.concat(), packet(6, 0, kind)].concat()
        };
        for size in [7, BUFFER_BYTES] {
            let (mut bytes, mut place) = (log(PAYLOAD), Place::default());
            bytes.chunks_mut(size).for_each(|part| place.pass(part));
            assert!(bytes == log(PACKED));
        }
    }
}
