//! Runs an [`Operator`] as a timely operator.
//!
//! The host holds one capability per output, at the earliest time that is queued or that the
//! operator holds. After a failure it never touches them again, so no frontier anywhere passes the
//! element that failed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use timely::communication::Push;
use timely::dataflow::Scope;
use timely::dataflow::channels::pact::{DistributorPact, Pipeline};
use timely::dataflow::channels::pushers::{Output, exchange::Distributor};
use timely::dataflow::channels::{Message, Stamp};
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::{Capability, InputCapability};
use timely::progress::frontier::MutableAntichain;
use timely::progress::operate::FrontierInterest;

use super::roster::{Roster, Seat};
use super::time::{Frontier, Time, earliest};
use super::{Bundle, Emitter, Operator, Run, Step, Waker, WorkerContext};
use crate::beam::error::from_panic;
use crate::beam::{BoxError, Error};

pub type Stream<'scope> = timely::dataflow::Stream<'scope, Time, Bundle>;

/// After this long an operator lets those downstream take what it made while that is still in the
/// cache, and lets replies to I/O be served.
const TURN: Duration = Duration::from_micros(500);

type Make<'a> = dyn Fn(&WorkerContext) -> Result<Box<dyn Operator>, BoxError> + 'a;
type Receiver = Box<dyn FnMut(&mut dyn FnMut(InputCapability<Time>, &mut Bundle))>;

/// The operators of one worker that have bundles queued, by their place in the dataflow. Only the
/// last of them takes any, so that a fast transform cannot bury a slow one after it.
#[derive(Clone, Default)]
pub struct Backlog(Rc<RefCell<BTreeSet<usize>>>);

/// Where an operator stands in the graph.
pub struct Site<'a> {
    pub name: &'a str,
    /// Its node in the recipe, and the roster to join if there are checkpoints.
    pub node: Option<(usize, &'a Roster)>,
    /// Whether its inputs come from every worker.
    pub routed: bool,
    pub outputs: usize,
    /// The bytes that it may have in flight, if it is a source.
    pub budget: usize,
    pub backlog: Backlog,
}

/// Adds an operator to the dataflow.
pub fn install<'scope>(
    scope: Scope<'scope, Time>,
    run: &Arc<Run>,
    Site { name, node, routed, outputs, budget, backlog }: Site<'_>,
    inputs: Vec<Stream<'scope>>,
    factory: &Make<'_>,
) -> Vec<Stream<'scope>> {
    let mut builder = OperatorBuilder::new(name.to_owned(), scope);
    let address = builder.operator_info().address;
    let waker =
        Waker(Arc::new(scope.worker().sync_activator_for(address.to_vec())), run.task.clone());
    let worker = WorkerContext {
        index: scope.index(),
        peers: scope.peers(),
        node: node.map_or(0, |(node, _)| node),
        waker,
        budget,
        run: run.clone(),
    };
    let operator = guarded(run, name, || factory(&worker));

    let mut receivers: Vec<Receiver> = Vec::new();
    for (port, stream) in inputs.into_iter().enumerate() {
        receivers.push(if routed {
            let mut input = builder.new_input(stream, DistributorPact(|_| ByAddress));
            Box::new(move |take| input.for_each(take))
        } else {
            let mut input = builder.new_input(stream, Pipeline);
            Box::new(move |take| input.for_each(take))
        });
        if !operator.as_ref().is_some_and(|operator| operator.watches_frontier()) {
            builder.set_notify_for(port, FrontierInterest::IfCapability);
        }
    }
    let (outputs, streams) = (0..outputs).map(|_| builder.new_output()).unzip();

    let place = builder.index();
    let activator = scope.activator_for(address);
    let node = node.filter(|_| run.checkpoints.is_some());
    let seat = Seat { name: name.to_owned(), operator, is_waiting: node.is_some(), activator };
    let (run, seat) = (run.clone(), Rc::new(RefCell::new(seat)));
    if let Some((node, roster)) = node {
        roster.add(node, seat.clone());
    }
    builder.build(move |capabilities| {
        let mut host = Host {
            queues: receivers.iter().map(|_| BTreeMap::new()).collect(),
            receivers,
            outputs,
            capabilities,
            frontiers: Vec::new(),
            emitter: Emitter::default(),
            finished: false,
        };
        move |frontiers| {
            let Seat { name, operator, is_waiting, activator } = &mut *seat.borrow_mut();
            let Some(operator) =
                operator.as_deref_mut().filter(|_| !*is_waiting && !run.has_failed())
            else {
                return;
            };
            let mut backlog = backlog.0.borrow_mut();
            let may_take = backlog.last().is_none_or(|&last| last <= place);
            guarded(&run, name, || host.take_turn(operator, frontiers, may_take));
            if host.next_queued().is_some() {
                backlog.insert(place);
                activator.activate();
            } else {
                backlog.remove(&place);
            }
        }
    });
    streams
}

