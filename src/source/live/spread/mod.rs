//! Spreads the shards over a cluster: shard `i` lives in process `i` mod the number of processes.
//!
//! Each process has a [`Host`], which keeps its shards. The source, on process 0, drives each
//! through a [`Proxy`]. The rows that a shard reads stay in its process's `stash`, and the slice has
//! tasks in their place for that process's workers.
//!
//! # Why it is right
//!
//! A hosted shard gets the calls that it would get in process 0, in their order, and moves on only
//! in them. No call outlasts the source's own, and all that one gives goes into that slice. So a
//! position covers exactly the finished slices, and an empty slice has asked every shard.
//!
//! - **What needs no answer waits in the proxy,** and goes ahead of the next call. If it fails, so
//!   does every later call, and nothing more is saved.
//! - **Questions are answered from the last reply.** Whether the shard awaits a save, and its
//!   tables, change only in calls. Whether it is at a boundary follows from which slices have
//!   finished. Before any other answer is acted on, what waits is sent.
//! - **The changes that wait** are in process 0, which a shard asks for them. They stand still
//!   meanwhile, as the coordinator is waiting for that shard.
//! - **Shards fill a slice together, but cross barriers one at a time,** so the DDL that rows need
//!   does not meet. After that every process reads the target's schema again, before the slice goes
//!   out. Stricter rules follow in the background, and what the target refuses is tried again.
//! - **Only the newest run counts.** A shard writes under process 0's generation, and confirms a
//!   position only once process 0 has saved it. A lost link ends the run on both sides.
//!
//! Nothing that is stored tells where a shard lived.

mod host;
mod messages;
mod proxy;
mod stash;

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use futures::future::{BoxFuture, try_join_all};

use self::messages::{Request, call};
pub use self::proxy::Proxy;
use self::stash::Stash;
use crate::beam::{Calls, lock};
use crate::db::driver::{Driver, Settings};
use crate::dead_letter::Owner;
use crate::model::{Fault, Row, Shape};
use crate::source::{Fetcher, TargetView, Work};
use crate::store::Store;

pub type Connector = Box<dyn Fn(&Settings) -> Result<Arc<dyn Driver>, Fault> + Send + Sync>;
pub type Refresh =
    Box<dyn Fn(Option<Owner>) -> BoxFuture<'static, Result<(), Fault>> + Send + Sync>;

/// What one process brings to the job.
pub struct Site {
    pub calls: Arc<Calls>,
    pub process: usize,
    pub processes: usize,
    /// In each process.
    pub workers: usize,
    /// Whether a slice may have the work of several shards.
    pub shares_slices: bool,
    /// All of the source's.
    pub shards: Vec<Settings>,
    pub connect: Connector,
    /// For these three, see [`Context`](crate::source::Context).
    pub base: PathBuf,
    pub state: Store,
    pub target: Arc<dyn TargetView>,
    /// Reads the target's schema again. Given a run, it first makes sure that `state` is that run's.
    pub refresh: Refresh,
}

/// One process's part in a source that is spread.
pub struct Host {
    site: Site,
    stash: Arc<Stash>,
    /// In process 0: the coordinator's view, which has the changes that wait.
    lead: Mutex<Option<Arc<dyn TargetView>>>,
}

impl Host {
    pub fn new(site: Site) -> Arc<Self> {
        let stash = Arc::new(Stash::new(site.process, site.workers));
        Arc::new(Self { site, stash, lead: Mutex::default() })
    }

    /// The fetcher of this process, given the one that reads pages.
    pub fn fetcher(&self, pages: Arc<dyn Fetcher>) -> Arc<dyn Fetcher> {
        stash::fetcher(self.stash.clone(), pages)
    }

    pub(super) fn shards(&self) -> &[Settings] {
        &self.site.shards
    }

    /// How many shards fill one slice, if they share slices. No two of them are in one process.
    pub(super) fn width(&self) -> Option<usize> {
        self.site.shares_slices.then(|| self.site.processes.min(self.site.shards.len()))
    }

    pub(super) fn lead(&self, target: Arc<dyn TargetView>) {
        *lock(&self.lead) = Some(target);
    }

    /// Has every process do its [`Site::refresh`].
    pub(super) async fn refresh_all(&self, run: Option<Owner>) -> Result<(), Fault> {
        let request = Request::Refresh(run);
        let refresh = |process| call::<()>(&self.site.calls, process, &request);
        try_join_all((0..self.site.processes).map(refresh)).await.map(drop)
    }

    /// An empty task for each process. Only a task tells one when to read the target's schema
    /// again, and it commits rows even while its own shards are idle.
    pub(super) fn roll_call(&self) -> impl Iterator<Item = Work> {
        (0..self.site.processes).map(|process| stash::nothing_for(process * self.site.workers))
    }
}

/// Asks process 0 for the changes of one table and shard that wait.
pub async fn waiting_rows(
    calls: Arc<Calls>,
    table: Arc<Shape>,
) -> Result<Vec<(Arc<Shape>, Row)>, Fault> {
    let groups: Vec<(Arc<Shape>, Vec<Row>)> = call(&calls, 0, &Request::Waiting(table)).await?;
    let flatten = |(shape, rows): (Arc<Shape>, Vec<Row>)| {
        rows.into_iter().map(move |row| (shape.clone(), row))
    };
    Ok(groups.into_iter().flat_map(flatten).collect())
}
