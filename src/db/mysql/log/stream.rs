//! A connection on which the server sends its log.

use std::time::Duration;

use mysql_common::binlog::events::BinlogEventFooter;
use mysql_common::packets::binlog_request::BinlogRequest;
use mysql_common::packets::{ComRegisterSlave, Sid};

use super::code;
use super::payload::Payload;
use super::sent::Sent;
use crate::db::driver::LiveError;
use crate::db::mysql::error::WireError;
use crate::db::mysql::gtid::Gtids;
use crate::db::mysql::server::{Conn, Flavor, Next, Server, serialized};
use crate::model::Fault;

/// An idle server is asked for a heartbeat each second, so a longer silence is a lost connection.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

pub enum Start<'a> {
    After(&'a Gtids),
    /// In the file of that name.
    Offset(&'a str, u32),
}

pub struct Stream<'a> {
    server: &'a Server,
    conn: Conn,
    /// What the last format description said.
    has_checksums: bool,
    /// The rest of a compressed transaction.
    payload: Option<Payload>,
}

impl<'a> Stream<'a> {
    pub async fn open(server: &'a Server, mut conn: Conn, start: Start<'_>) -> Result<Self, Fault> {
        let mut setup = "SET @master_heartbeat_period = 1000000000, \
            @source_heartbeat_period = 1000000000, @mariadb_slave_capability = 4, \
            @master_binlog_checksum = 'ALL'"
            .to_owned();
        // The server drops an earlier reader of the same id, so each takes a new one.
        let id = fastrand::u32(1 << 30..u32::MAX);
        let mut request = BinlogRequest::new(id);
        match (start, server.flavor().await?) {
            (Start::Offset(file, offset), _) => {
                request = request.with_filename(file.as_bytes()).with_pos(offset);
            }
            (Start::After(gtids), Flavor::MariaDb) => {
                setup += &format!(", @slave_connect_state = '{gtids}'");
            }
            (Start::After(gtids), Flavor::MySql) => {
                let position = gtids.to_string();
                let sets = position.split_terminator(',').map(str::parse);
                let sets = sets.collect::<Result<Vec<Sid<'_>>, _>>().map_err(|error| {
                    LiveError::Failed(format!("bad position `{position}`: {error}"))
                })?;
                request = request.with_use_gtid(true).with_sids(sets);
            }
        }
        let (register, dump) =
            (serialized(&ComRegisterSlave::new(id)), serialized(&request.as_cmd()));
        let asking = async {
            conn.run(&setup).await?;
            conn.command(&register).await?;
            conn.send(&dump).await
        };
        asking.await.map_err(|error| server.fault(error))?;
        Ok(Self { server, conn, has_checksums: false, payload: None })
    }

    pub async fn next(&mut self) -> Result<Sent<'_>, Fault> {
        let Self { server, conn, has_checksums, payload } = self;
        let packed = |error| -> Fault {
            let cause = "has a compressed transaction that cannot be unpacked";
            LiveError::LogLost(format!("the log of {} {cause}: {error}", server.url)).into()
        };
        if let Some(rest) = payload
            && rest.is_over().map_err(packed)?
        {
            *payload = None;
        }
        let payload = match payload {
            Some(rest) => {
                // No socket is waited for meanwhile, which would let other tasks run.
                tokio::task::consume_budget().await;
                return rest.next().map_err(packed);
            }
            none => none,
        };
        let silent =
            || LiveError::Unavailable(format!("{} has stopped sending its log", server.url));
        loop {
            match conn.advance().map_err(|error| server.fault(error))? {
                Next::Item => break,
                Next::Unknown => {
                    let received = tokio::time::timeout(LONGEST_SILENCE, conn.receive()).await;
                    received.map_err(|_| silent())?.map_err(|error| server.fault(error))?;
                }
                Next::End => return Err(silent().into()),
            }
        }
        let sent = event(conn.item(), has_checksums);
        let sent = sent.ok_or_else(|| server.fault(WireError::Garbled))?;
        if sent.kind == code::PAYLOAD {
            *payload = Some(Payload::open(sent.data).map_err(packed)?);
        }
        Ok(sent)
    }
}

/// The event of a packet. A format description says whether the later ones have checksums.
#[inline]
pub fn event<'a>(packet: &'a [u8], has_checksums: &mut bool) -> Option<Sent<'a>> {
    let whole = Sent::read(packet.strip_prefix(&[0])?)?;
    if whole.kind == code::FORMAT {
        let algorithm = BinlogEventFooter::read(whole.data).ok()?.get_checksum_alg().ok()?;
        *has_checksums = algorithm.is_some_and(|it| it as u8 != 0);
    }
    if *has_checksums { whole.without_checksum() } else { Some(whole) }
}
