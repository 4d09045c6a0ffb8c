//! Reading text, JSON Lines and Avro.

use std::io::{BufRead, Read as _};
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::objects::{Files, ListRanges};
use super::ranges::{Cut, Emit, FileRange, Layout, RangeReader, Renumber};
use crate::beam::{
    AsyncParDo, Element, Exchange, FlatMap, PCollection, PTransform, Partition, Pipeline, Portable,
    Read, ReadSplits, Reshuffle, WithinProcess,
};
use crate::format::LARGEST_RECORD;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNK_RECORDS: usize = 1024;

/// The tagged outputs of a reader of files.
#[derive(Clone)]
#[non_exhaustive]
pub struct Records<T> {
    /// What could be read, in no order. Unless the reader follows or is incremental, all is at one
    /// time: 0, or that of the checkpoint.
    pub elements: PCollection<T>,
    /// The rest.
    pub unreadable: PCollection<Unreadable>,
}

/// A record, or the rest of a damaged file, that could not be read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Unreadable {
    /// The file's path or address.
    pub file: String,
    /// The number of the line or record, from 1.
    pub record: u64,
    /// Why.
    pub message: String,
    /// The line. Empty where only the file has the bytes.
    pub raw: Vec<u8>,
}

impl Unreadable {
    fn new(file: &str, record: u64, message: impl ToString, raw: &[u8]) -> Self {
        Self { file: file.to_owned(), record, message: message.to_string(), raw: raw.to_vec() }
    }

    fn rest(file: &str, record: u64, cause: impl std::fmt::Display) -> Self {
        Self::new(file, record, format!("the file cannot be read from here on: {cause}"), &[])
    }
}

macro_rules! file_options {
    () => {
        /// Says that every process of a cluster has these local files, on one disk and at one path,
        /// so that each reads a share. Otherwise process 0 reads them. GCS is always shared.
        #[must_use]
        pub fn shared(mut self) -> Self {
            self.0.is_shared = true;
            self
        }

        /// Goes on without end, and reads each file that appears. The source's time is then the
        /// clock's, in milliseconds since 1970. A file must appear whole, as by a rename.
        #[must_use]
        pub fn follow(mut self) -> Self {
            self.0.follows = true;
            self
        }

        /// Moves the source's time on by one after each 8 MiB or 64 files. Steps that wait for a
        /// time to be complete then work as the input comes, and checkpoints can fall between.
        /// The time is the watermark, so a timestamp below it is late.
        #[must_use]
        pub fn incremental(mut self) -> Self {
            self.0.is_incremental = true;
            self
        }
    };
}

/// Reads the lines of UTF-8 files, or of UTF-16 ones with a byte order mark, without their ends.
///
/// The pattern is a file, a folder, or a glob such as `gs://bucket/logs/*.txt`; gzip is recognised.
/// The workers share the files, in ranges of 8 MiB unless they have gzip or UTF-16. Each line is
/// delivered once.
///
/// With checkpoints, a later run reads only what is new. A file that changes or is renamed after
/// it was read ends the run. A local folder may then be empty.
///
/// ```
/// # use spanferry::{beam::*, job::io::*};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("poem.txt").display().to_string();
/// std::fs::write(&path, "one\ntwo\n")?;
/// TestPipeline::assert_elements(["one".to_owned(), "two".to_owned()], |pipeline| {
///     pipeline.apply("read", ReadText::from(&path)).elements
/// });
/// # Ok::<(), BoxError>(())
/// ```
pub struct ReadText(Files);

impl ReadText {
    /// A transform that reads the files that `pattern` names. It is an error if there are none.
    pub fn from(pattern: &str) -> Self {
        Self(Files::new(pattern))
    }

    file_options!();
}

impl PTransform<Pipeline> for ReadText {
    type Output = Records<String>;

    fn expand(self, pipeline: Pipeline) -> Records<String> {
        read_lines(&pipeline, self.0, |line| {
            Some(str::from_utf8(line).map(str::to_owned).map_err(|error| error.to_string()))
        })
    }
}

/// Reads a JSON value from each line that is not blank. Otherwise it is like [`ReadText`].
///
/// ```
/// # use spanferry::{beam::*, job::io::*};
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("pairs.jsonl").display().to_string();
/// std::fs::write(&path, "[1, true]\nnot JSON\n")?;
/// TestPipeline::assert_elements([(1, true)], |pipeline| {
///     pipeline.apply("read", ReadJsonLines::<(u8, bool)>::from(&path)).elements
/// });
/// # Ok::<(), BoxError>(())
/// ```
pub struct ReadJsonLines<T>(Files, PhantomData<T>);

impl<T> ReadJsonLines<T> {
    /// A transform that reads the files that `pattern` names. It is an error if there are none.
    pub fn from(pattern: &str) -> Self {
        Self(Files::new(pattern), PhantomData)
    }

    file_options!();
}

impl<T: Element + DeserializeOwned> PTransform<Pipeline> for ReadJsonLines<T> {
    type Output = Records<T>;

    fn expand(self, pipeline: Pipeline) -> Records<T> {
        read_lines(&pipeline, self.0, |line| {
            (!line.trim_ascii().is_empty())
                .then(|| serde_json::from_slice(line).map_err(|error| error.to_string()))
        })
    }
}

/// Reads Avro container files, plain or with deflate or snappy, by their own schemas. Otherwise it
/// is like [`ReadText`]; [`WriteAvro`](super::WriteAvro) has an example.
pub struct ReadAvro<T>(Files, PhantomData<T>);

impl<T> ReadAvro<T> {
    /// A transform that reads the files that `pattern` names. It is an error if there are none.
    pub fn from(pattern: &str) -> Self {
        Self(Files::new(pattern), PhantomData)
    }

    file_options!();
}

