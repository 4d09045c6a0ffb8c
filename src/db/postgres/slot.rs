//! The replication slot, which makes the server keep its log for the job.

use std::time::Duration;

use indicatif::HumanBytes;
use serde::Deserialize;
use tokio::time::Instant;

use super::continuity::{Identity, STARTED};
use super::error::PostgresError;
use super::position::{self, Origin, Position};
use super::{POLL, Postgres, sql};
use crate::db::driver::{LogPosition, Service};
use crate::model::lsn_text;

/// `status` warns of a slot that holds back this much log.
const MUCH_LOG: u64 = 10 << 30;
/// How long a reader that has just left may still hold the slot.
const LINGER: Duration = Duration::from_secs(5);
pub const IN_USE: &str = "55006";

#[derive(Deserialize)]
pub struct Slot {
    /// Whether the slot belongs to this database and uses `pgoutput`.
    pub fits: bool,
    pub lost: bool,
    confirmed: Option<LogPosition>,
    /// Bytes of log that it holds back.
    held: Option<i64>,
    /// Bytes that may still be written before it is lost.
    spare: Option<i64>,
}

impl Slot {
    pub fn confirmed(&self) -> u64 {
        self.confirmed.as_ref().and_then(|at| position::lsn(at).ok()).unwrap_or(0)
    }
}

impl Postgres {
    /// An expression of the log that is `on_primary` there, and what a standby has replayed.
    /// Aurora refuses a standby's functions, and only its writer decodes.
    async fn by_role(&self, on_primary: &str) -> Result<String, PostgresError> {
        Ok(match self.control.service().await? {
            Some(Service::Aurora) => on_primary.to_owned(),
            _ => format!(
                "CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE {on_primary} END"
            ),
        })
    }

    /// The expression for the end of the log that a primary has written, or a standby has replayed.
    async fn log_end(&self) -> Result<String, PostgresError> {
        self.by_role("pg_current_wal_flush_lsn()").await
    }

    pub(super) async fn find_slot(&self) -> Result<Option<Slot>, PostgresError> {
        let end = self.log_end().await?;
        let query = format!(
            "SELECT (plugin = 'pgoutput' AND database = current_database()) IS TRUE AS fits,
                (wal_status = 'lost' OR (to_json(s)->>'conflicting')::bool
                    OR to_json(s)->>'invalidation_reason' IS NOT NULL) IS TRUE AS lost,
                confirmed_flush_lsn AS confirmed,
                ({end} - restart_lsn)::int8 AS held, safe_wal_size AS spare
             FROM pg_replication_slots s WHERE slot_name = {}",
            sql::literal(&self.slot.name)
        );
        Ok(self.control.select(&query).await?.pop())
    }

    pub(super) fn create_slot_statement(&self) -> String {
        let name = sql::literal(&self.slot.name);
        format!("SELECT lsn FROM pg_create_logical_replication_slot({name}, 'pgoutput')")
    }

    /// Gives a position that the slot keeps the log from, and before which all commits are visible.
    pub(super) async fn start_slot(&self) -> Result<LogPosition, PostgresError> {
        let mut connection = self.replication_connection().await?;
        let origin = Identity::read(&mut connection).await?.origin;
        drop(connection);
        let lsn = position::lsn(&self.prepare_slot().await?)?;
        let origin = Origin { floor: if self.slot.is_own { lsn } else { 0 }, ..origin };
        Ok(Position { origin: Some(origin), ..Position::bare(lsn) }.spell())
    }

    /// Gives the position to start from. The job's own slot is always dropped and created, so that
    /// one restored from a backup is never taken for it.
    async fn prepare_slot(&self) -> Result<LogPosition, PostgresError> {
        let slot = self.find_slot().await?;
        let name = &self.slot.name;
        match slot {
            Some(Slot { fits: true, lost: false, confirmed: Some(_), .. }) if !self.slot.is_own => {
                let position = self.log_head().await?;
                self.outlast_open_transactions().await?;
                return Ok(position);
            }
            Some(Slot { fits: false, .. }) => {
                let cause = format!("slot {name} is for another database or plugin");
                let remedy = "Name another as `slot` in [source]".into();
                return Err(PostgresError::Unfit { cause, remedy });
            }
            _ if !self.slot.is_own => {
                let cause = format!("slot {name} is missing or lost");
                let remedy =
                    format!("Drop it if it is there, and run: {}", self.create_slot_statement());
                return Err(PostgresError::Unfit { cause, remedy });
            }
            Some(_) => self.drop_slot().await?,
            None => {}
        }
        tracing::info!("creating slot {name}, which waits for transactions that are open now");
        self.control.value(&self.create_slot_statement()).await.map(LogPosition)
    }

    pub(super) async fn drop_slot(&self) -> Result<(), PostgresError> {
        self.on_free_slot("pg_drop_replication_slot(slot_name)", "true").await
    }

    /// Confirms a position while nobody reads the slot, if the server is known to have its log.
    pub(super) async fn advance_slot(&self, to: &LogPosition) -> Result<(), PostgresError> {
        let Position { lsn, origin: Some(Origin { started, .. }), .. } = Position::parse(to)?
        else {
            return Ok(());
        };
        let (to, end) = (sql::literal(&lsn_text(lsn)), self.log_end().await?);
        let behind = format!(
            "confirmed_flush_lsn < {to} AND {to} <= {end} AND wal_status <> 'lost' \
             AND {STARTED} = {started}"
        );
        self.on_free_slot(&format!("pg_replication_slot_advance(slot_name, {to})"), &behind).await
    }

