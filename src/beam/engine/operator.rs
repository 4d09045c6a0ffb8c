//! What a transform runs on each worker.

use std::sync::{Arc, OnceLock};

use timely::scheduling::SyncActivator;
use tokio::sync::{Notify, watch};

use super::time::{Frontier, Time};
use super::{BUNDLE_ELEMENTS, Bundle, Run};
use crate::beam::checkpoint::{Changes, Entry};
use crate::beam::{BoxError, Counter, Element};

pub type Step = Result<(), BoxError>;

/// Makes a transform's operator for one worker.
pub type Factory = dyn Fn(&WorkerContext) -> Result<Box<dyn Operator>, BoxError> + Send + Sync;

/// An operator may emit at or after the time of the bundle that it is receiving, or at or after
/// the time that it last said it holds.
pub trait Operator {
    fn receive(&mut self, input: usize, time: Time, bundle: Bundle, out: &mut Emitter) -> Step;

    /// Called after bundles arrive, after a [`Waker`] wakes it, and, while it holds a time, when an
    /// input's frontier moves.
    fn advance(&mut self, _inputs: &[Frontier], _out: &mut Emitter) -> Step {
        Ok(())
    }

    /// The earliest time at which it may emit without further input.
    fn hold(&self) -> Option<Time> {
        None
    }

    /// Whether `advance` is called for every move of a frontier, even while nothing is held.
    fn watches_frontier(&self) -> bool {
        false
    }

    /// Called once, when every input has ended and nothing is held.
    fn finish(&mut self) -> Step {
        Ok(())
    }

    /// Takes over an entry of the checkpoint that the run starts from, in no order.
    fn restore(&mut self, _entry: Entry<'_>) -> Step {
        Ok(())
    }

    /// With checkpoints, it is called after `restore` and before all else. No input is before `time`.
    fn resume(&mut self, _time: Time) -> Step {
        Ok(())
    }

    /// Gives what changed since the last call. Its input has reached the cut, and is not beyond it.
    fn save(&mut self, _changes: &mut Changes) -> Step {
        Ok(())
    }

    /// What `save` gave is durable.
    fn committed(&mut self) -> Step {
        Ok(())
    }
}

/// Collects what an operator emits, as output, time and bundle.
#[derive(Default)]
pub struct Emitter(pub(super) Vec<(usize, Time, Bundle)>);

impl Emitter {
    pub fn bundle(&mut self, output: usize, time: Time, bundle: Bundle) {
        self.0.push((output, time, bundle));
    }

    /// Emits any number of elements on the first output.
    pub fn elements<T: Element>(&mut self, time: Time, elements: impl Iterator<Item = T>) {
        let mut bundle = Vec::new();
        elements.for_each(|element| {
            if bundle.len() == BUNDLE_ELEMENTS {
                let full = std::mem::replace(&mut bundle, Vec::with_capacity(BUNDLE_ELEMENTS));
                self.bundle(0, time, Bundle::of(full));
            }
            bundle.push(element);
        });
        self.bundle(0, time, Bundle::of(bundle));
    }
}

/// Schedules an operator from any thread.
#[derive(Clone)]
pub struct Waker(pub(super) Arc<SyncActivator>, pub(super) Option<Arc<Notify>>);

impl Waker {
    pub fn wake(&self) {
        // An error means that the worker has stopped, and nobody waits.
        let _ = self.0.activate();
        self.1.iter().for_each(|task| task.notify_one());
    }
}

/// Where a copy of a `DoFn` runs.
pub struct WorkerContext {
    pub(super) index: usize,
    pub(super) peers: usize,
    pub(in crate::beam) node: usize,
    pub(in crate::beam) waker: Waker,
    pub(in crate::beam) budget: usize,
    pub(in crate::beam) run: Arc<Run>,
}

impl WorkerContext {
    /// This worker's number among those of all processes, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The number of workers in all processes.
    pub fn peers(&self) -> usize {
        self.peers
    }

    /// The number of this worker's process, from 0.
    pub fn process(&self) -> usize {
        self.index / self.run.workers
    }

    /// Whether the run has checkpoints that cover this step. They cover none behind a side input.
    pub fn has_checkpoints(&self) -> bool {
        self.run.checkpoints.as_ref().is_some_and(|shared| shared.plan.covers(self.node))
    }

    /// Has the run's generation by the time that an element arrives, if there are checkpoints.
    pub(crate) fn generation(&self) -> Arc<OnceLock<u64>> {
        self.run.checkpoints.as_ref().map(|shared| shared.generation.clone()).unwrap_or_default()
    }

    /// Whether a checkpoint's cut may fall in the middle of a time.
    pub(in crate::beam) fn cuts_within_times(&self) -> bool {
        let plan = self.run.checkpoints.as_ref().map(|shared| &shared.plan);
        plan.is_some_and(|plan| !plan.regions[plan.region_of[self.node]].whole_times)
    }

    /// How far the pipeline has come. With checkpoints a region may be stopped at its cut, so the
    /// others go by their own frontiers.
    pub(in crate::beam) fn frontier(&self) -> watch::Receiver<Frontier> {
        let own = self.run.checkpoints.as_ref().and_then(|shared| {
            let region = shared.plan.region_of[self.node];
            (!shared.plan.regions[region].is_side).then(|| &shared.frontiers[region])
        });
        own.unwrap_or(&self.run.frontier).subscribe()
    }

    /// The pipeline's counter of this name.
    pub fn counter(&self, name: &str) -> Counter {
        self.run.counters.counter(name)
    }
}
