//! Checkpoints: a pipeline's state, saved as of a frontier.
//!
//! # Why it is right
//!
//! Every source runs on worker 0, behind a [`gate`]. For a checkpoint, the gate picks a time, the
//! **cut**, before which each source can say where it is. It lets through all that is earlier, and
//! nothing else. Once the frontier has reached the cut, no bundle is in flight and no future runs,
//! since each would hold an earlier time. Nor can an operator emit, as it does so only at a time that
//! the frontier has passed. So the operators' state is exactly the effect of the input before the cut.
//!
//! Each worker then hands over the entries that changed since the last cut, and the gate opens. While
//! the pipeline goes on, the [`keeper`] makes them durable, in this order:
//!
//! 1. A segment with the changed entries, under a name that holds the run's generation.
//! 2. The head, by compare-and-swap. It lists the segments, and the output that is to be published.
//! 3. Only then is that output published, and are sources told that they may acknowledge input.
//!
//! After a crash before step 2, the next run removes what no head covers. After one in step 3, it
//! finishes that step. Each start raises the generation, so an earlier run can commit nothing more.
//!
//! Entries are stored by step and key, not by worker, so any number of workers can take them over.
//! What feeds a side input is not saved: each run makes that anew.

mod changes;
mod control;
mod deferred;
mod gate;
mod head;
mod keeper;
mod plan;
mod publish;
mod saved;
mod shape;
mod tracked;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

pub(super) use changes::{Changes, Entry, check, decode, decode_first, encode};
pub(super) use control::{Coordination, install_control};
pub use deferred::AfterCheckpoint;
pub(crate) use deferred::Carried;
pub(super) use gate::{Cursor, Lane, Permit};
pub(super) use plan::{Needs, Plan};
pub(crate) use publish::{Mark, Publish, Publisher};
pub(super) use saved::{Saved, SavedType, short_name};
pub(super) use shape::{SELF_DESCRIBING, shape_of};
pub(super) use tracked::Tracked;

use super::BoxError;

/// Where a pipeline keeps its checkpoints: one head, and segments that never change. Only process 0
/// calls it. It waits out an outage by itself, and any error ends the run.
///
/// [`StatePath`](crate::job::io::StatePath) is the one for a folder or GCS.
#[async_trait]
pub trait CheckpointStore: Send + Sync + 'static {
    /// Its path or address.
    fn location(&self) -> String;

    /// The head that was last committed.
    async fn head(&self) -> Result<Option<serde_json::Value>, BoxError>;

    /// Raises the generation and gives it. From then on, an earlier run's `commit` fails.
    async fn claim(&self) -> Result<u64, BoxError>;

    /// Replaces the head, atomically and durably, unless a generation after this one was claimed.
    async fn commit(&self, generation: u64, head: serde_json::Value) -> Result<(), BoxError>;

    /// Writes a segment durably.
    async fn write(&self, name: &str, bytes: Vec<u8>) -> Result<(), BoxError>;

    /// A segment, if it is there.
    async fn read(&self, name: &str) -> Result<Option<Vec<u8>>, BoxError>;

    /// The names of all segments.
    async fn list(&self) -> Result<Vec<String>, BoxError>;

    /// Removes a segment. One that is missing is fine.
    async fn delete(&self, name: &str) -> Result<(), BoxError>;
}

/// Where and how often a pipeline saves its state; see
/// [`RunOptions::checkpoints`](super::RunOptions::checkpoints).
#[derive(Clone)]
pub struct Checkpoints {
    store: Arc<dyn CheckpointStore>,
    interval: Duration,
}

impl Checkpoints {
    /// A checkpoint every second.
    pub fn to(store: impl CheckpointStore) -> Self {
        Self { store: Arc::new(store), interval: Duration::from_secs(1) }
    }

    /// Sets the time between checkpoints. GCS allows one a second.
    #[must_use]
    pub fn every(mut self, interval: Duration) -> Self {
        self.interval = interval.max(Duration::from_millis(1));
        self
    }
}

impl<S: CheckpointStore> From<S> for Checkpoints {
    fn from(store: S) -> Self {
        Self::to(store)
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "checkpoints in {} every {:?}", self.store.location(), self.interval)
    }
}
