//! A verification that is under way, as it is saved under `state.path`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::report::TableReport;
use crate::db::driver::cells;
use crate::model::{Fault, Row, Timestamp};
use crate::store::{Store, versioned};

const UNFINISHED: &str = "verify/unfinished.json";
/// What was compared before a longer break says too little of today's rows.
const LONGEST_BREAK_SECONDS: i64 = 3_600;

/// One table's verification.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proof {
    /// Of the tables' definitions and the mapping.
    pub fingerprint: String,
    /// What is still to be compared; `None` once it has finished.
    pub next: Option<Stage>,
    pub report: TableReport,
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
    Share {
        number: u64,
        of: u64,
    },
    Totals,
}

/// By the target's table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Proofs {
    pub tables: BTreeMap<String, Proof>,
}

impl Proofs {
    pub async fn unfinished(state: &Store) -> Result<Self, Fault> {
        let age = |saved: Timestamp| Timestamp::now().seconds() - saved.seconds();
        if state.find(UNFINISHED).await?.is_none_or(|it| age(it.modified) > LONGEST_BREAK_SECONDS) {
            return Ok(Self::default());
        }
        Ok(versioned::read(state, UNFINISHED).await?.map(|(proofs, _)| proofs).unwrap_or_default())
    }

    pub async fn save(&self, state: &Store) -> Result<(), Fault> {
        Ok(state.write(UNFINISHED, versioned::encode(self)).await?)
    }

    pub async fn forget(state: &Store) -> Result<(), Fault> {
        Ok(state.delete(UNFINISHED).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_stable() {
        let golden = include_str!("../../../tests/verify/proofs-1.json");
        let proofs: Proofs = versioned::decode(golden.as_bytes(), String::new()).unwrap();
        assert_eq!(proofs.tables["t"].report.missing, 1);
        // `since` is optional in this format, and nothing reads it.
        let mut wanted: serde_json::Value = serde_json::from_str(golden).unwrap();
        wanted["tables"]["t"].as_object_mut().unwrap().remove("since").unwrap();
        let written: serde_json::Value =
            serde_json::from_slice(&versioned::encode(&proofs)).unwrap();
        assert_eq!(written, wanted);
    }
}
