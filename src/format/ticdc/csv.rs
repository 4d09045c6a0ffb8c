//! TiCDC's CSV. General CSV readers cannot serve: its delimiter may be several bytes, and only
//! the absence of quotes tells `NULL` from text.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::canal::text;
use super::column::Kind;
use super::{CsvOptions, Edit, Encoding, Record, RecordError, RecordReader, Table};
use crate::model::{Op, Row};

const META: [&str; 5] = [
    "ticdc-meta$operation",
    "ticdc-meta$table",
    "ticdc-meta$schema",
    "ticdc-meta$commit-ts",
    "ticdc-meta$is-update",
];
/// The commit timestamps from 2018 to 2039. An `AUTO_RANDOM` key is seldom such a number.
const PLAUSIBLE_TS: std::ops::Range<u64> = 400_000_000_000_000_000..1 << 59;

/// Which fields a record has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// How many precede the columns.
    meta: usize,
    /// Each column's position in the table.
    positions: Vec<usize>,
}

/// `NULL` has no text.
struct Field<'a> {
    text: Option<Cow<'a, str>>,
    is_quoted: bool,
}

pub fn read(reader: &mut RecordReader, line: &str) -> Result<Option<Record>, RecordError> {
    let encoding = std::sync::Arc::clone(&reader.encoding);
    if is_header(line.as_bytes()) {
        // TiCDC quotes no name, but a program that saves the file again may quote them all.
        let is_quoted = line.starts_with('"');
        let names = line.split(&encoding.csv.delimiter);
        let names =
            Vec::from_iter(names.map(|it| if is_quoted { it.trim_matches('"') } else { it }));
        // No row of the file could be read, so this stops the job whatever is stated.
        if names[0] != META[0] {
            return Err(mismatch("csv.delimiter", true, "its header has another delimiter".into()));
        }
        let meta = names.iter().take_while(|name| META.contains(name)).count();
        if names.get(3) != Some(&META[3]) {
            return Err(RecordError::NoCommitTs);
        }
        let positions = names[meta..].iter().map(|name| reader.position(name));
        reader.header = Some(Header { meta, positions: positions.collect::<Result<_, _>>()? });
        return Ok(None);
    }
    check_marks(&encoding, line)?;
    let fields = encoding.csv.split(line)?;
    let columns = reader.table.columns.len();
    let has_header = reader.header.is_some();
    let field = |index: usize| fields.get(index).and_then(|field| field.text.as_deref());
    let has_quotes = fields.first().is_some_and(|field| field.is_quoted);
    // No value is a bare `true` or `false`, so that is the field of `output-old-value`.
    let tells_updates =
        has_quotes && matches!(field(4), Some("true" | "false")) && !fields[4].is_quoted;
    let Header { meta, positions } = reader.header.clone().unwrap_or_else(|| Header {
        meta: if tells_updates { 5 } else { encoding.csv.meta() },
        positions: (0..columns).collect(),
    });
    let commit_ts = field(3).and_then(|digits| digits.parse::<u64>().ok());
    let op = match field(0) {
        Some("I") => Op::Insert,
        Some("U") => Op::Update,
        Some("D") => Op::Delete,
        _ => return Err("its first field is not I, U or D; check the `csv` options".into()),
    };
    if !has_quotes && !encoding.csv.quote.is_empty() && commit_ts.is_some() {
        let cause = "its text has no quotes, so it may hold escapes".to_owned();
        return Err(mismatch("csv.quote", encoding.unstated.quote, cause));
    }
    let wanted = meta + positions.len();
    let is_one_short = fields.len() + 1 == wanted
        && !commit_ts.is_some_and(|commit_ts| PLAUSIBLE_TS.contains(&commit_ts));
    if !has_header && (is_one_short || matches!(field(3), Some("true" | "false"))) {
        return Err(RecordError::NoCommitTs);
    }
    if fields.len() != wanted || (meta == 5 && !matches!(field(4), Some("true" | "false"))) {
        return Err(format!(
            "it has {} fields, which do not fit the {wanted} expected; check \
             `csv.output_old_value`, and turn on TiCDC's `output-field-header` for a table with \
             virtual columns",
            fields.len()
        )
        .into());
    }
    let commit_ts = commit_ts.ok_or("its fourth field is no commit timestamp")?;
    for (index, &at) in positions.iter().enumerate() {
        if may_be_null(&fields[meta + index], reader.table.kinds[at], has_quotes, &encoding) {
            let name = &reader.table.columns[at].name;
            let cause =
                format!("column `{name}`: a field without quotes may be a spelling of NULL");
            return Err(mismatch("csv.null", encoding.unstated.null, cause));
        }
        encoding.push_value(&reader.table, at, field(meta + index), &mut reader.row)?;
    }
    let row = reader.row.finish();
    Ok(Some(Record { commit_ts, op, shape: reader.shape(&positions), row, before: None }))
}

