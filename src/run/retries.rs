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
    /// By id.
    letters: BTreeMap<u64, (Arc<Letter>, Held)>,
    /// The files that hold a resolved letter.
    outdated: BTreeSet<Arc<str>>,
}

/// What holds a letter, beside memory.
enum Held {
    Nowhere,
    InRewrite,
    InFile(Arc<str>),
}

/// The letters that one checkpoint writes.
pub struct Rewrite {
    letters: Vec<(u64, Arc<Letter>)>,
    files: Vec<Arc<str>>,
}

impl Rewrite {
    /// Says whether there were any.
    pub async fn write(&mut self, folder: &Folder, stamp: &Stamp) -> Result<bool, Fault> {
        for (number, some) in self.letters.chunks(LETTERS_A_FILE).enumerate() {
            let letters: Vec<&Letter> = some.iter().map(|(_, letter)| &**letter).collect();
            let file = folder.write(stamp, &format!("r{number}"), Tag::Retry, &letters).await?;
            self.files.push(file.name.into());
        }
        Ok(!self.letters.is_empty())
    }
}

impl Retries {
    /// Takes an epoch's changes, and counts them in the ledger.
    pub fn update(&mut self, released: Vec<u64>, held: Vec<WaitingChange>, ledger: &mut Tally) {
        let (mut rows, mut gone) = (self.rows.lock(), Tally::default());
        for id in released {
            rows.remove(&id);
            if let Some((letter, held)) = self.letters.remove(&id) {
                gone.add_letter(&letter);
                if let Held::InFile(file) = held {
                    self.outdated.insert(file);
                }
            }
        }
        ledger.remove_letters(&gone);
        for WaitingChange { id, letter, shape, row } in held {
            ledger.add_letter(&letter);
            rows.insert(id, (shape, row));
            self.letters.insert(id, (Arc::new(letter), Held::Nowhere));
        }
    }

    /// What is not durable yet. The files that it replaces are added to `retired`.
    pub fn rewrite(&mut self, retired: &mut Vec<String>) -> Rewrite {
        let (outdated, mut letters) = (std::mem::take(&mut self.outdated), Vec::new());
        for (&id, (letter, held)) in &mut self.letters {
            if !matches!(held, Held::InFile(file) if !outdated.contains(file)) {
                letters.push((id, letter.clone()));
                *held = Held::InRewrite;
            }
        }
        retired.extend(outdated.iter().map(|name| name.to_string()));
        Rewrite { letters, files: Vec::new() }
    }

    /// Notes the new files. One whose letter was resolved while it was written is outdated already.
    pub fn written(&mut self, Rewrite { letters, files }: Rewrite) {
        for (some, file) in letters.chunks(LETTERS_A_FILE).zip(files) {
            for (id, _) in some {
                match self.letters.get_mut(id) {
                    Some((_, held @ Held::InRewrite)) => *held = Held::InFile(file.clone()),
                    _ => _ = self.outdated.insert(file.clone()),
                }
            }
        }
    }

    pub fn oldest(&self) -> Option<Timestamp> {
        self.letters.values().filter_map(|(letter, _)| letter.waiting_since).min()
    }
}
