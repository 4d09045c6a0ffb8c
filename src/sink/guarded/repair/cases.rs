//! Follows each change that has a ticket to its one outcome. A split change counts as its worse half.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Hold, RepairOutputs, Repaired};
use crate::dead_letter::{Letter, Tally};
use crate::model::{Reason, Tag};
use crate::sink::guarded::attempt::Block;
use crate::sink::guarded::committer::{Outcome, Resolution, Success};
use crate::sink::guarded::entry::Entry;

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
    lettered: Option<Reason>,
}

#[derive(Default)]
pub struct Cases {
    open: HashMap<u64, Case>,
    touched: HashSet<u64>,
    released: Vec<u64>,
    last_ticket: u64,
}

impl Cases {
    /// Notes a verdict, and gives the entry back if it waits.
    pub fn record(&mut self, Resolution { mut entry, outcome }: Resolution) -> Option<Parked> {
        let ticket = *entry.ticket.get_or_insert_with(|| {
            self.last_ticket += 1;
            self.last_ticket
        });
        self.touched.insert(ticket);
        let case = self
            .open
            .entry(ticket)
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
        let ticket = parked.entry.ticket?;
        let case = self.open.remove(&ticket)?;
        self.touched.remove(&ticket);
        self.released.extend(case.lettered.map(|_| ticket));
        Some(parked.letter())
    }

    pub fn is_open(&self, parked: &Parked) -> bool {
        parked.entry.ticket.is_some_and(|ticket| self.open.contains_key(&ticket))
    }

    /// Gives the outcomes and letters of the cases that changed since the last call.
    pub fn close_epoch(&mut self, waiting: &[Parked], out: &mut RepairOutputs) -> Repaired {
        let mut repaired =
            Repaired { released: std::mem::take(&mut self.released), ..Repaired::default() };
        if self.touched.is_empty() {
            return repaired;
        }
        for parked in waiting {
            let Some(ticket) = parked.entry.ticket.filter(|ticket| self.touched.remove(ticket))
            else {
                continue;
            };
            let Some(case) =
                self.open.get_mut(&ticket).filter(|case| case.lettered != Some(parked.reason()))
            else {
                continue;
            };
            repaired.released.extend(case.lettered.replace(parked.reason()).map(|_| ticket));
            let (shape, row) =
                (parked.entry.header().shape.clone(), parked.entry.change().row.clone());
            repaired.held.push(Hold { ticket, letter: parked.letter(), shape, row });
        }
        // What is left has no half that waits.
        let mut tally = Tally::default();
        for (ticket, case) in
            self.touched.drain().filter_map(|ticket| self.open.remove_entry(&ticket))
        {
            repaired.released.extend(case.lettered.map(|_| ticket));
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
