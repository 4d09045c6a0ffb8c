//! One guarded transaction: it reads what it must, decides what becomes of each row, and commits.
//!
//! Every decision rests on reads made inside the transaction, so it holds when the commit does,
//! whatever other workers, processes or fenced runs write meanwhile.

mod blockers;
pub mod bulk;
mod cascade;
mod guard;
mod mutations;
mod needs;
mod reads;
mod slot;
mod spare;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use self::slot::{Action, Slot};
use super::collapse::{KeyChanges, Run};
use super::record::Fence;
use crate::db::target::{TargetError, Transaction};
use crate::model::{Layout, Mutation, Reason, Refusal, Row, RowView, Table, Timestamp, distinct};
use crate::schema::cache::{Shadows, Tables};
use crate::schema::relations::{Link, Relations};
use crate::schema::shadow::{Held, Shadow};

type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;
type Result<T = ()> = std::result::Result<T, TargetError>;
/// Each table of a commit with the range of its slots, parents first.
type Spans = Vec<(usize, Range<usize>)>;

/// How much an attempt examines before it commits.
#[derive(Clone, Debug, Default)]
pub struct Checks {
    /// Reads the rows that constraints involve, and leaves out the changes that they block.
    pub finds_blockers: bool,
    pub settled: Settled,
    /// The [`row_id`]s of the rows whose upserts wait. No cascade takes one of them.
    pub waiting: Option<Arc<HashSet<u64>>>,
    /// `settled` and `waiting` hold only under a schema that ties no two of these together.
    pub holders: Option<Arc<super::repair::Holders>>,
    pub fence: Option<Fence>,
}

/// How sure the job is that no older change is still to come, so that deletes may cascade.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Settled {
    #[default]
    No,
    /// All that is listed is read, but files keep coming.
    Listed,
    /// No file has come for a while.
    Quiet,
    /// The source is ordered, or the run is about to end.
    Wholly,
}

/// Why a row's changes have to wait.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub refusal: Refusal,
    /// The [`row_id`]s of the rows that it depends on. If they wait too, they share its next commit.
    pub wants: Vec<u64>,
}

/// What became of one row's changes.
#[derive(Clone, Debug)]
pub enum Decision {
    Applied,
    Superseded,
    /// They wait, except for those that are older than the shadow row `held`.
    Blocked {
        block: Box<Block>,
        held: Box<Held>,
    },
    /// Trying again would not help.
    Refused(Box<Refusal>),
}

/// What an attempt did.
#[derive(Debug)]
pub struct Attempted {
    /// One for each key, in the order of the runs.
    pub decisions: Vec<Decision>,
    /// `None` if there was nothing to write.
    pub committed_at: Option<Timestamp>,
}

/// Names a row of the target, the same on every process.
pub fn row_id(table: &str, key: RowView<'_>) -> u64 {
    xxh3_64_with_seed(key.packed(), xxh3_64(table.as_bytes()))
}

/// Tries to commit the runs, which all have the kind of version that `shadows` are for.
pub async fn attempt(
    transaction: Box<dyn Transaction>,
    tables: &Tables,
    shadows: &Shadows,
    runs: &[Run],
    checks: &Checks,
) -> Result<Attempted> {
    let mut attempt = Attempt::new(transaction, tables, shadows, runs, checks);
    let decided = attempt.decide().await;
    let shadow_rows = attempt.shadow_rows();
    let Attempt { transaction, slots, spans, refused, spared, .. } = attempt;
    let mut mutations = mutations::of_rows(tables, &slots, &spans, &spared);
    mutations.extend(mutations::of_shadows(shadows, &shadow_rows));
    let transaction = transaction.into_inner();
    let cascaded = mutations::cascade_cost(tables, &slots, &spared);
    let decided = decided.and_then(|()| mutations::within_limits(&mutations, cascaded));
    let committed_at = conclude(transaction, decided, &mutations).await?;
    drop(mutations);
    let mut decisions = vec![Decision::Superseded; runs.iter().map(|run| run.keys.len()).sum()];
    for slot in slots {
        let number = slot.number;
        decisions[number] = slot.into_decision();
    }
    for (number, refusal) in refused {
        decisions[number] = Decision::Refused(Box::new(refusal));
    }
    Ok(Attempted { decisions, committed_at })
}

/// Commits, unless deciding has failed or there is nothing to write.
async fn conclude(
    transaction: Box<dyn Transaction>,
    decided: Result,
    mutations: &[Mutation<'_>],
) -> Result<Option<Timestamp>> {
    if decided.is_ok() && !mutations.is_empty() {
        return transaction.commit(mutations).await.map(Some);
    }
    transaction.rollback().await;
    decided.map(|()| None)
}

/// Tables are known by their position in the schema, and slots by theirs in `slots`.
struct Attempt<'a> {
    /// Never contended. The lock lets a read borrow its keys from the slots.
    transaction: tokio::sync::Mutex<Box<dyn Transaction>>,
    tables: &'a Tables,
    shadows: &'a Shadows,
    checks: &'a Checks,
    /// Those of one table are together, sorted by key.
    slots: Vec<Slot<'a>>,
    spans: Spans,
    /// The keys whose changes turn severe, by [`Slot::number`].
    refused: Vec<(usize, Refusal)>,
    /// What the commit writes back after its deletes, parents first.
    spared: Vec<spare::Spared>,
}

