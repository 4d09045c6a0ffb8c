//! The jobs, and the lease on running them, in one stored object.
//!
//! Every write is a compare-and-swap of that object, so a server that has lost the lease cannot
//! edit a job. An edit is made on a copy, stored, and only then shown. A standby needs no common
//! clock: it takes over once it has itself seen the object unchanged for the length of the lease.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};

use super::error::ControlError;
use crate::store::{Generation, Store, StoreError};

pub(super) const NAME: &str = "registry.json";
const FORMAT: u32 = 1;
/// A standby looks at least this often, however long its own lease would be.
const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

pub type Jobs = BTreeMap<String, Entry>;
pub type Edit<'a> = &'a (dyn Fn(&mut Jobs) -> Result<(), ControlError> + Sync);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// As it was sent.
    pub pipeline: String,
    pub state: Wanted,
    /// Why it failed.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wanted {
    Running,
    Paused,
    Failed,
    Finished,
}

#[derive(Serialize, Deserialize)]
struct Document {
    format: u32,
    lease: Option<Lease>,
    jobs: Arc<Jobs>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Lease {
    holder: u64,
    address: String,
    millis: u64,
    /// Makes each write differ from the last.
    writes: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Role {
    /// It does not know yet whether the lease's holder is alive.
    #[default]
    Undecided,
    /// Jobs may run until then, which is before any standby takes over.
    Leader {
        until: Instant,
    },
    Standby {
        leader: String,
    },
}

/// What readers see. It never changes; another takes its place.
#[derive(Clone, Debug, Default)]
pub struct View {
    pub role: Role,
    pub jobs: Arc<Jobs>,
}

impl View {
    pub fn leads(&self) -> bool {
        matches!(self.role, Role::Leader { until } if Instant::now() < until)
    }
}

pub struct Registry {
    store: Store,
    term: Duration,
    view: watch::Sender<View>,
    /// Held for the whole of each write.
    known: Mutex<Known>,
}

struct Known {
    own: Lease,
    /// The stored object's generation, and since when this server has seen it.
    seen: Option<(Generation, Instant)>,
}

impl Registry {
    /// `address` tells a standby's callers where the leader is; `term` is the lease's length.
    pub fn new(store: &Store, address: String, term: Duration) -> Self {
        let millis = u64::try_from(term.as_millis()).unwrap_or(u64::MAX);
        let own = Lease { holder: fastrand::u64(..1 << 53), address, millis, writes: 0 };
        let known = Mutex::new(Known { own, seen: None });
        Self { store: store.impatient(), term, view: watch::Sender::default(), known }
    }

    pub fn view(&self) -> View {
        self.view.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    /// Renews or waits for the lease, until an error comes that waiting does not mend.
    pub async fn keep(&self) -> ControlError {
        loop {
            match self.attend().await {
                Ok(()) => {}
                Err(ControlError::Unavailable(why)) => tracing::warn!("{why}"),
                Err(error) => return error,
            }
            let until_renewal = self.term / 5;
            let pause =
                if self.has_led() { until_renewal } else { until_renewal.min(BETWEEN_LOOKS) };
            tokio::time::sleep(pause).await;
        }
    }

    /// Takes or renews the lease if it may, and otherwise shows what the leader has stored.
    pub async fn attend(&self) -> Result<(), ControlError> {
        let mut known = self.known.lock().await;
        let Some((Document { lease, jobs, .. }, generation)) = self.read().await? else {
            known.seen = None;
            return self.write(&mut known, self.view().jobs, true).await;
        };
        let earlier = known.seen;
        let since = earlier.filter(|(seen, _)| *seen == generation).map(|(_, since)| since);
        known.seen = Some((generation, since.unwrap_or_else(Instant::now)));
        let lapsed = |lease: &Lease| {
            since.is_some_and(|since| since.elapsed() >= Duration::from_millis(lease.millis))
        };
        match lease {
            // The jobs in memory replace the stored ones. That undoes a write which landed although
            // it was reported as failed.
            Some(lease) if lease.holder == known.own.holder && self.has_led() => {
                self.write(&mut known, self.view().jobs, true).await
            }
            Some(lease) if lease.holder != known.own.holder && !lapsed(&lease) => {
                let is_alive = earlier.is_some() && since.is_none();
                let role = match self.view().role {
                    Role::Undecided if !is_alive => Role::Undecided,
                    _ => Role::Standby { leader: lease.address },
                };
                self.view.send_replace(View { role, jobs });
                Ok(())
            }
            _ => {
                self.write(&mut known, jobs, true).await?;
                tracing::info!("this server now runs the jobs");
                Ok(())
            }
        }
    }

    fn has_led(&self) -> bool {
        matches!(self.view().role, Role::Leader { .. })
    }

    /// Refuses an edit that another server must make.
    pub fn check_leads(&self) -> Result<(), ControlError> {
        let why = match self.view() {
            view if view.leads() => return Ok(()),
            View { role: Role::Standby { leader }, .. } => {
                format!("this server stands by; send changes to the one on {leader}")
            }
            _ => "this server does not hold the lease; try again".into(),
        };
        Err(ControlError::Unavailable(why))
    }

    /// If `change` or the write fails, nothing changes.
    pub async fn edit(&self, change: Edit<'_>) -> Result<(), ControlError> {
        let mut known = self.known.lock().await;
        self.check_leads()?;
        let mut jobs = Jobs::clone(&self.view().jobs);
        change(&mut jobs)?;
        self.write(&mut known, Arc::new(jobs), true).await
    }

    /// Lets a standby take over at once.
    pub async fn resign(&self) -> Result<(), ControlError> {
        let mut known = self.known.lock().await;
        if self.has_led() { self.write(&mut known, self.view().jobs, false).await } else { Ok(()) }
    }

    async fn write(
        &self,
        known: &mut Known,
        jobs: Arc<Jobs>,
        keeps_lease: bool,
    ) -> Result<(), ControlError> {
        known.own.writes += 1;
        let document =
            Document { format: FORMAT, lease: keeps_lease.then(|| known.own.clone()), jobs };
        let bytes = Bytes::from(serde_json::to_vec(&document).unwrap_or_default());
        let started = Instant::now();
        let swap =
            self.store.swap(NAME, bytes.clone(), known.seen.map(|(generation, _)| generation));
        let generation = match self.in_time(swap).await {
            Ok(generation) => generation,
            // The write may have landed although its reply was lost.
            Err(error) => match self.in_time(self.store.read(NAME)).await {
                Ok(Some((stored, generation))) if stored == bytes => generation,
                _ => return Err(error),
            },
        };
        known.seen = Some((generation, started));
        let until = started + self.term * 4 / 5;
        let role = if keeps_lease { Role::Leader { until } } else { Role::Undecided };
        self.view.send_replace(View { role, jobs: document.jobs });
        Ok(())
    }

    async fn read(&self) -> Result<Option<(Document, Generation)>, ControlError> {
        let Some((bytes, generation)) = self.in_time(self.store.read(NAME)).await? else {
            return Ok(None);
        };
        let location = self.store.location(NAME);
        let stored: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if let Some(format) = stored["format"].as_u64().filter(|&format| format > FORMAT.into()) {
            return Err(ControlError::Usage(format!(
                "{location} has format {format}, and this release reads {FORMAT}; use the release that wrote it"
            )));
        }
        let document = serde_json::from_value(stored).map_err(|_| {
            ControlError::Usage(format!(
                "{location} is no registry of jobs; restore it, or choose another --state"
            ))
        })?;
        Ok(Some((document, generation)))
    }

    async fn in_time<T>(
        &self,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, ControlError> {
        let passing =
            |why: &str| ControlError::Unavailable(format!("{} {why}", self.store.location(NAME)));
        match timeout(self.term, call).await {
            Ok(Err(StoreError::Conflict { .. })) => {
                Err(passing("was changed meanwhile; try again"))
            }
            Ok(result) => Ok(result?),
            Err(_) => Err(passing("does not answer")),
        }
    }
}
