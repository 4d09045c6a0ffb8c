//! Folding values before and after the exchange.

use std::sync::Arc;

use super::aggregate::per_window;
use super::groupable::Windows;
use super::panes::per_pane;
use super::partial::fold_locally;
use super::sessions::per_session;
use super::{CombineFn, Groupable};
use crate::beam::checkpoint::short_name;
use crate::beam::transforms::hash_of;
use crate::beam::{
    Create, Element, Exchange, Flatten, Key, Map, PCollection, PTransform, Portable, Window,
};

/// Folds the values of each key.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements([('a', 4), ('b', 2)], |pipeline| {
///     let scores = pipeline.apply("scores", Create::of([('a', 1), ('b', 2), ('a', 3)]));
///     scores.apply("total", CombinePerKey::new(Sum))
/// });
/// ```
pub struct CombinePerKey<F>(F);

impl<F> CombinePerKey<F> {
    /// A transform that folds with `combine_fn`.
    pub fn new(combine_fn: F) -> Self {
        Self(combine_fn)
    }
}

impl<I: Groupable<Element = (K, V)>, K: Key, V: Element, F: CombineFn<V>> PTransform<I>
    for CombinePerKey<F>
{
    type Output = PCollection<I::InWindow<(K, F::Output)>>;

    fn expand(self, input: I) -> Self::Output {
        combine(input, self.0, None, |pair| pair, |key, result| (key, result))
    }
}

/// Folds all elements. An empty collection gives the fold of nothing; an empty window gives no result.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements([9], |pipeline| {
///     let numbers = pipeline.apply("numbers", Create::of([4, 9, 2]));
///     numbers.apply("largest", CombineGlobally::new(Fold::new(0, u32::max)))
/// });
/// ```
pub struct CombineGlobally<F>(F);

impl<F> CombineGlobally<F> {
    /// A transform that folds with `combine_fn`.
    pub fn new(combine_fn: F) -> Self {
        Self(combine_fn)
    }
}

impl<I: Groupable, F: CombineFn<I::Element>> PTransform<I> for CombineGlobally<F> {
    type Output = PCollection<I::InWindow<F::Output>>;

    fn expand(self, input: I) -> Self::Output {
        combine(input, self.0, Some(()), |element| ((), element), |(), result| result)
    }
}

/// In the global window, the key `always` has a result even without values.
pub(super) fn combine<I: Groupable, K: Key, V: 'static, F: CombineFn<V>, R: Element>(
    input: I,
    combine_fn: F,
    always: Option<K>,
    split: impl Fn(I::Element) -> (K, V) + Send + Sync + 'static,
    result: impl Fn(K, F::Output) -> R + Send + Sync + 'static,
) -> PCollection<I::InWindow<R>> {
    let (elements, Windows { is_global, merges, trigger }) = input.into_parts();
    let (combine_fn, fold) = (Arc::new(combine_fn), &short_name(std::any::type_name::<F>()));
    let [creates, adds, merging, extracts] = [(); 4].map(|()| combine_fn.clone());
    let create = move || creates.create();
    let add = move |folded: &mut _, value| adds.add(folded, value);
    let merge = move |folded: &mut _, other| merging.merge(folded, other);
    let finish = move |window, pane, key, folded| {
        I::wrap(window, pane, result(key, extracts.extract(folded)))
    };
    let split = move |element| {
        let (window, element) = I::unwrap(element);
        let (key, value) = split(element);
        (window, key, value)
    };

    if merges || trigger.is_some() {
        // A worker cannot keep part of a session or pane back: another might close the rest meanwhile.
        let empty = create.clone();
        let alone = Map::new(move |element| {
            let ((window, key, value), mut folded) = (split(element), create());
            add(&mut folded, value);
            (window, key, folded)
        });
        let parts = by_key(alone.expand(elements));
        return match trigger {
            Some(trigger) => per_pane(&parts, fold, (trigger, merges), empty, merge, finish),
            None => per_session(&parts, fold, merge, finish),
        };
    }
    let mut parts = fold_locally(&elements, split, create.clone(), add);
    if let Some(key) = always.filter(|_| is_global) {
        let nothing =
            Create::of([(Window::GLOBAL, key, create())]).expand(parts.pipeline().clone());
        parts = Flatten::of([parts, nothing]).expand(elements.pipeline().clone());
    }
    per_window(&by_key(parts), fold, create, merge, finish)
}

pub(super) fn by_key<K: Key, V: Portable>(
    input: PCollection<(Window, K, V)>,
) -> PCollection<(Window, K, V)> {
    Exchange::by(|(_, key, _): &(Window, K, V)| hash_of(key)).expand(input)
}
