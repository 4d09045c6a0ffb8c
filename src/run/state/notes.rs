//! What commands leave under `state.path` for the job's state: why a run has not begun or has failed,
//! what `verify` found, that `cutover` refused, and which step was taken last. Nothing depends on them
//! for safety.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::beam::ErrorKind;
use crate::config::PipelineFile;
use crate::connect;
use crate::model::{Fault, Remedy, Timestamp, Wait, WaitKind};
use crate::retry::telling_outages;
use crate::run::binding::lineage;
use crate::run::checkpoint::Head;
use crate::run::error::JobError;
use crate::run::heartbeat::{self, Beat};
use crate::run::status::Status;
use crate::store::{Store, versioned};

const STARTING: &str = "starting.json";
const FAILURE: &str = "failure.json";
const VERIFICATION: &str = "verify/last.json";
const REFUSAL: &str = "verify/refusal.json";
const DONE: &str = "done.json";
/// A command must not hang on a note, least of all where the store is what has failed.
const PATIENCE: Duration = Duration::from_secs(5);

/// Stands in for the heartbeat of a run that has yet to take the checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Starting {
    pub since: Timestamp,
    pub at: Timestamp,
    /// The last outage that it has met.
    pub outage: Option<String>,
}

impl Starting {
    pub(super) async fn read(state: &Store) -> Result<Option<Self>, Fault> {
        Ok(read::<Self>(state, STARTING).await?.filter(|it| heartbeat::is_recent(it.at)))
    }

    /// For a process that knows only when it began.
    pub fn since(since: Timestamp) -> Self {
        Self { since, at: since, outage: None }
    }

    pub fn wait(&self) -> Wait {
        let cause = match &self.outage {
            Some(outage) => format!("its process cannot start yet: {outage}"),
            None => "its process is starting. If that lasts, its log says what it waits for".into(),
        };
        WaitKind::Start.because(cause).since(self.since)
    }

    /// Keeps the note for as long as `opening` takes. A quick start leaves none.
    pub async fn during<T>(file: &PipelineFile, opening: impl Future<Output = T>) -> T {
        let (since, outages) = (Timestamp::now(), watch::Sender::new(None));
        let mut opening = Box::pin(telling_outages(outages.clone(), opening));
        let mut is_noted = false;
        let noting = async {
            loop {
                tokio::time::sleep(heartbeat::INTERVAL).await;
                let note = Self { since, at: Timestamp::now(), outage: outages.borrow().clone() };
                is_noted = true;
                attempt(file, |state| async move { write(&state, STARTING, &note).await }).await;
            }
        };
        let opened = tokio::select! {
            opened = &mut opening => opened,
            never = noting => never,
        };
        if is_noted {
            attempt(file, |state| async move { Ok(state.delete(STARTING).await?) }).await;
        }
        opened
    }
}

/// Why a run ended. It holds until the next one takes the checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The checkpoint's when the run ended, or 0 if there was none.
    pub generation: u64,
    pub at: Timestamp,
    pub cause: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remedy: Option<Remedy>,
}

impl Failure {
    /// The last one, if it holds for a checkpoint of this generation.
    pub async fn read(state: &Store, generation: u64) -> Result<Option<Self>, Fault> {
        Ok(read::<Self>(state, FAILURE).await?.filter(|it| it.generation == generation))
    }

    /// `None` for a fault that leaves the job well.
    pub fn of(fault: &Fault) -> Option<Self> {
        use JobError::{Dataflow, Fenced, Sealed};
        let (at, cause, remedy) = (Timestamp::now(), fault.to_string(), fault.remedy);
        match fault.downcast_ref() {
            Some(Fenced | Sealed | Dataflow { kind: ErrorKind::PeerLost, .. }) => None,
            _ => Some(Self { generation: 0, at, cause, remedy }),
        }
    }

    pub(super) fn wait(&self) -> Wait {
        Wait { remedy: self.remedy, ..WaitKind::Failed.because(&self.cause).since(self.at) }
    }

    /// `generation` is the run's own, or 0 if it never took the checkpoint.
    pub async fn note(self, file: &PipelineFile, generation: u64) {
        attempt(file, |state| async move {
            let head = Head::read_or_new(file).await?;
            // A run that was refused says nothing of another job, or of a run that goes on.
            let is_own = head.generation == generation
                || (head.identity == connect::identity(file)
                    && Beat::read(&state).await?.is_none());
            if is_own {
                write(&state, FAILURE, &Self { generation: head.generation, ..self }).await?;
            }
            Ok(())
        })
        .await;
    }
}

/// The result of the last comparison, by `verify`, `cutover` or `cutback`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verification {
    pub finished: String,
    /// Whether no table is known to differ.
    pub equal: bool,
    /// Whether it was about every table.
    pub complete: bool,
    /// This and the next two are of that comparison alone.
    pub rows: u64,
    pub mismatches: u64,
    /// Rows that changed too often to be compared.
    pub changing: u64,
    /// The result in a sentence.
    pub verdict: String,
    /// The tables that differ or could not be compared, with their mismatches.
    pub differing: BTreeMap<String, u64>,
    /// The job has copied a table since.
    pub outdated: bool,
    /// Tells whether it has.
    pub copies: Option<Copies>,
}

