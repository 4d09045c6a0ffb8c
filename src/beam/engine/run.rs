//! What the workers of one process share during a run.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};

use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use super::time::Frontier;
use crate::beam::checkpoint::Coordination;
use crate::beam::{Counters, Error, lock};

pub struct Run {
    pub runtime: Handle,
    pub counters: Counters,
    /// Bytes that each source may have in flight.
    pub budget: usize,
    /// Workers in each process.
    pub workers: usize,
    /// The frontier of the whole pipeline, as this process's first worker sees it.
    pub frontier: watch::Sender<Frontier>,
    /// Wakes the worker, if that is a task and not a thread.
    pub task: Option<Arc<Notify>>,
    pub checkpoints: Option<Arc<Coordination>>,
    /// Whether sources take a step now and then, for operators that go by the clock.
    pub ticks: bool,
    failed: AtomicBool,
    failure: Mutex<Option<Error>>,
    threads: Mutex<Vec<Thread>>,
}

impl Run {
    pub fn new(runtime: Handle, counters: Counters, budget: usize, workers: usize) -> Self {
        Self {
            runtime,
            counters,
            budget,
            workers,
            frontier: watch::Sender::new(Frontier(Some(0))),
            task: None,
            checkpoints: None,
            ticks: false,
            failed: AtomicBool::new(false),
            failure: Mutex::default(),
            threads: Mutex::default(),
        }
    }

    /// Has a failure wake the calling thread.
    pub fn enlist(&self) {
        lock(&self.threads).push(thread::current());
    }

    /// Stops every worker. Only the first failure is kept.
    pub fn fail(&self, error: Error) {
        lock(&self.failure).get_or_insert(error);
        self.failed.store(true, Ordering::SeqCst);
        lock(&self.threads).iter().for_each(Thread::unpark);
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::SeqCst)
    }

    pub fn with_failure<T>(&self, read: impl FnOnce(&Error) -> T) -> Option<T> {
        lock(&self.failure).as_ref().map(read)
    }

    pub fn take_failure(&self) -> Option<Error> {
        lock(&self.failure).take()
    }
}
