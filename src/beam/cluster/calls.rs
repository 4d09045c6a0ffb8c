//! Requests and replies between processes. They share the links with timely, and know no epochs.
//!
//! A process takes the requests of each caller in the order in which they were made. A call to a
//! lost peer never ends, since the link's own error ends the run.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{SetOnce, oneshot};

use super::link::{Header, Message, Pipe};
use crate::beam::lock;

/// One process's means to call any, itself included.
pub struct Calls {
    own: usize,
    /// By process.
    outboxes: Vec<UnboundedSender<Message>>,
    pipes: SetOnce<Vec<Option<Pipe>>>,
    made: AtomicU64,
    awaited: Mutex<HashMap<u64, oneshot::Sender<Bytes>>>,
}

/// Carries the messages of [`Calls`].
pub struct Switchboard {
    calls: Arc<Calls>,
    outboxes: Vec<UnboundedReceiver<Message>>,
}

/// The way back to a caller. If it is dropped unused, the caller is told so.
pub struct Reply {
    to: UnboundedSender<Message>,
    call: u64,
    body: Option<Bytes>,
}

impl Calls {
    pub fn new(own: usize, processes: usize) -> (Arc<Self>, Switchboard) {
        let (outboxes, receivers) = (0..processes).map(|_| unbounded_channel()).unzip();
        let (pipes, made, awaited) = Default::default();
        let calls = Arc::new(Self { own, outboxes, pipes, made, awaited });
        (calls.clone(), Switchboard { calls, outboxes: receivers })
    }

    /// Only the links of a cluster that has formed, so that nothing from an earlier try is heard.
    pub(super) fn connect(&self, pipes: Vec<Option<Pipe>>) {
        _ = self.pipes.set(pipes);
    }

    /// `None` if the request was dropped. A call that is cancelled may still be carried out.
    pub async fn call(&self, process: usize, request: Vec<u8>) -> Option<Bytes> {
        let (call, (sender, reply)) =
            (self.made.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        lock(&self.awaited).insert(call, sender);
        self.outboxes.get(process)?.send((Header::Request(call), request.into())).ok()?;
        reply.await.ok()
    }
}

impl Switchboard {
    /// Passes on this process's requests, and never ends.
    pub async fn run(self, requests: UnboundedSender<(Bytes, Reply)>) {
        let Self { calls, outboxes } = self;
        let (calls, requests) = (&*calls, &requests);
        let line = |(peer, mut outbox): (usize, UnboundedReceiver<Message>)| async move {
            let take = |(header, body): Message| match header {
                Header::Request(call) => {
                    let to = calls.outboxes[peer].clone();
                    _ = requests.send((body, Reply { to, call, body: None }));
                }
                Header::Reply(call) => {
                    let caller = lock(&calls.awaited).remove(&call);
                    _ = caller.map(|caller| caller.send(body));
                }
                Header::Dropped(call) => _ = lock(&calls.awaited).remove(&call),
            };
            let pipe = if peer == calls.own { &None } else { &calls.pipes.wait().await[peer] };
            let sending = async {
                while let Some(message) = outbox.recv().await {
                    match pipe {
                        Some(pipe) => pipe.send_message(message).await,
                        None => take(message),
                    }
                }
            };
            let receiving = async {
                while let Some(pipe) = pipe
                    && let Some(message) = pipe.next_message().await
                {
                    take(message);
                }
            };
            tokio::join!(sending, receiving);
        };
        futures::future::join_all(outboxes.into_iter().enumerate().map(line)).await;
    }
}

impl Reply {
    pub fn send(mut self, body: Vec<u8>) {
        self.body = Some(body.into());
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        _ = self.to.send(match self.body.take() {
            Some(body) => (Header::Reply(self.call), body),
            None => (Header::Dropped(self.call), Bytes::new()),
        });
    }
}
