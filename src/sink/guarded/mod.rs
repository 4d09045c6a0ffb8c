//! The sink for a target that has tables: Spanner, or the embedded one.

pub mod apply;
mod attempt;
pub mod claims;
mod collapse;
mod commit;
pub mod committer;
mod entry;
mod exchange;
mod order;
pub mod pace;
mod plan;
mod prepare;
mod refusal;
pub mod repair;
pub mod view;

use std::sync::Arc;

use crate::beam::PCollection;
use crate::config::PipelineFile;
use crate::mapping::Mapping;
use crate::model::Batch;
use crate::run::parts::Sink;
use crate::run::retries::WaitingRows;
use crate::schema::cache::SchemaCache;
use crate::sink::guarded::apply::{ApplyChanges, Outcomes};
use crate::sink::guarded::committer::Committer;
use crate::sink::guarded::pace::Pace;
use crate::sink::guarded::repair::Signal;
use crate::source::Mirror;

pub struct TableSink {
    file: PipelineFile,
    mapping: Arc<Mapping>,
    committer: Arc<Committer>,
}

impl TableSink {
    /// `processes` share the rate limit.
    pub fn new(
        file: &PipelineFile,
        mapping: Arc<Mapping>,
        catalog: Arc<SchemaCache>,
        processes: usize,
    ) -> Self {
        let rate =
            crate::connect::table_settings(file).and_then(|settings| settings.max_rows_per_second);
        let pace = Pace::new(
            catalog.target.most_transactions(),
            rate.map(|rate| f64::from(rate) / processes as f64),
        );
        Self { file: file.clone(), mapping, committer: Arc::new(Committer { catalog, pace }) }
    }
}

impl Sink for TableSink {
    fn wire(&self, batches: PCollection<Batch>, signals: PCollection<Signal>) -> Outcomes {
        let (mapping, committer) = (self.mapping.clone(), self.committer.clone());
        let repair_budget = (self.file.run.memory_mib << 20) / 2;
        batches.apply("apply", ApplyChanges { mapping, committer, signals, repair_budget })
    }

    fn mirror(&self, waiting: WaitingRows) -> Arc<dyn Mirror> {
        view::new(self.committer.catalog.clone(), self.mapping.clone(), &self.file, waiting)
    }

    fn is_backed_up(&self) -> bool {
        self.committer.pace.is_backed_up()
    }

    fn catalog(&self) -> Option<Arc<SchemaCache>> {
        Some(self.committer.catalog.clone())
    }
}
