//! `spanferry check`.

use super::summary::printable;
use super::{Exit, terminal};
use crate::config::PipelineFile;
use crate::model::{Fault, Finding};
use crate::ops::check::{Checked, check, unreadable};
use crate::run::state::Refusal;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Prints the findings as one JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let (findings, has_begun) = match PipelineFile::load(&args.pipeline).await {
        Ok(file) => {
            let Checked { findings, is_way_back } = check(&file).await;
            let is_mended = findings.iter().all(|finding| !finding.is_problem)
                && Refusal::forget_if(&file, |it| it.remedy.is_none()).await;
            (findings, is_way_back || is_mended)
        }
        Err(error) => (unreadable(error), false),
    };
    let problems = findings.iter().filter(|finding| finding.is_problem).count();
    let warnings = findings.len() - problems;
    if args.json {
        let report =
            serde_json::json!({"problems": problems, "warnings": warnings, "findings": findings});
        terminal::print_json(&report);
    } else {
        for Finding { is_problem, place, cause, remedy } in &findings {
            let kind = if *is_problem { "problem" } else { "warning" };
            let text = format!("{kind}: {place}: {cause}\n  {remedy}");
            text.lines().for_each(|line| terminal::print(printable(line)));
        }
        let counted = |count, word| format!("{count} {word}{}", if count == 1 { "" } else { "s" });
        let next = if problems == 0 {
            let verb = if has_begun { "status" } else { "run" };
            format!(" Next: spanferry {verb} {}", args.pipeline)
        } else {
            String::new()
        };
        let (problems, warnings) = (counted(problems, "problem"), counted(warnings, "warning"));
        terminal::tell(format_args!("Found {problems} and {warnings}.{next}"));
    }
    Ok(if problems == 0 { Exit::Done } else { Exit::Usage })
}
