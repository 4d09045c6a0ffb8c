//! One way back, from the cutover to the cutback.
//!
//! The application moves to a second server in memory. Each commit there goes to the embedded target
//! and to a change stream, which together stand for Spanner.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use futures::stream::{BoxStream, StreamExt};
use spanferry::internal::db::driver::{Logged, is_own_table};
use spanferry::internal::db::stream::{ChangeStream, CommitTime, Definition, Record};
use spanferry::internal::db::target::{Scan, TargetError};
use spanferry::internal::model::{Mutation, Op, Row, Shape, Tag, Value};
use spanferry::internal::run;
use spanferry::job::{Job, PipelineFile, RunOptions};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::history::{QUIET, cutover};
use super::oracle::Failure;
use super::source::{Application, Connection, Database, Login, Mix, Server};
use super::world::{Design, Mode, World};
use crate::simulation::faults::{Ending, Life};
use crate::support::partitions::{Changes, Partitions};

const FAULT_ODDS: u32 = 40;

struct Back {
    world: World,
    stream: Partitions,
    /// Where the application writes after the cutover.
    spanner: Arc<Server>,
    /// How many of its commits the stream has, and how many changes those have.
    mirrored: std::cell::Cell<(usize, u64)>,
    is_picky: Arc<AtomicBool>,
}

/// Each table's rows, sorted.
fn contents(database: &Database) -> BTreeMap<&String, Vec<Row>> {
    let tables = database.tables.iter().filter(|(name, _)| !is_own_table(name));
    let rows = |table: &super::source::Table| {
        let mut rows = Vec::from_iter(table.rows.values().map(|it| Row::of(it.iter().copied())));
        rows.sort();
        rows
    };
    tables.map(|(name, table)| (name, rows(table))).collect()
}

/// Each table's rows as Spanner has them, by key. A keyless table's have their numbers.
fn by_key(database: &Database) -> Vec<(Arc<Shape>, BTreeMap<Row, Row>)> {
    let tables = database.tables.values().filter(|it| !is_own_table(&it.definition.name));
    let table = |table: &Arc<super::source::Table>| {
        let shape = Arc::new(Shape { mapped: true, types: Vec::new(), ..table.definition.shape() });
        let key = shape.positions(&shape.primary_key).unwrap();
        let rows = table.rows.iter().map(|(&id, cells)| {
            let cells = cells.iter().copied().chain([Value::Int(id as i64)]);
            let row = Row::of(cells.take(shape.columns.len()));
            (row.view().pick(&key), row)
        });
        let rows = rows.collect();
        (shape, rows)
    };
    tables.map(table).collect()
}

fn net_change(old: &Database, new: &Database) -> Changes {
    let mut changes = Changes::new();
    for ((shape, mut old), (_, new)) in by_key(old).into_iter().zip(by_key(new)) {
        for (key, row) in new {
            let before = old.remove(&key);
            let op = if before.is_some() { Op::Update } else { Op::Insert };
            changes.extend(
                (before.as_ref() != Some(&row))
                    .then(|| (shape.clone(), Logged { op, row, before })),
            );
        }
        changes.extend(
            old.into_values()
                .map(|row| (shape.clone(), Logged { op: Op::Delete, row, before: None })),
        );
    }
    changes
}

pub async fn play(seed: u64, folder: &Path) -> Result<(), Failure> {
    let mut random = Rng::with_seed(seed);
    let mut world = World::new(random.fork(), Mode::Back, folder);
    world.design = Design::Bare;
    let application = &mut Application::install(world.source.clone(), random.u64(..), true);
    let back = Back {
        stream: Partitions::new(seed, [None, Some(4), Some(30)][random.usize(..3)]),
        spanner: Server::new(world.source.engine, Duration::ZERO),
        mirrored: (1, 0).into(),
        is_picky: Arc::default(),
        world,
    };
    let refused = |cause: String| Failure::Refused(cause);
    back.world.apply_schema().await.map_err(|fault| refused(fault.to_string()))?;
    sleep(back.world.source.replica_lag).await;
    back.world.settle().await?;
    cutover(&back.world, &back.file(&back.world.life(None, None))).await.map_err(refused)?;
    back.spanner.commit(back.world.source.database(), Vec::new());
    application.move_to(back.spanner.clone());
    tokio::select! {
        result = back.flow_back(application, &mut random) => result,
        () = back.mirror() => unreachable!(),
    }
}

