//! From a server's greeting to a connection that takes commands.

use std::time::Duration;

use aws_lc_rs::rsa::{OAEP_SHA1_MGF1SHA1, OaepPublicEncryptingKey, PublicEncryptingKey};
use mysql_common::collations::CollationId;
use mysql_common::constants::CapabilityFlags as Flags;
use mysql_common::packets::{AuthPlugin, HandshakeResponse, SslRequest, parse_parsec_salt};
use mysql_common::scramble;
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;

use super::conn::{Conn, ERROR, OK, serialized};
use super::endpoint::Endpoint;
use super::packets::{LARGEST, Packets};
use crate::db::driver::TlsMode;
use crate::db::mysql::error::{ALLOW_TLS, CHECK_LOGIN, ServerError, WireError};
use crate::db::mysql::input::Input;

/// Not `CLIENT_LOCAL_FILES`. Nor `CLIENT_DEPRECATE_EOF`: only some servers have it, and all do
/// without it, so results have one form.
const WANTED: Flags = Flags::CLIENT_PROTOCOL_41
    .union(Flags::CLIENT_SECURE_CONNECTION)
    .union(Flags::CLIENT_LONG_PASSWORD)
    .union(Flags::CLIENT_TRANSACTIONS)
    .union(Flags::CLIENT_MULTI_STATEMENTS)
    .union(Flags::CLIENT_MULTI_RESULTS)
    .union(Flags::CLIENT_PS_MULTI_RESULTS)
    .union(Flags::CLIENT_PLUGIN_AUTH)
    .union(Flags::CLIENT_CONNECT_WITH_DB);
const ADVISE_WITHIN: Duration = Duration::from_secs(5);
/// The size of the challenge of MySQL's own plugins, which a zero follows.
const NONCE_BYTES: usize = 20;

/// The first bytes of the packets that give a plugin more data, and that ask for another plugin.
const MORE: u8 = 1;
const SWITCH: u8 = 0xFE;

const NATIVE: &str = "mysql_native_password";
const CACHING_SHA2: &str = "caching_sha2_password";
const SHA256: &str = "sha256_password";
const ED25519: &str = "client_ed25519";
const PARSEC: &str = "parsec";
const CLEARTEXT: &str = "mysql_clear_password";
const OLD: &str = "mysql_old_password";

pub async fn open(endpoint: &Endpoint) -> Result<Conn, WireError> {
    let login = Login::start(endpoint).await?;
    let is_encrypted = login.is_encrypted();
    match login.finish().await {
        Err(WireError::Server(said)) if said.is_denial() => {
            Err(WireError::Refused(format!("{said}. {}", advise(endpoint, is_encrypted).await)))
        }
        opened => opened,
    }
}

/// The remedy for a login that was denied. The server does not say why, so one that was made in
/// clear text is tried again with TLS, which shows the server nothing that it could not get before.
async fn advise(endpoint: &Endpoint, was_encrypted: bool) -> String {
    let lacks_tls = match endpoint.mode() {
        _ if endpoint.socket.is_some() => return CHECK_LOGIN.to_owned(),
        TlsMode::Disable => {
            let Ok(endpoint) = endpoint.clone().in_mode(TlsMode::Require) else {
                return CHECK_LOGIN.to_owned();
            };
            let again = async { Login::start(&endpoint).await?.finish().await };
            match tokio::time::timeout(ADVISE_WITHIN, again).await {
                Ok(Ok(_)) => {
                    return format!("This user must connect by TLS (`REQUIRE SSL`). {ALLOW_TLS}");
                }
                Ok(Err(error)) => !matches!(error, WireError::Server(said) if said.is_denial()),
                Err(_) => return CHECK_LOGIN.to_owned(),
            }
        }
        _ => !was_encrypted,
    };
    let otherwise = match endpoint.section.cert {
        _ if lacks_tls => "`REQUIRE SSL`, which needs TLS turned on in the server",
        None => "`REQUIRE X509`, which needs `cert` and `key` under [source.tls]",
        Some(_) => "`REQUIRE` a certificate of another subject or issuer",
    };
    format!("{CHECK_LOGIN}. If they are right, the user may {otherwise}")
}

struct Login<'a> {
    endpoint: &'a Endpoint,
    packets: Packets,
    version: (u16, u16, u16),
    /// Those that both sides have.
    flags: Flags,
    challenge: Challenge,
}

struct Challenge {
    plugin: String,
    nonce: Vec<u8>,
}

