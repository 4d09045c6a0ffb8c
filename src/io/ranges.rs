//! Ranges of files, which any worker can read alone.
//!
//! A range has the records that start in it. Both of its ends move forward to the end of the next
//! delimiter, a newline or Avro's marker, so two neighbours agree on where they meet.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use encoding_rs::{Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::{GzDecoder, MultiGzDecoder};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{Mutex, OnceCell};

use super::Unreadable;
use crate::beam::{AsyncDoFn, BoxError, BoxFuture, Element, Output, SplitOutput, SplitReader};
use crate::format::avro::container::{Header, MAGIC};
use crate::store::{Generation, Object, Store};

pub const RANGE_BYTES: u64 = 8 << 20;
const PIECE: u64 = 4 << 20;
/// What is read at a time in search of a header or a delimiter.
const GLANCE: u64 = 64 << 10;
const GZIP: &[u8] = b"\x1F\x8B";

/// Takes an element and its size, and says whether anyone still wants more.
pub type Emit<'a, T> = dyn FnMut(T, usize) -> bool + 'a;

/// Cuts records into elements, given their file's location, and says how many it has numbered.
pub type Cut<T> = fn(&str, &mut dyn BufRead, &mut Emit<'_, T>) -> u64;

#[derive(Clone, Copy)]
pub enum Layout {
    Lines,
    Avro,
}

/// How a file's records can be found from its middle.
#[derive(Clone, Serialize, Deserialize)]
pub struct Framing {
    /// What has to be read before any record.
    header: Bytes,
    delimiter: Bytes,
}

impl Framing {
    /// None for a file that is read whole: a small one, or one with gzip or UTF-16.
    pub async fn of(
        store: &Store,
        object: &Object,
        layout: Layout,
    ) -> Result<Option<Self>, BoxError> {
        if object.size <= RANGE_BYTES {
            return Ok(None);
        }
        let start = fetch(store, &object.name, object.generation, 0..GLANCE).await?;
        Ok(match layout {
            Layout::Lines if !start.starts_with(GZIP) && utf16(&start).is_none() => {
                Some(Self { header: Bytes::new(), delimiter: Bytes::from_static(b"\n") })
            }
            Layout::Avro if start.starts_with(MAGIC) => {
                Header::parse(&start).ok().map(|header| Self {
                    header: Bytes::copy_from_slice(&start[..header.size]),
                    delimiter: Bytes::copy_from_slice(&header.marker),
                })
            }
            _ => None,
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FileRange {
    folder: String,
    name: String,
    size: u64,
    generation: Generation,
    framing: Option<Framing>,
    pub start: u64,
    pub end: u64,
}

impl FileRange {
    pub fn new(folder: &str, object: &Object, framing: Option<Framing>, start: u64) -> Self {
        let Object { name, size, generation, .. } = object.clone();
        let end = if framing.is_some() { size.min(start + RANGE_BYTES) } else { size };
        Self { folder: folder.to_owned(), name, size, generation, framing, start, end }
    }

    /// Where the first record at or after `offset` starts, or `limit` if none does before that.
    async fn boundary(&self, store: &Store, offset: u64, limit: u64) -> Result<u64, BoxError> {
        let Some(Framing { delimiter, .. }) =
            self.framing.as_ref().filter(|_| (1..self.size).contains(&offset))
        else {
            return Ok(offset);
        };
        let width = delimiter.len() as u64;
        let mut from = offset - width;
        while from + width < limit {
            let range = from..(from + GLANCE).min(limit);
            let bytes = fetch(store, &self.name, self.generation, range).await?;
            if let Some(at) = memchr::memmem::find(&bytes, delimiter) {
                return Ok(from + at as u64 + width);
            }
            from += (bytes.len() as u64 + 1).saturating_sub(width).max(1);
        }
        Ok(limit)
    }

    /// Has `cut` read the range's records on a blocking thread.
    async fn read<T: 'static>(
        self,
        store: Store,
        cut: Cut<T>,
        mut emit: impl FnMut(T, usize) -> bool + Send + 'static,
    ) -> Result<u64, BoxError> {
        let start = self.boundary(&store, self.start, self.end).await?;
        if start > 0 && start >= self.end {
            return Ok(0);
        }
        let left = start..self.boundary(&store, self.end, self.size).await?;
        let cutting = tokio::task::spawn_blocking(move || {
            let location = store.location(&self.name);
            let header = self.framing.as_ref().filter(|_| start > 0).map(|it| it.header.clone());
            let unread = header.unwrap_or_default();
            let mut pieces = Pieces { store: &store, range: &self, left, unread, failure: None };
            let mut content = BufReader::new(&mut pieces);
            let records = if start == 0 && content.fill_buf().is_ok_and(|it| it.starts_with(GZIP)) {
                let (proven, flaw) = prove(content);
                (pieces.left.start, pieces.unread) = (0, Bytes::new());
                let sound = MultiGzDecoder::new(BufReader::new(&mut pieces)).take(proven);
                cut(&location, &mut as_utf8(BufReader::new(sound.chain(flaw))), &mut emit)
            } else if start == 0 {
                cut(&location, &mut as_utf8(content), &mut emit)
            } else {
                cut(&location, &mut content, &mut emit)
            };
            pieces.failure.map_or(Ok(records), Err)
        });
        cutting.await?
    }
}

/// Reads the ranges of one pattern. Each element comes with the range that it is from.
pub struct RangeReader<T> {
    cut: Cut<T>,
    store: Arc<OnceCell<Store>>,
}

impl<T> Clone for RangeReader<T> {
    fn clone(&self) -> Self {
        Self { cut: self.cut, store: self.store.clone() }
    }
}

impl<T> RangeReader<T> {
    pub fn new(cut: Cut<T>) -> Self {
        Self { cut, store: Arc::default() }
    }

    async fn store(&self, range: &FileRange) -> Result<Store, BoxError> {
        Ok(self.store.get_or_try_init(|| Store::open(&range.folder, Path::new(""))).await?.clone())
    }
}

impl<T: Element> SplitReader for RangeReader<T> {
    type Split = FileRange;
    type Item = (Arc<FileRange>, T);

    async fn read(&self, range: FileRange, out: SplitOutput<Self::Item>) -> Result<(), BoxError> {
        let (store, shared) = (self.store(&range).await?, Arc::new(range.clone()));
        let emit = move |element, bytes| out.blocking_emit((shared.clone(), element), bytes);
        range.read(store, self.cut, emit).await.map(drop)
    }
}

/// Turns an unreadable record's number in its range into that in its file. For that it counts the
/// earlier ranges, so a large file with such a record is read twice.
#[derive(Clone)]
pub struct Renumber<T> {
    reader: RangeReader<T>,
    records_before: Arc<Mutex<Counts>>,
}

/// For each file, the records before each of its first ranges.
type Counts = HashMap<(String, Generation), Vec<u64>>;

impl<T> Renumber<T> {
    pub fn new(reader: RangeReader<T>) -> Self {
        Self { reader, records_before: Arc::default() }
    }
}

impl<T: Element> AsyncDoFn for Renumber<T> {
    type Input = (Arc<FileRange>, Unreadable);
    type Outputs = Output<Unreadable>;

    fn concurrency(&self) -> usize {
        1
    }

    fn process(
        &mut self,
        (range, mut unreadable): Self::Input,
    ) -> BoxFuture<'static, Result<Self::Outputs, BoxError>> {
        let Self { reader, records_before } = self.clone();
        Box::pin(async move {
            let index = (range.start / RANGE_BYTES) as usize;
            if index > 0 {
                let mut files = records_before.lock().await;
                let before = files.entry((range.name.clone(), range.generation)).or_insert(vec![0]);
                for earlier in before.len() - 1..index {
                    let start = earlier as u64 * RANGE_BYTES;
                    let whole = FileRange { start, end: start + RANGE_BYTES, ..(*range).clone() };
                    let store = reader.store(&range).await?;
                    let records = whole.read(store, reader.cut, |_, _| true).await?;
                    before.push(before[earlier] + records);
                }
                unreadable.record += before[index];
            }
            Ok(Output::from_iter([unreadable]))
        })
    }
}

async fn fetch(
    store: &Store,
    name: &str,
    generation: Generation,
    range: Range<u64>,
) -> Result<Bytes, BoxError> {
    match store.read_range(name, range).await? {
        Some((bytes, found)) if found == generation && !bytes.is_empty() => Ok(bytes),
        Some(_) => Err(format!("{} changed while it was being read", store.location(name)).into()),
        None => {
            let location = store.location(name);
            Err(format!("{location} was removed, or is not on this process's machine").into())
        }
    }
}

/// Its byte order, if a file that starts like this is UTF-16.
fn utf16(start: &[u8]) -> Option<&'static Encoding> {
    Encoding::for_bom(start).map(|(encoding, _)| encoding).filter(|&encoding| encoding != UTF_8)
}

/// A file's content from its start, with UTF-16 undone.
fn as_utf8<'a>(mut content: impl BufRead + 'a) -> Box<dyn BufRead + 'a> {
    match content.fill_buf().map(utf16) {
        Ok(None) => Box::new(content),
        Ok(utf16) => {
            Box::new(BufReader::new(DecodeReaderBytesBuilder::new().encoding(utf16).build(content)))
        }
        Err(error) => Box::new(BufReader::new(End(Some(error)))),
    }
}

