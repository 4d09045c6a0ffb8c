//! Proves that a log is the one that a position was read in.
//!
//! GTIDs cannot: a server that is restored from a backup gives the same ones to other transactions.
//! But a log's files only grow, and a server starts a new one whenever it starts. So a position also
//! names a file, when that was created, and the bytes that were last read in it. A restored or reset
//! log lacks that file, has another of its name, or has it shorter.
//!
//! Another server has other files. There MySQL is asked when the last transaction first committed,
//! which replication preserves. MariaDB's GTIDs name their server, and it checks that itself.

use mysql_common::binlog::BinlogCtx;
use mysql_common::binlog::consts::BinlogVersion;
use mysql_common::binlog::events::{FormatDescriptionEvent, GtidEvent};
use mysql_common::io::ParseBuf;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::code;
use super::sent::Sent;
use super::stream::{Start, Stream};
use crate::db::driver::{LiveError, LogPosition};
use crate::db::mysql::error::is_log_lost;
use crate::db::mysql::gtid::{BEFORE_WITNESS, Gtids};
use crate::db::mysql::input::Input;
use crate::db::mysql::server::{Flavor, Server};
use crate::model::digits::push_number;
use crate::model::{Fault, uuid_text};

const FORMAT: &str = "1";
/// The most bytes that are hashed and later read again. A larger transaction is proven by its end.
const MOST_BYTES: u32 = 1 << 20;
/// Where a file's first event starts.
const FIRST_OFFSET: u32 = 4;

#[derive(Clone, Default)]
pub struct Witness {
    /// The server's `server_uuid`, or MariaDB's `server_id`.
    server: String,
    file: String,
    /// In seconds since 1970.
    created: u32,
    events: Span,
    /// The last transaction, on MySQL.
    pub commit: Option<Commit>,
}

/// The events between two offsets of a file.
#[derive(Clone, Copy, Default, PartialEq)]
struct Span {
    from: u32,
    to: u32,
    hash: u64,
}

#[derive(Clone, PartialEq)]
pub struct Commit {
    pub uuid: [u8; 16],
    pub tag: String,
    pub number: u64,
    /// When it committed on the server that it comes from.
    micros: u64,
}

/// Keeps a [`Witness`] up to date as the reader receives events.
pub struct Trail {
    pub witness: Witness,
    /// The file that the log is about to go on in.
    next_file: String,
    /// Set after a compressed transaction. The stream then yields its inner events, which
    /// have no offsets in the file and so are not hashed.
    is_unpacking: bool,
}

impl Span {
    fn at(offset: u32) -> Self {
        Self { from: offset, to: offset, hash: 0 }
    }

    fn add(&mut self, sent: &Sent) {
        self.hash = xxh3_64_with_seed(sent.data, self.hash ^ u64::from(sent.seconds));
        self.to = sent.end;
    }
}

/// Whether an event is part of a transaction, and tells where it is in its file.
fn is_placed(sent: &Sent) -> bool {
    sent.end != 0 && !code::FRAMING.contains(&sent.kind)
}

impl Commit {
    /// `None` unless the event is one of MySQL's GTIDs.
    pub fn of(sent: &Sent) -> Option<Self> {
        match sent.kind {
            code::GTID => Self::untagged(Input(sent.data)),
            code::TAGGED_GTID => Self::tagged(sent),
            _ => None,
        }
    }

    fn untagged(mut input: Input<'_>) -> Option<Self> {
        const HAS_LOGICAL_CLOCK: u8 = 2;
        /// The mark on the time of the immediate commit that the original one follows.
        const HAS_ORIGINAL: u64 = 1 << 55;
        let (_flags, uuid) = (input.byte()?, input.take(16)?.try_into().ok()?);
        let (number, mut micros) = (input.little(8)?, 0);
        if input.byte() == Some(HAS_LOGICAL_CLOCK) {
            // MySQL 5.7 logs no time.
            let (_clock, immediate) = (input.take(16)?, input.little(7).unwrap_or(0));
            let original = if immediate & HAS_ORIGINAL != 0 { input.little(7)? } else { 0 };
            micros = if original != 0 { original } else { immediate & !HAS_ORIGINAL };
        }
        Some(Self { uuid, tag: String::new(), number, micros })
    }

