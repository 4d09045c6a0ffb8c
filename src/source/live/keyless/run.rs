//! Sorted entries of an index, in objects that never change.

use std::io::{Read, Seek, SeekFrom, Write};

use serde::{Deserialize, Serialize};
use tempfile::SpooledTempFile;
use xxhash_rust::xxh3::xxh3_64;

use crate::db::driver::LiveError;
use crate::model::Fault;
use crate::store::Store;

/// A digest of a row's values and then the row's number, both big-endian, so that bytes sort.
pub type Entry = [u8; ENTRY_BYTES];
pub const ENTRY_BYTES: usize = 24;

/// The entries in each object of a run but its last.
const BLOCK: u64 = 32_768;
/// A run keeps so much of what it has fetched in memory, and beyond that all in a temporary file.
const MEMORY_BYTES: usize = 1 << 20;

/// Its objects are `NAME-0`, `NAME-1` and so on. With several, `NAME-firsts` has the first entry of
/// each. An object holds entries, and then their checksum.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub name: String,
    pub entries: u64,
}

impl Run {
    pub fn objects(&self) -> impl Iterator<Item = String> {
        let blocks = (0..self.blocks()).map(|block| self.object(block));
        blocks.chain((self.blocks() > 1).then(|| self.object("firsts")))
    }

    fn blocks(&self) -> u64 {
        self.entries.div_ceil(BLOCK)
    }

    fn object(&self, part: impl std::fmt::Display) -> String {
        format!("{}-{part}", self.name)
    }

    fn size_of(&self, block: u64) -> u64 {
        BLOCK.min(self.entries - block * BLOCK)
    }

    async fn block(&self, store: &Store, block: u64) -> Result<Vec<Entry>, Fault> {
        read(store, &self.object(block), self.size_of(block)).await
    }
}

async fn read(store: &Store, name: &str, count: u64) -> Result<Vec<Entry>, Fault> {
    let bytes = store.read(name).await?.map(|(bytes, _)| bytes).unwrap_or_default();
    let whole = bytes.split_last_chunk().filter(|(entries, sum)| {
        entries.len() as u64 == count * ENTRY_BYTES as u64
            && xxh3_64(entries).to_be_bytes() == **sum
    });
    let damaged = || LiveError::Failed(format!("{} is missing or damaged", store.location(name)));
    Ok(whole.ok_or_else(damaged)?.0.as_chunks().0.to_vec())
}

async fn write(store: &Store, name: &str, entries: &[Entry]) -> Result<(), Fault> {
    let entries = entries.as_flattened();
    Ok(store.write(name, [entries, &xxh3_64(entries).to_be_bytes()].concat().into()).await?)
}

/// Takes the entries of a new run, in order.
pub struct Writer<'a> {
    store: &'a Store,
    run: Run,
    block: Vec<Entry>,
    firsts: Vec<Entry>,
}

impl<'a> Writer<'a> {
    pub fn new(store: &'a Store, name: String) -> Self {
        Self { store, run: Run { name, entries: 0 }, block: Vec::new(), firsts: Vec::new() }
    }

    pub async fn push(&mut self, entry: Entry) -> Result<(), Fault> {
        self.block.push(entry);
        if self.block.len() as u64 == BLOCK { self.end_block().await } else { Ok(()) }
    }

    async fn end_block(&mut self) -> Result<(), Fault> {
        let Some(&first) = self.block.first() else { return Ok(()) };
        write(self.store, &self.run.object(self.firsts.len()), &self.block).await?;
        self.firsts.push(first);
        self.run.entries += self.block.len() as u64;
        self.block.clear();
        Ok(())
    }

    pub async fn finish(mut self) -> Result<Run, Fault> {
        self.end_block().await?;
        if self.firsts.len() > 1 {
            write(self.store, &self.run.object("firsts"), &self.firsts).await?;
        }
        Ok(self.run)
    }
}

/// Writes a run of the entries that an odd number of `runs` have.
pub async fn merge(store: Store, runs: Vec<Run>, name: String) -> Result<Run, Fault> {
    let mut merged = Writer::new(&store, name);
    // For each run, its next block and what is left of the last, in reverse.
    let mut inputs = vec![(0, Vec::new()); runs.len()];
    loop {
        for (run, (next, rest)) in runs.iter().zip(&mut inputs) {
            if rest.is_empty() && *next < run.blocks() {
                *rest = run.block(&store, *next).await?;
                rest.reverse();
                *next += 1;
            }
        }
        let Some(&least) = inputs.iter().filter_map(|(_, rest)| rest.last()).min() else {
            return merged.finish().await;
        };
        let taken = inputs.iter_mut().filter_map(|(_, rest)| rest.pop_if(|it| *it == least));
        if taken.count() % 2 == 1 {
            merged.push(least).await?;
        }
    }
}

/// Searches a run. Each object is fetched once, when a search first needs it.
pub struct Reader {
    pub run: Run,
    firsts: Vec<Entry>,
    fetched: SpooledTempFile,
    /// Where each block starts in `fetched`.
    starts: Vec<Option<u64>>,
}

impl Reader {
    pub fn new(run: Run) -> Self {
        let (firsts, starts) = Default::default();
        Self { run, firsts, fetched: SpooledTempFile::new(MEMORY_BYTES), starts }
    }

    /// The least entry that is not below `from`.
    pub async fn seek(&mut self, store: &Store, from: &Entry) -> Result<Option<Entry>, Fault> {
        let blocks = self.run.blocks();
        if blocks == 0 {
            return Ok(None);
        } else if blocks > 1 && self.firsts.is_empty() {
            self.firsts = read(store, &self.run.object("firsts"), blocks).await?;
        }
        let block = self.firsts.partition_point(|first| first <= from).saturating_sub(1);
        self.starts.resize(blocks as usize, None);
        let start = match self.starts[block] {
            Some(start) => start,
            None => {
                let entries = self.run.block(store, block as u64).await?;
                let start = self.fetched.seek(SeekFrom::End(0)).map_err(no_file)?;
                self.fetched.write_all(entries.as_flattened()).map_err(no_file)?;
                *self.starts[block].insert(start)
            }
        };
        let mut found = self.firsts.get(block + 1).copied();
        let (mut low, mut high, mut entry) = (0, self.run.size_of(block as u64), [0; ENTRY_BYTES]);
        while low < high {
            let middle = low.midpoint(high);
            let place = SeekFrom::Start(start + middle * ENTRY_BYTES as u64);
            self.fetched.seek(place).map_err(no_file)?;
            self.fetched.read_exact(&mut entry).map_err(no_file)?;
            if entry < *from {
                low = middle + 1;
            } else {
                (high, found) = (middle, Some(entry));
            }
        }
        Ok(found)
    }
}

fn no_file(error: std::io::Error) -> LiveError {
    LiveError::Failed(format!(
        "cannot use a temporary file: {error}. Set TMPDIR to a folder with room that can be written"
    ))
}
