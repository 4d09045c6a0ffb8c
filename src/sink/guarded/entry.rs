//! A write on its way to an outcome.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::dead_letter::{Letter, Tally};
use crate::model::{
    Change, Part, Refusal, RowView, Timestamp, Uniqueness, Value, Version, WriteHeader, WriteKind,
    Writes,
};

/// One write of a batch. It shares the batch, so it is small and needs no allocation. One
/// that outlives its epoch or leaves its process must be [`Entry::detached`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    writes: Arc<Writes>,
    index: usize,
    /// Boxed, since most entries are only counted.
    followed: Option<Box<Followed>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Followed {
    id: Option<u64>,
    /// When it first had to wait, if that was in this run.
    parked_at: Option<Timestamp>,
}

impl Entry {
    #[inline]
    pub fn new(writes: Arc<Writes>, index: usize, id: Option<u64>) -> Self {
        let followed = id.is_some().then(|| Box::new(Followed { id, parked_at: None }));
        Self { writes, index, followed }
    }

    /// Names its change within this run, once its outcome has to be followed: the halves of a key
    /// change share one, and a change that waits gets one.
    #[inline]
    pub fn id(&self) -> Option<u64> {
        self.followed.as_ref()?.id
    }

    /// Its id, which `new` gives if it has none yet.
    pub fn follow(&mut self, new: impl FnOnce() -> u64) -> u64 {
        *self.followed.get_or_insert_default().id.get_or_insert_with(new)
    }

    /// The same entry, without the rest of its batch.
    pub fn detached(self) -> Self {
        if self.writes.stands_alone() {
            return self;
        }
        Self { writes: Arc::new(self.writes.pick([self.index].into_iter())), index: 0, ..self }
    }

    /// Tells its batch from the others that are in memory.
    #[inline]
    pub fn batch(&self) -> usize {
        Arc::as_ptr(&self.writes).addr()
    }

    /// Its place in its batch.
    pub fn index(&self) -> usize {
        self.index
    }

    #[inline]
    pub fn header(&self) -> &WriteHeader {
        &self.writes.header
    }

    #[inline(always)]
    pub fn key(&self) -> RowView<'_> {
        self.writes.key(self.index)
    }

    #[inline(always)]
    pub fn row(&self) -> RowView<'_> {
        self.writes.row(self.index)
    }

    #[inline]
    pub fn change(&self) -> &Change {
        self.writes.change(self.index)
    }

    #[inline]
    pub fn version(&self) -> &Version {
        &self.change().version
    }

    #[inline]
    pub fn kind(&self) -> WriteKind {
        self.writes.kind(self.index)
    }

    #[inline]
    pub fn is_delete(&self) -> bool {
        self.kind() == WriteKind::Delete
    }

    /// Whether applying it may write a shadow row. A first copy does only for a key's history.
    #[inline]
    pub fn may_leave_shadow(&self) -> bool {
        self.version().leaves_shadow() || self.header().identity.uniqueness != Uniqueness::Distinct
    }

    pub fn part(&self) -> Part {
        self.writes.part(self.index)
    }

    /// One of the change's details, such as `uuid`.
    pub fn detail(&self, name: &str) -> Option<Value<'_>> {
        let at = self.header().shape.details.iter().position(|detail| detail == name)?;
        Some(self.change().details.view().get(at))
    }

    /// The file that it was first read from.
    pub fn file(&self) -> &str {
        match &self.change().redelivery {
            Some(letter) => letter.origin.rsplit_once('#').map_or(&letter.origin, |(file, _)| file),
            None => &self.header().place,
        }
    }

    /// When it first had to wait.
    pub fn waiting_since(&self) -> Option<Timestamp> {
        let earlier = self.change().redelivery.as_ref().and_then(|letter| letter.waiting_since);
        earlier.or_else(|| self.followed.as_ref()?.parked_at)
    }

    pub fn start_waiting(&mut self) {
        if self.waiting_since().is_none() {
            self.followed.get_or_insert_default().parked_at = Some(Timestamp::now());
        }
    }

    pub fn letter(&self, refusal: Refusal) -> Letter {
        Letter::of(&self.header().shape, &self.header().place, self.change(), refusal)
    }

    #[inline]
    pub fn source_table(&self) -> &str {
        Tally::table_of(&self.header().shape, self.change())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Layout, Op, Row, RowArena};

    #[test]
    fn the_only_change_of_a_batch_still_lets_go_of_its_chunk_and_is_copied_once() {
        let (row, mut arena) = (Row::of([Value::Int(7)]), RowArena::default());
        let mut change = Change::new(Op::Insert, Version::copied(0), arena.keep(row.view()), 1);
        arena.close([&mut change.row].into_iter());
        let layout = Arc::new(Layout { table: "t".into(), columns: Vec::new() });
        let (shape, identity) = Default::default();
        let header = WriteHeader { layout, shape, place: "".into(), identity };
        let mut writes = Writes::new(header, vec![change].into());
        writes.push(0, WriteKind::Upsert, Part::Whole, row.view(), row.size());
        let address = |entry: &Entry| entry.change().row.view().packed().as_ptr();

        let shared = Entry::new(Arc::new(writes), 0, Some(3));
        let alone = shared.clone().detached();
        assert_ne!(address(&alone), address(&shared));
        assert_eq!(
            (alone.change(), alone.key(), alone.id()),
            (shared.change(), row.view(), Some(3))
        );
        assert_eq!(address(&alone.clone().detached()), address(&alone));
    }
}
