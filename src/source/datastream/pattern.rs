//! Which of a folder's files are input.

use globset::{GlobBuilder, GlobMatcher};
use serde::Deserialize;

use super::DatastreamError;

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

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.0.glob() == other.0.glob()
    }
}

impl Pattern {
    /// A pattern that matches only a file's folder may or may not mean the file, and either guess
    /// would be silent.
    pub(super) fn selects(&self, name: &str) -> Result<bool, DatastreamError> {
        if self.0.is_match(name) {
            return Ok(true);
        }
        let mut folders = name.match_indices('/').map(|(end, _)| &name[..end]);
        match folders.find(|folder| self.0.is_match(folder)) {
            Some(folder) => Err(DatastreamError::MatchesFolder(folder.into())),
            None => Ok(false),
        }
    }
}
