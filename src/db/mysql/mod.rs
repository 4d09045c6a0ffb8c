//! MySQL and MariaDB as a live source.

mod admin;
mod catalog;
mod charset;
mod check;
mod definition;
mod error;
mod gtid;
mod home;
mod influence;
mod input;
mod literal;
mod log;
mod read;
mod retention;
mod revision;
mod scaffold;
mod select;
mod server;
mod service;
mod snapshot;
mod types;
mod write;

#[cfg(fuzzing)]
pub use log::fuzz;
pub use write::writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::{Mutex, mpsc, oneshot};

use self::charset::Charsets;
use self::gtid::Gtids;
use self::home::Home;
use self::read::RowStream;
use self::select::Select;
use self::server::{Conn, Flavor, Server};
use super::driver::{
    AURORA_READER, Aggregate, Catalog, Column, Committed, Driver, FirstRows, Following, ForeignKey,
    KeyRange, LiveError, Log, LogPosition, Page, Renames, Rows, Settings, Snapshot, Table,
    aggregate_in_sql,
};
use crate::format::sql::quote;
use crate::model::{Change, Fault, Row};
use crate::retry::Backoff;

/// How many values one query matches.
const VALUES_AT_ONCE: usize = 500;
const CHUNK_BYTES: usize = 1 << 20;

/// The driver for one database. It connects when it is first used.
pub fn driver(settings: &Settings, base: &Path) -> Result<Arc<dyn Driver>, Fault> {
    let replica = settings.copy_url.as_ref().map(|url| Server::new(url, settings, base));
    let server = Server::new(&settings.url, settings, base)?;
    Ok(Arc::new(MySql {
        charsets: Charsets::new(Server::new(&settings.url, settings, base)?),
        server,
        replica: replica.transpose()?,
        settings: settings.clone(),
        lookahead: Mutex::default(),
    }))
}

struct MySql {
    settings: Settings,
    server: Server,
    replica: Option<Server>,
    charsets: Charsets,
    lookahead: Mutex<log::Lookahead>,
}

impl MySql {
    fn reader(&self) -> &Server {
        self.replica.as_ref().unwrap_or(&self.server)
    }

    /// A server that was restored gives the same GTIDs to other transactions.
    async fn forget_lookahead(&self) {
        *self.lookahead.lock().await = log::Lookahead::default();
    }

    async fn rows(&self, sql: String, columns: &[&Column]) -> Result<Vec<Row>, Fault> {
        let mut conn = self.reader().borrow().await?;
        RowStream::of(self.reader(), &self.charsets, &mut conn, sql, columns).await?.all().await
    }

    /// The first rows of a query, up to about `bytes` of them, and whether that left any out.
    async fn page(&self, sql: String, columns: &[&Column], bytes: usize) -> Result<Page, Fault> {
        let mut conn = self.reader().borrow().await?;
        let mut stream =
            RowStream::of(self.reader(), &self.charsets, &mut conn, sql, columns).await?;
        Ok(Page { rows: stream.page(bytes).await?, more: stream.end().await? })
    }

    async fn send_all(
        &self,
        mut conn: Conn,
        table: &Table,
        chunks: mpsc::Sender<Vec<Row>>,
    ) -> Result<(), Fault> {
        let columns: Vec<_> = table.columns.iter().collect();
        let sql = select::all(table);
        let mut rows =
            RowStream::of(self.reader(), &self.charsets, &mut conn, sql, &columns).await?;
        loop {
            let chunk = rows.chunk(CHUNK_BYTES, Change::OVERHEAD / 3).await?;
            if chunks.send(chunk).await.is_err() || rows.is_over() {
                return Ok(());
            }
        }
    }

