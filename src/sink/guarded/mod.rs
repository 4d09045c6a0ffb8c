//! The sink for a target that has tables: Spanner, or the embedded one.

pub mod apply;
mod attempt;
pub mod claims;
mod collapse;
mod commit;
pub mod committer;
pub mod compare;
mod entry;
mod exchange;
mod order;
pub mod pace;
mod plan;
mod prepare;
pub mod record;
mod refusal;
pub mod repair;
pub mod view;

use std::sync::Arc;

use self::apply::ApplyChanges;
use self::committer::Committer;
use self::pace::Pace;
use self::repair::Signal;
use self::view::TableView;
use super::{Outcomes, Sink, WaitingRows};
use crate::beam::PCollection;
use crate::db::driver::SchemaChanges;
use crate::mapping::Mapping;
use crate::model::Batch;
use crate::schema::cache::SchemaCache;
use crate::source::TargetView;

#[derive(Clone)]
pub struct Settings {
    pub job: String,
    /// How many bytes of waiting changes stay in memory.
    pub repair_budget: usize,
    /// For this process.
    pub max_rows_per_second: Option<f64>,
    pub schema_changes: SchemaChanges,
}

pub struct TableSink {
    settings: Settings,
    mapping: Arc<Mapping>,
    committer: Arc<Committer>,
}

impl TableSink {
    pub fn new(settings: Settings, mapping: Arc<Mapping>, catalog: Arc<SchemaCache>) -> Self {
        let pace = Pace::new(catalog.target.most_transactions(), settings.max_rows_per_second);
        Self { settings, mapping, committer: Arc::new(Committer { catalog, pace }) }
    }
}

impl Sink for TableSink {
    fn wire(&self, batches: PCollection<Batch>, signals: PCollection<Signal>) -> Outcomes {
        let (mapping, committer) = (self.mapping.clone(), self.committer.clone());
        let repair_budget = self.settings.repair_budget;
        batches.apply("apply", ApplyChanges { mapping, committer, signals, repair_budget })
    }

    fn view(&self, waiting: WaitingRows) -> Arc<dyn TargetView> {
        let (catalog, mapping) = (self.committer.catalog.clone(), self.mapping.clone());
        Arc::new(TableView::new(catalog, mapping, self.settings.clone(), waiting))
    }

    fn is_backed_up(&self) -> bool {
        self.committer.pace.is_backed_up()
    }

    fn catalog(&self) -> Option<Arc<SchemaCache>> {
        Some(self.committer.catalog.clone())
    }
}
