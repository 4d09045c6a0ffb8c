//! Moves each shard between the ordered sink and the guarded one.
//!
//! The checkpoint calls a shard consistent only within the time that its position row does: it is
//! the last to say so, and the first to take it back. A run goes on in order from its start only if
//! both say so. The position is then from after the shard became consistent, so the log holds
//! nothing but whole transactions between it and the row's point.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Coordinator;
use crate::dead_letter::Letter;
use crate::format::flat;
use crate::model::{Fault, Tag};
use crate::retry::Backoff;
use crate::run::checkpoint::Consistency;
use crate::run::error::JobError;
use crate::run::feed::Feed;
use crate::sink::ordered::OrderedSink;
use crate::sink::ordered::position::{self, Positions};
use crate::source::live::Command;
use crate::source::{Lapse, LapseKind, Point, Reading, ShardName, Transactions};

/// A return reopens the log and holds back every shard, so lapses that keep coming delay it.
const RESTS: Backoff = Backoff::between(Duration::from_millis(250), Duration::from_secs(30));
/// A shard that was consistent for this long starts again at the shortest rest.
const STEADY: Duration = Duration::from_secs(60);
const LONGEST_HOLD: Duration = Duration::from_secs(2);

pub struct Ordering {
    sink: Arc<OrderedSink>,
    positions: Positions,
    /// The shards that were consistent when this run began, until the source is opened.
    resumed: BTreeMap<ShardName, Point>,
    /// Those that the ordered sink has, and that are not consistent yet.
    closing_in: BTreeSet<ShardName>,
    rests: BTreeMap<ShardName, Rest>,
}

struct Rest {
    backoff: Backoff,
    /// When the shard may return, or when it did.
    until: Instant,
    /// Closing in can fail where a pause in the source's writes would do, so it waits longer.
    closes_in_from: Instant,
    /// Since when the log has been held for that.
    held_since: Option<Instant>,
}

impl Rest {
    fn begin(&mut self) {
        let (now, pause) = (Instant::now(), self.backoff.exact_pause());
        (self.until, self.closes_in_from, self.held_since) = (now + pause, now + 2 * pause, None);
    }
}

impl Ordering {
    fn rest(&mut self, shard: &ShardName) -> &mut Rest {
        let (backoff, until) = (RESTS, Instant::now());
        self.rests.entry(shard.clone()).or_insert(Rest {
            backoff,
            until,
            closes_in_from: until,
            held_since: None,
        })
    }
}

fn name(shard: &ShardName) -> String {
    shard.clone().unwrap_or_default()
}

impl Coordinator {
    fn is_ordered(&self) -> bool {
        self.parts.file.target.is_ordered()
    }

    fn transactions(&mut self) -> Option<&mut dyn Transactions> {
        self.feed.as_mut()?.source.transactions()
    }

    /// Takes over the job's position rows, in either mode, before anything else is written.
    pub(super) async fn claim_positions(&mut self) -> Result<(), Fault> {
        let (Some(sink), Some(binding)) = (self.parts.ordered.clone(), &self.binding) else {
            const NO_RECORD: &str = "`consistency = \"transaction\"` needs the table \
                `spanferry_jobs`; create it as the warning above says";
            return if self.is_ordered() {
                Err(JobError::Unsupported(NO_RECORD).into())
            } else {
                Ok(())
            };
        };
        let (catalog, job) = (sink.catalog.clone(), self.parts.identity.name.clone());
        if self.is_ordered() {
            position::create(&catalog).await?;
        }
        let positions = Positions { catalog, job, fence: binding.fence() };
        let mut shards = positions.claim().await?;
        for known in self.checkpoint.head.consistency.iter().filter(|(_, it)| it.consistent) {
            shards.entry(Some(known.0.clone()).filter(|it| !it.is_empty())).or_insert(None);
        }
        let (resumed, closing_in, rests) = Default::default();
        let mut ordering = Ordering { sink, positions, resumed, closing_in, rests };
        let mut lapsed = Vec::new();
        for (shard, point) in shards {
            match (point, self.is_consistent(&shard)) {
                (Some(point), true) if self.is_ordered() => {
                    _ = ordering.resumed.insert(shard, point)
                }
                (None, false) => {}
                (point, _) => lapsed.push((shard, point.is_some())),
            }
        }
        self.ordering = Some(ordering);
        for (shard, has_row) in lapsed {
            let lapse = match self.is_ordered() {
                true => LapseKind::Start.because("the job has yet to catch up"),
                false => LapseKind::Setting.because("the job runs with `consistency = \"row\"`"),
            };
            match has_row || self.is_ordered() {
                true => self.lapse(&shard, lapse).await?,
                false => self.note_lapse(&shard, &lapse).await?,
            }
        }
        Ok(())
    }

