//! The newest transaction at the start of each lineage, which dates that lineage's copies.
//!
//! It is kept in the job's state, where the workers of every process find it.

use serde::{Deserialize, Serialize};

use super::clock;
use crate::model::Fault;
use crate::store::{Store, StoreError, versioned};

#[derive(Clone)]
pub struct Lineages(Store);

#[derive(Serialize, Deserialize)]
struct Start {
    transaction: u64,
}

impl Lineages {
    pub fn new(state: &Store) -> Self {
        Self(state.child("lineages"))
    }

    pub async fn has_any(&self) -> Result<bool, Fault> {
        Ok(!self.0.list("").await?.is_empty())
    }

    /// Unless `is_new`, an earlier run may have recorded it, and then that stands and is given.
    pub async fn record(&self, lineage: u32, transaction: u64, is_new: bool) -> Result<u64, Fault> {
        let bytes = versioned::encode(&Start { transaction });
        let written = match is_new {
            true => self.0.write(&name(lineage), bytes).await,
            false => self.0.swap(&name(lineage), bytes, None).await.map(drop),
        };
        match written {
            Err(StoreError::Conflict { .. }) => self.start(lineage).await,
            written => Ok(written.map(|()| transaction)?),
        }
    }

    /// A lineage that is forgotten has only letters left, whose rows are then older than any other.
    async fn start(&self, lineage: u32) -> Result<u64, Fault> {
        let found = versioned::read::<Start>(&self.0, &name(lineage)).await?;
        Ok(found.map_or(0, |(start, _)| start.transaction))
    }

    /// The commit timestamp of a tick of the lineage's copies.
    pub async fn commit_ts(&self, lineage: u32, tick: u64) -> Result<u64, Fault> {
        clock::commit_ts(lineage, self.start(lineage).await?, tick)
    }

    pub async fn forget_before(&self, lineage: u32) -> Result<(), Fault> {
        for object in self.0.list("").await?.iter().filter(|object| object.name < name(lineage)) {
            self.0.delete(&object.name).await?;
        }
        Ok(())
    }
}

fn name(lineage: u32) -> String {
    format!("{lineage:010}.json")
}
