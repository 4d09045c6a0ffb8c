//! A database's log of committed changes.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, watch};

use super::{Catalog, Renames, Table};
use crate::model::{Change, Fault, Op, Row, RowList, Shape, Timestamp};

/// Follows the log, and says what it leaves out.
#[async_trait]
pub trait Log: Send + Sync {
    /// Prepares a log to follow from now on, and gives a position before which every commit is
    /// visible. It is called when the job has no position, or has given its position up.
    async fn start(&self, catalog: &Catalog) -> Result<LogPosition, Fault>;

    /// A position after every transaction that has committed.
    async fn head(&self) -> Result<LogPosition, Fault>;

    /// Whether a log that has come to `position` has given all that precedes `goal`.
    fn reaches(&self, position: &LogPosition, goal: &LogPosition) -> bool;

    /// Sends events until nobody listens, or the future is dropped. If the log no longer holds the
    /// position to start from, the error is [`LiveError::LogLost`](super::LiveError).
    async fn follow(&self, following: Following<'_>) -> Result<(), Fault>;

    /// Why [`Log::follow`] sends nothing, if it knows that the log is not at fault.
    fn cause_of_silence(&self) -> Option<String> {
        None
    }

    /// Confirms a durable position when no log is open, at the end of a run.
    async fn confirm(&self, _position: &LogPosition) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether values may have changed between two readings of a table, with no rows logged. `old`
    /// has only its name, its revision, and its columns' names and declared types.
    fn rewritten(&self, old: &Table, new: &Table) -> bool {
        old.revision != new.revision
    }

    /// Whether DDL has its place in the log. If not, rows under a new definition may come first.
    fn logs_ddl(&self) -> bool {
        true
    }

    /// Which of the `old` tables, and of their columns, are in `new` under another name. They have
    /// what [`Log::rewritten`] is given. `statements` are the DDL that the log has in between.
    fn renames(&self, _old: &[Arc<Table>], _new: &Catalog, _statements: &[String]) -> Renames {
        Renames::default()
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
}

/// One reading of a log.
pub struct Following<'a> {
    pub from: &'a LogPosition,
    pub catalog: &'a Catalog,
    /// Takes the events after `from`.
    pub events: EventSender,
    /// The newest durable position, which may be confirmed to the server.
    pub saved: watch::Receiver<LogPosition>,
    /// Asks for each transaction just as it was. No value is then read from a table to complete a
    /// row: the row lacks that column, which it has left unchanged unless it is generated. And no
    /// transaction is given that follows DDL which has not been told of.
    pub is_exact: bool,
}

/// A place between two transactions, in the engine's own notation. It is saved in checkpoints and
/// shown to people. Any part after `#` identifies the log that it belongs to, and is not shown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct LogPosition(pub String);

impl LogPosition {
    pub fn shown(&self) -> &str {
        self.0[..memchr::memchr(b'#', self.0.as_bytes()).unwrap_or(self.0.len())].trim_end()
    }
}

impl fmt::Display for LogPosition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.shown())
    }
}

/// A change as the log has it; see [`Change`] for `row` and `before`. The rows of one event may share
/// their memory, so keep clones of the few that outlast the rest.
#[derive(Clone, Debug, PartialEq)]
pub struct Logged {
    pub op: Op,
    pub row: Row,
    pub before: Option<Row>,
}

/// The changes of one event.
#[derive(Debug)]
pub enum LoggedRows {
    Any(Vec<Logged>),
    /// These can stay [bare](crate::model::Changes) up to their commit.
    Inserted(RowList),
}

