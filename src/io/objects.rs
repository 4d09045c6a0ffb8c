//! Finds the files that a pattern names, and divides them into ranges.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant, UNIX_EPOCH};

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use super::ranges::{FileRange, Framing, Layout, RANGE_BYTES};
use crate::beam::{BoxError, Resumption, Source, SourceOutput};
use crate::store::{Generation, Object, Store};

/// The most files that count as one full range, so that small ones too are listed a few at a time.
const FILES_A_RANGE: u64 = 64;
const BETWEEN_LISTINGS: Duration = Duration::from_millis(100);
const BETWEEN_BUCKET_LISTINGS: Duration = Duration::from_secs(1);
/// Listing takes at most a fifth of the time, however many files there are.
const REST_PER_LISTING: u32 = 4;

/// The files that a reader was asked for.
#[derive(Clone)]
pub struct Files {
    pub pattern: String,
    /// Whether every process can open them.
    pub is_shared: bool,
    pub follows: bool,
}

impl Files {
    pub fn new(pattern: &str) -> Self {
        Self {
            pattern: pattern.to_owned(),
            is_shared: pattern.starts_with("gs://"),
            follows: false,
        }
    }
}

/// Gives the ranges of the matching files that are still to be read.
pub struct ListRanges {
    pub files: Files,
    pub layout: Layout,
}

/// How far a file has been read. Checkpoints have one for each file.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Progress {
    size: u64,
    generation: Generation,
    read: u64,
}

impl Source for ListRanges {
    type Item = FileRange;

    const RESUMPTION: Resumption = Resumption::Position;

    async fn run(self, mut out: SourceOutput<FileRange>) -> Result<(), BoxError> {
        let Files { pattern: text, follows, .. } = &self.files;
        let pattern = Pattern::open(text).await?;
        let mut known: HashMap<Vec<u8>, Progress> = out.take_kept()?.into_iter().collect();
        loop {
            let began = Instant::now();
            let objects = pattern.list().await?;
            let rest = REST_PER_LISTING * began.elapsed();
            if objects.is_empty() && known.is_empty() && !follows {
                return Err(
                    format!("no file matches `{text}`; give a file, a folder or a glob").into()
                );
            }
            // An empty file may be one that is about to be written.
            for object in objects.iter().filter(|object| object.size > 0 || !follows) {
                let start = match known.get(object.name.as_bytes()) {
                    None | Some(Progress { size: 0, .. }) => 0,
                    Some(it) if (it.size, it.generation) != (object.size, object.generation) => {
                        return Err(format!(
                            "{} changed after it was read. Remove it, and put what is new in a \
                             file of another name, which appears only once it is whole",
                            pattern.store.location(&object.name)
                        )
                        .into());
                    }
                    Some(it) if it.read == it.size => continue,
                    Some(it) => it.read,
                };
                let progress = self.hand_out(&pattern, object, start, &mut out).await?;
                if *follows {
                    known.insert(object.name.clone().into_bytes(), progress);
                }
            }
            if !follows {
                return Ok(());
            }
            out.advance_to(clock().max(out.time() + 1)).await;
            let least =
                if pattern.store.is_bucket() { BETWEEN_BUCKET_LISTINGS } else { BETWEEN_LISTINGS };
            tokio::time::sleep(least.max(rest)).await;
        }
    }
}

impl ListRanges {
    /// Emits the ranges of a file from `start` on.
    async fn hand_out(
        &self,
        pattern: &Pattern,
        object: &Object,
        start: u64,
        out: &mut SourceOutput<FileRange>,
    ) -> Result<Progress, BoxError> {
        let framing = Framing::of(&pattern.store, object, self.layout).await?;
        let mut progress =
            Progress { size: object.size, generation: object.generation, read: start };
        loop {
            out.room().await;
            if self.files.follows {
                out.advance_to(clock()).await;
            }
            let range = FileRange::new(&pattern.folder, object, framing.clone(), progress.read);
            let bytes = (range.end - range.start).min(RANGE_BYTES);
            let parts = (bytes * FILES_A_RANGE).div_ceil(RANGE_BYTES) as usize;
            let weight = out.split_weight() / FILES_A_RANGE as usize * parts;
            progress.read = range.end;
            out.emit(range, weight.max(1)).await;
            out.keep(object.name.as_bytes(), &progress)?;
            if progress.read == progress.size {
                return Ok(progress);
            }
        }
    }
}

fn clock() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX)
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
