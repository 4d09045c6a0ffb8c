//! TiCDC's cloud-storage layout as a target.
//!
//! It has no guard, so order is its protection: every change has a commit timestamp that is the
//! same on replay, a schema file precedes its rows, data precedes its index, and `metadata` moves
//! last.

mod archive;
mod check;
pub mod clock;
mod error;
mod gather;
mod lineages;
mod settings;
pub mod split;
mod table;
mod view;
mod write;
mod writer;

use std::sync::Arc;

pub use archive::Archive;
pub use check::findings;
pub use error::StorageError;
pub use settings::Settings;
pub use writer::{Rows, Writer};

use crate::beam::{AsyncParDo, Exchange, FlatMap, Flatten, PCollection, ParDo, PerEpoch};
use crate::mapping::{Mapper, Mapping};
use crate::model::{Batch, Fault};
use crate::sink::guarded::repair::Signal;
use crate::sink::{Batching, Outcomes, Sink, WaitingRows};
use crate::source::TargetView;
use crate::store::Store;
use gather::{Gather, SharedPiece};
use lineages::Lineages;
use write::{DateCopies, WriteFiles};

/// The target's side of a job that writes TiCDC's layout.
#[derive(Clone)]
pub struct StorageSink {
    archive: Archive,
    lineages: Lineages,
    mapping: Arc<Mapping>,
    piece: SharedPiece,
}

impl StorageSink {
    /// `state` is the job's. Nothing is read.
    pub fn unchecked(archive: Archive, state: &Store, mapping: Arc<Mapping>) -> Self {
        Self { archive, lineages: Lineages::new(state), mapping, piece: SharedPiece::default() }
    }

    /// The same, but it refuses another job's archive.
    pub async fn over(
        archive: Archive,
        state: &Store,
        mapping: Arc<Mapping>,
    ) -> Result<Self, Fault> {
        let sink = Self::unchecked(archive, state, mapping);
        // Two jobs' timestamps have nothing in common.
        if sink.archive.checkpoint().await?.is_some() && !sink.lineages.has_any().await? {
            return Err(StorageError::Taken(sink.archive.store.location("")).into());
        }
        Ok(sink)
    }
}

impl Sink for StorageSink {
    fn wire(&self, batches: PCollection<Batch>, signals: PCollection<Signal>) -> Outcomes {
        let mapped = batches
            .apply("exchange", Exchange::by(write::writer_of))
            .apply("map", ParDo::new(Mapper::new(self.mapping.clone())));
        let written = (mapped.mapped)
            .apply("date copies", AsyncParDo::new(DateCopies::new(self.clone())))
            .apply("gather", PerEpoch)
            .apply("split and write", AsyncParDo::new(WriteFiles::new(self.archive.clone())));
        Outcomes {
            success: written.success,
            retry: signals.apply("no retries", FlatMap::new(|_: Signal| None)),
            spilled: signals.apply("no spills", FlatMap::new(|_: Signal| None)),
            severe: batches
                .pipeline()
                .apply("severe", Flatten::of([mapped.severe, written.severe])),
            skipped: mapped.skipped,
        }
    }

    fn view(&self, _: WaitingRows) -> Arc<dyn TargetView> {
        Arc::new(self.clone())
    }

    fn batching(&self) -> Option<Box<dyn Batching>> {
        Some(Box::new(Gather::new(self.clone())))
    }
}
