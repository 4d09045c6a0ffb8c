//! The records of one writer's files, in the order in which it wrote them.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::TicdcError;
use super::listing::Index;
use crate::format::ticdc::{Encoding, Record, RecordError, RecordReader};
use crate::format::{Content, LARGEST_RECORD};
use crate::store::{Generation, Store, StoreError};

/// The next record to read: its file's number, and its own within that file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor(pub u64, pub u64);

impl Default for Cursor {
    fn default() -> Self {
        Self(1, 1)
    }
}

/// What all streams read with.
#[derive(Clone)]
pub struct Access {
    pub store: Store,
    pub encoding: Arc<Encoding>,
    /// Bounds the reads in flight.
    pub reads: Arc<Semaphore>,
    /// How many bytes a stream reads at a time.
    pub piece: u64,
}

pub struct Item {
    pub place: Arc<str>,
    pub number: u64,
    pub content: Result<Record, Content>,
}

impl Item {
    /// What cannot be decoded has no place in the order, so it goes first.
    pub fn commit_ts(&self) -> u64 {
        self.content.as_ref().map_or(0, |record| record.commit_ts)
    }
}

pub struct Stream {
    pub index: Index,
    /// Where the next record to give is.
    cursor: Cursor,
    head: Option<Item>,
    file: Option<File>,
    /// The piece that is being read: the open file's next, or the next file's first.
    ahead: Option<Piece>,
}

struct File {
    place: Arc<str>,
    reader: RecordReader,
    buffer: BytesMut,
    generation: Generation,
    offset: u64,
    is_read: bool,
    /// The number of the buffer's first record.
    record: u64,
}

struct Piece {
    size: u64,
    task: AbortOnDropHandle<Result<Option<(Bytes, Generation)>, StoreError>>,
}

impl Stream {
    pub fn new(index: Index, cursor: Cursor) -> Self {
        Self { index, cursor, head: None, file: None, ahead: None }
    }

    /// Where to resume after what has been taken.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    pub fn has_files(&self) -> bool {
        self.cursor.0 <= self.index.newest
    }

    pub fn take(&mut self) -> Option<Item> {
        self.head.take().inspect(|item| self.cursor.1 = item.number + 1)
    }

    /// Starts to read what is needed next, without waiting for it.
    pub fn read_ahead(&mut self, access: &Access) {
        let (file, offset, size) = match &self.file {
            _ if self.ahead.is_some() => return,
            None => (self.cursor.0, 0, access.piece),
            Some(file) if file.is_read => (self.cursor.0 + 1, 0, access.piece),
            // Doubling keeps the search for the end of a long record linear.
            Some(file) => (self.cursor.0, file.offset, access.piece.max(file.buffer.len() as u64)),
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
    pub async fn peek(&mut self, access: &Access) -> Result<Option<u64>, TicdcError> {
        while self.head.is_none() && self.has_files() {
            self.read_ahead(access);
            let step = match self.decode(access) {
                Ok(false) => self.fill(access).await,
                other => other.map(drop),
            };
            if let Err(error) = step {
                // The next attempt reads the file anew, and passes over what was taken.
                (self.file, self.ahead) = (None, None);
                return Err(error);
            }
        }
        Ok(self.head.as_ref().map(Item::commit_ts))
    }

    /// Says whether it got anywhere without more bytes.
    fn decode(&mut self, access: &Access) -> Result<bool, TicdcError> {
        let Some(file) = &mut self.file else { return Ok(false) };
        let incomplete = |cause: &str| TicdcError::Incomplete {
            file: file.place.to_string(),
            cause: cause.into(),
        };
        let Some(size) = access.encoding.record_size(&file.buffer) else {
            return match file.is_read {
                false if file.buffer.len() > LARGEST_RECORD => {
                    Err(incomplete("has a record that does not end within 128 MiB"))
                }
                false => Ok(false),
                true if file.offset == 0 => Err(incomplete("is empty")),
                true if !file.buffer.is_empty() => {
                    Err(incomplete("ends in the middle of a record"))
                }
                true => {
                    (self.file, self.cursor) = (None, Cursor(self.cursor.0 + 1, 1));
                    Ok(true)
                }
            };
        };
        let (bytes, number) = (file.buffer.split_to(size), file.record);
        file.record += 1;
        // The first record may be a header, which the others need.
        if number >= self.cursor.1 || number == 1 {
            let content = match file.reader.read(&bytes) {
                Ok(record) => record.map(Ok),
                Err(RecordError::Invalid(cause)) => {
                    Some(Err(Content::damaged(cause, bytes.trim_ascii_end())))
                }
                Err(RecordError::Unstated { .. }) if number < self.cursor.1 => None,
                Err(RecordError::Unstated { key, cause }) => {
                    let file = file.place.to_string();
                    return Err(TicdcError::Unstated { file, record: number, key, cause });
                }
                Err(RecordError::NoCommitTs) => {
                    let protocol = access.encoding.protocol;
                    return Err(TicdcError::NoCommitTs { file: file.place.to_string(), protocol });
                }
            };
            let content = content.filter(|_| number >= self.cursor.1);
            self.head =
                content.map(|content| Item { place: Arc::clone(&file.place), number, content });
        }
        Ok(true)
    }

    async fn fill(&mut self, access: &Access) -> Result<(), TicdcError> {
        let Some(piece) = &mut self.ahead else { return Ok(()) };
        let (found, size) = ((&mut piece.task).await, piece.size);
        self.ahead = None;
        let place = || access.store.location(&self.index.sequence.path(self.cursor.0));
        let incomplete =
            |cause: &str| TicdcError::Incomplete { file: place(), cause: cause.into() };
        let (bytes, generation) = found
            .map_err(StoreError::from)??
            .ok_or_else(|| incomplete("is missing, though its index names it"))?;
        let file = self.file.get_or_insert_with(|| File {
            place: place().into(),
            reader: RecordReader::new(Arc::clone(&access.encoding), Arc::clone(&self.index.table)),
            buffer: BytesMut::new(),
            generation,
            offset: 0,
            is_read: false,
            record: 1,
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
