//! Packs waiting changes into commits, keeping together those that wait for each other.

use std::collections::HashMap;

use super::cases::Parked;
use crate::db::target::Cost;
use crate::schema::cache::Tables;
use crate::sink::guarded::attempt::row_id;
use crate::sink::guarded::collapse::{KeyChanges, collapse};
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::plan::{Commit, Load, Meter};

impl Parked {
    pub fn row_id(&self) -> u64 {
        id_of(&self.entry)
    }
}

fn id_of(entry: &Entry) -> u64 {
    row_id(&entry.header().layout.table, entry.key())
}

/// Union-find over the ids of rows, or of tables.
pub struct Sets(HashMap<u64, u64>);

impl Sets {
    /// Each in a set of its own.
    pub fn of(ids: impl Iterator<Item = u64>) -> Self {
        Self(ids.map(|id| (id, id)).collect())
    }

    pub fn name(&mut self, mut row_id: u64) -> u64 {
        while let Some(&above) = self.0.get(&row_id).filter(|&&above| above != row_id) {
            let next = self.0.get(&above).copied().unwrap_or(above);
            self.0.insert(row_id, next);
            row_id = next;
        }
        row_id
    }

    /// Joins two sets, if `other` is in one.
    pub fn join(&mut self, one: u64, other: u64) {
        if self.0.contains_key(&other) {
            let (one, other) = (self.name(one), self.name(other));
            self.0.insert(one, other);
        }
    }
}

/// A group that passes the limits of one commit is cut in the order of its waves, and needs as
/// many passes as it has cuts.
pub fn commits(waiting: Vec<Parked>, tables: &Tables, most_rows: usize) -> Vec<Commit> {
    let mut sets = Sets::of(waiting.iter().map(Parked::row_id));
    for parked in &waiting {
        let own = parked.row_id();
        parked.block.wants.iter().for_each(|&wanted| sets.join(own, wanted));
    }
    let mut meter = Meter::default();
    let mut keys: Vec<(u64, usize, Cost, KeyChanges)> = Vec::new();
    for run in collapse(waiting.into_iter().map(|parked| parked.entry)) {
        let position = tables.schema.position(&run.table);
        keys.extend(run.keys.into_iter().map(|changes| {
            let (wave, cost) = meter.measure(tables, position, &changes);
            (sets.name(id_of(&changes.newest)), wave, cost, changes)
        }));
    }
    // Rows that wait for nothing here stay in key order, behind the groups.
    let mut sizes: HashMap<u64, (usize, Cost)> = HashMap::new();
    for (group, _, cost, _) in &keys {
        let (rows, sum) = sizes.entry(*group).or_default();
        (*rows, *sum) = (*rows + 1, *sum + *cost);
    }
    keys.sort_by_cached_key(|(group, wave, ..)| {
        (sizes[group].0 == 1, if sizes[group].0 == 1 { 0 } else { *group }, *wave)
    });
    let (mut packed, mut load): (Vec<Vec<Entry>>, _) = (Vec::new(), Load::default());
    for (group, _, cost, changes) in keys {
        let starts =
            sizes.remove(&group).is_some_and(|(rows, sum)| !load.has_room(rows, sum, most_rows));
        if starts || packed.is_empty() || !load.can_stretch(cost) {
            packed.push(Vec::new());
            load = Load::default();
        }
        load.add(cost);
        if let Some(last) = packed.last_mut() {
            last.extend(changes.into_entries());
        }
    }
    packed.into_iter().map(|entries| Commit { wave: 0, runs: collapse(entries) }).collect()
}
