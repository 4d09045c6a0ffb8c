//! A child's upsert that arrives after its parent was deleted, or got another key.
//!
//! MySQL logs no cascade, and the key that the child refers to may be another row's by now. So a
//! parent's shadow row keeps its newest delete and its newest change of key, and the child is
//! compared with those. If it is older than a delete that is known to cascade, it is dropped. If it
//! is older than any other delete, or than a change of key, the files cannot tell what became of
//! it, and it waits for a later change of its own. The opposite order of arrival is handled in
//! [`super::stale_children`].

use std::cmp::Ordering;
use std::collections::HashSet;

use super::{note_delete, unordered};
use crate::model::{Feed, Reason, Refusal, Row, Version};
use crate::schema::relations::{Link, Relations};
use crate::schema::shadow::Held;
use crate::sink::guarded::attempt::needs::Condition;
use crate::sink::guarded::attempt::{Action, Attempt, Result, Settled, Slot};
use crate::sink::guarded::order;

pub(super) const REMEDY: &str =
    "if the source cascades to it, list its table in `unlogged_cascades`";

/// A slot's parent, or a row further above it.
struct Ancestor {
    slot: usize,
    key: Row,
    deleted: Option<Version>,
    /// When a row that had this key last got another.
    moved: Option<Version>,
}

/// Records in the key's history that its row got another key.
pub(super) fn note_move(slot: &mut Slot<'_>, held: &Held, relations: &Relations) {
    let moves = slot.changes.entries().filter(|entry| entry.change().moves_key);
    let Some(moved) = moves.map(|it| it.version()).max_by(|one, other| one.compare(other)) else {
        return;
    };
    let known = held.history.as_deref();
    if slot.is_from_mysql_files()
        && relations.is_referred_to_by_key()
        && moved.is_after(known.and_then(|it| it.moved.as_ref()))
    {
        let extra = slot.extra();
        extra.held = held.clone();
        let history = extra.history.get_or_insert_with(|| known.cloned().unwrap_or_default());
        history.moved = Some(moved.clone());
    }
}

