//! Opens a live source with its engine's driver.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::config::{PipelineFile, SourceSettings};
use crate::db::driver::{Driver, Index, LiveError, Settings, Table, TargetKeys};
use crate::mapping::Mapping;
use crate::mapping::convert::Plan;
use crate::model::{Fault, Finding, Schema};
use crate::retry::patiently;
use crate::source::{Context, Fetcher, Source, Survey, live};

/// A shard's settings, and its driver.
pub type Connected = (Settings, Arc<dyn Driver>);

/// The settings of the file's source, which must be live.
pub fn settings(file: &PipelineFile) -> Result<&Settings, LiveError> {
    match &file.source {
        SourceSettings::MySql(settings) | SourceSettings::Postgres(settings) => Ok(settings),
        _ => Err(LiveError::Settings(
            "this command needs a live source: `kind = \"mysql\"` or `kind = \"postgres\"`".into(),
        )),
    }
}

/// A driver of the file's engine for one shard. It connects when it is first used.
pub fn driver(file: &PipelineFile, shard: &Settings) -> Result<Arc<dyn Driver>, Fault> {
    driver_with(file, shard, None)
}

#[cfg_attr(not(feature = "postgres"), allow(unused_variables))]
fn driver_with(
    file: &PipelineFile,
    shard: &Settings,
    target_keys: Option<TargetKeys>,
) -> Result<Arc<dyn Driver>, Fault> {
    if let Some(drivers) = &file.stand_ins.drivers {
        return Ok(drivers(shard));
    }
    match &file.source {
        #[cfg(feature = "mysql")]
        SourceSettings::MySql(_) => crate::db::mysql::driver(shard, &file.base),
        #[cfg(feature = "postgres")]
        SourceSettings::Postgres(_) => crate::db::postgres::driver(shard, &file.base, target_keys),
        _ => Err(LiveError::Settings(format!(
            "this build cannot read {}; build it with the feature of that kind of source",
            shard.url
        ))
        .into()),
    }
}

/// One for each shard, or for the one database.
pub fn drivers(file: &PipelineFile) -> Result<Vec<Connected>, Fault> {
    let shards = settings(file)?.by_shard(&file.name)?.into_iter();
    shards.map(|shard| driver(file, &shard).map(|driver| (shard, driver))).collect()
}

/// The same, with the keys that a job on this target gives the tables.
pub fn drivers_for(
    file: &PipelineFile,
    mapping: &Arc<Mapping>,
    target: &Arc<Schema>,
) -> Result<Vec<Connected>, Fault> {
    let (mapping, target) = (mapping.clone(), target.clone());
    let keys: TargetKeys = Arc::new(move |table| mapping.key_sources(&target, table));
    let shards = settings(file)?.by_shard(&file.name)?.into_iter();
    shards
        .map(|shard| driver_with(file, &shard, Some(keys.clone())).map(|it| (shard, it)))
        .collect()
}

pub async fn open(file: &PipelineFile, context: Context) -> Result<Box<dyn Source>, Fault> {
    let target = context.target.clone();
    let keys: TargetKeys = Arc::new(move |table| target.key_sources(table));
    live::open(settings(file)?, &|shard| driver_with(file, shard, Some(keys.clone())), context)
        .await
}

pub fn fetcher(file: &PipelineFile) -> Result<Arc<dyn Fetcher>, Fault> {
    drivers(file).map(live::fetcher)
}

/// Finds nothing unless the source is live.
pub async fn survey(file: &PipelineFile) -> Survey {
    match settings(file) {
        Ok(settings) => live::survey(settings, &|shard| driver(file, shard), &file.name).await,
        Err(_) => Survey::default(),
    }
}

/// A job does not start with the problems among [`untold_keys`].
pub async fn refuse_untold_keys(file: &PipelineFile, target: &Schema) -> Result<(), Fault> {
    if settings(file).is_err() {
        return Ok(());
    }
    let mapping = Mapping::load(&file.mapping, &file.base).await?;
    match patiently(|| untold_keys(file, &mapping, target))
        .await?
        .into_iter()
        .find(|it| it.is_problem)
    {
        Some(Finding { place, cause, remedy, .. }) => {
            Err(LiveError::Settings(format!("{place}: {cause}. {remedy}")).into())
        }
        None => Ok(()),
    }
}

/// The tables whose rows could move to another key of the target without the log saying from where.
/// That is a problem of a target's key that is wider than the source's. Any other follows from a change
/// of the source's key or replica identity, which the job deals with. Also the tables whose rows could
/// meet, as the target's key is unique in the source only for some rows.
pub async fn untold_keys(
    file: &PipelineFile,
    mapping: &Mapping,
    target: &Schema,
) -> Result<Vec<Finding>, Fault> {
    let mut findings = Vec::new();
    for (_, driver) in drivers(file)? {
        for table in driver.catalog().await?.tables.iter().filter(|table| !table.key.is_empty()) {
            findings.extend(partly_unique_key(table, mapping, target));
            let Some(remedy) = driver.to_log_old_rows(table) else { continue };
            let projection = mapping.project(&Arc::new(table.shape())).ok().flatten();
            let Some(plan) = projection.and_then(|it| Plan::new(&it, target).ok()) else {
                continue;
            };
            let told = table.key_columns();
            if let Some(column) =
                plan.key().iter().find(|it| !it.projected.source.reads_only(&told))
            {
                let cause = format!(
                    "the target's key has `{}`, whose old value the log leaves out, so the whole \
                     table would be copied again after each change",
                    column.projected.name
                );
                let shape = Arc::new(table.shape());
                let sources = mapping.key_sources(target, &shape).unwrap_or_default();
                let is_unique = |index: &Index| {
                    let columns = BTreeSet::from_iter(index.parts.iter().map(|part| part.column));
                    index.unique && index.unsupported.is_none() && columns.iter().eq(&sources)
                };
                let is_wider = told.iter().all(|column| sources.contains(column));
                let is_problem = is_wider && !table.indexes.iter().any(is_unique);
                let place = format!("table {}", table.name);
                findings.push(Finding { is_problem, place, cause, remedy });
            }
        }
    }
    Ok(findings)
}

/// Whether the target's key would tell the table's rows apart, if only a unique index were not partial.
fn partly_unique_key(table: &Table, mapping: &Mapping, target: &Schema) -> Option<Finding> {
    let partial = table.indexes.iter().find(|index| index.unique && index.is_partial)?;
    let plan =
        |table: &Table| Some(Plan::new(&mapping.project(&Arc::new(table.shape())).ok()??, target));
    let (refusal, mut full) = (plan(table)?.err()?, table.clone());
    full.indexes.iter_mut().for_each(|index| index.is_partial = false);
    plan(&full)?.ok()?;
    Some(Finding::problem(
        format!("table {}", table.name),
        format!("{}; `{}` is no plain unique index", refusal.message, partial.name),
        "Give the target the source's key, or list columns that are unique in every row in the \
         table's `source_key`",
    ))
}

/// A run has not applied all of the source while it leaves out a table that may be the user's.
pub async fn refuse_undecided(file: &PipelineFile) -> Result<(), Fault> {
    for (_, driver) in if settings(file).is_ok() { drivers(file)? } else { Vec::new() } {
        if let Some(table) = patiently(|| driver.undecided()).await?.first() {
            let message = format!("the other tables are up to date, but not {table}");
            return Err(LiveError::Settings(message).into());
        }
    }
    Ok(())
}
