//! Drives the real dataflow over a model of the source, with faults at every durable write.
//!
//! A seed decides the history, its order and repetition, the epochs' size, the workers and the
//! faults; the threads' timing is left to chance.

mod shop;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt};
use spanferry::internal::dead_letter::Folder;
use spanferry::internal::model::{Fault, Tag};
use spanferry::internal::run::execute;
use spanferry::internal::source::{Context, Feedback, Progress, Resume, Slice, Source};
use spanferry::internal::store::Store;
use spanferry::job::{Ledger, RunOptions};

use super::faults::{Disk, Ending, FaultyStore, FaultyTarget, Life};
use super::seeds;
use crate::job::rig::Rig;
use crate::support::{block_on, sample};
use shop::{Event, Shop, TABLES};

#[derive(Clone, Copy, PartialEq)]
enum Trial {
    /// Reordered, repeated and corrupt input, but nothing fails.
    Calm,
    Faults,
    /// A job that lacks its guard.
    NoGuard,
    /// A job that saves the position of slices that have not finished.
    EarlyCheckpoint,
}

struct World {
    rig: Rig,
    disk: Arc<Mutex<Disk>>,
    trial: Trial,
    random: fastrand::Rng,
    /// What has happened so far, for the message of a failure.
    story: Vec<String>,
    records: u64,
    junk: u64,
}

impl World {
    fn deliver(&mut self, events: &[Event]) {
        for some in events.chunk_by(|one, other| one.table == other.table) {
            let (name, columns, key) = TABLES[some[0].table];
            let shape = sample::shape(name, columns, &columns[..key]);
            let changes: Vec<_> = some
                .iter()
                .map(|event| sample::change(event.op, event.position, event.row.clone()))
                .collect();
            let (extension, mut bytes) = match self.random.bool() {
                true => ("avro", sample::avro(&shape, &changes)),
                false => ("jsonl", sample::json_lines(&shape, &changes)),
            };
            if extension == "jsonl" && self.random.u8(..20) == 0 {
                bytes.extend_from_slice(b"{\"payload\": {\"cut off\n");
                (self.junk, self.records) = (self.junk + 1, self.records + 1);
            }
            self.records += some.len() as u64;
            self.rig.project.write(&format!("input/{}.{extension}", self.records), bytes);
        }
    }

    fn life(&mut self, ending: Option<Ending>) -> Arc<Life> {
        let ending = ending.map(|ending| (self.random.u32(..60), ending));
        Life::new(self.random.u64(..), ending, (self.trial == Trial::Faults).then_some(40), 0)
    }

    fn run(&mut self, life: &Arc<Life>) -> impl Future<Output = Result<Ledger, Fault>> + use<> {
        let store = Store::over(Arc::new(FaultyStore(self.disk.clone(), life.clone())));
        let (inner, trial) = (self.rig.target.clone(), self.trial);
        let target = Arc::new(FaultyTarget {
            inner,
            life: life.clone(),
            hides_shadows: trial == Trial::NoGuard,
            most_transactions: 4,
            witness: None,
        });
        let job = self.rig.job_on(target);
        let (workers, budget) = (self.random.usize(1..=4), 8_000 << self.random.u8(..8));
        // As many readers as a cluster of so many processes has.
        let processes = self.random.usize(1..=workers);
        async move {
            let mut parts = job.open(1).await?;
            (parts.state, parts.letters) = (store.child("state"), Folder(store.child("dlq")));
            (parts.budget, parts.between_saves) = (budget, Duration::ZERO);
            let open = parts.open_source;
            if trial == Trial::EarlyCheckpoint {
                parts.open_source = Box::new(move |context| {
                    open(context).map(|source| Ok(Box::new(Hasty(source?)) as _)).boxed()
                });
            } else {
                parts.open_source = Box::new(move |context| open(Context { processes, ..context }));
            }
            execute(parts, &RunOptions::default().workers(workers)).await
        }
    }

    async fn finish(&mut self) -> Result<Ledger, String> {
        let life = self.life(None);
        self.run(&life).await.map_err(|fault| format!("a run failed: {fault}"))
    }

    async fn suffer(&mut self) -> Result<(), String> {
        let ending = if self.random.u8(..4) == 0 { Ending::Freeze } else { Ending::Crash };
        let life = self.life(Some(ending));
        let mut run = tokio::spawn(self.run(&life));
        let result = match life.frozen.run_until_cancelled(&mut run).await {
            Some(result) => result,
            None => {
                let successor = self.life(None);
                // The frozen run may not have claimed the job yet, and may then fence this one.
                let _ = self.run(&successor).await;
                life.thawed.cancel();
                run.await
            }
        };
        let ended_at = life.ended_at.lock().unwrap().take();
        self.story.extend(ended_at.clone());
        match result.unwrap() {
            Err(fault) if ended_at.is_none() => Err(format!("a run failed by itself: {fault}")),
            _ => Ok(()),
        }
    }

