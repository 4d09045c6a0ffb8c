//! One guarded transaction: it reads what it must, decides each stack's fate, and commits.
//!
//! Every decision rests on reads made inside the transaction, so it holds when the commit does,
//! whatever other workers, processes or fenced runs write meanwhile.

mod blockers;
mod cascade;
mod guard;
mod mutations;
mod needs;
mod spare;

use serde::{Deserialize, Serialize};

use super::collapse::{KeyChanges, Run};
use crate::db::target::{Lookup, Target, TargetError, Transaction};
use crate::model::{Layout, Reason, Refusal, Row, RowView, Table, Timestamp, Version};
use crate::schema::cache::{Shadows, Tables};
use crate::schema::relations::{Link, Relations};
use crate::schema::shadow::Held;

/// A delete whose row has this many children in one table waits, without all of them being read.
const MOST_CHILDREN: usize = 50_000;

type Map<K, V> = std::collections::HashMap<K, V, foldhash::fast::RandomState>;

/// How much an attempt does before it commits.
#[derive(Clone, Debug, Default)]
pub struct Care {
    /// Reads the rows that constraints involve, and leaves out the stacks that they block.
    pub finds_blockers: bool,
    pub settled: Settled,
    /// The [`token`]s of the rows whose upserts wait. No cascade takes one of them.
    pub waiting: Option<std::sync::Arc<std::collections::HashSet<u64>>>,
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

/// Why a stack has to wait.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub refusal: Refusal,
    /// The [`token`]s of the rows that it depends on. If they wait too, they share its next commit.
    pub wants: Vec<u64>,
}

/// What became of a stack.
#[derive(Clone, Debug)]
pub enum Fate {
    Applied,
    Superseded,
    /// It waits. Those of its entries that do not replace `held` need not.
    Blocked {
        block: Box<Block>,
        held: Box<Held>,
    },
    /// The target no longer has its table or one of its columns.
    Refused(Box<Refusal>),
}

/// What an attempt did.
#[derive(Debug)]
pub struct Attempted {
    /// One for each stack, in the order of the runs.
    pub fates: Vec<Fate>,
    /// `None` if there was nothing to write.
    pub committed_at: Option<Timestamp>,
}

/// Names a row of the target, the same on every process.
pub fn token(table: &str, key: RowView<'_>) -> u64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(key.packed(), xxhash_rust::xxh3::xxh3_64(table.as_bytes()))
}

/// Tries to commit the runs, all of one `kind`, whose `shadows` these are.
pub async fn attempt(
    target: &dyn Target,
    tables: &Tables,
    shadows: &Shadows,
    runs: &[Run],
    care: Care,
) -> Result<Attempted, TargetError> {
    let mut attempt = Attempt::new(tables, shadows, runs, care);
    let mut transaction = target.begin();
    let decided = attempt.decide(transaction.as_mut()).await;
    let shadow_rows = attempt.shadow_rows();
    let mutations = attempt.mutations(&shadow_rows);
    let committed_at = match decided.and_then(|()| mutations::within_limits(&mutations)) {
        Ok(()) if !mutations.is_empty() => Some(transaction.commit(&mutations).await?),
        unsent => {
            transaction.rollback().await;
            unsent.map(|()| None)?
        }
    };
    drop(mutations);
    Ok(Attempted { fates: attempt.fates(), committed_at })
}

/// What is done to a stack's row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    Upsert,
    Delete,
    /// The change is older than an unlogged delete of its parent, which took the row with it.
    Bury,
    /// The row already has this version or a newer one.
    Keep,
}

/// A stack within one attempt.
struct Slot<'a> {
    stack: &'a KeyChanges,
    /// Its number among all the stacks of the runs.
    number: usize,
    table: usize,
    action: Action,
    /// What takes more room, which most slots never need.
    extra: Option<Box<Extra>>,
}

#[derive(Default)]
struct Extra {
    /// Its row, if older changes add columns to it.
    merged: Option<(Layout, Row)>,
    held: Held,
    /// A delete that is newer than the shadow's newest.
    deleted: Option<Version>,
    /// Rows below it that go too, each after its own children.
    removals: Vec<cascade::Removal>,
    /// Shadows below it that learn of `deleted`.
    marks: Vec<(usize, Row, Held)>,
    /// Another row takes over the value that its children refer to, and the target cascades all the same.
    cascades_over_heir: bool,
    needs: Vec<needs::Need>,
    refusal: Option<Refusal>,
}

