//! The changes of a batch.
//!
//! A copy's page or a bulk load is all inserts, whose versions count up. Those are kept as bare rows,
//! since a [`Change`] is as large as a usual row. They become changes when something first looks at
//! them as a `Vec`, so only code that must be fast need know of the difference.

use std::borrow::Cow;
use std::ops::{Deref, DerefMut};
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use super::{Change, Op, RowList, RowView, Version};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Changes(Form);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Form {
    Listed(Vec<Change>),
    Bare(Box<Inserts>, #[serde(skip)] OnceLock<Vec<Change>>),
}

/// Inserts that have nothing but a row, a version and a record's number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inserts {
    rows: RowList,
    /// In order. The first starts at 0.
    runs: Vec<Run>,
}

/// Neighbours whose records count up, as do their rows in a logged transaction.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Run {
    start: usize,
    version: Version,
    record: u64,
}

impl Run {
    #[inline]
    fn version_at(&self, index: usize) -> Version {
        let further = (index - self.start) as u64;
        match self.version.place() {
            Some([within, row]) => Version::logged(self.version.lineage, within, row + further),
            None => self.version.clone(),
        }
    }

    fn record_at(&self, index: usize) -> u64 {
        self.record + (index - self.start) as u64
    }
}

impl Inserts {
    /// The version and the record are those of the first row.
    pub fn new(mut rows: RowList, version: Version, record: u64) -> Self {
        rows.close();
        Self { rows, runs: vec![Run { start: 0, version, record }] }
    }

    /// See [`Change::weight`].
    pub fn weight(&self) -> usize {
        Change::weight_of(self.rows.len(), self.rows.size())
    }

    fn append(&mut self, other: Self) {
        let count = self.rows.len();
        for run in other.runs {
            let run = Run { start: count + run.start, ..run };
            let last = self.run_at(run.start);
            if last.version_at(run.start) != run.version || last.record_at(run.start) != run.record
            {
                self.runs.push(run);
            }
        }
        self.rows.append(other.rows);
    }

    #[inline]
    fn run_at(&self, index: usize) -> &Run {
        &self.runs[self.runs.partition_point(|run| run.start <= index) - 1]
    }

    #[inline]
    fn change(&self, index: usize) -> Change {
        let (run, row) = (self.run_at(index), self.rows.share(index));
        Change::new(Op::Insert, run.version_at(index), row, run.record_at(index))
    }

    fn changes(&self) -> impl Iterator<Item = Change> {
        (0..self.rows.len()).map(|index| self.change(index))
    }
}

/// Bare rows stay bare through all of these.
impl Changes {
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Form::Listed(changes) => changes.len(),
            Form::Bare(inserts, _) => inserts.rows.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether no [`Change`] has been made of them yet.
    pub fn are_bare(&self) -> bool {
        matches!(&self.0, Form::Bare(_, listed) if listed.get().is_none())
    }

    pub fn first(&self) -> Option<Cow<'_, Change>> {
        (!self.is_empty()).then(|| self.at(0))
    }

    #[inline]
    pub fn at(&self, index: usize) -> Cow<'_, Change> {
        match &self.0 {
            Form::Listed(changes) => Cow::Borrowed(&changes[index]),
            Form::Bare(inserts, _) => Cow::Owned(inserts.change(index)),
        }
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> RowView<'_> {
        match &self.0 {
            Form::Listed(changes) => changes[index].row.view(),
            Form::Bare(inserts, _) => inserts.rows.get(index),
        }
    }

    /// The row of an insert, or of an update that tells no old row.
    #[inline(always)]
    pub fn only_new_row(&self, index: usize) -> Option<RowView<'_>> {
        let has_old_row = |it: &Change| it.op == Op::Delete || it.before.is_some();
        match &self.0 {
            Form::Listed(changes) if has_old_row(&changes[index]) => None,
            _ => Some(self.row(index)),
        }
    }

    #[inline(always)]
    pub fn version(&self, index: usize) -> Cow<'_, Version> {
        match &self.0 {
            Form::Listed(changes) => Cow::Borrowed(&changes[index].version),
            Form::Bare(inserts, _) => Cow::Owned(inserts.run_at(index).version_at(index)),
        }
    }

    /// Whether all are inserts that move no key and that no step has edited, and their versions pass
    /// the test. That must not depend on a version's row in its transaction.
    pub fn are_inserts(&self, passes: impl Fn(&Version) -> bool) -> bool {
        let is_insert = |it: &Change| it.op == Op::Insert && !it.moves_key && it.original.is_none();
        match &self.0 {
            Form::Listed(changes) => changes.iter().all(|it| is_insert(it) && passes(&it.version)),
            Form::Bare(inserts, _) => inserts.runs.iter().all(|run| passes(&run.version)),
        }
    }

    /// The packed size of their rows.
    pub fn size(&self) -> usize {
        match &self.0 {
            Form::Listed(changes) => changes.iter().map(|change| change.row.size()).sum(),
            Form::Bare(inserts, _) => inserts.rows.size(),
        }
    }

    /// See [`Change::weight`].
    pub fn weight(&self) -> usize {
        match &self.0 {
            Form::Listed(changes) => changes.iter().map(Change::weight).sum(),
            Form::Bare(inserts, _) => inserts.weight(),
        }
    }

    /// They become changes if the others are.
    pub fn add_inserts(&mut self, more: Inserts) {
        match &mut self.0 {
            Form::Listed(changes) => changes.extend(more.changes()),
            Form::Bare(inserts, listed) => {
                listed.take();
                inserts.append(more);
            }
        }
    }
}

