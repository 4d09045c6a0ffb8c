//! Whole collections that every worker gets before its first element.

use std::sync::Arc;

use super::exchange::route;
use crate::beam::checkpoint::{Changes, Entry, Route, Saved, decode};
use crate::beam::engine::time::{Frontier, Time};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::Edge;
use crate::beam::{BoxError, PCollection, Portable, WorkerContext};

/// A collection, and how to hand it to an operator of type `O`.
pub struct SideInput<O> {
    broadcast: Box<dyn FnOnce() -> Edge + Send>,
    side: Arc<Side<O>>,
}

type Install<O> = dyn Fn(&mut O, Vec<Bundle>) + Send + Sync;
/// The number of a side input, and of one of its bundles.
type Place = (u64, u64);

/// What needs the type of a side input's elements.
pub struct Side<O> {
    install: Box<Install<O>>,
    save: fn(&mut Changes, Place, Bundle) -> Step,
    restore: fn(&[u8]) -> Result<Bundle, BoxError>,
    kind: String,
}

impl<O> SideInput<O> {
    pub fn new<S: Portable>(
        side: PCollection<S>,
        install: impl Fn(&mut O, Vec<S>) + Send + Sync + 'static,
    ) -> Self {
        let broadcast = move || {
            side.pipeline().recipe().lift_budgets(side.edge.stream);
            let everywhere = route(&side, |elements, post| {
                (0..post.peers).try_for_each(|worker| post.send(worker, elements.clone()))
            });
            everywhere.edge
        };
        let install = move |operator: &mut O, bundles: Vec<Bundle>| {
            install(operator, bundles.into_iter().flat_map(Bundle::into_vec).collect());
        };
        let side = Side {
            install: Box::new(install),
            save: |changes, place, bundle| changes.put(&place, &bundle.into_vec::<S>()),
            restore: |bytes| Ok(Bundle::of::<S>(decode(bytes)?)),
            kind: Saved::anywhere::<S>("a side input").kind,
        };
        Self { broadcast: Box::new(broadcast), side: Arc::new(side) }
    }

    pub fn connect(self) -> (Edge, Arc<Side<O>>) {
        ((self.broadcast)(), self.side)
    }
}

/// Checkpoints have the side inputs, since their sources do not give them again.
pub fn saved<O>(sides: &[Arc<Side<O>>]) -> Option<Saved> {
    let kind = Vec::from_iter(sides.iter().map(|side| side.kind.as_str())).join(" and ");
    (!sides.is_empty()).then_some(Saved { kind, route: |_| Ok(Route::Everywhere) })
}

/// Keeps its first input from `operator` until the others have ended.
pub struct AfterSides<O> {
    operator: O,
    /// Empty once they are installed.
    sides: Vec<(Arc<Side<O>>, Vec<Bundle>)>,
    waiting: Vec<(Time, Bundle)>,
    earliest: Option<Time>,
    /// On the one worker that saves them, the bundles that no checkpoint has.
    unsaved: Option<Changes>,
}

impl<O> AfterSides<O> {
    pub fn new(operator: O, sides: &[Arc<Side<O>>], worker: &WorkerContext) -> Self {
        let is_saved = worker.has_checkpoints() && !sides.is_empty();
        Self {
            operator,
            sides: sides.iter().map(|side| (side.clone(), Vec::new())).collect(),
            waiting: Vec::new(),
            // No cut is reached while a side input is on its way.
            earliest: is_saved.then_some(0),
            unsaved: (is_saved && worker.index() == 0).then(Changes::default),
        }
    }
}

impl<O: Operator> Operator for AfterSides<O> {
    fn receive(&mut self, input: usize, time: Time, bundle: Bundle, out: &mut Emitter) -> Step {
        match input {
            0 if self.sides.is_empty() => return self.operator.receive(0, time, bundle, out),
            0 => {
                self.earliest = Some(self.earliest.map_or(time, |earliest| earliest.min(time)));
                self.waiting.push((time, bundle));
            }
            _ => {
                let (side, bundles) = &mut self.sides[input - 1];
                if let Some(unsaved) = &mut self.unsaved {
                    (side.save)(unsaved, (input as u64 - 1, bundles.len() as u64), bundle.clone())?;
                }
                bundles.push(bundle);
            }
        }
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        if !inputs[1..].iter().all(|side| side.has_ended()) {
            return Ok(());
        }
        self.sides
            .drain(..)
            .for_each(|(side, bundles)| (side.install)(&mut self.operator, bundles));
        self.earliest = None;
        self.waiting
            .drain(..)
            .try_for_each(|(time, bundle)| self.operator.receive(0, time, bundle, out))
    }

    fn hold(&self) -> Option<Time> {
        self.earliest
    }

    fn finish(&mut self) -> Step {
        self.operator.finish()
    }

    fn restore(&mut self, entry: Entry<'_>) -> Step {
        let (input, _): Place = decode(entry.key)?;
        let (side, bundles) = self.sides.get_mut(input as usize).ok_or("no such side input")?;
        bundles.push((side.restore)(entry.value)?);
        Ok(())
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        changes.append(self.unsaved.take().unwrap_or_default());
        Ok(())
    }
}
