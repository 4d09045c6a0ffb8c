//! Groups changes by table and key, and finds the newest of each key.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::bulk::{Bulk, Span};
use super::entry::Entry;
use super::order;
use crate::model::{RowView, VersionKind};

/// The changes of one key. The older ones are superseded once the newest commits.
#[derive(Clone, Debug)]
pub struct KeyChanges {
    pub newest: Entry,
    pub older: Vec<Entry>,
}

impl KeyChanges {
    /// Of these entries of one key, unless there are none.
    pub fn of(entries: Vec<Entry>) -> Option<Self> {
        let mut entries = entries.into_iter();
        let mut changes = Self { newest: entries.next()?, older: Vec::new() };
        entries.for_each(|entry| changes.push(entry));
        order::settle_ties(&mut changes);
        Some(changes)
    }

    #[inline(always)]
    pub fn key(&self) -> RowView<'_> {
        self.newest.key()
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.older.iter().chain([&self.newest])
    }

    pub fn into_entries(self) -> impl Iterator<Item = Entry> {
        self.older.into_iter().chain([self.newest])
    }

    fn push(&mut self, mut entry: Entry) {
        if outranks(&entry, &self.newest) {
            std::mem::swap(&mut entry, &mut self.newest);
        }
        self.older.push(entry);
    }
}

/// At one version, an insert follows the delete that made room for it.
fn outranks(one: &Entry, other: &Entry) -> bool {
    match order::between(one, other).0 {
        Ordering::Equal => {
            one.version().replaces(other.version()) || (other.is_delete() && !one.is_delete())
        }
        order => order.is_gt(),
    }
}

/// The changes of one table, sorted by key.
#[derive(Clone, Debug)]
pub struct Run {
    pub table: String,
    pub kind: VersionKind,
    pub keys: Vec<KeyChanges>,
}

impl Run {
    /// Other keys of the same table.
    pub fn with(&self, keys: Vec<KeyChanges>) -> Self {
        Self { table: self.table.clone(), kind: self.kind, keys }
    }
}

/// An entry with what sorting needs of it, noted while that is in the processor's cache.
#[derive(Clone, Debug)]
pub struct Sortable {
    /// The first bytes of its key, which settle most comparisons.
    start: [u64; 2],
    kind: VersionKind,
    pub entry: Entry,
}

impl From<Entry> for Sortable {
    #[inline]
    fn from(entry: Entry) -> Self {
        let (key, row) = (entry.key().packed(), entry.row().packed());
        let start = match row.first_chunk() {
            Some(&start) => u128::from_be_bytes(start),
            None => {
                (0..16).fold(0, |start, at| start << 8 | u128::from(*row.get(at).unwrap_or(&0)))
            }
        };
        let after_key = u128::MAX.unbounded_shr(8 * key.len().min(16) as u32);
        let start = start & !after_key;
        Self { start: [(start >> 64) as u64, start as u64], kind: entry.version().kind(), entry }
    }
}

/// Groups the entries by table and key.
pub fn collapse(entries: impl IntoIterator<Item = Entry>) -> Vec<Run> {
    collapse_lists(vec![entries.into_iter().map(Sortable::from).collect()])
}

/// Some writes of one batch.
#[derive(Clone, Debug)]
pub enum List {
    Plain(Vec<Span>),
    Any(Vec<Sortable>),
}

impl List {
    /// `None` if it is empty.
    pub fn table(&self) -> Option<&str> {
        let header = match self {
            Self::Plain(spans) => &spans.first()?.writes.header,
            Self::Any(entries) => entries.first()?.entry.header(),
        };
        Some(&header.layout.table)
    }
}

/// One worker's changes of one table.
#[derive(Clone, Debug)]
pub enum Collapsed {
    Bulk(Bulk),
    Run(Run),
}

/// Groups a worker's share of an epoch. A table's changes stay in bulk only if all of them can.
pub fn collapse_share(lists: Vec<List>) -> Vec<Collapsed> {
    let mut tables = BTreeMap::<_, Vec<_>>::new();
    for list in lists {
        tables.entry(list.table().map(str::to_owned)).or_default().push(list);
    }
    let mut collapsed = Vec::new();
    for lists in tables.into_values() {
        let spans = lists.iter().map(|it| if let List::Plain(own) = it { Some(own) } else { None });
        let spans = spans.collect::<Option<Vec<_>>>();
        if let Some(bulk) =
            spans.and_then(|it| Bulk::of(it.into_iter().flatten().cloned().collect()))
        {
            collapsed.push(Collapsed::Bulk(bulk));
            continue;
        }
        let lists = lists.into_iter().map(|list| match list {
            List::Plain(spans) => spans.iter().flat_map(Span::entries).map(Into::into).collect(),
            List::Any(entries) => entries,
        });
        collapsed.extend(collapse_lists(lists.collect()).into_iter().map(Collapsed::Run));
    }
    collapsed
}

