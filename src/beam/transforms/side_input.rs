//! Whole collections that every worker gets before its first element.

use std::sync::Arc;

use super::exchange::route;
use crate::beam::engine::time::{Frontier, Time};
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::Edge;
use crate::beam::{PCollection, Portable};

type Install<O> = dyn Fn(&mut O, Vec<Bundle>) + Send + Sync;

/// A collection, and how to hand it to an operator of type `O`.
pub struct SideInput<O> {
    broadcast: Box<dyn FnOnce() -> Edge + Send>,
    install: Arc<Install<O>>,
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
        Self { broadcast: Box::new(broadcast), install: Arc::new(install) }
    }

    pub fn connect(self) -> (Edge, Arc<Install<O>>) {
        ((self.broadcast)(), self.install)
    }
}

/// Keeps its first input from `operator` until the others have ended.
pub struct AfterSides<O> {
    operator: O,
    /// Empty once they are installed.
    sides: Vec<(Arc<Install<O>>, Vec<Bundle>)>,
    waiting: Vec<(Time, Bundle)>,
    earliest: Option<Time>,
}

impl<O> AfterSides<O> {
    pub fn new(operator: O, installs: &[Arc<Install<O>>]) -> Self {
        let sides = installs.iter().map(|install| (install.clone(), Vec::new())).collect();
        Self { operator, sides, waiting: Vec::new(), earliest: None }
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
            _ => self.sides[input - 1].1.push(bundle),
        }
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], out: &mut Emitter) -> Step {
        if !inputs[1..].iter().all(|side| side.has_ended()) {
            return Ok(());
        }
        self.sides.drain(..).for_each(|(install, bundles)| install(&mut self.operator, bundles));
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
}
