//! Commands and their replies, on a connection that has logged in.

use std::io;

use futures::FutureExt;
use mysql_common::Value;
use mysql_common::constants::{ColumnFlags, Command, StatusFlags};
use mysql_common::packets::{ComStmtClose, ComStmtExecuteRequestBuilder, ComStmtSendLongData};
use mysql_common::proto::MySerialize;

use super::TextRow;
use super::packets::{FULL, Packets};
use crate::db::mysql::error::{ServerError, WireError};
use crate::db::mysql::input::Input;

/// The first bytes of replies.
pub const OK: u8 = 0;
pub const EOF: u8 = 0xFE;
pub const ERROR: u8 = 0xFF;
/// In a row of text. In place of a result it asks for a local file, which is never given.
const NULL: u8 = 0xFB;
/// A longer packet that starts with [`EOF`] is a row.
const LONGEST_EOF: usize = 8;

pub struct Conn {
    packets: Packets,
    version: (u16, u16, u16),
    /// No reply is outstanding, so a command may be sent.
    is_idle: bool,
    in_transaction: bool,
    affected_rows: u64,
    /// The one that was prepared last.
    statement: Option<Statement>,
}

struct Statement {
    sql: String,
    id: u32,
    parameters: usize,
}

/// A column of a result.
pub struct Field {
    name: String,
    pub collation: u16,
    /// The number of its type.
    pub kind: u8,
    pub is_unsigned: bool,
    pub decimals: u8,
}

/// What comes next in a result, or in the log.
pub enum Next {
    /// A row or an event, which [`Conn::item`] has.
    Item,
    /// It is not known before [`Conn::receive`].
    Unknown,
    End,
}

pub fn serialized(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}

impl Conn {
    pub(super) fn new(packets: Packets, version: (u16, u16, u16)) -> Self {
        let (is_idle, in_transaction) = (true, false);
        Self { packets, version, is_idle, in_transaction, affected_rows: 0, statement: None }
    }

    pub fn server_version(&self) -> (u16, u16, u16) {
        self.version
    }

    pub(super) fn is_reusable(&self) -> bool {
        self.is_idle && !self.in_transaction
    }

    pub(super) fn is_quiet(&mut self) -> bool {
        self.packets.is_quiet()
    }

    /// Sends a command, and leaves its reply to the caller.
    pub async fn send(&mut self, command: &[u8]) -> Result<(), WireError> {
        if !std::mem::take(&mut self.is_idle) {
            return Err(io::Error::other("an earlier reply was broken off").into());
        }
        self.packets.number = 0;
        Ok(self.packets.send(command).await?)
    }

    /// Sends a command that has no reply.
    async fn tell(&mut self, command: &[u8]) -> Result<(), WireError> {
        self.send(command).await.map(|()| self.is_idle = true)
    }

    /// Runs a command, and passes over any rows. Gives how many rows it changed.
    pub async fn command(&mut self, command: &[u8]) -> Result<u64, WireError> {
        self.send(command).await?;
        self.drain().await
    }

    pub async fn run(&mut self, sql: &str) -> Result<(), WireError> {
        self.command(&with_text(Command::COM_QUERY, sql)).await.map(drop)
    }

    /// The rows of all the statements, after the column names of the first that has any.
    pub async fn query(&mut self, sql: &str) -> Result<(Vec<String>, Vec<TextRow>), WireError> {
        self.send(&with_text(Command::COM_QUERY, sql)).await?;
        let (mut names, mut rows) = (Vec::new(), Vec::new());
        while !self.is_idle {
            let fields = self.result().await?;
            while !fields.is_empty() && self.next().await? {
                let row = Input(self.item()).all(text).filter(|row| row.len() == fields.len());
                rows.push(row.ok_or(WireError::Garbled)?);
            }
            if names.is_empty() {
                names.extend(fields.into_iter().map(|field| field.name));
            }
        }
        Ok((names, rows))
    }

    /// Runs a prepared statement. Gives how many rows it changed.
    pub async fn execute(&mut self, sql: String, parameters: &[Value]) -> Result<u64, WireError> {
        self.start(sql, parameters).await?;
        self.drain().await
    }

    /// Starts a prepared query, whose rows then come in the binary protocol.
    pub async fn select(
        &mut self,
        sql: String,
        parameters: &[Value],
    ) -> Result<Vec<Field>, WireError> {
        self.start(sql, parameters).await?;
        self.result().await
    }

    /// Moves on among the packets that have arrived.
    #[inline]
    pub fn advance(&mut self) -> Result<Next, WireError> {
        if !self.packets.advance()? {
            return Ok(Next::Unknown);
        }
        match *self.packets.body() {
            [ERROR, ..] => Err(self.failure()),
            [EOF, _, _, low, high, ..] if self.item().len() <= LONGEST_EOF => {
                self.settle(u16::from_le_bytes([low, high]));
                Ok(Next::End)
            }
            _ => Ok(Next::Item),
        }
    }

    #[inline]
    pub fn item(&self) -> &[u8] {
        self.packets.body()
    }

    pub async fn receive(&mut self) -> Result<(), WireError> {
        Ok(self.packets.receive().await?)
    }

    /// Waits for the next [item](Conn::item); `false` at the end.
    pub async fn next(&mut self) -> Result<bool, WireError> {
        loop {
            match self.advance()? {
                Next::Item => return Ok(true),
                Next::Unknown => self.receive().await?,
                Next::End => return Ok(false),
            }
        }
    }

