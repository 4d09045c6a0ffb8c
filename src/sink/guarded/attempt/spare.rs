//! Keeps the target's cascade from taking rows that the source still has.
//!
//! A live source, and files that log their cascades, give every child a change of its own. So does
//! a source whose foreign key is known not to cascade. A delete then treats a cascading foreign key
//! like any other, and waits until no child refers to its row. If the source keeps a child, the
//! delete stays a letter.
//!
//! One delete can go ahead over children: when another row takes over the value that they refer to,
//! as when only the parent's key changed. Spanner still cascades then, so the commit deletes first,
//! and writes back each row that the cascade reached, as it was read in this same transaction.

use std::collections::{BTreeMap, HashSet};

use super::reads::MOST_CHILDREN;
use super::{Attempt, Result, Slot};
use crate::db::target::{RefusalCode, TargetError};
use crate::model::{Engine, Feed, Row};
use crate::schema::relations::Link;

/// Rows of one table to write back, with their key's columns first.
pub(super) struct Spared {
    pub table: usize,
    pub columns: Vec<String>,
    pub rows: Vec<Row>,
}

impl Slot<'_> {
    /// Whether its source may have removed this link's children unlogged, and cannot be asked.
    pub(super) fn may_cascade_unlogged(&self, link: &Link) -> bool {
        let shape = &self.changes.newest.header().shape;
        !link.only_target_cascades
            && match shape.feed {
                Feed::Datastream => shape.engine == Engine::MySql,
                // A pipeline that makes its own changes has no source but itself.
                Feed::Live => shape.mapped,
                Feed::Ticdc => false,
            }
    }

    /// Whether its delete goes ahead although children refer to a value of its row.
    pub(super) fn goes_over_children(&self) -> bool {
        !self.is_blocked() && self.extra.as_ref().is_some_and(|extra| extra.spares_children)
    }

    /// Whether its delete must leave this link's children as they are.
    pub(super) fn spares(&self, link: &Link) -> bool {
        let only_moves = !link.to_key && self.only_moves_key();
        link.cascades && !link.unlogged && (only_moves || !self.may_cascade_unlogged(link))
    }
}

impl Attempt<'_> {
    pub(super) async fn spare_children(&mut self) -> Result {
        for (table, span) in self.spans.clone() {
            for link in self.relations(table).children.iter().filter(|link| link.cascades) {
                let parents: Vec<_> = (span.clone())
                    .filter(|&at| self.slots[at].removes_row() && self.slots[at].spares(link))
                    .map(|at| (at, self.key(at).to_row()))
                    .collect();
                if !parents.is_empty() {
                    self.need_no_children(link, &parents, &[]).await?;
                }
            }
        }
        Ok(())
    }

    /// Reads the rows to write back, once it is known which slots go ahead.
    pub(super) async fn read_spared(&mut self) -> Result {
        if !self.slots.iter().any(Slot::goes_over_children) {
            return Ok(());
        }
        let mut deleted = HashSet::new();
        for slot in self.slots.iter().filter(|slot| !slot.is_blocked()) {
            deleted.extend(slot.removes_row().then(|| (slot.table, slot.changes.key().to_row())));
            deleted.extend(slot.removals().iter().map(|it| (it.table, it.key.clone())));
        }
        for (table, keys) in self.reached_from(deleted).await? {
            let (columns, keys) =
                (&self.table(table).columns, keys.iter().map(Row::view).collect());
            let (layout, rows) =
                self.rows(table, keys, |at| columns[at].generated.is_none()).await?;
            self.spared.push(Spared { table, columns: layout.columns, rows });
        }
        self.spared.sort_by_key(|spared| self.tables.relations[spared.table].depth);
        Ok(())
    }

    /// The keys of the other rows that the target's cascades reach from these, by table.
    async fn reached_from(
        &self,
        mut seen: HashSet<(usize, Row)>,
    ) -> Result<BTreeMap<usize, Vec<Row>>> {
        let mut reached = BTreeMap::<_, Vec<_>>::new();
        let mut unread = reached.clone();
        seen.iter().for_each(|(table, key)| unread.entry(*table).or_default().push(key.clone()));
        let (most, limit) = (seen.len() + MOST_CHILDREN, Some(MOST_CHILDREN));
        while let Some((table, keys)) = unread.pop_first() {
            let keys: Vec<_> = keys.iter().map(Row::view).collect();
            for link in self.relations(table).children.iter().filter(|link| link.cascades) {
                let referenced = self.referenced(link, &keys).await?;
                let values = referenced.iter().flatten().map(Row::view).collect();
                let found = self.keys_by(self.table(link.child), &link.columns, values, limit);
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
