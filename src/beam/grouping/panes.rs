//! Grouping in windows that have a trigger.
//!
//! Elements are taken in the order of the times at which their source emitted them, in turn with the
//! windows' ends. So which pane an element is in does not depend on how fast the workers are, unless
//! the trigger goes by the clock or cuts through the elements of one time.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::beam::checkpoint::{Changes, Entry, Saved, Tracked, decode};
use crate::beam::engine::time::{self, Frontier, Time, Trail, earliest};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::window::milliseconds;
use crate::beam::{Element, Firing, Key, PCollection, Pane, Portable, Timing, Trigger, Window};

/// Merges the accumulators of each key and window, one for each element, which must be on one worker.
pub fn per_pane<K: Key, A: Portable, R: Element>(
    input: &PCollection<(Window, K, A)>,
    fold: &str,
    (trigger, merges): (Trigger, bool),
    create: impl Fn() -> A + Send + Sync + 'static,
    merge: impl Fn(&mut A, A) + Send + Sync + 'static,
    finish: impl Fn(Window, Pane, K, A) -> R + Send + Sync + 'static,
) -> PCollection<R> {
    let (create, merge, finish) = (Box::new(create), Box::new(merge), Box::new(finish));
    let rules = Arc::new(Rules { trigger, merges, create, merge, finish });
    let paning = factory(move |worker| {
        Ok(Paning {
            rules: rules.clone(),
            keys: Tracked::new(worker.has_checkpoints()),
            arrivals: BTreeMap::new(),
            due: BTreeMap::new(),
            delayed: BTreeMap::new(),
            trail: Trail::default(),
        })
    });
    let is_delay = |firing| matches!(firing, Some(Firing::AfterDelay(_)));
    let saved = Saved::by_key::<K>(&format!("{fold} in panes")).of::<A>();
    let ticks = is_delay(trigger.early) || is_delay(Some(trigger.late));
    input.feed(paning).saves(saved).needs(|needs| needs.ticks = ticks).output(None)
}

type Merge<A> = dyn Fn(&mut A, A) + Send + Sync;
type Finish<K, A, R> = dyn Fn(Window, Pane, K, A) -> R + Send + Sync;

struct Rules<K, A, R> {
    trigger: Trigger,
    merges: bool,
    create: Box<dyn Fn() -> A + Send + Sync>,
    merge: Box<Merge<A>>,
    finish: Box<Finish<K, A, R>>,
}

/// One key's part of a window that has not expired.
#[derive(Serialize, Deserialize)]
struct Open<A> {
    folded: A,
    /// Elements that no pane has had.
    fresh: u64,
    panes: u64,
    is_past_end: bool,
    /// When a pane is due by the clock.
    deadline: Option<u64>,
}

impl<K: Key, A: Portable, R> Rules<K, A, R> {
    fn fire(
        &self,
        (key, window): (&K, Window),
        open: &mut Open<A>,
        timing: Timing,
        is_last: bool,
    ) -> R {
        let folded = if self.trigger.accumulates && !is_last {
            open.folded.clone()
        } else {
            std::mem::replace(&mut open.folded, (self.create)())
        };
        let pane = Pane { index: open.panes, timing, is_last };
        (open.panes, open.fresh, open.deadline) = (open.panes + 1, 0, None);
        (self.finish)(window, pane, key.clone(), folded)
    }
}

impl<A> Open<A> {
    fn timing(&self) -> Timing {
        if self.is_past_end { Timing::Late } else { Timing::Early }
    }
}

struct Paning<K, A, R> {
    rules: Arc<Rules<K, A, R>>,
    keys: Tracked<K, BTreeMap<Window, Open<A>>>,
    /// Elements that wait for earlier times to finish. There are none at a cut.
    arrivals: BTreeMap<Time, Vec<(Window, K, A)>>,
    /// When windows end or expire, and their deadlines. Some have merged or fired since.
    due: BTreeMap<Time, Vec<(K, Window)>>,
    delayed: BTreeMap<u64, Vec<(K, Window)>>,
    trail: Trail,
}

