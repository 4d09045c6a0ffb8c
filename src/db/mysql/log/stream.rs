//! A connection on which the server sends its log.

use std::time::Duration;

use futures::{FutureExt, StreamExt};
use mysql_async::binlog::events::Event as Sent;
use mysql_async::{BinlogStream, BinlogStreamRequest, Conn};

use super::code;
use super::payload::Payload;
use crate::db::driver::LiveError;
use crate::db::mysql::gtid::Gtids;
use crate::db::mysql::server::{Flavor, Server};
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
    events: BinlogStream,
    /// The rest of a compressed transaction.
    payload: Option<Payload>,
}

impl<'a> Stream<'a> {
    pub async fn open(server: &'a Server, mut conn: Conn, start: Start<'_>) -> Result<Self, Fault> {
        let mut setup = "SET @master_heartbeat_period = 1000000000, \
            @source_heartbeat_period = 1000000000, @mariadb_slave_capability = 4"
            .to_owned();
        // The server drops an earlier reader of the same id, so each takes a new one.
        let mut request = BinlogStreamRequest::new(fastrand::u32(1 << 30..u32::MAX));
        match (start, server.flavor().await?) {
            (Start::Offset(file, offset), _) => {
                request = request.with_filename(file.as_bytes()).with_pos(offset.into());
            }
            (Start::After(gtids), Flavor::MariaDb) => {
                setup += &format!(", @slave_connect_state = '{gtids}'");
            }
            (Start::After(gtids), Flavor::MySql) => {
                let position = gtids.to_string();
                let sets = position.split_terminator(',').map(str::parse);
                let sets = sets.collect::<Result<Vec<_>, _>>().map_err(|error| {
                    LiveError::Failed(format!("bad position `{position}`: {error}"))
                })?;
                request = request.with_gtid().with_gtid_set(sets);
            }
        }
        server.query_on(&mut conn, &setup).await?;
        let events = conn.get_binlog_stream(request).await.map_err(|error| server.fault(error))?;
        Ok(Self { server, events, payload: None })
    }

    pub async fn next(&mut self) -> Result<Sent, Fault> {
        let Self { server, events, payload } = self;
        let garbled = |error| {
            let cause = "has a compressed transaction that cannot be unpacked";
            LiveError::LogLost(format!("the log of {} {cause}: {error}", server.url))
        };
        if let Some(rest) = payload {
            // No socket is waited for meanwhile, which would let other tasks run.
            tokio::task::consume_budget().await;
            match rest.next().map_err(garbled)? {
                Some(sent) => return Ok(sent),
                None => *payload = None,
            }
        }
        // Most events have arrived already, and need no timer.
        let sent = match events.next().now_or_never() {
            Some(sent) => sent,
            None => tokio::time::timeout(LONGEST_SILENCE, events.next()).await.ok().flatten(),
        };
        let silent =
            || LiveError::Unavailable(format!("{} has stopped sending its log", server.url));
        let sent = sent.ok_or_else(silent)?.map_err(|error| server.fault(error))?;
        if sent.header().event_type_raw() == code::PACKED {
            *payload = Some(Payload::open(&sent).map_err(garbled)?);
        }
        Ok(sent)
    }

    pub async fn close(self) {
        // All that was wanted has been read.
        let _ = self.events.close().await;
    }
}
