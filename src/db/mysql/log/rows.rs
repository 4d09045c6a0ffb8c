//! Events that hold rows.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use super::table_map::Layout;
use super::values::Packing;
use crate::db::driver::{Event, Logged, LoggedRows};
use crate::db::mysql::input::{Input, bit};
use crate::db::mysql::types::Cells;
use crate::model::{Op, Row, RowArena, RowList, RowView, Shape, Value};

/// The first change tells how much room the others need. It may be far off, so these are limits.
const MOST_EXPECTED: usize = 1_024;
const MOST_EXPECTED_BYTES: usize = 64 << 10;

/// What an event's type says of its form.
#[derive(Clone, Copy)]
pub struct Form {
    pub op: Op,
    has_extra: bool,
    compressed: bool,
    /// Its new rows may hold edits to JSON values in place of the values.
    has_edits: bool,
}

impl Form {
    pub fn of(event_type: u8) -> Option<Self> {
        let (first, has_extra, compressed) = match event_type {
            23..=25 => (23, false, false),
            30..=32 => (30, true, false),
            39 => (38, true, false),
            166..=168 => (166, false, true),
            169..=171 => (169, true, true),
            _ => return None,
        };
        let op = [Op::Insert, Op::Update, Op::Delete][usize::from(event_type - first)];
        Some(Self { op, has_extra, compressed, has_edits: event_type == 39 })
    }
}

pub type Decoded = (Arc<Shape>, LoggedRows);

/// What MariaDB's `log_bin_compress` makes: the size, and zlib's stream.
pub fn inflate(mut input: Input<'_>) -> Option<Vec<u8>> {
    let width = usize::from(input.byte()? & 7);
    let (size, mut bytes) = (input.big(width)?, Vec::new());
    flate2::read::ZlibDecoder::new(input.0).take(size).read_to_end(&mut bytes).ok()?;
    (bytes.len() as u64 == size).then_some(bytes)
}

/// The changes of an event, from after its table id.
///
/// If its rows are not whole, they have only the columns that are known, in a shape of their own;
/// the scanner then reads them again by their keys. If it `widens` them, they also have the columns
/// of which only the new value is logged, which then stands for the old one too.
///
/// The events are what an exact reading must be told first.
pub fn decode(
    mut input: Input<'_>,
    form: Form,
    layout: &Layout,
    widens: bool,
    cells: &mut Cells,
) -> Option<(Decoded, Vec<Event>)> {
    const NO_FOREIGN_KEY_CHECKS: u64 = 2;
    let is_unchecked = input.little(2)? & NO_FOREIGN_KEY_CHECKS != 0;
    let mut marks = Vec::from_iter(is_unchecked.then_some(Event::Unchecked));
    if form.has_extra {
        let size = input.little(2)? as usize;
        input.take(size.checked_sub(2)?)?;
    }
    let count = input.packed().filter(|&count| count == layout.columns.len())?;
    let first = input.take(count.div_ceil(8))?;
    let second = if form.op == Op::Update { input.take(count.div_ceil(8))? } else { first };
    let bytes = if form.compressed { Cow::Owned(inflate(input)?) } else { Cow::Borrowed(input.0) };
    let (old, new) = (Image::new(layout, first)?, Image::new(layout, second)?);
    let changes = changes(Input(&bytes), form, [&old, &new], cells)?;

    let is_edited =
        |at: usize| form.has_edits && matches!(layout.columns[at].packing, Packing::Json { .. });
    let is_whole = |at: usize| bit(first, at) && bit(second, at) && !is_edited(at);
    let visible = (0..count).filter(|&at| !layout.columns[at].hidden);
    if visible.clone().all(is_whole) {
        return Some(((layout.shape.clone(), changes), marks));
    }
    // A column that the new row lacks is unchanged.
    let is_known = |at: usize| (bit(first, at) || widens && bit(second, at)) && !is_edited(at);
    marks.extend(
        visible.clone().any(|at| bit(second, at) && !is_known(at)).then_some(Event::Inexact),
    );
    marks.extend(
        visible.clone().any(|at| !bit(first, at) && is_known(at)).then_some(Event::Widened),
    );
    let (logged, known): (Vec<_>, Vec<usize>) =
        visible.zip(0..).filter(|it| is_known(it.0)).unzip();
    let mut changes = changes.into_vec();
    for Logged { row, before, .. } in &mut changes {
        let (old, new) = (before.as_ref().unwrap_or(row).view(), row.view());
        let merged = |is_new: &dyn Fn(usize) -> bool| {
            let value = |(&at, &place)| if is_new(at) { new } else { old }.get(place);
            Row::of(logged.iter().zip(&known).map(value))
        };
        let old = before.is_some().then(|| merged(&|at| !bit(first, at)));
        (*row, *before) = (merged(&|at| bit(second, at)), old);
    }
    let pick = |names: &[String]| known.iter().map(|&at| names[at].clone()).collect();
    let (columns, types) = (pick(&layout.shape.columns), pick(&layout.shape.types));
    let shape = Arc::new(Shape { columns, types, ..Shape::clone(&layout.shape) });
    Some(((shape, changes.into()), marks))
}

