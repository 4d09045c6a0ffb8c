//! Runs all the futures of one channel in one task.
//!
//! A call passes through four futures of tonic and hyper. As tasks of their own they wake each other
//! across threads, and that costs more than the call.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::AcqRel};
use std::task::{Context, Poll, Wake, Waker};

use futures::future::{BoxFuture, FutureExt};
use futures::stream::StreamExt;
use futures::task::AtomicWaker;
use tokio::sync::mpsc;

/// After so many rounds, other tasks get a turn.
const ROUNDS: usize = 32;
const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN: u8 = 2;

type Spawned = BoxFuture<'static, ()>;

#[derive(Clone)]
pub struct OneTask(mpsc::UnboundedSender<Spawned>);

impl OneTask {
    /// The task ends with the last clone and the last future.
    pub fn spawn() -> Self {
        let (sender, mut futures) = mpsc::unbounded_channel();
        let futures = futures::stream::poll_fn(move |context| futures.poll_recv(context));
        // A panic ends only its own future, as it would a task.
        let run = |future: Spawned| AssertUnwindSafe(future).catch_unwind().map(drop);
        tokio::spawn(without_yielding(futures.for_each_concurrent(None, run)));
        Self(sender)
    }
}

impl hyper::rt::Executor<Spawned> for OneTask {
    fn execute(&self, future: Spawned) {
        // An error means that the runtime has stopped.
        let _ = self.0.send(future);
    }
}

/// Polls a future again at once if it wakes itself. Tokio would wake another thread to take it.
async fn without_yielding(future: impl Future<Output = ()>) {
    let (mut future, gate) = (pin!(future), Arc::new(Gate::default()));
    let waker = Waker::from(gate.clone());
    poll_fn(|context| {
        gate.task.register(context.waker());
        for _ in 0..ROUNDS {
            gate.state.swap(POLLING, AcqRel);
            if future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready() {
                return Poll::Ready(());
            } else if gate.state.swap(IDLE, AcqRel) == POLLING {
                return Poll::Pending;
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// Passes a wake on to the task only while that is not polling.
#[derive(Default)]
struct Gate {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Gate {
    fn wake(self: Arc<Self>) {
        if self.state.swap(WOKEN, AcqRel) == IDLE {
            self.task.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use hyper::rt::Executor;

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn no_wake_is_lost_from_inside_or_outside_and_a_panic_ends_only_its_future() {
        let (executor, (first, mut from)) = (OneTask::spawn(), mpsc::channel(1));
        executor.execute(async { panic!("on purpose") }.boxed());
        for _ in 0..3 {
            let (to, next) = mpsc::channel(1);
            let mut own = std::mem::replace(&mut from, next);
            let relay = async move {
                while let Some(number) = own.recv().await {
                    to.send(number + 1).await.unwrap();
                }
            };
            executor.execute(relay.boxed());
        }
        for number in 0..20_000 {
            first.send(number).await.unwrap();
            assert_eq!(from.recv().await, Some(number + 3));
        }
    }
}
