//! Children that are older than a delete of their parent, when MySQL's files bring the parent back.
//!
//! MySQL logs no cascade, so such a child may be gone in the source, or be there still, as when only
//! the target has the constraint. Its own change may also be on its way. So whichever of the two
//! arrives last waits: the delete finds the children in the target, and a child finds the delete in
//! its parent's shadow. Children in `unlogged_cascades` are known to be gone, and never wait here,
//! unless the parent only changed its key and may have taken them along.

use std::collections::HashSet;

use super::{note_delete, read_shadows};
use crate::db::target::{Lookup, TargetError, Transaction};
use crate::model::{Feed, Op, Reason, Row, Version, VersionKind};
use crate::schema::relations::{Link, Relations};
use crate::schema::shadow::{Held, Shadow};
use crate::sink::guarded::attempt::needs::Need;
use crate::sink::guarded::attempt::{Action, Attempt, Slot, distinct};
use crate::sink::guarded::collapse::KeyChanges;
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::order;

const REMEDY: &str = "if the source cascades to it, list its table in `unlogged_cascades`";

fn is_from_mysql(slot: &Slot<'_>) -> bool {
    slot.version().kind() == VersionKind::MySql
}

/// A row that is inserted a second time was deleted in between, by a cascade if nothing says so.
pub(super) fn note_reinsert(
    slot: &mut Slot<'_>,
    held: &Held,
    relations: &Relations,
    shadow: &Shadow,
) {
    if !shadow.keeps_deletes
        || !is_from_mysql(slot)
        || relations.keeps_deletes()
        || !relations.parents.iter().any(Link::removes_children)
    {
        return;
    }
    let stack = slot.stack;
    let is_insert = |it: &&Entry| it.change().op == Op::Insert && !it.version().is_backfill();
    for insert in stack.entries().filter(is_insert).map(Entry::version) {
        let precedes = |other: &Version| {
            other.compare(insert).is_lt()
                && (!other.is_backfill() || other.seconds() < insert.seconds())
        };
        if held.version.iter().chain(stack.entries().map(Entry::version)).any(precedes) {
            note_delete(slot, insert);
        }
    }
}

/// The newest delete of a row that stays, which no cascade in the target will follow.
fn hidden_delete<'s>(slot: &'s Slot<'_>) -> Option<&'s Version> {
    let deletes = slot.stack.entries().filter(|entry| entry.change().op == Op::Delete);
    let noted = slot.extra.as_ref().and_then(|extra| extra.deleted.as_ref());
    deletes.map(Entry::version).chain(noted).max_by(|one, other| one.compare(other))
}

/// The first of the stack's deletes that a child of this version has lived to see.
fn next_delete<'s>(stack: &'s KeyChanges, child: Option<&Version>) -> Option<&'s Entry> {
    let deletes = stack.entries().filter(|entry| {
        entry.change().op == Op::Delete
            && child.is_none_or(|child| child.compare(entry.version()).is_lt())
    });
    deletes.min_by(|one, other| one.version().compare(other.version()))
}

/// The letter of a row that is back over an older `child`.
fn outlived(child: &str, has_moved: bool, has_delete: bool) -> String {
    if has_moved {
        return format!(
            "the row that had this key got another, and {child} may have followed it unlogged; \
             backfill that table, and delete the child in the target if the source has none such"
        );
    }
    let otherwise = match has_delete {
        true => "discard the letter of the DELETE, and no other",
        false => "backfill it",
    };
    format!(
        "the row was deleted and is back, but {child} is from before; {REMEDY}, and if the source \
         keeps it, {otherwise}"
    )
}