    /// Tells a source that has just been opened how to read each shard.
    pub(super) async fn choose_readings(&mut self) -> Result<(), Fault> {
        for (shard, _) in self.readings().await? {
            let tables = self.transactions().map(|it| it.tables(&shard)).unwrap_or_default();
            let Some(ordering) = &mut self.ordering else { return Ok(()) };
            match (ordering.resumed.remove(&shard), ordering.sink.destinations(&tables)) {
                (Some(point), Ok(tables)) => {
                    ordering.sink.open(&ordering.positions, &shard, &point, tables);
                    self.read_whole(&shard, &point, false);
                }
                (None, _) if self.checkpoint.head.consistency.contains_key(&name(&shard)) => {
                    self.transactions().into_iter().for_each(|it| it.read_guarded(&shard));
                }
                _ => {
                    self.lapse(
                        &shard,
                        LapseKind::Start.because("the job has yet to copy its tables or catch up"),
                    )
                    .await?
                }
            }
        }
        Ok(())
    }

    /// Changes the sink of each shard for which that is due. The run's last call waits for no rest.
    pub(super) async fn steer(&mut self, is_last: bool) -> Result<(), Fault> {
        for (shard, reading) in self.readings().await? {
            match reading {
                Reading::Whole | Reading::Behind(None) => {}
                Reading::Behind(Some(reason)) => self.explain(&shard, reason).await?,
                Reading::Halted(lapse) => {
                    self.drain().await?;
                    // The sink may have returned a slice meanwhile, which comes earlier in the log.
                    let lapse = match self.reading(&shard).await? {
                        Some(Reading::Halted(first)) => first,
                        _ => lapse,
                    };
                    self.lapse(&shard, lapse).await?;
                }
                Reading::Near(_) | Reading::Exact(_) => {
                    let Some(rest) = self.ordering.as_mut().map(|it| it.rest(&shard)) else {
                        break;
                    };
                    let (now, is_exact) = (Instant::now(), matches!(reading, Reading::Exact(_)));
                    let is_rested = rest.until <= now && (is_exact || rest.closes_in_from <= now);
                    if (is_last && is_exact) || (!is_last && is_rested) {
                        self.try_to_return(&shard).await?;
                    }
                }
            }
        }
        Ok(())
    }

    /// For work of the guarded sink that may be about any shard.
    pub(super) async fn lapse_all(&mut self, lapse: Lapse) -> Result<(), Fault> {
        let consistent = self.checkpoint.head.consistency.iter().filter(|(_, it)| it.consistent);
        let consistent = consistent.map(|(name, _)| Some(name.clone()).filter(|it| !it.is_empty()));
        let closing_in = self.ordering.iter().flat_map(|it| it.closing_in.clone());
        for shard in Vec::from_iter(consistent.chain(closing_in)) {
            self.lapse(&shard, lapse.clone()).await?;
        }
        Ok(())
    }

