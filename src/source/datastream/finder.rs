//! Finds files, by listing and through notifications.

use std::{collections::HashMap, path::Path, time::Duration};

use futures::{FutureExt, future::try_join_all};
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::position::FileId;
use super::pubsub::{Notification, Receipt, Subscription};
use super::{DatastreamError, Settings};
use crate::model::Timestamp;
use crate::store::{Object, Store, StoreError};

/// The least time between two listings. A slow listing rests for ten times its own length.
const LOCAL_REST: Duration = Duration::from_millis(200);
const BUCKET_REST: Duration = Duration::from_secs(2);
/// Beside a subscription, listing only catches what no notification told of.
const NOTIFIED_REST: Duration = Duration::from_secs(600);
/// A local file that changed more recently than this may still be being written.
const FRESH_NANOS: i128 = 100_000_000;
/// A subscription that stays silent for this long has nothing left.
const SILENCE: Duration = Duration::from_secs(5);

pub struct File {
    pub id: FileId,
    pub store: Store,
    pub object: Object,
}

impl File {
    pub fn new(store: &Store, object: Object) -> Self {
        Self { id: Self::id(store, &object), store: store.clone(), object }
    }

    pub fn id(store: &Store, object: &Object) -> FileId {
        // A local folder may be moved along with its job.
        match store.is_bucket() {
            true => FileId::new(&store.location(&object.name), object.size, object.generation),
            false => FileId::new(&object.name, object.size, object.generation),
        }
    }

    pub fn location(&self) -> String {
        self.store.location(&self.object.name)
    }
}

pub enum Found {
    /// Every file, oldest first.
    Listing(Store, Vec<Object>),
    Notified {
        file: File,
        receipt: Receipt,
        is_gone: bool,
    },
}

pub struct Finder {
    lister: Option<Lister>,
    listener: Option<Listener>,
}

/// Gives the files, and how long it took to list them.
type Listing = AbortOnDropHandle<(Result<Vec<Object>, DatastreamError>, Duration)>;

struct Lister {
    store: Store,
    settings: Settings,
    /// `None` in a batch run, which lists again only if a file was replaced.
    rest: Option<Duration>,
    running: Option<(Instant, Listing)>,
    due: Option<Instant>,
    /// The last listing is known to be incomplete, or there has been none.
    is_stale: bool,
}

struct Listener {
    subscription: Subscription,
    found: mpsc::Receiver<Result<Found, DatastreamError>>,
    last_heard: Instant,
    _task: AbortOnDropHandle<()>,
}

/// The folder that the settings name, unless they have only a subscription.
pub async fn input(settings: &Settings, base: &Path) -> Result<Option<Store>, DatastreamError> {
    let wrong = |text| Err(DatastreamError::Setting(text));
    match (&*settings.path, &settings.subscription) {
        ("", None) => wrong("the source has no `path`; give the folder that Datastream writes to"),
        ("", Some(_)) => Ok(None),
        (path, Some(_)) if !path.starts_with("gs://") => {
            wrong("`source.subscription` tells of a bucket, so `source.path` must start with gs://")
        }
        (path, _) => Ok(Some(Store::open(path, base).await?)),
    }
}

/// The files that hold anything, oldest first, which is about the order of their changes.
pub async fn list(store: &Store, settings: &Settings) -> Result<Vec<Object>, DatastreamError> {
    let mut objects = Vec::new();
    for object in store.list("").await? {
        let is_due = object.size > 0 && Some(object.modified) >= settings.start_time;
        if is_due && selects(settings, &object.name)? {
            objects.push(object);
        }
    }
    objects.sort_unstable_by(|a, b| (a.modified, &a.name).cmp(&(b.modified, &b.name)));
    Ok(objects)
}

fn selects(settings: &Settings, name: &str) -> Result<bool, DatastreamError> {
    settings.pattern.as_ref().map_or(Ok(true), |pattern| pattern.selects(name))
}

impl Finder {
    pub async fn start(
        settings: &Settings,
        base: &Path,
        follow: bool,
    ) -> Result<Self, DatastreamError> {
        let store = input(settings, base).await?;
        if let Some(store) = store.as_ref().filter(|store| !store.exists() && !follow) {
            return Err(DatastreamError::NoFolder(store.location("")));
        }
        // A listing shows a batch run all there is; the notifications keep for a later run.
        let name = settings.subscription.as_ref().filter(|_| follow || store.is_none());
        let listener =
            name.map(|name| Listener::start(name, store.clone(), settings.clone())).transpose()?;
        let lister = store.map(|store| Lister {
            rest: follow.then_some(match (&listener, store.is_bucket()) {
                (Some(_), _) => NOTIFIED_REST,
                (None, true) => BUCKET_REST,
                (None, false) => LOCAL_REST,
            }),
            store,
            settings: settings.clone(),
            running: None,
            due: Some(Instant::now()),
            is_stale: true,
        });
        let finder = Self { lister, listener };
        finder.warning().inspect(|warning| tracing::warn!("{warning}"));
        Ok(finder)
    }

    /// What has been found meanwhile. It does not wait.
    pub fn poll(&mut self) -> Result<Option<Found>, DatastreamError> {
        if let Some(listener) = &mut self.listener
            && let Ok(found) = listener.found.try_recv()
        {
            listener.last_heard = Instant::now();
            return found.map(Some);
        }
        Ok(self.lister.as_mut().map(Lister::poll).transpose()?.flatten())
    }

