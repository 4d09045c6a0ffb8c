//! Turns the records of one commit timestamp into changes.
//!
//! TiDB logs one net change for each key, and TiCDC splits some into a delete and an insert. So of
//! two records for one key at one timestamp, the one that leaves a row is always the newer.

use std::sync::Arc;

use foldhash::HashMap;

use super::lines::{Line, Lines};
use super::stream::{Decoded, Item};
use crate::format::Chunk;
use crate::format::ticdc::{Protocol, Record};
use crate::model::{Change, Op, Row, Shape, Version};
use crate::source::{Draft, Work};

/// A version's `row`, in the order of what can happen at one commit timestamp.
const DELETE: u64 = 1;
const UPSERT: u64 = 2;
pub const SCHEMA_CHANGE: u64 = 3;

/// The commit timestamps of which more records may follow, highest first.
///
/// A writer that stopped within a transaction is followed by one that starts further back. That
/// transaction stays open beneath the replay, which brings the rest of it.
#[derive(Default)]
pub struct Commits {
    open: Vec<Commit>,
    weight: usize,
    /// Lines that the draft has been given, and that [`Commits::deal`] has yet to add to its work.
    undealt: Vec<(Vec<Line>, bool)>,
    /// Records have been given out since none was open, so this is no place to resume or settle.
    pub is_inside: bool,
}

/// The records read so far of one commit timestamp.
#[derive(Default)]
struct Commit {
    commit_ts: u64,
    weight: usize,
    /// It is too large for one slice, and some of it has been given out.
    is_cut: bool,
    items: Vec<Item>,
}

type Key = (String, String, Row);

impl Commits {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// What cannot be decoded has no timestamp, and stays with the records around it.
    pub fn add(&mut self, item: Item) {
        let size =
            |record: &Record| 3 * record.row.size() + record.before.as_ref().map_or(0, Row::size);
        let size = match &item {
            Item::Decoded(decoded) => decoded.content.as_ref().map_or(0, size),
            Item::Line(line) => line_weight(line),
        };
        let (commit_ts, weight) = (item.commit_ts(), Change::OVERHEAD + size);
        self.weight += weight;
        match self.open.last_mut() {
            Some(last) if commit_ts == 0 || commit_ts == last.commit_ts => {
                last.weight += weight;
                last.items.push(item);
            }
            _ => self.open.push(Commit { commit_ts, weight, is_cut: false, items: vec![item] }),
        }
    }

    /// Gives the draft those that are whole now that `next` follows, and the rest too if it weighs
    /// `most`. Returns the highest timestamp given, if it gave any.
    pub fn give(&mut self, next: Option<u64>, most: usize, draft: &mut Draft) -> Option<u64> {
        let is_whole = |commit: &mut Commit| next.is_none_or(|next| commit.commit_ts < next.max(1));
        let mut given = None;
        while let Some(mut commit) = self.open.pop_if(is_whole) {
            self.weight -= commit.weight;
            self.undealt.extend(commit.give(draft));
            given = Some(commit.commit_ts);
        }
        if self.weight >= most {
            self.weight = 0;
            for commit in self.open.iter_mut().rev() {
                commit.is_cut = true;
                self.undealt.extend(commit.give(draft));
                given = Some(commit.commit_ts);
            }
        }
        self.is_inside = !self.open.is_empty() && (self.is_inside || given.is_some());
        given
    }

    /// Completes a draft.
    pub fn deal(&mut self, workers: usize, draft: &mut Draft) {
        let shares = Lines::deal(std::mem::take(&mut self.undealt), workers);
        draft.slice.work.extend(shares.into_iter().map(Work::Lines));
    }
}

/// The line itself, or three copies of its values. A short one of JSON is mostly names and types.
fn line_weight(line: &Line) -> usize {
    let framing = if line.origin.encoding.protocol == Protocol::Csv { 0 } else { 1 << 10 };
    line.bytes.len() + 2 * line.bytes.len().saturating_sub(framing)
}

impl Commit {
    /// Gives back the lines that are for a worker. A feed has either those or decoded records.
    fn give(&mut self, draft: &mut Draft) -> Option<(Vec<Line>, bool)> {
        let (mut records, mut lines) = (Vec::new(), Vec::new());
        for item in std::mem::take(&mut self.items) {
            match item {
                Item::Decoded(record) => records.push(record),
                Item::Line(line) => {
                    draft.slice.weight += Change::OVERHEAD + line_weight(&line);
                    lines.push(line);
                }
            }
        }
        self.weight = 0;
        add_commit(draft, records, self.is_cut);
        (!lines.is_empty()).then_some((lines, self.is_cut))
    }
}

/// Adds the records of one commit timestamp, or a part of them if it `is_cut`.
pub fn add_commit(draft: &mut Draft, mut records: Vec<Decoded>, is_cut: bool) {
    join_halves(&mut records);
    for Decoded { place, number, content } in records {
        match content {
            Err(content) => {
                let chunk = Chunk { place, first_record: number, stream: None, content };
                draft.slice.weight += Change::OVERHEAD;
                draft.slice.work.push(Work::Chunk(chunk));
            }
            Ok(mut record) => {
                // Another part of the transaction may have given the old key to another row.
                if is_cut && old_key(&record).is_some() {
                    let row = record.before.take().unwrap_or_default();
                    let delete = Record { op: Op::Delete, row, ..record.clone() };
                    add_record(draft, delete, &format!("{place} (old key)").into(), number);
                }
                add_record(draft, record, &place, number);
            }
        }
    }
}

/// A delete whose key is written again becomes a copy of that write, so that it counts as
/// superseded and no cascade starts from it. Likewise, an update whose old key is written again
/// loses its old row, so that it does not delete that key.
fn join_halves(items: &mut [Decoded]) {
    let records = || items.iter().filter_map(|item| item.content.as_ref().ok());
    if items.len() == 1
        || !records().any(|record| record.op == Op::Delete || old_key(record).is_some())
    {
        return;
    }
    let mut written = HashMap::default();
    for (index, item) in items.iter().enumerate() {
        if let Ok(record @ Record { op: Op::Insert | Op::Update, .. }) = &item.content {
            written.extend(key(&record.shape, &record.row).map(|key| (key, index)));
        }
    }
    for index in 0..items.len() {
        let Ok(record) = &items[index].content else { continue };
        let gone =
            if record.op == Op::Delete { key(&record.shape, &record.row) } else { old_key(record) };
        let Some(Ok(write)) = gone.and_then(|key| written.get(&key)).map(|&at| &items[at].content)
        else {
            continue;
        };
        let kept = if record.op == Op::Delete { write } else { record };
        items[index].content = Ok(Record { before: None, ..kept.clone() });
    }
}

fn key(shape: &Shape, row: &Row) -> Option<Key> {
    let positions =
        shape.positions(&shape.primary_key).filter(|positions| !positions.is_empty())?;
    Some((shape.schema.clone(), shape.table.clone(), row.view().pick(&positions)))
}

/// The key that an update took its row from, if that is another.
fn old_key(record: &Record) -> Option<Key> {
    let old = key(&record.shape, record.before.as_ref()?);
    old.filter(|old| key(&record.shape, &record.row).as_ref() != Some(old))
}

fn add_record(draft: &mut Draft, record: Record, place: &Arc<str>, number: u64) {
    let Record { commit_ts, op, shape, row, before } = record;
    let version = Version::logged(0, commit_ts, if op == Op::Delete { DELETE } else { UPSERT });
    draft.add(&shape, place, [Change { before, ..Change::new(op, version, row, number) }]);
}
