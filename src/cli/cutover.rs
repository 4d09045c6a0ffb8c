//! `spanferry cutover`.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::verify::{print_table, progress_bar};
use super::{Exit, terminal};
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::ops::cutover::{Options, cutover};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Makes every check that needs no stopped writers, and leaves the job as it is
    #[arg(long)]
    dry_run: bool,
    /// Accepts a target that lacks unique indexes or foreign keys which `schema` would give it
    #[arg(long)]
    allow_schema_differences: bool,
    /// Gives up, and unfreezes, this long after the freeze: 90, 90s or 5m
    #[arg(long, default_value = "60s", value_parser = duration)]
    timeout: Duration,
    /// How long the source must go unwritten for its writers to count as stopped
    #[arg(long, default_value = "1s", value_parser = duration)]
    quiet_for: Duration,
    /// Prints the outcome as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let file = PipelineFile::load(&args.pipeline).await?;
    let Args { dry_run, allow_schema_differences, timeout, quiet_for: quiet, .. } = args;
    // A signal must not leave the source frozen.
    let (stop, mut signals) = (CancellationToken::new(), terminal::Signals::new());
    let (stopping, progress) = (stop.clone(), progress_bar());
    let options = Options { dry_run, allow_schema_differences, timeout, quiet, stop, progress };
    tokio::spawn(async move {
        signals.next().await;
        stopping.cancel();
    });
    let outcome = cutover(&file, &options).await?;
    if args.json {
        terminal::print_json(&outcome);
    } else {
        outcome.tables.iter().for_each(print_table);
        outcome.sequences.iter().for_each(|sql| terminal::print(format_args!("{sql};")));
    }
    if let Some(obstacle) = &outcome.obstacle {
        terminal::tell(format_args!("Not cut over: {obstacle}. The migration goes on."));
        return Ok(Exit::Attention);
    }
    terminal::tell(match outcome.cut_over {
        true if outcome.earlier => "The job was cut over earlier; nothing was compared now.",
        true => {
            "Cut over: the target equals the source, and the job applies nothing more. Point \
                 the application at the target. Nothing flows back to the source."
        }
        false => "Ready to cut over once the source's writers stop.",
    });
    Ok(Exit::Done)
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let units = [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3_600.0), ("", 1.0)];
    let seconds = units
        .iter()
        .find_map(|(unit, size)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * size));
    let seconds = seconds.filter(|seconds| (0.0..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give up to 24 hours, as 90, 90s, 5m or 1h")
}
