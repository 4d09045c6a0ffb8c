//! Makes TLS connections for the client library where it cannot: with a certificate of version 1,
//! and behind a [tap](super::tap).
//!
//! The library takes no verifier and no stream of ours. So it connects to a Unix socket in a private
//! folder, and the relay carries each connection on by TLS. It adds the request for TLS to the
//! login, which puts the numbers of the login's later packets one ahead on the server's side.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use tempfile::TempDir;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use super::{CONNECT_WITHIN, KEEPALIVE};
use crate::db::driver::Tls;
use crate::retry::Backoff;

/// The capability `CLIENT_SSL`, in the second byte of the flags.
const WANTS_TLS: u8 = 0x08;
/// A request for TLS is the start of the login's first packet.
const REQUEST_BYTES: usize = 32;
const OK: u8 = 0;
const ERROR: u8 = 0xFF;
/// The one packet of a login that the client does not answer.
const PASSWORD_IS_CACHED: [u8; 2] = [1, 3];
/// The codes that MySQL's own client gives to these failures.
const TLS_FAILED: u16 = 2026;
const CONNECTION_LOST: u16 = 2013;

pub struct Relay {
    /// The socket's path.
    pub path: String,
    _folder: TempDir,
    _listening: AbortOnDropHandle<()>,
}

pub struct Destination {
    pub host: String,
    pub port: u16,
    pub name: ServerName<'static>,
    pub tls: TlsConnector,
}

pub struct Packet {
    pub number: u8,
    pub body: Vec<u8>,
}

impl Relay {
    pub fn start(to: Destination) -> io::Result<Self> {
        // Whoever can connect is given the client's certificate.
        let folder = private_folder()?;
        let path = folder.path().join("tls").display().to_string();
        let (listener, to) = (UnixListener::bind(&path)?, Arc::new(to));
        let listening = tokio::spawn(async move {
            let mut backoff = Backoff::between(Duration::from_millis(10), Duration::from_secs(1));
            loop {
                match listener.accept().await {
                    Ok((client, _)) => drop(tokio::spawn(carry(client, to.clone()))),
                    Err(_) => backoff.sleep().await,
                }
            }
        });
        Ok(Self { path, _folder: folder, _listening: AbortOnDropHandle::new(listening) })
    }
}

pub fn private_folder() -> io::Result<TempDir> {
    tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()
}

pub async fn dial(host: &str, port: u16) -> io::Result<TcpStream> {
    let server = TcpStream::connect((host, port)).await?;
    server.set_nodelay(true)?;
    let keepalive = socket2::TcpKeepalive::new().with_time(KEEPALIVE);
    socket2::SockRef::from(&server).set_tcp_keepalive(&keepalive)?;
    Ok(server)
}

/// Either end learns of a broken connection by its own being closed.
async fn carry(mut client: UnixStream, to: Arc<Destination>) {
    let mut number = 0;
    let login = tokio::time::timeout(CONNECT_WITHIN, log_in(&mut client, &to, &mut number));
    match login.await {
        Ok(Ok(Some(mut server))) => {
            let (mut from_client, mut to_client) = client.split();
            let (mut from_server, mut to_server) = tokio::io::split(&mut server);
            tokio::select! {
                _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
                _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
            }
        }
        Ok(Err(error)) => {
            let (code, message) = match Tls::refusal(&error) {
                Some(refusal) => (TLS_FAILED, refusal),
                None if error.kind() == io::ErrorKind::InvalidData => {
                    (TLS_FAILED, error.to_string())
                }
                None => (CONNECTION_LOST, error.to_string()),
            };
            // Before the greeting, an error has no SQLSTATE.
            let state: &[u8] = if number == 0 { b"" } else { b"#HY000" };
            let body = [&[ERROR][..], &code.to_le_bytes(), state, message.as_bytes()].concat();
            let _ = Packet { number, body }.write(&mut client).await;
        }
        Ok(Ok(None)) | Err(_) => {}
    }
}

/// `None` if the server has refused the client. `number` is that of the packet that the client
/// expects next.
async fn log_in(
    client: &mut UnixStream,
    to: &Destination,
    number: &mut u8,
) -> io::Result<Option<TlsStream<TcpStream>>> {
    let mut server = dial(&to.host, to.port).await?;
    let greeting = Packet::read(&mut server).await?;
    if greeting.body.first() == Some(&ERROR) {
        return greeting.write(client).await.map(|()| None);
    }
    // After the version come the connection's id, a part of the nonce, a filler, and the flags.
    let flags = memchr::memchr(0, &greeting.body).and_then(|end| greeting.body.get(end + 15));
    if flags.is_none_or(|flags| flags & WANTS_TLS == 0) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, Tls::NOT_OFFERED));
    }
    greeting.write(client).await?;
    let mut body = Packet::read(client).await?.body;
    *number = 2;
    let request = body.first_chunk_mut::<REQUEST_BYTES>().ok_or(io::ErrorKind::UnexpectedEof)?;
    request[1] |= WANTS_TLS;
    Packet { number: 1, body: request.to_vec() }.write(&mut server).await?;
    let mut server = to.tls.connect(to.name.clone(), server).await?;
    Packet { number: 2, body }.write(&mut server).await?;
    loop {
        let Packet { body, .. } = Packet::read(&mut server).await?;
        let (first, is_cached) = (body.first().copied(), body == PASSWORD_IS_CACHED);
        Packet { number: *number, body }.write(client).await?;
        *number = number.wrapping_add(1);
        match first {
            Some(OK) => return Ok(Some(server)),
            Some(ERROR) => return Ok(None),
            _ if is_cached => {}
            _ => {
                let Packet { body, .. } = Packet::read(client).await?;
                *number = number.wrapping_add(1);
                Packet { number: *number, body }.write(&mut server).await?;
            }
        }
    }
}

impl Packet {
    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let [size @ .., number] = from.read_u32_le().await?.to_le_bytes();
        let mut body = vec![0; u32::from_le_bytes([size[0], size[1], size[2], 0]) as usize];
        from.read_exact(&mut body).await?;
        Ok(Self { number, body })
    }

    pub async fn write(self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let header = self.body.len() as u32 | u32::from(self.number) << 24;
        to.write_all(&[&header.to_le_bytes()[..], &self.body].concat()).await?;
        to.flush().await
    }
}
