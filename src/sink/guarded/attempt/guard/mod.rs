//! The shadow guard: no change moves a row backwards.

mod keys;
mod orphans;
mod unordered;

use super::needs::Need;
use super::{Action, Attempt, Map, Settled, Slot, distinct};
use crate::db::target::{TargetError, Transaction};
use crate::model::{Engine, Op, Proof, Reason, Refusal, Row, RowBuilder, RowView, Tag, Version};
use crate::schema::relations::Link;
use crate::schema::shadow::{self, Held, Shadow};
use crate::sink::guarded::collapse::KeyChanges;
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::order;

impl Attempt<'_> {
    /// Decides each slot's action from its shadow row, its table's floor and its parents' deletes.
    pub(super) async fn guard(
        &mut self,
        transaction: &mut dyn Transaction,
    ) -> Result<(), TargetError> {
        let floors = self.read_floors(transaction).await?;
        for (table, span) in self.spans.clone() {
            let (shadow, name) = (&self.shadows.of_tables[table], &self.table(table).name);
            let keys: Vec<_> =
                self.slots[span.clone()].iter().map(|slot| slot.stack.key()).collect();
            let rows = transaction.read(shadow.lookup(&keys)).await?;
            let (held, nothing) = (shadow.parse(&rows), Held::default());
            let (mut questions, mut may_move) = (Vec::new(), Vec::new());
            let relations = self.relations(table);
            for ((at, slot), key) in span.clone().zip(&mut self.slots[span.clone()]).zip(&keys) {
                let floor = floors.iter().find(|((table, shard), _)| {
                    table == &name && *shard == slot.stack.newest.header().shape.shard.as_deref()
                });
                let held = held.get(key).unwrap_or(&nothing);
                let floor = floor.map(|(_, floor)| floor);
                judge(slot, held, floor, shadow.keeps_deletes);
                if shadow.keeps_deletes {
                    note_deletes(slot, relations.keeps_deletes());
                }
                let (stack, identity) = (slot.stack, &slot.stack.newest.header().identity);
                if held.version.is_some()
                    || !stack.older.is_empty()
                    || identity.proof != Proof::Distinct
                {
                    if reaches(&stack.newest, floor) {
                        let asked = unordered::question(slot, held).into_iter();
                        let asked = asked.chain(keys::question(slot, held));
                        questions.extend(asked.map(|question| (at, question)));
                    }
                    orphans::note_reinsert(slot, held, relations, shadow);
                }
                if !identity.anchor.is_empty() {
                    may_move.push(at);
                }
            }
            self.answer(transaction, table, questions).await?;
            self.find_old_keys(transaction, table, may_move).await?;
            for link in self.relations(table).parents.iter().filter(|link| link.unlogged) {
                self.heed_parents_deletes(transaction, link).await?;
            }
            self.hold_late_children(transaction, table).await?;
            if shadow.keeps_deletes {
                self.mind_late_moves(transaction, table).await?;
            }
        }
        self.find_stale_children(transaction).await
    }

    /// Leaves a slot's row as it is. Its changes wait, or turn severe if the reason says so.
    fn hold_back(&mut self, slot: usize, reason: Reason, message: String) {
        let token = self.token(self.slots[slot].table, self.slots[slot].stack.key());
        let slot = &mut self.slots[slot];
        slot.action = Action::Keep;
        let (number, extra) = (slot.number, slot.extra());
        // An older change may be the one in doubt, so none of them counts as superseded yet.
        (extra.held.version, extra.deleted) = (None, None);
        if reason.tag() == Tag::Retry {
            extra.needs.push(Need::unmet(token, reason, message));
        } else if extra.refusal.is_none() {
            let refusal = extra.refusal.insert(Refusal::new(reason, message));
            self.refused.push((number, refusal.clone()));
        }
    }
}

type Floors<'a> = Vec<((&'a String, Option<&'a str>), Version)>;

impl<'a> Attempt<'a> {
    async fn read_floors(
        &self,
        transaction: &mut dyn Transaction,
    ) -> Result<Floors<'a>, TargetError> {
        let Some(floors) = self.shadows.floors.as_ref().filter(|_| !self.slots.is_empty()) else {
            return Ok(Vec::new());
        };
        let mut wanted = Vec::new();
        for slot in &self.slots {
            let stack: &'a KeyChanges = slot.stack;
            let place =
                (&self.table(slot.table).name, stack.newest.header().shape.shard.as_deref());
            if !wanted.iter().rev().any(|known| *known == place) {
                wanted.push(place);
            }
        }
        let keys: Vec<Row> =
            wanted.iter().map(|(table, shard)| shadow::floor_key(table, *shard)).collect();
        let mut held =
            read_shadows(transaction, floors, keys.iter().map(Row::view).collect()).await?;
        let floor = |(place, key)| Some((place, held.remove(key)?.version?));
        Ok(wanted.into_iter().zip(&keys).filter_map(floor).collect())
    }

    /// A child that is older than its parent's newest delete went with it in the source.
    async fn heed_parents_deletes(
        &mut self,
        transaction: &mut dyn Transaction,
        link: &Link,
    ) -> Result<(), TargetError> {
        let table = self.table(link.child);
        let referring = |slot: usize| Some((slot, self.slots[slot].reference(table, link)?));
        let mut children: Vec<(usize, Row)> = self.span(link.child).filter_map(referring).collect();
        if !link.to_key {
            let values = children.iter().map(|(_, values)| values.view()).collect();
            let keys =
                self.keys_by(transaction, link.parent, &link.parent_columns, values, None).await?;
            let by_key = |(slot, values)| Some((slot, keys.get(&values)?.first()?.clone()));
            children = children.into_iter().filter_map(by_key).collect();
        }
        let parents = children.iter().map(|(_, parent)| parent.view()).collect();
        let held = read_shadows(transaction, &self.shadows.of_tables[link.parent], parents).await?;
        for (slot, parent) in children {
            let pending = self
                .find(link.parent, parent.view())
                .and_then(|parent| self.slots[parent].extra.as_ref()?.deleted.clone());
            let Some(deleted) = pending.or_else(|| held.get(&parent)?.deleted.clone()) else {
                continue;
            };
            let (order, doubt) = order::against(&self.slots[slot].stack.newest, &deleted);
            let is_older = order.is_lt();
            if let Some(doubt) = doubt.filter(|_| is_older) {
                let (reason, message) = unordered::refusal(doubt, "its parent's delete");
                self.hold_back(slot, reason, message);
                continue;
            }
            let may_lose_children = !link.from_key && self.relations(link.child).keeps_deletes();
            if is_older && may_lose_children && !self.has_settled(slot, Settled::Wholly) {
                let message =
                    "its parent was deleted later, but a change that moves it away may still come";
                let need = Need::unmet(
                    self.token(link.parent, parent.view()),
                    Reason::CascadeWaits,
                    message.into(),
                );
                self.slots[slot].extra().needs.push(need);
                continue;
            }
            let slot = &mut self.slots[slot];
            if is_older {
                slot.action = Action::Bury;
            }
            // Its own children went too. One that can move may have been elsewhere at the time.
            if (is_older || link.from_key) && self.shadows.of_tables[link.child].keeps_deletes {
                note_delete(slot, &deleted);
            }
        }
        Ok(())
    }
}

