//! The shadow guard: no change moves a row backwards.
//!
//! A row and its shadow row, which holds the version of the last change applied, are written in one
//! transaction, and only by a change that is newer than that version. A delete leaves its shadow row
//! as a tombstone. So whatever the order of arrival, and however often a change is repeated, each
//! row ends at the newest change that was delivered. That makes it safe to replay after a crash, and
//! for a fenced run to commit changes from files, which its successor reads too. A live source is
//! another matter: a cascade may take a row that the successor never hears of, and the successor
//! may commit without shadow rows. So such a commit checks that its run has not been replaced.
//!
//! The argument assumes three things. Where one may not hold, a submodule reads more, and the
//! change becomes a letter unless that settles it:
//!
//! - Versions tell which of two changes is the newer: [`unordered`].
//! - A key of the target stands for one row of the source: [`source_keys`] and [`keys`].
//! - Only a change of its own alters a row, which cascades break: [`late_children`] and
//!   [`stale_children`].

mod keys;
mod late_children;
mod source_keys;
mod stale_children;
mod unordered;

pub(super) use self::source_keys::history_after;
use self::unordered::Question;
use super::needs::Condition;
use super::{Action, Attempt, Result, Slot};
use crate::model::{Engine, Feed, Op, Refusal, Row, RowBuilder, Tag, Uniqueness, Version};
use crate::schema::shadow::{self, Held};
use crate::sink::guarded::collapse::KeyChanges;
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::order;

/// For a table and shard, the version below which a truncation or a new copy voids every change.
type Floors<'a> = Vec<((usize, Option<&'a str>), Version)>;

impl<'a> Attempt<'a> {
    pub(super) async fn check_fence(&mut self) -> Result {
        let Some(fence) = &self.checks.fence else { return Ok(()) };
        match self.slots.iter().any(|it| it.changes.newest.header().shape.feed == Feed::Live) {
            true => fence.check(self.transaction.get_mut().as_mut()).await,
            false => Ok(()),
        }
    }

    /// Decides each slot's action from its shadow row, its table's floor and its parents' deletes.
    pub(super) async fn guard(&mut self) -> Result {
        let floors = self.read_floors().await?;
        for (table, span) in self.spans.clone() {
            let (shadow, relations) = (self.shadow(table), self.relations(table));
            let keys: Vec<_> = span.clone().map(|slot| self.key(slot)).collect();
            let rows = match is_first_copy(&self.slots[span.clone()]) {
                true => self.transaction.get_mut().read_among(shadow.lookup(&keys)).await?,
                false => self.look_up(shadow.lookup(&keys)).await?,
            };
            let (held, nothing) = (shadow.parse(&rows), Held::default());
            let (mut questions, mut may_move) = (Vec::new(), Vec::new());
            for ((at, slot), key) in span.clone().zip(&mut self.slots[span]).zip(&keys) {
                let (changes, held) = (slot.changes, held.get(key).unwrap_or(&nothing));
                let floor = floors.iter().find(|(own, _)| *own == floor_of(slot)).map(|it| &it.1);
                compare(slot, held, floor, shadow.keeps_deletes);
                if shadow.keeps_deletes {
                    note_deletes(slot, relations.keeps_deletes());
                }
                let identity = &changes.newest.header().identity;
                if held.version.is_some()
                    || !changes.older.is_empty()
                    || identity.uniqueness != Uniqueness::Distinct
                {
                    if reaches(changes.newest.version(), floor) {
                        let asked = ask(slot, held, floor, shadow.keeps_history);
                        questions.extend(asked.into_iter().flatten().map(|it| (at, it)));
                    }
                    stale_children::note_reinsert(slot, held, relations, shadow);
                }
                if shadow.keeps_history {
                    late_children::note_move(slot, held, relations);
                }
                if !identity.stable_columns.is_empty() {
                    may_move.push(at);
                }
            }
            self.answer(table, questions).await?;
            self.find_old_keys(table, may_move).await?;
            for link in relations.parents.iter().filter(|link| link.unlogged) {
                self.drop_cascaded_children(link).await?;
            }
            self.hold_late_children(table).await?;
            if shadow.keeps_deletes {
                self.hold_late_moves(table).await?;
            }
        }
        self.find_stale_children().await
    }

    /// Leaves a slot's row as it is. Its changes wait, or turn severe if the reason says so.
    fn hold_back(&mut self, slot: usize, Refusal { reason, message }: Refusal) {
        self.slots[slot].action = Action::Keep;
        let (own, number) = ((self.slots[slot].table, self.key(slot)), self.slots[slot].number);
        let extra = self.slots[slot].extra();
        // An older change may be the one in question, so none of them counts as superseded yet.
        (extra.held.version, extra.deleted) = (None, None);
        if reason.tag() == Tag::Retry {
            self.need(slot, Condition::Unmet, own, reason, message);
        } else if extra.refusal.is_none() {
            let refusal = extra.refusal.insert(Refusal::new(reason, message));
            self.refused.push((number, refusal.clone()));
        }
    }

