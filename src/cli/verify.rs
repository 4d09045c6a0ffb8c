//! `spanferry verify`.

use indicatif::{ProgressBar, ProgressStyle};

use super::{Exit, terminal};
use crate::config::PipelineFile;
use crate::connect::state;
use crate::model::Fault;
use crate::ops::verify::{self, Mismatch, Options, TableReport};
use crate::run::status;
use crate::store::Store;

const ROWS_PER_TABLE: usize = 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Only this table; may be repeated
    #[arg(long = "table", value_name = "TABLE")]
    tables: Vec<String>,
    /// Has the job read the rows that differ again, then compares their tables once more
    #[arg(long)]
    repair: bool,
    /// Leaves out the counts and sums that each server works out
    #[arg(long)]
    no_totals: bool,
    /// Starts over instead of going on from a verification that was cut short
    #[arg(long)]
    restart: bool,
    /// Where verify.json and verify.html go; by default the job's state folder
    #[arg(long, value_name = "FOLDER")]
    report: Option<String>,
    /// Prints the report as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let file = crate::run::reverse::current(PipelineFile::load(&args.pipeline).await?).await?;
    let folder = match &args.report {
        Some(folder) => Store::open(folder, std::path::Path::new(".")).await?,
        None => state(&file).await?,
    };
    let Args { tables, repair, restart, .. } = args;
    let options =
        Options { tables, repair, restart, totals: !args.no_totals, progress: progress_bar() };
    let report = verify::verify(&file, &options).await?;
    if args.json {
        terminal::print_json(&report);
    } else {
        report.tables.iter().for_each(print_table);
        report
            .not_compared
            .iter()
            .for_each(|it| terminal::print(format_args!("{it}: not compared")));
        let repaired =
            if repair { format!(", {} repaired", report.repaired) } else { String::new() };
        let (rows, mismatches, verdict) = (report.rows, report.mismatches, report.verdict());
        terminal::print(format_args!("{rows} rows compared, {mismatches} differ{repaired}."));
        terminal::print(verdict);
    }
    let [json, page] = verify::publish(&report, &folder).await?;
    terminal::tell(format_args!("The report is in {page} and {json}."));
    if report.equal {
        return Ok(Exit::Done);
    }
    if !repair && !status(&file).await?.running {
        terminal::tell(
            "The job is not running, so whatever changed since its last run differs too.",
        );
    }
    Ok(Exit::Attention)
}

/// It shows only on a terminal.
pub(super) fn progress_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos} rows, {eta} left  {msg}");
    ProgressBar::new(0).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

pub(super) fn print_table(table: &TableReport) {
    terminal::print(format_args!("{}: {}", table.table, table.summary()));
    for Mismatch { kind, key, columns, cause, .. } in table.listed.iter().take(ROWS_PER_TABLE) {
        let columns = columns.iter().map(|difference| difference.column.as_str());
        let detail = columns.chain(cause.as_deref()).collect::<Vec<_>>().join(", ");
        let detail = if detail.is_empty() { detail } else { format!(": {detail}") };
        terminal::print(format_args!("  {} {key}{detail}", kind.name()));
    }
    if let more @ 1.. = table.mismatches() - table.listed.len().min(ROWS_PER_TABLE) as u64 {
        terminal::print(format_args!("  and {more} more"));
    }
    for total in table.totals.iter().filter(|total| !total.agrees()) {
        let (name, source, target) = (&total.name, &total.source, &total.target);
        terminal::print(format_args!("  {name}: {source} in the source, {target} in the target"));
    }
}
