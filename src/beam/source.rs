//! Where elements come from, and the budget that keeps a source from running ahead.

use std::sync::{Arc, Mutex};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::checkpoint::{
    Coordination, SELF_DESCRIBING, Saved, check, decode, decode_first, encode, shape_of, short_name,
};
use super::engine::time::{self, Frontier, Time};
use super::engine::{BUNDLE_ELEMENTS, Waker, WorkerContext};
use super::pipeline::factory;
use super::reading::{Mailbox, POSITION, Reading};
use super::recipe::Kind;
use super::{BoxError, Counters, Element, PCollection, PTransform, Pipeline, lock};

/// How a [`Source`] goes on from a checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resumption {
    /// It cannot, so a run with checkpoints is refused.
    Never,
    /// Every run emits the same elements in the same order. Those that are done with are dropped.
    Replay,
    /// It starts at [`SourceOutput::position`], and calls [`SourceOutput::set_position`].
    Position,
    /// All that it emits in a run is new.
    Afresh,
}

/// Produces the elements of a collection. It runs once, on tokio, for worker 0 of process 0;
/// [`Reshuffle`](super::Reshuffle) spreads what it emits. It is bounded if it returns.
pub trait Source: Send + 'static {
    /// The elements that it produces.
    type Item: Element;

    /// How it goes on from a checkpoint.
    const RESUMPTION: Resumption = Resumption::Never;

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
pub struct Read<S> {
    source: S,
    /// What checkpoints know it as.
    kind: String,
}

impl<S: Source> Read<S> {
    /// For a private source, whose type may be renamed.
    pub(crate) fn known_as(kind: &str, source: S) -> Self {
        Self { source, kind: kind.to_owned() }
    }
}

impl<S: Source> From<S> for Read<S> {
    fn from(source: S) -> Self {
        let name = short_name(std::any::type_name::<S>());
        Self { source, kind: format!("the {:?} state of {name}", S::RESUMPTION) }
    }
}

impl<S: Source> PTransform<Pipeline> for Read<S> {
    type Output = PCollection<S::Item>;

    fn expand(self, pipeline: Pipeline) -> Self::Output {
        let source = Mutex::new(Some(self.source));
        let reading = factory(move |worker| {
            let take = || lock(&source).take().ok_or("a pipeline can run only once");
            Ok(Reading::new((worker.index() == 0).then(take).transpose()?, worker))
        });
        let ports = pipeline.add(&[], Kind::Local(reading)).needs(|needs| {
            needs.saved = Some(Saved::on_first_worker(self.kind));
            needs.refusal = (S::RESUMPTION == Resumption::Never)
                .then_some("its source does not say how it resumes; set `Source::RESUMPTION`");
        });
        ports.output(None)
    }
}

/// A source's end of the pipeline.
///
/// It has a current time, which starts at 0, or at that of the checkpoint, and is the watermark: a
/// promise that nothing earlier will follow. It also has a budget of bytes, which return when every
/// transform has finished with the time at which they were emitted.
pub struct SourceOutput<T> {
    mailbox: Arc<Mutex<Mailbox<T>>>,
    waker: Waker,
    frontier: watch::Receiver<Frontier>,
    budget: usize,
    peers: usize,
    counters: Counters,
    /// With checkpoints: what takes them, and the source's node.
    checkpoints: Option<(Arc<Coordination>, usize)>,
}

impl<T> SourceOutput<T> {
    pub(super) fn new(mailbox: Arc<Mutex<Mailbox<T>>>, worker: &WorkerContext) -> Self {
        Self {
            mailbox,
            waker: worker.waker.clone(),
            frontier: worker.frontier(),
            budget: worker.budget,
            peers: worker.peers(),
            counters: worker.run.counters.clone(),
            checkpoints: worker.run.checkpoints.clone().map(|shared| (shared, worker.node)),
        }
    }

