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
use crate::config::PipelineFile;
use crate::connect;
use crate::mapping::{Mapper, Mapping};
use crate::model::{Batch, Fault};
use crate::retry::patiently;
use crate::run::parts::Sink;
use crate::run::retries::WaitingRows;
use crate::sink::guarded::apply::Outcomes;
use crate::sink::guarded::repair::Signal;
use crate::source::{Mirror, Source};
use crate::store::Store;
use gather::{Gather, SharedPiece};
use lineages::Lineages;
use view::Schemas;
use write::{DateCopies, WriteFiles};

/// The target's side of a job that writes TiCDC's layout.
pub struct StorageSink {
    archive: Archive,
    lineages: Lineages,
    mapping: Arc<Mapping>,
    piece: SharedPiece,
}

/// Opens the target, unless it or the source is unfit.
pub async fn open(
    file: &PipelineFile,
    settings: &Settings,
    mapping: Arc<Mapping>,
) -> Result<Arc<dyn Sink>, Fault> {
    let unfit = patiently(|| findings(file, &mapping)).await?;
    let causes: Vec<_> =
        unfit.iter().map(|it| format!("{}: {}. {}", it.place, it.cause, it.remedy)).collect();
    if !causes.is_empty() {
        return Err(StorageError::Unsuitable(causes.join("\n")).into());
    }
    let archive = Archive::open(settings, &file.base).await?;
    Ok(Arc::new(StorageSink::over(archive, &connect::state(file).await?, mapping).await?))
}

impl StorageSink {
    /// `state` is the job's.
    pub async fn over(
        archive: Archive,
        state: &Store,
        mapping: Arc<Mapping>,
    ) -> Result<Self, StorageError> {
        let lineages = Lineages::new(state);
        // Two jobs' timestamps have nothing in common.
        if archive.checkpoint().await?.is_some() && !lineages.has_any().await? {
            return Err(StorageError::Taken(archive.store.location("")));
        }
        Ok(Self { archive, lineages, mapping, piece: SharedPiece::default() })
    }
}

impl Sink for StorageSink {
    fn wire(&self, batches: PCollection<Batch>, signals: PCollection<Signal>) -> Outcomes {
        let mapped = batches
            .apply("exchange", Exchange::by(write::writer_of))
            .apply("map", ParDo::new(Mapper::new(self.mapping.clone())));
        let written = (mapped.mapped)
            .apply(
                "date copies",
                AsyncParDo::new(DateCopies::new(self.lineages.clone(), self.archive.clone())),
            )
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

    fn mirror(&self, _: WaitingRows) -> Arc<dyn Mirror> {
        Arc::new(Schemas {
            archive: self.archive.clone(),
            lineages: self.lineages.clone(),
            mapping: self.mapping.clone(),
            piece: self.piece.clone(),
        })
    }

    fn watch(&self, source: Box<dyn Source>) -> Box<dyn Source> {
        Box::new(Gather::new(
            source,
            self.archive.clone(),
            self.lineages.clone(),
            self.piece.clone(),
        ))
    }
}
