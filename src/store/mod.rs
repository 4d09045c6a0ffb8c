//! Objects in a local folder or in GCS.

mod boundary;
mod error;
pub mod fenced;
mod gcs;
mod local;
pub mod private;
pub mod rest;
mod text;
pub mod versioned;

use std::{fmt, ops::Range, path::Path, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use boundary::{Boundary, Place};
pub use error::StoreError;
pub use rest::emulator_url;
pub use text::read_text;

use crate::model::Timestamp;
use crate::retry::Backoff;

type Result<T, E = StoreError> = std::result::Result<T, E>;

/// What was read of an object, and the generation that it is from.
pub type Contents = (Bytes, Generation);

/// Tells one content of an object from the next. Only equality means anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Generation(pub i64);

/// An object, as a listing shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// Relative to the store, with `/` between folders.
    pub name: String,
    pub size: u64,
    pub generation: Generation,
    pub modified: Timestamp,
}

/// Takes a listing, part by part.
pub type Pages = Arc<dyn Fn(Vec<Object>) + Send + Sync>;

/// What must hold for a write to take place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Always,
    Absent,
    Matches(Generation),
}

/// Where objects are kept. Each call is one attempt; [`Store`] repeats it.
#[async_trait]
pub trait Backend: Send + Sync {
    /// The path or URL of an object, for people.
    fn location(&self, name: &str) -> String;

    /// Every object whose name starts with `prefix`, in any order.
    async fn list(&self, prefix: &str) -> Result<Vec<Object>>;

    /// The same, without holding them all at once.
    async fn list_pages(&self, prefix: &str, pages: Pages) -> Result<()> {
        self.list(prefix).await.map(|all| pages(all))
    }

    /// An object, or as much of `range` as it has.
    async fn read(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Contents>>;

    /// Replaces an object atomically and durably.
    async fn write(&self, name: &str, bytes: Bytes, condition: Condition) -> Result<Generation>;

    /// The same, but a loss of power may undo it, or leave the object empty.
    async fn jot(&self, name: &str, bytes: Bytes, condition: Condition) -> Result<Generation> {
        self.write(name, bytes, condition).await
    }

    async fn delete(&self, name: &str) -> Result<()>;

    /// Gives an object another name, under which it appears whole. One that is missing is fine.
    async fn rename(&self, from: &str, to: &str) -> Result<()> {
        let Some((bytes, _)) = self.read(from, None).await? else { return Ok(()) };
        self.write(to, bytes, Condition::Always).await?;
        self.delete(from).await
    }

    fn is_bucket(&self) -> bool {
        false
    }

    /// Whether a folder is there, where folders exist apart from their objects.
    fn has_folder(&self, _name: &str) -> bool {
        true
    }
}

/// A folder, or a prefix in a bucket. It waits out an outage unless it is [`Store::impatient`].
#[derive(Clone)]
pub struct Store {
    backend: Arc<dyn Backend>,
    /// Empty, or ends in `/`.
    prefix: Arc<str>,
    patient: bool,
}

impl Store {
    /// Opens `gs://bucket/prefix`, or a path that starts at `base`. It creates nothing.
    pub async fn open(location: &str, base: &Path) -> Result<Self> {
        if let Some(boundary) = Boundary::enforced().filter(|_| location.starts_with("gs://")) {
            boundary.check(Place::of(location, base), location)?;
        }
        Self::open_unchecked(location, base).await
    }

    /// A local folder asks the boundary itself, at each call.
    async fn open_unchecked(location: &str, base: &Path) -> Result<Self> {
        let invalid = |cause| StoreError::Invalid { location: location.to_owned(), cause };
        match location.split_once("://") {
            Some(("gs", path)) => {
                let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
                let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
                if bucket.is_empty() || !bucket.bytes().all(is_allowed) {
                    return Err(invalid("it names no valid bucket; write gs://bucket/prefix"));
                }
                Ok(Self::bucket(bucket, emulator_url("STORAGE_EMULATOR_HOST")).await?.child(prefix))
            }
            Some(("file", path)) => Ok(Self::local(&base.join(path))),
            Some(_) => Err(invalid("only local paths and gs://bucket/prefix are supported")),
            None => Ok(Self::local(&base.join(location))),
        }
    }

    /// A whole bucket. With an emulator's URL it uses no credentials and talks to no other host.
    pub async fn bucket(name: &str, emulator: Option<String>) -> Result<Self> {
        Ok(Self::over(Arc::new(gcs::Bucket::connect(name, emulator).await?)))
    }

    /// A local folder.
    pub fn local(folder: &Path) -> Self {
        Self::over(Arc::new(local::Folder::new(folder)))
    }

    /// A store on any backend, such as one that injects faults.
    pub fn over(backend: Arc<dyn Backend>) -> Self {
        Self { backend, prefix: "".into(), patient: true }
    }

    /// The backend under it, for another to wrap. Its names lack this store's prefix.
    pub fn backend(&self) -> Arc<dyn Backend> {
        Arc::clone(&self.backend)
    }

    /// A folder within it.
    pub fn child(&self, name: &str) -> Self {
        match name.trim_matches('/') {
            "" => self.clone(),
            name => Self { prefix: format!("{}{name}/", self.prefix).into(), ..self.clone() },
        }
    }