impl<K: Key, A: Portable, R: Element> Paning<K, A, R> {
    fn add(&mut self, time: Time, (own, key, folded): (Window, K, A)) -> Option<R> {
        let (rules, mut window) = (&self.rules, own);
        let windows = self.keys.get_or_insert(key.clone(), |_| BTreeMap::new());
        let mut parts = Vec::from_iter(windows.remove_entry(&own));
        while rules.merges
            && let Some((&other, _)) =
                windows.range(..Window { start: own.end, end: 0 }).next_back()
            && other.end > own.start
        {
            window =
                Window { start: window.start.min(other.start), end: window.end.max(other.end) };
            parts.extend(windows.remove_entry(&other));
        }
        let same = parts.pop_if(|(other, _)| *other == window).map(|(_, open)| open);
        let mut open = same.unwrap_or_else(|| {
            let is_past_end = window.closes() < time;
            let next = if is_past_end { rules.trigger.expires(window) } else { window.closes() };
            self.due.entry(next).or_default().push((key.clone(), window));
            Open { folded: (rules.create)(), fresh: 0, panes: 0, is_past_end, deadline: None }
        });
        let mut inherited = None;
        for (_, part) in parts.into_iter().rev() {
            (rules.merge)(&mut open.folded, part.folded);
            open.fresh += part.fresh;
            inherited = inherited.into_iter().chain(part.deadline).min();
        }
        (rules.merge)(&mut open.folded, folded);
        open.fresh += 1;

        let (mut result, timing) = (None, open.timing());
        match if open.is_past_end { Some(rules.trigger.late) } else { rules.trigger.early } {
            Some(Firing::AfterCount(count)) if open.fresh >= count => {
                result = Some(rules.fire((&key, window), &mut open, timing, false));
            }
            Some(Firing::AfterDelay(delay)) if open.deadline.is_none() => {
                let own = time::clock().saturating_add(milliseconds(delay));
                let deadline = *open.deadline.insert(inherited.unwrap_or(own));
                self.delayed.entry(deadline).or_default().push((key, window));
                self.trail.touch(time);
            }
            _ => {}
        }
        windows.insert(window, open);
        result
    }

    /// The watermark has passed `time`, at which the window ends or expires.
    fn close(&mut self, time: Time, (key, window): (K, Window)) -> Option<R> {
        let windows = self.keys.get_mut(&key)?;
        let (open, expires) = (windows.get_mut(&window)?, self.rules.trigger.expires(window));
        let timing = match std::mem::replace(&mut open.is_past_end, true) {
            false => Some(Timing::OnTime),
            true => (open.fresh > 0 && expires <= time).then_some(Timing::Late),
        };
        let result = timing.map(|it| self.rules.fire((&key, window), open, it, expires <= time));
        if expires > time {
            self.due.entry(expires).or_default().push((key, window));
        } else if windows.remove(&window).is_some() && windows.is_empty() {
            self.keys.remove(&key);
        }
        result
    }

    /// The clock has reached `deadline`, which a firing by delay had set.
    fn fire_delayed(&mut self, deadline: u64, (key, window): (K, Window)) -> Option<R> {
        let open = self.keys.get_mut(&key)?.get_mut(&window)?;
        let timing = open.timing();
        (open.deadline == Some(deadline))
            .then(|| self.rules.fire((&key, window), open, timing, false))
    }
}

impl<K: Key, A: Portable, R: Element> Operator for Paning<K, A, R> {
    fn receive(&mut self, _: usize, time: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        self.arrivals.entry(time).or_default().extend(bundle.into_vec::<(Window, K, A)>());
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        let frontier = inputs[0];
        if let Some(time) = self.trail.passed(frontier) {
            let now = time::clock();
            while let Some(first) = self.delayed.first_entry().filter(|it| *it.key() <= now) {
                let (deadline, windows) = first.remove_entry();
                out.elements(
                    time,
                    windows.into_iter().filter_map(|it| self.fire_delayed(deadline, it)),
                );
            }
        }
        loop {
            let due = self.due.keys().next().copied();
            let is_next = |time: Time| {
                due.is_none_or(|due| time <= due) && frontier.0.is_none_or(|now| time <= now)
            };
            if let Some(first) = self.arrivals.first_entry().filter(|it| is_next(*it.key())) {
                let (time, elements) = first.remove_entry();
                out.elements(time, elements.into_iter().filter_map(|it| self.add(time, it)));
            } else if due.is_some_and(|due| frontier.has_passed(due))
                && let Some((time, windows)) = self.due.pop_first()
            {
                out.elements(time, windows.into_iter().filter_map(|it| self.close(time, it)));
            } else {
                break;
            }
        }
        self.trail.follow(frontier, !self.delayed.is_empty());
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        let next = earliest(self.arrivals.keys().next().copied(), self.due.keys().next().copied());
        earliest(next, self.trail.hold())
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        let (key, windows): (K, BTreeMap<Window, Open<A>>) =
            (decode(entry.key)?, decode(entry.value)?);
        for (&window, open) in &windows {
            let next =
                if open.is_past_end { self.rules.trigger.expires(window) } else { window.closes() };
            self.due.entry(next).or_default().push((key.clone(), window));
            if let Some(deadline) = open.deadline {
                self.delayed.entry(deadline).or_default().push((key.clone(), window));
            }
        }
        self.keys.restore(key, windows);
        Ok(())
    }

    fn resume(&mut self, time: Time) -> Step {
        // The allowed lateness may have been cut since, and nothing may be emitted before `time`.
        let later = self.due.split_off(&time);
        let overdue = std::mem::replace(&mut self.due, later);
        overdue.into_values().for_each(|windows| self.due.entry(time).or_default().extend(windows));
        self.trail.touch(time);
        Ok(())
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        self.keys.save_whole(changes)
    }
}
