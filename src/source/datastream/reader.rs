//! Reads queued files one after another, fetching their pieces ahead of need.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::finder::File;
use super::position::FileId;
use crate::format::datastream::{Cut, Cutter, Plans, Step};
use crate::format::{Chunk, Content};
use crate::model::{Change, Fault, Timestamp};
use crate::store::{Generation, Object, StoreError};

/// From a local folder, and from a bucket, whose answers take longer.
const PIECE_BYTES: [u64; 2] = [1 << 20, 2 << 20];
const MOST_BYTES_AHEAD: [u64; 2] = [2 << 20, 16 << 20];
const MOST_PIECES_AHEAD: usize = 64;
/// What a file weighs beside its changes, so that a slice of tiny ones stays within its memory.
pub const FILE_WEIGHT: usize = 2 << 10;
/// Chunks for each worker in a slice, so that the workers end close together.
const CHUNKS_A_WORKER: usize = 2;

/// How far a file was taken.
#[derive(Serialize, Deserialize)]
pub struct Mark {
    pub file: FileId,
    pub reach: Reach,
    /// The bytes of the file that were read since its last mark.
    pub bytes: u64,
    /// The weight of the chunk that took it there.
    pub weight: usize,
    pub object: Object,
}

#[derive(Serialize, Deserialize)]
pub enum Reach {
    /// Up to this record.
    Record(u64),
    End,
    /// It was replaced while it was being read.
    Nowhere,
    /// It is not as it was listed, but this machine's folder may be another than the lister's.
    Unseen,
}

/// One reader's share of a slice.
#[derive(Default)]
pub struct Gathered {
    pub chunks: Vec<Chunk>,
    pub marks: Vec<Mark>,
    pub weight: usize,
}

#[derive(Default)]
pub struct Reader {
    stream: Option<Arc<str>>,
    /// It reads for `check`, which only looks at the records.
    is_sample: bool,
    /// See [`Reach::Unseen`].
    is_away: bool,
    plans: Plans,
    files: VecDeque<Queued>,
    /// Cuts the first file into chunks.
    cutter: Option<Cutter>,
    pieces: VecDeque<Piece>,
    /// The next piece to fetch: its file's place in the queue, and its offset.
    ahead: (usize, u64),
    bytes_ahead: u64,
    /// How many of the first file's bytes were fed to the cutter, and how many were marked.
    fed: u64,
    marked: u64,
}

pub struct Queued {
    pub file: File,
    pub next_record: u64,
    pub is_rewritten: bool,
}

struct Piece {
    file: FileId,
    size: u64,
    task: AbortOnDropHandle<Result<Option<(Bytes, Generation)>, StoreError>>,
}

impl Queued {
    fn is_local(&self) -> bool {
        !self.file.store.is_bucket()
    }

    /// A file that is read a second time gets another name, so that its letters get other ids.
    fn place(&self) -> Arc<str> {
        match (self.file.location(), self.is_rewritten) {
            (location, true) => format!("{location}@{}", self.file.object.generation.0).into(),
            (location, false) => location.into(),
        }
    }
}

impl Reader {
    pub fn new(stream: Option<&str>) -> Self {
        Self { stream: stream.map(Into::into), ..Self::default() }
    }

    pub fn for_sample(stream: Option<&str>) -> Self {
        Self { is_sample: true, ..Self::new(stream) }
    }

    pub fn away_from_lister(self) -> Self {
        Self { is_away: true, ..self }
    }

    pub fn queue(&mut self, file: Queued) {
        self.files.push_back(file);
    }

