//! The server: its log, and what can befall it.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use spanferry::internal::db::driver::LogPosition;
use spanferry::internal::model::{Engine, Timestamp};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::database::{Change, Database};
use super::ddl::Ddl;

pub struct Server {
    pub engine: Engine,
    /// How far the replica behind `copy_url` is behind.
    pub replica_lag: Duration,
    /// Tells the log's readers that the state has changed.
    pub changed: Notify,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub log: Vec<Arc<Commit>>,
    /// The logs that restores have cut short.
    pub former: Vec<Vec<Arc<Commit>>>,
    pub era: Era,
    /// The log cannot be opened before this commit.
    pub oldest: usize,
    /// The tables that an open transaction has written to.
    pub open: Vec<String>,
    /// How many times a restore or a purge has given a job cause to give up its position.
    pub losses: u32,
    pub schema_changes: u32,
}

/// Every connection ends when this changes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Era {
    pub restores: usize,
    pub failovers: usize,
}

/// Just after the commit of that number.
#[derive(Clone, Copy)]
pub struct Position {
    pub commit: usize,
    pub era: Era,
}

pub struct Commit {
    pub entries: Vec<Entry>,
    pub database: Database,
    pub time: Timestamp,
    at: Instant,
}

pub enum Entry {
    Row(Change, Image),
    Truncate(String),
    Ddl(Ddl),
    /// The way back wrote the commit.
    Reversed,
}

/// How much of a row is logged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Image {
    Full,
    /// MySQL's `MINIMAL`, or PostgreSQL's default replica identity.
    Key,
    /// MySQL's `NOBLOB`, which here leaves out the last column.
    NoBlob,
}

impl Position {
    pub fn parse(position: &LogPosition) -> Self {
        let mut numbers = position.0.split(['#', '.']).map(|number| number.parse().unwrap());
        let mut next = || numbers.next().unwrap();
        Self { commit: next(), era: Era { restores: next(), failovers: next() } }
    }

    pub fn spell(self) -> LogPosition {
        LogPosition(format!("{}#{}.{}", self.commit, self.era.restores, self.era.failovers))
    }
}

impl State {
    pub fn head(&self) -> Position {
        Position { commit: self.log.len() - 1, era: self.era }
    }
}

impl Server {
    pub fn new(engine: Engine, replica_lag: Duration) -> Arc<Self> {
        let server = Self { engine, replica_lag, changed: Notify::new(), state: Mutex::default() };
        server.commit(Database::default(), Vec::new());
        Arc::new(server)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn database(&self) -> Database {
        self.state().log.last().unwrap().database.clone()
    }

    /// The newest commit that is at least so old, with its number.
    pub fn visible(&self, lag: Duration) -> (usize, Arc<Commit>) {
        let log = &self.state().log;
        let number = log.iter().rposition(|commit| commit.at.elapsed() >= lag).unwrap_or(0);
        (number, log[number].clone())
    }

    pub fn commit(&self, database: Database, entries: Vec<Entry>) {
        let mut state = self.state();
        let number = state.log.len();
        for entry in &entries {
            match entry {
                Entry::Row(change, Image::Full) => tracing::info!("#{number} {change}"),
                Entry::Row(change, image) => tracing::info!("#{number} {change} [{image:?}]"),
                Entry::Truncate(table) => tracing::info!("#{number} TRUNCATE {table}"),
                Entry::Reversed => tracing::info!("#{number} is the way back's"),
                Entry::Ddl(ddl) => {
                    tracing::info!("#{number} {}", ddl.statement);
                    state.schema_changes += 1;
                }
            }
        }
        let (time, at) = (Timestamp::now(), Instant::now());
        state.log.push(Arc::new(Commit { entries, database, time, at }));
        self.changed.notify_waiters();
    }

    /// A replica that has the whole log takes over.
    pub fn fail_over(&self) {
        tracing::info!("the source fails over");
        self.state().era.failovers += 1;
        self.changed.notify_waiters();
    }

    /// Goes back to just after that commit. The later numbers are given out again.
    pub fn restore(&self, commit: usize) {
        tracing::info!("the source is restored to #{commit}");
        let mut state = self.state();
        let former = state.log.clone();
        state.former.push(former);
        state.log.truncate(commit + 1);
        state.oldest = state.oldest.min(commit);
        state.era.restores += 1;
        state.losses += 1;
        self.changed.notify_waiters();
    }

    pub fn purge(&self) {
        tracing::info!("the source's log is purged");
        let mut state = self.state();
        state.oldest = state.head().commit;
        state.losses += 1;
    }
}
