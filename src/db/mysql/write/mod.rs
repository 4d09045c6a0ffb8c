//! Writes to MySQL and MariaDB, for the way back.

mod check;
mod parameters;
mod transaction;

use std::path::Path;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use self::transaction::Transaction;
use super::charset::Charsets;
use super::server::{Conn, Server};
use crate::beam::lock;
use crate::db::driver::{
    Catalog, Column, ColumnOf, KeyOf, Kind, Reference, Settings, Table, Writer, Writing,
    own_definition,
};
use crate::format::sql::quote;
use crate::model::{Fault, Finding};

/// A trigger does nothing for the way back if it asks for this variable.
const VARIABLE: &str = "@spanferry";
/// A value that does not fit is an error, and 0 is a key like any other. A process that is frozen
/// loses its locks after a minute.
const SESSION: &str = "SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES', \
    foreign_key_checks = 0, unique_checks = 1, sql_safe_updates = 0, wait_timeout = 60, \
    @spanferry = 1";
const REFERENCES: &str =
    "SELECT table_schema, table_name, constraint_name, referenced_table_schema,
        referenced_table_name, column_name, referenced_column_name
    FROM information_schema.key_column_usage WHERE referenced_table_name IS NOT NULL
        AND DATABASE() IN (table_schema, referenced_table_schema)
    ORDER BY BINARY table_schema, BINARY table_name, constraint_name, ordinal_position";

/// The writer for the database of `settings.url`.
pub fn writer(settings: &Settings, base: &Path) -> Result<Arc<dyn Writer>, Fault> {
    let server = || Server::new(&settings.url, settings, base);
    let (charsets, idle) = (Charsets::new(server()?), Mutex::default());
    Ok(Arc::new(MySqlWriter(Arc::new(Shared { server: server()?, charsets, idle }))))
}

struct MySqlWriter(Arc<Shared>);

struct Shared {
    server: Server,
    charsets: Charsets,
    /// The connection of the last transaction, if that committed.
    idle: Mutex<Option<Conn>>,
}

#[async_trait]
impl Writer for MySqlWriter {
    async fn identity(&self) -> Result<String, Fault> {
        let sql = "SELECT CONCAT_WS(' ', @@hostname, @@port, @@server_id, DATABASE())";
        self.0.server.value(sql).await
    }

    async fn check(&self, tables: &[Arc<Table>], creates: bool) -> Result<Vec<Finding>, Fault> {
        check::findings(&self.0.server, tables, creates).await
    }

    /// A column of a foreign key cannot change its type, so the key is dropped meanwhile.
    fn widening(&self, catalog: &Catalog, columns: &[ColumnOf]) -> String {
        let is_widened = |table: &str, column: &str| {
            columns.iter().any(|(it, at)| it.name == table && it.columns[*at].name == column)
        };
        let (mut first, mut last) = (Vec::new(), Vec::new());
        for table in &catalog.tables {
            for key in &table.foreign_keys {
                let own = Vec::from_iter(key.columns.iter().map(|&at| &table.columns[at].name));
                if own.iter().any(|it| is_widened(&table.name, it))
                    || key.parent_columns.iter().any(|it| is_widened(&key.parent, it))
                {
                    let (table, name) = (&table.sql_name, quote(&key.name));
                    first.push(format!("ALTER TABLE {table} DROP FOREIGN KEY {name};"));
                    last.push(format!(
                        "ALTER TABLE {table} ADD CONSTRAINT {name} FOREIGN KEY ({}) REFERENCES {} ({}){};",
                        list(own),
                        quote(&key.parent),
                        list(&key.parent_columns),
                        key.actions(),
                    ));
                }
            }
        }
        let modify = |(table, at): &ColumnOf| {
            format!("ALTER TABLE {} MODIFY {};", table.sql_name, widened(&table.columns[*at]))
        };
        [first, columns.iter().map(modify).collect(), last].concat().join(" ")
    }

