//! Opens a live source with its engine's driver.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::config::{PipelineFile, SourceSettings};
use crate::db::driver::{Driver, Index, LiveError, Settings, Table, TargetKeys};
use crate::mapping::Mapping;
use crate::mapping::convert::Plan;
use crate::model::{Fault, Finding, Schema};
use crate::retry::patiently;
use crate::source::live::spread::Connector;
use crate::source::{Context, Source, TargetView, live};

/// A shard's settings, and its driver.
pub type Connected = (Settings, Arc<dyn Driver>);

/// The settings of the file's source, which must be live.
pub fn settings(file: &PipelineFile) -> Result<&Settings, LiveError> {
    let needed = "this command needs a live source: `kind = \"mysql\"` or `kind = \"postgres\"`";
    file.source.live().ok_or_else(|| LiveError::Settings(needed.into()))
}

/// A driver of the file's engine for one shard. It connects when it is first used.
#[cfg_attr(not(feature = "postgres"), allow(unused_variables))]
pub(super) fn driver(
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

/// The file for a command beside the job. It reads the primary, since a replica may be behind the
/// target, and leaves the job's place in the log alone.
pub fn beside(file: &PipelineFile) -> PipelineFile {
    let mut beside = file.clone();
    if let Some(own) = beside.source.live_mut() {
        (own.bystander, own.copy_url) = (true, None);
        own.shards.iter_mut().for_each(|shard| shard.copy_url = None);
        (own.max_replica_lag_seconds, own.replicas) = (None, Vec::new());
    }
    beside
}

/// One for each shard, or for the one database.
pub fn drivers(file: &PipelineFile) -> Result<Vec<Connected>, Fault> {
    drivers_with(file, None)
}

/// The same, or none if the source is not live.
pub fn any_drivers(file: &PipelineFile) -> Result<Vec<Connected>, Fault> {
    if file.source.live().is_some() { drivers(file) } else { Ok(Vec::new()) }
}

/// The same, with the keys that a job on this target gives the tables.
pub fn drivers_for(
    file: &PipelineFile,
    mapping: &Arc<Mapping>,
    target: &Arc<Schema>,
) -> Result<Vec<Connected>, Fault> {
    let (mapping, target) = (mapping.clone(), target.clone());
    drivers_with(file, Some(Arc::new(move |table| mapping.key_sources(&target, table))))
}

fn drivers_with(file: &PipelineFile, keys: Option<TargetKeys>) -> Result<Vec<Connected>, Fault> {
    let shards = settings(file)?.by_shard(&file.name)?.into_iter();
    shards.map(|shard| driver(file, &shard, keys.clone()).map(|it| (shard, it))).collect()
}

pub async fn open(file: &PipelineFile, context: Context) -> Result<Box<dyn Source>, Fault> {
    let connect = connector(file, context.target.clone());
    live::open(settings(file)?, &*connect, context).await
}

/// Makes the drivers of a job that writes to this target.
pub fn connector(file: &PipelineFile, target: Arc<dyn TargetView>) -> Connector {
    let keys: TargetKeys = Arc::new(move |table| target.key_sources(table));
    let file = file.clone();
    Box::new(move |shard| driver(&file, shard, Some(keys.clone())))
}

/// A job does not start with the problems among [`untold_keys`].
pub async fn refuse_untold_keys(
    file: &PipelineFile,
    shards: &[Connected],
    target: &Schema,
) -> Result<(), Fault> {
    if shards.is_empty() {
        return Ok(());
    }
    let mapping = super::mapping(file).await?;
    let findings = patiently(|| untold_keys(shards, &mapping, target)).await?;
    match findings.into_iter().find(|it| it.is_problem) {
        Some(Finding { place, cause, remedy, .. }) => {
            Err(LiveError::Settings(format!("{place}: {cause}. {remedy}")).into())
        }
        None => Ok(()),
    }
}

/// Finds the tables whose key in the target the source's log cannot follow.
///
/// If the log omits the old value of a key column, an update cannot find the row that it moves.
/// That is a problem where the target's key is wider than the source's. Otherwise it is a warning:
/// it comes from a change of the source's key or replica identity, which the job handles.
///
/// If only a partial index makes the target's key unique in the source, two rows could share a key.
pub async fn untold_keys(
    shards: &[Connected],
    mapping: &Mapping,
    target: &Schema,
) -> Result<Vec<Finding>, Fault> {
    let mut findings = Vec::new();
    for (_, driver) in shards {
        for table in &driver.catalog().await?.tables {
            if table.key.is_empty() {
                findings.extend(wider_than_its_number(table, mapping, target));
                continue;
            }
            findings.extend(partly_unique_key(table, mapping, target));
            let Some(remedy) = driver.to_log_old_rows(table) else { continue };
            let shape = Arc::new(table.shape());
            let projection = mapping.project(&shape).ok().flatten();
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

/// A new copy of a keyless table removes the old one's rows by their numbers alone.
fn wider_than_its_number(table: &Table, mapping: &Mapping, target: &Schema) -> Option<Finding> {
    let sources = mapping.key_sources(target, &Arc::new(table.shape()))?;
    let other = sources.iter().find_map(|&at| table.columns.get(at))?;
    sources.contains(&table.columns.len()).then(|| {
        Finding::problem(
            format!("table {}", table.name),
            format!(
                "it has no key, and the target's key has `{}` beside the row's number, so a new copy \
                 would leave old rows behind",
                other.name
            ),
            "Give the source's table a primary key, or key the target's by the number alone",
        )
    })
}

/// A problem if the target's key is refused only because the unique index on it is partial.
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

/// Fails a batch run that left out a table because it cannot tell whether the table is the user's.
pub async fn refuse_undecided(shards: &[Connected]) -> Result<(), Fault> {
    for (_, driver) in shards {
        if let Some(table) = patiently(|| driver.undecided()).await?.first() {
            let message = format!("the other tables are up to date, but not {table}");
            return Err(LiveError::Settings(message).into());
        }
    }
    Ok(())
}
