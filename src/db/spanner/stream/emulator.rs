//! Reads again the values that the emulator's change records get wrong.
//!
//! They cut timestamps to seconds, and lose floats that are not finite and `NULL`s in arrays. The
//! row as of the commit has them exactly, for as long as the emulator keeps old versions.

use std::collections::HashMap;
use std::sync::Arc;

use super::records::Parser;
use crate::db::driver::Logged;
use crate::db::spanner::client::{Client, DEADLINE, Within, read_only};
use crate::db::spanner::proto::transaction_options::read_only::TimestampBound;
use crate::db::spanner::proto::transaction_selector::Selector;
use crate::db::spanner::request::Request;
use crate::db::spanner::schema;
use crate::db::spanner::wire::key_set;
use crate::db::stream::{CommitTime, DataRecord};
use crate::db::target::TargetError;
use crate::model::{Column, Op, Row, Shape, Table, Type, Value};

/// The emulator's clock counts microseconds.
const TICK: u64 = 1_000;

pub async fn correct(
    client: &Arc<Client>,
    parser: &Parser,
    record: &mut DataRecord,
) -> Result<(), TargetError> {
    let (at, before) = (record.at, CommitTime(record.at.0.saturating_sub(TICK)));
    for changes in record.changes.chunk_by_mut(|one, other| Arc::ptr_eq(&one.0, &other.0)) {
        let (shape, is_delete) = (changes[0].0.clone(), changes[0].1.op == Op::Delete);
        let types = parser.types(&shape);
        let is_garbled = |(name, kind): (&String, &Type)| {
            matches!(kind, Type::Timestamp | Type::Float32 | Type::Float64 | Type::Array(_))
                && !shape.primary_key.contains(name)
        };
        if shape.columns.iter().zip(types).any(is_garbled) {
            let rows = changes.iter_mut().map(|(_, Logged { row, .. })| row).collect();
            reread(client, &shape, types, rows, if is_delete { before } else { at }).await?;
            let rows = changes.iter_mut().filter_map(|(_, it)| it.before.as_mut()).collect();
            reread(client, &shape, types, rows, before).await?;
        }
    }
    Ok(())
}

async fn reread(
    client: &Arc<Client>,
    shape: &Shape,
    types: &[Type],
    rows: Vec<&mut Row>,
    at: CommitTime,
) -> Result<(), TargetError> {
    if rows.is_empty() {
        return Ok(());
    }
    let key = key_order(client, shape).await?;
    let columns = shape.columns.iter().zip(types).map(|(it, kind)| Column::plain(it, kind.clone()));
    let table = Table { name: shape.table.clone(), columns: columns.collect(), ..Table::default() };
    let keys = Vec::from_iter(rows.iter().map(|row| row.view().pick(&key)));
    let views = Vec::from_iter(keys.iter().map(Row::view));
    let all = Vec::from_iter(0..table.columns.len());
    let request = Request::read(&table, &all, None, &|out| key_set::keys(out, &views));
    let (seconds, nanos) = (at.timestamp().seconds(), at.timestamp().nanos() as i32);
    let bound = TimestampBound::ReadTimestamp(prost_types::Timestamp { seconds, nanos });
    let selector = Selector::SingleUse(read_only(bound, false));
    let within = Within { selector, read_write: false, deadline: DEADLINE };
    let found = match client.session().await?.run(&request, within).await {
        (results, Ok(())) => results.rows,
        (_, Err(TargetError::Refused { .. })) => Vec::new(),
        (_, Err(error)) => return Err(error),
    };
    let mut found: HashMap<_, _> = found.into_iter().map(|it| (it.view().pick(&key), it)).collect();
    for (row, key) in rows.into_iter().zip(&keys) {
        if let Some(exact) = found.remove(key) {
            *row = exact;
        }
    }
    Ok(())
}

/// Where the key's columns stand in the shape. A record lists them in the table's order.
async fn key_order(client: &Arc<Client>, shape: &Shape) -> Result<Vec<usize>, TargetError> {
    if shape.primary_key.len() < 2 {
        return Ok(shape.positions(&shape.primary_key).unwrap_or_default());
    }
    let dialect = schema::dialect(client).await?;
    let (schema, table) = shape.table.split_once('.').unwrap_or(("", &shape.table));
    let request = Request::key_columns(dialect, schema, table);
    let name = |row: &Row| match row.view().get(0) {
        Value::Text(name) => name.to_owned(),
        _ => String::new(),
    };
    let names = Vec::from_iter(client.read_once(request, DEADLINE).await?.rows.iter().map(name));
    Ok(shape.positions(&names).unwrap_or_default())
}
