//! The operators that take checkpoints, on streams of their own beside the pipeline's.
//!
//! ```text
//! keeper ⇄ director ═ agent on each worker ═ collector ─► director
//! ```

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock};

use futures::FutureExt;
use serde::{Deserialize, Serialize};
use timely::dataflow::Scope;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;

use super::gate::{Gate, Inlet};
use super::keeper::Keeper;
use super::{Changes, Checkpoints, Lane, Plan};
use crate::beam::engine::time::{Frontier, Time};
use crate::beam::engine::{
    self, Backlog, Bundle, Emitter, Operator, Roster, Run, Site, Step, Waker, WorkerContext,
};
use crate::beam::error::from_panic;
use crate::beam::{BoxError, Error, ErrorKind, Portable, lock};

/// What the parts of one process share in a run with checkpoints.
pub struct Coordination {
    pub options: Checkpoints,
    pub plan: Plan,
    /// For each region, how far it has come, and on process 0 how much of that is durable.
    pub frontiers: Vec<watch::Sender<Frontier>>,
    pub durable: Vec<watch::Sender<Frontier>>,
    /// Known before any element enters.
    pub generation: Arc<OnceLock<u64>>,
    /// On process 0, before any source starts: see `Head::began`.
    pub began: OnceLock<u64>,
    /// Has the next checkpoint taken without a pause.
    pub hurry: Notify,
    inlets: Mutex<Vec<Inlet>>,
    events: Mutex<Vec<Event>>,
    director: OnceLock<Waker>,
}

