//! The operator of a [`StatefulDoFn`]: each key's context, and an agenda of elements and timers.
//!
//! A checkpoint has one entry for each key's context, and one for each element that waits for the
//! watermark. The agenda's timers are made again from the contexts.

use std::collections::{BTreeMap, BTreeSet};

use serde_bytes::ByteBuf;

use super::{KeyContext, Pair, StatefulDoFn};
use crate::beam::checkpoint::{Changes, Entry, SavedType, Tracked, decode};
use crate::beam::engine::time::{self, Frontier, Time, Trail, earliest};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::output::flush;
use crate::beam::{BoxError, Timestamped};

/// How a key's state becomes bytes, and back.
pub struct Codec<S> {
    pub write: fn(&S) -> Result<Vec<u8>, BoxError>,
    pub read: fn(&[u8]) -> Result<S, BoxError>,
    pub saved: SavedType,
}

impl<S> Clone for Codec<S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for Codec<S> {}

/// After its key, an entry's name has nothing for a context, and for an element its time and number.
type Waiting = Option<(u64, u64)>;
type SavedContext = (Option<ByteBuf>, BTreeSet<u64>, BTreeSet<u64>);

pub struct Remembering<F: StatefulDoFn> {
    do_fn: F,
    outputs: F::Outputs,
    /// None without checkpoints.
    codec: Option<Codec<F::State>>,
    keys: Tracked<F::Key, KeyContext<F::Key, F::State>>,
    agenda: BTreeMap<u64, Due<F>>,
    /// The keys that have, or had, a processing-time timer at each time of the clock.
    processing_timers: BTreeMap<u64, Vec<F::Key>>,
    trail: Trail,
    /// The times that have elements which no checkpoint has.
    unsaved: BTreeSet<u64>,
    /// Deletes the saved elements that were processed since the last checkpoint.
    processed: Changes,
    next_number: u64,
}

struct Due<F: StatefulDoFn> {
    /// The saved ones are first.
    elements: Vec<Pair<F>>,
    /// Those of the saved elements.
    numbers: Vec<u64>,
    timers: Vec<(u64, F::Key)>,
}

impl<F: StatefulDoFn> Default for Due<F> {
    fn default() -> Self {
        Self { elements: Vec::new(), numbers: Vec::new(), timers: Vec::new() }
    }
}

enum Event<V> {
    Element(Timestamped<V>),
    Timer(u64),
    ProcessingTimer(u64),
}

impl<F: StatefulDoFn> Remembering<F> {
    pub fn new(do_fn: F, codec: Option<Codec<F::State>>) -> Self {
        Self {
            do_fn,
            outputs: Default::default(),
            codec,
            keys: Tracked::new(codec.is_some()),
            agenda: BTreeMap::new(),
            processing_timers: BTreeMap::new(),
            trail: Trail::default(),
            unsaved: BTreeSet::new(),
            processed: Changes::default(),
            next_number: 0,
        }
    }

    fn handle(&mut self, at: Time, key: F::Key, event: Event<F::Value>) -> Step {
        let context = self.keys.get_or_insert(key, |key| KeyContext::new(key.clone()));
        let (do_fn, out) = (&mut self.do_fn, &mut self.outputs);
        match event {
            Event::Element(element) => do_fn.process(element, context, out)?,
            Event::Timer(time) if context.timers.remove(&time) => {
                do_fn.on_timer(time, context, out)?
            }
            Event::ProcessingTimer(time) if context.processing_timers.remove(&time) => {
                do_fn.on_processing_timer(time, context, out)?;
            }
            Event::Timer(_) | Event::ProcessingTimer(_) => {}
        }
        for time in context.new_timers.drain(..) {
            let due = self.agenda.entry(time.max(time::public(at))).or_default();
            due.timers.push((time, context.key.clone()));
        }
        for time in context.new_processing_timers.drain(..) {
            self.processing_timers.entry(time).or_default().push(context.key.clone());
            self.trail.touch(at);
        }
        if context.state.is_none()
            && context.timers.is_empty()
            && context.processing_timers.is_empty()
        {
            let key = context.key.clone();
            self.keys.remove(&key);
        }
        Ok(())
    }

    /// Handles what the watermark has passed.
    fn follow_agenda(&mut self, frontier: Frontier, out: &mut Emitter) -> Step {
        while let Some(first) = self.agenda.first_entry()
            && frontier.has_passed(time::last_step(*first.key()))
        {
            let (now, Due { mut elements, numbers, mut timers }) = first.remove_entry();
            self.unsaved.remove(&now);
            for (element, number) in elements.iter().zip(numbers) {
                self.processed.delete(&(&element.value.0, Some((now, number))))?;
            }
            let at = time::last_step(now);
            elements.sort_by_key(|element| element.timestamp);
            for Timestamped { timestamp, value: (key, value) } in elements {
                self.handle(at, key, Event::Element(Timestamped::new(timestamp, value)))?;
            }
            timers.sort_by_key(|&(time, _)| time);
            timers
                .into_iter()
                .try_for_each(|(time, key)| self.handle(at, key, Event::Timer(time)))?;
            flush(&mut self.outputs, at, out);
        }
        Ok(())
    }

