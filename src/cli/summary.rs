//! The ledger for people: by table, by reason, and what to do next.

use std::fmt::Write;

use indicatif::{HumanCount, HumanDuration};
use serde::Serialize;

use super::{Exit, terminal};
use crate::config::PipelineFile;
use crate::model::Tag;
use crate::run::{Ledger, LetterCount, Totals};
use crate::source::TableProgress;

/// Shows the summary, or prints `json` in its place, and gives the exit status that goes with it.
pub fn conclude(
    ledger: &Ledger,
    file: &PipelineFile,
    pipeline: &str,
    json: Option<&impl Serialize>,
) -> Exit {
    match json {
        Some(json) => terminal::print_json(json),
        None => terminal::print(describe(ledger, pipeline, file.is_reversed)),
    }
    if ledger.needs_attention() { Exit::Attention } else { Exit::Done }
}

/// The counts by table, and the letters by reason.
pub fn counts(ledger: &Ledger, is_way_back: bool) -> String {
    let row = |name: &str, totals: &Totals| {
        let counts = totals.named().map(|(_, count)| HumanCount(count).to_string());
        [table_name(name)].into_iter().chain(counts).collect()
    };
    let heads = ["table"].into_iter().chain(ledger.totals.named().map(|(name, _)| name));
    let mut rows: Vec<Vec<String>> = vec![heads.map(String::from).collect()];
    rows.extend(ledger.tables.iter().map(|(table, totals)| row(table, totals)));
    rows.push(row("total", &ledger.totals));
    let mut text = columns(&rows);
    for groups in
        ledger.letters.chunk_by(|one, other| (one.tag, one.reason) == (other.tag, other.reason))
    {
        let LetterCount { tag, reason, .. } = groups[0];
        let count = HumanCount(groups.iter().map(|group| group.count).sum());
        let tables: Vec<_> = groups.iter().map(|group| table_name(&group.table)).collect();
        let (tag, code, remedy) = (tag.name(), reason.code(), reason.remedy_on(is_way_back));
        let _ = write!(text, "\n{count} {tag} {code} in {}\n    {remedy}", tables.join(", "));
    }
    text + if ledger.letters.is_empty() { "" } else { "\n" }
}

fn describe(ledger: &Ledger, pipeline: &str, is_way_back: bool) -> String {
    let has = |tag| ledger.letters.iter().any(|group| group.tag == tag);
    let next = if has(Tag::Severe) {
        format!(
            "Next: see `spanferry dlq list {pipeline}`, mend the causes, then `spanferry dlq replay {pipeline}`."
        )
    } else if has(Tag::Retry) {
        format!(
            "Next: run again once more input has come. `spanferry dlq list {pipeline}` shows what the letters wait for."
        )
    } else {
        "Every change is accounted for, and none needs attention.".to_owned()
    };
    format!("{}\n{next}", counts(ledger, is_way_back))
}

/// The first column to the left, and the others to the right.
fn columns(rows: &[Vec<String>]) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let mut text = String::new();
    for row in rows {
        for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
            let _ = if column == 0 {
                write!(text, "{cell:width$}")
            } else {
                write!(text, "  {cell:>width$}")
            };
        }
        text.push('\n');
    }
    text
}

/// A name from the input, as text that cannot steer a terminal.
pub fn table_name(name: &str) -> String {
    if name.is_empty() { "(no table)".to_owned() } else { printable(name) }
}

pub fn printable(text: &str) -> String {
    text.chars().map(|letter| if letter.is_control() { '\u{fffd}' } else { letter }).collect()
}

/// A word that a shell reads back as it is.
pub fn shell_word(word: &str) -> String {
    let is_plain = word.chars().all(|letter| letter.is_alphanumeric() || "-_./:".contains(letter));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

pub fn copy_progress(table: &TableProgress) -> String {
    let mut text = format!("{}: {}", table_name(&table.table), HumanCount(table.rows));
    if let Some(rows) = table.estimated_rows {
        let _ = write!(text, " of about {}", HumanCount(rows));
    }
    text.push_str(" rows");
    if let Some(Ok(left)) = table.eta_seconds.map(std::time::Duration::try_from_secs_f64) {
        let _ = write!(text, ", {} left", HumanDuration(left));
    }
    if let Some(error) = &table.error {
        let _ = write!(text, ", failed: {error}");
    }
    text
}
