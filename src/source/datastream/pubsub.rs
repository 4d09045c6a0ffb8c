//! A Pub/Sub subscription to a bucket's notifications, over the REST API.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use google_cloud_auth::credentials::{self, CacheableResource, Credentials};
use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::DatastreamError;
use crate::retry::Backoff;
use crate::store::{Generation, emulator_url};

/// A held message stays with this job for this many seconds after each renewal.
const LEASE_SECONDS: u64 = 30;
/// A subscription's own deadline is at least 10 seconds.
const RENEWAL: Duration = Duration::from_secs(4);
/// No more is pulled while this many messages are held.
const MOST_HELD: usize = 4_096;
const MOST_PULLED: usize = 128;
/// This many receipts stay within a request's 512 KB.
const MOST_RECEIPTS: usize = 1_000;
/// The server holds a pull open while it has nothing.
const PULL_TIMEOUT: Duration = Duration::from_secs(120);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Acknowledges one message.
pub type Receipt = String;

/// A new object.
pub struct Notification {
    pub bucket: String,
    pub name: String,
    pub generation: Generation,
}

#[derive(Clone)]
pub struct Subscription(Arc<Shared>);

struct Shared {
    name: String,
    url: String,
    http: reqwest::Client,
    /// `None` for an emulator.
    credentials: Option<Credentials>,
    held: Mutex<HashSet<Receipt>>,
    is_reachable: AtomicBool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Received {
    ack_id: Receipt,
    message: Message,
}

#[derive(Deserialize)]
struct Message {
    #[serde(default)]
    attributes: HashMap<String, String>,
}

impl Subscription {
    pub fn open(name: &str) -> Result<Self, DatastreamError> {
        let is_plain = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_.~+%:".contains(&byte))
        };
        let parts: Vec<_> = name.split('/').collect();
        if !matches!(parts[..], ["projects", project, "subscriptions", id] if is_plain(project) && is_plain(id))
        {
            let wanted = "`source.subscription` must be projects/PROJECT/subscriptions/NAME";
            return Err(DatastreamError::Setting(wanted));
        }
        let unusable = |cause: String| DatastreamError::Subscription { name: name.into(), cause };
        let (host, http, credentials) = match emulator_url("PUBSUB_EMULATOR_HOST") {
            Some(url) => (url, reqwest::Client::builder().no_proxy(), None),
            None => {
                let credentials = credentials::Builder::default().build();
                let credentials = credentials.map_err(|error| unusable(error.to_string()))?;
                (
                    "https://pubsub.googleapis.com".into(),
                    reqwest::Client::builder(),
                    Some(credentials),
                )
            }
        };
        Ok(Self(Arc::new(Shared {
            name: name.into(),
            url: format!("{host}/v1/{}", name.replace('%', "%25")),
            http: http.build().map_err(|error| unusable(error.to_string()))?,
            credentials,
            held: Mutex::default(),
            is_reachable: AtomicBool::new(true),
        })))
    }

    /// Whether the last call got an answer.
    pub fn is_reachable(&self) -> bool {
        self.0.is_reachable.load(Ordering::Relaxed)
    }

    /// Shows that the subscription exists and may be read, without taking a message.
    pub async fn probe(&self) -> Result<(), DatastreamError> {
        match self.0.credentials {
            Some(_) => {
                let wanted = json!({"permissions": ["pubsub.subscriptions.consume"]});
                let granted = self.call(":testIamPermissions", Some(&wanted), CALL_TIMEOUT).await?;
                match granted == wanted {
                    true => Ok(()),
                    false => Err(self.refused("it is missing, or may not be read".into())),
                }
            }
            None => self.call("", None, CALL_TIMEOUT).await.map(drop),
        }
    }

