//! Splittable sources: a source only describes its input, and every worker fetches a share of it.
//!
//! # Why memory is bounded
//!
//! A split holds its time until it is read, so the source's budget cannot hold its reader back. The
//! operator therefore divides the split's step, and moves on to the next part after a quarter of its
//! budget. Bytes return when the whole pipeline has passed their part. The earliest step never waits
//! for a later one, for bytes or for its turn, so the worker that is furthest behind can always go on.

use std::collections::{BTreeMap, VecDeque};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::engine::time::{self, Frontier, Time};
use super::engine::{Bundle, Emitter, Operator, Step, Waker};
use super::error::from_panic;
use super::pipeline::factory;
use super::transforms::WithinProcess;
use super::{BoxError, Element, PCollection, PTransform, Portable, Reshuffle};

/// Reads one split of a source, such as a range of a file or of a table's keys. The workers of a
/// process share one reader. Any error ends the run.
pub trait SplitReader: Send + Sync + 'static {
    /// What to read. It should be small, since it may travel to any process.
    type Split: Portable;
    /// What is read. Each is a bundle of its own, so it should stand for many records.
    type Item: Element;

    /// How many splits a worker may read at once.
    fn concurrency(&self) -> usize {
        2
    }

    /// Emits all that the split holds. It runs on tokio, and the split's time does not finish
    /// until it ends.
    fn read(
        &self,
        split: Self::Split,
        out: SplitOutput<Self::Item>,
    ) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// Deals splits to the workers of all processes, and has each worker read its own.
///
/// What is read has its split's time, and stays on its worker. The workers of a process share one
/// [budget](super::RunOptions::budget) for it, so a split may be larger than memory.
///
/// ```
/// # use spanferry::beam::*;
/// struct Pages;
///
/// impl SplitReader for Pages {
///     type Split = (u32, u32);
///     type Item = Vec<u32>;
///
///     async fn read(&self, (from, to): (u32, u32), out: SplitOutput<Vec<u32>>) -> Result<(), BoxError> {
///         out.emit((from..to).collect(), 8).await;
///         Ok(())
///     }
/// }
///
/// TestPipeline::assert_elements([vec![0, 1], vec![2, 3]], |pipeline| {
///     pipeline.apply("ranges", Create::of([(0, 2), (2, 4)])).apply("read", ReadSplits::new(Pages))
/// });
/// ```
pub struct ReadSplits<R> {
    reader: R,
    is_local: bool,
}

impl<R: SplitReader> ReadSplits<R> {
    /// A transform that reads each split with `reader`.
    pub fn new(reader: R) -> Self {
        Self { reader, is_local: false }
    }

    /// Keeps each split in the process that has it, for input that the others cannot reach.
    #[must_use]
    pub fn within_process(mut self, is_local: bool) -> Self {
        self.is_local = is_local;
        self
    }
}

impl<R: SplitReader> PTransform<PCollection<R::Split>> for ReadSplits<R> {
    type Output = PCollection<R::Item>;

    fn expand(self, splits: PCollection<R::Split>) -> Self::Output {
        let dealt =
            if self.is_local { WithinProcess.expand(splits) } else { Reshuffle.expand(splits) };
        let reader = Arc::new(self.reader);
        let fetching = factory(move |worker| {
            Ok(Fetching {
                reader: reader.clone(),
                steps: BTreeMap::new(),
                reserved: BTreeMap::new(),
                budget: (worker.budget / worker.run.workers).max(1),
                frontier: worker.frontier(),
                awaited: None,
                tasks: JoinSet::new(),
                runtime: worker.run.runtime.clone(),
                waker: worker.waker.clone(),
            })
        });
        dealt.feed(fetching).output(None)
    }
}

/// A reader's end of the pipeline.
pub struct SplitOutput<T> {
    sender: mpsc::Sender<Message<T>>,
    waker: Waker,
}

enum Message<T> {
    Item(T, usize),
    Ended(Step),
}

impl<T> SplitOutput<T> {
    /// Emits an item that takes about `bytes` of memory. It waits while the budget is used up.
    pub async fn emit(&self, item: T, bytes: usize) {
        self.send(Message::Item(item, bytes)).await;
    }

    /// Like [`emit`](Self::emit), for a blocking thread. It gives false once the run has failed.
    pub fn blocking_emit(&self, item: T, bytes: usize) -> bool {
        let is_wanted = self.sender.blocking_send(Message::Item(item, bytes)).is_ok();
        self.waker.wake();
        is_wanted
    }

