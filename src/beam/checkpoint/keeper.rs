//! The task on process 0 that reads and writes checkpoints, beside the running pipeline.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::Instant;

use super::changes::Segment;
use super::control::{Command, Coordination, Event, Snapshot};
use super::head::{Head, SegmentRecord};
use super::{Changes, CheckpointStore, Plan, Publisher};
use crate::beam::engine::time::Time;
use crate::beam::{BoxError, Counters, Error, ErrorKind};

/// The most that one message restores.
const MESSAGE_BYTES: usize = 1 << 20;
const READS_AT_ONCE: usize = 8;

pub struct Keeper {
    shared: Arc<Coordination>,
    head: Head,
    generation: u64,
    /// How many segments this run has written.
    written: u64,
    /// At most one: the segments that it replaces, and the new one.
    merging: JoinSet<Result<(Range<usize>, SegmentRecord), Error>>,
}

fn failed(cause: impl Into<BoxError>) -> Error {
    Error::new(ErrorKind::Checkpoint, cause)
}

impl Keeper {
    /// Takes over the store, and has the workers restore what it holds.
    pub async fn start(
        shared: Arc<Coordination>,
        counters: Counters,
        peers: usize,
    ) -> Result<Self, Error> {
        let store = &*shared.options.store;
        // A pipeline that is refused must not fence the one that is running.
        admit(store, &shared.plan).await?;
        let generation = store.claim().await.map_err(failed)?;
        let head = admit(store, &shared.plan).await?;
        let merging = JoinSet::new();
        let mut keeper = Self { shared: shared.clone(), head, generation, written: 0, merging };

        // Its id and its beginning are durable before anything outside learns of them.
        if keeper.head.has_ended {
            keeper.head.begin();
            keeper.commit().await?;
        }
        let _ = shared.began.set(keeper.head.began);
        for (name, publisher) in publishers(&shared.plan) {
            let recovered = publisher.recover(keeper.head.mark(name), generation).await;
            recovered.map_err(|cause| shared.plan.blame(name, cause))?;
        }
        keeper.remove_orphans().await?;
        let segments = read(store, &keeper.head.segments, false).await?;
        let dealt =
            spawn_blocking(move || deal(&shared, segments, peers)).await.map_err(failed)??;
        keeper.head.counters.iter().for_each(|(name, &count)| counters.counter(name).add(count));
        let (cuts, times) = keeper.times();
        keeper.shared.tell(Event::Restored { dealt, generation, cuts, times });
        Ok(keeper)
    }

    /// Saves checkpoints, up to the one that follows the end of the input.
    pub async fn keep(
        mut self,
        mut snapshots: mpsc::UnboundedReceiver<Snapshot>,
    ) -> Result<(), Error> {
        let (shared, mut began) = (self.shared.clone(), Instant::now());
        loop {
            let rest = shared.options.interval.saturating_sub(began.elapsed());
            let _ = tokio::time::timeout(rest, shared.hurry.notified()).await;
            began = Instant::now();
            shared.tell(Event::Due);
            let Some(snapshot) = snapshots.recv().await else { return Ok(()) };
            let is_last = snapshot.is_last;
            self.save(snapshot).await?;
            shared.tell(Event::Committed);
            if is_last {
                shared.tell(Event::Finished);
                return Ok(());
            }
        }
    }

    async fn save(&mut self, snapshot: Snapshot) -> Result<(), Error> {
        let Snapshot { mut changes, counters, cuts, resumes, is_last } = snapshot;
        if changes.is_empty() && counters == self.head.counters && !is_last {
            return Ok(());
        }
        let (shared, mut segment) = (self.shared.clone(), Segment::default());
        (self.head.counters, self.head.has_ended) = (counters, is_last);
        let mut publishing = Vec::new();
        for ((name, step), record) in shared.plan.steps.iter().zip(self.head.steps.values_mut()) {
            record.cut = cuts[shared.plan.region_of[step.node]].into();
            record.resumes = resumes.get(&step.node).map(|&time| time.into());
            record.unpublished.clear();
            let Some(changes) = changes.remove(&step.node) else { continue };
            if let Some(publisher) = &step.publisher {
                let tokens = changes.entries().map(|it| String::from_utf8_lossy(it.key).into());
                record.unpublished.extend(BTreeSet::<String>::from_iter(tokens));
                *record.mark.get_or_insert(0) += 1;
                publishing.push((name, publisher));
            } else {
                segment.0.insert(name.clone(), changes);
            }
        }
        if !segment.0.is_empty() {
            let name = self.next_name();
            self.head.segments.push(write(self.store(), name, segment).await?);
        }
        let retired = self.merge(is_last).await?;
        for (name, publisher) in &publishing {
            let prepared = publisher.prepare(self.head.mark(name)).await;
            prepared.map_err(|cause| shared.plan.blame(name, cause))?;
        }
        self.commit().await?;
        for (name, publisher) in &publishing {
            let published = publisher.publish(self.head.mark(name)).await;
            published.map_err(|cause| shared.plan.blame(name, cause))?;
        }
        for segment in retired {
            self.store().delete(&segment.name).await.map_err(failed)?;
        }
        Ok(())
    }

    fn store(&self) -> &dyn CheckpointStore {
        &*self.shared.options.store
    }

    async fn commit(&self) -> Result<(), Error> {
        let head = serde_json::to_value(&self.head).map_err(failed)?;
        self.store().commit(self.generation, head).await.map_err(failed)
    }