    async fn read_floors(&self) -> Result<Floors<'a>> {
        let Some(floors) = &self.shadows.floors else { return Ok(Vec::new()) };
        let mut wanted = Vec::new();
        for place in self.slots.chunk_by(share_batch).map(|alike| floor_of(&alike[0])) {
            if !wanted.iter().rev().any(|known| *known == place) {
                wanted.push(place);
            }
        }
        let keys: Vec<Row> = wanted
            .iter()
            .map(|(at, shard)| shadow::floor_key(&self.table(*at).name, *shard))
            .collect();
        let mut held = self.held(floors, keys.iter().map(Row::view).collect()).await?;
        let floor = |(place, key)| Some((place, held.remove(key)?.version?));
        Ok(wanted.into_iter().zip(&keys).filter_map(floor).collect())
    }
}

/// Whether the slots are one page of a first copy. That leaves no shadow rows, so their keys have
/// one only if the log has changed them meanwhile.
fn is_first_copy(slots: &[Slot<'_>]) -> bool {
    let Some(first) = slots.first().map(|slot| &slot.changes.newest) else { return false };
    slots.len() > 1
        && !first.may_leave_shadow()
        && slots.iter().all(|slot| share_batch(slot, &slots[0]))
}

#[inline]
fn share_batch(one: &Slot<'_>, other: &Slot<'_>) -> bool {
    one.changes.newest.batch() == other.changes.newest.batch()
}

#[inline]
fn floor_of<'a>(slot: &Slot<'a>) -> (usize, Option<&'a str>) {
    (slot.table, slot.changes.newest.header().shape.shard.as_deref())
}

#[inline]
pub(super) fn reaches(version: &Version, floor: Option<&Version>) -> bool {
    floor.is_none_or(|floor| version.compare(floor).is_ge())
}

/// Keeps the row as it is, unless the slot's newest change is newer than `held`.
#[inline]
fn compare(slot: &mut Slot<'_>, held: &Held, floor: Option<&Version>, keeps_deletes: bool) {
    let is_fresh = |entry: &&Entry| {
        order::replaces(entry, held.version.as_ref()) && reaches(entry.version(), floor)
    };
    let KeyChanges { newest, older } = slot.changes;
    if !is_fresh(&newest) {
        slot.action = Action::Keep;
    } else if slot.action == Action::Upsert && !older.is_empty() {
        merge_columns(slot, older.iter().filter(is_fresh).collect());
    }
    // Otherwise nothing looks at the shadow row again.
    if keeps_deletes || !older.is_empty() || held.history.is_some() {
        slot.extra().held = held.clone();
    }
}

/// What else must hold for the slot to go ahead.
#[inline]
fn ask<'a>(
    slot: &mut Slot<'a>,
    held: &Held,
    floor: Option<&Version>,
    keeps_history: bool,
) -> [Option<Question<'a>>; 3] {
    match source_keys::question(slot, held, floor, keeps_history) {
        // The order of two different rows' changes does not matter.
        decisive @ Some(Question::Refuse(_) | Question::Moot) => [decisive, None, None],
        other => [other, unordered::question(slot, held), keys::question(slot, held)],
    }
}

/// A row that only left the filter has lost no child in the source, so unless cascades are
/// `unlogged`, it does not count.
fn note_deletes(slot: &mut Slot<'_>, unlogged: bool) {
    let changes = slot.changes;
    let deletes = changes.entries().filter(|entry| {
        entry.is_delete()
            && (unlogged || entry.change().op == Op::Delete)
            && !entry.change().moves_key
            && !is_split_update(changes, entry)
    });
    deletes.for_each(|delete| note_delete(slot, delete.version()));
}

fn note_delete(slot: &mut Slot<'_>, version: &Version) {
    let extra = slot.extra();
    if version.is_after(extra.deleted.as_ref().or(extra.held.deleted.as_ref())) {
        extra.deleted = Some(version.clone());
    }
}

/// TiCDC writes an update of a unique key as a delete and an insert in one transaction.
fn is_split_update(changes: &KeyChanges, delete: &Entry) -> bool {
    let transaction = delete.version().transaction();
    delete.header().shape.engine == Engine::TiDb
        && changes.entries().any(|it| !it.is_delete() && it.version().transaction() == transaction)
}

/// Adds the columns that only older changes give, each from the newest that has it, as if every
/// change since the last delete had been written in turn.
fn merge_columns(slot: &mut Slot<'_>, mut older: Vec<&Entry>) {
    let newest = |entries: &[&Entry], wanted: &dyn Fn(&Entry) -> bool| {
        let candidates = entries.iter().enumerate().filter(|(_, entry)| wanted(entry));
        candidates
            .max_by(|(_, one), (_, other)| one.version().compare(other.version()))
            .map(|(at, _)| at)
    };
    if older.iter().all(|entry| entry.header().layout == slot.changes.newest.header().layout) {
        return;
    }
    if let Some(delete) = newest(&older, &Entry::is_delete).map(|at| older[at].version()) {
        older.retain(|entry| !entry.is_delete() && entry.version().compare(delete).is_ge());
    }
    let (mut layout, mut builder) = (slot.written().0.clone(), RowBuilder::default());
    builder.extend(slot.written().1);
    while let Some(at) = newest(&older, &|entry| {
        entry.header().layout.columns.iter().any(|name| !layout.columns.contains(name))
    }) {
        for (name, value) in older[at].header().layout.columns.iter().zip(older[at].row().iter()) {
            if !layout.columns.contains(name) {
                layout.columns.push(name.clone());
                builder.push(value);
            }
        }
        older.swap_remove(at);
    }
    slot.extra().merged = Some((layout, builder.finish()));
}
