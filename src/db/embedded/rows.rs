//! The rows of one table in SQLite, with no rule enforced.
//!
//! Table `t` is stored as `_t`, under a key that sorts as Spanner's does. The view `t` shows its
//! columns alone, and keeps people from editing rows behind that key's back.

use rusqlite::{Connection, ErrorCode, Statement, params_from_iter};

use super::cells;
use crate::db::target::TargetError;
use crate::model::{Row, RowBuilder, RowView, Table, Type, Value};

impl From<rusqlite::Error> for TargetError {
    fn from(error: rusqlite::Error) -> Self {
        let message = format!("the embedded database: {error}");
        match error.sqlite_error_code() {
            Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked | ErrorCode::DiskFull) => {
                Self::unavailable(message)
            }
            _ => Self::Failed(message),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub sqlite: &'a Connection,
    pub table: &'a Table,
}

/// DDL takes only letters, digits, `_` and `.` in a name, so quotes alone make it safe.
impl Rows<'_> {
    pub fn create(self) -> Result<(), TargetError> {
        let name = &self.table.name;
        let columns = self.table.columns.iter();
        let typed = columns
            .map(|column| format!(", \"{}\" {}", column.name, cells::affinity(&column.kind)));
        let mut sql = format!(
            "CREATE TABLE \"_{name}\" (_key BLOB PRIMARY KEY{}) WITHOUT ROWID;
             CREATE VIEW \"{name}\" AS SELECT {} FROM \"_{name}\";",
            typed.collect::<String>(),
            self.names(&self.all_columns()),
        );
        for (number, index) in self.table.indexes.iter().enumerate() {
            let columns = self.names(&index.columns);
            sql += &format!("CREATE INDEX \"_{name} {number}\" ON \"_{name}\" ({columns});");
        }
        Ok(self.sqlite.execute_batch(&sql)?)
    }

    pub fn drop_table(self) -> Result<(), TargetError> {
        let name = &self.table.name;
        Ok(self.sqlite.execute_batch(&format!("DROP VIEW \"{name}\"; DROP TABLE \"_{name}\";"))?)
    }

    /// Moves the rows to a table of another name, without indexes, and gives that table.
    pub fn set_aside(self) -> Result<Table, TargetError> {
        let name = format!("{} before", self.table.name);
        let aside = Table { name, indexes: Vec::new(), ..self.table.clone() };
        Rows { table: &aside, ..self }.create()?;
        let copy =
            format!("INSERT INTO \"_{}\" SELECT * FROM \"_{}\"", aside.name, self.table.name);
        self.sqlite.execute_batch(&copy)?;
        self.drop_table()?;
        Ok(aside)
    }

    pub fn all_columns(self) -> Vec<usize> {
        (0..self.table.columns.len()).collect()
    }

    fn names(self, columns: &[usize]) -> String {
        let quoted = columns.iter().map(|&at| format!("\"{}\"", self.table.columns[at].name));
        if columns.is_empty() { "NULL".to_owned() } else { quoted.collect::<Vec<_>>().join(", ") }
    }

    /// The stored form of a key, or of its first parts.
    pub fn stored_key(self, key: RowView<'_>) -> Vec<u8> {
        let mut stored = Vec::with_capacity(key.packed().len() + 8);
        for (value, part) in key.iter().zip(&self.table.key) {
            cells::write_key_part(&mut stored, value, part.descending);
        }
        stored
    }

