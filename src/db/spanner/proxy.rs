//! The way that gRPC takes to Spanner: direct, or through the proxy that HTTP clients use.
//!
//! No message names the proxy's address. A password with a stray `@` or `/` would be part of it.

use std::future::poll_fn;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{FutureExt, TryFutureExt, future::BoxFuture};
use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::{HttpConnector, proxy::Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tonic::codegen::Service;

use super::status::root_cause;
use crate::beam::BoxError;
use crate::db::target::TargetError;

/// An idle connection may not be pinged, and a firewall would forget it in silence.
const KEEPALIVE: Duration = Duration::from_secs(20);
const HTTP_2: &[u8] = b"h2";

/// To Spanner or to the proxy.
type Link = MaybeHttpsStream<TokioIo<TcpStream>>;

#[derive(Clone)]
pub struct Route {
    address: Uri,
    /// TLS with Spanner runs inside a proxy's tunnel.
    connector: HttpsConnector<Hop>,
}

impl Route {
    /// An emulator, which has no TLS, and an address on this machine are always reached directly.
    pub fn to(address: Uri, proxies: &Matcher, roots: RootCertStore) -> Result<Self, TargetError> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut tls = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| TargetError::Failed(format!("cannot set up TLS: {error}")))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_keepalive_interval(Some(KEEPALIVE));
        let is_remote = address.scheme_str() == Some("https") && !is_loopback(&address);
        let hop = match proxies.intercept(&address).filter(|_| is_remote) {
            None => Hop::Direct(tcp),
            Some(proxy) if matches!(proxy.uri().scheme_str(), Some("http" | "https")) => {
                let tunnel = Tunnel::new(proxy.uri().clone(), (tcp, tls.clone()).into());
                Hop::Proxy(match proxy.basic_auth() {
                    Some(credentials) => tunnel.with_auth(credentials.clone()),
                    None => tunnel,
                })
            }
            Some(_) => {
                return Err(TargetError::Settings(
                    "HTTPS_PROXY or ALL_PROXY names a SOCKS proxy; give an http:// or https:// \
                     one, or list Spanner's host in NO_PROXY"
                        .into(),
                ));
            }
        };
        tls.alpn_protocols = vec![HTTP_2.into()];
        Ok(Self { address, connector: (hop, tls).into() })
    }

    pub fn address(&self) -> &Uri {
        &self.address
    }

    pub(super) async fn dial(mut self) -> Result<TokioIo<MaybeHttpsStream<Link>>, BoxError> {
        poll_fn(|context| self.connector.poll_ready(context)).await?;
        match self.connector.call(self.address).await? {
            MaybeHttpsStream::Https(tls)
                if tls.inner().get_ref().1.alpn_protocol() != Some(HTTP_2) =>
            {
                Err("the server does not offer HTTP/2; if a proxy inspects TLS, exempt Spanner's \
                     host from that"
                    .into())
            }
            stream => Ok(TokioIo::new(stream)),
        }
    }
}

fn is_loopback(address: &Uri) -> bool {
    let host = address.host().unwrap_or_default().trim_matches(['[', ']']);
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

/// The first step of the way.
#[derive(Clone)]
enum Hop {
    Direct(HttpConnector),
    Proxy(Tunnel<HttpsConnector<HttpConnector>>),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the proxy gave no connection ({0}); check HTTPS_PROXY, or list Spanner's host in NO_PROXY"
)]
struct ProxyError(String);

fn blame_proxy(error: impl std::error::Error + 'static) -> BoxError {
    ProxyError(root_cause(&error)).into()
}

impl Service<Uri> for Hop {
    type Response = Link;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Link, BoxError>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        match self {
            Self::Direct(tcp) => tcp.poll_ready(context).map_err(Into::into),
            Self::Proxy(tunnel) => tunnel.poll_ready(context).map_err(blame_proxy),
        }
    }

    fn call(&mut self, address: Uri) -> Self::Future {
        match self {
            Self::Direct(tcp) => tcp.call(address).map_ok(Link::Http).err_into().boxed(),
            Self::Proxy(tunnel) => tunnel.call(address).map_err(blame_proxy).boxed(),
        }
    }
}
