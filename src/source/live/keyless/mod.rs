//! Gives the logged changes of tables without a key the keys of their rows.
//!
//! A row's key in the target is made from a number. The copy counts its rows, and the log's inserts
//! are counted apart. An update or a delete is of the lowest-numbered row that has its old values,
//! which an [`Index`] in the job's state finds. From there on it is a change like any other.
//!
//! - **Each change counts once.** The copy is one snapshot, and the driver tells of each transaction
//!   whether that shows it. Those that it shows are dropped. Updates and deletes are held until the
//!   last row of the copy is in the index.
//! - **A replay gives the same keys.** A checkpoint has the index as it was at its own place in the
//!   log, and keys follow from those two alone. So a change that comes again has its old key and
//!   version, and the guard or the position row drops it.
//! - **Doubt is a new copy.** If a change cannot be given a key, or rows change unlogged, the index
//!   is given up. A table without one is copied again at its next change, which makes a new one.

mod index;
mod run;
mod table;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::index::{Index, entry};
use self::run::Run;
pub use self::table::with_key;
use self::table::{FIRST_LOGGED, Numbered, Phase};
use super::accepted::AcceptedSchema;
use super::database::Database;
use super::position::Mark;
use super::scanner::Scanner;
use crate::db::driver::{LiveError, Snapshot, Table};
use crate::model::{Change, Fault, Row, Value};
use crate::source::Draft;

const FORMAT: u32 = 1;

/// A transaction, by its lineage and its number.
type At = (u32, u64);

/// What a checkpoint keeps of a table's index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedIndex {
    format: u32,
    next: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    snapshot: Option<Snapshot>,
    runs: Vec<Run>,
    /// Entries, in hex.
    recent: String,
}

/// The keyless tables of one shard that have an index.
#[derive(Default)]
pub struct Keyless {
    tables: BTreeMap<String, Numbered>,
    /// Tables that have lost changes with their index, and must be copied again.
    pub stale: BTreeSet<String>,
    /// Objects that the next position makes needless.
    pub spent: Vec<String>,
}

/// The synthetic key of the `number`th row. Its bits are reversed, so that writes spread over
/// Spanner's servers; doing it twice gives the number back.
pub fn synthetic_key(number: u64) -> u64 {
    number.reverse_bits() >> 1
}

/// Whether the log inserted this row of a keyless table, which ends in its key.
pub fn is_logged(row: &Row) -> bool {
    matches!(row.iter().last(), Some(Value::Int(key)) if synthetic_key(key as u64) >= FIRST_LOGGED)
}

fn folder(db: &Database) -> String {
    format!("keyless/shard{}/", hex::encode(db.settings.shard.as_deref().unwrap_or_default()))
}

fn index(db: &Database, runs: Vec<Run>, recent: BTreeSet<run::Entry>) -> Index {
    let prefix = format!("{}{}-", folder(db), db.context.generation);
    Index::new(db.context.state.clone(), prefix, runs, recent)
}

impl Keyless {
    /// Takes up the saved indexes. What else earlier runs have left is spent.
    pub async fn resume(db: &Database, saved: BTreeMap<String, SavedIndex>) -> Result<Self, Fault> {
        let (mut keyless, mut used) = (Self::default(), HashSet::new());
        for (table, SavedIndex { format, next, snapshot, runs, recent }) in saved {
            let Some(recent) = hex::decode(recent).ok().filter(|_| format == FORMAT) else {
                continue;
            };
            used.extend(runs.iter().flat_map(Run::objects));
            let index = index(db, runs, recent.as_chunks().0.iter().copied().collect());
            keyless.tables.insert(table, Numbered::new(Phase::Read, index, next, snapshot));
        }
        if db.catalog.tables.iter().any(|table| table.key.is_empty()) {
            let folder = folder(db);
            // A later generation's belong to a run that has replaced this one.
            let is_earlier = |name: &String| {
                let generation = name.trim_start_matches(&folder).split('-').next();
                generation
                    .and_then(|it| it.parse().ok())
                    .is_some_and(|it: u64| it < db.context.generation)
            };
            let names = db.context.state.list(&folder).await?.into_iter().map(|it| it.name);
            keyless.spent.extend(names.filter(|name| is_earlier(name) && !used.contains(name)));
        }
        Ok(keyless)
    }

    /// Starts a new index for a table that is about to be copied.
    pub fn plan(&mut self, db: &Database, table: &str) {
        self.forget(table);
        self.stale.remove(table);
        let index = index(db, Vec::new(), BTreeSet::new());
        self.tables.insert(table.into(), Numbered::new(Phase::Planned, index, FIRST_LOGGED, None));
    }

    /// The table's copy will show the transactions that have begun, and may lack any later one.
    pub fn open(&mut self, db: &Database, table: &Table) {
        // Only a target that keeps each key's newest version takes changes out of order.
        let key = db.context.target.key_sources(&Arc::new(table.shape()));
        let is_fit =
            db.driver.logs(table) && key.is_some_and(|it| it.contains(&table.columns.len()));
        match self.tables.get_mut(&table.name) {
            Some(numbered) if is_fit && numbered.phase == Phase::Planned => {
                numbered.phase = Phase::Opening;
            }
            _ => self.forget(&table.name),
        }
    }

    pub fn has(&self, table: &str) -> bool {
        self.tables.contains_key(table)
    }

    /// Learns what the table's copy shows; `None` if the driver cannot tell.
    pub fn begin_reading(&mut self, db: &Database, table: &str, snapshot: Option<Snapshot>) {
        let Some((numbered, snapshot)) = self.tables.get_mut(table).zip(snapshot) else {
            return self.forget(table);
        };
        let result = numbered.begin_reading(&*db.driver, snapshot);
        self.check(db, table, result);
    }

