//! A change stream as Spanner's documentation describes it, for what the emulator does not do:
//! transactions that span partitions or share a timestamp, and queries that end early.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream, StreamExt};
use spanferry::internal::db::driver::Logged;
use spanferry::internal::db::stream::{ChangeStream, CommitTime, DataRecord, Definition, Record};
use spanferry::internal::db::target::{RefusalCode, TargetError};
use spanferry::internal::model::{Shape, Timestamp};

/// Keys are hashed into so many slots, and a partition has a range of them.
const SLOTS: u64 = 16;
const MICROSECOND: u64 = 1_000;
const HEARTBEAT: Duration = Duration::from_millis(100);

pub type Changes = Vec<(Arc<Shape>, Logged)>;

#[derive(Clone)]
pub struct Partitions(Arc<Mutex<State>>);

struct State {
    definition: Option<Definition>,
    created: CommitTime,
    /// The last time that was given out.
    clock: CommitTime,
    /// How far the clock has been put forward.
    skew: Duration,
    /// Queries stay open, and send nothing.
    is_frozen: bool,
    partitions: Vec<Partition>,
    transactions: u64,
    /// One record in so many is the last of its query.
    early_ends: Option<u32>,
    random: fastrand::Rng,
}

struct Partition {
    slots: Range<u64>,
    start: CommitTime,
    /// When its children took over.
    end: Option<CommitTime>,
    children: Vec<usize>,
    records: Vec<DataRecord>,
}

impl State {
    fn tick(&mut self) -> CommitTime {
        let now = CommitTime::of(Timestamp::now()).0 + self.skew.as_nanos() as u64;
        self.clock = CommitTime((now - now % MICROSECOND).max(self.clock.0 + MICROSECOND));
        self.clock
    }

    fn open(&mut self, slots: Range<u64>, start: CommitTime) -> usize {
        let (children, records) = Default::default();
        self.partitions.push(Partition { slots, start, end: None, children, records });
        self.partitions.len() - 1
    }

    /// In the order of their slots.
    fn alive_at(&self, at: CommitTime) -> Vec<usize> {
        let is_alive = |it: &Partition| it.start <= at && it.end.is_none_or(|end| at < end);
        let mut alive =
            Vec::from_iter((0..self.partitions.len()).filter(|&it| is_alive(&self.partitions[it])));
        alive.sort_by_key(|&it| self.partitions[it].slots.start);
        alive
    }

    /// The records from the partition's `next` on, and whether the query goes on after them.
    fn read(&mut self, token: Option<usize>, from: CommitTime, next: usize) -> (Vec<Record>, bool) {
        let names = |all: &[usize]| Vec::from_iter(all.iter().map(usize::to_string));
        let Some(token) = token else {
            return (
                vec![Record::Children { start: from, tokens: names(&self.alive_at(from)) }],
                false,
            );
        };
        let now = self.tick();
        let Partition { records, end, children, .. } = &self.partitions[token];
        match (&records[next..records.len().min(next + 16)], *end) {
            ([], Some(start)) => (vec![Record::Children { start, tokens: names(children) }], false),
            ([], None) => (vec![Record::Heartbeat(now)], true),
            (some, _) => (some.iter().cloned().map(Record::Data).collect(), true),
        }
    }

    fn admit(&mut self, token: Option<usize>, from: CommitTime) -> Result<usize, TargetError> {
        let refuse =
            |code, message: &str| Err(TargetError::Refused { code, message: message.into() });
        let Some(kept) = self.definition.as_ref().map(|it| it.retention_seconds) else {
            return refuse(RefusalCode::NotFound, "Change stream not found");
        };
        let (now, partition) = (self.tick(), token.map(|token| &self.partitions[token]));
        if from < self.created || now.seconds_since(from) > kept.into() {
            return refuse(
                RefusalCode::OutOfRange,
                "Specified start_timestamp is too far in the past",
            );
        } else if partition
            .is_some_and(|it| from < it.start || it.end.is_some_and(|end| from > end))
        {
            return refuse(
                RefusalCode::OutOfRange,
                "Specified start_timestamp is outside the partition",
            );
        }
        Ok(partition.map_or(0, |it| it.records.partition_point(|record| record.at < from)))
    }
}

