//! PostgreSQL 14 and later as a live source, through `pgoutput`.

mod admin;
mod catalog;
mod check;
mod columns;
mod continuity;
mod encoding;
mod endpoint;
mod error;
mod large_objects;
mod literals;
mod log;
mod padding;
mod pgoutput;
mod pool;
mod position;
mod publication;
mod relation;
mod revision;
mod rows;
mod scans;
mod slot;
mod sql;
mod stream;
mod tls;
mod values;
mod watch;
mod wire;

#[cfg(fuzzing)]
pub use pgoutput::parse as parse_pgoutput;

use std::path::Path;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use tokio::sync::mpsc;

use super::driver::{
    Aggregate, Catalog, Driver, EventSender, KeyRange, LiveError, Log, LogPosition, Page, Rows,
    Selection, Settings, Table, TargetKeys, aggregate_in_sql,
};
use crate::model::{Fault, Row, lsn_text};
use endpoint::Endpoint;
use error::PostgresError;
use pool::Pool;
use rows::Select;

/// The pause between two checks of something that the server will soon do.
const POLL: Duration = Duration::from_millis(50);
/// For the catalog and for values that the log leaves out, which must not wait behind the copy.
const CONTROL_CONNECTIONS: usize = 2;
const LONGEST_NAME: usize = 63;

struct Postgres {
    settings: Settings,
    selection: Selection,
    /// To the server of `url`.
    control: Pool,
    /// To the server that rows are copied from.
    rows: Pool,
    slot: Named,
    publication: Named,
    target_keys: Option<TargetKeys>,
    scans: tokio::sync::Mutex<scans::Scans>,
    recopies: std::sync::Mutex<log::Recopies>,
}

/// A slot or a publication.
struct Named {
    name: String,
    /// One that the settings name is an administrator's: it is never made, altered or dropped.
    is_own: bool,
}

/// With `target_keys`, a table keeps the key that the target has, whatever its replica identity.
pub fn driver(
    settings: &Settings,
    base: &Path,
    target_keys: Option<TargetKeys>,
) -> Result<Arc<dyn Driver>, Fault> {
    let endpoint = |url| Endpoint::new(url, settings.tls.as_ref(), base);
    let control = Pool::new(endpoint(&settings.url)?, CONTROL_CONNECTIONS);
    let copy_url = settings.copy_url.as_ref().unwrap_or(&settings.url);
    let own_name = own_name(&settings.job, &control.endpoint.database);
    let named = |given: &Option<String>| Named {
        name: given.as_ref().unwrap_or(&own_name).clone(),
        is_own: given.is_none(),
    };
    Ok(Arc::new(Postgres {
        selection: settings.selection()?,
        rows: Pool::new(endpoint(copy_url)?, settings.connections()),
        control,
        slot: named(&settings.slot),
        publication: named(&settings.publication),
        settings: settings.clone(),
        target_keys,
        scans: Default::default(),
        recopies: Default::default(),
    }))
}

/// Slots share one namespace across a server's databases, and take few characters.
fn own_name(job: &str, database: &str) -> String {
    let plain = |letter: char| if letter.is_ascii_alphanumeric() { letter } else { '_' };
    let mut name: String = format!("spanferry_{job}").chars().map(plain).collect();
    name.truncate(LONGEST_NAME - 9);
    let hash = crc32fast::hash(format!("{job}\0{database}").as_bytes());
    format!("{}_{hash:08x}", name.to_lowercase())
}

#[async_trait]
impl Log for Postgres {
    async fn start(&self, catalog: &Catalog) -> Result<LogPosition, Fault> {
        if let Some(found) = Self::decoding_problems(&self.server().await?).into_iter().next() {
            let cause = format!("PostgreSQL's {}: {}", found.place, found.cause);
            return Err(PostgresError::Unfit { cause, remedy: found.remedy }.into());
        }
        self.recopies.lock().unwrap_or_else(PoisonError::into_inner).clear();
        // First, since the server cannot decode log from before the publication was made.
        self.publish(&catalog.tables).await?;
        Ok(self.start_slot().await?)
    }

    async fn head(&self) -> Result<LogPosition, Fault> {
        Ok(self.log_head().await?)
    }

    fn reaches(&self, position: &LogPosition, goal: &LogPosition) -> bool {
        matches!((position::lsn(position), position::lsn(goal)), (Ok(position), Ok(goal)) if position >= goal)
    }

    async fn follow(
        &self,
        from: &LogPosition,
        catalog: &Catalog,
        events: EventSender,
        saved: tokio::sync::watch::Receiver<LogPosition>,
    ) -> Result<(), Fault> {
        match log::follow(self, from, catalog, events, saved).await {
            Err(PostgresError::LogLost(cause)) => Err(LiveError::LogLost(cause).into()),
            result => Ok(result?),
        }
    }

    async fn confirm(&self, position: &LogPosition) -> Result<(), Fault> {
        Ok(self.advance_slot(position).await?)
    }

    fn rewritten(&self, old: &Table, new: &Table) -> bool {
        revision::is_rewritten(old, new)
    }

    fn logs(&self, table: &Table) -> bool {
        revision::Revision::of(table).watched.is_none()
    }

    fn to_log_old_rows(&self, table: &Table) -> Option<String> {
        let revision = revision::Revision::of(table);
        let partitions = if revision.partitioned { ", and the same on each partition" } else { "" };
        (revision.watched.is_none() && !revision.full_identity)
            .then(|| format!("ALTER TABLE {} REPLICA IDENTITY FULL{partitions}", table.sql_name))
    }
}

#[async_trait]
impl Rows for Postgres {
    async fn catalog(&self) -> Result<Catalog, Fault> {
        Ok(self.read_catalog().await?)
    }

    /// The log gives only what `url` shows already, so only a replica can be behind.
    async fn shows(&self, position: &LogPosition) -> Result<bool, Fault> {
        if self.settings.copy_url.is_none() {
            return Ok(true);
        }
        let position = sql::literal(&lsn_text(position::lsn(position)?));
        let query =
            format!("SELECT WHERE pg_is_in_recovery() AND pg_last_wal_replay_lsn() < {position}");
        Ok(self.rows.query(&query).await?.is_empty())
    }

    async fn nth_key(
        &self,
        table: &Table,
        range: &KeyRange,
        rows: usize,
    ) -> Result<Option<Row>, Fault> {
        let keys = Select::of(table, table.key_columns());
        Ok(keys.page(&self.rows, range, rows.saturating_sub(1), (1, usize::MAX)).await?.rows.pop())
    }

    async fn read_page(
        &self,
        table: &Table,
        range: &KeyRange,
        rows: usize,
        bytes: usize,
    ) -> Result<Page, Fault> {
        Ok(Select::all(table).page(&self.rows, range, 0, (rows, bytes)).await?)
    }

    async fn read_where(
        &self,
        table: &Table,
        columns: &[usize],
        values: &[Row],
    ) -> Result<Vec<Row>, Fault> {
        Ok(Select::all(table).matching(&self.rows, columns, values).await?)
    }

    async fn read_all(&self, table: &Table, rows: mpsc::Sender<Vec<Row>>) -> Result<(), Fault> {
        Ok(Select::all(table).stream(&self.rows, rows).await?)
    }

    async fn aggregate(
        &self,
        table: &Table,
        wanted: &[(Aggregate, usize)],
    ) -> Result<Vec<Option<String>>, Fault> {
        let query = |sql: String| async move { Ok(self.control.query(&sql).await?) };
        aggregate_in_sql(table, wanted, sql::name, sql::aggregate, query).await
    }
}