    /// Fires the processing-time timers up to `clock`, but none that they set.
    fn fire_processing_timers(&mut self, at: Time, clock: u64, out: &mut Emitter) -> Step {
        let later = clock
            .checked_add(1)
            .map(|it| self.processing_timers.split_off(&it))
            .unwrap_or_default();
        for (time, keys) in std::mem::replace(&mut self.processing_timers, later) {
            keys.into_iter()
                .try_for_each(|key| self.handle(at, key, Event::ProcessingTimer(time)))?;
        }
        flush(&mut self.outputs, at, out);
        Ok(())
    }
}

impl<F: StatefulDoFn> Operator for Remembering<F> {
    fn receive(&mut self, _: usize, arrival: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        for element in bundle.into_vec::<Pair<F>>() {
            let time = element.timestamp.max(time::public(arrival));
            let due = self.agenda.entry(time).or_default();
            if self.codec.is_some() && due.elements.len() == due.numbers.len() {
                self.unsaved.insert(time);
            }
            due.elements.push(element);
        }
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        let frontier = inputs[0];
        if let Some(at) = self.trail.passed(frontier).filter(|_| !frontier.has_ended()) {
            self.fire_processing_timers(at, time::clock(), out)?;
        }
        self.follow_agenda(frontier, out)?;
        if frontier.has_ended() && self.trail.hold().is_some() {
            self.fire_processing_timers(time::END, u64::MAX, out)?;
            self.follow_agenda(frontier, out)?;
        }
        self.trail.follow(frontier, !self.processing_timers.is_empty());
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        earliest(self.agenda.keys().next().copied().map(time::last_step), self.trail.hold())
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        let (key, waiting): (F::Key, Waiting) = decode(entry.key)?;
        if let Some((time, number)) = waiting {
            let (timestamp, value) = decode(entry.value)?;
            let due = self.agenda.entry(time).or_default();
            due.elements.push(Timestamped::new(timestamp, (key, value)));
            due.numbers.push(number);
            self.next_number = self.next_number.max(number.saturating_add(1));
            return Ok(());
        }
        let (state, timers, processing_timers): SavedContext = decode(entry.value)?;
        let state = state.zip(self.codec).map(|(bytes, it)| (it.read)(&bytes)).transpose()?;
        for &time in &timers {
            self.agenda.entry(time).or_default().timers.push((time, key.clone()));
        }
        processing_timers
            .iter()
            .for_each(|&time| self.processing_timers.entry(time).or_default().push(key.clone()));
        self.keys.restore(
            key.clone(),
            KeyContext { state, timers, processing_timers, ..KeyContext::new(key) },
        );
        Ok(())
    }

    fn resume(&mut self, time: Time) -> Step {
        // A timer may have been set for a time that had passed already.
        let later = self.agenda.split_off(&time::public(time));
        for overdue in std::mem::replace(&mut self.agenda, later).into_values() {
            let due = self.agenda.entry(time::public(time)).or_default();
            due.timers.extend(overdue.timers);
            if !overdue.elements.is_empty() {
                return Err(
                    "its elements are behind the time of the sources that now feed it".into()
                );
            }
        }
        // Elements of one timestamp keep the order in which they came.
        for Due { elements, numbers, .. } in self.agenda.values_mut() {
            let mut both = Vec::from_iter(numbers.drain(..).zip(elements.drain(..)));
            both.sort_by_key(|&(number, _)| number);
            (*numbers, *elements) = both.into_iter().unzip();
        }
        self.trail.touch(time);
        Ok(())
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        let Some(Codec { write, .. }) = self.codec else { return Ok(()) };
        changes.append(std::mem::take(&mut self.processed));
        for time in std::mem::take(&mut self.unsaved) {
            let Some(Due { elements, numbers, .. }) = self.agenda.get_mut(&time) else { continue };
            for Timestamped { timestamp, value: (key, value) } in &elements[numbers.len()..] {
                let name = (key, Some((time, self.next_number)));
                changes.put::<(F::Key, Waiting), (u64, F::Value)>(&name, &(timestamp, value))?;
                numbers.push(self.next_number);
                self.next_number += 1;
            }
        }
        self.keys.save(|key, context| {
            let name = (key, Waiting::None);
            let Some(context) = context else { return changes.delete(&name) };
            let state = context.state.as_ref().map(write).transpose()?.map(ByteBuf::from);
            let saved = (state, &context.timers, &context.processing_timers);
            changes.put::<(F::Key, Waiting), SavedContext>(&name, &saved)
        })
    }
}
