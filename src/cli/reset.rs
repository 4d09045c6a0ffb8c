//! `spanferry reset`.

use super::terminal::{is_confirmed, tell};
use super::{CommandError, Exit};
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::run::binding::Reset;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Starts over without asking, even where that can destroy the application's writes
    #[arg(long, short)]
    yes: bool,
    /// Leaves the target's rows that a live source does not have; with files, leaves out the rows
    /// that you deleted in the target
    #[arg(long)]
    keep_rows: bool,
}

pub async fn run(Args { pipeline, yes, keep_rows }: Args) -> Result<Exit, Fault> {
    let file = PipelineFile::load(&pipeline).await?;
    let reset = Reset::plan(&file, keep_rows).await?;
    reset.risks.iter().for_each(tell);
    if !(reset.risks.is_empty() || yes || is_confirmed("Start over all the same?")) {
        return Err(CommandError::Unconfirmed("the job was not reset").into());
    }
    reset.carry_out().await?;
    let next = match file.source.live() {
        Some(_) if keep_rows => "copies every table again, and removes no row",
        Some(_) => "copies every table again, and removes the rows that the source no longer has",
        None if keep_rows => "goes on without the rows that you deleted",
        None => "reads all of its input again",
    };
    tell(format_args!("The job is reset. The next `spanferry run {pipeline}` {next}."));
    Ok(Exit::Done)
}
