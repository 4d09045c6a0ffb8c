//! Gathers the source's slices until files are due, and moves `metadata`.
//!
//! A consumer applies the deletes of a commit timestamp first, so each timestamp must have its net
//! change, made from all of its rows in one epoch. A huge transaction is cut into pieces with a
//! timestamp each. The cuts depend only on its rows, and so are the same on replay.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use async_trait::async_trait;

use super::clock::{self, tick};
use super::{StorageError, StorageSink};
use crate::beam::lock;
use crate::model::{Batch, Change, Fault, LogPoint, Position, Row, Version};
use crate::sink::Batching;
use crate::source::{Feedback, LogReach, Progress, Slice, Work};

/// A logged change's `row` gets its piece's tick above these bits.
pub const ROW_BITS: u32 = 40;
/// A piece ends once it has this many bytes, counting [`ROW_BYTES`] beside each row's own.
const PIECE_BYTES: usize = 16 << 20;
const ROW_BYTES: usize = 256;

/// The piece that the log's next row belongs to, if it is of the same transaction.
#[derive(Clone, Copy, Default)]
struct Piece {
    lineage: u32,
    transaction: u64,
    tick: u64,
    bytes: usize,
}

#[derive(Clone, Default)]
pub struct SharedPiece(Arc<Mutex<Piece>>);

impl SharedPiece {
    /// The tick of the transaction's next row.
    pub fn next_tick(&self, lineage: u32, transaction: u64) -> u64 {
        let mut piece = *lock(&self.0);
        piece.enter(lineage, transaction);
        piece.tick
    }
}

impl Piece {
    fn enter(&mut self, lineage: u32, transaction: u64) {
        if (self.lineage, self.transaction) != (lineage, transaction) {
            *self = Self { lineage, transaction, tick: tick::FIRST_PIECE, bytes: 0 };
        }
    }

    fn close(&mut self) {
        if self.bytes > 0 {
            (self.tick, self.bytes) = (self.tick + 2, 0);
        }
    }

    fn holds(&self, change: &Change) -> bool {
        logged(&change.version).is_some_and(|(lineage, transaction, row)| {
            (lineage, transaction, row >> ROW_BITS) == (self.lineage, self.transaction, self.tick)
        })
    }
}

fn logged(version: &Version) -> Option<(u32, u64, u64)> {
    match version.position {
        Position::Log(LogPoint::Logged { transaction, row }) => {
            Some((version.lineage, transaction, row))
        }
        _ => None,
    }
}

/// A slice that was given out.
struct Flight {
    /// Which of the source's slices had fetches in it, counted from 0.
    fetched_for: Option<u64>,
    /// How many of the source's slices it is told are finished with it.
    through: u64,
    /// It left no rows behind, so the source's position may be saved after it.
    is_clean: bool,
    checkpoint: Option<u64>,
}

pub struct Gather {
    sink: StorageSink,
    lineage: Option<u32>,
    /// The newest transaction when that lineage began.
    first_transaction: u64,
    has_old_lineages: bool,

    held: Vec<Batch>,
    held_weight: usize,
    held_since: Instant,
    flights: VecDeque<Flight>,
    /// The notes for each of the source's unfinished slices, and how many came before those.
    notes: VecDeque<Vec<Vec<u8>>>,
    finished: u64,
    /// How many of the source's slices it may be told are finished.
    landed: u64,
    is_at_boundary: bool,
    is_broken: bool,

    /// Three values for `metadata`: as of the finished slices, as of the last position, and as
    /// stored.
    reached: Option<u64>,
    positioned: Option<u64>,
    written: Option<u64>,
}

impl Gather {
    pub fn new(sink: StorageSink) -> Self {
        Self {
            sink,
            lineage: None,
            first_transaction: 0,
            has_old_lineages: false,
            held: Vec::new(),
            held_weight: 0,
            held_since: Instant::now(),
            flights: VecDeque::new(),
            notes: VecDeque::new(),
            finished: 0,
            landed: 0,
            is_at_boundary: true,
            is_broken: false,
            reached: None,
            positioned: None,
            written: None,
        }
    }

    /// Gives each logged change the tick of its piece.
    fn stamp(&self, batches: &mut [Batch], continues: bool) -> Result<(), Fault> {
        let changes = batches.iter_mut().flat_map(|batch| &mut batch.changes);
        let mut changes: Vec<_> =
            changes.filter_map(|change| Some((logged(&change.version)?, change))).collect();
        changes.sort_by_key(|(place, _)| *place);
        let mut piece = lock(&self.sink.piece.0);
        for ((lineage, transaction, row), change) in changes {
            piece.enter(lineage, transaction);
            if piece.tick >= tick::SCHEMA {
                let cause = "a transaction is larger than 31 GiB";
                return Err(StorageError::OutOfTimestamps(cause).into());
            }
            change.version = Version::logged(lineage, transaction, piece.tick << ROW_BITS | row);
            piece.bytes +=
                ROW_BYTES + change.row.size() + change.before.as_ref().map_or(0, Row::size);
            if piece.bytes >= PIECE_BYTES {
                piece.close();
            }
        }
        if !continues {
            piece.close();
        }
        Ok(())
    }

    /// Takes all that is held but the rows of a piece that is still open.
    fn release(&mut self) -> Vec<Work> {
        let (piece, mut work) = (*lock(&self.sink.piece.0), Vec::new());
        for mut batch in std::mem::take(&mut self.held) {
            let open: Vec<_> = batch.changes.extract_if(.., |change| piece.holds(change)).collect();
            if !open.is_empty() {
                let (shape, place) = (batch.shape.clone(), batch.place.clone());
                self.held.push(Batch { shape, place, changes: open.into() });
            }
            work.extend((!batch.changes.is_empty()).then_some(Work::Changes(batch)));
        }
        self.held_weight =
            self.held.iter().flat_map(|batch| &batch.changes).map(Change::weight).sum();
        work
    }

