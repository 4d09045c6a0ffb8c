//! The server as the way back writes it. Of two transactions at once, the later to commit fails.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use async_trait::async_trait;
use spanferry::internal::db::driver::{
    Attempt, Catalog, ColumnOf, LiveError, Table as Definition, Writer, Writing, is_own_table,
};
use spanferry::internal::model::{Fault, Finding, Reason, Refusal, Row, Value};

use super::database::{Cause, Cells, Table, Transaction, compare};
use super::driver::Connection;
use super::server::{Entry, Image, Position};

/// Numbers the rows that it inserts, far from those of the application.
static ROWS: AtomicU64 = AtomicU64::new(1 << 40);

pub struct Login {
    pub connection: Arc<Connection>,
    /// The server refuses some values of `v`, and rounds others.
    pub is_picky: Arc<AtomicBool>,
}

struct Open {
    login: Login,
    began_at: Position,
    transaction: Transaction,
    savepoints: Vec<Transaction>,
}

#[async_trait]
impl Writer for Login {
    async fn identity(&self) -> Result<String, Fault> {
        self.connection.ask(|| Ok(String::new())).await
    }

    async fn check(&self, _: &[Arc<Definition>], _: bool) -> Result<Vec<Finding>, Fault> {
        self.connection.ask(|| Ok(Vec::new())).await
    }

    fn widening(&self, _: &Catalog, _: &[ColumnOf]) -> String {
        unreachable!("every number is a bigint")
    }

    async fn find_own(&self, name: &str) -> Result<Option<String>, Fault> {
        let has_it = || self.connection.server.database().tables.contains_key(name);
        self.connection.ask(|| Ok(has_it().then(|| name.to_owned()))).await
    }

    async fn create_own(&self, table: &Definition) -> Result<(), Fault> {
        let mut database = self.connection.server.database();
        let (definition, rows) = (Arc::new(table.clone()), Default::default());
        database.tables.insert(table.name.clone(), Arc::new(Table { definition, rows }));
        self.connection.server.commit(database, Vec::new());
        Ok(())
    }

    async fn drop_own(&self, _: &Definition) -> Result<(), Fault> {
        unreachable!("no history is cleaned up")
    }

    async fn advance_counters(&self, _: &Definition) -> Result<(), Fault> {
        self.connection.ask(|| Ok(())).await
    }

    async fn begin(&self) -> Result<Box<dyn Writing>, Fault> {
        self.connection.ask(|| Ok(())).await?;
        let (Self { connection, is_picky }, server) = (self, &self.connection.server);
        let login = Self { connection: connection.clone(), is_picky: is_picky.clone() };
        let (began_at, savepoints) = (server.state().head(), Vec::new());
        let transaction = Transaction::begin(server.database());
        Ok(Box::new(Open { login, began_at, transaction, savepoints }))
    }
}

fn owned(value: Value<'_>) -> Value<'static> {
    match value {
        Value::Int(number) => Value::Int(number),
        Value::Text(text) => Value::Text(text.to_owned().leak()),
        _ => Value::Null,
    }
}

impl Open {
    async fn travel(&mut self) -> Result<(), Fault> {
        self.login.connection.life.stirs().await;
        match self.login.connection.life.one_in(8) {
            true => self.login.connection.holds(),
            false => Ok(()),
        }
    }

    fn write(&mut self, table: &Definition, id: u64, cells: Option<Cells>) -> Option<()> {
        self.transaction.write(&table.name, id, cells, Cause::Unchecked)
    }
}

#[async_trait]
impl Writing for Open {
    /// Each row ends in its number.
    async fn lock(
        &mut self,
        table: &Definition,
        by: &[usize],
        values: &[Row],
    ) -> Attempt<Vec<Row>> {
        self.travel().await?;
        let is_match = |cells: &Cells, values: &Row| {
            by.iter().zip(values.iter()).all(|(&at, value)| {
                let order = compare(&table.columns[at], cells[at], value);
                order.map_or(cells[at] == value, |order| order.is_eq())
            })
        };
        let rows = self.transaction.database.tables[&table.name].rows.iter();
        let rows = rows.filter(|(_, cells)| values.iter().any(|values| is_match(cells, values)));
        let row = |(&id, cells): (&u64, &Cells)| {
            Row::of(cells.iter().copied().chain([Value::Int(id as i64)]))
        };
        Ok(Ok(rows.map(row).collect()))
    }

    async fn delete(&mut self, table: &Definition, rows: &[Row]) -> Result<(), Fault> {
        for row in rows {
            let Some(Value::Int(id)) = row.iter().last() else { unreachable!() };
            self.write(table, id as u64, None);
        }
        self.travel().await
    }

    async fn insert(
        &mut self,
        table: &Definition,
        columns: &[usize],
        rows: &[Row],
    ) -> Attempt<Option<Vec<Row>>> {
        self.travel().await?;
        let mut stored = Vec::new();
        for row in rows {
            let mut cells = vec![Value::Null; table.columns.len()];
            columns.iter().zip(row.iter()).for_each(|(&at, value)| cells[at] = owned(value));
            if let Some(at) =
                table.position("v").filter(|_| self.login.is_picky.load(Ordering::Relaxed))
            {
                match cells[at] {
                    Value::Int(number) if number % 11 == 0 => cells[at] = Value::Int(-number),
                    Value::Int(number) if number % 13 == 0 => {
                        return Ok(Err(Refusal::new(Reason::CheckViolated, "unlucky")));
                    }
                    _ => {}
                }
            }
            stored.push(Row::of(cells.iter().copied()));
            if self.write(table, ROWS.fetch_add(1, Ordering::Relaxed), Some(cells)).is_none() {
                return Ok(Err(Refusal::new(Reason::Refused, "duplicate")));
            }
        }
        Ok(Ok((table.key.is_empty() || self.login.connection.life.one_in(2)).then_some(stored)))
    }

    async fn update(&mut self, table: &Definition, row: &Row) -> Result<(), Fault> {
        let id = *self.transaction.database.tables[&table.name].rows.keys().next().unwrap();
        self.write(table, id, Some(row.iter().map(owned).collect()));
        self.travel().await
    }

    async fn save(&mut self) -> Result<(), Fault> {
        self.savepoints.push(self.transaction.clone());
        Ok(())
    }

    async fn undo(&mut self) -> Result<(), Fault> {
        self.transaction = self.savepoints.pop().unwrap();
        Ok(())
    }

    async fn keep(&mut self) -> Result<(), Fault> {
        self.savepoints.pop().unwrap();
        Ok(())
    }

    /// The connection may be lost before it, or after.
    async fn commit(mut self: Box<Self>) -> Result<(), Fault> {
        let connection = self.login.connection.clone();
        connection.ask(|| Ok(())).await?;
        let (head, Transaction { database, changes }) =
            (connection.server.state().head(), self.transaction);
        if (head.commit, head.era) != (self.began_at.commit, self.began_at.era) {
            return Err(LiveError::Unavailable("the transaction has lost its locks".into()).into());
        }
        let rows = changes.into_iter().filter(|change| !is_own_table(&change.table.name));
        let rows = rows.map(|change| Entry::Row(change, Image::Full));
        connection.server.commit(database, rows.chain([Entry::Reversed]).collect());
        connection.ask(|| Ok(())).await
    }
}
