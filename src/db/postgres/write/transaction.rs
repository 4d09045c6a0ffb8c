//! One transaction of the way back.

use std::collections::BTreeMap;

use async_trait::async_trait;

use super::{AS_REPLICA, MARK, name};
use crate::db::driver::{Attempt, Column, Kind, LiveError, Table, Writing, statements};
use crate::db::postgres::encoding::unmark;
use crate::db::postgres::error::PostgresError;
use crate::db::postgres::pool::Lease;
use crate::db::postgres::revision::Revision;
use crate::db::postgres::values::Decoder;
use crate::db::postgres::wire::{Parameter, take_cell};
use crate::db::postgres::{literals, sql};
use crate::model::{Fault, Reason, Refusal, Row, RowBuilder, Value, distinct};

const ROWS_PER_INSERT: usize = 1_000;
/// The planner turns each tuple into a branch of one `OR`.
const VALUES_AT_ONCE: usize = 500;
/// The SQLSTATEs that a row causes: of data, of constraints, a limit such as that of an index's
/// entry, and an error that the function of a check raises.
const BAD_ROW: [&str; 4] = ["22", "23", "54000", "P0001"];
/// The functions of checks and defaults look names up as they do for the application.
const PATH: &str = "pg_catalog, \"$user\", public";

pub struct Transaction {
    connection: Lease,
}

impl Transaction {
    /// A process that is frozen loses its locks after a minute.
    pub async fn begin(mut connection: Lease) -> Result<Self, PostgresError> {
        let begin = format!(
            "BEGIN; {AS_REPLICA}; SET LOCAL search_path = {PATH}; SET LOCAL lock_timeout = '30s'; \
             SET LOCAL idle_in_transaction_session_timeout = '60s'"
        );
        connection.query(&begin).await?;
        Ok(Self { connection })
    }

    async fn run(&mut self, sql: &str) -> Result<(), Fault> {
        Ok(self.connection.query(sql).await.map(drop)?)
    }

    /// Runs a statement whose rows have the table's columns, and perhaps more as text.
    async fn fetch(&mut self, table: &Table, sql: &str, cells: Vec<Cell<'_>>) -> Attempt<Vec<Row>> {
        let parameters = cells.into_iter().map(|(column, value)| self.parameter(column, value));
        let parameters: Vec<_> = match parameters.collect() {
            Ok(parameters) => parameters,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let error = match self.read(table, sql, &parameters).await {
            Ok(rows) => return Ok(Ok(rows)),
            Err(error) if error.has_code(&BAD_ROW) => error,
            Err(error) => return Err(error.into()),
        };
        while self.connection.next_row().await?.is_some() {}
        let reasons = [
            ("22001", Reason::ValueTooLong),
            ("23502", Reason::NullNotAllowed),
            ("23514", Reason::CheckViolated),
        ];
        let reason = reasons.into_iter().find(|(code, _)| error.has_code(&[code]));
        Ok(Err(Refusal::new(reason.map_or(Reason::Refused, |it| it.1), error.to_string())))
    }

    async fn read(
        &mut self,
        table: &Table,
        sql: &str,
        parameters: &[Parameter],
    ) -> Result<Vec<Row>, PostgresError> {
        let revision = Revision::of(table);
        let text = Column { kind: Kind::Text { length: None }, ..Column::default() };
        let decoders = table.columns.iter().chain([&text, &text]);
        let decoders = Vec::from_iter(decoders.map(|column| Decoder::new(column, &revision)));
        self.connection.start_with(sql, parameters).await?;
        let (mut rows, mut builder) = (Vec::new(), RowBuilder::default());
        while let Some(cells) = self.connection.next_row().await? {
            let mut cells = &cells[..];
            for decoder in &decoders {
                if !cells.is_empty() {
                    decoder.push(&mut builder, &self.connection.encoding, take_cell(&mut cells)?);
                }
            }
            rows.push(builder.finish());
        }
        Ok(rows)
    }

    fn parameter(&self, column: &Column, value: Value<'_>) -> Result<Parameter, Refusal> {
        let text = match (&column.kind, value) {
            (_, Value::Null) => return Ok(None),
            // A stored value that is not valid in its encoding.
            (Kind::Text { .. }, Value::Bytes(bytes)) if column.declared != "uuid" => {
                return Ok(Some(unmark(bytes).to_vec()));
            }
            (Kind::Text { .. }, Value::Bytes(bytes)) => Some(hex::encode(bytes)),
            (kind, value) => literals::text(kind, value),
        };
        let stored = text.as_ref().and_then(|text| self.connection.encoding.encode(text));
        stored.map(|it| Some(it.into_owned())).ok_or_else(|| {
            let (name, declared) = (&column.name, &column.declared);
            let cause = match text {
                Some(_) => "the database's encoding lacks a character of the value",
                None => "the value is of a type that it does not hold",
            };
            Refusal::new(Reason::Unconvertible, format!("column `{name}` ({declared}): {cause}"))
        })
    }
}

type Cell<'a> = (&'a Column, Value<'a>);

fn all_columns(table: &Table) -> String {
    sql::list(table.columns.iter().map(|column| format!("t.{}", sql::name(&column.name))))
}

fn cast(column: &Column, operand: String) -> String {
    literals::cast(column).map_or(operand.clone(), |kind| format!("{operand}::{kind}"))
}

#[async_trait]
impl Writing for Transaction {
    /// Each row ends in its table's OID and its place there, which stays while it is locked.
    async fn lock(&mut self, table: &Table, by: &[usize], values: &[Row]) -> Attempt<Vec<Row>> {
        let columns = Vec::from_iter(by.iter().map(|&at| &table.columns[at]));
        // An extension's type is compared as its index orders it only while it is on the path.
        let schemas = String::from_iter(
            columns.iter().filter_map(|it| Some(format!(", {}", literals::schema(it)?))),
        );
        if !schemas.is_empty() {
            self.run(&format!("SET LOCAL search_path = {PATH}{schemas}")).await?;
        }
        let names = columns.iter().map(|it| cast(it, format!("t.{}", sql::name(&it.name))));
        let (names, mut rows) = (Vec::from_iter(names), Vec::new());
        for values in statements(values, VALUES_AT_ONCE) {
            let (mut cells, mut tuples, mut choices) = (Vec::new(), Vec::new(), Vec::new());
            for row in values {
                let operands = columns.iter().zip(row.iter()).map(|(&column, value)| {
                    cells.extend((!value.is_null()).then_some((column, value)));
                    (!value.is_null()).then(|| cast(column, format!("${}", cells.len())))
                });
                if row.has_null() {
                    let equal = names.iter().zip(operands).map(|(name, operand)| match operand {
                        Some(operand) => format!("{name} = {operand}"),
                        None => format!("{name} IS NULL"),
                    });
                    choices.push(Vec::from_iter(equal).join(" AND "));
                } else {
                    tuples.push(format!("({})", sql::list(operands.flatten())));
                }
            }
            let listed = || format!("({}) IN ({})", names.join(", "), tuples.join(", "));
            choices.extend((!tuples.is_empty()).then(listed));
            let query = format!(
                "SELECT {}, t.tableoid, t.ctid FROM {} t WHERE {} FOR UPDATE",
                all_columns(table),
                table.sql_name,
                choices.join(" OR ")
            );
            match self.fetch(table, &query, cells).await? {
                Ok(found) => rows.extend(found),
                refused => return Ok(refused),
            }
        }
        Ok(Ok(distinct(rows)))
    }

