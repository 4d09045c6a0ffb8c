//! The records of one writer's files, in the order in which it wrote them.
//!
//! A file's number does not identify it: a changefeed that finds no index starts again at 1. So the
//! cursor also remembers what it has read, and goes back to the first file if that has changed.
//! Reading a record twice is harmless, since the target's guard supersedes it.

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::error::{TicdcError, incomplete};
use super::lines::{Line, Origin};
use super::listing::{Index, Listing};
use crate::format::ticdc::{Encoding, Record, RecordError, RecordReader};
use crate::format::{Content, LARGEST_RECORD};
use crate::model::Fault;
use crate::store::{Generation, Store, StoreError};

/// A file without its last line end counts as whole once it has not changed for this long.
const STANDSTILL: Duration = Duration::from_secs(1);
/// How much of a file is searched for its first record.
const FIRST_RECORD: u64 = 1 << 20;

/// Where a stream goes on. Format 1 stored only the first two fields, as an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    file: u64,
    /// The next record to read, counted from 1 within its file.
    record: u64,
    /// A hash of the file's earlier records. A partial file may be completed, which changes its
    /// generation but not this.
    #[serde(skip_serializing_if = "Option::is_none")]
    digest: Option<u64>,
    /// The generations of the first and the last of the files that were read to their end.
    first: Option<Generation>,
    last: Option<Generation>,
    /// Other files were read under the same names before.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_rewritten: bool,
}

impl Default for Cursor {
    fn default() -> Self {
        Self::at_file(1)
    }
}

impl Cursor {
    pub fn at_file(file: u64) -> Self {
        Self { file, record: 1, digest: None, first: None, last: None, is_rewritten: false }
    }

    /// The start of the next file, once this one has been read to its end in that generation.
    fn after_file(self, generation: Generation) -> Self {
        let first = if self.file == 1 { Some(generation) } else { self.first };
        Self { file: self.file + 1, record: 1, digest: None, first, last: Some(generation), ..self }
    }
}

/// What all streams share.
#[derive(Clone)]
pub struct Access {
    pub store: Store,
    pub encoding: Arc<Encoding>,
    /// Bounds the reads in flight.
    pub reads: Arc<Semaphore>,
    /// How many bytes a stream reads at a time.
    pub piece: u64,
    /// Whether workers parse the records.
    pub is_shared: bool,
    /// The last one, for CSV alone. It is older than any read of a file that it covers.
    pub listing: Option<Arc<Listing>>,
}

impl Access {
    fn checkpoint(&self) -> Option<u64> {
        self.listing.as_ref()?.checkpoint
    }
}

pub enum Item {
    Decoded(Decoded),
    Line(Line),
}

pub struct Decoded {
    pub place: Arc<str>,
    pub number: u64,
    pub content: Result<Record, Content>,
}

impl Item {
    /// What cannot be decoded has no place in the order, so it goes first.
    pub fn commit_ts(&self) -> u64 {
        match self {
            Self::Decoded(it) => it.content.as_ref().map_or(0, |record| record.commit_ts),
            Self::Line(line) => line.commit_ts,
        }
    }
}

/// Gives `None` for what is no record, such as a header.
pub fn read_record(
    reader: &mut RecordReader,
    bytes: &[u8],
    place: &str,
    number: u64,
) -> Result<Option<Result<Record, Content>>, TicdcError> {
    match reader.read(bytes) {
        Ok(record) => Ok(record.map(Ok)),
        Err(RecordError::Invalid(cause)) => {
            Ok(Some(Err(Content::damaged(cause, bytes.trim_ascii_end()))))
        }
        Err(RecordError::Unstated { key, cause }) => {
            Err(TicdcError::Unstated { file: place.into(), record: number, key, cause })
        }
        Err(RecordError::NoCommitTs) => {
            Err(TicdcError::NoCommitTs { file: place.into(), protocol: reader.protocol() })
        }
    }
}