impl Slot<'_> {
    fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    /// The columns that it writes, and their values.
    #[inline]
    fn written(&self) -> (&Layout, RowView<'_>) {
        match self.extra.as_ref().and_then(|extra| extra.merged.as_ref()) {
            Some((layout, row)) => (layout, row.view()),
            None => (&self.stack.newest.header().layout, self.stack.newest.row()),
        }
    }

    #[inline]
    fn version(&self) -> &Version {
        self.stack.newest.version()
    }

    fn is_blocked(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.refusal.is_some())
    }

    fn removes_row(&self) -> bool {
        matches!(self.action, Action::Delete | Action::Bury)
    }

    /// What it writes into these columns of its table, if it writes them all.
    fn values(&self, table: &Table, columns: &[usize]) -> Option<Row> {
        let (layout, row) = self.written();
        let place = |&column: &usize| {
            layout.columns.iter().position(|name| *name == table.columns[column].name)
        };
        let places: Vec<usize> = columns.iter().map(place).collect::<Option<_>>()?;
        (self.action == Action::Upsert).then(|| row.pick(&places))
    }

    /// The parent that it refers to.
    fn reference(&self, table: &Table, link: &Link) -> Option<Row> {
        self.values(table, &link.columns).filter(|values| link.interleaved || !has_null(values))
    }
}

struct Attempt<'a> {
    tables: &'a Tables,
    shadows: &'a Shadows,
    care: Care,
    slots: Vec<Slot<'a>>,
    /// The slots of each table, sorted by key; parents first.
    spans: Vec<(usize, std::ops::Range<usize>)>,
    /// For the stacks that have no slot.
    refused: Vec<(usize, Refusal)>,
    /// What the commit writes back after its deletes, parents first.
    spared: Vec<spare::Spared>,
}

impl<'a> Attempt<'a> {
    fn new(tables: &'a Tables, shadows: &'a Shadows, runs: &'a [Run], care: Care) -> Self {
        let (mut slots, mut spans, mut refused) = (Vec::new(), Vec::new(), Vec::new());
        slots.reserve(runs.iter().map(|run| run.stacks.len()).sum());
        for run in runs {
            let (position, start) = (tables.schema.position(&run.table), slots.len());
            let mut known: Option<&Layout> = None;
            for stack in &run.stacks {
                let (number, layout) =
                    (slots.len() + refused.len(), &*stack.newest.header().layout);
                let table = match position {
                    Some(table) if known.is_some_and(|known| std::ptr::eq(known, layout)) => {
                        Ok(table)
                    }
                    _ => still_in_target(tables, layout),
                };
                match table {
                    Ok(table) => {
                        known = Some(layout);
                        let action =
                            if stack.newest.is_delete() { Action::Delete } else { Action::Upsert };
                        slots.push(Slot { stack, number, table, action, extra: None });
                    }
                    Err(refusal) => refused.push((number, refusal)),
                }
            }
            spans.extend(
                position.filter(|_| slots.len() > start).map(|table| (table, start..slots.len())),
            );
        }
        spans.sort_by_key(|(table, _)| tables.relations[*table].depth);
        Self { tables, shadows, care, slots, spans, refused, spared: Vec::new() }
    }

    async fn decide(&mut self, transaction: &mut dyn Transaction) -> Result<(), TargetError> {
        self.guard(transaction).await?;
        self.spare_children(transaction).await?;
        self.follow_cascades(transaction).await?;
        if self.care.finds_blockers {
            self.find_blockers(transaction).await?;
        }
        self.meet_needs();
        self.read_spared(transaction).await
    }

