//! Where changes go. A [`Sink`] is the middle of the job's dataflow: it takes batches of changes,
//! and gives each change one of the [`Outcomes`].

pub mod guarded;
pub mod ordered;
pub mod rollback;
pub mod storage;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;
use futures::future::BoxFuture;

use self::guarded::outcome::Success;
use self::guarded::record::Fence;
use self::guarded::repair::{Repaired, Signal};
use crate::beam::{PCollection, lock};
use crate::dead_letter::Letter;
use crate::model::{Batch, Fault, Row, Shape};
use crate::schema::cache::SchemaCache;
use crate::source::{Feedback, Progress, Slice, TargetView};

/// The target's side of the dataflow.
pub trait Sink: Send + Sync {
    /// Gives every change of `batches` its outcome. Each epoch has one signal.
    fn wire(&self, batches: PCollection<Batch>, signals: PCollection<Signal>) -> Outcomes;

    /// Lets its commits start. A job has a fence if the target keeps a record of it.
    fn begin(&self, _fence: Option<Fence>) {}

    /// The target as a source sees it.
    fn view(&self, waiting: WaitingRows) -> Arc<dyn TargetView>;

    /// For a target that has tables.
    fn catalog(&self) -> Option<Arc<SchemaCache>> {
        None
    }

    /// Whether it has as much work as it can use.
    fn is_backed_up(&self) -> bool {
        false
    }

    /// Returns when it next finishes some work with none left waiting to take its place.
    fn runs_dry(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }

    /// For a sink that needs other epochs than the source's slices.
    fn batching(&self) -> Option<Box<dyn Batching>> {
        None
    }
}

/// Every change of a sink's input, by its outcome.
pub struct Outcomes {
    pub success: PCollection<Success>,
    /// The changes that wait in memory, as they differ from epoch to epoch.
    pub retry: PCollection<Repaired>,
    /// The changes that wait, and that only their letters hold.
    pub spilled: PCollection<Letter>,
    pub severe: PCollection<Letter>,
    pub skipped: PCollection<Letter>,
}

/// Regroups a source's slices into the epochs that a sink needs. It runs beside the source, on
/// process 0.
#[async_trait]
pub trait Batching: Send {
    /// Takes a slice, and gives what is due as an epoch, which may be no work at all.
    async fn regroup(&mut self, slice: Slice, weight: usize) -> Result<Slice, Fault>;

    /// The oldest epoch that had work is finished.
    fn finished(&mut self, notes: Vec<Vec<u8>>);

    /// What the source is to be told next about its own slices.
    fn feedback(&mut self) -> Option<Feedback>;

    /// Whether it holds no change of a slice that the source takes for finished.
    fn at_boundary(&self) -> bool;

    /// A checkpoint is about to be saved with the source's position as it is now.
    fn before_save(&mut self, source: &Progress);

    /// That checkpoint is durable.
    async fn saved(&mut self) -> Result<(), Fault>;
}

type RowsById = HashMap<u64, (Arc<Shape>, Row)>;
type Asking = BoxFuture<'static, Result<Vec<(Arc<Shape>, Row)>, Fault>>;
type Ask = Arc<dyn Fn(Arc<Shape>) -> Asking + Send + Sync>;

/// The changes that wait in memory, as of the last finished epoch.
#[derive(Clone, Default)]
pub struct WaitingRows {
    rows: Arc<Mutex<RowsById>>,
    elsewhere: Option<Ask>,
}

impl WaitingRows {
    /// Those of another process, which `ask` gets [`WaitingRows::of`] from.
    pub fn elsewhere(ask: impl Fn(Arc<Shape>) -> Asking + Send + Sync + 'static) -> Self {
        Self { elsewhere: Some(Arc::new(ask)), ..Self::default() }
    }

    /// Those of one table and shard of the source.
    pub async fn of(&self, table: &Arc<Shape>) -> Result<Vec<(Arc<Shape>, Row)>, Fault> {
        if let Some(ask) = &self.elsewhere {
            return ask(table.clone()).await;
        }
        let is_own = |shape: &Shape| (&shape.table, &shape.shard) == (&table.table, &table.shard);
        Ok(self.lock().values().filter(|(shape, _)| is_own(shape)).cloned().collect())
    }

    pub fn lock(&self) -> MutexGuard<'_, RowsById> {
        lock(&self.rows)
    }
}