/// What the director hears.
pub(super) enum Event {
    Restored { dealt: Vec<(usize, Command)>, generation: u64, cuts: Vec<Time>, times: Vec<Time> },
    Reply(Reply),
    Due,
    Committed,
    Finished,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Command {
    Restore(usize, Changes),
    /// With the time at which each node goes on.
    Resume {
        generation: u64,
        times: Vec<Time>,
    },
    Save,
    Committed,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Reply {
    Resumed,
    /// Each node's changes, and from one worker of each process its counters.
    Saved(Vec<(usize, Changes)>, BTreeMap<String, u64>),
}

#[derive(Default)]
pub(super) struct Snapshot {
    pub changes: BTreeMap<usize, Changes>,
    pub counters: BTreeMap<String, u64>,
    pub cuts: Vec<Time>,
    pub resumes: BTreeMap<usize, Time>,
    pub is_last: bool,
}

impl Coordination {
    pub fn new(options: Checkpoints, plan: Plan) -> Self {
        let watches = || plan.regions.iter().map(|_| watch::Sender::new(Frontier(Some(0))));
        Self {
            options,
            frontiers: watches().collect(),
            durable: watches().collect(),
            plan,
            generation: Arc::default(),
            began: OnceLock::new(),
            hurry: Notify::new(),
            inlets: Mutex::default(),
            events: Mutex::default(),
            director: OnceLock::new(),
        }
    }

    pub fn location(&self) -> String {
        self.options.store.location()
    }

    /// Puts a source behind its region's gate.
    pub fn enlist(&self, node: usize, lane: Arc<Mutex<dyn Lane>>, waker: Waker) {
        lock(&self.inlets).push(Inlet { node, lane, waker });
    }

    /// Has the gates look at the sources and the frontiers again.
    pub fn wake(&self) {
        self.director.get().into_iter().for_each(Waker::wake);
    }

    pub(super) fn tell(&self, event: Event) {
        lock(&self.events).push(event);
        self.wake();
    }

    pub(super) fn misfit(&self, step: &str, cause: &BoxError) -> Error {
        let reason = format!(
            "the pipeline does not fit its checkpoint in {}: the state of step `{step}` cannot be \
             read as its types are now ({cause}). Undo that change, or start anew with another \
             state path",
            self.location()
        );
        Error::new(ErrorKind::Invalid, reason)
    }
}

pub fn install_control(
    scope: Scope<'_, Time>,
    run: &Arc<Run>,
    shared: &Arc<Coordination>,
    roster: Roster,
    backlog: &Backlog,
) {
    let site = |routed, outputs| Site {
        name: "checkpoints",
        node: None,
        routed,
        outputs,
        budget: 0,
        backlog: backlog.clone(),
    };
    let commands = engine::install(scope, run, site(false, 1), Vec::new(), &|worker| {
        Ok(Box::new(Director::new(shared.clone(), worker)))
    });
    let replies = engine::install(scope, run, site(true, 1), commands, &|worker| {
        let (shared, roster, run) = (shared.clone(), roster.clone(), run.clone());
        Ok(Box::new(Agent { shared, roster, run, index: worker.index() }))
    });
    engine::install(scope, run, site(true, 0), replies, &|_| {
        Ok(Box::new(Collector(shared.clone())))
    });
}

fn send<T: Portable>(run: &Run, from: usize, to: usize, message: T, out: &mut Emitter) -> Step {
    let is_local = from / run.workers == to / run.workers;
    let mut bundle = if is_local { Bundle::of(vec![message]) } else { Bundle::encode(&[message])? };
    bundle.to = to;
    out.bundle(0, 0, bundle);
    Ok(())
}

/// Works the gates, and tells the workers when to save. It is idle on all workers but the first.
struct Director {
    shared: Arc<Coordination>,
    run: Arc<Run>,
    peers: usize,
    is_active: bool,
    gates: Vec<Gate>,
    is_due: bool,
    /// The workers that have yet to reply. Until they have, the gates stay as they are.
    awaited: usize,
    snapshot: Snapshot,
    snapshots: mpsc::UnboundedSender<Snapshot>,
    /// Aborts the keeper when the run fails.
    _keeper: JoinSet<()>,
}

impl Director {
    fn new(shared: Arc<Coordination>, worker: &WorkerContext) -> Self {
        let (is_active, peers, run) = (worker.index() == 0, worker.peers(), worker.run.clone());
        let ((snapshots, received), mut keeper) = (mpsc::unbounded_channel(), JoinSet::new());
        if is_active {
            let _ = shared.director.set(worker.waker.clone());
            let starting = Keeper::start(shared.clone(), run.counters.clone(), peers);
            let keeping = async move { starting.await?.keep(received).await }.boxed();
            let failing = run.clone();
            let keeping = AssertUnwindSafe(keeping).catch_unwind().map(move |result| {
                let panicked = |panic| Err(Error::new(ErrorKind::Checkpoint, from_panic(panic)));
                result.unwrap_or_else(panicked).unwrap_or_else(|error| failing.fail(error));
            });
            keeper.spawn_on(keeping, &run.runtime);
        }
        Self {
            shared,
            run,
            peers,
            is_active,
            gates: Vec::new(),
            is_due: false,
            awaited: peers,
            snapshot: Snapshot::default(),
            snapshots,
            _keeper: keeper,
        }
    }

    fn broadcast(&self, command: &Command, out: &mut Emitter) -> Step {
        (0..self.peers).try_for_each(|worker| send(&self.run, 0, worker, command.clone(), out))
    }

    fn hear(&mut self, event: Event, out: &mut Emitter) -> Step {
        match event {
            Event::Restored { dealt, generation, cuts, times } => {
                let (plan, mut inlets) = (&self.shared.plan, lock(&self.shared.inlets));
                for (index, (&region, cut)) in plan.regions.iter().zip(cuts).enumerate() {
                    let own = inlets.extract_if(.., |inlet| plan.region_of[inlet.node] == index);
                    self.gates.push(Gate::new(region, own.collect(), cut));
                }
                for (worker, command) in dealt {
                    send(&self.run, 0, worker, command, out)?;
                }
                self.broadcast(&Command::Resume { generation, times }, out)?;
            }
            Event::Reply(Reply::Resumed) => self.awaited -= 1,
            Event::Reply(Reply::Saved(changes, counters)) => self.gather(changes, counters),
            Event::Due => self.is_due = true,
            Event::Committed => {
                for (gate, durable) in self.gates.iter_mut().zip(&self.shared.durable) {
                    durable.send_replace(gate.committed());
                }
                self.broadcast(&Command::Committed, out)?;
            }
            Event::Finished => self.is_active = false,
        }
        Ok(())
    }

    fn gather(&mut self, changes: Vec<(usize, Changes)>, counters: BTreeMap<String, u64>) {
        let snapshot = &mut self.snapshot;
        changes
            .into_iter()
            .for_each(|(node, it)| snapshot.changes.entry(node).or_default().append(it));
        counters
            .into_iter()
            .for_each(|(name, it)| *snapshot.counters.entry(name).or_default() += it);
        self.awaited -= 1;
        if self.awaited == 0 {
            snapshot.is_last = self.gates.iter().all(|gate| gate.has_ended);
            for (cut, resumes) in self.gates.iter_mut().map(Gate::reopen) {
                snapshot.cuts.push(cut);
                snapshot.resumes.extend(resumes);
            }
            self.is_due = false;
            // It fails only if the keeper has failed, which ends the run.
            let _ = self.snapshots.send(std::mem::take(snapshot));
        }
    }
}

impl Operator for Director {
    fn receive(&mut self, _: usize, _: Time, _: Bundle, _: &mut Emitter) -> Step {
        unreachable!("the director has no input")
    }

    fn advance(&mut self, _: &[Frontier], out: &mut Emitter) -> Step {
        if !self.is_active {
            return Ok(());
        }
        let events = std::mem::take(&mut *lock(&self.shared.events));
        events.into_iter().try_for_each(|event| self.hear(event, out))?;
        if self.awaited > 0 || !self.is_active {
            return Ok(());
        }
        let mut is_awaited = false;
        self.gates.iter_mut().for_each(|gate| is_awaited |= gate.steer(self.is_due));
        if !self.is_due && (is_awaited || self.gates.iter().all(|gate| gate.has_ended)) {
            self.shared.hurry.notify_one();
        }
        let mut regions = self.gates.iter().zip(&self.shared.frontiers);
        if self.is_due && regions.all(|(gate, frontier)| gate.is_drained(*frontier.borrow())) {
            self.awaited = self.peers;
            self.broadcast(&Command::Save, out)?;
        }
        Ok(())
    }

    fn hold(&self) -> Option<Time> {
        self.is_active.then_some(0)
    }
}

/// Carries out the director's commands on one worker's operators.
struct Agent {
    shared: Arc<Coordination>,
    roster: Roster,
    run: Arc<Run>,
    index: usize,
}

impl Agent {
    fn obey(&self, command: Command) -> Option<Reply> {
        let (run, shared) = (&self.run, &self.shared);
        match command {
            Command::Restore(node, changes) => self.roster.call(run, node, |operator| {
                if let Err(cause) = changes.entries().try_for_each(|it| operator.restore(it)) {
                    run.fail(shared.misfit(shared.plan.name_of(node).unwrap_or_default(), &cause));
                }
                Ok(())
            }),
            Command::Resume { generation, times } => {
                let _ = shared.generation.set(generation);
                self.roster.resume(run, &times);
                return Some(Reply::Resumed);
            }
            Command::Save => {
                let mut all = Vec::new();
                for node in shared.plan.steps.values().map(|step| step.node) {
                    let mut changes = Changes::default();
                    self.roster.call(run, node, |operator| operator.save(&mut changes));
                    all.extend((!changes.is_empty()).then_some((node, changes)));
                }
                let is_first = self.index.is_multiple_of(run.workers);
                let counters = if is_first { run.counters.snapshot() } else { BTreeMap::new() };
                return Some(Reply::Saved(all, counters));
            }
            Command::Committed => {
                for step in shared.plan.steps.values() {
                    self.roster.call(run, step.node, |operator| operator.committed());
                }
            }
        }
        None
    }
}

impl Operator for Agent {
    fn receive(&mut self, _: usize, _: Time, bundle: Bundle, out: &mut Emitter) -> Step {
        for command in bundle.decode::<Command>()?.into_vec() {
            // Without this worker's reply, nothing is saved of a state that has failed.
            if let Some(reply) = self.obey(command).filter(|_| !self.run.has_failed()) {
                send(&self.run, self.index, 0, reply, out)?;
            }
        }
        Ok(())
    }
}

struct Collector(Arc<Coordination>);

impl Operator for Collector {
    fn receive(&mut self, _: usize, _: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        let replies = bundle.decode::<Reply>()?.into_vec();
        replies.into_iter().for_each(|reply| self.0.tell(Event::Reply(reply)));
        Ok(())
    }
}
