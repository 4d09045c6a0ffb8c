//! A change, as a user's step sees and edits it.

use std::fmt;
use std::sync::Arc;

use crate::model::{Batch, Change, Op, Reason, Refusal, Row, RowView, Value};

/// One change of one row, under the source's names. A step emits each event once, edited or not.
///
/// Where the source tells an update's old row, that passes through the step first, as a delete, so
/// that its key is edited in the same way. A delete may tell nothing but the key.
#[derive(Clone)]
pub struct Event {
    pub(super) batch: Arc<Batch>,
    pub(super) index: usize,
    pub(super) is_old_row: bool,
    /// Each column that was set, with a row of its one value, or that was removed.
    pub(super) edits: Vec<(String, Option<Row>)>,
    pub(super) refusal: Option<Refusal>,
}

impl Event {
    pub(super) fn new(batch: &Arc<Batch>, index: usize, is_old_row: bool) -> Self {
        Self { batch: batch.clone(), index, is_old_row, edits: Vec::new(), refusal: None }
    }

    /// The source's table.
    pub fn table(&self) -> &str {
        &self.batch.shape.table
    }

    /// MySQL's database, or the schema elsewhere.
    pub fn schema(&self) -> &str {
        &self.batch.shape.schema
    }

    /// The name of the live shard that it comes from, if any.
    pub fn shard(&self) -> Option<&str> {
        self.batch.shape.shard.as_deref()
    }

    /// What happened to the row.
    pub fn op(&self) -> Op {
        if self.is_old_row { Op::Delete } else { self.change().op }
    }

    /// The names of its columns: the source's in order, then those that were added.
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        let original = &self.batch.shape.columns;
        let added = self.edits.iter().map(|(name, _)| name).filter(|name| !original.contains(name));
        let is_kept = |name: &&str| !matches!(self.edit(name), Some(None));
        original.iter().chain(added).map(String::as_str).filter(is_kept)
    }

    /// A column's value; `None` if there is no such column.
    pub fn get(&self, column: &str) -> Option<Value<'_>> {
        match self.edit(column) {
            Some(edit) => edit.as_ref().map(|value| value.view().get(0)),
            None => {
                let position = self.batch.shape.columns.iter().position(|name| name == column)?;
                Some(self.row().get(position))
            }
        }
    }

    /// Sets a column, adding it if it is new.
    pub fn set(&mut self, column: &str, value: Value<'_>) {
        self.record(column, Some(Row::of([value])));
    }

    /// Removes a column, so that the target's is left as it is.
    pub fn remove(&mut self, column: &str) {
        self.record(column, None);
    }

    /// Once emitted, it goes to `skipped/` with this message, as it was before the step.
    pub fn skip(&mut self, message: impl Into<String>) {
        self.refusal = Some(Refusal::new(Reason::Filtered, message));
    }

    /// Once emitted, it goes to `severe/` with this message, as it was before the step.
    pub fn fail(&mut self, message: impl Into<String>) {
        self.refusal = Some(Refusal::new(Reason::MappingFailed, message));
    }

    /// Its values for these columns, with `NULL` for any that it lacks.
    pub(super) fn values_for(&self, columns: &[String]) -> Row {
        let original: Vec<_> = self.row().iter().collect();
        let names = &self.batch.shape.columns;
        Row::of(columns.iter().enumerate().map(|(index, column)| {
            let is_in_place = names.get(index) == Some(column) && self.edit(column).is_none();
            let value = if is_in_place { original.get(index).copied() } else { self.get(column) };
            value.unwrap_or(Value::Null)
        }))
    }

    fn change(&self) -> &Change {
        &self.batch.changes[self.index]
    }

    fn row(&self) -> RowView<'_> {
        let Change { row, before, .. } = self.change();
        before.as_ref().filter(|_| self.is_old_row).unwrap_or(row).view()
    }

    fn edit(&self, column: &str) -> Option<&Option<Row>> {
        self.edits.iter().find(|(name, _)| name == column).map(|(_, edit)| edit)
    }

    fn record(&mut self, column: &str, edit: Option<Row>) {
        match self.edits.iter_mut().find(|(name, _)| name == column) {
            Some((_, earlier)) => *earlier = edit,
            None => self.edits.push((column.to_owned(), edit)),
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {} ", self.op(), self.table())?;
        let values = self.columns().filter_map(|name| Some((name, self.get(name)?)));
        f.debug_map().entries(values).finish()
    }
}
