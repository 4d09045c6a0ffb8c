//! `spanferry run`.

use std::panic::resume_unwind;

use tokio_util::sync::CancellationToken;

use super::{Exit, progress, summary, terminal};
use crate::beam::ErrorKind;
use crate::config::PipelineFile;
use crate::connect;
use crate::model::Fault;
use crate::run::error::JobError;
use crate::run::supervisor;
use crate::run::{self, Job, RunOptions};

/// What `run` and `reverse` both take.
#[derive(Debug, clap::Args)]
pub struct CommonArgs {
    /// The pipeline file
    pub pipeline: String,
    /// Go on until SIGINT or SIGTERM
    #[arg(long)]
    pub follow: bool,
    /// Serve the status page, /metrics and /healthz; any address but loopback needs
    /// SPANFERRY_API_TOKEN
    #[cfg(feature = "server")]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Print the ledger on standard output, as one JSON object
    #[arg(long)]
    pub json: bool,
}

impl CommonArgs {
    /// Serves the job's page, if that was asked for.
    #[cfg(feature = "server")]
    pub async fn listen(&self, file: &PipelineFile) -> Result<(), Fault> {
        // In a cluster the supervisor listens, since it outlasts its children.
        if let Some(address) = self.listen.as_ref().filter(|_| !supervisor::is_child()) {
            let listener = crate::control::Listener::bind(address).await?;
            crate::control::show_job(listener, file.clone(), summary::shell_word(&self.pipeline));
        }
        Ok(())
    }

    pub fn options(&self) -> RunOptions {
        if self.follow { RunOptions::default().follow() } else { RunOptions::default() }
    }

    /// Fails if a signal has cut a batch run short.
    pub fn require_end(&self, stop: &CancellationToken) -> Result<(), JobError> {
        if stop.is_cancelled() && !self.follow { Err(JobError::Stopped) } else { Ok(()) }
    }
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: CommonArgs,
    /// Threads in this process [default: one per core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=512))]
    workers: Option<u16>,
    /// Every process of the cluster, in the same order on each; they share SPANFERRY_CLUSTER_TOKEN
    #[arg(long, value_name = "HOST:PORT,…", value_delimiter = ',', requires = "process")]
    hosts: Vec<String>,
    /// Which of the hosts this process is, counted from 0
    #[arg(long, value_name = "I", requires = "hosts")]
    process: Option<usize>,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let common = &args.common;
    let file = PipelineFile::load(&common.pipeline).await?;
    #[cfg(feature = "server")]
    common.listen(&file).await?;
    let mut options = common.options();
    if let Some(workers) = args.workers {
        options = options.workers(workers.into());
    }
    let stop = options.stop.clone();
    let exit = match args.process {
        Some(process) => run_in_cluster(file, &args, process, options).await?,
        None => run_file(file, &common.pipeline, options, common.json).await?,
    };
    common.require_end(&stop)?;
    Ok(exit)
}

async fn run_in_cluster(
    file: PipelineFile,
    args: &Args,
    process: usize,
    options: RunOptions,
) -> Result<Exit, Fault> {
    if file.target.local_file().is_some() {
        let reason = "the embedded target is a file on one machine, so no cluster can share it; leave out `--hosts`";
        return Err(JobError::Unsupported(reason).into());
    }
    stop_on_signal(options.stop.clone());
    let CommonArgs { pipeline, follow, json, .. } = &args.common;
    // The settings have the variables' values, and show no password.
    let settings = (&file.source, &file.target, &file.dead_letters, &file.state, follow);
    let fingerprint =
        format!("{} {} {settings:?}", file.text, connect::mapping(&file).await?.fingerprint());
    let entering =
        supervisor::enter(args.hosts.clone(), process, &fingerprint, options.stop.clone());
    let dataflow = options.dataflow.cluster(entering.await?);
    let options = RunOptions { dataflow, process, processes: args.hosts.len(), ..options };
    let job = Job::new(file);
    match progress::shown(options.status.subscribe(), job.run(&options)).await {
        Err(fault) if is_peer_lost(&fault) => {
            tracing::warn!("{fault}");
            // Starting again would take the job back from the run that has replaced this one.
            let own = options.status.borrow().generation;
            if own > 0
                && let Some(saved) = options.stop.run_until_cancelled(run::status(&job.file)).await
                && saved?.generation > own
            {
                return Err(JobError::Fenced.into());
            }
            std::process::exit(supervisor::PEER_LOST.into())
        }
        Err(fault) => Err(fault),
        Ok(ledger) => {
            // Only process 0 keeps the ledger.
            let ledger = if process == 0 { ledger } else { run::status(&job.file).await?.ledger };
            Ok(summary::conclude(&ledger, &job.file, pipeline, json.then_some(&ledger)))
        }
    }
}

fn is_peer_lost(fault: &Fault) -> bool {
    matches!(fault.downcast_ref(), Some(JobError::Dataflow { kind: ErrorKind::PeerLost, .. }))
}

/// Runs the job with its progress in view, and ends with its summary.
pub(super) async fn run_file(
    file: PipelineFile,
    path: &str,
    options: RunOptions,
    json: bool,
) -> Result<Exit, Fault> {
    stop_on_signal(options.stop.clone());
    let (job, status) = (Job::new(file.clone()), options.status.subscribe());
    // On the main thread, each reply that its start waits for would have to wake a second thread.
    let running = tokio::spawn(async move { job.run(&options).await });
    let running = async { running.await.unwrap_or_else(|it| resume_unwind(it.into_panic())) };
    let ledger = progress::shown(status, running).await?;
    Ok(summary::conclude(&ledger, &file, path, json.then_some(&ledger)))
}

/// The first signal lets the epochs in flight finish. A second ends the process, which is as safe.
pub(super) fn stop_on_signal(stop: CancellationToken) {
    let mut signals = terminal::Signals::new();
    tokio::spawn(async move {
        signals.next().await;
        tracing::warn!("finishing the epochs in flight; signal again to exit at once");
        stop.cancel();
        signals.next().await;
        std::process::exit(Exit::Failed as i32);
    });
}
