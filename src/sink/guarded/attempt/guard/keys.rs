//! Keys that may not stand for one row of the source each: two rows can meet under one, or a row
//! can move to another without its change telling from where.
//!
//! Either shows in the target, as an insert onto a row or as two keys for one of the source's. Both
//! also happen for a moment when changes come out of order, so the change waits. No row is removed:
//! another job may write the table, from a source whose keys are the same.

use std::mem::discriminant;

use super::read_shadows;
use super::unordered::Question;
use crate::db::target::{Lookup, TargetError, Transaction};
use crate::format::datastream::is_made_up;
use crate::model::{Feed, Op, Proof, Reason, Row, RowView, Version};
use crate::schema::shadow::Held;
use crate::sink::guarded::attempt::needs::Need;
use crate::sink::guarded::attempt::{Action, Attempt, Map, Slot, distinct};
use crate::sink::guarded::collapse::KeyChanges;
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::order;

/// Rows that are stamped within this many seconds are taken to be of one backfill.
const ONE_BACKFILL: u64 = 3_600;

pub(super) fn taken() -> (Reason, String) {
    let message = "it inserts a row under a key that another still has, so two rows of the source \
        may meet there; if they cannot, name the key's columns in `source_key`";
    (Reason::KeyWaits, message.into())
}

pub(super) fn unfound() -> (Reason, String) {
    let message = "it updates a row that the target lacks, and may have changed its key without \
        telling the old one; if the key's columns never change, name them in `source_key`";
    (Reason::KeyWaits, message.into())
}

/// For a slot that has been judged against `held`.
pub(super) fn question<'a>(slot: &Slot<'a>, held: &Held) -> Option<Question<'a>> {
    let (stack, held) = (slot.stack, held.version.as_ref());
    let (newest, header) = (&stack.newest, stack.newest.header());
    if header.identity.proof == Proof::Distinct {
        return None;
    }
    let has_delete = stack.entries().any(Entry::is_delete);
    let meets = if has_delete { hides_a_row(stack, held) } else { holds_two_rows(stack) };
    if meets {
        let message = "two rows of the source get this key in the target";
        return Some(Question::Refuse(Reason::KeysMeet, message.into()));
    }
    // A live source's copies and re-reads are inserts too.
    if has_delete || slot.action != Action::Upsert || header.shape.feed == Feed::Live {
        return None;
    }
    let is_fresh = |entry: &&Entry| held.is_none_or(|held| order::replaces(entry, held));
    let is_insert =
        |entry: &&Entry| entry.change().op == Op::Insert || entry.version().is_backfill();
    let inserts: Vec<_> = stack.entries().filter(is_fresh).filter(is_insert).collect();
    let mut logged = inserts.iter().map(|entry| entry.version()).filter(|it| !it.is_backfill());
    let first = logged.next();
    if logged.any(|other| Some(other) != first) {
        let (reason, message) = taken();
        return Some(Question::Refuse(reason, message));
    }
    match held {
        _ if inserts.is_empty() => {
            let is_untold = newest.change().before.is_none();
            (header.identity.proof == Proof::Keyless && is_untold).then_some(Question::Present)
        }
        Some(held) if !held.is_backfill() => first.map(|_| Question::Vacant { may_agree: false }),
        // A backfill may have seen the row that the log inserts.
        Some(held) if is_insert(&newest) => (first.is_some() || is_near(held, newest.version()))
            .then_some(Question::Vacant { may_agree: true }),
        _ => None,
    }
}

fn is_near(one: &Version, other: &Version) -> bool {
    one.seconds().zip(other.seconds()).is_some_and(|(a, b)| a.abs_diff(b) <= ONE_BACKFILL)
}

/// Whether the changes are of different rows of the source, whose key is in these columns.
fn are_two_rows(one: &Entry, other: &Entry, key: &[usize]) -> bool {
    if one.header().identity != other.header().identity {
        return false;
    }
    let [one, other] = [one, other].map(|entry| entry.change().row.view().pick(key));
    // Avro and JSON give one value in different types.
    one != other
        && one.iter().zip(other.iter()).any(|(a, b)| discriminant(&a) == discriminant(&b) && a != b)
}

fn moves(entry: &Entry, key: &[usize]) -> bool {
    let (change, of) = (entry.change(), |row: &Row| row.view().pick(key));
    change.before.as_ref().is_some_and(|before| of(before) != of(&change.row))
}

/// Whether the newest change would supersede another row of the source, which no delete has ended.
fn hides_a_row(stack: &KeyChanges, held: Option<&Version>) -> bool {
    let (newest, header) = (&stack.newest, stack.newest.header());
    let Proof::Converted(key) = &header.identity.proof else { return false };
    let is_ended = |entry: &Entry| {
        stack.entries().any(|delete| {
            delete.is_delete()
                && order::between(delete, entry).0.is_ge()
                && !are_two_rows(delete, entry, key)
        })
    };
    let is_hidden = |entry: &Entry| {
        !entry.is_delete()
            && are_two_rows(entry, newest, key)
            && held.is_none_or(|held| order::replaces(entry, held))
            && !is_ended(entry)
    };
    header.shape.feed != Feed::Live
        && stack.older.iter().any(is_hidden)
        && !stack
            .entries()
            .any(|entry| entry.header().identity == header.identity && moves(entry, key))
}

