//! Opens the two ends of the way back.

use std::sync::Arc;

use super::live;
use crate::config::{PipelineFile, RollbackSettings, SourceSettings, TargetSettings};
use crate::db::driver::{LiveError, SecretUrl, Settings, Writer};
use crate::db::spanner;
use crate::db::stream::ChangeStream;
use crate::mapping::Mapping;
use crate::model::{Fault, Schema};
use crate::sink::rollback::Shard;

pub fn settings(file: &PipelineFile) -> Result<&RollbackSettings, LiveError> {
    let needed = "the way back needs the pipeline file's [rollback], as the cutover had it";
    file.rollback.as_ref().ok_or_else(|| LiveError::Settings(needed.into()))
}

pub fn stream(file: &PipelineFile) -> Result<Arc<dyn ChangeStream>, Fault> {
    match (&file.stand_ins.stream, &file.target) {
        (Some(stream), _) => Ok(stream.clone()),
        (_, TargetSettings::Spanner(own)) => Ok(spanner::change_stream(own, &file.name)?),
        _ => Err(LiveError::Settings("only Spanner has change streams".into()).into()),
    }
}

/// The old databases. Their drivers take the job's place in the log.
pub fn shards(
    file: &PipelineFile,
    mapping: &Arc<Mapping>,
    schema: &Arc<Schema>,
) -> Result<Vec<Shard>, Fault> {
    let mut own = live::beside(file);
    if let Some(source) = own.source.live_mut() {
        (source.bystander, source.marks_reversed) = (false, true);
    }
    let drivers = live::drivers_for(&own, mapping, schema)?.into_iter().zip(writers(file)?);
    Ok(drivers.map(|((_, driver), (name, writer))| Shard { name, driver, writer }).collect())
}

/// A shard's name, and its writer.
pub type Named = (Option<String>, Arc<dyn Writer>);

/// One for each shard, or for the one database.
pub fn writers(file: &PipelineFile) -> Result<Vec<Named>, Fault> {
    let rollback = settings(file)?;
    let open = |shard: Settings| {
        let named = rollback.shards.iter().find(|it| Some(&it.name) == shard.shard.as_ref());
        let url: SecretUrl = named.map_or(&rollback.url, |it| &it.url).clone();
        let tls = rollback.tls.clone().or(shard.tls.clone());
        Ok((shard.shard.clone(), writer(file, &Settings { url, tls, ..shard })?))
    };
    live::settings(file)?.by_shard(&file.name)?.into_iter().map(open).collect()
}

/// The same through the source's own logins, which only say where they lead.
pub fn readers(file: &PipelineFile) -> Result<Vec<Arc<dyn Writer>>, Fault> {
    live::settings(file)?.by_shard(&file.name)?.iter().map(|shard| writer(file, shard)).collect()
}

fn writer(file: &PipelineFile, shard: &Settings) -> Result<Arc<dyn Writer>, Fault> {
    if let Some(writers) = &file.stand_ins.writers {
        return Ok(writers(shard));
    }
    match &file.source {
        #[cfg(feature = "mysql")]
        SourceSettings::MySql(_) => crate::db::mysql::writer(shard, &file.base),
        #[cfg(feature = "postgres")]
        SourceSettings::Postgres(_) => crate::db::postgres::writer(shard, &file.base),
        _ => Err(LiveError::Settings(format!(
            "this build cannot write to {}; build it with the feature of that kind of source",
            shard.url
        ))
        .into()),
    }
}
