//! Opens what a pipeline file names. Only here does a kind of source or target become code.

pub mod live;
pub mod rollback;
pub mod sink;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::config::{PipelineFile, SourceSettings, TargetSettings};
use crate::db::target::Target;
use crate::db::{embedded, spanner};
use crate::dead_letter::Folder;
use crate::mapping::Mapping;
use crate::model::{Fault, Finding, Schema, Table};
use crate::retry::patiently;
use crate::schema::cache::{Guarding, SchemaCache, SchemaError};
use crate::schema::shadow::{self, NameError};
use crate::source::{Context, Fetcher, Source, Survey, datastream, live as live_source, ticdc};
use crate::store::Store;

pub async fn state(file: &PipelineFile) -> Result<Store, Fault> {
    Ok(of_direction(file, state_there(file).await?))
}

/// The state of the way there, even if the file is reversed.
pub async fn state_there(file: &PipelineFile) -> Result<Store, Fault> {
    store(file, &file.state.path, &file.stand_ins.state).await
}

fn of_direction(file: &PipelineFile, store: Store) -> Store {
    file.folder().map_or(store.clone(), |folder| store.child(folder))
}

pub async fn letters(file: &PipelineFile) -> Result<Folder, Fault> {
    let store = store(file, &file.dead_letters.path, &file.stand_ins.letters).await?;
    Ok(Folder(of_direction(file, store)))
}

async fn store(file: &PipelineFile, path: &str, stand_in: &Option<Store>) -> Result<Store, Fault> {
    match stand_in {
        Some(store) => Ok(store.clone()),
        None => Ok(Store::open(path, &file.base).await?),
    }
}

pub async fn mapping(file: &PipelineFile) -> Result<Arc<Mapping>, Fault> {
    Ok(Arc::new(Mapping::load(&file.mapping, &file.base).await?))
}

/// The job that a checkpoint belongs to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// The source's kind.
    pub source: String,
    pub target: String,
}

pub fn identity(file: &PipelineFile) -> Identity {
    let source = match file.source {
        SourceSettings::Datastream(_) => "datastream",
        SourceSettings::Ticdc(_) => "ticdc",
        SourceSettings::MySql(_) => "mysql",
        SourceSettings::Postgres(_) => "postgres",
    };
    let target = match &file.target {
        TargetSettings::Spanner(settings) => &settings.database,
        TargetSettings::Embedded(settings) => &settings.path,
        TargetSettings::Storage(settings) => &settings.path,
    };
    Identity { name: file.name.clone(), source: source.into(), target: target.clone() }
}

pub async fn source(file: PipelineFile, context: Context) -> Result<Box<dyn Source>, Fault> {
    match &file.source {
        SourceSettings::Datastream(settings) => {
            let own_folders = vec![file.state.path.clone(), file.dead_letters.path.clone()];
            let settings = datastream::Settings { own_folders, ..settings.clone() };
            datastream::open(&settings, context).await
        }
        SourceSettings::Ticdc(settings) => ticdc::open(settings, context).await,
        SourceSettings::MySql(_) | SourceSettings::Postgres(_) => live::open(&file, context).await,
    }
}

/// What the source can tell `check`.
pub async fn survey(file: &PipelineFile) -> Survey {
    match &file.source {
        SourceSettings::Datastream(settings) => datastream::survey(settings, &file.base).await,
        SourceSettings::Ticdc(settings) => ticdc::survey(settings, &file.base).await,
        SourceSettings::MySql(settings) | SourceSettings::Postgres(settings) => {
            live_source::survey(settings, &|shard| live::driver(file, shard, None), &file.name)
                .await
        }
    }
}

/// For a source whose workers read for themselves. `shards` are [`live::any_drivers`].
pub fn fetcher(file: &PipelineFile, shards: &[live::Connected]) -> Option<Arc<dyn Fetcher>> {
    if let SourceSettings::Datastream(settings) = &file.source {
        return Some(datastream::fetcher(settings, &file.base));
    }
    file.source.live().map(|_| live_source::fetcher(shards.to_vec()))
}

/// Whether the source gives its changes in commit order.
pub fn is_ordered(file: &PipelineFile) -> bool {
    !matches!(file.source, SourceSettings::Datastream(_))
}

pub fn restarts(file: &PipelineFile) -> Vec<i64> {
    match &file.source {
        SourceSettings::Datastream(settings) => settings.restarts.clone(),
        _ => Vec::new(),
    }
}

