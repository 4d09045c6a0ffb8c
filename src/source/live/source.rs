//! The shards as one source.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{join_all, select_all, try_join_all};
use serde::Deserialize;

use super::database::Database;
use super::handle::{Fact, Handle, Notice, Turn};
use super::shard::Shard;
use super::spread::{Host, Proxy};
use super::{Command, Saved, position};
use crate::db::driver::{Connect, LiveError, Settings};
use crate::dead_letter::Owner;
use crate::model::{ErrorClass, Fault, Shape};
use crate::source::{
    Context, Feedback, Progress, Reading, Resume, ShardName, Slice, Source, Transactions,
};
use crate::store::Store;

/// How long `next` waits with nothing to give, and how long if only the log can change that.
const PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(100)];

/// Each run leaves an object here, named by its generation, for as long as the target may be ahead
/// of the saved position.
const RUNNING: &str = "running/";

struct Live<H> {
    shards: Vec<H>,
    /// Process 0's, if the shards are spread.
    host: Option<Arc<Host>>,
    /// How many of the shards' deploys every process has seen.
    deploys: u64,
    /// Which shard's turn it is, or which group's if they share slices.
    turn: usize,
    /// How many shards of each group shared its last slice.
    sharers: Vec<usize>,
    /// The shards of each unfinished slice, oldest first.
    flights: VecDeque<Vec<usize>>,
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
    let shards = settings.by_shard(&context.job)?;
    let (saved, was_killed) = resume(&shards, &context).await?;
    let mut opening = Vec::new();
    for (settings, saved) in shards.into_iter().zip(saved) {
        let db = Database::connect(settings, connect, context.clone())?;
        opening.push(Shard::open(db, connect, saved, was_killed));
    }
    Live::begin(try_join_all(opening).await?, None, context).await
}

/// The same on process 0 of a cluster, each of whose processes has a host.
pub async fn open_spread(
    host: Arc<Host>,
    run: Owner,
    context: Context,
) -> Result<Box<dyn Source>, Fault> {
    let (saved, was_killed) = resume(host.shards(), &context).await?;
    host.lead(context.target.clone());
    // The job has made tables of its own since the others read the target's schema.
    host.refresh_all(Some(run)).await?;
    let mut opening = Vec::new();
    for (index, saved) in saved.into_iter().enumerate() {
        opening.push(Proxy::open(&host, index, &context, saved, was_killed));
    }
    let shards = try_join_all(opening).await?;
    Live::begin(shards, Some(host), context).await
}

/// Each shard's position, and whether an earlier run may have written beyond it.
async fn resume(shards: &[Settings], context: &Context) -> Result<(Vec<Saved>, bool), Fault> {
    let mut saved = context.position.as_ref().map(position::read).transpose()?.unwrap_or_default();
    let take = |settings: &Settings| {
        saved.extract_if(.., |saved| saved.shard == settings.shard).next().unwrap_or_default()
    };
    let own = shards.iter().map(take).collect();
    if let Some(lost) = saved.first() {
        let name =
            lost.shard.as_ref().map_or("`url`".to_owned(), |name| format!("the shard `{name}`"));
        return Err(LiveError::Settings(format!(
            "the checkpoint has a position for {name}, which [source] no longer has. Put it back, \
             or use another [state] path"
        ))
        .into());
    }
    Ok((own, !context.state.list(RUNNING).await?.is_empty()))
}

/// An outage comes again at the next try, and another error may not.
fn worse(one: Result<(), Fault>, other: Result<(), Fault>) -> Result<(), Fault> {
    match &one {
        Err(fault) if fault.class() != ErrorClass::Unavailable => one,
        _ => other.and(one),
    }
}

/// Unlike `try_join_all`, it leaves no call under way.
async fn all<T>(calls: Vec<impl Future<Output = Result<T, Fault>>>) -> Result<Vec<T>, Fault> {
    let (mut values, mut result) = (Vec::new(), Ok(()));
    for ended in join_all(calls).await {
        result = worse(result, ended.map(|value| values.push(value)));
    }
    result.map(|()| values)
}

