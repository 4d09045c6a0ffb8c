//! Data in one database and shadow tables in another, as one [`Target`].
//!
//! A commit is two transactions. The shadow one holds exclusive locks on what it read, and commits
//! last, so a crash in between leaves a change that is applied again rather than one that is lost.
//! A writer that has lost those locks must not write data. So it first locks its data rows, and
//! then proves that it still holds the shadow rows by reading them again: from then on, any newer
//! writer either waits for its data commit or aborts it.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::database::Database;
use super::schema;
use super::transaction::ReadWrite;
use crate::db::target::{Attempts, Lookup, Scan, Target, TargetError, Transaction};
use crate::model::{Mutation, Row, RowView, Schema, Table, Timestamp, Type};

pub struct Apart {
    data: Database,
    shadow: Database,
    prefix: Prefix,
}

/// What the names of shadow tables start with, in lower case.
#[derive(Clone)]
struct Prefix(Arc<str>);

impl Prefix {
    fn marks(&self, table: &str) -> bool {
        let table = table.to_lowercase();
        table.split('.').any(|part| part.starts_with(&*self.0))
    }
}

/// The first table that a statement or a query names, without quotes.
fn first_table(sql: &str) -> String {
    let is_one_of = |word: &str, all: &[&str]| all.iter().any(|one| word.eq_ignore_ascii_case(one));
    let words = sql.split(|c: char| c.is_whitespace() || c == '(');
    let mut after = words.skip_while(|word| !is_one_of(word, &["TABLE", "FROM", "ON"])).skip(1);
    let name = after.find(|word| !is_one_of(word, &["", "IF", "NOT", "EXISTS"]));
    name.unwrap_or_default().replace(['`', '"'], "")
}

impl Apart {
    pub fn new(data: Database, shadow: Database, prefix: &str) -> Self {
        let prefix = format!("{}_", prefix.strip_suffix('_').unwrap_or(prefix)).to_lowercase();
        Self { data, shadow, prefix: Prefix(prefix.into()) }
    }

    fn holder(&self, table: &str) -> &Database {
        if self.prefix.marks(table) { &self.shadow } else { &self.data }
    }

    /// DDL for the named schemas that these statements use and the shadow database lacks.
    async fn missing_schemas(&self, statements: &[String]) -> Result<Vec<String>, TargetError> {
        let schema_of = |sql: &String| Some(first_table(sql).split_once('.')?.0.to_owned());
        let mut wanted: BTreeSet<String> = statements.iter().filter_map(schema_of).collect();
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let known = schema::named_schemas(&self.shadow.client).await?;
        let dialect = schema::dialect(&self.shadow.client).await?;
        wanted.retain(|name| !known.iter().any(|known| known.eq_ignore_ascii_case(name)));
        Ok(wanted.iter().map(|name| format!("CREATE SCHEMA {}", dialect.quote(name))).collect())
    }
}

#[async_trait]
impl Target for Apart {
    async fn schema(&self) -> Result<Schema, TargetError> {
        let (data, shadow) = tokio::try_join!(self.data.schema(), self.shadow.schema())?;
        if data.dialect != shadow.dialect {
            return Err(TargetError::Settings(
                "target.database and target.shadow_database speak different dialects; create the \
                 shadow database in the dialect of the other"
                    .into(),
            ));
        }
        let data_tables = data.tables().iter().filter(|table| !self.prefix.marks(&table.name));
        let shadow_tables = shadow.tables().iter().filter(|table| self.prefix.marks(&table.name));
        Ok(data.with_tables(data_tables.chain(shadow_tables).cloned().collect()))
    }

    async fn alter(&self, statements: &[String]) -> Result<(), TargetError> {
        let (shadow, data): (Vec<String>, Vec<String>) =
            statements.iter().cloned().partition(|sql| self.prefix.marks(&first_table(sql)));
        self.data.alter(&data).await?;
        self.shadow.alter(&[self.missing_schemas(&shadow).await?, shadow].concat()).await
    }

    async fn await_ddl(&self) -> Result<(), TargetError> {
        self.data.await_ddl().await?;
        self.shadow.await_ddl().await
    }

    fn begin(&self) -> Box<dyn Transaction> {
        self.begin_attempt(&Attempts::default())
    }

    fn begin_attempt(&self, attempts: &Attempts) -> Box<dyn Transaction> {
        let [data, shadow] = [&self.data, &self.shadow]
            .map(|database| Box::new(ReadWrite::attempt(database.client.clone(), attempts)));
        Box::new(Both { data, shadow, prefix: self.prefix.clone(), guards: Vec::new() })
    }

