//! A job's source and target, as a command beside the job sees them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::pair::{Member, Pair};
use super::way_back::WayBack;
use crate::config::PipelineFile;
use crate::connect::{self, live};
use crate::db::driver::{Catalog, Driver, LiveError, LogPosition};
use crate::db::stream::CommitTime;
use crate::db::target::Target;
use crate::mapping::convert::Plan;
use crate::mapping::{Mapping, Projection};
use crate::model::{Fault, Finding, Schema};
use crate::retry::patiently;
use crate::run::{Ledger, Request, Status, Totals, reverse, submit};
use crate::schema::cache::SchemaCache;
use crate::schema::shadow;
use crate::sink::guarded::record::{self, Record};
use crate::source::live::{self as source, AcceptedSchema, Saved};
use crate::store::Store;

const POLL: Duration = Duration::from_millis(50);
/// How long a running job may stay at one position while it is waited for.
const LONGEST_STALL: Duration = Duration::from_secs(300);
/// How long a table that the job is mending or copying is waited for.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

pub struct Sides {
    pub file: PipelineFile,
    pub state: Store,
    pub shards: Vec<Shard>,
    /// By the target's name: the table, or why it cannot be compared.
    pub pairs: BTreeMap<String, Result<Arc<Pair>, String>>,
    pub target: Arc<dyn Target>,
    pub schema: Arc<Schema>,
    pub mapping: Arc<Mapping>,
    /// Set if the job flows back.
    pub way_back: Option<WayBack>,
    /// The target works out sums in Spanner's SQL.
    pub target_has_sql: bool,
    /// Where the job is not running, it is run to catch up.
    pub runs_job: bool,
    /// Two such runs at once would fence each other.
    catching_up: tokio::sync::Mutex<()>,
}

pub struct Shard {
    pub name: Option<String>,
    pub driver: Arc<dyn Driver>,
    pub catalog: Catalog,
}

/// The end of what has been committed so far.
enum Goal {
    /// For each shard.
    Logs(Vec<LogPosition>),
    Stream(CommitTime),
}

impl Sides {
    pub async fn open(file: &PipelineFile, runs_job: bool) -> Result<Self, Fault> {
        live::settings(file)?;
        let (mapping, target) = (connect::mapping(file).await?, connect::target(file).await?);
        let schema = Arc::new(target.schema().await?);
        let mut shards = Vec::new();
        for (settings, driver) in live::drivers_for(&live::beside(file), &mapping, &schema)? {
            shards.push(Shard { name: settings.shard, catalog: driver.catalog().await?, driver });
        }
        let schema = Arc::new(as_if_copied(&schema, &shards, &mapping));
        let way_back = WayBack::of(file, &schema, &shards, &mapping)?;
        let guarding = connect::guarding(file, &mapping, &schema)?;
        let shadow_prefix = guarding.prefix.clone();
        let mut others = Vec::new();
        if shards.iter().any(|shard| shard.name.is_some()) {
            let catalog = SchemaCache::new(target.clone(), Schema::clone(&schema), guarding);
            let records = patiently(|| record::read(&catalog)).await?.unwrap_or_default();
            others.extend(records.into_values().filter(|record| record.name != file.name));
        }
        let state = connect::state(file).await?;
        let ledger = Status::read(&state).await?.ledger;
        let mut sides = Self {
            pairs: BTreeMap::new(),
            shards,
            state,
            target,
            schema,
            mapping,
            way_back,
            target_has_sql: file.target.is_spanner(),
            runs_job,
            catching_up: Default::default(),
            file: file.clone(),
        };
        let pair = |(name, members)| (name, sides.pair(members, &shadow_prefix, &ledger, &others));
        sides.pairs = sides.members().into_iter().map(pair).collect();
        for shard in &sides.shards {
            for Finding { place, cause, remedy, .. } in shard.driver.undecided().await? {
                sides.pairs.insert(place, Err(format!("{cause}; {remedy}")));
            }
        }
        if sides.pairs.is_empty() {
            let message =
                "the source has no table that [source] and [mapping] keep and its user may see";
            return Err(LiveError::Settings(message.into()).into());
        }
        Ok(sides)
    }

    /// The source's tables, by the target's table that they go to.
    fn members(&self) -> BTreeMap<String, Vec<Result<Member, String>>> {
        let mut members = BTreeMap::<_, Vec<_>>::new();
        for Shard { driver, catalog, .. } in &self.shards {
            for table in &catalog.tables {
                let projection = self.mapping.project(&Arc::new(table.shape())).transpose();
                let Some(projection) = projection else { continue };
                if let (Ok(projection), Some(way_back)) = (&projection, &self.way_back)
                    && way_back.leaves(projection, &self.schema)
                {
                    continue;
                }
                let plan =
                    projection.and_then(|it| Plan::without(&it, &self.schema, &self.omitted(&it)));
                let name = plan.as_ref().map_or(&table.name, |plan| &plan.layout.table).clone();
                let member = plan.map_err(|refusal| refusal.message).and_then(|plan| {
                    let obstacle = plan.obstacles.first().map(|refusal| &refusal.message);
                    match table.unsupported.as_ref().or(obstacle) {
                        Some(cause) => Err(cause.clone()),
                        None => Ok(Member { driver: driver.clone(), table: table.clone(), plan }),
                    }
                });
                members.entry(name).or_default().push(member);
            }
        }
        members
    }