impl Deref for Changes {
    type Target = Vec<Change>;

    #[inline]
    fn deref(&self) -> &Vec<Change> {
        match &self.0 {
            Form::Listed(changes) => changes,
            Form::Bare(inserts, listed) => listed.get_or_init(|| inserts.changes().collect()),
        }
    }
}

impl DerefMut for Changes {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<Change> {
        if let Form::Bare(inserts, listed) = &mut self.0 {
            self.0 = Form::Listed(listed.take().unwrap_or_else(|| inserts.changes().collect()));
        }
        let Form::Listed(changes) = &mut self.0 else { unreachable!("they were just listed") };
        changes
    }
}

impl Default for Changes {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl PartialEq for Changes {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl From<Vec<Change>> for Changes {
    fn from(changes: Vec<Change>) -> Self {
        Self(Form::Listed(changes))
    }
}

impl From<Inserts> for Changes {
    fn from(inserts: Inserts) -> Self {
        Self(Form::Bare(Box::new(inserts), OnceLock::new()))
    }
}

impl FromIterator<Change> for Changes {
    fn from_iter<I: IntoIterator<Item = Change>>(changes: I) -> Self {
        Vec::from_iter(changes).into()
    }
}

impl IntoIterator for Changes {
    type Item = Change;
    type IntoIter = std::vec::IntoIter<Change>;

    fn into_iter(mut self) -> Self::IntoIter {
        std::mem::take(&mut *self).into_iter()
    }
}

impl<'a> IntoIterator for &'a Changes {
    type Item = &'a Change;
    type IntoIter = std::slice::Iter<'a, Change>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a> IntoIterator for &'a mut Changes {
    type Item = &'a mut Change;
    type IntoIter = std::slice::IterMut<'a, Change>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Row, Value};

    #[test]
    fn bare_inserts_are_the_changes_that_they_stand_for() {
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut changes, mut wanted) = (None::<Changes>, Vec::<Change>::new());
            let (mut transaction, mut place, mut record) = (1, 1, 1);
            for _ in 0..random.usize(1..8) {
                match random.u8(..5) {
                    0 => (transaction, place) = (transaction + 1, 1),
                    1 => place += 3,
                    2 => record += 2,
                    _ => {}
                }
                let version = |place| match seed % 3 {
                    0 => Version::copied(2),
                    _ => Version::logged(2, transaction, place),
                };
                let (first, start) = ((version(place), record), wanted.len());
                for _ in 0..random.usize(..200) {
                    let row = Row::of([Value::Int(random.i64(..)), Value::Text("text")]);
                    wanted.push(Change::new(Op::Insert, version(place), row, record));
                    (place, record) = (place + 1, record + 1);
                }
                let rows = wanted[start..].iter().map(|it| it.row.view()).collect();
                let inserts = Inserts::new(rows, first.0, first.1);
                match &mut changes {
                    Some(changes) => changes.add_inserts(inserts),
                    None => changes = Some(inserts.into()),
                }
                match (&mut changes, random.u8(..12)) {
                    (Some(changes), 0) => assert_eq!(**changes, wanted),
                    (Some(changes), 1) => changes.shrink_to_fit(),
                    _ => {}
                }
            }
            let (own, wanted) = (changes.unwrap(), Changes::from(wanted));
            let sent: Changes = bincode::deserialize(&bincode::serialize(&own).unwrap()).unwrap();
            for changes in [own, sent] {
                let were_bare = changes.are_bare();
                let sums = |it: &Changes| (it.len(), it.size(), it.weight());
                assert_eq!((sums(&changes), changes.first()), (sums(&wanted), wanted.first()));
                for at in 0..wanted.len() {
                    assert_eq!(changes.version(at), wanted.version(at), "seed {seed}");
                    assert_eq!(changes.only_new_row(at), Some(wanted.row(at)), "seed {seed}");
                }
                assert_eq!(changes.are_bare(), were_bare);
                assert_eq!(changes, wanted, "seed {seed}");
                assert!(!changes.are_bare() && changes.into_iter().eq(wanted.clone()));
            }
        }
    }
}
