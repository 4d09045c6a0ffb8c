//! One migration, from the first copy to the cutover.

use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use indicatif::ProgressBar;
use spanferry::internal::ops::{cutover, verify};
use spanferry::internal::run::{self, Request};
use spanferry::internal::source::live::Command;
use spanferry::job::PipelineFile;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::operator::{Regime, letters};
use super::oracle::{self, Failure};
use super::source::{Application, Mix};
use super::tampering;
use super::world::{Design, Mode, World};
use crate::simulation::faults::Ending;

/// How long a following job may take to catch up with a quiet source.
const PATIENCE: Duration = Duration::from_secs(200);
/// How long the source must go unwritten for a cutover.
pub const QUIET: Duration = Duration::from_millis(600);
/// A command gives up at some outages, so it meets fewer than a run does.
const COMMAND_FAULT_ODDS: u32 = 300;
const CALM: Regime = Regime { follows: true, has_faults: false };

pub async fn play(seed: u64, mode: Mode, folder: &Path) -> Result<(), Failure> {
    if mode == Mode::Back {
        return Box::pin(super::back::play(seed, folder)).await;
    }
    let mut random = Rng::with_seed(seed);
    let mut world = World::new(random.fork(), mode, folder);
    world.hosts_shards = seed % 8 == 4;
    let world = &world;
    let result = migrate(world, random).await;
    let complaint = world.reader.as_ref().and_then(|it| it.complaint.lock().unwrap().take());
    complaint.map_or(result, |it| Err(Failure::Wrong(it)))
}

async fn migrate(world: &World, mut random: Rng) -> Result<(), Failure> {
    let is_bare = world.design == Design::Bare;
    let application = &mut Application::install(world.source.clone(), random.u64(..), is_bare);
    world.apply_schema().await.map_err(|fault| refused("schema", fault))?;
    sleep(world.source.replica_lag).await;

    let (mut backup, stages) = (None, [1, 1, 2, 3][random.usize(..4)]);
    for stage in 1..=stages {
        work(world, application, &mut random, stage == 1).await?;
        if world.reader.is_some() {
            // Most of a first burst meets the copy, and so the guard.
            world.settle().await?;
            work(world, application, &mut random, false).await?;
        }
        if stage == stages || random.bool() {
            world.settle().await?;
            let older = backup.replace(world.disk.lock().unwrap().objects.clone());
            if random.u8(..12) == 0 {
                tracing::info!(
                    "the state is {}",
                    if older.is_some() { "restored" } else { "lost" }
                );
                world.disk.lock().unwrap().objects = older.unwrap_or_default();
                world.lost_state.set(true);
                world.mislead_reader();
                application.work(Mix::Rows).await;
                world.settle().await?;
            }
        }
    }
    world.apply_schema().await.map_err(|fault| refused("schema", fault))?;

    if random.u8(..6) == 0 {
        let work = async { tokio::join!(application.work(Mix::Rows), verify(world, false)).1 };
        if !beside_job(world, Some(CALM), work).await??.equal {
            // It may be right, and then the job's own success is wrong.
            world.settle().await?;
            return Err(Failure::Refused("verify mistakes changes for differences".into()));
        }
    }
    if random.u8(..3) == 0 {
        tampering::plant(world, application).await;
        if random.u8(..4) == 0 {
            world.settle().await?;
            let says_equal = verify(world, false).await?.equal;
            if says_equal != oracle::difference(world).await.is_none() {
                return Err(Failure::Wrong(format!("verify says that equal is {says_equal}")));
            }
        }
    }
    let regime = Regime { follows: true, has_faults: random.u8(..3) == 0 };
    cut_over(world, application, (random.u8(..4) > 0).then_some(regime)).await
}

/// A burst of writes beside the job, and sometimes another before it starts.
async fn work(
    world: &World,
    application: &mut Application,
    random: &mut Rng,
    is_first: bool,
) -> Result<(), Failure> {
    let mix = [Mix::Rows, Mix::Additions, Mix::Everything][random.usize(..3)];
    let regime = Regime { follows: random.u8(..3) > 0, has_faults: random.u8(..3) > 0 };
    if !is_first && random.u8(..3) == 0 {
        application.work(mix).await;
    }
    let (recopies, waits) = (!is_first && random.u8(..5) == 0, regime.follows && random.bool());
    let work = async {
        // A job follows the changes to a schema that it has seen.
        while mix > Mix::Rows && !world.has_begun().await {
            sleep(Duration::from_millis(50)).await;
        }
        tokio::join!(application.work(mix), recopy(world, recopies));
        if waits { await_equal(world).await } else { Ok(()) }
    };
    beside_job(world, Some(regime), work).await?
}

