//! Sessions of one database, and the calls that run in them.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use prost::Message;
use tokio::sync::OnceCell;
use tonic::Status;

use super::channel::Reply;
use super::proto::read_request::LockHint;
use super::proto::transaction_options::read_only::TimestampBound;
use super::proto::transaction_options::{Mode, ReadOnly, ReadWrite};
use super::proto::transaction_selector::Selector;
use super::proto::{self, ExecuteSqlRequest, ReadRequest, request_options};
use super::request::Request;
use super::results::Results;
use super::service::{Call, Service};
use super::settings::{Priority, Settings};
use super::status::{classify, malformed, session_is_lost};
use crate::beam::lock;
use crate::db::target::{RefusalCode, TargetError};
use crate::model::Dialect;

/// For every call but a scan or a query of the caller's own.
pub const DEADLINE: Duration = Duration::from_secs(120);
/// Spanner drops a multiplexed session after 28 days.
const SESSION_LIFE: Duration = Duration::from_secs(7 * 24 * 3_600);
const MAX_TAG_CHARACTERS: usize = 50;
/// It succeeds whenever the database answers at all.
pub const ANY_QUERY: &str = "SELECT 1";
/// What Google's clients escape in a routing header.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

pub struct Client {
    pub service: Arc<Service>,
    pub database: String,
    pub dialect: OnceCell<Dialect>,
    /// Reads in a transaction ask for exclusive locks.
    pub locks_exclusively: bool,
    pub commit_delay: Option<prost_types::Duration>,
    excluded_from_change_streams: bool,
    priority: request_options::Priority,
    tag: String,
    /// Those that the log has told of.
    pub refused_indexes: Mutex<HashSet<String>>,
    /// The buffer of an earlier commit. A new one would likely be memory that has to be faulted in.
    pub spare: Mutex<Vec<u8>>,
    sessions: Mutex<Sessions>,
    /// Held while a session is made, so that many first calls make one between them.
    creating: tokio::sync::Mutex<()>,
}

/// The service shares one multiplexed session among all calls. The emulator answers with plain
/// ones, which hold one transaction each, and are pooled.
#[derive(Default)]
struct Sessions {
    multiplexed: Option<(String, Instant)>,
    idle: Vec<String>,
}

/// A session in use.
pub struct Session {
    pub name: String,
    pub client: Arc<Client>,
    /// It goes back to the pool, unless it turns out to be lost.
    pooled: AtomicBool,
}

impl Client {
    pub fn new(service: Arc<Service>, database: &str, settings: &Settings, job: &str) -> Self {
        let tag = format!("txBy={job}");
        let printable = tag.chars().map(|c| if c.is_ascii_graphic() { c } else { '_' });
        Self {
            service,
            database: database.to_owned(),
            dialect: OnceCell::new(),
            locks_exclusively: false,
            commit_delay: settings
                .commit_delay_ms
                .map(|delay| prost_types::Duration { seconds: 0, nanos: delay as i32 * 1_000_000 }),
            excluded_from_change_streams: settings.exclude_from_change_streams,
            priority: match settings.priority {
                Priority::High => request_options::Priority::High,
                Priority::Medium => request_options::Priority::Medium,
                Priority::Low => request_options::Priority::Low,
            },
            tag: printable.take(MAX_TAG_CHARACTERS).collect(),
            refused_indexes: Mutex::default(),
            spare: Mutex::default(),
            sessions: Mutex::default(),
            creating: tokio::sync::Mutex::default(),
        }
    }

