//! Objects as files. A file's generation is the time at which it was last modified.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File, Metadata},
    io::{self, ErrorKind, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::{MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use bytes::Bytes;

use super::private::{FILE_MODE, create_folder, parent};
use super::{
    Backend, Boundary, Condition, Contents, Generation, Object, Pages, Place, Result, StoreError,
};
use crate::model::Timestamp;

/// Starts the name of a file that is still being written.
const DRAFT: &str = ".spanferry-draft-";
const OBJECTS_A_PAGE: usize = 1_000;
/// A draft of this age was left by a writer that died.
const ABANDONED: Duration = Duration::from_secs(600);
/// The most that is allocated for a read before the file's size is known.
const LARGEST_GUESS: u64 = 4 << 20;
/// In an object's name, it precedes the hex of a byte that is not UTF-8. No file name holds it.
const ESCAPE: char = '\0';

/// Makes a file or a folder durable, if that is wanted.
type Flush = fn(&File) -> io::Result<()>;

pub struct Folder {
    root: PathBuf,
    /// A store that only reads leaves even abandoned drafts alone.
    has_written: AtomicBool,
    boundary: Option<&'static Boundary>,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        let (root, boundary) = (root.components().collect(), Boundary::enforced());
        Self { root, has_written: AtomicBool::new(false), boundary }
    }

    fn path(&self, name: &str) -> Result<PathBuf> {
        let mut path = self.root.clone();
        for part in name.split('/').filter(|part| !part.is_empty()).map(file_name) {
            if part == ".." || part.as_bytes().contains(&b'/') {
                let cause = "the name leads out of its folder";
                return Err(StoreError::Invalid { location: self.location(name), cause });
            }
            path.push(part);
        }
        Ok(path)
    }

    async fn put(
        &self,
        name: &str,
        bytes: Bytes,
        condition: Condition,
        flush: Flush,
    ) -> Result<Generation> {
        self.has_written.store(true, Ordering::Relaxed);
        let written = self.blocking(name, move |path| {
            let mut attempts = 0;
            loop {
                match replace(&path, &bytes, condition, flush) {
                    // A delete removed the folder while it was still empty.
                    Err(error) if error.kind() == ErrorKind::NotFound && attempts < 8 => {
                        attempts += 1;
                    }
                    result => return result,
                }
            }
        });
        written.await?.ok_or_else(|| StoreError::Conflict { location: self.location(name) })
    }

    async fn blocking<T: Send + 'static>(
        &self,
        name: &str,
        work: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (path, boundary) = (self.path(name)?, self.boundary);
        let confined = move || confine(boundary, &path).and_then(|()| work(path));
        let result = tokio::task::spawn_blocking(confined).await;
        result.unwrap_or_else(|error| Err(io::Error::other(error))).map_err(|error| {
            if let Some(own) = error.get_ref().and_then(|own| own.downcast_ref::<StoreError>()) {
                return own.clone();
            }
            let (location, cause) = (self.location(name), error.to_string());
            match error.kind() {
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                    StoreError::Denied { location, cause }
                }
                ErrorKind::IsADirectory => StoreError::Invalid {
                    location,
                    cause: "it is a folder, where a file is needed",
                },
                ErrorKind::StorageFull
                | ErrorKind::QuotaExceeded
                | ErrorKind::TimedOut
                | ErrorKind::Interrupted
                | ErrorKind::StaleNetworkFileHandle => StoreError::Unavailable { location, cause },
                _ => StoreError::Failed { location, cause },
            }
        })
    }
}

#[async_trait]
impl Backend for Folder {
    fn location(&self, name: &str) -> String {
        match name {
            "" => self.root.display().to_string(),
            name => self.root.join(name.replace(ESCAPE, "%")).display().to_string(),
        }
    }

    async fn list(&self, prefix: &str) -> Result<Vec<Object>> {
        super::all_pages(self, prefix).await
    }

