//! What a shadow row remembers of the source's rows that have had its key, beside their version.

use serde::{Deserialize, Serialize};

use crate::model::Version;

/// The column `key_history`, as JSON. Only the shadows that need it have it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct KeyHistory {
    /// The source key of the row that the target has, if several can get this key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<SourceKey>,
    /// The newest delete of each source key that has had it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ended: Vec<(SourceKey, Version)>,
    /// When a row last left it for another key, which its children may have followed unlogged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moved: Option<Version>,
}

impl KeyHistory {
    pub fn has_source_keys(&self) -> bool {
        self.owner.is_some() || !self.ended.is_empty()
    }

    pub(super) fn parse(text: &str, restarts: &[i64]) -> Option<Self> {
        let mut history: Self = serde_json::from_str(text).ok()?;
        let versions =
            history.ended.iter_mut().map(|(_, version)| version).chain(&mut history.moved);
        versions.for_each(|version| version.count_restarts(restarts));
        Some(history)
    }
}

/// A digest of a row's key in the source: which of its columns came as text, and a hash of all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceKey(pub u16, pub u64);

impl SourceKey {
    /// Whether they may be one key. JSON files give as text what Avro files give in a type of its
    /// own, so digests of different forms cannot be told apart.
    pub fn may_be(self, other: Self) -> bool {
        self.0 != other.0 || self.1 == other.1
    }
}