/// Does something while the job runs, if it is to.
async fn beside_job<T>(
    world: &World,
    regime: Option<Regime>,
    work: impl Future<Output = T>,
) -> Result<T, Failure> {
    let Some(regime) = regime else { return Ok(work.await) };
    let done = CancellationToken::new();
    let work = async {
        let _done = done.drop_guard_ref();
        // A command that finds no heartbeat yet would run the job itself.
        sleep(Duration::from_millis(world.below(300) as u64)).await;
        Ok(work.await)
    };
    Ok(tokio::try_join!(Box::pin(world.operate(regime, &done)), Box::pin(work))?.1)
}

/// It may fail, since the job may die or the table be dropped meanwhile.
async fn recopy(world: &World, is_wanted: bool) {
    if is_wanted {
        let names = Vec::from_iter(world.source.database().tables.into_keys());
        let tables = vec![names[world.below(names.len())].clone()];
        tracing::info!("spanferry recopy {}", tables[0]);
        let request = Request::Source(Command::Recopy { tables }.to_json());
        let result = run::submit(&world.calm_file(), request).await;
        tracing::info!("recopy ends: {:?}", result.map(drop).map_err(|fault| fault.to_string()));
    }
}

/// A following job must get there without being started again.
async fn await_equal(world: &World) -> Result<(), Failure> {
    let began = Instant::now();
    while let Some(difference) = oracle::difference(world).await {
        if began.elapsed() > PATIENCE {
            let status = run::status(&world.calm_file()).await.unwrap();
            return Err(match &status.progress.warnings[..] {
                _ if status.ledger.needs_attention() => letters(&status.ledger),
                [warning, ..] => Failure::Refused(format!("the job warns: {warning}")),
                [] => Failure::Wrong(format!("a following job says nothing, but {difference}")),
            });
        }
        sleep(Duration::from_millis(250).max(began.elapsed() / 2)).await;
    }
    Ok(())
}

async fn verify(world: &World, repair: bool) -> Result<verify::Report, Failure> {
    tracing::info!("spanferry verify{}", if repair { " --repair" } else { "" });
    let progress = ProgressBar::hidden();
    let options =
        verify::Options { tables: vec![], repair, totals: true, restart: false, progress };
    let report = verify::verify(&world.calm_file(), &options).await;
    let report = report.map_err(|fault| refused("verify", fault))?;
    report.tables.iter().for_each(|it| tracing::info!("{}: {}", it.table, it.summary()));
    Ok(report)
}

/// The first attempt meets writes, and perhaps faults or a planted difference. If those stop it,
/// the second must succeed.
async fn cut_over(
    world: &World,
    application: &mut Application,
    regime: Option<Regime>,
) -> Result<(), Failure> {
    let has_faults = regime.is_some_and(|regime| regime.has_faults);
    let ending = (has_faults && world.one_in(3)).then_some(Ending::Crash);
    let life = world.life(ending, has_faults.then_some(COMMAND_FAULT_ODDS));
    let file = world.file(&life);
    let work = async { tokio::join!(application.wind_down(QUIET / 2), cutover(world, &file)).1 };
    let mut result = beside_job(world, regime, work).await?;
    life.kill();
    // A cutover that finds no job runs it, and the operator may start one just then.
    let has_cause =
        |cause: &String| has_faults || world.is_tampered.get() || cause.contains("has taken over");
    if result.as_ref().is_err_and(has_cause) && !world.is_sealed().await {
        world.settle().await?;
        if world.is_tampered.take() && !world.is_sealed().await && verify(world, true).await?.equal
        {
            oracle::require_equal(world, "the repair succeeded").await?;
        }
        result = cutover(world, &world.calm_file()).await;
    }
    match result {
        Err(obstacle) if !world.is_sealed().await => {
            world.settle().await.and(Err(refused("cutover", obstacle)))
        }
        _ => oracle::require_equal(world, "the cutover succeeded").await,
    }
}

pub async fn cutover(world: &World, file: &PipelineFile) -> Result<(), String> {
    tracing::info!("spanferry cutover");
    let options = cutover::Options {
        dry_run: false,
        allow_schema_differences: world.design == Design::Bare,
        timeout: PATIENCE,
        quiet: QUIET,
        stop: CancellationToken::new(),
        progress: ProgressBar::hidden(),
    };
    let result = match cutover::cutover(file, &options).await {
        Ok(outcome) if outcome.cut_over => Ok(()),
        Ok(outcome) => {
            outcome.tables.iter().for_each(|it| tracing::info!("{}: {:?}", it.table, it.listed));
            Err(outcome.obstacle.unwrap())
        }
        Err(fault) => Err(fault.to_string()),
    };
    tracing::info!("the cutover ends: {result:?}");
    result
}

fn refused(command: &str, cause: impl std::fmt::Display) -> Failure {
    Failure::Refused(format!("{command} failed: {cause}"))
}
