//! One keyless table: which of its logged changes its copy lacks, and the row that each is about.

use std::collections::VecDeque;
use std::sync::Arc;

use super::index::{self, Index};
use super::run::Entry;
use super::{At, SavedIndex, synthetic_key};
use crate::db::driver::{Committed, Driver, LiveError, Snapshot};
use crate::model::{Change, Fault, Op, Row, RowBuilder, Value};

/// The numbers of rows that the log inserts start here, beyond those of any copy.
pub const FIRST_LOGGED: u64 = 1 << 61;
/// So many entries stand in the checkpoint itself.
const SAVED_ENTRIES: usize = 256;
/// A copy keeps so many in memory.
const COPIED_ENTRIES: usize = 1 << 18;
/// The toggles of unfinished transactions are kept in memory, up to so many.
const MOST_UNFINISHED: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    /// Its copy has yet to begin, and will show all that the log has given by then.
    Planned,
    /// What its copy shows is not known yet.
    Opening,
    Reading,
    Read,
}

pub struct Numbered {
    pub phase: Phase,
    pub index: Index,
    /// The number of the next row that the log inserts.
    next: u64,
    /// What the copy shows, until the log has passed that.
    pub snapshot: Option<Snapshot>,
    /// The transactions that may yet be read again, oldest first.
    unfinished: VecDeque<Unfinished>,
    unfinished_toggles: usize,
    /// Changes that wait for the copy, in the log's order.
    held: VecDeque<Held>,
    pub held_weight: usize,
    /// The transaction of the newest change that was held, until all of those have finished.
    pub last_held: Option<At>,
    /// The newest slice with rows of the copy or changes that were held.
    pub last_slice: u64,
}

struct Unfinished {
    at: At,
    /// What [`Numbered::next`] was before it.
    next: u64,
    toggles: Vec<Entry>,
}

struct Held {
    change: Change,
    place: Arc<str>,
    /// What [`Numbered::next`] was before it.
    next: u64,
    /// Its transaction, if that is to be compared with the snapshot.
    committed: Option<Arc<Committed>>,
}

fn untold(cause: &str) -> Fault {
    LiveError::Failed(cause.into()).into()
}

fn is_in(driver: &dyn Driver, snapshot: &Snapshot, committed: &Committed) -> Result<bool, Fault> {
    let cause = "it changed at the very moment when its copy began";
    driver.is_in(snapshot, committed).ok_or_else(|| untold(cause))
}

impl Numbered {
    pub fn new(phase: Phase, index: Index, next: u64, snapshot: Option<Snapshot>) -> Self {
        Self {
            phase,
            index,
            next,
            snapshot,
            unfinished: VecDeque::new(),
            unfinished_toggles: 0,
            held: VecDeque::new(),
            held_weight: 0,
            last_held: None,
            last_slice: 0,
        }
    }

    /// Learns what the copy shows, and drops the held changes that it has.
    pub fn begin_reading(&mut self, driver: &dyn Driver, snapshot: Snapshot) -> Result<(), Fault> {
        self.held_weight = 0;
        for mut held in std::mem::take(&mut self.held) {
            let is_shown = held.committed.take().map(|it| is_in(driver, &snapshot, &it));
            if is_shown.transpose()? != Some(true) {
                self.held_weight += held.change.weight();
                self.held.push_back(held);
            }
        }
        (self.phase, self.snapshot) = (Phase::Reading, Some(snapshot));
        Ok(())
    }

    /// Takes rows of the copy, numbered from `first`.
    pub async fn add_copied(&mut self, rows: &[Row], first: u64) -> Result<(), Fault> {
        rows.iter().zip(first..).for_each(|(row, at)| self.index.toggle(index::entry(row, at)));
        if self.index.recent_count() > COPIED_ENTRIES + self.unfinished_toggles {
            self.index.store(toggles(&self.unfinished), 0).await?;
        }
        Ok(())
    }

