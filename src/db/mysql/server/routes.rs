//! The ways to connect to one server, and which of them it takes.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mysql_async::{Conn, Opts, OptsBuilder, Pool};
use tokio::sync::OnceCell;

use super::relay::Relay;
use super::{tap, tls};
use crate::db::driver::{LiveError, Tls, TlsMode};
use crate::db::mysql::error::{ALLOW_TLS, is_denied};

pub struct Routes {
    mode: TlsMode,
    section: Tls,
    base: PathBuf,
    route: Route,
    /// For a server that may be spoken to in clear text if it offers no TLS.
    fallback: Option<Route>,
    /// The server offered no TLS when it was last asked.
    is_clear: AtomicBool,
    /// Takes the place of `route` once a certificate of version 1 is met.
    relayed: OnceCell<(Relay, Route)>,
}

struct Route {
    options: Opts,
    pool: Pool,
}

impl Route {
    fn new(options: OptsBuilder) -> Self {
        let options = Opts::from(options);
        Self { pool: Pool::new(options.clone()), options }
    }

    /// The client cuts a last zero byte off ed25519's random challenge, and so is denied one time in
    /// 256. More tries than two could lock an account whose password is mistyped.
    async fn open(&self, is_pooled: bool) -> mysql_async::Result<Conn> {
        match self.open_once(is_pooled).await {
            Err(error) if is_denied(&error) => self.open_once(is_pooled).await,
            opened => opened,
        }
    }

    async fn open_once(&self, is_pooled: bool) -> mysql_async::Result<Conn> {
        if is_pooled { self.pool.get_conn().await } else { Conn::new(self.options.clone()).await }
    }
}

impl Routes {
    pub fn new(options: Opts, mode: TlsMode, section: Tls, base: &Path) -> Result<Self, LiveError> {
        let encryption = (mode != TlsMode::Disable)
            .then(|| tls::options(mode, options.ip_or_hostname(), &section, base))
            .transpose()?;
        let options = OptsBuilder::from_opts(options);
        Ok(Self {
            mode,
            section,
            base: base.to_owned(),
            fallback: (mode == TlsMode::Prefer).then(|| Route::new(options.clone().ssl_opts(None))),
            route: Route::new(options.ssl_opts(encryption)),
            is_clear: AtomicBool::new(false),
            relayed: OnceCell::new(),
        })
    }

    /// A server may gain TLS when it restarts. So a lasting connection always asks for it, and
    /// the pool asks again after any failure.
    pub async fn open(&self, is_pooled: bool) -> mysql_async::Result<Conn> {
        let Some(clear) = &self.fallback else { return self.open_first(is_pooled).await };
        if !is_pooled || !self.is_clear.load(Relaxed) {
            let opened = self.open_first(is_pooled).await;
            if !opened.as_ref().is_err_and(tls::is_not_offered) {
                self.is_clear.store(false, Relaxed);
                return opened;
            }
        }
        let opened = clear.open(is_pooled).await;
        // After a denial, `advise` needs to know, and then resets it.
        self.is_clear.store(opened.as_ref().err().is_none_or(is_denied), Relaxed);
        opened
    }

    async fn open_first(&self, is_pooled: bool) -> mysql_async::Result<Conn> {
        if !self.relayed.initialized() {
            match self.route.open(is_pooled).await {
                Err(error) if tls::is_of_version_1(&error) => {}
                opened => return opened,
            }
        }
        let start = async || {
            let (relay, options) = self.relay("a certificate of X.509 version 1")?;
            Ok::<_, mysql_async::Error>((relay, Route::new(options)))
        };
        self.relayed.get_or_try_init(start).await?.1.open(is_pooled).await
    }

    /// A new relay, and the options that lead to it.
    fn relay(&self, purpose: &str) -> mysql_async::Result<(Relay, OptsBuilder)> {
        let Self { mode, section, base, route: Route { options, .. }, .. } = self;
        let relay = tls::destination(*mode, options, section, base).and_then(|to| {
            Relay::start(to).map_err(|error: io::Error| {
                format!(
                    "{purpose} needs a socket in the temporary folder: {error}. Set TMPDIR to a \
                     short path that can be written"
                )
            })
        });
        let relay = relay.map_err(|cause| mysql_async::Error::Other(cause.into()))?;
        let options = OptsBuilder::from_opts(options.clone()).ssl_opts(None);
        let options = options.socket(Some(relay.path.clone()));
        Ok((relay, options))
    }

    /// Another connection that goes the way of `like`, through a [`tap`].
    pub async fn open_tapped(&self, like: &Opts) -> mysql_async::Result<Conn> {
        if like.ssl_opts().is_none() {
            return tap::open(like).await;
        }
        // A connection outlives the relay that took it.
        let (_relay, options) = self.relay("a compressed log")?;
        tap::open(&options.into()).await
    }

    /// The remedy for a login that was denied. The server does not say why, so one that was made in
    /// clear text is tried again with TLS, which shows the server nothing that it could not get before.
    pub async fn advise(&self) -> String {
        const CHECK: &str = "Check the user and password in `url`";
        let options = &self.route.options;
        let is_clear = match self.mode {
            _ if options.socket().is_some() => return CHECK.to_owned(),
            TlsMode::Disable => {
                let routes =
                    Self::new(options.clone(), TlsMode::Require, self.section.clone(), &self.base);
                let Ok(routes) = routes else { return CHECK.to_owned() };
                match routes.open(false).await {
                    Ok(conn) => {
                        let _ = conn.disconnect().await;
                        return format!(
                            "This user must connect by TLS (`REQUIRE SSL`). {ALLOW_TLS}"
                        );
                    }
                    Err(error) => !is_denied(&error),
                }
            }
            _ => self.is_clear.swap(false, Relaxed),
        };
        let otherwise = match self.section.cert {
            _ if is_clear => "`REQUIRE SSL`, which needs TLS turned on in the server",
            None => "`REQUIRE X509`, which needs `cert` and `key` under [source.tls]",
            Some(_) => "`REQUIRE` a certificate of another subject or issuer",
        };
        format!("{CHECK}. If they are right, the user may {otherwise}")
    }
}
