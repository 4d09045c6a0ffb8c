//! What the log does not tell: changes of the catalog, and when a commit becomes visible.

use std::time::{Duration, Instant};

use super::Postgres;
use super::error::PostgresError;
use super::revision::is_same;
use crate::db::driver::Catalog;
use crate::retry::Backoff;

const SHORTEST_REST: Duration = Duration::from_millis(500);
/// The watch rests this many times as long as its last look took.
const RESTS_PER_LOOK: u32 = 20;
/// A scan that finds a change has the log opened anew, and the server may take long to find its
/// place again. So the log first flows for this many times as long as that took.
const RESTS_PER_OPENING: u32 = 4;

/// Any DDL on a lasting table, view, sequence or domain writes a row in one of these catalogs. The
/// snapshot tells which transactions the digest has seen.
const CATALOG_DIGEST: &str = "SELECT pg_current_snapshot(),
    concat(count(*), ' ', sum(hashtext(written::text))) FROM (
    SELECT c.xmin FROM pg_class c WHERE relpersistence <> 't'
    UNION ALL SELECT a.xmin FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid
        WHERE relkind NOT IN ('i', 'I', 'S', 't') AND relpersistence <> 't' AND attnum > 0 AND c.oid >= 16384
    UNION ALL SELECT p.written FROM (
        SELECT xmin, indrelid FROM pg_index UNION ALL SELECT xmin, adrelid FROM pg_attrdef
        UNION ALL SELECT xmin, ev_class FROM pg_rewrite
        UNION ALL SELECT xmin, seqrelid FROM pg_sequence
    ) p(written, owner) JOIN pg_class c ON c.oid = p.owner WHERE relpersistence <> 't'
    UNION ALL SELECT xmin FROM pg_constraint WHERE NOT pg_is_other_temp_schema(connamespace)
    UNION ALL SELECT xmin FROM pg_type
        WHERE typtype = 'd' AND NOT pg_is_other_temp_schema(typnamespace)
    UNION ALL SELECT xmin FROM pg_inherits UNION ALL SELECT xmin FROM pg_enum
    UNION ALL SELECT xmin FROM pg_namespace
    UNION ALL SELECT xmin FROM pg_depend WHERE classid = to_regclass('pg_publication_namespace')
    UNION ALL SELECT xmin FROM pg_publication UNION ALL SELECT xmin FROM pg_publication_rel
) catalogs(written)";

pub struct CatalogWatch<'a> {
    source: &'a Postgres,
    catalog: &'a Catalog,
    opened: Instant,
    /// From when on tables are scanned; `None` until the log flows.
    scans_from: Option<Instant>,
    digest: String,
    /// The transactions whose DDL is known to be in `catalog`.
    seen: Visibility,
    /// How long to rest after a look.
    rest: Duration,
    due: Instant,
    /// When a look for one transaction may come.
    rested: Instant,
}

/// The last snapshot that was read. A commit is logged a moment before others can see it, and for
/// as long as it waits for a synchronous standby.
#[derive(Default)]
pub struct Visibility {
    /// The first transaction ID that had not ended.
    next: Option<u32>,
    running: Vec<u32>,
}

impl<'a> CatalogWatch<'a> {
    pub fn new(source: &'a Postgres, catalog: &'a Catalog) -> Self {
        let now = Instant::now();
        Self {
            source,
            catalog,
            opened: now,
            scans_from: None,
            digest: String::new(),
            seen: Visibility::default(),
            rest: SHORTEST_REST,
            due: now,
            rested: now,
        }
    }

    /// Notes that the server has come to the position that the log was opened at.
    pub fn note_flow(&mut self) {
        let opened = self.opened;
        self.scans_from
            .get_or_insert_with(|| Instant::now() + opened.elapsed() * RESTS_PER_OPENING);
    }

