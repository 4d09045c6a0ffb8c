//! A projection, resolved against the target's schema.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Cast, identity};
use crate::mapping::{Projected, Projection, Rule};
use crate::model::{Identity, Layout, Reason, Refusal, Schema, Table};

/// How the changes of one shape become rows of one table.
#[derive(Debug)]
pub struct Plan {
    pub projection: Arc<Projection>,
    /// Where the table stands in [`Schema::tables`].
    pub table: usize,
    pub layout: Arc<Layout>,
    /// One for each column of the layout.
    pub columns: Vec<Planned>,
    /// How many of the first columns are the key.
    pub key_len: usize,
    pub identity: Identity,
    /// Why no row can be written. Deletes need only the key, and go ahead.
    pub obstacles: Vec<Refusal>,
    /// The columns that the table lacks and a rule leaves out.
    pub left_out: Vec<String>,
    /// Each column's place in a change's row, if all have one and there is no obstacle.
    pub(super) sources: Option<Vec<usize>>,
    /// Whether those places are 0, 1, 2 and so on.
    pub(super) is_in_order: bool,
}

/// One column that a plan writes.
#[derive(Debug)]
pub struct Planned {
    /// Where it stands in the table.
    pub position: usize,
    pub projected: Projected,
    pub cast: Cast,
}

impl Plan {
    /// Fails if the table is missing, if a column of its key has no source, or if its key would
    /// not tell the source's rows apart.
    pub fn new(projection: &Arc<Projection>, schema: &Schema) -> Result<Self, Refusal> {
        Self::without(projection, schema, &BTreeSet::new())
    }

    /// The same, without these columns of the table, in lower case. The key's stay.
    pub fn without(
        projection: &Arc<Projection>,
        schema: &Schema,
        omitted: &BTreeSet<String>,
    ) -> Result<Self, Refusal> {
        let Some(index) = projection.position_in(schema) else {
            let message = format!("the target has no table `{}`", projection.table);
            return Err(Refusal::new(Reason::UnknownTable, message));
        };
        let table = &schema.tables()[index];
        let (mut sources, mut obstacles, mut left_out) =
            (vec![None; table.columns.len()], Vec::new(), Vec::new());
        for column in &projection.columns {
            match table.position(&column.name) {
                Some(position) => sources[position] = Some(column),
                None if column.rules.has(Rule::DropUnknownColumns) => {
                    left_out.push(column.name.clone());
                }
                None => obstacles.push(Refusal::new(
                    Reason::UnknownColumn,
                    format!("table `{}` has no column `{}`", table.name, column.name),
                )),
            }
        }

        let plan = |position: usize, projected: &Projected, is_key| {
            let column = &table.columns[position];
            let cast = Cast::of(column, schema.dialect, is_key, projected, &projection.shape);
            Planned { position, projected: projected.clone(), cast }
        };
        let key = table.key_columns();
        let mut columns = Vec::with_capacity(projection.columns.len());
        for &position in &key {
            let source = sources[position].ok_or_else(|| missing_key(table, position))?;
            columns.push(plan(position, source, true));
        }
        let identity = identity::of(projection, &table.name, &mut columns)?;
        for (position, column) in table.columns.iter().enumerate() {
            match sources[position] {
                _ if column.generated.is_some() || key.contains(&position) => {}
                _ if omitted.contains(&column.name.to_lowercase()) => {}
                Some(source) => columns.push(plan(position, source, false)),
                None if column.nullable || column.has_default() => {}
                None => obstacles.push(Refusal::new(
                    Reason::NullNotAllowed,
                    format!("column `{}` is NOT NULL, and the change lacks it", column.name),
                )),
            }
        }

        let names = columns.iter().map(|column| table.columns[column.position].name.clone());
        let layout = Arc::new(Layout { table: table.name.clone(), columns: names.collect() });
        let projection = projection.clone();
        let sources: Option<Vec<_>> =
            columns.iter().map(|column| column.projected.source.position()).collect();
        Ok(Self {
            projection,
            is_in_order: sources.as_ref().is_some_and(|at| at.iter().copied().eq(0..at.len())),
            sources: sources.filter(|_| obstacles.is_empty()),
            table: index,
            layout,
            columns,
            key_len: key.len(),
            identity,
            obstacles,
            left_out,
        })
    }

    /// The column that takes the shape's column at `position`, if one is written from it.
    pub fn column_from(&self, position: usize) -> Option<&Planned> {
        self.columns.iter().find(|column| column.projected.source.position() == Some(position))
    }

    /// The key's columns, in key order.
    pub fn key(&self) -> &[Planned] {
        &self.columns[..self.key_len]
    }
}

fn missing_key(table: &Table, position: usize) -> Refusal {
    let column = &table.columns[position];
    let mut message = format!(
        "column `{}` is in the key of `{}`, and the change lacks it",
        column.name, table.name
    );
    if column.generated.is_some() {
        message.push_str("; repeat its expression as a computed column, so that rows can be found");
    }
    Refusal::new(Reason::MissingKey, message)
}
