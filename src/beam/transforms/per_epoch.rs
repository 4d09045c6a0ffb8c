//! Gathering the elements of each time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::beam::engine::time::{self, Frontier, Time};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::{Ports, factory};
use crate::beam::{Element, PCollection, PTransform};

/// One worker's elements of one time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch<T> {
    /// The time at which their source emitted them.
    pub time: u64,
    /// Never empty.
    pub elements: Vec<T>,
}

/// Gives each worker its elements of a time at once, in rising order of time, when all workers
/// have passed that time upstream. A worker that has no element of a time gets nothing for it.
///
/// ```
/// # use spanferry::beam::*;
/// let expected = [Epoch { time: 0, elements: vec!['a', 'b'] }, Epoch { time: 5, elements: vec!['c'] }];
/// TestPipeline::assert_elements(expected, |pipeline| {
///     let letters = TestStream::new().emit(['a', 'b']).advance_to(5).emit(['c']);
///     pipeline.apply("letters", letters).apply("gather", PerEpoch)
/// });
/// ```
pub struct PerEpoch;

impl<T: Element> PTransform<PCollection<T>> for PerEpoch {
    type Output = PCollection<Epoch<T>>;

    fn expand(self, input: PCollection<T>) -> Self::Output {
        InBatches::of(1, |_| 0).gather(&input).needs(|needs| needs.whole_times = true).output(None)
    }
}

/// Gathers a worker's elements of one time, for I/O that is cheaper in bulk. A batch leaves when it
/// has reached a weight, or when its time is complete. With checkpoints it also leaves at each step
/// that its source takes within a time: for a checkpoint, a quarter of the budget, or the clock.
///
/// ```
/// # use spanferry::beam::*;
/// let batch = |elements| Epoch { time: 0, elements };
/// TestPipeline::assert_elements([batch(vec!["ab", "cd"]), batch(vec!["e"])], |pipeline| {
///     let texts = pipeline.apply("texts", Create::of(["ab", "cd", "e"]));
///     texts.apply("batch", InBatches::of(4, |text: &&str| text.len()))
/// });
/// ```
pub struct InBatches<T> {
    limit: usize,
    weigh: fn(&T) -> usize,
}

impl<T> InBatches<T> {
    /// A transform whose batches leave once their elements weigh `limit` or more.
    pub fn of(limit: usize, weigh: fn(&T) -> usize) -> Self {
        Self { limit, weigh }
    }
}

impl<T: Element> InBatches<T> {
    fn gather(self, input: &PCollection<T>) -> Ports {
        let Self { limit, weigh } = self;
        input.feed(factory(move |worker| {
            Ok(Batching {
                limit,
                weigh,
                by_step: worker.cuts_within_times(),
                open: BTreeMap::new(),
            })
        }))
    }
}

impl<T: Element> PTransform<PCollection<T>> for InBatches<T> {
    type Output = PCollection<Epoch<T>>;

    fn expand(self, input: PCollection<T>) -> Self::Output {
        self.gather(&input).output(None)
    }
}

struct Batching<T> {
    limit: usize,
    weigh: fn(&T) -> usize,
    /// A batch cannot be saved, so it leaves with its step if a cut may follow that.
    by_step: bool,
    /// The weight and the elements of each batch, by the time at which it leaves.
    open: BTreeMap<Time, (usize, Vec<T>)>,
}

impl<T: Element> Operator for Batching<T> {
    fn receive(&mut self, _: usize, step: Time, bundle: Bundle, out: &mut Emitter) -> Step {
        let time = time::public(step);
        let leaves = if self.by_step { time::last_part(step) } else { time::last_step(time) };
        let (weight, batch) = self.open.entry(leaves).or_default();
        for element in bundle.into_vec() {
            *weight = weight.saturating_add((self.weigh)(&element));
            batch.push(element);
            if *weight >= self.limit {
                *weight = 0;
                out.bundle(
                    0,
                    step,
                    Bundle::of(vec![Epoch { time, elements: std::mem::take(batch) }]),
                );
            }
        }
        if batch.is_empty() {
            self.open.remove(&leaves);
        }
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        while let Some(first) = self.open.first_entry()
            && inputs[0].has_passed(*first.key())
        {
            let (leaves, (_, elements)) = first.remove_entry();
            out.bundle(0, leaves, Bundle::of(vec![Epoch { time: time::public(leaves), elements }]));
        }
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.open.keys().next().copied()
    }
}
