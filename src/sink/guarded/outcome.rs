//! What became of each entry of a commit.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::attempt::{Attempted, Block, Decision};
use super::collapse::{KeyChanges, Run};
use super::entry::Entry;
use super::plan::Commit;
use crate::dead_letter::Tally;
use crate::model::{Feed, Reason, Refusal, Tag, Timestamp, WriteHeader};
use crate::schema::shadow::Held;

/// The changes that one transaction applied, or found superseded.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Success {
    pub tally: Tally,
    /// The commit's time and how long its transaction took, if it wrote anything.
    pub commit: Option<(Timestamp, Duration)>,
    /// The rows that it wrote.
    pub rows: u64,
    /// The target's tables that it was about.
    pub tables: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Applied,
    Superseded,
    Blocked(Arc<Block>),
    Severe(Refusal),
}

/// What became of an entry that cannot just be counted: it did not succeed, or it has an id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resolution {
    pub entry: Entry,
    pub outcome: Outcome,
}

impl Resolution {
    pub fn new(entry: Entry, outcome: Outcome) -> Self {
        Self { entry: entry.detached(), outcome }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Committed {
    pub successes: Vec<Success>,
    pub resolutions: Vec<Resolution>,
}

/// Counts entries, a table at a time.
#[derive(Default)]
struct Counter<'a> {
    tally: Tally,
    table: &'a str,
    applied: u64,
    superseded: u64,
}

impl<'a> Counter<'a> {
    #[inline]
    fn count(&mut self, entry: &'a Entry, is_applied: bool) {
        let table = entry.source_table();
        if !std::ptr::eq(table, self.table) && table != self.table {
            self.flush();
        }
        self.table = table;
        *(if is_applied { &mut self.applied } else { &mut self.superseded }) += 1;
    }

    fn flush(&mut self) {
        if self.applied + self.superseded > 0 {
            let counts = self.tally.table(self.table);
            counts.applied += std::mem::take(&mut self.applied);
            counts.superseded += std::mem::take(&mut self.superseded);
        }
    }
}

impl Committed {
    pub(super) fn record(&mut self, commit: &Commit, attempted: Attempted, took: Duration) {
        let (mut counter, mut rows) = (Counter::default(), 0);
        let tables = commit.runs.iter().map(|run| run.table.clone()).collect();
        let keys = commit.runs.iter().flat_map(|run| &run.keys);
        for (KeyChanges { newest, older }, decision) in keys.zip(attempted.decisions) {
            rows += u64::from(matches!(decision, Decision::Applied));
            let mut conclude = |entry, outcome: &Outcome| match outcome {
                Outcome::Applied | Outcome::Superseded if Entry::id(entry).is_none() => {
                    counter.count(entry, matches!(outcome, Outcome::Applied));
                }
                _ => self.resolutions.push(Resolution::new(entry.clone(), outcome.clone())),
            };
            let (outcome, held) = match decision {
                Decision::Applied => (Outcome::Applied, None),
                Decision::Superseded => (Outcome::Superseded, None),
                Decision::Blocked { block, held } => (Outcome::Blocked(block.into()), Some(held)),
                Decision::Refused(refusal) => (Outcome::Severe(*refusal), Some(Box::default())),
            };
            let behind = behind_delete(&outcome, newest, older);
            for entry in older {
                let follows = held.as_ref().is_some_and(|held| still_matters(entry, held));
                let own = behind.as_ref().filter(|_| !entry.is_delete()).unwrap_or(&outcome);
                conclude(entry, if follows { own } else { &Outcome::Superseded });
            }
            conclude(newest, behind.as_ref().unwrap_or(&outcome));
        }
        counter.flush();
        let commit = attempted.committed_at.map(|at| (at, took));
        let tally = Tally { commits: commit.is_some().into(), ..counter.tally };
        self.successes.push(Success { tally, commit, rows, tables });
    }

    /// So many rows of a [`Bulk`](super::bulk::Bulk) were applied.
    pub(super) fn record_inserts(
        &mut self,
        header: &WriteHeader,
        rows: u64,
        commit: (Timestamp, Duration),
    ) {
        let mut tally = Tally { commits: 1, ..Tally::default() };
        tally.table(&header.shape.table).applied = rows;
        let tables = vec![header.layout.table.clone()];
        self.successes.push(Success { tally, commit: Some(commit), rows, tables });
    }

    /// Concludes a key that the target refuses alone. If its newest change is severe, the next
    /// newest takes its place, and is given back to be committed.
    pub(super) fn refuse(&mut self, mut commit: Commit, refusal: Refusal) -> Option<Commit> {
        let run: &mut Run = commit.runs.first_mut()?;
        let changes = run.keys.pop()?;
        if refusal.reason.tag() == Tag::Retry {
            let outcome = Outcome::Blocked(Arc::new(Block { refusal, wants: Vec::new() }));
            self.resolutions.extend(
                changes.into_entries().map(|entry| Resolution::new(entry, outcome.clone())),
            );
            return None;
        }
        self.resolutions.push(Resolution::new(changes.newest, Outcome::Severe(refusal)));
        run.keys.push(KeyChanges::of(changes.older)?);
        Some(commit)
    }
}

/// The outcome of the upserts of a row that was inserted again while its delete waits. They get a
/// reason of their own, so that discarding such deletes by reason keeps the rows' new values.
#[inline]
fn behind_delete(outcome: &Outcome, newest: &Entry, older: &[Entry]) -> Option<Outcome> {
    let Outcome::Blocked(block) = outcome else { return None };
    let is_behind = block.refusal.reason == Reason::CascadeWaits
        && newest.header().shape.feed == Feed::Datastream
        && !newest.is_delete()
        && older.iter().any(Entry::is_delete);
    is_behind.then(|| {
        let message =
            format!("keep this letter, which follows its row's delete: {}", block.refusal.message);
        let refusal = Refusal::new(Reason::OrderWaits, message);
        Outcome::Blocked(Arc::new(Block { refusal, wants: block.wants.clone() }))
    })
}

/// Even a superseded delete may have children to remove.
fn still_matters(entry: &Entry, held: &Held) -> bool {
    entry.is_delete()
        || held.version.as_ref().is_none_or(|held| entry.version().compare(held).is_ge())
}