    async fn references(
        &self,
        tables: &[Arc<Table>],
        known: &[KeyOf],
    ) -> Result<Vec<Reference>, Fault> {
        let server = &self.0.server;
        let (rows, mut references) = (server.table::<7>(REFERENCES).await?, Vec::new());
        for parts in rows.chunk_by(|one, other| one[..3] == other[..3]) {
            let [schema, child, name, parent_schema, parent, ..] = &parts[0];
            let ends = [(schema, child), (parent_schema, parent)];
            let is = |table: &Table, (schema, name): (&String, &String)| {
                **schema == *server.database && table.name == *name
            };
            if tables.iter().any(|table| ends.iter().any(|end| is(table, *end)))
                && !known.iter().any(|(table, key)| is(table, ends[0]) && key == name)
            {
                let [child, parent] =
                    ends.map(|(schema, name)| format!("{}.{}", quote(schema), quote(name)));
                let columns = Vec::from_iter(
                    parts.iter().map(|[.., own, theirs]| [quote(own), quote(theirs)]),
                );
                references.push(Reference::new(name.clone(), [&child, &parent], &columns));
            }
        }
        Ok(references)
    }

    async fn has_orphans(&self, reference: &Reference) -> Result<bool, Fault> {
        Ok(self.0.server.value(&format!("SELECT EXISTS ({})", reference.orphans)).await? == "1")
    }

    async fn find_own(&self, name: &str) -> Result<Option<String>, Fault> {
        let sql = format!(
            "SELECT 1 FROM information_schema.tables \
             WHERE table_schema = DATABASE() AND table_name = '{name}'"
        );
        Ok((!self.0.server.query(&sql).await?.is_empty()).then(|| quote(name)))
    }

    async fn create_own(&self, table: &Table) -> Result<(), Fault> {
        let sql = format!(
            "CREATE TABLE IF NOT EXISTS {} {} ENGINE = InnoDB CHARACTER SET ascii COLLATE ascii_bin",
            quote(&table.name),
            own_definition(table)
        );
        self.0.server.query(&sql).await.map(drop)
    }

    async fn drop_own(&self, table: &Table) -> Result<(), Fault> {
        self.0.server.query(&format!("DROP TABLE IF EXISTS {}", table.sql_name)).await.map(drop)
    }

    /// `AUTO_INCREMENT` passes each value that is inserted, by itself. MariaDB's sequences do not.
    async fn advance_counters(&self, table: &Table) -> Result<(), Fault> {
        for column in table.columns.iter().filter(|column| column.auto_increment) {
            let default = column.default.as_deref().unwrap_or_default().trim_matches(['(', ')']);
            let Some(sequence) = default.strip_prefix("nextval(") else { continue };
            let highest = format!("SELECT MAX({}) FROM {}", quote(&column.name), table.sql_name);
            if let Ok(highest) = self.0.server.value(&highest).await?.parse::<i64>() {
                self.0.server.query(&format!("SELECT SETVAL({sequence}, {highest})")).await?;
            }
        }
        Ok(())
    }

    async fn begin(&self) -> Result<Box<dyn Writing>, Fault> {
        let (server, mut idle) = (&self.0.server, lock(&self.0.idle).take());
        // The server may have closed it meanwhile.
        if let Some(conn) = &mut idle
            && conn.run("BEGIN").await.is_err()
        {
            idle = None;
        }
        let conn = match idle {
            Some(conn) => conn,
            None => {
                let mut conn = server.connect().await?;
                for sql in [SESSION, "BEGIN"] {
                    conn.run(sql).await.map_err(|error| server.fault(error))?;
                }
                conn
            }
        };
        Ok(Box::new(Transaction::new(self.0.clone(), conn)))
    }
}

fn list<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    Vec::from_iter(names.into_iter().map(|name| quote(name))).join(", ")
}

/// The column's whole definition, as `MODIFY` needs it.
fn widened(column: &Column) -> String {
    let (name, null) = (quote(&column.name), if column.nullable { "NULL" } else { "NOT NULL" });
    if column.kind == Kind::Timestamp {
        let now = "CURRENT_TIMESTAMP(6)";
        let kind = if column.declared.starts_with("datetime") { "DATETIME" } else { "TIMESTAMP" };
        let default = match &column.default {
            Some(it) if it.to_lowercase().contains("current_timestamp") => {
                format!(" DEFAULT {now}")
            }
            Some(other) => format!(" DEFAULT {other}"),
            None => String::new(),
        };
        let stamp = if column.stamps_updates { format!(" ON UPDATE {now}") } else { String::new() };
        return format!("{name} {kind}(6) {null}{default}{stamp}");
    }
    match &column.default {
        Some(default) => format!("{name} BIGINT {null} DEFAULT {default}"),
        None if column.auto_increment => format!("{name} BIGINT {null} AUTO_INCREMENT"),
        None => format!("{name} BIGINT {null}"),
    }
}
