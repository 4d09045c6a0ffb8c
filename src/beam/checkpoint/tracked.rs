//! A map that knows which of its keys changed since it was last saved.

use std::collections::hash_map::Entry;
use std::hash::Hash;

use foldhash::HashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Changes;
use crate::beam::engine::Step;

pub struct Tracked<K, V> {
    slots: HashMap<K, Slot<V>>,
    /// False in a run without checkpoints, where the two lists stay empty.
    tracks: bool,
    changed: Vec<K>,
    /// Only keys that were saved.
    removed: Vec<K>,
}

struct Slot<V> {
    value: V,
    is_changed: bool,
    is_saved: bool,
}

impl<K: Clone + Hash + Eq, V> Tracked<K, V> {
    pub fn new(tracks: bool) -> Self {
        Self { slots: HashMap::default(), tracks, changed: Vec::new(), removed: Vec::new() }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.slots.get(key).map(|slot| &slot.value)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        let slot = self.slots.get_mut(key)?;
        if self.tracks && !std::mem::replace(&mut slot.is_changed, true) {
            self.changed.push(key.clone());
        }
        Some(&mut slot.value)
    }

    pub fn get_or_insert(&mut self, key: K, create: impl FnOnce(&K) -> V) -> &mut V {
        let entry = self.slots.entry(key);
        if self.tracks && !matches!(&entry, Entry::Occupied(slot) if slot.get().is_changed) {
            self.changed.push(entry.key().clone());
        }
        let new = |key: &K| Slot { value: create(key), is_changed: true, is_saved: false };
        let slot = entry.or_insert_with_key(new);
        slot.is_changed = true;
        &mut slot.value
    }

    pub fn remove(&mut self, key: &K) {
        if let Some((key, Slot { is_saved: true, .. })) = self.slots.remove_entry(key) {
            self.removed.push(key);
        }
    }

    pub fn restore(&mut self, key: K, value: V) {
        self.slots.insert(key, Slot { value, is_changed: false, is_saved: true });
    }

    /// Hands `write` each key that changed, with its value unless it was removed.
    pub fn save(&mut self, mut write: impl FnMut(&K, Option<&V>) -> Step) -> Step {
        std::mem::take(&mut self.removed).iter().try_for_each(|key| write(key, None))?;
        for key in std::mem::take(&mut self.changed) {
            if let Some(slot) = self.slots.get_mut(&key).filter(|slot| slot.is_changed) {
                (slot.is_changed, slot.is_saved) = (false, true);
                write(&key, Some(&slot.value))?;
            }
        }
        Ok(())
    }

    /// Saves keys and values as they are.
    pub fn save_whole(&mut self, changes: &mut Changes) -> Step
    where
        K: Serialize + DeserializeOwned,
        V: Serialize + DeserializeOwned,
    {
        self.save(|key, value| match value {
            Some(value) => changes.put::<K, V>(key, value),
            None => changes.delete(key),
        })
    }

    /// The keys that a checkpoint has.
    pub fn saved_keys(&self) -> impl Iterator<Item = &K> {
        let saved = self.slots.iter().filter(|(_, slot)| slot.is_saved);
        saved.map(|(key, _)| key).chain(&self.removed)
    }

    pub fn into_entries(self) -> impl Iterator<Item = (K, V)> {
        self.slots.into_iter().map(|(key, slot)| (key, slot.value))
    }
}
