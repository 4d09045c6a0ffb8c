//! Children in the target that are older than a delete of their parent, when MySQL's files have
//! brought the parent back.
//!
//! The delete is superseded, so no cascade follows it. MySQL logs none either, so such a child may
//! be gone in the source, or be there still, as when only the target has the constraint. The delete
//! therefore waits until each older child has had a change of its own. Children in
//! `unlogged_cascades` are known to be gone and make nothing wait, unless the parent only changed
//! its key and may have taken them along.

use std::collections::HashSet;

use super::late_children::REMEDY;
use super::note_delete;
use crate::model::{Op, Reason, Row, Version};
use crate::schema::relations::{Link, Relations};
use crate::schema::shadow::{Held, Shadow};
use crate::sink::guarded::attempt::needs::Condition;
use crate::sink::guarded::attempt::reads::all_keys;
use crate::sink::guarded::attempt::{Action, Attempt, Result, Slot};
use crate::sink::guarded::entry::Entry;

/// A slot, its superseded delete, and the key of its row or of one below it.
type Below = (usize, Version, Row);

/// A row that is inserted a second time was deleted in between, by a cascade if nothing says so.
pub(super) fn note_reinsert(slot: &mut Slot<'_>, held: &Held, table: &Relations, shadow: &Shadow) {
    if !shadow.keeps_deletes
        || !slot.is_from_mysql_files()
        || table.keeps_deletes()
        || !table.parents.iter().any(Link::removes_children)
    {
        return;
    }
    let changes = slot.changes;
    let is_insert = |it: &&Entry| it.change().op == Op::Insert && !it.version().is_backfill();
    for insert in changes.entries().filter(is_insert).map(Entry::version) {
        let precedes = |other: &Version| {
            other.compare(insert).is_lt()
                && (!other.is_backfill() || other.seconds() < insert.seconds())
        };
        if held.version.iter().chain(changes.entries().map(Entry::version)).any(precedes) {
            note_delete(slot, insert);
        }
    }
}

fn deletes<'a>(slot: &Slot<'a>) -> impl Iterator<Item = &'a Entry> + use<'a> {
    slot.changes.entries().filter(|entry| entry.change().op == Op::Delete)
}

/// The letter of a row that is back over an older `child`. `delete` is the first since that child.
fn message(child: &str, has_moved: bool, delete: Option<&Entry>) -> String {
    if has_moved {
        return format!(
            "the row that had this key got another, and {child} may have followed it unlogged; \
             backfill that table, and delete the child in the target if the source has none such"
        );
    }
    let otherwise =
        delete.map_or("backfill it", |_| "discard the letter of the DELETE, and no other");
    format!(
        "the row was deleted and is back, but {child} is from before; {REMEDY}, and if the source \
         keeps it, {otherwise}"
    )
}

impl Attempt<'_> {
    /// Makes a delete that is superseded wait while rows below it are older than it.
    pub(super) async fn find_stale_children(&mut self) -> Result {
        let mut levels: Vec<(usize, Vec<Below>)> = Vec::new();
        for (table, span) in &self.spans {
            if self.slots[span.start].is_from_mysql_files()
                && !self.relations(*table).children.is_empty()
            {
                let superseded =
                    span.clone().filter(|&at| !self.slots[at].removes_row()).filter_map(|at| {
                        let all = deletes(&self.slots[at])
                            .map(Entry::version)
                            .chain(self.slots[at].deleted());
                        let newest = all.max_by(|one, other| one.compare(other))?;
                        Some((at, newest.clone(), self.key(at).to_row()))
                    });
                levels.push((*table, superseded.collect()));
            }
        }
        let mut seen = HashSet::new();
        while let Some((table, parents)) = levels.pop() {
            for link in self.relations(table).children.iter().filter(|_| !parents.is_empty()) {
                let mut newer = self.wait_for_older_children(link, &parents).await?;
                newer.retain(|(slot, _, key)| {
                    link.from_key && seen.insert((*slot, link.child, key.clone()))
                });
                levels.push((link.child, newer));
            }
        }
        Ok(())
    }

    /// Gives the children that are newer than the delete, since older rows may be below those.
    async fn wait_for_older_children(
        &mut self,
        link: &Link,
        parents: &[Below],
    ) -> Result<Vec<Below>> {
        let keys = parents.iter().map(|(_, _, key)| key.view()).collect();
        let (referenced, children) = self.children(link, keys).await?;
        let held = self.held(self.shadow(link.child), all_keys(&children)).await?;
        let mut newer = Vec::new();
        for (&(slot, ref deleted, _), values) in parents.iter().zip(&referenced) {
            let Some(values) = values else { continue };
            for key in self.all_or_wait(slot, link, children.get(values)) {
                let is_newer = |version: &Version| version.compare(deleted).is_ge();
                let version = held.get(key).and_then(|held| held.version.as_ref());
                if version.is_some_and(is_newer) {
                    newer.push((slot, deleted.clone(), key.clone()));
                    continue;
                }
                let renewed = self.find(link.child, key.view()).filter(|&at| {
                    self.slots[at].action == Action::Upsert && is_newer(self.slots[at].version())
                });
                newer.extend(renewed.map(|_| (slot, deleted.clone(), key.clone())));
                let by =
                    renewed.or_else(|| self.leaving(link.child, key.view(), &link.columns, values));
                let since = deletes(&self.slots[slot]).filter(|it| it.version().is_after(version));
                let delete = since.min_by(|one, other| one.version().compare(other.version()));
                let has_moved = link.to_key && delete.is_some_and(|it| it.change().moves_key);
                if (!link.unlogged || has_moved) && by != Some(slot) {
                    let message = message(&self.name(link.child, key.view()), has_moved, delete);
                    let child = (link.child, key.view());
                    self.need(slot, Condition::met_by(by), child, Reason::CascadeWaits, message);
                }
            }
        }
        Ok(newer)
    }
}
