//! The job's dataflow. Its middle, from map to repair, is the sink's.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use super::messages::{Input, Report, Route, Sign};
use super::parts::Parts;
use crate::beam::{
    AsyncParDo, Epoch, Exchange, Flatten, Map, PCollection, ParDo, PerEpoch, Reshuffle,
};
use crate::dead_letter::{Letter, Owner};
use crate::run::filing::{Desk, FileAudit, FileLetters};
use crate::run::read::{Decode, Fetch};

/// Wires every step between the coordinator's `input` and its `reports`, one for each epoch.
pub fn wire(
    input: &PCollection<Input>,
    parts: &Parts,
    reports: mpsc::UnboundedSender<Epoch<Report>>,
) {
    let pipeline = input.pipeline();
    let (announce, owner) = watch::channel(None);
    let desk = Desk::new(parts.letters.clone(), owner);

    let routed = input.apply("route", ParDo::new(Route::default()));
    let fetched = (routed.assignments)
        .apply("share", Reshuffle)
        .apply("fetch", AsyncParDo::new(Fetch::new(parts.fetcher.clone(), parts.sink.catalog())));
    let decoded = fetched
        .tasks
        .apply("decode", ParDo::new(Decode::new(parts.restarts.clone(), parts.is_ordered)));
    let mut letters = vec![routed.letters, decoded.letters];
    let batches = parts.steps.iter().fold(decoded.batches, |batches, step| {
        let stepped = batches.apply("step", step.clone());
        letters.push(stepped.rejected.apply("step's letters", Map::new(Letter::from)));
        stepped.batches
    });
    let batches = parts.claims.iter().fold(batches, |batches, claims| {
        let claimed = batches.apply("claim", AsyncParDo::new(claims.clone()));
        letters.push(claimed.severe);
        claimed.batches
    });

    let outcomes = parts.sink.wire(batches, routed.signals);

    letters.extend([outcomes.spilled, outcomes.severe, outcomes.skipped]);
    let letters = pipeline.apply("letters", Flatten::of(letters)).apply("by epoch", PerEpoch);
    let mut filed = vec![letters.apply("file letters", AsyncParDo::new(FileLetters(desk.clone())))];
    if parts.audits {
        filed.push(
            outcomes
                .success
                .apply("by epoch", PerEpoch)
                .apply("file success", AsyncParDo::new(FileAudit(desk))),
        );
    }

    let all = [
        routed.begun.apply("begun", Map::new(|()| Report::Begun)),
        fetched.notes.apply("notes", Map::new(Report::Note)),
        decoded.read.apply("read", ParDo::new(Sign::new(Report::Read))),
        outcomes.success.apply("success", ParDo::new(Sign::new(Report::Success))),
        outcomes.retry.apply("retry", Map::new(Report::Repaired)),
        pipeline.apply("filed", Flatten::of(filed)).apply("files", Map::new(Report::Filed)),
    ];
    let durable = pipeline
        .apply("reports", Flatten::of(all))
        .apply("to worker 0", Exchange::by(|_: &Report| 0));
    durable
        .apply("durable", PerEpoch)
        .apply("checkpoint", Map::new(move |epoch| _ = reports.send(epoch)));

    let owners =
        routed.owners.apply("to each worker", Exchange::by(|(worker, _): &(u64, Owner)| *worker));
    owners.apply(
        "name files",
        Map::new(move |(_, owner): (u64, Owner)| _ = announce.send(Some(Arc::new(owner)))),
    );
}
