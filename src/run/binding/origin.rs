//! Where a job's changes come from.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::BindingError;
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::source::live::{Saved, read_position};

/// A folder or a database; a job has one for each shard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub shard: Option<String>,
    /// The whole path, or the host and the database.
    pub place: String,
    /// What stays when the job's folder moves or a replica takes over: the path as the pipeline
    /// file gives it, or the database. A driver proves the rest.
    pub name: String,
}

impl Origin {
    pub fn of(file: &PipelineFile) -> Result<Vec<Self>, Fault> {
        if let Some(live) = file.source.live() {
            let shards = live.by_shard(&file.name)?.into_iter().map(|shard| {
                let place = shard.url.to_string();
                let name = place.split_once('/').unwrap_or_default().1.to_owned();
                Self { shard: shard.shard, place, name }
            });
            return Ok(shards.collect());
        }
        let Some(path) = file.source.path() else {
            let place = file.source.subscription().unwrap_or_default().to_owned();
            return Ok(vec![Self { place, ..Self::default() }]);
        };
        let name = path.trim_start_matches("./").trim_end_matches('/').to_owned();
        let place = match name.starts_with("gs://") {
            true => name.clone(),
            false => resolve(&file.base.join(&name)),
        };
        Ok(vec![Self { shard: None, place, name }])
    }

    /// Refuses a checkpoint that was saved for another source.
    pub fn check(stored: &[Self], given: &[Self]) -> Result<(), BindingError> {
        for stored in stored {
            // Without a name, as for a subscription alone, nothing can be compared.
            let differs = |it: &&Self| {
                it.shard == stored.shard
                    && it.place != stored.place
                    && it.name != stored.name
                    && !(it.name.is_empty() || stored.name.is_empty())
            };
            if let Some(given) = given.iter().find(differs) {
                let (stored, given) = (stored.place.clone(), given.place.clone());
                return Err(BindingError::OtherSource { stored, given });
            }
        }
        Ok(())
    }
}

fn resolve(path: &Path) -> String {
    let whole = path.canonicalize().or_else(|_| std::path::absolute(path));
    whole.as_deref().unwrap_or(path).display().to_string()
}

/// The highest lineage in a live source's position.
pub fn lineage(position: Option<&serde_json::Value>) -> u32 {
    let shards = position.and_then(|position| read_position(position).ok()).unwrap_or_default();
    shards.iter().map(|saved| saved.mark.lineage).max().unwrap_or(0)
}

/// Makes the next lineage of a live source that starts over higher than `lineage`, and so its
/// changes newer than the shadow rows, whatever the clock says.
pub fn outrank(position: &mut Option<serde_json::Value>, origins: &[Origin], lineage: u32) {
    if lineage <= self::lineage(position.as_ref()) {
        return;
    }
    let position = position.get_or_insert_with(|| serde_json::json!({"format": 1, "shards": []}));
    let Ok(mut shards) = read_position(position) else { return };
    for Origin { shard, .. } in origins {
        if shards.iter().all(|saved| saved.shard != *shard) {
            shards.push(Saved { shard: shard.clone(), ..Saved::default() });
        }
    }
    shards.iter_mut().for_each(|saved| saved.mark.lineage = lineage);
    position["shards"] = serde_json::json!(shards);
}
