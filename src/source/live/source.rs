//! The shards as one source.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;

use super::database::Database;
use super::shard::Shard;
use super::{Command, position};
use crate::db::driver::{Connect, LiveError, Settings};
use crate::model::{Fault, Shape};
use crate::source::{
    Context, Feedback, Progress, Reading, Resume, ShardName, Slice, Source, Transactions,
};
use crate::store::Store;

/// How long `next` waits with nothing to give, and how long if only the log can change that.
const PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(100)];

/// Each run leaves an object here, named by its generation, for as long as the target may be ahead
/// of the saved position.
const RUNNING: &str = "running/";

struct Live {
    shards: Vec<Shard>,
    /// Whose turn it is.
    turn: usize,
    /// The shard of each unfinished slice, oldest first.
    flights: VecDeque<usize>,
    /// An error that came while a slice had work already.
    deferred: Option<Fault>,
    state: Store,
    generation: u64,
}

/// Opens a live source whose engine `connect` makes drivers for.
pub async fn open(
    settings: &Settings,
    connect: Connect<'_>,
    context: Context,
) -> Result<Box<dyn Source>, Fault> {
    let mut saved = context.position.as_ref().map(position::read).transpose()?.unwrap_or_default();
    let was_killed = !context.state.list(RUNNING).await?.is_empty();
    let mut opening = Vec::new();
    for settings in settings.by_shard(&context.job)? {
        let own = saved.extract_if(.., |saved| saved.shard == settings.shard).next();
        let (driver, (catalog, cascades)) = (connect(&settings)?, Default::default());
        let db = Database { settings, driver, context: context.clone(), catalog, cascades };
        opening.push(Shard::open(db, connect, own.unwrap_or_default(), was_killed));
    }
    if let Some(lost) = saved.first() {
        let name =
            lost.shard.as_ref().map_or("`url`".to_owned(), |name| format!("the shard `{name}`"));
        return Err(LiveError::Settings(format!(
            "the checkpoint has a position for {name}, which [source] no longer has. Put it back, \
             or use another [state] path"
        ))
        .into());
    }
    let shards = futures::future::try_join_all(opening).await?;
    context.state.write(&format!("{RUNNING}{}", context.generation), Default::default()).await?;
    Ok(Box::new(Live {
        shards,
        turn: 0,
        flights: VecDeque::new(),
        deferred: None,
        state: context.state,
        generation: context.generation,
    }))
}

impl Live {
    fn named(&mut self, name: &ShardName) -> impl Iterator<Item = &mut Shard> {
        self.shards.iter_mut().filter(move |shard| shard.db.settings.shard == *name)
    }

    async fn rest(&mut self) {
        let [short, long] = PAUSES;
        if self.shards.iter().all(Shard::is_resting) {
            let arrivals = self.shards.iter_mut().map(|shard| Box::pin(shard.scanner.arrival()));
            let _ = tokio::time::timeout(long, futures::future::select_all(arrivals)).await;
        } else {
            tokio::time::sleep(short).await;
        }
    }

