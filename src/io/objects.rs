//! Finds the files that a pattern names, and hands each to a blocking reader.

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use bytes::{Buf, Bytes};
use flate2::bufread::{GzDecoder, MultiGzDecoder};
use globset::GlobBuilder;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::beam::{BoxError, Element, Source, SourceOutput};
use crate::store::{Object, Store};

const PIECE: u64 = 4 << 20;

/// Takes an element and its size, and says whether anyone still wants more.
pub type Emit<'a, T> = dyn FnMut(T, usize) -> bool + 'a;

/// Reads the matching files one after another, at time 0.
pub struct Objects<T> {
    pub pattern: String,
    /// Cuts a file, given its location and its content without gzip, into elements.
    pub cut: fn(&str, &mut dyn BufRead, &mut Emit<'_, T>),
}

impl<T: Element> Source for Objects<T> {
    type Item = T;

    async fn run(self, mut out: SourceOutput<T>) -> Result<(), BoxError> {
        let (store, objects) = find(&self.pattern).await?;
        let (sender, mut receiver) = mpsc::channel(2);
        let cutting = tokio::task::spawn_blocking(move || {
            for object in objects.into_iter().take_while(|_| !sender.is_closed()) {
                let location = store.location(&object.name);
                let unread = Bytes::new();
                let mut pieces = Pieces { store: &store, object, offset: 0, unread, failure: None };
                let mut emit = |element, bytes| sender.blocking_send((element, bytes)).is_ok();
                let mut content = BufReader::new(&mut pieces);
                if content.fill_buf().is_ok_and(|start| start.starts_with(b"\x1F\x8B")) {
                    let (proven, flaw) = prove(content);
                    (pieces.offset, pieces.unread) = (0, Bytes::new());
                    let sound = MultiGzDecoder::new(BufReader::new(&mut pieces)).take(proven);
                    (self.cut)(&location, &mut BufReader::new(sound.chain(flaw)), &mut emit);
                } else {
                    (self.cut)(&location, &mut content, &mut emit);
                }
                pieces.failure.map_or(Ok(()), Err)?;
            }
            Ok(())
        });
        while let Some((element, bytes)) = receiver.recv().await {
            out.emit(element, bytes).await;
            out.room().await;
        }
        cutting.await?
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

/// A pattern is a file, a folder, or a glob. A file's own name goes before its reading as a glob.
async fn find(pattern: &str) -> Result<(Store, Vec<Object>), BoxError> {
    let is_folder = Path::new(pattern).is_dir();
    let glob_start = pattern.find(['*', '?', '[', '{']).filter(|_| !is_folder);
    let fixed = &pattern[..glob_start.unwrap_or(pattern.len())];
    let bucket = if pattern.starts_with("gs://") { "gs://".len() } else { 0 };
    let (folder, rest) = match fixed[bucket..].rfind('/') {
        _ if is_folder => (pattern, ""),
        Some(slash) => pattern.split_at(bucket + slash + 1),
        None if bucket > 0 => (pattern, ""),
        None => (".", pattern),
    };
    let store = Store::open(folder, Path::new("")).await?;
    let start = &rest[..rest.len() - (pattern.len() - fixed.len())];
    let mut objects = store.list(start).await?;
    if let Some(exact) = objects.iter().find(|object| object.name == rest) {
        return Ok((store, vec![exact.clone()]));
    }
    let within = if rest.is_empty() { String::new() } else { format!("{rest}/") };
    let glob = GlobBuilder::new(rest).literal_separator(true).build()?.compile_matcher();
    // A folder that the pattern spells out is wanted even if it is hidden.
    let is_hidden = |name: &str| {
        name.strip_prefix(&within).unwrap_or(name).split('/').any(|part| part.starts_with('.'))
    };
    objects.retain(|Object { name, .. }| {
        (name.starts_with(&within) || glob.is_match(name)) && !is_hidden(name)
    });
    if objects.is_empty() {
        return Err(format!("no file matches `{pattern}`; give a file, a folder or a glob").into());
    }
    Ok((store, objects))
}

/// An object's bytes. A failure of the store is kept apart, so that it is not taken for damage.
struct Pieces<'a> {
    store: &'a Store,
    object: Object,
    offset: u64,
    unread: Bytes,
    failure: Option<BoxError>,
}

impl Pieces<'_> {
    fn fetch(&self) -> Result<Bytes, BoxError> {
        let (Object { name, size, generation, .. }, start) = (&self.object, self.offset);
        let reading = self.store.read_range(name, start..(start + PIECE).min(*size));
        match Handle::current().block_on(reading)? {
            Some((bytes, found)) if found == *generation && !bytes.is_empty() => Ok(bytes),
            _ => {
                Err(format!("{} changed while it was being read", self.store.location(name)).into())
            }
        }
    }
}

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && self.offset < self.object.size {
            self.unread = self
                .fetch()
                .map_err(|error| io::Error::other(self.failure.insert(error).to_string()))?;
            self.offset += self.unread.len() as u64;
        }
        (&mut self.unread).reader().read(buffer)
    }
}
