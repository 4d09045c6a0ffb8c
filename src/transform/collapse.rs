//! Keeps the newest change of each key on top, with the older ones beneath it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::entry::Entry;
use crate::model::{Layout, RowView, VersionKind};

/// The changes of one key. The older ones are superseded once the newest commits.
#[derive(Clone, Debug)]
pub struct Stack {
    pub newest: Entry,
    pub older: Vec<Entry>,
}

impl Stack {
    /// The stack of entries of one key, unless there are none.
    pub fn of(entries: Vec<Entry>) -> Option<Self> {
        let mut entries = entries.into_iter();
        let mut stack = Self { newest: entries.next()?, older: Vec::new() };
        entries.for_each(|entry| stack.push(entry));
        Some(stack)
    }

    #[inline]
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
    one.version().replaces(other.version())
        || (other.is_delete() && !one.is_delete() && one.version() == other.version())
}

/// Stacks of one table, sorted by key.
#[derive(Clone, Debug)]
pub struct Run {
    pub table: String,
    pub kind: VersionKind,
    pub stacks: Vec<Stack>,
}

impl Run {
    /// Other stacks of the same table.
    pub fn with(&self, stacks: Vec<Stack>) -> Self {
        Self { table: self.table.clone(), kind: self.kind, stacks }
    }
}

/// An entry, and the first bytes of its key. They settle most comparisons without a look at it.
type Sortable = ([u64; 2], Entry);

/// Stacks the entries by table and key.
pub fn collapse(entries: impl IntoIterator<Item = Entry>) -> Vec<Run> {
    let mut groups: Vec<Vec<Sortable>> = Vec::new();
    let mut places: BTreeMap<(String, VersionKind), usize> = BTreeMap::new();
    let mut current: Option<(Arc<Layout>, VersionKind, usize)> = None;
    entries.into_iter().for_each(|entry| {
        let (layout, kind) = (&entry.header().layout, entry.version().kind());
        let place = match &current {
            Some((known, same, place)) if Arc::ptr_eq(known, layout) && *same == kind => *place,
            _ => {
                let place = *places.entry((layout.table.clone(), kind)).or_insert(groups.len());
                groups.resize_with(places.len(), Vec::new);
                current = Some((layout.clone(), kind, place));
                place
            }
        };
        groups[place].push((start_of(entry.key()), entry));
    });
    let run = |((table, kind), place)| Run {
        table,
        kind,
        stacks: stack(std::mem::take(&mut groups[place])),
    };
    places.into_iter().map(run).collect()
}

#[inline]
fn start_of(key: RowView<'_>) -> [u64; 2] {
    let (key, mut start) = (key.packed(), [0; 16]);
    let size = key.len().min(start.len());
    start[..size].copy_from_slice(&key[..size]);
    let start = u128::from_be_bytes(start);
    [(start >> 64) as u64, start as u64]
}

fn stack(mut entries: Vec<Sortable>) -> Vec<Stack> {
    entries.sort_by(|one, other| one.0.cmp(&other.0).then_with(|| one.1.key().cmp(&other.1.key())));
    let (mut stacks, mut last) = (Vec::<Stack>::with_capacity(entries.len()), None);
    for (start, entry) in entries {
        let may_be_same = last.replace(start) == Some(start);
        match stacks.last_mut() {
            Some(stack) if may_be_same && stack.key() == entry.key() => stack.push(entry),
            _ => stacks.push(Stack { newest: entry, older: Vec::new() }),
        }
    }
    stacks
}
