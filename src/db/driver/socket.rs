//! A TCP connection to a database, which gathers a trickle into fewer reads.
//!
//! A server sends a log row by row, and a result in pieces of 8 or 16 KiB. A reader that keeps up is
//! woken for each, which costs more than decoding it. So once bytes come in a flow, the socket leaves
//! the reactor, and a read that has emptied it is followed by a pause. A pause that brings nothing ends
//! the flow, and so does a write: a short reply never waits.

use std::io::{self, ErrorKind, Read, Write};
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};

const KEEPALIVE: Duration = Duration::from_secs(20);
/// The kernel's buffers hold what a fast network brings in this time.
const PAUSE: Duration = Duration::from_millis(1);
/// So many reads with no write between them are a flow.
const FLOW: u32 = 3;
/// TLS asks for only a few kilobytes at a time.
const BUFFER_BYTES: usize = 64 << 10;

pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for S {}

pub struct Tcp {
    stream: Stream,
    /// A write waits for the reactor.
    is_writing: bool,
    reads: u32,
    /// When the next read of a flow is due, if the last one emptied the socket.
    due: Option<Instant>,
    pause: Option<Pin<Box<Sleep>>>,
    buffer: Vec<u8>,
    unread: Range<usize>,
}

#[derive(Default)]
enum Stream {
    /// The reactor wakes for each packet, even if no task waits.
    Watched(TcpStream),
    Unwatched(std::net::TcpStream),
    /// A change from one to the other failed.
    #[default]
    Lost,
}

pub async fn dial(host: &str, port: u16) -> io::Result<Tcp> {
    let stream = TcpStream::connect((host, port)).await?;
    stream.set_nodelay(true)?;
    let keepalive = socket2::TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
    socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
    let (is_writing, reads, due, pause, unread) = Default::default();
    let (stream, buffer) = (Stream::Watched(stream), vec![0; BUFFER_BYTES]);
    Ok(Tcp { stream, is_writing, reads, due, pause, buffer, unread })
}

impl Tcp {
    /// Reads into the buffer, and gives the count.
    fn poll_fill(&mut self, context: &mut Context<'_>) -> Poll<io::Result<usize>> {
        while self.reads >= FLOW && !self.is_writing {
            let stream = self.stream.unwatch()?;
            if let Some(due) = self.due.filter(|&due| due > Instant::now()) {
                let pause = self.pause.insert(Box::pin(tokio::time::sleep_until(due)));
                ready!(pause.as_mut().poll(context));
            }
            // A flow that never runs dry must still let other tasks run.
            let turn = ready!(tokio::task::coop::poll_proceed(context));
            let has_paused = self.due.take().is_some();
            match stream.read(&mut self.buffer) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error).into(),
                Err(_) if has_paused => self.reads = 0,
                Err(_) => self.due = Some(Instant::now() + PAUSE),
                Ok(size) => {
                    turn.made_progress();
                    self.due = (size < BUFFER_BYTES).then(|| Instant::now() + PAUSE);
                    return Ok(size).into();
                }
            }
        }
        let mut buffer = ReadBuf::new(&mut self.buffer);
        ready!(self.stream.watch()?.poll_read(context, &mut buffer))?;
        self.reads = FLOW.min(self.reads + 1);
        Ok(buffer.filled().len()).into()
    }
}

impl Stream {
    fn watch(&mut self) -> io::Result<Pin<&mut TcpStream>> {
        *self = match std::mem::take(self) {
            Self::Unwatched(stream) => Self::Watched(TcpStream::from_std(stream)?),
            other => other,
        };
        let Self::Watched(stream) = self else { return Err(ErrorKind::NotConnected.into()) };
        Ok(Pin::new(stream))
    }

    fn unwatch(&mut self) -> io::Result<&mut std::net::TcpStream> {
        *self = match std::mem::take(self) {
            Self::Watched(stream) => Self::Unwatched(stream.into_std()?),
            other => other,
        };
        let Self::Unwatched(stream) = self else { return Err(ErrorKind::NotConnected.into()) };
        Ok(stream)
    }
}

impl AsyncRead for Tcp {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let own = self.get_mut();
        if own.unread.is_empty() {
            own.unread = 0..ready!(own.poll_fill(context))?;
        }
        let size = own.unread.len().min(to.remaining());
        to.put_slice(&own.buffer[own.unread.start..][..size]);
        own.unread.start += size;
        Ok(()).into()
    }
}

impl AsyncWrite for Tcp {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let own = self.get_mut();
        // A reader that waits for the pause is still woken by it.
        (own.reads, own.due) = (0, None);
        // A goodbye that nobody waits for must go at once, and not after the reactor's next turn.
        if let Stream::Unwatched(stream) = &mut own.stream {
            match stream.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => return written.into(),
            }
        }
        let written = own.stream.watch()?.poll_write(context, bytes);
        own.is_writing = written.is_pending();
        written
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Ok(()).into()
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().stream.watch()?.poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn bytes_arrive_whole_through_flows_lulls_and_writes_that_wait() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let tcp = dial("127.0.0.1", listener.local_addr().unwrap().port()).await.unwrap();
        let (mut from, mut to) = listener.accept().await.unwrap().0.into_split();
        let echo = async { tokio::io::copy(&mut from, &mut to).await.map(|_| drop(to)) };
        let sent = Vec::from_iter((0..24 << 20).map(|at: u32| (at % 251) as u8));
        let ((mut reader, mut writer), mut received) = (tokio::io::split(tcp), Vec::new());
        let write = async {
            let (trickle, flood) = sent.split_at(60);
            for (byte, lull) in trickle.iter().zip([0, 0, 0, 0, 1, 9].into_iter().cycle()) {
                writer.write_u8(*byte).await?;
                tokio::time::sleep(Duration::from_millis(lull)).await;
            }
            writer.write_all(flood).await?;
            writer.shutdown().await
        };
        tokio::try_join!(echo, write, reader.read_to_end(&mut received)).unwrap();
        assert!(received == sent);
    }
}
