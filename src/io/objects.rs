//! Finds the files that a pattern names, and divides them into ranges.

use std::path::Path;

use globset::{GlobBuilder, GlobMatcher};

use super::ranges::{FileRange, Framing, Layout, RANGE_BYTES};
use crate::beam::{BoxError, Source, SourceOutput};
use crate::store::{Object, Store};

/// The most files that count as one full range, so that small ones too are listed a few at a time.
const FILES_A_RANGE: u64 = 64;

/// The files that a reader was asked for.
#[derive(Clone)]
pub struct Files {
    pub pattern: String,
    /// Whether every process can open them.
    pub is_shared: bool,
}

impl Files {
    pub fn new(pattern: &str) -> Self {
        Self { pattern: pattern.to_owned(), is_shared: pattern.starts_with("gs://") }
    }
}

/// Gives the ranges of the matching files, at time 0.
pub struct ListRanges {
    pub files: Files,
    pub layout: Layout,
}

impl Source for ListRanges {
    type Item = FileRange;

    async fn run(self, mut out: SourceOutput<FileRange>) -> Result<(), BoxError> {
        let pattern = Pattern::open(&self.files.pattern).await?;
        let objects = pattern.list().await?;
        if objects.is_empty() {
            let pattern = &self.files.pattern;
            return Err(
                format!("no file matches `{pattern}`; give a file, a folder or a glob").into()
            );
        }
        for object in objects {
            let framing = Framing::of(&pattern.store, &object, self.layout).await?;
            let mut start = 0;
            loop {
                out.room().await;
                let range = FileRange::new(&pattern.folder, &object, framing.clone(), start);
                start = range.end;
                let bytes = (range.end - range.start).min(RANGE_BYTES);
                let parts = (bytes * FILES_A_RANGE).div_ceil(RANGE_BYTES) as usize;
                let weight = out.split_weight() / FILES_A_RANGE as usize * parts;
                out.emit(range, weight.max(1)).await;
                if start == object.size {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// A file, a folder, or a glob. A file's own name goes before its reading as a glob.
struct Pattern {
    folder: String,
    store: Store,
    /// The pattern within the folder, and how much of that is literal.
    rest: String,
    literal: usize,
}

impl Pattern {
    async fn open(pattern: &str) -> Result<Self, BoxError> {
        let is_folder = Path::new(pattern).is_dir();
        let glob_start = pattern.find(['*', '?', '[', '{']).filter(|_| !is_folder);
        let fixed = &pattern[..glob_start.unwrap_or(pattern.len())];
        let bucket = if pattern.starts_with("gs://") { "gs://".len() } else { 0 };
        let (folder, rest) = match fixed[bucket..].rfind('/') {
            _ if is_folder => (pattern, ""),
            Some(slash) => pattern.split_at(bucket + slash + 1),
            None if bucket > 0 => (pattern, ""),
            None => (".", pattern),
        };
        let store = Store::open(folder, Path::new("")).await?;
        let literal = rest.len() - (pattern.len() - fixed.len());
        Ok(Self { folder: folder.to_owned(), store, rest: rest.to_owned(), literal })
    }

    async fn list(&self) -> Result<Vec<Object>, BoxError> {
        let rest = &self.rest;
        let mut objects = self.store.list(&rest[..self.literal]).await?;
        if let Some(exact) = objects.iter().find(|object| object.name == *rest) {
            return Ok(vec![exact.clone()]);
        }
        let within = if rest.is_empty() { String::new() } else { format!("{rest}/") };
        let glob: GlobMatcher =
            GlobBuilder::new(rest).literal_separator(true).build()?.compile_matcher();
        // A folder that the pattern spells out is wanted even if it is hidden.
        let is_hidden = |name: &str| {
            name.strip_prefix(&within).unwrap_or(name).split('/').any(|part| part.starts_with('.'))
        };
        objects.retain(|Object { name, .. }| {
            (name.starts_with(&within) || glob.is_match(name)) && !is_hidden(name)
        });
        Ok(objects)
    }
}
