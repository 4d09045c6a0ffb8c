//! The `[source]` section for `kind = "datastream"`.

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Deserializer, de::Error};

use super::error::DatastreamError;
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

/// A glob for names within `source.path`. Only `**` crosses a `/`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(GlobMatcher);

impl TryFrom<String> for Pattern {
    type Error = globset::Error;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Ok(Self(GlobBuilder::new(&text).literal_separator(true).build()?.compile_matcher()))
    }
}

impl Settings {
    /// Whether the file of this name within `path` is input. A pattern that matches only its folder
    /// is an error: the user may or may not mean the file, and a wrong guess would go unnoticed.
    pub(super) fn selects(&self, name: &str) -> Result<bool, Fault> {
        let Some(Pattern(glob)) = &self.pattern else { return Ok(true) };
        if glob.is_match(name) {
            return Ok(true);
        }
        let mut folders = name.match_indices('/').map(|(end, _)| &name[..end]);
        match folders.find(|folder| glob.is_match(folder)) {
            Some(folder) => Err(DatastreamError::MatchesFolder(folder.into()).into()),
            None => Ok(false),
        }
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
