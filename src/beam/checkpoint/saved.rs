//! What a node says of its state, so that a checkpoint of another is refused.

use serde::de::DeserializeOwned;

use super::changes::decode_first;
use super::shape::{SELF_DESCRIBING, shape_of};
use crate::beam::transforms::hash_of;
use crate::beam::{BoxError, Key};

#[derive(Clone)]
pub struct Saved {
    what: String,
    types: Vec<SavedType>,
    /// Given an entry's key, the hash that picks its worker.
    pub route: fn(&[u8]) -> Result<u64, BoxError>,
}

/// One of the types that a node's entries are made of.
#[derive(Clone, Copy)]
pub struct SavedType {
    name: &'static str,
    shape: fn() -> Option<u64>,
}

impl SavedType {
    pub fn of<T: DeserializeOwned>() -> Self {
        Self { name: std::any::type_name::<T>(), shape: shape_of::<T> }
    }
}

impl Saved {
    pub fn on_first_worker(what: impl Into<String>) -> Self {
        Self { what: what.into(), types: Vec::new(), route: |_| Ok(0) }
    }

    /// State whose entries any worker can take.
    pub fn anywhere(what: &str) -> Self {
        Self { route: |key| Ok(hash_of(&key)), ..Self::on_first_worker(what) }
    }

    /// State whose entries' keys begin with the `K` that the node's input is exchanged by.
    pub fn by_key<K: Key>(what: &str) -> Self {
        let route = |key: &[u8]| Ok(hash_of(&decode_first::<K>(key)?));
        Self { route, ..Self::on_first_worker(what) }.of::<K>()
    }

    pub fn of<T: DeserializeOwned>(self) -> Self {
        self.with(Some(SavedType::of::<T>()))
    }

    pub fn with(mut self, saved_type: Option<SavedType>) -> Self {
        self.types.extend(saved_type);
        self
    }

    /// What it is, with the names of its types.
    pub fn kind(&self) -> String {
        let names = Vec::from_iter(self.types.iter().map(|it| short_name(it.name))).join(", ");
        if names.is_empty() { self.what.clone() } else { format!("{} of ({names})", self.what) }
    }

    /// The shapes of its types, or why one cannot be saved.
    pub fn shapes(&self) -> Result<Vec<String>, String> {
        let shape = |it: &SavedType| {
            let refusal = || format!("`{}` {SELF_DESCRIBING}", short_name(it.name));
            (it.shape)().map(|shape| format!("{shape:016x}")).ok_or_else(refusal)
        };
        self.types.iter().map(shape).collect()
    }
}

/// A type's name without its modules, which a new compiler or a tidy-up may change.
pub fn short_name(name: &str) -> String {
    let is_in_path = |letter: char| letter.is_alphanumeric() || "_:{}".contains(letter);
    let parts = name.split_inclusive(|letter| !is_in_path(letter));
    parts.map(|part| part.rsplit("::").next().unwrap_or(part)).collect()
}
