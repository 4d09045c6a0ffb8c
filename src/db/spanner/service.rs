//! The way to Spanner or its emulator: channels, credentials and raw gRPC calls.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use google_cloud_auth::credentials::{self, CacheableResource, Credentials};
use http::{HeaderMap, HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use rustls::RootCertStore;
use tokio::time::Instant;
use tonic::{Code, Status};

use super::channel::{Channel, Reply};
use super::client::DEADLINE;
use super::proxy::Route;
use super::settings::{Emulator, Settings};
use super::silence::Silence;
use crate::db::target::TargetError;
use crate::model::Timestamp;

const GOOGLE: &str = "https://spanner.googleapis.com";
/// Google's front end carries 100 calls at once on a connection.
const CHANNELS: usize = 4;
const WINDOW_BYTES: u32 = 16 << 20;
/// Each partition of a change stream holds a call open, and fills its window while it waits.
const PARTITION_CHANNELS: usize = 64;
const PARTITION_WINDOW_BYTES: u32 = 512 << 10;
/// What has kept a call waiting so long, such as a firewall that lost its state, has likely cut the
/// other connections too. To find that out would take each of them as long.
const LONG_SILENCE: Duration = Duration::from_secs(60);

pub struct Service {
    /// Of the calls that should be short.
    pub silence: Silence,
    channels: Vec<Channel>,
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
    pub request: Bytes,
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
        let address = grpc_url.parse::<Uri>().ok().filter(|it| it.scheme().is_some());
        let address = address.ok_or_else(|| {
            TargetError::Settings(format!(
                "cannot use {grpc_url} as Spanner's address; mend target.endpoint or \
                 SPANNER_EMULATOR_HOST"
            ))
        })?;
        let (mut credentials, mut roots) = (None, RootCertStore::empty());
        if emulator.is_none() {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            if roots.is_empty() {
                return Err(TargetError::Settings(
                    "this machine has no certificate authorities to check Spanner's certificate \
                     by; install its `ca-certificates` package, or mend SSL_CERT_FILE"
                        .into(),
                ));
            }
            credentials = Some(credentials::Builder::default().build().map_err(|error| {
                TargetError::Failed(format!(
                    "cannot load Google's default credentials: {error}; sign in with `gcloud auth \
                     application-default login` or mend GOOGLE_APPLICATION_CREDENTIALS"
                ))
            })?);
        }
        let route = Route::to(address, &Matcher::from_env(), roots)?;
        let channels = (0..channels).map(|_| Channel::new(route.clone(), window)).collect();
        Ok(Self {
            silence: Silence::default(),
            channels,
            preferred: AtomicUsize::new(0),
            credentials,
            rest_url,
        })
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
        let (deadline, mut chosen) = (call.deadline, None);
        let awaited = (deadline <= DEADLINE).then(|| self.silence.begin(Timestamp::now()));
        let began = Instant::now();
        let exchange = async {
            let mut reply = self.start(call, &mut chosen).await?;
            while let Some(message) = reply.next().await? {
                receive(&message)?;
            }
            Ok(())
        };
        let ended = tokio::time::timeout(deadline, exchange).await.unwrap_or_else(|_| {
            Err(Status::deadline_exceeded(format!("no reply in {} s", deadline.as_secs())))
        });
        let code = ended.as_ref().err().map(Status::code);
        let is_lost = matches!(code, Some(Code::DeadlineExceeded | Code::Unavailable))
            && began.elapsed() >= LONG_SILENCE;
        if is_lost {
            self.channels.iter().for_each(Channel::abandon);
        }
        if let Some(awaited) = awaited {
            awaited.end(!is_lost);
        }
        if let Some(chosen) = chosen
            && code.is_some_and(|code| code != Code::Aborted)
        {
            self.preferred.store((chosen + 1) % self.channels.len(), Ordering::Relaxed);
        }
        ended
    }

    /// Makes a call whose reply its caller reads at its own pace.
    pub async fn open(&self, call: Call<'_>) -> Result<Reply, Status> {
        self.start(call, &mut None).await
    }

    fn least_busy(&self) -> usize {
        let (first, count) = (self.preferred.load(Ordering::Relaxed), self.channels.len());
        let in_turn = (first..first + count).map(|at| at % count);
        in_turn.min_by_key(|&at| self.channels[at].load()).unwrap_or(0)
    }

    /// The channel is `chosen` only after the wait for a token, so that its load shows at once.
    async fn start(&self, call: Call<'_>, chosen: &mut Option<usize>) -> Result<Reply, Status> {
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
        let channel = &self.channels[*chosen.insert(self.least_busy())];
        channel.call(call.method, headers, call.deadline, call.request).await
    }
}
