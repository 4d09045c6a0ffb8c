//! How a cutover learns which rows the job writes: it leaves a request under `state.path`, and
//! the job's [`recorder`] answers with a note for each commit.
//!
//! A job removes a request that has not been renewed, so that a killed cutover costs it nothing.
//! The cutover notices that by the object's generation, so no clock decides whether a proof holds.

pub mod recorder;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::JoinSet;

use crate::db::driver::{LiveError, cells};
use crate::model::{Fault, Row};
use crate::store::{Generation, Store, StoreError, versioned};

pub const FOLDER: &str = "cutover/";
pub const REQUEST: &str = "cutover/watch.json";
/// A job looks for a request when it has not done so for this long.
pub const FRESH: Duration = Duration::from_secs(1);
pub const LAPSES_AFTER_SECONDS: i64 = 600;
const RENEW_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: String,
    /// The target's tables, each with the columns that the source's foreign keys refer to.
    pub tables: BTreeMap<String, Vec<String>>,
}

/// What one commit does, by the target's table.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub tables: BTreeMap<String, Touched>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Touched {
    /// The rows that it writes or deletes, and those that the target's cascades reach.
    #[serde(with = "cells::many")]
    pub keys: Vec<Row>,
    /// What the requested columns held, in the rows that go and those where they change.
    #[serde(with = "cells::many")]
    pub released: Vec<Row>,
}

impl Request {
    pub fn notes(&self) -> String {
        format!("{FOLDER}{}/", self.id)
    }
}

pub struct Watch {
    state: Store,
    pub request: Request,
    generation: Arc<Mutex<Generation>>,
    renewing: JoinSet<Result<(), Fault>>,
}

impl Watch {
    /// Every commit that ends after its return is noted. It takes over from another cutover.
    pub async fn begin(
        state: &Store,
        tables: BTreeMap<String, Vec<String>>,
    ) -> Result<Self, Fault> {
        clear(state).await?;
        let request = Request { id: format!("{:016x}", fastrand::u64(..)), tables };
        let generation = Arc::new(Mutex::new(swap(state, &request, None).await?));
        let mut renewing = JoinSet::new();
        renewing.spawn(renew(state.clone(), request.clone(), generation.clone()));
        tokio::time::sleep(FRESH).await;
        Ok(Self { state: state.clone(), request, generation, renewing })
    }

    /// Hands over the notes that were left since the last call, and says how many there were.
    pub async fn take(&self, mut each: impl FnMut(Note)) -> Result<usize, Fault> {
        let notes = self.state.list(&self.request.notes()).await?;
        for object in &notes {
            each(versioned::read(&self.state, &object.name).await?.ok_or_else(lapsed)?.0);
            self.state.delete(&object.name).await?;
        }
        let generation = self.generation.lock().await;
        match self.state.find(REQUEST).await? {
            Some(object) if object.generation == *generation => Ok(notes.len()),
            _ => Err(lapsed()),
        }
    }

    pub async fn end(mut self) -> Result<(), Fault> {
        self.renewing.shutdown().await;
        match versioned::read::<Request>(&self.state, REQUEST).await? {
            Some((request, _)) if request.id != self.request.id => Ok(()),
            _ => Ok(clear(&self.state).await?),
        }
    }
}

/// Removes the request and then its notes, so that whoever misses a note also misses the request.
pub async fn clear(state: &Store) -> Result<(), StoreError> {
    state.delete(REQUEST).await?;
    for object in state.list(FOLDER).await? {
        state.delete(&object.name).await?;
    }
    Ok(())
}

async fn renew(
    state: Store,
    request: Request,
    generation: Arc<Mutex<Generation>>,
) -> Result<(), Fault> {
    loop {
        tokio::time::sleep(RENEW_EVERY).await;
        let mut generation = generation.lock().await;
        *generation = swap(&state, &request, Some(*generation)).await?;
    }
}

async fn swap(
    state: &Store,
    request: &Request,
    expected: Option<Generation>,
) -> Result<Generation, Fault> {
    match state.swap(REQUEST, versioned::encode(request), expected).await {
        Err(StoreError::Conflict { .. }) => Err(lapsed()),
        result => Ok(result?),
    }
}

fn lapsed() -> Fault {
    let message = "the job no longer tells this cutover what it writes: another cutover has begun, \
                   the target's schema has changed, or this one was held up; start it again";
    LiveError::Failed(message.into()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_forms_are_stable() {
        let golden: Vec<_> = include_str!("../../../tests/verify/watch-1.json").lines().collect();
        let request: Request = versioned::decode(golden[0].as_bytes(), String::new()).unwrap();
        let note: Note = versioned::decode(golden[1].as_bytes(), String::new()).unwrap();
        assert_eq!([versioned::encode(&request), versioned::encode(&note)], golden[..]);
    }
}
