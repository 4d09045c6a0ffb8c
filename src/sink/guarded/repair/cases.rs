//! Follows each change that has an id to its one outcome. A split change counts as its worse half.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{RepairOutputs, Repaired, WaitingChange};
use crate::dead_letter::{Letter, Tally};
use crate::model::{Reason, Tag};
use crate::sink::guarded::attempt::Block;
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::exchange::IDS_A_WORKER;
use crate::sink::guarded::outcome::{Outcome, Resolution, Success};

/// An entry that waits.
pub struct Parked {
    pub entry: Entry,
    pub block: Arc<Block>,
}

impl Parked {
    pub fn reason(&self) -> Reason {
        self.block.refusal.reason
    }

    fn letter(&self) -> Letter {
        let mut letter = self.entry.letter(self.block.refusal.clone());
        letter.waiting_since = self.entry.waiting_since();
        letter
    }
}

#[derive(Default)]
struct Case {
    table: String,
    is_applied: bool,
    severe: Option<Box<Letter>>,
    /// The reason in its retry letter, once it has one.
    letter_reason: Option<Reason>,
}

#[derive(Default)]
pub struct Cases {
    open: HashMap<u64, Case>,
    touched: HashSet<u64>,
    released: Vec<u64>,
    last_id: u64,
}

impl Cases {
    /// Those of one holder. Its ids are half a range below the ones that it gives to key changes.
    pub fn new(worker: u64) -> Self {
        Self { last_id: worker * IDS_A_WORKER + IDS_A_WORKER / 2, ..Self::default() }
    }

    /// Notes a resolution, and gives the entry back if it waits.
    pub fn record(&mut self, Resolution { mut entry, outcome }: Resolution) -> Option<Parked> {
        let id = entry.follow(|| {
            self.last_id += 1;
            self.last_id
        });
        self.touched.insert(id);
        let case = self
            .open
            .entry(id)
            .or_insert_with(|| Case { table: entry.source_table().into(), ..Case::default() });
        match outcome {
            Outcome::Applied => case.is_applied = true,
            Outcome::Superseded => {}
            Outcome::Severe(refusal) => {
                case.severe = Some(Box::new(entry.letter(refusal).moved_to(Tag::Severe)))
            }
            Outcome::Blocked(block) => {
                entry.start_waiting();
                return Some(Parked { entry, block });
            }
        }
        None
    }

    /// Ends the case of a waiting change, which its letter alone then stands for. The letter holds
    /// both halves of a split change, so the second gives none.
    pub fn spill(&mut self, parked: &Parked) -> Option<Letter> {
        let id = parked.entry.id()?;
        let case = self.open.remove(&id)?;
        self.touched.remove(&id);
        self.released.extend(case.letter_reason.map(|_| id));
        Some(parked.letter())
    }

    pub fn is_open(&self, parked: &Parked) -> bool {
        parked.entry.id().is_some_and(|id| self.open.contains_key(&id))
    }

    /// Gives the outcomes and letters of the cases that changed since the last call.
    pub fn close_epoch(&mut self, waiting: &[Parked], out: &mut RepairOutputs) -> Repaired {
        let mut repaired =
            Repaired { released: std::mem::take(&mut self.released), ..Repaired::default() };
        if self.touched.is_empty() {
            return repaired;
        }
        for parked in waiting {
            let Some(id) = parked.entry.id().filter(|id| self.touched.remove(id)) else {
                continue;
            };
            let Some(case) =
                self.open.get_mut(&id).filter(|case| case.letter_reason != Some(parked.reason()))
            else {
                continue;
            };
            repaired.released.extend(case.letter_reason.replace(parked.reason()).map(|_| id));
            let (shape, row) =
                (parked.entry.header().shape.clone(), parked.entry.change().row.clone());
            repaired.held.push(WaitingChange { id, letter: parked.letter(), shape, row });
        }
        // What is left has no half that waits.
        let mut tally = Tally::default();
        for (id, case) in self.touched.drain().filter_map(|id| self.open.remove_entry(&id)) {
            repaired.released.extend(case.letter_reason.map(|_| id));
            match case.severe {
                Some(letter) => out.severe.emit(*letter),
                None if case.is_applied => tally.table(&case.table).applied += 1,
                None => tally.table(&case.table).superseded += 1,
            }
        }
        out.success.emit(Success { tally, ..Success::default() });
        repaired
    }
}
