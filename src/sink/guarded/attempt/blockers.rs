//! Reads the rows that the target's constraints involve, to learn what each stack needs.

use super::needs::Need;
use super::{Attempt, Map, has_null};
use crate::db::target::{TargetError, Transaction};
use crate::model::{Index, Reason, Row, RowView};
use crate::schema::relations::Link;

/// Of many claims to one value, only the newest are ranked. Halving tells the rest apart.
const MOST_RANKED: usize = 4;

impl Attempt<'_> {
    pub(super) async fn find_blockers(
        &mut self,
        transaction: &mut dyn Transaction,
    ) -> Result<(), TargetError> {
        for (table, _) in self.spans.clone() {
            for link in &self.relations(table).parents {
                self.find_parents(transaction, link).await?;
            }
            let key = &self.relations(table).key;
            let can_clash = |index: &&Index| {
                index.unique && !key.iter().all(|part| index.columns.contains(part))
            };
            for index in self.table(table).indexes.iter().filter(can_clash) {
                self.find_holders(transaction, table, index).await?;
            }
            for link in self.relations(table).children.iter().filter(|link| !link.to_key) {
                let parents = self.find_changed_references(transaction, link).await?;
                self.find_children(transaction, link, &parents, None).await?;
            }
        }
        let mut going: Map<usize, Vec<(usize, Row)>> = Map::default();
        for (number, slot) in self.slots.iter().enumerate() {
            if slot.removes_row() {
                going.entry(slot.table).or_default().push((number, slot.stack.key().to_row()));
            }
            for removal in slot.extra.iter().flat_map(|extra| &extra.removals) {
                going.entry(removal.table).or_default().push((number, removal.key.clone()));
            }
        }
        for (table, rows) in &going {
            for link in
                self.relations(*table).children.iter().filter(|link| !link.removes_children())
            {
                self.find_children(transaction, link, rows, going.get(&link.child)).await?;
            }
        }
        Ok(())
    }

    async fn find_parents(
        &mut self,
        transaction: &mut dyn Transaction,
        link: &Link,
    ) -> Result<(), TargetError> {
        let (arriving, parent) = (self.arriving(link), self.table(link.parent));
        let values = arriving.keys().map(Row::view).collect();
        let present =
            self.keys_by(transaction, link.parent, &link.parent_columns, values, None).await?;
        let offered = self.offered(link);
        for (values, children) in
            arriving.iter().filter(|(values, _)| !present.contains_key(values))
        {
            let by = offered.get(values).copied();
            let key = by.map_or(values.view(), |slot| self.slots[slot].stack.key());
            let message =
                format!("its parent, `{}` ({}), is not in the target", parent.name, values.view());
            let need =
                Need::met_by(by, self.token(link.parent, key), Reason::MissingParent, message);
            children.iter().for_each(|&child| self.slots[child].extra().needs.push(need.clone()));
        }
        Ok(())
    }

    /// The slots that write a parent, by the values that children can refer to it by.
    fn offered(&self, link: &Link) -> Map<Row, usize> {
        let parent = self.table(link.parent);
        let offer =
            |slot: usize| Some((self.slots[slot].values(parent, &link.parent_columns)?, slot));
        self.span(link.parent).filter_map(offer).collect()
    }

    async fn find_holders(
        &mut self,
        transaction: &mut dyn Transaction,
        table: usize,
        index: &Index,
    ) -> Result<(), TargetError> {
        let definition = self.table(table);
        let mut claims = Map::<Row, Vec<usize>>::default();
        for slot in self.span(table) {
            let values = self.slots[slot].values(definition, &index.columns);
            if let Some(values) = values.filter(|values| !index.null_filtered || !has_null(values))
            {
                claims.entry(values).or_default().push(slot);
            }
        }
        let values = claims.keys().map(Row::view).collect();
        let holders = self.keys_by(transaction, table, &index.columns, values, None).await?;
        let held_by = |key: RowView<'_>| {
            format!("`{}` ({key}) holds the same value in `{}`", definition.name, index.name)
        };
        for (values, claimants) in &claims {
            let holder = holders.get(values).and_then(|keys| keys.first()).map(Row::view);
            let frees = |&slot: &usize| {
                let slot = &self.slots[slot];
                slot.removes_row()
                    || slot.values(definition, &index.columns).is_some_and(|new| new != *values)
            };
            let freed_by = holder.and_then(|key| self.changing(table, key)).filter(frees);
            let mut newcomers: Vec<usize> = claimants
                .iter()
                .copied()
                .filter(|&slot| Some(self.slots[slot].stack.key()) != holder)
                .collect();
            if let Some(key) = holder {
                let need = Need::met_by(
                    freed_by,
                    self.token(table, key),
                    Reason::UniqueHeld,
                    held_by(key),
                );
                newcomers
                    .iter()
                    .for_each(|&slot| self.slots[slot].extra().needs.push(need.clone()));
            }
            // The newest claim goes first. The others go only if all that are newer are blocked.
            for _ in 0..MOST_RANKED {
                let version = |at: usize| self.slots[newcomers[at]].version();
                let Some(at) = (0..newcomers.len())
                    .max_by(|&one, &other| version(one).compare(version(other)))
                else {
                    break;
                };
                let newer = newcomers.swap_remove(at);
                let key = self.slots[newer].stack.key();
                let need = Need::yields_to(
                    newer,
                    self.token(table, key),
                    Reason::UniqueHeld,
                    held_by(key),
                );
                newcomers
                    .iter()
                    .for_each(|&slot| self.slots[slot].extra().needs.push(need.clone()));
            }
        }
        Ok(())
    }

    /// The slots, with their keys, that update the values by which children refer to their rows.
    async fn find_changed_references(
        &self,
        transaction: &mut dyn Transaction,
        link: &Link,
    ) -> Result<Vec<(usize, Row)>, TargetError> {
        let parent = self.table(link.parent);
        let written =
            |slot: usize| Some((slot, self.slots[slot].values(parent, &link.parent_columns)?));
        let written: Vec<_> = self.span(link.parent).filter_map(written).collect();
        let keys: Vec<_> = written.iter().map(|(slot, _)| self.slots[*slot].stack.key()).collect();
        let held = self.referenced(transaction, link, &keys).await?;
        let changed = written
            .iter()
            .zip(keys)
            .zip(held)
            .filter(|(((_, new), _), old)| old.as_ref().is_some_and(|old| old != new));
        Ok(changed.map(|(((slot, _), key), _)| (*slot, key.to_row())).collect())
    }

    /// `parents` are rows that go or give up their values, and `also_going` are children that go, each
    /// with the slot that does it.
    pub(super) async fn find_children(
        &mut self,
        transaction: &mut dyn Transaction,
        link: &Link,
        parents: &[(usize, Row)],
        also_going: Option<&Vec<(usize, Row)>>,
    ) -> Result<(), TargetError> {
        let keys: Vec<_> = parents.iter().map(|(_, key)| key.view()).collect();
        let referenced = self.referenced(transaction, link, &keys).await?;
        let values = referenced.iter().flatten().map(Row::view).collect();
        let children = self.children_by(transaction, link, values).await?;
        let removed_by: Map<&Row, usize> =
            also_going.into_iter().flatten().map(|(slot, key)| (key, *slot)).collect();
        let (arriving, offered) = (self.arriving(link), self.offered(link));
        for (&(slot, _), values) in parents.iter().zip(&referenced) {
            let Some(values) = values else { continue };
            let has_children = children.get(values).is_none_or(|children| !children.is_empty());
            if let Some(&heir) = offered.get(values).filter(|_| has_children) {
                // Another row takes over the value that the children refer to.
                let token = self.token(link.parent, self.slots[heir].stack.key());
                let message = format!("`{}` still refers to this row", self.table(link.child).name);
                let cascades = link.cascades && self.slots[slot].removes_row();
                let extra = self.slots[slot].extra();
                extra.needs.push(Need::met_by(Some(heir), token, Reason::RemainingChild, message));
                extra.cascades_over_heir |= cascades;
                continue;
            }
            self.wait_for_new_children(slot, link, arriving.get(values));
            for child in self.read_children(slot, link, children.get(values)) {
                if removed_by.get(child) != Some(&slot) {
                    self.wait_for_child(slot, link, values, child.view());
                }
            }
        }
        Ok(())
    }
}