    /// How far the slot has confirmed. It fails if the slot cannot give the log from `position`.
    pub(super) async fn slot_before(&self, position: &Position) -> Result<u64, PostgresError> {
        let floor = position.origin.map_or(0, |origin| origin.floor);
        let cause = match self.find_slot().await? {
            None | Some(Slot { fits: false, .. }) => "is gone".to_owned(),
            Some(Slot { lost: true, .. }) => "has lost log that the job still needs".to_owned(),
            Some(slot) if slot.confirmed() > position.lsn && !self.settings.bystander => format!(
                "was made anew or moved by another reader, and is at {}, past the job's {}",
                lsn_text(slot.confirmed()),
                lsn_text(position.lsn)
            ),
            Some(slot) if slot.confirmed() < floor => {
                "is older than the one that the job made, as after a restored backup".to_owned()
            }
            Some(slot) => return Ok(slot.confirmed()),
        };
        Err(PostgresError::LogLost(format!("replication slot {} {cause}", self.slot.name)))
    }

    /// A position after every commit so far, which the log has reached.
    pub(super) async fn log_head(&self) -> Result<LogPosition, PostgresError> {
        // An asynchronous commit is visible before it is flushed, and only flushed log is sent.
        // Taking a transaction ID adds a commit record, which gets the rest flushed as well.
        let inserted = "(
                SELECT inserted FROM pg_current_wal_insert_lsn() inserted
                WHERE CASE WHEN inserted <= pg_current_wal_flush_lsn() THEN true
                    ELSE pg_current_xact_id() IS NOT NULL END
            )";
        let (inserted, end) = (self.by_role(inserted).await?, self.log_end().await?);
        // Wait until `head` is flushed. A crash would lose an unflushed position, and the job would
        // wait for it forever. A crash also ends this connection, so the wait then fails.
        let mut connection = self.control.lease().await?;
        let head = match connection.value(&format!("SELECT {inserted}")).await {
            // Aurora refuses these functions until logical replication is on.
            Err(error @ PostgresError::Server(_)) => {
                drop(connection);
                return self.refuse_unfit().await.and(Err(error));
            }
            head => head?,
        };
        connection.wait_while(&format!("SELECT WHERE {end} < {}", sql::literal(&head))).await?;
        Ok(LogPosition(head))
    }

    async fn outlast_open_transactions(&self) -> Result<(), PostgresError> {
        let next = "SELECT CASE WHEN pg_is_in_recovery() \
                    THEN pg_snapshot_xmax(pg_current_snapshot()) ELSE pg_current_xact_id() END";
        let next = self.control.value(next).await?;
        let query = format!("SELECT WHERE pg_snapshot_xmin(pg_current_snapshot()) < '{next}'");
        self.control.lease().await?.wait_while(&query).await
    }

    async fn on_free_slot(&self, call: &str, condition: &str) -> Result<(), PostgresError> {
        let query = format!(
            "SELECT {call} FROM pg_replication_slots \
             WHERE slot_name = {} AND database = current_database() AND {condition}",
            sql::literal(&self.slot.name)
        );
        let deadline = Instant::now() + LINGER;
        loop {
            match self.control.query(&query).await {
                Err(error) if error.has_code(&[IN_USE]) && Instant::now() < deadline => {
                    tokio::time::sleep(POLL).await;
                }
                result => return result.map(drop),
            }
        }
    }
}

/// What endangers the slot, or the disk under it.
pub fn warning(name: &str, slot: Option<Slot>) -> Option<String> {
    let bytes = |count: i64| HumanBytes(count.max(0).unsigned_abs());
    match slot {
        None | Some(Slot { lost: true, .. }) => {
            Some(format!("replication slot {name} is lost; run `spanferry recopy PIPELINE --all`"))
        }
        Some(Slot { held: Some(held), spare: Some(spare), .. }) if spare < held => Some(format!(
            "replication slot {name} is lost after {} more of log; keep the job running, or \
                 raise max_slot_wal_keep_size",
            bytes(spare)
        )),
        Some(Slot { held: Some(held), .. }) if bytes(held).0 > MUCH_LOG => Some(format!(
            "replication slot {name} holds {} of log on the source's disk; keep the job \
                 running, and end long transactions",
            bytes(held)
        )),
        Some(_) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_is_warned_of_before_it_is_lost_or_fills_the_disk() {
        let of = |held: i64, spare: Option<i64>| {
            let slot = Slot { fits: true, lost: false, confirmed: None, held: Some(held), spare };
            warning("s", Some(slot)).unwrap_or_default()
        };
        assert_eq!([of(1 << 20, Some(1 << 30)), of(1 << 30, None)], ["", ""]);
        assert!(of(3 << 20, Some(1 << 20)).contains("is lost after 1.00 MiB more"));
        assert!(of(11 << 30, None).contains("holds 11.00 GiB"));
        assert!(warning("s", None).unwrap().contains("recopy"));
    }
}
