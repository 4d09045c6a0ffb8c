//! The replication connection. It answers the server however long the job is held back, and
//! confirms nothing but saved positions.

use std::pin::pin;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::continuity::{Identity, Replay};
use super::error::PostgresError;
use super::position::{Origin, Position};
use super::slot::IN_USE;
use super::wire::{Connection, take_streamed, unknown_in_stream};
use super::{Postgres, sql};
use crate::db::driver::{EventSender, LogPosition};
use crate::model::lsn_text;

/// Each report asks how far the server has read, so this also paces heartbeats.
const REPORT_EVERY: Duration = Duration::from_millis(250);
/// While the job takes no events, a report only keeps the server from timing out. It waits for a
/// quarter of the timeout that the stream was opened under, up to this long.
const LONGEST_REPORT_WAIT: Duration = Duration::from_secs(2);
const TIMEOUT_MILLIS: &str =
    "SELECT (extract(epoch FROM current_setting('wal_sender_timeout')::interval) * 1000)::int8";
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
const NO_FREE_SLOT: &str = "53400";
/// Before its payload, a message of data has two positions and a time.
const DATA_HEADER: usize = 25;

pub enum Received<'a> {
    /// A message of `pgoutput`.
    Data(&'a [u8]),
    /// Every transaction that committed before this LSN has been sent.
    Passed(u64),
}

pub struct Stream {
    pub connection: Connection,
    pub origin: Origin,
    /// Set if it starts before the position, to prove the log.
    pub replay: Option<Replay>,
    report_wait: Duration,
}

impl Stream {
    pub async fn open(source: &Postgres, from: &Position) -> Result<Self, PostgresError> {
        let mut connection = source.replication_connection().await?;
        let identity = Identity::read(&mut connection).await?;
        identity.admit(&mut connection, from).await?;
        // Zero turns it off.
        let millis = connection.value(TIMEOUT_MILLIS).await?.parse().ok().filter(|&it| it > 0);
        let report_wait =
            LONGEST_REPORT_WAIT.min(millis.map_or(Duration::MAX, Duration::from_millis) / 4);
        let confirmed = source.slot_before(from).await?;
        let is_restarted = identity.origin.is_restarted(from);
        let start = if is_restarted { from.since.max(confirmed) } else { from.lsn };
        let mut slot = source.slot.name.clone();
        if source.settings.bystander {
            // A slot has one reader. This copy of it ends with the connection.
            let original = sql::literal(&slot);
            slot = format!("spanferry_bystander_{:016x}", fastrand::u64(..));
            let copy =
                format!("SELECT pg_copy_logical_replication_slot({original}, '{slot}', true)");
            connection.query(&copy).await.map_err(|error| {
                match error.has_code(&[NO_FREE_SLOT]) {
                    true => PostgresError::Unfit {
                        cause: format!("{error}, and this command needs one beside the job's"),
                        remedy: "Drop a slot that is not in use, or raise `max_replication_slots`"
                            .into(),
                    },
                    false => error,
                }
            })?;
        }
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {} (proto_version '1', publication_names {}{})",
            sql::name(&slot),
            lsn_text(start),
            sql::literal(&sql::name(&source.publication.name)),
            if source.settings.marks_reversed { ", messages 'true'" } else { "" },
        );
        connection.start_stream(&command).await.map_err(|error| {
            match error.has_code(&[IN_USE]) {
                true => PostgresError::SlotHeld(error.to_string()),
                false => error,
            }
        })?;
        // Only now can no other reader move the slot.
        let confirmed = source.slot_before(from).await?;
        Ok(Self {
            connection,
            origin: Origin { floor: from.origin.map_or(0, |it| it.floor), ..identity.origin },
            replay: Replay::of(*from, confirmed).filter(|_| is_restarted),
            report_wait,
        })
    }

    /// Passes on what arrives, for [`Received::take`], until nobody listens. Reports are spaced out
    /// while `events` has some that are not taken.
    pub async fn pump(
        mut self,
        to: mpsc::Sender<Bytes>,
        mut saved: watch::Receiver<LogPosition>,
        events: EventSender,
    ) -> Result<(), PostgresError> {
        let wait = self.report_wait;
        let report_due = async |soonest: Instant| {
            _ = timeout(wait, events.drained()).await;
            sleep_until(soonest).await;
        };
        let mut due = pin!(report_due(Instant::now()));
        let (mut batch, mut heard) = (Bytes::new(), Instant::now());
        loop {
            tokio::select! {
                room = to.reserve(), if !batch.is_empty() => {
                    let Ok(room) = room else { return Ok(()) };
                    room.send(std::mem::take(&mut batch));
                    heard = Instant::now();
                    continue;
                }
                messages = self.connection.receive_streamed(), if batch.is_empty() => {
                    batch = messages?;
                    continue;
                }
                Ok(()) = saved.changed() => {}
                () = &mut due => due.set(report_due(Instant::now() + REPORT_EVERY)),
            }
            if batch.is_empty() && heard.elapsed() > LONGEST_SILENCE {
                return Err(PostgresError::Silent(LONGEST_SILENCE));
            }
            // A position from before the server's restart is not confirmed until `Replay` has
            // checked it, since confirming would let the server discard the log that the check
            // reads.
            let position = Position::parse(&saved.borrow_and_update()).unwrap_or_default();
            let is_proven = position.origin.is_some_and(|it| it.started == self.origin.started);
            let confirmed = if is_proven { position.lsn } else { 0 };
            self.report(confirmed, batch.is_empty()).await?;
        }
    }

    async fn report(&mut self, confirmed: u64, wants_reply: bool) -> Result<(), PostgresError> {
        let mut report = vec![b'r'];
        let (written, flushed, applied, clock) = (confirmed, confirmed, confirmed, 0);
        [written, flushed, applied, clock].into_iter().for_each(|field| report.put_u64(field));
        report.push(wants_reply.into());
        self.connection.send_to_stream(&report).await
    }
}

impl<'a> Received<'a> {
    /// Takes the next message off the front of a batch.
    #[inline]
    pub fn take(batch: &mut &'a [u8]) -> Result<Option<Self>, PostgresError> {
        Ok(Some(match take_streamed(batch) {
            None => return Ok(None),
            Some(body @ [b'w', ..]) if body.len() > DATA_HEADER => Self::Data(&body[DATA_HEADER..]),
            Some([b'k', rest @ ..]) => Self::Passed((&rest[..]).try_get_u64()?),
            Some(_) => return Err(unknown_in_stream()),
        }))
    }
}
