//! Where a pipeline runs: in code, or from the command line.

use std::num::NonZero;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::{Calls, Checkpoints, ClusterOptions, Error};

/// Progress traffic grows with the square of the workers, so more than this never helps.
pub const MAX_WORKERS: usize = 512;

/// Where and with what a pipeline runs. The default is one worker per core in this process.
#[derive(Clone, Debug)]
pub struct RunOptions {
    pub(super) workers: usize,
    pub(super) budget: usize,
    pub(super) runtime: Option<Handle>,
    pub(super) cluster: Option<ClusterOptions>,
    pub(super) checkpoints: Option<Checkpoints>,
}

impl Default for RunOptions {
    fn default() -> Self {
        let workers = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_WORKERS);
        Self { workers, budget: 64 << 20, runtime: None, cluster: None, checkpoints: None }
    }
}

impl RunOptions {
    /// Sets the number of worker threads in this process.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = workers;
        self
    }

    /// Sets the bytes that each source may have in flight; the default is 64 MiB.
    pub fn budget(mut self, bytes: usize) -> Self {
        self.budget = bytes.max(1);
        self
    }

    /// Runs sources and futures on this runtime rather than on one of the run's own.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Goes on from the last checkpoint in a store, and saves new ones there. In a cluster every
    /// process must have this set, but only process 0 opens the store.
    pub fn checkpoints(mut self, checkpoints: impl Into<Checkpoints>) -> Self {
        self.checkpoints = Some(checkpoints.into());
        self
    }

    /// Runs as one process of a cluster. The run waits, without limit, for the others.
    pub fn cluster(mut self, cluster: ClusterOptions) -> Self {
        self.cluster = Some(cluster);
        self
    }

    /// Has the cluster's links carry these calls too.
    pub(crate) fn carrying(mut self, calls: Arc<Calls>) -> Self {
        if let Some(cluster) = &mut self.cluster {
            cluster.calls = Some(calls);
        }
        self
    }
}

/// `--workers`, `--hosts` and `--process`, to be flattened into a program's `clap` arguments.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(about = None, long_about = None)]
#[non_exhaustive]
pub struct StandardOptions {
    /// Threads in this process; the default is one per core
    #[arg(long, value_name = "N")]
    pub workers: Option<usize>,
    /// Every process of the cluster, as HOST:PORT,…; all share SPANFERRY_CLUSTER_TOKEN
    #[arg(long, value_delimiter = ',', requires = "process")]
    pub hosts: Vec<String>,
    /// This process's place among the hosts, from 0
    #[arg(long, value_name = "I", requires = "hosts")]
    pub process: Option<usize>,
}

impl StandardOptions {
    /// The options to run with. A cluster's token comes from the environment.
    pub fn run_options(&self) -> Result<RunOptions, Error> {
        let mut options = RunOptions::default();
        options.workers = self.workers.unwrap_or(options.workers);
        if let Some(process) = self.process {
            options.cluster = Some(ClusterOptions::from_env(self.hosts.clone(), process)?);
        }
        Ok(options)
    }
}