    /// The columns that are not compared, of the table that the projection goes to.
    fn omitted(&self, projection: &Projection) -> BTreeSet<String> {
        let omitted = self.way_back.as_ref().and_then(|it| it.omitted(projection, &self.schema));
        omitted.cloned().unwrap_or_default()
    }

    fn pair(
        &self,
        members: Vec<Result<Member, String>>,
        shadow_prefix: &str,
        ledger: &Ledger,
        others: &[Record],
    ) -> Result<Arc<Pair>, String> {
        let members = members.into_iter().collect::<Result<Vec<_>, _>>()?;
        let first = &members[0];
        if let Some(other) = members.iter().find(|it| it.plan.layout != first.plan.layout) {
            let (one, other) = (&first.table.name, &other.table.name);
            return Err(format!("`{one}` and `{other}` both go there, with different columns"));
        }
        let table = self.schema.tables()[first.plan.table].clone();
        let pair = Pair {
            target: self.target.clone(),
            schema: self.schema.clone(),
            mapping: self.mapping.clone(),
            shadow: shadow::find(shadow_prefix, &self.schema, &table.name).cloned(),
            is_shared: others.iter().any(|other| other.tables.contains(&table.name)),
            omitted: self.omitted(&first.plan.projection),
            table,
            members,
            dropped: 0,
            needs_scans: false.into(),
            failure: Default::default(),
        };
        Ok(Arc::new(Pair { dropped: pair.dropped_in(ledger), ..pair }))
    }

    pub fn writes_no_shadows(&self) -> bool {
        self.file.target.is_ordered() || self.way_back.is_some()
    }

    /// The shards that the job copies and mends. The way back has none.
    fn copied_shards(&self) -> &[Shard] {
        if self.way_back.is_some() { &[] } else { &self.shards }
    }

    /// What the last checkpoint says of each of those, and whether the job is running.
    pub async fn checkpoint(&self) -> Result<(Vec<Saved>, bool), Fault> {
        let status = Status::read(&self.state).await?;
        let saved = status.position.as_ref().filter(|_| !self.copied_shards().is_empty());
        let saved = saved.map(source::read_position).transpose()?;
        Ok((saved.unwrap_or_default(), status.running))
    }

    /// How many changes of the table the job has read, and how many of them wait.
    pub async fn totals(&self, pair: &Pair) -> Result<Totals, Fault> {
        let mut sum = Totals::default();
        for (table, totals) in Status::read(&self.state).await?.ledger.tables {
            // The ledger names a table as the side that is read does.
            let is_own = match self.way_back {
                Some(_) => pair.table.name == table,
                None => pair.is_fed_by(&table),
            };
            if is_own {
                sum.read += totals.read;
                sum.retry += totals.retry;
            }
        }
        Ok(sum)
    }

    /// The pair that a shard's table is in, and its place among the members.
    pub fn member(&self, shard: &Option<String>, table: &str) -> Option<(&Pair, usize)> {
        let is_it = |it: &Member| it.table.shard == *shard && it.table.name == table;
        let mut pairs = self.pairs.values().flatten();
        pairs.find_map(|pair| Some((&**pair, pair.members.iter().position(is_it)?)))
    }

