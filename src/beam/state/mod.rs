//! Per-key state and timers.

mod operator;

use std::collections::BTreeSet;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::checkpoint::{Saved, SavedType, check, decode, encode};
use super::engine::time;
use super::pipeline::factory;
use super::transforms::hash_of;
use super::{
    BoxError, Exchange, Key, Outputs, PCollection, PTransform, Portable, Timestamped, WorkerContext,
};
use operator::{Codec, Remembering};

/// Processes each key's elements and timers in the order of event time, with state for each key.
///
/// An element waits until the watermark has passed its timestamp. One that is already behind the
/// watermark is processed at the watermark, and keeps its timestamp. At one time, elements go
/// before timers. When the input ends every timer fires, so one that always sets another never ends.
pub trait StatefulDoFn: Clone + Send + Sync + 'static {
    /// What the state belongs to.
    type Key: Key;
    /// The rest of each element.
    type Value: Portable;
    /// What it remembers for a key, in memory. [`StatefulParDo::saved`] also puts it in checkpoints.
    type State: Default;
    /// Where it puts its results.
    type Outputs: Outputs;

    /// Called once on each worker, before anything else.
    fn setup(&mut self, _worker: &WorkerContext) -> Result<(), BoxError> {
        Ok(())
    }

    /// Called for each element.
    fn process(
        &mut self,
        element: Timestamped<Self::Value>,
        context: &mut KeyContext<Self::Key, Self::State>,
        out: &mut Self::Outputs,
    ) -> Result<(), BoxError>;

    /// Called for each timer, with the time that it was set for.
    fn on_timer(
        &mut self,
        _time: u64,
        _context: &mut KeyContext<Self::Key, Self::State>,
        _out: &mut Self::Outputs,
    ) -> Result<(), BoxError> {
        Ok(())
    }

    /// Called for each processing-time timer, with the time that it was set for. When the input
    /// ends, those that are set fire at once; any that these set wait for a later run.
    fn on_processing_timer(
        &mut self,
        _time: u64,
        _context: &mut KeyContext<Self::Key, Self::State>,
        _out: &mut Self::Outputs,
    ) -> Result<(), BoxError> {
        Ok(())
    }
}

/// One key, with its state and its timers.
pub struct KeyContext<K, S> {
    key: K,
    state: Option<S>,
    timers: BTreeSet<u64>,
    /// Timers that the agenda does not have yet.
    new_timers: Vec<u64>,
    /// The same two for processing time.
    processing_timers: BTreeSet<u64>,
    new_processing_timers: Vec<u64>,
}

impl<K, S: Default> KeyContext<K, S> {
    fn new(key: K) -> Self {
        let (timers, new_timers, processing_timers, new_processing_timers) = Default::default();
        Self { key, state: None, timers, new_timers, processing_timers, new_processing_timers }
    }

    /// The key.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// The key's state, which starts as the default.
    pub fn state(&mut self) -> &mut S {
        self.state.get_or_insert_default()
    }

    /// Removes and returns the state. A key without state or timers takes no memory.
    pub fn take_state(&mut self) -> S {
        self.state.take().unwrap_or_default()
    }

    /// Has `on_timer` called once when the watermark passes `time`.
    pub fn set_timer(&mut self, time: u64) {
        if self.timers.insert(time) {
            self.new_timers.push(time);
        }
    }

    /// Removes the timer for `time`, if there is one.
    pub fn cancel_timer(&mut self, time: u64) {
        self.timers.remove(&time);
    }

    /// This machine's clock, in milliseconds since 1970.
    pub fn processing_time(&self) -> u64 {
        time::clock()
    }

    /// Has `on_processing_timer` called once when the clock has reached `time`, whatever the
    /// watermark. The clock is read about ten times a second.
    pub fn set_processing_timer(&mut self, time: u64) {
        if self.processing_timers.insert(time) {
            self.new_processing_timers.push(time);
        }
    }

    /// Removes the processing-time timer for `time`, if there is one.
    pub fn cancel_processing_timer(&mut self, time: u64) {
        self.processing_timers.remove(&time);
    }
}

/// Applies a [`StatefulDoFn`] to timestamped pairs.
///
/// ```
/// # use spanferry::beam::*;
/// /// Reports a device that has been silent for a second.
/// #[derive(Clone)]
/// struct Watchdog;
///
/// impl StatefulDoFn for Watchdog {
///     type Key = char;
///     type Value = ();
///     type State = u64;
///     type Outputs = Output<(char, u64)>;
///
///     fn process(&mut self, ping: Timestamped<()>, device: &mut KeyContext<char, u64>, _: &mut Self::Outputs) -> Result<(), BoxError> {
///         let deadline = ping.timestamp + 1000;
///         let earlier = std::mem::replace(device.state(), deadline);
///         device.cancel_timer(earlier);
///         device.set_timer(deadline);
///         Ok(())
///     }
///
///     fn on_timer(&mut self, time: u64, device: &mut KeyContext<char, u64>, out: &mut Self::Outputs) -> Result<(), BoxError> {
///         device.take_state();
///         out.emit((*device.key(), time));
///         Ok(())
///     }
/// }
///
/// TestPipeline::assert_elements([('a', 1500), ('a', 4000)], |pipeline| {
///     let pings = [3000, 0, 500].map(|time| Timestamped::new(time, ('a', ())));
///     pipeline.apply("pings", Create::of(pings)).apply("watch", StatefulParDo::new(Watchdog))
/// });
/// ```
pub struct StatefulParDo<F: StatefulDoFn> {
    do_fn: F,
    codec: Option<Codec<F::State>>,
}

impl<F: StatefulDoFn> StatefulParDo<F> {
    /// A transform that runs `do_fn`, in a run without checkpoints.
    pub fn new(do_fn: F) -> Self {
        Self { do_fn, codec: None }
    }

    /// A transform that runs `do_fn`, and whose state and timers checkpoints save with bincode.
    /// The fields of `do_fn` itself are not saved.
    pub fn saved(do_fn: F) -> Self
    where
        F::State: Serialize + DeserializeOwned,
    {
        let write = |state: &F::State| {
            let bytes = encode(state)?;
            check::<F::State>(&bytes).map(|()| bytes)
        };
        Self {
            do_fn,
            codec: Some(Codec { write, read: decode, saved: SavedType::of::<F::State>() }),
        }
    }
}

type Pair<F> = Timestamped<(<F as StatefulDoFn>::Key, <F as StatefulDoFn>::Value)>;

impl<F: StatefulDoFn> PTransform<PCollection<Pair<F>>> for StatefulParDo<F> {
    type Output = <F::Outputs as Outputs>::Collections;

    fn expand(self, input: PCollection<Pair<F>>) -> Self::Output {
        let Self { do_fn, codec } = self;
        let by_key = Exchange::by(|pair: &Pair<F>| hash_of(&pair.value.0)).expand(input);
        let remembering = factory(move |worker| {
            let mut do_fn = do_fn.clone();
            do_fn.setup(worker)?;
            Ok(Remembering::new(do_fn, codec.filter(|_| worker.has_checkpoints())))
        });
        let saved = Saved::by_key::<F::Key>("keyed state").of::<F::Value>();
        let saved = saved.with(codec.map(|codec| codec.saved));
        F::Outputs::declare(&by_key.feed(remembering).saves(saved).needs(|needs| {
            needs.ticks = true;
            needs.refusal =
                codec.is_none().then_some("its state is not saved; apply `StatefulParDo::saved`");
        }))
    }
}
