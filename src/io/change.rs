//! A change of one row, as a user's pipeline reads and writes it.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{Batch, Change, Feed, Op, Row, Shape, Value, Version};

/// The place of the changes that a pipeline makes itself.
const MADE: &str = "pipeline";

/// One change of one row: from [`ReadChanges`](super::ReadChanges), or made for
/// [`WriteSpanner`](super::WriteSpanner).
#[derive(Clone, Serialize, Deserialize)]
pub struct RowChange {
    shape: Arc<Shape>,
    place: Arc<str>,
    change: Change,
}

/// A change's place in its source's history. Of two changes of one row, the greater is the newer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChangeVersion(Version);

impl RowChange {
    /// Sets these columns, the key among them, in a table of the target. Of two changes of one row
    /// in a run, the greater `version` wins; versions from 2⁶³ - 2 on count as equal.
    pub fn upsert<'a>(
        table: &str,
        version: u64,
        columns: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    ) -> Self {
        Self::make(Op::Insert, table, version, columns.into_iter().collect())
    }

    /// Deletes the row that has this key. Otherwise it is like [`upsert`](Self::upsert).
    pub fn delete<'a>(
        table: &str,
        version: u64,
        key: impl IntoIterator<Item = (&'a str, Value<'a>)>,
    ) -> Self {
        Self::make(Op::Delete, table, version, key.into_iter().collect())
    }

    fn make(op: Op, table: &str, version: u64, cells: Vec<(&str, Value<'_>)>) -> Self {
        let columns = cells.iter().map(|(name, _)| (*name).to_owned()).collect();
        let shape = Shape {
            feed: Feed::Live,
            table: table.to_owned(),
            columns,
            mapped: true,
            ..Shape::default()
        };
        // Transaction 0 would be a copied row, which leaves no shadow.
        let version = Version::logged(0, version.saturating_add(1).min(i64::MAX as u64), 0);
        let row = Row::of(cells.into_iter().map(|(_, value)| value));
        let change = Change::new(op, version, row, 0);
        Self { shape: Arc::new(shape), place: MADE.into(), change }
    }

    /// Its table.
    pub fn table(&self) -> &str {
        &self.shape.table
    }

    /// What happened to the row.
    pub fn op(&self) -> Op {
        self.change.op
    }

    /// Its version, for [`Upsert`](crate::beam::Upsert).
    pub fn version(&self) -> ChangeVersion {
        ChangeVersion(self.change.version.clone())
    }

    /// Each column and its value: the new row, or for a delete what is known of the old one.
    pub fn columns(&self) -> impl Iterator<Item = (&str, Value<'_>)> {
        self.shape.columns.iter().map(String::as_str).zip(self.change.row.iter())
    }

    /// One of its [`columns`](Self::columns).
    pub fn get(&self, column: &str) -> Option<Value<'_>> {
        self.columns().find(|(name, _)| *name == column).map(|(_, value)| value)
    }

    /// The changes of a batch. One that changes its key becomes a delete and an insert.
    pub(super) fn all_of(Batch { shape, place, changes }: Batch) -> Vec<Self> {
        let key = shape.positions(&shape.primary_key).unwrap_or_default();
        let mut all = Vec::with_capacity(changes.len());
        let mut add =
            |change| all.push(Self { shape: shape.clone(), place: place.clone(), change });
        for mut change in changes {
            // The pipeline may keep any few of them.
            change.row.unshare();
            change.details.unshare();
            if let Some(old) =
                change.before.take_if(|old| old.view().pick(&key) != change.row.view().pick(&key))
            {
                add(Change { op: Op::Delete, row: old, ..change.clone() });
                change.op = Op::Insert;
            }
            add(change);
        }
        all
    }

    /// A change that has had a letter, and so has its final version.
    pub(super) fn redelivered(shape: Arc<Shape>, change: Change) -> Self {
        Self { shape, place: "".into(), change }
    }

    pub(super) fn is_made(&self) -> bool {
        &*self.place == MADE
    }

    /// Adds it to the batch that it fits. If the pipeline made it, it gets the run's `lineage`, and
    /// a place and a number that are its alone.
    pub(super) fn join(
        self,
        batches: &mut Vec<Batch>,
        lineage: u32,
        worker: &Arc<str>,
        made: &mut u64,
    ) {
        let Self { shape, mut place, mut change } = self;
        if &*place == MADE {
            *made += 1;
            (change.version.lineage, change.record, place) = (lineage, *made, worker.clone());
        }
        let mut recent = batches.iter_mut().rev().take(16);
        match recent.find(|batch| batch.place == place && batch.shape == shape) {
            Some(batch) => batch.changes.push(change),
            None => batches.push(Batch { shape, place, changes: vec![change].into() }),
        }
    }
}

impl fmt::Debug for RowChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} of {} ", self.op(), self.table())?;
        f.debug_map().entries(self.columns()).finish()
    }
}

impl PartialEq for ChangeVersion {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
    }
}

/// Two re-reads of a row at one position have no order, so the one that comes later replaces the other.
impl PartialOrd for ChangeVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.0.compare(&other.0)).filter(|order| order.is_ne() || !self.0.replaces(&other.0))
    }
}
