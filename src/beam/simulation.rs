//! Lets a test run pipelines in virtual time.
//!
//! Tokio's paused clock jumps ahead when every task waits, and it cannot see a worker thread. So on
//! a thread that is simulating, a pipeline runs as one more task, with one worker.

use std::cell::Cell;
use std::sync::Arc;
use std::time::SystemTime;

use timely::communication::{Allocator, allocator::Thread};
use timely::{WorkerConfig, worker::Worker};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::engine::Run;
use super::{Error, Pipeline, RunOptions};

thread_local! {
    static START: Cell<Option<(SystemTime, Instant)>> = const { Cell::new(None) };
}

/// From now on this thread's time of day starts at `time` and moves with tokio's clock. Call it
/// inside a `LocalRuntime`.
pub fn begin(time: SystemTime) {
    START.set(Some((time, Instant::now())));
}

/// The time of day.
pub(crate) fn now() -> SystemTime {
    START.get().map_or_else(SystemTime::now, |(time, start)| time + start.elapsed())
}

impl Pipeline {
    /// Runs the pipeline beside the calling task, with that task's runtime.
    pub(crate) fn spawn(self, options: RunOptions) -> JoinHandle<Result<(), Error>> {
        let options = options.runtime(Handle::current());
        match START.get() {
            None => tokio::task::spawn_blocking(move || self.run(&options).map(drop)),
            Some(_) => tokio::task::spawn_local(self.run_as_task(options.budget)),
        }
    }

    async fn run_as_task(self, budget: usize) -> Result<(), Error> {
        let (mut run, woken) =
            (Run::new(Handle::current(), self.counters(), budget, 1), Arc::new(Notify::new()));
        run.task = Some(woken.clone());
        let (run, allocator) = (Arc::new(run), Allocator::Thread(Thread::default()));
        let clock = Some(std::time::Instant::now());
        let mut worker = Worker::new(WorkerConfig::default(), allocator, clock);
        worker.dataflow(|scope| self.recipe().build(scope, &run));
        while worker.step() && !run.has_failed() {
            // The step scheduled no operator, so only a waker can bring more work.
            if worker.activations().borrow().empty_for().is_none() {
                woken.notified().await;
            }
        }
        run.take_failure().map_or(Ok(()), Err)
    }
}
