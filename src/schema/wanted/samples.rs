//! The types that depend on the source's values.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::fits_numeric;
use crate::db::driver::{
    Aggregate, Catalog, Column, Driver, FirstRows, KeyRange, Kind, Table, unless_refused,
};
use crate::mapping::Mapping;
use crate::model::{Fault, Schema, Value};

const SAMPLE_ROWS: usize = 20_000;
const SAMPLE_BYTES: usize = 16 << 20;

/// Columns of the source, by table and name.
#[derive(Clone, Debug, Default)]
pub struct Samples {
    /// Decimals of no declared precision that hold values too wide for `NUMERIC`.
    pub wide: BTreeSet<(String, String)>,
    /// Unsigned counters that have passed the range of `INT64`.
    pub large: BTreeSet<(String, String)>,
}

pub fn is_unsigned_bigint(column: &Column) -> bool {
    column.declared.starts_with("bigint") && column.declared.contains("unsigned")
}

impl Samples {
    /// Adds one shard's. Columns that `target` has are left out, as their types are settled.
    pub async fn take(
        &mut self,
        driver: &dyn Driver,
        catalog: &Catalog,
        mapping: &Mapping,
        target: &Schema,
    ) -> Result<(), Fault> {
        for table in catalog.tables.iter().filter(|table| table.unsupported.is_none()) {
            let Ok(Some(projection)) = mapping.project(&Arc::new(table.shape())) else { continue };
            let held = projection.position_in(target).map(|at| &target.tables()[at]);
            let is_new = |&at: &usize| {
                let column = projection.column_from(at);
                column.is_some_and(|it| held.is_none_or(|held| held.position(&it.name).is_none()))
            };
            let name = |at: usize| (table.name.clone(), table.columns[at].name.clone());
            let mut open = Vec::new();
            for at in (0..table.columns.len()).filter(is_new) {
                let column = &table.columns[at];
                if matches!(column.kind, Kind::Decimal { precision: None, .. }) {
                    open.push(at);
                } else if column.auto_increment && is_unsigned_bigint(column) {
                    let most = unless_refused(
                        driver.aggregate(table, KeyRange::ALL, &[(Aggregate::Max, at)]).await,
                    )?;
                    let is_large =
                        most.iter().flatten().flatten().any(|it| it.parse::<i64>().is_err());
                    self.large.extend(is_large.then(|| name(at)));
                }
            }
            // A table that cannot be read has been altered meanwhile, or will fail its copy.
            let wide = unless_refused(wide_among(open, driver, table).await)?;
            self.wide.extend(wide.into_iter().flatten().map(name));
        }
        Ok(())
    }
}

async fn wide_among(
    mut columns: Vec<usize>,
    driver: &dyn Driver,
    table: &Arc<Table>,
) -> Result<Vec<usize>, Fault> {
    let rows = if columns.is_empty() {
        Vec::new()
    } else if table.key.is_empty() {
        let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
        let first = async move { receiver.recv().await.unwrap_or_default() };
        let (result, rows) = tokio::join!(driver.read_all(table, sender), first);
        result.map(|()| rows)?
    } else {
        let first = FirstRows { table, range: &KeyRange::default(), rows: SAMPLE_ROWS };
        driver.read_page(first, SAMPLE_BYTES).await?.rows.into_rows()
    };
    columns.retain(|&at| {
        let mut values = rows.iter().map(|row| row.view().get(at));
        values.any(|value| matches!(value, Value::Decimal(text) if !fits_numeric(text)))
    });
    Ok(columns)
}