    async fn list_pages(&self, prefix: &str, pages: Pages) -> Result<()> {
        let (folder, start) = prefix.split_at(prefix.rfind('/').map_or(0, |at| at + 1));
        let (name, start) = (folder.to_owned(), start.to_owned());
        let (may_delete, boundary) = (self.has_written.load(Ordering::Relaxed), self.boundary);
        self.blocking(folder, move |path| {
            let mut walk =
                Walk { objects: Vec::new(), pages, ancestors: Vec::new(), may_delete, boundary };
            walk.visit(&path, name, &start)?;
            (walk.pages)(walk.objects);
            Ok(())
        })
        .await
    }

    async fn read(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Contents>> {
        // Allocated here, since the allocator would keep a heap for such buffers on each thread of
        // the blocking pool.
        let wanted = range.as_ref().map_or(0, |range| range.end.saturating_sub(range.start));
        let mut bytes = Vec::with_capacity(wanted.min(LARGEST_GUESS) as usize);
        self.blocking(name, move |path| {
            let Some(mut file) = present(File::open(path))? else { return Ok(None) };
            let (metadata, range) = (file.metadata()?, range.unwrap_or(0..u64::MAX));
            let size = metadata.len().min(range.end).saturating_sub(range.start);
            bytes.shrink_to(size as usize);
            bytes.reserve_exact(size as usize);
            if range.start > 0 {
                file.seek(SeekFrom::Start(range.start))?;
            }
            // A pipe, such as a pipeline file on standard input, has no size.
            let limit = if metadata.is_file() { size } else { range.end - range.start };
            file.take(limit).read_to_end(&mut bytes)?;
            Ok(Some((bytes.into(), generation(&metadata))))
        })
        .await
    }

    async fn write(&self, name: &str, bytes: Bytes, condition: Condition) -> Result<Generation> {
        self.put(name, bytes, condition, File::sync_all).await
    }

    async fn jot(&self, name: &str, bytes: Bytes, condition: Condition) -> Result<Generation> {
        self.put(name, bytes, condition, |_| Ok(())).await
    }

    async fn delete(&self, name: &str) -> Result<()> {
        let root = self.root.clone();
        self.blocking(name, move |path| {
            present(fs::remove_file(&path))?;
            let mut folders = path.ancestors().skip(1);
            folders.find(|folder| *folder == root || fs::remove_dir(folder).is_err());
            Ok(())
        })
        .await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let from = self.path(from)?;
        self.blocking(to, move |to| {
            create_folder(parent(&to))?;
            present(fs::rename(from, &to))?;
            File::open(parent(&to))?.sync_all()
        })
        .await
    }

    fn has_folder(&self, name: &str) -> bool {
        self.path(name).is_ok_and(|path| path.try_exists().unwrap_or(true))
    }
}

struct Walk {
    /// Those that `pages` has yet to get.
    objects: Vec<Object>,
    pages: Pages,
    /// The device and inode of each folder above, so that a link to one of them is not followed.
    ancestors: Vec<(u64, u64)>,
    may_delete: bool,
    boundary: Option<&'static Boundary>,
}

impl Walk {
    /// Adds the file at `path`, or what the folder there holds under names that begin with `start`.
    fn visit(&mut self, path: &Path, mut name: String, start: &str) -> io::Result<()> {
        let at_path = |error: io::Error| {
            io::Error::new(error.kind(), format!("{error}, at {}", path.display()))
        };
        let metadata = match fs::metadata(path) {
            Err(error) if error.kind() != ErrorKind::PermissionDenied && path.is_symlink() => {
                return Ok(());
            }
            found => present(found).map_err(at_path)?,
        };
        let Some(metadata) = metadata else { return Ok(()) };
        let identity = (metadata.dev(), metadata.ino());
        if metadata.is_file() {
            let modified = Timestamp::new(metadata.mtime(), metadata.mtime_nsec() as u32);
            let (size, generation) = (metadata.len(), generation(&metadata));
            self.objects.push(Object { name, size, generation, modified });
            if self.objects.len() == OBJECTS_A_PAGE {
                (self.pages)(std::mem::take(&mut self.objects));
            }
        } else if metadata.is_dir() && !self.ancestors.contains(&identity) {
            if !name.is_empty() && !name.ends_with('/') {
                name.push('/');
            }
            self.ancestors.push(identity);
            for entry in present(fs::read_dir(path)).map_err(at_path)?.into_iter().flatten() {
                let entry = entry.map_err(at_path)?;
                let part = object_name(&entry.file_name());
                if part.starts_with(DRAFT) {
                    self.remove_if_abandoned(&entry.path());
                } else if part.starts_with(start) {
                    if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                        confine(self.boundary, &entry.path())?;
                    }
                    self.visit(&entry.path(), format!("{name}{part}"), "")?;
                }
            }
            self.ancestors.pop();
        }
        Ok(())
    }