    fn tagged(sent: &Sent) -> Option<Self> {
        let format = FormatDescriptionEvent::new(BinlogVersion::Version4);
        let context = BinlogCtx::new(sent.header.len() + sent.data.len(), &format, sent.kind);
        let gtid: GtidEvent = ParseBuf(sent.data).parse(context).ok()?;
        let tag = gtid.tag().map_or("", |tag| tag.as_str()).to_owned();
        // The server omits the original time where it equals the immediate one.
        let micros = match gtid.original_commit_timestamp() {
            0 => gtid.immediate_commit_timestamp(),
            micros => micros,
        };
        Some(Self { uuid: gtid.sid(), tag, number: gtid.gno(), micros })
    }

    fn parse(text: &str) -> Option<Self> {
        let [uuid, tag, number, micros] = text.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let uuid = hex::decode(uuid).ok()?.try_into().ok()?;
        let (number, micros) = (number.parse().ok()?, micros.parse().ok()?);
        Some(Self { uuid, tag: tag.into(), number, micros })
    }
}

impl Trail {
    pub fn new(server: String) -> Self {
        let witness = Witness { server, ..Witness::default() };
        Self { witness, next_file: String::new(), is_unpacking: false }
    }

    /// Gives `None` if the log has gone back to an earlier file, as after a reset.
    pub fn note(&mut self, sent: &Sent) -> Option<()> {
        let (kind, witness) = (sent.kind, &mut self.witness);
        let start = sent.end.wrapping_sub(sent.size);
        if kind == code::ROTATE {
            self.next_file = next_file(sent)?;
        } else if kind == code::FORMAT {
            (!is_later(&witness.file, &self.next_file)).then_some(())?;
            let is_new = witness.file != self.next_file;
            (is_new || witness.created == sent.seconds).then_some(())?;
            (witness.file, witness.created) = (self.next_file.clone(), sent.seconds);
        } else if kind == code::MARIADB_GTID || code::GTIDS.contains(&kind) {
            (witness.events, witness.commit) = (Span::at(start), Commit::of(sent));
            self.is_unpacking = false;
        }
        if is_placed(sent) && !self.is_unpacking {
            if sent.end.wrapping_sub(witness.events.from) > MOST_BYTES {
                witness.events = Span::at(start);
            }
            witness.events.add(sent);
            self.is_unpacking = kind == code::PAYLOAD;
        }
        Some(())
    }
}

/// The file that a `ROTATE` event names.
pub fn next_file(sent: &Sent) -> Option<String> {
    Some(String::from_utf8_lossy(without_checksum(sent).get(8..)?).into_owned())
}

/// MariaDB's first event has a checksum, though only the second says whether events have one.
fn without_checksum<'a>(sent: &Sent<'a>) -> &'a [u8] {
    let Some((body, end)) = sent.data.split_last_chunk() else { return sent.data };
    let crc = crc32fast::hash(&[&sent.header[..], body].concat());
    if crc.to_le_bytes() == *end { body } else { sent.data }
}

/// Whether two files are of one log, and `file` is the later.
pub fn is_later(file: &str, other: &str) -> bool {
    fn parts(file: &str) -> Option<(&str, u64)> {
        file.rsplit_once('.').and_then(|(stem, number)| Some((stem, number.parse().ok()?)))
    }
    parts(file).zip(parts(other)).is_some_and(|(file, other)| file.0 == other.0 && file.1 > other.1)
}