    pub async fn session(self: &Arc<Self>) -> Result<Session, TargetError> {
        if let Some(session) = self.ready_session() {
            return Ok(session);
        }
        let _creating = self.creating.lock().await;
        if let Some(session) = self.ready_session() {
            return Ok(session);
        }
        let request = proto::CreateSessionRequest {
            database: self.database.clone(),
            session: Some(proto::Session { multiplexed: true, ..Default::default() }),
        };
        let method = "/google.spanner.v1.Spanner/CreateSession";
        let database = &self.database;
        let routing = routing("database", database);
        let made = self.unary(method, &routing, true, request.encode_to_vec().into()).await;
        let made = made.map_err(|status| classify(&status, database).blaming_the_database());
        let made: proto::Session = made.map_err(|error| match error {
            // No row was sent, so this must not look like a refused row.
            TargetError::Refused { message, .. } => {
                TargetError::Failed(format!("Spanner gives no session on {database}: {message}"))
            }
            error => error,
        })?;
        if made.multiplexed {
            lock(&self.sessions).multiplexed = Some((made.name.clone(), Instant::now()));
        }
        Ok(Session { name: made.name, client: self.clone(), pooled: (!made.multiplexed).into() })
    }

    /// Runs one request on the newest committed data.
    pub async fn read_once(
        self: &Arc<Self>,
        request: Request,
        deadline: Duration,
    ) -> Result<Results, TargetError> {
        let session = self.session().await?;
        match session.read(&request, deadline).await {
            // That is the request's fault only if the database answers another one meanwhile.
            Err(TargetError::Refused { code: RefusalCode::FailedPrecondition, .. }) => {
                let other = session.read(&Request::query(ANY_QUERY, &[]), DEADLINE).await;
                other.map_err(TargetError::blaming_the_database)?;
                session.read(&request, deadline).await
            }
            read => read,
        }
    }

    fn ready_session(self: &Arc<Self>) -> Option<Session> {
        let mut sessions = lock(&self.sessions);
        let (name, pooled) = match &sessions.multiplexed {
            Some((name, made)) if made.elapsed() < SESSION_LIFE => (name.clone(), false),
            _ => (sessions.idle.pop()?, true),
        };
        Some(Session { name, client: self.clone(), pooled: pooled.into() })
    }

    /// `aborted` is the transaction that it repeats, or empty.
    pub fn read_write(&self, aborted: Vec<u8>) -> proto::TransactionOptions {
        let mode = ReadWrite {
            multiplexed_session_previous_transaction_id: aborted,
            ..Default::default()
        };
        proto::TransactionOptions {
            mode: Some(Mode::ReadWrite(mode)),
            exclude_txn_from_change_streams: self.excluded_from_change_streams,
            ..Default::default()
        }
    }

    pub fn request_options(&self, read_write: bool) -> Option<proto::RequestOptions> {
        let mut options = proto::RequestOptions::default();
        options.set_priority(self.priority);
        let tag = if read_write { &mut options.transaction_tag } else { &mut options.request_tag };
        tag.clone_from(&self.tag);
        Some(options)
    }

    async fn unary<Reply: Message + Default>(
        &self,
        method: &'static str,
        routing: &str,
        to_leader: bool,
        request: Bytes,
    ) -> Result<Reply, Status> {
        let (database, deadline) = (&self.database, DEADLINE);
        let call = Call { method, database, routing, to_leader, deadline, request };
        let mut reply = None;
        let mut receive = |message: &[u8]| {
            reply = Some(Reply::decode(message).map_err(malformed)?);
            Ok(())
        };
        self.service.call(call, &mut receive).await?;
        reply.ok_or_else(|| Status::unavailable("the reply was empty"))
    }
}

fn routing(field: &str, name: &str) -> String {
    format!("{field}={}", utf8_percent_encode(name, RESERVED))
}

/// The newest committed data, without locks.
pub fn strong_read() -> proto::TransactionOptions {
    read_only(TimestampBound::Strong(true), false)
}

pub fn read_only(bound: TimestampBound, return_read_timestamp: bool) -> proto::TransactionOptions {
    let mode =
        Some(Mode::ReadOnly(ReadOnly { timestamp_bound: Some(bound), return_read_timestamp }));
    proto::TransactionOptions { mode, ..Default::default() }
}

/// The transaction that a read or a query runs in.
pub struct Within {
    pub selector: Selector,
    pub read_write: bool,
    pub deadline: Duration,
}

