//! Writes to PostgreSQL, for the way back.

mod check;
mod transaction;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;

use self::transaction::Transaction;
use super::endpoint::Endpoint;
use super::pool::Pool;
use super::sql;
use crate::db::driver::{
    Catalog, Column, ColumnOf, KeyOf, Kind, LiveError, Reference, Settings, Table, Writer, Writing,
    own_definition,
};
use crate::model::{Fault, Finding};

/// The prefix of the message that marks each of its transactions in the log.
pub const MARK: &str = "spanferry_rollback";
/// Triggers, rules and foreign keys are off for a replica.
const AS_REPLICA: &str = "SET LOCAL session_replication_role = replica";
/// Where the login may create tables, `public` first.
const OPEN_SCHEMAS: &str = "SELECT nspname FROM pg_namespace
    WHERE has_schema_privilege(oid, 'CREATE') AND nspname !~ '^(pg_|information_schema$)'
    ORDER BY nspname <> 'public', nspname LIMIT 1";
/// A row for each column of each foreign key that holds. A partition's key is its parent's.
const REFERENCES: &str = "SELECT c.oid, conname,
        CASE child.relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || conrelid::regclass,
        CASE parent.relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || confrelid::regclass,
        quote_ident(own.attname), quote_ident(theirs.attname)
    FROM pg_constraint c CROSS JOIN unnest(conkey, confkey) parts(here, there)
    JOIN pg_class child ON child.oid = conrelid JOIN pg_class parent ON parent.oid = confrelid
    JOIN pg_attribute own ON (own.attrelid, own.attnum) = (conrelid, here)
    JOIN pg_attribute theirs ON (theirs.attrelid, theirs.attnum) = (confrelid, there)
    WHERE contype = 'f' AND convalidated AND conparentid = 0";
const CONNECTIONS: usize = 2;

/// The writer for the database of `settings.url`.
pub fn writer(settings: &Settings, base: &Path) -> Result<Arc<dyn Writer>, Fault> {
    let endpoint = Endpoint::new(&settings.url, settings.tls.as_ref(), base)?;
    Ok(Arc::new(PostgresWriter(Pool::new(endpoint, CONNECTIONS))))
}

struct PostgresWriter(Pool);

#[async_trait]
impl Writer for PostgresWriter {
    async fn identity(&self) -> Result<String, Fault> {
        Ok(self.0.value("SELECT pg_postmaster_start_time(), current_database()").await?)
    }

    async fn check(&self, tables: &[Arc<Table>], creates: bool) -> Result<Vec<Finding>, Fault> {
        Ok(check::findings(&self.0, tables, creates).await?)
    }

    fn widening(&self, _: &Catalog, columns: &[ColumnOf]) -> String {
        let widen = |(table, at): &ColumnOf| {
            let (column, table) = (&table.columns[*at], name(table));
            let kind = match column.kind {
                Kind::Timestamp if column.declared.contains("without") => "timestamp",
                Kind::Timestamp => "timestamptz",
                _ => "bigint",
            };
            let own = format!("ALTER TABLE {table} ALTER {} TYPE {kind};", sql::name(&column.name));
            // An identity's sequence follows its column, and a `serial`'s does not.
            let serial = serial(column).map(|it| format!(" ALTER SEQUENCE {it} AS bigint;"));
            own + &serial.unwrap_or_default()
        };
        format!("BEGIN; {} COMMIT;", Vec::from_iter(columns.iter().map(widen)).join(" "))
    }

