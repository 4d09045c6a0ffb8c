//! Which process holds the waiting changes of each table.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, PoisonError, RwLock};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::Input;
use super::groups::Sets;
use crate::schema::cache::{SchemaCache, Tables};
use crate::sink::guarded::outcome::Resolution;

/// A child's table and its parent's, which a foreign key or an interleave joins.
pub type Tie = (String, String);

pub fn ties(tables: &Tables) -> impl Iterator<Item = (&str, &str)> {
    let name = |table: usize| tables.schema.tables()[table].name.as_str();
    let links = tables.relations.iter().flat_map(|table| &table.parents);
    links.map(move |link| (name(link.child), name(link.parent)))
}

/// Case does not count in the target's names.
fn id(table: &str) -> u64 {
    xxh3_64(table.to_lowercase().as_bytes())
}

/// Gives every table one holder, the first worker of a process. By default that is worker 0.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holders {
    workers: Vec<u64>,
    /// Positions in `workers`, by the table's id. Any other table goes by its id alone.
    of_tables: HashMap<u64, usize>,
}

impl Default for Holders {
    fn default() -> Self {
        Self { workers: vec![0], of_tables: HashMap::new() }
    }
}

impl Holders {
    /// Deals out the sets of tables that `ties` connect, the largest first. Process 0 has the last
    /// turn, since it has other work.
    pub fn deal<'a>(
        tables: impl Iterator<Item = &'a str>,
        ties: &'a BTreeSet<Tie>,
        processes: usize,
        workers_each: usize,
    ) -> Self {
        let tied = ties.iter().flat_map(|(child, parent)| [child.as_str(), parent.as_str()]);
        let tables: BTreeSet<_> = tables.chain(tied).collect();
        let mut sets = Sets::of(tables.iter().copied().map(id));
        ties.iter().for_each(|(child, parent)| sets.join(id(child), id(parent)));
        let mut components = BTreeMap::<_, Vec<_>>::new();
        for table in tables {
            components.entry(sets.name(id(table))).or_default().push(table);
        }
        let mut components = Vec::from_iter(components.into_values());
        components.sort_by_key(|tables| (std::cmp::Reverse(tables.len()), tables[0]));
        let of_tables = components.into_iter().zip(1..).flat_map(|(tables, turn)| {
            tables.into_iter().map(move |table| (id(table), turn % processes))
        });
        let workers = (0..processes).map(|process| (process * workers_each) as u64);
        Self { workers: workers.collect(), of_tables: of_tables.collect() }
    }

    pub fn are_several(&self) -> bool {
        self.workers.len() > 1
    }

    pub fn worker_of(&self, table: &str) -> u64 {
        if let [only] = self.workers[..] {
            return only;
        }
        let (id, count) = (id(table), self.workers.len() as u64);
        self.workers[self.of_tables.get(&id).copied().unwrap_or((id % count) as usize)]
    }

    /// The ties of this schema whose tables have different holders.
    pub fn parted(&self, tables: &Tables) -> Vec<Tie> {
        if !self.are_several() {
            return Vec::new();
        }
        let parted =
            ties(tables).filter(|(one, other)| self.worker_of(one) != self.worker_of(other));
        parted.map(|(child, parent)| (child.into(), parent.into())).collect()
    }
}

/// The holders, as all workers of a process know them.
#[derive(Clone, Default)]
pub struct Directory(Arc<RwLock<Arc<Holders>>>);

impl Directory {
    pub(super) fn get(&self) -> Arc<Holders> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn set(&self, holders: Arc<Holders>) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = holders;
    }

    pub fn stamped(&self, resolution: Resolution, catalog: &SchemaCache) -> Input {
        let stamp = self.get().are_several().then(|| catalog.current().stamp());
        Input::Resolution(Box::new(resolution), stamp)
    }

    /// Gives the input once for each holder that it concerns, with that worker.
    pub fn address(&self, input: Input) -> impl Iterator<Item = (u64, Input)> + use<> {
        let holders = self.get();
        let (first, others) = match &input {
            Input::Resolution(it, _) => {
                (holders.worker_of(&it.entry.header().layout.table), vec![])
            }
            Input::Applied(table) => (holders.worker_of(table), vec![]),
            Input::Signal(signal) => {
                let all = &signal.holders.as_ref().unwrap_or(&holders).workers;
                (all[0], all[1..].iter().map(|&worker| (worker, input.clone())).collect())
            }
        };
        others.into_iter().chain([(first, input)])
    }
}