    async fn send(&self, message: Message<T>) {
        // It fails only if the worker has stopped, which aborts this task.
        let _ = self.sender.send(message).await;
        self.waker.wake();
    }
}

struct Fetching<R: SplitReader> {
    reader: Arc<R>,
    steps: BTreeMap<Time, Splits<R>>,
    /// Bytes that have not returned.
    reserved: BTreeMap<Time, usize>,
    budget: usize,
    frontier: watch::Receiver<Frontier>,
    /// The time whose passing will wake the operator.
    awaited: Option<Time>,
    tasks: JoinSet<()>,
    runtime: Handle,
    waker: Waker,
}

/// The splits of one step.
struct Splits<R: SplitReader> {
    /// The part of the step at which they emit.
    now: Time,
    queued: VecDeque<R::Split>,
    running: Vec<mpsc::Receiver<Message<R::Item>>>,
}

impl<R: SplitReader> Fetching<R> {
    fn take_items(&mut self, out: &mut Emitter) -> Step {
        for (&step, Splits { now, running, .. }) in &mut self.steps {
            let last = time::last_part(step);
            let mut used: usize = self.reserved.range(..=last).map(|(_, bytes)| bytes).sum();
            let mut index = 0;
            // The last part cannot be left, so nothing would come of waiting in it.
            while index < running.len() && (used < self.budget || *now == last) {
                match running[index].try_recv() {
                    Ok(Message::Item(item, bytes)) => {
                        out.bundle(0, *now, Bundle::of(vec![item]));
                        used += bytes;
                        let reserved = self.reserved.entry(*now).or_default();
                        *reserved += bytes;
                        if *reserved >= self.budget / 4 && *now < last {
                            *now += 1;
                        }
                    }
                    Ok(Message::Ended(result)) => {
                        result?;
                        running.swap_remove(index);
                    }
                    Err(_) => index += 1,
                }
            }
        }
        self.steps.retain(|_, splits| !splits.queued.is_empty() || !splits.running.is_empty());
        Ok(())
    }

    fn start_splits(&mut self) {
        let concurrency = self.reader.concurrency().max(1);
        let mut busy: usize = self.steps.values().map(|splits| splits.running.len()).sum();
        for (index, Splits { queued, running, .. }) in self.steps.values_mut().enumerate() {
            while (busy < concurrency || (index == 0 && running.is_empty()))
                && let Some(split) = queued.pop_front()
            {
                let (sender, receiver) = mpsc::channel(2);
                let output = || SplitOutput { sender: sender.clone(), waker: self.waker.clone() };
                let (reader, out, ending) = (self.reader.clone(), output(), output());
                let reading = async move {
                    let reading = AssertUnwindSafe(async { reader.read(split, out).await });
                    let result = reading.catch_unwind().await;
                    let result = result.unwrap_or_else(|panic| Err(from_panic(panic)));
                    ending.send(Message::Ended(result)).await;
                };
                self.tasks.spawn_on(reading.boxed(), &self.runtime);
                running.push(receiver);
                busy += 1;
            }
        }
    }

    fn await_room(&mut self) {
        let is_full = self.reserved.values().sum::<usize>() >= self.budget;
        let Some(&oldest) = self.reserved.keys().next().filter(|_| is_full) else { return };
        if self.awaited.replace(oldest) != Some(oldest) {
            let (mut frontier, waker) = (self.frontier.clone(), self.waker.clone());
            let waiting = async move {
                let _ = frontier.wait_for(|frontier| frontier.has_passed(oldest)).await;
                waker.wake();
            };
            self.tasks.spawn_on(waiting.boxed(), &self.runtime);
        }
    }
}

impl<R: SplitReader> Operator for Fetching<R> {
    fn receive(&mut self, _: usize, time: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        let new = || Splits { now: time, queued: VecDeque::new(), running: Vec::new() };
        self.steps.entry(time).or_insert_with(new).queued.extend(bundle.into_vec::<R::Split>());
        Ok(())
    }

    fn advance(&mut self, _: &[Frontier], out: &mut Emitter) -> Step {
        while self.tasks.try_join_next().is_some() {}
        let frontier = *self.frontier.borrow();
        self.reserved.retain(|&time, _| !frontier.has_passed(time));
        self.take_items(out)?;
        self.start_splits();
        self.await_room();
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.steps.values().map(|splits| splits.now).min()
    }
}
