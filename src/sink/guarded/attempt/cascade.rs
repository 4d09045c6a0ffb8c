//! What a delete takes with it, and whether it may, where the source cascades unseen and cannot be
//! asked. Any other delete takes nothing; see [`super::spare`].
//!
//! A cascade escapes the guard, so a delete first reads the rows that it would reach. It never
//! removes one that is newer than itself. It removes an older one at once only where the source is
//! known to have done the same unlogged; otherwise it waits for the input to settle, since that
//! row's own change may still move it elsewhere. A move that comes too late brings the row back,
//! but not the rows below it, so a row that can move and has children gets more care still.

use std::collections::HashSet;

use super::guard::read_shadows;
use super::needs::Need;
use super::{Attempt, MOST_CHILDREN, Map, Settled, distinct, has_null};
use crate::db::target::{Lookup, TargetError, Transaction};
use crate::model::{Reason, Row, RowView, Timestamp, Version};
use crate::schema::relations::Link;
use crate::schema::shadow::Held;

/// Datastream may take this many seconds to deliver a change.
const LONGEST_DELAY: i64 = 600;

/// A row that goes because a row above it was deleted.
pub(super) struct Removal {
    pub table: usize,
    pub key: Row,
    /// The target's own cascade removes it, so it needs no mutation.
    pub by_target: bool,
}

/// A deleted row, or one that its delete reaches.
struct Reached<'a> {
    slot: usize,
    table: usize,
    key: Row,
    /// The row above it, and how it hangs there.
    above: Option<(usize, &'a Link)>,
    held: Held,
    is_newer: bool,
    /// It goes, unless a row below it must stay.
    goes: bool,
    has_children: bool,
}