    /// The input folder, unless there is only a subscription.
    pub fn folder(&self) -> Option<Store> {
        Some(self.lister.as_ref()?.store.clone())
    }

    pub fn list_again(&mut self) {
        if let Some(lister) = &mut self.lister {
            lister.running = None;
            (lister.due, lister.is_stale) = (Some(Instant::now() + LOCAL_REST), true);
        }
    }

    /// Whether all that there is has been handed out.
    pub fn is_caught_up(&self) -> bool {
        let is_listed = self.lister.as_ref().is_none_or(|lister| {
            !lister.is_stale && lister.running.as_ref().is_none_or(|run| run.0.elapsed() < SILENCE)
        });
        is_listed
            && self.listener.as_ref().is_none_or(|listener| {
                let is_drained = self.lister.is_some() || listener.last_heard.elapsed() > SILENCE;
                is_drained && listener.subscription.is_reachable()
            })
    }

    pub async fn acknowledge(&self, receipts: Vec<Receipt>) {
        if let Some(listener) = &self.listener {
            listener.subscription.acknowledge(receipts).await;
        }
    }

    pub fn warning(&self) -> Option<String> {
        let store = &self.lister.as_ref()?.store;
        (!store.exists()).then(|| {
            format!("waiting for the input folder {}; check `source.path`", store.location(""))
        })
    }
}

impl Lister {
    fn poll(&mut self) -> Result<Option<Found>, DatastreamError> {
        if self.due.take_if(|due| *due <= Instant::now()).is_some() {
            let (store, settings) = (self.store.clone(), self.settings.clone());
            let started = Instant::now();
            let task =
                tokio::spawn(async move { (list(&store, &settings).await, started.elapsed()) });
            self.running = Some((started, AbortOnDropHandle::new(task)));
        }
        let Some((_, task)) = &mut self.running else { return Ok(None) };
        let Some(listed) = task.now_or_never() else { return Ok(None) };
        self.running = None;
        let (files, took) = listed.map_err(StoreError::from)?;
        let mut files = files?;
        self.due = self.rest.map(|rest| Instant::now() + rest.max(took.min(SILENCE * 6) * 10));
        let listed = files.len();
        if self.rest.is_some() && !self.store.is_bucket() {
            let nanos =
                |at: Timestamp| i128::from(at.seconds()) * 1_000_000_000 + i128::from(at.nanos());
            let now = nanos(Timestamp::now());
            files.retain(|file| !(0..FRESH_NANOS).contains(&(now - nanos(file.modified))));
        }
        self.is_stale = files.len() < listed;
        Ok(Some(Found::Listing(self.store.clone(), files)))
    }
}

impl Listener {
    fn start(
        name: &str,
        within: Option<Store>,
        settings: Settings,
    ) -> Result<Self, DatastreamError> {
        let subscription = Subscription::open(name)?;
        let (sender, found) = mpsc::channel(1_024);
        let listening = subscription.clone();
        let task = tokio::spawn(async move {
            let error = tokio::select! {
                Err(error) = listen(&listening, within, &settings, &sender) => error,
                never = listening.keep_leases() => match never {},
            };
            let _ = sender.send(Err(error)).await;
        });
        Ok(Self {
            subscription,
            found,
            last_heard: Instant::now(),
            _task: AbortOnDropHandle::new(task),
        })
    }
}

async fn listen(
    subscription: &Subscription,
    within: Option<Store>,
    settings: &Settings,
    sender: &mpsc::Sender<Result<Found, DatastreamError>>,
) -> Result<std::convert::Infallible, DatastreamError> {
    let mut buckets = HashMap::new();
    loop {
        let (mut wanted, mut ignored) = (Vec::new(), Vec::new());
        for (notification, receipt) in subscription.pull().await? {
            let Some(Notification { bucket, name, generation }) = notification else {
                ignored.push(receipt);
                continue;
            };
            let url = format!("gs://{bucket}/{name}");
            let store = match (&within, buckets.get(&bucket)) {
                (Some(store), _) | (None, Some(store)) => store.clone(),
                (None, None) => {
                    let store = Store::open(&format!("gs://{bucket}"), Path::new("")).await?;
                    buckets.entry(bucket).or_insert(store).clone()
                }
            };
            let holds_it =
                |folder: &String| url.starts_with(&format!("{}/", folder.trim_end_matches('/')));
            match url
                .strip_prefix(&store.location(""))
                .filter(|_| !settings.own_folders.iter().any(holds_it))
            {
                Some(name) if selects(settings, name)? => {
                    wanted.push((store, name.to_owned(), generation, receipt));
                }
                _ => {
                    tracing::debug!("{url} is no input");
                    ignored.push(receipt);
                }
            }
        }
        let objects = try_join_all(wanted.iter().map(|(store, name, ..)| store.find(name))).await?;
        for ((store, name, generation, receipt), object) in wanted.into_iter().zip(objects) {
            let is_gone = object.is_none();
            // The reader finds it missing too, and makes the letter.
            let gone = || Object { name, size: 1, generation, modified: Timestamp::now() };
            match object.unwrap_or_else(gone) {
                Object { size: 0, .. } => ignored.push(receipt),
                object => {
                    let file = File::new(&store, object);
                    let _ = sender.send(Ok(Found::Notified { file, receipt, is_gone })).await;
                }
            }
        }
        subscription.acknowledge(ignored).await;
    }
}
