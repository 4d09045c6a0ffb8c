//! What a checkpoint keeps of the way back.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::db::driver::LogPosition;
use crate::db::stream::{CommitTime, Definition};
use crate::model::{Fault, Schema, Table};
use crate::sink::rollback::RollbackError;
use crate::source::{Progress, Retention};

const FORMAT: u32 = 1;
/// More would only repeat that the sides must be compared.
const MOST_NOTICES: usize = 20;

/// Shards go by their names, of which the one database's is empty.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    format: u32,
    /// The key of its position rows.
    pub job: String,
    /// The cutover. What Spanner has up to then came from the old database.
    pub start: CommitTime,
    /// Every change up to this time has its outcome.
    pub through: CommitTime,
    /// How many commits each shard's position row had counted, and how far they had come. If either
    /// falls, the shard went back in time: new commits alone may make up the count.
    pub written: BTreeMap<String, (u64, CommitTime)>,
    /// How far each shard's log has been searched for the writes of others.
    pub logs: BTreeMap<String, LogPosition>,
    /// The tables that the stream was made for.
    pub watched: BTreeSet<String>,
    /// A digest of each table that Spanner had at the cutover, as it was last seen.
    pub tables: BTreeMap<String, u64>,
    /// What may have made the two sides differ since they were last found equal.
    pub notices: BTreeSet<String>,
    /// How many such things there have been in all.
    pub noticed: u64,
}

impl Saved {
    pub fn at_cutover(
        job: String,
        start: CommitTime,
        stream: &Definition,
        schema: &Schema,
    ) -> Self {
        let tables =
            schema.tables().iter().map(|it| (it.name.clone(), digest(it, schema))).collect();
        let watched = stream.tables.clone();
        Self { format: FORMAT, job, start, through: start, watched, tables, ..Self::default() }
    }

    pub fn read(position: Option<&serde_json::Value>) -> Result<Self, Fault> {
        let saved = position.and_then(|it| Self::deserialize(it).ok());
        saved.filter(|it| it.format == FORMAT).ok_or_else(|| {
            let message = "`reverse/checkpoint.json` under `state.path` is lost, or a newer release \
                wrote it; the way back cannot go on without it";
            RollbackError::Usage(message.into()).into()
        })
    }

    pub fn write(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    /// Spanner's time of the last change that came back, or of the cutover if none has.
    pub fn last_change(&self) -> CommitTime {
        self.written.values().map(|(_, through)| *through).fold(self.start, Ord::max)
    }

    pub fn notice(&mut self, what: String) {
        self.noticed += 1;
        if self.notices.len() < MOST_NOTICES && self.notices.insert(what.clone()) {
            tracing::warn!("{what}");
        }
    }

    /// Notices the tables of the stream that were altered.
    pub fn compare(&mut self, schema: &Schema) {
        for name in self.watched.clone() {
            let now = schema.table(&name).map_or(0, |table| digest(table, schema));
            if self.tables.insert(name.clone(), now) != Some(now) {
                self.notice(format!("Spanner's table `{name}` was altered"));
            }
        }
    }

    pub fn progress(&self, retention_seconds: u32) -> Progress {
        let warn = |what| format!("{what}; `spanferry verify` tells whether the sides still agree");
        let retention = Retention {
            shard: None,
            needed_from: self.through.timestamp().seconds(),
            kept_seconds: retention_seconds,
            is_stream: true,
        };
        Progress {
            position: Some(self.through.to_string()),
            warnings: self.notices.iter().map(warn).collect(),
            retention: vec![retention],
            ..Progress::default()
        }
    }
}

/// Of the names and types that decide which rows it takes.
fn digest(table: &Table, schema: &Schema) -> u64 {
    let columns = table.columns.iter().map(|column| schema.dialect.define(column));
    let unique = table.indexes.iter().filter(|index| index.unique).map(|it| it.name.clone());
    let keys = table.foreign_keys.iter().map(|key| key.name.clone());
    let checks = table.checks.iter().map(|check| check.name.clone());
    let parts = BTreeSet::from_iter(columns.chain(unique).chain(keys).chain(checks));
    xxhash_rust::xxh3::xxh3_64(Vec::from_iter(parts).join("\n").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_golden_position_is_read_and_written_unchanged() {
        let golden = include_str!("../../../tests/golden/reverse-position-1.json");
        let mut golden: serde_json::Value = serde_json::from_str(golden).unwrap();
        assert_eq!(Saved::read(Some(&golden)).unwrap().write(), golden);
        golden["format"] = 2.into();
        assert!(Saved::read(Some(&golden)).is_err());
    }
}
