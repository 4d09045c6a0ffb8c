//! The changes that wait: when they are tried again, when they expire, and which of them spill.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::cases::{Cases, Parked};
use super::{Directory, Input, RepairOutputs, Settled, Signal, Tie, groups};
use crate::model::{Fault, Feed, Part, Reason, Refusal, Row, Shape, Timestamp};
use crate::schema::cache::Stamp;
use crate::sink::guarded::attempt::Checks;
use crate::sink::guarded::collapse::{KeyChanges, collapse};
use crate::sink::guarded::committer::Committer;
use crate::sink::guarded::outcome::{Outcome, Resolution};

const EXPIRY_HOURS: i64 = 72;
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(300);
/// Passes take at most a third of the time, however many changes wait.
const REST_PER_WORK: u32 = 2;
/// A row that is an orphan in the source too stays one, however often it is read again.
const MOST_REREADS: u8 = 3;
/// A waiting change is held four times: itself, its letter, and a copy of each while it is in use.
const WEIGHT_WHILE_WAITING: usize = 4;
const COMMITS_AT_ONCE: usize = 64;
/// How many of a blocked key's older changes a thorough pass tries.
const OLDER_TRIED: usize = 8;

pub struct Waiting {
    committer: Arc<Committer>,
    directory: Directory,
    parked: Vec<Parked>,
    cases: Cases,
    budget: usize,
    /// Something has happened since the last pass that may unblock a change.
    may_be_unblocked: bool,
    /// How far the input had settled for the last pass.
    was_settled: Settled,
    rested_at: Instant,
    backoff: Duration,
    due_at: Instant,
    reread_counts: HashMap<u64, u8>,
    has_held: bool,
    /// Other schemas than its own, which it has read anew since.
    stamps: HashSet<Stamp>,
}

impl Waiting {
    pub fn new(
        committer: Arc<Committer>,
        directory: Directory,
        budget: usize,
        worker: u64,
    ) -> Self {
        let now = Instant::now();
        Self {
            committer,
            directory,
            parked: Vec::new(),
            cases: Cases::new(worker),
            budget,
            may_be_unblocked: false,
            was_settled: Settled::No,
            rested_at: now,
            backoff: FIRST_BACKOFF,
            due_at: now,
            reread_counts: HashMap::new(),
            has_held: false,
            stamps: HashSet::new(),
        }
    }

    /// Takes an epoch's resolutions, makes a pass if one is due, and tells what changed.
    pub async fn take(&mut self, inputs: Vec<Input>) -> Result<RepairOutputs, Fault> {
        let (mut out, mut signal) = (RepairOutputs::default(), Signal::default());
        let (catalog, arrived) = (self.committer.catalog.clone(), Instant::now());
        for input in inputs {
            match input {
                Input::Signal(given) => signal = given,
                Input::Applied(_) => self.may_be_unblocked = true,
                Input::Resolution(resolution, stamp) => {
                    let is_other = |it: &Stamp| it.digest != catalog.current().stamp().digest;
                    if stamp.filter(is_other).is_some_and(|it| self.stamps.insert(it)) {
                        catalog.read_after(arrived).await?;
                    }
                    self.may_be_unblocked = true;
                    self.parked.extend(self.cases.record(*resolution));
                }
            }
        }
        self.may_be_unblocked |= signal.settled > self.was_settled;
        let mut doubts = Vec::new();
        let is_due = signal.thorough || (!signal.resting && Instant::now() >= self.next_pass());
        if !self.parked.is_empty() && is_due {
            if (signal.thorough || !self.may_be_unblocked) && self.directory.get().are_several() {
                catalog.read_after(arrived).await?;
            }
            let began = Instant::now();
            let has_resolved = self.pass(&signal, &mut out).await?;
            self.backoff = if has_resolved || self.may_be_unblocked {
                FIRST_BACKOFF
            } else {
                (2 * self.backoff).min(LONGEST_BACKOFF)
            };
            self.rested_at = Instant::now() + REST_PER_WORK * began.elapsed();
            self.due_at = self.rested_at + self.backoff;
            (self.may_be_unblocked, self.was_settled) = (false, signal.settled);
            if !signal.patient && self.parted().is_empty() {
                self.expire();
            }
            if signal.settled == Settled::Wholly {
                doubts = self.doubts();
            }
        }
        let parted = self.parted();
        self.spill(
            if signal.spill || signal.holders.is_some() { 0 } else { self.budget },
            &mut out,
        );
        if let Some(holders) = signal.holders {
            self.directory.set(holders);
        }
        let mut repaired = self.cases.close_epoch(&self.parked, &mut out);
        (repaired.stuck, repaired.parted) = (doubts, parted);
        repaired.rest = self.rested_at.saturating_duration_since(Instant::now());
        if let Some(first) = repaired.held.first()
            && !std::mem::replace(&mut self.has_held, true)
            && self.directory.get().are_several()
        {
            tracing::info!("this process holds waiting changes, first of `{}`", first.letter.table);
        }
        if self.parked.is_empty() {
            self.reread_counts.clear();
        } else {
            repaired.next_pass = Some(self.next_pass().saturating_duration_since(Instant::now()));
        }
        out.retry.emit(repaired);
        Ok(out)
    }

