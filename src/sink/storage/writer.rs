//! One worker's data files and their indexes.

use std::{collections::HashMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};

use super::Archive;
use crate::format::ticdc::layout::{self, Sequence};
use crate::format::ticdc::{Edit, Table};
use crate::model::{Fault, Timestamp};

const WRITES_AT_ONCE: usize = 16;
/// Past this many, a writer forgets its sequences and goes on under a new name.
const MOST_SEQUENCES: usize = 50_000;

/// Changes of one table, in the order in which a consumer must apply them.
#[derive(Clone, Debug)]
pub struct Rows {
    pub table: Arc<Table>,
    /// Copied rows have sequences of their own, so that timestamps never fall within one.
    pub are_copied: bool,
    /// Each with its commit timestamp.
    pub edits: Vec<(u64, Edit)>,
}

/// Its name is new with each run, so it never meets another's files, even those of a run that has
/// been replaced and writes on.
pub struct Writer {
    archive: Archive,
    dispatcher: u64,
    /// The number of each sequence's newest file, by its index.
    newest: HashMap<String, u64>,
}

impl Writer {
    pub fn new(archive: Archive) -> Self {
        Self { archive, dispatcher: fastrand::u64(1..), newest: HashMap::new() }
    }

    /// Returns once the rows are durable and indexed. After an error the writer must not be used.
    pub async fn write(&mut self, all: Vec<Rows>) -> Result<(), Fault> {
        if self.newest.len() > MOST_SEQUENCES {
            *self = Self::new(self.archive.clone());
        }
        let renderings =
            all.into_iter().map(|rows| render(self.archive.clone(), self.dispatcher, rows));
        let renderings = stream::iter(renderings.collect::<Vec<_>>()).buffered(WRITES_AT_ONCE);
        let (mut data, mut indexes) = (Vec::new(), HashMap::new());
        for (sequence, bytes) in renderings.try_concat().await? {
            let number = self.newest.entry(sequence.index_path()).or_default();
            *number += 1;
            data.push((sequence.path(*number), bytes));
            indexes.insert(sequence.index_path(), sequence.index(*number).into_bytes());
        }
        self.write_all(data, false).await?;
        self.write_all(indexes.into_iter().collect(), true).await
    }

    async fn write_all(&self, files: Vec<(String, Vec<u8>)>, replaces: bool) -> Result<(), Fault> {
        let write = |(name, bytes): (String, Vec<u8>)| {
            let store = self.archive.store.clone();
            async move {
                match replaces {
                    true => store.write(&name, bytes.into()).await,
                    false => store.swap(&name, bytes.into(), None).await.map(drop),
                }
            }
        };
        let writes: Vec<_> = files.into_iter().map(write).collect();
        Ok(stream::iter(writes).buffer_unordered(WRITES_AT_ONCE).try_collect().await?)
    }
}

/// The contents of the data files for `rows`. Their schema files exist when it returns.
async fn render(
    archive: Archive,
    dispatcher: u64,
    rows: Rows,
) -> Result<Vec<(Sequence, Vec<u8>)>, Fault> {
    let Archive { settings, encoding, .. } = &archive;
    let (table, dispatcher) = (&*rows.table, format!("{dispatcher}{}", u8::from(rows.are_copied)));
    let (mut names, mut files) = (archive.schemas(table).await?, Vec::new());
    let mut edits = &rows.edits[..];
    while let Some(&(first, _)) = edits.first() {
        let version = archive.version_for(table, &mut names, first).await?;
        let next = names.iter().map(|name| name.version).find(|&version| version > first);
        let (own, rest) =
            edits.split_at(edits.partition_point(|(at, _)| next.is_none_or(|next| *at < next)));
        edits = rest;

        let now = Timestamp::now();
        let folder = layout::data_folder(&table.folder(), version, settings.date_separator, now);
        let sequence =
            Sequence::new(folder, &dispatcher, settings.file_index_digits, settings.protocol);
        let mut open = None;
        for (commit_ts, edit) in own {
            let file = open.get_or_insert_with(|| encoding.header(table));
            encoding.write(table, edit, *commit_ts, file);
            let full = open.take_if(|file| file.len() >= settings.file_bytes);
            files.extend(full.map(|file| (sequence.clone(), file)));
        }
        files.extend(open.map(|file| (sequence, file)));
    }
    Ok(files)
}