    /// The columns that a foreign key refers to, as a table.
    async fn parents(&self, child: &Table, key: &ForeignKey) -> Result<Table, Fault> {
        let is_migrated = self.settings.selection()?.has(&key.parent)
            && self.server.table("SHOW TABLES").await?.iter().any(|[name]| *name == key.parent);
        let home = Home::of(&self.server).await?;
        let parent = if is_migrated { home.table(&key.parent) } else { home.parent(&key.parent) };
        let column = |(&own, name): (&usize, &String)| Column {
            name: name.clone(),
            ..child.columns[own].clone()
        };
        let columns = key.columns.iter().zip(&key.parent_columns).map(column).collect();
        let (name, sql_name) = (key.parent.clone(), parent.to_string());
        Ok(Table { name, sql_name, columns, ..Table::default() })
    }

    /// The transactions that a read on the log's server would show.
    ///
    /// MariaDB counts a transaction once it is logged, a little before it is visible, so there a
    /// snapshot must first have passed the log's end.
    async fn visible(&self) -> Result<Option<Gtids>, Fault> {
        let head = self.server.head().await?;
        if self.server.flavor().await? == Flavor::MySql {
            return Ok(Some(head));
        }
        let place =
            |file: &str, offset: &str| (file.len(), file.to_owned(), offset.parse::<u64>().ok());
        let end = self.server.log_status().await?;
        let end = end.first().map(|[file, offset]| place(file, offset));
        let mut backoff = Backoff::between(Duration::from_millis(5), Duration::from_millis(20));
        while backoff.failures() < 4 {
            let snapshot = self.server.table("SHOW STATUS LIKE 'binlog\\_snapshot\\_%'").await?;
            if let [[_, file], [_, offset]] = &snapshot[..]
                && Some(place(file, offset)) >= end
            {
                return Ok(Some(head));
            }
            backoff.sleep().await;
        }
        Ok(None)
    }
}

#[async_trait]
impl Log for MySql {
    async fn start(&self, _catalog: &Catalog) -> Result<LogPosition, Fault> {
        check::refuse(&self.server, self.problems().await?)?;
        self.forget_lookahead().await;
        let held =
            || LiveError::Unavailable(format!("{} is holding a commit back", self.server.url));
        let gtids = self.visible().await?.ok_or_else(held)?;
        Ok(log::Witness::of_end(&self.server).await?.position(&gtids.position()))
    }

    async fn head(&self) -> Result<LogPosition, Fault> {
        Ok(self.server.head().await?.position())
    }

    fn reaches(&self, position: &LogPosition, goal: &LogPosition) -> bool {
        if Gtids::is_plainly_before(position, goal) {
            return false;
        }
        let both = Gtids::parse(&position.0).ok().zip(Gtids::parse(&goal.0).ok());
        both.is_some_and(|(position, goal)| position.includes(&goal))
    }

    async fn follow(&self, following: Following<'_>) -> Result<(), Fault> {
        log::follow(self, following).await
    }

    fn renames(&self, old: &[Arc<Table>], new: &Catalog, statements: &[String]) -> Renames {
        log::renames(&self.server.database, old, new, statements)
    }

    fn hides_cascades(&self) -> bool {
        true
    }
}

#[async_trait]
impl Rows for MySql {
    async fn catalog(&self) -> Result<Catalog, Fault> {
        catalog::read(&self.server, &self.settings).await
    }

    async fn shows(&self, position: &LogPosition) -> Result<bool, Fault> {
        let visible = match (&self.replica, self.server.flavor().await?) {
            (None, _) => self.visible().await?,
            (Some(replica), _) if replica.aurora_reader().await?.is_some() => {
                let (cause, remedy) = AURORA_READER;
                return Err(LiveError::Settings(format!("{cause}; {remedy}")).into());
            }
            (Some(replica), Flavor::MySql) => Some(replica.head().await?),
            (Some(replica), Flavor::MariaDb) => {
                Some(Gtids::parse(&replica.value("SELECT @@GLOBAL.gtid_slave_pos").await?)?)
            }
        };
        let position = Gtids::parse(&position.0)?;
        Ok(visible.is_some_and(|visible| visible.includes(&position)))
    }

