//! The repair step: it holds the changes that wait, and tries them again together.
//!
//! Repair has no rules of its own. Each try is an ordinary guarded commit, so it is safe at any
//! time and in any order. What it adds is progress. The source's rows satisfy its constraints, so
//! once every change has arrived, whatever still blocks a change is another change that waits. All
//! of those have its holder, whichever worker, epoch or run they came from. A blocked change names
//! the rows that it waits for, and those that wait for each other share a commit, where the target
//! checks only the result. So a pass ends only when what is left needs something that has not
//! arrived, or more than one commit can hold.
//!
//! A waiting change is never only in memory: its retry letter is durable before a checkpoint passes
//! it. So repair may let go of any change, and a crash loses none.
//!
//! # In a cluster
//!
//! Each process of a job is a holder. A row is blocked only by rows of its own table, or of one that
//! foreign keys and interleaves connect it to, so such tables have one holder. It hears of every
//! commit to them, and every holder gets every [`Signal`] and answers it.
//!
//! The coordinator deals the tables out, in an epoch of its own with no other in flight. There each
//! holder spills all that it has. So all workers send an epoch's changes to the same [`Holders`],
//! whichever schema each knows, and the halves of a key change meet.
//!
//! A holder may get no work that makes it read the schema again. So a change comes with the stamp of
//! the schema that blocked it, and a holder that has another reads its own anew: a delete must not
//! pass a cascade that only the sender knows. It also does so before a pass that nothing new has
//! prompted, lest a rule that is gone block a change for good.
//!
//! A later foreign key may tie tables of two holders. A holder whose changes it blocks reports the
//! tie, and the coordinator deals anew before the job may rest. Until then that holder lets no
//! change expire, and no delete cascade as if the input had settled: the change that saves a child
//! may wait elsewhere.
//!
//! A user's pipeline has no coordinator, so there worker 0 holds every change.

mod cases;
mod groups;
mod holders;
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};
use serde::{Deserialize, Serialize};

pub use self::holders::{Directory, Holders, Tie, ties};
pub use super::attempt::Settled;
use super::committer::Committer;
use super::outcome::{Resolution, Success};
use crate::beam::{self, AsyncDoFn, BoxError, Epoch, WorkerContext};
use crate::dead_letter::Letter;
use crate::model::{Row, Shape};
use crate::schema::cache::Stamp;
use waiting::Waiting;

/// What repair is told with an epoch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Signal {
    pub settled: Settled,
    /// Try everything now, older changes of blocked keys too.
    pub thorough: bool,
    /// No change expires, since what it waits for may still be on its way.
    pub patient: bool,
    /// Let go of every waiting change, so that only letter files hold them.
    pub spill: bool,
    /// Some holder still rests from a pass. Each pass holds the whole job up, so they rest together.
    pub resting: bool,
    /// The holders from the next epoch on. It spills too.
    pub holders: Option<Arc<Holders>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Input {
    /// With the sender's schema, if there are several holders.
    Resolution(Box<Resolution>, Option<Stamp>),
    /// Changes to this table were applied, which may have unblocked others.
    Applied(String),
    Signal(Signal),
}

/// A change that repair holds in memory, and whose letter must be durable by the next checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaitingChange {
    /// Unique among those of all holders in this run.
    pub id: u64,
    pub letter: Letter,
    pub shape: Arc<Shape>,
    pub row: Row,
}

/// How one holder's waiting changes differ after an epoch.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Repaired {
    /// The ids of the changes that no longer wait as they did. Apply these before `held`.
    pub released: Vec<u64>,
    pub held: Vec<WaitingChange>,
    /// Rows that still wait although the input has settled.
    pub stuck: Vec<(Arc<Shape>, Row)>,
    /// When repair wants its next epoch, should no input bring one.
    pub next_pass: Option<Duration>,
    /// What is left of the rest after its last pass.
    pub rest: Duration,
    /// Ties in its schema between tables of different holders.
    pub parted: Vec<Tie>,
}

beam::outputs! {
    pub struct RepairOutputs => Repairs {
        success: Success,
        retry: Repaired,
        /// Retry letters that no longer fit in memory.
        spilled: Letter,
        severe: Letter,
    }
}

/// Takes a holder's epochs, one at a time.
#[derive(Clone)]
pub struct Repair {
    committer: Arc<Committer>,
    directory: Directory,
    budget: usize,
    worker: u64,
    /// Only a holder gets an epoch, and with the first one this.
    waiting: Option<Arc<tokio::sync::Mutex<Waiting>>>,
}

impl Repair {
    /// Each holder spills what passes `budget` bytes.
    pub fn new(committer: Arc<Committer>, directory: Directory, budget: usize) -> Self {
        Self { committer, directory, budget, worker: 0, waiting: None }
    }
}

impl AsyncDoFn for Repair {
    /// As [`Directory::address`] gives them.
    type Input = Epoch<(u64, Input)>;
    type Outputs = RepairOutputs;

    fn setup(&mut self, worker: &WorkerContext) -> Result<(), BoxError> {
        self.worker = worker.index() as u64;
        Ok(())
    }

    fn concurrency(&self) -> usize {
        1
    }

    fn process(
        &mut self,
        epoch: Self::Input,
    ) -> BoxFuture<'static, Result<RepairOutputs, BoxError>> {
        let Self { committer, directory, budget, worker, waiting } = self;
        let new = || Waiting::new(committer.clone(), directory.clone(), *budget, *worker);
        let waiting = waiting.get_or_insert_with(|| Arc::new(new().into())).clone();
        let inputs = epoch.elements.into_iter().map(|(_, input)| input).collect();
        async move { Ok(waiting.lock().await.take(inputs).await?) }.boxed()
    }
}
