//! Changes once they are converted: under the target's names, with the target's types.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Change, Changes, RowBuilder, RowView, Shape, Table, Version};

const USUAL_KEY_BYTES: usize = 64;

/// The columns that a run of writes gives values for.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// The table's name, as the target spells it.
    pub table: String,
    /// The key's columns in key order, then the others, as the target spells them. Of generated
    /// columns, only those in the key are here.
    pub columns: Vec<String>,
}

/// What a run of writes has in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WriteHeader {
    pub layout: Arc<Layout>,
    pub shape: Arc<Shape>,
    pub place: Arc<str>,
    pub identity: Identity,
}

/// How far the target's key stands for the source's row. By default it does so wholly.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub uniqueness: Uniqueness,
    /// If an update can change the key without telling the old one: the places in the key of the
    /// columns that stay. Otherwise empty.
    pub stable_columns: Vec<usize>,
}

/// Whether two rows of the source can get one key.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Uniqueness {
    /// They cannot.
    #[default]
    Distinct,
    /// The source's key, at these places in a change's row, is converted in a way that may lose.
    Converted(Vec<usize>),
    /// Nothing says that the key's columns are unique in the source, or that they stay.
    Keyless,
    /// The key is made from the event.
    Synthetic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum WriteKind {
    Delete,
    Upsert,
}

/// How much of its change a write carries out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Whole,
    /// The delete of the old key, in a change of the primary key. [`Part::NewKey`] follows it.
    OldKey,
    /// The insert of the new key.
    NewKey,
}

/// What a change does to one row of the target.
///
/// Values have the one form that the target gives back for them, so that equal keys are equal
/// bytes: each has its column's type, a `NUMERIC` is plain digits without leading or trailing
/// zeros, a `UUID` is lower-case text, and a float in a key is never `-0`.
#[derive(Clone, Copy, Debug)]
pub struct Write<'a> {
    pub kind: WriteKind,
    pub part: Part,
    /// A value for each column of the layout; for a delete, the key alone.
    pub row: RowView<'a>,
    /// The first values of `row`.
    pub key: RowView<'a>,
    /// Kept whole until the write has an outcome, since a letter needs it.
    pub change: &'a Change,
}

/// The writes of one batch. Their rows share an allocation, and their changes stay where they are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Writes {
    pub header: WriteHeader,
    changes: Changes,
    rows: RowBuilder,
    places: Vec<Place>,
    /// [`Writes::pick`] made it. The changes of any other may share memory with many more.
    is_picked: bool,
}

/// Where the parts of a write are.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Place {
    kind: WriteKind,
    part: Part,
    /// The row is the change's own. Only its key is among [`Writes::rows`], where the steps that look
    /// at nothing else find it beside its neighbours'.
    is_unconverted: bool,
    change: u32,
    key_size: u32,
    start: usize,
    end: usize,
}

impl Writes {
    /// No writes yet, with room for those of `changes`.
    pub fn new(header: WriteHeader, changes: Changes) -> Self {
        let (rows, places) = (RowBuilder::default(), Vec::with_capacity(changes.len()));
        Self { header, changes, rows, places, is_picked: false }
    }

    pub fn changes(&self) -> &Changes {
        &self.changes
    }

    /// Adds a write for the change at this index. `key_size` counts the packed bytes of its key.
    #[inline]
    pub fn push(
        &mut self,
        change: usize,
        kind: WriteKind,
        part: Part,
        row: RowView<'_>,
        key_size: usize,
    ) {
        if self.places.is_empty() {
            self.rows.reserve(self.changes.size());
        }
        let start = self.rows.size();
        self.rows.extend(row);
        let (change, key_size, end) = (change as u32, key_size as u32, self.rows.size());
        self.places.push(Place { kind, part, is_unconverted: false, change, key_size, start, end });
    }

    /// Adds an upsert of the change's own row, which has the target's form already.
    #[inline]
    pub fn push_unconverted(&mut self, change: usize, key_size: usize) {
        if self.places.is_empty() {
            self.rows.reserve(self.changes.len() * key_size.min(USUAL_KEY_BYTES));
        }
        let (kind, part, start) = (WriteKind::Upsert, Part::Whole, self.rows.size());
        self.rows.extend(self.changes.row(change).between(0..key_size));
        let end = self.rows.size();
        let (change, key_size) = (change as u32, key_size as u32);
        self.places.push(Place { kind, part, is_unconverted: true, change, key_size, start, end });
    }

    pub fn len(&self) -> usize {
        self.places.len()
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Write<'_> {
        let (Place { kind, part, .. }, change) = (self.places[index], self.change(index));
        Write { kind, part, row: self.row(index), key: self.key(index), change }
    }

    #[inline(always)]
    pub fn kind(&self, index: usize) -> WriteKind {
        self.places[index].kind
    }

    #[inline(always)]
    pub fn part(&self, index: usize) -> Part {
        self.places[index].part
    }

    #[inline(always)]
    pub fn version(&self, index: usize) -> Cow<'_, Version> {
        self.changes.version(self.places[index].change as usize)
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> RowView<'_> {
        match self.places[index] {
            Place { is_unconverted: true, change, .. } => self.changes.row(change as usize),
            Place { start, end, .. } => self.rows.between(start..end),
        }
    }

    #[inline(always)]
    pub fn key(&self, index: usize) -> RowView<'_> {
        let Place { start, key_size, .. } = self.places[index];
        self.rows.between(start..start + key_size as usize)
    }

    #[inline(always)]
    pub fn change(&self, index: usize) -> &Change {
        &self.changes[self.places[index].change as usize]
    }

    pub fn iter(&self) -> impl Iterator<Item = Write<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// A copy of the writes at these indexes, which holds nothing else.
    pub fn pick(&self, indexes: impl Iterator<Item = usize> + Clone) -> Self {
        let change = |index: usize| self.changes.at(self.places[index].change as usize);
        let changes = indexes.clone().map(|index| Change::clone(&change(index)));
        let mut picked = Self::new(self.header.clone(), changes.collect());
        for (change, index) in indexes.enumerate() {
            let Place { kind, part, is_unconverted, key_size, .. } = self.places[index];
            match is_unconverted {
                true => picked.push_unconverted(change, key_size as usize),
                false => picked.push(change, kind, part, self.row(index), key_size as usize),
            }
        }
        Self { is_picked: true, ..picked }
    }

    /// Whether it holds the memory of one write, and no more.
    pub fn stands_alone(&self) -> bool {
        self.is_picked && self.len() == 1
    }
}

/// Rows of one table, as a commit takes them.
#[derive(Clone, Debug)]
pub enum Mutation<'a> {
    /// Inserts each row, or updates these columns of it. The key's columns come first, in key
    /// order; the target leaves out those that are generated.
    Upsert { table: &'a Table, columns: &'a [String], rows: Vec<RowView<'a>> },
    /// Deletes the rows that have these keys.
    Delete { table: &'a Table, keys: Vec<RowView<'a>> },
}

impl<'a> Mutation<'a> {
    pub fn table(&self) -> &'a Table {
        let (Self::Upsert { table, .. } | Self::Delete { table, .. }) = self;
        table
    }

    /// The rows of an upsert, or the keys of a delete. Each starts with the key.
    pub fn rows(&self) -> &[RowView<'a>] {
        let (Self::Upsert { rows, .. } | Self::Delete { keys: rows, .. }) = self;
        rows
    }
}
