//! From batches of changes to their outcomes: the middle of the job's dataflow.

use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt};

use super::Settings;
use super::collapse::collapse_share;
use super::commit::CommitInWaves;
use super::committer::Committer;
use super::exchange::{ExchangeByKey, Share};
use super::outcome::Success;
use super::pace::Pace;
use super::plan::plan;
use super::prepare::{Convert, Refresh};
use super::record::Fence;
use super::repair::{Directory, Input, Repair, Signal};
use super::view::TableView;
use crate::beam::{
    AsyncParDo, Epoch, Exchange, FlatMap, Flatten, Map, PCollection, PTransform, ParDo, PerEpoch,
};
use crate::mapping::{Mapper, Mapping};
use crate::model::Batch;
use crate::schema::cache::SchemaCache;
use crate::sink::{Outcomes, Sink, WaitingRows};
use crate::source::TargetView;

/// Applies changes to a target with Spanner's rules.
pub struct TableSink {
    settings: Settings,
    mapping: Arc<Mapping>,
    committer: Arc<Committer>,
}

impl TableSink {
    pub fn new(settings: Settings, mapping: Arc<Mapping>, catalog: Arc<SchemaCache>) -> Self {
        let pace = Pace::new(catalog.target.most_transactions(), settings.max_rows_per_second);
        let committer = Arc::new(Committer::new(catalog, pace));
        Self { settings, mapping, committer }
    }
}

impl Sink for TableSink {
    fn wire(&self, batches: PCollection<Batch>, signals: PCollection<Signal>) -> Outcomes {
        batches.apply("apply", ApplyChanges { sink: self, signals })
    }

    fn view(&self, waiting: WaitingRows) -> Arc<dyn TargetView> {
        let (catalog, mapping) = (self.committer.catalog.clone(), self.mapping.clone());
        let (settings, sources) = (self.settings.clone(), Default::default());
        Arc::new(TableView { catalog, mapping, settings, waiting, sources })
    }

    fn begin(&self, fence: Option<Fence>) {
        _ = self.committer.fence.set(fence);
    }

    fn is_backed_up(&self) -> bool {
        self.committer.pace.is_backed_up()
    }

    fn runs_dry(&self) -> BoxFuture<'_, ()> {
        self.committer.pace.runs_dry().boxed()
    }

    fn catalog(&self) -> Option<Arc<SchemaCache>> {
        Some(self.committer.catalog.clone())
    }
}

struct ApplyChanges<'a> {
    sink: &'a TableSink,
    /// At most one an epoch. Repair runs only in epochs that bring it something.
    signals: PCollection<Signal>,
}

impl PTransform<PCollection<Batch>> for ApplyChanges<'_> {
    type Output = Outcomes;

    fn expand(self, batches: PCollection<Batch>) -> Outcomes {
        let (pipeline, TableSink { settings, mapping, committer }) =
            (batches.pipeline(), self.sink);
        let (catalog, planner) = (&committer.catalog, committer.clone());
        let refresh = Refresh { schemas: catalog.clone(), asked: Default::default() };
        let convert = Convert { schemas: catalog.clone(), converter: Default::default() };
        let collapse = Map::new(|Epoch { time, elements }: Epoch<Share>| {
            let lists = elements.into_iter().map(|share| share.list);
            Epoch { time, elements: collapse_share(lists.collect()) }
        });
        let plan = Map::new(move |Epoch { time, elements }| {
            let (tables, most_rows) = (planner.catalog.current(), planner.pace.most_rows());
            Epoch { time, elements: plan(elements, &tables, most_rows) }
        });

        let mapped = batches.apply("map", ParDo::new(Mapper::new(mapping.clone())));
        let converted = (mapped.mapped)
            .apply("refresh", AsyncParDo::new(refresh))
            .apply("convert", ParDo::new(convert));
        let committed = (converted.writes)
            .apply("exchange", ExchangeByKey(catalog.clone()))
            .apply("gather", PerEpoch)
            .apply("collapse", collapse)
            .apply("plan", plan)
            .apply("commit", CommitInWaves(committer.clone()));
        let directory = Directory::default();
        let repair = Repair::new(committer.clone(), directory.clone(), settings.repair_budget);
        let applied = |success: Success| success.tables.into_iter().map(Input::Applied);
        let (own, schemas) = (directory.clone(), catalog.clone());
        let for_repair = [
            committed.unfinished.apply("unfinished", Map::new(move |it| own.stamped(it, &schemas))),
            committed.success.apply("applied", FlatMap::new(applied)),
            self.signals.apply("signals", Map::new(Input::Signal)),
        ];
        let repaired = pipeline
            .apply("for repair", Flatten::of(for_repair))
            .apply("address", FlatMap::new(move |input: Input| directory.address(input)))
            .apply("to its holder", Exchange::by(|(worker, _): &(u64, Input)| *worker))
            .apply("in order", PerEpoch)
            .apply("repair", AsyncParDo::new(repair));

        Outcomes {
            success: pipeline.apply("success", Flatten::of([committed.success, repaired.success])),
            retry: repaired.retry,
            spilled: repaired.spilled,
            severe: pipeline.apply(
                "severe",
                Flatten::of([mapped.severe, converted.severe, committed.severe, repaired.severe]),
            ),
            skipped: mapped.skipped,
        }
    }
}