    /// Takes changes of one transaction, and gives those that can go now, with their keys.
    pub async fn take(
        &mut self,
        driver: &dyn Driver,
        (at, committed): (At, Committed),
        place: &Arc<str>,
        changes: Vec<Change>,
    ) -> Result<Vec<Change>, Fault> {
        let is_shown = self.snapshot.as_ref().map(|it| is_in(driver, it, &committed));
        if self.phase == Phase::Planned || is_shown.transpose()? == Some(true) {
            return Ok(Vec::new());
        }
        let committed = (self.phase == Phase::Opening).then(|| Arc::new(committed));
        let (next_before, mut toggles, mut keyed) = (self.next, Vec::new(), Vec::new());
        for change in changes {
            let (next, is_insert) = (self.next, change.op == Op::Insert);
            self.next += u64::from(is_insert);
            let can_go = match self.phase {
                Phase::Read => is_insert || self.held.is_empty(),
                phase => is_insert && phase == Phase::Reading,
            };
            if can_go {
                keyed.push(self.key(change, next, &mut toggles).await?);
            } else {
                (self.held_weight, self.last_held) = (self.held_weight + change.weight(), Some(at));
                let (place, committed) = (place.clone(), committed.clone());
                self.held.push_back(Held { change, place, next, committed });
            }
        }
        self.unfinished_toggles += toggles.len();
        match self.unfinished.back_mut().filter(|last| last.at == at) {
            Some(last) => last.toggles.append(&mut toggles),
            None => self.unfinished.push_back(Unfinished { at, next: next_before, toggles }),
        }
        match self.unfinished_toggles > MOST_UNFINISHED {
            true => Err(untold("too many of its rows changed at once")),
            false => Ok(keyed),
        }
    }

    /// Whether held changes can go now.
    pub fn has_due(&self) -> bool {
        self.phase == Phase::Read && !self.held.is_empty()
    }

    /// The oldest held change with its key, and its place in the log.
    pub async fn release(&mut self) -> Result<Option<(Change, Arc<str>)>, Fault> {
        let Some(Held { change, place, next, .. }) = self.held.pop_front() else { return Ok(None) };
        self.held_weight -= change.weight();
        Ok(Some((self.key(change, next, &mut Vec::new()).await?, place)))
    }

    /// Gives a change its row's key, and makes it in the index. Rows from `next` on came after it.
    async fn key(
        &mut self,
        mut change: Change,
        next: u64,
        toggles: &mut Vec<Entry>,
    ) -> Result<Change, Fault> {
        let (old, new) = match (change.op, &change.before) {
            (Op::Insert, _) => (None, Some(&change.row)),
            (Op::Delete, _) => (Some(&change.row), None),
            (_, Some(before)) => (Some(before), Some(&change.row)),
            (_, None) => return Err(untold("the log lacks the old values of a row")),
        };
        let number = match old {
            Some(old) => self.index.find(old).await?.filter(|&number| number < next),
            None => Some(next),
        };
        let number = number.ok_or_else(|| untold("the log changes a row that the job lacks"))?;
        for entry in old.into_iter().chain(new).map(|row| index::entry(row, number)) {
            self.index.toggle(entry);
            toggles.push(entry);
        }
        let mut builder = RowBuilder::default();
        change.row = with_key(&change.row, number, &mut builder);
        change.before = change.before.map(|row| with_key(&row, number, &mut builder));
        Ok(change)
    }

    /// Undoes the transactions after `at`, which the log will give again.
    pub fn go_back(&mut self, at: At) -> Result<(), Fault> {
        if self.last_held > Some(at) {
            return Err(untold("the log was opened anew during its copy"));
        }
        while let Some(Unfinished { next, toggles, .. }) =
            self.unfinished.pop_back_if(|it| it.at > at)
        {
            (self.next, self.unfinished_toggles) = (next, self.unfinished_toggles - toggles.len());
            toggles.into_iter().for_each(|entry| self.index.toggle(entry));
        }
        Ok(())
    }

    /// Notes that the slices up to `slice` have finished, and with them the transactions up to `at`.
    pub fn finish(&mut self, slice: u64, at: At) {
        while let Some(finished) = self.unfinished.pop_front_if(|it| it.at <= at) {
            self.unfinished_toggles -= finished.toggles.len();
        }
        if self.held.is_empty() && self.last_slice <= slice {
            self.last_held.take_if(|last| *last <= at);
        }
    }

    /// The index as of the finished slices, up to `slice`, if it tells of all their rows.
    pub async fn save(&mut self, slice: u64) -> Result<Option<SavedIndex>, Fault> {
        if self.phase != Phase::Read || self.last_held.is_some() || self.last_slice > slice {
            return Ok(None);
        }
        let (runs, recent) = self.index.store(toggles(&self.unfinished), SAVED_ENTRIES).await?;
        Ok(Some(SavedIndex {
            format: super::FORMAT,
            next: self.unfinished.front().map_or(self.next, |first| first.next),
            snapshot: self.snapshot.clone(),
            runs,
            recent: hex::encode(recent.as_flattened()),
        }))
    }
}

fn toggles(unfinished: &VecDeque<Unfinished>) -> Vec<Entry> {
    unfinished.iter().flat_map(|it| &it.toggles).copied().collect()
}

pub fn with_key(row: &Row, number: u64, builder: &mut RowBuilder) -> Row {
    builder.extend(row.view());
    builder.push(Value::Int(synthetic_key(number) as i64));
    builder.finish()
}