/// Turns an error or a panic of the user's code into the failure of the run.
pub(super) fn guarded<T>(
    run: &Run,
    name: &str,
    work: impl FnOnce() -> Result<T, BoxError>,
) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(from_panic(panic)))
        .map_err(|cause| run.fail(Error::in_transform(name, cause)))
        .ok()
}

struct Host {
    receivers: Vec<Receiver>,
    /// For each input, what has arrived and waits for its turn.
    queues: Vec<BTreeMap<Time, VecDeque<Bundle>>>,
    outputs: Vec<Output<Time, Bundle>>,
    /// One for each output, all at one time; or none.
    capabilities: Vec<Capability<Time>>,
    frontiers: Vec<Frontier>,
    emitter: Emitter,
    finished: bool,
}

impl Host {
    fn take_turn(
        &mut self,
        operator: &mut dyn Operator,
        frontiers: &[MutableAntichain<Time>],
        may_take: bool,
    ) -> Step {
        self.queue_arrivals();
        let started = Instant::now();
        while may_take && let Some((time, input, bundle)) = self.dequeue() {
            operator.receive(input, time, bundle, &mut self.emitter)?;
            if started.elapsed() > TURN {
                break;
            }
        }

        self.frontiers.clear();
        self.frontiers.extend(frontiers.iter().zip(&self.queues).map(|(frontier, queue)| {
            Frontier(earliest(frontier.frontier().first().copied(), queue.keys().next().copied()))
        }));
        operator.advance(&self.frontiers, &mut self.emitter)?;
        self.send();

        match earliest(operator.hold(), self.next_queued().map(|(time, _)| time)) {
            Some(time) => self.capabilities.iter_mut().for_each(|held| held.downgrade(&time)),
            None => {
                if !self.finished && self.frontiers.iter().all(|input| input.has_ended()) {
                    self.finished = true;
                    operator.finish()?;
                }
                self.capabilities.clear();
            }
        }
        Ok(())
    }

    fn queue_arrivals(&mut self) {
        let (capabilities, outputs) = (&mut self.capabilities, self.outputs.len());
        for (receiver, queue) in self.receivers.iter_mut().zip(&mut self.queues) {
            receiver(&mut |arrival, bundle| {
                let time = *arrival.least().expect("every bundle is sent at a time");
                if capabilities.first().is_none_or(|held| time < *held.time()) {
                    capabilities.clear();
                    capabilities.extend((0..outputs).map(|port| arrival.delayed(&time, port)));
                }
                queue.entry(time).or_default().push_back(std::mem::take(bundle));
            });
        }
    }

    /// The earliest time that is queued, and its input.
    fn next_queued(&self) -> Option<(Time, usize)> {
        let firsts = self.queues.iter().enumerate();
        firsts.filter_map(|(input, queue)| Some((*queue.keys().next()?, input))).min()
    }

    fn dequeue(&mut self) -> Option<(Time, usize, Bundle)> {
        let (time, input) = self.next_queued()?;
        let mut bundles = self.queues[input].first_entry()?;
        let bundle = bundles.get_mut().pop_front()?;
        if bundles.get().is_empty() {
            bundles.remove();
        }
        Some((time, input, bundle))
    }

    fn send(&mut self) {
        let emitted = &mut self.emitter.0;
        for (port, output) in self.outputs.iter_mut().enumerate() {
            let mut bundles = emitted.iter_mut().filter(|(to, ..)| *to == port).peekable();
            if bundles.peek().is_some() {
                let mut session = output.activate();
                for (_, time, bundle) in bundles {
                    session.give(&self.capabilities[port].delayed(time), bundle);
                }
            }
        }
        emitted.clear();
    }
}

/// Hands each bundle, whole, to the worker that it names.
struct ByAddress;

impl Distributor<Bundle> for ByAddress {
    fn partition<T: Clone, P: Push<Message<T, Bundle>>>(
        &mut self,
        bundle: &mut Bundle,
        stamp: &Stamp<T>,
        workers: &mut [P],
    ) {
        let worker = &mut workers[bundle.to];
        Message::push_at(bundle, stamp.clone(), worker);
    }

    fn flush<T: Clone, P: Push<Message<T, Bundle>>>(&mut self, _: &Stamp<T>, _: &mut [P]) {}
}
