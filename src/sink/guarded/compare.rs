//! What the target should hold and what it does hold, in one form in which equal rows are equal.

use std::collections::HashMap;
use std::sync::Arc;

use crate::db::target::{Lookup, Target, TargetError};
use crate::mapping::convert::Converter;
use crate::mapping::{Mapper, Mapping, canonical};
use crate::model::{
    Batch, Dialect, Rejected, Row, RowView, Schema, Table, Write, Writes, distinct,
};

/// Maps and converts a batch as a job would. `keep` is given each write with its canonical row.
pub fn expected<T>(
    mapping: &Arc<Mapping>,
    schema: &Arc<Schema>,
    mut converter: Converter,
    batch: Batch,
    keep: impl Fn(Write<'_>, Row) -> Option<T>,
) -> (Vec<T>, Vec<Rejected>) {
    let (mapped, mut rejected) = Mapper::new(mapping.clone()).map(batch);
    let converted = mapped.map(|mapped| converter.convert(mapped, schema));
    let (writes, refused) = converted.unwrap_or_default();
    rejected.extend(refused);
    let kept = writes.iter().flat_map(Writes::iter).filter_map(|write| {
        let row = canonical::row(write.row, schema.dialect);
        keep(write, row)
    });
    (kept.collect(), rejected)
}

/// The canonical rows that have these keys, by key. `columns` must start with the key's.
pub async fn held(
    target: &dyn Target,
    dialect: Dialect,
    table: &Table,
    columns: &[usize],
    keys: &[RowView<'_>],
) -> Result<HashMap<Row, Row>, TargetError> {
    let by = &table.key_columns();
    let rows = look_up(target, Lookup { table, by, values: keys, columns, limit: None }).await?;
    let keyed =
        |row: RowView<'_>| (row.split_at(by.len()).0.to_row(), canonical::row(row, dialect));
    Ok(rows.iter().map(Row::view).map(keyed).collect())
}

/// [`Target::read`] for values that may repeat.
pub async fn look_up(target: &dyn Target, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
    target.read(Lookup { values: &distinct(lookup.values.to_vec()), ..lookup }).await
}
