//! Where a server is and who logs in, from a `postgres://` URL.

use std::io;
use std::path::Path;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_rustls::TlsConnector;

use super::error::PostgresError;
use crate::db::driver::socket::{Socket, dial};
use crate::db::driver::{SecretUrl, Tls, TlsMode as Mode, tls};

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xD2, 0x16, 0x2F];
const LOGIN_REFUSED: &str = "28000";
const FORM: &str = "postgres://user:password@host:5432/database";

pub struct Endpoint {
    /// A name, an address, or the folder of a Unix socket.
    host: String,
    port: u16,
    pub user: String,
    pub password: Option<String>,
    pub database: String,
    mode: Mode,
    /// What the server's certificate must name.
    server_name: String,
    tls: TlsConnector,
}

impl Endpoint {
    /// No message quotes the URL, which may hold a password.
    pub fn new(url: &SecretUrl, tls: Option<&Tls>, base: &Path) -> Result<Self, PostgresError> {
        let invalid = |cause: &str| {
            PostgresError::Settings(format!(
                "the URL {cause}; write it as {FORM}, with signs in the password percent-encoded"
            ))
        };
        let url = url::Url::parse(url.expose()).map_err(|_| invalid("cannot be read"))?;
        if !["postgres", "postgresql"].contains(&url.scheme()) || url.fragment().is_some() {
            return Err(invalid("is not PostgreSQL's"));
        }
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut host = decode(url.host_str().unwrap_or_default().trim_matches(['[', ']']));
        let (mut user, mut password) = (decode(url.username()), url.password().map(decode));
        let (mut mode, mut files) = (None, Tls::default());
        for (name, value) in url.query_pairs() {
            match &*name {
                "host" => host = value.into_owned(),
                "user" => user = value.into_owned(),
                "password" => password = Some(value.into_owned()),
                "sslmode" => mode = Some(sslmode(&value)?),
                "sslrootcert" => files.ca = Some(base.join(&*value)),
                "sslcert" => files.cert = Some(base.join(&*value)),
                "sslkey" => files.key = Some(base.join(&*value)),
                _ => {
                    return Err(invalid(
                        "has a parameter other than host, user, password, sslmode, sslrootcert, \
                         sslcert and sslkey",
                    ));
                }
            }
        }
        if let Some(Tls { ca, cert, key, .. }) = tls {
            let found = |path: &Option<_>| path.as_ref().map(|path| base.join(path));
            files.ca = found(ca).or(files.ca);
            files.cert = found(cert).or(files.cert);
            files.key = found(key).or(files.key);
        }
        let database = decode(url.path().trim_start_matches('/'));
        for (part, what) in [(&host, "host"), (&user, "user"), (&database, "database")] {
            if part.is_empty() {
                return Err(invalid(&format!("names no {what}")));
            }
        }
        let mode =
            Mode::choose(&host, mode, tls, files.ca.is_some()).map_err(PostgresError::Settings)?;
        let server_name = tls.and_then(|tls| tls.server_name.as_ref()).unwrap_or(&host).clone();
        let port = url.port().unwrap_or(5432);
        let tls = tls::configure(mode, &files).map_err(PostgresError::Settings)?;
        let tls = TlsConnector::from(Arc::new(tls));
        Ok(Self { host, port, user, password, database, mode, server_name, tls })
    }

    pub async fn connect(&self) -> Result<Box<dyn Socket>, PostgresError> {
        let place = || format!("{}:{}", self.host, self.port);
        self.open().await.map_err(|cause| PostgresError::Connect { place: place(), cause })
    }

    /// Adds the remedy to a login that was refused for what TLS it had.
    pub fn explain(&self, error: PostgresError) -> PostgresError {
        let cause = error.to_string();
        let is_clear = cause.contains("no encryption") || cause.contains("SSL off");
        let remedy = match () {
            () if !error.has_code(&[LOGIN_REFUSED]) => return error,
            () if is_clear && self.mode == Mode::Disable => {
                "If the server requires TLS, as managed services do, remove `mode = \"disable\"` \
                 from [source.tls] and `sslmode=disable` from `url`"
            }
            () if cause.contains("client certificate") => {
                "Give one as `cert` and `key` under [source.tls]"
            }
            () => return error,
        };
        PostgresError::Unfit { cause, remedy: remedy.into() }
    }

    async fn open(&self) -> io::Result<Box<dyn Socket>> {
        #[cfg(unix)]
        if self.host.starts_with('/') {
            let path = format!("{}/.s.PGSQL.{}", self.host, self.port);
            return Ok(Box::new(tokio::net::UnixStream::connect(path).await?));
        }
        let mut socket = dial(&self.host, self.port).await?;
        if self.mode == Mode::Disable {
            return Ok(Box::new(socket));
        }
        let refused = |cause: &str| io::Error::new(io::ErrorKind::InvalidData, cause);
        socket.write_all(&SSL_REQUEST).await?;
        match socket.read_u8().await? {
            b'S' => {
                let name = ServerName::try_from(self.server_name.clone());
                let name = name.map_err(|_| refused("TLS cannot use this host name"))?;
                let explain = |error| Tls::refusal(&error).map_or(error, |cause| refused(&cause));
                Ok(Box::new(self.tls.connect(name, socket).await.map_err(explain)?))
            }
            b'N' if self.mode == Mode::Prefer => Ok(Box::new(socket)),
            b'N' => Err(refused(Tls::NOT_OFFERED)),
            b'E' => Err(io::Error::other("the server cannot take a connection now")),
            _ => Err(refused("what listens there is not PostgreSQL")),
        }
    }
}

fn sslmode(name: &str) -> Result<Mode, PostgresError> {
    serde_json::from_value(name.into()).map_err(|_| {
        PostgresError::Settings(format!(
            "sslmode {name:?} is none of disable, prefer, require, verify-ca and verify-full"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<Endpoint, PostgresError> {
        Endpoint::new(&SecretUrl::new(url), None, Path::new(""))
    }

    #[test]
    fn a_url_is_decoded() {
        let found = parse("postgresql://a%40b:p%2Fw@[::1]/my%20shop?sslmode=require").unwrap();
        assert_eq!((found.host.as_str(), found.port, found.mode), ("::1", 5432, Mode::Require));
        assert_eq!(
            [found.user, found.password.unwrap(), found.database],
            ["a@b", "p/w", "my shop"]
        );
    }

    #[test]
    fn no_error_shows_the_password() {
        for url in ["postgres://u:se/cret@h/d", "postgres://u:1?cret@h/d", "mysql://u:cret@h/d"] {
            let message = parse(url).err().unwrap().to_string();
            assert!(message.contains(FORM) && !message.contains("cret"), "{message}");
        }
    }
}