    /// Whether the catalog is no longer the one that the log was opened with, if it is time to look.
    pub async fn finds_change(&mut self) -> Result<bool, PostgresError> {
        let now = Instant::now();
        if now < self.due {
            return Ok(false);
        }
        let may_scan = self.scans_from.is_some_and(|from| from <= now);
        let is_changed = self.look(may_scan && self.source.has_stale_scan().await).await?;
        // Only here, or frequent looks for DDL would put the scans off for ever.
        self.due = now + self.rest;
        Ok(is_changed)
    }

    /// Like [`CatalogWatch::finds_change`], but it looks at once, and only for DDL.
    pub async fn finds_ddl(&mut self) -> Result<bool, PostgresError> {
        self.look(false).await
    }

    /// Like [`CatalogWatch::finds_ddl`], for DDL up to the end of a transaction that is visible. It
    /// does not look if an earlier look has seen that transaction.
    pub async fn finds_ddl_through(&mut self, xid: u32) -> Result<bool, PostgresError> {
        if self.seen.shows(xid) { Ok(false) } else { self.finds_ddl().await }
    }

    /// The same, for a caller that asks at each transaction. It rests between two looks, so that
    /// they take at most a fifth of a connection's time.
    pub async fn finds_ddl_paced(&mut self, xid: u32) -> Result<bool, PostgresError> {
        if !self.seen.shows(xid) {
            tokio::time::sleep_until(self.rested.into()).await;
        }
        self.finds_ddl_through(xid).await
    }

    async fn look(&mut self, must_scan: bool) -> Result<bool, PostgresError> {
        if self.source.settings.bystander {
            return Ok(false);
        }
        let started = Instant::now();
        let rows = self.source.control.query(CATALOG_DIGEST).await?;
        let mut values = rows.into_iter().flatten().flatten();
        let (snapshot, digest) =
            (values.next().unwrap_or_default(), values.next().unwrap_or_default());
        self.rest = SHORTEST_REST.max(started.elapsed() * RESTS_PER_LOOK);
        self.rested = Instant::now() + 4 * started.elapsed();
        if digest != self.digest || must_scan {
            if self.source.noting_locks(self.differs()).await? {
                return Ok(true);
            }
            self.source.publish(&self.catalog.tables).await?;
        }
        (self.digest, self.seen) = (digest, Visibility::parse(&snapshot));
        Ok(false)
    }

    async fn differs(&self) -> Result<bool, PostgresError> {
        let (tables, known) = (self.source.read_tables().await?, self.catalog);
        if tables.len() != known.tables.len()
            || tables.iter().zip(&known.tables).any(|(now, then)| !is_same(now, then))
        {
            return Ok(true);
        }
        let (views, sequences) = self.source.read_relations().await?;
        Ok(views != known.views || sequences != known.sequences)
    }
}

impl Visibility {
    /// Returns once reads of the source show this committed transaction.
    pub async fn wait_for(&mut self, source: &Postgres, xid: u32) -> Result<(), PostgresError> {
        let mut backoff = Backoff::between(Duration::from_millis(1), super::POLL);
        while !self.shows(xid) {
            *self = Self::parse(&source.control.value("SELECT pg_current_snapshot()").await?);
            if !self.shows(xid) {
                backoff.sleep().await;
            }
        }
        Ok(())
    }

    /// Reads `xmin:xmax:running,…`. The log has only the low 32 bits of each ID.
    pub fn parse(snapshot: &str) -> Self {
        let ids = snapshot.split([':', ',']).skip(1).filter_map(|id| id.parse::<u64>().ok());
        let mut ids = ids.map(|id| id as u32);
        Self { next: ids.next(), running: ids.collect() }
    }

    pub fn shows(&self, xid: u32) -> bool {
        self.next.is_some_and(|next| (xid.wrapping_sub(next) as i32) < 0)
            && !self.running.contains(&xid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visibility_holds_across_the_wrap_of_transaction_ids() {
        let snapshot = Visibility::parse("4294967290:4294967301:4294967290,4294967299");
        let shown = [4_294_967_289, 4_294_967_290, 3, 4, 5].map(|xid| snapshot.shows(xid));
        assert_eq!(shown, [true, false, false, true, false]);
    }
}
