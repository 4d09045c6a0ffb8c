//! Carries timely's bytes to one peer, with heartbeats and [calls](super::calls) between them.
//!
//! Timely panics when a socket fails, so it is given a [`Pipe`] that never does. When the link
//! breaks, the pipe ends as if the peer had said goodbye, and the link's own error fails the run.
//! Only whole messages enter the pipe, so that it can end at any moment.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use timely::communication::allocator::zero_copy::stream::Stream;
use timely::communication::networking::MessageHeader;
use tokio::io::{ReadHalf, WriteHalf};
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;

use super::tls::Socket;
use super::wire;
use crate::beam::{Error, ErrorKind};

/// Well under the shortest timeout, since the peer may have been given another.
const HEARTBEAT: Duration = Duration::from_millis(250);
const FRAME_BYTES: usize = 64 << 10;
/// Timely's last message: a header of six zero words.
const GOODBYE: [u8; 48] = [0; 48];

pub type Counts = BTreeMap<String, u64>;

#[derive(Clone, Serialize, Deserialize)]
pub enum Frame {
    Data(Bytes),
    Heartbeat,
    /// The sender's part of the run is done.
    Finished(Counts),
    /// The sender has lost another peer.
    Lost(String),
    Failed(String),
    /// Some of the body of a call's message.
    Body(Bytes),
    /// The end of that message.
    Message(Header),
}

/// What a message is, with the caller's number for its call.
#[derive(Clone, Serialize, Deserialize)]
pub enum Header {
    Request(u64),
    Reply(u64),
    Dropped(u64),
}

pub type Message = (Header, Bytes);

/// Timely's end of a link.
#[derive(Clone)]
pub struct Pipe {
    outgoing: mpsc::Sender<Frame>,
    incoming: crossbeam_channel::Receiver<Bytes>,
    unread: Bytes,
    has_ended: bool,
    calls: Arc<Mutex<mpsc::UnboundedReceiver<Message>>>,
}

/// Gives the pipe, and the future that serves it until the peer's counters or an error come.
pub fn open(
    socket: Socket,
    peer: String,
    patience: Duration,
) -> (Pipe, impl Future<Output = Result<Counts, Error>>) {
    let (outgoing, to_send) = mpsc::channel(16);
    let (received, incoming) = crossbeam_channel::unbounded();
    let (called, calls) = mpsc::unbounded_channel();
    let serving = async move {
        let (reader, writer) = tokio::io::split(socket);
        let receiving = receive(reader, received, called, &peer, patience);
        let sending = async { send(writer, to_send).await.map_err(|error| lost(&peer, &error)) };
        Ok(tokio::try_join!(biased; receiving, sending)?.0)
    };
    let calls = Arc::new(Mutex::new(calls));
    (Pipe { outgoing, incoming, unread: Bytes::new(), has_ended: false, calls }, serving)
}

fn lost(peer: &str, cause: &io::Error) -> Error {
    let reason = match cause.kind() {
        io::ErrorKind::UnexpectedEof => format!("lost {peer}: it closed the connection"),
        _ => format!("lost {peer}: {cause}"),
    };
    Error::new(ErrorKind::PeerLost, reason)
}

async fn send(mut socket: WriteHalf<Socket>, mut frames: mpsc::Receiver<Frame>) -> io::Result<()> {
    while let Some(frame) =
        timeout(HEARTBEAT, frames.recv()).await.unwrap_or(Some(Frame::Heartbeat))
    {
        wire::send(&mut socket, &frame).await?;
        if matches!(frame, Frame::Finished(_) | Frame::Lost(_) | Frame::Failed(_)) {
            break;
        }
    }
    Ok(())
}

async fn receive(
    mut socket: ReadHalf<Socket>,
    messages: crossbeam_channel::Sender<Bytes>,
    calls: mpsc::UnboundedSender<Message>,
    peer: &str,
    patience: Duration,
) -> Result<Counts, Error> {
    let (mut messages, mut partial) = (Some(messages), BytesMut::new());
    let mut body = Vec::new();
    loop {
        let frame = timeout(patience, wire::receive(&mut socket)).await.unwrap_or_else(|_| {
            Err(io::Error::other(format!("it was silent for {} s", patience.as_secs())))
        });
        match frame.map_err(|error| lost(peer, &error))? {
            Frame::Data(bytes) => partial.extend_from_slice(&bytes),
            Frame::Heartbeat => {}
            Frame::Body(bytes) => body.extend_from_slice(&bytes),
            Frame::Message(header) => _ = calls.send((header, std::mem::take(&mut body).into())),
            Frame::Finished(counts) => return Ok(counts),
            Frame::Lost(reason) => return Err(Error::new(ErrorKind::PeerLost, reason)),
            Frame::Failed(reason) => return Err(Error::new(ErrorKind::PeerFailed, reason)),
        }
        while let Some(header) = MessageHeader::try_read(&partial) {
            let message = partial.split_to(header.required_bytes()).freeze();
            match &messages {
                Some(pipe) if header.length > 0 => drop(pipe.send(message)),
                _ => messages = None,
            }
        }
    }
}

impl Pipe {
    /// A broken link takes anything: its own error is what ends the run.
    pub fn send(&self, frame: Frame) {
        let _ = futures::executor::block_on(self.outgoing.send(frame));
        // Timely wakes its sending thread by unparking it, and waiting here may have used that up.
        std::thread::current().unpark();
    }

    /// Only one task may send these.
    pub async fn send_message(&self, (header, body): Message) {
        for part in body.chunks(FRAME_BYTES) {
            _ = self.outgoing.send(Frame::Body(body.slice_ref(part))).await;
        }
        _ = self.outgoing.send(Frame::Message(header)).await;
    }

    /// `None` once the link has ended.
    pub async fn next_message(&self) -> Option<Message> {
        self.calls.lock().await.recv().await
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && !self.has_ended {
            self.unread = self.incoming.recv().unwrap_or_else(|_| {
                self.has_ended = true;
                Bytes::from_static(&GOODBYE)
            });
        }
        (&mut self.unread).reader().read(buffer)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = bytes.len().min(FRAME_BYTES);
        self.send(Frame::Data(Bytes::copy_from_slice(&bytes[..length])));
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Pipe {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(self.clone())
    }

    fn set_nonblocking(&self, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn shutdown(&self, _: Shutdown) -> io::Result<()> {
        Ok(())
    }
}
