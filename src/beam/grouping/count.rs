//! Counting, and dropping duplicates.

use super::combine::combine;
use super::{Groupable, Sum};
use crate::beam::{Element, Key, PCollection, PTransform};

/// Counts. On a [`ChangingCollection`](crate::beam::ChangingCollection), the counts per element and
/// per key stay current.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements([('a', 2), ('b', 1)], |pipeline| {
///     pipeline.apply("letters", Create::of("aba".chars())).apply("count", Count::per_element())
/// });
/// ```
pub struct Count;

impl Count {
    /// How often each element occurs.
    pub fn per_element() -> CountPerElement {
        CountPerElement
    }

    /// How many pairs each key has.
    pub fn per_key() -> CountPerKey {
        CountPerKey
    }

    /// How many elements there are.
    pub fn globally() -> CountGlobally {
        CountGlobally
    }
}

/// Made by [`Count::per_element`].
#[non_exhaustive]
pub struct CountPerElement;

impl<I: Groupable<Element: Key>> PTransform<I> for CountPerElement {
    type Output = PCollection<I::InWindow<(I::Element, u64)>>;

    fn expand(self, input: I) -> Self::Output {
        combine(input, Sum, None, |element| (element, 1_u64), |element, count| (element, count))
    }
}

/// Made by [`Count::per_key`].
#[non_exhaustive]
pub struct CountPerKey;

impl<I: Groupable<Element = (K, V)>, K: Key, V: Element> PTransform<I> for CountPerKey {
    type Output = PCollection<I::InWindow<(K, u64)>>;

    fn expand(self, input: I) -> Self::Output {
        combine(input, Sum, None, |(key, _)| (key, 1_u64), |key, count| (key, count))
    }
}

/// Made by [`Count::globally`].
#[non_exhaustive]
pub struct CountGlobally;

impl<I: Groupable> PTransform<I> for CountGlobally {
    type Output = PCollection<I::InWindow<u64>>;

    fn expand(self, input: I) -> Self::Output {
        combine(input, Sum, Some(()), |_| ((), 1_u64), |(), count| count)
    }
}

/// Keeps one of each element.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements(['a', 'b'], |pipeline| {
///     pipeline.apply("letters", Create::of("aba".chars())).apply("distinct", Distinct)
/// });
/// ```
pub struct Distinct;

impl<I: Groupable<Element: Key>> PTransform<I> for Distinct {
    type Output = PCollection<I::InWindow<I::Element>>;

    fn expand(self, input: I) -> Self::Output {
        combine(input, Sum, None, |element| (element, 0_u8), |element, _| element)
    }
}
