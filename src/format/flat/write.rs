//! A change as a flat event.

use super::{ESCAPED_COLUMN, FORMAT, METADATA, cell};
use crate::format::datastream::change_type;
use crate::format::json::{self, write_member, write_name};
use crate::model::{Change, Engine, Op, Position, Row, Shape, Value, lsn_text};

/// Appends one JSON object, on one line. A change that a step edited is written as it was before.
pub fn write(shape: &Shape, change: &Change, out: &mut Vec<u8>) {
    let (shape, row, before) = match &change.original {
        Some(original) => (&*original.shape, &original.row, &original.before),
        None => (shape, &change.row, &change.before),
    };
    let hex = shape.engine != Engine::Postgres || shape.mapped;
    out.push(b'{');
    write_values(&shape.columns, row, hex, out);
    write_template_keys(shape, change, out);

    write_name("_metadata_spanferry", out);
    out.push(b'{');
    write_member("format", &FORMAT, out);
    write_member("feed", &shape.feed, out);
    write_member("version", &change.version, out);
    write_member("record", &change.record, out);
    if !shape.types.is_empty() {
        write_member("types", &shape.types, out);
    }
    if let Some(keys) = &shape.unique_keys {
        write_member("unique_keys", keys, out);
    }
    write_kinds(&shape.columns, row, hex, out);
    let details =
        (!shape.details.is_empty()).then_some(("details", &shape.details, &change.details));
    let before = before.as_ref().map(|before| ("before", &shape.columns, before));
    for (name, names, row) in before.into_iter().chain(details) {
        write_name(name, out);
        out.extend_from_slice(b"{\"values\":{");
        write_values(names, row, hex, out);
        out.push(b'}');
        write_kinds(names, row, hex, out);
        out.push(b'}');
    }
    out.extend_from_slice(b"}}");
}

fn write_values(names: &[String], row: &Row, hex: bool, out: &mut Vec<u8>) {
    for (name, value) in names.iter().zip(row.iter().chain(std::iter::repeat(Value::Null))) {
        match name.starts_with(METADATA) {
            true => write_name(&format!("{ESCAPED_COLUMN}{name}"), out),
            false => write_name(name, out),
        }
        cell::write(value, hex, out);
    }
}

fn write_kinds(names: &[String], row: &Row, hex: bool, out: &mut Vec<u8>) {
    if row.iter().any(cell::needs_kind) {
        write_name("kinds", out);
        out.push(b'{');
        for (name, value) in names.iter().zip(row.iter()) {
            if cell::needs_kind(value) {
                write_name(name, out);
                cell::write_kind(value, hex, out);
            }
        }
        out.push(b'}');
    }
}

fn write_template_keys(shape: &Shape, change: &Change, out: &mut Vec<u8>) {
    let details = || shape.details.iter().map(String::as_str).zip(change.details.iter());
    let seconds = change.version.seconds().unwrap_or(0);
    let read_seconds = details().find_map(|detail| match detail {
        ("read_timestamp", Value::Timestamp(instant)) => Some(instant.seconds()),
        _ => None,
    });
    write_member("_metadata_stream", &shape.stream, out);
    write_member("_metadata_timestamp", &seconds, out);
    write_member("_metadata_read_timestamp", &read_seconds.unwrap_or(seconds), out);
    write_member("_metadata_dataflow_timestamp", &read_seconds.unwrap_or(seconds), out);
    write_member("_metadata_read_method", &shape.read_method, out);
    write_member("_metadata_source_type", &shape.engine, out);
    write_member("_metadata_schema", &shape.schema, out);
    write_member("_metadata_table", &shape.table, out);
    write_member("_metadata_primary_keys", &shape.primary_key, out);
    write_member("_metadata_change_type", change_type(shape.engine, change), out);
    write_member("_metadata_deleted", &(change.op == Op::Delete), out);
    match &change.version.position {
        Position::MySql { file, offset, .. } => {
            write_member("_metadata_log_file", file, out);
            write_member("_metadata_log_position", offset, out);
        }
        Position::Postgres { lsn, .. } => write_member("_metadata_lsn", &lsn_text(*lsn), out),
        Position::Oracle { scn, rs_id, ssn, .. } => {
            write_member("_metadata_scn", scn, out);
            write_member("_metadata_rs_id", rs_id, out);
            write_member("_metadata_ssn", ssn, out);
        }
        Position::Log(_) => {}
    }
    for (name, value) in details() {
        if matches!(name, "uuid" | "tx_id" | "row_id" | "database") {
            write_name(&format!("{METADATA}_{name}"), out);
            json::write_value(value, out);
        }
    }
    if let Some(shard) = &shape.shard {
        write_member("_metadata_shard_id", shard, out);
    }
    if shape.mapped {
        write_member("_metadata_spanner_mutation", &true, out);
    }
}
