//! The files of one listing. There may be millions, so they are kept compressed, in runs that are
//! each sorted oldest first, and only the start of each run is unpacked.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use super::Settings;
use super::error::DatastreamError;
use crate::beam::lock;
use crate::model::{Fault, Timestamp};
use crate::store::{Object, Store};

const FILES_A_RUN: usize = 8_192;
const FILES_A_BLOCK: usize = 256;
/// A local file that changed more recently than this may still be being written.
const FRESH_NANOS: i128 = 100_000_000;

#[derive(Default)]
pub struct Listing {
    pub runs: Vec<Run>,
    /// Whether it leaves out files that are too new.
    pub is_partial: bool,
    unsorted: Vec<Object>,
    failure: Option<Fault>,
}

impl Listing {
    /// The files that the settings choose and that hold anything. A file may be named twice.
    pub async fn of(store: &Store, settings: &Settings, skips_fresh: bool) -> Result<Self, Fault> {
        let shared = Arc::new(Mutex::new(Self::default()));
        let (filled, settings) = (shared.clone(), settings.clone());
        let take = move |page| {
            let mut listing = lock(&filled);
            if listing.failure.is_none() {
                listing.failure = listing.add(page, &settings, skips_fresh).err();
            }
        };
        store.list_pages(take).await?;
        let mut listing = std::mem::take(&mut *lock(&shared));
        listing.failure.take().map_or(Ok(()), Err)?;
        listing.close_run()?;
        Ok(listing)
    }

    fn add(
        &mut self,
        page: Vec<Object>,
        settings: &Settings,
        skips_fresh: bool,
    ) -> Result<(), Fault> {
        let nanos =
            |at: Timestamp| i128::from(at.seconds()) * 1_000_000_000 + i128::from(at.nanos());
        let now = nanos(Timestamp::now());
        for file in page {
            let is_due = file.size > 0 && Some(file.modified) >= settings.start_time;
            if !is_due || !settings.selects(&file.name)? {
                continue;
            }
            if skips_fresh && (0..FRESH_NANOS).contains(&(now - nanos(file.modified))) {
                self.is_partial = true;
                continue;
            }
            self.unsorted.push(file);
            if self.unsorted.len() == FILES_A_RUN {
                self.close_run()?;
            }
        }
        Ok(())
    }

    fn close_run(&mut self) -> Result<(), Fault> {
        self.runs.push(Run::of(std::mem::take(&mut self.unsorted))?);
        Ok(())
    }
}

/// Files, oldest first, which is about the order of their changes.
#[derive(Default)]
pub struct Run {
    /// Empty only at the run's end.
    start: VecDeque<Object>,
    blocks: VecDeque<Box<[u8]>>,
}

/// Where a file stands in the order of reading.
pub fn age(file: &Object) -> (Timestamp, &str) {
    (file.modified, &file.name)
}

impl Run {
    pub fn of(mut files: Vec<Object>) -> Result<Self, Fault> {
        files.sort_unstable_by(|one, other| age(one).cmp(&age(other)));
        let pack = |block: &[Object]| {
            let bytes = bincode::serialize(block).map_err(DatastreamError::garbled)?;
            zstd::bulk::compress(&bytes, 1).map(Box::from).map_err(DatastreamError::garbled)
        };
        let blocks = files.chunks(FILES_A_BLOCK).skip(1).map(pack).collect::<Result<_, _>>()?;
        files.truncate(FILES_A_BLOCK);
        files.shrink_to_fit();
        Ok(Self { start: files.into(), blocks })
    }

    pub fn first(&self) -> Option<&Object> {
        self.start.front()
    }

    pub fn pop(&mut self) -> Result<Option<Object>, Fault> {
        let first = self.start.pop_front();
        if let Some(block) = self.blocks.pop_front_if(|_| self.start.is_empty()) {
            let bytes = zstd::decode_all(&*block).map_err(DatastreamError::garbled)?;
            self.start = bincode::deserialize(&bytes).map_err(DatastreamError::garbled)?;
        }
        Ok(first)
    }

    pub fn unpacked(mut self) -> Result<Vec<Object>, Fault> {
        std::iter::from_fn(|| self.pop().transpose()).collect()
    }
}
