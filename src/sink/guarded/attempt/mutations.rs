//! The mutations of the stacks that go ahead, in an order that Spanner accepts.

use super::{Action, Attempt, Map, Slot};
use crate::db::target::{self, Cost, RefusalCode, TargetError};
use crate::model::{Mutation, Row, RowList, RowView, Version};

impl<'a> Attempt<'a> {
    /// The new shadow rows, by table.
    pub(super) fn shadow_rows(&self) -> Map<usize, RowList> {
        let mut rows = Map::<usize, RowList>::default();
        let mut marks: Map<(usize, &Row), (Option<&Version>, &Version)> = Map::default();
        for (table, span) in &self.spans {
            let (shadow, own) = (&self.shadows.of_tables[*table], rows.entry(*table).or_default());
            for slot in self.going(span) {
                let applied = Some(slot.version())
                    .filter(|version| slot.action != Action::Keep && version.leaves_shadow());
                let held = slot.extra.as_ref().map(|extra| &extra.held);
                let deleted = slot.extra.as_ref().and_then(|extra| extra.deleted.as_ref());
                if applied.is_some() || deleted.is_some() {
                    let version = applied.or_else(|| held?.version.as_ref());
                    let deleted = deleted.or_else(|| held?.deleted.as_ref());
                    own.push(|row| shadow.push_row(row, slot.stack.key(), version, deleted));
                }
                let Some((extra, deleted)) = slot.extra.as_ref().zip(deleted) else { continue };
                for (table, key, held) in &extra.marks {
                    let known = marks
                        .get(&(*table, key))
                        .map(|(_, known)| *known)
                        .or(held.deleted.as_ref());
                    if known.is_none_or(|known| deleted.compare(known).is_gt()) {
                        marks.insert((*table, key), (held.version.as_ref(), deleted));
                    }
                }
            }
        }
        for ((table, key), (version, deleted)) in marks {
            let own = self
                .find(table, key.view())
                .map(|slot| &self.slots[slot])
                .filter(|slot| !slot.is_blocked());
            let own = own.and_then(|slot| slot.extra.as_ref()?.deleted.as_ref());
            // This row comes after the slot's own, so it must not undo a newer delete there.
            if own.is_none_or(|own| deleted.compare(own).is_gt()) {
                let (shadow, own) =
                    (&self.shadows.of_tables[table], rows.entry(table).or_default());
                own.push(|row| shadow.push_row(row, key.view(), version, Some(deleted)));
            }
        }
        rows
    }

    /// Upserts with parents first, then deletes with children first, then the shadow rows. If rows are
    /// written back, the deletes come first, and those rows before the upserts.
    pub(super) fn mutations<'m>(
        &'m self,
        shadow_rows: &'m Map<usize, RowList>,
    ) -> Vec<Mutation<'m>> {
        let mut mutations = Vec::new();
        let mut deletes: Map<usize, Vec<RowView<'m>>> = Map::default();
        for (table, span) in &self.spans {
            let first = mutations.len();
            for slot in self.going(span) {
                let removals = slot.extra.iter().flat_map(|extra| &extra.removals);
                for removal in removals.filter(|removal| !removal.by_target) {
                    deletes.entry(removal.table).or_default().push(removal.key.view());
                }
                if slot.removes_row() {
                    deletes.entry(*table).or_default().push(slot.stack.key());
                } else if slot.action == Action::Upsert {
                    let (layout, row) = slot.written();
                    let wanted = layout.columns.as_slice();
                    let same =
                        mutations[first..].iter_mut().rev().find_map(|mutation| match mutation {
                            Mutation::Upsert { columns, rows, .. }
                                if std::ptr::eq(*columns, wanted) || *columns == wanted =>
                            {
                                Some(rows)
                            }
                            _ => None,
                        });
                    match same {
                        Some(rows) => rows.push(row),
                        None => mutations.push(Mutation::Upsert {
                            table: self.table(*table),
                            columns: wanted,
                            rows: vec![row],
                        }),
                    }
                }
            }
        }
        let mut deletes: Vec<_> = deletes.into_iter().collect();
        deletes.sort_by_key(|(table, _)| std::cmp::Reverse(self.relations(*table).depth));
        let deletes = deletes.into_iter().map(|(table, keys)| Mutation::Delete {
            table: self.table(table),
            keys: super::distinct(keys),
        });
        let shadows =
            shadow_rows.iter().filter(|(_, rows)| !rows.is_empty()).map(|(table, rows)| {
                let shadow = &self.shadows.of_tables[*table];
                Mutation::Upsert {
                    table: &shadow.table,
                    columns: &shadow.names,
                    rows: rows.iter().collect(),
                }
            });
        let spared = self.spared.iter().map(|spared| Mutation::Upsert {
            table: self.table(spared.table),
            columns: &spared.columns,
            rows: spared.rows.iter().map(Row::view).collect(),
        });
        let place = if self.spared.is_empty() { mutations.len() } else { 0 };
        mutations.splice(place..place, deletes.chain(spared));
        mutations.extend(shadows);
        mutations
    }

    fn going(&self, span: &std::ops::Range<usize>) -> impl Iterator<Item = &Slot<'a>> {
        self.slots[span.clone()].iter().filter(|slot| !slot.is_blocked())
    }
}

/// Refuses what Spanner would, since its emulator does not.
pub(super) fn within_limits(mutations: &[Mutation<'_>]) -> Result<(), TargetError> {
    let cost: Cost = mutations.iter().map(target::cost).sum();
    if cost.fits() {
        return Ok(());
    }
    let message = format!(
        "the commit would hold {} mutations and {} bytes, which passes Spanner's limits",
        cost.mutations, cost.bytes
    );
    Err(TargetError::Refused { code: RefusalCode::InvalidArgument, message })
}