    async fn read(&self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        self.holder(&lookup.table.name).read(lookup).await
    }

    async fn scan(&self, scan: Scan<'_>) -> Result<Vec<Row>, TargetError> {
        self.holder(&scan.table.name).scan(scan).await
    }

    async fn query(&self, sql: &str, columns: &[Type]) -> Result<Vec<Row>, TargetError> {
        self.holder(&first_table(sql)).query(sql, columns).await
    }

    fn most_transactions(&self) -> usize {
        self.data.most_transactions()
    }

    fn silent_since(&self) -> Option<Timestamp> {
        // Both databases share one service.
        self.data.silent_since()
    }
}

/// Each is kept alive while the other works.
struct Both {
    data: Box<ReadWrite>,
    shadow: Box<ReadWrite>,
    prefix: Prefix,
    guards: Vec<Guard>,
}

/// A read of shadow rows, kept to be made again.
struct Guard {
    table: Table,
    by: Vec<usize>,
    values: Vec<Row>,
    columns: Vec<usize>,
    limit: Option<usize>,
    found: Vec<Row>,
}

impl Both {
    /// Locks the data rows, then checks that the shadow rows are still as they were read.
    async fn prove_locks(&mut self, mutations: &[Mutation<'_>]) -> Result<(), TargetError> {
        for mutation in mutations {
            let (table, rows) = (mutation.table(), mutation.rows());
            let key = table.key_columns();
            let keys: Vec<RowView<'_>> = rows.iter().map(|row| row.split_at(key.len()).0).collect();
            let columns = if key.is_empty() { &[0] } else { &key[..] };
            let lookup = Lookup { table, by: &key, values: &keys, columns, limit: None };
            self.shadow.alive_during(self.data.read(lookup)).await?;
        }
        for Guard { table, by, values, columns, limit, found } in &mut self.guards {
            let values: Vec<RowView<'_>> = values.iter().map(Row::view).collect();
            let lookup = Lookup { table, by, values: &values, columns, limit: *limit };
            let again = self.data.alive_during(self.shadow.read(lookup)).await;
            let mut again = again.map_err(TargetError::blaming_the_database)?;
            again.sort_unstable();
            found.sort_unstable();
            if again != *found {
                return Err(TargetError::aborted("another writer changed the shadow rows"));
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Transaction for Both {
    async fn read(&mut self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        if !self.prefix.marks(&lookup.table.name) {
            return self.shadow.alive_during(self.data.read(lookup)).await;
        }
        // A write to the data's database proves nothing of this one, so no row may be blamed.
        let found = self.data.alive_during(self.shadow.read(lookup)).await;
        let found = found.map_err(TargetError::blaming_the_database)?;
        self.guards.push(Guard {
            table: lookup.table.clone(),
            by: lookup.by.to_vec(),
            values: lookup.values.iter().map(|value| value.to_row()).collect(),
            columns: lookup.columns.to_vec(),
            limit: lookup.limit,
            found: found.clone(),
        });
        Ok(found)
    }

    async fn commit(
        mut self: Box<Self>,
        mutations: &[Mutation<'_>],
    ) -> Result<Timestamp, TargetError> {
        let (shadow, data): (Vec<_>, Vec<_>) =
            mutations.iter().cloned().partition(|it| self.prefix.marks(&it.table().name));
        if !data.is_empty()
            && !self.guards.is_empty()
            && let Err(error) = self.prove_locks(&data).await
        {
            self.rollback().await;
            return Err(error);
        }
        let at = match self.shadow.alive_during(self.data.commit(&data)).await {
            Ok(at) => at,
            Err(error) => {
                self.shadow.rollback().await;
                return Err(error);
            }
        };
        if shadow.is_empty() && self.guards.is_empty() {
            return Ok(at);
        }
        match self.shadow.commit(&shadow).await.map_err(TargetError::blaming_the_database) {
            // `Refused` would promise that nothing was written, but the data was.
            Err(TargetError::Refused { message, .. }) => Err(TargetError::Failed(format!(
                "the shadow database refused its rows: {message}; make each shadow table's \
                 key match its data table's"
            ))),
            committed => committed.map(|_| at),
        }
    }

    async fn rollback(self: Box<Self>) {
        tokio::join!(self.data.rollback(), self.shadow.rollback());
    }
}
