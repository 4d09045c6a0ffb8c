//! Runs a job.

use std::sync::Arc;

use futures::FutureExt;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::binding::Binder;
use super::checkpoint::Head;
use super::coordinator::{Mode, Start};
use super::error::JobError;
use super::parts::Parts;
use super::state::{Failure, Starting};
use super::status::{Ledger, Status};
use super::{hosting, wiring};
use crate::beam::{self, DoFn, Graph, Output, Pipeline, Read};
use crate::config::PipelineFile;
use crate::connect::{self, live};
use crate::db::target::TargetError;
use crate::mapping::step::{Event, Step};
use crate::model::Fault;
use crate::sink::guarded::claims::Claims;

/// A migration, as a pipeline file describes it.
#[derive(Clone)]
pub struct Job {
    pub(crate) file: PipelineFile,
    steps: Vec<Step>,
}

/// How a [`Job`] runs.
#[derive(Clone, Debug)]
pub struct RunOptions {
    pub(crate) mode: Mode,
    pub(crate) dataflow: beam::RunOptions,
    pub(crate) workers: usize,
    /// Which of the `processes` this is.
    pub(crate) process: usize,
    pub(crate) processes: usize,
    pub(crate) stop: CancellationToken,
    /// A server has started it.
    pub(crate) is_served: bool,
    /// It gives way if the checkpoint no longer has this generation.
    pub(crate) only_after: Option<u64>,
    /// Shows the run as it goes.
    pub(crate) status: watch::Sender<Status>,
}

impl Default for RunOptions {
    /// A batch run on all cores.
    fn default() -> Self {
        Self {
            mode: Mode::Batch,
            dataflow: beam::RunOptions::default(),
            workers: std::thread::available_parallelism().map_or(1, usize::from),
            process: 0,
            processes: 1,
            stop: CancellationToken::new(),
            is_served: false,
            only_after: None,
            status: watch::Sender::default(),
        }
    }
}

impl RunOptions {
    /// Goes on until [`RunOptions::stop`], rather than until the input has settled.
    #[must_use]
    pub fn follow(mut self) -> Self {
        self.mode = Mode::Follow;
        self
    }

    /// The number of worker threads.
    #[must_use]
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// Makes a run with these options, or with a clone of them, finish its epochs and return.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    /// Whether the job's state tells how this run starts and ends.
    fn speaks_for_the_job(&self) -> bool {
        self.process == 0 && self.mode != Mode::Requests
    }
}

impl Job {
    /// The job of this file.
    pub fn new(file: PipelineFile) -> Self {
        Self { file, steps: Vec::new() }
    }

    /// The job of the pipeline file at this path or `gs://` address.
    pub async fn load(location: &str) -> Result<Self, Fault> {
        Ok(Self::new(PipelineFile::load(location).await?))
    }

    /// Adds a step of your own. It sees every change before the mapping does, and again whenever
    /// its letter is replayed. It must give exactly one event for each that it takes.
    #[must_use]
    pub fn step(mut self, do_fn: impl DoFn<Input = Event, Outputs = Output<Event>>) -> Self {
        self.steps.push(Step::new(do_fn));
        self
    }

    /// Goes on from the job's checkpoint, and gives its ledger since its first run.
    ///
    /// Bad records are no error: they are in the ledger, as letters. An outage is waited out.
    pub async fn run(&self, options: &RunOptions) -> Result<Ledger, Fault> {
        let result = self.run_to_end(options).await;
        if let Some(failure) = result.as_ref().err().and_then(Failure::of)
            && options.speaks_for_the_job()
        {
            let generation = options.status.borrow().generation;
            failure.note(&self.file, generation).await;
        }
        result
    }

