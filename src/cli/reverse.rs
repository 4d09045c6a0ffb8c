//! `spanferry reverse`.

use super::{Exit, run, terminal};
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::run::error::JobError;
use crate::run::{RunOptions, reverse};
use crate::sink::rollback::RollbackError;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Go on until SIGINT or SIGTERM
    #[arg(long)]
    follow: bool,
    /// Serve the status page, /metrics and /healthz; any address but loopback needs
    /// SPANFERRY_API_TOKEN
    #[cfg(feature = "server")]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Print the ledger on standard output, as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let there = PipelineFile::load(&args.pipeline).await?;
    let file = reverse::required(&there).await?;
    if crate::run::status(&file).await?.sealed {
        let message = "the way back has ended, by a cutback or a cleanup, and applies nothing more";
        return Err(RollbackError::Usage(message.into()).into());
    }
    #[cfg(feature = "server")]
    if let Some(address) = &args.listen {
        let listener = crate::control::Listener::bind(address).await?;
        crate::control::show_job(listener, there, super::summary::shell_word(&args.pipeline));
    }
    // Its commits are in one line, so a second worker would have nothing to do.
    let options = RunOptions::default().workers(1);
    let options = if args.follow { options.follow() } else { options };
    let (stop, status) = (options.stop.clone(), options.status.subscribe());
    let exit = run::run_file(file, &args.pipeline, options, args.json).await?;
    if stop.is_cancelled() && !args.follow {
        return Err(JobError::Stopped.into());
    }
    let status = status.borrow();
    let warnings = if status.sealed { &[][..] } else { &status.progress.warnings };
    warnings.iter().for_each(|warning| terminal::tell(format_args!("warning: {warning}")));
    Ok(if warnings.is_empty() { exit } else { Exit::Attention })
}