/// What a log holds, in commit order. All but `Opened`, `Heartbeat` and `CatalogChanged` stand
/// between a `Begin` and its `Commit`, and are the same whenever the log is read again.
#[derive(Debug)]
pub enum Event {
    /// Comes first.
    Opened {
        /// The server's identity. If it differs from the last one, the source has failed over, and
        /// versions start a new lineage.
        server: String,
        /// The server was restarted or replaced since the position was read. Its log is known to
        /// match up to the position, but later changes may be lost, since a restore from a backup
        /// looks like any other restart.
        is_restarted: bool,
    },
    /// A transaction that has committed.
    Begin {
        /// Once reads show this position, they show the transaction.
        position: LogPosition,
        /// Its own rising number, above 0, such as an LSN. Without one, transactions are counted.
        number: Option<u64>,
        /// See [`Committed::tag`](super::Committed).
        tag: u32,
        time: Timestamp,
    },
    /// Whole rows of a table of the catalog. The shape is [`Table::shape`], unless the table had
    /// other columns then; share one `Arc` for as long as it holds. A keyless table is copied
    /// again unless they have that shape, so its rows must then be exact, the old ones too.
    Rows { shape: Arc<Shape>, changes: LoggedRows },
    /// This many rows were left out. They are counted so that later rows get the same versions on
    /// every reading of the log.
    Skipped { rows: u64 },
    /// The next rows have values from after their transaction, or lack some that it wrote.
    Inexact,
    /// Only in an exact reading: the next rows were written with foreign key checks off.
    Unchecked,
    /// Only in an exact reading: the next rows are partial, whatever columns they have. Where an old
    /// value was not logged, the new one stands in its place.
    Widened,
    /// Only with [`Settings::marks_reversed`](super::Settings): the way back wrote this transaction.
    Reversed,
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

impl Event {
    /// Has the catalog read again and these tables copied again, with no statement to show for it.
    pub fn rewritten(tables: Vec<String>) -> Self {
        Self::Altered { statement: String::new(), rewritten: tables, dropped: Vec::new() }
    }
}

/// Where a log's events go. It holds a bounded number of bytes.
#[derive(Clone)]
pub struct EventSender {
    events: mpsc::UnboundedSender<(Event, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    drained: Arc<Notify>,
}

/// The other end of an [`EventSender`].
pub struct EventReceiver {
    events: mpsc::UnboundedReceiver<(Event, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    drained: Arc<Notify>,
}

/// The socket holds what comes beyond this, without the cost of decoded rows.
const BUFFERED_BYTES: usize = 2 << 20;

/// A channel for [`Log::follow`].
pub fn event_channel() -> (EventSender, EventReceiver) {
    let (events, receiver) = mpsc::unbounded_channel();
    let (room, drained) = (Arc::new(Semaphore::new(BUFFERED_BYTES)), Arc::new(Notify::new()));
    let sender = EventSender { events, room: room.clone(), drained: drained.clone() };
    (sender, EventReceiver { events: receiver, room, drained })
}

impl EventSender {
    /// Waits for room, and says whether anyone still listens. If cancelled, it drops the event.
    pub async fn send(&self, event: Event) -> bool {
        let size = match &event {
            Event::Rows { changes, .. } => changes.size(),
            _ => Change::OVERHEAD,
        };
        let permits = size.min(BUFFERED_BYTES) as u32;
        let Ok(permit) = self.room.clone().acquire_many_owned(permits).await else { return false };
        self.events.send((event, permit)).is_ok()
    }

    /// Returns once all that was sent has been taken.
    pub async fn drained(&self) {
        let taken = self.drained.notified();
        if self.room.available_permits() < BUFFERED_BYTES {
            taken.await;
        }
    }
}

impl EventReceiver {
    /// The next event; `None` once the log has ended. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Event> {
        let (event, permit) = self.events.recv().await?;
        drop(permit);
        if self.room.available_permits() == BUFFERED_BYTES {
            self.drained.notify_waiters();
        }
        Some(event)
    }

    /// Whether [`EventReceiver::next`] would return at once.
    pub fn is_ready(&self) -> bool {
        !self.events.is_empty() || self.events.is_closed()
    }

    /// Whether enough has arrived to fill a slice of its own.
    pub fn has_backlog(&self) -> bool {
        BUFFERED_BYTES - self.room.available_permits() > BUFFERED_BYTES / 2
    }
}

impl Logged {
    /// For [`RowArena::close`](crate::model::RowArena::close).
    pub fn rows_mut(&mut self) -> impl Iterator<Item = &mut Row> {
        [&mut self.row].into_iter().chain(&mut self.before)
    }

    pub fn size(&self) -> usize {
        size_of::<Self>() + self.row.size() + self.before.as_ref().map_or(0, Row::size)
    }
}

impl LoggedRows {
    pub fn count(&self) -> usize {
        match self {
            Self::Any(changes) => changes.len(),
            Self::Inserted(rows) => rows.len(),
        }
    }

    pub fn into_vec(self) -> Vec<Logged> {
        let insert = |row| Logged { op: Op::Insert, row, before: None };
        match self {
            Self::Any(changes) => changes,
            Self::Inserted(rows) => rows.into_rows().into_iter().map(insert).collect(),
        }
    }

    fn size(&self) -> usize {
        match self {
            Self::Any(changes) => changes.iter().map(Logged::size).sum(),
            Self::Inserted(rows) => rows.len() * size_of::<Logged>() + rows.size(),
        }
    }
}

impl From<Vec<Logged>> for LoggedRows {
    fn from(changes: Vec<Logged>) -> Self {
        Self::Any(changes)
    }
}
