//! Where a row's bytes are: in an allocation of its own, or in one that a batch's rows share.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Row, RowBuilder, RowView};

/// Beside the cost of copying a row of this size, that of its allocation is small.
const LARGEST_SHARED: usize = 4 << 10;

pub(super) enum Packed {
    Own(Box<[u8]>),
    /// `all` is `None` until its [`RowArena`] is closed.
    Shared {
        all: Option<Arc<RowBuilder>>,
        start: u32,
        end: u32,
    },
}

impl Packed {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Shared { all, start, end } => {
                let all = all.as_ref().expect("its arena was closed");
                all.between(*start as usize..*end as usize).packed()
            }
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Own(bytes) => bytes.len(),
            Self::Shared { start, end, .. } => (end - start) as usize,
        }
    }
}

impl Row {
    /// The values between two of the sizes of `all`, without a copy, unless those are too large.
    #[inline]
    pub(super) fn within(all: &Arc<RowBuilder>, sizes: Range<usize>) -> Option<Self> {
        let (start, end) = (sizes.start.try_into().ok()?, sizes.end.try_into().ok()?);
        Some(Self(Packed::Shared { all: Some(all.clone()), start, end }))
    }

    /// Lets go of its [`RowArena`], if it has one.
    pub(crate) fn unshare(&mut self) {
        if matches!(self.0, Packed::Shared { .. }) {
            *self = self.clone();
        }
    }
}

/// Gives many rows one allocation, which lasts as long as any of them. A clone has its own, so
/// whatever keeps a few of the rows for long must keep clones.
#[derive(Debug, Default)]
pub(crate) struct RowArena(RowBuilder);

impl RowArena {
    pub fn with_capacity(size: usize) -> Self {
        let mut arena = Self::default();
        arena.0.reserve(size);
        arena
    }

    /// Until it is given to [`RowArena::close`], only the row's size may be read.
    #[inline]
    pub fn keep(&mut self, row: RowView<'_>) -> Row {
        let (bytes, start) = (row.packed(), self.0.size());
        match u32::try_from(start + bytes.len()) {
            Ok(end) if bytes.len() <= LARGEST_SHARED => {
                self.0.extend(row);
                Row(Packed::Shared { all: None, start: start as u32, end })
            }
            _ => row.to_row(),
        }
    }

    pub fn close<'a>(mut self, rows: impl Iterator<Item = &'a mut Row>) {
        self.0.trim();
        let bytes = Arc::new(self.0);
        rows.for_each(|row| {
            if let Packed::Shared { all: all @ None, .. } = &mut row.0 {
                *all = Some(Arc::clone(&bytes));
            }
        });
    }
}

impl Default for Packed {
    #[inline]
    fn default() -> Self {
        Self::Own(Box::default())
    }
}

impl Clone for Packed {
    fn clone(&self) -> Self {
        Self::Own(self.bytes().into())
    }
}

impl PartialEq for Packed {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Packed {}

impl PartialOrd for Packed {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Packed {
    fn cmp(&self, other: &Self) -> Ordering {
        self.bytes().cmp(other.bytes())
    }
}

impl Hash for Packed {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes().hash(state);
    }
}

impl Serialize for Packed {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(self.bytes())
    }
}

impl<'de> Deserialize<'de> for Packed {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        serde_bytes::deserialize(from).map(Self::Own)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Value;

    #[test]
    fn shared_rows_equal_their_originals_and_clones_let_go_of_the_arena() {
        let originals =
            [0, 1, LARGEST_SHARED, 2].map(|size| Row::of([Value::Bytes(&vec![7; size])]));
        let mut arena = RowArena::default();
        let mut rows = originals.each_ref().map(|row| arena.keep(row.view()));
        arena.close(rows.iter_mut());
        assert_eq!(rows, originals);
        assert_eq!(bincode::serialize(&rows).unwrap(), bincode::serialize(&originals).unwrap());
        let is_shared = |row: &Row| matches!(row.0, Packed::Shared { .. });
        assert_eq!(rows.each_ref().map(is_shared), [true, true, false, true]);
        assert!(!rows.clone().iter().any(is_shared));
    }
}
