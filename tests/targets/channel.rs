//! gRPC over a connection, against a server that sends whatever frames a test wants.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use http::{HeaderMap, Response};
use hyper_util::client::proxy::matcher::Matcher;
use spanferry::internal::db::spanner::channel::Channel;
use spanferry::internal::db::spanner::proxy::Route;
use tokio::net::TcpListener;
use tonic::{Code, Status};

use crate::support::free_port;

const WINDOW: u32 = 1 << 16;

fn channel(port: u16) -> Channel {
    let (address, proxies) = (format!("http://127.0.0.1:{port}"), Matcher::builder().build());
    let roots = rustls::RootCertStore::empty();
    Channel::new(Route::to(address.parse().unwrap(), &proxies, roots).unwrap(), WINDOW)
}

async fn call(channel: &Channel, method: &'static str) -> Result<Vec<Bytes>, Status> {
    let deadline = Duration::from_secs(120);
    let mut reply = channel.call(method, HeaderMap::new(), deadline, Bytes::from("ask")).await?;
    let mut messages = Vec::new();
    while let Some(message) = reply.next().await? {
        messages.push(message);
    }
    Ok(messages)
}

fn framed(message: &[u8]) -> Vec<u8> {
    [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat()
}

fn head(kind: &str, status: u16) -> Response<()> {
    Response::builder().status(status).header("content-type", kind).body(()).unwrap()
}

fn answer(mut reply: SendResponse<Bytes>, frames: Vec<Vec<u8>>, status: Option<Status>) {
    let mut body = reply.send_response(head("application/grpc+proto", 200), false).unwrap();
    frames.into_iter().for_each(|frame| body.send_data(frame.into(), false).unwrap());
    let Some(status) = status else { return body.send_data(Bytes::new(), true).unwrap() };
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers).unwrap();
    body.send_trailers(trailers).unwrap();
}

/// It answers by the method's name. Also gives how many connections it has accepted.
async fn serve() -> (Channel, Arc<AtomicUsize>) {
    let (listener, count) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::default());
    let served = (channel(listener.local_addr().unwrap().port()), Arc::clone(&count));
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            AtomicUsize::fetch_add(&count, 1, Ordering::SeqCst);
            tokio::spawn(connection(socket));
        }
    });
    served
}

async fn connection(socket: tokio::net::TcpStream) {
    let mut connection = h2::server::handshake(socket).await.unwrap();
    while let Some(Ok((request, mut reply))) = connection.accept().await {
        assert_eq!(request.headers()["grpc-timeout"], "120000m");
        assert_eq!(request.headers()["te"], "trailers");
        let (one, fine) = (framed(b"one"), Some(Status::ok("")));
        match request.uri().path() {
            "/split" => {
                let all = [one, framed(b""), framed(&vec![7; 5 * WINDOW as usize])].concat();
                answer(reply, [&all[..2], &all[2..6], &all[6..]].map(Vec::from).into(), fine);
            }
            "/late-error" => answer(reply, vec![one], Some(Status::aborted("lost, 100%"))),
            "/no-status" => answer(reply, vec![one], None),
            "/cut" => answer(reply, vec![one[..6].into()], fine),
            "/compressed" => answer(reply, vec![[&[1], &one[1..]].concat()], fine),
            "/early-error" => _ = reply.send_response(Status::not_found("no").into_http(), true),
            "/gateway" => _ = reply.send_response(head("text/html", 503), true),
            "/page" => _ = reply.send_response(head("text/html", 200), true),
            "/early-success" => {
                let mut body = reply.send_response(Status::ok("").into_http(), false).unwrap();
                body.send_data(one.into(), true).unwrap();
            }
            "/reset" => reply.send_reset(h2::Reason::INTERNAL_ERROR),
            "/drain" => {
                connection.graceful_shutdown();
                answer(reply, vec![one], fine);
            }
            "/close" => return,
            "/freeze" => {
                tokio::time::pause();
                std::future::pending::<()>().await;
            }
            _ => answer(reply, vec![one], fine),
        }
    }
}

#[tokio::test]
async fn messages_arrive_whole_however_they_are_framed() {
    let messages = call(&serve().await.0, "/split").await.unwrap();
    assert!(messages == [&b"one"[..], b"", &vec![7; 5 * WINDOW as usize]]);
}

#[tokio::test]
async fn a_reply_is_a_success_only_if_the_server_says_so() {
    let (channel, connections) = serve().await;
    for (method, code, text) in [
        ("/late-error", Code::Aborted, "lost, 100%"),
        ("/early-error", Code::NotFound, "no"),
        ("/no-status", Code::Unavailable, "without a status"),
        ("/early-success", Code::Unavailable, "without a status"),
        ("/cut", Code::Internal, "cut short"),
        ("/page", Code::Unknown, "not gRPC"),
        ("/compressed", Code::Internal, "compressed"),
        ("/gateway", Code::Unavailable, "HTTP 503"),
        ("/reset", Code::Unavailable, "internal error"),
    ] {
        let status = call(&channel, method).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(text), "{method}: {status}");
    }
    assert_eq!((connections.load(Ordering::SeqCst), channel.load()), (1, [0, 0]));
}

#[tokio::test]
async fn a_connection_that_ends_is_replaced_and_calls_that_come_together_share_the_new_one() {
    let (channel, connections) = serve().await;
    for (method, ended) in [("/drain", Ok(1)), ("/close", Err(Code::Unavailable))] {
        assert_eq!(call(&channel, method).await.map(|it| it.len()).map_err(|it| it.code()), ended);
        futures::future::try_join_all((0..200).map(|_| call(&channel, "/any"))).await.unwrap();
    }
    assert_eq!(connections.load(Ordering::SeqCst), 3);
    let earlier = channel.call("/split", HeaderMap::new(), Duration::from_secs(120), Bytes::new());
    let mut earlier = earlier.await.unwrap();
    channel.abandon();
    call(&channel, "/any").await.unwrap();
    while earlier.next().await.unwrap().is_some() {}
    assert_eq!(connections.load(Ordering::SeqCst), 4);
}

#[tokio::test]
async fn a_failure_to_connect_is_not_remembered() {
    let port = free_port();
    let channel = channel(port);
    let status = call(&channel, "/any").await.unwrap_err();
    assert!(status.code() == Code::Unavailable && status.message().contains("refused"), "{status}");
    let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
    tokio::spawn(async move { connection(listener.accept().await.unwrap().0).await });
    call(&channel, "/any").await.unwrap();
}

#[tokio::test]
async fn a_server_that_falls_silent_during_a_call_is_given_up() {
    let (channel, began) = (serve().await.0, tokio::time::Instant::now());
    assert_eq!(call(&channel, "/freeze").await.unwrap_err().code(), Code::Unavailable);
    assert!((140..150).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
}