    /// Removes the objects in a folder that no position names. Each name starts with a generation,
    /// and those of a later one belong to a run that has replaced this one.
    async fn remove_unused(&self, folder: &str) -> Result<(), Fault> {
        for object in self.state.list(folder).await? {
            let generation = object.name.trim_start_matches(folder).split('-').next();
            let generation = generation.and_then(|digits| digits.parse::<u64>().ok());
            let is_used =
                self.shards.iter().flat_map(Shard::schemas_in_use).any(|name| *name == object.name);
            if !is_used && generation.is_some_and(|generation| generation <= self.generation) {
                self.state.delete(&object.name).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Source for Live {
    async fn next(&mut self, weight: usize) -> Result<Slice, Fault> {
        if let Some(fault) = self.deferred.take() {
            return Err(fault);
        }
        let mut slice = Slice::default();
        for _ in 0..self.shards.len() {
            self.turn = (self.turn + 1) % self.shards.len();
            let shard = &mut self.shards[self.turn];
            let mut draft = shard.draft(weight);
            let result = shard.fill(&mut draft).await;
            if !draft.slice.work.is_empty() {
                self.flights.push_back(self.turn);
                self.deferred = result.err();
                slice = draft.slice;
                break;
            }
            slice.transactions = draft.slice.transactions;
            result?;
        }
        if let [shard] = &self.shards[..] {
            slice.log = Some(shard.log_reach());
        }
        slice.settled = self.shards.iter().all(Shard::is_settled);
        if slice.work.is_empty() {
            slice.caught_up = self.shards.iter().all(Shard::is_caught_up);
            if !self.awaits_save() {
                self.rest().await;
            }
        }
        Ok(slice)
    }

    fn feedback(&mut self, feedback: Feedback) -> Result<(), Fault> {
        match feedback {
            Feedback::Finished(notes) => {
                self.flights.pop_front().map_or(Ok(()), |at| self.shards[at].finished(notes))
            }
            Feedback::Returned(lapse) => {
                self.flights
                    .pop_front()
                    .into_iter()
                    .for_each(|at| self.shards[at].returned(lapse.clone()));
                Ok(())
            }
            Feedback::Reread(rows) => {
                for (shape, row) in rows {
                    let is_own = |shard: &&mut Shard| shard.db.settings.shard == shape.shard;
                    if let Some(shard) = self.shards.iter_mut().find(is_own) {
                        shard.reread_stuck(&shape, &row);
                    }
                }
                Ok(())
            }
        }
    }

    fn changes_unlogged(&self, table: &Shape) -> bool {
        self.shards.iter().any(|shard| shard.db.cascades.reaches(&table.table))
    }

    fn transactions(&mut self) -> Option<&mut dyn Transactions> {
        Some(self)
    }

    async fn command(&mut self, command: serde_json::Value) -> Result<(), Fault> {
        let command = Command::deserialize(command).map_err(|error| {
            LiveError::Settings(format!("this release does not know the command: {error}"))
        })?;
        for shard in &mut self.shards {
            shard.command(&command).await?;
        }
        Ok(())
    }

    async fn close(&mut self) -> Result<(), Fault> {
        for shard in &mut self.shards {
            // The next run confirms it too.
            if let Err(fault) = shard.close().await {
                tracing::warn!("cannot confirm the position to the source: {fault}");
            }
        }
        if self.shards.iter().all(Shard::covers_target) {
            self.remove_unused(RUNNING).await?;
        }
        let failures: Vec<_> = self.shards.iter().flat_map(Shard::failures).collect();
        match failures.is_empty() {
            true => Ok(()),
            false => Err(LiveError::Failed(failures.join("\n")).into()),
        }
    }
}

#[async_trait]
impl Transactions for Live {
    fn readings(&self) -> Vec<(ShardName, Reading)> {
        self.shards.iter().map(|shard| (shard.db.settings.shard.clone(), shard.reading())).collect()
    }

    async fn look_at_schema(&mut self, name: &ShardName) -> Result<(), Fault> {
        let Some(shard) = self.named(name).next() else { return Ok(()) };
        shard.look_at_catalog().await.map(drop)
    }

    fn tables(&self, name: &ShardName) -> Vec<Arc<Shape>> {
        self.shards
            .iter()
            .filter(|it| it.db.settings.shard == *name)
            .flat_map(Shard::tables)
            .collect()
    }

    fn hold(&mut self, name: &ShardName) {
        self.named(name).for_each(Shard::hold);
    }

    fn read_whole(&mut self, name: &ShardName, lineage: u32, resolves: bool, is_near: bool) {
        self.named(name).for_each(|shard| shard.read_whole(lineage, resolves, is_near));
    }

    fn read_guarded(&mut self, name: &ShardName) {
        self.named(name).for_each(Shard::read_guarded);
    }
}

#[async_trait]
impl Resume for Live {
    fn at_boundary(&self) -> bool {
        self.shards.iter().all(Shard::is_at_boundary)
    }

    async fn position(&mut self) -> Result<serde_json::Value, Fault> {
        let shards = futures::future::try_join_all(self.shards.iter_mut().map(Shard::position));
        Ok(position::write(shards.await?)?)
    }

    async fn saved(&mut self) -> Result<(), Fault> {
        if self.shards.iter_mut().map(Shard::saved).filter(|&replaced| replaced).count() > 0 {
            self.remove_unused("tables/").await?;
        }
        for shard in &mut self.shards {
            shard.tidy().await?;
        }
        Ok(())
    }

    fn awaits_save(&self) -> bool {
        self.shards.iter().any(Shard::awaits_save)
    }

    fn progress(&self) -> Progress {
        let all = self.shards.iter().map(Shard::progress).reduce(|mut all, mut shard| {
            all.done += shard.done;
            all.total = all.total.zip(shard.total).map(|(all, shard)| all + shard);
            all.lag_seconds =
                all.lag_seconds.zip(shard.lag_seconds).map(|(all, shard)| all.max(shard));
            all.position =
                all.position.zip(shard.position).map(|(all, shard)| format!("{all}; {shard}"));
            all.copying.append(&mut shard.copying);
            all.warnings.append(&mut shard.warnings);
            all.problems.append(&mut shard.problems);
            all.waits.append(&mut shard.waits);
            all.retention.append(&mut shard.retention);
            all
        });
        all.unwrap_or_default()
    }
}
