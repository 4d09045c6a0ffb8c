//! Counts of records and their outcomes, by the source's table.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Letter;
use crate::model::{Change, Reason, Shape, Tag};

/// The records of one table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub read: u64,
    pub applied: u64,
    pub superseded: u64,
    pub letters: BTreeMap<Tag, BTreeMap<Reason, u64>>,
}

impl Counts {
    pub fn letters(&self, tag: Tag) -> u64 {
        self.letters.get(&tag).map_or(0, |reasons| reasons.values().sum())
    }

    /// Each tag and reason that has letters, with their number.
    pub fn groups(&self) -> impl Iterator<Item = (Tag, Reason, u64)> {
        self.letters.iter().flat_map(|(&tag, reasons)| {
            reasons.iter().map(move |(&reason, &count)| (tag, reason, count))
        })
    }

    /// The records that have an outcome. It equals `read` whenever nothing is in flight.
    pub fn accounted(&self) -> u64 {
        self.applied + self.superseded + self.groups().map(|(_, _, count)| count).sum::<u64>()
    }

    fn add(&mut self, other: &Self) {
        self.read += other.read;
        self.applied += other.applied;
        self.superseded += other.superseded;
        other.groups().for_each(|(tag, reason, count)| *self.group(tag, reason) += count);
    }

    fn group(&mut self, tag: Tag, reason: Reason) -> &mut u64 {
        self.letters.entry(tag).or_default().entry(reason).or_default()
    }
}

/// The counts of a commit, an epoch or a whole job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub tables: BTreeMap<String, Counts>,
    pub commits: u64,
}

impl Tally {
    pub fn table(&mut self, table: &str) -> &mut Counts {
        self.tables.entry(table.to_owned()).or_default()
    }

    /// The table that a change counts under: the one that it was read from.
    pub fn table_of<'a>(shape: &'a Shape, change: &'a Change) -> &'a str {
        change.original.as_ref().map_or(&shape.table, |original| &original.shape.table)
    }

    pub fn add(&mut self, other: &Self) {
        other.tables.iter().for_each(|(table, counts)| self.table(table).add(counts));
        self.commits += other.commits;
    }

    pub fn add_letter(&mut self, letter: &Letter) {
        *self.table(&letter.table).group(letter.tag, letter.refusal.reason) += 1;
    }

    /// Takes away the letters that `gone` counts. One that was never counted, because a person put
    /// or edited it there, counts as read instead, so that the sum still holds.
    pub fn remove_letters(&mut self, gone: &Self) {
        for (table, gone) in &gone.tables {
            let counts = self.table(table);
            for (tag, reason, count) in gone.groups() {
                let held = counts.group(tag, reason);
                let unknown = count.saturating_sub(*held);
                *held -= count - unknown;
                counts.read += unknown;
            }
            counts.letters.values_mut().for_each(|reasons| reasons.retain(|_, count| *count > 0));
            counts.letters.retain(|_, reasons| !reasons.is_empty());
        }
    }

    /// Counts every letter of these tags as discarded, and says how many there were.
    pub fn discard_all(&mut self, tags: &[Tag]) -> u64 {
        let discard = |counts: &mut Counts| {
            let removed = tags.iter().filter_map(|tag| counts.letters.remove(tag));
            let letters: u64 = removed.flat_map(BTreeMap::into_values).sum();
            if letters > 0 {
                *counts.group(Tag::Skipped, Reason::Discarded) += letters;
            }
            letters
        };
        self.tables.values_mut().map(discard).sum()
    }

    pub fn total(&self) -> Counts {
        let mut total = Counts::default();
        self.tables.values().for_each(|counts| total.add(counts));
        total
    }
}

impl<'a> FromIterator<&'a Letter> for Tally {
    fn from_iter<I: IntoIterator<Item = &'a Letter>>(letters: I) -> Self {
        let mut tally = Self::default();
        letters.into_iter().for_each(|letter| tally.add_letter(letter));
        tally
    }
}