pub struct Stream {
    pub index: Index,
    /// See [`Listing::redefined_spans`].
    pub redefined: Vec<Range<u64>>,
    cursor: Cursor,
    head: Option<Item>,
    file: Option<File>,
    /// The piece that is being read: the open file's next, or the next file's first.
    ahead: Option<Piece>,
    /// Since when the file has been known to lack its last line end.
    unended: Option<(Generation, Instant)>,
}

struct File {
    origin: Arc<Origin>,
    reader: RecordReader,
    buffer: BytesMut,
    generation: Generation,
    offset: u64,
    is_read: bool,
    /// It is known not to be cut off in its last value.
    is_whole: bool,
    /// The number of the buffer's first record.
    record: u64,
    /// A hash of the records before that one.
    digest: u64,
}

/// What a stream needs before it can decode more.
enum Need {
    Nothing,
    Bytes,
    /// That the file's last record, which has this commit timestamp, is not cut off.
    Proof(u64),
}

struct Piece {
    size: u64,
    task: AbortOnDropHandle<Result<Option<(Bytes, Generation)>, StoreError>>,
}

impl File {
    fn item(
        &mut self,
        bytes: BytesMut,
        number: u64,
        access: &Access,
    ) -> Result<Option<Item>, TicdcError> {
        let (is_shared, checkpoint) = (access.is_shared, access.checkpoint());
        // A CSV record that is not due is parsed here. Its fourth field may be no timestamp, and it
        // would then hold its stream back for good.
        let is_due = |commit_ts: &u64| access.listing.is_none() || Some(*commit_ts) < checkpoint;
        let skimmed = is_shared.then(|| self.origin.encoding.skim(&bytes)).flatten();
        let commit_ts = match skimmed.filter(is_due) {
            Some(commit_ts) => commit_ts,
            None => {
                let place = self.origin.place.clone();
                let content = read_record(&mut self.reader, &bytes, &place, number)?;
                match content.map(|content| Item::Decoded(Decoded { place, number, content })) {
                    // It goes to the worker all the same, to be with the rest of its commit.
                    Some(item) if is_shared => item.commit_ts(),
                    item => return Ok(item),
                }
            }
        };
        if self.origin.header != self.reader.header {
            Arc::make_mut(&mut self.origin).header.clone_from(&self.reader.header);
        }
        let (origin, bytes) = (self.origin.clone(), bytes.freeze());
        Ok(Some(Item::Line(Line { origin, number, commit_ts, bytes })))
    }
}

impl Stream {
    pub fn new(index: Index, cursor: Cursor) -> Self {
        let (head, file, ahead, unended) = Default::default();
        Self { index, redefined: Vec::new(), cursor, head, file, ahead, unended }
    }

    /// Takes up a new listing, and starts over if that shows other files than those that were read.
    pub fn follow(&mut self, index: &Index, listing: &Listing) {
        (self.index, self.redefined) = (index.clone(), listing.redefined_spans(index));
        let listed = |file: u64| listing.generation(&index.sequence.path(file));
        let differs = |file: u64, read: Option<Generation>| {
            read.zip(listed(file)).is_some_and(|(read, listed)| read != listed)
        };
        let Cursor { file, record, first, last, .. } = self.cursor;
        let finished = file.saturating_sub(1);
        let reached = if record > 1 { file } else { finished };
        if index.newest < reached || differs(1, first) || differs(finished, last) {
            return self.start_over(&listing.store);
        }
        if differs(file, self.file.as_ref().map(|open| open.generation)) {
            // It is opened again, and its digest decides.
            (self.head, self.file, self.ahead) = (None, None, None);
        }
        if finished > 0 && last.is_none() {
            // Format 1 has no generations, so the files as they are now stand for what was read.
            (self.cursor.first, self.cursor.last) = (first.or(listed(1)), listed(finished));
        }
    }

