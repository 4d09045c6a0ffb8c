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
mod locks;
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
mod service;
mod slot;
mod sql;
mod stream;
mod values;
mod watch;
mod wire;
mod write;

#[cfg(fuzzing)]
pub use pgoutput::parse as parse_pgoutput;
pub use write::writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use super::driver::{
    Catalog, Driver, Following, LiveError, Log, LogPosition, Renames, Selection, Settings, Table,
    TargetKeys,
};
use crate::beam::lock;
use crate::model::Fault;
use endpoint::Endpoint;
use error::PostgresError;
use pool::Pool;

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
    /// What to say of the lock that the log's reader waits for.
    awaited_lock: std::sync::Mutex<Option<String>>,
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
        awaited_lock: Default::default(),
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
        self.refuse_unfit().await?;
        lock(&self.recopies).clear();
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

    async fn follow(&self, following: Following<'_>) -> Result<(), Fault> {
        match log::follow(self, following).await {
            Err(PostgresError::LogLost(cause)) => Err(LiveError::LogLost(cause).into()),
            result => Ok(result?),
        }
    }

    fn cause_of_silence(&self) -> Option<String> {
        lock(&self.awaited_lock).clone()
    }

    async fn confirm(&self, position: &LogPosition) -> Result<(), Fault> {
        Ok(self.advance_slot(position).await?)
    }

    fn rewritten(&self, old: &Table, new: &Table) -> bool {
        revision::is_rewritten(old, new)
    }

    fn logs_ddl(&self) -> bool {
        false
    }

    fn renames(&self, old: &[Arc<Table>], new: &Catalog, _statements: &[String]) -> Renames {
        revision::renames(old, new)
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
