//! Where elements come from, and the budget that keeps a source from running ahead.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::engine::time::{self, Frontier, Time};
use super::engine::{BUNDLE_ELEMENTS, Bundle, Emitter, Operator, Step, Waker, WorkerContext};
use super::error::from_panic;
use super::pipeline::factory;
use super::recipe::Kind;
use super::{BoxError, Counters, Element, PCollection, PTransform, Pipeline, lock};

/// Produces the elements of a collection. It runs once, on tokio, for worker 0 of process 0;
/// [`Reshuffle`](super::Reshuffle) spreads what it emits. It is bounded if it returns.
pub trait Source: Send + 'static {
    /// The elements that it produces.
    type Item: Element;

    /// Emits every element. An error ends the run.
    fn run(
        self,
        out: SourceOutput<Self::Item>,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// Reads a [`Source`].
///
/// ```
/// use spanferry::beam::*;
///
/// struct Ticks;
///
/// impl Source for Ticks {
///     type Item = u64;
///
///     async fn run(self, mut out: SourceOutput<u64>) -> Result<(), BoxError> {
///         for tick in 0..3 {
///             out.room().await;
///             out.emit(tick, 8).await;
///             out.advance_to(tick + 1).await;
///         }
///         Ok(())
///     }
/// }
///
/// TestPipeline::assert_elements([0, 1, 2], |pipeline| pipeline.apply("ticks", Read::from(Ticks)));
/// ```
pub struct Read<S>(S);

impl<S: Source> From<S> for Read<S> {
    fn from(source: S) -> Self {
        Self(source)
    }
}

impl<S: Source> PTransform<Pipeline> for Read<S> {
    type Output = PCollection<S::Item>;

    fn expand(self, pipeline: Pipeline) -> Self::Output {
        let source = Mutex::new(Some(self.0));
        let reading = factory(move |worker| {
            if worker.index() > 0 {
                return Ok(Reading { mailbox: Arc::default(), hold: None, _task: JoinSet::new() });
            }
            let source = lock(&source).take().ok_or("a pipeline can run only once")?;
            Ok(Reading::start(source, worker))
        });
        pipeline.add(&[], Kind::Local(reading)).output(None)
    }
}

/// A source's end of the pipeline.
///
/// It has a current time, which starts at 0 and is the watermark: a promise that nothing earlier
/// will follow. It also has a budget of bytes, which return when every transform has finished with
/// the time at which they were emitted.
pub struct SourceOutput<T> {
    mailbox: Arc<Mutex<Mailbox<T>>>,
    waker: Waker,
    frontier: watch::Receiver<Frontier>,
    budget: usize,
    peers: usize,
    counters: Counters,
}

struct Mailbox<T> {
    now: Time,
    bundles: Vec<(Time, Vec<T>)>,
    /// Bytes that have not returned, by rising time, and their sum.
    reserved: VecDeque<(Time, usize)>,
    used: usize,
    /// Whether the worker was woken and has not looked yet.
    woken: bool,
    result: Option<Step>,
}

impl<T> Default for Mailbox<T> {
    fn default() -> Self {
        let (bundles, reserved) = Default::default();
        Self { now: 0, bundles, reserved, used: 0, woken: false, result: None }
    }
}

impl<T> Mailbox<T> {
    fn reserve(&mut self, bytes: usize) {
        self.used += bytes;
        match self.reserved.back_mut() {
            Some((time, reserved)) if *time == self.now => *reserved += bytes,
            _ => self.reserved.push_back((self.now, bytes)),
        }
    }

    fn release(&mut self, frontier: Frontier) {
        while let Some((_, bytes)) =
            self.reserved.pop_front_if(|(time, _)| frontier.has_passed(*time))
        {
            self.used -= bytes;
        }
    }
}

impl<T> SourceOutput<T> {
    /// Waits until the budget has room. Cancel-safe.
    ///
    /// A source that emits much at one time is not stuck here: those bytes return as soon as
    /// their elements have been processed, or taken in by a transform that groups.
    pub async fn room(&self) {
        let much = self.budget / 4;
        let is_much = |mailbox: &Mailbox<T>| {
            mailbox
                .reserved
                .back()
                .is_some_and(|&(time, bytes)| time == mailbox.now && bytes >= much)
        };
        if is_much(&lock(&self.mailbox)) {
            self.post(|mailbox| mailbox.now += time::STEP);
        }
        while self.used_bytes() >= self.budget {
            let Some(&(oldest, _)) = lock(&self.mailbox).reserved.front() else { return };
            self.wait_past(oldest).await;
        }
    }

    /// The bytes that were emitted and have not returned.
    pub fn used_bytes(&self) -> usize {
        let mut mailbox = lock(&self.mailbox);
        mailbox.release(*self.frontier.borrow());
        mailbox.used
    }

    /// Emits an element at the current time. It counts `bytes` but does not wait for room.
    pub async fn emit(&mut self, element: T, bytes: usize) {
        self.post(|mailbox| {
            mailbox.reserve(bytes);
            match mailbox.bundles.last_mut() {
                Some((time, last)) if *time == mailbox.now && last.len() < BUNDLE_ELEMENTS => {
                    last.push(element);
                }
                _ => mailbox.bundles.push((mailbox.now, vec![element])),
            }
        });
        tokio::task::coop::consume_budget().await;
    }

    /// Emits several elements as one bundle, which costs less than one at a time.
    pub async fn emit_all(&mut self, elements: Vec<T>, bytes: usize) {
        self.post(|mailbox| {
            mailbox.reserve(bytes);
            mailbox.bundles.push((mailbox.now, elements));
        });
        tokio::task::coop::consume_budget().await;
    }

    /// Moves the current time forward. An earlier time changes nothing.
    pub async fn advance_to(&mut self, time: u64) {
        self.post(|mailbox| {
            mailbox.now = mailbox.now.max(time::first_step(time));
            mailbox.release(*self.frontier.borrow());
        });
        tokio::task::coop::consume_budget().await;
    }

    /// What to count for a split of the usual size, so that each worker has about four in flight.
    /// See [`ReadSplits`](super::ReadSplits).
    pub fn split_weight(&self) -> usize {
        (self.budget.min(u32::MAX as usize) / (4 * self.peers)).max(1)
    }

    /// The pipeline's counters in this process.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The current time.
    pub fn time(&self) -> u64 {
        time::public(lock(&self.mailbox).now)
    }

    /// Waits until every transform, on every worker, has finished with `time`; the source must
    /// have advanced beyond it. This is when input may be acknowledged. Cancel-safe.
    pub fn finished(&self, time: u64) -> impl Future<Output = ()> + Send + use<T> {
        self.wait_past(time::last_step(time))
    }

    fn wait_past(&self, time: Time) -> impl Future<Output = ()> + Send + use<T> {
        let mut frontier = self.frontier.clone();
        async move {
            if frontier.wait_for(|frontier| frontier.has_passed(time)).await.is_err() {
                // The run has failed, so the time never finishes.
                std::future::pending::<()>().await;
            }
        }
    }

    fn post(&self, change: impl FnOnce(&mut Mailbox<T>)) {
        let mut mailbox = lock(&self.mailbox);
        change(&mut mailbox);
        let was_woken = std::mem::replace(&mut mailbox.woken, true);
        drop(mailbox);
        if !was_woken {
            self.waker.wake();
        }
    }
}

struct Reading<T> {
    mailbox: Arc<Mutex<Mailbox<T>>>,
    hold: Option<Time>,
    /// Aborts the source when the run fails.
    _task: JoinSet<()>,
}

impl<T: Element> Reading<T> {
    fn start(source: impl Source<Item = T>, worker: &WorkerContext) -> Self {
        let mailbox = Arc::<Mutex<Mailbox<T>>>::default();
        let output = || SourceOutput {
            mailbox: mailbox.clone(),
            waker: worker.waker.clone(),
            frontier: worker.frontier(),
            budget: worker.budget,
            peers: worker.peers(),
            counters: worker.run.counters.clone(),
        };
        let (out, ending) = (output(), output());
        let reading: BoxFuture<()> = Box::pin(async move {
            let result = AssertUnwindSafe(async { source.run(out).await }).catch_unwind().await;
            let result = result.unwrap_or_else(|panic| Err(from_panic(panic)));
            ending.post(|mailbox| mailbox.result = Some(result));
        });
        let mut task = JoinSet::new();
        task.spawn_on(reading, &worker.run.runtime);
        Self { mailbox, hold: Some(0), _task: task }
    }
}

impl<T: Element> Operator for Reading<T> {
    fn receive(&mut self, _: usize, _: Time, _: Bundle, _: &mut Emitter) -> Step {
        unreachable!("a source has no input")
    }

    fn advance(&mut self, _: &[Frontier], out: &mut Emitter) -> Step {
        if self.hold.is_none() {
            return Ok(());
        }
        let mut mailbox = lock(&self.mailbox);
        mailbox.woken = false;
        for (time, elements) in mailbox.bundles.drain(..) {
            out.bundle(0, time, Bundle::of(elements));
        }
        let has_ended = mailbox.result.take().transpose()?.is_some();
        self.hold = (!has_ended).then_some(mailbox.now);
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.hold
    }
}
