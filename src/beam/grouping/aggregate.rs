//! Grouping in windows that neither merge nor have a trigger: a table of accumulators for each.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use crate::beam::checkpoint::{Changes, Entry, Saved, Tracked, decode};
use crate::beam::engine::time::{Frontier, Time};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::{Element, Key, PCollection, Pane, Portable, Window};

/// Folds the values of each window and key, which must be on one worker. When the window closes it
/// emits what `finish` makes of each accumulator. Checkpoints know the fold by the name `fold`.
pub fn per_window<K: Key, V: Element, A: Portable, R: Element>(
    input: &PCollection<(Window, K, V)>,
    fold: &str,
    create: impl Fn() -> A + Send + Sync + 'static,
    add: impl Fn(&mut A, V) + Send + Sync + 'static,
    finish: impl Fn(Window, Pane, K, A) -> R + Send + Sync + 'static,
) -> PCollection<R> {
    let steps = Arc::new((create, add, finish));
    let tabulating = factory(move |worker| {
        Ok(Tabulating {
            windows: BTreeMap::new(),
            tracks: worker.has_checkpoints(),
            closed: Changes::default(),
            steps: steps.clone(),
            value: PhantomData,
        })
    });
    let saved = Saved::by_key::<K>(&format!("{fold} in windows")).of::<A>();
    input.feed(tabulating).saves(saved).output(None)
}

struct Tabulating<K, V, A, Steps> {
    /// In the order in which they close.
    windows: BTreeMap<(Time, Window), Tracked<K, A>>,
    tracks: bool,
    /// Deletes what checkpoints have of the windows that closed since the last one.
    closed: Changes,
    steps: Arc<Steps>,
    value: PhantomData<V>,
}

impl<K: Key, V: Element, A: Portable, R: Element, Create, Add, Finish> Operator
    for Tabulating<K, V, A, (Create, Add, Finish)>
where
    Create: Fn() -> A,
    Add: Fn(&mut A, V),
    Finish: Fn(Window, Pane, K, A) -> R,
{
    fn receive(&mut self, _: usize, _: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        let (create, add, _) = &*self.steps;
        let mut elements = bundle.into_vec::<(Window, K, V)>().into_iter().peekable();
        while let Some(&(window, ..)) = elements.peek() {
            let table = self.windows.entry((window.closes(), window));
            let table = table.or_insert_with(|| Tracked::new(self.tracks));
            while let Some((_, key, value)) = elements.next_if(|next| next.0 == window) {
                add(table.get_or_insert(key, |_| create()), value);
            }
        }
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        while let Some(first) = self.windows.first_entry()
            && inputs[0].has_passed(first.key().0)
        {
            let ((time, window), table) = first.remove_entry();
            if self.tracks {
                table.saved_keys().try_for_each(|key| self.closed.delete(&(key, window)))?;
            }
            let finish = |(key, folded)| self.steps.2(window, Pane::ONLY, key, folded);
            out.elements(time, table.into_entries().map(finish));
        }
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.windows.keys().next().map(|&(time, _)| time)
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        let (key, window): (K, Window) = decode(entry.key)?;
        let table = self.windows.entry((window.closes(), window));
        table.or_insert_with(|| Tracked::new(true)).restore(key, decode(entry.value)?);
        Ok(())
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        changes.append(std::mem::take(&mut self.closed));
        self.windows.iter_mut().try_for_each(|(&(_, window), table)| {
            // A table loses no key until it closes.
            table.save(|key, folded| {
                folded.map_or(Ok(()), |it| changes.put::<(K, Window), A>(&(key, window), it))
            })
        })
    }
}
