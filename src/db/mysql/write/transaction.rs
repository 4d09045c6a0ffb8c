//! One transaction of the way back.

use std::sync::Arc;

use async_trait::async_trait;
use mysql_common::Value as Sent;

use super::parameters::{compared, parameter};
use super::{Shared, list};
use crate::beam::lock;
use crate::db::driver::{Attempt, Column, Kind, LiveError, Table, Writing, statements};
use crate::db::mysql::error::WireError;
use crate::db::mysql::read::RowStream;
use crate::db::mysql::select;
use crate::db::mysql::server::Conn;
use crate::format::sql::quote;
use crate::model::{Fault, Reason, Refusal, Row, Value};

const ROWS_PER_INSERT: usize = 1_000;
const VALUES_AT_ONCE: usize = 500;
/// Shows what the server makes of rows that no key could find again.
const STAGED: &str = "spanferry_staged";
/// The errors that a row causes, outside the SQLSTATE classes of data and constraints: a row that
/// is too large or has no partition, text that a character set lacks, and a value that is cut,
/// missing, or unfit for a check, a geometry's SRID or an index's expression.
const BAD_ROW: [u16; 19] = [
    1118, 1265, 1267, 1270, 1271, 1300, 1364, 1366, 1525, 1526, 3643, 3751, 3752, 3819, 3854, 3903,
    3904, 3907, 3988,
];

pub struct Transaction {
    shared: Arc<Shared>,
    conn: Conn,
    savepoints: usize,
}

impl Transaction {
    pub(super) fn new(shared: Arc<Shared>, conn: Conn) -> Self {
        Self { shared, conn, savepoints: 0 }
    }

    async fn run(&mut self, sql: &str) -> Result<(), Fault> {
        self.conn.run(sql).await.map_err(|error| self.shared.server.fault(error))
    }

    async fn execute(&mut self, sql: String, parameters: Vec<Sent>) -> Attempt<u64> {
        match self.conn.execute(sql, &parameters).await {
            Ok(changed) => Ok(Ok(changed)),
            Err(error) => self.shared.judge(error),
        }
    }

    async fn select(
        &mut self,
        sql: String,
        parameters: Vec<Sent>,
        columns: &[&Column],
    ) -> Attempt<Vec<Row>> {
        let Shared { server, charsets, .. } = &*self.shared;
        let fields = match self.conn.select(sql, &parameters).await {
            Ok(fields) => fields,
            Err(error) => return self.shared.judge(error),
        };
        RowStream::over(server, charsets, &mut self.conn, &fields, columns)
            .await?
            .all()
            .await
            .map(Ok)
    }

    async fn insert_into(&mut self, name: &str, columns: &[&Column], rows: &[Row]) -> Attempt<()> {
        let names = list(columns.iter().map(|column| &column.name));
        let tuple = format!("({})", vec!["?"; columns.len()].join(","));
        for rows in statements(rows, ROWS_PER_INSERT) {
            let tuples = vec![tuple.as_str(); rows.len()].join(",");
            let cells = rows.iter().flat_map(|row| columns.iter().zip(row.iter()));
            let parameters = cells.map(|(column, value)| parameter(column, value)).collect();
            let sql = format!("INSERT INTO {name} ({names}) VALUES {tuples}");
            if let Err(refusal) = self.execute(sql, parameters).await? {
                return Ok(Err(refusal));
            }
        }
        Ok(Ok(()))
    }

    /// The rows as the table stores them, with `NULL` in its other columns.
    async fn stage(&mut self, table: &Table, given: &[usize], rows: &[Row]) -> Attempt<Vec<Row>> {
        let columns = Vec::from_iter(given.iter().map(|&at| &table.columns[at]));
        let (names, from) = (list(columns.iter().map(|it| &it.name)), &table.sql_name);
        self.run(&format!("DROP TEMPORARY TABLE IF EXISTS {STAGED}")).await?;
        self.run(&format!("CREATE TEMPORARY TABLE {STAGED} SELECT {names} FROM {from} LIMIT 0"))
            .await?;
        if let Err(refusal) = self.insert_into(STAGED, &columns, rows).await? {
            return Ok(Err(refusal));
        }
        let stored = self.select(format!("SELECT {names} FROM {STAGED}"), Vec::new(), &columns);
        let places = (0..table.columns.len()).map(|at| given.iter().position(|it| *it == at));
        let places = Vec::from_iter(places.map(|place| place.unwrap_or(given.len())));
        Ok(stored.await?.map(|rows| rows.iter().map(|row| row.view().pick(&places)).collect()))
    }

    /// Runs a statement that must delete so many rows.
    async fn remove(
        &mut self,
        table: &Table,
        (condition, parameters): (String, Vec<Sent>),
        count: usize,
    ) -> Result<(), Fault> {
        let sql = format!("DELETE FROM {} WHERE {condition} LIMIT {count}", table.sql_name);
        let cause = match self.execute(sql, parameters).await? {
            Ok(deleted) if deleted == count as u64 => return Ok(()),
            Ok(_) => "the server does not find it by its values".to_owned(),
            Err(refusal) => refusal.message,
        };
        Err(LiveError::Failed(format!(
            "cannot replace a row of `{}`: {cause}. Give the table a key of numbers",
            table.name
        ))
        .into())
    }
}

