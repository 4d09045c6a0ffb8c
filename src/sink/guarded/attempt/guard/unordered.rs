//! Changes whose order their versions do not tell.
//!
//! The order does not matter if both leave the row the same, so a repeated event, and a backfill
//! that agrees with the log, are settled by reading the row. Anything else is a letter.

use std::cmp::Ordering;
use std::collections::HashSet;

use super::keys::{key_is_taken, row_is_missing};
use crate::model::{Ambiguity, Feed, Layout, Reason, Refusal, Version, VersionKind};
use crate::schema::shadow::Held;
use crate::sink::guarded::attempt::reads::{all_keys, by_key};
use crate::sink::guarded::attempt::{Action, Attempt, Result, Slot};
use crate::sink::guarded::collapse::KeyChanges;
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::order;

const ANOTHER: &str = "another change of this row";
/// Datastream is taken to read a logged change within this many seconds.
const LONGEST_LAG: u64 = 3_600;

/// What must be known of a slot's row before the slot may go ahead.
pub(super) enum Question<'a> {
    /// Nothing: it may not.
    Refuse(Refusal),
    /// Nothing: its changes are of a source row that is gone, and the target's row is another's.
    Moot,
    /// The shadow has its very version.
    Tie,
    /// This change and the shadow's are a backfill and a logged change, in either order.
    Race(&'a Entry),
    /// It is a backfill that may only repeat the shadow's logged change.
    Repeat,
    /// It inserts a row, so the target must have none; or, if `may_agree`, none that differs.
    Vacant { may_agree: bool },
    /// It updates a row that has no known key, so the target must have that row.
    Present,
}

/// The letter of a change that cannot be ordered against `other`.
pub(super) fn refusal(ambiguity: Ambiguity, other: &str) -> Refusal {
    let (reason, message) = match ambiguity {
        Ambiguity::Clock | Ambiguity::Log => (
            Reason::OrderUnknown,
            format!(
                "the log and the clock disagree on whether it came before {other}: the log started \
             anew, the clock was set back, or a statement ran for long"
            ),
        ),
        Ambiguity::Lag => (
            Reason::OrderWaits,
            format!(
                "it has a later position than {other} and an earlier time. If the log started anew, \
             list the time in `source.restarts`; if a statement ran for long and the row is not \
             about to change again, backfill the table an hour after the change"
            ),
        ),
        Ambiguity::Backfill => (
            Reason::OrderWaits,
            format!(
                "a backfill and the log disagree, within an hour, on this change and {other}; if the \
             log has no more to tell, backfill the table again an hour after the change"
            ),
        ),
    };
    Refusal { reason, message }
}

fn tie() -> Refusal {
    let message = "another change leaves this row different, at the same position or in the same \
        backfill, and nothing tells which came last; or the row was written by something else, or \
        under another mapping. To apply a new mapping, backfill the table, or empty it and \
        `reset`; then run and replay";
    Refusal::new(Reason::OrderUnknown, message)
}

/// For a slot that has been compared with `held`.
pub(super) fn question<'a>(slot: &Slot<'a>, held: &Held) -> Option<Question<'a>> {
    let (changes, held) = (slot.changes, held.version.as_ref());
    let newest = &changes.newest;
    if newest.version().kind() == VersionKind::Log {
        // Both halves of TiCDC's updates have the version of all its transaction's inserts.
        let is_tied = held == Some(newest.version()) && !newest.is_delete();
        return (is_tied && newest.header().shape.feed == Feed::Ticdc).then_some(Question::Tie);
    }
    let refuse = |ambiguity| Some(Question::Refuse(refusal(ambiguity, ANOTHER)));
    let against_held =
        |entry| held.map_or((Ordering::Greater, None), |held| order::against(entry, held));
    let (mut question, is_stale) = match against_held(newest) {
        (_, Some(Ambiguity::Backfill)) => (Some(Question::Race(newest)), false),
        (_, Some(ambiguity)) => return refuse(ambiguity),
        (Ordering::Greater, None) if held.is_some_and(|held| may_repeat(changes, held)) => {
            (Some(Question::Repeat), false)
        }
        (order, None) => (order.is_eq().then_some(Question::Tie), order.is_lt()),
    };
    let mut tied = Vec::new();
    for entry in &changes.older {
        match against_held(entry) {
            (Ordering::Less, None) => {}
            (_, Some(Ambiguity::Backfill)) if is_stale => question = Some(Question::Race(entry)),
            (Ordering::Equal, None) if is_stale => {}
            _ if is_stale => return refuse(Ambiguity::Clock),
            _ => match order::between(entry, newest) {
                (_, Some(Ambiguity::Backfill)) if order::does_the_same(entry, newest) => {}
                (_, Some(ambiguity)) => return refuse(ambiguity),
                (Ordering::Greater, None) => return refuse(Ambiguity::Clock),
                (Ordering::Equal, None) if !order::does_the_same(entry, newest) => tied.push(entry),
                _ => {}
            },
        }
    }
    if tied.is_empty() || come_before(&tied, newest) {
        question
    } else {
        Some(Question::Refuse(tie()))
    }
}

/// Any logged change that was read after a backfill began replaces that backfill's row. So a
/// backfill that changes nothing leaves the log's position in the shadow, to keep older ones out.
fn may_repeat(changes: &KeyChanges, held: &Version) -> bool {
    let own = changes.newest.version();
    !held.is_backfill()
        && changes.entries().all(|entry| entry.version().is_backfill())
        && own.lineage == held.lineage
        && own.seconds().zip(held.seconds()).is_some_and(|(a, b)| a.abs_diff(b) <= LONGEST_LAG)
}

