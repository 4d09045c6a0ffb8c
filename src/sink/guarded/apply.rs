//! From batches of changes to their outcomes: the middle of the job's dataflow.

use std::sync::Arc;

use super::collapse::collapse_lists;
use super::commit::CommitInWaves;
use super::committer::{Committer, Resolution, Success};
use super::exchange::{ExchangeByKey, Share};
use super::plan::plan;
use super::prepare::{Convert, Refresh};
use super::repair::{Input, Repair, Signal};
use crate::beam::{
    AsyncParDo, Epoch, Exchange, Flatten, Map, PCollection, PTransform, ParDo, PerEpoch,
};
use crate::mapping::{Mapper, Mapping};
use crate::model::Batch;
use crate::sink::Outcomes;

/// Applies changes to a target with Spanner's rules.
pub struct ApplyChanges {
    pub mapping: Arc<Mapping>,
    pub committer: Arc<Committer>,
    /// At most one an epoch. Repair runs only in epochs that bring it something.
    pub signals: PCollection<Signal>,
    /// How many bytes of waiting changes stay in memory.
    pub repair_budget: usize,
}

impl PTransform<PCollection<Batch>> for ApplyChanges {
    type Output = Outcomes;

    fn expand(self, batches: PCollection<Batch>) -> Outcomes {
        let (pipeline, committer) = (batches.pipeline(), &self.committer);
        let (catalog, planner) = (&committer.catalog, committer.clone());
        let collapse = Map::new(|Epoch { time, elements }: Epoch<Share>| {
            let lists = elements.into_iter().map(|share| share.entries);
            Epoch { time, elements: collapse_lists(lists.collect()) }
        });
        let plan = Map::new(move |Epoch { time, elements }| {
            let (tables, most_rows) = (planner.catalog.current(), planner.pace.most_rows());
            Epoch { time, elements: plan(elements, &tables, most_rows) }
        });

        let mapped = batches.apply("map", ParDo::new(Mapper::new(self.mapping)));
        let converted = (mapped.mapped)
            .apply("refresh", AsyncParDo::new(Refresh::new(catalog.clone())))
            .apply("convert", ParDo::new(Convert::new(catalog.clone())));
        let committed = (converted.writes)
            .apply("exchange", ExchangeByKey(catalog.clone()))
            .apply("gather", PerEpoch)
            .apply("collapse", collapse)
            .apply("plan", plan)
            .apply("commit", CommitInWaves(committer.clone()));
        let for_repair = [
            committed.unfinished.apply(
                "unfinished",
                Map::new(|verdict: Resolution| Input::Resolution(verdict.into())),
            ),
            committed.success.apply("applied", Map::new(|_: Success| Input::Applied)),
            self.signals.apply("signals", Map::new(Input::Signal)),
        ];
        let repaired = pipeline
            .apply("for repair", Flatten::of(for_repair))
            .apply("to worker 0", Exchange::by(|_: &Input| 0))
            .apply("in order", PerEpoch)
            .apply("repair", AsyncParDo::new(Repair::new(committer.clone(), self.repair_budget)));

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