/// How many bytes of a gzip file's content have checksums that match, and what follows them.
fn prove(mut file: impl BufRead) -> (u64, End) {
    let mut proven = 0;
    while !file.fill_buf().is_ok_and(<[u8]>::is_empty) {
        match io::copy(&mut GzDecoder::new(&mut file), &mut io::sink()) {
            Ok(size) => proven += size,
            Err(error) => return (proven, End(Some(error))),
        }
    }
    (proven, End(None))
}

/// The end of a file's sound content, which is an error if more was to come.
struct End(Option<io::Error>);

impl Read for End {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.0.take().map_or(Ok(0), Err)
    }
}

/// A range's bytes. A failure of the store is kept apart, so that it is not taken for damage.
struct Pieces<'a> {
    store: &'a Store,
    range: &'a FileRange,
    left: Range<u64>,
    unread: Bytes,
    failure: Option<BoxError>,
}

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && !self.left.is_empty() {
            let piece = self.left.start..(self.left.start + PIECE).min(self.left.end);
            let fetching = fetch(self.store, &self.range.name, self.range.generation, piece);
            self.unread = (Handle::current().block_on(fetching))
                .map_err(|error| io::Error::other(self.failure.insert(error).to_string()))?;
            self.left.start += self.unread.len() as u64;
        }
        (&mut self.unread).reader().read(buffer)
    }
}