impl<T: Portable> PTransform<Pipeline> for ReadAvro<T> {
    type Output = Records<T>;

    fn expand(self, pipeline: Pipeline) -> Records<T> {
        read(&pipeline, self.0, Layout::Avro, cut_avro::<T>, |records, _| records)
    }
}

fn cut_avro<T: DeserializeOwned>(
    file: &str,
    content: &mut dyn BufRead,
    emit: &mut Emit<'_, Vec<Result<T, Unreadable>>>,
) -> u64 {
    let values = match apache_avro::Reader::new(content) {
        Ok(values) => values,
        Err(error) => {
            emit(vec![Err(Unreadable::rest(file, 1, error))], 0);
            return 0;
        }
    };
    let mut records = values.zip(1..).map(|(value, record)| {
        let value = value.map_err(|error| Unreadable::rest(file, record, error))?;
        apache_avro::from_value(&value).map_err(|error| Unreadable::new(file, record, error, &[]))
    });
    let mut count = 0;
    loop {
        let chunk = Vec::from_iter(records.by_ref().take(CHUNK_RECORDS));
        count += chunk.len() as u64;
        // What a record holds on the heap is unknown, so a chunk counts as one of text.
        if chunk.is_empty() || !emit(chunk, CHUNK_BYTES) {
            return count;
        }
    }
}

/// Whole lines of a file.
#[derive(Clone, Serialize, Deserialize)]
struct Lines {
    file: String,
    first: u64,
    text: Bytes,
}

/// Gives nothing for a line that is no record.
type Parse<T> = fn(&[u8]) -> Option<Result<T, String>>;

fn read_lines<T: Element>(pipeline: &Pipeline, files: Files, parse: Parse<T>) -> Records<T> {
    let parse_all = move |chunk: Result<Lines, Unreadable>, starts_file: bool| match chunk {
        Err(unreadable) => vec![Err(unreadable)],
        Ok(Lines { file, first, text }) => {
            let lines = text.split_inclusive(|&byte| byte == b'\n').zip(first..);
            Vec::from_iter(lines.filter_map(|(line, number)| {
                let line = line.strip_suffix(b"\n").unwrap_or(line);
                let line = line.strip_suffix(b"\r").unwrap_or(line);
                let unmarked = line.strip_prefix("\u{FEFF}".as_bytes());
                let line = unmarked.filter(|_| starts_file && number == 1).unwrap_or(line);
                Some(parse(line)?.map_err(|message| Unreadable::new(&file, number, message, line)))
            }))
        }
    };
    read(pipeline, files, Layout::Lines, cut_lines, parse_all)
}

fn cut_lines(
    file: &str,
    content: &mut dyn BufRead,
    emit: &mut Emit<'_, Result<Lines, Unreadable>>,
) -> u64 {
    let (mut next, mut has_ended) = (1, false);
    while !has_ended {
        let (first, mut text, mut flaw) = (next, Vec::with_capacity(CHUNK_BYTES), None);
        while text.len() < CHUNK_BYTES && !has_ended && flaw.is_none() {
            let start = text.len();
            match (&mut *content).take(LARGEST_RECORD as u64).read_until(b'\n', &mut text) {
                Ok(0) => has_ended = true,
                Ok(LARGEST_RECORD) if !text.ends_with(b"\n") => {
                    flaw = Some(match content.skip_until(b'\n') {
                        Ok(_) => {
                            Unreadable::new(file, next, "the line is longer than 128 MiB", &[])
                        }
                        Err(error) => {
                            has_ended = true;
                            Unreadable::rest(file, next, error)
                        }
                    });
                }
                Ok(_) => {}
                Err(error) => (flaw, has_ended) = (Some(Unreadable::rest(file, next, error)), true),
            }
            if flaw.is_some() {
                text.truncate(start);
            }
            next += u64::from(flaw.is_some() || text.len() > start);
        }
        text.shrink_to_fit();
        let (bytes, lines) =
            (text.len(), Lines { file: file.to_owned(), first, text: text.into() });
        has_ended |= !emit(Ok(lines), bytes) || flaw.is_some_and(|flaw| !emit(Err(flaw), 0));
    }
    next - 1
}

/// `cut` runs where a range is read, and `parse` on any worker. That is told whether its chunk is
/// from a file's first range.
fn read<C: Portable, T: Element>(
    pipeline: &Pipeline,
    files: Files,
    layout: Layout,
    cut: Cut<C>,
    parse: impl Fn(C, bool) -> Vec<Result<T, Unreadable>> + Send + Sync + 'static,
) -> Records<T> {
    let (reader, is_shared) = (RangeReader::new(cut), files.is_shared);
    let ranges = Read::known_as("the files that were read", ListRanges { files, layout })
        .expand(pipeline.clone());
    let chunks = ReadSplits::new(reader.clone()).within_process(!is_shared).expand(ranges);
    // One file may be all that there is, and may not be divisible.
    let chunks = if is_shared { WithinProcess.expand(chunks) } else { Reshuffle.expand(chunks) };
    let parse = FlatMap::new(move |(range, chunk): (Arc<FileRange>, C)| {
        let records = parse(chunk, range.start == 0).into_iter();
        records.map(move |record| record.map_err(|unreadable| (range.clone(), unreadable)))
    });
    let by_outcome = Partition::by(|result: &Result<T, _>| usize::from(result.is_err()));
    let [good, bad] = by_outcome.expand(parse.expand(chunks));
    let bad = FlatMap::new(Result::err).expand(bad);
    let bad = Exchange::by(|_: &(Arc<FileRange>, Unreadable)| 0).expand(bad);
    Records {
        elements: FlatMap::new(Result::ok).expand(good),
        unreadable: AsyncParDo::new(Renumber::new(reader)).expand(bad),
    }
}
