//! Many inserts into one table whose keys rise, such as a copy's pages and a bulk load.
//!
//! No two of them share a key, so they need no sorting and no collapsing. They stay in their batches,
//! as ranges, and only one that turns out to need a decision gets an [`Entry`] of its own.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::entry::Entry;
use crate::model::{Identity, Part, RowView, Version, WriteHeader, WriteKind, Writes};

/// Fewer rows do better to share a commit with other tables'.
const FEWEST_ROWS: usize = 1_000;

/// Neighbouring writes of a batch that [`is_plain`]. It is never empty.
#[derive(Clone, Debug)]
pub struct Span {
    pub writes: Arc<Writes>,
    pub range: Range<usize>,
}

/// Spans that are alike, in the order of their keys. It is never empty.
#[derive(Clone, Debug)]
pub struct Bulk(Vec<Span>);

/// One write of a [`Bulk`]. It needs no [`Change`](crate::model::Change), which its batch may lack.
#[derive(Clone, Copy)]
pub struct Insert<'a>(&'a Writes, usize);

impl<'a> Insert<'a> {
    #[inline(always)]
    pub fn key(self) -> RowView<'a> {
        self.0.key(self.1)
    }

    #[inline(always)]
    pub fn row(self) -> RowView<'a> {
        self.0.row(self.1)
    }

    #[inline(always)]
    pub fn version(self) -> Cow<'a, Version> {
        self.0.version(self.1)
    }
}

/// Whether each write inserts a row under a key that stands for that row alone, and that is above
/// the last.
pub fn is_plain(writes: &Writes) -> bool {
    let Some(sort) = (!writes.is_empty()).then(|| sort_of(&writes.version(0))) else {
        return false;
    };
    let is_whole = |at| (writes.kind(at), writes.part(at)) == (WriteKind::Upsert, Part::Whole);
    writes.header.identity == Identity::default()
        && writes.changes().are_inserts(|version| sort_of(version) == sort)
        && (0..writes.len()).all(is_whole)
        && (1..writes.len())
            .all(|at| is_below(writes.key(at - 1).packed(), writes.key(at).packed()))
}

/// Most keys are one integer, of nine packed bytes, which is not worth a call to `memcmp`.
#[inline(always)]
fn is_below(one: &[u8], other: &[u8]) -> bool {
    match one.split_first_chunk::<8>().zip(other.split_first_chunk::<8>()) {
        Some(((start, [end]), (other_start, [other_end]))) => {
            (u64::from_be_bytes(*start), end) < (u64::from_be_bytes(*other_start), other_end)
        }
        _ => one < other,
    }
}

/// What all the versions of a [`Bulk`] have in common.
#[inline]
fn sort_of(version: &Version) -> impl PartialEq + use<> {
    (version.kind(), version.is_copy(), version.leaves_shadow())
}

impl Span {
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.range.clone().map(|index| Entry::new(self.writes.clone(), index, None))
    }

    fn first(&self) -> Insert<'_> {
        Insert(&self.writes, self.range.start)
    }

    fn last(&self) -> Insert<'_> {
        Insert(&self.writes, self.range.end - 1)
    }

    fn may_precede(&self, next: &Self) -> bool {
        let (own, other) = (&self.writes.header, &next.writes.header);
        let (last, first) = (self.last(), next.first());
        last.key() < first.key()
            && own.layout == other.layout
            && own.shape == other.shape
            && sort_of(&last.version()) == sort_of(&first.version())
    }
}

impl Bulk {
    /// `None` if they are few, are unlike each other, or if their keys mingle.
    pub fn of(mut spans: Vec<Span>) -> Option<Self> {
        if spans.iter().map(|span| span.range.len()).sum::<usize>() < FEWEST_ROWS {
            return None;
        }
        spans.sort_by(|one, other| one.first().key().cmp(&other.first().key()));
        spans.is_sorted_by(Span::may_precede).then_some(Self(spans))
    }

    /// That of any of its writes, but for the place.
    pub fn header(&self) -> &WriteHeader {
        &self.0[0].writes.header
    }

    /// That of its first write. The others are of its kind, and are copies if it is.
    pub fn version(&self) -> Cow<'_, Version> {
        self.0[0].first().version()
    }

    pub fn rows(&self) -> usize {
        self.0.iter().map(|span| span.range.len()).sum()
    }

    /// Its first and its last key.
    pub fn bounds(&self) -> [RowView<'_>; 2] {
        [self.0[0].first().key(), self.0[self.0.len() - 1].last().key()]
    }

    pub fn writes(&self) -> impl Iterator<Item = Insert<'_>> {
        self.0.iter().flat_map(|span| span.range.clone().map(|index| Insert(&span.writes, index)))
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.0.iter().flat_map(Span::entries)
    }

    /// Cuts it before each write but the first for which `starts_anew` says so. That is asked in
    /// order, and told whether the write is the first of its span.
    pub fn cut(&self, mut starts_anew: impl FnMut(Insert<'_>, bool) -> bool) -> Vec<Self> {
        let (mut pieces, mut open) = (Vec::new(), Vec::new());
        for Span { writes, range } in &self.0 {
            let mut start = range.start;
            for index in range.clone() {
                if starts_anew(Insert(writes, index), index == range.start) {
                    let range = std::mem::replace(&mut start, index)..index;
                    open.extend(
                        (!range.is_empty()).then(|| Span { writes: writes.clone(), range }),
                    );
                    pieces.extend((!open.is_empty()).then(|| Self(std::mem::take(&mut open))));
                }
            }
            open.push(Span { writes: writes.clone(), range: start..range.end });
        }
        pieces.push(Self(open));
        pieces
    }
}

#[cfg(test)]
mod tests;