impl Partitions {
    /// No stream exists yet.
    pub fn new(seed: u64, early_ends: Option<u32>) -> Self {
        let (definition, created, clock, skew, partitions, transactions) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        let state = State {
            definition,
            created,
            clock,
            skew,
            is_frozen: false,
            partitions,
            transactions,
            early_ends,
            random,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn freeze(&self, is_frozen: bool) {
        self.0.lock().unwrap().is_frozen = is_frozen;
    }

    /// Commits transactions that share no row, at one time.
    pub fn commit(&self, transactions: Vec<Changes>) {
        let state = &mut *self.0.lock().unwrap();
        let at = state.tick();
        let alive = state.alive_at(at);
        for changes in transactions {
            let mut records = BTreeMap::<_, Changes>::new();
            for (shape, change) in changes {
                let mut hasher = DefaultHasher::new();
                change
                    .row
                    .view()
                    .pick(&shape.positions(&shape.primary_key).unwrap())
                    .hash(&mut hasher);
                let slot = hasher.finish() % SLOTS;
                let home = alive.iter().find(|&&it| state.partitions[it].slots.contains(&slot));
                let record = (shape.table.clone(), change.op as u8, *home.unwrap());
                records.entry(record).or_default().push((shape, change));
            }
            state.transactions += 1;
            let (transaction, count) = (format!("{:x}", state.transactions), records.len() as u64);
            for (((.., home), changes), sequence) in records.into_iter().zip(0..) {
                let transaction = transaction.clone();
                let record = DataRecord { at, transaction, sequence, records: count, changes };
                state.partitions[home].records.push(record);
            }
        }
    }

    /// Splits a partition, moves one, or merges two.
    pub fn churn(&self) {
        let state = &mut *self.0.lock().unwrap();
        let now = state.tick();
        let alive = state.alive_at(now);
        let at = state.random.usize(..alive.len());
        let Range { start, end } = state.partitions[alive[at]].slots;
        let (parents, bounds) = match alive.get(at + 1).filter(|_| state.random.bool()) {
            Some(&next) => (&alive[at..at + 2], vec![start, state.partitions[next].slots.end]),
            None if end - start > 1 => (&alive[at..=at], vec![start, start.midpoint(end), end]),
            None => (&alive[at..=at], vec![start, end]),
        };
        let children = Vec::from_iter(bounds.windows(2).map(|it| state.open(it[0]..it[1], now)));
        for &parent in parents {
            let parent = &mut state.partitions[parent];
            (parent.end, parent.children) = (Some(now), children.clone());
        }
    }

    /// Puts its clock forward.
    pub fn age(&self, time: Duration) {
        self.0.lock().unwrap().skew += time;
    }
}

#[async_trait]
impl ChangeStream for Partitions {
    fn name(&self) -> &str {
        "back"
    }

    async fn describe(&self) -> Result<Option<Definition>, TargetError> {
        Ok(self.0.lock().unwrap().definition.clone())
    }

    async fn create(&self, definition: &Definition) -> Result<(), TargetError> {
        let state = &mut *self.0.lock().unwrap();
        (state.definition, state.created) = (Some(definition.clone()), state.tick());
        state.partitions.clear();
        for slots in [0..SLOTS / 4, SLOTS / 4..SLOTS / 2, SLOTS / 2..SLOTS] {
            state.open(slots, state.created);
        }
        Ok(())
    }

    async fn remove(&self) -> Result<(), TargetError> {
        self.0.lock().unwrap().definition = None;
        Ok(())
    }

    async fn now(&self) -> Result<CommitTime, TargetError> {
        Ok(self.0.lock().unwrap().tick())
    }

    fn read(
        &self,
        token: Option<String>,
        from: CommitTime,
    ) -> BoxStream<'static, Result<Record, TargetError>> {
        let (state, token) = (self.0.clone(), token.map(|token| token.parse().unwrap()));
        let first = match state.lock().unwrap().admit(token, from) {
            Ok(first) => first,
            Err(error) => return stream::iter([Err(error)]).boxed(),
        };
        let some = stream::unfold(Some((first, Duration::ZERO)), move |cursor| {
            let state = state.clone();
            async move {
                let (next, pause) = cursor?;
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
                let state = &mut *state.lock().unwrap();
                if state.is_frozen {
                    return Some((stream::iter(Vec::new()), Some((next, HEARTBEAT))));
                }
                let (mut records, mut goes_on) = state.read(token, from, next);
                let odds = state.early_ends;
                let ends = |_: &Record| odds.is_some_and(|odds| state.random.u32(..odds) == 0);
                if let Some(last) = records.iter().position(ends) {
                    records.truncate(last);
                    goes_on = false;
                }
                let data = records.iter().filter(|it| matches!(it, Record::Data(_))).count();
                let pause = if data == 0 { HEARTBEAT } else { Duration::ZERO };
                Some((stream::iter(records), goes_on.then_some((next + data, pause))))
            }
        });
        some.flatten().map(Ok).boxed()
    }
}