/// The error for a record that does not fit the option `key`. If the user has not set the option,
/// it asks for a value; otherwise the record counts as damaged.
fn mismatch(key: &'static str, is_unstated: bool, cause: String) -> RecordError {
    match is_unstated {
        true => RecordError::Unstated { key, cause },
        false => format!("{cause}; check `{key}`").into(),
    }
}

/// A record starts with its operation, which shows the quote and the delimiter.
fn check_marks(encoding: &Encoding, line: &str) -> Result<(), RecordError> {
    let (CsvOptions { quote, delimiter, .. }, unstated) = (&encoding.csv, encoding.unstated);
    let [open, b'I' | b'U' | b'D', close, rest @ ..] = line.as_bytes() else { return Ok(()) };
    if open != close || !open.is_ascii_punctuation() || rest.is_empty() {
        Ok(())
    } else if unstated.quote && quote.as_bytes() != [*open] {
        Err(mismatch("csv.quote", true, "it has another quote".into()))
    } else if unstated.delimiter && !rest.starts_with(delimiter.as_bytes()) {
        Err(mismatch("csv.delimiter", true, "it has another delimiter".into()))
    } else {
        Ok(())
    }
}

/// Where there are quotes, only numbers and `NULL` go without. Where there are none, nothing tells
/// the usual spellings from text.
fn may_be_null(field: &Field<'_>, kind: Kind, has_quotes: bool, encoding: &Encoding) -> bool {
    let Some(text) = field.text.as_deref().filter(|_| !field.is_quoted) else { return false };
    if !has_quotes {
        return encoding.unstated.null && (text.is_empty() || text.eq_ignore_ascii_case("null"));
    }
    let is_numeric =
        matches!(kind, Kind::Integer | Kind::Flag | Kind::Float | Kind::Double | Kind::Decimal);
    // Our own archives may hold a float that is not finite, which TiDB's cannot.
    let is_number = || {
        text.bytes().any(|byte| byte.is_ascii_digit())
            || (!encoding.unstated.null && text.parse::<f64>().is_ok())
    };
    !(is_numeric && is_number())
}

/// The fourth field, if it looks like a commit timestamp. If [`read`] finds a row in the line, that is
/// its timestamp.
pub fn skim(options: &CsvOptions, line: &str) -> Option<u64> {
    let commit_ts = options.first_fields(line, 4).ok()?.get(3)?.text.as_ref()?.parse().ok()?;
    (PLAUSIBLE_TS.contains(&commit_ts) && !is_header(line.as_bytes())).then_some(commit_ts)
}

pub fn is_header(record: &[u8]) -> bool {
    let record = record.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(record);
    record.strip_prefix(b"\"").unwrap_or(record).starts_with(META[0].as_bytes())
}

/// Whether the last field shows its own end, as a number does not.
pub fn is_closed(options: &CsvOptions, line: &str) -> bool {
    let is_null = |field: &Field<'_>| field.text.is_none() && !options.null.is_empty();
    let fields = options.split(line).unwrap_or_default();
    fields.last().is_some_and(|last| last.is_quoted || (is_null(last) && !options.quote.is_empty()))
}

pub fn table_named(options: &CsvOptions, line: &str) -> Option<(String, String)> {
    match &options.split(line).ok()?[..] {
        [_, Field { text: Some(table), .. }, Field { text: Some(database), .. }, ..]
            if !is_header(line.as_bytes()) =>
        {
            Some((database.to_string(), table.to_string()))
        }
        _ => None,
    }
}

pub fn header(encoding: &Encoding, table: &Table) -> Vec<u8> {
    let columns = table.columns.iter().map(|column| column.name.as_str());
    let names: Vec<_> = META[..encoding.csv.meta()].iter().copied().chain(columns).collect();
    [names.join(&encoding.csv.delimiter).as_bytes(), encoding.terminator.bytes()].concat()
}

pub fn write(encoding: &Encoding, table: &Table, edit: &Edit, commit_ts: u64, out: &mut Vec<u8>) {
    let options = &encoding.csv;
    let mut line = |operation: &str, row: &Row, is_update: bool| {
        let field = |text: Option<&str>, is_bare: bool, out: &mut Vec<u8>| {
            out.extend_from_slice(options.delimiter.as_bytes());
            options.write_field(text, is_bare, out);
        };
        options.write_field(Some(operation), false, out);
        field(Some(&table.name), false, out);
        field(Some(&table.database), false, out);
        field(Some(itoa::Buffer::new().format(commit_ts)), true, out);
        if options.output_old_value {
            field(Some(if is_update { "true" } else { "false" }), true, out);
        }
        for (text, &kind) in row.iter().map(text).zip(&table.kinds) {
            field(text, text.is_some_and(|text| is_bare(text, kind)), out);
        }
        out.extend_from_slice(encoding.terminator.bytes());
    };
    match (&edit.before, &edit.after) {
        (None, Some(after)) => line("I", after, false),
        (Some(before), None) => line("D", before, false),
        (Some(before), Some(after)) if options.output_old_value => {
            line("D", before, true);
            line("I", after, true);
        }
        (Some(_), Some(after)) => line("U", after, false),
        (None, None) => {}
    }
}