/// Changes whenever a live source copies a table again, or has rows of another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Copies {
    lineage: u32,
    tables: usize,
}

impl Copies {
    pub(super) fn of(status: &Status) -> Self {
        Self { lineage: lineage(status.position.as_ref()), tables: status.ledger.tables.len() }
    }
}

impl Verification {
    pub(super) async fn read(state: &Store) -> Result<Option<Self>, Fault> {
        read(state, VERIFICATION).await
    }

    /// Whether it found every row of today's tables equal.
    pub fn is_proof(&self) -> bool {
        self.equal && self.complete && self.changing == 0 && !self.outdated
    }

    /// What differed in the tables that were `left_out` still does.
    pub async fn save(mut self, state: &Store, left_out: &[String]) -> Result<(), Fault> {
        let mut earlier = Self::read(state).await?.unwrap_or_default().differing;
        earlier.retain(|table, _| left_out.contains(table));
        if !earlier.is_empty() {
            let names = Vec::from_iter(earlier.keys().map(|table| format!("`{table}`")));
            self.verdict += &format!(" Earlier, {} did not pass.", names.join(", "));
            self.equal = false;
            self.differing.append(&mut earlier);
        }
        self.copies = Some(Copies::of(&Status::read(state).await?));
        write(state, VERIFICATION, &self).await
    }

    pub async fn forget(state: &Store) -> Result<(), Fault> {
        Ok(state.delete(VERIFICATION).await?)
    }
}

/// The last `cutover` refused before it compared a row, for a cause that a person must mend.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refusal {
    pub at: Timestamp,
    /// `None` for what `check` lists.
    pub remedy: Option<Remedy>,
}

impl Refusal {
    pub(super) async fn read(state: &Store) -> Result<Option<Self>, Fault> {
        read(state, REFUSAL).await
    }

    pub async fn note(file: &PipelineFile, remedy: Option<Remedy>) {
        let refusal = Self { at: Timestamp::now(), remedy };
        attempt(file, |state| async move { write(&state, REFUSAL, &refusal).await }).await;
    }

    /// Forgets the last one if `is_mended` says so, and says whether it did.
    pub async fn forget_if(file: &PipelineFile, is_mended: fn(&Self) -> bool) -> bool {
        let mut is_forgotten = false;
        let forgotten = &mut is_forgotten;
        attempt(file, |state| async move {
            if Self::read(&state).await?.as_ref().is_some_and(is_mended) {
                state.delete(REFUSAL).await?;
                *forgotten = true;
            }
            Ok(())
        })
        .await;
        is_forgotten
    }
}

/// A step that leaves no trace in the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// `schema --apply`, without the last phase.
    Tables,
    Schema,
    Cleanup,
}

/// The last such step, so that it is not named again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Done {
    pub step: Step,
    pub at: Timestamp,
}

impl Done {
    pub(super) async fn read(state: &Store) -> Result<Option<Self>, Fault> {
        read(state, DONE).await
    }

    pub async fn note(file: &PipelineFile, step: Step) {
        let done = Self { step, at: Timestamp::now() };
        attempt(file, |state| async move { write(&state, DONE, &done).await }).await;
    }
}

/// A note that cannot be decoded counts as missing.
async fn read<T: DeserializeOwned>(state: &Store, name: &str) -> Result<Option<T>, Fault> {
    Ok(state.read(name).await?.and_then(|(bytes, _)| versioned::decode(&bytes, String::new()).ok()))
}

async fn write(state: &Store, name: &str, note: &impl Serialize) -> Result<(), Fault> {
    Ok(state.write(name, versioned::encode(note)).await?)
}

/// Changes a note, unless the store fails or is slow.
async fn attempt<Change: Future<Output = Result<(), Fault>>>(
    file: &PipelineFile,
    change: impl FnOnce(Store) -> Change,
) {
    let changing = async { change(connect::state(file).await?.impatient()).await };
    if let Ok(Err(fault)) = tokio::time::timeout(PATIENCE, changing).await {
        tracing::debug!("cannot note the job's state: {fault}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn again<T: Serialize + DeserializeOwned>(line: &str) -> bytes::Bytes {
        versioned::encode(&versioned::decode::<T>(line.as_bytes(), String::new()).unwrap())
    }

    #[test]
    fn the_stored_forms_are_stable() {
        let golden: Vec<_> = include_str!("../../../tests/golden/notes-1.json").lines().collect();
        let kinds = [
            again::<Failure>,
            again::<Verification>,
            again::<Starting>,
            again::<Done>,
            again::<Refusal>,
        ];
        assert_eq!(Vec::from_iter(kinds.iter().zip(&golden).map(|(it, line)| it(line))), golden);
    }
}
