//! Joins, reductions and counts that stay current. Each keeps its input in memory, less what cancels.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bincode::deserialize;

use super::ChangingCollection;
use super::differential::{decode, encode, join, reduce};
use super::replay::{only_new, remember};
use crate::beam::checkpoint::SavedType;
use crate::beam::error::from_panic;
use crate::beam::{
    BoxError, CountPerElement, CountPerKey, Distinct, Element, FlatMap, Map, PTransform, Portable,
};

/// Pairs the values that share a key in two changing collections: an inner join.
///
/// ```
/// # use spanferry::beam::*;
/// let joined = |time, diff| Update { time, value: (1, ('a', true)), diff };
/// TestPipeline::assert_elements([joined(0, 1), joined(5, -1)], |pipeline| {
///     let names = pipeline.apply("names", Create::of([((1, 'a'), 1)])).apply("left", Accumulate);
///     let flags = TestStream::new().emit([((1, true), 1)]).advance_to(5).emit([((1, true), -1)]);
///     let flags = pipeline.apply("flags", flags).apply("right", Accumulate);
///     names.apply("join", Join::with(flags)).apply("updates", Updates)
/// });
/// ```
pub struct Join<K, B>(ChangingCollection<(K, B)>);

impl<K, B> Join<K, B> {
    /// A transform that joins its input with `right`.
    pub fn with(right: ChangingCollection<(K, B)>) -> Self {
        Self(right)
    }
}

impl<K: Portable, A: Portable, B: Portable> PTransform<ChangingCollection<(K, A)>> for Join<K, B> {
    type Output = ChangingCollection<(K, (A, B))>;

    fn expand(self, left: ChangingCollection<(K, A)>) -> Self::Output {
        let left = remember::<K, A>(&encode(&left.updates, |pair| pair), None);
        let right = remember::<K, B>(&encode(&self.0.updates, |pair| pair), None);
        let rows = only_new(&join(&left, &right));
        let updates =
            decode(&rows, |key, both, _, diff| Ok(((deserialize(key)?, deserialize(both)?), diff)));
        ChangingCollection { updates }
    }
}

/// Keeps one result for each key that has values. It is worked out again, from all of the key's
/// values, at each time at which they change.
///
/// ```
/// # use spanferry::beam::*;
/// let total = |time, sum, diff| Update { time, value: ('a', sum), diff };
/// TestPipeline::assert_elements([total(0, 7, 1), total(1, 7, -1), total(1, 3, 1)], |pipeline| {
///     let orders = TestStream::new().emit([(('a', 3), 1), (('a', 4), 1)]).advance_to(1).emit([(('a', 4), -1)]);
///     let sum = |_: &char, amounts: &[(i64, i64)]| amounts.iter().map(|(amount, n)| amount * n).sum::<i64>();
///     let orders = pipeline.apply("changes", orders).apply("orders", Accumulate);
///     orders.apply("sum", Reduce::new(sum)).apply("updates", Updates)
/// });
/// ```
pub struct Reduce<F>(F);

impl<F> Reduce<F> {
    /// A transform that calls `reduce` with a key and its distinct values, each with its number.
    /// That is never 0, and negative only if more were retracted than inserted.
    pub fn new<K, V, R>(reduce: F) -> Self
    where
        F: Fn(&K, &[(V, i64)]) -> R,
    {
        Self(reduce)
    }
}

impl<K: Portable, V: Portable, R: Portable, F> PTransform<ChangingCollection<(K, V)>> for Reduce<F>
where
    F: Fn(&K, &[(V, i64)]) -> R + Send + Sync + 'static,
{
    type Output = ChangingCollection<(K, R)>;

    fn expand(self, input: ChangingCollection<(K, V)>) -> Self::Output {
        let attempt = move |key: &[u8], values: &[(&Vec<u8>, i64)]| -> Result<Vec<u8>, BoxError> {
            let values = values.iter().map(|(value, number)| Ok((deserialize(value)?, *number)));
            let result = self.0(&deserialize(key)?, &values.collect::<bincode::Result<Vec<_>>>()?);
            Ok(bincode::serialize(&Ok::<R, String>(result))?)
        };
        // A failure travels as a row, and so ends the run before its time finishes.
        let reducer = move |key: &[u8], values: &[(&Vec<u8>, i64)]| {
            catch_unwind(AssertUnwindSafe(|| attempt(key, values)))
                .unwrap_or_else(|panic| Err(from_panic(panic)))
                .or_else(|error| bincode::serialize(&Err::<(), String>(error.to_string())))
                .unwrap_or_default()
        };
        let rows =
            remember::<K, V>(&encode(&input.updates, |pair| pair), Some(SavedType::of::<R>()));
        let rows = only_new(&reduce(&rows, Arc::new(reducer)));
        let updates = decode(&rows, |key, result, _, diff| {
            Ok(((deserialize(key)?, deserialize::<Result<R, String>>(result)??), diff))
        });
        ChangingCollection { updates }
    }
}

/// Gives each element whose insertions and retractions do not cancel, with their sum.
impl<T: Portable> PTransform<ChangingCollection<T>> for CountPerElement {
    type Output = ChangingCollection<(T, i64)>;

    fn expand(self, input: ChangingCollection<T>) -> Self::Output {
        let keys = Map::new(|element: T| (element, ())).expand(input);
        Reduce::new(|_: &T, only: &[((), i64)]| only[0].1).expand(keys)
    }
}

impl<K: Portable, V: Element> PTransform<ChangingCollection<(K, V)>> for CountPerKey {
    type Output = ChangingCollection<(K, i64)>;

    fn expand(self, input: ChangingCollection<(K, V)>) -> Self::Output {
        CountPerElement.expand(Map::new(|(key, _): (K, V)| key).expand(input))
    }
}

/// Keeps one of each element whose number is positive.
impl<T: Portable> PTransform<ChangingCollection<T>> for Distinct {
    type Output = ChangingCollection<T>;

    fn expand(self, input: ChangingCollection<T>) -> Self::Output {
        let keys = Map::new(|element: T| (element, ())).expand(input);
        let presence = Reduce::new(|_: &T, only: &[((), i64)]| only[0].1 > 0).expand(keys);
        FlatMap::new(|(element, is_present): (T, bool)| is_present.then_some(element))
            .expand(presence)
    }
}
