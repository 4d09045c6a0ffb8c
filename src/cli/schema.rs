//! `spanferry schema`.

use std::time::Duration;

use super::{Exit, terminal};
use crate::config::PipelineFile;
use crate::connect;
use crate::db::driver::LiveError;
use crate::model::{Dialect, Fault, Schema};
use crate::ops::schema::{self, Choice, Script};
use crate::run::state::{Done, Step};
use crate::schema::plan::Phase;

/// Printing DDL is useful before the target exists, so it is not waited for.
const TARGET_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// The dialect to write; by default the target's
    #[arg(long, value_enum, conflicts_with = "apply")]
    dialect: Option<Dialect>,
    /// Interleaves each table whose key starts with a foreign key to its parent's key
    #[arg(long)]
    interleave: bool,
    /// Only these parts, so that indexes and constraints can be built after the copy
    #[arg(long, value_enum, value_delimiter = ',')]
    phase: Vec<Phase>,
    /// Brings the target to this schema, and prints the statements that it ran
    #[arg(long)]
    apply: bool,
    /// Also runs statements that drop data from the target
    #[arg(long, short, requires = "apply")]
    yes: bool,
    /// Prints the statements and the notes as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let file = PipelineFile::load(&args.pipeline).await?;
    connect::live::settings(&file)?;
    let is_whole = args.phase.is_empty() || args.phase.contains(&Phase::Constraints);
    let choice = Choice { interleave: args.interleave, phases: args.phase, accepts_loss: args.yes };
    let Script { statements, notes, deferred, refusals } = match args.dialect {
        _ if args.apply => schema::apply(&file, &choice).await?,
        Some(dialect) => schema::script(&file, &Schema::new(dialect, Vec::new()), &choice).await?,
        None => schema::script(&file, &schema_if_reachable(&file).await, &choice).await?,
    };
    if args.json {
        terminal::print_json(&serde_json::json!({"statements": statements, "notes": notes}));
    } else {
        statements.iter().for_each(|it| terminal::print(format_args!("{it};\n")));
        notes.0.iter().for_each(terminal::tell);
    }
    if args.apply {
        terminal::tell(format_args!("Applied {} statements.", statements.len()));
    }
    if deferred > 0 {
        terminal::tell(format_args!(
            "{deferred} stricter rules wait for newer rows. The job adds them once it has caught \
             up; where shards differ, run this again when they agree."
        ));
    }
    if !refusals.is_empty() {
        let remedy = "If its rows break the rule, let the job catch up, and run this again";
        return Err(LiveError::Failed(format!("{}\n{remedy}", refusals.join("\n"))).into());
    }
    if args.apply {
        Done::note(&file, if is_whole { Step::Schema } else { Step::Tables }).await;
    }
    Ok(Exit::Done)
}

async fn schema_if_reachable(file: &PipelineFile) -> Schema {
    let reading = async { Ok::<_, Fault>(connect::target(file).await?.schema().await?) };
    let cause = match tokio::time::timeout(TARGET_PATIENCE, reading).await {
        Ok(Ok(schema)) => return schema,
        Ok(Err(fault)) => fault.to_string(),
        Err(_) => "it does not answer".to_owned(),
    };
    terminal::tell(format_args!(
        "Writing GoogleSQL, as the target cannot be asked for its dialect ({cause}); \
         `--dialect` chooses one."
    ));
    Schema::default()
}