/// Whether changes that share the newest's position are known to precede it.
fn come_before(tied: &[&Entry], newest: &Entry) -> bool {
    let in_its_file = tied.iter().filter(|entry| order::share_a_file(entry, newest));
    let placed: HashSet<_> = in_its_file.map(|entry| order::event(entry)).collect();
    !newest.version().is_backfill()
        && tied.iter().all(|it| it.change().moves_key || placed.contains(&order::event(it)))
}

/// Whether the newest change, an upsert, is known to come after any delete that has its version.
fn follows_its_delete(KeyChanges { newest, older }: &KeyChanges) -> bool {
    let version = newest.version();
    version.is_backfill() || older.iter().any(|it| it.is_delete() && it.version() == version)
}

impl<'a> Attempt<'a> {
    /// Reads the rows that the questions are about, and decides their slots.
    pub(super) async fn answer(
        &mut self,
        table: usize,
        questions: Vec<(usize, Question<'a>)>,
    ) -> Result {
        if questions.is_empty() {
            return Ok(());
        }
        let asking =
            questions.iter().filter(|(_, it)| !matches!(it, Question::Refuse(_) | Question::Moot));
        let asking: Vec<&KeyChanges> = asking.map(|(slot, _)| self.slots[*slot].changes).collect();
        let layouts: HashSet<&Layout> =
            asking.iter().flat_map(|it| it.entries()).map(|it| &*it.header().layout).collect();
        let (columns, keys) =
            (&self.table(table).columns, asking.iter().map(|it| it.key()).collect());
        let is_given = |at: usize| layouts.iter().any(|it| it.columns.contains(&columns[at].name));
        let (layout, rows) = self.rows(table, keys, is_given).await?;
        let rows = by_key(self.table(table), &rows);
        let ties = questions.iter().filter(|(_, it)| matches!(it, Question::Tie)).map(|it| it.0);
        let gone: Vec<usize> = ties.filter(|&slot| !rows.contains_key(&self.key(slot))).collect();
        let cascaded = self.lost_to_cascades(table, gone).await?;
        for (slot, question) in questions {
            let changes = self.slots[slot].changes;
            let (newest, row) = (&changes.newest, rows.get(&changes.key()).copied());
            let agrees = |entry: &Entry| match row {
                Some(row) => !entry.is_delete() && order::agrees(entry, &layout, row),
                None => entry.is_delete(),
            };
            let action = self.slots[slot].action;
            let decided = match question {
                Question::Refuse(refusal) => Err(refusal),
                Question::Moot => {
                    self.slots[slot].extra().deleted = None;
                    Ok(Action::Keep)
                }
                Question::Tie if agrees(newest) || newest.change().moves_key => Ok(action),
                // TiCDC gives a row's net change, so no other upsert has its version. A row that
                // differs was written under other settings.
                Question::Tie if newest.version().kind() == VersionKind::Log => Ok(Action::Upsert),
                // If the row is gone, a cascade took it, or else a delete of this very version.
                Question::Tie if cascaded.contains(&slot) => Ok(action),
                Question::Tie if row.is_none() && follows_its_delete(changes) => Ok(Action::Upsert),
                Question::Tie => Err(tie()),
                // Only a cascade removes a backfill's row and leaves its shadow.
                Question::Race(entry) if row.is_none() && !entry.version().is_backfill() => {
                    Ok(action)
                }
                Question::Race(entry) if !agrees(entry) => {
                    Err(refusal(Ambiguity::Backfill, ANOTHER))
                }
                Question::Repeat if agrees(newest) => Ok(Action::Keep),
                Question::Vacant { may_agree }
                    if row.is_some() && !(may_agree && agrees(newest)) =>
                {
                    Err(key_is_taken())
                }
                Question::Present if row.is_none() => Err(row_is_missing()),
                _ => Ok(action),
            };
            match decided {
                Ok(action) => self.slots[slot].action = action,
                Err(refusal) => self.hold_back(slot, refusal),
            }
        }
        Ok(())
    }

    /// Those of the slots whose rows an unlogged cascade may have removed since their versions.
    async fn lost_to_cascades(
        &self,
        table: usize,
        mut slots: Vec<usize>,
    ) -> Result<HashSet<usize>> {
        slots.retain(|&slot| !self.slots[slot].changes.newest.is_delete());
        let mut lost = HashSet::new();
        for link in self.relations(table).parents.iter().filter(|link| link.removes_children()) {
            let children: Vec<_> = (slots.iter().copied())
                .filter(|&at| link.unlogged || self.slots[at].is_from_mysql_files())
                .filter_map(|at| {
                    Some((at, self.slots[at].values(self.table(table), &link.columns)?))
                })
                .filter(|(_, values)| link.refers_by(values))
                .collect();
            let parents = self.parents(link, &children).await?;
            let by_key = children.iter().filter(|_| link.to_key).map(|(_, values)| values.view());
            let keys = all_keys(&parents).into_iter().chain(by_key).collect();
            let held = self.held(self.shadow(link.parent), keys).await?;
            for (slot, values) in children {
                let is_later =
                    |it: &Version| order::against(&self.slots[slot].changes.newest, it).0.is_le();
                let has_lasted = match parents.get(&values).and_then(|keys| keys.first()) {
                    Some(key) => {
                        !held.get(key).and_then(|it| it.deleted.as_ref()).is_some_and(is_later)
                    }
                    // One that has left no shadow row has yet to arrive.
                    None => link.to_key && !held.contains_key(&values),
                };
                lost.extend((!has_lasted).then_some(slot));
            }
        }
        let is_open = |slot: &usize| !lost.contains(slot);
        let open = Vec::from_iter(slots.into_iter().filter(is_open));
        lost.extend(self.below_later_deletes(table, &open).await?);
        Ok(lost)
    }
}
