//! The order of changes of one row, where a change tells more than its version: when Datastream
//! read it, and where it stands in its file.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::collapse::KeyChanges;
use super::entry::Entry;
use crate::model::{Ambiguity, Layout, RowView, Value, Version, VersionKind};

/// The order, and why it may be wrong. See [`Version::weigh`].
type Weight = (Ordering, Option<Ambiguity>);

/// A change against a version from a shadow row.
#[inline]
pub fn against(entry: &Entry, held: &Version) -> Weight {
    let weight = entry.version().weigh(held);
    if follows(entry, held, weight) { (Ordering::Greater, None) } else { weight }
}

/// Two changes.
#[inline]
pub fn between(one: &Entry, other: &Entry) -> Weight {
    let (order, doubt) = one.version().weigh(other.version());
    // One log is read in its own order.
    let is_after = |entry: &Entry, rival: &Entry, order: Ordering| {
        follows(entry, rival.version(), (order, doubt))
            && (rival.version().is_backfill() || read_at(entry) >= read_at(rival))
    };
    if is_after(one, other, order) {
        (Ordering::Greater, None)
    } else if is_after(other, one, order.reverse()) {
        (Ordering::Less, None)
    } else {
        (order, doubt)
    }
}

/// Whether a change replaces a row that has version `held`.
#[inline]
pub fn replaces(entry: &Entry, held: &Version) -> bool {
    match against(entry, held).0 {
        Ordering::Equal => entry.version().replaces(held),
        order => order.is_gt(),
    }
}

/// Whether a logged change comes after `other` although it is stamped earlier. If Datastream read
/// it only after the other's time, then the log was still the same one, and is read on from there.
#[inline]
fn follows(entry: &Entry, other: &Version, (order, doubt): Weight) -> bool {
    let own = entry.version();
    let is_open = match doubt {
        Some(Ambiguity::Clock | Ambiguity::Backfill) => order.is_gt(),
        Some(Ambiguity::Log) => false,
        None => order.is_lt() && other.is_backfill() && own.lineage == other.lineage,
    };
    is_open && !own.is_backfill() && read_at(entry).is_some_and(|it| Some(it) >= other.seconds())
}

/// In whole seconds, which is all that a letter keeps.
fn read_at(entry: &Entry) -> Option<i64> {
    match entry.detail("read_timestamp") {
        Some(Value::Timestamp(read)) => Some(read.seconds()),
        _ => None,
    }
}

/// Of the changes that share the newest position, puts on top the one that its file has last. An
/// event that is repeated counts where it first stands.
pub fn settle_ties(stack: &mut KeyChanges) {
    let version = stack.newest.version();
    let is_tied = |entry: &Entry| entry.version() == version;
    if version.kind() == VersionKind::Log
        || version.is_backfill()
        || stack.older.iter().all(|entry| !is_tied(entry) || does_the_same(entry, &stack.newest))
    {
        return;
    }
    let mut files = BTreeMap::<_, BTreeMap<_, (u64, usize)>>::new();
    for (at, entry) in stack.entries().enumerate().filter(|(_, entry)| is_tied(entry)) {
        let own = (entry.change().record, at);
        let first = files.entry(entry.file()).or_default().entry(event(entry)).or_insert(own);
        *first = own.min(*first);
    }
    let fullest =
        files.values().filter(|events| events.len() > 1).max_by_key(|events| events.len());
    let last = fullest.and_then(|events| events.values().max()).map(|&(_, at)| at);
    if let Some(last) = last.and_then(|at| stack.older.get_mut(at)) {
        std::mem::swap(last, &mut stack.newest);
    }
}

/// What a repeated event has in common with the first.
pub fn event(entry: &Entry) -> (&str, bool, RowView<'_>) {
    let uuid = if let Some(Value::Text(uuid)) = entry.detail("uuid") { uuid } else { "" };
    (uuid, entry.is_delete(), entry.row())
}

/// Whether both leave the row the same, in the columns that both give.
pub fn does_the_same(one: &Entry, other: &Entry) -> bool {
    one.kind() == other.kind()
        && (one.is_delete() || agrees(one, &other.header().layout, other.row()))
}

/// Whether a row with this layout has the entry's values.
pub fn agrees(entry: &Entry, layout: &Layout, row: RowView<'_>) -> bool {
    let own = &entry.header().layout;
    if own.columns == layout.columns && entry.row() == row {
        return true;
    }
    let values: Vec<_> = row.iter().collect();
    own.columns.iter().zip(entry.row().iter()).all(|(name, value)| {
        let at = layout.columns.iter().position(|column| column == name);
        at.and_then(|at| values.get(at)).is_none_or(|other| is_same(value, *other))
    })
}

fn is_same(one: Value<'_>, other: Value<'_>) -> bool {
    match (one, other) {
        (Value::Float(one), Value::Float(other)) => one == other || one.is_nan() && other.is_nan(),
        (Value::Float32(one), Value::Float32(other)) => {
            one == other || one.is_nan() && other.is_nan()
        }
        // The target gives a document back in a spelling of its own.
        (Value::Json(one), Value::Json(other)) if one != other => {
            let parse = |text| serde_json::from_str(text).ok();
            parse(one).zip(parse(other)).is_some_and(|(one, other)| is_same_json(&one, &other))
        }
        (Value::Array(one), Value::Array(other)) => {
            one.iter().count() == other.iter().count()
                && one.iter().zip(other.iter()).all(|(one, other)| is_same(one, other))
        }
        _ => one == other,
    }
}

fn is_same_json(one: &serde_json::Value, other: &serde_json::Value) -> bool {
    use serde_json::Value::{Array, Number, Object};
    match (one, other) {
        (Number(one), Number(other)) if one.is_f64() || other.is_f64() => {
            one.as_f64() == other.as_f64()
        }
        (Array(one), Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(a, b)| is_same_json(a, b))
        }
        (Object(one), Object(other)) => {
            one.len() == other.len()
                && one.iter().all(|(name, a)| other.get(name).is_some_and(|b| is_same_json(a, b)))
        }
        _ => one == other,
    }
}
