//! The `[rollback]` section, and the job that it turns round.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::reader::Reader;
use super::{CutoverSettings, PipelineFile};
use crate::db::driver::{SecretUrl, Tls};

/// The way back keeps its state and its letters in folders of this name, inside the job's own.
const FOLDER: &str = "reverse";

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RollbackSettings {
    /// The source's database, with a login that may write.
    pub url: SecretUrl,
    /// The same for each of the source's shards, in place of `url`.
    pub shards: Vec<ShardLogin>,
    /// By default the source's.
    pub tls: Option<Tls>,
    /// How long Spanner keeps the changes.
    pub retention_days: u32,
    /// Spanner's tables, and columns as `table.column`, that do not come back.
    pub leave: Vec<String>,
    /// These stop and restart Spanner's writers, for a cutback.
    pub freeze: Option<Vec<String>>,
    pub unfreeze: Option<Vec<String>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShardLogin {
    pub name: String,
    pub url: SecretUrl,
}

impl Default for RollbackSettings {
    fn default() -> Self {
        let (url, shards, tls, leave, freeze, unfreeze) = Default::default();
        Self { url, shards, tls, retention_days: 7, leave, freeze, unfreeze }
    }
}

impl PipelineFile {
    /// The file of the job's way back. Its source and target keep their meaning, and its freeze
    /// commands are those of `[rollback]`.
    #[doc(hidden)]
    pub fn reversed(&self) -> Self {
        let mut file = Self { is_reversed: true, ..self.clone() };
        let RollbackSettings { freeze, unfreeze, .. } = self.rollback.clone().unwrap_or_default();
        file.cutover = CutoverSettings { freeze, unfreeze };
        file
    }

    /// The folder of its direction, inside `state.path` and `dead_letters.path`.
    #[doc(hidden)]
    pub fn folder(&self) -> Option<&'static str> {
        self.is_reversed.then_some(FOLDER)
    }

    pub(super) fn validate_rollback(&self, reader: &mut Reader<'_>) {
        let Some(rollback) = &self.rollback else { return };
        let Some(source) = self.source.live().filter(|_| self.target.is_spanner()) else {
            let cause = "the way back leads from the target `spanner` to `mysql` or `postgres`";
            return reader.refuse("rollback", cause, "remove it, or choose those kinds");
        };
        if !(1..=30).contains(&rollback.retention_days) {
            reader.refuse("rollback.retention_days", "this is out of range", "give 1 to 30");
        }
        let wanted = BTreeSet::from_iter(source.shards.iter().map(|shard| &shard.name));
        let given = BTreeSet::from_iter(rollback.shards.iter().map(|shard| &shard.name));
        if wanted != given || rollback.shards.len() != given.len() {
            let remedy =
                "give a [[rollback.shards]] with `name` and `url` for each [[source.shards]]";
            reader.refuse("rollback.shards", "these are not the source's shards", remedy);
        } else if rollback.url.expose().is_empty() == wanted.is_empty() {
            let remedy = "give the source's database with a login that may write, here or, with \
                shards, in each of those";
            let cause = if wanted.is_empty() { "it is missing" } else { "the source has shards" };
            reader.refuse("rollback.url", cause, remedy);
        }
        if self.mapping.requires_step {
            reader.refuse("rollback", "a step in Rust has no inverse", "remove one or the other");
        }
    }
}