fn collapse_lists(lists: Vec<Vec<Sortable>>) -> Vec<Run> {
    let mut groups: BTreeMap<(String, VersionKind), Vec<Vec<Sortable>>> = BTreeMap::new();
    let is_alike = |one: &Sortable, other: &Sortable| {
        one.kind == other.kind
            && Arc::ptr_eq(&one.entry.header().layout, &other.entry.header().layout)
    };
    for list in lists {
        let sizes: Vec<usize> = list.chunk_by(is_alike).map(<[_]>::len).collect();
        let mut add = |part: Vec<Sortable>| {
            let group = (part[0].entry.header().layout.table.clone(), part[0].kind);
            groups.entry(group).or_default().push(part);
        };
        if sizes.len() == 1 {
            add(list);
        } else {
            let mut rest = list.into_iter();
            sizes.into_iter().for_each(|size| add(rest.by_ref().take(size).collect()));
        }
    }
    groups
        .into_iter()
        .map(|((table, kind), parts)| Run { table, kind, keys: by_key(parts) })
        .collect()
}

/// No part is empty.
fn by_key(mut parts: Vec<Vec<Sortable>>) -> Vec<KeyChanges> {
    let count = parts.iter().map(Vec::len).sum();
    if let Some(order) = rising_order(&parts) {
        let mut keys = Vec::with_capacity(count);
        for at in order {
            let part = std::mem::take(&mut parts[at]).into_iter();
            keys.extend(part.map(|it| KeyChanges { newest: it.entry, older: Vec::new() }));
        }
        return keys;
    }
    let mut entries = Vec::with_capacity(count);
    parts.into_iter().for_each(|mut part| entries.append(&mut part));
    entries.sort_by(|one, other| {
        one.start.cmp(&other.start).then_with(|| one.entry.key().cmp(&other.entry.key()))
    });
    let mut deep = Vec::new();
    let (mut keys, mut last) = (Vec::<KeyChanges>::with_capacity(entries.len()), None);
    for Sortable { start, entry, .. } in entries {
        let may_be_same = last.replace(start) == Some(start);
        let count = keys.len();
        match keys.last_mut() {
            Some(changes) if may_be_same && changes.key() == entry.key() => {
                deep.extend(changes.older.is_empty().then_some(count - 1));
                changes.push(entry);
            }
            _ => keys.push(KeyChanges { newest: entry, older: Vec::new() }),
        }
    }
    deep.into_iter().for_each(|at| order::settle_ties(&mut keys[at]));
    keys
}

/// The order of the parts in which each key is above the last, if there is one. Pages and bulk
/// updates have one, and need no sorting.
fn rising_order(parts: &[Vec<Sortable>]) -> Option<Vec<usize>> {
    let mut order = Vec::from_iter(0..parts.len());
    order.sort_by_key(|&at| parts[at][0].start);
    let starts = order.iter().flat_map(|&at| &parts[at]).map(|it| it.start);
    starts.is_sorted_by(|one, next| one < next).then_some(order)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Change, Layout, Op, Part, Row, Value, Version, WriteHeader, WriteKind, Writes,
    };

    #[test]
    fn keys_sort_and_meet_by_all_their_bytes_and_by_nothing_else() {
        let layout = Arc::new(Layout { table: "t".into(), columns: Vec::new() });
        let (shape, identity) = Default::default();
        let header = WriteHeader { layout, shape, place: "".into(), identity };
        let mut all: Vec<Row> = (0..20)
            .flat_map(|size| {
                ["", "\0", "a"].map(|end| Row::of([Value::Text(&("k".repeat(size) + end))]))
            })
            .collect();
        let change =
            |number| Change::new(Op::Insert, Version::logged(0, number, 0), Row::default(), 0);
        let mut writes = Writes::new(header, (0..3).map(change).collect());
        for (change, rest) in [&[Value::Int(1)][..], &[], &[Value::Null]].into_iter().enumerate() {
            for key in &all {
                let row = Row::of(key.iter().chain(rest.iter().copied()));
                writes.push(change, WriteKind::Upsert, Part::Whole, row.view(), key.size());
            }
        }
        let writes = Arc::new(writes);
        let runs = collapse((0..writes.len()).map(|index| Entry::new(writes.clone(), index, None)));
        all.sort();
        assert!(runs[0].keys.iter().map(|changes| changes.key().to_row()).eq(all));
        assert!(runs[0].keys.iter().all(|changes| changes.older.len() == 2));
    }

    #[test]
    fn lists_give_each_key_once_and_in_order_whether_or_not_they_overlap() {
        let layout = Arc::new(Layout { table: "t".into(), columns: Vec::new() });
        let list = |keys: &&[i64]| {
            let (layout, (shape, identity)) = (layout.clone(), Default::default());
            let header = WriteHeader { layout, shape, place: "".into(), identity };
            let change = Change::new(Op::Insert, Version::logged(0, 1, 0), Row::default(), 0);
            let mut writes = Writes::new(header, vec![change].into());
            for key in keys.iter().map(|&key| Row::of([Value::Int(key)])) {
                writes.push(0, WriteKind::Upsert, Part::Whole, key.view(), key.size());
            }
            let writes = Arc::new(writes);
            (0..keys.len()).map(|index| Entry::new(writes.clone(), index, None).into()).collect()
        };
        let cases: [&[&[i64]]; 4] = [
            &[&[3, 4], &[], &[1, 2]],
            &[&[3, 4], &[1, 2, 3]],
            &[&[1, 3], &[2, 4]],
            &[&[2, 1, 3, 4]],
        ];
        for lists in cases {
            let keys = collapse_lists(lists.iter().map(list).collect()).remove(0).keys;
            assert!(keys.iter().map(|it| it.key().get(0)).eq([1, 2, 3, 4].map(Value::Int)));
            assert_eq!(keys.iter().flat_map(KeyChanges::entries).count(), lists.concat().len());
        }
    }
}