impl Back {
    /// The pipeline file of a process that has this life, before it is reversed.
    fn file(&self, life: &Arc<Life>) -> PipelineFile {
        let mut file = self.world.file(life);
        let (server, life, is_picky) =
            (self.world.source.clone(), life.clone(), self.is_picky.clone());
        file.rollback = Some(Default::default());
        file.stand_ins.stream = Some(Arc::new(FaultyStream(self.stream.clone(), life.clone())));
        file.stand_ins.writers = Some(Arc::new(move |settings| {
            let (server, life, settings) = (server.clone(), life.clone(), settings.clone());
            let connection = Arc::new(Connection { server, life, settings });
            Arc::new(Login { connection, is_picky: is_picky.clone() })
        }));
        file
    }

    fn calm_file(&self) -> PipelineFile {
        self.file(&self.world.life(None, None)).reversed()
    }

    /// Passes each of the application's commits on at once.
    async fn mirror(&self) {
        loop {
            let ((done, count), changed) = (self.mirrored.get(), self.spanner.changed.notified());
            let pair = self.spanner.state().log.get(done..done + 2).map(<[_]>::to_vec);
            let Some([old, new]) = pair.as_deref() else {
                changed.await;
                continue;
            };
            if self.world.one_in(5) {
                self.stream.churn();
            }
            let mut changes = net_change(&old.database, &new.database);
            self.mirrored.set((done + 1, count + changes.len() as u64));
            let other = changes.split_off(if self.world.one_in(4) { changes.len() / 2 } else { 0 });
            self.stream.commit(vec![changes, other]);
            self.overwrite_target(&new.database).await;
        }
    }

    async fn overwrite_target(&self, database: &Database) {
        let (target, mut tables) = (&self.world.target, Vec::new());
        let schema = target.schema().await.unwrap();
        for (shape, rows) in by_key(database) {
            let table = schema.table(&shape.table).unwrap();
            let all = Scan { table, columns: &table.key_columns(), after: None, limit: 1_000_000 };
            let others = shape.columns.iter().filter(|it| !shape.primary_key.contains(it));
            let columns = Vec::from_iter(shape.primary_key.iter().chain(others).cloned());
            let order = shape.positions(&columns).unwrap();
            let rows = Vec::from_iter(rows.values().map(|row| row.view().pick(&order)));
            tables.push((table, target.scan(all).await.unwrap(), columns, rows));
        }
        let mutations = tables.iter().flat_map(|(table, old, columns, new)| {
            let [keys, rows] = [old, new].map(|rows| rows.iter().map(Row::view).collect());
            [Mutation::Delete { table, keys }, Mutation::Upsert { table, columns, rows }]
        });
        target.begin().commit(&Vec::from_iter(mutations)).await.unwrap();
    }

