//! The mutations of the slots that go ahead, in an order that Spanner accepts.

use super::spare::Spared;
use super::{Action, Attempt, Map, Result, Slot, Spans, distinct, guard};
use crate::db::target::{self, Cost, RefusalCode, TargetError};
use crate::model::{Mutation, Row, RowList, RowView, Version};
use crate::schema::cache::{Shadows, Tables};
use crate::schema::relations::Link;
use crate::schema::shadow::{Held, Shadow};

impl Attempt<'_> {
    /// The new shadow rows, by table.
    pub(super) fn shadow_rows(&self) -> Map<usize, RowList> {
        let mut rows = Map::<usize, RowList>::default();
        let mut inherited = Map::<(usize, &Row), (&Held, &Version)>::default();
        for (table, span) in &self.spans {
            let (shadow, own) = (self.shadow(*table), rows.entry(*table).or_default());
            for slot in self.slots[span.clone()].iter().filter(|slot| !slot.is_blocked()) {
                let key = slot.changes.key();
                let applied = Some(slot.version())
                    .filter(|version| slot.action != Action::Keep && version.leaves_shadow());
                let Some(extra) = &slot.extra else {
                    if applied.is_some() {
                        own.push(|row| shadow.push_row(row, key, applied, None, None));
                    }
                    continue;
                };
                if applied.is_some() || extra.deleted.is_some() || extra.history.is_some() {
                    let version = applied.or(extra.held.version.as_ref());
                    let deleted = extra.deleted.as_ref().or(extra.held.deleted.as_ref());
                    let history = guard::history_after(slot);
                    own.push(|row| shadow.push_row(row, key, version, deleted, history.as_ref()));
                }
                let Some(deleted) = &extra.deleted else { continue };
                for (table, key, held) in &extra.descendants {
                    let known = inherited.get(&(*table, key)).map(|(_, known)| *known);
                    if deleted.is_after(known.or(held.deleted.as_ref())) {
                        inherited.insert((*table, key), (held, deleted));
                    }
                }
            }
        }
        for ((table, key), (held, deleted)) in inherited {
            // This row is written after the slot's own, so it must not undo what is newer there.
            let own = self.find(table, key.view()).map(|slot| &self.slots[slot]);
            let own = own.filter(|slot| !slot.is_blocked());
            if deleted.is_after(own.and_then(Slot::deleted)) {
                let (shadow, version) = (self.shadow(table), held.version.as_ref());
                let history = own.and_then(guard::history_after);
                let history = history.as_ref().or(held.history.as_deref());
                let rows = rows.entry(table).or_default();
                rows.push(|row| shadow.push_row(row, key.view(), version, Some(deleted), history));
            }
        }
        rows
    }
}

/// Upserts with parents first, then deletes with children first. If a delete goes ahead over
/// children, the deletes come first, then the rows that are written back, then the upserts.
pub(super) fn of_rows<'m>(
    tables: &'m Tables,
    slots: &'m [Slot<'_>],
    spans: &Spans,
    spared: &'m [Spared],
) -> Vec<Mutation<'m>> {
    let (all, mut mutations) = (tables.schema.tables(), Vec::new());
    let mut deletes = Map::<usize, Vec<RowView<'m>>>::default();
    for (table, span) in spans {
        let mut upserts: Vec<(&[String], Vec<RowView<'m>>)> = Vec::new();
        for slot in slots[span.clone()].iter().filter(|slot| !slot.is_blocked()) {
            for removal in slot.removals().iter().filter(|removal| !removal.by_target) {
                deletes.entry(removal.table).or_default().push(removal.key.view());
            }
            if slot.removes_row() {
                deletes.entry(*table).or_default().push(slot.changes.key());
            } else if slot.action == Action::Upsert {
                let (layout, row) = slot.written();
                let own = layout.columns.as_slice();
                match upserts.iter_mut().rfind(|(it, _)| std::ptr::eq(*it, own) || *it == own) {
                    Some((_, rows)) => rows.push(row),
                    None => upserts.push((own, vec![row])),
                }
            }
        }
        let upsert = |(columns, rows)| Mutation::Upsert { table: &all[*table], columns, rows };
        mutations.extend(upserts.into_iter().map(upsert));
    }
    let mut deletes = Vec::from_iter(deletes);
    deletes.sort_by_key(|(table, _)| std::cmp::Reverse(tables.relations[*table].depth));
    let delete =
        |(table, keys): (usize, _)| Mutation::Delete { table: &all[table], keys: distinct(keys) };
    let written_back = spared.iter().map(|Spared { table, columns, rows }| Mutation::Upsert {
        table: &all[*table],
        columns,
        rows: rows.iter().map(Row::view).collect(),
    });
    // Even with nothing to write back: the cascade would take the children that this commit adds.
    let place = if slots.iter().any(Slot::goes_over_children) { 0 } else { mutations.len() };
    mutations.splice(place..place, deletes.into_iter().map(delete).chain(written_back));
    mutations
}

pub(super) fn of_shadows<'m>(
    shadows: &'m Shadows,
    rows: &'m Map<usize, RowList>,
) -> impl Iterator<Item = Mutation<'m>> {
    let written = rows.iter().filter(|(_, rows)| !rows.is_empty());
    written.map(|(table, rows)| of_shadow(&shadows.of_tables[*table], rows))
}

pub(super) fn of_shadow<'m>(shadow: &'m Shadow, rows: &'m RowList) -> Mutation<'m> {
    Mutation::Upsert { table: &shadow.table, columns: &shadow.names, rows: rows.iter().collect() }
}

/// What the rows count that the target's own cascades remove.
pub(super) fn cascade_cost(tables: &Tables, slots: &[Slot<'_>], spared: &[Spared]) -> Cost {
    let removals = slots.iter().filter(|slot| !slot.is_blocked());
    let removals = removals.flat_map(Slot::removals).filter(|removal| removal.by_target);
    let counts =
        removals.map(|it| (it.table, 1)).chain(spared.iter().map(|it| (it.table, it.rows.len())));
    let each = |(table, rows): (usize, usize)| {
        // An interleaved row goes with its parent's range, and only its index entries count.
        let by_key = |link: &Link| link.cascades && !link.interleaved;
        let own = usize::from(tables.relations[table].parents.iter().any(by_key));
        Cost { mutations: rows * (own + tables.schema.tables()[table].indexes.len()), bytes: 0 }
    };
    counts.map(each).sum()
}

/// Refuses what Spanner would, since its emulator does not.
pub(super) fn within_limits(mutations: &[Mutation<'_>], cascaded: Cost) -> Result {
    let cost = cascaded + mutations.iter().map(target::cost).sum();
    if cost.fits() {
        return Ok(());
    }
    let message = format!(
        "the commit would hold {} mutations and {} bytes, which passes Spanner's limits",
        cost.mutations, cost.bytes
    );
    Err(TargetError::Refused { code: RefusalCode::InvalidArgument, message })
}
