//! Records that a worker parses. The source needs only their commit timestamps, which
//! take a small part of the time to find.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::commit::add_commit;
use super::stream::{Decoded, read_record};
use crate::format::ticdc::{Encoding, Header, RecordReader, Table};
use crate::model::Fault;
use crate::source::{Draft, Work};

/// All that it takes to parse a file's lines.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub place: Arc<str>,
    pub encoding: Arc<Encoding>,
    pub table: Arc<Table>,
    /// The last one before them, in CSV.
    pub header: Option<Header>,
}

impl Origin {
    pub fn reader(&self) -> RecordReader {
        let mut reader = RecordReader::new(self.encoding.clone(), self.table.clone());
        reader.header.clone_from(&self.header);
        reader
    }
}

pub struct Line {
    pub origin: Arc<Origin>,
    pub number: u64,
    pub commit_ts: u64,
    pub bytes: Bytes,
}

/// The lines of some commit timestamps. One worker gets all that a slice has of each, since the
/// halves of a split update must meet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lines {
    origins: Vec<Arc<Origin>>,
    /// Each with its place in `origins`, and its number there.
    lines: Vec<(usize, u64, Bytes)>,
    /// How many lines each commit has, and whether other slices have more of it.
    commits: Vec<(usize, bool)>,
}

impl Lines {
    /// Shares commits among so many workers. Each comes with whether it is cut.
    pub fn deal(commits: Vec<(Vec<Line>, bool)>, workers: usize) -> Vec<Self> {
        let count: usize = commits.iter().map(|(lines, _)| lines.len()).sum();
        let (share, mut all) = (count.div_ceil(workers.max(1)), Vec::new());
        let (mut open, mut places) = (Self::default(), HashMap::default());
        for (lines, is_cut) in commits {
            open.commits.push((lines.len(), is_cut));
            for Line { origin, number, bytes, .. } in lines {
                let place = *places.entry(Arc::as_ptr(&origin).addr()).or_insert_with(|| {
                    open.origins.push(origin);
                    open.origins.len() - 1
                });
                open.lines.push((place, number, bytes));
            }
            if open.lines.len() >= share {
                all.push(std::mem::take(&mut open));
                places.clear();
            }
        }
        all.extend((!open.lines.is_empty()).then_some(open));
        all
    }

    /// Their changes, and a chunk for each line that cannot be decoded.
    pub fn parse(self) -> Result<Vec<Work>, Fault> {
        let mut readers: Vec<_> = self.origins.iter().map(|origin| origin.reader()).collect();
        let (mut draft, mut lines) = (Draft::new(1, usize::MAX), self.lines.into_iter());
        for (count, is_cut) in self.commits {
            let mut records = Vec::with_capacity(count);
            for (origin, number, bytes) in lines.by_ref().take(count) {
                let place = &self.origins[origin].place;
                let content = read_record(&mut readers[origin], &bytes, place, number)?;
                records.extend(content.map(|content| Decoded {
                    place: place.clone(),
                    number,
                    content,
                }));
            }
            add_commit(&mut draft, records, is_cut);
        }
        Ok(draft.slice.work)
    }
}
