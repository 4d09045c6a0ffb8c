//! Shares the files among several readers, which workers run.
//!
//! A **lane** is one reader with its queue of files. A slice holds a [`Pull`] for each lane that may
//! have more: the names of further files, and the weight of chunks to give. Its note says how far
//! that took each file. Nobody knows a file's weight before it is unpacked, so estimates decide
//! when to pull. They only cost time if wrong: a pull never gives much more than it was asked for,
//! and a file stays in its lane until a note says that it has ended.
//!
//! # Why each record counts once
//!
//! A file is in one lane at a time. A lane answers its pulls in the order of their slices, and
//! slices finish in that order too. So the marks reach the position in the order of the file's
//! records, each after all the records before it are finished.
//!
//! A local folder may be on process 0's disk alone. So only lane 0 may say that a local file is
//! gone. Any other lane hands it back, and lane 0 goes on from the next record.

use std::collections::VecDeque;
use std::ops::Range;

use super::error::DatastreamError;
use super::pull::{Assigned, Pull, Pulled};
use super::reader::{FILE_WEIGHT, Mark, Queued, Reach};
use crate::model::{Fault, Timestamp};
use crate::source::{Slice, Work};

/// A reader unpacks about as fast as this many workers decode.
const WORKERS_A_LANE: usize = 4;
/// Fewer than a worker's fetches at once, so that no pull waits behind a later one.
const MOST_PULLS: usize = 16;
const MOST_FILES_A_LANE: usize = 4_096;
/// How many shares of a slice a lane may give while others have nothing.
const MOST_SHARES: usize = 4;
/// What a byte of a file weighs until a file has ended.
const USUAL_EXPANSION: f64 = 4.0;
const MOST_EXPANSION: f64 = 1_000.0;

pub struct Lanes {
    lanes: Vec<Lane>,
    workers: usize,
    /// The lane that was last given a file.
    turn: usize,
    /// The weight and the bytes of the files that have ended, the latest counting most.
    ended: (f64, f64),
}

#[derive(Default)]
struct Lane {
    files: VecDeque<Open>,
    /// How many of them, at the end, no pull has named yet.
    unsent: usize,
    /// The weights of the unfinished pulls.
    pulls: VecDeque<usize>,
    pulls_sent: u64,
    has_read: bool,
    /// It cannot see the folder.
    is_blind: bool,
}

struct Open {
    queued: Queued,
    /// Of the finished pulls.
    weight: usize,
    bytes: u64,
}

impl Open {
    /// About how much weight is left. Past its estimate, the more it has given the more it may give.
    fn left(&self, expansion: f64) -> usize {
        let estimate = (self.queued.file.object.size as f64 * expansion) as usize;
        estimate.abs_diff(self.weight) + FILE_WEIGHT
    }
}

