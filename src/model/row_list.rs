//! Many rows with no allocation for each.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Row, RowBuilder, RowView};

/// Chunks of one size are never copied as the list grows, and the allocator reuses them.
const CHUNK_BYTES: usize = 128 << 10;
/// Fewer bytes are copied sooner than they are kept as a chunk.
const FEW_BYTES: usize = 2 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RowList {
    full: Vec<Arc<RowBuilder>>,
    /// The chunk that follows those.
    open: RowBuilder,
    /// Each row's chunk, and where it ends there.
    ends: Vec<(usize, usize)>,
}

impl RowList {
    /// With room for so many rows, and for so many of their bytes as one chunk takes.
    pub(crate) fn with_capacity(rows: usize, bytes: usize) -> Self {
        let mut list = Self { ends: Vec::with_capacity(rows), ..Self::default() };
        list.open.reserve(bytes.min(CHUNK_BYTES));
        list
    }

    /// Adds a row of the values that `build` appends.
    #[inline]
    pub(crate) fn push(&mut self, build: impl FnOnce(&mut RowBuilder)) {
        self.try_push(|row| {
            build(row);
            Some(())
        });
    }

    /// The same, unless `build` gives `None`. It gives the row's size.
    #[inline]
    pub(crate) fn try_push(
        &mut self,
        build: impl FnOnce(&mut RowBuilder) -> Option<()>,
    ) -> Option<usize> {
        let start = self.open.size();
        if build(&mut self.open).is_none() {
            self.open.truncate(start);
            return None;
        }
        let end = self.open.size();
        self.ends.push((self.full.len(), end));
        // The next row should fit even if it is twice as large.
        if end + 2 * (end - start) > CHUNK_BYTES {
            self.close();
            self.open.reserve(CHUNK_BYTES);
        }
        Some(end - start)
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        if other.size() < FEW_BYTES {
            return other.iter().for_each(|row| self.push(|it| it.extend(row)));
        }
        self.close();
        other.close();
        let first = self.full.len();
        self.ends.extend(other.ends.iter().map(|(chunk, end)| (first + chunk, *end)));
        self.full.append(&mut other.full);
    }

    /// Ends the open chunk, if a row is in it.
    #[inline(never)]
    pub(super) fn close(&mut self) {
        let mut open = std::mem::take(&mut self.open);
        if self.ends.last().is_some_and(|(chunk, _)| *chunk == self.full.len()) {
            open.trim();
            self.full.push(Arc::new(open));
        }
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The packed size of all its rows.
    pub fn size(&self) -> usize {
        self.full.iter().map(|chunk| chunk.size()).sum::<usize>() + self.open.size()
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> RowView<'_> {
        let (chunk, start, end) = self.place(index);
        self.full.get(chunk).map_or(&self.open, |chunk| chunk).between(start..end)
    }

    pub fn last(&self) -> Option<RowView<'_>> {
        self.len().checked_sub(1).map(|last| self.get(last))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = RowView<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// They may share their memory, so keep clones of the few that outlast the rest.
    pub fn into_rows(mut self) -> Vec<Row> {
        self.close();
        (0..self.len()).map(|index| self.share(index)).collect()
    }

    /// A row that shares its chunk, if that is full.
    #[inline]
    pub(super) fn share(&self, index: usize) -> Row {
        let (chunk, start, end) = self.place(index);
        let shared = self.full.get(chunk).and_then(|chunk| Row::within(chunk, start..end));
        shared.unwrap_or_else(|| self.get(index).to_row())
    }

    #[inline(always)]
    fn place(&self, index: usize) -> (usize, usize, usize) {
        let (chunk, end) = self.ends[index];
        match self.ends.get(index.wrapping_sub(1)) {
            Some(&(same, start)) if same == chunk => (chunk, start, end),
            _ => (chunk, 0, end),
        }
    }
}

impl<'a> FromIterator<RowView<'a>> for RowList {
    fn from_iter<I: IntoIterator<Item = RowView<'a>>>(rows: I) -> Self {
        let mut list = Self::default();
        rows.into_iter().for_each(|row| list.push(|it| it.extend(row)));
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Value;

    #[test]
    fn rows_of_any_size_come_back_after_pushes_failures_and_appends() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut list, mut wanted) = (RowList::default(), Vec::new());
            for _ in 0..8 {
                let largest = [0, 20, 5_000, 2 * CHUNK_BYTES][random.usize(..4)];
                let count = random.usize(..if largest > CHUNK_BYTES { 4 } else { 80 });
                let mut row = |_| match random.usize(..=largest) {
                    0 => Row::default(),
                    size => Row::of([Value::Bytes(&vec![random.u8(..); size])]),
                };
                let rows = Vec::from_iter((0..count).map(&mut row));
                if random.bool() {
                    list.append(rows.iter().map(Row::view).collect());
                } else {
                    for row in &rows {
                        let failed = list.try_push(|it| {
                            it.push(Value::Int(1));
                            None
                        });
                        assert_eq!(failed, None);
                        list.push(|it| it.extend(row.view()));
                    }
                }
                wanted.extend(rows);
            }
            assert!(list.iter().eq(wanted.iter().map(Row::view)), "seed {seed}");
            assert_eq!(list.size(), wanted.iter().map(Row::size).sum::<usize>());
            assert!((0..list.len()).all(|at| list.share(at) == wanted[at]), "seed {seed}");
            assert!(list.into_rows() == wanted, "seed {seed}");
        }
    }
}
