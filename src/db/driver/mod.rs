//! What the copier, the scanner and the commands need from an engine.

mod catalog;
pub mod cells;
mod error;
mod settings;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

pub use self::catalog::{
    Action, Catalog, Check, Column, ForeignKey, Index, Kind, Object, SYNTHETIC_KEY, Table,
};
pub use self::error::LiveError;
pub use self::settings::*;
use crate::model::{Change, Fault, Finding, Op, Row, Shape, Timestamp};

/// A place between two transactions, as its engine spells it. It is saved, and shown to people.
/// What follows a `#` proves which log it is in, and is not shown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LogPosition(pub String);

impl fmt::Display for LogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.split('#').next().unwrap_or_default().trim_end())
    }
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

/// The first rows of a range.
#[derive(Debug, Default)]
pub struct Page {
    pub rows: Vec<Row>,
    /// Whether a limit cut it short, so that the range may hold more. It then has a row at least.
    pub more: bool,
}

/// A change as the log has it; see [`Change`] for `row` and `before`.
#[derive(Clone, Debug, PartialEq)]
pub struct Logged {
    pub op: Op,
    pub row: Row,
    pub before: Option<Row>,
}

/// What a log holds, in commit order. All but `Opened`, `Heartbeat` and `CatalogChanged` stand
/// between a `Begin` and its `Commit`, and are the same whenever the log is read again.
#[derive(Debug)]
pub enum Event {
    /// Comes first. Another `server` than last time is a failover, which raises the lineage.
    Opened { server: String },
    /// A transaction that has committed.
    Begin {
        /// Once this is visible, so is the transaction.
        position: LogPosition,
        /// Its own rising number, above 0, such as an LSN. Without one, transactions are counted.
        number: Option<u64>,
        time: Timestamp,
    },
    /// Whole rows of a table of the catalog. The shape is [`Table::shape`], unless the table had
    /// other columns then; share one `Arc` for as long as it holds. A keyless table is copied
    /// again, so its `changes` matter only for hidden cascades.
    Rows { shape: Arc<Shape>, changes: Vec<Logged> },
    /// So many rows were left out. They are counted, so that the others keep their versions.
    Skipped { rows: u64 },
    /// The table of that name was emptied.
    Truncate { table: String },
    /// Rows of these tables may have changed, and the log does not say which. They are copied again.
    Unlogged { tables: Vec<String> },
    /// DDL. The catalog is read again, and the log is opened anew after this transaction.
    Altered {
        statement: String,
        /// The tables whose values it may have changed without logging rows.
        rewritten: Vec<String>,
        /// The columns that it dropped, each after its table. One that is there again by the time
        /// the catalog is read has lost its values.
        dropped: Vec<(String, String)>,
    },
    /// The log can be opened at `position` to read what follows.
    Commit { position: LogPosition },
    /// Nothing else precedes `position`. An idle log should send one at least every few seconds.
    Heartbeat { position: LogPosition },
    /// The catalog is no longer the one that the log was opened with. It is read and compared, and
    /// the log is opened anew, at the start of any transaction that this broke off.
    CatalogChanged,
}

