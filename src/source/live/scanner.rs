//! Keeps the log open, and numbers its transactions and rows.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::database::{Call, Database, result_of};
use super::position::Mark;
use crate::db::driver::{
    Committed, Event, EventReceiver, Following, LiveError, LogPosition, event_channel,
};
use crate::model::{Fault, Timestamp, Version};

/// An idle log sends a heartbeat every second or sooner.
const LONGEST_QUIET: Duration = Duration::from_secs(5);

pub struct Scanner {
    /// The last boundary passed. The log is opened there.
    pub mark: Mark,
    transaction: Option<Transaction>,
    /// When the newest transaction committed, unless the log has been idle since.
    pub behind: Option<Timestamp>,
    /// What was logged before this precedes `mark`. In seconds since 1970.
    pub as_of: Option<i64>,
    /// How the log is opened next; see [`Following::is_exact`].
    pub is_exact: bool,
    log: Option<OpenLog>,
    saved: watch::Sender<LogPosition>,
}

struct Transaction {
    number: u64,
    position: LogPosition,
    tag: u32,
    /// The rows read since the log was last opened.
    read: u64,
    /// The rows given out. After a lost connection, the log brings them again.
    given: u64,
}

struct OpenLog {
    events: EventReceiver,
    task: Call,
    /// The event that [`Scanner::arrival`] saw.
    held: Option<Event>,
    opened: bool,
    /// When it was asked for, or last gave an event.
    heard: Instant,
}

impl Scanner {
    pub fn new(mark: Mark, as_of: Option<i64>) -> Self {
        let saved = watch::Sender::new(mark.position.clone());
        Self { mark, transaction: None, behind: None, as_of, is_exact: false, log: None, saved }
    }

    /// The next event opens the log anew.
    pub fn close(&mut self) {
        self.log = None;
    }

    /// Forgets the transaction under way, which the log will bring again from its start.
    pub fn rewind(&mut self) {
        self.transaction = None;
    }

    /// Has the log read again from an earlier boundary.
    pub fn go_back(&mut self, mark: Mark, as_of: Option<i64>) {
        (self.mark, self.as_of, self.transaction, self.log) = (mark, as_of, None, None);
    }

    pub fn confirm(&self, saved: &LogPosition) {
        self.saved.send_if_modified(|held| std::mem::replace(held, saved.clone()) != *saved);
    }

    pub fn confirmed(&self) -> LogPosition {
        self.saved.borrow().clone()
    }

    /// Whether the log has been asked for, so that [`Scanner::arrival`] can return.
    pub fn is_asked(&self) -> bool {
        self.log.is_some()
    }

    /// Whether the log has begun to arrive, so that it has every later change of the catalog's tables.
    pub fn is_open(&self) -> bool {
        self.log.as_ref().is_some_and(|log| log.opened)
    }

    /// Whether all that has arrived has been taken.
    pub fn is_drained(&self) -> bool {
        self.log.as_ref().is_some_and(|log| log.held.is_none() && !log.events.is_ready())
    }

    /// How long the log has sent nothing, if that is too long for an idle one.
    pub fn silence(&self) -> Option<Duration> {
        let silence = self.log.as_ref().filter(|_| self.is_drained())?.heard.elapsed();
        (silence > LONGEST_QUIET).then_some(silence)
    }

    pub fn has_backlog(&self) -> bool {
        self.log.as_ref().is_some_and(|log| log.events.has_backlog())
    }

    pub fn is_between_transactions(&self) -> bool {
        self.transaction.is_none()
    }

    /// How many rows of an unfinished transaction have been given out.
    pub fn rows_given(&self) -> u64 {
        self.transaction.as_ref().map_or(0, |transaction| transaction.given)
    }

    /// The end of the newest transaction begun, and the version of a read that shows it.
    pub fn begun(&self) -> (&LogPosition, Version) {
        let Mark { lineage, transaction, position, .. } = &self.mark;
        match &self.transaction {
            Some(open) => (&open.position, Version::reread(*lineage, open.number)),
            None => (position, Version::reread(*lineage, *transaction)),
        }
    }

