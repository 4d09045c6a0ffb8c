//! One change into its writes: one pass over its values, and no allocation.

use super::{Plan, Planned, Scratch};
use crate::db::target::MAX_KEY_BYTES;
use crate::model::{
    Cell, Change, Op, Part, Reason, Refusal, RowBuilder, RowView, Value, WriteKind, Writes,
};

/// The buffers that converting a row needs.
#[derive(Clone, Debug, Default)]
pub struct RowWriter {
    /// The row, then the key that it had if the change tells it.
    out: RowBuilder,
    computed: RowBuilder,
    scratch: Scratch,
    /// These are always empty; they lend their allocations to each row's cells.
    cells: Vec<Value<'static>>,
    packed: Vec<Cell<'static>>,
}

/// A change under the target's types.
pub struct Converted<'a> {
    kind: WriteKind,
    /// `None` if the change's own row serves as it is.
    row: Option<RowView<'a>>,
    key_size: usize,
    /// The key that the row had, if it had another.
    old_key: Option<RowView<'a>>,
}

/// The change that is being converted.
struct Input<'a> {
    /// The values of its row, or of its old row once that is read.
    cells: Vec<Value<'a>>,
    change: &'a Change,
    place: &'a str,
}

impl Converted<'_> {
    /// `change` is its index in `out`.
    #[inline]
    pub fn push_writes(self, change: usize, out: &mut Writes) {
        let Self { kind, row, key_size, old_key } = self;
        let Some(row) = row else { return out.push_unconverted(change, key_size) };
        if let Some(key) = old_key {
            out.push(change, WriteKind::Delete, Part::OldKey, key, key.packed().len());
        }
        let part = if old_key.is_some() { Part::NewKey } else { Part::Whole };
        out.push(change, kind, part, row, key_size);
    }
}

/// Empties the vector and changes its lifetime. Collecting in place keeps the allocation.
fn recycle<Old, New: Copy>(mut cells: Vec<Old>, filler: New) -> Vec<New> {
    cells.clear();
    cells.into_iter().map(|_| filler).collect()
}