impl<'a> Login<'a> {
    /// Connects, reads the greeting, and turns to TLS if that is to be.
    async fn start(endpoint: &'a Endpoint) -> Result<Self, WireError> {
        let mut packets = Packets::new(endpoint.dial().await?, 0);
        let (version, offered, challenge) =
            greeting(reply(&mut packets).await?).ok_or(WireError::Garbled)?;
        let mut flags = offered & WANTED;
        if let Some((tls, name)) = endpoint.encryption(offered.contains(Flags::CLIENT_SSL))? {
            flags |= Flags::CLIENT_SSL;
            let collation = CollationId::UTF8MB4_GENERAL_CI as u8;
            packets.send(&serialized(&SslRequest::new(flags, LARGEST as u32, collation))).await?;
            let number = packets.number;
            let socket = tls.connect(name, packets.into_socket()).await?;
            packets = Packets::new(Box::new(socket), number);
        }
        Ok(Self { endpoint, packets, version, flags, challenge })
    }

    fn is_encrypted(&self) -> bool {
        self.flags.contains(Flags::CLIENT_SSL)
    }

    /// Whether a password may be sent as it is.
    fn is_private(&self) -> bool {
        self.is_encrypted() || self.endpoint.socket.is_some()
    }

    async fn finish(mut self) -> Result<Conn, WireError> {
        let response = serialized(&HandshakeResponse::new(
            Some(self.answer()?),
            // Whatever a proxy claims to be, it is asked for utf8mb4.
            self.version.max((5, 7, 0)),
            Some(self.endpoint.user.as_bytes()),
            Some(self.endpoint.database.as_bytes()),
            Some(AuthPlugin::from_bytes(self.challenge.plugin.as_bytes())),
            self.flags,
            None,
            LARGEST as u32,
        ));
        self.packets.send(&response).await?;
        loop {
            let packet = reply(&mut self.packets).await?.0.to_vec();
            let answer = match &packet[..] {
                [OK, ..] => return Ok(Conn::new(self.packets, self.version)),
                [SWITCH] => {
                    OLD.clone_into(&mut self.challenge.plugin);
                    Some(self.answer()?)
                }
                [SWITCH, request @ ..] => {
                    let mut input = Input(request);
                    let plugin = input.terminated().ok_or(WireError::Garbled)?;
                    let plugin = String::from_utf8_lossy(plugin).into_owned();
                    self.challenge = Challenge { plugin, nonce: input.0.to_vec() };
                    Some(self.answer()?)
                }
                // The first servers with PARSEC left that byte out.
                [MORE, data @ ..] | data => self.answer_more(data)?,
            };
            if let Some(answer) = answer {
                self.packets.send(&answer).await?;
            }
        }
    }

    /// The plugin's first packet.
    fn answer(&self) -> Result<Vec<u8>, WireError> {
        const SEND_KEY: u8 = 1;
        let Endpoint { allows_cleartext_plugin, allows_old_password, .. } = *self.endpoint;
        let (password, nonce) = (self.endpoint.password.as_bytes(), self.challenge.short_nonce());
        let refuse = |why: &str| {
            let plugin = self.challenge.plugin.escape_debug();
            Err(WireError::Refused(format!(
                "the server asks for the authentication plugin `{plugin}`, which {why}"
            )))
        };
        Ok(match self.challenge.plugin.as_str() {
            NATIVE => scramble::scramble_native(nonce, password).map(Vec::from).unwrap_or_default(),
            CACHING_SHA2 => {
                scramble::scramble_sha256(nonce, password).map(Vec::from).unwrap_or_default()
            }
            // This plugin does not count a Unix socket as private.
            SHA256 if self.is_encrypted() || password.is_empty() => self.plain_password(),
            SHA256 => vec![SEND_KEY],
            ED25519 => {
                scramble::create_response_for_ed25519(password, &self.challenge.nonce).into()
            }
            // That asks for the salt.
            PARSEC => Vec::new(),
            CLEARTEXT if !allows_cleartext_plugin => {
                return refuse(
                    "is sent the password as it is. To allow that, add \
                     `enable_cleartext_plugin=true` to `url`",
                );
            }
            // On this machine a proxy, such as Cloud SQL's, may carry it on by TLS.
            CLEARTEXT if self.is_private() || self.endpoint.is_local() || password.is_empty() => {
                self.plain_password()
            }
            CLEARTEXT => {
                return refuse("is sent the password as it is. Connect by TLS or a Unix socket");
            }
            OLD if allows_old_password => {
                let scrambled = scramble::scramble_323(nonce.get(..8).unwrap_or(nonce), password);
                scrambled.map(|it| [&it[..], &[0]].concat()).unwrap_or_default()
            }
            OLD => return refuse("is insecure. Give the user another plugin"),
            _ => return refuse(&format!("is unknown. {CHECK_LOGIN}")),
        })
    }

