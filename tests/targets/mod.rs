//! The targets: one set of rules on both, then what is particular to each.

mod channel;
mod embedded;
mod protocol;
mod proxy;
mod rules;
mod service;
mod spanner;
#[allow(dead_code, reason = "the benchmarks use the rest")]
#[path = "../../benches/main/stand_in/mod.rs"]
pub mod stand_in;

use std::sync::Arc;

use spanferry::internal::db::target::{Lookup, RefusalCode, Scan, Target, TargetError};
use spanferry::internal::model::{Mutation, Row, Schema, Table, Type, Value};

use crate::support::{block_on, show};

/// A target, driven by short texts.
struct Database {
    target: Arc<dyn Target>,
    schema: Schema,
}

impl Database {
    fn new(target: Arc<dyn Target>) -> Self {
        Self { schema: block_on(target.schema()).unwrap(), target }
    }

    fn table(&self, name: &str) -> &Table {
        self.schema.table(name).unwrap_or_else(|| panic!("no table {name}"))
    }

    fn alter(&mut self, statement: &str) -> Result<(), TargetError> {
        block_on(self.target.alter(&[statement.to_owned()]))?;
        self.schema = block_on(self.target.schema())?;
        Ok(())
    }

    /// Each step is `table(column column) value|value`, or `-table key|key` for a delete.
    fn commit(&self, steps: &[&str]) -> Result<(), RefusalCode> {
        let steps: Vec<_> = steps.iter().map(|step| self.parse(step)).collect();
        let mutations = steps.iter().map(|(table, columns, row)| match columns {
            Some(columns) => Mutation::Upsert { table, columns, rows: vec![row.view()] },
            None => Mutation::Delete { table, keys: vec![row.view()] },
        });
        self.commit_mutations(&mutations.collect::<Vec<_>>())
    }

    fn commit_mutations(&self, mutations: &[Mutation<'_>]) -> Result<(), RefusalCode> {
        match block_on(self.target.begin().commit(mutations)) {
            Ok(_) => Ok(()),
            Err(TargetError::Refused { code, .. }) => Err(code),
            Err(other) => panic!("{other}"),
        }
    }

    fn parse(&self, step: &str) -> (&Table, Option<Vec<String>>, Row) {
        if let Some((name, key)) = step.strip_prefix('-').and_then(|step| step.split_once(' ')) {
            let table = self.table(name);
            return (table, None, row(table, &table.key_columns(), key));
        }
        let (name, rest) = step.split_once('(').unwrap();
        let (columns, values) = rest.split_once(") ").unwrap();
        let table = self.table(name);
        let row = row(table, &positions(table, columns), values);
        (table, Some(columns.split(' ').map(str::to_owned).collect()), row)
    }

    fn rows(&self, name: &str) -> Vec<String> {
        let table = self.table(name);
        let columns: Vec<usize> = (0..table.columns.len()).collect();
        let scan = Scan { table, columns: &columns, after: None, limit: 100_000 };
        show(&block_on(self.target.scan(scan)).unwrap())
    }

    /// The keys of the rows that have one of these values in those columns, sorted.
    fn find(&self, name: &str, by: &str, values: &[&str], limit: Option<usize>) -> Vec<String> {
        let table = self.table(name);
        let (by, columns) = (&positions(table, by), &table.key_columns());
        let values: Vec<Row> = values.iter().map(|value| row(table, by, value)).collect();
        let values = &values.iter().map(Row::view).collect::<Vec<_>>();
        let lookup = Lookup { table, by, values, columns, limit };
        let mut found = show(&block_on(self.target.read(lookup)).unwrap());
        found.sort();
        found
    }
}

/// An unknown column counts as the first.
fn positions(table: &Table, names: &str) -> Vec<usize> {
    names.split(' ').map(|name| table.position(name).unwrap_or(0)).collect()
}

fn row(table: &Table, columns: &[usize], values: &str) -> Row {
    Row::of(columns.iter().zip(values.split('|')).map(|(&at, text)| match table.columns[at].kind {
        _ if text == "NULL" => Value::Null,
        Type::Int64 => Value::Int(text.parse().unwrap()),
        Type::Float64 => Value::Float(text.parse().unwrap()),
        Type::Numeric | Type::PgNumeric => Value::Decimal(text),
        Type::Json => Value::Json(text),
        _ => Value::Text(text),
    }))
}
