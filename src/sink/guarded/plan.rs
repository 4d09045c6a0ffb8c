//! Cuts an epoch's changes into commits that keep within Spanner's limits, each in its wave.

use std::collections::HashSet;
use std::sync::Arc;

use super::attempt;
use super::bulk::Bulk;
use super::collapse::{Collapsed, KeyChanges, Run, collapse};
use crate::db::target::{Cost, MAX_COMMIT_BYTES, MAX_MUTATIONS, Tariff};
use crate::model::{Layout, RowView, VersionKind, WriteKind};
use crate::schema::cache::Tables;
use crate::schema::relations::WAVES;

/// About two megabytes of narrow rows. Larger commits hold locks longer, and cost more to halve.
pub const MOST_ROWS: usize = 10_000;
/// Index entries lie all over the database, and each brings its server into the commit. So a copy
/// commits only a few hundred rows that have some: this many entries and rows in all.
const MOST_ENTRIES: usize = 1_000;
const FEWEST_COPIED: usize = 100;
/// This leaves room for what a commit learns only from its reads, such as cascades.
const MOST_MUTATIONS: usize = MAX_MUTATIONS / 10 * 9;
const MOST_BYTES: usize = 4 << 20;
/// What a shadow row usually holds beside its key.
const SHADOW: Cost = Cost { mutations: 3, bytes: 128 };

/// The changes of one transaction.
#[derive(Clone, Debug, Default)]
pub struct Commit {
    pub wave: usize,
    pub runs: Vec<Run>,
}

impl Commit {
    pub fn rows(&self) -> usize {
        self.runs.iter().map(|run| run.keys.len()).sum()
    }

    /// Its first and second half.
    pub fn halve(mut self) -> [Self; 2] {
        let (mut wanted, mut second) = (self.rows() / 2, Vec::new());
        while let Some(run) = self.runs.last_mut().filter(|_| wanted > 0) {
            let keys = run.keys.split_off(run.keys.len().saturating_sub(wanted));
            wanted -= keys.len();
            second.insert(0, run.with(keys));
            self.runs.pop_if(|run| run.keys.is_empty());
        }
        let wave = self.wave;
        [self, Self { wave, runs: second }]
    }
}

/// One transaction of an epoch.
#[derive(Clone, Debug)]
pub enum Planned {
    Bulk { wave: usize, bulk: Bulk },
    Commit(Commit),
}

impl Planned {
    pub fn wave(&self) -> usize {
        let (Self::Bulk { wave, .. } | Self::Commit(Commit { wave, .. })) = self;
        *wave
    }

    /// Each of its tables, with its first and last key there.
    pub fn bounds(&self) -> Vec<(&str, [RowView<'_>; 2])> {
        match self {
            Self::Bulk { bulk, .. } => vec![(&bulk.header().layout.table, bulk.bounds())],
            Self::Commit(commit) => Vec::from_iter(commit.runs.iter().filter_map(|run| {
                Some((&*run.table, [run.keys.first()?.key(), run.keys.last()?.key()]))
            })),
        }
    }
}

/// Works out what rows cost, with one tariff for each layout.
#[derive(Default)]
pub struct Meter(Option<Prices>);

/// Those of one layout's upserts, or of its deletes.
struct Prices {
    layout: Arc<Layout>,
    kind: WriteKind,
    wave: usize,
    tariff: Tariff,
    shadow_cells: usize,
}

impl Prices {
    #[inline(never)]
    fn of(
        tables: &Tables,
        at: usize,
        layout: &Arc<Layout>,
        kind: WriteKind,
        versions: VersionKind,
    ) -> Self {
        let (table, wave) = (&tables.schema.tables()[at], tables.relations[at].wave(kind));
        let tariff = match kind {
            WriteKind::Delete => Tariff::delete(table),
            WriteKind::Upsert => Tariff::upsert(table, &layout.columns),
        };
        // The first commit makes the shadow tables.
        let shadows = tables.shadows(versions);
        let usual = table.key.len() + SHADOW.mutations;
        let shadow_cells = shadows.map_or(usual, |it| it.of_tables[at].names.len());
        Self { layout: layout.clone(), kind, wave, tariff, shadow_cells }
    }

    /// `shadowed` is the row's key, if it may get a shadow row.
    #[inline(always)]
    fn cost(&self, row: RowView<'_>, shadowed: Option<RowView<'_>>) -> Cost {
        let shadow = |key: RowView<'_>| Cost {
            mutations: self.shadow_cells,
            bytes: key.packed().len() + SHADOW.bytes,
        };
        self.tariff.of(row) + shadowed.map(shadow).unwrap_or_default()
    }
}

