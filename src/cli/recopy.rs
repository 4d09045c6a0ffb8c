//! `spanferry recopy`.

use super::terminal::{print_json, tell};
use super::{Exit, summary};
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::run::{self, Request};
use crate::source::live::Command;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Tables of the source
    #[arg(required_unless_present = "all", value_name = "TABLE")]
    tables: Vec<String>,
    /// Copy every table, and follow the log from now on; the way on after a purged log
    #[arg(long, conflicts_with = "tables")]
    all: bool,
    /// Print the ledger as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(Args { pipeline, tables, json, .. }: Args) -> Result<Exit, Fault> {
    let file = PipelineFile::load(&pipeline).await?;
    crate::connect::live::settings(&file)?;
    let command = Command::Recopy { tables }.to_json();
    if run::status(&file).await?.running {
        let status = run::submit(&file, Request::Source(command)).await?;
        tell(format_args!(
            "The running job has taken it on; `spanferry status {pipeline}` shows the copy."
        ));
        if json {
            print_json(&status.ledger);
        }
        return Ok(Exit::Done);
    }
    let status = run::submit(&file, Request::CatchUp(Some(command))).await?;
    Ok(summary::conclude(&status.ledger, &file, &pipeline, json.then_some(&status.ledger)))
}