    /// The same store, but one that reports an outage instead of waiting.
    pub fn impatient(&self) -> Self {
        Self { patient: false, ..self.clone() }
    }

    /// The path or URL of an object, for people.
    pub fn location(&self, name: &str) -> String {
        self.backend.location(&self.full(name))
    }

    /// Whether it lies in GCS, where each call takes a while and costs a little.
    pub fn is_bucket(&self) -> bool {
        self.backend.is_bucket()
    }

    /// False for a local folder that is missing. A prefix in a bucket always exists.
    pub fn exists(&self) -> bool {
        self.backend.has_folder(&self.prefix)
    }

    /// The objects whose names start with `prefix`, at any depth, sorted by name.
    pub async fn list(&self, prefix: &str) -> Result<Vec<Object>> {
        let prefix = self.full(prefix);
        let mut objects = self.persist(|| self.backend.list(&prefix)).await?;
        self.make_relative(&prefix, &mut objects);
        objects.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        Ok(objects)
    }

    /// Gives `take` every object, some at a time and in any order. After an outage it starts again.
    pub async fn list_pages(
        &self,
        take: impl Fn(Vec<Object>) + Send + Sync + 'static,
    ) -> Result<()> {
        let store = self.clone();
        let pages: Pages = Arc::new(move |mut page| {
            store.make_relative(&store.prefix, &mut page);
            take(page);
        });
        self.persist(|| self.backend.list_pages(&self.prefix, pages.clone())).await
    }

    fn make_relative(&self, prefix: &str, objects: &mut Vec<Object>) {
        // Consoles and Datastream mark folders with empty objects.
        objects.retain(|object| !object.name.ends_with('/') && object.name.starts_with(prefix));
        for object in objects {
            object.name.drain(..self.prefix.len());
        }
    }

    /// The object of exactly this name, as a listing shows it.
    pub async fn find(&self, name: &str) -> Result<Option<Object>> {
        Ok(self.list(name).await?.into_iter().find(|object| object.name == name))
    }

    /// A whole object, if there is one.
    pub async fn read(&self, name: &str) -> Result<Option<Contents>> {
        let name = self.full(name);
        self.persist(|| self.backend.read(&name, None)).await
    }

    /// As much of `range`, which must not be empty, as the object has.
    pub async fn read_range(&self, name: &str, range: Range<u64>) -> Result<Option<Contents>> {
        let name = self.full(name);
        self.persist(|| self.backend.read(&name, Some(range.clone()))).await
    }

    /// Creates or replaces an object, atomically and durably.
    pub async fn write(&self, name: &str, bytes: Bytes) -> Result<()> {
        let name = self.full(name);
        self.persist(|| self.backend.write(&name, bytes.clone(), Condition::Always)).await.map(drop)
    }

    /// Removes an object. One that is missing is fine.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let name = self.full(name);
        self.persist(|| self.backend.delete(&name)).await
    }

    /// Gives an object another name. One that is missing is fine, so it may be done twice.
    pub async fn rename(&self, from: String, to: &str) -> Result<()> {
        let (from, to) = (self.full(&from), self.full(to));
        self.persist(|| self.backend.rename(&from, &to)).await
    }

    /// Writes only if the object still has the generation `expected`, or for `None` is absent;
    /// otherwise it gives [`StoreError::Conflict`].
    pub async fn swap(
        &self,
        name: &str,
        bytes: Bytes,
        expected: Option<Generation>,
    ) -> Result<Generation> {
        let condition = expected.map_or(Condition::Absent, Condition::Matches);
        let (full_name, mut attempts) = (self.full(name), 0);
        let result = self
            .persist(|| {
                attempts += 1;
                self.backend.write(&full_name, bytes.clone(), condition)
            })
            .await;
        // An attempt whose reply was lost may have landed, and be what the next one ran into.
        if attempts > 1
            && matches!(result, Err(StoreError::Conflict { .. }))
            && let Some((found, generation)) = self.read(name).await?
            && found == bytes
        {
            return Ok(generation);
        }
        result
    }

    /// The same for an object that means nothing after a loss of power, so the disk is not waited
    /// for. A lost reply may make it conflict with itself.
    pub async fn jot(
        &self,
        name: &str,
        bytes: Bytes,
        expected: Option<Generation>,
    ) -> Result<Generation> {
        let (name, condition) =
            (self.full(name), expected.map_or(Condition::Absent, Condition::Matches));
        self.persist(|| self.backend.jot(&name, bytes.clone(), condition)).await
    }

    fn full(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    async fn persist<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut backoff = Backoff::default();
        loop {
            match attempt().await {
                Err(error @ StoreError::Unavailable { .. }) if self.patient => {
                    tracing::warn!("{error}; trying again");
                }
                result => return result,
            }
            backoff.sleep().await;
        }
    }
}

/// [`Backend::list`], for a backend that has its own [`Backend::list_pages`].
async fn all_pages(backend: &impl Backend, prefix: &str) -> Result<Vec<Object>> {
    let (sender, pages) = std::sync::mpsc::channel();
    backend.list_pages(prefix, Arc::new(move |page| _ = sender.send(page))).await?;
    Ok(pages.try_iter().flatten().collect())
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.location("")).finish()
    }
}