    async fn references(
        &self,
        tables: &[Arc<Table>],
        known: &[KeyOf],
    ) -> Result<Vec<Reference>, Fault> {
        let oid = |table: &Table| format!("{}::regclass::oid", sql::literal(name(table)));
        let tables = sql::list(tables.iter().map(|table| oid(table)));
        let known = sql::list(
            known
                .iter()
                .map(|(table, key)| format!("{} || ' ' || {}", oid(table), sql::literal(key))),
        );
        let query = format!(
            "{REFERENCES} AND ARRAY[conrelid, confrelid] && ARRAY[{tables}]::oid[]
                AND conrelid || ' ' || conname <> ALL (ARRAY[{known}]::text[]) ORDER BY 1"
        );
        let rows = self.0.query(&query).await?;
        let text =
            |row: &[Option<String>], at: usize| row.get(at).cloned().flatten().unwrap_or_default();
        let references = rows.chunk_by(|one, other| one.first() == other.first()).map(|parts| {
            let [name, child, parent] = [1, 2, 3].map(|at| text(&parts[0], at));
            let columns = Vec::from_iter(parts.iter().map(|part| [4, 5].map(|at| text(part, at))));
            Reference::new(name, [&child, &parent], &columns)
        });
        Ok(references.collect())
    }

    async fn has_orphans(&self, reference: &Reference) -> Result<bool, Fault> {
        Ok(self.0.value(&format!("SELECT EXISTS ({})", reference.orphans)).await? == "t")
    }

    async fn find_own(&self, name: &str) -> Result<Option<String>, Fault> {
        let query = format!(
            "SELECT oid::regclass FROM pg_class WHERE relname = {} AND relkind = 'r' \
             ORDER BY oid LIMIT 1",
            sql::literal(name)
        );
        Ok(Some(self.0.value(&query).await?).filter(|found| !found.is_empty()))
    }

    async fn create_own(&self, table: &Table) -> Result<(), Fault> {
        let schema = self.0.value(OPEN_SCHEMAS).await?;
        if schema.is_empty() {
            let message = "the login of `rollback.url` may create tables in no schema";
            return Err(LiveError::Settings(message.into()).into());
        }
        let (schema, name, definition) = (sql::name(&schema), &table.name, own_definition(table));
        self.0.query(&format!("CREATE TABLE IF NOT EXISTS {schema}.{name} {definition}")).await?;
        Ok(())
    }

    async fn drop_own(&self, table: &Table) -> Result<(), Fault> {
        self.0.query(&format!("DROP TABLE IF EXISTS {}", table.sql_name)).await?;
        Ok(())
    }

    async fn advance_counters(&self, table: &Table) -> Result<(), Fault> {
        for column in table.columns.iter().filter(|column| is_counted(column)) {
            let (sequence, own) = (sequence(table, column), sql::name(&column.name));
            let query = format!(
                "SELECT setval(seqrelid, last) FROM pg_sequence, LATERAL (
                    SELECT (CASE WHEN seqincrement > 0 THEN max(t.{own}) ELSE min(t.{own}) END)::int8
                    FROM {} t) own(last)
                WHERE seqrelid = {sequence} AND sign(seqincrement) * (last::numeric - coalesce(
                    pg_sequence_last_value(seqrelid), seqstart)) >= 0",
                table.sql_name
            );
            self.0.query(&query).await?;
        }
        Ok(())
    }

    async fn begin(&self) -> Result<Box<dyn Writing>, Fault> {
        Ok(Box::new(Transaction::begin(self.0.lease().await?).await?))
    }
}

/// The table's name in SQL, without the `ONLY` that leaves out tables which inherit from it.
fn name(table: &Table) -> &str {
    table.sql_name.strip_prefix("ONLY ").unwrap_or(&table.sql_name)
}

fn is_counted(column: &Column) -> bool {
    column.auto_increment && matches!(column.kind, Kind::Int | Kind::Decimal { .. })
}

/// The name in SQL of the sequence whose next value is the column's default.
fn serial(column: &Column) -> Option<String> {
    let quoted = column.default.as_ref()?.strip_prefix("nextval('")?.split_once("'::")?.0;
    Some(quoted.replace("''", "'"))
}

/// An expression for the sequence that counts the column up.
fn sequence(table: &Table, column: &Column) -> String {
    let own = || {
        let [table, column] = [name(table), &column.name].map(sql::literal);
        format!("pg_get_serial_sequence({table}, {column})")
    };
    format!("{}::regclass", serial(column).map_or_else(own, |it| sql::literal(&it)))
}