impl Meter {
    /// The wave of a key's changes, and what its row and shadow row add to a commit. `table` is its
    /// position in the schema, if it is still there.
    #[inline(always)]
    pub fn measure(
        &mut self,
        tables: &Tables,
        table: Option<usize>,
        changes: &KeyChanges,
    ) -> (usize, Cost) {
        let (newest, Some(at)) = (&changes.newest, table) else { return (0, SHADOW) };
        let (header, kind) = (newest.header(), newest.kind());
        self.0.take_if(|it| !Arc::ptr_eq(&it.layout, &header.layout) || it.kind != kind);
        let new = || Prices::of(tables, at, &header.layout, kind, newest.version().kind());
        let prices = self.0.get_or_insert_with(new);
        (prices.wave, prices.cost(newest.row(), newest.may_leave_shadow().then(|| newest.key())))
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

    /// Whether the commit stays within Spanner's own limits with this row, for rows that must share one.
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
pub fn plan(share: Vec<Collapsed>, tables: &Tables, most_rows: usize) -> Vec<Planned> {
    let (mut planned, mut runs) = (Vec::new(), Vec::new());
    for collapsed in share {
        match collapsed {
            Collapsed::Run(run) => runs.push(run),
            Collapsed::Bulk(bulk) => match attempt::bulk::table_for(tables, &bulk) {
                Some(table) if !shares_its_wave(tables, table) => {
                    planned.extend(plan_bulk(&bulk, tables, table, most_rows));
                }
                _ => runs.extend(collapse(bulk.entries())),
            },
        }
    }
    planned.extend(plan_runs(runs, tables, most_rows).into_iter().map(Planned::Commit));
    planned
}

/// Whether rows of the table may need, or be needed by, rows that no earlier wave has committed.
fn shares_its_wave(tables: &Tables, table: usize) -> bool {
    let (own, wave) =
        (&tables.relations[table], |at: usize| tables.relations[at].wave(WriteKind::Upsert));
    own.parents.iter().chain(&own.children).any(|link| wave(link.parent) >= wave(link.child))
}

/// The rows that one commit of a copy takes.
fn most_copied(tables: &Tables, table: usize, most_rows: usize) -> usize {
    match tables.schema.tables()[table].indexes.len() {
        0 => most_rows,
        indexes => most_rows.min((MOST_ENTRIES / (1 + indexes)).max(FEWEST_COPIED)),
    }
}

fn plan_bulk(bulk: &Bulk, tables: &Tables, table: usize, most_rows: usize) -> Vec<Planned> {
    let (layout, version) = (&bulk.header().layout, bulk.version());
    let (is_copy, leaves_shadow) = (version.is_copy(), version.leaves_shadow());
    let prices = Prices::of(tables, table, layout, WriteKind::Upsert, version.kind());
    let most_rows = if is_copy { most_copied(tables, table, most_rows) } else { most_rows };
    let mut load = Load::default();
    let pieces = bulk.cut(|insert, starts_span| {
        let cost = prices.cost(insert.row(), leaves_shadow.then(|| insert.key()));
        // A page is one span.
        let starts_anew = (is_copy && starts_span) || !load.has_room(1, cost, most_rows);
        if starts_anew {
            load = Load::default();
        }
        load.add(cost);
        starts_anew
    });
    pieces.into_iter().map(|bulk| Planned::Bulk { wave: prices.wave, bulk }).collect()
}

fn plan_runs(runs: Vec<Run>, tables: &Tables, most_rows: usize) -> Vec<Commit> {
    let mut open: Vec<(Commit, Load)> =
        (0..WAVES).map(|wave| (Commit { wave, runs: Vec::new() }, Load::default())).collect();
    let (mut full, mut meter) = (Vec::new(), Meter::default());
    for mut run in runs {
        let position = tables.schema.position(&run.table);
        let mut started = [false; WAVES];
        let (mut left, pages) = (run.keys.len(), page_starts(&run));
        let copied = position.filter(|_| pages.is_some());
        let most_rows = copied.map_or(most_rows, |table| most_copied(tables, table, most_rows));
        let mut pages = pages.into_iter().flatten().peekable();
        for (at, changes) in std::mem::take(&mut run.keys).into_iter().enumerate() {
            let (wave, cost) = meter.measure(tables, position, &changes);
            let (commit, load) = &mut open[wave];
            let starts_page = pages.next_if_eq(&at).is_some() && !commit.runs.is_empty();
            if starts_page || !load.has_room(1, cost, most_rows) {
                full.push(Commit { wave, runs: std::mem::take(&mut commit.runs) });
                *load = Load::default();
            }
            load.add(cost);
            if !std::mem::replace(&mut started[wave], true) || commit.runs.is_empty() {
                commit.runs.push(run.with(Vec::with_capacity(left.min(most_rows))));
            }
            if let Some(last) = commit.runs.last_mut() {
                last.keys.push(changes);
            }
            left -= 1;
        }
    }
    full.extend(
        open.into_iter().map(|(commit, _)| commit).filter(|commit| !commit.runs.is_empty()),
    );
    full
}

/// Where each copied page but the first starts; `None` if the run has no page. Pages come from
/// distant stripes. None is told apart if their rows mingle in the target's order.
fn page_starts(run: &Run) -> Option<Vec<usize>> {
    if run.kind != VersionKind::Log {
        return None;
    }
    let entries = run.keys.iter().map(|changes| &changes.newest).enumerate();
    let mut copied = entries.filter(|(_, entry)| entry.version().is_copy());
    let mut page = copied.next()?.1.batch();
    let (mut starts, mut seen) = (Vec::new(), HashSet::from([page]));
    for (at, entry) in copied {
        if entry.batch() != std::mem::replace(&mut page, entry.batch()) {
            if !seen.insert(page) {
                return Some(Vec::new());
            }
            starts.push(at);
        }
    }
    Some(starts)
}
