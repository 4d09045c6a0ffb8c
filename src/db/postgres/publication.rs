//! The publication, which says whose rows the log carries.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;

use super::error::PostgresError;
use super::revision::Revision;
use super::{Postgres, sql};
use crate::db::driver::Table;
use crate::model::Finding;

/// From this release on, a table with a generated column and full identity cannot be updated
/// unless that column is published.
const PUBLISHES_GENERATED: u32 = 180_000;

#[derive(Deserialize)]
struct Found {
    all_actions: bool,
    via_root: bool,
    /// The tables that it publishes, by OID.
    members: BTreeSet<u32>,
    /// Those of them that it names one by one.
    listed: BTreeSet<u32>,
    /// Those of which it publishes only some rows or columns.
    narrowed: BTreeSet<u32>,
    /// Those of which it publishes only a partition, as when a table has become one.
    partial: BTreeSet<u32>,
}

/// What stands between the publication and the tables.
#[derive(Default)]
pub struct Gap {
    /// What `run` would do to a publication of the job's own.
    pub statements: Vec<String>,
    /// The tables that those statements add, by OID.
    pub added: Vec<u32>,
    pub problems: Vec<Finding>,
}

impl Postgres {
    pub(super) async fn publication_gap(
        &self,
        tables: &[Arc<Table>],
    ) -> Result<Gap, PostgresError> {
        let (name, found) = (sql::name(&self.publication.name), self.find_publication().await?);
        let place = format!("publication {}", self.publication.name);
        let (mut gap, mut wanted) = (Gap::default(), Vec::new());
        for table in tables {
            let revision = Revision::of(table);
            let among = |set: fn(&Found) -> &BTreeSet<u32>| {
                found.as_ref().is_some_and(|found| set(found).contains(&revision.oid))
            };
            let drop = format!("ALTER PUBLICATION {name} DROP TABLE {}", table.sql_name);
            match &revision.watched {
                Some(watched) if watched.lacks_identity && among(|found| &found.members) => {
                    if self.publication.is_own && among(|found| &found.listed) {
                        gap.statements.push(drop);
                    } else {
                        let cause = format!(
                            "it publishes {}, which has no replica identity, so the server refuses \
                             the application's updates and deletes there",
                            table.name
                        );
                        let remedy = format!("{}; or: {drop}", watched.remedy);
                        gap.problems.push(Finding::problem(&place, cause, remedy));
                    }
                }
                Some(_) => {}
                None if among(|found| &found.narrowed) => gap.problems.push(Finding::problem(
                    &place,
                    format!("it publishes only some rows or columns of {}", table.name),
                    format!("{drop}; ALTER PUBLICATION {name} ADD TABLE {}", table.sql_name),
                )),
                None if among(|found| &found.members) && !among(|found| &found.partial) => {}
                None => {
                    wanted.push(table.sql_name.clone());
                    gap.added.push(revision.oid);
                }
            }
        }
        let (is_complete, wanted) = (wanted.is_empty(), sql::list(wanted));
        let mut options = "publish_via_partition_root = true".to_owned();
        if self.server().await?.version >= PUBLISHES_GENERATED {
            options += ", publish_generated_columns = stored";
        }
        match &found {
            None => {
                let tables = if is_complete { wanted } else { format!("FOR TABLE {wanted} ") };
                gap.statements.push(format!("CREATE PUBLICATION {name} {tables}WITH ({options})"));
            }
            Some(found) => {
                let is_partitioned = |table: &Arc<Table>| Revision::of(table).partitioned;
                if !found.all_actions || (!found.via_root && tables.iter().any(is_partitioned)) {
                    let all = "publish = 'insert, update, delete, truncate'";
                    let cause =
                        "it leaves out some kinds of change, or publishes partitions one by one";
                    let remedy = format!("ALTER PUBLICATION {name} SET ({all}, {options})");
                    gap.problems.push(Finding::problem(&place, cause, remedy));
                } else if !is_complete {
                    gap.statements.push(format!("ALTER PUBLICATION {name} ADD TABLE {wanted}"));
                }
            }
        }
        if !self.publication.is_own && !gap.statements.is_empty() {
            let cause = "it is missing, or lacks tables that are to be migrated";
            let remedy = std::mem::take(&mut gap.statements).join("; ");
            gap.problems.push(Finding::problem(&place, cause, remedy));
        }
        Ok(gap)
    }

