//! Opens the sink that a pipeline file's target calls for.

use std::sync::Arc;

use super::{live, state, table_settings};
use crate::config::{PipelineFile, TargetSettings};
use crate::mapping::Mapping;
use crate::model::{Fault, Finding};
use crate::retry::patiently;
use crate::schema::cache::SchemaCache;
use crate::sink::Sink;
use crate::sink::guarded::{self, TableSink};
use crate::sink::ordered::OrderedSink;
use crate::sink::storage::{self, Archive, StorageError, StorageSink};
use crate::store::Store;

/// The sink of a target that has tables. `processes` share the rate limit.
pub fn with_tables(
    file: &PipelineFile,
    mapping: Arc<Mapping>,
    catalog: Arc<SchemaCache>,
    state: Option<Store>,
    processes: usize,
) -> TableSink {
    let rate = table_settings(file).and_then(|settings| settings.max_rows_per_second);
    let settings = guarded::Settings {
        job: file.name.clone(),
        state,
        repair_budget: file.run.budget() / 2,
        max_rows_per_second: rate.map(|rate| f64::from(rate) / processes as f64),
    };
    TableSink::new(settings, mapping, catalog)
}

/// The sink for whole transactions, which only a live source has.
pub fn ordered(
    file: &PipelineFile,
    mapping: Arc<Mapping>,
    catalog: Arc<SchemaCache>,
) -> Option<Arc<OrderedSink>> {
    let rate = table_settings(file).and_then(|settings| settings.max_rows_per_second);
    file.source.live().map(|_| Arc::new(OrderedSink::new(catalog, mapping, rate.map(f64::from))))
}

/// The sink of a target that has none; `None` for any other.
pub async fn without_tables(
    file: &PipelineFile,
    mapping: &Arc<Mapping>,
) -> Result<Option<Arc<dyn Sink>>, Fault> {
    let TargetSettings::Storage(settings) = &file.target else { return Ok(None) };
    let unfit = patiently(|| findings(file, mapping)).await?;
    let causes: Vec<_> =
        unfit.iter().map(|it| format!("{}: {}. {}", it.place, it.cause, it.remedy)).collect();
    if !causes.is_empty() {
        return Err(StorageError::Unsuitable(causes.join("\n")).into());
    }
    let archive = Archive::open(settings, &file.base).await?;
    Ok(Some(Arc::new(StorageSink::over(archive, &state(file).await?, mapping.clone()).await?)))
}

/// The same sink, only to be drawn: it asks neither the source nor the archive.
pub fn to_draw(
    file: &PipelineFile,
    mapping: &Arc<Mapping>,
) -> Result<Option<Arc<dyn Sink>>, Fault> {
    let TargetSettings::Storage(settings) = &file.target else { return Ok(None) };
    let unused = Store::local(&file.base);
    let archive = Archive::over(unused.clone(), settings)?;
    Ok(Some(Arc::new(StorageSink::unchecked(archive, &unused, mapping.clone()))))
}

/// What keeps the sink from taking this source.
pub async fn findings(file: &PipelineFile, mapping: &Mapping) -> Result<Vec<Finding>, Fault> {
    let TargetSettings::Storage(settings) = &file.target else { return Ok(Vec::new()) };
    let shards: Vec<_> = live::any_drivers(file)?.into_iter().map(|(_, driver)| driver).collect();
    storage::findings(settings, mapping, &file.mapping.unlogged_cascades, &shards).await
}