    /// Chunks of about `weight` in all, for so many workers. `more` gives further files; if the
    /// reader is idle after this, it has none.
    pub async fn gather(
        &mut self,
        weight: usize,
        workers: usize,
        deadline: Instant,
        mut more: impl FnMut() -> Result<Option<Queued>, Fault>,
    ) -> Result<Gathered, Fault> {
        let (mut all, share) = (Gathered::default(), weight / (workers.max(1) * CHUNKS_A_WORKER));
        loop {
            while self.files.len() <= MOST_PIECES_AHEAD
                && let Some(file) = more()?
            {
                self.queue(file);
            }
            if all.weight >= weight.max(1) || (Instant::now() >= deadline && !all.marks.is_empty())
            {
                return Ok(all);
            }
            let is_unsure = self.is_away && self.files.front().is_some_and(Queued::is_local);
            let (cut, mut mark) = match self.next(share.min(weight - all.weight), deadline).await {
                Ok(Some(next)) => next,
                Ok(None) => return Ok(all),
                Err(_) if is_unsure => (None, self.mark(Reach::Unseen)),
                Err(error) => return Err(error.into()),
            };
            if let Some(cut) = cut {
                mark.weight = cut.weight;
                all.weight += cut.weight + FILE_WEIGHT;
                all.chunks.push(cut.chunk);
            }
            all.marks.push(mark);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.files.is_empty()
    }

    /// When the file that is next was written.
    pub fn oldest(&self) -> Option<Timestamp> {
        self.files.front().map(|queued| queued.file.object.modified)
    }

    /// The next chunk, of about `weight`, or the end of a file. Gives `None` if the queue is empty
    /// or the deadline has passed.
    pub async fn next(
        &mut self,
        weight: usize,
        deadline: Instant,
    ) -> Result<Option<(Option<Cut>, Mark)>, StoreError> {
        loop {
            self.fetch_ahead();
            let Some(queued) = self.files.front_mut() else { return Ok(None) };
            let cutter = self.cutter.get_or_insert_with(|| {
                let cutter = Cutter::new(queued.place(), self.stream.clone(), queued.next_record);
                if self.is_sample { cutter.unproven() } else { cutter }
            });
            match cutter.step(&mut self.plans, weight) {
                Step::Cut(cut) => {
                    queued.next_record = cut.next_record;
                    let reach = Reach::Record(cut.next_record);
                    return Ok(Some((Some(cut), self.mark(reach))));
                }
                Step::Done => return Ok(Some((None, self.mark(Reach::End)))),
                Step::Busy if Instant::now() >= deadline => return Ok(None),
                Step::Busy => continue,
                // Each piece's generation is checked, so these are the bytes that were proven.
                Step::Rewind => {
                    self.pieces.clear();
                    (self.ahead, self.bytes_ahead, self.fed) = ((0, 0), 0, 0);
                    continue;
                }
                Step::Hungry => {}
            }
            let Some(piece) = self.pieces.front_mut() else { return Ok(None) };
            let Ok(fetched) = tokio::time::timeout_at(deadline, &mut piece.task).await else {
                return Ok(None);
            };
            let size = piece.size;
            self.pieces.pop_front();
            self.bytes_ahead -= size;
            match fetched?? {
                Some((bytes, generation))
                    if generation == queued.file.object.generation
                        && bytes.len() as u64 == size =>
                {
                    self.fed += size;
                    cutter.feed(bytes, self.fed == queued.file.object.size);
                }
                _ if self.is_away && queued.is_local() => {
                    return Ok(Some((None, self.mark(Reach::Unseen))));
                }
                Some(_) => return Ok(Some((None, self.mark(Reach::Nowhere)))),
                None => {
                    let letter = vanished(queued);
                    return Ok(Some((Some(letter), self.mark(Reach::End))));
                }
            }
        }
    }

    fn fetch_ahead(&mut self) {
        while self.pieces.len() < MOST_PIECES_AHEAD
            && let (index, start) = self.ahead
            && let Some(Queued { file, .. }) = self.files.get(index)
            && let kind = usize::from(file.store.is_bucket())
            && self.bytes_ahead < MOST_BYTES_AHEAD[kind]
        {
            let end = file.object.size.min(start + PIECE_BYTES[kind]);
            let (store, name) = (file.store.clone(), file.object.name.clone());
            let read = async move { store.read_range(&name, start..end).await };
            let task = AbortOnDropHandle::new(tokio::spawn(read));
            self.pieces.push_back(Piece { file: file.id, size: end - start, task });
            self.bytes_ahead += end - start;
            self.ahead = if end == file.object.size { (index + 1, 0) } else { (index, end) };
        }
    }

    /// Marks the first file, and moves on to the next unless there is more of it.
    fn mark(&mut self, reach: Reach) -> Mark {
        let File { id, object, .. } = &self.files[0].file;
        let is_over = !matches!(reach, Reach::Record(_));
        let read = if is_over { object.size } else { self.fed };
        let bytes = read - self.marked;
        let mark = Mark { file: *id, reach, bytes, weight: 0, object: object.clone() };
        self.marked = read;
        if is_over {
            while let Some(piece) = self.pieces.pop_front_if(|piece| piece.file == mark.file) {
                self.bytes_ahead -= piece.size;
            }
            self.files.pop_front();
            self.ahead = self.ahead.0.checked_sub(1).map_or((0, 0), |index| (index, self.ahead.1));
            (self.cutter, self.fed, self.marked) = (None, 0, 0);
        }
        mark
    }
}

fn vanished(queued: &Queued) -> Cut {
    let (place, first_record) = (queued.place(), queued.next_record);
    let message = format!("the file was removed before it was read from record {first_record} on");
    let chunk =
        Chunk { place, first_record, stream: None, content: Content::damaged(message, &[]) };
    Cut { chunk, next_record: first_record + 1, weight: Change::OVERHEAD }
}