    /// The transaction under way, with its number.
    pub fn committed(&self) -> Option<(u64, Committed)> {
        let Transaction { number, position, tag, .. } = self.transaction.as_ref()?;
        let (before, position) = (self.mark.position.clone(), position.clone());
        Some((*number, Committed { before, position, tag: *tag }))
    }

    /// The next event, if one comes before `deadline`. It is cancel-safe.
    pub async fn next(
        &mut self,
        db: &Database,
        deadline: Option<Instant>,
    ) -> Result<Option<Event>, Fault> {
        let log = self.log.get_or_insert_with(|| {
            let (sender, events) = event_channel();
            let (driver, catalog) = (db.driver.clone(), db.catalog.clone());
            let (from, saved) = (self.mark.position.clone(), self.saved.subscribe());
            let is_exact = self.is_exact;
            let follow = async move {
                let following =
                    Following { from: &from, catalog: &catalog, events: sender, saved, is_exact };
                driver.follow(following).await
            };
            let (task, heard) = (Call::new(tokio::spawn(follow)), Instant::now());
            OpenLog { events, task, held: None, opened: false, heard }
        });
        let event = match deadline {
            _ if log.held.is_some() => log.held.take(),
            _ if log.events.is_ready() => log.events.next().await,
            Some(deadline) => match tokio::time::timeout_at(deadline, log.events.next()).await {
                Ok(event) => event,
                Err(_) => return Ok(None),
            },
            None => return Ok(None),
        };
        if event.is_some() {
            (log.opened, log.heard) = (true, Instant::now());
            return Ok(event);
        }
        let ended = result_of(&mut log.task).await;
        self.close();
        ended?;
        Err(LiveError::Unavailable(db.name("the server closed its log")).into())
    }

    /// Returns once there is an event to take, or never if the log is not open. It is cancel-safe.
    pub async fn arrival(&mut self) {
        match &mut self.log {
            Some(log) if log.held.is_none() => log.held = log.events.next().await,
            _ => std::future::pending().await,
        }
    }

    pub fn begin(&mut self, position: LogPosition, number: Option<u64>, tag: u32, time: Timestamp) {
        let number = number.unwrap_or(self.mark.transaction + 1);
        self.transaction =
            Some(Transaction { number, position, tag, read: 0, given: self.rows_given() });
        self.behind = Some(time);
        self.as_of = self.as_of.max(Some(time.seconds()));
    }

    /// The version of the transaction's next row, unless that was given out before.
    pub fn peek_row(&self) -> Option<Version> {
        let open = self.transaction.as_ref().filter(|open| open.read >= open.given)?;
        Some(Version::logged(self.mark.lineage, open.number, open.read + 1))
    }

    /// Moves past the row that [`Scanner::peek_row`] tells of.
    pub fn take_row(&mut self) -> Option<Version> {
        let version = self.peek_row();
        let open = self.transaction.as_mut()?;
        open.read += 1;
        open.given = open.given.max(open.read);
        version
    }

    /// The same for so many rows. It gives the versions of the last ones, which are new.
    pub fn take_rows(&mut self, count: usize) -> impl ExactSizeIterator<Item = Version> + use<> {
        let (lineage, mut number, mut first, mut new) = (self.mark.lineage, 0, 0, 0);
        if let Some(open) = &mut self.transaction {
            open.read += count as u64;
            new = count.min(open.read.saturating_sub(open.given) as usize);
            (number, first) = (open.number, open.read + 1 - new as u64);
            open.given = open.given.max(open.read);
        }
        (0..new).map(move |at| Version::logged(lineage, number, first + at as u64))
    }

    pub fn commit(&mut self, position: LogPosition) {
        if let Some(transaction) = self.transaction.take() {
            self.mark.transaction = transaction.number;
        }
        self.mark.position = position;
    }

    pub fn heartbeat(&mut self, position: LogPosition) {
        if self.transaction.is_none() {
            (self.mark.position, self.behind) = (position, None);
            self.note_end();
        }
    }

    /// Notes that the log holds nothing after the mark.
    pub fn note_end(&mut self) {
        self.as_of = Some(Timestamp::now().seconds());
    }
}