impl Shared {
    fn judge<T>(&self, error: WireError) -> Attempt<T> {
        let WireError::Server(said) = &error else { return Err(self.server.fault(error)) };
        let reason = match said.code {
            1406 => Reason::ValueTooLong,
            1048 | 1364 => Reason::NullNotAllowed,
            3819 | 4025 => Reason::CheckViolated,
            code if BAD_ROW.contains(&code) => Reason::Refused,
            _ if ["22", "23"].iter().any(|class| said.state.starts_with(class)) => Reason::Refused,
            _ => return Err(self.server.fault(error)),
        };
        Ok(Err(Refusal::new(reason, format!("MySQL: {said}"))))
    }
}

#[async_trait]
impl Writing for Transaction {
    async fn lock(&mut self, table: &Table, by: &[usize], values: &[Row]) -> Attempt<Vec<Row>> {
        let (all, mut rows) = (Vec::from_iter(&table.columns), Vec::new());
        for values in statements(values, VALUES_AT_ONCE) {
            let (condition, parameters) = any_of(table, by, values);
            let sql = format!("{} WHERE {condition} FOR UPDATE", select::all(table));
            match self.select(sql, parameters, &all).await? {
                Ok(found) => rows.extend(found),
                refused => return Ok(refused),
            }
        }
        Ok(Ok(rows))
    }

    async fn delete(&mut self, table: &Table, rows: &[Row]) -> Result<(), Fault> {
        let key = table.key_columns();
        if key.is_empty() {
            for row in rows {
                self.remove(table, exactly(table, row), 1).await?;
            }
            return Ok(());
        }
        let keys = Vec::from_iter(rows.iter().map(|row| row.view().pick(&key)));
        for keys in statements(&keys, VALUES_AT_ONCE) {
            self.remove(table, any_of(table, &key, keys), keys.len()).await?;
        }
        Ok(())
    }

    async fn insert(
        &mut self,
        table: &Table,
        columns: &[usize],
        rows: &[Row],
    ) -> Attempt<Option<Vec<Row>>> {
        let given = Vec::from_iter(columns.iter().map(|&at| &table.columns[at]));
        Ok(match self.insert_into(&table.sql_name, &given, rows).await? {
            Ok(()) if table.key.is_empty() => self.stage(table, columns, rows).await?.map(Some),
            inserted => inserted.map(|()| None),
        })
    }

    async fn update(&mut self, table: &Table, row: &Row) -> Result<(), Fault> {
        let mut set = table.columns.iter().map(|it| format!("{} = ?", quote(&it.name)));
        let key = set.next().unwrap_or_default();
        let sql =
            format!("UPDATE {} SET {} WHERE {key}", table.sql_name, Vec::from_iter(set).join(", "));
        let cells = table.columns.iter().zip(row.iter());
        let mut parameters = Vec::from_iter(cells.map(|(it, value)| parameter(it, value)));
        parameters.rotate_left(1);
        let updated = self.conn.execute(sql, &parameters).await;
        updated.map(drop).map_err(|error| self.shared.server.fault(error))
    }

    async fn save(&mut self) -> Result<(), Fault> {
        self.savepoints += 1;
        self.run(&format!("SAVEPOINT s{}", self.savepoints)).await
    }

    async fn undo(&mut self) -> Result<(), Fault> {
        self.run(&format!("ROLLBACK TO s{}", self.savepoints)).await?;
        self.keep().await
    }

    /// The next savepoint of that name replaces it.
    async fn keep(&mut self) -> Result<(), Fault> {
        self.savepoints -= 1;
        Ok(())
    }

    async fn commit(mut self: Box<Self>) -> Result<(), Fault> {
        self.run("COMMIT").await?;
        *lock(&self.shared.idle) = Some(self.conn);
        Ok(())
    }
}

/// The condition that the columns `by` equal one of `values`, and its parameters.
fn any_of(table: &Table, by: &[usize], values: &[Row]) -> (String, Vec<Sent>) {
    let columns = Vec::from_iter(by.iter().map(|&at| &table.columns[at]));
    let cells = values.iter().flat_map(|row| columns.iter().zip(row.iter()));
    let parameters = cells.map(|(column, value)| parameter(column, value)).collect();
    let condition = match columns[..] {
        [column] if !values.iter().any(Row::has_null) => {
            let each = vec![compared(column); values.len()];
            format!("{} IN ({})", quote(&column.name), each.join(","))
        }
        // MariaDB cannot always use an index for a list of tuples.
        _ => {
            let equal =
                columns.iter().map(|it| format!("{} <=> {}", quote(&it.name), compared(it)));
            vec![Vec::from_iter(equal).join(" AND "); values.len()].join(" OR ")
        }
    };
    (condition, parameters)
}

/// The condition that a row has just these values, whatever its collations find equal.
fn exactly(table: &Table, row: &Row) -> (String, Vec<Sent>) {
    let (mut conditions, mut parameters) = (Vec::new(), Vec::new());
    let cells = table.columns.iter().zip(row.iter());
    for (column, value) in cells.filter(|(column, _)| column.generated.is_none()) {
        let name = quote(&column.name);
        let mut add = |condition| {
            conditions.push(condition);
            parameters.push(parameter(column, value));
        };
        match (&column.kind, value) {
            (Kind::Text { .. } | Kind::Json, Value::Text(_) | Value::Json(_))
                if column.collation.is_some() || column.pads || column.kind == Kind::Json =>
            {
                add(format!("CAST(CONVERT({name} USING utf8mb4) AS BINARY) = CAST(? AS BINARY)"));
            }
            (_, Value::Bytes(_)) => add(format!("CAST({name} AS BINARY) = CAST(? AS BINARY)")),
            _ => add(format!("{name} <=> {}", compared(column))),
        }
    }
    (conditions.join(" AND "), parameters)
}