    /// Each region's cut, and the time at which each node goes on.
    fn times(&self) -> (Vec<Time>, Vec<Time>) {
        let plan = &self.shared.plan;
        let steps = || plan.steps.values().zip(self.head.steps.values());
        let mut cuts: Vec<Time> = vec![0; plan.regions.len()];
        for (step, record) in steps() {
            let cut = &mut cuts[plan.region_of[step.node]];
            *cut = (*cut).max(record.cut.into());
        }
        let mut times = Vec::from_iter(plan.region_of.iter().map(|&region| cuts[region]));
        for (step, record) in steps() {
            times[step.node] = times[step.node].max(record.resumes.unwrap_or_default().into());
        }
        (cuts, times)
    }

    fn next_name(&mut self) -> String {
        self.written += 1;
        format!("{}-{}", self.generation, self.written)
    }

    /// Starts to merge the newest segments if there are many. If a merge is done, the head takes
    /// it, and this gives the segments that it replaces. Only the last checkpoint waits for one.
    async fn merge(&mut self, waits: bool) -> Result<Vec<SegmentRecord>, Error> {
        if let Some(from) = self.head.merge_from().filter(|_| self.merging.is_empty()) {
            let (store, name) = (self.shared.options.store.clone(), self.next_name());
            let segments = self.head.segments[from..].to_vec();
            self.merging.spawn(async move {
                let merged = read(&*store, &segments, from > 0).await?;
                Ok((from..from + segments.len(), write(&*store, name, merged).await?))
            });
        }
        let done =
            if waits { self.merging.join_next().await } else { self.merging.try_join_next() };
        let Some(done) = done else { return Ok(Vec::new()) };
        let (replaced, merged) = done.map_err(failed)??;
        Ok(self.head.segments.splice(replaced, [merged]).collect())
    }

    /// A later run's segments are left alone, since it may have taken over already.
    async fn remove_orphans(&self) -> Result<(), Error> {
        for name in self.store().list().await.map_err(failed)? {
            let generation = name.split_once('-').and_then(|(it, _)| it.parse::<u64>().ok());
            if generation.is_some_and(|generation| generation < self.generation)
                && self.head.segments.iter().all(|segment| segment.name != name)
            {
                self.store().delete(&name).await.map_err(failed)?;
            }
        }
        Ok(())
    }
}

fn publishers(plan: &Plan) -> Vec<(&str, &dyn Publisher)> {
    let steps = plan.steps.iter();
    steps.filter_map(|(name, step)| Some((name.as_str(), step.publisher.as_deref()?))).collect()
}

/// The head to go on from, if the pipeline and its places of output fit it.
async fn admit(store: &dyn CheckpointStore, plan: &Plan) -> Result<Head, Error> {
    'reading: loop {
        let stored = store.head().await.map_err(failed)?;
        let fitted = stored.clone().map(|head| Head::admit(head, plan, &store.location()));
        let head = fitted.unwrap_or_else(|| Ok(Head::new(plan)))?;
        for (name, publisher) in publishers(plan) {
            if let Err(cause) = publisher.admit(head.mark(name)).await {
                // A running pipeline may have moved both on meanwhile.
                if store.head().await.map_err(failed)? != stored {
                    continue 'reading;
                }
                return Err(plan.blame(name, cause));
            }
        }
        return Ok(head);
    }
}

async fn write(
    store: &dyn CheckpointStore,
    name: String,
    segment: Segment,
) -> Result<SegmentRecord, Error> {
    let bytes = spawn_blocking(move || segment.to_bytes()).await.map_err(failed)?;
    let bytes = bytes.map_err(failed)?;
    let record = SegmentRecord { name, bytes: bytes.len() as u64 };
    store.write(&record.name, bytes).await.map_err(failed)?;
    Ok(record)
}

/// These segments, merged. `has_older` if others lie beneath them.
async fn read(
    store: &dyn CheckpointStore,
    segments: &[SegmentRecord],
    has_older: bool,
) -> Result<Segment, Error> {
    let reads = Vec::from_iter(segments.iter().map(|segment| store.read(&segment.name)));
    let (mut reads, mut all) =
        (futures::stream::iter(reads).buffered(READS_AT_ONCE), Segment::default());
    for SegmentRecord { name, bytes } in segments {
        let found = reads.try_next().await.map_err(failed)?.flatten();
        let found = found.filter(|found| found.len() as u64 == *bytes);
        all.append(found.and_then(|found| Segment::from_bytes(&found)).ok_or_else(|| {
            failed(format!(
                "segment {name} of the checkpoint in {} is missing or damaged. Unless a later run \
                 has taken over, restore it, or start anew with another state path",
                store.location()
            ))
        })?);
    }
    spawn_blocking(move || all.merged(has_older)).await.map_err(failed)?.map_err(failed)
}

/// Addresses each entry to the worker that now has its key.
fn deal(
    shared: &Coordination,
    mut segment: Segment,
    peers: usize,
) -> Result<Vec<(usize, Command)>, Error> {
    let mut commands = Vec::new();
    for (name, step) in &shared.plan.steps {
        let (all, mut shares) = (segment.0.remove(name).unwrap_or_default(), BTreeMap::new());
        let mut send =
            |worker, changes| commands.push((worker, Command::Restore(step.node, changes)));
        for entry in all.entries() {
            let hash = (step.saved.route)(entry.key).map_err(|it| shared.misfit(name, &it))?;
            let worker = (hash % peers as u64) as usize;
            let share: &mut Changes = shares.entry(worker).or_default();
            share.push(entry).map_err(failed)?;
            if share.len() >= MESSAGE_BYTES {
                send(worker, std::mem::take(share));
            }
        }
        shares.into_iter().for_each(|(worker, share)| send(worker, share));
    }
    Ok(commands)
}