impl RowWriter {
    /// With `removes`, the change deletes its row, which has left the filter.
    #[inline(never)]
    pub fn convert(
        &mut self,
        plan: &Plan,
        change: &Change,
        place: &str,
        removes: bool,
    ) -> Result<Converted<'_>, Refusal> {
        let deletes = change.op == Op::Delete || removes;
        let kind = if deletes { WriteKind::Delete } else { WriteKind::Upsert };
        self.out.clear();
        let mut cells = recycle(std::mem::take(&mut self.cells), Value::Null);
        cells.extend(change.row.iter());
        let mut input = Input { cells, change, place };
        let sizes = match deletes {
            true => self.delete(plan, &mut input),
            false => self.upsert(plan, &mut input),
        };
        self.cells = recycle(input.cells, Value::Null);
        let (key_size, size) = sizes?;
        let old_key = (self.out.size() > size)
            .then(|| self.out.between(size..self.out.size()))
            .filter(|&old| old != self.out.between(0..key_size));
        Ok(Converted { kind, row: Some(self.out.between(0..size)), key_size, old_key })
    }

    /// The usual upsert, whose columns all come straight from the source's and fit. Any other is left
    /// to [`RowWriter::convert`], which also says what is wrong.
    #[inline]
    pub fn copy(&mut self, plan: &Plan, row: RowView<'_>) -> Option<Converted<'_>> {
        let sources = plan.sources.as_ref()?;
        self.out.clear();
        let (key_size, is_unconverted) = match plan.is_in_order {
            true => self.copy_in_order(plan, row)?,
            false => (self.copy_from(plan, sources, row)?, false),
        };
        let (kind, row) = (WriteKind::Upsert, (!is_unconverted).then(|| self.out.view()));
        (key_size <= MAX_KEY_BYTES).then_some(Converted { kind, row, key_size, old_key: None })
    }

    /// Gives the key's size, and whether the row stays as it is, unwritten.
    #[inline(never)]
    fn copy_in_order(&mut self, plan: &Plan, row: RowView<'_>) -> Option<(usize, bool)> {
        let Self { out, scratch, .. } = self;
        let (mut cells, size, mut key_size) = (row.cells(), row.packed().len(), 0);
        // The cells from `kept` to `end` stay as they are, and are copied together.
        let (mut kept, mut end) = (0, 0);
        for (index, column) in plan.columns.iter().enumerate() {
            let (start, is_kept) = (end, column.cast.keeps(cells.next()?));
            end = size - cells.size();
            if !is_kept {
                out.extend(row.between(std::mem::replace(&mut kept, end)..start));
                // Reading it again lets the usual cell stay in registers.
                column.cast.push_first(row.between(start..end), out, scratch)?;
            }
            key_size = if index < plan.key_len { out.size() + end - kept } else { key_size };
        }
        let is_unconverted = kept == 0 && end == size;
        if !is_unconverted {
            out.extend(row.between(kept..end));
        }
        Some((key_size, is_unconverted))
    }

    /// Gives the key's size.
    #[inline(never)]
    fn copy_from(&mut self, plan: &Plan, sources: &[usize], row: RowView<'_>) -> Option<usize> {
        let Self { out, scratch, packed, .. } = self;
        let (mut all, mut key_size) = (recycle(std::mem::take(packed), Cell::NULL), 0);
        all.extend(row.cells());
        for (index, (column, &source)) in plan.columns.iter().zip(sources).enumerate() {
            match *all.get(source)? {
                cell if column.cast.keeps(cell) => out.push_cell(cell),
                cell => column.cast.push_cell(cell, out, scratch)?,
            }
            key_size = if index < plan.key_len { out.size() } else { key_size };
        }
        *packed = recycle(all, Cell::NULL);
        Some(key_size)
    }

    /// Gives the sizes of the key and of the row.
    fn upsert(&mut self, plan: &Plan, input: &mut Input<'_>) -> Result<(usize, usize), Refusal> {
        if let Some(obstacle) = plan.obstacles.first() {
            return Err(obstacle.clone());
        }
        self.push_key(plan, input)?;
        let key_size = self.out.size();
        self.push(&plan.columns[plan.key_len..], input)?;
        let size = self.out.size();
        if let Some(before) = &input.change.before {
            rewind(plan, &mut input.cells, before.view());
            self.push_key(plan, input).map_err(|Refusal { reason, message }| {
                Refusal::new(reason, format!("in the old key, {message}"))
            })?;
        }
        Ok((key_size, size))
    }

    fn delete(&mut self, plan: &Plan, input: &mut Input<'_>) -> Result<(usize, usize), Refusal> {
        match &input.change.before {
            _ if input.change.op == Op::Delete => refuse_untold_key(plan, &input.cells)?,
            Some(before) => rewind(plan, &mut input.cells, before.view()),
            None => {}
        }
        self.push_key(plan, input)?;
        Ok((self.out.size(), self.out.size()))
    }

    fn push_key(&mut self, plan: &Plan, input: &Input<'_>) -> Result<(), Refusal> {
        let start = self.out.size();
        self.push(plan.key(), input)?;
        let key = self.out.between(start..self.out.size());
        if key.packed().len() <= MAX_KEY_BYTES {
            return Ok(());
        }
        let sizes = key.iter().map(|value| match value {
            Value::Text(text) => text.len(),
            Value::Bytes(bytes) => bytes.len(),
            _ => 8,
        });
        match sizes.sum() {
            ..=MAX_KEY_BYTES => Ok(()),
            size => Err(Refusal::new(
                Reason::RowTooLarge,
                format!("the key has {size} bytes, and Spanner allows {MAX_KEY_BYTES}"),
            )),
        }
    }

    fn push(&mut self, columns: &[Planned], input: &Input<'_>) -> Result<(), Refusal> {
        let Input { cells, change, place } = input;
        for Planned { projected, cast, .. } in columns {
            let value = projected.read(cells, change, place, &mut self.computed)?;
            cast.push(value, &mut self.out, &mut self.scratch)?;
        }
        Ok(())
    }
}

/// Turns the new row's cells into the old row's. Those that the old row does not tell stay.
fn rewind<'a>(plan: &Plan, cells: &mut Vec<Value<'a>>, before: RowView<'a>) {
    let width = cells.len();
    cells.extend(before.iter());
    if plan.projection.tells_only_key(&cells[width..]) {
        for &at in plan.projection.source_key.iter().filter(|&&at| at < width) {
            cells[at] = cells.get(width + at).copied().unwrap_or(Value::Null);
        }
        cells.truncate(width);
    } else {
        cells.drain(..width);
    }
}

/// A delete whose `NULL`s only stand for what it does not tell would miss its row.
fn refuse_untold_key(plan: &Plan, cells: &[Value<'_>]) -> Result<(), Refusal> {
    let told = &plan.projection.source_key;
    let untold = plan.key().iter().find(|column| !column.projected.source.reads_only(told));
    match untold {
        Some(column) if plan.projection.tells_only_key(cells) => Err(Refusal::new(
            Reason::MissingKey,
            format!(
                "the delete does not tell key column `{}`; set the source table's REPLICA \
                 IDENTITY to FULL",
                column.projected.name
            ),
        )),
        _ => Ok(()),
    }
}
