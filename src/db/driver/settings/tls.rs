//! How far a live source's connections are protected, for every engine.

use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

use rustls::CertificateError::{NotValidForName, NotValidForNameContext};
use serde::Deserialize;

/// `[source.tls]`. Unless its `mode` says otherwise, the server's certificate is verified.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    pub mode: Option<TlsMode>,
    /// The authority to trust, in PEM, in place of the usual ones.
    pub ca: Option<PathBuf>,
    /// The client's certificate and key, in PEM.
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// The name that the server's certificate must carry, if that is not the URL's host.
    pub server_name: Option<String>,
    /// Accepts a certificate of that authority whatever host it names.
    pub skip_host_check: bool,
}

/// What libpq calls `sslmode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TlsMode {
    Disable,
    /// Encrypts if the server offers it, without asking who the server is.
    #[serde(alias = "allow")]
    Prefer,
    /// Encrypts, without asking who the server is.
    Require,
    /// The certificate must be the authority's, whatever host it names.
    VerifyCa,
    VerifyFull,
}

impl TlsMode {
    /// The section outranks the URL. Where neither says anything, only a connection that stays on
    /// this machine goes without a verified certificate.
    pub fn choose(
        host: &str,
        in_url: Option<Self>,
        section: Option<&Tls>,
        has_authority: bool,
    ) -> Result<Self, String> {
        let mode = match (section, in_url) {
            (Some(section), _) => match section.mode.unwrap_or(Self::VerifyFull) {
                Self::VerifyFull if section.skip_host_check => Self::VerifyCa,
                mode => mode,
            },
            (None, Some(mode)) => mode,
            (None, None) if is_local(host) => Self::Prefer,
            (None, None) => Self::VerifyFull,
        };
        if mode == Self::VerifyCa && !has_authority {
            return Err("without a check of the host's name, anyone's public certificate would \
                pass. Give the server's own authority as `ca` under [source.tls]"
                .into());
        }
        Ok(mode)
    }
}

/// Loopback, or the folder of a Unix socket. No name is looked up, as the answer could change.
pub fn is_local(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host.starts_with('/')
        || host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback())
}

impl Tls {
    pub const NOT_OFFERED: &str = "the server offers no TLS. Turn it on there, or accept clear \
        text with `mode = \"disable\"` under [source.tls]";

    /// The cause and the remedy, if the error is of a handshake that failed.
    pub fn refusal(error: &io::Error) -> Option<String> {
        let error = error.get_ref()?.downcast_ref::<rustls::Error>()?;
        let remedy = match error {
            rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
                "Under [source.tls], set `server_name` to a name that it carries. If it names no \
             host, as Cloud SQL's, set `ca` and `skip_host_check = true`"
            }
            rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer) => {
                "Under [source.tls], give the server's authority as `ca`, or go without verifying it \
             by `mode = \"require\"`"
            }
            _ => {
                "The server needs TLS 1.2 or later and a valid certificate. Check \
             that and the files under [source.tls], or accept clear text there with \
             `mode = \"disable\"`"
            }
        };
        Some(format!("{error}. {remedy}"))
    }
}
