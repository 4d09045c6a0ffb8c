//! Where the server listens, and whom it answers.

use std::net::SocketAddr;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use http::HeaderMap;
use http::header::AUTHORIZATION;
use tokio::net::TcpListener;

use super::error::ControlError;
use super::token::{self, TOKEN_VARIABLE};

pub struct Listener {
    pub(super) socket: TcpListener,
    pub(super) address: SocketAddr,
    pub(super) token: String,
}

impl Listener {
    /// Without a given token it makes one, and refuses any address but loopback.
    pub async fn bind(address: &str) -> Result<Self, ControlError> {
        let unusable = |error: std::io::Error| {
            ControlError::Usage(format!(
                "cannot listen on {address}: {error}; give a free HOST:PORT"
            ))
        };
        let found: Vec<SocketAddr> =
            tokio::net::lookup_host(address).await.map_err(unusable)?.collect();
        let given = token::given();
        if given.is_none() && !found.iter().all(|address| address.ip().is_loopback()) {
            return Err(ControlError::Usage(format!(
                "{address} can be reached from other machines; set {TOKEN_VARIABLE}, or listen on 127.0.0.1"
            )));
        }
        let socket = TcpListener::bind(&found[..]).await.map_err(unusable)?;
        let address = socket.local_addr().map_err(unusable)?;
        tracing::info!("the status page is at http://{address}/");
        let token = match given {
            Some(token) => token,
            None => token::make(address).await?,
        };
        Ok(Self { socket, address, token })
    }
}

pub fn admit(token: &str, headers: &HeaderMap) -> Result<(), ControlError> {
    let header = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
    let given = header.and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default();
    verify_slices_are_equal(given.as_bytes(), token.as_bytes())
        .map_err(|_| ControlError::Unauthorized)
}
