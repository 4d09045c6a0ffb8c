//! Logged rows, made whole and brought into the catalog's shape.
//!
//! The log leaves out generated columns, and large values that an update did not change. Those are
//! read from the source, whose row may by then be newer than the change. That is safe: whatever
//! made it newer is further on in the log, and is made whole in the same way. An exact reading
//! leaves those columns out instead.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::encoding::Encoding;
use super::error::PostgresError;
use super::large_objects;
use super::pgoutput::{Cell, Change, Relation, take_logged_cell};
use super::pool::Pool;
use super::revision::{Revision, Stored};
use super::rows::Select;
use super::values::Decoder;
use crate::db::driver::{Event, Logged, Table};
use crate::model::{Op, Row, RowArena, RowBuilder, RowView, Shape, Value, distinct};

/// Rows that lack values are read this many at a time, since each may be large.
pub const ROWS_PER_READ: usize = 64;

/// A table of the catalog whose changes the log carries.
pub struct Known {
    pub table: Arc<Table>,
    pub shape: Arc<Shape>,
    pub revision: Revision,
}

/// A table of the catalog, and where the log has its columns.
pub struct Followed {
    pub table: Arc<Table>,
    pub shape: Arc<Shape>,
    key: Vec<usize>,
    /// For each of the table's columns, its cell in a logged row.
    cells: Vec<Option<usize>>,
    /// A logged row has just those columns, in their order.
    pub is_in_order: bool,
    /// The log says which row an update or delete is of.
    is_identified: bool,
    decoders: Vec<Decoder>,
    encoding: Arc<Encoding>,
    /// The columns of enums, each with the labels that it has by the catalog.
    enums: Vec<(usize, BTreeSet<String>)>,
    /// The columns for large objects, which had none by the catalog.
    objects: Vec<usize>,
}

pub struct Decoded {
    pub change: Logged,
    /// The columns whose values are still to be read; they are `NULL` meanwhile.
    pub gaps: Vec<usize>,
}

impl Known {
    pub fn of(table: &Arc<Table>) -> Option<Self> {
        let revision = Revision::of(table);
        let is_logged = revision.watched.is_none() && table.unsupported.is_none();
        is_logged.then(|| Self { table: table.clone(), shape: Arc::new(table.shape()), revision })
    }

    /// Whether the replica identity that the table, or this partition, had then gives the old values
    /// of both sides' keys, or all if there is no key. With none at all, the server refused updates
    /// and deletes.
    pub fn is_identified_in(&self, relation: &Relation<'_>, encoding: &Encoding) -> bool {
        let identity = relation.columns.iter().filter(|column| column.identifies);
        let identity: Vec<_> = identity.map(|column| encoding.decode_lossy(column.name)).collect();
        if self.table.key.is_empty() {
            return identity.is_empty() || identity.len() == relation.columns.len();
        }
        let key = self.table.key.iter().map(|part| &self.table.columns[part.column].name);
        identity.is_empty() || key.chain(&self.revision.placing).all(|it| identity.contains(it))
    }
}

impl Followed {
    pub fn new(known: &Known, relation: &Relation<'_>, encoding: Arc<Encoding>) -> Self {
        let Known { table, shape, revision } = known;
        let logged = relation.columns.iter();
        let logged: Vec<_> =
            logged.map(|it| (encoding.decode_lossy(it.name), it.type_oid)).collect();
        let cell = |(column, stored): (&String, &Stored)| {
            logged.iter().position(|(name, oid)| name == column && *oid == stored.type_oid)
        };
        let cells: Vec<_> = shape.columns.iter().zip(&revision.columns).map(cell).collect();
        let enums = revision.columns.iter().map(|stored| stored.names.clone()).enumerate();
        let is_for_objects = |at: &usize| large_objects::is_adopted(&table.columns[*at]);
        Self {
            table: table.clone(),
            shape: shape.clone(),
            key: table.key_columns(),
            is_in_order: cells.iter().copied().eq((0..logged.len()).map(Some)),
            cells,
            // The identity that counts is each partition's.
            is_identified: revision.partitioned || known.is_identified_in(relation, &encoding),
            decoders: table.columns.iter().map(|column| Decoder::new(column, revision)).collect(),
            encoding,
            enums: enums.filter(|(_, names)| !names.is_empty()).collect(),
            objects: (0..table.columns.len()).filter(is_for_objects).collect(),
        }
    }

    /// `None` if the log does not say which row changed, as after a change of the key's columns, or
    /// what it holds now. Its rows are kept in `arena`.
    #[inline]
    pub fn decode(
        &self,
        &Change { op, ref old, row: ref new, .. }: &Change<'_>,
        builder: &mut RowBuilder,
        arena: &mut RowArena,
    ) -> Option<Decoded> {
        let mut gaps = self.build(new, old.as_deref().unwrap_or_default(), builder)?;
        if (op != Op::Insert && !self.is_identified) || !self.is_understood(builder.view()) {
            return None;
        }
        let row = arena.keep(builder.view());
        if op == Op::Delete {
            gaps.clear();
        }
        let before = match old {
            Some(old) => Some(self.build(old, &[], builder).map(|_| arena.keep(builder.view()))?),
            None => None,
        };
        Some(Decoded { change: Logged { op, row, before }, gaps })
    }

