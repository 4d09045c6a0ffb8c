//! Tells others that a run is alive, and tells the run when a later one has taken over.
//!
//! Nothing depends on it for safety: that is the checkpoint's compare-and-swap, the guard and
//! the fence.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use super::checkpoint::Head;
use super::error::JobError;
use super::status::{Metrics, Status};
use super::vitals::{Vitals, Writes};
use crate::model::{Fault, Timestamp};
use crate::schema::cache::SchemaCache;
use crate::source::Progress;
use crate::store::{Generation, Store, StoreError, versioned};

const NAME: &str = "heartbeat.json";
pub const INTERVAL: Duration = Duration::from_secs(2);
/// A run that has been silent for this many seconds counts as dead.
const SILENCE: i64 = 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Beat {
    pub generation: u64,
    pub at: Timestamp,
    /// When the run last worked out its figures.
    pub as_of: Option<Timestamp>,
    pub paused: Option<String>,
    pub progress: Progress,
    pub metrics: Metrics,
}

impl Beat {
    /// The last one, unless its run is dead.
    pub async fn read(state: &Store) -> Result<Option<Self>, Fault> {
        Ok(Self::last(state).await?.filter(Self::is_recent))
    }

    /// A run that ends in good order leaves none.
    pub async fn last(state: &Store) -> Result<Option<Self>, Fault> {
        let stored = state.read(NAME).await?;
        Ok(stored.and_then(|(bytes, _)| versioned::decode(&bytes, String::new()).ok()))
    }

    pub fn is_recent(&self) -> bool {
        is_recent(self.at)
    }
}

/// A sign of life from the future comes from another clock, and proves nothing.
pub fn is_recent(at: Timestamp) -> bool {
    Timestamp::now().seconds().abs_diff(at.seconds()) < SILENCE.unsigned_abs()
}

/// Tells whether a run is alive by watching its heartbeat change, which needs no two clocks to agree.
#[derive(Default)]
pub struct Pulse(Option<(Generation, Instant)>);

impl Pulse {
    pub async fn is_alive(&mut self, state: &Store) -> Result<bool, Fault> {
        let Some(beat) = state.find(NAME).await? else { return Ok(false) };
        self.0.take_if(|(known, _)| *known != beat.generation);
        let (_, since) = self.0.get_or_insert((beat.generation, Instant::now()));
        Ok(since.elapsed().as_secs() < SILENCE.unsigned_abs())
    }
}

pub struct Heart {
    state: Store,
    generation: u64,
    status: watch::Receiver<Status>,
    /// The status stands still while the run waits for its target, so that is asked directly.
    target: Option<Arc<SchemaCache>>,
    stored: Option<Generation>,
    vitals: Vitals,
}

impl Heart {
    pub fn new(
        state: Store,
        generation: u64,
        status: watch::Receiver<Status>,
        target: Option<Arc<SchemaCache>>,
    ) -> Self {
        Self { state, generation, status, target, stored: None, vitals: Vitals::default() }
    }

    /// Beats until the run is fenced, or the store refuses it.
    pub async fn beat(&mut self) -> Fault {
        loop {
            // A write that stalls must not pass for the run's death.
            match tokio::time::timeout(INTERVAL, self.beat_once()).await {
                Ok(Err(fault)) => return fault,
                Ok(Ok(())) => tokio::time::sleep(INTERVAL).await,
                Err(_) => {}
            }
        }
    }

    async fn beat_once(&mut self) -> Result<(), Fault> {
        loop {
            let (status, target) = (self.status.borrow().clone(), self.target.as_ref());
            let writes = target.map_or_else(Writes::default, |catalog| Writes {
                trouble: catalog.trouble(),
                silent_since: catalog.target.silent_since(),
                rows: Some(catalog.written.load(Ordering::Relaxed)),
            });
            let beat = self.vitals.beat(status, writes, Timestamp::now());
            let beat = Beat { generation: self.generation, ..beat };
            match self.state.jot(NAME, versioned::encode(&beat), self.stored).await {
                Err(StoreError::Conflict { .. }) => {}
                stored => {
                    self.stored = Some(stored?);
                    return Ok(());
                }
            }
            self.stored = self.state.find(NAME).await?.map(|object| object.generation);
            if Head::read(&self.state).await?.is_none_or(|head| head.generation != self.generation)
            {
                return Err(JobError::Fenced.into());
            }
        }
    }

    /// Removes the heartbeat, so that others need not wait for it to expire. A failure is harmless.
    pub async fn stop(self) {
        let state = self.state.impatient();
        if let Ok(Some(beat)) = Beat::last(&state).await
            && beat.generation == self.generation
        {
            let _ = state.delete(NAME).await;
        }
    }
}
