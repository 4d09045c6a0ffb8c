//! Which of a folder's files are input.

use globset::{GlobBuilder, GlobMatcher};
use serde::Deserialize;

use super::error::DatastreamError;
use crate::model::Fault;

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

impl Pattern {
    /// A pattern that matches only a file's folder is an error: the user may or may not mean the
    /// file, and a wrong guess would go unnoticed.
    pub(super) fn selects(&self, name: &str) -> Result<bool, Fault> {
        if self.0.is_match(name) {
            return Ok(true);
        }
        let mut folders = name.match_indices('/').map(|(end, _)| &name[..end]);
        match folders.find(|folder| self.0.is_match(folder)) {
            Some(folder) => Err(DatastreamError::MatchesFolder(folder.into()).into()),
            None => Ok(false),
        }
    }
}