impl Session {
    pub async fn unary<Reply: Message + Default>(
        &self,
        method: &'static str,
        to_leader: bool,
        request: impl Into<Bytes>,
    ) -> Result<Reply, TargetError> {
        let routing = routing("session", &self.name);
        let reply = self.client.unary(method, &routing, to_leader, request.into()).await;
        reply.map_err(|status| self.failed(&status))
    }

    pub fn is_multiplexed(&self) -> bool {
        !self.pooled.load(Ordering::Relaxed)
    }

    async fn read(&self, request: &Request, deadline: Duration) -> Result<Results, TargetError> {
        let within =
            Within { selector: Selector::SingleUse(strong_read()), read_write: false, deadline };
        let (results, ended) = self.run(request, within).await;
        ended.map(|()| results)
    }

    /// Also gives what came before a failure, which may name a transaction to roll back. A read
    /// without locks goes on where its stream broke, for as long as each part brings more.
    pub async fn run(
        &self,
        request: &Request,
        within: Within,
    ) -> (Results, Result<(), TargetError>) {
        let (mut results, mut resume_token) = (Results::new(request.types.clone()), Vec::new());
        loop {
            let ended = self.stream(request, &within, resume_token, &mut results).await;
            let ended = ended.and_then(|()| results.end()).map_err(|status| self.failed(&status));
            let is_cut =
                matches!(ended, Err(TargetError::Unavailable { .. } | TargetError::Broke(_)));
            match (is_cut && !within.read_write).then(|| results.rewind()).flatten() {
                Some(token) => resume_token = token,
                None => return (results, ended),
            }
        }
    }

    /// Starts a query without locks whose reply may never end.
    pub async fn open(&self, request: &Request, deadline: Duration) -> Result<Reply, Status> {
        let within =
            Within { selector: Selector::SingleUse(strong_read()), read_write: false, deadline };
        let routing = routing("session", &self.name);
        self.client.service.open(self.call(request, &within, Vec::new(), &routing)).await
    }

    async fn stream(
        &self,
        request: &Request,
        within: &Within,
        resume_token: Vec<u8>,
        results: &mut Results,
    ) -> Result<(), Status> {
        let routing = routing("session", &self.name);
        let call = self.call(request, within, resume_token, &routing);
        self.client.service.call(call, &mut |message| results.receive(message)).await
    }

    fn call<'a>(
        &'a self,
        request: &Request,
        within: &Within,
        resume_token: Vec<u8>,
        routing: &'a str,
    ) -> Call<'a> {
        let Within { selector, read_write, deadline } = within;
        let (session, database) = (self.name.clone(), &self.client.database);
        let transaction = Some(proto::TransactionSelector { selector: Some(selector.clone()) });
        let request_options = self.client.request_options(*read_write);
        let (method, head) = if request.is_query {
            let head = ExecuteSqlRequest {
                session,
                transaction,
                request_options,
                resume_token,
                ..Default::default()
            };
            ("/google.spanner.v1.Spanner/ExecuteStreamingSql", head.encode_to_vec())
        } else {
            let mut head = ReadRequest {
                session,
                transaction,
                request_options,
                resume_token,
                ..Default::default()
            };
            if *read_write && self.client.locks_exclusively && !request.is_shared {
                head.set_lock_hint(LockHint::Exclusive);
            }
            ("/google.spanner.v1.Spanner/StreamingRead", head.encode_to_vec())
        };
        let request = [&request.body[..], &head].concat().into();
        Call { method, database, routing, to_leader: *read_write, deadline: *deadline, request }
    }

    pub fn failed(&self, status: &Status) -> TargetError {
        if session_is_lost(status) {
            let mut sessions = lock(&self.client.sessions);
            sessions.multiplexed.take_if(|(name, _)| *name == self.name);
            // The idle sessions have been unused for longer than this one, so they have expired
            // too.
            sessions.idle.clear();
            self.pooled.store(false, Ordering::Relaxed);
        }
        classify(status, &self.client.database)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if *self.pooled.get_mut() {
            lock(&self.client.sessions).idle.push(std::mem::take(&mut self.name));
        }
    }
}
