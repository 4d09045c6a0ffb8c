//! What a pipeline's graph means for its checkpoints.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Publisher, Saved};
use crate::beam::recipe::Recipe;
use crate::beam::{BoxError, Error, ErrorKind};

/// What a node needs of the run.
#[derive(Clone, Default)]
pub struct Needs {
    pub saved: Option<Saved>,
    /// Why it cannot run with checkpoints, and the remedy.
    pub refusal: Option<&'static str>,
    /// It has output that goes with a checkpoint.
    pub publisher: Option<Arc<dyn Publisher>>,
    /// How many of its inputs, the last ones, are side inputs.
    pub sides: usize,
    /// It keeps a time's elements until the time is complete, and cannot save them.
    pub whole_times: bool,
    /// It holds elements back until a checkpoint has them.
    pub defers: bool,
    /// It goes by the clock, so sources must take a step now and then.
    pub ticks: bool,
}

pub struct Plan {
    pub regions: Vec<Region>,
    /// For each node.
    pub region_of: Vec<usize>,
    /// The nodes that have state, by their names in a checkpoint.
    pub steps: BTreeMap<String, Stateful>,
}

/// Nodes that are connected by more than a side input. Each region has a cut of its own.
#[derive(Clone, Copy, Default)]
pub struct Region {
    /// It feeds a side input. Nothing of it is saved, and it has to end before the first cut.
    pub is_side: bool,
    pub whole_times: bool,
    pub defers: bool,
}

pub struct Stateful {
    /// The name that the user applied it by.
    pub transform: String,
    pub node: usize,
    pub saved: Saved,
    pub shapes: Vec<String>,
    pub publisher: Option<Arc<dyn Publisher>>,
}

impl Plan {
    pub fn of(recipe: &Recipe) -> Result<Self, Error> {
        let region_of = connect(recipe);
        let mut regions = vec![Region::default(); region_of.iter().max().map_or(0, |it| it + 1)];
        for (node, &region) in recipe.nodes.iter().zip(&region_of) {
            regions[region].is_side |= !node.has_budget;
            regions[region].whole_times |= node.needs.whole_times;
            regions[region].defers |= node.needs.defers;
        }

        let (mut steps, mut applications) = (BTreeMap::new(), BTreeMap::new());
        for (index, node) in recipe.nodes.iter().enumerate() {
            let (name, needs) = (&recipe.applications[node.application], &node.needs);
            // A node without a budget feeds a side input.
            let Some(saved) = needs.saved.clone().filter(|_| node.has_budget) else { continue };
            let refuse = |reason: &str| {
                let reason = format!("transform `{name}` cannot run with checkpoints: {reason}");
                Error::new(ErrorKind::Invalid, reason)
            };
            if regions[region_of[index]].is_side {
                return Err(refuse(
                    "its elements meet those of a source that also feeds a side input, which each \
                     run reads again; give the side input a source of its own",
                ));
            }
            if let Some(reason) = needs.refusal {
                return Err(refuse(reason));
            }
            let (first, nodes) = applications.entry(name).or_insert((node.application, 0));
            *nodes += 1;
            let unique = if *nodes == 1 { name.clone() } else { format!("{name} #{nodes}") };
            let shapes = saved.shapes().map_err(|reason| refuse(&reason))?;
            let (transform, publisher) = (name.clone(), needs.publisher.clone());
            let step = Stateful { transform, node: index, saved, shapes, publisher };
            if *first != node.application || steps.insert(unique, step).is_some() {
                return Err(refuse("another that has state has the same name; rename one"));
            }
        }
        Ok(Self { regions, region_of, steps })
    }

    /// The error of a step's publisher.
    pub fn blame(&self, step: &str, cause: BoxError) -> Error {
        Error::in_transform(&self.steps[step].transform, cause)
    }

    /// Whether checkpoints cover the node.
    pub fn covers(&self, node: usize) -> bool {
        !self.regions[self.region_of[node]].is_side
    }

    pub fn name_of(&self, node: usize) -> Option<&str> {
        self.steps.iter().find(|(_, step)| step.node == node).map(|(name, _)| name.as_str())
    }
}

/// Numbers each node's region, from 0.
fn connect(recipe: &Recipe) -> Vec<usize> {
    let mut labels = Vec::from_iter(0..recipe.nodes.len());
    for (index, node) in recipe.nodes.iter().enumerate() {
        for &stream in node.inputs.iter().rev().skip(node.needs.sides) {
            let (kept, joined) = (labels[recipe.streams[stream].0], labels[index]);
            labels.iter_mut().filter(|label| **label == joined).for_each(|label| *label = kept);
        }
    }
    let mut numbers = BTreeMap::new();
    let number = |label| {
        let next = numbers.len();
        *numbers.entry(label).or_insert(next)
    };
    labels.into_iter().map(number).collect()
}
