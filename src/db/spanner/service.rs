//! The way to Spanner or its emulator: channels, credentials and raw gRPC calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use google_cloud_auth::credentials::{self, CacheableResource, Credentials};
use http::{HeaderMap, HeaderValue};
use hyper_util::client::proxy::matcher::Matcher;
use tonic::metadata::MetadataMap;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Status, Streaming};

use super::executor::OneTask;
use super::proxy::Route;
use super::raw;
use super::settings::{Emulator, Settings};
use super::status::root_cause;
use crate::db::target::TargetError;

const GOOGLE: &str = "https://spanner.googleapis.com";
/// Google's front end carries 100 calls at once on a connection.
const CHANNELS: usize = 4;
const WINDOW_BYTES: u32 = 16 << 20;
/// Each partition of a change stream holds a call open, and fills its window while it waits.
const PARTITION_CHANNELS: usize = 64;
const PARTITION_WINDOW_BYTES: u32 = 512 << 10;
/// Room for the windows of all the calls on a connection.
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;

pub struct Service {
    /// Each call in flight holds a clone of its channel's `Arc`, so the count tells how busy that
    /// is.
    channels: Vec<Arc<Channel>>,
    /// The channel to use among equally busy ones. It moves to the next when a call fails.
    preferred: AtomicUsize,
    /// `None` for an emulator.
    credentials: Option<Credentials>,
    /// Where the admin API is.
    pub rest_url: String,
}

/// One gRPC call.
pub struct Call<'a> {
    /// The whole path of the method.
    pub method: &'static str,
    pub database: &'a str,
    /// The request's first field, as `name=value`. Google's front end routes by it.
    pub routing: &'a str,
    /// Part of a read-write transaction, which only the leader serves.
    pub to_leader: bool,
    pub deadline: Duration,
    pub request: Vec<u8>,
}

/// A reply that is read message by message.
pub struct Reply {
    messages: Streaming<Bytes>,
    _channel: Arc<Channel>,
}

impl Reply {
    pub async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        self.messages.message().await
    }
}

impl Service {
    /// Connects at the first call.
    pub fn new(settings: &Settings) -> Result<Self, TargetError> {
        Self::with(settings, CHANNELS, WINDOW_BYTES)
    }

    /// The same, for the many lasting queries of a change stream.
    pub fn for_partitions(settings: &Settings) -> Result<Self, TargetError> {
        Self::with(settings, PARTITION_CHANNELS, PARTITION_WINDOW_BYTES)
    }

    fn with(settings: &Settings, channels: usize, window: u32) -> Result<Self, TargetError> {
        let emulator = settings.emulator.clone().or_else(Emulator::from_environment);
        let (grpc_url, rest_url) = match &emulator {
            Some(Emulator { grpc, rest }) => (format!("http://{grpc}"), format!("http://{rest}")),
            None => {
                let url = settings.endpoint.as_deref().unwrap_or(GOOGLE).trim_end_matches('/');
                (url.to_owned(), url.to_owned())
            }
        };
        let unusable = |error: tonic::transport::Error| {
            TargetError::Settings(format!(
                "cannot use {grpc_url} as Spanner's address ({}); mend target.endpoint or \
                 SPANNER_EMULATOR_HOST",
                root_cause(&error)
            ))
        };
        let mut endpoint = Endpoint::from_shared(grpc_url.clone())
            .and_then(|at| at.user_agent(concat!("spanferry/", env!("CARGO_PKG_VERSION"))))
            .map_err(unusable)?
            .connect_timeout(Duration::from_secs(20))
            .initial_stream_window_size(window)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES);
        let mut credentials = None;
        if emulator.is_none() {
            endpoint = endpoint
                .http2_keep_alive_interval(Duration::from_secs(120))
                .tls_config(ClientTlsConfig::new().with_native_roots())
                .map_err(unusable)?;
            credentials = Some(credentials::Builder::default().build().map_err(|error| {
                TargetError::Failed(format!(
                    "cannot load Google's default credentials: {error}; sign in with `gcloud auth \
                     application-default login` or mend GOOGLE_APPLICATION_CREDENTIALS"
                ))
            })?);
        }
        let route = Route::to(endpoint.uri(), &Matcher::from_env())?;
        let connect = |_| route.connect_lazy(&endpoint.clone().executor(OneTask::spawn()));
        let channels = (0..channels).map(connect).map(Arc::new).collect();
        Ok(Self { channels, preferred: AtomicUsize::new(0), credentials, rest_url })
    }

    pub fn is_emulator(&self) -> bool {
        self.credentials.is_none()
    }

    /// The headers that prove who calls.
    pub async fn authorization(&self) -> Result<HeaderMap, Status> {
        let Some(credentials) = &self.credentials else { return Ok(HeaderMap::new()) };
        match credentials.headers(http::Extensions::new()).await {
            Ok(CacheableResource::New { data, .. }) => Ok(data),
            Ok(CacheableResource::NotModified) => Err(Status::unavailable("no access token came")),
            Err(error) if error.is_transient() => {
                Err(Status::unavailable(format!("cannot get an access token: {error}")))
            }
            Err(error) => Err(Status::unauthenticated(error.to_string())),
        }
    }

    /// Makes a call and gives each message of the reply to `receive`, all within the deadline.
    pub async fn call(
        &self,
        call: Call<'_>,
        receive: &mut (dyn FnMut(&[u8]) -> Result<(), Status> + Send),
    ) -> Result<(), Status> {
        let (deadline, chosen) = (call.deadline, self.least_busy());
        let channel = Arc::clone(&self.channels[chosen]);
        let exchange = async {
            let mut reply = self.start(&channel, call).await?;
            while let Some(message) = reply.message().await? {
                receive(&message)?;
            }
            Ok(())
        };
        let ended = tokio::time::timeout(deadline, exchange).await.unwrap_or_else(|_| {
            Err(Status::deadline_exceeded(format!("no reply in {} s", deadline.as_secs())))
        });
        if ended.as_ref().is_err_and(|status| status.code() != Code::Aborted) {
            self.preferred.store((chosen + 1) % self.channels.len(), Ordering::Relaxed);
        }
        ended
    }

    /// Makes a call whose reply its caller reads at its own pace.
    pub async fn open(&self, call: Call<'_>) -> Result<Reply, Status> {
        let channel = Arc::clone(&self.channels[self.least_busy()]);
        Ok(Reply { messages: self.start(&channel, call).await?, _channel: channel })
    }

    fn least_busy(&self) -> usize {
        let (first, count) = (self.preferred.load(Ordering::Relaxed), self.channels.len());
        let in_turn = (first..first + count).map(|at| at % count);
        in_turn.min_by_key(|&at| Arc::strong_count(&self.channels[at])).unwrap_or(0)
    }

    async fn start(&self, channel: &Channel, call: Call<'_>) -> Result<Streaming<Bytes>, Status> {
        let mut headers = self.authorization().await?;
        if let Ok(database) = HeaderValue::from_str(call.database) {
            headers.insert("google-cloud-resource-prefix", database);
        }
        if let Ok(routing) = HeaderValue::from_str(call.routing) {
            headers.insert("x-goog-request-params", routing);
        }
        if call.to_leader {
            headers.insert("x-goog-spanner-route-to-leader", HeaderValue::from_static("true"));
        }
        let mut request = tonic::Request::new(call.request);
        *request.metadata_mut() = MetadataMap::from_headers(headers);
        request.set_timeout(call.deadline);
        raw::call(channel.clone(), call.method, request).await
    }
}