impl Witness {
    /// A witness of the log's current end.
    pub async fn of_end(server: &Server) -> Result<Self, Fault> {
        let identity = server.value(identity_query(server.flavor().await?)).await?;
        let [file, offset] = server.log_status().await?.pop().unwrap_or_default();
        let events = Span::at(offset.parse().unwrap_or(FIRST_OFFSET));
        let mut witness = Self { server: identity, file, events, ..Self::default() };
        (witness.created, _) = witness.read_again(server).await?;
        Ok(witness)
    }

    /// The witness in a position. A position from `head`, or from an earlier release, has none.
    pub fn of_position(position: &LogPosition) -> Result<Option<Self>, LiveError> {
        let Some((_, text)) = position.0.split_once(BEFORE_WITNESS) else { return Ok(None) };
        let parse = || {
            let [FORMAT, server, created, from, to, hash, commit, file] =
                text.splitn(8, ' ').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let hash = u64::from_str_radix(hash, 16).ok()?;
            Some(Self {
                server: server.to_owned(),
                file: file.to_owned(),
                created: created.parse().ok()?,
                events: Span { from: from.parse().ok()?, to: to.parse().ok()?, hash },
                commit: if commit == "-" { None } else { Some(Commit::parse(commit)?) },
            })
        };
        parse().map(Some).ok_or_else(|| {
            LiveError::Failed(format!(
                "this release cannot read the position `{}`. Use the release that wrote it",
                position.0
            ))
        })
    }

    /// The position after `gtids`, with this witness.
    pub fn position(&self, gtids: &LogPosition) -> LogPosition {
        let Self { server, file, created, events: Span { from, to, hash }, commit } = self;
        let mut text = String::with_capacity(gtids.0.len() + server.len() + file.len() + 128);
        text.extend([&gtids.0, BEFORE_WITNESS, FORMAT, " ", server]);
        for number in [created, from, to] {
            push_number(&mut text, " ", (*number).into());
        }
        text.push(' ');
        // The hash has no leading zeros.
        push_hex(&mut text, &hash.to_be_bytes(), (hash | 1).leading_zeros() as usize / 4);
        text.push(' ');
        match commit {
            Some(Commit { uuid, tag, number, micros }) => {
                push_hex(&mut text, uuid, 0);
                text.extend([":", tag]);
                push_number(&mut text, ":", *number);
                push_number(&mut text, ":", *micros);
            }
            None => text.push('-'),
        }
        text.extend([" ", file]);
        LogPosition(text)
    }

    pub fn is_of(&self, identity: &str) -> bool {
        self.server == identity
    }

    /// Whether the server was started after it had created the file.
    pub async fn predates_start(&self, server: &Server) -> Result<bool, Fault> {
        // Asked in this order, the start may come out a second early, but never late.
        let now = server.value("SELECT UNIX_TIMESTAMP()").await?;
        let status = server.table("SHOW GLOBAL STATUS LIKE 'Uptime'").await?;
        let [_, uptime] = status.into_iter().next().unwrap_or_default();
        let times = now.parse::<i64>().ok().zip(uptime.parse::<i64>().ok());
        Ok(times.is_none_or(|(now, uptime)| now - uptime > self.created.into()))
    }

    /// Fails unless the log of the server with that `identity` is the one that gave `read`.
    pub async fn prove(&self, server: &Server, identity: &str, read: &Gtids) -> Result<(), Fault> {
        let is_proven = match self.is_of(identity) {
            true => self.has_file(server, read).await?,
            false => self.has_commit(server, read).await?,
        };
        if is_proven {
            return Ok(());
        }
        Err(LiveError::LogLost(format!(
            "the log of {} is not the one that the job read up to `{read}`, in its file {}: the \
             server was restored from a backup, or its log was reset",
            server.url, self.file
        ))
        .into())
    }