/// For a stack that has no delete.
fn holds_two_rows(KeyChanges { newest, older }: &KeyChanges) -> bool {
    match &newest.header().identity.proof {
        Proof::Distinct => false,
        Proof::Converted(key) => {
            older.iter().any(|entry| are_two_rows(entry, newest, key))
                && !older.iter().chain([newest]).any(|entry| moves(entry, key))
        }
        Proof::Keyless => older.iter().any(|entry| {
            entry.version() == newest.version()
                && [entry, newest].iter().all(|it| it.change().op == Op::Insert)
                && order::event(entry) != order::event(newest)
        }),
        Proof::Synthetic => older.iter().any(|entry| {
            let is_twin = entry.file() == newest.file()
                && entry.change().record != newest.change().record
                && is_made_up(order::event(entry).0);
            is_twin || !order::does_the_same(entry, newest)
        }),
    }
}

impl<'a> Attempt<'a> {
    /// Holds back those of `slots` whose row the target knows under another key.
    pub(super) async fn find_old_keys(
        &mut self,
        transaction: &mut dyn Transaction,
        table: usize,
        mut slots: Vec<usize>,
    ) -> Result<(), TargetError> {
        slots.retain(|&slot| {
            let Slot { stack, action, .. } = &self.slots[slot];
            let change = stack.newest.change();
            // An ordered source brings no insert late.
            let is_untold =
                stack.newest.header().shape.feed == Feed::Datastream || change.op == Op::Update;
            *action != Action::Keep && is_untold && change.before.is_none()
        });
        let mut by_anchor = Map::<&[usize], Vec<usize>>::default();
        for slot in slots {
            let stack: &'a KeyChanges = self.slots[slot].stack;
            by_anchor.entry(&stack.newest.header().identity.anchor).or_default().push(slot);
        }
        for (anchor, slots) in by_anchor {
            self.compare_keys(transaction, table, anchor, &slots).await?;
        }
        Ok(())
    }

    async fn compare_keys(
        &mut self,
        transaction: &mut dyn Transaction,
        table: usize,
        anchor: &[usize],
        slots: &[usize],
    ) -> Result<(), TargetError> {
        let stacks: Vec<&'a KeyChanges> =
            slots.iter().map(|&slot| self.slots[slot].stack).collect();
        let anchors: Vec<Row> = stacks.iter().map(|stack| stack.key().pick(anchor)).collect();
        let (shadow, key) = (&self.shadows.of_tables[table], &self.relations(table).key);
        let mut known = Map::<Row, Vec<Row>>::default();
        let (columns, values) =
            (shadow.table.key_columns(), distinct(anchors.iter().map(Row::view).collect()));
        let by: Vec<usize> = anchor.iter().map(|&at| columns[at]).collect();
        let lookup = Lookup {
            table: &shadow.table,
            by: &by,
            values: &values,
            columns: &columns,
            limit: None,
        };
        for row in transaction.read(lookup).await? {
            known.entry(row.view().pick(anchor)).or_default().push(row);
        }

        // A row that something else loaded has no shadow.
        let unseen: Vec<(&KeyChanges, &Row)> = (stacks.iter().copied().zip(&anchors))
            .filter(|(stack, values)| {
                !known.contains_key(*values)
                    && stack.entries().all(|it| it.change().op != Op::Insert)
            })
            .collect();
        let keys = unseen.iter().map(|(stack, _)| stack.key()).collect();
        let in_place = self.keys_by(transaction, table, key, keys, None).await?;
        let elsewhere =
            unseen.iter().filter(|(stack, _)| !in_place.contains_key(&stack.key().to_row()));
        let values = elsewhere.map(|(_, values)| values.view()).collect();
        let by: Vec<usize> = anchor.iter().map(|&at| key[at]).collect();
        known.extend(self.keys_by(transaction, table, &by, values, None).await?);

        let others = |at: usize| {
            let own = stacks[at].key();
            known.get(&anchors[at]).into_iter().flatten().filter(move |key| key.view() != own)
        };
        let keys: Vec<RowView<'_>> = (0..slots.len()).flat_map(others).map(Row::view).collect();
        let held = read_shadows(transaction, shadow, keys.clone()).await?;
        let present = self.keys_by(transaction, table, key, keys, None).await?;
        let mut here = Map::<&Row, Vec<usize>>::default();
        anchors
            .iter()
            .enumerate()
            .for_each(|(at, values)| here.entry(values).or_default().push(at));

        for (at, &slot) in slots.iter().enumerate() {
            let (newest, mut rival) = (&stacks[at].newest, None);
            for other in
                here[&anchors[at]].iter().filter(|&&other| other != at && !newest.is_delete())
            {
                let other = &stacks[*other].newest;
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
            for other in others(at) {
                let version = held.get(other).and_then(|held| held.version.as_ref());
                let order = version.map(|version| order::against(newest, version).0);
                let is_in_the_way = match newest.is_delete() {
                    true => order.is_none_or(|it| it.is_gt()) && present.contains_key(other),
                    false => order.is_some_and(|it| it.is_lt()) || present.contains_key(other),
                };
                let leaves =
                    self.changing(table, other.view()).filter(|&it| self.slots[it].removes_row());
                match leaves.filter(|_| order.is_none_or(|it| it.is_ge())) {
                    _ if !is_in_the_way => {}
                    Some(by) => {
                        let (token, message) =
                            (self.token(table, other.view()), moved(other.view()));
                        let need = Need::met_by(Some(by), token, Reason::KeyWaits, message);
                        self.slots[slot].extra().needs.push(need);
                    }
                    None => rival = Some(other.view()),
                }
            }
            if let Some(other) = rival {
                self.hold_back(slot, Reason::KeyWaits, moved(other));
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
