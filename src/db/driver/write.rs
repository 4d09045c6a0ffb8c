//! Writing to a live source, for the way back.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Catalog, Table};
use crate::model::{Fault, Finding, Refusal, Row};

/// Holds how far each job's way back has come.
pub const POSITION_TABLE: &str = "spanferry_rollback";
/// Names the changes before that position which were not applied.
pub const REFUSAL_TABLE: &str = "spanferry_rollback_refusals";

/// The inner error is a value that the server does not take. [`Writing::undo`] must follow it.
pub type Attempt<T> = Result<Result<T, Refusal>, Fault>;

/// A column, by its table and its position there.
pub type ColumnOf = (Arc<Table>, usize);

/// A foreign key of a table, by its name.
pub type KeyOf = (Arc<Table>, String);

/// A foreign key of any table, selected or not.
pub struct Reference {
    pub name: String,
    /// A query for the rows that break it.
    pub orphans: String,
}

impl Reference {
    /// The tables and the pairs of their columns are names in SQL.
    pub fn new(name: String, [child, parent]: [&str; 2], columns: &[[String; 2]]) -> Self {
        let given =
            String::from_iter(columns.iter().map(|[own, _]| format!("c.{own} IS NOT NULL AND ")));
        let equal =
            Vec::from_iter(columns.iter().map(|[own, theirs]| format!("p.{theirs} = c.{own}")));
        let orphans = format!(
            "SELECT c.* FROM {child} c WHERE {given}NOT EXISTS (SELECT 1 FROM {parent} p WHERE {})",
            equal.join(" AND ")
        );
        Self { name, orphans }
    }
}

/// One database, through a login that may write. It connects when first used, and retries no call.
#[async_trait]
pub trait Writer: Send + Sync {
    /// Equal for two logins only if they reach one database of one server.
    async fn identity(&self) -> Result<String, Fault>;

    /// What keeps it from writing these tables in transactions, with no trigger or cascade. If
    /// `creates`, it must also be able to create tables.
    async fn check(&self, tables: &[Arc<Table>], creates: bool) -> Result<Vec<Finding>, Fault>;

    /// The statements that make these columns hold 64-bit numbers, or times to the microsecond.
    fn widening(&self, catalog: &Catalog, columns: &[ColumnOf]) -> String;

    /// The foreign keys that lead from or to these tables, but for the `known` ones.
    async fn references(
        &self,
        _tables: &[Arc<Table>],
        _known: &[KeyOf],
    ) -> Result<Vec<Reference>, Fault> {
        Ok(Vec::new())
    }

    async fn has_orphans(&self, _reference: &Reference) -> Result<bool, Fault> {
        Ok(false)
    }

    /// The name in SQL of one of its own tables, if that exists.
    async fn find_own(&self, name: &str) -> Result<Option<String>, Fault>;

    /// Creates a table that has only names, declared types and a key.
    async fn create_own(&self, table: &Table) -> Result<(), Fault>;

    async fn drop_own(&self, table: &Table) -> Result<(), Fault>;

    /// Moves the table's counters past the values in their columns.
    async fn advance_counters(&self, table: &Table) -> Result<(), Fault>;

    /// A transaction in which foreign keys and triggers are off, and which the log shows as
    /// [`Event::Reversed`](super::Event). It is rolled back if dropped.
    async fn begin(&self) -> Result<Box<dyn Writing>, Fault>;
}

/// One transaction. Values are bound parameters, and may have the target's type for their column.
#[async_trait]
pub trait Writing: Send {
    /// Locks and gives the rows whose columns `by` equal one of `values`, as the server compares
    /// them; `NULL` matches `NULL`. A row may have further values after its columns.
    async fn lock(&mut self, table: &Table, by: &[usize], values: &[Row]) -> Attempt<Vec<Row>>;

    /// Deletes just these rows, as [`Writing::lock`] gave them.
    async fn delete(&mut self, table: &Table, rows: &[Row]) -> Result<(), Fault>;

    /// Inserts rows that have values for `columns`. It gives them as they were stored, with all of
    /// the table's columns, unless the table has a key and that would take another query.
    async fn insert(
        &mut self,
        table: &Table,
        columns: &[usize],
        rows: &[Row],
    ) -> Attempt<Option<Vec<Row>>>;

    /// Sets the other columns of the row whose first column has the same value.
    async fn update(&mut self, table: &Table, row: &Row) -> Result<(), Fault>;

    /// Sets a savepoint. They nest.
    async fn save(&mut self) -> Result<(), Fault>;

    /// Goes back to the newest savepoint, and removes it.
    async fn undo(&mut self) -> Result<(), Fault>;

    /// Removes the newest savepoint, and keeps what was done since.
    async fn keep(&mut self) -> Result<(), Fault>;

    async fn commit(self: Box<Self>) -> Result<(), Fault>;
}

/// Whether this is one of the way back's own tables, by its name in a catalog.
pub fn is_own_table(name: &str) -> bool {
    name.rsplit('.').next().is_some_and(|bare| [POSITION_TABLE, REFUSAL_TABLE].contains(&bare))
}

/// Cuts rows into the runs that one statement takes.
pub fn statements(rows: &[Row], most_rows: usize) -> impl Iterator<Item = &[Row]> {
    /// Both protocols count parameters in 16 bits.
    const MOST_PARAMETERS: usize = 30_000;
    const MOST_BYTES: usize = 1 << 20;
    let width = rows.first().map_or(1, |row| row.iter().count().max(1));
    let (most_rows, mut rest) = (most_rows.min(MOST_PARAMETERS / width).max(1), rows);
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = rest.iter().take(most_rows).take_while(|row| {
            bytes += row.size();
            bytes <= MOST_BYTES
        });
        let count = fitting.count().max(1);
        rest.split_off(..count)
    })
}

/// The body of a `CREATE TABLE` for [`Writer::create_own`]. No name in it needs quotes.
pub fn own_definition(table: &Table) -> String {
    let columns = table.columns.iter().map(|it| format!("{} {} NOT NULL, ", it.name, it.declared));
    let key = Vec::from_iter(table.key.iter().map(|it| table.columns[it.column].name.as_str()));
    format!("({}PRIMARY KEY ({}))", String::from_iter(columns), key.join(", "))
}
