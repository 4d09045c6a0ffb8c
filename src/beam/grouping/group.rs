//! Gathering all values of a key.

use super::Groupable;
use super::aggregate::per_window;
use super::combine::by_key;
use super::groupable::Windows;
use super::panes::per_pane;
use super::sessions::per_session;
use crate::beam::{Element, Key, Map, PCollection, PTransform, Pane, Portable, Window};

/// Gathers the values of each key, in no order. They must fit in memory.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements([('a', vec![1, 1]), ('b', vec![2])], |pipeline| {
///     pipeline.apply("pairs", Create::of([('a', 1), ('b', 2), ('a', 1)])).apply("group", GroupByKey)
/// });
/// ```
pub struct GroupByKey;

impl<I: Groupable<Element = (K, V)>, K: Key, V: Portable> PTransform<I> for GroupByKey {
    type Output = PCollection<I::InWindow<(K, Vec<V>)>>;

    fn expand(self, input: I) -> Self::Output {
        let (pairs, windows) = spell_out(input, |value| value);
        group(pairs, windows, |window, pane, key, values| I::wrap(window, pane, (key, values)))
    }
}

/// Gives each pair with its window.
pub(super) fn spell_out<I: Groupable<Element = (K, V)>, K: Key, V: Element, U: Element>(
    input: I,
    change: impl Fn(V) -> U + Send + Sync + 'static,
) -> (PCollection<(Window, K, U)>, Windows) {
    let (elements, windows) = input.into_parts();
    let spell = Map::new(move |element| {
        let (window, (key, value)) = I::unwrap(element);
        (window, key, change(value))
    });
    (spell.expand(elements), windows)
}

pub(super) fn group<K: Key, V: Portable, R: Element>(
    pairs: PCollection<(Window, K, V)>,
    Windows { merges, trigger, .. }: Windows,
    finish: impl Fn(Window, Pane, K, Vec<V>) -> R + Send + Sync + 'static,
) -> PCollection<R> {
    let (pairs, fold) = (by_key(pairs), "lists");
    if !merges && trigger.is_none() {
        return per_window(&pairs, fold, Vec::new, Vec::push, finish);
    }
    let alone = Map::new(|(window, key, value): (Window, K, V)| (window, key, vec![value]));
    let (lists, merge) = (alone.expand(pairs), |values: &mut Vec<V>, more| values.extend(more));
    match trigger {
        Some(trigger) => per_pane(&lists, fold, (trigger, merges), Vec::new, merge, finish),
        None => per_session(&lists, fold, merge, finish),
    }
}
