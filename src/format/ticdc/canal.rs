//! canal-json with TiDB's extension: an object a row, whose values are all strings or null.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::layout::LOGICAL_BITS;
use super::{Edit, Encoding, Record, RecordError, RecordReader, Table};
use crate::format::json::{self, Members, Text};
use crate::model::{Op, Row, Timestamp, Value};

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow, rename = "type")]
    kind: Text<'a>,
    #[serde(default, rename = "isDdl")]
    is_ddl: bool,
    #[serde(borrow)]
    data: Option<[Members<'a>; 1]>,
    #[serde(borrow)]
    old: Option<[Members<'a>; 1]>,
    #[serde(rename = "_tidb")]
    extension: Option<Extension>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Extension {
    commit_ts: Option<u64>,
    #[serde(default)]
    only_handle_key: bool,
}

pub fn read(reader: &mut RecordReader, line: &str) -> Result<Option<Record>, RecordError> {
    let message: Message<'_> = serde_json::from_str(line)
        .map_err(|error| format!("the line is no canal-json row: {}", json::describe(&error)))?;
    let op = match &*message.kind.0 {
        "TIDB_WATERMARK" => return Ok(None),
        _ if message.is_ddl => return Err("the line is a statement, not a row".into()),
        "INSERT" => Op::Insert,
        "UPDATE" => Op::Update,
        "DELETE" => Op::Delete,
        _ => return Err("its `type` is not INSERT, UPDATE or DELETE".into()),
    };
    let [data] = message.data.ok_or("the row has no `data`")?;
    let commit_ts = match message.extension {
        Some(Extension { only_handle_key: true, .. }) if op != Op::Delete => {
            return Err("the row was too large for TiCDC, which wrote only its key".into());
        }
        extension => extension.and_then(|tidb| tidb.commit_ts).ok_or(RecordError::NoCommitTs)?,
    };
    let mut cells = vec![None; reader.table.columns.len()];
    overlay(reader, &data, &mut cells)?;
    let positions: Vec<_> = (0..cells.len()).filter(|&at| cells[at].is_some()).collect();
    let row = build(reader, &positions, &cells)?;
    let before = match message.old {
        // What `old` leaves out did not change.
        Some([old]) if op == Op::Update => {
            overlay(reader, &old, &mut cells)?;
            Some(build(reader, &positions, &cells)?)
        }
        _ => None,
    };
    Ok(Some(Record { commit_ts, op, shape: reader.shape(&positions), row, before }))
}

/// The commit timestamp that ends a line, where TiCDC writes it. If [`read`] finds a row in the
/// line, that is its timestamp.
pub fn skim(line: &[u8]) -> Option<u64> {
    let line = line.trim_ascii_end().strip_suffix(b"}}")?;
    let (rest, digits) = line.split_at(line.iter().rposition(|byte| !byte.is_ascii_digit())? + 1);
    rest.strip_suffix(br#","_tidb":{"commitTs":"#)?;
    str::from_utf8(digits).ok()?.parse().ok()
}

pub fn table_named(line: &str) -> Option<(String, String)> {
    #[derive(Deserialize)]
    struct Names {
        database: String,
        table: String,
    }
    let Names { database, table } = serde_json::from_str(line).ok()?;
    (!table.is_empty()).then_some((database, table))
}

fn overlay<'a>(
    reader: &RecordReader,
    members: &Members<'a>,
    cells: &mut [Option<&'a RawValue>],
) -> Result<(), String> {
    for (index, (name, value)) in members.0.iter().enumerate() {
        let is_in_order =
            reader.table.columns.get(index).is_some_and(|column| column.name == *name);
        cells[if is_in_order { index } else { reader.position(name)? }] = Some(value);
    }
    Ok(())
}

fn build(
    reader: &mut RecordReader,
    positions: &[usize],
    cells: &[Option<&RawValue>],
) -> Result<Row, RecordError> {
    for &at in positions {
        let no_string = || format!("column `{}` is no string", reader.table.columns[at].name);
        let value = cells[at].filter(|value| value.get() != "null");
        let text = value.map(|value| json::string(value).ok_or_else(no_string)).transpose()?;
        reader.encoding.push_value(&reader.table, at, text.as_deref(), &mut reader.row)?;
    }
    Ok(reader.row.finish())
}

pub fn write(encoding: &Encoding, table: &Table, edit: &Edit, commit_ts: u64, out: &mut Vec<u8>) {
    let (kind, data, old) = match (&edit.before, &edit.after) {
        (None, Some(after)) => ("INSERT", after, None),
        (Some(before), Some(after)) => ("UPDATE", after, Some(before)),
        (Some(before), None) => ("DELETE", before, None),
        (None, None) => return,
    };
    let data: Vec<_> = data.iter().map(text).collect();
    let now = Timestamp::now();
    let key = table.columns.iter().filter(|column| column.is_key());
    out.extend_from_slice(b"{\"id\":0,\"database\":");
    json::write_go_string(&table.database, out);
    json::write_name("table", out);
    json::write_go_string(&table.name, out);
    json::write_name("pkNames", out);
    json::write_array(key, out, |column, out| json::write_go_string(&column.name, out));
    json::write_member("isDdl", &false, out);
    json::write_member("type", kind, out);
    json::write_member("es", &(commit_ts >> LOGICAL_BITS), out);
    json::write_member("ts", &(now.seconds() * 1_000 + i64::from(now.nanos() / 1_000_000)), out);
    json::write_member("sql", "", out);
    let all = 0..table.columns.len();
    json::write_name("sqlType", out);
    write_columns(table, all.clone(), out, |at, out| {
        json::write(&table.columns[at].sql_type(data[at]), out);
    });
    json::write_name("mysqlType", out);
    write_columns(table, all.clone(), out, |at, out| {
        let name = table.columns[at].type_name.bytes().map(|letter| letter.to_ascii_lowercase());
        out.extend([b'"'].into_iter().chain(name).chain([b'"']));
    });
    let is_told = |at: usize| !edit.is_partial || table.columns[at].is_key();
    json::write_name("old", out);
    match old.map(|old| old.iter().map(text).collect::<Vec<_>>()) {
        Some(old) => {
            let is_shown = |&at: &usize| {
                is_told(at) && (!encoding.only_updated_columns || old[at] != data[at])
            };
            write_row(table, &old, all.clone().filter(is_shown), out);
        }
        None => out.extend_from_slice(b"null"),
    }
    json::write_name("data", out);
    write_row(table, &data, all.filter(|&at| edit.after.is_some() || is_told(at)), out);
    out.extend_from_slice(b",\"_tidb\":{\"commitTs\":");
    json::write(&commit_ts, out);
    out.extend_from_slice(b"}}");
    out.extend_from_slice(encoding.terminator.bytes());
}

pub fn text(value: Value<'_>) -> Option<&str> {
    if let Value::Text(text) = value { Some(text) } else { None }
}

fn write_row(
    table: &Table,
    cells: &[Option<&str>],
    shown: impl Iterator<Item = usize>,
    out: &mut Vec<u8>,
) {
    out.push(b'[');
    write_columns(table, shown, out, |at, out| match cells[at] {
        Some(text) => json::write_go_string(text, out),
        None => out.extend_from_slice(b"null"),
    });
    out.push(b']');
}

/// Appends an object with a member for each column shown.
fn write_columns(
    table: &Table,
    shown: impl Iterator<Item = usize>,
    out: &mut Vec<u8>,
    write: impl Fn(usize, &mut Vec<u8>),
) {
    out.push(b'{');
    for (count, at) in shown.enumerate() {
        out.extend((count > 0).then_some(b','));
        json::write_go_string(&table.columns[at].name, out);
        out.push(b':');
        write(at, out);
    }
    out.push(b'}');
}