impl<'a> Attempt<'a> {
    /// Holds back the table's upserts that are older than a delete of a row above them.
    pub(super) async fn hold_late_children(
        &mut self,
        transaction: &mut dyn Transaction,
        table: usize,
    ) -> Result<(), TargetError> {
        let span = self.span(table);
        if !self.slots[span.clone()].first().is_some_and(is_from_mysql) {
            return Ok(());
        }
        let is_marked = |link: &&Link| self.shadows.of_tables[link.parent].keeps_deletes;
        // With each link goes whether the source is known to cascade from there down to the slots.
        let (mut steps, mut seen) = (Vec::new(), HashSet::new());
        for link in self.relations(table).parents.iter().filter(is_marked) {
            // The guard has seen to a direct parent in `unlogged_cascades`.
            if !link.unlogged || self.relations(link.parent).parents.iter().any(|it| it.from_key) {
                let referring =
                    |at: usize| Some((at, self.slots[at].reference(self.table(table), link)?));
                let children: Vec<(usize, Row)> = span.clone().filter_map(referring).collect();
                steps.push((link, link.unlogged, children));
            }
        }
        let mut late = Vec::new();
        while let Some((link, unlogged, mut children)) = steps.pop() {
            if !link.to_key {
                let values = children.iter().map(|(_, values)| values.view()).collect();
                let keys = self
                    .keys_by(transaction, link.parent, &link.parent_columns, values, None)
                    .await?;
                let by_key = |(slot, values)| Some((slot, keys.get(&values)?.first()?.clone()));
                children = children.into_iter().filter_map(by_key).collect();
            }
            let asking = if unlogged && link.child == table { &[][..] } else { &children };
            let parents = asking.iter().map(|(_, parent)| parent.view()).collect();
            let held =
                read_shadows(transaction, &self.shadows.of_tables[link.parent], parents).await?;
            for (slot, parent) in asking {
                let pending = self.find(link.parent, parent.view()).filter(|own| own != slot);
                let pending =
                    pending.and_then(|at| self.slots[at].extra.as_ref()?.deleted.as_ref());
                let deleted = pending.or_else(|| held.get(parent)?.deleted.as_ref());
                let newest = &self.slots[*slot].stack.newest;
                if let Some(deleted) = deleted.filter(|it| order::against(newest, it).0.is_lt()) {
                    let is_gone = unlogged && order::against(newest, deleted).1.is_none();
                    let name = &self.table(link.parent).name;
                    let message = format!(
                        "`{name}` ({}), above it, was deleted later; {REMEDY}, and otherwise backfill it",
                        parent.view()
                    );
                    late.push((*slot, is_gone.then(|| deleted.clone()), message));
                }
            }
            // A parent that can move may have been elsewhere when the row above it was deleted.
            let Relations { key, parents, .. } = self.relations(link.parent);
            for above in
                parents.iter().filter(is_marked).filter(|it| it.from_key && it.removes_children())
            {
                let places: Vec<usize> = above
                    .columns
                    .iter()
                    .filter_map(|column| key.iter().position(|it| it == column))
                    .collect();
                let climbing =
                    children.iter().map(|(slot, parent)| (*slot, parent.view().pick(&places)));
                let climbing: Vec<_> =
                    climbing.filter(|it| seen.insert((above.parent, it.clone()))).collect();
                steps.extend((!climbing.is_empty()).then_some((
                    above,
                    unlogged && above.unlogged,
                    climbing,
                )));
            }
        }
        let can_move = self.relations(table).parents.iter().any(|it| it.unlogged && !it.from_key);
        let has_children = self.relations(table).keeps_deletes();
        for (slot, gone_at, message) in late {
            match gone_at.filter(|_| !(can_move && has_children)) {
                Some(deleted) if self.slots[slot].action != Action::Keep => {
                    self.slots[slot].action = Action::Bury;
                    if has_children {
                        note_delete(&mut self.slots[slot], &deleted);
                    }
                }
                _ => self.hold_back(slot, Reason::CascadeWaits, message),
            }
        }
        Ok(())
    }

    /// Makes a delete that is superseded wait while rows below it are older than it.
    pub(super) async fn find_stale_children(
        &mut self,
        transaction: &mut dyn Transaction,
    ) -> Result<(), TargetError> {
        let mut levels = Vec::new();
        for (table, span) in &self.spans {
            let is_mysql = self.slots[span.clone()].first().is_some_and(is_from_mysql);
            if is_mysql && !self.relations(*table).children.is_empty() {
                let hiding = span.clone().filter_map(|at| {
                    let slot = &self.slots[at];
                    let deleted = hidden_delete(slot).filter(|_| !slot.removes_row())?;
                    Some((at, deleted.clone(), slot.stack.key().to_row()))
                });
                levels.push((*table, hiding.collect::<Vec<_>>()));
            }
        }
        let mut seen = HashSet::new();
        while let Some((table, parents)) = levels.pop() {
            for link in self.relations(table).children.iter().filter(|_| !parents.is_empty()) {
                let mut newer = self.check_children(transaction, link, &parents).await?;
                newer.retain(|(slot, _, key)| {
                    link.from_key && seen.insert((*slot, link.child, key.clone()))
                });
                levels.push((link.child, newer));
            }
        }
        Ok(())
    }

