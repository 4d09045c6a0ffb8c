//! Keys of the target that are not known to stand for one row of the source each, and where no
//! source key can settle it: the files name none, or an update can move a row without telling from
//! where.
//!
//! Either shows in the target, as an insert onto a row or as two keys for one of the source's. Both
//! also happen for a moment when changes come out of order, so the change waits. No row is removed:
//! another job may write the table, from a source whose keys are the same.

use super::unordered::Question;
use crate::format::datastream::is_made_up;
use crate::model::{Feed, Op, Reason, Refusal, Row, RowView, Uniqueness};
use crate::schema::shadow::Held;
use crate::sink::guarded::attempt::needs::Condition;
use crate::sink::guarded::attempt::{Action, Attempt, Map, Result, Slot, by_value};
use crate::sink::guarded::collapse::KeyChanges;
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::order;

pub(super) fn key_is_taken() -> Refusal {
    let message = "another row still has its key in the target, so two rows of the source may meet \
        there; if they cannot, name the key's columns in `source_key`";
    Refusal::new(Reason::KeyWaits, message)
}

pub(super) fn row_is_missing() -> Refusal {
    let message = "it updates a row that the target lacks, and may have changed its key without \
        telling the old one; if the key's columns never change, name them in `source_key`";
    Refusal::new(Reason::KeyWaits, message)
}

/// For a slot that has been compared with `held`.
pub(super) fn question<'a>(slot: &Slot<'a>, held: &Held) -> Option<Question<'a>> {
    let (changes, newest) = (slot.changes, &slot.changes.newest);
    let uniqueness = &newest.header().identity.uniqueness;
    let is_sure = match uniqueness {
        Uniqueness::Distinct => true,
        // A shadow row that an earlier release or Google's template wrote has no source key.
        Uniqueness::Converted(_) => {
            held.version.is_none() || held.history.as_ref().is_some_and(|it| it.has_source_keys())
        }
        Uniqueness::Keyless | Uniqueness::Synthetic => false,
    };
    if is_sure || changes.entries().any(Entry::is_delete) {
        return None;
    }
    if changes.older.iter().any(|entry| are_two_rows(entry, newest)) {
        let message = "two rows of the source get this key in the target";
        return Some(Question::Refuse(Refusal::new(Reason::KeysMeet, message)));
    }
    // A live source's copies and re-reads are inserts too.
    if slot.action != Action::Upsert || newest.header().shape.feed == Feed::Live {
        return None;
    }
    let held = held.version.as_ref();
    let is_insert =
        |entry: &Entry| entry.change().op == Op::Insert || entry.version().is_backfill();
    let inserts = || changes.entries().filter(|it| is_insert(it) && order::replaces(it, held));
    let mut logged = inserts().map(Entry::version).filter(|it| !it.is_backfill());
    let first = logged.next();
    match held {
        _ if logged.any(|other| Some(other) != first) => Some(Question::Refuse(key_is_taken())),
        _ if inserts().next().is_none() => {
            let is_untold = newest.change().before.is_none();
            (*uniqueness == Uniqueness::Keyless && is_untold).then_some(Question::Present)
        }
        Some(held) if !held.is_backfill() => first.map(|_| Question::Vacant { may_agree: false }),
        // The backfill may have seen this very row.
        Some(_) if is_insert(newest) => Some(Question::Vacant { may_agree: true }),
        _ => None,
    }
}

/// Whether two upserts of one key are sure to be of different rows.
fn are_two_rows(older: &Entry, newest: &Entry) -> bool {
    match newest.header().identity.uniqueness {
        Uniqueness::Distinct | Uniqueness::Converted(_) => false,
        Uniqueness::Keyless => {
            older.version() == newest.version()
                && [older, newest].iter().all(|it| it.change().op == Op::Insert)
                && order::event(older) != order::event(newest)
        }
        Uniqueness::Synthetic => {
            let is_twin = order::share_a_file(older, newest) && is_made_up(order::event(older).0);
            is_twin || !order::does_the_same(older, newest)
        }
    }
}