impl<H: Handle> Live<H> {
    async fn begin(
        shards: Vec<H>,
        host: Option<Arc<Host>>,
        context: Context,
    ) -> Result<Box<dyn Source>, Fault> {
        let Context { state, generation, .. } = context;
        state.write(&format!("{RUNNING}{generation}"), Default::default()).await?;
        let (deploys, turn, flights, deferred) = Default::default();
        let sharers = vec![shards.len(); shards.len()];
        Ok(Box::new(Self {
            shards,
            host,
            deploys,
            turn,
            sharers,
            flights,
            deferred,
            state,
            generation,
        }))
    }

    fn named(&mut self, name: &ShardName) -> Option<&mut H> {
        self.shards.iter_mut().find(|shard| shard.name() == name)
    }

    fn tell(&mut self, name: &ShardName, notice: Notice) {
        if let Some(shard) = self.named(name) {
            shard.tell(notice);
        }
    }

    fn all_are(&self, fact: Fact) -> bool {
        self.shards.iter().all(|shard| shard.is(fact))
    }

    async fn sync(&mut self) -> Result<(), Fault> {
        if self.host.is_some() {
            all(self.shards.iter_mut().map(|shard| shard.sync()).collect()).await?;
        }
        Ok(())
    }

    /// Goes round the shards until there is work or an error.
    async fn take_turns(&mut self, weight: usize) -> (Slice, Result<(), Fault>) {
        let sharing = self.host.as_ref().and_then(|host| host.width());
        let (width, is_alone) = (sharing.unwrap_or(1), sharing.is_none());
        let turns = self.shards.len().div_ceil(width);
        let (mut slice, mut result, mut flight) = (Slice::default(), Ok(()), Vec::new());
        for _ in 0..turns {
            self.turn = (self.turn + 1) % turns;
            let first = self.turn * width;
            let sharers = self.sharers[self.turn].clamp(1, width);
            let turn = Turn { weight, sharers, may_cross: is_alone };
            let group = self.shards[first..].iter_mut().take(width);
            let parts = join_all(Vec::from_iter(group.map(|it| it.next(turn)))).await;
            for (at, (mut part, mut own)) in (first..).zip(parts) {
                let shard = &mut self.shards[at];
                if !is_alone && part.work.is_empty() && own.is_ok() && shard.is(Fact::Crossing) {
                    (part, own) = shard.next(Turn { may_cross: true, ..turn }).await;
                }
                result = worse(result, own);
                if !part.work.is_empty() {
                    flight.push(at);
                    slice.work.append(&mut part.work);
                    slice.weight += part.weight;
                    slice.reload_schema |= part.reload_schema;
                }
            }
            if !flight.is_empty() {
                self.sharers[self.turn] = flight.len();
            }
            if !flight.is_empty() || result.is_err() {
                break;
            }
        }
        self.flights.extend((!flight.is_empty()).then_some(flight));
        (slice, result)
    }

    /// Has every process read the target's schema again, if a shard may have changed it.
    async fn announce_deploys(&mut self) -> Result<(), Fault> {
        let Some(host) = &self.host else { return Ok(()) };
        let deploys = self.shards.iter().map(H::deploys).sum();
        if deploys != self.deploys {
            host.refresh_all(None).await?;
            self.deploys = deploys;
        }
        Ok(())
    }

    async fn rest(&mut self) {
        let [short, long] = PAUSES;
        if self.all_are(Fact::Resting) {
            let arrivals = Vec::from_iter(self.shards.iter_mut().map(|shard| shard.arrival()));
            let _ = tokio::time::timeout(long, select_all(arrivals)).await;
        } else {
            tokio::time::sleep(short).await;
        }
    }