    async fn run_to_end(&self, options: &RunOptions) -> Result<Ledger, Fault> {
        if self.file.mapping.requires_step && self.steps.is_empty() {
            let message = "`mapping.requires_step` is set, and this program has no step; run the \
                job from the one that has it";
            return Err(JobError::Unsupported(message).into());
        }
        let opening = async {
            let parts = self.open(options.processes).await?;
            self.file.restrict_earlier_files();
            if let Some(catalog) = parts.sink.catalog().filter(|_| options.mode != Mode::Requests) {
                let target = &catalog.current().schema;
                live::refuse_untold_keys(&self.file, &parts.shards, target).await?;
            }
            Ok::<_, Fault>(parts)
        };
        let opening = options.stop.run_until_cancelled(opening).boxed();
        let opened = match options.speaks_for_the_job() {
            true => Starting::during(&self.file, opening).await,
            false => opening.await,
        };
        let Some(parts) = opened.transpose()? else {
            return Ok(super::status(&self.file).await?.ledger);
        };
        let shards = parts.shards.clone();
        let ledger = execute(parts, options).await?;
        if options.mode == Mode::Batch && !options.stop.is_cancelled() {
            live::refuse_undecided(&shards).await?;
        }
        Ok(ledger)
    }

    #[doc(hidden)]
    pub async fn open(&self, processes: usize) -> Result<Parts, Fault> {
        if self.file.is_reversed {
            return super::reverse::parts(&self.file).await;
        }
        let (file, mapping) = (&self.file, connect::mapping(&self.file).await?);
        if let Some(sink) = connect::sink::without_tables(file, &mapping).await? {
            let parts = Parts::around(sink, file, &mapping).await?;
            return Ok(Parts { steps: self.steps.clone(), ..parts });
        }
        let target = super::watch::recorder::recorded(file, connect::target(file).await?).await?;
        let catalog = connect::catalog(file, &mapping, target).await?;
        let state = connect::state(file).await?;
        let ordered = connect::sink::ordered(file, mapping.clone(), catalog.clone());
        let (own, kept) = (catalog.clone(), Some(state.clone()));
        let sink = connect::sink::with_tables(file, mapping.clone(), own, kept, processes);
        let parts = Parts::around(Arc::new(sink), file, &mapping).await?;
        let binder = Binder::new(file, mapping.clone(), catalog.clone())?.over(&parts.shards);
        let claims = Some(Claims::new(state, mapping, catalog, Arc::new(binder.clone())));
        Ok(Parts { steps: self.steps.clone(), claims, binder: Some(binder), ordered, ..parts })
    }
}

fn build(parts: Parts, options: &RunOptions) -> Pipeline {
    let (pipeline, parts) = (Pipeline::new(), Arc::new(parts));
    let (reporter, reports) = mpsc::unbounded_channel();
    let coordinator = Start { parts: parts.clone(), options: options.clone(), reports };
    let input = pipeline.apply("source", Read::from(coordinator));
    wiring::wire(&input, &parts, options.process, reporter);
    pipeline
}

/// The dataflow that these parts make.
pub fn graph(parts: Parts) -> Graph {
    build(parts, &RunOptions::default()).graph()
}

/// Runs the job that these parts make.
pub async fn execute(mut parts: Parts, options: &RunOptions) -> Result<Ledger, Fault> {
    // Each process has the budget, but the other sinks gather a whole epoch in one of them.
    if parts.sink.catalog().is_some() && !parts.file.target.is_ordered() {
        parts.budget = parts.budget.saturating_mul(options.processes);
    }
    let mut dataflow = options.dataflow.clone().workers(options.workers).budget(parts.budget);
    let hosting = hosting::spread(&mut parts, options)?;
    if let Some(hosting) = &hosting {
        dataflow = dataflow.carrying(hosting.calls.clone());
    }
    let (binder, file) = (parts.binder.clone(), parts.file.clone());
    let ran = build(parts, options).spawn(dataflow).await;
    drop(hosting);
    let Err(error) = ran.map_err(|_| JobError::Interrupted)? else {
        return Ok(options.status.borrow().ledger.clone());
    };
    let wrapped = JobError::Dataflow { kind: error.kind(), message: error.to_string() };
    // Our own steps fail with a fault, which says more without the step's name around it.
    let own = error.into_cause().and_then(|cause| cause.downcast::<Fault>().ok());
    let fault = own.map_or_else(|| wrapped.into(), |fault| *fault);
    if let (Some(TargetError::Fenced), Some(binder)) = (fault.downcast_ref(), binder) {
        // A target that was restored or made anew has lost the fence too, and needs another remedy.
        let head = Head::read_or_new(&file).await?;
        if head.generation == options.status.borrow().generation {
            binder.admit(&head).await?;
        }
        return Err(JobError::Fenced.into());
    }
    Err(fault)
}
