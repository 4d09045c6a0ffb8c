//! Reading a table's rows. Only the server orders and compares keys.

use async_trait::async_trait;
use tokio::sync::{mpsc, oneshot};

use super::encoding::Encoding;
use super::error::PostgresError;
use super::pool::Pool;
use super::revision::Revision;
use super::values::Decoder;
use super::watch::Visibility;
use super::wire::{Connection, cut_short, take_cell};
use super::{Postgres, large_objects, literals, padding, position, sql};
use crate::db::driver::{
    AURORA_READER, Aggregate, Catalog, Committed, FirstRows, KeyRange, LiveError, LogPosition,
    Page, Rows, Service, Snapshot, Table, aggregate_in_sql,
};
use crate::model::{Fault, Row, RowBuilder, RowList, RowView, Value, lsn_text};

/// The planner turns each value into a branch of one `OR`.
const VALUES_PER_QUERY: usize = 500;
const BYTES_PER_SEND: usize = 1 << 20;
/// The SQLSTATE class of a literal that its type cannot hold.
const BAD_VALUE: &str = "22";
const ON_STANDBY: &str = "standby ";
const BEGIN_SNAPSHOT: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
    SELECT concat(CASE WHEN pg_is_in_recovery() THEN 'standby ' END, pg_current_snapshot())";

#[async_trait]
impl Rows for Postgres {
    async fn catalog(&self) -> Result<Catalog, Fault> {
        let objects = self.read_objects().await?;
        let (views, sequences) = self.read_relations().await?;
        Ok(Catalog { tables: self.read_tables().await?, views, sequences, objects })
    }

    /// The log gives only what `url` shows already, so only a replica can be behind.
    async fn shows(&self, position: &LogPosition) -> Result<bool, Fault> {
        if self.settings.copy_url.is_none() {
            return Ok(true);
        }
        if self.rows.service().await? == Some(Service::Aurora) {
            let (cause, remedy) = AURORA_READER;
            return match self.rows.is_aurora_reader().await? {
                true => Err(LiveError::Settings(format!("{cause}; {remedy}")).into()),
                false => Ok(true),
            };
        }
        let position = sql::literal(&lsn_text(position::lsn(position)?));
        let query =
            format!("SELECT WHERE pg_is_in_recovery() AND pg_last_wal_replay_lsn() < {position}");
        Ok(self.rows.query(&query).await?.is_empty())
    }

    async fn nth_key(&self, first: FirstRows<'_>) -> Result<Option<Row>, Fault> {
        let keys = Select::of(&self.rows, first.table, first.table.key_columns());
        Ok(keys
            .page(first.range, first.rows.saturating_sub(1), (1, usize::MAX))
            .await?
            .rows
            .last()
            .map(RowView::to_row))
    }

    async fn read_page(&self, first: FirstRows<'_>, bytes: usize) -> Result<Page, Fault> {
        Ok(Select::all(&self.rows, first.table).page(first.range, 0, (first.rows, bytes)).await?)
    }

    async fn read_where(
        &self,
        table: &Table,
        columns: &[usize],
        values: &[Row],
    ) -> Result<Vec<Row>, Fault> {
        Ok(Select::all(&self.rows, table).matching(columns, values).await?)
    }

    /// One statement reads from one snapshot.
    async fn read_all(&self, table: &Table, to: mpsc::Sender<Vec<Row>>) -> Result<(), Fault> {
        let (select, mut connection) = (Select::all(&self.rows, table), self.rows.lease().await?);
        connection.start(&select.query(&[], "")).await?;
        Ok(select.send_all(&mut connection, to).await?)
    }

    async fn read_snapshot(
        &self,
        table: &Table,
        told: oneshot::Sender<Snapshot>,
        to: mpsc::Sender<Vec<Row>>,
    ) -> Result<(), Fault> {
        let (select, mut connection) = (Select::all(&self.rows, table), self.rows.lease().await?);
        let shown = connection.value(BEGIN_SNAPSHOT).await?;
        let _ = told.send(Snapshot { shown, end: self.log_head().await? });
        connection.start(&format!("{}; COMMIT", select.query(&[], ""))).await?;
        Ok(select.send_all(&mut connection, to).await?)
    }

    fn is_in(&self, snapshot: &Snapshot, transaction: &Committed) -> Option<bool> {
        let (shown, xid) = (snapshot.shown.as_str(), transaction.tag);
        let Some(shown) = shown.strip_prefix(ON_STANDBY) else {
            return Some(Visibility::parse(shown).shows(xid));
        };
        // A standby does not list those that were running, so only its two bounds tell.
        let (oldest, _) = shown.split_once(':')?;
        let is_older = Visibility::parse(&format!(":{oldest}")).shows(xid);
        (is_older || !Visibility::parse(shown).shows(xid)).then_some(is_older)
    }

