//! gRPC over HTTP/2, and as much HTTP/1 as the admin API needs.

use std::sync::Arc;

use bytes::{BufMut, Bytes, BytesMut};
use futures::StreamExt;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{HeaderMap, Request, Response};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tonic::Status;

use super::{Shared, change_stream};

type Served = Result<(), Box<dyn std::error::Error + Send + Sync>>;

const WINDOW_BYTES: u32 = 64 << 20;
/// A flag and a length stand before each message.
const FRAMING: usize = 5;

fn adopt(listener: std::net::TcpListener) -> TcpListener {
    listener.set_nonblocking(true).unwrap();
    TcpListener::from_std(listener).unwrap()
}

pub async fn serve_grpc(listener: std::net::TcpListener, shared: Arc<Shared>) {
    let listener = adopt(listener);
    while let Ok((socket, _)) = listener.accept().await {
        shared.state.lock().unwrap().counts.connections += 1;
        tokio::spawn(connection(socket, shared.clone()));
    }
}

async fn connection(socket: TcpStream, shared: Arc<Shared>) -> Served {
    socket.set_nodelay(true)?;
    let mut options = h2::server::Builder::new();
    options.initial_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
    options.max_frame_size(1 << 20).max_concurrent_streams(100);
    let mut connection = options.handshake(socket).await?;
    while let Some(next) = connection.accept().await {
        let (request, reply) = next?;
        tokio::spawn(call(request, reply, shared.clone()));
    }
    Ok(())
}

async fn call(
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
    shared: Arc<Shared>,
) -> Served {
    let (head, mut body) = request.into_parts();
    let mut message = BytesMut::new();
    while let Some(chunk) = body.data().await {
        let chunk = chunk?;
        body.flow_control().release_capacity(chunk.len())?;
        message.extend_from_slice(&chunk);
    }
    let method = head.uri.path().rsplit('/').next().unwrap_or_default();
    let routing = head.headers.get("x-goog-request-params").map_or(Ok(""), |it| it.to_str())?;
    let message = message.freeze().slice(FRAMING..);
    let is_query = method == "ExecuteStreamingSql";
    let mut messages = match is_query.then(|| change_stream::query(&shared.stream, &message)) {
        Some(Some(records)) => records,
        _ => {
            let (messages, status) = shared.reply(method, routing, message).await;
            futures::stream::iter(messages.into_iter().map(Ok).chain([Err(status)])).boxed()
        }
    };

    let head = Response::builder().header("content-type", "application/grpc").body(())?;
    let mut stream = reply.send_response(head, false)?;
    let status = loop {
        let message = match messages.next().await {
            Some(Ok(message)) => message,
            Some(Err(status)) => break status,
            None => break Status::ok(""),
        };
        let mut framed = BytesMut::with_capacity(FRAMING + message.len());
        framed.put_u8(0);
        framed.put_u32(u32::try_from(message.len())?);
        framed.put_slice(&message);
        stream.send_data(framed.freeze(), false)?;
        // A backlog must not keep the other calls waiting.
        tokio::task::consume_budget().await;
    };
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers)?;
    Ok(stream.send_trailers(trailers)?)
}

pub async fn serve_ddl(listener: std::net::TcpListener, shared: Arc<Shared>) {
    let listener = adopt(listener);
    while let Ok((socket, _)) = listener.accept().await {
        tokio::spawn(admin_call(BufReader::new(socket), shared.clone()));
    }
}

async fn admin_call(mut socket: BufReader<TcpStream>, shared: Arc<Shared>) -> Served {
    let (mut first, mut line, mut body) = (String::new(), String::new(), Vec::new());
    socket.read_line(&mut first).await?;
    while socket.read_line(&mut line).await? > "\r\n".len() {
        if let Some(length) = line.to_lowercase().strip_prefix("content-length:") {
            body.resize(length.trim().parse()?, 0);
        }
        line.clear();
    }
    socket.read_exact(&mut body).await?;
    let [method, path, _] = Vec::from_iter(first.split(' '))[..] else { return Ok(()) };
    if let Some((status, reply)) = shared.administer(method, path, &body).await {
        let reply = format!("HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{reply}");
        socket.write_all(reply.as_bytes()).await?;
    }
    Ok(())
}
