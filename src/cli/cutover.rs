//! `spanferry cutover` and `spanferry cutback`.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::verify::{print_table, progress_bar};
use super::{Exit, terminal};
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::ops::cutover::{Options, Outcome, cutover};
use crate::run::reverse;

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: CommonArgs,
    /// Accepts a target that lacks unique indexes or foreign keys which `schema` would give it
    #[arg(long)]
    allow_schema_differences: bool,
}

#[derive(Debug, clap::Args)]
pub struct CommonArgs {
    /// The pipeline file
    pipeline: String,
    /// Makes every check that needs no stopped writers, and leaves the job as it is
    #[arg(long)]
    dry_run: bool,
    /// Gives up, and unfreezes, this long after the freeze: 90, 90s or 5m
    #[arg(long, default_value = "60s", value_parser = duration)]
    timeout: Duration,
    /// How long the database must go unwritten for its writers to count as stopped
    #[arg(long, default_value = "1s", value_parser = duration)]
    quiet_for: Duration,
    /// Prints the outcome as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(Args { common, allow_schema_differences }: Args) -> Result<Exit, Fault> {
    let file = PipelineFile::load(&common.pipeline).await?;
    let outcome = prove(&file, &common, allow_schema_differences).await?;
    if let Some(obstacle) = &outcome.obstacle {
        terminal::tell(format_args!(
            "Not cut over: {}",
            sentence(obstacle, "The migration goes on.")
        ));
        return Ok(Exit::Attention);
    }
    let way_back = match reverse::begun(&file).await? {
        Some(_) => format!(
            "Keep the old database current with `spanferry reverse {} --follow`.",
            common.pipeline
        ),
        None => "Nothing flows back to the source.".to_owned(),
    };
    terminal::tell(match outcome.cut_over {
        true if outcome.earlier => {
            format!("The job was cut over earlier; nothing was compared now. {way_back}")
        }
        true => format!(
            "Cut over: the target equals the source, and the job applies nothing more. Point the \
             application at the target. {way_back}"
        ),
        false => "Ready to cut over once the source's writers stop.".to_owned(),
    });
    Ok(Exit::Done)
}

pub async fn cut_back(args: CommonArgs) -> Result<Exit, Fault> {
    let file = reverse::required(&PipelineFile::load(&args.pipeline).await?).await?;
    let outcome = prove(&file, &args, false).await?;
    if let Some(obstacle) = &outcome.obstacle {
        terminal::tell(format_args!(
            "Not cut back: {}",
            sentence(obstacle, "The way back stays open.")
        ));
        return Ok(Exit::Attention);
    }
    terminal::tell(match outcome.cut_over {
        true if outcome.earlier => "The job was cut back earlier; nothing was compared now.",
        true => {
            "Cut back: the old database equals Spanner, its counters are past every key, and the job \
             applies nothing more. Point the application at it, then run `spanferry cleanup`."
        }
        false => "Ready to cut back once Spanner's writers stop.",
    });
    Ok(Exit::Done)
}

/// An obstacle may end in a list.
fn sentence(obstacle: &str, then: &str) -> String {
    format!("{obstacle}{}{then}", if obstacle.ends_with('\n') { "" } else { ". " })
}

async fn prove(
    file: &PipelineFile,
    args: &CommonArgs,
    allow_schema_differences: bool,
) -> Result<Outcome, Fault> {
    let CommonArgs { dry_run, timeout, quiet_for: quiet, .. } = *args;
    // A signal must not leave the writers frozen.
    let (stop, mut signals) = (CancellationToken::new(), terminal::Signals::new());
    let (stopping, progress) = (stop.clone(), progress_bar());
    let options = Options { dry_run, allow_schema_differences, timeout, quiet, stop, progress };
    tokio::spawn(async move {
        signals.next().await;
        stopping.cancel();
    });
    let outcome = cutover(file, &options).await?;
    if args.json {
        terminal::print_json(&outcome);
    } else {
        outcome.tables.iter().for_each(print_table);
        outcome.sequences.iter().for_each(|sql| terminal::print(format_args!("{sql};")));
    }
    Ok(outcome)
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3_600.0), ("", 1.0)];
    let seconds = units
        .iter()
        .find_map(|(unit, size)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size));
    let seconds = seconds.filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give up to 24 hours, as 90, 90s, 5m or 1h")
}
