//! Indexes a shadow table by the source's key, where the guard looks for a row's other keys.
//!
//! Only the files tell that key, so the index cannot be made with the table. Without it the guard
//! is as right, but reads the whole shadow for each commit.

use super::Claims;
use crate::mapping::MAX_PLANS;
use crate::mapping::convert::Plan;
use crate::model::{Batch, Fault, Table};
use crate::schema::cache::{SchemaError, Tables};
use crate::schema::shadow;

impl Claims {
    pub(super) async fn index_shadow(&self, batch: &Batch) -> Result<(), Fault> {
        let mut seen = self.indexed.lock().await;
        if seen.len() >= MAX_PLANS {
            seen.clear();
        }
        let Some(change) = batch.changes.first().filter(|_| seen.insert(batch.shape.clone()))
        else {
            return Ok(());
        };
        let projection = self.mapping.project(&batch.shape).ok().flatten();
        let plan = projection.and_then(|it| Plan::new(&it, &self.catalog.current().schema).ok());
        let Some(plan) = plan.filter(|plan| !plan.identity.stable_columns.is_empty()) else {
            return Ok(());
        };
        let (tables, guarding) =
            (self.catalog.guarded(change.version.kind()).await?, &self.catalog.guarding);
        let Some(table) = tables.shadow_of(&plan.layout.table) else { return Ok(()) };
        let key = table.key_columns();
        let wanted: Vec<usize> =
            plan.identity.stable_columns.iter().filter_map(|&at| key.get(at).copied()).collect();
        if is_ordered_by(table, &wanted) {
            return Ok(());
        }
        let dialect = tables.schema.dialect;
        let name = format!("{}_by_source", plan.layout.table);
        let name =
            shadow::place(&guarding.prefix, &tables.whole, &name).map_err(SchemaError::from)?;
        let columns: Vec<_> =
            wanted.iter().map(|&at| dialect.quote(&table.columns[at].name)).collect();
        let (name, on) = (dialect.quote(&name), dialect.quote_table(&table.name));
        let statement = format!("CREATE INDEX {name} ON {on} ({})", columns.join(", "));
        let is_done = |tables: &Tables| {
            tables.whole.table(&table.name).is_some_and(|table| is_ordered_by(table, &wanted))
        };
        let plan = |now: &Tables| Ok(Vec::from_iter((!is_done(now)).then(|| statement.clone())));
        if guarding.create && self.catalog.alter(plan).await.is_ok() {
            return Ok(());
        }
        tracing::warn!(
            "each commit reads all of `{}`; to speed it up, run: {statement}",
            table.name
        );
        Ok(())
    }
}

/// Whether its key or an index starts with these columns.
fn is_ordered_by(table: &Table, columns: &[usize]) -> bool {
    let starts = |order: &[usize]| {
        order.get(..columns.len()).is_some_and(|start| columns.iter().all(|it| start.contains(it)))
    };
    starts(&table.key_columns()) || table.indexes.iter().any(|index| starts(&index.columns))
}
