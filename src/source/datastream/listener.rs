//! Turns a subscription's notifications into the files that they are about.

use std::{collections::HashMap, path::Path, pin::pin, time::Duration};

use futures::{Stream, StreamExt, future::try_join_all};
use google_cloud_pubsub::subscriber::ShutdownToken;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Settings;
use super::finder::{File, Found};
use super::pubsub::{Delivery, MOST_HELD, Notification, Subscription};
use crate::model::{Fault, Timestamp};
use crate::store::{Object, Store};

/// How many notified objects are looked up at once.
const LOOKUPS: usize = 128;
/// How long the last acknowledgements may take. One that is lost only makes its message come again.
const CLOSING: Duration = Duration::from_secs(10);

pub struct Listener {
    found: mpsc::Receiver<Result<Found, Fault>>,
    reached_at: watch::Receiver<Option<Instant>>,
    last_heard: Instant,
    shutdown: ShutdownToken,
    _task: AbortOnDropHandle<()>,
}

impl Listener {
    /// Objects outside `within`, if it is given, are no input.
    pub async fn start(
        name: &str,
        within: Option<Store>,
        settings: Settings,
    ) -> Result<Self, Fault> {
        let subscription = Subscription::open(name).await?;
        let ((deliveries, shutdown), (sender, found)) =
            (subscription.subscribe(), mpsc::channel(1_024));
        let (monitored, reached_at) = watch::channel(None);
        let task = AbortOnDropHandle::new(tokio::spawn(async move {
            let ended = tokio::select! {
                ended = listen(deliveries, within, &settings, &sender) => ended,
                never = subscription.monitor(monitored) => match never {},
            };
            if let Err(error) = ended {
                let _ = sender.send(Err(error)).await;
            }
        }));
        Ok(Self { found, reached_at, last_heard: Instant::now(), shutdown, _task: task })
    }

    /// The next file, if one has been notified. It does not wait. `held` messages are unacknowledged.
    pub fn poll(&mut self, held: usize) -> Result<Option<Found>, Fault> {
        let found = self.found.try_recv().ok();
        // Silence counts only while messages can arrive.
        if found.is_some() || self.silence().is_none() || held > usize::from(MOST_HELD / 2) {
            self.last_heard = Instant::now();
        }
        found.transpose()
    }

    /// For how long the subscription is known to have been silent; `None` if it cannot be reached.
    pub fn silence(&self) -> Option<Duration> {
        self.reached_at.borrow().map(|at| at.saturating_duration_since(self.last_heard))
    }

    /// Sends the acknowledgements that are still queued, and gives all other messages back.
    pub async fn close(&self) {
        let _ = tokio::time::timeout(CLOSING, self.shutdown.shutdown()).await;
    }
}

async fn listen(
    deliveries: impl Stream<Item = Delivery>,
    within: Option<Store>,
    settings: &Settings,
    sender: &mpsc::Sender<Result<Found, Fault>>,
) -> Result<(), Fault> {
    let (mut batches, mut buckets) = (pin!(deliveries.ready_chunks(LOOKUPS)), HashMap::new());
    while let Some(batch) = batches.next().await {
        let mut wanted = Vec::new();
        for delivery in batch {
            let (notification, receipt) = delivery?;
            let Some(Notification { bucket, name, generation }) = notification else {
                receipt.ack();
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
            let is_own = settings.own_folders.iter().any(holds_it);
            match url.strip_prefix(&store.location("")).filter(|_| !is_own) {
                Some(name) if settings.selects(name)? => {
                    wanted.push((store, name.to_owned(), generation, receipt));
                }
                _ => {
                    tracing::debug!("{url} is no input");
                    receipt.ack();
                }
            }
        }
        let objects = try_join_all(wanted.iter().map(|(store, name, ..)| store.find(name))).await?;
        for ((store, name, generation, receipt), object) in wanted.into_iter().zip(objects) {
            let is_gone = object.is_none();
            // The reader finds it missing too, and makes the letter.
            let gone = || Object { name, size: 1, generation, modified: Timestamp::now() };
            match object.unwrap_or_else(gone) {
                Object { size: 0, .. } => receipt.ack(),
                object => {
                    let file = File::new(&store, object);
                    let _ = sender.send(Ok(Found::Notified { file, receipt, is_gone })).await;
                }
            }
        }
    }
    Ok(())
}