    /// Each of `parents` is a slot, its delete, and a key at or below it. Gives the same for the
    /// children that are newer than the delete.
    async fn check_children(
        &mut self,
        transaction: &mut dyn Transaction,
        link: &Link,
        parents: &[(usize, Version, Row)],
    ) -> Result<Vec<(usize, Version, Row)>, TargetError> {
        let keys: Vec<_> = parents.iter().map(|(_, _, key)| key.view()).collect();
        let referenced = self.referenced(transaction, link, &keys).await?;
        let values = referenced.iter().flatten().map(Row::view).collect();
        let children = self.children_by(transaction, link, values).await?;
        let keys = children.values().flatten().map(Row::view).collect();
        let held = read_shadows(transaction, &self.shadows.of_tables[link.child], keys).await?;
        let (child_table, mut newer) = (self.table(link.child), Vec::new());
        for ((slot, deleted, _), values) in parents.iter().zip(&referenced) {
            let Some(values) = values else { continue };
            for key in self.read_children(*slot, link, children.get(values)) {
                let is_newer = |version: &Version| version.compare(deleted).is_ge();
                let version = held.get(key).and_then(|held| held.version.as_ref());
                if version.is_some_and(is_newer) {
                    newer.push((*slot, deleted.clone(), key.clone()));
                    continue;
                }
                let changing = self.changing(link.child, key.view());
                let renewed = changing.filter(|&at| {
                    self.slots[at].action == Action::Upsert && is_newer(self.slots[at].version())
                });
                newer.extend(renewed.map(|_| (*slot, deleted.clone(), key.clone())));
                let leaves = |&at: &usize| {
                    let own = &self.slots[at];
                    own.removes_row()
                        || own.values(child_table, &link.columns).is_some_and(|new| new != *values)
                };
                let by = renewed.or(changing.filter(leaves));
                let delete = next_delete(self.slots[*slot].stack, version);
                let has_moved = link.to_key && delete.is_some_and(|it| it.change().moves_key);
                if (!link.unlogged || has_moved) && by != Some(*slot) {
                    let child = format!("`{}` ({})", child_table.name, key.view());
                    let message = outlived(&child, has_moved, delete.is_some());
                    let need = Need::met_by(
                        by,
                        self.token(link.child, key.view()),
                        Reason::CascadeWaits,
                        message,
                    );
                    self.slots[*slot].extra().needs.push(need);
                }
            }
        }
        Ok(newer)
    }

    /// A row that is written although it is older than its mark had moved away from the deleted
    /// parent. From files that move can come after the cascade, which took the rows below it too.
    pub(super) async fn mind_late_moves(
        &mut self,
        transaction: &mut dyn Transaction,
        table: usize,
    ) -> Result<(), TargetError> {
        let mut returning = Vec::new();
        for at in self.span(table) {
            let slot = &mut self.slots[at];
            let newest = &slot.stack.newest;
            if let Some(extra) = slot.extra.as_mut().filter(|_| slot.action == Action::Upsert)
                && extra.held.deleted.take_if(|it| order::against(newest, it).0.is_lt()).is_some()
                && newest.header().shape.feed == Feed::Datastream
            {
                returning.push(at);
            }
        }
        let Relations { parents, children, .. } = self.relations(table);
        if returning.is_empty() || !parents.iter().any(|link| link.unlogged && !link.from_key) {
            return Ok(());
        }
        for link in children.iter().filter(|link| link.removes_children()) {
            let had_children = self.once_referred_to(transaction, link, &returning).await?;
            for &slot in &returning {
                let key = self.slots[slot].stack.key().to_row();
                if had_children.as_ref().is_none_or(|keys| keys.contains(&key)) {
                    let message = format!(
                        "it had moved away from a parent whose delete has since removed it, with any \
                         rows of `{}` below it; backfill both tables",
                        self.table(link.child).name
                    );
                    self.hold_back(slot, Reason::CascadeWaits, message);
                }
            }
        }
        Ok(())
    }

    /// The keys of those slots that have ever had a child, if the children's shadows can tell.
    async fn once_referred_to(
        &self,
        transaction: &mut dyn Transaction,
        link: &Link,
        slots: &[usize],
    ) -> Result<Option<HashSet<Row>>, TargetError> {
        if !link.from_key || !link.to_key {
            return Ok(None);
        }
        let (table, key) =
            (&self.shadows.of_tables[link.child].table, &self.relations(link.child).key);
        let in_shadow =
            |column| Some(table.key.get(key.iter().position(|it| it == column)?)?.column);
        let by: Vec<usize> = link.columns.iter().filter_map(in_shadow).collect();
        let values = distinct(slots.iter().map(|&slot| self.slots[slot].stack.key()).collect());
        let lookup = Lookup { table, by: &by, values: &values, columns: &by, limit: None };
        Ok(Some(transaction.read(lookup).await?.into_iter().collect()))
    }
}
