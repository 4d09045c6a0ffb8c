//! What the coordinator sends into the dataflow, and what comes back.

use serde::{Deserialize, Serialize};

use crate::beam::{self, BoxError, DoFn, WorkerContext};
use crate::dead_letter::{Letter, Owner, Tally};
use crate::run::filing::Filed;
use crate::run::read::{Assignment, Task};
use crate::sink::guarded::outcome::Success;
use crate::sink::guarded::record::Fence;
use crate::sink::guarded::repair::{Repaired, Signal};
use crate::source::{Lapse, Work};

#[derive(Clone, Debug)]
pub enum Input {
    /// Comes before any epoch.
    Owner(Owner, Option<Fence>),
    Assignment(Assignment),
    /// Letters to file as they are.
    Letters(Vec<Letter>),
    /// Each epoch has one.
    Signal(Signal),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// Each epoch has one, so that none goes unreported.
    Begun,
    Note(Vec<u8>),
    /// With the process that did it.
    Read(usize, Tally),
    Success(usize, Success),
    Repaired(Repaired),
    Filed(Filed),
    /// The epoch counts for nothing, and its slice is to be read again.
    Returned(Lapse),
}

beam::outputs! {
    pub struct RouteOutputs => Routes {
        owners: (u64, Owner, Option<Fence>),
        assignments: Assignment,
        /// Those for a certain worker.
        addressed: (usize, Assignment),
        letters: Letter,
        signals: Signal,
        begun: (),
    }
}

#[derive(Clone, Default)]
pub struct Route {
    workers: u64,
}

impl DoFn for Route {
    type Input = Input;
    type Outputs = RouteOutputs;

    fn setup(&mut self, worker: &WorkerContext) -> Result<(), BoxError> {
        self.workers = worker.peers() as u64;
        Ok(())
    }

    fn process(&mut self, input: Input, out: &mut RouteOutputs) -> Result<(), BoxError> {
        match input {
            Input::Owner(owner, fence) => {
                out.owners.extend((0..self.workers).map(|at| (at, owner.clone(), fence.clone())))
            }
            Input::Assignment(assignment) => match assignment.task {
                Task::Source(Work::FetchOn { worker, .. }) => {
                    out.addressed.emit((worker, assignment))
                }
                _ => out.assignments.emit(assignment),
            },
            Input::Letters(letters) => out.letters.extend(letters),
            Input::Signal(signal) => {
                out.signals.emit(signal);
                out.begun.emit(());
            }
        }
        Ok(())
    }
}
