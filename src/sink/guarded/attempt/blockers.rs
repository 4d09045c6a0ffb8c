//! Reads the rows that the target's constraints involve, to learn what each slot needs.

use super::needs::Condition;
use super::reads::MOST_CHILDREN;
use super::{Attempt, Map, Result, by_value};
use crate::model::{Index, Reason, Row, RowView};
use crate::schema::relations::Link;

/// Of many claims to one value, only the newest are ranked. Halving the commit sorts out the rest.
const MOST_RANKED: usize = 4;

impl Attempt<'_> {
    pub(super) async fn find_blockers(&mut self) -> Result {
        for (table, _) in self.spans.clone() {
            let relations = self.relations(table);
            for link in &relations.parents {
                self.need_parents(link).await?;
            }
            for index in &self.table(table).indexes {
                if index.unique && !relations.key.iter().all(|part| index.columns.contains(part)) {
                    self.need_unique_values(table, index).await?;
                }
            }
            for link in relations.children.iter().filter(|link| !link.to_key) {
                let parents = self.changed_references(link).await?;
                self.need_no_children(link, &parents, &[]).await?;
            }
        }
        let mut going: Map<usize, Vec<(usize, Row)>> = Map::default();
        for (at, slot) in self.slots.iter().enumerate() {
            if slot.removes_row() {
                going.entry(slot.table).or_default().push((at, slot.changes.key().to_row()));
            }
            for removal in slot.removals() {
                going.entry(removal.table).or_default().push((at, removal.key.clone()));
            }
        }
        for (table, rows) in &going {
            for link in self.relations(*table).children.iter().filter(|it| !it.removes_children()) {
                let children = going.get(&link.child).map_or(&[][..], Vec::as_slice);
                self.need_no_children(link, rows, children).await?;
            }
        }
        Ok(())
    }

    async fn need_parents(&mut self, link: &Link) -> Result {
        let children = self.referring(link);
        let (present, offered) = (self.parents(link, &children).await?, self.offered(link));
        for (child, values) in children.iter().filter(|(_, values)| !present.contains_key(values)) {
            let by = offered.get(values).copied();
            let parent = (link.parent, by.map_or(values.view(), |slot| self.key(slot)));
            let name = self.name(link.parent, values.view());
            let message = format!("its parent, {name}, is not in the target");
            self.need(*child, Condition::met_by(by), parent, Reason::MissingParent, message);
        }
        Ok(())
    }

    /// The slots that write a parent, by the values that children can refer to it by.
    fn offered(&self, link: &Link) -> Map<Row, usize> {
        let parents = self.writing(link.parent, &link.parent_columns);
        parents.into_iter().map(|(slot, values)| (values, slot)).collect()
    }

    async fn need_unique_values(&mut self, table: usize, index: &Index) -> Result {
        let mut claims = by_value(self.writing(table, &index.columns));
        claims.retain(|values, _| !index.null_filtered || !values.has_null());
        let values = claims.keys().map(Row::view).collect();
        let holders = self.keys_by(self.table(table), &index.columns, values, None).await?;
        let wait = |attempt: &mut Self, slots: &[usize], condition, key: RowView<'_>| {
            for &slot in slots {
                let holder = attempt.name(table, key);
                let message = format!("{holder} holds the same value in `{}`", index.name);
                attempt.need(slot, condition, (table, key), Reason::UniqueHeld, message);
            }
        };
        for (values, mut slots) in claims {
            if let Some(holder) = holders.get(&values).and_then(|keys| keys.first()).map(Row::view)
            {
                slots.retain(|&slot| self.key(slot) != holder);
                let freed_by = self.leaving(table, holder, &index.columns, &values);
                wait(self, &slots, Condition::met_by(freed_by), holder);
            }
            // The newest claim goes first. The others go only if all that are newer are blocked.
            for _ in 0..MOST_RANKED {
                let version = |at: usize| self.slots[slots[at]].version();
                let newest = (0..slots.len()).max_by(|&a, &b| version(a).compare(version(b)));
                let Some(newest) = newest.map(|at| slots.swap_remove(at)) else { break };
                let key = self.key(newest);
                wait(self, &slots, Condition::Without(newest), key);
            }
        }
        Ok(())
    }

    /// The slots, with their keys, that update the values by which children refer to their rows.
    async fn changed_references(&self, link: &Link) -> Result<Vec<(usize, Row)>> {
        let written = self.writing(link.parent, &link.parent_columns);
        let keys: Vec<_> = written.iter().map(|(slot, _)| self.key(*slot)).collect();
        let held = self.referenced(link, &keys).await?;
        let pairs = written.into_iter().zip(held);
        let changed = pairs.filter(|((_, new), old)| old.as_ref().is_some_and(|old| old != new));
        Ok(changed.map(|((slot, _), _)| (slot, self.key(slot).to_row())).collect())
    }

    /// `parents` are rows that go or give up their values, and `also_going` are children that go, each
    /// with the slot that does it.
    pub(super) async fn need_no_children(
        &mut self,
        link: &Link,
        parents: &[(usize, Row)],
        also_going: &[(usize, Row)],
    ) -> Result {
        let keys = parents.iter().map(|(_, key)| key.view()).collect();
        let (referenced, children) = self.children(link, keys).await?;
        let removed_by: Map<&Row, usize> =
            also_going.iter().map(|(slot, key)| (key, *slot)).collect();
        let (arriving, offered) = (by_value(self.referring(link)), self.offered(link));
        for (&(slot, _), values) in parents.iter().zip(&referenced) {
            let Some(values) = values else { continue };
            let has_children = children.get(values).is_none_or(|children| !children.is_empty());
            if let Some(&successor) = offered.get(values).filter(|_| has_children) {
                // Another row takes over the value that the children refer to.
                let message = format!("`{}` still refers to this row", self.table(link.child).name);
                let row = (link.parent, self.key(successor));
                self.need(slot, Condition::With(successor), row, Reason::RemainingChild, message);
                let cascades = link.cascades && self.slots[slot].removes_row();
                self.slots[slot].extra().spares_children |= cascades;
                continue;
            }
            self.yield_to_new_children(slot, link, arriving.get(values));
            for child in self.all_or_wait(slot, link, children.get(values)) {
                if removed_by.get(child) != Some(&slot) {
                    self.wait_for_child(slot, link, values, child.view());
                }
            }
        }
        Ok(())
    }

    /// The children that were read for a delete. If there were too many to read, it waits.
    pub(super) fn all_or_wait<'c>(
        &mut self,
        slot: usize,
        link: &Link,
        children: Option<&'c Vec<Row>>,
    ) -> &'c [Row] {
        if children.is_none() {
            let message = format!(
                "too many rows of `{}` refer to this row to examine; from {MOST_CHILDREN} on, \
                 remove them in the target yourself",
                self.table(link.child).name
            );
            self.need(slot, Condition::Unmet, (link.parent, self.key(slot)), reason(link), message);
        }
        children.map_or(&[], Vec::as_slice)
    }

    /// The delete goes ahead only with the change that deletes this child or moves it away.
    pub(super) fn wait_for_child(
        &mut self,
        slot: usize,
        link: &Link,
        values: &Row,
        key: RowView<'_>,
    ) {
        let message = format!("{} still refers to this row", self.name(link.child, key));
        let by = self.leaving(link.child, key, &link.columns, values);
        self.need(slot, Condition::met_by(by), (link.child, key), reason(link), message);
    }

    /// The delete waits if this commit gives its row a child.
    pub(super) fn yield_to_new_children(
        &mut self,
        slot: usize,
        link: &Link,
        new: Option<&Vec<usize>>,
    ) {
        for &child in new.into_iter().flatten() {
            let key = self.key(child);
            let message = format!("{} refers to this row", self.name(link.child, key));
            self.need(slot, Condition::Without(child), (link.child, key), reason(link), message);
        }
    }
}

fn reason(link: &Link) -> Reason {
    if link.removes_children() { Reason::CascadeWaits } else { Reason::RemainingChild }
}