    fn table(&self, table: usize) -> &'a Table {
        &self.tables.schema.tables()[table]
    }

    fn relations(&self, table: usize) -> &'a Relations {
        &self.tables.relations[table]
    }

    /// The slots of one table.
    fn span(&self, table: usize) -> std::ops::Range<usize> {
        self.spans.iter().find(|(known, _)| *known == table).map_or(0..0, |(_, span)| span.clone())
    }

    /// The slot that changes this row.
    fn changing(&self, table: usize, key: RowView<'_>) -> Option<usize> {
        self.find(table, key).filter(|&slot| self.slots[slot].action != Action::Keep)
    }

    fn find(&self, table: usize, key: RowView<'_>) -> Option<usize> {
        let span = self.span(table);
        let found = self.slots[span.clone()].binary_search_by(|slot| slot.stack.key().cmp(&key));
        found.ok().map(|offset| span.start + offset)
    }

    /// The keys of the rows whose `columns` hold one of `values`, by those values.
    async fn keys_by(
        &self,
        transaction: &mut dyn Transaction,
        table: usize,
        columns: &[usize],
        values: Vec<RowView<'_>>,
        limit: Option<usize>,
    ) -> Result<Map<Row, Vec<Row>>, TargetError> {
        let (mut found, values) = (Map::<Row, Vec<Row>>::default(), distinct(values));
        if values.is_empty() {
            return Ok(found);
        }
        let mut wanted = self.relations(table).key.clone();
        let key_columns = wanted.len();
        let place = |column: &usize| {
            wanted.iter().position(|known| known == column).unwrap_or_else(|| {
                wanted.push(*column);
                wanted.len() - 1
            })
        };
        let places: Vec<usize> = columns.iter().map(place).collect();
        let lookup = Lookup {
            table: self.table(table),
            by: columns,
            values: &values,
            columns: &wanted,
            limit,
        };
        for row in transaction.read(lookup).await? {
            let key = row.view().split_at(key_columns).0.to_row();
            found.entry(row.view().pick(&places)).or_default().push(key);
        }
        Ok(found)
    }

    /// The children that refer to each of `values`. Those with too many to read have no entry.
    async fn children_by(
        &self,
        transaction: &mut dyn Transaction,
        link: &Link,
        values: Vec<RowView<'_>>,
    ) -> Result<Map<Row, Vec<Row>>, TargetError> {
        let (mut children, mut room) = (Map::<Row, Vec<Row>>::default(), 4 * MOST_CHILDREN);
        let mut unread = vec![distinct(values)];
        while let Some(mut values) = unread.pop().filter(|_| room > 0) {
            let found = self
                .keys_by(
                    transaction,
                    link.child,
                    &link.columns,
                    values.clone(),
                    Some(MOST_CHILDREN),
                )
                .await?;
            let count: usize = found.values().map(Vec::len).sum();
            if count < MOST_CHILDREN {
                room = room.saturating_sub(count);
                children
                    .extend(values.iter().map(|values| (values.to_row(), Vec::new())).chain(found));
            } else if values.len() > 1 {
                unread.push(values.split_off(values.len() / 2));
                unread.push(values);
            }
        }
        Ok(children)
    }

    fn fates(self) -> Vec<Fate> {
        let mut fates = vec![Fate::Superseded; self.slots.len() + self.refused.len()];
        for mut slot in self.slots {
            let refusal = slot.extra.as_mut().and_then(|extra| extra.refusal.take());
            fates[slot.number] = match (refusal.zip(slot.extra), slot.action) {
                (Some((refusal, extra)), _) => {
                    let wants = extra.needs.iter().map(|need| need.token).collect();
                    Fate::Blocked {
                        block: Box::new(Block { refusal, wants }),
                        held: Box::new(extra.held),
                    }
                }
                (_, Action::Upsert | Action::Delete) => Fate::Applied,
                (_, Action::Bury | Action::Keep) => Fate::Superseded,
            };
        }
        for (number, refusal) in self.refused {
            fates[number] = Fate::Refused(Box::new(refusal));
        }
        fates
    }
}

/// Whether the schema has the table and the columns of every stack of the run.
pub fn knows(tables: &Tables, run: &Run) -> bool {
    let same_layout = |one: &KeyChanges, other: &KeyChanges| {
        std::sync::Arc::ptr_eq(&one.newest.header().layout, &other.newest.header().layout)
    };
    run.stacks
        .chunk_by(same_layout)
        .all(|stacks| still_in_target(tables, &stacks[0].newest.header().layout).is_ok())
}

fn still_in_target(tables: &Tables, layout: &Layout) -> Result<usize, Refusal> {
    let Some(table) = tables.schema.position(&layout.table) else {
        let message = format!("the target no longer has the table `{}`", layout.table);
        return Err(Refusal::new(Reason::UnknownTable, message));
    };
    match layout.columns.iter().find(|name| tables.schema.tables()[table].position(name).is_none())
    {
        Some(name) => {
            let message = format!("`{}` no longer has the column `{name}`", layout.table);
            Err(Refusal::new(Reason::UnknownColumn, message))
        }
        None => Ok(table),
    }
}

fn distinct(mut values: Vec<RowView<'_>>) -> Vec<RowView<'_>> {
    values.sort_unstable();
    values.dedup();
    values
}

fn has_null(values: &Row) -> bool {
    values.iter().any(|value| value.is_null())
}
