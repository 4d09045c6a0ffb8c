//! The task on process 0 that reads and writes checkpoints, beside the running pipeline.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use super::changes::Segment;
use super::control::{Command, Coordination, Event, Snapshot};
use super::head::{Head, SegmentRecord};
use super::{Changes, CheckpointStore, Publisher, Route};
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
        let (store, plan) = (&shared.options.store, &shared.plan);
        let admitted = async || {
            let stored = store.head().await.map_err(failed)?;
            stored.map(|head| Head::admit(head, plan, &store.location())).transpose()
        };
        // A pipeline that is refused must not fence the one that is running.
        admitted().await?;
        let generation = store.claim().await.map_err(failed)?;
        let stored = admitted().await?;
        let is_new = stored.is_none();
        let head = stored.unwrap_or_else(|| Head::new(plan));
        let keeper = Self { shared: shared.clone(), head, generation, written: 0 };

        keeper.publish().await?;
        for (name, publisher, _) in keeper.publishers() {
            let recovered = publisher.recover(generation, is_new).await;
            recovered.map_err(|cause| Error::in_transform(name, cause))?;
        }
        keeper.remove_orphans().await?;
        let segments = keeper.read(0).await?;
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
        let Snapshot { mut changes, counters, cuts, resumes, .. } = snapshot;
        let (shared, mut segment) = (self.shared.clone(), Segment::default());
        let mut is_changed = counters != self.head.counters;
        for ((name, step), record) in shared.plan.steps.iter().zip(self.head.steps.values_mut()) {
            record.cut = cuts[shared.plan.region_of[step.node]].into();
            record.resumes = resumes.get(&step.node).map(|&time| time.into());
            record.unpublished.clear();
            let Some(changes) = changes.remove(&step.node) else { continue };
            is_changed = true;
            if let Some(publisher) = &step.publisher {
                let tokens = changes.entries().map(|it| String::from_utf8_lossy(it.key).into());
                record.unpublished.extend(tokens);
                let checked = publisher.check(&record.unpublished).await;
                checked.map_err(|cause| Error::in_transform(name, cause))?;
            } else {
                segment.0.insert(name.clone(), changes);
            }
        }
        if !is_changed {
            return Ok(());
        }
        self.head.counters = counters;
        if !segment.0.is_empty() {
            self.write(segment).await?;
        }
        let retired = self.merge().await?;
        let head = serde_json::to_value(&self.head).map_err(failed)?;
        self.store().commit(self.generation, head).await.map_err(failed)?;
        self.publish().await?;
        for segment in retired {
            self.store().delete(&segment.name).await.map_err(failed)?;
        }
        Ok(())
    }

    fn store(&self) -> &dyn CheckpointStore {
        &*self.shared.options.store
    }

    /// Each publishing step's name, its publisher, and what it has to publish.
    fn publishers(&self) -> Vec<(&str, &dyn Publisher, &[String])> {
        let steps = self.shared.plan.steps.iter().zip(self.head.steps.values());
        let publishing = steps.filter_map(|((name, step), record)| {
            Some((name.as_str(), step.publisher.as_deref()?, record.unpublished.as_slice()))
        });
        publishing.collect()
    }

    async fn publish(&self) -> Result<(), Error> {
        for (name, publisher, tokens) in self.publishers() {
            publisher.publish(tokens).await.map_err(|cause| Error::in_transform(name, cause))?;
        }
        Ok(())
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

    async fn write(&mut self, segment: Segment) -> Result<(), Error> {
        self.written += 1;
        let name = format!("{}-{}", self.generation, self.written);
        let bytes = spawn_blocking(move || segment.to_bytes()).await.map_err(failed)?;
        let bytes = bytes.map_err(failed)?;
        let record = SegmentRecord { name, bytes: bytes.len() as u64 };
        self.store().write(&record.name, bytes).await.map_err(failed)?;
        self.head.segments.push(record);
        Ok(())
    }

    /// The segments from number `from` on, merged.
    async fn read(&self, from: usize) -> Result<Segment, Error> {
        let (store, mut all) = (self.store(), Segment::default());
        let names = Vec::from_iter(self.head.segments[from..].iter().map(|it| it.name.as_str()));
        let reads = Vec::from_iter(names.iter().map(|name| store.read(name)));
        let mut reads = futures::stream::iter(reads).buffered(READS_AT_ONCE);
        for name in &names {
            let bytes = reads.try_next().await.map_err(failed)?.flatten();
            all.append(bytes.and_then(|bytes| Segment::from_bytes(&bytes)).ok_or_else(|| {
                failed(format!(
                    "segment {name} of the checkpoint in {} is missing or damaged. Unless a later \
                     run has taken over, restore it, or start anew with another state path",
                    store.location()
                ))
            })?);
        }
        spawn_blocking(move || all.merged(from > 0)).await.map_err(failed)?.map_err(failed)
    }

    /// Merges the newest segments if there are many, and gives those that the head no longer has.
    async fn merge(&mut self) -> Result<Vec<SegmentRecord>, Error> {
        let Some(from) = self.head.merge_from() else { return Ok(Vec::new()) };
        let merged = self.read(from).await?;
        let retired = self.head.segments.split_off(from);
        self.write(merged).await?;
        Ok(retired)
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
            let route = (step.saved.route)(entry.key);
            let workers = match route.map_err(|cause| shared.misfit(name, &cause))? {
                Route::Everywhere => 0..peers,
                Route::Hash(hash) => {
                    let worker = (hash % peers as u64) as usize;
                    worker..worker + 1
                }
            };
            for worker in workers {
                let share: &mut Changes = shares.entry(worker).or_default();
                share.push(entry).map_err(failed)?;
                if share.len() >= MESSAGE_BYTES {
                    send(worker, std::mem::take(share));
                }
            }
        }
        shares.into_iter().for_each(|(worker, share)| send(worker, share));
    }
    Ok(commands)
}
