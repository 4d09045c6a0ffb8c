//! The set of files that were read, and how far those that were begun.
//!
//! The checkpoint holds a small head. Older entries lie in segments that never change: a header,
//! then 16 bytes a file. A new segment absorbs those before it that are not twice its size, so
//! there are few segments and each entry is rewritten only a few times.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::model::{Fault, Timestamp};
use crate::source::files::{bad_position, read_position};
use crate::store::{Generation, Object, Store};

const FORMAT: u32 = 1;
const SEGMENT_HEADER: &[u8] = b"spanferry files 1\n";
const SEGMENT_PREFIX: &str = "files-";
/// More finished files than this move from the head to a segment.
const MOST_RECENT: usize = 64;

/// A hash of a file's name, then one of its name, size and generation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct FileId(u128);

impl FileId {
    pub fn new(name: &str, size: u64, generation: Generation) -> Self {
        let content = xxh3_64(&[size.to_le_bytes(), generation.0.to_le_bytes()].concat());
        let (name, version) =
            (xxh3_64(name.as_bytes()), xxh3_64_with_seed(name.as_bytes(), content));
        Self(u128::from(name) << 64 | u128::from(version))
    }
}

impl From<FileId> for String {
    fn from(id: FileId) -> Self {
        format!("{:032x}", id.0)
    }
}

impl TryFrom<String> for FileId {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Head {
    format: u32,
    segments: Vec<Segment>,
    recent: Vec<FileId>,
    begun: BTreeMap<FileId, Begun>,
}

/// A file that is partly read.
#[derive(Serialize, Deserialize)]
struct Begun {
    name: String,
    size: u64,
    generation: Generation,
    next_record: u64,
}

#[derive(Serialize, Deserialize)]
struct Segment {
    name: String,
    files: usize,
}

pub struct Position {
    head: Head,
    /// The same as the head's.
    recent: BTreeSet<FileId>,
    /// The entries of the segments, each segment's sorted.
    stored: Vec<FileId>,
    store: Store,
    generation: u64,
    segments_written: u64,
    /// Whether the store may hold segments that the head does not name.
    has_litter: bool,
}

impl Position {
    pub async fn load(
        head: Option<serde_json::Value>,
        store: Store,
        generation: u64,
    ) -> Result<Self, Fault> {
        let head = match head {
            None => Head { format: FORMAT, ..Head::default() },
            Some(head) => read_position(&head, "Datastream", FORMAT)?,
        };
        let mut stored = Vec::new();
        for Segment { name, files } in &head.segments {
            let (bytes, _) = store.read(name).await?.unzip();
            let entries = bytes.as_ref().and_then(|bytes| bytes.strip_prefix(SEGMENT_HEADER));
            match entries.map(<[u8]>::as_chunks) {
                Some((entries, [])) if entries.len() == *files => {
                    stored.extend(entries.iter().map(|&entry| FileId(u128::from_be_bytes(entry))));
                    let start = stored.len() - files;
                    stored[start..].sort_unstable();
                }
                _ => {
                    let cause = format!("{} is missing or damaged", store.location(name));
                    return Err(bad_position(cause));
                }
            }
        }
        let recent = head.recent.iter().copied().collect();
        Ok(Self { head, recent, stored, store, generation, segments_written: 0, has_litter: true })
    }

    pub fn has_read(&self, file: FileId) -> bool {
        self.has_read_between(file, file)
    }

    /// Whether any content under this file's name was read.
    pub fn knows_name(&self, file: FileId) -> bool {
        let any = u128::from(u64::MAX);
        self.has_read_between(FileId(file.0 & !any), FileId(file.0 | any))
    }

    fn has_read_between(&self, first: FileId, last: FileId) -> bool {
        let mut rest = &self.stored[..];
        let is_stored = self.head.segments.iter().any(|segment| {
            let entries;
            (entries, rest) = rest.split_at(segment.files);
            entries.get(entries.partition_point(|id| *id < first)).is_some_and(|id| *id <= last)
        });
        is_stored || self.recent.range(first..=last).next().is_some()
    }

    pub fn next_record(&self, file: FileId) -> u64 {
        self.head.begun.get(&file).map_or(1, |begun| begun.next_record)
    }

    /// The files that are partly read.
    pub fn begun(&self) -> Vec<Object> {
        let object = |&Begun { ref name, size, generation, .. }| {
            let (name, modified) = (name.clone(), Timestamp::now());
            Object { name, size, generation, modified }
        };
        self.head.begun.values().map(object).collect()
    }

    pub fn begin(&mut self, file: FileId, object: Object, next_record: u64) {
        let Object { name, size, generation, .. } = object;
        self.head.begun.insert(file, Begun { name, size, generation, next_record });
    }

    pub fn abandon(&mut self, file: FileId) {
        self.head.begun.remove(&file);
    }

    pub fn finish(&mut self, file: FileId) {
        // Whatever had its name before is gone.
        self.head.begun.retain(|begun, _| begun.0 >> 64 != file.0 >> 64);
        if !self.has_read(file) {
            self.recent.insert(file);
            self.head.recent.push(file);
        }
    }

    /// The position for a checkpoint. The segments that it names are durable.
    pub async fn head(&mut self) -> Result<serde_json::Value, Fault> {
        if self.head.recent.len() > MOST_RECENT {
            self.write_segment().await?;
        }
        serde_json::to_value(&self.head).map_err(bad_position)
    }

    async fn write_segment(&mut self) -> Result<(), Fault> {
        let (mut kept, mut files) = (&self.head.segments[..], self.head.recent.len());
        while let [earlier @ .., last] = kept
            && last.files < 2 * files
        {
            (kept, files) = (earlier, files + last.files);
        }
        let absorbed = &self.stored[self.stored.len() + self.head.recent.len() - files..];
        let mut bytes = SEGMENT_HEADER.to_vec();
        bytes.extend(absorbed.iter().chain(&self.head.recent).flat_map(|id| id.0.to_be_bytes()));
        self.segments_written += 1;
        let name = format!("{SEGMENT_PREFIX}{}-{}", self.generation, self.segments_written);
        self.store.write(&name, bytes.into()).await?;

        self.has_litter |= !absorbed.is_empty();
        self.head.segments.truncate(kept.len());
        self.head.segments.push(Segment { name, files });
        self.stored.extend(std::mem::take(&mut self.head.recent));
        let start = self.stored.len() - files;
        self.stored[start..].sort_unstable();
        self.recent.clear();
        Ok(())
    }

    /// Removes the segments that the head, now saved, no longer needs. Those of a later run stay.
    pub async fn tidy(&mut self) -> Result<(), Fault> {
        if self.has_litter {
            for object in self.store.list(SEGMENT_PREFIX).await? {
                let generation = object.name.split('-').nth(1).and_then(|text| text.parse().ok());
                if generation.is_some_and(|generation: u64| generation <= self.generation)
                    && self.head.segments.iter().all(|segment| segment.name != object.name)
                {
                    self.store.delete(&object.name).await?;
                }
            }
            self.has_litter = false;
        }
        Ok(())
    }
}
