//! Holding elements back until a checkpoint has them: a write-ahead log.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::{Changes, Entry, Saved, decode};
use crate::beam::engine::time::{Frontier, Time, Trail};
use crate::beam::engine::{BUNDLE_ELEMENTS, Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::{PCollection, PTransform, Portable, lock};

/// Passes an element on only once a checkpoint has it, and again after a restart unless a later
/// checkpoint has seen it through. Without checkpoints it passes everything on at once.
///
/// Put it before a side effect that a replay could not undo: after a restart, input may be divided
/// into times differently, and an element of the lost run may never be made again. An element leaves
/// at a later time than it came, when its source next moves on. What the end of the input brings
/// about, such as the results of open windows, is not held back.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements([1, 2], |pipeline| {
///     pipeline.apply("orders", Create::of([1, 2])).apply("durable", AfterCheckpoint)
/// });
/// ```
pub struct AfterCheckpoint;

impl<T: Portable> PTransform<PCollection<T>> for AfterCheckpoint {
    type Output = PCollection<T>;

    fn expand(self, input: PCollection<T>) -> PCollection<T> {
        Carried::default().expand(input)
    }
}

/// An [`AfterCheckpoint`] that also saves what a later step holds in memory, and gives that out
/// again after a restart. Clones share it.
#[derive(Clone)]
pub struct Carried<T>(Arc<Mutex<Notes<T>>>);

struct Notes<T> {
    /// Tells this process's ids from those of others, and of earlier runs.
    nonce: u64,
    is_kept: bool,
    changed: HashMap<u64, Option<T>>,
}

impl<T> Default for Carried<T> {
    fn default() -> Self {
        let notes = Notes { nonce: fastrand::u64(..), is_kept: false, changed: HashMap::default() };
        Self(Arc::new(Mutex::new(notes)))
    }
}

impl<T> Carried<T> {
    /// Whether the run has checkpoints. If not, there is no need to call `set`.
    pub fn is_kept(&self) -> bool {
        lock(&self.0).is_kept
    }

    /// Notes what the later step holds under `id`, or that it has let go of that.
    pub fn set(&self, id: u64, element: Option<T>) {
        lock(&self.0).changed.insert(id, element);
    }
}

impl<T: Portable> PTransform<PCollection<T>> for Carried<T> {
    type Output = PCollection<T>;

    fn expand(self, input: PCollection<T>) -> PCollection<T> {
        let deferring = factory(move |worker| {
            lock(&self.0).is_kept = worker.has_checkpoints();
            Ok(Deferring {
                carried: worker.has_checkpoints().then(|| self.clone()),
                fresh: Vec::new(),
                saved: Vec::new(),
                durable: Vec::new(),
                passed_on: Vec::new(),
                trail: Trail::default(),
            })
        });
        let saved = Saved::anywhere("deferred elements").of::<T>();
        input.feed(deferring).saves(saved).needs(|needs| needs.defers = true).output(None)
    }
}

type Id = (u64, u64);

struct Deferring<T> {
    /// None without checkpoints.
    carried: Option<Carried<T>>,
    fresh: Vec<T>,
    saved: Vec<(Id, Vec<T>)>,
    durable: Vec<(Id, Vec<T>)>,
    passed_on: Vec<Id>,
    trail: Trail,
}

impl<T: Portable> Operator for Deferring<T> {
    fn receive(&mut self, _: usize, time: Time, bundle: Bundle, out: &mut Emitter) -> Step {
        if self.carried.is_some() {
            self.fresh.extend(bundle.into_vec());
            self.trail.touch(time);
        } else {
            out.bundle(0, time, bundle);
        }
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        if let Some(time) = self.trail.passed(inputs[0]) {
            if inputs[0].has_ended() {
                self.committed()?;
            }
            for (id, elements) in self.durable.drain(..) {
                self.passed_on.push(id);
                out.bundle(0, time, Bundle::of(elements));
            }
            if inputs[0].has_ended() {
                out.elements(time, self.fresh.drain(..));
            }
        }
        let is_empty = self.fresh.is_empty() && self.saved.is_empty() && self.durable.is_empty();
        self.trail.follow(inputs[0], !is_empty);
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.trail.hold()
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        self.passed_on.drain(..).try_for_each(|id| changes.delete(&id))?;
        let mut fresh = std::mem::take(&mut self.fresh).into_iter();
        while fresh.len() > 0 {
            let id = (fastrand::u64(..), fastrand::u64(..));
            let elements = Vec::from_iter(fresh.by_ref().take(BUNDLE_ELEMENTS));
            changes.put::<Id, Vec<T>>(&id, &elements)?;
            self.saved.push((id, elements));
        }
        // Nothing moves during a cut, so any worker may save the notes of its whole process.
        let Some(mut notes) = self.carried.as_ref().map(|it| lock(&it.0)) else { return Ok(()) };
        let nonce = notes.nonce;
        notes.changed.drain().try_for_each(|(id, element)| match element {
            Some(element) => changes.put::<Id, Vec<T>>(&(nonce, id), &vec![element]),
            None => changes.delete(&(nonce, id)),
        })
    }

    fn committed(&mut self) -> Step {
        self.durable.append(&mut self.saved);
        Ok(())
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        self.durable.push((decode(entry.key)?, decode(entry.value)?));
        Ok(())
    }

    fn resume(&mut self, time: Time) -> Step {
        self.trail.touch(time);
        Ok(())
    }
}
