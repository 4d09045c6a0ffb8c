//! Turns the partitions of a change stream into one order of whole transactions.
//!
//! # Why it is right
//!
//! - **A partition's progress rests on its records alone.** A heartbeat completes its time. A data
//!   record completes only what is before its time, which other transactions may share. A query
//!   that ends says nothing, and is made again from the last time seen.
//! - **Only its children finish a partition.** They enter with their progress just before their
//!   start, while the parent still holds the frontier back. A merge's child enters once.
//! - **The frontier is the least progress of all**, so every record up to it has come. Only those
//!   are given, and only if each transaction has as many as it says.
//! - **A repeat is dropped** by its time, or by its transaction and sequence number.
//!
//! The next record always comes from the partition that is furthest behind. The others wait with
//! theirs, so that memory does not grow with a backlog.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::db::driver::Logged;
use crate::db::stream::{ChangeStream, CommitTime, DataRecord, Record};
use crate::db::target::TargetError;
use crate::model::{Classify, ErrorClass, Fault, Remedy, Shape};
use crate::retry::Backoff;

/// How many records a query may be ahead of the reader.
const READ_AHEAD: usize = 8;
const BETWEEN_QUERIES: Backoff = Backoff::between(Duration::from_millis(5), Duration::from_secs(5));
/// A token is remembered for this many seconds after its start, for its other parents to name it.
const TOKEN_SECONDS: f64 = 3_600.0;

#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    #[error(
        "the change stream `{stream}` does not give the changes from {from} on: {cause}. If they \
         are past its retention, or it was dropped, the way back has ended: skipping them would \
         leave the old database wrong"
    )]
    Lost { stream: String, from: CommitTime, cause: String },
    #[error("the change stream `{stream}` {what}, at {at}; nothing from then on was applied")]
    Broken { stream: String, at: CommitTime, what: String },
}

impl Classify for StreamError {
    fn class(&self) -> ErrorClass {
        ErrorClass::Failed
    }

    fn remedy(&self) -> Option<Remedy> {
        matches!(self, Self::Lost { .. }).then_some(Remedy::GiveUp)
    }
}

/// All that was committed at one time: one transaction, or several that share no row.
#[derive(Debug)]
pub struct Commit {
    pub at: CommitTime,
    /// In the same order on every reading.
    pub changes: Vec<(Arc<Shape>, Logged)>,
}

pub struct Reader {
    stream: Arc<dyn ChangeStream>,
    /// By their progress, and by a number of their own.
    partitions: BTreeMap<(CommitTime, u64), Partition>,
    opened: u64,
    /// The tokens that were announced, with their starts.
    tokens: HashMap<String, CommitTime>,
    /// The records beyond the frontier, by transaction and sequence number.
    pending: BTreeMap<CommitTime, BTreeMap<(String, u64), DataRecord>>,
    frontier: CommitTime,
}

struct Partition {
    /// `None` for the query that names the first partitions.
    token: Option<String>,
    /// Where another query of it would start.
    seen: CommitTime,
    has_children: bool,
    backoff: Backoff,
    query: Query,
}

struct Query {
    /// `None` says that it has ended without an error.
    records: mpsc::Receiver<Option<Result<Record, TargetError>>>,
    _task: AbortOnDropHandle<()>,
}

impl Query {
    fn start(
        stream: &dyn ChangeStream,
        of: (&Option<String>, CommitTime),
        pause: Duration,
    ) -> Self {
        let (mut read, (sender, records)) =
            (stream.read(of.0.clone(), of.1), mpsc::channel(READ_AHEAD));
        let task = tokio::spawn(async move {
            tokio::time::sleep(pause).await;
            loop {
                let next = read.next().await;
                let is_last = !matches!(next, Some(Ok(_)));
                if sender.send(next).await.is_err() || is_last {
                    break;
                }
            }
        });
        Self { records, _task: AbortOnDropHandle::new(task) }
    }
}

impl Reader {
    /// Gives the commits after this time.
    pub fn after(stream: Arc<dyn ChangeStream>, frontier: CommitTime) -> Self {
        let (partitions, opened, tokens, pending) = Default::default();
        let mut reader = Self { stream, partitions, opened, tokens, pending, frontier };
        reader.open(None, frontier, frontier);
        reader
    }

    /// Every commit up to this time has been given.
    pub fn frontier(&self) -> CommitTime {
        self.frontier
    }

