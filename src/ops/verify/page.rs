//! A report as one HTML page that needs nothing else.

use std::fmt::{self, Display, Write};

use super::report::{Mismatch, Report, TableReport};

const ROWS_PER_TABLE: usize = 500;
const STYLE: &str = "
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; margin: .5rem 0 1.5rem; }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #8884; }
code { overflow-wrap: anywhere; }
.equal { color: light-dark(#13702f, #6fd08c); }
.differs { color: light-dark(#b3261e, #ff8a80); font-weight: 600; }
";

/// Text that stays text.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|letter| match letter {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(letter)),
            _ => f.write_char(letter),
        })
    }
}

pub struct Page<'a>(pub &'a Report);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { job, finished, equal, rows, mismatches, repaired, tables, .. } = self.0;
        let (job, verdict) = (Escaped(job), if *equal { "equals" } else { "does not equal" });
        writeln!(
            f,
            "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
             <meta name=\"viewport\" content=\"width=device-width\">\
             <title>Verification of {job}</title><style>{STYLE}</style></head><body>\n\
             <h1>Verification of {job}</h1>\n\
             <p><span class=\"{}\">The target {verdict} the source.</span> {rows} rows were \
             compared by {finished}; {mismatches} differ and {repaired} were repaired.</p>\n\
             <table><tr><th>Table<th>Result",
            class(*equal)
        )?;
        for (number, table) in tables.iter().enumerate() {
            let (name, class, summary) =
                (Escaped(&table.table), class(table.is_equal()), table.summary());
            let summary = Escaped(&summary);
            writeln!(
                f,
                "<tr><td><a href=\"#t{number}\">{name}</a><td class=\"{class}\">{summary}"
            )?;
        }
        writeln!(f, "</table>")?;
        tables.iter().enumerate().try_for_each(|(number, table)| section(f, number, table))?;
        writeln!(f, "</body></html>")
    }
}

fn class(equal: bool) -> &'static str {
    if equal { "equal" } else { "differs" }
}

fn section(f: &mut fmt::Formatter<'_>, number: usize, table: &TableReport) -> fmt::Result {
    writeln!(
        f,
        "<h2 id=\"t{number}\">{}</h2><p>{}</p>",
        Escaped(&table.table),
        Escaped(&table.summary())
    )?;
    let listed = &table.listed[..table.listed.len().min(ROWS_PER_TABLE)];
    if !listed.is_empty() {
        writeln!(f, "<table><tr><th>Row<th>Key<th>Columns")?;
        listed.iter().try_for_each(|mismatch| row(f, mismatch))?;
        writeln!(f, "</table>")?;
    }
    if let more @ 1.. = table.mismatches() - listed.len() as u64 {
        writeln!(f, "<p>The JSON report leads to {more} more.</p>")?;
    }
    if !table.totals.is_empty() {
        let open = if table.is_equal() { "" } else { " open" };
        writeln!(f, "<details{open}><summary>Totals by each server</summary>")?;
        writeln!(f, "<table><tr><th>Total<th>Source<th>Target")?;
        for total in &table.totals {
            let (name, source, target) =
                (Escaped(&total.name), Escaped(&total.source), Escaped(&total.target));
            writeln!(
                f,
                "<tr><td>{name}<td>{source}<td class=\"{}\">{target}",
                class(total.agrees())
            )?;
        }
        writeln!(f, "</table></details>")?;
    }
    Ok(())
}

fn row(f: &mut fmt::Formatter<'_>, mismatch: &Mismatch) -> fmt::Result {
    write!(f, "<tr><td>{}<td><code>{}</code><td>", mismatch.kind.name(), Escaped(&mismatch.key))?;
    for it in &mismatch.columns {
        let (column, source, target) =
            (Escaped(&it.column), Escaped(&it.source), Escaped(&it.target));
        write!(
            f,
            "<div>{column}: <code>{source}</code> in the source, <code>{target}</code> in the target</div>"
        )?;
    }
    writeln!(f, "{}", Escaped(mismatch.cause.as_deref().unwrap_or_default()))
}