    async fn nth_key(&self, first: FirstRows<'_>) -> Result<Option<Row>, Fault> {
        let FirstRows { table, range, rows } = first;
        let select = Select::of(table, &self.charsets).await?;
        let within = select.within(self.reader(), range, rows.max(1)).await?;
        let key: Vec<_> = select.key().collect();
        Ok(self.rows(select.nth_key(&within, rows), &key).await?.pop())
    }

    async fn read_page(&self, first: FirstRows<'_>, bytes: usize) -> Result<Page, Fault> {
        let FirstRows { table, range, rows } = first;
        let columns: Vec<_> = table.columns.iter().collect();
        let (select, rows) = (Select::of(table, &self.charsets).await?, rows.max(1));
        let within = select.within(self.reader(), range, rows).await?;
        let by_keys = || self.page(select.page_by_keys(&within, rows), &columns, bytes);
        let mut page = match select.sorts() {
            true => by_keys().await?,
            false => match self.page(select.page(&within, rows), &columns, bytes).await {
                Err(fault) if error::is_out_of_sort_memory(&fault) => by_keys().await?,
                page => page?,
            },
        };
        page.more |= page.rows.len() >= rows;
        Ok(page)
    }

    async fn read_where(
        &self,
        table: &Table,
        columns: &[usize],
        values: &[Row],
    ) -> Result<Vec<Row>, Fault> {
        let (all, mut rows): (Vec<_>, _) = (table.columns.iter().collect(), Vec::new());
        let select = Select::of(table, &self.charsets).await?;
        for values in values.chunks(VALUES_AT_ONCE) {
            rows.extend(self.rows(select.matching(columns, values)?, &all).await?);
        }
        Ok(rows)
    }

    async fn read_all(&self, table: &Table, chunks: mpsc::Sender<Vec<Row>>) -> Result<(), Fault> {
        self.send_all(self.reader().connect().await?, table, chunks).await
    }

    async fn read_snapshot(
        &self,
        table: &Table,
        told: oneshot::Sender<Snapshot>,
        chunks: mpsc::Sender<Vec<Row>>,
    ) -> Result<(), Fault> {
        let mut conn = self.reader().connect().await?;
        if let Some(snapshot) = snapshot::start(self, &mut conn, table).await? {
            let _ = told.send(snapshot);
        }
        self.send_all(conn, table, chunks).await
    }

    fn is_in(&self, snapshot: &Snapshot, transaction: &Committed) -> Option<bool> {
        snapshot::is_in(snapshot, transaction)
    }

    async fn aggregate(
        &self,
        table: &Table,
        range: &KeyRange,
        wanted: &[(Aggregate, usize)],
    ) -> Result<Vec<Option<String>>, Fault> {
        let within = match range == KeyRange::ALL {
            true => "TRUE".to_owned(),
            false => Select::of(table, &self.charsets).await?.bounds(&self.server, range).await?,
        };
        let query = |sql| async move { self.server.query(&format!("{sql} WHERE {within}")).await };
        aggregate_in_sql(table, wanted, quote, select::aggregate, query).await
    }

    async fn read_parents(
        &self,
        child: &Table,
        key: &ForeignKey,
        values: &[Row],
    ) -> Result<Vec<Row>, Fault> {
        let parents = self.parents(child, key).await?;
        self.read_where(&parents, &Vec::from_iter(0..parents.columns.len()), values).await
    }

    async fn collation_keys(&self, column: &Column, texts: &[&str]) -> Result<Vec<Vec<u8>>, Fault> {
        let (collation, mut keys) =
            (column.collation.as_deref().unwrap_or("utf8mb4_bin"), Vec::new());
        for texts in texts.chunks(VALUES_AT_ONCE) {
            let weights = self.server.query(&select::weights(collation, texts)).await?.concat();
            keys.extend(weights.into_iter().map(|it| it.unwrap_or_default().into_bytes()));
        }
        Ok(keys)
    }
}