/// Most events of small transactions have one change, so only those after it share their memory.
fn changes(
    mut input: Input<'_>,
    form: Form,
    [old, new]: [&Image<'_>; 2],
    cells: &mut Cells,
) -> Option<LoggedRows> {
    let mut next = |input: &mut Input<'_>, mut arena: Option<&mut RowArena>| {
        let mut keep = |row: RowView<'_>| match &mut arena {
            Some(arena) => arena.keep(row),
            None => row.to_row(),
        };
        let before = match form.op {
            Op::Update => Some(keep(old.unpack(input, false, cells)?)),
            _ => None,
        };
        Some(Logged { op: form.op, row: keep(new.unpack(input, form.has_edits, cells)?), before })
    };
    let size = input.0.len();
    if size == 0 {
        return Some(Vec::new().into());
    }
    let first = next(&mut input, None)?;
    if input.is_empty() {
        return Some(vec![first].into());
    }
    let expected = (size / (size - input.0.len())).min(MOST_EXPECTED);
    let expected = expected + expected / 8 + 1;
    let each = first.row.size() + first.before.as_ref().map_or(0, Row::size);
    let room = expected.saturating_mul(each).min(MOST_EXPECTED_BYTES);
    if form.op == Op::Insert {
        let mut rows = RowList::with_capacity(expected, room);
        rows.push(|row| row.extend(first.row.view()));
        while !input.is_empty() {
            cells.add_to(&mut rows, |cells| new.push(&mut input, form.has_edits, cells))?;
        }
        return Some(LoggedRows::Inserted(rows));
    }
    let mut arena = RowArena::with_capacity(room);
    let mut changes = Vec::with_capacity(expected);
    changes.push(first);
    while !input.is_empty() {
        changes.push(next(&mut input, Some(&mut arena))?);
    }
    arena.close(changes.iter_mut().flat_map(Logged::rows_mut));
    Some(changes.into())
}

/// The old or the new rows of an event.
struct Image<'a> {
    layout: &'a Layout,
    present: &'a [u8],
    null_bytes: usize,
}

impl<'a> Image<'a> {
    fn new(layout: &'a Layout, present: &'a [u8]) -> Option<Self> {
        let count = (0..layout.columns.len()).filter(|&at| bit(present, at)).count();
        (count > 0).then(|| Self { layout, present, null_bytes: count.div_ceil(8) })
    }

    fn unpack<'c>(
        &self,
        input: &mut Input<'_>,
        has_edits: bool,
        cells: &'c mut Cells,
    ) -> Option<RowView<'c>> {
        cells.row.clear();
        self.push(input, has_edits, cells).map(|()| cells.row.view())
    }

    /// Adds a row's values. One that it lacks, or has only edits to, is `NULL`.
    fn push(&self, input: &mut Input<'_>, has_edits: bool, cells: &mut Cells) -> Option<()> {
        let columns = &self.layout.columns;
        if has_edits && input.packed()? & 1 == 1 {
            let documents =
                columns.iter().filter(|column| matches!(column.packing, Packing::Json { .. }));
            input.take(documents.count().div_ceil(8))?;
        }
        let (nulls, mut index) = (input.take(self.null_bytes)?, 0);
        for (at, column) in columns.iter().enumerate() {
            let is_present = bit(self.present, at);
            let has_value = is_present && !bit(nulls, index);
            index += usize::from(is_present);
            match (&column.packing, has_value, column.hidden) {
                (_, false, true) => {}
                (packing, true, true) => packing.unpack(input, &mut Cells::default())?,
                (_, false, false) => cells.row.push(Value::Null),
                (&Packing::Json { width, .. }, true, false) if has_edits => {
                    input.counted(width)?;
                    cells.row.push(Value::Null);
                }
                (packing, true, false) => packing.unpack(input, cells)?,
            }
        }
        Some(())
    }
}