/// Where a log's events go. It holds a bounded number of bytes.
pub struct EventSender {
    events: mpsc::UnboundedSender<(Event, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

/// The other end of an [`EventSender`].
pub struct EventReceiver {
    events: mpsc::UnboundedReceiver<(Event, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

const BUFFERED_BYTES: usize = 16 << 20;

/// A channel for [`Driver::follow`].
pub fn event_channel() -> (EventSender, EventReceiver) {
    let (events, receiver) = mpsc::unbounded_channel();
    let room = Arc::new(Semaphore::new(BUFFERED_BYTES));
    (EventSender { events, room: room.clone() }, EventReceiver { events: receiver, room })
}

impl EventSender {
    /// Waits for room, and says whether anyone still listens. If cancelled, it drops the event.
    pub async fn send(&self, event: Event) -> bool {
        let size = match &event {
            Event::Rows { changes, .. } => changes.iter().map(Logged::size).sum(),
            _ => Change::OVERHEAD,
        };
        let permits = size.min(BUFFERED_BYTES) as u32;
        match self.room.clone().acquire_many_owned(permits).await {
            Ok(permit) => self.events.send((event, permit)).is_ok(),
            Err(_) => false,
        }
    }
}

impl EventReceiver {
    /// The next event; `None` once the log has ended. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Event> {
        self.events.recv().await.map(|(event, _)| event)
    }

    /// Whether [`EventReceiver::next`] would return at once.
    pub fn is_ready(&self) -> bool {
        !self.events.is_empty() || self.events.is_closed()
    }

    /// Whether enough has arrived to fill a slice of its own.
    pub fn has_backlog(&self) -> bool {
        BUFFERED_BYTES - self.room.available_permits() > BUFFERED_BYTES / 8
    }
}

impl Logged {
    fn size(&self) -> usize {
        size_of::<Self>() + self.row.size() + self.before.as_ref().map_or(0, Row::size)
    }
}

/// Makes an engine's driver for these settings.
pub type Connect<'a> = &'a (dyn Fn(&Settings) -> Result<Arc<dyn Driver>, Fault> + Sync);

/// One database of one engine. It connects when first used, and keeps to
/// [`Settings::max_connections`](Settings).
///
/// No call is retried inside a driver: a lost connection is an error of the class `Unavailable`.
/// Rows have a value for each of [`Table::columns`], the same by every path. They come from
/// `copy_url` where that is set; all else comes from `url`.
#[async_trait]
pub trait Driver: Send + Sync {
    /// The selected tables as they are now, sorted by name.
    async fn catalog(&self) -> Result<Catalog, Fault>;

    /// What is wrong with the server's settings, the grants and the tables, for this engine.
    async fn check(&self, catalog: &Catalog) -> Result<Vec<Finding>, Fault>;

    /// Prepares a log to follow from now on, and gives a position before which every commit is
    /// visible. It is called when the job has no position, or has given its position up.
    async fn start(&self, catalog: &Catalog) -> Result<LogPosition, Fault>;

    /// A position after every transaction that has committed.
    async fn head(&self) -> Result<LogPosition, Fault>;

    /// Whether a log that has come to `position` has given all that precedes `goal`.
    fn reaches(&self, position: &LogPosition, goal: &LogPosition) -> bool;

    /// Whether rows that are read from now on show every transaction before `position`.
    async fn shows(&self, position: &LogPosition) -> Result<bool, Fault>;

    /// Sends the events after `from` until nobody listens, or the future is dropped. `saved` is the
    /// newest durable position, which may be confirmed to the server. If the log no longer holds
    /// `from`, the error is [`LiveError::LogLost`](LiveError).
    async fn follow(
        &self,
        from: &LogPosition,
        catalog: &Catalog,
        events: EventSender,
        saved: watch::Receiver<LogPosition>,
    ) -> Result<(), Fault>;

    /// Confirms a durable position when no log is open, at the end of a run.
    async fn confirm(&self, _position: &LogPosition) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether values may have changed between two readings of a table, with no rows logged. `old`
    /// has only its name, its revision, and its columns' names and declared types.
    fn rewritten(&self, old: &Table, new: &Table) -> bool {
        old.revision != new.revision
    }

    /// Whether the table's changes are in the log. If not, its revision tells of them.
    fn logs(&self, _table: &Table) -> bool {
        true
    }

    /// If the log gives only the key of the table's old rows, the statement that makes it give all.
    fn to_log_old_rows(&self, _table: &Table) -> Option<String> {
        None
    }

    /// Whether foreign keys change children without logging them.
    fn hides_cascades(&self) -> bool {
        false
    }

    /// For each text, bytes that are equal where the column's collation finds the texts equal.
    async fn collation_keys(
        &self,
        _column: &Column,
        texts: &[&str],
    ) -> Result<Vec<Vec<u8>>, Fault> {
        Ok(texts.iter().map(|&text| text.into()).collect())
    }

    /// The key of the range's `rows`th row, counted from 1, if it has so many.
    async fn nth_key(
        &self,
        table: &Table,
        range: &KeyRange,
        rows: usize,
    ) -> Result<Option<Row>, Fault>;

    /// The range's first rows in key order: at most `rows`, and about `bytes` of [`Row::size`].
    async fn read_page(
        &self,
        table: &Table,
        range: &KeyRange,
        rows: usize,
        bytes: usize,
    ) -> Result<Page, Fault>;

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

    /// Runs a query on the server of `url`, and gives its values as text.
    async fn query(&self, sql: &str) -> Result<Vec<Vec<Option<String>>>, Fault>;

    /// A column's name, quoted for [`Driver::query`].
    fn quote(&self, name: &str) -> String;

    /// How many seconds this server is behind its primary; `None` if it is not replicating.
    async fn replica_lag(&self) -> Result<Option<f64>, Fault>;

    /// What endangers the log that a job at `position` still needs, each with its remedy.
    async fn warnings(&self, position: &LogPosition) -> Result<Vec<String>, Fault>;

    /// For how many seconds the log is kept, if the server purges it by age.
    async fn retention(&self) -> Result<Option<u32>, Fault> {
        Ok(None)
    }

    /// What [`Driver::start`] made in the source, for people.
    async fn leftovers(&self) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    async fn remove_leftovers(&self) -> Result<(), Fault> {
        Ok(())
    }
}