    /// The plugin's answer to more data, if that needs one.
    fn answer_more(&self, data: &[u8]) -> Result<Option<Vec<u8>>, WireError> {
        const SEND_KEY: u8 = 2;
        const IS_CACHED: u8 = 3;
        const SEND_PASSWORD: u8 = 4;
        let (Challenge { plugin, nonce }, password) = (&self.challenge, &self.endpoint.password);
        let answer = match (plugin.as_str(), data) {
            (CACHING_SHA2, [IS_CACHED]) => return Ok(None),
            (CACHING_SHA2, [SEND_PASSWORD]) if self.is_private() => Some(self.plain_password()),
            (CACHING_SHA2, [SEND_PASSWORD]) => Some(vec![SEND_KEY]),
            (CACHING_SHA2 | SHA256, key) => {
                let encrypted = self.encrypted_password(key).ok_or_else(|| {
                    WireError::Refused(format!(
                        "cannot encrypt the password for `{plugin}`: the server has no RSA key of \
                         2048 bits or more, or the password is too long for it. Connect by TLS"
                    ))
                });
                Some(encrypted?)
            }
            (PARSEC, salt) if !password.is_empty() => {
                let both = nonce.as_slice().try_into().ok().zip(parse_parsec_salt(salt));
                both.map(|(nonce, (rounds, salt))| {
                    scramble::create_response_for_parsec(password.as_bytes(), nonce, rounds, salt)
                        .into()
                })
            }
            _ => None,
        };
        answer.map(Some).ok_or_else(|| {
            WireError::Refused(format!(
                "cannot log in by the authentication plugin `{plugin}`, which the server asks for. \
                 Give the user a password and a single plugin, and put that password in `url`"
            ))
        })
    }

    fn plain_password(&self) -> Vec<u8> {
        [self.endpoint.password.as_bytes(), &[0]].concat()
    }

    /// `mysql_common` can do this too, but panics at a bad key or a long password.
    fn encrypted_password(&self, pem: &[u8]) -> Option<Vec<u8>> {
        let key = SubjectPublicKeyInfoDer::from_pem_slice(pem).ok()?;
        let key = OaepPublicEncryptingKey::new(PublicEncryptingKey::from_der(&key).ok()?).ok()?;
        let (mut password, nonce) = (self.plain_password(), self.challenge.short_nonce());
        password.iter_mut().zip(nonce.iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
        let mut room = vec![0; key.ciphertext_size()];
        Some(key.encrypt(&OAEP_SHA1_MGF1SHA1, &password, &mut room, None).ok()?.to_vec())
    }
}

impl Challenge {
    fn short_nonce(&self) -> &[u8] {
        self.nonce.get(..NONCE_BYTES).unwrap_or(&self.nonce)
    }
}

async fn reply(packets: &mut Packets) -> Result<Input<'_>, WireError> {
    match packets.next().await? {
        error @ [ERROR, ..] => {
            Err(ServerError::read(error).map_or(WireError::Garbled, WireError::Server))
        }
        packet => Ok(Input(packet)),
    }
}

/// The server's version, what it offers, and its first challenge.
fn greeting(mut input: Input<'_>) -> Option<((u16, u16, u16), Flags, Challenge)> {
    const PROTOCOL: u8 = 10;
    (input.byte()? == PROTOCOL).then_some(())?;
    let (major, minor, patch) = mysql_common::misc::split_version(input.terminated()?);
    let (_id, start, _filler) = (input.take(4)?, input.take(8)?, input.byte()?);
    let (low, _collation_and_status, high) = (input.little(2)?, input.take(3)?, input.little(2)?);
    let offered = Flags::from_bits_truncate((high << 16 | low) as u32);
    offered.contains(Flags::CLIENT_PROTOCOL_41 | Flags::CLIENT_SECURE_CONNECTION).then_some(())?;
    let (size, _reserved) = (usize::from(input.byte()?), input.take(10)?);
    let nonce = [start, input.take(size.max(NONCE_BYTES + 1) - start.len())?].concat();
    // If the user has any other plugin, the server asks for that next.
    let plugin = if input.0.starts_with(CACHING_SHA2.as_bytes()) { CACHING_SHA2 } else { NATIVE };
    let version = (major.into(), minor.into(), patch.into());
    Some((version, offered, Challenge { plugin: plugin.to_owned(), nonce }))
}
