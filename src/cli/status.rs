//! `spanferry status`.

use std::fmt::Display;
use std::time::Duration;

use indicatif::{HumanCount, HumanDuration};

use super::summary::{self, printable, shell_word};
use super::{Exit, terminal};
use crate::config::PipelineFile;
use crate::model::{Fault, Timestamp};
use crate::run::Status;
use crate::run::state::{Activity, Facts, Next, Stage, State, Waiting};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let file = PipelineFile::load(&args.pipeline).await?;
    let state = State::of(Facts::read(&file).await?, &shell_word(&args.pipeline), Timestamp::now());
    if args.json {
        terminal::print_json(&state);
    } else {
        describe(&file.name, &state);
    }
    Ok(if state.needs_attention { Exit::Attention } else { Exit::Done })
}

fn describe(name: &str, state: &State) {
    let headline = match state.activity {
        Activity::Stopped if state.stage == Stage::New => "has not run yet",
        Activity::Running => "is running",
        Activity::Waiting => "is waiting",
        Activity::Paused => "is paused",
        Activity::Failed => "has failed",
        Activity::Silent => "does not answer",
        Activity::Stopped => "is not running",
        Activity::Finished => "has finished",
    };
    terminal::print(format_args!("{name} {headline}."));
    if state.stage != Stage::New {
        line("stage", state.stage.name());
    }
    for Waiting { cause, since, seconds, .. } in &state.waiting {
        line("cause", cause);
        if let Some((since, seconds)) = since.as_ref().zip(*seconds) {
            line("since", format_args!("{since}, {} ago", spell(seconds)));
        }
    }
    if state.stage != Stage::New {
        describe_figures(state);
        for warning in &state.warnings {
            line(if state.problems.contains(warning) { "problem" } else { "warning" }, warning);
        }
        let counts = summary::counts(&state.status.ledger, state.is_way_back());
        terminal::print(format_args!("\n{counts}"));
    }
    match &state.next {
        Some(Next { command, purpose }) => {
            terminal::print(format_args!("Next: `{command}` {purpose}."));
        }
        None if state.activity == Activity::Waiting => {
            terminal::print("The job goes on by itself once the cause has passed.");
        }
        None if state.needs_attention => {}
        None => terminal::print("Nothing needs attention."),
    }
}

fn describe_figures(State { status, age_seconds, verification, stage, .. }: &State) {
    let Status { progress, generation, .. } = status;
    if let Some(age) = age_seconds {
        line("figures", format_args!("{} old, of run {generation}", spell(*age)));
    }
    progress.position.iter().for_each(|position| line("position", position));
    if let Some(total) = progress.total.filter(|&total| total > 0) {
        let percent = (100.0 * progress.done as f64 / total as f64).min(100.0);
        line("progress", format_args!("{percent:.1}%"));
    }
    if !stage.is_final() {
        line("lag", progress.lag_seconds.map_or("unknown".into(), |lag| format!("{lag:.1} s")));
    }
    if let Some(rate) = status.metrics.records_per_second {
        line("rate", format_args!("{} records/s", HumanCount(rate as u64)));
    }
    for (shard, it) in &status.consistency {
        let shard = if shard.is_empty() { String::new() } else { format!("{shard}: ") };
        let state = it.reason.as_ref().map_or("yes".into(), |it| format!("no, as {it}"));
        let lapses: u64 = it.lapses.values().sum();
        line("consistent", format_args!("{shard}{state} (lapses: {lapses})"));
    }
    if let Some(last) = verification {
        let since = if last.outdated { " The job has copied a table since." } else { "" };
        line("verify", format_args!("{}: {}{since}", last.finished, last.verdict));
    }
    progress.copying.iter().for_each(|table| line("copying", summary::copy_progress(table)));
    if status.processes.len() > 1 {
        for (process, share) in status.processes.iter().enumerate() {
            let (read, written) = (HumanCount(share.read), HumanCount(share.written));
            line(&format!("process {process}"), format_args!("{read} read, {written} written"));
        }
    }
}

/// A label and its text, whose further lines stand under the first.
fn line(label: &str, text: impl Display) {
    let lines: Vec<_> = text.to_string().lines().map(printable).collect();
    let (label, indent) = (format!("{label}:"), format!("\n{:12}", ""));
    terminal::print(format_args!("{label:11} {}", lines.join(&indent)));
}

fn spell(seconds: f64) -> HumanDuration {
    HumanDuration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}
