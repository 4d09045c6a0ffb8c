//! Runs a pipeline on timely's workers.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use timely::communication::{Allocator, AllocatorBuilder, initialize_from};
use timely::worker::Worker;
use timely::{CommunicationConfig, WorkerConfig};
use tokio::runtime::{Handle, Runtime};

use super::checkpoint::{Coordination, Plan};
use super::cluster::Membership;
use super::engine::Run;
use super::error::from_panic;
use super::options::MAX_WORKERS;
use super::recipe::Recipe;
use super::{BoxError, Error, ErrorKind, Pipeline, RunOptions};

/// What a finished run reports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PipelineResult {
    /// Every counter, summed over all processes.
    pub counters: BTreeMap<String, u64>,
}

impl Pipeline {
    /// Runs the pipeline, and blocks until every source has ended and every element is processed.
    /// From async code, call it through `spawn_blocking`.
    ///
    /// # Errors
    /// The first error or panic of any transform stops all workers, before any of them learns
    /// that the time of the failed element has finished.
    pub fn run(&self, options: &RunOptions) -> Result<PipelineResult, Error> {
        let recipe = self.recipe().clone();
        if let Some(mistake) = &recipe.mistake {
            return Err(Error::new(ErrorKind::Invalid, mistake.as_str()));
        }
        let workers = options.workers;
        if !(1..=MAX_WORKERS).contains(&workers) {
            let reason = format!("a process runs 1 to {MAX_WORKERS} workers, not {workers}");
            return Err(Error::new(ErrorKind::Invalid, reason));
        }
        let mut own = OwnRuntime(None);
        let runtime = options.runtime.clone().map_or_else(|| own.start(), Ok)?;
        let mut run = Run::new(runtime, self.counters(), options.budget, workers);
        let needs = || recipe.nodes.iter().map(|node| &node.needs);
        let has_checkpoints = options.checkpoints.is_some();
        run.ticks = needs().any(|needs| needs.ticks || (needs.defers && has_checkpoints));
        if let Some(checkpoints) = options.checkpoints.clone() {
            run.checkpoints = Some(Arc::new(Coordination::new(checkpoints, Plan::of(&recipe)?)));
        }
        let run = Arc::new(run);

        let mut counters = BTreeMap::new();
        if let Some(cluster) = &options.cluster {
            let shape = format!("{} {has_checkpoints} {}", recipe.nodes.len(), self.graph().dot());
            let (membership, allocators) = Membership::join(cluster, &shape, &run)?;
            run_workers(allocators, recipe, &run);
            counters = membership.leave();
        } else {
            run_workers(local_allocators(workers)?, recipe, &run);
        }
        for (name, count) in run.counters.snapshot() {
            *counters.entry(name).or_default() += count;
        }
        run.take_failure().map_or(Ok(PipelineResult { counters }), Err)
    }

    /// Runs what `build` makes. When a peer is lost, it builds the pipeline again, waits for every
    /// peer, and goes on from the last checkpoint. Without checkpoints it runs only once.
    ///
    /// # Errors
    /// Those of `build`, and any other [`Error`] of a run.
    pub fn run_resuming(
        options: &RunOptions,
        mut build: impl FnMut(&Self) -> Result<(), BoxError>,
    ) -> Result<PipelineResult, BoxError> {
        let mut options = options.clone();
        loop {
            let pipeline = Self::new();
            build(&pipeline)?;
            match pipeline.run(&options) {
                Err(lost)
                    if lost.kind() == ErrorKind::PeerLost && options.checkpoints.is_some() =>
                {
                    tracing::warn!("{lost}; going on from the checkpoint once every peer is back");
                    options.cluster = options.cluster.map(|cluster| cluster.rejoining(true));
                }
                result => return Ok(result?),
            }
        }
    }
}

fn local_allocators(workers: usize) -> Result<Vec<AllocatorBuilder>, Error> {
    let config = match workers {
        1 => CommunicationConfig::Thread,
        _ => CommunicationConfig::Process(workers),
    };
    Ok(config.try_build().map_err(|reason| Error::new(ErrorKind::System, reason))?.0)
}

fn run_workers(allocators: Vec<AllocatorBuilder>, recipe: Recipe, run: &Arc<Run>) {
    let shared = run.clone();
    let work = move |allocator| work(allocator, &recipe, &shared);
    let failure = match initialize_from(allocators, Box::new(()), work) {
        Ok(workers) => workers.join().into_iter().find_map(Result::err),
        Err(reason) => Some(reason),
    };
    if let Some(reason) = failure {
        run.fail(Error::new(ErrorKind::System, format!("cannot run the workers: {reason}")));
    }
}

fn work(allocator: Allocator, recipe: &Recipe, run: &Arc<Run>) {
    run.enlist();
    let config = WorkerConfig::default().idle_spin(Duration::ZERO);
    // Without a clock, timely never parks.
    let mut worker = Worker::new(config, allocator, Some(Instant::now()));
    let stepped = catch_unwind(AssertUnwindSafe(|| {
        worker.dataflow(|scope| recipe.build(scope, run));
        while !run.has_failed() && worker.step_or_park(None) {}
    }));
    if let Err(panic) = stepped {
        run.fail(Error::new(ErrorKind::System, format!("a worker {}", from_panic(panic))));
    }
}

/// A runtime that may be dropped anywhere, even inside another.
struct OwnRuntime(Option<Runtime>);

impl OwnRuntime {
    fn start(&mut self) -> Result<Handle, Error> {
        let runtime = Runtime::new().map_err(|error| {
            Error::new(ErrorKind::System, format!("cannot start tokio: {error}"))
        })?;
        Ok(self.0.insert(runtime).handle().clone())
    }
}

impl Drop for OwnRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
