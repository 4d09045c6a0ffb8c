//! A dataflow library in the style of Apache Beam, on timely.
//!
//! Build a [`Pipeline`] by applying transforms to [`PCollection`]s, then run it on one thread, all
//! cores or a cluster. `docs/beam.md` is the guide.

mod changing;
mod checkpoint;
mod cluster;
mod counter;
mod engine;
mod error;
mod graph;
mod grouping;
mod options;
mod output;
mod pipeline;
mod reading;
mod recipe;
mod runner;
#[doc(hidden)]
pub mod simulation;
mod source;
mod splittable;
mod state;
mod testing;
mod transforms;
mod trigger;
mod window;

use std::sync::{Mutex, MutexGuard, PoisonError};

#[doc(no_inline)]
pub use futures::future::BoxFuture;

#[doc(inline)]
pub use crate::beam_outputs as outputs;
pub use changing::*;
pub use checkpoint::{AfterCheckpoint, CheckpointStore, Checkpoints};
pub(crate) use checkpoint::{Carried, Mark, Publish, Publisher};
pub use cluster::ClusterOptions;
pub(crate) use cluster::{Calls, Reply, Switchboard};
pub use counter::{Counter, Counters};
pub use engine::WorkerContext;
pub(crate) use engine::time::clock;
pub use error::{BoxError, Error, ErrorKind};
pub use graph::Graph;
pub use grouping::*;
pub use options::{RunOptions, StandardOptions};
pub use output::{Outlet, Output, Outputs};
pub use pipeline::{Element, Key, PCollection, PTransform, Pipeline, Portable, Ports};
pub use runner::PipelineResult;
pub use source::{Read, Resumption, Source, SourceOutput};
pub use splittable::{ReadSplits, SplitOutput, SplitReader};
pub use state::{KeyContext, StatefulDoFn, StatefulParDo};
pub use testing::{TestPipeline, TestStream};
pub use transforms::*;
pub use trigger::{
    Firing, Pane, Paned, Timing, Trigger, Triggered, TriggeredCollection, Triggering,
};
pub use window::{
    KeepWindows, Timestamped, Window, WindowInto, Windowed, WindowedCollection, Windowing,
};

/// A panic under one of these locks already ends the run, so poisoning adds nothing.
pub(crate) fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/beam.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/checkpoints.md")]
struct CheckpointGuide;