    /// Waits until the job has applied all that the source has committed so far. False if the job
    /// is not running, so that the target stays as it is.
    pub async fn catch_up(&self) -> Result<bool, Fault> {
        let (_alone, mut goal) = (self.catching_up.lock().await, None);
        let (mut last, mut since) = (None, Instant::now());
        loop {
            let Status { position, running, .. } = Status::read(&self.state).await?;
            if !running && !self.runs_job {
                return Ok(false);
            }
            let goal = match &goal {
                Some(goal) => goal,
                None => goal.insert(self.goal().await?),
            };
            if !running {
                return submit(&self.file, Request::CatchUp(None)).await.map(|_| true);
            } else if self.has_passed(position.as_ref(), goal)? {
                return Ok(true);
            } else if position != last {
                (last, since) = (position, Instant::now());
            } else if since.elapsed() > LONGEST_STALL {
                let message = "the job is running but does not advance; see `spanferry status`";
                return Err(LiveError::Failed(message.into()).into());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn goal(&self) -> Result<Goal, Fault> {
        if let Some(WayBack { stream, .. }) = &self.way_back {
            return patiently(|| stream.now()).await.map(Goal::Stream);
        }
        let mut heads = Vec::new();
        for shard in &self.shards {
            heads.push(patiently(|| shard.driver.head()).await?);
        }
        Ok(Goal::Logs(heads))
    }

    fn has_passed(&self, position: Option<&serde_json::Value>, goal: &Goal) -> Result<bool, Fault> {
        let heads = match goal {
            Goal::Stream(now) => return Ok(reverse::Saved::read(position)?.through >= *now),
            Goal::Logs(heads) => heads,
        };
        let saved = position.map(source::read_position).transpose()?.unwrap_or_default();
        Ok(self.shards.iter().zip(heads).all(|(shard, head)| {
            let own = saved.iter().find(|saved| saved.shard == shard.name);
            own.is_some_and(|saved| shard.driver.reaches(&saved.mark.position, head))
        }))
    }

    /// Whether the job is copying the table, or about to.
    pub async fn is_copying(&self, pair: &Pair) -> Result<bool, Fault> {
        let (saved, is_running) = self.checkpoint().await?;
        let copies = |saved: &Saved, table: &String| {
            saved.plans.restart
                || saved.plans.recopy.contains(table)
                || saved.copies.iter().any(|copy| copy.table == *table)
        };
        Ok(is_running && any_member(&saved, pair, copies))
    }

    /// Waits a while for a copy of the table to end, and says whether there is none now. A table
    /// without a key may be copied again after each change, so only its first copy counts.
    pub async fn await_copy(&self, pair: &Pair) -> Result<bool, Fault> {
        let (saved, _) = self.checkpoint().await?;
        let is_first = |saved: &Saved, table: &String| {
            saved.copies.iter().any(|copy| copy.table == *table && !copy.again)
        };
        if pair.is_numbered() && !any_member(&saved, pair, is_first) {
            return Ok(true);
        }
        let started = Instant::now();
        while self.is_copying(pair).await? {
            if !pause(started).await {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Waits a while for the job to have nothing left to do for the table but to follow the log.
    pub async fn await_settled(&self, pair: &Pair) -> Result<bool, Fault> {
        let started = Instant::now();
        while !self.is_settled(pair).await? {
            if !pause(started).await {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn is_settled(&self, pair: &Pair) -> Result<bool, Fault> {
        Ok(self.unsettled().await?.iter().all(|(shard, table)| {
            pair.members.iter().all(|it| (&it.table.shard, &it.table.name) != (shard, table))
        }))
    }

    /// The source's tables, with their shards, that the job has yet to copy, mend or adopt.
    pub async fn unsettled(&self) -> Result<Vec<(Option<String>, String)>, Fault> {
        let mut unsettled = Vec::new();
        for shard in self.copied_shards() {
            let catalog = patiently(|| shard.driver.catalog()).await?;
            let (saved, _) = self.checkpoint().await?;
            let saved =
                saved.into_iter().find(|saved| saved.shard == shard.name).unwrap_or_default();
            let accepted = match saved.accepted.as_ref().filter(|_| !saved.plans.restart) {
                // The job removes the old object when it adopts another.
                Some(name) => AcceptedSchema::load(&self.state.child("source"), name, &shard.name)
                    .await
                    .unwrap_or_default(),
                None => AcceptedSchema::default(),
            };
            let changed = accepted
                .differences(&catalog, &*shard.driver)
                .into_iter()
                .filter(|it| it.needs_copy);
            let tables = (changed.map(|it| it.after.table.clone()))
                .chain(saved.plans.recopy)
                .chain(saved.plans.stale)
                .chain(saved.copies.into_iter().map(|copy| copy.table))
                .chain(saved.rereads.into_iter().map(|request| request.table));
            unsettled.extend(tables.map(|table| (shard.name.clone(), table)));
        }
        Ok(unsettled)
    }
}

/// The schema as if the columns that both sides generate were plain ones, so that the source's
/// values are compared with those that the target has computed.
fn as_if_copied(schema: &Schema, shards: &[Shard], mapping: &Mapping) -> Schema {
    let mut tables = schema.tables().to_vec();
    for source in shards.iter().flat_map(|shard| &shard.catalog.tables) {
        let Ok(Some(projection)) = mapping.project(&Arc::new(source.shape())) else { continue };
        let Some(table) = projection.position_in(schema).map(|at| &mut tables[at]) else {
            continue;
        };
        for from in (0..source.columns.len()).filter(|&at| source.columns[at].generated.is_some()) {
            let held = projection.column_from(from).and_then(|it| table.position(&it.name));
            if let Some(column) = held.map(|at| &mut table.columns[at]).filter(|it| !it.is_virtual)
            {
                column.generated = None;
            }
        }
    }
    schema.with_tables(tables)
}

/// Pauses between two checks of a table, and says whether there is time for another.
pub async fn pause(started: Instant) -> bool {
    tokio::time::sleep(10 * POLL).await;
    started.elapsed() < LONGEST_WAIT
}

/// Whether this holds for any of the pair's source tables, given what is saved of its shard.
fn any_member(saved: &[Saved], pair: &Pair, holds: impl Fn(&Saved, &String) -> bool) -> bool {
    pair.members.iter().any(|Member { table, .. }| {
        saved.iter().find(|it| it.shard == table.shard).is_some_and(|it| holds(it, &table.name))
    })
}