    /// The next messages, each of which is held until it is acknowledged. One that tells of no new
    /// file has no notification. An outage is waited out.
    pub async fn pull(&self) -> Result<Vec<(Option<Notification>, Receipt)>, DatastreamError> {
        while self.held().len() >= MOST_HELD {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let (request, mut backoff) = (json!({"maxMessages": MOST_PULLED}), Backoff::default());
        let mut reply = loop {
            match self.call(":pull", Some(&request), PULL_TIMEOUT).await {
                Err(error @ DatastreamError::Unavailable { .. }) => {
                    self.0.is_reachable.store(false, Ordering::Relaxed);
                    tracing::warn!("{error}; trying again");
                }
                reply => break reply?,
            }
            tokio::time::sleep(backoff.pause()).await;
            // A pull that finds nothing is slow to answer, so it cannot show that the outage is over.
            self.0.is_reachable.store(self.probe().await.is_ok(), Ordering::Relaxed);
        };
        self.0.is_reachable.store(true, Ordering::Relaxed);
        let received = reply.get_mut("receivedMessages").map_or(json!([]), Json::take);
        let received: Vec<Received> = serde_json::from_value(received)
            .map_err(|error| self.refused(format!("its reply is not understood ({error})")))?;
        if received.is_empty() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        self.held().extend(received.iter().map(|received| received.ack_id.clone()));
        Ok(received.into_iter().map(|one| (notification(one.message), one.ack_id)).collect())
    }

    /// Keeps the held messages from being delivered again.
    pub async fn keep_leases(&self) -> Infallible {
        loop {
            tokio::time::sleep(RENEWAL).await;
            let held: Vec<Receipt> = self.held().iter().cloned().collect();
            let request = json!({"ackDeadlineSeconds": LEASE_SECONDS});
            self.send_receipts(":modifyAckDeadline", request, &held).await;
        }
    }

    pub async fn acknowledge(&self, receipts: Vec<Receipt>) {
        self.send_receipts(":acknowledge", json!({}), &receipts).await;
        let mut held = self.held();
        for receipt in &receipts {
            held.remove(receipt);
        }
    }

    /// A failure only makes a message come again, and then its file is known to be read.
    async fn send_receipts(&self, method: &str, mut request: Json, receipts: &[Receipt]) {
        for receipts in receipts.chunks(MOST_RECEIPTS) {
            request["ackIds"] = json!(receipts);
            if let Err(error) = self.call(method, Some(&request), CALL_TIMEOUT).await {
                return tracing::warn!("{error}; some notifications will come again");
            }
        }
    }

    async fn call(
        &self,
        method: &str,
        body: Option<&Json>,
        timeout: Duration,
    ) -> Result<Json, DatastreamError> {
        let Shared { name, url, http, credentials, .. } = &*self.0;
        let unavailable =
            |cause: String| DatastreamError::Unavailable { name: name.clone(), cause };
        let url = format!("{url}{method}");
        let mut request = body.map_or_else(|| http.get(&url), |body| http.post(&url).json(body));
        if let Some(credentials) = credentials {
            match credentials.headers(http::Extensions::new()).await {
                Ok(CacheableResource::New { data, .. }) => request = request.headers(data),
                Ok(CacheableResource::NotModified) => {}
                Err(error) if error.is_transient() => return Err(unavailable(error.to_string())),
                Err(error) => return Err(self.refused(error.to_string())),
            }
        }
        let reply = request.timeout(timeout).send().await;
        let reply = reply.map_err(|error| unavailable(error.to_string()))?;
        let (status, body) = (reply.status(), reply.json::<Json>().await);
        match (status.as_u16(), body) {
            (200..300, body) => body.map_err(|error| unavailable(error.to_string())),
            (408 | 409 | 429 | 499.., _) => Err(unavailable(status.to_string())),
            (_, body) => {
                let message = body.as_ref().ok().and_then(|body| body["error"]["message"].as_str());
                Err(self.refused(message.map_or_else(|| status.to_string(), str::to_owned)))
            }
        }
    }

    fn refused(&self, cause: String) -> DatastreamError {
        DatastreamError::Subscription { name: self.0.name.clone(), cause }
    }

    fn held(&self) -> MutexGuard<'_, HashSet<Receipt>> {
        self.0.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn notification(Message { mut attributes }: Message) -> Option<Notification> {
    attributes.get("eventType").filter(|kind| *kind == "OBJECT_FINALIZE")?;
    let generation = attributes.get("objectGeneration").and_then(|text| text.parse().ok());
    Some(Notification {
        bucket: attributes.remove("bucketId")?,
        name: attributes.remove("objectId").filter(|name| !name.ends_with('/'))?,
        generation: Generation(generation.unwrap_or(0)),
    })
}