    async fn flow_back(
        &self,
        application: &mut Application,
        random: &mut Rng,
    ) -> Result<(), Failure> {
        let (old, was_picky) = (&self.world.source, random.u8(..3) == 0);
        let (first, mut was_restored) = (old.state().head().commit, false);
        self.is_picky.store(was_picky, Ordering::Relaxed);
        for _ in 0..random.u8(1..=3) {
            self.beside_job(true, application.work(Mix::Rows)).await?;
            if random.bool() {
                self.settle().await?;
            }
            if !was_picky && random.u8(..6) == 0 {
                self.require_whole(first)?;
                let head = old.state().head().commit;
                old.restore(random.usize(first..=head));
                was_restored = true;
            }
        }
        self.is_picky.store(false, Ordering::Relaxed);
        if was_picky {
            self.settle().await?;
            let life =
                self.world.life(self.world.one_in(2).then_some(Ending::Crash), Some(FAULT_ODDS));
            _ = Job::new(self.file(&life).reversed()).replay(&[Tag::Severe]).await;
            life.kill();
            Job::new(self.calm_file()).replay(&[Tag::Severe]).await.map_err(wrong)?;
        } else {
            self.require_whole(first)?;
        }
        let status = self.settle().await?;
        let (ledger, changes) = (status.ledger.totals, self.mirrored.get().1);
        if ledger.severe > 0
            || (!was_restored && (ledger.read != changes || !status.progress.warnings.is_empty()))
        {
            return Err(wrong(format!(
                "after {changes} changes, {ledger:?}, {:?}",
                status.progress.warnings
            )));
        }
        self.cut_back(application, random).await
    }

    /// Another writer may have been at the old database, openly or not.
    async fn cut_back(
        &self,
        application: &mut Application,
        random: &mut Rng,
    ) -> Result<(), Failure> {
        let is_tampered = random.u8(..3) == 0;
        if is_tampered {
            let before = self.world.source.state().head().commit;
            application.move_to(self.world.source.clone());
            let is_logged = random.bool();
            if is_logged {
                application.work(Mix::Rows).await
            } else {
                application.write_unlogged()
            }
            application.move_to(self.spanner.clone());
            let has_written = is_logged && self.world.source.state().head().commit > before;
            let status = self.run_batch().await?;
            if has_written && status.progress.warnings.is_empty() {
                return Err(wrong("another writer goes unnoticed"));
            }
        }
        let file = self.calm_file();
        // Spanner shows no open transactions.
        let work =
            async { tokio::join!(application.write_on(QUIET / 2), cutover(&self.world, &file)).1 };
        let result = if random.bool() { self.beside_job(false, work).await? } else { work.await };
        match (result, self.difference()) {
            (Ok(()), Some(difference)) => {
                Err(wrong(format!("the cutback succeeded, but {difference}")))
            }
            (Err(cause), _) if !is_tampered && !cause.contains("has taken over") => {
                Err(Failure::Refused(cause))
            }
            _ => Ok(()),
        }
    }

    /// Does something while the way back runs, and is started again whenever it ends.
    async fn beside_job<T>(
        &self,
        has_faults: bool,
        work: impl Future<Output = T>,
    ) -> Result<T, Failure> {
        let (world, done) = (&self.world, CancellationToken::new());
        let operate = async {
            while !done.is_cancelled() && !run::status(&self.calm_file()).await.unwrap().sealed {
                let ending = [None, Some(Ending::Crash), Some(Ending::Freeze)][world.below(3)];
                let life =
                    world.life(ending.filter(|_| has_faults), has_faults.then_some(FAULT_ODDS));
                let options = RunOptions::default().workers(1 + world.below(2)).follow();
                let job = Job::new(self.file(&life).reversed());
                let (budget, millis) = (8_000 << world.below(8), world.below(1_500) as u64);
                let running = async {
                    let mut parts = job.open(1).await?;
                    (parts.budget, parts.between_saves) = (budget, Duration::from_millis(millis));
                    run::execute(parts, &options).await
                };
                let ending = async {
                    tokio::select! {
                        biased;
                        () = life.frozen.cancelled() => drop(self.run_batch().await?),
                        () = done.cancelled() => sleep(Duration::from_millis(world.below(500) as u64)).await,
                    }
                    if has_faults && world.one_in(2) {
                        life.kill();
                    }
                    life.thawed.cancel();
                    options.stop();
                    std::future::pending().await
                };
                let result = tokio::select! {
                    result = Box::pin(running) => result,
                    failed = Box::pin(ending) => return failed,
                };
                tracing::info!(
                    "the run ends: {:?}",
                    result.as_ref().map(|it| it.totals).map_err(ToString::to_string)
                );
                life.kill();
                sleep(Duration::from_millis(world.below(300) as u64)).await;
            }
            Ok(())
        };
        let work = async {
            let _done = done.drop_guard_ref();
            sleep(Duration::from_millis(world.below(600) as u64)).await;
            Ok(work.await)
        };
        Ok(tokio::try_join!(Box::pin(operate), Box::pin(work))?.1)
    }

