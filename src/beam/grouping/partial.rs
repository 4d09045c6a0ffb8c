//! Folding each worker's elements before the exchange, so that only accumulators travel.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use foldhash::HashMap;

use crate::beam::engine::time::{Frontier, Time, earliest};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::{Element, Key, PCollection, Window};

/// Folds, on each worker, the elements that `split` gives one window and key. The accumulators
/// leave when their window closes. With checkpoints they leave before any cut, and so are not saved.
pub fn fold_locally<E: Element, K: Key, V: 'static, A: Element>(
    input: &PCollection<E>,
    split: impl Fn(E) -> (Window, K, V) + Send + Sync + 'static,
    create: impl Fn() -> A + Send + Sync + 'static,
    add: impl Fn(&mut A, V) + Send + Sync + 'static,
) -> PCollection<(Window, K, A)> {
    let fill = Arc::new(move |elements: Vec<E>, windows: &mut Tables<K, A>| {
        let mut elements = elements.into_iter().map(&split);
        let mut next = elements.next();
        // Neighbours mostly share a window, so its table is looked up once for each run.
        while let Some((window, key, value)) = next {
            let table = windows.entry((window.closes(), window)).or_default();
            add(table.entry(key).or_insert_with(&create), value);
            next = loop {
                match elements.next() {
                    Some((same, key, value)) if same == window => {
                        add(table.entry(key).or_insert_with(&create), value)
                    }
                    other => break other,
                }
            };
        }
    });
    let folding = factory(move |worker| {
        let (windows, fill, is_eager) = (Tables::new(), fill.clone(), worker.has_checkpoints());
        Ok(Folding { windows, fill, is_eager, oldest: None, input: PhantomData })
    });
    input.feed(folding).output(None)
}

/// In the order in which the windows close.
type Tables<K, A> = BTreeMap<(Time, Window), HashMap<K, A>>;

struct Folding<E, K, A, Fill> {
    windows: Tables<K, A>,
    fill: Arc<Fill>,
    is_eager: bool,
    /// If it is eager, the time of the oldest element in the tables. They all leave at that time.
    oldest: Option<Time>,
    input: PhantomData<E>,
}

impl<E: Element, K: Key, A: Element, Fill> Operator for Folding<E, K, A, Fill>
where
    Fill: Fn(Vec<E>, &mut Tables<K, A>),
{
    fn receive(&mut self, _: usize, time: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        (self.fill)(bundle.into_vec(), &mut self.windows);
        self.oldest = earliest(self.oldest, self.is_eager.then_some(time));
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        while let Some(time) = self.hold().filter(|&time| inputs[0].has_passed(time))
            && let Some(((_, window), table)) = self.windows.pop_first()
        {
            out.elements(time, table.into_iter().map(|(key, folded)| (window, key, folded)));
        }
        self.oldest.take_if(|_| self.windows.is_empty());
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.oldest.or_else(|| self.windows.keys().next().map(|&(time, _)| time))
    }
}