fn is_bare(text: &str, kind: Kind) -> bool {
    matches!(kind, Kind::Integer | Kind::Flag | Kind::Float | Kind::Double)
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".+-".contains(&byte))
}

impl CsvOptions {
    fn meta(&self) -> usize {
        4 + usize::from(self.output_old_value)
    }

    /// Whether the field for this text would be the one for `NULL`.
    pub(super) fn reads_as_null(&self, text: &str, kind: Kind) -> bool {
        let mut field = Vec::new();
        if text.len() <= self.null.len() {
            self.write_field(Some(text), is_bare(text, kind), &mut field);
        }
        text.len() <= self.null.len() && field == self.null.as_bytes()
    }

    fn write_field(&self, text: Option<&str>, is_bare: bool, out: &mut Vec<u8>) {
        match (text, self.quote.as_bytes()) {
            (None, _) => out.extend_from_slice(self.null.as_bytes()),
            (Some(text), _) if is_bare => out.extend_from_slice(text.as_bytes()),
            (Some(text), &[quote]) => {
                out.push(quote);
                for part in text.as_bytes().split_inclusive(|&byte| byte == quote) {
                    out.extend_from_slice(part);
                    out.extend(part.last().filter(|&&last| last == quote));
                }
                out.push(quote);
            }
            (Some(text), _) => {
                for letter in text.chars() {
                    let is_escaped = "\n\r\\".contains(letter) || self.delimiter.contains(letter);
                    out.extend(is_escaped.then_some(b'\\'));
                    let letter = match letter {
                        '\n' => 'n',
                        '\r' => 'r',
                        other => other,
                    };
                    out.extend_from_slice(letter.encode_utf8(&mut [0; 4]).as_bytes());
                }
            }
        }
    }

    fn split<'a>(&self, line: &'a str) -> Result<Vec<Field<'a>>, &'static str> {
        self.first_fields(line, usize::MAX)
    }

    fn first_fields<'a>(
        &self,
        mut line: &'a str,
        most: usize,
    ) -> Result<Vec<Field<'a>>, &'static str> {
        let (mut fields, quote) = (Vec::new(), self.quote.chars().next());
        loop {
            let ends_field = |rest: &&str| rest.is_empty() || rest.starts_with(&self.delimiter);
            let (field, rest) = match (line.strip_prefix(&self.null).filter(ends_field), quote) {
                (Some(rest), _) => (None, rest),
                (_, Some(quote)) if line.starts_with(quote) => unquote(&line[1..], quote)?,
                (_, Some(_)) => {
                    let (text, rest) =
                        line.split_at(line.find(&self.delimiter).unwrap_or(line.len()));
                    (Some(text.into()), rest)
                }
                (_, None) => self.unescape(line),
            };
            let is_quoted = quote.is_some_and(|quote| line.starts_with(quote));
            fields.push(Field { text: field, is_quoted });
            line = match rest.strip_prefix(&self.delimiter) {
                Some(_) if fields.len() == most => return Ok(fields),
                Some(rest) => rest,
                None if rest.is_empty() => return Ok(fields),
                None => return Err("no delimiter follows a quoted field; check the `csv` options"),
            };
        }
    }

    fn unescape<'a>(&self, line: &'a str) -> (Option<Cow<'a, str>>, &'a str) {
        let (mut text, mut letters) = (String::new(), line.chars());
        while !letters.as_str().starts_with(&self.delimiter)
            && let Some(letter) = letters.next()
        {
            text.push(match (letter == '\\').then(|| letters.next()).flatten() {
                Some('n') => '\n',
                Some('r') => '\r',
                escaped => escaped.unwrap_or(letter),
            });
        }
        (Some(text.into()), letters.as_str())
    }
}

/// The text up to the closing quote, and what follows that.
fn unquote(mut line: &str, quote: char) -> Result<(Option<Cow<'_, str>>, &str), &'static str> {
    let mut text = Cow::Borrowed("");
    loop {
        let (part, rest) = line.split_once(quote).ok_or("a quote is never closed")?;
        text += part;
        match rest.strip_prefix(quote) {
            Some(rest) => {
                text.to_mut().push(quote);
                line = rest;
            }
            None => return Ok((Some(text), rest)),
        }
    }
}
