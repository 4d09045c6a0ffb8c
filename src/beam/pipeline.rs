//! [`Pipeline`], [`PCollection`] and [`PTransform`].

use std::fmt::Display;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::checkpoint::{Needs, Saved};
use super::engine::{Factory, Operator, WorkerContext};
use super::recipe::{Kind, Recipe};
use super::{BoxError, Counter, Counters, Graph, lock};

/// What a [`PCollection`] can hold. An element is cloned only for a collection's second reader.
pub trait Element: Clone + Send + 'static {}

impl<T: Clone + Send + 'static> Element for T {}

/// An element that can move to another worker. Between processes it travels as bincode, which
/// cannot read self-describing types such as `serde_json::Value`.
pub trait Portable: Element + Serialize + DeserializeOwned {}

impl<T: Element + Serialize + DeserializeOwned> Portable for T {}

/// An element that others can be grouped by.
pub trait Key: Portable + Hash + Eq {}

impl<T: Portable + Hash + Eq> Key for T {}

/// A step of a pipeline. Implement it to make a composite of other transforms.
///
/// ```
/// use spanferry::beam::*;
///
/// struct LongWords;
///
/// impl PTransform<PCollection<&'static str>> for LongWords {
///     type Output = PCollection<&'static str>;
///
///     fn expand(self, lines: PCollection<&'static str>) -> Self::Output {
///         lines
///             .apply("split", FlatMap::new(str::split_whitespace))
///             .apply("keep", Filter::new(|word: &&str| word.len() > 3))
///     }
/// }
///
/// TestPipeline::assert_elements(["ferry"], |pipeline| {
///     pipeline.apply("lines", Create::of(["the ferry"])).apply("long words", LongWords)
/// });
/// ```
pub trait PTransform<Input> {
    /// Usually a [`PCollection`], or a struct of them.
    type Output;

    /// Adds the transform's steps to the pipeline of `input`.
    fn expand(self, input: Input) -> Self::Output;
}

/// A graph of transforms, built first and run later. Clones share the graph.
#[derive(Clone, Default)]
pub struct Pipeline {
    recipe: Arc<Mutex<Recipe>>,
    counters: Counters,
}

impl Pipeline {
    /// An empty pipeline.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a transform that starts from nothing, such as a source. Errors and the graph show its name.
    pub fn apply<X: PTransform<Self>>(&self, name: &str, transform: X) -> X::Output {
        self.apply_to(self.clone(), name, transform)
    }

    /// The counter of this name, to be cloned into a closure or a `DoFn`.
    pub fn counter(&self, name: &str) -> Counter {
        self.counters.counter(name)
    }

    /// All counters, to be read while the pipeline runs.
    pub fn counters(&self) -> Counters {
        self.counters.clone()
    }

    /// The transforms applied so far.
    pub fn graph(&self) -> Graph {
        Graph::of(&self.recipe())
    }

    /// Reports a wrong setting of the transform that is being expanded: `run` then fails at once.
    pub fn reject(&self, reason: impl Display) {
        let mut recipe = self.recipe();
        let name = recipe.open.last().map_or("unnamed", |&open| &recipe.applications[open]);
        let mistake = format!("transform `{name}` is invalid: {reason}");
        recipe.mistake.get_or_insert(mistake);
    }

    pub(super) fn apply_to<I, X: PTransform<I>>(
        &self,
        input: I,
        name: &str,
        transform: X,
    ) -> X::Output {
        self.recipe().enter(name);
        let output = transform.expand(input);
        self.recipe().open.pop();
        output
    }

    pub(super) fn recipe(&self) -> MutexGuard<'_, Recipe> {
        lock(&self.recipe)
    }

    /// Adds a node, whose outputs the caller then declares.
    pub(super) fn add(&self, inputs: &[&Edge], kind: Kind) -> Ports {
        let (own, foreign): (Vec<&Edge>, Vec<&Edge>) =
            inputs.iter().partition(|input| Arc::ptr_eq(&input.pipeline.recipe, &self.recipe));
        if !foreign.is_empty() {
            self.reject("one of its inputs belongs to another pipeline");
        }
        let node = self.recipe().add_node(own.iter().map(|input| input.stream).collect(), kind);
        Ports { pipeline: self.clone(), node }
    }
}

/// Declares the outputs of a node, in order.
#[doc(hidden)]
pub struct Ports {
    pipeline: Pipeline,
    node: usize,
}

impl Ports {
    pub(super) fn needs(self, declare: impl FnOnce(&mut Needs)) -> Self {
        declare(&mut self.pipeline.recipe().nodes[self.node].needs);
        self
    }

    /// Says that checkpoints have the node's state.
    pub(super) fn saves(self, saved: Saved) -> Self {
        self.needs(|needs| needs.saved = Some(saved))
    }

    pub fn output<T>(&self, tag: Option<&'static str>) -> PCollection<T> {
        let stream = self.pipeline.recipe().add_stream(self.node, tag);
        PCollection { edge: Edge { pipeline: self.pipeline.clone(), stream }, element: PhantomData }
    }
}

/// A [`PCollection`] without its type.
#[derive(Clone)]
pub(super) struct Edge {
    pipeline: Pipeline,
    pub stream: usize,
}

/// The elements that a transform will produce, spread over the workers in no order.
pub struct PCollection<T> {
    pub(super) edge: Edge,
    element: PhantomData<fn() -> T>,
}

impl<T> Clone for PCollection<T> {
    fn clone(&self) -> Self {
        Self { edge: self.edge.clone(), element: PhantomData }
    }
}

impl<T> PCollection<T> {
    /// Adds a transform that reads this collection. Errors and the graph show its name.
    pub fn apply<X: PTransform<Self>>(&self, name: &str, transform: X) -> X::Output {
        self.pipeline().apply_to(self.clone(), name, transform)
    }

    /// The pipeline that it is part of.
    pub fn pipeline(&self) -> &Pipeline {
        &self.edge.pipeline
    }

    /// Adds an operator that reads this collection on the same worker.
    pub(super) fn feed(&self, factory: Arc<Factory>) -> Ports {
        self.pipeline().add(&[&self.edge], Kind::Local(factory))
    }
}

pub(super) fn factory<O: Operator + 'static>(
    make: impl Fn(&WorkerContext) -> Result<O, BoxError> + Send + Sync + 'static,
) -> Arc<Factory> {
    Arc::new(move |worker| Ok(Box::new(make(worker)?)))
}
