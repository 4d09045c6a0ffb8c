//! The commit step: a chain of waves, each of which starts on an epoch once every worker has
//! finished the wave before it.

use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::attempt::Checks;
use super::committer::Committer;
use super::outcome::{Committed, Outcome, Resolution, Success};
use super::plan::Planned;
use crate::beam::{
    self, AsyncDoFn, AsyncParDo, BoxError, DoFn, Epoch, Flatten, PCollection, PTransform, ParDo,
    PerEpoch,
};
use crate::dead_letter::Letter;
use crate::model::{Part, Row};
use crate::schema::relations::WAVES;

/// The memory budget bounds the epochs in flight long before this does.
const EPOCHS_AT_ONCE: usize = 64;

/// Runs the planned commits, parents first.
pub struct CommitInWaves(pub Arc<Committer>);

impl PTransform<PCollection<Epoch<Planned>>> for CommitInWaves {
    type Output = Commits;

    fn expand(self, mut commits: PCollection<Epoch<Planned>>) -> Commits {
        let (pipeline, mut committed) = (commits.pipeline().clone(), Vec::new());
        for wave in 0..WAVES {
            let step = Wave { wave, committer: self.0.clone(), in_flight: Vec::new() };
            let done = commits.apply(&format!("wave {wave}"), AsyncParDo::new(step));
            committed.push(done.committed);
            if wave + 1 < WAVES {
                commits = done.later.apply("await", PerEpoch);
            }
        }
        pipeline.apply("committed", Flatten::of(committed)).apply("sort out", ParDo::new(SortOut))
    }
}

beam::outputs! {
    struct WaveOutputs => WaveCollections {
        later: Planned,
        committed: Committed,
    }
}

beam::outputs! {
    pub struct CommitOutputs => Commits {
        success: Success,
        severe: Letter,
        /// What waits, and the halves of key changes.
        unfinished: Resolution,
    }
}

#[derive(Clone)]
struct SortOut;

impl DoFn for SortOut {
    type Input = Committed;
    type Outputs = CommitOutputs;

    fn process(&mut self, committed: Committed, out: &mut CommitOutputs) -> Result<(), BoxError> {
        out.success.extend(committed.successes);
        for resolution in committed.resolutions {
            match resolution.outcome {
                Outcome::Severe(refusal) if resolution.entry.part() == Part::Whole => {
                    out.severe.emit(resolution.entry.letter(refusal))
                }
                _ => out.unfinished.emit(resolution),
            }
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Wave {
    wave: usize,
    committer: Arc<Committer>,
    in_flight: Vec<Claim>,
}

/// The keys of a commit in flight. A later commit that may share one waits, rather than abort it.
#[derive(Clone)]
struct Claim {
    ranges: Vec<(String, Row, Row)>,
    done: CancellationToken,
}

impl Claim {
    fn of(commit: &Planned) -> Self {
        let ranges = (commit.bounds().into_iter())
            .map(|(table, [first, last])| (table.to_owned(), first.to_row(), last.to_row()));
        Self { ranges: ranges.collect(), done: CancellationToken::new() }
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.ranges.iter().any(|(table, first, last)| {
            other.ranges.iter().any(|(same, from, to)| table == same && first <= to && from <= last)
        })
    }
}

impl AsyncDoFn for Wave {
    type Input = Epoch<Planned>;
    type Outputs = WaveOutputs;

    fn concurrency(&self) -> usize {
        EPOCHS_AT_ONCE
    }

    fn process(
        &mut self,
        epoch: Epoch<Planned>,
    ) -> BoxFuture<'static, Result<WaveOutputs, BoxError>> {
        let (now, later): (Vec<_>, Vec<_>) =
            epoch.elements.into_iter().partition(|commit| commit.wave() <= self.wave);
        self.in_flight.retain(|claim| !claim.done.is_cancelled());
        let mut tasks = Vec::with_capacity(now.len());
        for commit in now {
            let (claim, committer) = (Claim::of(&commit), self.committer.clone());
            let earlier = self.in_flight.iter().filter(|earlier| earlier.overlaps(&claim));
            let earlier: Vec<_> = earlier.map(|earlier| earlier.done.clone()).collect();
            let done = claim.done.clone().drop_guard();
            self.in_flight.push(claim);
            tasks.push(async move {
                let _done = done;
                let in_turn = async {
                    for earlier in earlier {
                        earlier.cancelled().await;
                    }
                    match commit {
                        Planned::Bulk { bulk, .. } => committer.insert(bulk).await,
                        Planned::Commit(commit) => {
                            committer.commit(commit, Checks::default()).await
                        }
                    }
                };
                committer.pace.tracking(in_turn).await
            });
        }
        async move {
            let mut out =
                WaveOutputs { later: later.into_iter().collect(), ..WaveOutputs::default() };
            let mut tasks: JoinSet<_> = tasks.into_iter().collect();
            while let Some(committed) = tasks.join_next().await {
                out.committed.emit(committed??);
            }
            Ok(out)
        }
        .boxed()
    }
}