/// What the shadow holds for these keys.
pub(super) async fn read_shadows(
    transaction: &mut dyn Transaction,
    shadow: &Shadow,
    keys: Vec<RowView<'_>>,
) -> Result<Map<Row, Held>, TargetError> {
    let keys = distinct(keys);
    if keys.is_empty() {
        return Ok(Map::default());
    }
    let rows = transaction.read(shadow.lookup(&keys)).await?;
    Ok(shadow.parse(&rows).into_iter().map(|(key, held)| (key.to_row(), held)).collect())
}

#[inline]
fn reaches(entry: &Entry, floor: Option<&Version>) -> bool {
    floor.is_none_or(|floor| entry.version().compare(floor).is_ge())
}

#[inline]
fn judge(slot: &mut Slot<'_>, held: &Held, floor: Option<&Version>, keeps_deletes: bool) {
    let is_fresh = |entry: &&Entry| {
        held.version.as_ref().is_none_or(|held| order::replaces(entry, held))
            && reaches(entry, floor)
    };
    let stack = slot.stack;
    if !is_fresh(&&stack.newest) {
        slot.action = Action::Keep;
    } else if slot.action == Action::Upsert && !stack.older.is_empty() {
        merge_columns(slot, stack.older.iter().filter(is_fresh).collect());
    }
    // Only the older entries of a blocked stack and the shadows of parents need it later.
    if keeps_deletes || !stack.older.is_empty() {
        slot.extra().held = held.clone();
    }
}

/// A row that only left the filter has lost no child in the source, so unless cascades are
/// `unlogged`, it does not count.
fn note_deletes(slot: &mut Slot<'_>, unlogged: bool) {
    let stack = slot.stack;
    let deletes = stack.entries().filter(|entry| {
        entry.is_delete()
            && (unlogged || entry.change().op == Op::Delete)
            && !entry.change().moves_key
            && !is_split_update(stack, entry)
    });
    deletes.for_each(|delete| note_delete(slot, delete.version()));
}

fn note_delete(slot: &mut Slot<'_>, version: &Version) {
    let extra = slot.extra();
    let newest = extra.deleted.as_ref().or(extra.held.deleted.as_ref());
    if newest.is_none_or(|newest| version.compare(newest).is_gt()) {
        extra.deleted = Some(version.clone());
    }
}

/// TiCDC writes an update of a unique key as a delete and an insert in one transaction.
fn is_split_update(stack: &KeyChanges, delete: &Entry) -> bool {
    let transaction = |entry: &Entry| entry.version().transaction();
    delete.header().shape.engine == Engine::TiDb
        && stack
            .entries()
            .any(|entry| !entry.is_delete() && transaction(entry) == transaction(delete))
}

/// Adds the columns that only older changes give, each from the newest that has it, as if every
/// change since the last delete had been written in turn.
fn merge_columns(slot: &mut Slot<'_>, mut older: Vec<&Entry>) {
    let newest = |entries: &[&Entry], wanted: &dyn Fn(&Entry) -> bool| {
        let candidates = entries.iter().enumerate().filter(|(_, entry)| wanted(entry));
        candidates
            .max_by(|(_, one), (_, other)| one.version().compare(other.version()))
            .map(|(at, _)| at)
    };
    if older.iter().all(|entry| entry.header().layout == slot.stack.newest.header().layout) {
        return;
    }
    if let Some(delete) = newest(&older, &Entry::is_delete).map(|at| older[at].version()) {
        older.retain(|entry| !entry.is_delete() && entry.version().compare(delete).is_ge());
    }
    let (mut layout, mut builder) = (slot.written().0.clone(), RowBuilder::default());
    builder.extend(slot.written().1);
    while let Some(at) = newest(&older, &|entry| {
        entry.header().layout.columns.iter().any(|name| !layout.columns.contains(name))
    }) {
        for (name, value) in older[at].header().layout.columns.iter().zip(older[at].row().iter()) {
            if !layout.columns.contains(name) {
                layout.columns.push(name.clone());
                builder.push(value);
            }
        }
        older.swap_remove(at);
    }
    slot.extra().merged = Some((layout, builder.finish()));
}
