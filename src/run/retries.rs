//! Keeps the changes that wait in memory durable, in files under `retry/`.
//!
//! They are written with the checkpoint, so a change that is resolved within a second leaves no
//! file. A file is written anew, without them, once some of its letters are resolved.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::dead_letter::{Folder, Letter, Stamp, Tally};
use crate::model::{Fault, Tag, Timestamp};
use crate::sink::WaitingRows;
use crate::sink::guarded::repair::WaitingChange;

/// Small files keep it cheap to write one anew.
const LETTERS_A_FILE: usize = 1_000;

#[derive(Default)]
pub struct Retries {
    pub rows: WaitingRows,
    /// By id, each with the file that holds it.
    letters: BTreeMap<u64, (Letter, Option<Arc<str>>)>,
    /// The files that hold a resolved letter.
    outdated: BTreeSet<Arc<str>>,
}

impl Retries {
    /// Takes an epoch's changes, and counts them in the ledger.
    pub fn update(&mut self, released: Vec<u64>, held: Vec<WaitingChange>, ledger: &mut Tally) {
        let (mut rows, mut gone) = (self.rows.lock(), Tally::default());
        for id in released {
            rows.remove(&id);
            if let Some((letter, file)) = self.letters.remove(&id) {
                gone.add_letter(&letter);
                self.outdated.extend(file);
            }
        }
        ledger.remove_letters(&gone);
        for WaitingChange { id, letter, shape, row } in held {
            ledger.add_letter(&letter);
            rows.insert(id, (shape, row));
            self.letters.insert(id, (letter, None));
        }
    }

    /// Writes what is not durable yet, and says whether there was any. The files that this
    /// replaces are added to `retired`.
    pub async fn write(
        &mut self,
        folder: &Folder,
        stamp: &Stamp,
        retired: &mut Vec<String>,
    ) -> Result<bool, Fault> {
        let outdated = std::mem::take(&mut self.outdated);
        let is_due = |(_, file): &&mut (Letter, Option<Arc<str>>)| {
            file.as_ref().is_none_or(|file| outdated.contains(file))
        };
        let mut due: Vec<_> = self.letters.values_mut().filter(is_due).collect();
        for (number, some) in due.chunks_mut(LETTERS_A_FILE).enumerate() {
            let letters: Vec<&Letter> = some.iter().map(|(letter, _)| letter).collect();
            let name: Arc<str> =
                folder.write(stamp, &format!("r{number}"), Tag::Retry, &letters).await?.name.into();
            some.iter_mut().for_each(|(_, file)| *file = Some(name.clone()));
        }
        retired.extend(outdated.iter().map(|name| name.to_string()));
        Ok(!due.is_empty())
    }

    pub fn oldest(&self) -> Option<Timestamp> {
        self.letters.values().filter_map(|(letter, _)| letter.waiting_since).min()
    }
}