    pub(super) fn duplicate(&self) -> Self {
        Self {
            mailbox: self.mailbox.clone(),
            waker: self.waker.clone(),
            frontier: self.frontier.clone(),
            counters: self.counters.clone(),
            checkpoints: self.checkpoints.clone(),
            ..*self
        }
    }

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
                .is_some_and(|&(time, bytes)| time == mailbox.cursor.now && bytes >= much)
        };
        if is_much(&lock(&self.mailbox)) {
            self.post(|mailbox| mailbox.cursor.now += time::STEP);
        }
        while self.used_bytes() >= self.budget {
            let Some(&(oldest, _)) = lock(&self.mailbox).reserved.front() else { return };
            wait_past(self.frontier.clone(), oldest).await;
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
            if mailbox.admit(1, bytes) > 0 {
                return;
            }
            match mailbox.bundles.last_mut() {
                Some((time, last))
                    if *time == mailbox.cursor.now && last.len() < BUNDLE_ELEMENTS =>
                {
                    last.push(element);
                }
                _ => mailbox.bundles.push((mailbox.cursor.now, vec![element])),
            }
        });
        tokio::task::coop::consume_budget().await;
    }

    /// Emits several elements as one bundle, which costs less than one at a time.
    pub async fn emit_all(&mut self, mut elements: Vec<T>, bytes: usize) {
        self.post(|mailbox| {
            elements.drain(..mailbox.admit(elements.len(), bytes));
            if !elements.is_empty() {
                mailbox.bundles.push((mailbox.cursor.now, elements));
            }
        });
        tokio::task::coop::consume_budget().await;
    }

    /// Moves the current time forward. An earlier time changes nothing.
    pub async fn advance_to(&mut self, time: u64) {
        self.post(|mailbox| {
            mailbox.cursor.now = mailbox.cursor.now.max(time::first_step(time));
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
        time::public(lock(&self.mailbox).cursor.now)
    }

    /// Waits until every transform, on every worker, has finished with `time`; the source must
    /// have advanced beyond it. Cancel-safe.
    pub fn finished(&self, time: u64) -> impl Future<Output = ()> + Send + use<T> {
        wait_past(self.frontier.clone(), time::last_step(time))
    }

    /// Waits until a durable checkpoint covers `time`, or without checkpoints until it has finished.
    /// This is when input may be acknowledged. A source that feeds a side input must not wait for
    /// a checkpoint, since none is taken before it ends. Cancel-safe.
    pub fn saved(&self, time: u64) -> impl Future<Output = ()> + Send + use<T> {
        let durable = self.checkpoints.as_ref().map_or_else(
            || self.frontier.clone(),
            |(shared, node)| shared.durable[shared.plan.region_of[*node]].subscribe(),
        );
        wait_past(durable, time::last_step(time))
    }

    /// Whether the run has checkpoints that cover this source. They cover none behind a side input.
    pub fn has_checkpoints(&self) -> bool {
        self.checkpoints.as_ref().is_some_and(|(shared, node)| shared.plan.covers(*node))
    }

    /// The position in the checkpoint that the run started from.
    pub fn position<P: DeserializeOwned>(&self) -> Result<Option<P>, BoxError> {
        if !self.has_checkpoints() {
            return Ok(None);
        }
        let shape = shape_of::<P>().ok_or_else(|| format!("its position {SELF_DESCRIBING}"))?;
        let mut mailbox = lock(&self.mailbox);
        mailbox.position_type = Some((shape, check::<(Option<u64>, P)>));
        let Some((_, value)) = mailbox.restored.iter().find(|(key, _)| key == POSITION) else {
            return Ok(None);
        };
        let fits = decode_first::<Option<u64>>(value)?.is_none_or(|stored| stored == shape);
        let misfit = "its position in the checkpoint is of another type; undo that change, or \
                      start anew with another state path";
        let (_, position): (Option<u64>, P) = decode(value).ok().filter(|_| fits).ok_or(misfit)?;
        Ok(Some(position))
    }

    /// Says where a later run goes on, after all that has been emitted so far. Call it after
    /// emitting and before advancing: a checkpoint can be taken only where it has been called.
    pub fn set_position(&mut self, position: &impl Serialize) -> Result<(), BoxError> {
        if self.has_checkpoints() {
            let asked = lock(&self.mailbox).position_type;
            let value = encode(&(asked.map(|(shape, _)| shape), position))?;
            asked.map_or(Ok(()), |(_, check)| check(&value))?;
            self.post(|mailbox| mailbox.cursor.keep(POSITION.to_vec(), value));
        }
        Ok(())
    }

    /// Whether a checkpoint waits for this source, for one whose position takes effort to find.
    pub fn wants_position(&self) -> bool {
        lock(&self.mailbox).cursor.is_wanted
    }

    /// Like `set_position`, for one entry of a position that is too large to save whole each time.
    pub(crate) fn keep(&mut self, key: &[u8], value: &impl Serialize) -> Result<(), BoxError> {
        if self.has_checkpoints() {
            let value = encode(value)?;
            self.post(|mailbox| mailbox.cursor.keep(key.to_vec(), value));
        }
        Ok(())
    }

    /// The entries that earlier runs kept.
    pub(crate) fn take_kept<V: DeserializeOwned>(&mut self) -> Result<Vec<(Vec<u8>, V)>, BoxError> {
        let restored = std::mem::take(&mut lock(&self.mailbox).restored);
        restored.into_iter().map(|(key, value)| Ok((key, decode(&value)?))).collect()
    }

    /// Has the next checkpoint taken without a pause.
    pub(crate) fn hurry(&self) {
        self.checkpoints.iter().for_each(|(shared, _)| shared.hurry.notify_one());
    }

    pub(crate) fn checkpoint_context(&self) -> Option<CheckpointContext> {
        let (shared, node) = self.checkpoints.as_ref()?;
        Some(CheckpointContext {
            location: shared.location(),
            step: shared.plan.name_of(*node).map(str::to_owned),
            began: *shared.began.get()?,
            generation: *shared.generation.get()?,
        })
    }

    pub(super) fn post(&self, change: impl FnOnce(&mut Mailbox<T>)) {
        let mut mailbox = lock(&self.mailbox);
        change(&mut mailbox);
        let was_woken = std::mem::replace(&mut mailbox.woken, true);
        drop(mailbox);
        if !was_woken {
            self.waker.wake();
        }
    }
}

/// For a source that keeps objects of its own beside the checkpoints.
pub(crate) struct CheckpointContext {
    pub location: String,
    /// None behind a side input, where nothing is saved.
    pub step: Option<String>,
    /// The clock at the start of the first run, or of the first since the input last ended.
    pub began: u64,
    pub generation: u64,
}

async fn wait_past(mut frontier: watch::Receiver<Frontier>, time: Time) {
    if frontier.wait_for(|frontier| frontier.has_passed(time)).await.is_err() {
        // The run has failed, so the time never finishes.
        std::future::pending::<()>().await;
    }
}
