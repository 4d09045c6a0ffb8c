//! Finds files, by listing and through notifications.

use std::{path::Path, time::Duration};

use futures::FutureExt;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Settings;
use super::error::DatastreamError;
use super::leases::Receipt;
use super::listener::Listener;
use super::listing::{Listing, Run};
use super::position::FileId;
use crate::model::Fault;
use crate::source::files::{FilesError, require_folder};
use crate::store::{Object, Store, StoreError};

/// The least time between two listings. After a slow one it is ten times as long as that took.
const LOCAL_INTERVAL: Duration = Duration::from_millis(200);
const BUCKET_INTERVAL: Duration = Duration::from_secs(2);
/// Beside a subscription, listing only catches what no notification told of.
const NOTIFIED_INTERVAL: Duration = Duration::from_secs(600);
/// A subscription that is silent for this long is taken to rest. A listing that takes longer is stale.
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
    /// Every file.
    Listing(Store, Vec<Run>),
    Notified {
        file: File,
        receipt: Receipt,
        is_gone: bool,
    },
}

pub struct Finder {
    lister: Option<Lister>,
    listener: Option<Listener>,
    follow: bool,
}

/// Gives the files, and how long it took to list them.
type Task = AbortOnDropHandle<(Result<Listing, Fault>, Duration)>;

struct Lister {
    store: Store,
    settings: Settings,
    /// `None` in a batch run, which lists again only if a file was replaced.
    interval: Option<Duration>,
    running: Option<(Instant, Task)>,
    due: Option<Instant>,
    /// The last listing is known to be incomplete, or there has been none.
    is_stale: bool,
}

/// The folder that the settings name, unless they have only a subscription.
pub async fn input(settings: &Settings, base: &Path) -> Result<Option<Store>, Fault> {
    let wrong = |text| Err(FilesError::Setting(text).into());
    match (&*settings.path, &settings.subscription) {
        ("", None) => wrong("the source has no `path`; give the folder that Datastream writes to"),
        ("", Some(_)) => Ok(None),
        (path, Some(_)) if !path.starts_with("gs://") => {
            wrong("`source.subscription` tells of a bucket, so `source.path` must start with gs://")
        }
        (path, _) => Ok(Some(Store::open(path, base).await?)),
    }
}

impl Finder {
    pub async fn start(settings: &Settings, base: &Path, follow: bool) -> Result<Self, Fault> {
        let store = input(settings, base).await?;
        if !follow {
            store.iter().try_for_each(require_folder)?;
        }
        // A batch run finds every file by listing, and leaves the notifications for a later run.
        let name = settings.subscription.as_ref().filter(|_| follow || store.is_none());
        let listener = name.map(|name| Listener::start(name, store.clone(), settings.clone()));
        let listener = listener.transpose()?;
        let lister = store.map(|store| Lister {
            interval: follow.then_some(match (&listener, store.is_bucket()) {
                (Some(_), _) => NOTIFIED_INTERVAL,
                (None, true) => BUCKET_INTERVAL,
                (None, false) => LOCAL_INTERVAL,
            }),
            store,
            settings: settings.clone(),
            running: None,
            due: Some(Instant::now()),
            is_stale: true,
        });
        let finder = Self { lister, listener, follow };
        finder.warning().inspect(|warning| tracing::warn!("{warning}"));
        Ok(finder)
    }

    /// What has been found meanwhile. It does not wait.
    pub fn poll(&mut self) -> Result<Option<Found>, Fault> {
        if let Some(listener) = &mut self.listener
            && let Some(found) = listener.poll()?
        {
            return Ok(Some(found));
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
            (lister.due, lister.is_stale) = (Some(Instant::now() + LOCAL_INTERVAL), true);
        }
    }

    /// Whether all that there is has been handed out.
    pub fn is_caught_up(&self) -> bool {
        let is_listed = self.lister.as_ref().is_none_or(|lister| {
            !lister.is_stale && lister.running.as_ref().is_none_or(|run| run.0.elapsed() < SILENCE)
        });
        is_listed
            && self.listener.as_ref().is_none_or(|listener| match self.lister {
                Some(_) => listener.silence().is_some(),
                None => self.follow && listener.found_nothing_for() > SILENCE,
            })
    }

    /// Ends a batch run that has only a subscription. Pub/Sub may give nothing although it has a
    /// backlog, so such a run is never caught up, and never a success.
    pub fn give_up_on_silence(&self) -> Result<(), DatastreamError> {
        match &self.listener {
            Some(listener) if !self.follow && listener.silence() > Some(SILENCE) => {
                Err(DatastreamError::Unproven(listener.name().into()))
            }
            _ => Ok(()),
        }
    }

    /// Whether new files may go unnoticed, as the subscription does not answer.
    pub fn is_cut_off(&self) -> bool {
        self.listener.as_ref().is_some_and(|listener| listener.outage().is_some())
    }

    pub async fn close(&self) {
        if let Some(listener) = &self.listener {
            listener.close().await;
        }
    }

    pub fn warning(&self) -> Option<String> {
        if let Some(listener) = &self.listener {
            return listener.outage();
        }
        let store = &self.lister.as_ref()?.store;
        (!store.exists()).then(|| {
            format!("waiting for the input folder {}; check `source.path`", store.location(""))
        })
    }
}

impl Lister {
    fn poll(&mut self) -> Result<Option<Found>, Fault> {
        if self.due.take_if(|due| *due <= Instant::now()).is_some() {
            let (store, settings) = (self.store.clone(), self.settings.clone());
            let started = Instant::now();
            let skips_fresh = self.interval.is_some() && !store.is_bucket();
            let task = tokio::spawn(async move {
                (Listing::of(&store, &settings, skips_fresh).await, started.elapsed())
            });
            self.running = Some((started, AbortOnDropHandle::new(task)));
        }
        let Some((_, task)) = &mut self.running else { return Ok(None) };
        let Some(listed) = task.now_or_never() else { return Ok(None) };
        self.running = None;
        let (listing, took) = listed.map_err(StoreError::from)?;
        let listing = listing?;
        self.due =
            self.interval.map(|least| Instant::now() + least.max(took.min(SILENCE * 6) * 10));
        self.is_stale = listing.is_partial;
        Ok(Some(Found::Listing(self.store.clone(), listing.runs)))
    }
}
