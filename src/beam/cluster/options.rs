//! Who is in a cluster, and how they know each other.

use std::fmt;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use super::Calls;
use crate::beam::{Error, ErrorKind};

const TOKEN_VARIABLE: &str = "SPANFERRY_CLUSTER_TOKEN";
const TIMEOUT_VARIABLE: &str = "SPANFERRY_PEER_TIMEOUT";

/// One process's place in a cluster. Every process builds the same pipeline, and runs the same
/// number of workers. All traffic between them is TLS, authenticated by the shared token.
#[derive(Clone)]
pub struct ClusterOptions {
    pub(super) hosts: Vec<String>,
    pub(super) process: usize,
    pub(super) token: String,
    pub(super) fingerprint: String,
    pub(super) peer_timeout: Duration,
    pub(super) rejoining: bool,
    pub(super) on_join: Option<Arc<dyn Fn() + Send + Sync>>,
    pub(in crate::beam) calls: Option<Arc<Calls>>,
    /// Bound beforehand by a test, so that nothing else can take its port.
    pub(in crate::beam) listener: Option<Arc<TcpListener>>,
}

impl ClusterOptions {
    /// Process number `process` among `hosts`, which are `host:port` in the same order everywhere.
    /// It listens on its own entry.
    pub fn new(hosts: Vec<String>, process: usize, token: &str) -> Result<Self, Error> {
        let invalid = |reason: String| Err(Error::new(ErrorKind::Invalid, reason));
        for (index, host) in hosts.iter().enumerate() {
            let is_address = host.rsplit_once(':').is_some_and(|(name, port)| {
                !name.is_empty() && port.parse::<u16>().is_ok_and(|port| port > 0)
            });
            if !is_address {
                return invalid(format!("host `{host}` is not of the form name:port"));
            }
            if hosts[..index].contains(host) {
                return invalid(format!(
                    "host `{host}` is listed twice; each process needs its own"
                ));
            }
        }
        if process >= hosts.len() {
            let count = hosts.len();
            return invalid(format!(
                "there is no process {process} among {count} hosts; count from 0"
            ));
        }
        if token.is_empty() {
            return invalid(format!(
                "a cluster needs a token: set {TOKEN_VARIABLE} to the same long random text for every process"
            ));
        }
        Ok(Self {
            hosts,
            process,
            token: token.to_owned(),
            fingerprint: String::new(),
            peer_timeout: Duration::from_secs(10),
            rejoining: false,
            on_join: None,
            calls: None,
            listener: None,
        })
    }

    /// Like [`new`](Self::new), with the token from `SPANFERRY_CLUSTER_TOKEN` and, if it is set,
    /// the peer timeout in seconds from `SPANFERRY_PEER_TIMEOUT`.
    pub fn from_env(hosts: Vec<String>, process: usize) -> Result<Self, Error> {
        // A secret that was read from a file often ends in a newline on some machines only.
        let token = std::env::var(TOKEN_VARIABLE).unwrap_or_default();
        let options = Self::new(hosts, process, token.trim())?;
        let Ok(text) = std::env::var(TIMEOUT_VARIABLE) else { return Ok(options) };
        match text.parse() {
            Ok(seconds @ 1..=3600) => Ok(options.peer_timeout(Duration::from_secs(seconds))),
            _ => {
                let reason = format!("{TIMEOUT_VARIABLE} must be 1 to 3600 seconds, not `{text}`");
                Err(Error::new(ErrorKind::Invalid, reason))
            }
        }
    }

    /// Sets a text that must be the same in every process, such as the pipeline's settings. The
    /// library's version and the graph are compared in any case.
    pub fn fingerprint(mut self, text: &str) -> Self {
        text.clone_into(&mut self.fingerprint);
        self
    }

    /// Sets how long a peer may be silent before it counts as lost; the default is 10 seconds.
    pub fn peer_timeout(mut self, timeout: Duration) -> Self {
        self.peer_timeout = timeout.max(Duration::from_secs(1));
        self
    }

    /// Says that this process has been in the cluster before. A peer that refuses it is then the
    /// one that is wrong, so it is waited out like a lost one.
    pub fn rejoining(mut self, rejoining: bool) -> Self {
        self.rejoining = rejoining;
        self
    }

    /// Sets a function to call once every peer is connected, before any transform runs.
    pub fn on_join(mut self, joined: impl Fn() + Send + Sync + 'static) -> Self {
        self.on_join = Some(Arc::new(joined));
        self
    }

    pub(super) fn describe(&self, process: usize) -> String {
        format!("process {process} at {}", self.hosts[process])
    }
}

impl fmt::Debug for ClusterOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClusterOptions")
            .field("hosts", &self.hosts)
            .field("process", &self.process)
            .finish_non_exhaustive()
    }
}