    async fn aggregate(
        &self,
        table: &Table,
        range: &KeyRange,
        wanted: &[(Aggregate, usize)],
    ) -> Result<Vec<Option<String>>, Fault> {
        let keys = Select::of(&self.control, table, table.key_columns());
        let query = |sql| async move {
            let sql = keys.on_path(&keys.columns, format!("{sql} t WHERE {}", keys.within(range)?));
            Ok(self.control.query(&sql).await?)
        };
        aggregate_in_sql(table, wanted, sql::name, sql::aggregate, query).await
    }
}

/// Reads some columns of a table.
pub struct Select<'a> {
    pool: &'a Pool,
    table: &'a Table,
    columns: Vec<usize>,
    decoders: Vec<Decoder>,
    revision: Revision,
}

impl<'a> Select<'a> {
    fn all(pool: &'a Pool, table: &'a Table) -> Self {
        Self::of(pool, table, (0..table.columns.len()).collect())
    }

    pub fn of(pool: &'a Pool, table: &'a Table, columns: Vec<usize>) -> Self {
        let revision = Revision::of(table);
        let decoders = columns.iter().map(|&at| Decoder::new(&table.columns[at], &revision));
        Self { pool, table, decoders: decoders.collect(), columns, revision }
    }

    /// Sends the rows of the query that the connection has started.
    async fn send_all(
        &self,
        connection: &mut Connection,
        to: mpsc::Sender<Vec<Row>>,
    ) -> Result<(), PostgresError> {
        let (mut rows, mut size, mut builder) = (Vec::new(), 0, RowBuilder::default());
        while let Some(cells) = connection.next_row().await? {
            rows.push(self.decode(&cells, &connection.encoding, &mut builder)?.to_row());
            size += cells.len() + size_of::<Row>();
            if size >= BYTES_PER_SEND {
                size = 0;
                if to.send(std::mem::take(&mut rows)).await.is_err() {
                    return Ok(());
                }
            }
        }
        if !rows.is_empty() {
            let _ = to.send(rows).await;
        }
        Ok(())
    }

    fn is_descending(&self) -> bool {
        self.table.key.first().is_some_and(|part| part.descending)
    }

    /// The condition that holds for the rows of a range.
    fn within(&self, range: &KeyRange) -> Result<String, PostgresError> {
        let (key, mut condition) = (self.table.key_columns(), String::from("true"));
        let (past, within) = if self.is_descending() { ("<", ">=") } else { (">", "<=") };
        for (bound, comparison) in [(&range.after, past), (&range.through, within)] {
            if let Some(bound) = bound {
                let (names, bound) = (self.compared(&key), self.tuple(&key, bound)?);
                condition += &format!(" AND ({names}) {comparison} {bound}");
            }
        }
        Ok(condition)
    }

    /// The first rows of a range, after `skip` of them.
    async fn page(
        &self,
        range: &KeyRange,
        skip: usize,
        (rows, bytes): (usize, usize),
    ) -> Result<Page, PostgresError> {
        let (key, condition) = (self.table.key_columns(), self.within(range)?);
        let order = if self.is_descending() { " DESC" } else { "" };
        let order = sql::list(key.iter().map(|&column| self.name(column) + order));
        let rows = rows.min(i64::MAX as usize);
        let rest = format!("WHERE {condition} ORDER BY {order} LIMIT {rows} OFFSET {skip}");
        let mut connection = self.pool.lease().await?;
        // A table that was just loaded has no statistics, and would be sorted whole for each page.
        let query = format!("SET LOCAL enable_sort = off; {}", self.query(&key, &rest));
        connection.start(&query).await?;
        let mut read = RowList::default();
        let (mut size, mut is_cut) = (0, false);
        while let Some(cells) = connection.next_row().await? {
            if size >= bytes.max(1) {
                is_cut = true;
                size += cells.len();
                // Past this, a new connection costs less than reading the rest to no purpose.
                if size / 2 > bytes.max(BYTES_PER_SEND) {
                    break;
                }
                continue;
            }
            let mut add = |cells: &[u8], encoding: &Encoding| {
                size +=
                    read.try_push(|row| self.push(cells, encoding, row)).ok_or_else(cut_short)?;
                Ok::<_, PostgresError>(size < bytes)
            };
            let mut has_room = add(&cells, &connection.encoding)?;
            while has_room && let Some(added) = connection.with_arrived_row(&mut add) {
                has_room = added?;
            }
        }
        Ok(Page { more: is_cut || read.len() == rows, rows: read })
    }

