//! Finds the files that a pattern names, and divides them into ranges.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, Instant};

use globset::{GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use super::ranges::{FileRange, Framing, Layout, RANGE_BYTES};
use crate::beam::{BoxError, Resumption, Source, SourceOutput, clock};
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
    pub is_incremental: bool,
}

impl Files {
    pub fn new(pattern: &str) -> Self {
        Self {
            pattern: pattern.to_owned(),
            is_shared: pattern.starts_with("gs://"),
            follows: false,
            is_incremental: false,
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

/// By the file's name within the pattern's folder.
type Known = HashMap<Vec<u8>, Progress>;

impl Source for ListRanges {
    type Item = FileRange;

    const RESUMPTION: Resumption = Resumption::Position;

    async fn run(self, mut out: SourceOutput<FileRange>) -> Result<(), BoxError> {
        let Files { pattern: text, follows, .. } = &self.files;
        let pattern = Pattern::open(text).await?;
        let mut known: Known = out.take_kept()?.into_iter().collect();
        let is_missing = !pattern.store.is_bucket() && !pattern.has_local_folder();
        if is_missing && (*follows || !known.is_empty()) {
            return Err(format!("there is no folder {}; check the path", pattern.folder).into());
        }
        let mut parts = 0;
        loop {
            let began = Instant::now();
            let objects = pattern.list().await?;
            let rest = REST_PER_LISTING * began.elapsed();
            let may_be_empty = *follows || (out.has_checkpoints() && pattern.may_be_empty());
            if objects.is_empty() && known.is_empty() && !may_be_empty {
                return Err(
                    format!("no file matches `{text}`; give a file, a folder or a glob").into()
                );
            }
            for (object, start) in unread(&pattern.store, &objects, &known)? {
                // An empty file may be one that is about to be written.
                if object.size > 0 || !follows {
                    let progress =
                        self.hand_out(&pattern, object, start, &mut parts, &mut out).await?;
                    known.extend(follows.then(|| (object.name.clone().into_bytes(), progress)));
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

/// The objects that are not read to their end, and where each goes on. It fails where going on
/// would lose records or repeat them.
fn unread<'a>(
    store: &Store,
    objects: &'a [Object],
    known: &Known,
) -> Result<Vec<(&'a Object, u64)>, String> {
    let location = |name: &[u8]| store.location(&String::from_utf8_lossy(name));
    let cut_short = |name: &[u8]| {
        format!(
            "{} was read only in part, and is gone or has changed. Put it back as it was, with its \
             time of modification, or start anew with another state path",
            location(name)
        )
    };
    let listed: HashSet<&[u8]> = objects.iter().map(|object| object.name.as_bytes()).collect();
    let mut gone = HashMap::new();
    for (name, it) in known.iter().filter(|(name, it)| it.size > 0 && !listed.contains(&name[..])) {
        if it.read < it.size {
            return Err(cut_short(name));
        }
        gone.insert((it.size, it.generation), name);
    }
    let mut unread = Vec::new();
    for object in objects {
        let (name, content) = (object.name.as_bytes(), (object.size, object.generation));
        match known.get(name).filter(|it| it.size > 0) {
            Some(it) if (it.size, it.generation) == content => {
                unread.extend((it.read < it.size).then_some((object, it.read)));
            }
            Some(it) if it.read < it.size => return Err(cut_short(name)),
            Some(_) => {
                return Err(format!(
                    "{} changed after it was read. Remove it, and put what is new in a file of \
                     another name, which appears only once it is whole",
                    location(name)
                ));
            }
            None if gone.contains_key(&content) => {
                return Err(format!(
                    "{} has the size and time of `{}`, which was read and is gone: the file was \
                     renamed, or the pattern starts in another folder. Undo that or remove the \
                     file; if it is a new one, touch it",
                    location(name),
                    String::from_utf8_lossy(gone[&content])
                ));
            }
            None => unread.push((object, 0)),
        }
    }
    Ok(unread)
}

impl ListRanges {
    /// Emits the ranges of a file from `start` on. `parts` counts the weight of the current time.
    async fn hand_out(
        &self,
        pattern: &Pattern,
        object: &Object,
        start: u64,
        parts: &mut u64,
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
            let own_parts = (bytes * FILES_A_RANGE).div_ceil(RANGE_BYTES);
            let weight = out.split_weight() / FILES_A_RANGE as usize * own_parts as usize;
            progress.read = range.end;
            out.emit(range, weight.max(1)).await;
            out.keep(object.name.as_bytes(), &progress)?;
            *parts += own_parts;
            if self.files.is_incremental && *parts >= FILES_A_RANGE {
                *parts = 0;
                out.advance_to(out.time() + 1).await;
            }
            if progress.read == progress.size {
                return Ok(progress);
            }
        }
    }
}

/// A file, a folder, or a glob. A file's or folder's own name goes before its reading as a glob.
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
        let mut folders = pattern.rmatch_indices('/').map(|(slash, _)| &pattern[..slash]);
        let existing = folders.find(|folder| Path::new(folder).is_dir()).map_or(0, str::len);
        let glob_start = pattern[existing..].find(['*', '?', '[', '{']).filter(|_| !is_folder);
        let glob_start = glob_start.map(|start| existing + start);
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

    fn has_local_folder(&self) -> bool {
        Path::new(&self.store.location("")).is_dir()
    }

    /// Whether it names files in a local folder that is there, so that none may have come yet.
    fn may_be_empty(&self) -> bool {
        let is_one_file = !self.rest.is_empty() && self.literal == self.rest.len();
        !is_one_file && self.has_local_folder()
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