impl Attempt<'_> {
    /// The link's parents, for slots that refer to them by these values. What this commit is about
    /// to record of a parent counts too.
    async fn ancestors(&self, link: &Link, mut slots: Vec<(usize, Row)>) -> Result<Vec<Ancestor>> {
        if !link.to_key {
            let keys = self.parents(link, &slots).await?;
            let by_key = |(slot, values)| Some((slot, keys.get(&values)?.first()?.clone()));
            slots = slots.into_iter().filter_map(by_key).collect();
        }
        let keys = slots.iter().map(|(_, key)| key.view()).collect();
        let held = self.held(self.shadow(link.parent), keys).await?;
        let ancestor = |(slot, key): (usize, Row)| {
            let pending =
                self.find(link.parent, key.view()).filter(|&at| link.unlogged || at != slot);
            let (pending, held) =
                (pending.and_then(|at| self.slots[at].extra.as_ref()), held.get(&key));
            let deleted =
                pending.and_then(|it| it.deleted.clone()).or_else(|| held?.deleted.clone());
            let history =
                pending.and_then(|it| it.history.as_ref()).or_else(|| held?.history.as_deref());
            let moved = history.and_then(|it| it.moved.clone()).filter(|_| link.to_key);
            Ancestor { slot, key, deleted, moved }
        };
        Ok(slots.into_iter().map(ancestor).collect())
    }

    /// Holds the slot back if it is older than the ancestor's change of key, and says whether it is.
    fn hold_if_moved(&mut self, link: &Link, Ancestor { slot, key, moved, .. }: &Ancestor) -> bool {
        let newest = &self.slots[*slot].changes.newest;
        let is_older = moved.as_ref().is_some_and(|moved| order::against(newest, moved).0.is_lt());
        if is_older {
            let message = format!(
                "{}, above it, got another key later, and this row may have followed it unlogged; \
                 backfill its table, or discard this change if the source has no such row",
                self.name(link.parent, key.view())
            );
            self.hold_back(*slot, Refusal::new(Reason::CascadeWaits, message));
        }
        is_older
    }

    /// For a link in `unlogged_cascades`: a child that is older than its parent's delete went with it.
    pub(super) async fn drop_cascaded_children(&mut self, link: &Link) -> Result {
        for parent in self.ancestors(link, self.referring(link)).await? {
            if self.hold_if_moved(link, &parent) {
                continue;
            }
            let Ancestor { slot, key, deleted: Some(deleted), .. } = parent else { continue };
            let (order, ambiguity) = order::against(&self.slots[slot].changes.newest, &deleted);
            let is_older = order.is_lt();
            let may_lose_children = !link.from_key && self.relations(link.child).keeps_deletes();
            if let Some(ambiguity) = ambiguity.filter(|_| is_older) {
                self.hold_back(slot, unordered::refusal(ambiguity, "its parent's delete"));
            } else if is_older && may_lose_children && !self.has_settled(slot, Settled::Wholly) {
                let message =
                    "its parent was deleted later, but a change that moves it away may still come";
                let parent = (link.parent, key.view());
                self.need(slot, Condition::Unmet, parent, Reason::CascadeWaits, message);
            } else {
                if is_older {
                    self.slots[slot].action = Action::Cascade;
                }
                // Its own children went too. One that can move may have been elsewhere at the time.
                if (is_older || link.from_key) && self.shadow(link.child).keeps_deletes {
                    note_delete(&mut self.slots[slot], &deleted);
                }
            }
        }
        Ok(())
    }

    /// Those of the slots that are older than a delete which is known to cascade down to them. A
    /// row in between that has yet to arrive keeps no record of it.
    pub(super) async fn below_later_deletes(
        &self,
        table: usize,
        slots: &[usize],
    ) -> Result<Vec<usize>> {
        let (mut steps, mut seen, mut below) = (Vec::new(), HashSet::new(), Vec::new());
        for link in self.relations(table).parents.iter().filter(|link| link.unlogged) {
            let values = |&at: &usize| self.slots[at].values(self.table(table), &link.columns);
            let children = slots.iter().filter_map(|at| Some((*at, values(at)?)));
            steps.push((link, Vec::from_iter(children.filter(|(_, it)| link.refers_by(it)))));
        }
        while let Some((link, slots)) = steps.pop() {
            if slots.is_empty() {
                continue;
            }
            let ancestors = self.ancestors(link, slots).await?;
            for Ancestor { slot, deleted, .. } in &ancestors {
                let against = |it| order::against(&self.slots[*slot].changes.newest, it);
                let is_older = deleted.as_ref().map(against) == Some((Ordering::Less, None));
                below.extend(is_older.then_some(*slot));
            }
            let parents = &self.relations(link.parent).parents;
            for above in parents.iter().filter(|it| it.unlogged && it.from_key) {
                let slots = self.values_above(above, &ancestors);
                let slots = slots.filter(|it| seen.insert((above.parent, it.clone())));
                steps.push((above, slots.collect()));
            }
        }
        Ok(below)
    }

    /// The values by which the ancestors' keys refer to their own parents.
    fn values_above(
        &self,
        above: &Link,
        ancestors: &[Ancestor],
    ) -> impl Iterator<Item = (usize, Row)> {
        let place = |column| self.relations(above.child).key.iter().position(|it| it == column);
        let places: Vec<usize> = above.columns.iter().filter_map(place).collect();
        ancestors.iter().map(move |it| (it.slot, it.key.view().pick(&places)))
    }

    /// Holds back the table's upserts that are older than a delete or a change of key above them.
    pub(super) async fn hold_late_children(&mut self, table: usize) -> Result {
        if !self.slots[self.span(table)].first().is_some_and(Slot::is_from_mysql_files) {
            return Ok(());
        }
        let (shadows, relations) = (&self.shadows.of_tables, self.relations(table));
        let is_recorded = |link: &&Link| {
            shadows[link.parent].keeps_deletes
                || (shadows[link.parent].keeps_history && link.to_key)
        };
        // Each step is a link, with whether a delete may cascade from its parent down to the slots,
        // and whether it is known to.
        let (mut steps, mut seen, mut late) = (Vec::new(), HashSet::new(), Vec::new());
        for link in relations.parents.iter().filter(is_recorded) {
            if !link.unlogged || self.relations(link.parent).parents.iter().any(|it| it.from_key) {
                steps.push((
                    link,
                    shadows[link.parent].keeps_deletes,
                    link.unlogged,
                    self.referring(link),
                ));
            }
        }
        while let Some((link, may_cascade, unlogged, slots)) = steps.pop() {
            let ancestors = self.ancestors(link, slots).await?;
            // `drop_cascaded_children` has seen to a direct parent in `unlogged_cascades`.
            for ancestor in ancestors.iter().filter(|_| !(unlogged && link.child == table)) {
                let Ancestor { slot, key, deleted, .. } = ancestor;
                let has_moved = self.hold_if_moved(link, ancestor);
                let Some(deleted) = deleted.as_ref().filter(|_| may_cascade && !has_moved) else {
                    continue;
                };
                let (order, ambiguity) = order::against(&self.slots[*slot].changes.newest, deleted);
                if order.is_lt() {
                    let gone_at = (unlogged && ambiguity.is_none()).then(|| deleted.clone());
                    late.push((*slot, gone_at, self.name(link.parent, key.view())));
                }
            }
            // A parent that can move may have been elsewhere when the row above it was deleted.
            let parents = &self.relations(link.parent).parents;
            for above in parents.iter().filter(is_recorded).filter(|it| it.from_key) {
                let may_cascade = may_cascade && above.removes_children();
                let slots: Vec<_> = self
                    .values_above(above, &ancestors)
                    .filter(|it| seen.insert((above.parent, may_cascade, it.clone())))
                    .collect();
                if !slots.is_empty() {
                    steps.push((above, may_cascade, unlogged && above.unlogged, slots));
                }
            }
        }
        let has_children = relations.keeps_deletes();
        for (slot, gone_at, name) in late {
            match gone_at.filter(|_| !(relations.can_leave_a_cascade() && has_children)) {
                Some(deleted) if self.slots[slot].action != Action::Keep => {
                    self.slots[slot].action = Action::Cascade;
                    if has_children {
                        note_delete(&mut self.slots[slot], &deleted);
                    }
                }
                _ => {
                    let message = format!(
                        "{name}, above it, was deleted later; {REMEDY}, and otherwise backfill it"
                    );
                    self.hold_back(slot, Refusal::new(Reason::CascadeWaits, message));
                }
            }
        }
        Ok(())
    }

    /// A row that is written although it is older than the delete that it inherited had moved away
    /// from the deleted parent. If the cascade came first, it took the rows below this one too.
    pub(super) async fn hold_late_moves(&mut self, table: usize) -> Result {
        let mut returning = Vec::new();
        for at in self.span(table) {
            let slot = &mut self.slots[at];
            let newest = &slot.changes.newest;
            if let Some(extra) = slot.extra.as_mut().filter(|_| slot.action == Action::Upsert)
                && extra.held.deleted.take_if(|it| order::against(newest, it).0.is_lt()).is_some()
                && newest.header().shape.feed == Feed::Datastream
            {
                returning.push(at);
            }
        }
        if returning.is_empty() || !self.relations(table).can_leave_a_cascade() {
            return Ok(());
        }
        for link in self.relations(table).children.iter().filter(|link| link.removes_children()) {
            // If the children's keys hold their parent's, their shadows tell whether there were any.
            let (shadow, key) = (&self.shadow(link.child).table, &self.relations(link.child).key);
            let in_shadow =
                |column| Some(shadow.key[key.iter().position(|it| it == column)?].column);
            let by: Vec<usize> = link.columns.iter().filter_map(in_shadow).collect();
            let can_tell = link.from_key && link.to_key;
            let keys = returning.iter().filter(|_| can_tell).map(|&slot| self.key(slot)).collect();
            let had_children = self.keys_by(shadow, &by, keys, None).await?;
            for &slot in &returning {
                if !can_tell || had_children.contains_key(&self.key(slot).to_row()) {
                    let message = format!(
                        "it had moved away from a parent whose delete has since removed it, with any \
                         rows of `{}` below it; backfill both tables",
                        self.table(link.child).name
                    );
                    self.hold_back(slot, Refusal::new(Reason::CascadeWaits, message));
                }
            }
        }
        Ok(())
    }
}