    fn remove_if_abandoned(&self, draft: &Path) {
        let age = || fs::metadata(draft).ok()?.modified().ok()?.elapsed().ok();
        if self.may_delete && age().is_some_and(|age| age > ABANDONED) {
            // A draft that stays costs only its space.
            let _ = fs::remove_file(draft);
        }
    }
}

/// Gives `None` if the condition does not hold.
fn replace(
    path: &Path,
    bytes: &[u8],
    condition: Condition,
    flush: Flush,
) -> io::Result<Option<Generation>> {
    let folder = parent(path);
    create_folder(folder)?;
    let mut draft = tempfile::Builder::new()
        .prefix(DRAFT)
        .permissions(fs::Permissions::from_mode(FILE_MODE))
        .tempfile_in(folder)?;
    draft.write_all(bytes)?;
    draft.as_file().set_modified(SystemTime::now())?;
    flush(draft.as_file())?;

    // The lock on the folder makes the check and the rename one step for all processes.
    let lock = File::open(folder)?;
    lock.lock()?;
    let old = present(fs::metadata(path))?;
    match (condition, old.as_ref().map(generation)) {
        (Condition::Always, _) | (Condition::Absent, None) => {}
        (Condition::Matches(expected), Some(found)) if expected == found => {}
        _ => return Ok(None),
    }
    let mut new = draft.as_file().metadata()?;
    // A clock that is coarse or was set back must not bring a generation round again.
    let mut step = Duration::from_micros(1);
    while let Some(old) = &old
        && new.modified()? <= old.modified()?
        && step < Duration::from_secs(100)
    {
        draft.as_file().set_modified(old.modified()? + step)?;
        new = draft.as_file().metadata()?;
        step *= 10;
    }
    draft.persist(path)?;
    lock.unlock()?;
    flush(&lock)?;
    Ok(Some(generation(&new)))
}

fn confine(boundary: Option<&Boundary>, path: &Path) -> io::Result<()> {
    let check = |boundary: &Boundary| boundary.check(Place::local(path), &path.to_string_lossy());
    boundary.map_or(Ok(()), check).map_err(io::Error::other)
}

fn present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn generation(metadata: &Metadata) -> Generation {
    Generation(metadata.mtime().wrapping_mul(1_000_000_000).wrapping_add(metadata.mtime_nsec()))
}

fn object_name(file_name: &OsStr) -> String {
    let mut name = String::new();
    for chunk in file_name.as_bytes().utf8_chunks() {
        name.push_str(chunk.valid());
        name.extend(chunk.invalid().iter().map(|byte| format!("{ESCAPE}{byte:02X}")));
    }
    name
}

fn file_name(object_name: &str) -> OsString {
    let mut parts = object_name.split(ESCAPE);
    let mut name = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(2).unwrap_or(("", part));
        name.push(u8::from_str_radix(digits, 16).unwrap_or(0));
        name.extend_from_slice(rest.as_bytes());
    }
    OsString::from_vec(name)
}