    /// Records where a new lineage starts. That happens before any of its rows is written, since
    /// the source gives none until a checkpoint has saved the lineage.
    async fn follow_lineage(&mut self, log: LogReach) -> Result<(), Fault> {
        if log.lineage > 0 && self.lineage != Some(log.lineage) {
            let (lineages, is_new) = (&self.sink.lineages, self.lineage.is_some());
            self.first_transaction = lineages.record(log.lineage, log.transaction, is_new).await?;
            self.has_old_lineages = true;
            self.written = self.sink.archive.checkpoint().await?;
            if self.written.is_none() {
                self.advance(Some(clock::commit_ts(log.lineage, 0, tick::FLOOR)? - 1)).await?;
            }
        }
        self.lineage = Some(log.lineage);
        if log.transaction < self.first_transaction {
            return Err(StorageError::Rewound(self.sink.archive.store.location("")).into());
        }
        Ok(())
    }

    /// Moves `metadata`, but never back.
    async fn advance(&mut self, checkpoint: Option<u64>) -> Result<(), Fault> {
        if let Some(checkpoint) = checkpoint.filter(|_| checkpoint > self.written) {
            self.sink.archive.set_checkpoint(checkpoint).await?;
            self.written = Some(checkpoint);
        }
        Ok(())
    }

    /// The source gives only so many unfinished slices, and a piece may need more. So it hears that
    /// they are finished while rows of theirs are still held, and its position is not saved then.
    fn land(&mut self, flight: Flight) {
        (self.landed, self.is_at_boundary) = (flight.through, flight.is_clean);
        self.reached = self.reached.max(flight.checkpoint);
    }
}

/// The commit timestamp below which a slice and those before it have everything.
fn checkpoint(slice: &Slice, log: LogReach) -> Result<Option<u64>, Fault> {
    let is_whole = (slice.settled || slice.caught_up) && !log.continues;
    let next = log.rereading.unwrap_or(log.transaction + u64::from(is_whole));
    let next = clock::commit_ts(log.lineage, next, tick::FLOOR)?;
    Ok((log.lineage > 0).then_some(next))
}

#[async_trait]
impl Batching for Gather {
    async fn regroup(&mut self, mut slice: Slice, weight: usize) -> Result<Slice, Fault> {
        let log =
            slice.log.ok_or(StorageError::Setting("a storage target needs one live source"))?;
        // The source has moved past this slice, so if it is given up no position may be saved,
        // and no later slice may follow it.
        if std::mem::replace(&mut self.is_broken, true) {
            return Err(StorageError::Interrupted.into());
        }
        self.follow_lineage(log).await?;
        let (checkpoint, mut batches) = (checkpoint(&slice, log)?, Vec::new());
        if !slice.work.is_empty() {
            self.notes.push_back(Vec::new());
        }
        for work in std::mem::take(&mut slice.work) {
            match work {
                Work::Changes(batch) => batches.push(batch),
                other => slice.work.push(other),
            }
        }
        self.stamp(&mut batches, log.continues)?;
        self.is_broken = false;
        if self.held.is_empty() {
            self.held_since = Instant::now();
        }
        let own = batches.iter().flat_map(|batch| &batch.changes).map(Change::weight).sum();
        (slice.weight, self.held_weight) =
            (slice.weight.saturating_sub(own), self.held_weight + own);
        self.held.append(&mut batches);

        let taken = self.finished + self.notes.len() as u64;
        let fetched_for = (!slice.work.is_empty()).then(|| taken - 1);
        let is_late =
            self.held_since.elapsed() >= Duration::from_millis(self.sink.archive.settings.flush_ms);
        if fetched_for.is_some() || is_late || self.held_weight >= weight {
            let before = self.held_weight;
            slice.work.extend(self.release());
            slice.weight += before.saturating_sub(self.held_weight);
        }
        let is_clean = self.held.is_empty();
        let checkpoint = checkpoint.filter(|_| is_clean);
        let flight = Flight { fetched_for, through: taken, is_clean, checkpoint };
        match self.flights.back_mut() {
            _ if !slice.work.is_empty() => self.flights.push_back(flight),
            Some(last) => last.checkpoint = last.checkpoint.max(checkpoint),
            None if is_clean || log.continues => self.land(flight),
            None => {}
        }
        slice.caught_up &= is_clean && slice.work.is_empty();
        Ok(slice)
    }

    fn finished(&mut self, notes: Vec<Vec<u8>>) {
        let Some(flight) = self.flights.pop_front() else { return };
        let place = flight.fetched_for.map(|number| (number - self.finished) as usize);
        if let Some(own) = place.and_then(|place| self.notes.get_mut(place)) {
            *own = notes;
        }
        self.land(flight);
    }

    fn feedback(&mut self) -> Option<Feedback> {
        (self.finished < self.landed).then(|| {
            self.finished += 1;
            Feedback::Finished(self.notes.pop_front().unwrap_or_default())
        })
    }

    fn at_boundary(&self) -> bool {
        self.is_at_boundary && !self.is_broken
    }

    fn before_save(&mut self, source: &Progress) {
        // Copied rows are older than all that is logged meanwhile, so `metadata` waits for them.
        self.positioned = self.reached.filter(|_| source.copying.is_empty());
    }

    async fn saved(&mut self) -> Result<(), Fault> {
        let Some(lineage @ 1..) = self.lineage else { return Ok(()) };
        self.advance(self.positioned).await?;
        if self.positioned.is_some() && std::mem::take(&mut self.has_old_lineages) {
            self.sink.lineages.forget_before(lineage).await?;
        }
        Ok(())
    }
}
