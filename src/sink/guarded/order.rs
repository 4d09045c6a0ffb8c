//! The order of changes of one row, where a change tells more than its version: when Datastream
//! read it, and where it stands in its file.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use super::collapse::KeyChanges;
use super::entry::Entry;
use crate::mapping::canonical;
use crate::model::{Ambiguity, Dialect, Layout, Row, RowView, Value, Version, VersionKind};

/// The order, and why it may be wrong. See [`Version::weigh`].
type Weight = (Ordering, Option<Ambiguity>);

/// A change against a version from a shadow row.
#[inline]
pub fn against(entry: &Entry, held: &Version) -> Weight {
    match entry.version().weigh(held) {
        weight if !follows(entry, held, weight) => weight,
        // If Datastream lags, it may still be reading a log that MySQL has since started anew. Only
        // the time at which it read the other change would tell, and a shadow row lacks that.
        (order, Some(Ambiguity::Clock)) if held.kind() == VersionKind::MySql => {
            (order, Some(Ambiguity::Lag))
        }
        _ => (Ordering::Greater, None),
    }
}

/// Two changes.
#[inline]
pub fn between(one: &Entry, other: &Entry) -> Weight {
    let (order, ambiguity) = one.version().weigh(other.version());
    // One log is read in its own order.
    let is_after = |entry: &Entry, rival: &Entry, order: Ordering| {
        follows(entry, rival.version(), (order, ambiguity))
            && (rival.version().is_backfill() || read_at(entry) >= read_at(rival))
    };
    if is_after(one, other, order) {
        (Ordering::Greater, None)
    } else if is_after(other, one, order.reverse()) {
        (Ordering::Less, None)
    } else {
        (order, ambiguity)
    }
}

/// Whether a change replaces a row that has version `held`, or none.
#[inline]
pub fn replaces(entry: &Entry, held: Option<&Version>) -> bool {
    let Some(held) = held else { return true };
    match against(entry, held).0 {
        Ordering::Equal => entry.version().replaces(held),
        order => order.is_gt(),
    }
}

/// Whether a logged change may come after `other` although it is stamped earlier, as a long
/// statement does: Datastream read it only after the other's time.
#[inline]
fn follows(entry: &Entry, other: &Version, (order, ambiguity): Weight) -> bool {
    let own = entry.version();
    let is_open = match ambiguity {
        Some(Ambiguity::Clock | Ambiguity::Backfill) => order.is_gt(),
        Some(Ambiguity::Log | Ambiguity::Lag) => false,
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

/// Of the changes that share the newest position, makes newest the one that its file has last. An
/// event that is repeated counts where it first stands.
pub fn settle_ties(changes: &mut KeyChanges) {
    let version = changes.newest.version();
    let is_tied = |entry: &Entry| entry.version() == version;
    if version.kind() == VersionKind::Log
        || version.is_backfill()
        || changes
            .older
            .iter()
            .all(|entry| !is_tied(entry) || does_the_same(entry, &changes.newest))
    {
        return;
    }
    let mut files = BTreeMap::<_, BTreeMap<_, (u64, usize)>>::new();
    for (at, entry) in changes.entries().enumerate().filter(|(_, entry)| is_tied(entry)) {
        let own = (entry.change().record, at);
        let first = files.entry(entry.file()).or_default().entry(event(entry)).or_insert(own);
        *first = own.min(*first);
    }
    let fullest =
        files.values().filter(|events| events.len() > 1).max_by_key(|events| events.len());
    let last = fullest.and_then(|events| events.values().max()).map(|&(_, at)| at);
    if let Some(last) = last.and_then(|at| changes.older.get_mut(at)) {
        std::mem::swap(last, &mut changes.newest);
    }
}

/// What a repeated event has in common with the first.
pub fn event(entry: &Entry) -> (&str, bool, RowView<'_>) {
    let uuid = if let Some(Value::Text(uuid)) = entry.detail("uuid") { uuid } else { "" };
    (uuid, entry.is_delete(), entry.row())
}

/// Whether they are two records of one file, which then tells their order.
pub fn share_a_file(one: &Entry, other: &Entry) -> bool {
    one.file() == other.file() && one.change().record != other.change().record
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

/// The target gives a document back in a spelling of its own, which depends on its dialect.
fn is_same<'a>(one: Value<'a>, other: Value<'a>) -> bool {
    let form = |value, dialect| canonical::row(Row::of([value]).view(), dialect);
    one == other
        || [Dialect::GoogleSql, Dialect::PostgreSql]
            .into_iter()
            .any(|it| form(one, it) == form(other, it))
}
