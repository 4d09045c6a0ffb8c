//! TLS, in the modes that libpq calls `sslmode`.

use std::path::Path;
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore};

use super::error::PostgresError;
use crate::db::driver::{Tls, TlsMode as Mode};

#[derive(Debug)]
struct Verifier {
    /// `None` encrypts without asking who the server is.
    chain: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

pub fn sslmode(name: &str) -> Result<Mode, PostgresError> {
    serde_json::from_value(name.into()).map_err(|_| {
        PostgresError::Settings(format!(
            "sslmode {name:?} is none of disable, prefer, require, verify-ca and verify-full"
        ))
    })
}

pub fn configure(mode: Mode, files: &Tls) -> Result<ClientConfig, PostgresError> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    // As in libpq, naming an authority makes `require` check the chain.
    let chain = if mode >= Mode::VerifyCa || files.ca.is_some() {
        let roots = Arc::new(roots(files.ca.as_deref())?);
        let builder = WebPkiServerVerifier::builder_with_provider(roots, provider.clone());
        Some(builder.build().map_err(unusable)?)
    } else {
        None
    };
    let algorithms = provider.signature_verification_algorithms;
    let verifier = Verifier { chain, checks_name: mode == Mode::VerifyFull, algorithms };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(unusable)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    match (&files.cert, &files.key) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(certificate), Some(key)) => {
            let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
            builder.with_client_auth_cert(certificates(certificate)?, key).map_err(unusable)
        }
        _ => Err(unusable("give a client certificate and its key together")),
    }
}

fn roots(authority: Option<&Path>) -> Result<RootCertStore, PostgresError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match authority {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    if roots.is_empty() {
        return Err(unusable(
            "there is no authority to trust; give one as `ca` under [source.tls]",
        ));
    }
    Ok(roots)
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, PostgresError> {
    let found =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match found.map_err(|error| unreadable(path, error))? {
        none if none.is_empty() => Err(unreadable(path, "it holds no PEM certificate")),
        found => Ok(found),
    }
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> PostgresError {
    PostgresError::Settings(format!("cannot read {}: {cause}", path.display()))
}

fn unusable(cause: impl std::fmt::Display) -> PostgresError {
    PostgresError::Settings(format!("cannot set up TLS: {cause}"))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        match chain.verify_server_cert(certificate, intermediates, name, ocsp, now) {
            // The name is checked last, so the chain has passed.
            Err(Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) if !self.checks_name => Ok(ServerCertVerified::assertion()),
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