impl<'a> Attempt<'a> {
    pub(super) async fn follow_cascades(
        &mut self,
        transaction: &mut dyn Transaction,
    ) -> Result<(), TargetError> {
        let mut reached: Vec<Reached<'a>> = Vec::new();
        for (table, span) in &self.spans {
            if self.relations(*table).children.iter().any(Link::removes_children) {
                let deleting = span.clone().filter(|&slot| self.deleted_at(slot).is_some());
                reached.extend(deleting.map(|slot| Reached {
                    slot,
                    table: *table,
                    key: self.slots[slot].stack.key().to_row(),
                    above: None,
                    held: Held::default(),
                    is_newer: false,
                    goes: self.slots[slot].removes_row(),
                    has_children: false,
                }));
            }
        }
        let mut seen: HashSet<(usize, usize, Row)> = HashSet::new();
        let mut level = 0..reached.len();
        while !level.is_empty() {
            let mut tables: Vec<usize> =
                reached[level.clone()].iter().map(|row| row.table).collect();
            tables.sort_unstable();
            tables.dedup();
            for link in tables.into_iter().flat_map(|table| &self.tables.relations[table].children)
            {
                // A row that stays loses only the children that the source is known to have lost.
                let follows = |row: &Reached<'_>| {
                    let is_spared = row.above.is_none() && self.spares(row.slot, link);
                    link.unlogged || (link.cascades && row.goes && !is_spared)
                };
                let parents = level
                    .clone()
                    .filter(|&at| reached[at].table == link.parent && follows(&reached[at]));
                let parents: Vec<usize> = parents.collect();
                self.reach(transaction, link, &parents, &mut reached, &mut seen).await?;
            }
            level = level.end..reached.len();
        }
        self.decide_removals(reached);
        Ok(())
    }

    /// The version at which the slot's row was deleted, if that is news to the rows below it.
    fn deleted_at(&self, slot: usize) -> Option<&Version> {
        let slot = &self.slots[slot];
        let noted = slot.extra.as_ref().and_then(|extra| extra.deleted.as_ref());
        noted.or(slot.removes_row().then(|| slot.version()))
    }

    /// Adds the children of `parents` to `reached`.
    async fn reach(
        &mut self,
        transaction: &mut dyn Transaction,
        link: &'a Link,
        parents: &[usize],
        reached: &mut Vec<Reached<'a>>,
        seen: &mut HashSet<(usize, usize, Row)>,
    ) -> Result<(), TargetError> {
        let keys: Vec<_> = parents.iter().map(|&at| reached[at].key.view()).collect();
        let referenced = self.referenced(transaction, link, &keys).await?;
        let values = referenced.iter().flatten().map(Row::view).collect();
        let children = self.children_by(transaction, link, values).await?;
        let shadow = &self.shadows.of_tables[link.child];
        let held =
            read_shadows(transaction, shadow, children.values().flatten().map(Row::view).collect())
                .await?;
        let arriving = self.arriving(link);
        for (&parent, values) in parents.iter().zip(&referenced) {
            let Some(values) = values else { continue };
            let (slot, parent_goes) = (reached[parent].slot, reached[parent].goes);
            if parent_goes {
                self.wait_for_new_children(slot, link, arriving.get(values));
            }
            for key in self.read_children(slot, link, children.get(values)) {
                let held = held.get(key).cloned().unwrap_or_default();
                if let Some(changing) = self.changing(link.child, key.view()) {
                    // Its own change decides what becomes of it, and of the rows below it.
                    if parent_goes && changing != slot {
                        self.wait_for_child(slot, link, values, key.view());
                    }
                    continue;
                }
                let deleted = self.deleted_at(slot);
                let is_newer = held
                    .version
                    .as_ref()
                    .zip(deleted)
                    .is_some_and(|(held, deleted)| held.compare(deleted).is_gt());
                // A newer row that can move may have been elsewhere when its parent was deleted.
                let is_involved = !is_newer || parent_goes || link.from_key;
                if is_involved && seen.insert((slot, link.child, key.clone())) {
                    reached[parent].has_children = true;
                    reached.push(Reached {
                        slot,
                        table: link.child,
                        key: key.clone(),
                        above: Some((parent, link)),
                        held,
                        is_newer,
                        goes: !is_newer,
                        has_children: false,
                    });
                }
            }
        }
        Ok(())
    }

    /// For each parent's key, the values that its children refer to it by.
    pub(super) async fn referenced(
        &self,
        transaction: &mut dyn Transaction,
        link: &Link,
        keys: &[RowView<'_>],
    ) -> Result<Vec<Option<Row>>, TargetError> {
        let refers = |values: &Row| link.interleaved || !has_null(values);
        if link.to_key || keys.is_empty() {
            return Ok(keys.iter().map(|key| Some(key.to_row()).filter(refers)).collect());
        }
        let (key, values) = (&self.relations(link.parent).key, distinct(keys.to_vec()));
        let others: Vec<usize> =
            link.parent_columns.iter().copied().filter(|column| !key.contains(column)).collect();
        let columns = [key.as_slice(), &others].concat();
        let place = |column: &usize| columns.iter().position(|known| known == column);
        let places: Vec<usize> = link.parent_columns.iter().filter_map(place).collect();
        let lookup = Lookup {
            table: self.table(link.parent),
            by: key,
            values: &values,
            columns: &columns,
            limit: None,
        };
        let rows = transaction.read(lookup).await?;
        let by_key: Map<_, _> =
            rows.iter().map(|row| (row.view().split_at(key.len()).0, row.view())).collect();
        Ok(keys.iter().map(|key| Some(by_key.get(key)?.pick(&places)).filter(refers)).collect())
    }

    fn decide_removals(&mut self, mut reached: Vec<Reached<'a>>) {
        for at in (0..reached.len()).rev() {
            let Some((parent, link)) = reached[at].above else { continue };
            if !reached[at].goes
                && std::mem::replace(&mut reached[parent].goes, false)
                && reached[parent].above.is_none()
            {
                let message = format!(
                    "the delete would take a newer row of `{}` with it, at or below ({})",
                    self.table(link.child).name,
                    reached[at].key.view()
                );
                let need = Need::unmet(
                    self.token(link.child, reached[at].key.view()),
                    Reason::CascadeWaits,
                    message,
                );
                self.slots[reached[at].slot].extra().needs.push(need);
            }
        }
        let parents_go: Vec<bool> = reached
            .iter()
            .map(|row| row.above.is_some_and(|(parent, _)| reached[parent].goes))
            .collect();
        for (row, parent_goes) in reached.into_iter().zip(parents_go).rev() {
            let Some((_, link)) = row.above else { continue };
            let token = self.token(row.table, row.key.view());
            let objection = self.objection(&row, link, token).filter(|_| row.goes).map(|why| {
                let (table, key) = (&self.table(row.table).name, row.key.view());
                format!("the delete would take `{table}` ({key}) with it, {why}")
            });
            let extra = self.slots[row.slot].extra();
            if let Some(message) = objection.filter(|_| extra.needs.iter().all(Need::may_be_met)) {
                extra.needs.push(Need::unmet(token, Reason::CascadeWaits, message));
            }
            let learns = link.unlogged && (link.from_key || !row.is_newer);
            if learns && self.shadows.of_tables[row.table].keeps_deletes {
                extra.marks.push((row.table, row.key.clone(), row.held));
            }
            if row.goes {
                extra.removals.push(Removal {
                    table: row.table,
                    key: row.key,
                    by_target: link.cascades && parent_goes,
                });
            }
        }
    }

    /// Why an older row may not go yet.
    fn objection(&self, row: &Reached<'_>, link: &Link, token: u64) -> Option<&'static str> {
        if self.only_moves_key(row.slot) {
            return Some("but the source only changed the parent's key; backfill the children");
        }
        if !link.unlogged && !self.hides_cascades(row.slot) {
            return Some("which the source has not deleted");
        }
        let may_lose_children =
            !link.from_key && (row.has_children || self.relations(row.table).keeps_deletes());
        let may_go = match (link.unlogged, may_lose_children) {
            (true, false) => true,
            (false, false) => self.has_settled(row.slot, Settled::Quiet),
            (true, true) => {
                self.has_settled(row.slot, Settled::Wholly)
                    && !self.care.waiting.as_ref().is_some_and(|waiting| waiting.contains(&token))
            }
            (false, true) => {
                return Some(
                    "and its children; deliver its own change, or list its table in `unlogged_cascades`",
                );
            }
        };
        (!may_go).then_some("whose own change may still come")
    }

    /// Whether the slot's row lives on under another key, and was not deleted before that.
    pub(super) fn only_moves_key(&self, slot: usize) -> bool {
        let slot = &self.slots[slot];
        let has_own_delete = slot.extra.as_ref().is_some_and(|extra| extra.deleted.is_some());
        slot.stack.newest.change().moves_key && !has_own_delete
    }

    /// Whether the input has settled that far, or the slot has waited as long as a change can take.
    pub(super) fn has_settled(&self, slot: usize, wanted: Settled) -> bool {
        let since =
            self.slots[slot].stack.entries().filter_map(|entry| entry.waiting_since()).min();
        let has_waited = since.is_some_and(|since| {
            Timestamp::now().seconds().saturating_sub(since.seconds()) >= LONGEST_DELAY
        });
        self.care.settled >= wanted || (self.care.settled >= Settled::Listed && has_waited)
    }

    /// The children that were read for a delete. If there were too many to read, it waits.
    pub(super) fn read_children<'c>(
        &mut self,
        slot: usize,
        link: &Link,
        children: Option<&'c Vec<Row>>,
    ) -> &'c [Row] {
        if children.is_none() {
            let message = format!(
                "too many rows of `{}` refer to this row to examine; from {MOST_CHILDREN} on, remove them in the target yourself",
                self.table(link.child).name
            );
            self.slots[slot].extra().needs.push(Need::unmet(0, remaining(link), message));
        }
        children.map_or(&[], Vec::as_slice)
    }

    /// The delete goes ahead only with the change that deletes this child or moves it away.
    pub(super) fn wait_for_child(
        &mut self,
        slot: usize,
        link: &Link,
        values: &Row,
        child: RowView<'_>,
    ) {
        let table = self.table(link.child);
        let leaves = |&changing: &usize| {
            let changing = &self.slots[changing];
            changing.removes_row()
                || changing.values(table, &link.columns).is_some_and(|new| new != *values)
        };
        let message = format!("`{}` ({child}) still refers to this row", table.name);
        let by = self.changing(link.child, child).filter(leaves);
        let need = Need::met_by(by, self.token(link.child, child), remaining(link), message);
        self.slots[slot].extra().needs.push(need);
    }

    /// The slots that write a child, by the parent that each refers to.
    pub(super) fn arriving(&self, link: &Link) -> Map<Row, Vec<usize>> {
        let mut arriving = Map::<Row, Vec<usize>>::default();
        for child in self.span(link.child) {
            if let Some(values) = self.slots[child].reference(self.table(link.child), link) {
                arriving.entry(values).or_default().push(child);
            }
        }
        arriving
    }

    /// The delete yields to the children that this commit would give its row.
    pub(super) fn wait_for_new_children(
        &mut self,
        slot: usize,
        link: &Link,
        children: Option<&Vec<usize>>,
    ) {
        for &child in children.into_iter().flatten() {
            let key = self.slots[child].stack.key();
            let message = format!("`{}` ({key}) refers to this row", self.table(link.child).name);
            let need =
                Need::yields_to(child, self.token(link.child, key), remaining(link), message);
            self.slots[slot].extra().needs.push(need);
        }
    }
}

fn remaining(link: &Link) -> Reason {
    if link.removes_children() { Reason::CascadeWaits } else { Reason::RemainingChild }
}