    async fn start(&mut self, sql: String, parameters: &[Value]) -> Result<(), WireError> {
        let statement = match self.statement.take() {
            Some(last) if last.sql == sql => last,
            Some(last) => {
                self.tell(&serialized(&ComStmtClose::new(last.id))).await?;
                self.prepare(sql).await?
            }
            None => self.prepare(sql).await?,
        };
        let &mut Statement { id, parameters: count, .. } = self.statement.insert(statement);
        if count != parameters.len() {
            return Err(WireError::Garbled);
        }
        let (request, are_apart) = ComStmtExecuteRequestBuilder::new(id).build(parameters);
        let request = serialized(&request);
        // Sent apart, each string must fit the server's `max_allowed_packet`, but not their sum.
        for (parameter, at) in parameters.iter().zip(0..=u16::MAX).filter(|_| are_apart) {
            let Value::Bytes(bytes) = parameter else { continue };
            for part in bytes.chunks(FULL / 16).chain(bytes.is_empty().then_some(&[][..])) {
                self.tell(&serialized(&ComStmtSendLongData::new(id, at, part))).await?;
            }
        }
        self.send(&request).await
    }

    async fn prepare(&mut self, sql: String) -> Result<Statement, WireError> {
        self.send(&with_text(Command::COM_STMT_PREPARE, &sql)).await?;
        let mut input = self.reply().await?;
        let mut read = || {
            (input.byte()? == OK).then_some(())?;
            Some((input.little(4)? as u32, input.little(2)? as usize, input.little(2)? as usize))
        };
        let (id, columns, parameters) = read().ok_or(WireError::Garbled)?;
        for count in [parameters, columns].into_iter().filter(|&count| count > 0) {
            self.fields(count).await?;
        }
        self.is_idle = true;
        Ok(Statement { sql, id, parameters })
    }

    async fn drain(&mut self) -> Result<u64, WireError> {
        while !self.is_idle {
            let has_rows = !self.result().await?.is_empty();
            while has_rows && self.next().await? {}
        }
        Ok(self.affected_rows)
    }

    /// Reads a statement's result up to its rows. It has none if it has no fields.
    async fn result(&mut self) -> Result<Vec<Field>, WireError> {
        let mut input = self.reply().await?;
        match input.0.first().filter(|&&first| first != NULL).and(input.packed()) {
            Some(0) => {
                let mut read = || Some((input.packed()?, input.packed().and(input.little(2))?));
                let (affected_rows, status) = read().ok_or(WireError::Garbled)?;
                self.affected_rows = affected_rows as u64;
                self.settle(status as u16);
                Ok(Vec::new())
            }
            Some(count) if input.is_empty() => self.fields(count).await,
            _ => Err(WireError::Garbled),
        }
    }

    async fn fields(&mut self, count: usize) -> Result<Vec<Field>, WireError> {
        let mut fields = Vec::new();
        for _ in 0..count {
            fields.push(Field::read(self.reply().await?).ok_or(WireError::Garbled)?);
        }
        match self.reply().await?.0 {
            end @ [EOF, ..] if end.len() <= LONGEST_EOF => Ok(fields),
            _ => Err(WireError::Garbled),
        }
    }

    /// The next packet, unless that is an error.
    async fn reply(&mut self) -> Result<Input<'_>, WireError> {
        if self.packets.next().await?.first() == Some(&ERROR) {
            return Err(self.failure());
        }
        Ok(Input(self.item()))
    }

    /// An error ends the reply. After some, the server closes the connection.
    #[cold]
    fn failure(&mut self) -> WireError {
        let Some(said) = ServerError::read(self.item()) else { return WireError::Garbled };
        self.is_idle = !said.may_disconnect();
        WireError::Server(said)
    }

    fn settle(&mut self, status: u16) {
        let status = StatusFlags::from_bits_truncate(status);
        self.is_idle = !status.contains(StatusFlags::SERVER_MORE_RESULTS_EXISTS);
        self.in_transaction = status.contains(StatusFlags::SERVER_STATUS_IN_TRANS);
    }
}

/// Without a goodbye the server logs a warning. Nothing depends on it, so it is not waited for.
impl Drop for Conn {
    fn drop(&mut self) {
        let _ = tokio::task::unconstrained(self.send(&[Command::COM_QUIT as u8])).now_or_never();
    }
}

impl Field {
    fn read(mut input: Input<'_>) -> Option<Self> {
        // The catalog, the database, and the table's alias and name.
        (0..4).try_for_each(|_| input.string().map(drop))?;
        let name = String::from_utf8_lossy(input.string()?).into_owned();
        let mut fixed = Input(input.string().and(input.string())?);
        let (collation, _width, kind) = (fixed.little(2)? as u16, fixed.take(4)?, fixed.byte()?);
        let is_unsigned = fixed.little(2)? as u16 & ColumnFlags::UNSIGNED_FLAG.bits() != 0;
        Some(Self { name, collation, kind, is_unsigned, decimals: fixed.byte()? })
    }
}

fn with_text(command: Command, text: &str) -> Vec<u8> {
    [&[command as u8], text.as_bytes()].concat()
}

/// A value of a row in the text protocol.
fn text(input: &mut Input<'_>) -> Option<Option<String>> {
    match input.0.first()? {
        &NULL => input.byte().map(|_| None),
        _ => input.string().map(|bytes| Some(String::from_utf8_lossy(bytes).into_owned())),
    }
}
