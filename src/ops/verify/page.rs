//! A report as one HTML page that needs nothing else.

use std::fmt::{self, Display, Write};

use super::report::{Mismatch, Report, TableReport};

const ROWS_PER_TABLE: usize = 500;
const STYLE: &str = "
:root { color-scheme: light dark; }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; margin: .5rem 0 1.5rem; }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #8884; }
code { white-space: break-spaces; overflow-wrap: anywhere; background: #8882; }
code.key { white-space: pre; overflow-wrap: normal; }
.rows { overflow-x: auto; }
.equal { color: light-dark(#13702f, #6fd08c); }
.partial { color: light-dark(#7a4f00, #f0c060); }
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

/// A message, with what it has between backticks as code.
struct Prose<'a>(&'a str);

impl Display for Prose<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0;
        while let Some((text, after)) = rest.split_once('`')
            && let Some((code, after)) = after.split_once('`')
        {
            write!(f, "{}<code>{}</code>", Escaped(text), Escaped(code))?;
            rest = after;
        }
        Escaped(rest).fmt(f)
    }
}

pub struct Page<'a>(pub &'a Report);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Report { job, finished, equal, rows, mismatches, repaired, tables, .. } = self.0;
        let (job, verdict) = (Escaped(job), self.0.verdict());
        let verdict = Prose(&verdict);
        writeln!(
            f,
            "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
             <meta name=\"viewport\" content=\"width=device-width\">\
             <title>Verification of {job}</title><style>{STYLE}</style></head><body>\n\
             <h1>Verification of {job}</h1>\n\
             <p><span class=\"{}\">{verdict}</span> {rows} rows were \
             compared by {finished}; {mismatches} differ and {repaired} were repaired.</p>\n\
             <table><tr><th>Table<th>Result",
            if *equal && !self.0.not_compared.is_empty() { "partial" } else { class(*equal) }
        )?;
        for (number, table) in tables.iter().enumerate() {
            let (name, class, summary) =
                (Escaped(&table.table), class(table.is_equal()), table.summary());
            let summary = Prose(&summary);
            writeln!(
                f,
                "<tr><td><a href=\"#t{number}\">{name}</a><td class=\"{class}\">{summary}"
            )?;
        }
        for name in &self.0.not_compared {
            let name = Escaped(name);
            writeln!(f, "<tr><td>{name}<td class=\"partial\">not compared: --table left it out")?;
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
        Prose(&table.summary())
    )?;
    let listed = &table.listed[..table.listed.len().min(ROWS_PER_TABLE)];
    if !listed.is_empty() {
        writeln!(f, "<div class=\"rows\"><table><tr><th>Row<th>Key<th>Columns")?;
        listed.iter().try_for_each(|mismatch| row(f, mismatch))?;
        writeln!(f, "</table></div>")?;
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
    let (kind, key) = (mismatch.kind.name(), Escaped(&mismatch.key));
    write!(f, "<tr><td>{kind}<td><code class=\"key\">{key}</code><td>")?;
    for it in &mismatch.columns {
        let (column, source, target) =
            (Escaped(&it.column), Escaped(&it.source), Escaped(&it.target));
        write!(
            f,
            "<div>{column}: <code>{source}</code> in the source, <code>{target}</code> in the target</div>"
        )?;
    }
    writeln!(f, "{}", Prose(mismatch.cause.as_deref().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tables_error_shows_its_names_as_code() {
        let error = Some("`<a>` lacks `b`".to_owned());
        let report = Report::of("shop", vec![TableReport { error, ..TableReport::new("t") }]);
        let page = Page(&report).to_string();
        assert_eq!(page.matches("<code>&#60;a&#62;</code> lacks <code>b</code>").count(), 2);
        assert_eq!(Prose("`a` and a lone `").to_string(), "<code>a</code> and a lone `");
    }
}