    async fn delete(&mut self, table: &Table, rows: &[Row]) -> Result<(), Fault> {
        let mut places = BTreeMap::<_, Vec<_>>::new();
        for row in rows {
            let mut place = row.iter().skip(table.columns.len());
            if let (Some(Value::Text(oid)), Some(Value::Text(tid))) = (place.next(), place.next()) {
                places.entry(oid).or_default().push(format!("\"{tid}\""));
            }
        }
        let query =
            format!("DELETE FROM {} WHERE tableoid = $1 AND ctid = ANY ($2)", table.sql_name);
        for (oid, tids) in places {
            let parameters = [oid.to_owned(), format!("{{{}}}", tids.join(","))];
            self.read(table, &query, &parameters.map(|it| Some(it.into_bytes()))).await?;
        }
        Ok(())
    }

    async fn insert(
        &mut self,
        table: &Table,
        columns: &[usize],
        rows: &[Row],
    ) -> Attempt<Option<Vec<Row>>> {
        let columns = Vec::from_iter(columns.iter().map(|&at| &table.columns[at]));
        let (names, mut stored) = (sql::list(columns.iter().map(|it| sql::name(&it.name))), vec![]);
        for rows in statements(rows, ROWS_PER_INSERT) {
            let tuple = |row: usize| {
                let numbers =
                    (1..=columns.len()).map(|at| format!("${}", row * columns.len() + at));
                format!("({})", sql::list(numbers))
            };
            let query = format!(
                "INSERT INTO {} AS t ({names}) OVERRIDING SYSTEM VALUE VALUES {} RETURNING {}",
                name(table),
                sql::list((0..rows.len()).map(tuple)),
                all_columns(table),
            );
            let cells = rows.iter().flat_map(|row| columns.iter().copied().zip(row.iter()));
            match self.fetch(table, &query, cells.collect()).await? {
                Ok(rows) => stored.extend(rows),
                Err(refusal) => return Ok(Err(refusal)),
            }
        }
        Ok(Ok(Some(stored)))
    }

    async fn update(&mut self, table: &Table, row: &Row) -> Result<(), Fault> {
        let set = table.columns.iter().zip(1..);
        let mut set = set.map(|(it, number)| format!("{} = ${number}", sql::name(&it.name)));
        let key = set.next().unwrap_or_default();
        let query = format!("UPDATE {} SET {} WHERE {key}", table.sql_name, sql::list(set));
        let updated = self.fetch(table, &query, table.columns.iter().zip(row.iter()).collect());
        Ok(updated.await?.map(drop).map_err(|refusal| LiveError::Failed(refusal.message))?)
    }

    async fn save(&mut self) -> Result<(), Fault> {
        self.run("SAVEPOINT s").await
    }

    async fn undo(&mut self) -> Result<(), Fault> {
        self.run("ROLLBACK TO s; RELEASE s").await
    }

    async fn keep(&mut self) -> Result<(), Fault> {
        self.run("RELEASE s").await
    }

    /// The first statement fails in a transaction that has failed, where `COMMIT` would not.
    async fn commit(mut self: Box<Self>) -> Result<(), Fault> {
        self.run(&format!("SELECT pg_logical_emit_message(true, '{MARK}', ''); COMMIT")).await
    }
}
