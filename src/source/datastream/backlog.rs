//! Files that were found and are not finished.

use std::cmp::Ordering;
use std::collections::binary_heap::PeekMut;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use super::finder::File;
use super::leases::Receipt;
use super::listing::{Run, age};
use super::position::FileId;
use crate::model::Fault;
use crate::store::{Object, Store};

#[derive(Default)]
pub struct Backlog {
    /// What no reader has been given. No run here is empty.
    waiting: BinaryHeap<Waiting>,
    /// Those, and the files that a reader or an unfinished slice has.
    claimed: BTreeSet<FileId>,
    /// The notifications that wait on a file.
    receipts: HashMap<FileId, Vec<Receipt>>,
}

impl Backlog {
    /// Adds the files that are not on their way already, and gives their bytes.
    pub fn add(&mut self, store: &Store, mut objects: Vec<Object>) -> Result<u64, Fault> {
        objects.retain(|object| self.claimed.insert(File::id(store, object)));
        let bytes = objects.iter().map(|object| object.size).sum();
        if !objects.is_empty() {
            self.waiting.push(Waiting(store.clone(), Run::of(objects)?));
        }
        Ok(bytes)
    }

    pub fn hold(&mut self, file: FileId, receipt: Receipt) {
        self.receipts.entry(file).or_default().push(receipt);
    }

    /// The oldest file that waits. It stays claimed until it is released.
    pub fn pop(&mut self) -> Result<Option<File>, Fault> {
        let Some(mut oldest) = self.waiting.peek_mut() else { return Ok(None) };
        let Waiting(store, run) = &mut *oldest;
        let file = run.pop()?.map(|object| File::new(store, object));
        if run.first().is_none() {
            PeekMut::pop(oldest);
        }
        Ok(file)
    }

    /// Forgets a file, and gives the notifications that waited on it.
    pub fn release(&mut self, file: FileId) -> Vec<Receipt> {
        self.claimed.remove(&file);
        self.receipts.remove(&file).unwrap_or_default()
    }
}

/// The greatest has the oldest file.
struct Waiting(Store, Run);

impl Ord for Waiting {
    fn cmp(&self, other: &Self) -> Ordering {
        other.1.first().map(age).cmp(&self.1.first().map(age))
    }
}

impl PartialOrd for Waiting {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiting {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Waiting {}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Timestamp;
    use crate::store::Generation;

    #[test]
    fn files_come_once_and_oldest_first_from_any_runs() {
        let (store, mut backlog) = (Store::local("input".as_ref()), Backlog::default());
        let file = |second: i64| Object {
            name: format!("file {second}"),
            size: 2,
            generation: Generation(second),
            modified: Timestamp::new(second, 0),
        };
        let mut files: Vec<_> = (0..2_000).chain(500..900).map(file).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut files);
        let bytes = files.chunks(700).map(|run| backlog.add(&store, run.to_vec()).unwrap());
        assert_eq!(bytes.sum::<u64>(), 4_000);
        let popped = std::iter::from_fn(|| backlog.pop().unwrap()).map(|file| file.object);
        assert!(popped.eq((0..2_000).map(file)));
    }
}