    /// Makes the publication carry every table that it safely can. Once this returns, a change is
    /// either visible already or will be in the log.
    pub(super) async fn publish(&self, tables: &[Arc<Table>]) -> Result<(), PostgresError> {
        let gap = self.publication_gap(tables).await?;
        if let Some(Finding { place, cause, remedy, .. }) = gap.problems.into_iter().next() {
            let (cause, remedy) = (format!("{place}: {cause}"), format!("Run: {remedy}"));
            return Err(PostgresError::Unfit { cause, remedy });
        }
        if !gap.statements.is_empty() {
            let statements = gap.statements.join("; ");
            // While it waited for its lock, the application's DDL and vacuum would wait behind it.
            match self.control.query(&format!("SET LOCAL lock_timeout = '5s'; {statements}")).await
            {
                Err(error) if error.has_code(&["42501", "25006"]) => {
                    let remedy = format!("As the tables' owner on the primary, run: {statements}");
                    return Err(PostgresError::Unfit { cause: error.to_string(), remedy });
                }
                result => result?,
            };
        }
        self.outlast_earlier_writers(&gap.added).await
    }

    pub(super) async fn has_publication(&self) -> Result<bool, PostgresError> {
        Ok(self.find_publication().await?.is_some())
    }

    /// What a transaction wrote before its table was published is never in the log, so the copy
    /// has to see it.
    async fn outlast_earlier_writers(&self, added: &[u32]) -> Result<(), PostgresError> {
        let query = format!(
            "WITH locks AS MATERIALIZED (SELECT * FROM pg_locks)
             SELECT DISTINCT w.virtualtransaction FROM locks w
             JOIN pg_publication_rel r ON r.prrelid = coalesce(pg_partition_root(w.relation), w.relation)
             JOIN pg_publication p ON p.oid = r.prpubid AND p.pubname = {}
             JOIN locks x ON x.virtualtransaction = w.virtualtransaction AND x.locktype = 'transactionid'
             WHERE w.mode = 'RowExclusiveLock'
               AND w.database = (SELECT oid FROM pg_database WHERE datname = current_database())
               AND (r.prrelid = ANY ('{{{}}}') OR age(r.xmin) BETWEEN 0 AND age(x.transactionid))",
            sql::literal(&self.publication.name),
            sql::list(added.iter().map(u32::to_string)),
        );
        let writers: Vec<_> =
            self.control.query(&query).await?.into_iter().flatten().flatten().collect();
        if writers.is_empty() {
            return Ok(());
        }
        tracing::info!("waiting for transactions that began before their tables were published");
        let writers = sql::list(writers.iter().map(|writer| sql::literal(writer)));
        let query = format!("SELECT FROM pg_locks WHERE virtualtransaction IN ({writers}) LIMIT 1");
        self.control.lease().await?.wait_while(&query).await
    }

    async fn find_publication(&self) -> Result<Option<Found>, PostgresError> {
        let query = format!(
            "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate AS all_actions,
                pubviaroot AS via_root,
                ARRAY(SELECT coalesce(pg_partition_root(relid)::oid, relid)::int8
                      FROM pg_get_publication_tables(p.pubname::text)
                      UNION SELECT prrelid::int8 FROM pg_publication_rel WHERE prpubid = p.oid
                ) AS members,
                ARRAY(SELECT prrelid::int8 FROM pg_publication_rel WHERE prpubid = p.oid) AS listed,
                ARRAY(SELECT prrelid::int8 FROM pg_publication_rel r WHERE prpubid = p.oid
                      AND coalesce(to_json(r)->>'prqual', to_json(r)->>'prattrs') IS NOT NULL
                ) AS narrowed,
                ARRAY(SELECT pg_partition_root(relid)::oid::int8
                      FROM pg_get_publication_tables(p.pubname::text)
                      WHERE p.pubviaroot AND pg_partition_root(relid)::oid <> relid
                ) AS partial
             FROM pg_publication p WHERE pubname = {}",
            sql::literal(&self.publication.name)
        );
        Ok(self.control.select(&query).await?.pop())
    }
}
