//! One worker's operators, for a checkpoint to reach between their turns.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use timely::scheduling::Activator;

use super::host::guarded;
use super::time::Time;
use super::{Operator, Run, Step};

pub(super) struct Seat {
    pub name: String,
    /// None if it could not be made.
    pub operator: Option<Box<dyn Operator>>,
    /// Until its state is restored it takes no turn, and so keeps its capabilities.
    pub is_waiting: bool,
    pub activator: Activator,
}

/// By their nodes. It outlives those that have finished, whose state is still to be saved.
#[derive(Clone, Default)]
pub struct Roster(Rc<RefCell<BTreeMap<usize, Rc<RefCell<Seat>>>>>);

impl Roster {
    pub(super) fn add(&self, node: usize, seat: Rc<RefCell<Seat>>) {
        self.0.borrow_mut().insert(node, seat);
    }

    /// An error ends the run in the operator's name.
    pub fn call(&self, run: &Run, node: usize, work: impl FnOnce(&mut dyn Operator) -> Step) {
        if let Some(seat) = self.0.borrow().get(&node)
            && let Seat { name, operator: Some(operator), .. } = &mut *seat.borrow_mut()
        {
            guarded(run, name, || work(&mut **operator));
        }
    }

    /// Starts every operator, each at its node's time.
    pub fn resume(&self, run: &Run, times: &[Time]) {
        for (&node, seat) in self.0.borrow().iter() {
            self.call(run, node, |operator| operator.resume(times[node]));
            let mut seat = seat.borrow_mut();
            seat.is_waiting = false;
            seat.activator.activate();
        }
    }
}