    /// Removes the objects in a folder that no position names. Each name starts with a generation,
    /// and those of a later one belong to a run that has replaced this one.
    async fn remove_unused(&self, folder: &str) -> Result<(), Fault> {
        let used: HashSet<_> = self.shards.iter().flat_map(H::schemas_in_use).collect();
        for object in self.state.list(folder).await? {
            let generation = object.name.trim_start_matches(folder).split('-').next();
            let generation = generation.and_then(|digits| digits.parse::<u64>().ok());
            if !used.contains(&object.name) && generation.is_some_and(|it| it <= self.generation) {
                self.state.delete(&object.name).await?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl<H: Handle> Source for Live<H> {
    async fn next(&mut self, weight: usize) -> Result<Slice, Fault> {
        if let Some(fault) = self.deferred.take() {
            return Err(fault);
        }
        self.sync().await?;
        let (mut slice, result) = self.take_turns(weight).await;
        let result = worse(result, self.announce_deploys().await);
        if slice.work.is_empty() {
            result?;
        } else {
            self.deferred = result.err();
            slice.work.extend(self.host.iter().flat_map(|host| host.roll_call()));
        }
        if let [shard] = &self.shards[..] {
            slice.log = shard.log_reach();
        }
        slice.settled = self.all_are(Fact::Settled);
        if slice.work.is_empty() {
            slice.caught_up = self.all_are(Fact::CaughtUp);
            if !self.awaits_save() {
                self.rest().await;
            }
        }
        Ok(slice)
    }

    fn feedback(&mut self, feedback: Feedback) -> Result<(), Fault> {
        match feedback {
            Feedback::Finished(notes) => {
                let flight = self.flights.pop_front().unwrap_or_default();
                for (&at, notes) in flight.iter().zip(std::iter::repeat_n(notes, flight.len())) {
                    self.shards[at].finished(notes)?;
                }
            }
            Feedback::Returned(lapse) => {
                for at in self.flights.pop_front().unwrap_or_default() {
                    self.shards[at].tell(Notice::Returned(lapse.clone()));
                }
            }
            Feedback::Reread(rows) => {
                for alike in rows.chunk_by(|one, other| one.0 == other.0) {
                    let (shape, rows) = (&alike[0].0, alike.iter().map(|(_, row)| row.clone()));
                    self.tell(&shape.shard, Notice::Stuck(shape.clone(), rows.collect()));
                }
            }
        }
        Ok(())
    }

    fn changes_unlogged(&self, table: &Shape) -> bool {
        self.shards.iter().any(|shard| shard.changes_unlogged(&table.table))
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
        let mut failures = Vec::new();
        for shard in &mut self.shards {
            failures.extend(shard.close().await?);
        }
        if self.all_are(Fact::CoveringTarget) {
            self.remove_unused(RUNNING).await?;
        }
        match failures.is_empty() {
            true => Ok(()),
            false => Err(LiveError::Failed(failures.join("\n")).into()),
        }
    }
}

#[async_trait]
impl<H: Handle> Transactions for Live<H> {
    async fn readings(&mut self) -> Result<Vec<(ShardName, Reading)>, Fault> {
        self.sync().await?;
        Ok(self.shards.iter().map(|shard| (shard.name().clone(), shard.reading())).collect())
    }

    async fn look_at_schema(&mut self, name: &ShardName) -> Result<(), Fault> {
        let Some(shard) = self.named(name) else { return Ok(()) };
        shard.look_at_schema().await
    }

    fn tables(&self, name: &ShardName) -> Vec<Arc<Shape>> {
        self.shards.iter().filter(|shard| shard.name() == name).flat_map(H::tables).collect()
    }

    fn hold(&mut self, name: &ShardName) {
        self.tell(name, Notice::Hold);
    }

    fn read_whole(&mut self, name: &ShardName, lineage: u32, resolves: bool, is_near: bool) {
        self.tell(name, Notice::ReadWhole { lineage, resolves, is_near });
    }

    fn read_guarded(&mut self, name: &ShardName) {
        self.tell(name, Notice::ReadGuarded);
    }
}

#[async_trait]
impl<H: Handle> Resume for Live<H> {
    fn at_boundary(&self) -> bool {
        self.all_are(Fact::AtBoundary)
    }

    async fn position(&mut self) -> Result<serde_json::Value, Fault> {
        let shards = all(self.shards.iter_mut().map(|shard| shard.position()).collect());
        Ok(position::write(shards.await?)?)
    }

    async fn saved(&mut self) -> Result<(), Fault> {
        let replaced = all(self.shards.iter_mut().map(|shard| shard.saved()).collect()).await?;
        if replaced.contains(&true) {
            self.remove_unused("tables/").await?;
        }
        for shard in &mut self.shards {
            if shard.is(Fact::Untidy) {
                shard.tidy().await?;
            }
        }
        Ok(())
    }

    fn awaits_save(&self) -> bool {
        self.shards.iter().any(|shard| shard.is(Fact::AwaitingSave))
    }

    fn progress(&self) -> Progress {
        let all = self.shards.iter().map(H::progress).reduce(|mut all, mut shard| {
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
