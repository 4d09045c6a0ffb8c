//! `spanferry cleanup`.

use super::{CommandError, Exit, terminal};
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::ops::cleanup::Leftovers;
use crate::run::binding::Binder;
use crate::run::state::{Done, Step};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Removes them without asking
    #[arg(long, short)]
    yes: bool,
    /// Removes the record of this other job, which is over, and frees its tables; its rows stay
    #[arg(long, value_name = "JOB", conflicts_with = "json")]
    forget: Option<String>,
    /// Prints the list as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let file = PipelineFile::load(&args.pipeline).await?;
    if let Some(job) = &args.forget {
        return forget(&file, job, args.yes).await;
    }
    let mut leftovers = Leftovers::find(&file).await?;
    let names = leftovers.names.clone();
    if leftovers.way_back.is_some() && !names.is_empty() {
        terminal::tell(
            "This ends the way back: Spanner's changes can then never reach the old database.",
        );
    }
    if !args.json {
        names.iter().for_each(terminal::print);
    }
    leftovers.kept.iter().for_each(terminal::tell);
    if !leftovers.was_cut_over && !names.is_empty() {
        terminal::tell("The job was not cut over. Without these it cannot go on, or be cut over.");
    }
    let removes = !names.is_empty() && (args.yes || terminal::is_confirmed("Remove these?"));
    if removes {
        leftovers.remove(&file).await?;
    }
    let failures = &leftovers.failures;
    if leftovers.was_cut_over && failures.is_empty() && (removes || names.is_empty()) {
        Done::note(&file, Step::Cleanup).await;
    }
    if args.json {
        let result = serde_json::json!({"found": names, "removed": removes, "failures": failures});
        terminal::print_json(&result);
    }
    terminal::tell(match removes {
        true if failures.is_empty() => "Removed.",
        true => "Removed what could be reached.",
        false if !names.is_empty() => "Nothing was removed; `--yes` removes these.",
        false if failures.is_empty() => "The job has left nothing to remove.",
        false => "Nothing was removed.",
    });
    for failure in failures {
        terminal::tell(format_args!(
            "error: {failure}. Unless it is gone for good, clean up again."
        ));
    }
    Ok(if failures.is_empty() { Exit::Done } else { Exit::Failed })
}

async fn forget(file: &PipelineFile, job: &str, yes: bool) -> Result<Exit, Fault> {
    terminal::tell(format_args!(
        "Without its record, `{job}` cannot go on, and other jobs may overwrite or delete its rows."
    ));
    if !(yes || terminal::is_confirmed("Remove the record?")) {
        return Err(CommandError::Unconfirmed("nothing was removed").into());
    }
    Binder::open(file).await?.forget(job).await?;
    terminal::tell("Removed.");
    Ok(Exit::Done)
}
