//! The `[source]` section for `kind = "datastream"`.

use serde::{Deserialize, Deserializer, de::Error};

use super::Pattern;
use crate::model::{Fault, Timestamp};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The folder or `gs://bucket/prefix` that Datastream writes to. Without it, every object
    /// that the subscription tells of is read.
    pub path: String,
    /// Only the files whose names within `path` match this are read.
    pub pattern: Option<Pattern>,
    /// `projects/P/subscriptions/S`, which tells of the bucket's new objects.
    pub subscription: Option<String>,
    /// A listing passes over files that were last written before this.
    #[serde(deserialize_with = "start_time")]
    pub start_time: Option<Timestamp>,
    /// Replaces the `stream_name` of every event.
    pub stream_name: Option<String>,
    /// When the source's log started anew, in seconds since 1970.
    #[serde(deserialize_with = "restarts")]
    pub restarts: Vec<i64>,
    /// The job's own folders. Notifications of objects in them are ignored.
    #[serde(skip)]
    pub own_folders: Vec<String>,
}

impl Settings {
    /// Whether the file of this name within `path` is input.
    pub(super) fn selects(&self, name: &str) -> Result<bool, Fault> {
        self.pattern.as_ref().map_or(Ok(true), |pattern| pattern.selects(name))
    }
}

/// RFC 3339, in quotes or as TOML's own kind of time.
fn instant<E: Error>(value: toml::Value) -> Result<Timestamp, E> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    Timestamp::parse(&text)
        .ok_or_else(|| E::custom(format!("`{text}` is no time; write \"2025-01-31T12:00:00Z\"")))
}

fn start_time<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Timestamp>, D::Error> {
    instant(toml::Value::deserialize(from)?).map(Some)
}

fn restarts<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<i64>, D::Error> {
    let values = Vec::<toml::Value>::deserialize(from)?;
    values.into_iter().map(|value| instant(value).map(Timestamp::seconds)).collect()
}