impl<'a> Attempt<'a> {
    fn new(
        transaction: Box<dyn Transaction>,
        tables: &'a Tables,
        shadows: &'a Shadows,
        runs: &'a [Run],
        checks: &'a Checks,
    ) -> Self {
        let (mut slots, mut spans, mut refused) = (Vec::new(), Vec::new(), Vec::new());
        slots.reserve(runs.iter().map(|run| run.keys.len()).sum());
        for run in runs {
            let start = slots.len();
            for alike in run.keys.chunk_by(have_one_layout) {
                let first = slots.len() + refused.len();
                let numbered = alike.iter().zip(first..);
                match in_target(tables, &alike[0].newest.header().layout) {
                    Ok(table) => slots.extend(numbered.map(|(it, at)| Slot::new(it, at, table))),
                    Err(refusal) => refused.extend(numbered.map(|(_, at)| (at, refusal.clone()))),
                }
            }
            spans.extend(slots.get(start).map(|first| (first.table, start..slots.len())));
        }
        spans.sort_by_key(|(table, _)| tables.relations[*table].depth);
        let (transaction, spared) = (transaction.into(), Vec::new());
        Self { transaction, tables, shadows, checks, slots, spans, refused, spared }
    }

    async fn decide(&mut self) -> Result {
        self.check_fence().await?;
        self.guard().await?;
        self.spare_children().await?;
        self.follow_cascades().await?;
        if self.checks.finds_blockers {
            self.find_blockers().await?;
        }
        self.meet_needs();
        self.read_spared().await
    }

    fn table(&self, table: usize) -> &'a Table {
        &self.tables.schema.tables()[table]
    }

    fn relations(&self, table: usize) -> &'a Relations {
        &self.tables.relations[table]
    }

    fn shadow(&self, table: usize) -> &'a Shadow {
        &self.shadows.of_tables[table]
    }

    #[inline]
    fn key(&self, slot: usize) -> RowView<'a> {
        self.slots[slot].changes.key()
    }

    /// A row, as a letter names it.
    fn name(&self, table: usize, key: RowView<'_>) -> String {
        format!("`{}` ({key})", self.table(table).name)
    }

    /// The slots of one table.
    fn span(&self, table: usize) -> Range<usize> {
        self.spans.iter().find(|(known, _)| *known == table).map_or(0..0, |(_, span)| span.clone())
    }

    fn find(&self, table: usize, key: RowView<'_>) -> Option<usize> {
        let span = self.span(table);
        let found = self.slots[span.clone()].binary_search_by(|slot| slot.changes.key().cmp(&key));
        found.ok().map(|offset| span.start + offset)
    }

    /// The slot that changes this row.
    fn changing(&self, table: usize, key: RowView<'_>) -> Option<usize> {
        self.find(table, key).filter(|&slot| self.slots[slot].action != Action::Keep)
    }

    /// The slot that removes this row, or writes something else than `old` to these columns of it.
    fn leaving(
        &self,
        table: usize,
        key: RowView<'_>,
        columns: &[usize],
        old: &Row,
    ) -> Option<usize> {
        self.changing(table, key).filter(|&slot| {
            self.slots[slot].removes_row()
                || self.slots[slot]
                    .indexed(self.table(table), self.tables.formulas(table), columns)
                    .is_some_and(|new| new != *old)
        })
    }

    /// The slots that write all these columns of the table, each with its values for them.
    fn writing(&self, table: usize, columns: &[usize]) -> Vec<(usize, Row)> {
        let upserts = self.span(table).filter(|&slot| self.slots[slot].action == Action::Upsert);
        upserts
            .filter_map(|at| {
                Some((
                    at,
                    self.slots[at].indexed(
                        self.table(table),
                        self.tables.formulas(table),
                        columns,
                    )?,
                ))
            })
            .collect()
    }

    /// The slots that write a child, each with the values by which it refers to its parent.
    fn referring(&self, link: &Link) -> Vec<(usize, Row)> {
        let mut children = self.writing(link.child, &link.columns);
        children.retain(|(_, values)| link.refers_by(values));
        children
    }
}

/// Whether the schema has the table and all the columns that the run writes.
pub fn knows(tables: &Tables, run: &Run) -> bool {
    let mut alike = run.keys.chunk_by(have_one_layout);
    alike.all(|alike| in_target(tables, &alike[0].newest.header().layout).is_ok())
}

fn have_one_layout(one: &KeyChanges, other: &KeyChanges) -> bool {
    Arc::ptr_eq(&one.newest.header().layout, &other.newest.header().layout)
}

fn in_target(tables: &Tables, layout: &Layout) -> std::result::Result<usize, Refusal> {
    let Layout { table: name, columns } = layout;
    let Some(table) = tables.schema.position(name) else {
        let message = format!("the target no longer has the table `{name}`");
        return Err(Refusal::new(Reason::UnknownTable, message));
    };
    let lost = columns.iter().find(|it| tables.schema.tables()[table].position(it).is_none());
    lost.map_or(Ok(table), |column| {
        let message = format!("`{name}` no longer has the column `{column}`");
        Err(Refusal::new(Reason::UnknownColumn, message))
    })
}

/// The slots that have each value.
fn by_value(slots: Vec<(usize, Row)>) -> Map<Row, Vec<usize>> {
    let mut grouped = Map::<Row, Vec<usize>>::default();
    slots.into_iter().for_each(|(slot, values)| grouped.entry(values).or_default().push(slot));
    grouped
}
