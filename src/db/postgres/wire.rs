//! One connection, for queries or for replication.
//!
//! Both kinds log in the same way and receive values as text under the same settings, so a value
//! is spelled alike in a copied row and a logged one.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};
use postgres_protocol::IsNull;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::encoding::{CHARACTERS, Encoding};
use super::endpoint::Endpoint;
use super::error::{PostgresError, ServerError};
use crate::db::driver::socket::Socket;
use crate::retry::Backoff;

const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
const READ_SIZE: usize = 64 << 10;
/// The server builds no larger message.
const LARGEST_MESSAGE: usize = 1 << 30;

const SESSION: [(&str, &str); 13] = [
    ("application_name", "spanferry"),
    // The server converts nothing; see `Encoding`.
    ("client_encoding", "SQL_ASCII"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("bytea_output", "hex"),
    ("extra_float_digits", "3"),
    ("standard_conforming_strings", "on"),
    ("search_path", "pg_catalog"),
    ("statement_timeout", "0"),
    ("default_transaction_isolation", "read committed"),
    // Compiling a page's query takes longer than running it.
    ("jit", "off"),
    // A policy that would hide rows then fails the query.
    ("row_security", "off"),
];

/// The SQLSTATE of a character that an encoding lacks.
const UNTRANSLATABLE: &str = "22P05";

/// The conversion tables that have been read from a server, by the encoding's name.
static ENCODINGS: tokio::sync::Mutex<BTreeMap<String, Arc<Encoding>>> =
    tokio::sync::Mutex::const_new(BTreeMap::new());

pub struct Connection {
    pub encoding: Arc<Encoding>,
    socket: Box<dyn Socket>,
    received: BytesMut,
    /// No reply is outstanding, so another query may follow.
    pub idle: bool,
    /// A transaction has begun and not ended.
    pub in_transaction: bool,
}

/// A bound value as text in the database's encoding; `None` for `NULL`.
pub type Parameter = Option<Vec<u8>>;

impl Connection {
    pub async fn open(endpoint: &Endpoint, replication: bool) -> Result<Self, PostgresError> {
        let opening = async {
            let socket = endpoint.connect().await?;
            let (encoding, received, in_transaction) = Default::default();
            let mut connection = Self { socket, encoding, received, idle: true, in_transaction };
            let encoding = connection.log_in(endpoint, replication).await;
            let encoding = encoding.map_err(|error| endpoint.explain(error))?;
            if !Encoding::is_utf8(&encoding) {
                connection.learn(encoding).await?;
            }
            Ok(connection)
        };
        let silent = || Err(PostgresError::Silent(LOGIN_TIMEOUT));
        tokio::time::timeout(LOGIN_TIMEOUT, opening).await.unwrap_or_else(|_| silent())
    }

    async fn learn(&mut self, encoding: String) -> Result<(), PostgresError> {
        let mut known = ENCODINGS.lock().await;
        self.encoding = match known.get(&encoding) {
            Some(learned) => learned.clone(),
            None => Arc::new(Encoding::of(&self.value(CHARACTERS).await?)),
        };
        known.insert(encoding, self.encoding.clone());
        Ok(())
    }

    /// Sends statements, whose rows [`Connection::next_row`] then gives.
    pub async fn start(&mut self, sql: &str) -> Result<(), PostgresError> {
        let sql = self.encoded(sql)?;
        self.idle = false;
        self.send(|out| message(b'Q', &[&sql, &[0]], out)).await
    }

    /// The same for one statement with parameters, whose types the server infers.
    pub async fn start_with(
        &mut self,
        sql: &str,
        parameters: &[Parameter],
    ) -> Result<(), PostgresError> {
        let sql = self.encoded(sql)?;
        let write = |parameter: &Parameter, out: &mut BytesMut| {
            out.put_slice(parameter.as_deref().unwrap_or_default());
            Ok(if parameter.is_some() { IsNull::No } else { IsNull::Yes })
        };
        self.idle = false;
        self.send(|out| {
            // The statement has no name, and states no types.
            message(b'P', &[&[0], &sql, &[0; 3]], out)?;
            frontend::bind("", "", [], parameters, write, [], out)
                .map_err(|_| std::io::Error::other("a statement's values are too large"))?;
            frontend::execute("", 0, out)?;
            frontend::sync(out);
            Ok(())
        })
        .await
    }

    fn encoded<'a>(&self, sql: &'a str) -> Result<Cow<'a, [u8]>, ServerError> {
        self.encoding.encode(sql).filter(|sql| !sql.contains(&0)).ok_or_else(|| ServerError {
            code: UNTRANSLATABLE.into(),
            message: "the database's encoding lacks a character of a query".into(),
        })
    }

    /// The cells of the next row, for [`take_cell`].
    pub async fn next_row(&mut self) -> Result<Option<Bytes>, PostgresError> {
        while !self.idle {
            match self.receive().await? {
                (b'D', mut row) if row.len() >= 2 => {
                    row.advance(2);
                    return Ok(Some(row));
                }
                (b'Z', status) => (self.idle, self.in_transaction) = (true, status != b"I"[..]),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Like [`Connection::next_row`], but only lends the cells, and only if they have arrived.
    #[inline]
    pub fn with_arrived_row<T>(&mut self, read: impl FnOnce(&[u8], &Encoding) -> T) -> Option<T> {
        let [b'D', size @ ..] = self.received.first_chunk::<5>()? else { return None };
        let end = (u32::from_be_bytes(*size) as usize).checked_add(1)?;
        let result = read(self.received.get(7..end)?, &self.encoding);
        self.received.advance(end);
        Some(result)
    }

    /// The rows of statements that run as one transaction.
    pub async fn query(&mut self, sql: &str) -> Result<Vec<Vec<Option<String>>>, PostgresError> {
        self.start(sql).await?;
        let mut rows = Vec::new();
        while let Some(row) = self.next_row().await? {
            let (mut from, mut cells) = (&row[..], Vec::new());
            while !from.is_empty() {
                cells.push(take_cell(&mut from)?.map(|cell| self.encoding.decode_lossy(cell)));
            }
            rows.push(cells);
        }
        Ok(rows)
    }

    /// All the values of a query's rows, with commas between them. Most such queries have one.
    pub async fn value(&mut self, sql: &str) -> Result<String, PostgresError> {
        Ok(super::sql::list(self.query(sql).await?.into_iter().flatten().flatten()))
    }

    /// Waits until a query gives no row.
    pub async fn wait_while(&mut self, sql: &str) -> Result<(), PostgresError> {
        let mut backoff = Backoff::between(Duration::from_millis(2), super::POLL);
        while !self.query(sql).await?.is_empty() {
            backoff.sleep().await;
        }
        Ok(())
    }

    /// Runs a replication command that opens a stream in both directions.
    pub async fn start_stream(&mut self, command: &str) -> Result<(), PostgresError> {
        self.start(command).await?;
        while self.receive().await?.0 != b'W' {}
        Ok(())
    }

    pub async fn send_to_stream(&mut self, data: &[u8]) -> Result<(), PostgresError> {
        self.send(|out| frontend::CopyData::new(data).map(|message| message.write(out))).await
    }

    /// The next message's tag and body; an error message is an error. Safe to cancel.
    pub async fn receive(&mut self) -> Result<(u8, Bytes), PostgresError> {
        loop {
            if let Some(message) = self.buffered()? {
                return Ok(message);
            }
            self.read().await?;
        }
    }

    /// The stream's next messages that have arrived whole, for [`take_streamed`]. Safe to cancel.
    pub async fn receive_streamed(&mut self) -> Result<Bytes, PostgresError> {
        loop {
            let mut rest = &self.received[..];
            while take_streamed(&mut rest).is_some() {}
            if rest.len() < self.received.len() {
                return Ok(self.received.split_to(self.received.len() - rest.len()).freeze());
            }
            match self.buffered()? {
                None => self.read().await?,
                Some((b'N' | b'S', _)) => {}
                Some((b'c' | b'C', _)) => {
                    return Err(std::io::Error::other("the server ended replication").into());
                }
                Some(_) => return Err(unknown_in_stream()),
            }
        }
    }

    async fn read(&mut self) -> std::io::Result<()> {
        self.received.reserve(READ_SIZE);
        match self.socket.read_buf(&mut self.received).await? {
            0 => Err(std::io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    /// The next message, if it has arrived whole.
    fn buffered(&mut self) -> Result<Option<(u8, Bytes)>, PostgresError> {
        let Some(&[tag, ref size @ ..]) = self.received.first_chunk::<5>() else { return Ok(None) };
        let size = u32::from_be_bytes(*size) as usize;
        if !(4..=LARGEST_MESSAGE).contains(&size) {
            return Err(PostgresError::Protocol("a message of an impossible size".into()));
        }
        if self.received.len() <= size {
            return Ok(None);
        }
        self.received.advance(5);
        let body = self.received.split_to(size - 4).freeze();
        match tag {
            b'E' => Err(server_error(&body, &self.encoding)?.into()),
            _ => Ok(Some((tag, body))),
        }
    }

    async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<(), PostgresError> {
        let mut message = BytesMut::new();
        write(&mut message).map_err(|error| PostgresError::Settings(error.to_string()))?;
        self.socket.write_all(&message).await?;
        Ok(self.socket.flush().await?)
    }

    /// Gives the name of the database's encoding.
    async fn log_in(&mut self, to: &Endpoint, replication: bool) -> Result<String, PostgresError> {
        let mut parameters = vec![("user", to.user.as_str()), ("database", to.database.as_str())];
        parameters.extend(SESSION);
        parameters.extend(replication.then_some(("replication", "database")));
        self.send(|out| frontend::startup_message(parameters, out)).await?;
        let mut encoding = String::from("UTF8");
        loop {
            match self.receive().await? {
                (b'R', request) => self.authenticate(to, &request).await?,
                (b'S', setting) => {
                    let mut setting = &setting[..];
                    if take_name(&mut setting)? == b"server_encoding" {
                        encoding = String::from_utf8_lossy(take_name(&mut setting)?).into_owned();
                    }
                }
                (b'Z', _) => return Ok(encoding),
                _ => {}
            }
        }
    }

    async fn authenticate(
        &mut self,
        to: &Endpoint,
        mut request: &[u8],
    ) -> Result<(), PostgresError> {
        let password = || {
            let missing = || PostgresError::Settings("the server wants a password".into());
            to.password.as_deref().map(str::as_bytes).ok_or_else(missing)
        };
        match request.try_get_u32()? {
            0 => Ok(()),
            3 => {
                let password = password()?;
                self.send(|out| frontend::password_message(password, out)).await
            }
            5 => {
                let hash =
                    md5_hash(to.user.as_bytes(), password()?, request.try_get_u32()?.to_be_bytes());
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await
            }
            10 => self.scram(password()?).await,
            method => Err(PostgresError::Settings(format!(
                "the server asks for authentication method {method}; \
                 use a role that logs in by a password or a certificate"
            ))),
        }
    }

    async fn scram(&mut self, password: &[u8]) -> Result<(), PostgresError> {
        let mut scram = sasl::ScramSha256::new(password, sasl::ChannelBinding::unsupported());
        let refused = |error| PostgresError::Protocol(format!("a bad SCRAM message ({error})"));
        self.send(|out| frontend::sasl_initial_response(sasl::SCRAM_SHA_256, scram.message(), out))
            .await?;
        let (_, challenge) = self.receive().await?;
        scram.update(challenge.get(4..).unwrap_or_default()).map_err(refused)?;
        self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        let (_, proof) = self.receive().await?;
        scram.finish(proof.get(4..).unwrap_or_default()).map_err(refused)
    }
}

impl Drop for Connection {
    /// Sends `Terminate`, so that the server logs no complaint.
    fn drop(&mut self) {
        let _ = futures::FutureExt::now_or_never(self.socket.write_all(b"X\0\0\0\x04"));
    }
}

/// For messages with SQL, which `frontend` sends only as UTF-8.
fn message(tag: u8, parts: &[&[u8]], out: &mut BytesMut) -> std::io::Result<()> {
    let size = 4 + parts.iter().map(|part| part.len()).sum::<usize>();
    out.put_u8(tag);
    out.put_i32(i32::try_from(size).map_err(std::io::Error::other)?);
    parts.iter().for_each(|part| out.put_slice(part));
    Ok(())
}

fn server_error(mut fields: &[u8], encoding: &Encoding) -> Result<ServerError, PostgresError> {
    let mut error = ServerError::default();
    while let field @ 1.. = fields.try_get_u8()? {
        let text = encoding.decode_lossy(take_name(&mut fields)?);
        match field {
            b'C' => error.code = text,
            b'M' => error.message = text,
            _ => {}
        }
    }
    Ok(error)
}

/// Takes the body of a whole message of a stream.
#[inline]
pub fn take_streamed<'a>(from: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (&[b'd', size @ ..], rest) = from.split_first_chunk::<5>()? else { return None };
    let body;
    (body, *from) = rest.split_at_checked((u32::from_be_bytes(size) as usize).checked_sub(4)?)?;
    Some(body)
}

#[cold]
pub fn unknown_in_stream() -> PostgresError {
    PostgresError::Protocol("an unknown message while replicating".into())
}

/// Takes text that ends in a zero byte off the front of a message.
pub fn take_name<'a>(from: &mut &'a [u8]) -> Result<&'a [u8], PostgresError> {
    let end = memchr::memchr(0, from).ok_or_else(cut_short)?;
    let text = &from[..end];
    from.advance(end + 1);
    Ok(text)
}

/// Takes text behind its length; `None` for `NULL`.
#[inline]
pub fn take_cell<'a>(from: &mut &'a [u8]) -> Result<Option<&'a [u8]>, PostgresError> {
    match from.try_get_u32()? {
        u32::MAX => Ok(None),
        size => from.split_off(..size as usize).ok_or_else(cut_short).map(Some),
    }
}

impl From<TryGetError> for PostgresError {
    fn from(_: TryGetError) -> Self {
        cut_short()
    }
}

#[cold]
pub fn cut_short() -> PostgresError {
    PostgresError::Protocol("a message that is cut short".into())
}