    fn start_over(&mut self, store: &Store) {
        tracing::warn!(
            "the files of {} are not those that were read, so they are read from the first on",
            store.location(&self.index.sequence.index_path())
        );
        self.cursor = Cursor { is_rewritten: true, ..Cursor::default() };
        (self.head, self.file, self.ahead) = (None, None, None);
    }

    /// Where to resume after what has been taken.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    pub fn has_files(&self) -> bool {
        self.cursor.file <= self.index.newest
    }

    pub fn take(&mut self) -> Option<Item> {
        let item = self.head.take()?;
        let (Item::Decoded(Decoded { number, .. }) | Item::Line(Line { number, .. })) = &item;
        self.cursor.record = number + 1;
        self.cursor.digest = self.file.as_ref().map(|file| file.digest);
        Some(item)
    }

    /// Starts to read what is needed next, without waiting for it.
    pub fn read_ahead(&mut self, access: &Access) {
        let (file, offset, size) = match &self.file {
            _ if self.ahead.is_some() => return,
            None => (self.cursor.file, 0, access.piece),
            Some(file) if file.is_read => (self.cursor.file + 1, 0, access.piece),
            // Doubling keeps the search for the end of a long record linear.
            Some(file) => {
                (self.cursor.file, file.offset, access.piece.max(file.buffer.len() as u64))
            }
        };
        if file <= self.index.newest {
            let (Access { store, reads, .. }, name) =
                (access.clone(), self.index.sequence.path(file));
            let task = tokio::spawn(async move {
                let _turn = reads.acquire().await;
                store.read_range(&name, offset..offset + size).await
            });
            self.ahead = Some(Piece { size, task: AbortOnDropHandle::new(task) });
        }
    }

    /// The commit timestamp of the next record, if the index names any. It is cancel-safe.
    pub async fn peek(&mut self, access: &Access) -> Result<Option<u64>, Fault> {
        while self.head.is_none() && self.has_files() {
            self.read_ahead(access);
            let step = match self.decode(access) {
                Ok(Need::Nothing) => Ok(()),
                Ok(Need::Bytes) => self.fill(access).await,
                // The row is not due, and its file is looked at again with the next listing.
                Ok(Need::Proof(commit_ts)) if access.checkpoint() <= Some(commit_ts) => break,
                Ok(Need::Proof(commit_ts)) => self.prove_whole(commit_ts, access).await,
                Err(error) => Err(error),
            };
            if let Err(error) = step {
                // The next attempt reads the file anew, and passes over what was taken.
                (self.file, self.ahead) = (None, None);
                return Err(error);
            }
        }
        Ok(self.head.as_ref().map(Item::commit_ts))
    }

    /// Decodes the next record, or moves to the next file.
    fn decode(&mut self, access: &Access) -> Result<Need, Fault> {
        let Some(file) = &mut self.file else { return Ok(Need::Bytes) };
        let incomplete = |cause| incomplete(&file.origin.place, cause);
        let mut size = access.encoding.record_size(&file.buffer);
        if size.is_none() && file.is_read && !file.buffer.is_empty() {
            let open = file.reader.check_unended(&file.buffer).map_err(incomplete)?;
            if let Some(commit_ts) = open.filter(|_| !file.is_whole) {
                return Ok(Need::Proof(commit_ts));
            }
            // A file that is still being copied may end at such a place by chance.
            self.unended.take_if(|(generation, _)| *generation != file.generation);
            let (_, since) = self.unended.get_or_insert((file.generation, Instant::now()));
            if since.elapsed() < STANDSTILL {
                return Err(incomplete(
                    "has no line end after its last record, and may still grow",
                ));
            }
            size = Some(file.buffer.len());
        }
        let Some(size) = size else {
            return match file.is_read {
                false if file.buffer.len() > LARGEST_RECORD => {
                    Err(incomplete("has a record that does not end within 128 MiB"))
                }
                false => Ok(Need::Bytes),
                true if file.offset == 0 => Err(incomplete("is empty")),
                true if file.record < self.cursor.record => {
                    self.start_over(&access.store);
                    Ok(Need::Nothing)
                }
                true => {
                    (self.cursor, self.file) = (self.cursor.after_file(file.generation), None);
                    Ok(Need::Nothing)
                }
            };
        };
        let (bytes, number) = (file.buffer.split_to(size), file.record);
        (file.record, file.digest) = (number + 1, xxh3_64_with_seed(&bytes, file.digest));
        if file.record == self.cursor.record
            && self.cursor.digest.is_some_and(|digest| digest != file.digest)
        {
            self.start_over(&access.store);
            return Ok(Need::Nothing);
        }
        // The first record may be a header, which the others need.
        if number >= self.cursor.record || number == 1 {
            let is_taken = number < self.cursor.record;
            self.head = match file.item(bytes, number, access) {
                Ok(_) | Err(TicdcError::Unstated { .. }) if is_taken => None,
                item => item?,
            };
        }
        Ok(Need::Nothing)
    }

    /// Some releases of TiCDC index a file before they write it, so a cut one can be seen. But it
    /// moves its checkpoint past a row only once that is stored whole: in this file, or, after a
    /// crash, in one that starts again from that row or before it.
    async fn prove_whole(&mut self, commit_ts: u64, access: &Access) -> Result<(), Fault> {
        let (Some(file), Some(listing)) = (&mut self.file, &access.listing) else { return Ok(()) };
        for (name, table) in listing.successors(&self.index, self.cursor.file) {
            let start = access.store.read_range(&name, 0..FIRST_RECORD).await?;
            let reader = RecordReader::new(access.encoding.clone(), table);
            if start.and_then(|(bytes, _)| reader.first_commit_ts(&bytes)) <= Some(commit_ts) {
                let cause = format!(
                    "has no line end after its last value, which a crash may have cut off, since \
                     {name} may repeat that row (if it is whole, add the line end)"
                );
                return Err(incomplete(&file.origin.place, &cause));
            }
        }
        tracing::warn!(
            "{} has no line end after its last value, which is read as it stands. If the file is a \
             copy, compare its size with the original's",
            file.origin.place
        );
        file.is_whole = true;
        Ok(())
    }

    async fn fill(&mut self, access: &Access) -> Result<(), Fault> {
        let Some(piece) = &mut self.ahead else { return Ok(()) };
        let (found, size) = ((&mut piece.task).await, piece.size);
        self.ahead = None;
        let place = || access.store.location(&self.index.sequence.path(self.cursor.file));
        let incomplete = |cause| incomplete(&place(), cause);
        let missing = || incomplete("is missing, though its index names it");
        let (bytes, generation) = found.map_err(StoreError::from)??.ok_or_else(missing)?;
        let (encoding, table) = (&access.encoding, &self.index.definition.table);
        let file = self.file.get_or_insert_with(|| File {
            origin: Arc::new(Origin {
                // A letter's id comes from its place, and must differ from those of the earlier file.
                place: match self.cursor.is_rewritten {
                    true => format!("{}@{}", place(), generation.0).into(),
                    false => place().into(),
                },
                encoding: encoding.clone(),
                table: table.clone(),
                header: None,
            }),
            reader: RecordReader::new(encoding.clone(), table.clone()),
            buffer: BytesMut::new(),
            generation,
            offset: 0,
            is_read: false,
            // An object appears whole or not at all.
            is_whole: access.store.is_bucket(),
            record: 1,
            digest: 0,
        });
        if file.generation != generation {
            return Err(incomplete("keeps changing"));
        }
        file.buffer.extend_from_slice(&bytes);
        file.offset += bytes.len() as u64;
        file.is_read = (bytes.len() as u64) < size;
        Ok(())
    }
}
