//! An object that only the latest run may replace.
//!
//! A run claims the object by rewriting it with a higher generation, and saves by compare-and-swap
//! on what it last wrote. So each claim makes every earlier run's next save fail.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Generation, Store, StoreError, versioned};
use crate::model::Fault;

#[derive(Clone)]
pub struct Fenced {
    store: Store,
    name: &'static str,
    stored: Generation,
}

/// A swap whose reply was lost knows itself by its bytes, so no two claims may have the same.
#[derive(Serialize)]
struct Claim<'a, T> {
    nonce: u64,
    #[serde(flatten)]
    content: &'a T,
}

impl Fenced {
    /// Replaces the object with what `admit` makes of it, and raises its `generation`.
    pub async fn claim<T: Serialize + DeserializeOwned>(
        store: &Store,
        name: &'static str,
        admit: impl Fn(Option<T>) -> Result<T, Fault>,
        generation: fn(&mut T) -> &mut u64,
    ) -> Result<(Self, T), Fault> {
        loop {
            let (found, stored) = versioned::read::<T>(store, name).await?.unzip();
            let mut raised = admit(found)?;
            *generation(&mut raised) += 1;
            let claim = versioned::encode(&Claim { nonce: fastrand::u64(..), content: &raised });
            match store.swap(name, claim, stored).await {
                Err(StoreError::Conflict { .. }) => {}
                stored => {
                    return Ok((Self { store: store.clone(), name, stored: stored? }, raised));
                }
            }
        }
    }

    /// Gives false, and saves nothing, if a later run has claimed the object.
    pub async fn save(&mut self, content: &impl Serialize) -> Result<bool, StoreError> {
        match self.store.swap(self.name, versioned::encode(content), Some(self.stored)).await {
            Err(StoreError::Conflict { .. }) => return Ok(false),
            stored => self.stored = stored?,
        }
        Ok(true)
    }
}