    /// A skipped letter may be older than the floors that ordered commits leave, and is then
    /// dropped. So the source is asked for its row.
    pub(super) async fn reread_skipped(&mut self, letters: &[Letter]) -> Result<(), Fault> {
        let was_ordered = !self.checkpoint.head.consistency.is_empty();
        let Some(feed) = self.feed.as_mut().filter(|_| was_ordered) else { return Ok(()) };
        let mut reader = flat::Reader::default();
        for letter in letters.iter().filter(|letter| letter.tag == Tag::Skipped) {
            let Ok((shape, change)) = letter.clone().reopen(&mut reader) else { continue };
            let Some(key) = shape.positions(&shape.primary_key) else { continue };
            let keys = change.before.iter().chain([&change.row]).map(|row| row.view().pick(&key));
            let (shard, table) = (shape.shard.clone(), shape.table.clone());
            feed.source
                .command(Command::Reread { shard, table, keys: keys.collect() }.to_json())
                .await?;
        }
        Ok(())
    }

    async fn readings(&mut self) -> Result<Vec<(ShardName, Reading)>, Fault> {
        let is_wanted = self.is_ordered() && self.ordering.is_some();
        match self.transactions().filter(|_| is_wanted) {
            Some(source) => source.readings().await,
            None => Ok(Vec::new()),
        }
    }

    async fn reading(&mut self, shard: &ShardName) -> Result<Option<Reading>, Fault> {
        let own = self.readings().await?.into_iter().find(|(own, _)| own == shard);
        Ok(own.map(|(_, reading)| reading))
    }

    fn is_consistent(&self, shard: &ShardName) -> bool {
        self.checkpoint.head.consistency.get(&name(shard)).is_some_and(|it| it.consistent)
    }

    fn read_whole(&mut self, shard: &ShardName, point: &Point, is_near: bool) {
        // A user's step may give a row any values.
        let resolves = self.parts.steps.is_empty();
        self.transactions()
            .into_iter()
            .for_each(|it| it.read_whole(shard, point.lineage, resolves, is_near));
    }

    fn has_letters(&self) -> bool {
        let total = self.checkpoint.head.tally.total();
        total.letters(Tag::Retry) + total.letters(Tag::Severe) > 0
    }

    async fn try_to_return(&mut self, shard: &ShardName) -> Result<(), Fault> {
        let tables = self.transactions().map(|it| it.tables(shard)).unwrap_or_default();
        let Some(ordering) = &mut self.ordering else { return Ok(()) };
        let (sink, positions) = (ordering.sink.clone(), ordering.positions.clone());
        let rest = ordering.rest(shard);
        rest.until = Instant::now() + RESTS.clone().exact_pause();
        let tables = match sink.destinations(&tables) {
            Ok(tables) if self.checkpoint.head.tally.total().letters(Tag::Severe) == 0 => tables,
            Ok(_) => {
                return self
                    .explain(shard, "severe letters remain; see `spanferry dlq list`".into())
                    .await;
            }
            Err(reason) => return self.explain(shard, reason).await,
        };
        let reading = self.reading(shard).await?;
        if matches!(reading, Some(Reading::Near(_))) && !self.hold(shard) {
            let reason = match self.has_letters() {
                true => "changes keep waiting for other rows; see `spanferry dlq list`",
                false => {
                    "the job keeps reading rows again, for cascades or for values that the \
                    source's log leaves out; a short pause in those changes lets it catch up"
                }
            };
            self.explain(shard, reason.into()).await?;
        }
        // Most letters that wait are resolved in a moment.
        if self.has_letters() || reading == Some(Reading::Near(None)) {
            return Ok(());
        }
        self.drain().await?;
        let Some(source) = self.transactions() else { return Ok(()) };
        if let Err(fault) = source.look_at_schema(shard).await {
            tracing::debug!("{} cannot return yet: {fault}", subject(shard));
            return Ok(());
        }
        let is_ready = !self.has_letters() && self.feed.as_ref().is_some_and(Feed::at_boundary);
        let (point, is_exact) = match self.reading(shard).await?.filter(|_| is_ready) {
            Some(Reading::Exact(point)) => (point, true),
            Some(Reading::Near(Some(point))) => (point, false),
            _ => return Ok(()),
        };
        self.save().await?;
        positions.mark_ordered(shard, &point, &tables.names, is_exact).await?;
        sink.open(&positions, shard, &point, tables);
        self.read_whole(shard, &point, !is_exact);
        let Some(Ordering { closing_in, .. }) = &mut self.ordering else { return Ok(()) };
        if !is_exact {
            tracing::debug!("{} closes in from {}", subject(shard), point.position);
            closing_in.insert(shard.clone());
            return Ok(());
        }
        closing_in.remove(shard);
        tracing::info!("{} is consistent, as of {}", subject(shard), point.position);
        self.amend(shard, |it| (it.consistent, it.reason) = (true, None)).await
    }