impl Attempt<'_> {
    /// Holds back those of `slots` whose row the target knows under another key.
    pub(super) async fn find_old_keys(&mut self, table: usize, slots: Vec<usize>) -> Result {
        let mut groups = Map::<&[usize], Vec<usize>>::default();
        for slot in slots {
            let newest = &self.slots[slot].changes.newest;
            let (header, change) = (newest.header(), newest.change());
            // An ordered source brings no insert late.
            let is_untold = header.shape.feed == Feed::Datastream || change.op == Op::Update;
            if self.slots[slot].action != Action::Keep && is_untold && change.before.is_none() {
                groups.entry(&header.identity.stable_columns).or_default().push(slot);
            }
        }
        for (stable, slots) in groups {
            self.compare_keys(table, stable, slots).await?;
        }
        Ok(())
    }

    /// `stable` are the places in the key of the columns that tell which row of the source it is.
    async fn compare_keys(&mut self, table: usize, stable: &[usize], slots: Vec<usize>) -> Result {
        let slots: Vec<_> = slots.into_iter().map(|at| (at, self.key(at).pick(stable))).collect();
        let (data, shadow, key) =
            (self.table(table), self.shadow(table), &self.relations(table).key);
        let by: Vec<_> = stable.iter().map(|&at| shadow.table.key[at].column).collect();
        let values = slots.iter().map(|(_, values)| values.view()).collect();
        let mut known = self.keys_by(&shadow.table, &by, values, None).await?;

        // A row that something else loaded has no shadow.
        let inserts = |it: &KeyChanges| it.entries().any(|entry| entry.change().op == Op::Insert);
        let mut unseen = Vec::from_iter(&slots);
        unseen.retain(|(at, values)| {
            !known.contains_key(values) && !inserts(self.slots[*at].changes)
        });
        let keys = unseen.iter().map(|(at, _)| self.key(*at)).collect();
        let in_place = self.keys_by(data, key, keys, None).await?;
        unseen.retain(|(at, _)| !in_place.contains_key(&self.key(*at).to_row()));
        let by: Vec<_> = stable.iter().map(|&at| key[at]).collect();
        let values = unseen.iter().map(|(_, values)| values.view()).collect();
        known.extend(self.keys_by(data, &by, values, None).await?);

        let other_keys = |attempt: &Self, (at, values): &(usize, Row)| -> Vec<RowView<'_>> {
            let keys = known.get(values).into_iter().flatten().map(Row::view);
            keys.filter(|key| *key != attempt.key(*at)).collect()
        };
        let keys: Vec<_> = slots.iter().flat_map(|slot| other_keys(self, slot)).collect();
        let held = self.held(shadow, keys.clone()).await?;
        let present = self.keys_by(data, key, keys, None).await?;
        let in_commit = by_value(slots.clone());

        for own @ &(slot, ref values) in &slots {
            let (newest, mut rival) = (&self.slots[slot].changes.newest, None);
            for &other in in_commit[values].iter().filter(|&&it| it != slot && !newest.is_delete())
            {
                let other = &self.slots[other].changes.newest;
                match order::between(newest, other) {
                    (order, None) if order.is_gt() || (order.is_eq() && other.is_delete()) => {}
                    (order, None) if order.is_lt() && is_one_table(newest, other) => {
                        self.slots[slot].action = Action::Keep;
                    }
                    _ => rival = Some(other.key()),
                }
            }
            if self.slots[slot].action == Action::Keep {
                continue;
            }
            for other in other_keys(self, own) {
                let version = held.get(&other.to_row()).and_then(|held| held.version.as_ref());
                let order = version.map(|version| order::against(newest, version).0);
                let is_present = present.contains_key(&other.to_row());
                let is_in_the_way = match newest.is_delete() {
                    true => order.is_none_or(|it| it.is_gt()) && is_present,
                    false => order.is_some_and(|it| it.is_lt()) || is_present,
                };
                let removal =
                    self.changing(table, other).filter(|&at| self.slots[at].removes_row());
                match removal.filter(|_| order.is_none_or(|it| it.is_ge())).map(Condition::With) {
                    _ if !is_in_the_way => {}
                    Some(by) => self.need(slot, by, (table, other), Reason::KeyWaits, moved(other)),
                    None => rival = Some(other),
                }
            }
            if let Some(other) = rival {
                self.hold_back(slot, Refusal::new(Reason::KeyWaits, moved(other)));
            }
        }
        Ok(())
    }
}

fn is_one_table(one: &Entry, other: &Entry) -> bool {
    let (one, other) = (&one.header().shape, &other.header().shape);
    (&one.stream, &one.schema, &one.table) == (&other.stream, &other.schema, &other.table)
}

fn moved(other: RowView<'_>) -> String {
    format!(
        "the same row of the source also has the key ({other}) in the target, so an update may \
         have moved it; delete that row if it is out of date, or discard this change if it is. If \
         they are two rows, name the whole key in `source_key`"
    )
}
