//! The server's settings, replication and open transactions, and the job's slot and publication.

use async_trait::async_trait;
use serde::Deserialize;

use super::catalog::full_name;
use super::{Postgres, slot, sql};
use crate::db::driver::{
    Admin, Catalog, LogPosition, OpenWrites, Sequence, Service, Table, Warning, unless_refused,
};
use crate::model::{Engine, Fault, Finding};

/// Every role sees all locks, those of prepared transactions too. `TRUNCATE` takes the second kind.
const WRITE_LOCKS: &str = "SELECT DISTINCT n.nspname, c.relname FROM pg_locks l
    JOIN pg_class c ON c.oid = coalesce(pg_partition_root(l.relation), l.relation)
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
        AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())";
/// A partitioned table stands for its partitions, and an extension's tables are not the user's.
const USER_TABLES: &str = "SELECT n.nspname, c.relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND NOT c.relispartition
        AND n.nspname !~ '^(pg_|information_schema$)'
        AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
        AND NOT EXISTS (SELECT FROM pg_depend
            WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')";
const AURORA_LAG: &str = "SELECT replica_lag_in_msec / 1000.0 FROM aurora_replica_status()
    WHERE server_id = aurora_db_instance_identifier() AND session_id <> 'MASTER_SESSION_ID'";

#[derive(Deserialize)]
struct Name {
    nspname: String,
    relname: String,
}

#[async_trait]
impl Admin for Postgres {
    async fn check(&self, catalog: &Catalog) -> Result<Vec<Finding>, Fault> {
        Ok(self.findings(catalog).await?)
    }

    async fn open_writes(&self, catalog: &Catalog) -> Result<OpenWrites, Fault> {
        if !self.control.query("SELECT 1 WHERE pg_is_in_recovery()").await?.is_empty() {
            let remedy = "stop the writers, let it catch up and promote it";
            return Ok(OpenWrites::Replica { remedy });
        }
        let Some(locks) = unless_refused(self.control.select::<Name>(WRITE_LOCKS).await)? else {
            let grant =
                "`GRANT SELECT ON pg_locks` and `GRANT EXECUTE ON FUNCTION pg_lock_status` to it";
            return Ok(OpenWrites::Hidden { grant });
        };
        let locked = locks.iter().map(|it| full_name(&it.nspname, &it.relname));
        Ok(OpenWrites::Tables(locked.filter(|name| catalog.table(name).is_some()).collect()))
    }

    async fn passed_over(&self, catalog: &Catalog) -> Result<Vec<Table>, Fault> {
        let mut tables = Vec::new();
        for Name { nspname: schema, relname } in self.control.select(USER_TABLES).await? {
            let (name, shard) = (full_name(&schema, &relname), self.settings.shard.clone());
            if self.selects(&schema, &name) && catalog.table(&name).is_none() {
                let engine = Engine::Postgres;
                tables.push(Table { engine, schema, name, shard, ..Table::default() });
            }
        }
        Ok(tables)
    }

    async fn last_value(&self, sequence: &Sequence) -> Result<Option<i64>, Fault> {
        // The function needs only `USAGE`, but tells nothing of a sequence that is not yet used.
        let (name, literal) = (&sequence.sql_name, sql::literal(&sequence.sql_name));
        for query in [
            format!("SELECT last_value FROM {name}"),
            format!("SELECT pg_sequence_last_value({literal})"),
        ] {
            if let Some(value) = unless_refused(self.control.value(&query).await)? {
                return Ok(value.parse().ok());
            }
        }
        Ok(None)
    }

    async fn throttle_value(&self) -> Result<Option<String>, Fault> {
        let Some(query) = &self.settings.throttle_query else { return Ok(None) };
        // It names tables as the user's own sessions do.
        let query = format!("SET LOCAL search_path = \"$user\", public; {query}");
        Ok(self.control.query(&query).await?.into_iter().flatten().next().flatten())
    }

    async fn replica_lag(&self) -> Result<Option<f64>, Fault> {
        if self.control.service().await? == Some(Service::Aurora) {
            return Ok(self.control.value(AURORA_LAG).await?.parse().ok());
        }
        // The time of the last replayed commit says nothing while the primary is idle.
        let query = "SELECT CASE WHEN pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn() THEN 0
                ELSE extract(epoch FROM now() - pg_last_xact_replay_timestamp()) END
            FROM pg_stat_wal_receiver";
        Ok(self.control.value(query).await?.parse().ok())
    }

    async fn warnings(&self, _position: &LogPosition) -> Result<Vec<Warning>, Fault> {
        let text = slot::warning(&self.slot.name, self.find_slot().await?);
        Ok(Vec::from_iter(text.map(|text| Warning { text, is_problem: true })))
    }

    async fn leftovers(&self) -> Result<Vec<String>, Fault> {
        let mut found = Vec::new();
        if self.slot.is_own && self.find_slot().await?.is_some_and(|slot| slot.fits) {
            found.push(format!("replication slot {}", self.slot.name));
        }
        if self.publication.is_own && self.has_publication().await? {
            found.push(format!("publication {}", self.publication.name));
        }
        Ok(found)
    }

    async fn remove_leftovers(&self) -> Result<(), Fault> {
        if self.slot.is_own {
            self.drop_slot().await?;
        }
        if self.publication.is_own {
            let name = sql::name(&self.publication.name);
            self.control.query(&format!("DROP PUBLICATION IF EXISTS {name}")).await?;
        }
        Ok(())
    }
}
