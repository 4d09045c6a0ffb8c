//! Keeps two rows of the source out of one row of the target, where the key's conversion may give
//! both one key: a computed key, a lossy rule, or text that becomes another type.
//!
//! The shadow row's [`KeyHistory`] says which source key the row belongs to, and when each other
//! source key was last deleted. An upsert is *live* unless a newer delete of its own source key is
//! known. A commit goes ahead only if it leaves no live upsert, and no owner, but the one whose row
//! the target then has. So no row of the source is overwritten, deleted or superseded by another's
//! change. Two rows that had the key in turn look the same until the first one's delete arrives,
//! which is why a conflict waits and is not severe.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::reaches;
use super::unordered::Question;
use crate::model::{Op, Part, Reason, Refusal, Row, Uniqueness, Value, Version, VersionKind};
use crate::schema::shadow::{Held, KeyHistory, SourceKey};
use crate::sink::guarded::attempt::{Action, Slot};
use crate::sink::guarded::entry::Entry;
use crate::sink::guarded::order;

/// More deletes are forgotten, oldest first. That can cost a needless letter, but never a row.
const MOST_ENDED: usize = 16;

/// For a slot that has been compared with `held`. It also notes what the slot adds to the history.
#[inline]
pub(super) fn question<'a>(
    slot: &mut Slot<'a>,
    held: &Held,
    floor: Option<&Version>,
    keeps_history: bool,
) -> Option<Question<'a>> {
    let (changes, action, version) = (slot.changes, slot.action, held.version.as_ref());
    let (newest, own) = (&changes.newest, source_key(&changes.newest)?);
    let mut history = held.history.as_deref().cloned().unwrap_or_default();
    let is_tracked = history.has_source_keys();
    if !is_tracked && action == Action::Keep {
        return None;
    }
    let copied = Version::copied(newest.version().lineage);
    let owner = history.owner.filter(|_| reaches(version.unwrap_or(&copied), floor));
    let is_owner = |key: SourceKey| owner.is_some_and(|owner| owner.may_be(key));
    let is_current = |entry: &Entry| version.is_none_or(|it| order::against(entry, it).0.is_ge());
    // Without a history, the deletes that ended older rows have left no trace.
    let counts =
        |entry: &&Entry| reaches(entry.version(), floor) && (is_tracked || is_current(entry));

    let own_end = order_to_end(&history, own, newest);
    let is_live = !newest.is_delete()
        && (is_owner(own)
            || own_end.is_none_or(|it| it.is_gt() || (it.is_eq() && is_current(newest))));
    let mut owner_ends = false;
    for entry in changes.entries().filter(counts) {
        let Some(key) = ended_key(entry) else { continue };
        owner_ends |= action != Action::Keep && is_owner(key) && is_current(entry);
        if order_to_end(&history, key, entry).is_none_or(|it| it.is_gt()) {
            history.ended.retain(|(known, _)| *known != key);
            history.ended.push((key, entry.version().clone()));
        }
    }
    let has_rival = changes.older.iter().filter(counts).filter(|it| !it.is_delete()).any(|entry| {
        source_key(entry).is_some_and(|key| {
            let is_applied = is_owner(key) && !order::replaces(entry, version);
            !key.may_be(own)
                && !is_applied
                && order_to_end(&history, key, entry).is_none_or(|it| it.is_ge())
        })
    });
    let evicts = owner.is_some() && !is_owner(own) && !owner_ends;
    // A re-read may take its key from the target, where it is spelled otherwise than in the source.
    // And a delete whose own insert is unknown may be of the owner, after its key was respelled.
    let is_update = |entry: &Entry| entry.change().op == Op::Update;
    let may_mean_owner = own_end.is_none()
        && (newest.version().is_reread() || newest.change().op == Op::Delete)
        && changes.entries().all(|entry| entry.is_delete() || is_update(entry));
    // The shadow's version is another row's delete, which is no reason to keep this row out. But
    // a file may bring an insert whose own delete came before the history began.
    let is_freed = owner.is_none()
        && newest.version().kind() == VersionKind::Log
        && newest.change().op == Op::Insert
        && history.ended.len() < MOST_ENDED
        && history.ended.iter().any(|(key, end)| !key.may_be(own) && Some(end) == version);
    let wait = || Some(Question::Refuse(conflict()));
    let question = match action {
        _ if has_rival => wait(),
        // A tie with a delete is for `unordered` to decide.
        Action::Keep if owner.is_none() && is_current(newest) => None,
        Action::Keep if is_live && is_freed => {
            slot.action = Action::Upsert;
            None
        }
        Action::Keep if is_live && !is_owner(own) => wait(),
        Action::Keep => None,
        // A cascade may have removed the owner's row, and left its shadow.
        Action::Upsert if is_live => evicts.then_some(Question::Vacant { may_agree: false }),
        Action::Upsert if owner_ends => wait(),
        Action::Upsert => Some(Question::Moot),
        _ if !evicts => None,
        _ if may_mean_owner => wait(),
        _ => Some(Question::Moot),
    };
    history.ended.drain(..history.ended.len().saturating_sub(MOST_ENDED));
    if keeps_history && (slot.action != Action::Keep || held.history.as_deref() != Some(&history)) {
        let extra = slot.extra();
        (extra.held, extra.history) = (held.clone(), Some(history));
    }
    question
}

