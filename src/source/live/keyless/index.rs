//! Finds the numbers of a table's rows by their values.
//!
//! It is a log-structured merge tree of entries, each the digest of a row's values and that row's
//! number. An entry is added and removed in turn, so both are the same step, a **toggle**: the index
//! has the entries that an odd number of its parts have. Parts can thus be merged in any order, and
//! a toggle is undone by another.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tokio_util::task::AbortOnDropHandle;

use super::run::{self, ENTRY_BYTES, Entry, Reader, Run, Writer};
use crate::db::driver::LiveError;
use crate::model::{Fault, Row};
use crate::store::Store;

/// Runs of about one size are merged when there are so many, and at most so many at once.
const MERGED: [usize; 2] = [4, 16];
/// A search that passes over so many removed rows notes where it ended.
const LONG_SEARCH: usize = 8;
const MOST_HINTS: usize = 100_000;

type Digest = [u8; 16];

pub struct Index {
    store: Store,
    /// What the names of its new runs start with.
    prefix: String,
    runs: Vec<Reader>,
    /// The toggles that no run has.
    recent: BTreeSet<Entry>,
    /// For values that many rows have had, a number below which none has them now.
    hints: HashMap<Digest, u64>,
    merge: Option<Merge>,
}

struct Merge {
    inputs: Vec<Run>,
    /// As large as it can become.
    output: Run,
    task: AbortOnDropHandle<Result<Run, Fault>>,
}

/// If the packing of rows ever changes, older entries are not found, which costs a new copy.
pub fn entry(row: &Row, number: u64) -> Entry {
    join(xxhash_rust::xxh3::xxh3_128(row.view().packed()).to_be_bytes(), number)
}

fn join(digest: Digest, number: u64) -> Entry {
    let mut entry = [0; ENTRY_BYTES];
    let (start, end) = entry.split_at_mut(digest.len());
    start.copy_from_slice(&digest);
    end.copy_from_slice(&number.to_be_bytes());
    entry
}

fn split(entry: &Entry) -> (Digest, u64) {
    let number = std::array::from_fn(|at| entry[size_of::<Digest>() + at]);
    (std::array::from_fn(|at| entry[at]), u64::from_be_bytes(number))
}

fn toggle(set: &mut BTreeSet<Entry>, entry: Entry) {
    if !set.insert(entry) {
        set.remove(&entry);
    }
}

impl Index {
    pub fn new(store: Store, prefix: String, runs: Vec<Run>, recent: BTreeSet<Entry>) -> Self {
        let runs = runs.into_iter().map(Reader::new).collect();
        Self { store, prefix, runs, recent, hints: HashMap::new(), merge: None }
    }

    pub fn toggle(&mut self, entry: Entry) {
        toggle(&mut self.recent, entry);
        let (digest, number) = split(&entry);
        if let Some(hint) = self.hints.get_mut(&digest) {
            *hint = number.min(*hint);
        }
    }

    /// The lowest number of a row with these values.
    pub async fn find(&mut self, row: &Row) -> Result<Option<u64>, Fault> {
        let (digest, _) = split(&entry(row, 0));
        let hint = self.hints.get(&digest).copied();
        let (mut from, mut passed) = (join(digest, hint.unwrap_or(0)), 0);
        loop {
            let mut next = Vec::from_iter(self.recent.range(from..).next().copied());
            for run in &mut self.runs {
                next.extend(run.seek(&self.store, &from).await?);
            }
            let Some(least) = next.iter().min().filter(|it| it.starts_with(&digest)) else {
                return Ok(None);
            };
            let (_, number) = split(least);
            if next.iter().filter(|it| *it == least).count() % 2 == 1 {
                if self.hints.len() >= MOST_HINTS {
                    self.hints.clear();
                }
                self.hints
                    .extend((hint.is_some() || passed >= LONG_SEARCH).then_some((digest, number)));
                return Ok(Some(number));
            }
            (from, passed) = (join(digest, number + 1), passed + 1);
        }
    }

    pub fn recent_count(&self) -> usize {
        self.recent.len()
    }

    /// The index as it was before the toggles `later`: its runs, and at most `most` entries beside
    /// them. More are written to a new run.
    pub async fn store(
        &mut self,
        later: impl IntoIterator<Item = Entry>,
        most: usize,
    ) -> Result<(Vec<Run>, Vec<Entry>), Fault> {
        let mut net = BTreeSet::new();
        later.into_iter().for_each(|entry| toggle(&mut net, entry));
        let mut earlier = Vec::from_iter(self.recent.symmetric_difference(&net).copied());
        if earlier.len() > most {
            let mut writer = Writer::new(&self.store, self.new_name());
            for entry in earlier.drain(..) {
                writer.push(entry).await?;
            }
            self.runs.push(Reader::new(writer.finish().await?));
            self.recent = net;
        }
        Ok((self.runs.iter().map(|it| it.run.clone()).collect(), earlier))
    }

    fn new_name(&self) -> String {
        format!("{}{:016x}", self.prefix, fastrand::u64(..))
    }

    pub fn is_merging(&self) -> bool {
        self.merge.is_some()
    }

    /// Takes up a merge that has ended, and starts one that is due. Gives the runs that it replaces.
    pub async fn merge(&mut self) -> Result<Vec<Run>, Fault> {
        let mut replaced = Vec::new();
        if let Some(Merge { inputs, task, .. }) = self.merge.take_if(|it| it.task.is_finished()) {
            let failed = |error| LiveError::Failed(format!("a merge failed: {error}"));
            let merged = task.await.map_err(failed)??;
            self.runs.retain(|it| !inputs.contains(&it.run));
            self.runs.extend((merged.entries > 0).then(|| Reader::new(merged)));
            replaced = inputs;
        }
        let [least, most] = MERGED;
        if self.merge.is_none() && self.runs.len() >= least {
            let mut tiers = BTreeMap::<u32, Vec<&Run>>::new();
            for Reader { run, .. } in &self.runs {
                tiers.entry(run.entries.max(1).ilog(least as u64)).or_default().push(run);
            }
            if let Some(tier) = tiers.into_values().find(|tier| tier.len() >= least) {
                let inputs = Vec::from_iter(tier.into_iter().take(most).cloned());
                let entries = inputs.iter().map(|run| run.entries).sum();
                let output = Run { name: self.new_name(), entries };
                let merging = run::merge(self.store.clone(), inputs.clone(), output.name.clone());
                let task = AbortOnDropHandle::new(tokio::spawn(merging));
                self.merge = Some(Merge { inputs, output, task });
            }
        }
        Ok(replaced)
    }

    /// All that it may have in the store.
    pub fn into_runs(self) -> impl Iterator<Item = Run> {
        self.runs.into_iter().map(|it| it.run).chain(self.merge.map(|it| it.output))
    }
}
