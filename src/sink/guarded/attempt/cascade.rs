//! What a delete takes with it, where the source cascades without logging it and cannot be asked.
//! Any other delete takes nothing; see [`super::spare`].
//!
//! A cascade in the target bypasses the guard: it removes rows whatever their versions. So a delete
//! first reads, in its own transaction, every row that it would reach. It is right to remove one
//! only if the source did, that is, if the row still had this parent when the parent was deleted.
//!
//! - A row that is newer than the delete belongs to a later parent with the same key. The delete
//!   waits, and that parent's insert will supersede it.
//! - An older row may have moved to another parent by a change that has yet to arrive. If it is
//!   removed all the same, that change brings it back, since a cascade leaves its shadow row as it
//!   was. So it goes at once if its table is in `unlogged_cascades`, and otherwise once the input
//!   has settled.
//! - A late move does not bring back the rows below the one that moved. So a row that can move and
//!   has children goes only if it is in `unlogged_cascades` and no more input is expected.

use std::collections::{BTreeSet, HashSet};

use super::needs::Condition;
use super::reads::all_keys;
use super::{Attempt, Result, Settled, by_value, row_id};
use crate::model::{Reason, Row, Timestamp, Version};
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
#[derive(Default)]
struct Reached<'a> {
    /// The slot of the delete.
    slot: usize,
    table: usize,
    key: Row,
    /// Its parent among the reached rows, and the link to it.
    above: Option<(usize, &'a Link)>,
    held: Held,
    is_newer: bool,
    /// It goes, unless a row below it must stay.
    goes: bool,
    has_children: bool,
}

impl<'a> Attempt<'a> {
    pub(super) async fn follow_cascades(&mut self) -> Result {
        let mut reached: Vec<Reached<'a>> = Vec::new();
        for (table, span) in self.spans.clone() {
            if self.relations(table).children.iter().any(Link::removes_children) {
                for slot in span.filter(|&slot| self.deleted_at(slot).is_some()) {
                    let (key, goes) = (self.key(slot).to_row(), self.slots[slot].removes_row());
                    reached.push(Reached { slot, table, key, goes, ..Reached::default() });
                }
            }
        }
        let (mut seen, mut level) = (HashSet::new(), 0..reached.len());
        while !level.is_empty() {
            let tables: BTreeSet<_> = reached[level.clone()].iter().map(|row| row.table).collect();
            for table in tables {
                for link in &self.relations(table).children {
                    // A row that stays loses only the children that the source is known to have lost.
                    let follows = |&at: &usize| {
                        let row = &reached[at];
                        let is_spared = row.above.is_none() && self.slots[row.slot].spares(link);
                        row.table == table
                            && (link.unlogged || (link.cascades && row.goes && !is_spared))
                    };
                    let parents: Vec<usize> = level.clone().filter(follows).collect();
                    self.reach(link, &parents, &mut reached, &mut seen).await?;
                }
            }
            level = level.end..reached.len();
        }
        self.decide_removals(reached);
        Ok(())
    }

    /// The version at which the slot's row was deleted, unless the rows below it already know.
    fn deleted_at(&self, slot: usize) -> Option<&Version> {
        let slot = &self.slots[slot];
        slot.deleted().or(slot.removes_row().then(|| slot.version()))
    }

    /// Adds the children of `parents` to `reached`.
    async fn reach(
        &mut self,
        link: &'a Link,
        parents: &[usize],
        reached: &mut Vec<Reached<'a>>,
        seen: &mut HashSet<(usize, usize, Row)>,
    ) -> Result {
        let (table, keys) =
            (link.child, parents.iter().map(|&at| reached[at].key.view()).collect());
        let (referenced, children) = self.children(link, keys).await?;
        let held = self.held(self.shadow(table), all_keys(&children)).await?;
        let arriving = by_value(self.referring(link));
        for (&parent, values) in parents.iter().zip(&referenced) {
            let Some(values) = values else { continue };
            let (slot, parent_goes) = (reached[parent].slot, reached[parent].goes);
            if parent_goes {
                self.yield_to_new_children(slot, link, arriving.get(values));
            }
            for key in self.all_or_wait(slot, link, children.get(values)) {
                if let Some(changing) = self.changing(table, key.view()) {
                    // Its own change decides what becomes of it, and of the rows below it.
                    if parent_goes && changing != slot {
                        self.wait_for_child(slot, link, values, key.view());
                    }
                    continue;
                }
                let held = held.get(key).cloned().unwrap_or_default();
                let is_newer =
                    held.version.as_ref().is_some_and(|it| it.is_after(self.deleted_at(slot)));
                // A newer row that can move may have been elsewhere when its parent was deleted.
                let is_involved = !is_newer || parent_goes || link.from_key;
                if is_involved && seen.insert((slot, table, key.clone())) {
                    reached[parent].has_children = true;
                    let (key, above, goes) = (key.clone(), Some((parent, link)), !is_newer);
                    let has_children = false;
                    reached.push(Reached {
                        slot,
                        table,
                        key,
                        above,
                        held,
                        is_newer,
                        goes,
                        has_children,
                    });
                }
            }
        }
        Ok(())
    }