impl Lanes {
    /// `None` if one reader is enough, which the source then runs itself.
    pub fn new(workers: usize, processes: usize) -> Option<Self> {
        let count = processes * (workers / processes.max(1) / WORKERS_A_LANE).max(1);
        let lanes = std::iter::repeat_with(Lane::default).take(count).collect();
        (count > 1).then_some(Self { lanes, workers, turn: 0, ended: (USUAL_EXPANSION, 1.0) })
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| lane.files.is_empty())
    }

    /// When the oldest unfinished file was written.
    pub fn oldest(&self) -> Option<Timestamp> {
        let firsts = self.lanes.iter().filter_map(|lane| lane.files.front());
        firsts.map(|open| open.queued.file.object.modified).min()
    }

    /// The workers beside a lane's reader, which the first of them runs.
    fn home(&self, lane: usize) -> Range<usize> {
        let [start, end] = [lane, lane + 1].map(|lane| lane * self.workers / self.lanes.len());
        start..end.max(start + 1)
    }

    /// The next slice. `more` gives the files that wait; if the lanes are idle after this, none do.
    pub fn pull(
        &mut self,
        weight: usize,
        more: impl FnMut() -> Result<Option<Queued>, Fault>,
    ) -> Result<Slice, Fault> {
        let (count, mut slice) = (self.lanes.len(), Slice::default());
        let share = (weight / count).max(1);
        // Twice, so that a reader can fetch the next pull's files ahead.
        let unasked = self.deal(2 * share, more)?;
        let busy = self.lanes.iter().filter(|lane| !lane.files.is_empty()).count().max(1);
        let weight = (weight / busy).clamp(1, MOST_SHARES * share);
        for (number, unasked) in unasked.into_iter().enumerate() {
            let home = self.home(number);
            let lane = &mut self.lanes[number];
            if (unasked == 0 && lane.unsent == 0) || lane.pulls.len() >= MOST_PULLS {
                continue;
            }
            let files = lane.files.range(lane.files.len() - lane.unsent..);
            let files = files.map(|open| assigned(&open.queued)).collect();
            // Chunks cross the network only where workers would otherwise stand idle.
            let decoders = if 2 * busy <= count { 0..self.workers } else { home.clone() };
            let pull = Pull { lane: number, number: lane.pulls_sent, files, weight, decoders };
            let task = bincode::serialize(&pull).map_err(DatastreamError::garbled)?;
            slice.work.push(Work::FetchOn { worker: home.start, task });
            slice.weight += weight;
            lane.pulls.push_back(weight);
            (lane.unsent, lane.pulls_sent) = (0, lane.pulls_sent + 1);
        }
        Ok(slice)
    }

    /// Gives files to the emptiest lanes until each has `wanted`. Says how much weight each then
    /// has that no pull has asked for.
    fn deal(
        &mut self,
        wanted: usize,
        mut more: impl FnMut() -> Result<Option<Queued>, Fault>,
    ) -> Result<Vec<usize>, Fault> {
        let (count, (weight, bytes)) = (self.lanes.len(), self.ended);
        let expansion = (weight / bytes.max(1.0)).min(MOST_EXPANSION);
        let left = |lane: &Lane| lane.files.iter().map(|it| it.left(expansion)).sum::<usize>();
        let asked = |lane: &Lane| lane.pulls.iter().sum::<usize>();
        let mut unasked: Vec<_> =
            self.lanes.iter().map(|lane| left(lane).saturating_sub(asked(lane))).collect();
        loop {
            let has_room = |at: &usize| {
                let lane = &self.lanes[*at];
                !lane.is_blind && lane.files.len() < MOST_FILES_A_LANE && unasked[*at] < wanted
            };
            let in_turn = (1..=count).map(|step| (self.turn + step) % count);
            let Some(at) = in_turn.filter(has_room).min_by_key(|&at| unasked[at]) else { break };
            let Some(queued) = more()? else { break };
            let open = Open { queued, weight: 0, bytes: 0 };
            unasked[at] += open.left(expansion);
            self.lanes[at].add(open);
            self.turn = at;
        }
        Ok(unasked)
    }

    /// Takes the notes of the oldest slice, and gives what it adds to the position.
    pub fn finished(&mut self, notes: &[Vec<u8>]) -> Result<Vec<Mark>, Fault> {
        let mut all = Vec::new();
        for note in notes {
            let (lane, marks): Pulled =
                bincode::deserialize(note).map_err(DatastreamError::garbled)?;
            self.lanes.get_mut(lane).and_then(|it| it.pulls.pop_front()).ok_or_else(stray)?;
            for mark in marks {
                all.extend(self.follow(lane, mark)?);
            }
        }
        Ok(all)
    }

    fn follow(&mut self, number: usize, mut mark: Mark) -> Result<Option<Mark>, Fault> {
        let lane = &mut self.lanes[number];
        let open = lane.files.pop_front_if(|open| open.queued.file.id == mark.file);
        let mut open = open.ok_or_else(stray)?;
        if let Reach::Unseen = mark.reach {
            if !lane.has_read && !std::mem::replace(&mut lane.is_blind, true) {
                let (file, worker) = (open.queued.file.location(), self.home(number).start);
                tracing::warn!(
                    "worker {worker} cannot read {file}, so process 0 reads its share of the \
                     files; put `source.path` in GCS, or on a disk that all processes share"
                );
            }
            self.lanes[0].add(open);
            return Ok(None);
        }
        // A file that was handed back is read from its start again.
        mark.bytes = mark.bytes.min(mark.object.size - open.bytes);
        (open.weight, open.bytes) = (open.weight + mark.weight, open.bytes + mark.bytes);
        lane.has_read = true;
        match mark.reach {
            Reach::Record(next) => {
                open.queued.next_record = next;
                lane.files.push_front(open);
            }
            _ => {
                let fade = |old: f64, new: f64| 0.95 * old + new;
                let (weight, bytes) = self.ended;
                self.ended = (fade(weight, open.weight as f64), fade(bytes, open.bytes as f64));
            }
        }
        Ok(Some(mark))
    }
}

impl Lane {
    fn add(&mut self, open: Open) {
        self.files.push_back(open);
        self.unsent += 1;
    }
}

fn assigned(&Queued { ref file, next_record, is_rewritten }: &Queued) -> Assigned {
    let bucket = file.store.is_bucket().then(|| file.store.location(""));
    Assigned { id: file.id, bucket, object: file.object.clone(), next_record, is_rewritten }
}

fn stray() -> DatastreamError {
    DatastreamError::garbled("a reader tells of work that it was not given")
}
