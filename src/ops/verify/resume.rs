//! A verification that is under way, as it is saved under `state.path`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::compare::Candidate;
use super::report::TableReport;
use super::totals::Reading;
use super::whole::Share;
use crate::db::driver::cells;
use crate::model::{Fault, Row, Timestamp};
use crate::store::{Store, versioned};

const UNFINISHED: &str = "verify/unfinished.json";
/// What was compared before a longer break says too little of today's rows.
const LONGEST_BREAK_SECONDS: i64 = 3_600;

#[derive(Serialize, Deserialize)]
pub struct Verification {
    /// By the target's name.
    pub tables: BTreeMap<String, TableState>,
    #[serde(skip, default = "Instant::now")]
    pub saved: Instant,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TableState {
    /// Of the tables' definitions and the mapping.
    pub fingerprint: String,
    /// What is still to be compared; `None` once it has finished.
    pub next: Option<Stage>,
    /// How far [`Stage::Totals`] has come.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reading: Option<Reading>,
    pub report: TableReport,
    /// The rows that never held still, where they have keys.
    #[serde(skip)]
    pub changing: Vec<Candidate>,
    /// An earlier command compared some of it.
    #[serde(skip)]
    pub is_resumed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// A member's rows after this key.
    Source {
        member: usize,
        #[serde(with = "cells::optional")]
        after: Option<Row>,
    },
    /// The target's rows after this key.
    Target {
        #[serde(with = "cells::optional")]
        after: Option<Row>,
    },
    /// A table that is read whole, from this share on.
    Share(Share),
    Totals,
}

impl Verification {
    /// What one that was cut short has left of these tables, if that was lately.
    pub async fn resume(state: &Store, tables: &[String]) -> Result<Self, Fault> {
        let age = |saved: Timestamp| Timestamp::now().seconds() - saved.seconds();
        let mut verification = Self { tables: BTreeMap::new(), saved: Instant::now() };
        if !tables.is_empty()
            && state
                .find(UNFINISHED)
                .await?
                .is_some_and(|it| age(it.modified) <= LONGEST_BREAK_SECONDS)
            && let Some((saved, _)) = versioned::read(state, UNFINISHED).await?
        {
            verification = saved;
        }
        verification.tables.retain(|table, _| tables.contains(table));
        verification.tables.values_mut().for_each(|table| table.is_resumed = true);
        Ok(verification)
    }

    /// Saves it, with the table that is under way.
    pub async fn save(&mut self, state: &Store, current: &TableState) -> Result<(), Fault> {
        self.tables.insert(current.report.table.clone(), current.clone());
        let encoded = versioned::encode(&*self);
        self.tables.remove(&current.report.table);
        Ok(state.write(UNFINISHED, encoded).await?)
    }

    pub async fn finish(self, state: &Store) -> Result<BTreeMap<String, TableState>, Fault> {
        state.delete(UNFINISHED).await?;
        Ok(self.tables)
    }
}

impl TableState {
    pub fn not_compared(table: &str, cause: &str) -> Self {
        let report = TableReport { error: Some(cause.to_owned()), ..TableReport::new(table) };
        Self { report, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_stable() {
        let golden = include_str!("../../../tests/verify/proofs-1.json");
        let proofs: Verification = versioned::decode(golden.as_bytes(), String::new()).unwrap();
        assert_eq!(proofs.tables["t"].report.missing, 1);
        // `since` is optional in this format, and nothing reads it.
        let mut wanted: serde_json::Value = serde_json::from_str(golden).unwrap();
        wanted["tables"]["t"].as_object_mut().unwrap().remove("since").unwrap();
        let written: serde_json::Value =
            serde_json::from_slice(&versioned::encode(&proofs)).unwrap();
        assert_eq!(written, wanted);
    }
}