    /// The ties through which a change here may need one that waits elsewhere.
    fn parted(&self) -> Vec<Tie> {
        if self.parked.is_empty() {
            return Vec::new();
        }
        self.directory.get().parted(&self.committer.catalog.current())
    }

    /// Rounds of commits, until a round resolves nothing. Says whether it resolved anything.
    async fn pass(&mut self, signal: &Signal, out: &mut RepairOutputs) -> Result<bool, Fault> {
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
        let (holders, committer) =
            ((settled > Settled::No).then(|| self.directory.get()), &self.committer);
        let checks = Checks { finds_blockers: true, settled, waiting, holders, fence: None };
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
            let resolutions = committed.resolutions.into_iter();
            self.parked.extend(resolutions.filter_map(|resolution| self.cases.record(resolution)));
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
                newest.extend(tied.chain([last]).map(|entry| (entry.id(), entry.is_delete())));
            }
            aside.extend(self.parked.extract_if(.., |parked| {
                newest.contains(&(parked.entry.id(), parked.entry.is_delete()))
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

    fn next_pass(&self) -> Instant {
        if self.may_be_unblocked { self.rested_at } else { self.due_at }
    }

    fn expire(&mut self) {
        let limit = Timestamp::new(Timestamp::now().seconds() - EXPIRY_HOURS * 3_600, 0);
        let is_old =
            |parked: &mut Parked| parked.entry.waiting_since().is_some_and(|since| since < limit);
        for Parked { entry, block } in self.parked.extract_if(.., is_old) {
            let message = format!("it waited for {EXPIRY_HOURS} hours: {}", block.refusal.message);
            let outcome = Outcome::Severe(Refusal::new(block.refusal.reason, message));
            self.cases.record(Resolution { entry, outcome });
            self.may_be_unblocked = true;
        }
    }

    fn doubts(&mut self) -> Vec<(Arc<Shape>, Row)> {
        let mut doubts = Vec::new();
        for parked in &self.parked {
            let (part, change) = (parked.entry.part(), parked.entry.change());
            let (shape, row, before) = match &change.original {
                Some(original) => (&original.shape, &original.row, &original.before),
                None => (&parked.entry.header().shape, &change.row, &change.before),
            };
            let row = before.as_ref().filter(|_| part == Part::OldKey).unwrap_or(row);
            let name = xxhash_rust::xxh3::xxh3_64_with_seed(row.view().packed(), parked.row_id());
            let times = self.reread_counts.entry(name).or_default();
            if *times < MOST_REREADS {
                *times += 1;
                doubts.push((shape.clone(), row.clone()));
            }
        }
        doubts
    }

    /// Past the budget, lets go of changes until half of it is free. Those that wait for a parent
    /// that is not here go first: they need no other waiting change to share their commit.
    fn spill(&mut self, budget: usize, out: &mut RepairOutputs) {
        let weight = |parked: &Parked| WEIGHT_WHILE_WAITING * parked.entry.change().weight();
        let mut total: usize = self.parked.iter().map(weight).sum();
        if total <= budget {
            return;
        }
        let here: HashSet<u64> = self.parked.iter().map(Parked::row_id).collect();
        self.parked.sort_by_cached_key(|parked| {
            let stands_alone = parked.reason() == Reason::MissingParent
                && !parked.block.wants.iter().any(|row_id| here.contains(row_id));
            (stands_alone, parked.row_id())
        });
        while let Some(parked) = self.parked.pop_if(|_| total > budget / 2) {
            total -= weight(&parked);
            out.spilled.extend(self.cases.spill(&parked));
        }
        self.parked.retain(|parked| self.cases.is_open(parked));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::embedded;
    use crate::db::target::Scan;
    use crate::model::{
        Change, Layout, Mutation, Op, Value, Version, VersionKind, WriteHeader, WriteKind, Writes,
    };
    use crate::schema::cache::{Guarding, SchemaCache};
    use crate::sink::guarded::entry::Entry;
    use crate::sink::guarded::pace::Pace;
    use crate::sink::guarded::plan::Commit;
    use crate::sink::guarded::repair::Holders;

    fn delete_of_hen(key: &Row) -> Commit {
        let layout = Arc::new(Layout { table: "hens".into(), columns: vec!["id".into()] });
        let shape = Arc::new(Shape { feed: Feed::Ticdc, ..Shape::default() });
        let header = WriteHeader { layout, shape, place: "".into(), identity: Default::default() };
        let change = Change::new(Op::Delete, Version::logged(0, 1, 1), key.clone(), 1);
        let mut writes = Writes::new(header, vec![change].into());
        writes.push(0, WriteKind::Delete, Part::Whole, key.view(), key.size());
        Commit { wave: 0, runs: collapse([Entry::new(Arc::new(writes), 0, None)]) }
    }

    #[tokio::test(start_paused = true)]
    async fn a_holder_learns_of_a_cascade_that_blocked_a_change_elsewhere_and_of_its_end() {
        let ddl = "CREATE TABLE hens (id INT64) PRIMARY KEY (id);
            CREATE TABLE eggs (id INT64) PRIMARY KEY (id)";
        let (target, key) = (embedded::in_memory(ddl).unwrap(), Row::of([Value::Int(1)]));
        let (schema, columns) = (target.schema().await.unwrap(), &["id".to_owned()]);
        let insert = |table| Mutation::Upsert { table, columns, rows: vec![key.view()] };
        target.begin().commit(&Vec::from_iter(schema.tables().iter().map(insert))).await.unwrap();
        let rows = async |table| {
            let table = schema.table(table).unwrap();
            target.scan(Scan { table, columns: &[0], after: None, limit: 9 }).await.unwrap().len()
        };
        let process = async || {
            let guarding =
                Guarding { prefix: "shadow_".into(), create: true, ..Default::default() };
            let catalog =
                SchemaCache::new(target.clone(), target.schema().await.unwrap(), guarding);
            catalog.guarded(VersionKind::Log).await.unwrap();
            let committer = Committer::new(catalog, Pace::new(1, None));
            committer.fence.set(None).unwrap();
            Arc::new(committer)
        };
        let directory = Directory::default();
        directory.set(Arc::new(Holders::deal([].into_iter(), &Default::default(), 2, 1)));
        let mut holder = Waiting::new(process().await, directory.clone(), usize::MAX, 1);

        let tie = "ALTER TABLE eggs ADD CONSTRAINT laid FOREIGN KEY (id) REFERENCES hens (id) \
            ON DELETE CASCADE";
        target.alter(&[tie.into()]).await.unwrap();
        let sender = process().await;
        let done = sender.commit(delete_of_hen(&key), Checks::default()).await.unwrap();
        let sent = done.resolutions.into_iter().map(|it| directory.stamped(it, &sender.catalog));
        tokio::time::sleep(Duration::from_secs(1)).await;
        holder.take(sent.collect()).await.unwrap();
        assert_eq!([holder.parked.len(), rows("hens").await, rows("eggs").await], [1, 1, 1]);

        target.alter(&["ALTER TABLE eggs DROP CONSTRAINT laid".into()]).await.unwrap();
        tokio::time::sleep(LONGEST_BACKOFF).await;
        holder.take(vec![Input::Signal(Signal::default())]).await.unwrap();
        assert_eq!([holder.parked.len(), rows("hens").await, rows("eggs").await], [0, 0, 1]);
    }
}
