//! A database's tables, as a query sees them.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::{Catalog, Column, ForeignKey, LogPosition, Table, cells};
use crate::model::{Fault, Row, RowList};

/// Reads tables. A row has a value for each of [`Table::columns`], the same by every path. Rows
/// come from `copy_url` where that is set; all else comes from `url`.
#[async_trait]
pub trait Rows: Send + Sync {
    /// The selected tables as they are now, sorted by name.
    async fn catalog(&self) -> Result<Catalog, Fault>;

    /// Whether rows that are read from now on show every transaction before `position`.
    async fn shows(&self, position: &LogPosition) -> Result<bool, Fault>;

    /// The key of the range's `rows`th row, counted from 1, if it has so many.
    async fn nth_key(&self, first: FirstRows<'_>) -> Result<Option<Row>, Fault>;

    /// The range's first rows in key order: at most `rows`, and about `bytes` of [`Row::size`].
    async fn read_page(&self, first: FirstRows<'_>, bytes: usize) -> Result<Page, Fault>;

    /// The rows whose `columns` equal one of `values`, of which there may be any number. A value
    /// may have the target's type for it: a boolean for a number, text for a decimal.
    async fn read_where(
        &self,
        table: &Table,
        columns: &[usize],
        values: &[Row],
    ) -> Result<Vec<Row>, Fault>;

    /// Sends every row, from one consistent read, about a megabyte at a time.
    async fn read_all(&self, table: &Table, rows: mpsc::Sender<Vec<Row>>) -> Result<(), Fault>;

    /// Like [`Rows::read_all`], but before the first row it tells what the read shows of the log,
    /// if it can.
    async fn read_snapshot(
        &self,
        table: &Table,
        _snapshot: oneshot::Sender<Snapshot>,
        rows: mpsc::Sender<Vec<Row>>,
    ) -> Result<(), Fault> {
        self.read_all(table, rows).await
    }

    /// Whether that read shows a transaction of the log; `None` if that cannot be told.
    fn is_in(&self, _snapshot: &Snapshot, _transaction: &Committed) -> Option<bool> {
        None
    }

    /// Has the server work out each aggregate over a range of the column at that position. A result
    /// is a decimal number, 0 if there are no values, or `None` if the server cannot give it for
    /// that column. [`Aggregate::Rows`] always has one.
    async fn aggregate(
        &self,
        table: &Table,
        range: &KeyRange,
        wanted: &[(Aggregate, usize)],
    ) -> Result<Vec<Option<String>>, Fault>;

    /// How the parents that a foreign key of `child` matches with these values spell them. The
    /// parent need not be in the catalog. Leaving some out costs a cutover time, and nothing else.
    async fn read_parents(
        &self,
        _child: &Table,
        _key: &ForeignKey,
        _values: &[Row],
    ) -> Result<Vec<Row>, Fault> {
        Ok(Vec::new())
    }

    /// For each text, bytes that are equal where the column's collation finds the texts equal.
    async fn collation_keys(
        &self,
        _column: &Column,
        texts: &[&str],
    ) -> Result<Vec<Vec<u8>>, Fault> {
        Ok(texts.iter().map(|&text| text.into()).collect())
    }
}

/// What one consistent read shows of the log. It is saved in checkpoints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// In the engine's own notation.
    pub shown: String,
    /// It shows no transaction after this.
    pub end: LogPosition,
}

/// A transaction of the log, for [`Rows::is_in`].
#[derive(Clone, Debug)]
pub struct Committed {
    /// Where the log was before it.
    pub before: LogPosition,
    /// That of its [`Event::Begin`](super::Event).
    pub position: LogPosition,
    /// What else the engine needs: PostgreSQL's transaction ID, or MariaDB's flags.
    pub tag: u32,
}

/// Keys in the order of [`Table::key`], with its directions, as the server compares them. The
/// copier turns those directions round to copy from the other end.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyRange {
    /// The key just before the range; `None` from the start.
    #[serde(with = "cells::optional")]
    pub after: Option<Row>,
    /// The last key of the range; `None` to the end.
    #[serde(with = "cells::optional")]
    pub through: Option<Row>,
}

impl KeyRange {
    /// The only range that a table without a key has.
    pub const ALL: &Self = &Self { after: None, through: None };
}

/// Asks for the first `rows` rows of a table's range.
#[derive(Clone, Copy)]
pub struct FirstRows<'a> {
    pub table: &'a Table,
    pub range: &'a KeyRange,
    pub rows: usize,
}

/// The first rows of a range.
#[derive(Debug, Default)]
pub struct Page {
    pub rows: RowList,
    /// Whether a limit cut it short, so that the range may hold more. It then has a row at least.
    pub more: bool,
}

/// A number that a server works out over one column of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregate {
    /// How many rows there are, whatever the column.
    Rows,
    /// How many values are not `NULL`.
    Count,
    Max,
    Sum,
    /// How many booleans are true.
    Trues,
    Characters,
    /// Characters but for trailing spaces, from a server whose text may arrive without those.
    TrimmedCharacters,
    Bytes,
    /// The sum of timestamps, in microseconds since 1970.
    Microseconds,
    /// The sum of dates, in days since 1970.
    Days,
}

impl Aggregate {
    /// In standard SQL, with `{}` for the column; `None` where each engine has its own.
    pub fn standard_sql(self) -> Option<&'static str> {
        match self {
            Self::Rows => Some("COUNT(*)"),
            Self::Count => Some("COUNT({})"),
            Self::Max => Some("MAX({})"),
            Self::Sum => Some("SUM({})"),
            Self::Trues => Some("COUNT(CASE WHEN {} THEN 1 END)"),
            _ => None,
        }
    }
}

/// [`Rows::aggregate`] for an engine that writes names with `quote` and aggregates with `spell`.
/// `query` gets the statement up to the table's name.
pub async fn aggregate_in_sql<Reply: Future<Output = Result<Vec<Vec<Option<String>>>, Fault>>>(
    table: &Table,
    wanted: &[(Aggregate, usize)],
    quote: fn(&str) -> String,
    spell: fn(Aggregate, &Column) -> Option<&'static str>,
    query: impl FnOnce(String) -> Reply,
) -> Result<Vec<Option<String>>, Fault> {
    let expression = |&(aggregate, at): &(Aggregate, usize)| {
        let column = table.columns.get(at)?;
        Some(spell(aggregate, column)?.replace("{}", &quote(&column.name)))
    };
    let expressions: Vec<_> = wanted.iter().map(expression).collect();
    // The count makes it one row even if nothing else can be spelled.
    let list: String = expressions.iter().flatten().map(|it| format!("{it}, ")).collect();
    let row = query(format!("SELECT {list}COUNT(*) FROM {}", table.sql_name)).await?.concat();
    let mut results = row.into_iter().map(|result| result.unwrap_or_else(|| "0".to_owned()));
    Ok(expressions.iter().map(|it| it.as_ref().and_then(|_| results.next())).collect())
}
