//! What decides how a table is read, beyond its columns and key.
//!
//! It travels as [`Table::revision`], so it reaches every worker with the table. A change of it has
//! the table copied again, as it must: ranges that were cut in one order mean nothing in another.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::db::driver::{LiveError, Table};

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Revision {
    /// The key's columns of which it holds only so many characters or bytes.
    pub prefixes: BTreeMap<String, u32>,
    /// The key's `ENUM`s and `SET`s whose numbers cannot be told from their labels, each with
    /// whether those are bytes.
    pub unnumbered: BTreeMap<String, bool>,
    /// The columns of keys and foreign keys whose character set has several codes for one
    /// character, each with that set.
    pub ambiguous: BTreeMap<String, String>,
    /// The `MERGE` tables under whose names the log may give its rows.
    pub merged_into: BTreeSet<String>,
}

impl Revision {
    pub fn of(table: &Table) -> Result<Self, LiveError> {
        if table.revision.is_empty() {
            return Ok(Self::default());
        }
        serde_json::from_str(&table.revision).map_err(|error| {
            let name = &table.name;
            LiveError::Failed(format!(
                "the description of `{name}` is garbled: {error}; run one release everywhere"
            ))
        })
    }

    /// Empty for an ordinary table.
    pub fn text(&self) -> String {
        if *self == Self::default() { String::new() } else { serde_json::json!(self).to_string() }
    }
}