/// What every target with tables is set up with.
pub struct TableSettings<'a> {
    pub shadow_prefix: &'a str,
    pub create_shadow_tables: bool,
    pub max_rows_per_second: Option<u32>,
}

pub fn table_settings(file: &PipelineFile) -> Option<TableSettings<'_>> {
    let (shadow_prefix, create_shadow_tables, max_rows_per_second) = match &file.target {
        TargetSettings::Spanner(own) => {
            (&own.shadow_prefix, own.create_shadow_tables, own.max_rows_per_second)
        }
        TargetSettings::Embedded(own) => {
            (&own.shadow_prefix, own.create_shadow_tables, own.max_rows_per_second)
        }
        TargetSettings::Storage(_) => return None,
    };
    Some(TableSettings { shadow_prefix, create_shadow_tables, max_rows_per_second })
}

pub async fn target(file: &PipelineFile) -> Result<Arc<dyn Target>, Fault> {
    if let Some(target) = &file.stand_ins.target {
        return Ok(target.clone());
    }
    Ok(match &file.target {
        TargetSettings::Spanner(settings) => spanner::open(settings, &file.name).await?,
        TargetSettings::Embedded(settings) => embedded::open(settings, &file.base).await?,
        TargetSettings::Storage(_) => return Err(SchemaError::NoTables.into()),
    })
}

/// Reads the target's schema without creating or changing anything; `None` if it has no tables.
pub async fn schema(file: &PipelineFile) -> Result<Option<Schema>, Fault> {
    Ok(match &file.target {
        TargetSettings::Spanner(_) => Some(target(file).await?.schema().await?),
        TargetSettings::Embedded(own) => Some(embedded::declared_schema(own, &file.base).await?),
        TargetSettings::Storage(_) => None,
    })
}

/// What the target's account may not do.
pub async fn check_access(file: &PipelineFile) -> Result<Vec<Finding>, Fault> {
    match &file.target {
        TargetSettings::Spanner(settings) => Ok(spanner::check(settings, &file.name).await?),
        _ => Ok(Vec::new()),
    }
}

/// Whether the shadow tables are in another database than the data.
pub fn keeps_shadows_apart(file: &PipelineFile) -> bool {
    matches!(&file.target, TargetSettings::Spanner(own)
        if own.shadow_database.as_ref().is_some_and(|path| *path != own.database))
}

pub fn guarding(
    file: &PipelineFile,
    mapping: &Mapping,
    schema: &Schema,
) -> Result<Guarding, Fault> {
    let settings = table_settings(file).ok_or(SchemaError::NoTables)?;
    let in_target = |name: &String| {
        let problem = match mapping.find_table(name, schema).or_else(|| schema.table(name)) {
            Some(table) if table.interleave.is_some() || !table.foreign_keys.is_empty() => {
                return Ok(table.name.clone());
            }
            Some(_) => "has no parent in the target; give it its foreign key or interleave it",
            None => "is not in the target; check its spelling",
        };
        Err(SchemaError::UnloggedCascade { table: name.clone(), problem })
    };
    let end = if settings.shadow_prefix.ends_with('_') { "" } else { "_" };
    let prefix = format!("{}{end}", settings.shadow_prefix);
    let is_astray = |table: &&Table| {
        table.name.to_lowercase().starts_with(&prefix.to_lowercase())
            && !shadow::is_own(&prefix, table)
    };
    if let Some(table) =
        schema.tables().iter().find(is_astray).filter(|_| keeps_shadows_apart(file))
    {
        return Err(SchemaError::from(NameError::Apart(table.name.clone())).into());
    }
    // A live source finds its own cascades.
    let stated = file.mapping.unlogged_cascades.iter().filter(|_| file.source.live().is_none());
    Ok(Guarding {
        prefix,
        create: settings.create_shadow_tables,
        unlogged_cascades: stated.map(in_target).collect::<Result<_, _>>()?,
        uncascaded: mapping.uncascaded(schema),
        restarts: restarts(file),
    })
}

/// Reads the target's schema, waiting out an outage.
pub async fn catalog(
    file: &PipelineFile,
    mapping: &Mapping,
    target: Arc<dyn Target>,
) -> Result<Arc<SchemaCache>, Fault> {
    let schema = patiently(|| target.schema()).await?;
    let guarding = guarding(file, mapping, &schema)?;
    Ok(SchemaCache::new(target, schema, guarding))
}
