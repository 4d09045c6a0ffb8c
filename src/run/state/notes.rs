//! What commands leave under `state.path` for the job's state: why a run failed, and what `verify`
//! found. Nothing depends on them for safety.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::beam::ErrorKind;
use crate::config::PipelineFile;
use crate::connect;
use crate::model::{Fault, Timestamp};
use crate::run::checkpoint::Head;
use crate::run::error::JobError;
use crate::run::heartbeat::Beat;
use crate::store::{Store, versioned};

const FAILURE: &str = "failure.json";
const VERIFICATION: &str = "verify/last.json";
/// A run that has failed must not hang on a store that may be the cause.
const PATIENCE: Duration = Duration::from_secs(5);

/// Why a run ended. It holds until the next one takes the checkpoint.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The checkpoint's, when the run ended.
    pub generation: u64,
    pub at: Timestamp,
    pub cause: String,
}

impl Failure {
    pub(super) async fn read(state: &Store) -> Result<Option<Self>, Fault> {
        read(state, FAILURE).await
    }

    /// `generation` is the run's own, or 0 if it never took the checkpoint.
    pub async fn note(file: &PipelineFile, generation: u64, fault: &Fault) {
        use JobError::{Dataflow, Fenced, Sealed};
        if let Some(Fenced | Sealed | Dataflow { kind: ErrorKind::PeerLost, .. }) =
            fault.downcast_ref()
        {
            return;
        }
        let noting = async {
            let state = connect::state(file).await?.impatient();
            let Some(head) = Head::read(&state).await? else { return Ok(()) };
            // A run that was refused says nothing of another job, or of a run that goes on.
            let is_own = head.generation == generation
                || (head.identity == connect::identity(file)
                    && Beat::read(&state).await?.is_none());
            if is_own {
                let (generation, at) = (head.generation, Timestamp::now());
                let failure = Self { generation, at, cause: fault.to_string() };
                state.write(FAILURE, versioned::encode(&failure)).await?;
            }
            Ok::<_, Fault>(())
        };
        if let Ok(Err(fault)) = tokio::time::timeout(PATIENCE, noting).await {
            tracing::debug!("cannot note the failure: {fault}");
        }
    }
}

/// The result of the last `verify`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Verification {
    pub finished: String,
    /// Whether none of the compared tables differs.
    pub equal: bool,
    /// Whether it was about every table.
    pub complete: bool,
    pub rows: u64,
    pub mismatches: u64,
    /// The result in a sentence.
    pub verdict: String,
}

impl Verification {
    pub(super) async fn read(state: &Store) -> Result<Option<Self>, Fault> {
        read(state, VERIFICATION).await
    }

    pub async fn save(&self, state: &Store) -> Result<(), Fault> {
        Ok(state.write(VERIFICATION, versioned::encode(self)).await?)
    }

    pub async fn forget(state: &Store) -> Result<(), Fault> {
        Ok(state.delete(VERIFICATION).await?)
    }
}

/// A note that cannot be decoded counts as missing.
async fn read<T: DeserializeOwned>(state: &Store, name: &str) -> Result<Option<T>, Fault> {
    Ok(state.read(name).await?.and_then(|(bytes, _)| versioned::decode(&bytes, String::new()).ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_forms_are_stable() {
        let golden: Vec<_> = include_str!("../../../tests/golden/notes-1.json").lines().collect();
        let failure: Failure = versioned::decode(golden[0].as_bytes(), String::new()).unwrap();
        let last: Verification = versioned::decode(golden[1].as_bytes(), String::new()).unwrap();
        assert_eq!([versioned::encode(&failure), versioned::encode(&last)], golden[..]);
    }
}