    async fn run_batch(&self) -> Result<run::Status, Failure> {
        tracing::info!("spanferry reverse");
        let life = self.world.life(None, None);
        let result =
            Job::new(self.file(&life).reversed()).run(&RunOptions::default().workers(1)).await;
        life.kill();
        result.map_err(wrong)?;
        Ok(run::status(&self.calm_file()).await.unwrap())
    }

    /// With Spanner quiet, a run that leaves no letter must leave no difference.
    async fn settle(&self) -> Result<run::Status, Failure> {
        let status = self.run_batch().await?;
        match self.difference().filter(|_| !status.ledger.needs_attention()) {
            Some(difference) => Err(wrong(format!("the run succeeded, but {difference}"))),
            None => Ok(status),
        }
    }

    fn difference(&self) -> Option<String> {
        let (old, new) = (self.world.source.database(), self.spanner.database());
        let (old, new) = (contents(&old), contents(&new));
        let (name, rows) = old.iter().find(|(name, rows)| new[*name] != **rows)?;
        Some(format!("{name} has {rows:?} for {:?}", new[name]))
    }

    /// From that commit on, the old database must have gone through states that Spanner had, in order.
    fn require_whole(&self, first: usize) -> Result<(), Failure> {
        let (old, new) = (self.world.source.state().log.clone(), self.spanner.state().log.clone());
        let mut states = new[1..].iter().map(|commit| contents(&commit.database)).peekable();
        for (number, commit) in old.iter().enumerate().skip(first) {
            let held = contents(&commit.database);
            while states.next_if(|state| *state != held).is_some() {}
            states
                .peek()
                .ok_or_else(|| wrong(format!("#{number} is no later state of Spanner's")))?;
        }
        Ok(())
    }
}

fn wrong(what: impl ToString) -> Failure {
    Failure::Wrong(what.to_string())
}

/// The stream as one process meets it.
struct FaultyStream(Partitions, Arc<Life>);

async fn travel<T>(life: &Life, reply: Result<T, TargetError>) -> Result<T, TargetError> {
    life.stirs().await;
    match (life.is_alive(), life.meets_fault()) {
        (false, _) => Err(TargetError::Failed("the run is dead".into())),
        (_, true) => {
            Err(TargetError::Unavailable { message: "it broke off".into(), retry_after: None })
        }
        _ => reply,
    }
}

#[async_trait]
impl ChangeStream for FaultyStream {
    fn name(&self) -> &str {
        self.0.name()
    }

    async fn describe(&self) -> Result<Option<Definition>, TargetError> {
        travel(&self.1, self.0.describe().await).await
    }

    async fn create(&self, definition: &Definition) -> Result<(), TargetError> {
        travel(&self.1, self.0.create(definition).await).await
    }

    async fn remove(&self) -> Result<(), TargetError> {
        travel(&self.1, self.0.remove().await).await
    }

    async fn now(&self) -> Result<CommitTime, TargetError> {
        travel(&self.1, self.0.now().await).await
    }

    fn read(
        &self,
        token: Option<String>,
        from: CommitTime,
    ) -> BoxStream<'static, Result<Record, TargetError>> {
        let life = self.1.clone();
        let each = move |record| {
            let life = life.clone();
            async move { travel(&life, record).await }
        };
        self.0.read(token, from).then(each).boxed()
    }
}
