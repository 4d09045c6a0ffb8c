//! What the job and its user ask of a shard.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Shard;
use crate::db::driver::{LiveError, cells};
use crate::model::{Fault, Row, Shape};
use crate::source::live::keyless;
use crate::source::live::position::{About, RereadRequest};
use crate::source::live::reread::digest;

/// A waiting row that was read again is left alone for this long, or its new letter would bring it
/// back at once. A logged change that may cascade into its table ends that pause.
const REREAD_REST: Duration = Duration::from_secs(600);

/// Goes to [`Source::command`](crate::source::Source::command) as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// Reads the rows that have these keys again, and deletes those that are gone.
    Reread {
        shard: Option<String>,
        table: String,
        #[serde(with = "cells::many")]
        keys: Vec<Row>,
    },
    /// Copies these tables again. With none or all, it is [`Command::Reset`].
    Recopy { tables: Vec<String> },
    /// Gives up the position in the log, and copies every table again.
    Reset,
}

impl Command {
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!(self)
    }
}

impl Shard {
    /// Reads the row of a change that is stuck again.
    pub fn reread_stuck(&mut self, shape: &Shape, row: &Row) {
        let Some(known) = self.accepted.get(&shape.table) else { return };
        if known.keyless {
            // Only a new copy can tell whether a cascade took it. A copied row asks for no other.
            if self.db.cascades.reaches(&shape.table) && keyless::is_logged(row) {
                self.plans.stale.insert(shape.table.clone());
            }
            return;
        }
        let Some(key) = shape.positions(&known.shape.primary_key) else { return };
        let (rested, digest) =
            (self.reread_at.entry(shape.table.clone()).or_default(), digest(row));
        if rested.get(&digest).is_some_and(|at| at.elapsed() < REREAD_REST) {
            return;
        }
        if rested.len() == rested.capacity() {
            rested.retain(|_, at| at.elapsed() < REREAD_REST);
        }
        rested.insert(digest, Instant::now());
        let about = About::Waiting { keys: vec![row.view().pick(&key)], digests: vec![digest] };
        self.request_reread(RereadRequest::new(shape.table.clone(), about));
    }

    pub async fn command(&mut self, command: &Command) -> Result<(), Fault> {
        match command {
            Command::Reread { shard, .. } if *shard != self.db.settings.shard => {}
            Command::Reread { table, keys, .. } => {
                let about = About::Keys(keys.clone());
                // Ordered commits that the position does not show have left a higher floor.
                let not_before = self.unsaved_until.clone();
                self.request_reread(RereadRequest {
                    not_before,
                    ..RereadRequest::new(table.clone(), about)
                });
            }
            Command::Recopy { tables } => {
                if let Some(unknown) = tables.iter().find(|it| self.db.catalog.table(it).is_none())
                {
                    let cause =
                        format!("the source has no table `{unknown}` that [source] selects");
                    return Err(LiveError::Settings(self.db.name(cause)).into());
                }
                let is_all =
                    self.db.catalog.tables.iter().all(|table| tables.contains(&table.name));
                let head = self.db.driver.head().await?;
                self.plan_recopy(tables.iter().cloned(), head);
                self.plans.restart |= tables.is_empty() || is_all;
            }
            Command::Reset => self.plans.restart = true,
        }
        Ok(())
    }
}
