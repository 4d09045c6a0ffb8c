//! Where a server is, who logs in and how the link is protected, from a `mysql://` URL.

use std::io;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::pki_types::ServerName;
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;

use crate::db::driver::socket::{Socket, dial};
use crate::db::driver::{LiveError, SecretUrl, Tls, TlsMode as Mode, is_local, tls};
use crate::db::mysql::error::WireError;

/// The parameters by which URLs tune the `mysql_async` crate. They are accepted, and do nothing.
const IGNORED: &str = "abs_conn_ttl abs_conn_ttl_jitter built_in_roots client_found_rows \
    compression conn_ttl inactive_connection_ttl max_allowed_packet pool_max pool_min \
    prefer_socket reset_connection stmt_cache_size tcp_keepalive tcp_nodelay ttl_check_interval \
    wait_timeout";

#[derive(Clone, Default)]
pub struct Endpoint {
    host: String,
    port: u16,
    /// The path of a Unix socket, which takes the place of both.
    pub socket: Option<String>,
    pub user: String,
    pub password: String,
    pub database: String,
    pub allows_cleartext_plugin: bool,
    pub allows_old_password: bool,
    /// `[source.tls]`, with its paths resolved.
    pub section: Tls,
    /// `None` if TLS is disabled.
    tls: Option<(Mode, TlsConnector)>,
}

impl Endpoint {
    pub fn new(url: &SecretUrl, section: Option<&Tls>, base: &Path) -> Result<Self, LiveError> {
        // To say more could quote a part of the password.
        let (mut endpoint, stated) = Self::parse(url.expose()).ok_or_else(|| {
            LiveError::Settings(format!(
                "the URL of {url} is not of the form mysql://user:password@host:3306/database. \
                 Percent-encode any of `@ / ? # %` in the password"
            ))
        })?;
        if endpoint.socket.is_some() {
            return Ok(endpoint);
        }
        endpoint.section = section.cloned().unwrap_or_default();
        let Tls { ca, cert, key, .. } = &mut endpoint.section;
        [ca, cert, key].into_iter().flatten().for_each(|path| *path = base.join(&*path));
        Mode::choose(&endpoint.host, stated, section, endpoint.section.ca.is_some())
            .and_then(|mode| endpoint.in_mode(mode))
            .map_err(LiveError::Settings)
    }

    /// Also gives the mode that the URL asks for.
    fn parse(url: &str) -> Option<(Self, Option<Mode>)> {
        let url = url::Url::parse(url).ok()?;
        ["mysql", "mariadb"].contains(&url.scheme()).then_some(())?;
        let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let mut endpoint = Self {
            host: url.host_str()?.trim_matches(['[', ']']).to_owned(),
            port: url.port().unwrap_or(3306),
            user: decode(url.username()),
            password: decode(url.password().unwrap_or_default()),
            database: decode(url.path_segments()?.next().filter(|name| !name.is_empty())?),
            ..Self::default()
        };
        let (mut requires_tls, mut checks_chain, mut checks_name) = (false, true, true);
        for (name, value) in url.query_pairs() {
            let truth = value.parse::<bool>().ok();
            match &*name {
                "socket" => endpoint.socket = Some(value.into_owned()),
                "require_ssl" => requires_tls = truth?,
                "verify_ca" => checks_chain = truth?,
                "verify_identity" => checks_name = truth?,
                "enable_cleartext_plugin" => endpoint.allows_cleartext_plugin = truth?,
                "secure_auth" => endpoint.allows_old_password = !truth?,
                name => _ = IGNORED.split(' ').find(|known| *known == name)?,
            }
        }
        let mode = match (checks_chain, checks_name) {
            (false, _) => Mode::Require,
            (true, false) => Mode::VerifyCa,
            (true, true) => Mode::VerifyFull,
        };
        Some((endpoint, requires_tls.then_some(mode)))
    }

    /// The error says what is wrong with the section's files.
    pub fn in_mode(self, mode: Mode) -> Result<Self, String> {
        let config = (mode != Mode::Disable).then(|| tls::configure(mode, &self.section));
        let config = config.transpose().map_err(|cause| format!("[source.tls] {cause}"))?;
        Ok(Self { tls: config.map(|config| (mode, Arc::new(config).into())), ..self })
    }

    pub fn mode(&self) -> Mode {
        self.tls.as_ref().map_or(Mode::Disable, |(mode, _)| *mode)
    }

    pub fn is_local(&self) -> bool {
        is_local(&self.host)
    }

    pub async fn dial(&self) -> io::Result<Box<dyn Socket>> {
        Ok(match &self.socket {
            Some(path) => Box::new(UnixStream::connect(path).await?),
            None => Box::new(dial(&self.host, self.port).await?),
        })
    }

    /// What encrypts a connection to a server that offers TLS or not; `None` for clear text.
    pub fn encryption(
        &self,
        is_offered: bool,
    ) -> Result<Option<(&TlsConnector, ServerName<'static>)>, WireError> {
        let (mode, connector) = match &self.tls {
            Some(tls) if is_offered => tls,
            None | Some((Mode::Prefer, _)) => return Ok(None),
            Some(_) => return Err(WireError::Refused(Tls::NOT_OFFERED.into())),
        };
        let name = match self.section.server_name.as_ref().unwrap_or(&self.host).clone().try_into()
        {
            Ok(name) => name,
            Err(_) if *mode != Mode::VerifyFull => Ipv4Addr::UNSPECIFIED.into(),
            Err(_) => {
                let cause = "TLS cannot use this host name. Set `server_name` under [source.tls]";
                return Err(WireError::Refused(cause.into()));
            }
        };
        Ok(Some((connector, name)))
    }
}
