//! One HTTP/2 connection, for gRPC calls whose requests are encoded already.
//!
//! It is `h2` alone. Through tonic's and hyper's layers a call took four tasks and two writes, and
//! a job makes several small calls for each commit.

use std::error::Error;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures::future::{BoxFuture, FutureExt, Shared};
use h2::client::SendRequest;
use h2::{Ping, PingPong, RecvStream};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};
use tracing::{debug, warn};

use super::proxy::Route;
use super::status::root_cause;
use crate::beam::lock;

const CONNECT_WITHIN: Duration = Duration::from_secs(20);
/// As Google's own clients do.
const BETWEEN_PINGS: Duration = Duration::from_secs(120);
const PONG_WITHIN: Duration = Duration::from_secs(20);
/// Room for the windows of all the calls on a connection.
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;
/// A flag for compression and a size stand before each message.
const PREFIX_BYTES: usize = 5;
const FEW_CALLS: usize = 16;
const FEW_BYTES: usize = 64 << 10;
const GRPC: &str = "application/grpc";
const USER_AGENT: &str = concat!("spanferry/", env!("CARGO_PKG_VERSION"));

type Connecting = Shared<BoxFuture<'static, Result<SendRequest<Bytes>, Status>>>;

/// It connects at the first call, and again once the connection takes no more.
pub struct Channel {
    route: Route,
    /// How much of a reply may arrive before it is read.
    window: u32,
    connection: Mutex<Option<Connecting>>,
    traffic: Arc<Traffic>,
}

#[derive(Default)]
struct Traffic {
    /// The calls in flight, and their requests' bytes.
    calls: AtomicUsize,
    bytes: AtomicUsize,
    /// A call was answered since a ping was last due.
    is_heard: AtomicBool,
}

/// A reply that is read message by message. Dropping it cancels the call.
pub struct Reply {
    /// `None` once the server has said that all went well.
    body: Option<RecvStream>,
    unread: BytesMut,
    _share: Share,
}

/// A call's part of its channel's traffic, with its bytes.
struct Share(Arc<Traffic>, usize);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Ordering::Relaxed);
        self.0.bytes.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Channel {
    pub fn new(route: Route, window: u32) -> Self {
        Self { route, window, connection: Mutex::default(), traffic: Arc::default() }
    }

    /// How busy it is: by its calls, of which a server takes only so many, and then by their size.
    /// A few small ones count for nothing, so that they share writes.
    pub fn load(&self) -> [usize; 2] {
        let Traffic { calls, bytes, .. } = &*self.traffic;
        [calls.load(Ordering::Relaxed) / FEW_CALLS, bytes.load(Ordering::Relaxed) / FEW_BYTES]
    }

    /// `method` is the method's whole path. `deadline` only tells the server when to give up.
    pub async fn call(
        &self,
        method: &'static str,
        mut headers: HeaderMap,
        deadline: Duration,
        message: Bytes,
    ) -> Result<Reply, Status> {
        let size = u32::try_from(message.len())
            .map_err(|_| Status::invalid_argument("the request passes gRPC's limit of 4 GiB"))?;
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(GRPC));
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
        headers.insert(header::USER_AGENT, HeaderValue::from_static(USER_AGENT));
        headers.insert("grpc-timeout", spell_timeout(deadline));
        let mut uri = self.route.address().clone().into_parts();
        uri.path_and_query = Some(PathAndQuery::from_static(method));
        let mut request = http::Request::new(());
        *request.uri_mut() = Uri::from_parts(uri).map_err(|error| broken(&error))?;
        (*request.method_mut(), *request.headers_mut()) = (Method::POST, headers);

        let share = Share(self.traffic.clone(), message.len());
        self.traffic.calls.fetch_add(1, Ordering::Relaxed);
        self.traffic.bytes.fetch_add(share.1, Ordering::Relaxed);
        let mut sender = self.connect().await?;
        let (response, mut body) = sender.send_request(request, false).map_err(|it| broken(&it))?;
        let prefix = [&[0][..], &size.to_be_bytes()].concat();
        // Sending fails only once the call has ended, and the response then says why.
        _ = body.send_data(prefix.into(), false).and(body.send_data(message, true));
        let (head, body) = response.await.map_err(|error| broken(&error))?.into_parts();
        self.traffic.is_heard.store(true, Ordering::Relaxed);
        let kind = head.headers.get(header::CONTENT_TYPE);
        let is_grpc = kind.is_some_and(|kind| kind.as_bytes().starts_with(GRPC.as_bytes()));
        let body = match Status::from_header_map(&head.headers) {
            Some(status) if status.code() != Code::Ok => return Err(status),
            Some(_) if body.is_end_stream() => None,
            _ if is_grpc && head.status == StatusCode::OK => Some(body),
            _ => return Err(without_grpc(head.status)),
        };
        Ok(Reply { body, unread: BytesMut::new(), _share: share })
    }

    /// Has later calls use a new connection. Those in flight keep theirs.
    pub fn abandon(&self) {
        *lock(&self.connection) = None;
    }

    /// Calls that come together share one attempt to connect, and its failure.
    fn connect(&self) -> Connecting {
        let mut known = lock(&self.connection);
        known.take_if(|connecting| match connecting.peek() {
            Some(Ok(sender)) => matches!(sender.clone().ready().now_or_never(), Some(Err(_))),
            failed => failed.is_some(),
        });
        let start = || {
            let opening = open(self.route.clone(), self.window, self.traffic.clone());
            let silent = |_| Err(Status::unavailable("no connection came in time"));
            timeout(CONNECT_WITHIN, opening).map(move |it| it.unwrap_or_else(silent))
        };
        known.get_or_insert_with(|| start().boxed().shared()).clone()
    }
}

