//! gRPC calls whose messages are already encoded.
//!
//! Tonic would copy a request into a buffer of its own. So it is given an empty one, and the real
//! body takes that one's place on the way to the channel.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use http::uri::PathAndQuery;
use http_body::Frame;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::codegen::Service;
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

use super::status::root_cause;

/// `method` is the method's whole path.
pub async fn call(
    channel: Channel,
    method: &'static str,
    request: Request<Vec<u8>>,
) -> Result<Streaming<Bytes>, Status> {
    let (metadata, extensions, message) = request.into_parts();
    let size = u32::try_from(message.len())
        .map_err(|_| Status::invalid_argument("the request passes gRPC's limit of 4 GiB"))?;
    let is_compressed = [0];
    let head = [&is_compressed[..], &size.to_be_bytes()].concat();
    let body = Pieces(vec![message.into(), head.into()]);
    let mut client =
        tonic::client::Grpc::new(Sender { channel, body }).max_decoding_message_size(usize::MAX);
    client.ready().await.map_err(|error| Status::unavailable(root_cause(&error)))?;
    let (request, path) =
        (Request::from_parts(metadata, extensions, ()), PathAndQuery::from_static(method));
    Ok(client.server_streaming(request, path, Raw).await?.into_inner())
}

/// Sends one request.
struct Sender {
    channel: Channel,
    body: Pieces,
}

impl Service<http::Request<Body>> for Sender {
    type Response = http::Response<Body>;
    type Error = tonic::transport::Error;
    type Future = <Channel as Service<http::Request<Body>>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.channel.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        self.channel.call(request.map(|_| Body::new(std::mem::take(&mut self.body))))
    }
}

/// The parts of a request's body, in reverse order.
#[derive(Default)]
struct Pieces(Vec<Bytes>);

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop().map(|piece| Ok(Frame::data(piece))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }
}

/// Gives a reply's messages as the bytes they are.
struct Raw;

impl Codec for Raw {
    type Encode = ();
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = ();
    type Error = Status;

    fn encode(&mut self, (): (), _: &mut EncodeBuf<'_>) -> Result<(), Status> {
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}