    async fn has_file(&self, server: &Server, read: &Gtids) -> Result<bool, Fault> {
        match self.read_again(server).await {
            Ok(found) if found == (self.created, self.events) => return Ok(true),
            Err(fault) if !is_log_lost(&fault) => return Err(fault),
            _ => {}
        }
        let files = server.table("SHOW BINARY LOGS").await?;
        if let Some([_, size]) = files.iter().find(|[file, _]| *file == self.file) {
            // An event's offset has only 32 bits.
            return Ok(size.parse::<u64>().is_ok_and(|size| size > u32::MAX.into()));
        }
        // If the file was purged, then so were all the transactions that came before its end.
        let Some([oldest, _]) = files.first().filter(|[oldest, _]| is_later(oldest, &self.file))
        else {
            return Ok(false);
        };
        let purged = match server.flavor().await? {
            Flavor::MySql => "SELECT @@GLOBAL.gtid_purged".to_owned(),
            Flavor::MariaDb => {
                format!("SELECT BINLOG_GTID_POS(X'{}', {FIRST_OFFSET})", hex::encode(oldest))
            }
        };
        Ok(Gtids::parse(&server.value(&purged).await?)?.includes(read))
    }

    /// When the file of that name was created, and what it holds at those offsets.
    async fn read_again(&self, server: &Server) -> Result<(u32, Span), Fault> {
        let start = Start::Offset(&self.file, self.events.from);
        let mut stream = Stream::open(server, server.connect().await?, start).await?;
        let (mut created, mut events) = (None, Span::at(self.events.from));
        // The offsets of another file may be in the middle of an event.
        let is_same = |created| self.created == created;
        while created.is_none_or(|it| is_same(it) && events.to < self.events.to) {
            let sent = stream.next().await?;
            match sent.kind {
                code::FORMAT if created.is_none() => created = Some(sent.seconds),
                kind if kind == code::FORMAT || code::HEARTBEATS.contains(&kind) => break,
                _ if is_placed(&sent) => events.add(&sent),
                _ => {}
            }
        }
        Ok((created.unwrap_or_default(), events))
    }

    async fn has_commit(&self, server: &Server, read: &Gtids) -> Result<bool, Fault> {
        // MySQL 5.7 logs no such time.
        let Some(commit) = self.commit.as_ref().filter(|it| it.micros != 0) else {
            return Ok(true);
        };
        let before = read.except(&uuid_text(&commit.uuid), &commit.tag, commit.number);
        let mut stream =
            Stream::open(server, server.connect().await?, Start::After(&before)).await?;
        let mut last_offset = None;
        let found = loop {
            let sent = match stream.next().await {
                // The transaction was purged from the log, so nothing can disprove it.
                Err(fault) if is_log_lost(&fault) => return Ok(true),
                sent => sent?,
            };
            let is_it = |it: &Commit| {
                (it.uuid, &it.tag, it.number) == (commit.uuid, &commit.tag, commit.number)
            };
            let found = Commit::of(&sent).filter(is_it);
            // The server also sends heartbeats while it skips earlier transactions. Only two at the
            // same offset mean that the log has ended.
            let (kind, offset) = (sent.kind, sent.end);
            let is_at_end =
                code::HEARTBEATS.contains(&kind) && last_offset.replace(offset) == Some(offset);
            if found.is_some() || is_at_end {
                break found;
            }
        };
        Ok(found.is_none_or(|found| found == *commit))
    }
}

/// Appends up to 16 bytes in hex, without the first `skipped` digits.
#[inline]
fn push_hex(text: &mut String, bytes: &[u8], skipped: usize) {
    let mut digits = [[0; 2]; 16];
    for (pair, byte) in digits.iter_mut().zip(bytes) {
        *pair = [byte >> 4, byte & 15].map(|half| b"0123456789abcdef"[usize::from(half)]);
    }
    text.push_str(str::from_utf8(&digits.as_flattened()[skipped..2 * bytes.len()]).unwrap_or(""));
}

pub fn identity_query(flavor: Flavor) -> &'static str {
    match flavor {
        Flavor::MySql => "SELECT @@server_uuid",
        Flavor::MariaDb => "SELECT @@server_id",
    }
}
