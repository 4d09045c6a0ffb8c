//! Queries that read a whole table to learn what the log does not tell, and how often they run.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::error::{PostgresError, UNDEFINED};
use super::{Postgres, large_objects, sql};
use crate::db::driver::Table;

/// A scan runs no more often than this,
const SHORTEST_REST: Duration = Duration::from_secs(5);
/// and rests this many times as long as it took.
const RESTS_PER_SCAN: u32 = 50;

/// The last result of each query, and when it goes stale.
pub type Scans = HashMap<String, (String, Instant)>;

impl Postgres {
    /// The query's values as one text, which may be a little old.
    pub(super) async fn scan(&self, query: String) -> Result<String, PostgresError> {
        let mut scans = self.scans.lock().await;
        if let Some((result, _)) = scans.get(&query).filter(|(_, due)| *due > Instant::now()) {
            return Ok(result.clone());
        }
        let started = Instant::now();
        let result = match self.control.value(&query).await {
            Err(error) if error.has_code(&UNDEFINED) => return Err(PostgresError::Altered),
            result => result?,
        };
        if !self.settings.bystander {
            let rest = SHORTEST_REST.max(started.elapsed() * RESTS_PER_SCAN);
            scans.insert(query, (result.clone(), Instant::now() + rest));
        }
        Ok(result)
    }

    pub(super) async fn has_stale_scan(&self) -> bool {
        self.scans.lock().await.values().any(|(_, due)| *due <= Instant::now())
    }

    /// Forgets the queries that a reading of the catalog, begun at this time, had no use for.
    pub(super) async fn forget_scans(&self, begun: Instant) {
        self.scans.lock().await.retain(|_, (_, due)| *due > begun);
    }

    /// Changes with any row of the table, and with any large object that it refers to.
    pub(super) async fn digest(
        &self,
        table: &Table,
        is_foreign: bool,
    ) -> Result<String, PostgresError> {
        // Every insert and update stamps its row with a new `xmin`, which vacuum leaves alone. The
        // rows of a foreign partition have none.
        let stamp = if is_foreign { "ROW(t.*)" } else { "t.xmin" };
        let mut sums = vec!["count(*)".to_owned(), format!("sum(hashtext({stamp}::text))")];
        for column in table.columns.iter().filter(|column| large_objects::is_adopted(column)) {
            let (number, bytes) = (sql::name(&column.name), large_objects::expression(column));
            sums.push(format!("sum(hashtextextended(t.{number}::text || {bytes}, 0))"));
        }
        self.scan(format!("SELECT {} FROM {} t", sql::list(sums), table.sql_name)).await
    }
}