    async fn judge(&self, shop: &Shop, ledger: &Ledger, poison: u64) -> Result<(), String> {
        for (table, (name, ..)) in TABLES.iter().enumerate() {
            let (held, wanted) = (self.rig.scan(name).await, shop.rows(table));
            if held != wanted {
                return Err(format!("{name} holds {held:?}, not {wanted:?}; {:?}", ledger.letters));
            }
        }
        let totals = ledger.totals;
        let outcomes = totals.applied + totals.superseded + totals.severe;
        if (totals.read, outcomes) != (self.records, self.records)
            || !(self.junk..=self.junk + poison).contains(&totals.severe)
        {
            return Err(format!(
                "{} records, {} of them junk, gave {ledger:?}",
                self.records, self.junk
            ));
        }
        let life = Life::new(0, None, None, 0);
        let folder =
            Folder(Store::over(Arc::new(FaultyStore(self.disk.clone(), life))).child("dlq"));
        let mut ids = Vec::new();
        for tag in Tag::ALL {
            for file in folder.list(tag).await.unwrap() {
                ids.extend(folder.read(&file).await.unwrap().into_iter().map(|letter| letter.id));
            }
        }
        let distinct = ids.iter().collect::<BTreeSet<_>>().len();
        if (ids.len(), distinct) != (totals.severe as usize, ids.len()) {
            return Err(format!(
                "{} letters with {distinct} ids are filed for {ledger:?}",
                ids.len()
            ));
        }
        Ok(())
    }
}

async fn history(seed: u64, trial: Trial) -> Result<(), String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let logs_cascades = random.bool();
    let shop = Shop::with_history(seed, random.usize(10..70), logs_cascades);
    let mapping = if logs_cascades {
        ""
    } else {
        "[mapping]\nunlogged_cascades = ['addresses', 'bells', 'cards']"
    };
    let rig = Rig::new(shop::DDL, mapping).await;
    let mut events = shop.events.clone();
    events.extend(shop.events.iter().filter(|_| random.u8(..10) == 0).cloned());
    random.shuffle(&mut events);
    let (poison, waves) =
        (events.iter().filter(|event| event.is_poison).count() as u64, random.usize(1..=4));
    let mut world =
        World { rig, disk: Arc::default(), trial, random, story: Vec::new(), records: 0, junk: 0 };
    let size = events.len().div_ceil(waves).max(1);
    let outcome = async {
        for wave in events.chunks_mut(size) {
            wave.chunks_mut(30).for_each(|some| some.sort_by_key(|event| event.table));
            world.deliver(wave);
            match trial {
                Trial::Calm | Trial::NoGuard => drop(world.finish().await?),
                Trial::Faults | Trial::EarlyCheckpoint => world.suffer().await?,
            }
        }
        let ledger = world.finish().await?;
        world.judge(&shop, &ledger, poison).await
    };
    let outcome = tokio::time::timeout(Duration::from_secs(300), outcome)
        .await
        .unwrap_or(Err("it hangs".into()));
    outcome.map_err(|failure| format!("seed {seed}: {failure}, after {:?}", world.story))
}

fn failures(trial: Trial, usual: u64) -> impl futures::Stream<Item = String> {
    let histories =
        futures::stream::iter(seeds(usual)).map(move |seed| tokio::spawn(history(seed, trial)));
    histories.buffer_unordered(12).filter_map(|outcome| std::future::ready(outcome.unwrap().err()))
}

#[test]
fn any_order_repetition_epoch_size_and_worker_count_gives_the_same_target() {
    assert_eq!(block_on(failures(Trial::Calm, 40).take(3).collect::<Vec<_>>()), [""; 0]);
}

#[test]
fn no_fault_loses_a_change_or_counts_one_twice() {
    assert_eq!(block_on(failures(Trial::Faults, 40).take(3).collect::<Vec<_>>()), [""; 0]);
}

#[test]
fn a_job_without_its_guard_is_caught() {
    let failure = block_on(async { failures(Trial::NoGuard, 60).next().await }).unwrap();
    assert!(failure.contains(" holds ") || failure.contains(" records, "), "{failure}");
}

#[test]
fn a_checkpoint_saved_too_early_is_caught() {
    let failure = block_on(async { failures(Trial::EarlyCheckpoint, 60).next().await }).unwrap();
    assert!(failure.contains(" holds ") || failure.contains(" records, "), "{failure}");
}

/// Takes each slice for finished as soon as it is given out.
struct Hasty(Box<dyn Source>);

#[async_trait]
impl Source for Hasty {
    async fn next(&mut self, weight: usize) -> Result<Slice, Fault> {
        let slice = self.0.next(weight).await?;
        if !slice.work.is_empty() {
            self.0.feedback(Feedback::Finished(Vec::new()))?;
        }
        Ok(slice)
    }

    fn feedback(&mut self, _: Feedback) -> Result<(), Fault> {
        Ok(())
    }
}

#[async_trait]
impl Resume for Hasty {
    async fn position(&mut self) -> Result<serde_json::Value, Fault> {
        self.0.position().await
    }

    async fn saved(&mut self) -> Result<(), Fault> {
        self.0.saved().await
    }

    fn progress(&self) -> Progress {
        self.0.progress()
    }
}
