//! One pass over the waiting changes: rounds of commits, until a round resolves nothing.

use std::collections::HashSet;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::cases::Parked;
use super::waiting::Waiting;
use super::{RepairOutputs, Settled, Signal, groups};
use crate::model::{Fault, Feed, Reason};
use crate::sink::guarded::attempt::Checks;
use crate::sink::guarded::collapse::{KeyChanges, collapse};

const COMMITS_AT_ONCE: usize = 64;
/// How many of a blocked key's older changes a thorough pass tries.
const OLDER_TRIED: usize = 8;

impl Waiting {
    /// Says whether it resolved anything.
    pub(super) async fn pass(
        &mut self,
        signal: Signal,
        out: &mut RepairOutputs,
    ) -> Result<bool, Fault> {
        let (at_first, mut has_regrouped) = (self.parked.len(), false);
        loop {
            let (count, wants) = (self.parked.len(), self.wants());
            let commits = self.round(Settled::No, out).await?;
            // Rows in different commits may only now have learnt that they wait for each other.
            let regroups = self.parked.len() == count
                && commits > 1
                && self.wants() != wants
                && !has_regrouped;
            has_regrouped = regroups;
            if self.parked.len() < count || regroups {
                continue;
            }
            if signal.settled > Settled::No
                && self.parked.iter().any(|parked| parked.reason() == Reason::CascadeWaits)
            {
                self.round(signal.settled, out).await?;
            }
            if signal.thorough && self.parked.len() == count {
                self.try_older(out).await?;
            }
            if self.parked.len() == count {
                return Ok(count < at_first);
            }
        }
    }

    /// Tries every waiting change once, and says in how many commits.
    async fn round(&mut self, settled: Settled, out: &mut RepairOutputs) -> Result<usize, Fault> {
        let upserts = self.parked.iter().filter(|parked| !parked.entry.is_delete());
        let waiting =
            (settled > Settled::No).then(|| Arc::new(upserts.map(Parked::row_id).collect()));
        let (checks, committer) =
            (Checks { finds_blockers: true, settled, waiting }, &self.committer);
        // Rows that the target refuses for an unknown cause go apart: halving would split a group.
        let (opaque, others) =
            self.parked.drain(..).partition(|parked| parked.block.wants.is_empty());
        let commits = [others, opaque].into_iter().flat_map(|tried| {
            groups::commits(tried, &committer.catalog.current(), committer.pace.most_rows())
        });
        let commits: Vec<_> =
            commits.map(|commit| committer.commit(commit, checks.clone())).collect();
        let at_once = if committer.pace.limits_rate() { 1 } else { COMMITS_AT_ONCE };
        let done: Vec<_> =
            futures::stream::iter(commits).buffer_unordered(at_once).try_collect().await?;
        let commits = done.len();
        for committed in done {
            out.success.extend(committed.successes);
            self.parked.extend(
                committed
                    .resolutions
                    .into_iter()
                    .filter_map(|resolution| self.cases.record(resolution)),
            );
        }
        Ok(commits)
    }

    /// Applies the older changes of blocked keys, as they would have been had they come alone.
    async fn try_older(&mut self, out: &mut RepairOutputs) -> Result<(), Fault> {
        let mut aside = Vec::new();
        for _ in 0..OLDER_TRIED {
            let runs = collapse(self.parked.iter().map(|parked| parked.entry.clone()));
            let mut newest = HashSet::new();
            for KeyChanges { newest: last, older } in runs.iter().flat_map(|run| &run.keys) {
                // Only their file orders changes at one position, so they must stay together.
                let is_tied = last.header().shape.feed == Feed::Datastream;
                let tied = older.iter().filter(|it| is_tied && it.version() == last.version());
                newest.extend(tied.chain([last]).map(|entry| (entry.id, entry.is_delete())));
            }
            aside.extend(self.parked.extract_if(.., |parked| {
                newest.contains(&(parked.entry.id, parked.entry.is_delete()))
            }));
            if self.round(Settled::No, out).await? == 0 {
                break;
            }
        }
        self.parked.append(&mut aside);
        Ok(())
    }

    fn wants(&self) -> u64 {
        self.parked
            .iter()
            .flat_map(|parked| &parked.block.wants)
            .fold(0, |sum, row_id| sum.wrapping_add(*row_id))
    }
}
