//! What a pipeline's graph means for its checkpoints.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Publisher;
use super::changes::decode_first;
use crate::beam::recipe::Recipe;
use crate::beam::transforms::hash_of;
use crate::beam::{BoxError, Error, ErrorKind, Key, Resumption};

/// What a node needs of the run.
#[derive(Clone, Default)]
pub struct Needs {
    pub saved: Option<Saved>,
    /// Why it cannot run with checkpoints, and the remedy.
    pub refusal: Option<&'static str>,
    pub source: Option<Resumption>,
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

/// The state of a node.
#[derive(Clone)]
pub struct Saved {
    /// What it is, with its types. State of another kind is refused.
    pub kind: String,
    pub route: fn(&[u8]) -> Result<Route, BoxError>,
}

/// Which worker takes over an entry.
pub enum Route {
    Hash(u64),
    Everywhere,
}

impl Saved {
    /// State of type `T`, whose entries any worker can take.
    pub fn anywhere<T>(what: &str) -> Self {
        let kind = format!("{what} of {}", short_name(std::any::type_name::<T>()));
        Self { kind, route: |key| Ok(Route::Hash(hash_of(&key))) }
    }

    /// State whose entries' keys begin with the `K` that the node's input is exchanged by.
    pub fn by_key<K: Key, T>(what: &str) -> Self {
        let route = |key: &[u8]| Ok(Route::Hash(hash_of(&decode_first::<K>(key)?)));
        Self { route, ..Self::anywhere::<(K, T)>(what) }
    }

    pub fn on_first_worker(kind: String) -> Self {
        Self { kind, route: |_| Ok(Route::Hash(0)) }
    }
}

/// A type's name without its modules, which a new compiler or a tidy-up may change.
fn short_name(name: &str) -> String {
    let is_in_path = |letter: char| letter.is_alphanumeric() || "_:{}".contains(letter);
    let parts = name.split_inclusive(|letter| !is_in_path(letter));
    parts.map(|part| part.rsplit("::").next().unwrap_or(part)).collect()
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
    /// It feeds a side input, so it has to end before the first cut.
    pub is_side: bool,
    pub whole_times: bool,
    pub defers: bool,
}

pub struct Stateful {
    pub node: usize,
    pub saved: Saved,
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

        let mut steps = BTreeMap::new();
        for (index, node) in recipe.nodes.iter().enumerate() {
            let (name, needs) = (&recipe.applications[node.application], &node.needs);
            let may_not_end = needs.source == Some(Resumption::Position) && node.has_budget;
            let is_mixed = may_not_end && regions[region_of[index]].is_side;
            let mixed = "its elements meet those of a source that also feeds a side input; give \
                         the side input a source of its own";
            if let Some(reason) = needs.refusal.or(is_mixed.then_some(mixed)) {
                let reason = format!("transform `{name}` cannot run with checkpoints: {reason}");
                return Err(Error::new(ErrorKind::Invalid, reason));
            }
            if let Some(saved) = needs.saved.clone() {
                let mut unique = name.clone();
                for number in 2.. {
                    if !steps.contains_key(&unique) {
                        break;
                    }
                    unique = format!("{name} #{number}");
                }
                let publisher = needs.publisher.clone();
                steps.insert(unique, Stateful { node: index, saved, publisher });
            }
        }
        Ok(Self { regions, region_of, steps })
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
