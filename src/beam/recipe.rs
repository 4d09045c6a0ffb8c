//! The untyped graph that a pipeline records, and that each worker builds.

use std::sync::Arc;

use timely::dataflow::Scope;
use tokio::sync::watch;

use super::checkpoint::{Needs, install_control};
use super::engine::time::{Frontier, Time};
use super::engine::{
    self, Backlog, Bundle, Emitter, Factory, Operator, Roster, Run, Site, Step, Stream,
    WorkerContext,
};

#[derive(Clone, Default)]
pub struct Recipe {
    /// Each after those that feed it.
    pub nodes: Vec<Node>,
    /// For each stream, its node and the name of its tagged output.
    pub streams: Vec<(usize, Option<&'static str>)>,
    /// The full name of each call of `apply`.
    pub applications: Vec<String>,
    /// The applications that are being expanded, outermost first.
    pub open: Vec<usize>,
    /// The first mistake in the pipeline's construction.
    pub mistake: Option<String>,
}

#[derive(Clone)]
pub struct Node {
    pub application: usize,
    pub inputs: Vec<usize>,
    pub kind: Kind,
    /// Whether, as a source, it waits for its bytes to return.
    pub has_budget: bool,
    pub needs: Needs,
}

#[derive(Clone)]
pub enum Kind {
    /// Takes the bundles of its own worker.
    Local(Arc<Factory>),
    /// Takes the bundles that any worker addressed to it.
    Routed(Arc<Factory>),
    /// Adds operators of timely's own to the dataflow.
    Native(Arc<Native>),
}

type Native = dyn for<'scope> Fn(Vec<Stream<'scope>>) -> Stream<'scope> + Send + Sync;

impl Recipe {
    pub fn enter(&mut self, name: &str) {
        self.applications.push(match self.open.last() {
            Some(&outer) => format!("{}/{name}", self.applications[outer]),
            None => name.to_owned(),
        });
        self.open.push(self.applications.len() - 1);
    }

    pub fn add_node(&mut self, inputs: Vec<usize>, kind: Kind) -> usize {
        let application = self.open.last().copied().unwrap_or_else(|| {
            self.applications.push("unnamed".to_owned());
            self.applications.len() - 1
        });
        self.nodes.push(Node {
            application,
            inputs,
            kind,
            has_budget: true,
            needs: Needs::default(),
        });
        self.nodes.len() - 1
    }

    pub fn add_stream(&mut self, node: usize, tag: Option<&'static str>) -> usize {
        self.streams.push((node, tag));
        self.streams.len() - 1
    }

    /// Frees the sources behind a side input from their budgets. The main input holds the frontier
    /// until the side input ends, so their bytes would never return.
    pub fn lift_budgets(&mut self, stream: usize) {
        let mut upstream = vec![stream];
        while let Some(stream) = upstream.pop() {
            let node = &mut self.nodes[self.streams[stream].0];
            if std::mem::take(&mut node.has_budget) {
                upstream.extend(&node.inputs);
            }
        }
    }

    pub fn build(&self, scope: Scope<'_, Time>, run: &Arc<Run>) {
        let mut readers = vec![0_usize; self.streams.len()];
        self.nodes.iter().flat_map(|node| &node.inputs).for_each(|&stream| readers[stream] += 1);
        let mut streams: Vec<Option<Stream>> = self.streams.iter().map(|_| None).collect();

        let (backlog, roster) = (Backlog::default(), Roster::default());

        for (index, node) in self.nodes.iter().enumerate() {
            // The last reader takes the stream itself, so a sole reader's elements are not cloned.
            let inputs = node.inputs.iter().map(|&stream| {
                readers[stream] -= 1;
                if readers[stream] == 0 { streams[stream].take() } else { streams[stream].clone() }
            });
            let inputs = inputs.flatten().collect();
            let outputs: Vec<usize> =
                (0..self.streams.len()).filter(|&stream| self.streams[stream].0 == index).collect();
            let name = &self.applications[node.application];
            let built = match &node.kind {
                Kind::Local(factory) | Kind::Routed(factory) => {
                    let routed = matches!(node.kind, Kind::Routed(_));
                    let budget = if node.has_budget { run.budget } else { usize::MAX };
                    let site = Site {
                        name,
                        node: Some((index, &roster)),
                        routed,
                        outputs: outputs.len(),
                        budget,
                        backlog: backlog.clone(),
                    };
                    engine::install(scope, run, site, inputs, &**factory)
                }
                Kind::Native(build) => vec![build(inputs)],
            };
            for (id, stream) in outputs.into_iter().zip(built) {
                streams[id] = Some(stream);
            }
        }

        let unread = streams.into_iter().zip(&self.streams);
        let (unread, producers): (_, Vec<_>) =
            unread.filter_map(|(stream, &(node, _))| Some((stream?, node))).unzip();
        let site = Site {
            name: "end",
            node: None,
            routed: false,
            outputs: 0,
            budget: 0,
            backlog: backlog.clone(),
        };
        engine::install(scope, run, site, unread, &|worker: &WorkerContext| {
            let is_first = worker.index().is_multiple_of(run.workers);
            Ok(Box::new(End { run: is_first.then(|| run.clone()), producers: producers.clone() }))
        });
        if let Some(shared) = &run.checkpoints {
            install_control(scope, run, shared, roster, &backlog);
        }
    }
}

/// Drops what nothing reads. On a process's first worker it tells how far the pipeline has come.
struct End {
    run: Option<Arc<Run>>,
    /// The node behind each input.
    producers: Vec<usize>,
}

impl Operator for End {
    fn receive(&mut self, _: usize, _: Time, _: Bundle, _: &mut Emitter) -> Step {
        Ok(())
    }

    fn advance(&mut self, inputs: &[Frontier], _: &mut Emitter) -> Step {
        let Some(run) = &self.run else { return Ok(()) };
        let tell = |frontier: &watch::Sender<Frontier>, counts: &dyn Fn(usize) -> bool| {
            let own = inputs.iter().zip(&self.producers).filter(|(_, node)| counts(**node));
            let now = Frontier(own.filter_map(|(input, _)| input.0).min());
            frontier.send_if_modified(|known| std::mem::replace(known, now) != now)
        };
        tell(&run.frontier, &|_| true);
        if let Some(shared) = &run.checkpoints {
            for (region, frontier) in shared.frontiers.iter().enumerate() {
                if tell(frontier, &|node| shared.plan.region_of[node] == region) {
                    shared.wake();
                }
            }
        }
        Ok(())
    }

    fn watches_frontier(&self) -> bool {
        self.run.is_some()
    }
}
