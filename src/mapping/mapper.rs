//! The map step: drops and filters changes, and pairs the rest with their projection.

use std::sync::Arc;

use foldhash::HashMap;

use super::{Filtered, Mapping, Projection};
use crate::model::{Batch, Reason, Refusal, Rejected, Shape};

/// Bounds the plans that a worker keeps; they are compiled again on demand.
pub const MAX_PLANS: usize = 20_000;

/// Changes that the mapping keeps. They are unedited, so that a letter can hold them.
#[derive(Clone, Debug)]
pub struct Mapped {
    batch: Batch,
    projection: Arc<Projection>,
    /// The positions of the changes that take their row out of the filter, rising.
    removals: Vec<usize>,
}

impl Mapped {
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    pub fn projection(&self) -> &Arc<Projection> {
        &self.projection
    }

    /// The batch, and for each change whether it removes its row, which has left the filter.
    pub fn into_batch(self) -> (Batch, impl Iterator<Item = bool>) {
        let (mut removals, count) =
            (self.removals.into_iter().peekable(), self.batch.changes.len());
        (self.batch, (0..count).map(move |index| removals.next_if_eq(&index).is_some()))
    }
}

/// Maps batches, compiling a projection once for each shape.
#[derive(Clone, Debug)]
pub struct Mapper {
    mapping: Arc<Mapping>,
    projections: HashMap<Arc<Shape>, Result<Arc<Projection>, Refusal>>,
}

impl Mapper {
    pub fn new(mapping: Arc<Mapping>) -> Self {
        Self { mapping, projections: HashMap::default() }
    }

    pub fn map(&mut self, batch: Batch) -> (Option<Mapped>, Vec<Rejected>) {
        let Batch { shape, place, mut changes } = batch;
        let reject = |change, refusal| Rejected::new(&shape, &place, change, refusal);
        let projection = match self.projection(&shape) {
            Ok(projection) => projection,
            Err(refusal) => {
                let rejected = changes.into_iter().map(|change| reject(change, refusal.clone()));
                return (None, rejected.collect());
            }
        };
        let (mut rejected, mut removals) = (Vec::new(), Vec::new());
        if projection.has_filter() {
            for change in std::mem::take(&mut changes) {
                match projection.judge(&change) {
                    Ok(Filtered::Keep) => changes.push(change),
                    Ok(Filtered::Remove) => {
                        removals.push(changes.len());
                        changes.push(change);
                    }
                    Ok(Filtered::Skip) => {
                        let message = format!("the filter of table `{}` drops it", shape.table);
                        rejected.push(reject(change, Refusal::new(Reason::Filtered, message)));
                    }
                    Err(refusal) => rejected.push(reject(change, refusal)),
                }
            }
        }
        let batch = Some(Batch { shape, place, changes }).filter(|it| !it.changes.is_empty());
        (batch.map(|batch| Mapped { batch, projection, removals }), rejected)
    }

    fn projection(&mut self, shape: &Arc<Shape>) -> Result<Arc<Projection>, Refusal> {
        if self.projections.len() >= MAX_PLANS {
            self.projections.clear();
        }
        let compile = || {
            self.mapping.project(shape)?.ok_or_else(|| {
                let message = format!("the mapping drops table `{}`", shape.table);
                Refusal::new(Reason::DroppedTable, message)
            })
        };
        self.projections.entry(shape.clone()).or_insert_with(compile).clone()
    }
}
