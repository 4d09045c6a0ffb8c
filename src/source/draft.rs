//! A slice while a source that decodes its own changes fills it.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::{Slice, Work};
use crate::model::{Batch, Change, Inserts, Shape};

/// Longer runs of one table are cut, so that several workers share them.
const BATCH_CHANGES: usize = 1_024;
const BULK: usize = 32;
const FILLING_TIME: Duration = Duration::from_millis(100);

pub struct Draft {
    pub slice: Slice,
    /// The weight that it should not pass by much.
    pub limit: usize,
    /// The same for the whole slice, which other shards may share.
    pub whole_limit: usize,
    /// What its source will number it, counting from 1, if it gets any work.
    pub number: u64,
    /// Where each shape's newest batch stands in the work, by the shape's address.
    open: HashMap<usize, usize>,
    began: Instant,
}

impl Draft {
    pub fn new(number: u64, limit: usize) -> Self {
        Self {
            slice: Slice::default(),
            limit,
            whole_limit: limit,
            number,
            open: HashMap::default(),
            began: Instant::now(),
        }
    }

    /// The number of the newest slice that has work, this one included.
    pub fn newest(&self) -> u64 {
        self.number - u64::from(self.slice.work.is_empty())
    }

    pub fn is_late(&self) -> bool {
        self.began.elapsed() > FILLING_TIME
    }

    pub fn has_room(&self) -> bool {
        self.slice.work.is_empty() || self.slice.weight < self.limit
    }

    pub fn add_batch(&mut self, batch: Batch) {
        if !batch.changes.is_empty() {
            self.slice.weight += batch.changes.weight();
            self.open.insert(Arc::as_ptr(&batch.shape).addr(), self.slice.work.len());
            self.slice.work.push(Work::Changes(batch));
        }
    }

    /// Adds to the newest batch of that shape and place, so that small transactions share one.
    pub fn add(
        &mut self,
        shape: &Arc<Shape>,
        place: &Arc<str>,
        changes: impl IntoIterator<Item = Change>,
    ) {
        let Slice { work, weight, .. } = &mut self.slice;
        match self.open.get(&Arc::as_ptr(shape).addr()).map(|&at| &mut work[at]) {
            Some(Work::Changes(batch)) if has_room(batch, place) => {
                let (changes, count) = (changes.into_iter(), batch.changes.len());
                // Many at once will likely be followed by more, and the batch is copied as it grows.
                if let many @ BULK.. = changes.size_hint().0
                    && count + many > batch.changes.capacity()
                {
                    batch
                        .changes
                        .reserve_exact((BATCH_CHANGES + many).min(4 * (count + many)) - count);
                }
                batch.changes.extend(changes.inspect(|it| *weight += it.weight()));
            }
            newest => {
                // A batch that follows a full one will likely fill too.
                let room = match newest {
                    Some(Work::Changes(full))
                        if full.changes.len() >= BATCH_CHANGES && !full.changes.are_bare() =>
                    {
                        full.changes.len()
                    }
                    _ => 0,
                };
                let (shape, place) = (shape.clone(), place.clone());
                let mut batch = Batch { shape, place, changes: Vec::with_capacity(room).into() };
                batch.changes.extend(changes);
                self.add_batch(batch);
            }
        }
    }

    /// The same for bare inserts, which stay so in a batch that has nothing else.
    pub fn add_inserts(&mut self, shape: &Arc<Shape>, place: &Arc<str>, inserts: Inserts) {
        let Slice { work, weight, .. } = &mut self.slice;
        match self.open.get(&Arc::as_ptr(shape).addr()).map(|&at| &mut work[at]) {
            Some(Work::Changes(batch)) if has_room(batch, place) => {
                *weight += inserts.weight();
                batch.changes.add_inserts(inserts);
            }
            _ => {
                let (shape, place) = (shape.clone(), place.clone());
                self.add_batch(Batch { shape, place, changes: inserts.into() });
            }
        }
    }
}

fn has_room(batch: &Batch, place: &str) -> bool {
    *batch.place == *place && batch.changes.len() < BATCH_CHANGES
}