/// The connection lasts until it fails, or its last sender and call are dropped.
async fn open(
    route: Route,
    window: u32,
    traffic: Arc<Traffic>,
) -> Result<SendRequest<Bytes>, Status> {
    let socket = route.dial().await.map_err(|error| broken(&*error))?;
    let mut options = h2::client::Builder::new();
    options.initial_window_size(window).initial_connection_window_size(CONNECTION_WINDOW_BYTES);
    // Until the server says how many calls it takes at once, this is the least that it should.
    options.enable_push(false).initial_max_send_streams(100);
    let (sender, mut connection) = options.handshake(socket).await.map_err(|it| broken(&it))?;
    let pings = connection.ping_pong().expect("they are taken once");
    tokio::spawn(async move {
        tokio::select! {
            biased;
            ended = connection => debug!("a connection to Spanner has ended: {ended:?}"),
            () = until_silent(pings, &traffic) => warn!("Spanner answers no ping on a connection, so that is closed"),
        }
    });
    Ok(sender)
}

/// Servers close a connection that pings while it has no call.
async fn until_silent(mut pings: PingPong, traffic: &Traffic) {
    loop {
        sleep(BETWEEN_PINGS).await;
        if !traffic.is_heard.swap(false, Ordering::Relaxed)
            && traffic.calls.load(Ordering::Relaxed) > 0
            && !matches!(timeout(PONG_WITHIN, pings.ping(Ping::opaque())).await, Ok(Ok(_)))
        {
            return;
        }
    }
}

impl Reply {
    /// `None` only once the server has said that the reply is whole. It is cancel-safe.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        loop {
            if let Some(message) = take_message(&mut self.unread)? {
                return Ok(Some(message));
            }
            let Some(body) = &mut self.body else {
                let is_whole = self.unread.is_empty();
                return if is_whole {
                    Ok(None)
                } else {
                    Err(Status::internal("the reply is cut short"))
                };
            };
            if let Some(chunk) = body.data().await {
                let chunk = chunk.map_err(|error| broken(&error))?;
                body.flow_control().release_capacity(chunk.len()).map_err(|it| broken(&it))?;
                self.unread.extend_from_slice(&chunk);
                continue;
            }
            let trailers = body.trailers().await.map_err(|error| broken(&error))?;
            match trailers.as_ref().and_then(Status::from_header_map) {
                Some(status) if status.code() == Code::Ok => self.body = None,
                Some(status) => return Err(status),
                None => return Err(Status::unavailable("the reply ended without a status")),
            }
        }
    }
}

/// The first message, if all of it has arrived.
fn take_message(unread: &mut BytesMut) -> Result<Option<Bytes>, Status> {
    let Some(&[is_compressed, ref size @ ..]) = unread.first_chunk::<PREFIX_BYTES>() else {
        return Ok(None);
    };
    let size = u32::from_be_bytes(*size) as usize;
    if is_compressed != 0 {
        return Err(Status::internal("the reply is compressed, which was not asked for"));
    } else if unread.len() - PREFIX_BYTES < size {
        return Ok(None);
    }
    unread.advance(PREFIX_BYTES);
    Ok(Some(unread.split_to(size).freeze()))
}

/// gRPC allows eight digits.
fn spell_timeout(deadline: Duration) -> HeaderValue {
    const MOST: u32 = 99_999_999;
    let text = match deadline.as_millis() {
        millis if millis <= MOST.into() => format!("{millis}m"),
        _ => format!("{}S", deadline.as_secs().min(MOST.into())),
    };
    text.try_into().expect("digits and a letter are a header's value")
}

fn broken(error: &(dyn Error + 'static)) -> Status {
    Status::unavailable(root_cause(error))
}

/// What gRPC's specification makes of an answer from something else, such as a gateway.
fn without_grpc(status: StatusCode) -> Status {
    let code = match status.as_u16() {
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    };
    Status::new(code, format!("the answer is HTTP {status}, and not gRPC"))
}