    /// Appends the row that [`Followed::decode`] would give for an insert with these cells, if that
    /// has no gap. `None` leaves it to that.
    #[inline]
    pub fn push_inserted(
        &self,
        count: usize,
        mut cells: &[u8],
        row: &mut RowBuilder,
    ) -> Option<()> {
        (self.is_in_order && count == self.decoders.len()).then_some(())?;
        let start = row.size();
        for (position, decoder) in self.decoders.iter().enumerate() {
            let text = match take_logged_cell(&mut cells)? {
                Cell::Text(text) => Some(text),
                Cell::Null if !self.key.contains(&position) => None,
                _ => return None,
            };
            decoder.push(row, &self.encoding, text);
        }
        self.is_understood(row.between(start..row.size())).then_some(())
    }

    /// Whether each value that the row lacks is unchanged, or generated.
    pub fn is_told_but_for_gaps(&self, row: &Decoded) -> bool {
        row.gaps
            .iter()
            .all(|&at| self.cells[at].is_some() || self.table.columns[at].generated.is_some())
    }

    /// The rows, in a shape without these columns.
    pub fn without(&self, gaps: &[usize], rows: impl Iterator<Item = Decoded>) -> Event {
        let kept = Vec::from_iter((0..self.cells.len()).filter(|at| !gaps.contains(at)));
        let names = |all: &[String]| kept.iter().map(|&at| all[at].clone()).collect();
        let (columns, types) = (names(&self.shape.columns), names(&self.shape.types));
        let pick = |row: Row| row.view().pick(&kept);
        let narrow = |Decoded { change: Logged { op, row, before }, .. }| Logged {
            op,
            row: pick(row),
            before: before.map(pick),
        };
        let shape = Arc::new(Shape { columns, types, ..Shape::clone(&self.shape) });
        Event::Rows { shape, changes: Vec::from_iter(rows.map(narrow)).into() }
    }

    /// Reads what these rows lack. A row that has left the source since gives `None`, or the delete
    /// of its old key: its end is further on in the log. To delete it now instead could cascade into
    /// children that have yet to move to another parent.
    pub async fn fill(
        &self,
        pool: &Pool,
        rows: Vec<Decoded>,
        target_key: &[usize],
    ) -> Result<Vec<Option<Logged>>, PostgresError> {
        let columns = distinct(rows.iter().flat_map(|row| &row.gaps).copied());
        let key_of = |row: &Row| row.view().pick(&self.key);
        let lacking = rows.iter().filter(|row| !row.gaps.is_empty());
        let keys: Vec<_> = lacking.map(|row| key_of(&row.change.row)).collect();
        let select = Select::of(pool, &self.table, [&self.key[..], &columns].concat());
        let found = select.matching(&self.key, &keys).await?;
        let found: HashMap<_, _> =
            found.iter().map(|row| row.view().split_at(self.key.len())).collect();
        let whole = |Decoded { mut change, gaps }: Decoded| {
            if gaps.is_empty() {
                return Some(change);
            }
            let key = key_of(&change.row);
            let Some(read) = found.get(&key.view()) else {
                let place = |row: &Row| (key_of(row), row.view().pick(target_key));
                let moved = change.before.filter(|before| place(before) != place(&change.row))?;
                return Some(Logged { op: Op::Delete, row: moved, before: None });
            };
            let mut values: Vec<_> = change.row.iter().collect();
            for (column, value) in columns.iter().zip(read.iter()) {
                if gaps.contains(column) {
                    values[*column] = value;
                }
            }
            change.row = Row::of(values);
            Some(change)
        };
        Ok(rows.into_iter().map(whole).collect())
    }

    /// Whether the logged values can be used as they are. An enum label that the catalog lacks is
    /// newer or has been renamed since, and for a large object the log has only its number.
    fn is_understood(&self, row: RowView<'_>) -> bool {
        self.enums.iter().all(|(at, labels)| is_among(row.get(*at), labels))
            && self.objects.iter().all(|&at| match row.get(at) {
                Value::Array(elements) => elements.iter().all(|element| element.is_null()),
                value => value.is_null(),
            })
    }

    /// Gives the gaps of the row that it builds.
    fn build(
        &self,
        logged: &[Cell<'_>],
        old: &[Cell<'_>],
        builder: &mut RowBuilder,
    ) -> Option<Vec<usize>> {
        builder.clear();
        let mut gaps = Vec::new();
        for (position, (decoder, cell)) in self.decoders.iter().zip(&self.cells).enumerate() {
            let text = match cell.map(|cell| (logged.get(cell), old.get(cell))) {
                // An unchanged value is never NULL, so a NULL in the old row is only a blank.
                Some(
                    (Some(Cell::Text(text)), _) | (Some(Cell::Unchanged), Some(Cell::Text(text))),
                ) => Some(*text),
                _ if self.key.contains(&position) => return None,
                Some((Some(Cell::Null), _)) => None,
                _ => {
                    gaps.push(position);
                    None
                }
            };
            decoder.push(builder, &self.encoding, text);
        }
        Some(gaps)
    }
}

fn is_among(value: Value<'_>, labels: &BTreeSet<String>) -> bool {
    match value {
        Value::Text(label) => labels.contains(label),
        Value::Array(elements) => elements.iter().all(|element| is_among(element, labels)),
        _ => true,
    }
}
