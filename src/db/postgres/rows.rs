//! Reading a table's rows. Only the server orders and compares keys.

use tokio::sync::mpsc;

use super::encoding::Encoding;
use super::error::PostgresError;
use super::pool::Pool;
use super::revision::Revision;
use super::values::Decoder;
use super::wire::Reader;
use super::{large_objects, literals, padding, sql};
use crate::db::driver::{KeyRange, Page, Table};
use crate::model::{Row, RowBuilder, Value};

/// The planner turns each value into a branch of one `OR`.
const VALUES_PER_QUERY: usize = 500;
const BYTES_PER_SEND: usize = 1 << 20;
/// The SQLSTATE class of a literal that its type cannot hold.
const BAD_VALUE: &str = "22";

/// Some columns of a table.
pub struct Select<'a> {
    table: &'a Table,
    columns: Vec<usize>,
    decoders: Vec<Decoder>,
    revision: Revision,
}

impl<'a> Select<'a> {
    pub fn all(table: &'a Table) -> Self {
        Self::of(table, (0..table.columns.len()).collect())
    }

    pub fn of(table: &'a Table, columns: Vec<usize>) -> Self {
        let revision = Revision::of(table);
        let decoders = columns.iter().map(|&at| Decoder::new(&table.columns[at], &revision));
        Self { table, decoders: decoders.collect(), columns, revision }
    }

    /// The first rows of a range, after `skip` of them.
    pub async fn page(
        &self,
        pool: &Pool,
        range: &KeyRange,
        skip: usize,
        (rows, bytes): (usize, usize),
    ) -> Result<Page, PostgresError> {
        let key = self.table.key_columns();
        let descending = self.table.key.first().is_some_and(|part| part.descending);
        let (past, within, order) = if descending { ("<", ">=", " DESC") } else { (">", "<=", "") };
        let mut condition = String::from("true");
        for (bound, comparison) in [(&range.after, past), (&range.through, within)] {
            if let Some(bound) = bound {
                let (names, bound) = (self.compared(&key), self.tuple(&key, bound)?);
                condition += &format!(" AND ({names}) {comparison} {bound}");
            }
        }
        let order = sql::list(key.iter().map(|&column| self.name(column) + order));
        let rows = rows.min(i64::MAX as usize);
        let rest = format!("WHERE {condition} ORDER BY {order} LIMIT {rows} OFFSET {skip}");
        let mut connection = pool.lease().await?;
        // A table that was just loaded has no statistics, and would be sorted whole for each page.
        let query = format!("SET LOCAL enable_sort = off; {}", self.query(&key, &rest));
        connection.start(&query).await?;
        let (mut page, mut size, mut builder) = (Page::default(), 0, RowBuilder::default());
        while let Some(cells) = connection.next_row().await? {
            if size >= bytes && !page.rows.is_empty() {
                page.more = true;
                size += cells.len();
                // Past this, a new connection costs less than reading the rest to no purpose.
                if size / 2 > bytes.max(BYTES_PER_SEND) {
                    break;
                }
                continue;
            }
            let row = self.decode(&cells, &connection.encoding, &mut builder)?;
            size += row.size();
            page.rows.push(row);
        }
        page.more |= page.rows.len() == rows;
        Ok(page)
    }

    /// The rows whose columns `by` equal one of `values`.
    pub async fn matching(
        &self,
        pool: &Pool,
        by: &[usize],
        values: &[Row],
    ) -> Result<Vec<Row>, PostgresError> {
        let tuples: Result<Vec<_>, _> = values.iter().map(|row| self.tuple(by, row)).collect();
        let tuples = tuples?;
        let mut pending: Vec<_> = tuples.chunks(VALUES_PER_QUERY).collect();
        let mut rows = Vec::new();
        while let Some(tuples) = pending.pop() {
            let rest = format!("WHERE ({}) IN ({})", self.compared(by), tuples.join(", "));
            match self.collect(pool, &self.query(by, &rest)).await {
                Ok(found) => rows.extend(found),
                // The target may hold a key that the source's type cannot. It matches no row.
                Err(error)
                    if error.has_code(&[BAD_VALUE])
                        && self.is_readable(pool, by, tuples).await? =>
                {
                    return Err(error);
                }
                Err(error) if error.has_code(&[BAD_VALUE]) => {
                    let (first, second) = tuples.split_at(tuples.len() / 2);
                    pending.extend([first, second].into_iter().filter(|_| tuples.len() > 1));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(rows)
    }

    /// Sends every row, from one statement and so from one snapshot.
    pub async fn stream(
        &self,
        pool: &Pool,
        to: mpsc::Sender<Vec<Row>>,
    ) -> Result<(), PostgresError> {
        let mut connection = pool.lease().await?;
        connection.start(&self.query(&[], "")).await?;
        let (mut rows, mut size, mut builder) = (Vec::new(), 0, RowBuilder::default());
        while let Some(cells) = connection.next_row().await? {
            rows.push(self.decode(&cells, &connection.encoding, &mut builder)?);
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

    /// Whether the server accepts these literals, so that an error came from a stored value.
    async fn is_readable(
        &self,
        pool: &Pool,
        by: &[usize],
        tuples: &[String],
    ) -> Result<bool, PostgresError> {
        let rest = format!("WHERE ({}) IN ({}) LIMIT 0", self.compared(by), tuples.join(", "));
        match pool.query(&self.query(by, &rest)).await {
            Err(error) if error.has_code(&[BAD_VALUE]) => Ok(false),
            result => result.map(|_| true),
        }
    }

    async fn collect(&self, pool: &Pool, query: &str) -> Result<Vec<Row>, PostgresError> {
        let mut connection = pool.lease().await?;
        connection.start(query).await?;
        let (mut rows, mut builder) = (Vec::new(), RowBuilder::default());
        while let Some(cells) = connection.next_row().await? {
            rows.push(self.decode(&cells, &connection.encoding, &mut builder)?);
        }
        Ok(rows)
    }

    fn decode(
        &self,
        cells: &[u8],
        encoding: &Encoding,
        builder: &mut RowBuilder,
    ) -> Result<Row, PostgresError> {
        let mut cells = Reader(cells);
        for decoder in &self.decoders {
            decoder.push(builder, encoding, cells.cell()?);
        }
        Ok(builder.finish())
    }

    /// An extension's type, such as `citext`, is compared as its index orders it only while its
    /// schema is on the search path.
    fn query(&self, compared: &[usize], rest: &str) -> String {
        let schemas = compared.iter().filter_map(|&at| literals::schema(&self.table.columns[at]));
        let path = sql::list(schemas.map(str::to_owned));
        let selected = self.columns.iter().map(|&at| match &self.table.columns[at] {
            column if large_objects::is_adopted(column) => large_objects::expression(column),
            _ => self.name(at),
        });
        let select =
            format!("SELECT {} FROM {} t {rest}", sql::list(selected), self.table.sql_name);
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
