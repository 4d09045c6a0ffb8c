//! Grouping in windows that merge where they overlap.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::beam::checkpoint::{Changes, Entry, Saved, Tracked, decode};
use crate::beam::engine::time::{Frontier, Time};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::{Element, Key, PCollection, Pane, Portable, Window};

/// Merges the accumulators of each key's overlapping windows, which must be on one worker.
pub fn per_session<K: Key, A: Portable, R: Element>(
    input: &PCollection<(Window, K, A)>,
    fold: &str,
    merge: impl Fn(&mut A, A) + Send + Sync + 'static,
    finish: impl Fn(Window, Pane, K, A) -> R + Send + Sync + 'static,
) -> PCollection<R> {
    let steps = Arc::new((merge, finish));
    let merging = factory(move |worker| {
        let keys = Tracked::new(worker.has_checkpoints());
        Ok(Merging { keys, due: BTreeMap::new(), steps: steps.clone() })
    });
    let saved = Saved::by_key::<K>(&format!("{fold} in sessions")).of::<A>();
    input.feed(merging).saves(saved).output(None)
}

struct Merging<K, A, Merge, Finish> {
    keys: Tracked<K, Sessions<A>>,
    /// When to look at each key again: no later than its first session closes.
    due: BTreeMap<Time, Vec<K>>,
    steps: Arc<(Merge, Finish)>,
}

struct Sessions<A> {
    /// They do not overlap, so their ends rise with their starts.
    open: BTreeMap<Window, A>,
    due: Option<Time>,
}

impl<A> Sessions<A> {
    fn insert(&mut self, mut window: Window, mut folded: A, merge: impl Fn(&mut A, A)) {
        while let Some((&other, _)) =
            self.open.range(..Window { start: window.end, end: 0 }).next_back()
            && other.end > window.start
            && let Some(mut earlier) = self.open.remove(&other)
        {
            merge(&mut earlier, folded);
            folded = earlier;
            window =
                Window { start: window.start.min(other.start), end: window.end.max(other.end) };
        }
        // Only the empty window at the very end of time equals one that it does not overlap.
        match self.open.get_mut(&window) {
            Some(same) => merge(same, folded),
            None => drop(self.open.insert(window, folded)),
        }
    }

    /// Gives the time to look at it again, if that is earlier than was planned.
    fn reschedule(&mut self) -> Option<Time> {
        let closes = self.open.keys().next()?.closes();
        self.due.is_none_or(|due| closes < due).then(|| *self.due.insert(closes))
    }
}

impl<K: Key, A: Portable, R: Element, Merge, Finish> Operator for Merging<K, A, Merge, Finish>
where
    Merge: Fn(&mut A, A),
    Finish: Fn(Window, Pane, K, A) -> R,
{
    fn receive(&mut self, _: usize, _: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        for (window, key, folded) in bundle.into_vec::<(Window, K, A)>() {
            let sessions = self
                .keys
                .get_or_insert(key.clone(), |_| Sessions { open: BTreeMap::new(), due: None });
            sessions.insert(window, folded, &self.steps.0);
            if let Some(due) = sessions.reschedule() {
                self.due.entry(due).or_default().push(key);
            }
        }
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        while let Some(first) = self.due.first_entry()
            && inputs[0].has_passed(*first.key())
        {
            let (time, keys) = first.remove_entry();
            let mut closed = Vec::new();
            for key in keys {
                let Some(sessions) =
                    self.keys.get_mut(&key).filter(|sessions| sessions.due == Some(time))
                else {
                    continue;
                };
                while let Some(session) = sessions.open.first_entry()
                    && session.key().closes() <= time
                {
                    let (window, folded) = session.remove_entry();
                    closed.push(self.steps.1(window, Pane::ONLY, key.clone(), folded));
                }
                sessions.due = None;
                match sessions.reschedule() {
                    Some(due) => self.due.entry(due).or_default().push(key),
                    None => self.keys.remove(&key),
                }
            }
            out.elements(time, closed.into_iter());
        }
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.due.keys().next().copied()
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        let key: K = decode(entry.key)?;
        let mut sessions = Sessions { open: decode(entry.value)?, due: None };
        if let Some(due) = sessions.reschedule() {
            self.due.entry(due).or_default().push(key.clone());
        }
        self.keys.restore(key, sessions);
        Ok(())
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        self.keys.save(|key, sessions| match sessions {
            Some(sessions) => changes.put::<K, BTreeMap<Window, A>>(key, &sessions.open),
            None => changes.delete(key),
        })
    }
}
