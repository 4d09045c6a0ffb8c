//! Keeps the target's cascade from taking rows that the source still has.
//!
//! A live source, and files that log their cascades, give every child a change of its own. So a
//! delete treats a cascading foreign key like any other, and waits until no child refers to its row.
//! If the source keeps a child, the delete stays a letter.
//!
//! One delete can go ahead over children: when another row takes over the value that they refer to,
//! as when only the parent's key changed. Spanner still cascades then, so the commit deletes first,
//! and writes back each row that the cascade reached, as it was read in this same transaction.

use std::collections::{BTreeMap, HashSet};

use super::{Attempt, MOST_CHILDREN};
use crate::db::target::{Lookup, RefusalCode, TargetError, Transaction};
use crate::model::{Engine, Feed, Row};
use crate::schema::relations::Link;

/// Rows of one table to write back, with their key's columns first.
pub(super) struct Spared {
    pub table: usize,
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
}

impl Attempt<'_> {
    /// Whether the slot's source may have removed children with no change to say so, and cannot be asked.
    pub(super) fn hides_cascades(&self, slot: usize) -> bool {
        let shape = &self.slots[slot].stack.newest.header().shape;
        match shape.feed {
            Feed::Datastream => shape.engine == Engine::MySql,
            // A pipeline that makes its own changes has no source but itself.
            Feed::Live => shape.mapped,
            Feed::Ticdc => false,
        }
    }

    /// Whether the slot's delete must leave this link's children as they are.
    pub(super) fn spares(&self, slot: usize, link: &Link) -> bool {
        let only_moves = !link.to_key && self.only_moves_key(slot);
        link.cascades && !link.unlogged && (only_moves || !self.hides_cascades(slot))
    }

    pub(super) async fn spare_children(
        &mut self,
        transaction: &mut dyn Transaction,
    ) -> Result<(), TargetError> {
        for (table, span) in self.spans.clone() {
            for link in self.relations(table).children.iter().filter(|link| link.cascades) {
                let parents = (span.clone())
                    .filter(|&slot| self.slots[slot].removes_row() && self.spares(slot, link))
                    .map(|slot| (slot, self.slots[slot].stack.key().to_row()));
                let parents: Vec<_> = parents.collect();
                if !parents.is_empty() {
                    self.find_children(transaction, link, &parents, None).await?;
                }
            }
        }
        Ok(())
    }

    /// Reads the rows to write back, once it is known which slots go ahead.
    pub(super) async fn read_spared(
        &mut self,
        transaction: &mut dyn Transaction,
    ) -> Result<(), TargetError> {
        let going = || self.slots.iter().filter(|slot| !slot.is_blocked());
        if !going().any(|slot| slot.extra.as_ref().is_some_and(|extra| extra.cascades_over_heir)) {
            return Ok(());
        }
        let mut deleted = HashSet::new();
        for slot in going() {
            deleted.extend(slot.removes_row().then(|| (slot.table, slot.stack.key().to_row())));
            let removals = slot.extra.iter().flat_map(|extra| &extra.removals);
            deleted.extend(removals.map(|removal| (removal.table, removal.key.clone())));
        }
        for (table, keys) in self.reached_from(transaction, deleted).await? {
            let (definition, key) = (self.table(table), &self.relations(table).key);
            let is_written =
                |at: &usize| !key.contains(at) && definition.columns[*at].generated.is_none();
            let others = (0..definition.columns.len()).filter(is_written);
            let columns: Vec<usize> = key.iter().copied().chain(others).collect();
            let values: Vec<_> = keys.iter().map(Row::view).collect();
            let lookup = Lookup {
                table: definition,
                by: key,
                values: &values,
                columns: &columns,
                limit: None,
            };
            let rows = transaction.read(lookup).await?;
            let columns = columns.iter().map(|&at| definition.columns[at].name.clone()).collect();
            self.spared.push(Spared { table, columns, rows });
        }
        self.spared.sort_by_key(|spared| self.tables.relations[spared.table].depth);
        Ok(())
    }

    /// The keys of the other rows that the target's cascades reach from these, by table.
    async fn reached_from(
        &self,
        transaction: &mut dyn Transaction,
        mut seen: HashSet<(usize, Row)>,
    ) -> Result<BTreeMap<usize, Vec<Row>>, TargetError> {
        let (mut reached, mut unread) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        seen.iter().for_each(|(table, key)| unread.entry(*table).or_default().push(key.clone()));
        let most = seen.len() + MOST_CHILDREN;
        while let Some((table, keys)) = unread.pop_first() {
            let keys: Vec<_> = keys.iter().map(Row::view).collect();
            for link in self.relations(table).children.iter().filter(|link| link.cascades) {
                let referenced = self.referenced(transaction, link, &keys).await?;
                let values: Vec<_> = referenced.iter().flatten().map(Row::view).collect();
                let limit = Some(MOST_CHILDREN);
                let found = self.keys_by(transaction, link.child, &link.columns, values, limit);
                let found: Vec<Row> = found.await?.into_values().flatten().collect();
                if found.len() >= MOST_CHILDREN || seen.len() > most {
                    let message =
                        "the delete would cascade into more rows than a commit can write back";
                    let code = RefusalCode::InvalidArgument;
                    return Err(TargetError::Refused { code, message: message.into() });
                }
                for key in found.into_iter().filter(|key| seen.insert((link.child, key.clone()))) {
                    unread.entry(link.child).or_default().push(key.clone());
                    reached.entry(link.child).or_default().push(key);
                }
            }
        }
        Ok(reached)
    }
}
