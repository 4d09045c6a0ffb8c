//! The job's dataflow.
//!
//! ```text
//! source ─ decode ─ sink ─┬─ success ─────────────────┬─ checkpoint
//!            │            ├─ retry ───────────────────┤
//!            │            ├─ skipped ─┬─ letter files ┘
//!            └────────────┴─ severe ──┘
//! ```
//!
//! In ordered mode, a second sink stands beside that one. It may return an epoch to the source.

use std::sync::Arc;

use tokio::sync::{SetOnce, mpsc};

use super::filing::{FileEpochs, Filed, Filer};
use super::messages::{Input, Report, Route};
use super::parts::Parts;
use super::read::{Decode, Fetch, Task};
use crate::beam::{
    AsyncParDo, Epoch, Exchange, Flatten, Map, PCollection, ParDo, PerEpoch, Portable, Reshuffle,
};
use crate::connect;
use crate::dead_letter::{Letter, Owner};
use crate::model::Batch;
use crate::sink::Outcomes;
use crate::sink::guarded::outcome::Success;
use crate::sink::guarded::record::Fence;
use crate::source::Work;

/// Wires every step between the coordinator's `input` and its `reports`, one for each epoch.
pub fn wire(
    input: &PCollection<Input>,
    parts: &Parts,
    process: usize,
    reports: mpsc::UnboundedSender<Epoch<Report>>,
) {
    let source = input.apply("route", ParDo::new(Route::default()));
    let owner = announce(source.owners, parts);

    let fetch = Fetch::new(parts.fetcher.clone(), parts.sink.catalog());
    let assignments = [source.assignments.apply("share", Reshuffle), deliver(source.addressed)];
    let fetched = (input.pipeline().apply("assignments", Flatten::of(assignments)))
        .apply("fetch", AsyncParDo::new(fetch));
    let chunks =
        deliver(fetched.chunks).apply("chunks", Map::new(|it| Task::Source(Work::Chunk(it))));
    let tasks = input.pipeline().apply("tasks", Flatten::of([fetched.tasks, chunks]));
    let decode = Decode::new(connect::restarts(&parts.file), parts.is_ordered);
    let decoded = tasks.apply("decode", ParDo::new(decode));
    let (batches, mut letters) = edit(decoded.batches, parts);
    let Outcomes { mut success, retry, spilled, severe, skipped } =
        parts.sink.wire(batches, source.signals);
    letters.extend([decoded.letters, source.letters, spilled, severe, skipped]);

    let mut returned = None;
    if let Some(sink) = parts.ordered.as_ref().filter(|_| parts.file.target.is_ordered()) {
        let (batches, own_letters) = edit(decoded.whole, parts);
        let whole = sink.wire(batches, decoded.runs, own_letters);
        success = input.pipeline().apply("either sink", Flatten::of([success, whole.success]));
        letters.push(whole.skipped);
        returned = Some(whole.returned.apply("returned", Map::new(Report::Returned)));
    }
    let filed = file(letters, &success, owner, parts);

    let durable = [
        source.begun.apply("begun", Map::new(|()| Report::Begun)),
        fetched.notes.apply("notes", Map::new(Report::Note)),
        decoded.read.apply("read", Map::new(move |read| Report::Read(process, read))),
        success.apply("success", Map::new(move |success| Report::Success(process, success))),
        retry.apply("retry", Map::new(Report::Repaired)),
        filed.apply("files", Map::new(Report::Filed)),
    ];
    (input.pipeline().apply("reports", Flatten::of(durable.into_iter().chain(returned))))
        .apply("to worker 0", Exchange::by(|_: &Report| 0))
        .apply("durable", PerEpoch)
        .apply("checkpoint", Map::new(move |epoch| _ = reports.send(epoch)));
}

/// Sends each element to the worker that it names.
fn deliver<T: Portable>(addressed: PCollection<(usize, T)>) -> PCollection<T> {
    addressed
        .apply("to its worker", Exchange::by(|(worker, _): &(usize, T)| *worker as u64))
        .apply("arrive", Map::new(|(_, element)| element))
}

/// Applies the user's steps and the claims to tables. It also gives their letters.
fn edit(
    mut batches: PCollection<Batch>,
    parts: &Parts,
) -> (PCollection<Batch>, Vec<PCollection<Letter>>) {
    let mut letters = Vec::new();
    for step in &parts.steps {
        let stepped = batches.apply("step", step.clone());
        letters.push(stepped.rejected.apply("step's letters", Map::new(Letter::from)));
        batches = stepped.batches;
    }
    if let Some(claims) = &parts.claims {
        let claimed = batches.apply("claim", AsyncParDo::new(claims.clone()));
        letters.push(claimed.severe);
        batches = claimed.batches;
    }
    (batches, letters)
}

/// Tells every process which run it works for.
fn announce(
    owners: PCollection<(u64, Owner, Option<Fence>)>,
    parts: &Parts,
) -> Arc<SetOnce<Owner>> {
    let (known, sink) = (Arc::new(SetOnce::new()), parts.sink.clone());
    let shared = known.clone();
    let announce = move |(_, owner, fence): (u64, Owner, Option<Fence>)| {
        _ = shared.set(owner);
        sink.begin(fence);
    };
    owners
        .apply("to each worker", Exchange::by(|(worker, ..): &(u64, _, _)| *worker))
        .apply("announce", Map::new(announce));
    known
}

/// Writes each epoch's letters, and its commits if the job keeps a record of them.
fn file(
    letters: Vec<PCollection<Letter>>,
    success: &PCollection<Success>,
    owner: Arc<SetOnce<Owner>>,
    parts: &Parts,
) -> PCollection<Filed> {
    let (pipeline, filer) = (success.pipeline(), Filer::new(parts.letters.clone(), owner));
    let letters = pipeline.apply("letters", Flatten::of(letters)).apply("by epoch", PerEpoch);
    let filing = FileEpochs(filer.clone(), Filer::letters);
    let mut filed = vec![letters.apply("file letters", AsyncParDo::new(filing))];
    if parts.file.dead_letters.success {
        let commits = success.apply("by epoch", PerEpoch);
        filed.push(commits.apply("file success", AsyncParDo::new(FileEpochs(filer, Filer::audit))));
    }
    pipeline.apply("filed", Flatten::of(filed))
}
