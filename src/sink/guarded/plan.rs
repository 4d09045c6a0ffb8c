//! Cuts stacks into commits that keep within Spanner's limits, each in its wave.

use std::sync::Arc;

use super::collapse::{KeyChanges, Run};
use crate::db::target::{Cost, MAX_COMMIT_BYTES, MAX_MUTATIONS, Tariff};
use crate::model::{Layout, Table};
use crate::schema::cache::Tables;
use crate::schema::relations::WAVES;

/// Narrow rows then make about a megabyte. Larger commits hold locks longer, and cost more to halve.
pub const MOST_ROWS: usize = 5_000;
/// This leaves room for what a commit learns only from its reads, such as cascades.
const MOST_MUTATIONS: usize = MAX_MUTATIONS / 4 * 3;
const MOST_BYTES: usize = 4 << 20;
/// What a shadow row usually holds beside its key.
const SHADOW: Cost = Cost { mutations: 3, bytes: 128 };

/// The stacks of one transaction.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    pub wave: usize,
    pub runs: Vec<Run>,
}

impl Commit {
    pub fn rows(&self) -> usize {
        self.runs.iter().map(|run| run.stacks.len()).sum()
    }

    /// Its first and second half.
    pub fn halve(mut self) -> [Self; 2] {
        let (mut wanted, mut second) = (self.rows() / 2, Vec::new());
        while let Some(run) = self.runs.last_mut().filter(|_| wanted > 0) {
            let stacks = run.stacks.split_off(run.stacks.len().saturating_sub(wanted));
            wanted -= stacks.len();
            second.insert(0, run.with(stacks));
            self.runs.pop_if(|run| run.stacks.is_empty());
        }
        let wave = self.wave;
        [self, Self { wave, runs: second }]
    }
}

/// Works out what stacks cost, with one tariff for each layout.
#[derive(Default)]
pub struct Meter {
    tariff: Option<(Arc<Layout>, bool, Tariff)>,
}

impl Meter {
    /// What the stack's row and shadow row add to a commit.
    #[inline]
    pub fn cost(&mut self, table: Option<&Table>, stack: &KeyChanges) -> Cost {
        let (newest, Some(table)) = (&stack.newest, table) else { return SHADOW };
        let (layout, deletes) = (&newest.header().layout, newest.is_delete());
        self.tariff.take_if(|(known, kind, _)| !Arc::ptr_eq(known, layout) || *kind != deletes);
        let (_, _, tariff) = self.tariff.get_or_insert_with(|| {
            let tariff = if deletes {
                Tariff::delete(table)
            } else {
                Tariff::upsert(table, &layout.columns)
            };
            (layout.clone(), deletes, tariff)
        });
        let key = Cost { mutations: table.key.len(), bytes: newest.key().packed().len() };
        tariff.of(newest.row()) + key + SHADOW
    }
}

/// Tells when a commit is full.
#[derive(Clone, Copy, Default)]
pub struct Load {
    rows: usize,
    cost: Cost,
}

impl Load {
    /// Whether the commit can take these rows too. An empty one takes any.
    pub fn has_room(&self, rows: usize, cost: Cost, most_rows: usize) -> bool {
        let cost = self.cost + cost;
        self.rows == 0
            || (self.rows + rows <= most_rows
                && cost.mutations <= MOST_MUTATIONS
                && cost.bytes <= MOST_BYTES)
    }

    /// Whether Spanner would still take the commit with this row. Rows that must share one go so far.
    pub fn can_stretch(&self, row: Cost) -> bool {
        let cost = self.cost + row;
        self.rows == 0 || (cost.mutations <= MAX_MUTATIONS && cost.bytes <= MAX_COMMIT_BYTES / 2)
    }

    pub fn add(&mut self, row: Cost) {
        self.rows += 1;
        self.cost += row;
    }
}

/// The commits for one worker's share of an epoch. Each holds one range of each of its tables.
pub fn plan(runs: Vec<Run>, tables: &Tables, most_rows: usize) -> Vec<Commit> {
    let mut open: Vec<(Commit, Load)> =
        (0..WAVES).map(|wave| (Commit { wave, runs: Vec::new() }, Load::default())).collect();
    let (mut full, mut meter) = (Vec::new(), Meter::default());
    for mut run in runs {
        let position = tables.schema.position(&run.table);
        let mut started = [false; WAVES];
        let mut left = run.stacks.len();
        for stack in std::mem::take(&mut run.stacks) {
            let wave =
                position.map_or(0, |table| tables.relations[table].wave(stack.newest.kind()));
            let cost = meter.cost(position.map(|table| &tables.schema.tables()[table]), &stack);
            let (commit, load) = &mut open[wave];
            if !load.has_room(1, cost, most_rows) {
                full.push(Commit { wave, runs: std::mem::take(&mut commit.runs) });
                *load = Load::default();
            }
            load.add(cost);
            if !std::mem::replace(&mut started[wave], true) || commit.runs.is_empty() {
                commit.runs.push(run.with(Vec::with_capacity(left.min(most_rows))));
            }
            if let Some(last) = commit.runs.last_mut() {
                last.stacks.push(stack);
            }
            left -= 1;
        }
    }
    full.extend(
        open.into_iter().map(|(commit, _)| commit).filter(|commit| !commit.runs.is_empty()),
    );
    full
}