    pub fn put(self, key: RowView<'_>, row: &[Value<'_>]) -> Result<(), TargetError> {
        let sql =
            format!("REPLACE INTO \"_{}\" VALUES (?{})", self.table.name, ",?".repeat(row.len()));
        let key = self.stored_key(key);
        let cells = [Value::Bytes(&key)].into_iter().chain(row.iter().copied()).map(cells::store);
        self.sqlite.prepare_cached(&sql)?.execute(params_from_iter(cells))?;
        Ok(())
    }

    pub fn remove(self, key: RowView<'_>) -> Result<(), TargetError> {
        let sql = format!("DELETE FROM \"_{}\" WHERE _key = ?", self.table.name);
        self.sqlite.prepare_cached(&sql)?.execute([self.stored_key(key)])?;
        Ok(())
    }

    /// The whole row that has this key.
    pub fn get(self, key: RowView<'_>) -> Result<Option<Row>, TargetError> {
        let sql = format!("SELECT * FROM \"_{}\" WHERE _key = ?", self.table.name);
        let mut statement = self.sqlite.prepare_cached(&sql)?;
        statement.raw_bind_parameter(1, self.stored_key(key))?;
        let kinds: Vec<&Type> = self.table.columns.iter().map(|column| &column.kind).collect();
        Ok(fetch(&mut statement, 1, &kinds, 1)?.pop())
    }

    /// Up to `limit` rows whose columns `by` equal one of the values.
    pub fn find(
        self,
        by: &[usize],
        values: &[RowView<'_>],
        columns: &[usize],
        limit: usize,
    ) -> Result<Vec<Row>, TargetError> {
        let by_key = self.table.key_columns().starts_with(by);
        let condition = if by_key {
            "_key >= ? AND _key < ?".to_owned()
        } else {
            by.iter().map(|&at| self.names(&[at]) + " IS ?").collect::<Vec<_>>().join(" AND ")
        };
        let mut statement = self.sqlite.prepare_cached(&self.select(columns, &condition))?;
        let (kinds, mut found) = (self.kinds(columns), Vec::new());
        for value in values {
            if by_key {
                let mut bound = self.stored_key(*value);
                statement.raw_bind_parameter(1, &bound)?;
                bound.push(0xFF);
                statement.raw_bind_parameter(2, &bound)?;
            } else {
                for (cell, number) in value.iter().zip(1_usize..) {
                    statement.raw_bind_parameter(number, cells::store(cell))?;
                }
            }
            found.extend(fetch(&mut statement, 0, &kinds, limit - found.len())?);
        }
        Ok(found)
    }

    /// Whether at least `count` rows have this value in those columns.
    pub fn has(self, count: usize, by: &[usize], value: RowView<'_>) -> Result<bool, TargetError> {
        Ok(self.find(by, &[value], &[], count)?.len() == count)
    }

    /// The keys of all the rows that have this value in those columns.
    pub fn keys_where(self, by: &[usize], value: RowView<'_>) -> Result<Vec<Row>, TargetError> {
        self.find(by, &[value], &self.table.key_columns(), usize::MAX)
    }

    pub fn scan(
        self,
        columns: &[usize],
        after: Option<RowView<'_>>,
        limit: usize,
    ) -> Result<Vec<Row>, TargetError> {
        let condition = if after.is_some() { "_key > ? ORDER BY _key" } else { "1 ORDER BY _key" };
        let mut statement = self.sqlite.prepare_cached(&self.select(columns, condition))?;
        if let Some(after) = after {
            statement.raw_bind_parameter(1, [self.stored_key(after), vec![0xFF]].concat())?;
        }
        fetch(&mut statement, 0, &self.kinds(columns), limit)
    }

    /// Whether any row has a value in that column or, with none given, whether there is a row.
    pub fn holds_data(self, column: Option<usize>) -> Result<bool, TargetError> {
        let condition = column.map_or("1".to_owned(), |at| self.names(&[at]) + " IS NOT NULL");
        Ok(self.sqlite.prepare(&self.select(&[], &condition))?.exists([])?)
    }

    fn select(self, columns: &[usize], condition: &str) -> String {
        format!("SELECT {} FROM \"_{}\" WHERE {condition}", self.names(columns), self.table.name)
    }

    fn kinds(&self, columns: &[usize]) -> Vec<&Type> {
        columns.iter().map(|&at| &self.table.columns[at].kind).collect()
    }
}

/// Runs a bound statement, and reads its columns from `first` on.
pub fn fetch(
    statement: &mut Statement<'_>,
    first: usize,
    kinds: &[&Type],
    limit: usize,
) -> Result<Vec<Row>, TargetError> {
    let (mut stored, mut row, mut rows) =
        (statement.raw_query(), RowBuilder::default(), Vec::new());
    while rows.len() < limit
        && let Some(next) = stored.next()?
    {
        for (kind, column) in kinds.iter().zip(first..) {
            cells::load(&mut row, kind, next.get_ref(column)?).ok_or_else(|| {
                TargetError::Failed(format!(
                    "the embedded database gave a value that is no {kind:?}; if another program \
                     edited it, remove it and start the job over"
                ))
            })?;
        }
        rows.push(row.finish());
    }
    Ok(rows)
}