/// The history that the slot leaves in its shadow row.
pub(in crate::sink::guarded::attempt) fn history_after(slot: &Slot<'_>) -> Option<KeyHistory> {
    let (extra, newest) = (slot.extra.as_ref()?, &slot.changes.newest);
    let mut history = extra.history.as_ref().or(extra.held.history.as_deref())?.clone();
    match source_key(newest) {
        _ if slot.action == Action::Keep => {}
        Some(key) => history.owner = (!newest.is_delete()).then_some(key),
        // This change is not tracked, so what is known of the others would mislead.
        None => (history.owner, history.ended) = (None, Vec::new()),
    }
    Some(history)
}

fn conflict() -> Refusal {
    let message = "another row of the source gets the same key in the target. If both exist, give \
        the target a key that tells them apart, or delete one in the source; if the other is gone, \
        backfill or copy this table again";
    Refusal::new(Reason::KeyWaits, message)
}

/// How the entry compares with the newest known delete of this source key.
fn order_to_end(history: &KeyHistory, key: SourceKey, entry: &Entry) -> Option<std::cmp::Ordering> {
    let ends = history.ended.iter().filter(|(known, _)| known.may_be(key));
    ends.map(|(_, version)| order::against(entry, version).0).min()
}

/// The source key of the row that the entry writes or deletes, if its table needs tracking.
#[inline]
fn source_key(entry: &Entry) -> Option<SourceKey> {
    let Uniqueness::Converted(columns) = &entry.header().identity.uniqueness else { return None };
    let old = entry.change().before.as_ref().filter(|_| entry.is_delete());
    Some(digest(old.unwrap_or(&entry.change().row), columns))
}

/// The source key that the entry deletes, or changes to another with the same key in the target.
fn ended_key(entry: &Entry) -> Option<SourceKey> {
    let Uniqueness::Converted(columns) = &entry.header().identity.uniqueness else { return None };
    let own = source_key(entry)?;
    if entry.is_delete() {
        return Some(own);
    }
    let old = digest(entry.change().before.as_ref()?, columns);
    (entry.part() == Part::Whole && !old.may_be(own)).then_some(old)
}

/// Shadow tables store it, so it must stay the same between releases.
fn digest(row: &Row, columns: &[usize]) -> SourceKey {
    let (mut texts, mut hash) = (1_u16, 0);
    for value in columns.iter().map(|&at| row.view().get(at)) {
        let add = |text: &str| xxh3_64_with_seed(text.as_bytes(), hash);
        hash = match value {
            // To the source, 1.50 and 1.5 are one number.
            Value::Decimal(digits) if digits.contains('.') && !digits.contains(['e', 'E']) => {
                add(digits.trim_end_matches('0').trim_end_matches('.'))
            }
            Value::Text(text) => add(text),
            other => add(&other.to_string()),
        };
        texts = texts << 1 | u16::from(matches!(value, Value::Text(_)));
    }
    SourceKey(texts, hash)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_differ_only_for_keys_that_differ_in_the_source() {
        let of = |values: [Value<'_>; 2]| digest(&Row::of(values), &[0, 1]);
        let key = of([Value::Text("a"), Value::Decimal("70.0")]);
        assert_eq!(key, of([Value::Text("a"), Value::Int(70)]));
        assert!(key.may_be(of([Value::Bytes(b"a"), Value::Int(70)])));
        assert!(!key.may_be(of([Value::Text("A"), Value::Int(70)])));
        assert!(!key.may_be(of([Value::Text("a"), Value::Int(7)])));
    }
}