    fn decide_removals(&mut self, mut reached: Vec<Reached<'a>>) {
        // From the leaves up, a row that stays keeps its parent.
        for at in (0..reached.len()).rev() {
            let Some((parent, link)) = reached[at].above else { continue };
            if !reached[at].goes
                && std::mem::replace(&mut reached[parent].goes, false)
                && reached[parent].above.is_none()
            {
                let (slot, key, name) =
                    (reached[at].slot, reached[at].key.view(), &self.table(link.child).name);
                let message = format!(
                    "the delete would take a newer row of `{name}` with it, at or below ({key})"
                );
                self.need(slot, Condition::Unmet, (link.child, key), Reason::CascadeWaits, message);
            }
        }
        let goes: Vec<bool> = reached.iter().map(|row| row.goes).collect();
        for row in reached.into_iter().rev() {
            let Some((parent, link)) = row.above else { continue };
            if let Some(why) = self.objection(&row, link).filter(|_| row.goes)
                && self.slots[row.slot]
                    .extra()
                    .needs
                    .iter()
                    .all(|it| it.condition != Condition::Unmet)
            {
                let child = (row.table, row.key.view());
                let message =
                    format!("the delete would take {} with it, {why}", self.name(child.0, child.1));
                self.need(row.slot, Condition::Unmet, child, Reason::CascadeWaits, message);
            }
            let Reached { slot, table, key, held, is_newer, .. } = row;
            if link.unlogged && (link.from_key || !is_newer) && self.shadow(table).keeps_deletes {
                self.slots[slot].extra().descendants.push((table, key.clone(), held));
            }
            if row.goes {
                let by_target = link.cascades && goes[parent];
                self.slots[slot].extra().removals.push(Removal { table, key, by_target });
            }
        }
    }

    /// Why an older row may not go yet.
    fn objection(&self, row: &Reached<'_>, link: &Link) -> Option<&'static str> {
        if self.slots[row.slot].only_moves_key() {
            return Some("but the source only changed the parent's key; backfill the children");
        }
        if !link.unlogged && !self.slots[row.slot].may_cascade_unlogged(link) {
            return Some("which the source has not deleted");
        }
        let may_lose_children =
            !link.from_key && (row.has_children || self.relations(row.table).keeps_deletes());
        let may_go = match (link.unlogged, may_lose_children) {
            (true, false) => true,
            (false, false) => self.has_settled(row.slot, Settled::Quiet),
            (true, true) => {
                let id = row_id(&self.table(row.table).name, row.key.view());
                self.has_settled(row.slot, Settled::Wholly)
                    && !self.checks.waiting.as_ref().is_some_and(|waiting| waiting.contains(&id))
            }
            (false, true) => {
                return Some(
                    "and its children; deliver its own change, or list its table in `unlogged_cascades`",
                );
            }
        };
        (!may_go).then_some("whose own change may still come")
    }

    /// Whether the input has settled that far, or the slot has waited as long as a change can take.
    pub(super) fn has_settled(&self, slot: usize, wanted: Settled) -> bool {
        let since = self.slots[slot].changes.entries().filter_map(|it| it.waiting_since()).min();
        let has_waited = since.is_some_and(|since| {
            Timestamp::now().seconds().saturating_sub(since.seconds()) >= LONGEST_DELAY
        });
        self.checks.settled >= wanted || (self.checks.settled >= Settled::Listed && has_waited)
    }
}
