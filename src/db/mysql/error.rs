//! What a server's errors mean for the job.

use std::{fmt, io};

use super::input::Input;
use crate::db::driver::{LiveError, SecretUrl};
use crate::model::Fault;

/// Errors that pass by themselves: too many connections or threads, a node that is not ready,
/// shutdown, lost or killed connections, lock timeouts, deadlocks, a table that changed under a
/// read, and offline mode.
const PASSING: [u16; 27] = [
    1040, 1047, 1053, 1135, 1152, 1154, 1156, 1158, 1159, 1160, 1161, 1184, 1203, 1205, 1213, 1226,
    1317, 1412, 1615, 1927, 2006, 2013, 3032, 3168, 3169, 4031, 4052,
];
/// For a user that it does not know, MySQL may name a plugin that is not loaded.
const LOGIN_REFUSED: [u16; 5] = [1044, 1045, 1130, 1524, 1698];
const ACCESS_DENIED: u16 = 1045;
const UNKNOWN_DATABASE: u16 = 1049;
const UNKNOWN_TABLE: u16 = 1146;
const OUT_OF_SORT_MEMORY: u16 = 1038;
const PRIVILEGE_MISSING: [u16; 3] = [1142, 1143, 1227];
const NEEDS_TLS: u16 = 3159;
/// The server cannot send its log from the position asked for.
const LOG_UNREADABLE: u16 = 1236;

pub const ALLOW_TLS: &str = "Remove `mode = \"disable\"` from [source.tls]";
pub const CHECK_LOGIN: &str = "Check the user and password in `url`";
pub const GRANT: &str = "GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO";

/// Why a connection did not do what it was asked.
pub enum WireError {
    Server(ServerError),
    Io(io::Error),
    /// It does not keep the packet, which may hold a row.
    Garbled,
    /// There can be no login, for this cause and with this remedy.
    Refused(String),
}

pub struct ServerError {
    pub code: u16,
    /// Its SQLSTATE; empty before a login.
    pub state: String,
    message: String,
}

impl From<io::Error> for WireError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl ServerError {
    pub fn read(packet: &[u8]) -> Option<Self> {
        let mut input = Input(packet.get(1..)?);
        let code = input.little(2)? as u16;
        let state = if input.0.starts_with(b"#") { &input.take(6)?[1..] } else { &[] };
        let [state, message] = [state, input.0].map(|it| String::from_utf8_lossy(it).into_owned());
        Some(Self { code, state, message })
    }

    /// The server says the same of a wrong password, and of a connection without the TLS that its
    /// user requires.
    pub fn is_denial(&self) -> bool {
        self.code == ACCESS_DENIED
    }

    /// SQLSTATE's class 08 is that of connections.
    pub fn may_disconnect(&self) -> bool {
        PASSING.contains(&self.code) || self.state.starts_with("08")
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (error {})", self.message, self.code)
    }
}

pub fn fault(place: &SecretUrl, error: WireError) -> Fault {
    let error = match error {
        WireError::Server(error) => {
            let (said, ServerError { code, message, .. }) = (format!("{place}: {error}"), error);
            let advise = |remedy: &str| LiveError::Failed(format!("{said}. {remedy}"));
            match code {
                _ if PASSING.contains(&code) => LiveError::Unavailable(said),
                _ if LOGIN_REFUSED.contains(&code) => advise(CHECK_LOGIN),
                _ if message.contains("SLAVE MONITOR") => {
                    advise("Run `GRANT SLAVE MONITOR ON *.* TO` this user")
                }
                _ if PRIVILEGE_MISSING.contains(&code) => {
                    advise(&format!("Run `{GRANT}` this user"))
                }
                UNKNOWN_DATABASE => advise("Check the end of `url`"),
                NEEDS_TLS => advise(ALLOW_TLS),
                LOG_UNREADABLE => LiveError::LogLost(said),
                _ => LiveError::Failed(said),
            }
        }
        WireError::Io(error) if is_tls(&error) => {
            LiveError::Failed(format!("{place}: {error}. Check the files in [source.tls]"))
        }
        WireError::Io(error) => LiveError::Unavailable(format!("cannot reach {place}: {error}")),
        WireError::Garbled => {
            LiveError::Failed(format!("{place} does not answer as MySQL does. Check `url`"))
        }
        WireError::Refused(cause) => LiveError::Failed(format!("{place}: {cause}")),
    };
    error.into()
}

pub fn is_missing(fault: &Fault) -> bool {
    has_code(fault, UNKNOWN_TABLE) || has_code(fault, UNKNOWN_DATABASE)
}

pub fn is_out_of_sort_memory(fault: &Fault) -> bool {
    has_code(fault, OUT_OF_SORT_MEMORY)
}

pub fn is_log_lost(fault: &Fault) -> bool {
    matches!(fault.downcast_ref(), Some(LiveError::LogLost(_)))
}

fn has_code(fault: &Fault, code: u16) -> bool {
    fault.to_string().contains(&format!("(error {code})"))
}

/// A refused certificate stays refused, however long the job waits.
fn is_tls(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<rustls::Error>())
}