    /// Takes rows of the table's copy, numbered from `first`.
    pub async fn add_copied(&mut self, db: &Database, table: &str, rows: &[Row], first: u64) {
        let Some(numbered) = self.tables.get_mut(table) else { return };
        let result = numbered.add_copied(rows, first).await;
        self.check(db, table, result);
    }

    /// The last rows of the table's copy are in that slice.
    pub fn end_reading(&mut self, table: &str, slice: u64) {
        if let Some(numbered) = self.tables.get_mut(table) {
            (numbered.phase, numbered.last_slice) = (Phase::Read, slice);
        }
    }

    /// Takes whole rows of the transaction under way, and gives those that can go now, with their
    /// keys. After `None` the table must be copied again.
    pub async fn take(
        &mut self,
        db: &Database,
        scanner: &Scanner,
        (table, place): (&str, &Arc<str>),
        changes: Vec<Change>,
    ) -> Option<Vec<Change>> {
        let (numbered, (number, committed)) = (self.tables.get_mut(table)?, scanner.committed()?);
        let transaction = ((scanner.mark.lineage, number), committed);
        let mut result = numbered.take(&*db.driver, transaction, place, changes).await;
        if numbered.held_weight > db.context.budget / 4 {
            let cause = "the changes that wait for its copy take a quarter of `run.memory_mib`";
            result = Err(LiveError::Failed(cause.into()).into());
        }
        self.check(db, table, result)
    }

    /// Whether changes that were held can go now.
    pub fn has_due(&self) -> bool {
        self.tables.values().any(Numbered::has_due)
    }

    /// Adds those to the draft, while it has room.
    pub async fn release(&mut self, db: &Database, accepted: &AcceptedSchema, draft: &mut Draft) {
        let mut failures = Vec::new();
        for (table, numbered) in &mut self.tables {
            let Some(known) = accepted.get(table) else { continue };
            while numbered.has_due() && draft.has_room() {
                match numbered.release().await {
                    Ok(None) => {}
                    Ok(Some((change, place))) => {
                        draft.add(&known.shape, &place, [change]);
                        numbered.last_slice = draft.number;
                    }
                    Err(fault) => {
                        failures.push((table.clone(), fault));
                        break;
                    }
                }
            }
        }
        self.give_up(db, failures);
    }

    /// Undoes what followed `mark`, which the log will give again.
    pub fn go_back(&mut self, db: &Database, mark: &Mark) {
        let failure = |(table, numbered): (&String, &mut Numbered)| {
            let fault = numbered.go_back((mark.lineage, mark.transaction)).err()?;
            Some((table.clone(), fault))
        };
        let failures = self.tables.iter_mut().filter_map(failure).collect();
        self.give_up(db, failures);
    }

    /// Notes that the slices up to `slice` have finished, and end at `mark`.
    pub fn finish(&mut self, db: &Database, slice: u64, mark: &Mark) {
        for numbered in self.tables.values_mut() {
            numbered.finish(slice, (mark.lineage, mark.transaction));
            numbered.snapshot.take_if(|it| db.driver.reaches(&mark.position, &it.end));
        }
    }

    /// Keeps the indexes' runs few.
    pub async fn merge(&mut self, db: &Database) {
        let mut failures = Vec::new();
        for (table, numbered) in &mut self.tables {
            match numbered.index.merge().await {
                Ok(replaced) => self.spent.extend(replaced.iter().flat_map(Run::objects)),
                Err(fault) => failures.push((table.clone(), fault)),
            }
        }
        self.give_up(db, failures);
    }

    pub fn is_merging(&self) -> bool {
        self.tables.values().any(|numbered| numbered.index.is_merging())
    }

    /// The indexes as of the finished slices, up to `slice`.
    pub async fn save(&mut self, slice: u64) -> Result<BTreeMap<String, SavedIndex>, Fault> {
        let mut saved = BTreeMap::new();
        for (table, numbered) in &mut self.tables {
            saved.extend(numbered.save(slice).await?.map(|index| (table.clone(), index)));
        }
        Ok(saved)
    }

    /// The tables that lack changes which the log has given. After a kill they are copied again.
    pub fn behind(&self) -> impl Iterator<Item = &String> {
        let holding = self.tables.iter().filter(|(_, numbered)| numbered.last_held.is_some());
        holding.map(|(table, _)| table).chain(&self.stale)
    }

    /// Gives up the table's index, if it has one.
    pub fn forget(&mut self, table: &str) {
        let Some(numbered) = self.tables.remove(table) else { return };
        self.stale.extend(numbered.last_held.map(|_| table.to_owned()));
        self.spent.extend(numbered.index.into_runs().flat_map(|run| Vec::from_iter(run.objects())));
    }

    /// Gives up the indexes of all other tables.
    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        let others = Vec::from_iter(self.tables.keys().filter(|it| !keeps(it)).cloned());
        others.iter().for_each(|table| self.forget(table));
    }

    fn check<T>(&mut self, db: &Database, table: &str, result: Result<T, Fault>) -> Option<T> {
        result.map_err(|fault| self.give_up(db, vec![(table.to_owned(), fault)])).ok()
    }

    fn give_up(&mut self, db: &Database, failures: Vec<(String, Fault)>) {
        for (table, fault) in failures {
            tracing::warn!("`{}` has no key, and is copied again: {fault}", db.name(&table));
            self.forget(&table);
            self.stale.insert(table);
        }
    }
}