    /// Lets re-reads and waiting changes finish. Some need more of the log, so it gives up in time,
    /// and then says false.
    fn hold(&mut self, shard: &ShardName) -> bool {
        let Some(rest) = self.ordering.as_mut().map(|it| it.rest(shard)) else { return true };
        let holds = rest.held_since.get_or_insert_with(Instant::now).elapsed() <= LONGEST_HOLD;
        match holds {
            true => self.transactions().into_iter().for_each(|it| it.hold(shard)),
            false => rest.begin(),
        }
        holds
    }

    /// Hands a shard to the guarded sink.
    async fn lapse(&mut self, shard: &ShardName, lapse: Lapse) -> Result<(), Fault> {
        self.drain().await?;
        match self.ordering.as_mut().is_some_and(|it| it.closing_in.remove(shard)) {
            true => self.explain(shard, lapse.reason.clone()).await?,
            false => self.note_lapse(shard, &lapse).await?,
        }
        let Some(ordering) = &mut self.ordering else { return Ok(()) };
        ordering.positions.mark_inconsistent(shard, &lapse.reason).await?;
        ordering.resumed.remove(shard);
        let rest = ordering.rest(shard);
        if rest.until.elapsed() > STEADY {
            rest.backoff.reset();
        }
        rest.begin();
        self.transactions().into_iter().for_each(|it| it.read_guarded(shard));
        Ok(())
    }

    async fn note_lapse(&mut self, shard: &ShardName, lapse: &Lapse) -> Result<(), Fault> {
        tracing::info!("{} is not consistent for now: {}", subject(shard), lapse.reason);
        self.amend(shard, |it| {
            (it.consistent, it.reason) = (false, Some(lapse.reason.clone()));
            *it.lapses.entry(lapse.kind).or_default() += 1;
        })
        .await
    }

    /// Says what keeps a shard from returning.
    async fn explain(&mut self, shard: &ShardName, reason: String) -> Result<(), Fault> {
        let known =
            self.checkpoint.head.consistency.get(&name(shard)).and_then(|it| it.reason.as_ref());
        if known == Some(&reason) {
            return Ok(());
        }
        tracing::warn!("{} stays inconsistent: {reason}", subject(shard));
        if let Some(ordering) = self.ordering.as_ref().filter(|it| !it.closing_in.contains(shard)) {
            ordering.positions.mark_inconsistent(shard, &reason).await?;
        }
        self.amend(shard, |it| it.reason = Some(reason.clone())).await
    }

    async fn amend(
        &mut self,
        shard: &ShardName,
        change: impl Fn(&mut Consistency),
    ) -> Result<(), Fault> {
        self.finish_save().await?;
        self.checkpoint
            .amend(|head| change(head.consistency.entry(name(shard)).or_default()))
            .await?;
        self.publish();
        Ok(())
    }
}

fn subject(shard: &ShardName) -> String {
    shard.as_ref().map_or("the target".to_owned(), |name| format!("the shard `{name}`"))
}