    /// The rows whose columns `by` equal one of `values`.
    pub async fn matching(&self, by: &[usize], values: &[Row]) -> Result<Vec<Row>, PostgresError> {
        let tuples: Result<Vec<_>, _> = values.iter().map(|row| self.tuple(by, row)).collect();
        let tuples = tuples?;
        let mut pending: Vec<_> = tuples.chunks(VALUES_PER_QUERY).collect();
        let mut rows = Vec::new();
        while let Some(tuples) = pending.pop() {
            let rest = format!("WHERE ({}) IN ({})", self.compared(by), tuples.join(", "));
            let error = match self.collect(&self.query(by, &rest)).await {
                Ok(found) => {
                    rows.extend(found);
                    continue;
                }
                Err(error) if error.has_code(&[BAD_VALUE]) => error,
                Err(error) => return Err(error),
            };
            // A query that reads no row can fail only on a literal. Otherwise a stored value is bad.
            match self.pool.query(&self.query(by, &format!("{rest} LIMIT 0"))).await {
                Err(probed) if probed.has_code(&[BAD_VALUE]) => {}
                probed => return Err(probed.err().unwrap_or(error)),
            }
            // The target may hold a key that the source's type cannot. It matches no row, so the
            // list is halved until that key stands alone, and is then dropped.
            let (first, second) = tuples.split_at(tuples.len() / 2);
            pending.extend([first, second].into_iter().filter(|_| tuples.len() > 1));
        }
        Ok(rows)
    }

    async fn collect(&self, query: &str) -> Result<Vec<Row>, PostgresError> {
        let mut connection = self.pool.lease().await?;
        connection.start(query).await?;
        let (mut rows, mut builder) = (Vec::new(), RowBuilder::default());
        while let Some(cells) = connection.next_row().await? {
            rows.push(self.decode(&cells, &connection.encoding, &mut builder)?.to_row());
        }
        Ok(rows)
    }

    fn decode<'b>(
        &self,
        cells: &[u8],
        encoding: &Encoding,
        builder: &'b mut RowBuilder,
    ) -> Result<RowView<'b>, PostgresError> {
        builder.clear();
        self.push(cells, encoding, builder).ok_or_else(cut_short)?;
        Ok(builder.view())
    }

    fn push(&self, mut cells: &[u8], encoding: &Encoding, row: &mut RowBuilder) -> Option<()> {
        for decoder in &self.decoders {
            decoder.push(row, encoding, take_cell(&mut cells).ok()?);
        }
        Some(())
    }

    fn query(&self, compared: &[usize], rest: &str) -> String {
        let selected = self.columns.iter().map(|&at| match &self.table.columns[at] {
            column if large_objects::is_adopted(column) => large_objects::expression(column),
            _ => self.name(at),
        });
        let select =
            format!("SELECT {} FROM {} t {rest}", sql::list(selected), self.table.sql_name);
        self.on_path(compared, select)
    }

    /// An extension's type, such as `citext`, is compared as its index orders it only while its
    /// schema is on the search path.
    fn on_path(&self, compared: &[usize], select: String) -> String {
        let schemas = compared.iter().filter_map(|&at| literals::schema(&self.table.columns[at]));
        let path = sql::list(schemas.map(str::to_owned));
        if path.is_empty() {
            return select;
        }
        let path = sql::literal(&format!("pg_catalog, {path}"));
        format!("SELECT WHERE set_config('search_path', {path}, true) IS NULL; {select}")
    }

    fn name(&self, column: usize) -> String {
        format!("t.{}", sql::name(&self.table.columns[column].name))
    }

    /// Columns, to be compared with a [`Select::tuple`].
    fn compared(&self, columns: &[usize]) -> String {
        sql::list(columns.iter().map(|&column| self.cast(column, self.name(column))))
    }

    fn tuple(&self, columns: &[usize], values: &Row) -> Result<String, PostgresError> {
        let literal = |(&column, value): (&usize, Value<'_>)| {
            literals::literal(&self.table.columns[column], value).map(|it| self.cast(column, it))
        };
        let literals: Result<Vec<_>, _> = columns.iter().zip(values.iter()).map(literal).collect();
        Ok(format!("({})", sql::list(literals?)))
    }

    fn cast(&self, column: usize, operand: String) -> String {
        let column = &self.table.columns[column];
        let is_trimmed =
            self.revision.unpadded.contains(&column.name) && !padding::is_padded(column);
        match if is_trimmed { Some("bpchar") } else { literals::cast(column) } {
            Some(kind) => format!("{operand}::{kind}"),
            None => operand,
        }
    }
}