    /// Takes one record, and gives the commits that it completes. It is cancel-safe, and may be
    /// called again after an outage.
    pub async fn advance(&mut self) -> Result<Vec<Commit>, Fault> {
        let Some(mut first) = self.partitions.first_entry() else {
            return Err(self.broken(self.frontier, "has no partition".into()));
        };
        let next = first.get_mut().query.records.recv().await;
        let ((mut done, number), mut partition) = first.remove_entry();
        let mut outage = None;
        match next.unwrap_or_else(|| Some(Err(TargetError::Broke("a query broke off".into())))) {
            Some(Ok(record)) => {
                let seen = partition.seen;
                done = done.max(self.take(record, done, &mut partition)?);
                if partition.seen > seen {
                    partition.backoff.reset();
                }
            }
            None if partition.has_children => return self.release(),
            None => self.ask_again(&mut partition),
            Some(Err(error)) if error.class() == ErrorClass::Unavailable => {
                // Every query is cut off now and then.
                outage = (partition.backoff.failures() > 0).then_some(error);
                self.ask_again(&mut partition);
            }
            Some(Err(TargetError::Refused { message: cause, .. })) => {
                let (stream, from) = (self.stream.name().to_owned(), partition.seen);
                return Err(StreamError::Lost { stream, from, cause }.into());
            }
            Some(Err(error)) => return Err(error.into()),
        }
        self.partitions.insert((done, number), partition);
        outage.map_or_else(|| self.release(), |error| Err(error.into()))
    }

    /// Gives the time that the record completes.
    fn take(
        &mut self,
        record: Record,
        done: CommitTime,
        partition: &mut Partition,
    ) -> Result<CommitTime, Fault> {
        match record {
            Record::Heartbeat(at) => {
                partition.seen = partition.seen.max(at);
                Ok(at)
            }
            Record::Data(DataRecord { at, .. }) if at <= done => Ok(done),
            Record::Data(DataRecord { at, .. }) if at <= self.frontier => {
                Err(self.broken(at, "gave a change after saying that there was none".into()))
            }
            Record::Data(data) => {
                let (at, place) = (data.at, (data.transaction.clone(), data.sequence));
                self.pending.entry(at).or_default().insert(place, data);
                partition.seen = at;
                Ok(at.previous())
            }
            Record::Children { start, tokens } => {
                let frontier = self.frontier;
                self.tokens.retain(|_, start| frontier.seconds_since(*start) < TOKEN_SECONDS);
                // The first partitions repeat the commit that the reader starts after.
                let before = if partition.token.is_some() { start.previous() } else { done };
                for token in tokens {
                    if self.tokens.insert(token.clone(), start).is_none() {
                        self.open(Some(token), start, before);
                    }
                }
                partition.has_children = true;
                Ok(done)
            }
        }
    }

    fn open(&mut self, token: Option<String>, seen: CommitTime, done: CommitTime) {
        let query = Query::start(&*self.stream, (&token, seen), Duration::ZERO);
        let partition =
            Partition { token, seen, has_children: false, backoff: BETWEEN_QUERIES, query };
        self.opened += 1;
        self.partitions.insert((done, self.opened), partition);
    }

    fn ask_again(&self, partition: &mut Partition) {
        let pause = partition.backoff.pause();
        partition.query = Query::start(&*self.stream, (&partition.token, partition.seen), pause);
        // It may not have named them all.
        partition.has_children = false;
    }

    fn release(&mut self) -> Result<Vec<Commit>, Fault> {
        let least = self.partitions.first_key_value().map(|((done, _), _)| *done);
        let (frontier, mut commits) = (least.unwrap_or_default().max(self.frontier), Vec::new());
        while let Some(first) = self.pending.first_entry().filter(|it| *it.key() <= frontier) {
            let (at, records) = first.remove_entry();
            let records = Vec::from_iter(records.into_values());
            for own in records.chunk_by(|one, other| one.transaction == other.transaction) {
                let (given, wanted) = (own.len() as u64, own[0].records);
                if given != wanted {
                    let what = format!("gave {given} of a transaction's {wanted} records");
                    return Err(self.broken(at, what));
                }
            }
            let changes = records.into_iter().flat_map(|record| record.changes).collect();
            commits.push(Commit { at, changes });
        }
        self.frontier = frontier;
        Ok(commits)
    }

    fn broken(&self, at: CommitTime, what: String) -> Fault {
        StreamError::Broken { stream: self.stream.name().to_owned(), at, what }.into()
    }
}
