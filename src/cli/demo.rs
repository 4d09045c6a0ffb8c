//! `spanferry demo`.

use std::path::PathBuf;

use super::run::run_file;
use super::summary::shell_word;
use super::{Exit, terminal};
use crate::model::Fault;
use crate::ops::demo;
use crate::run::RunOptions;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder to write the shop to. Files that are already there are kept
    #[arg(default_value = "spanferry-demo")]
    dir: PathBuf,
    /// Print the ledger on standard output, as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let file = demo::unpack(&args.dir).await?;
    let [pipeline, late, input] = ["pipeline.toml", "late/new_customer.jsonl", "input"]
        .map(|name| args.dir.join(name).display().to_string());
    terminal::tell(format_args!("Migrating a small shop with {pipeline}.\n"));
    let exit = run_file(file.clone(), &pipeline, RunOptions::default(), args.json).await?;
    terminal::tell(format_args!("\n{}", demo::contents(&file).await?));
    if exit == Exit::Attention {
        let [pipeline, late, input] = [pipeline, late, input].map(|it| shell_word(&it));
        terminal::tell(format_args!(
            "The sample has each outcome on purpose:
  applied      the newest change of each row above
  superseded   an insert that came after its update, a duplicate, and a line that was deleted
  retry        order 104, whose customer has not arrived
  severe       order 103, whose note is too long
  skipped      audit_log, which the mapping drops

Try next:
  spanferry dlq list {pipeline}
  cp {late} {input}
  spanferry run {pipeline}    # order 104 follows its customer
  spanferry dlq replay {pipeline}    # once you uncomment its `truncate` rule"
        ));
    }
    // Its letters are part of the show, so they are no reason for status 3.
    Ok(Exit::Done)
}
