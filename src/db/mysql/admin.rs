//! The server's settings, replication and open transactions.

use std::collections::HashSet;

use async_trait::async_trait;

use super::retention::Retention;
use super::service::Variables;
use super::{MySql, check, scaffold};
use crate::db::driver::{
    AURORA_READER, Admin, Catalog, LogPosition, OpenTransaction, OpenWrites, Sequence, Service,
    Table, Warning, unless_refused,
};
use crate::model::{Engine, ErrorClass, Fault, Finding};

const BASE_TABLES: &str = "SELECT table_schema, table_name FROM information_schema.tables
    WHERE table_schema = DATABASE() AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')";
/// MariaDB shows a replica's status only with a further grant, but this to everyone.
const MARIADB_CHANNELS: &str = "SHOW GLOBAL STATUS LIKE 'Slaves\\_running'";
/// InnoDB fills this table itself, whichever instruments and consumers are enabled. It has the
/// locks of prepared transactions, and those that a cascade from any parent has taken.
const TABLE_LOCKS: &str = "SELECT DISTINCT object_schema, object_name
    FROM performance_schema.data_locks WHERE lock_type = 'TABLE' AND lock_mode IN ('IX', 'X')";
/// That table is empty, with no error, if the schema is off.
const RECORDS_LOCKS: &str = "SELECT 1 FROM DUAL WHERE @@performance_schema";
/// Statements that are still running on tables of other engines, where the server records them.
const RUNNING_WRITES: &str = "SELECT DISTINCT object_schema, object_name
    FROM performance_schema.metadata_locks
    WHERE object_type = 'TABLE' AND lock_type LIKE 'SHARED%WRITE%'";
/// This takes `PROCESS`, and does not say which tables were written. A prepared transaction may
/// have no connection.
const INNODB_WRITERS: &str = "SELECT t.trx_id, t.trx_mysql_thread_id,
        p.db IS NULL OR p.db = DATABASE()
    FROM information_schema.innodb_trx t
    LEFT JOIN information_schema.processlist p ON p.id = t.trx_mysql_thread_id
    WHERE t.trx_rows_modified > 0";
/// Aurora's readers share the writer's storage, and show no replication.
const AURORA_LAGS: &str = "SELECT server_id, replica_lag_in_milliseconds / 1000
    FROM information_schema.replica_host_status";

#[async_trait]
impl Admin for MySql {
    async fn check(&self, catalog: &Catalog) -> Result<Vec<Finding>, Fault> {
        let service = self.server.service().await?;
        if let Some(service) = service {
            tracing::info!("{} is on {service}", self.server.url);
        }
        let mut findings = self.problems().await?;
        findings.extend(check::access(&self.server, catalog).await?);
        if let Some(replica) = &self.replica
            && service == Some(Service::Aurora)
            && replica.aurora_reader().await?.is_some()
        {
            findings.push(Finding::problem("replica", AURORA_READER.0, AURORA_READER.1));
        }
        Ok(findings)
    }

    async fn open_writes(&self, catalog: &Catalog) -> Result<OpenWrites, Fault> {
        if self.is_replicating().await? {
            let remedy = Variables::read(&self.server).await?.to_leave_replica();
            return Ok(OpenWrites::Replica { remedy });
        }
        if let Some(locks) = self.write_locks().await? {
            // The server may spell a lock's table in another case.
            let fold = |names: [&String; 2]| names.map(|name| name.to_lowercase());
            let locked: HashSet<_> = locks.iter().map(|lock| fold(lock.each_ref())).collect();
            let tables = catalog.tables.iter();
            let tables = tables.filter(|it| locked.contains(&fold([&it.schema, &it.name])));
            return Ok(OpenWrites::Tables(tables.map(|table| table.name.clone()).collect()));
        }
        let Some(writers) = unless_refused(self.server.table(INNODB_WRITERS).await)? else {
            let grant = "`GRANT PROCESS ON *.*` to it; on MySQL 8 with `performance_schema` on, \
                `GRANT SELECT ON performance_schema.*` is enough";
            return Ok(OpenWrites::Hidden { grant });
        };
        let transaction = |[id, connection, is_here]: [String; 3]| {
            let description = match connection.as_str() {
                "" | "0" => "a prepared transaction; see `XA RECOVER`".to_owned(),
                _ => format!("connection {connection}, uncommitted"),
            };
            OpenTransaction { id, description, is_elsewhere: is_here == "0" }
        };
        Ok(OpenWrites::Transactions(writers.into_iter().map(transaction).collect()))
    }

    async fn passed_over(&self, catalog: &Catalog) -> Result<Vec<Table>, Fault> {
        let (selection, mut tables) = (self.settings.selection()?, Vec::new());
        for [schema, name] in self.server.table(BASE_TABLES).await? {
            if selection.has(&name) && catalog.table(&name).is_none() {
                let (engine, shard) = (Engine::MySql, self.settings.shard.clone());
                tables.push(Table { engine, schema, name, shard, ..Table::default() });
            }
        }
        Ok(tables)
    }

    async fn undecided(&self) -> Result<Vec<Finding>, Fault> {
        scaffold::undecided(&self.server, &self.settings).await
    }

    async fn last_value(&self, sequence: &Sequence) -> Result<Option<i64>, Fault> {
        let query = format!("SELECT next_not_cached_value FROM {}", sequence.sql_name);
        Ok(unless_refused(self.server.value(&query).await)?.and_then(|value| value.parse().ok()))
    }

    async fn throttle_value(&self) -> Result<Option<String>, Fault> {
        let Some(query) = &self.settings.throttle_query else { return Ok(None) };
        Ok(self.server.query(query).await?.into_iter().flatten().next().flatten())
    }

    async fn replica_lag(&self) -> Result<Option<f64>, Fault> {
        if let Some(reader) = self.server.aurora_reader().await? {
            let all = self.server.table(AURORA_LAGS).await?;
            let own = all.iter().find(|[name, _]| *name == reader);
            return Ok(own.and_then(|[_, lag]| lag.parse().ok()));
        }
        let lags: Option<Vec<f64>> =
            check::replica_status(&self.server).await?.into_iter().collect();
        Ok(lags.and_then(|lags| lags.into_iter().reduce(f64::max)))
    }

    async fn warnings(&self, _position: &LogPosition) -> Result<Vec<Warning>, Fault> {
        let warning = |it: &Finding| Warning { text: it.to_string(), is_problem: it.is_problem };
        Ok(self.problems().await?.iter().map(warning).collect())
    }

    async fn retention(&self) -> Result<Option<u32>, Fault> {
        let variables = Variables::read(&self.server).await?;
        Ok(Retention::read(&self.server, &variables).await?.seconds())
    }
}

impl MySql {
    /// What is wrong with the server's settings, and the tables that are undecided.
    pub(super) async fn problems(&self) -> Result<Vec<Finding>, Fault> {
        Ok([check::settings(&self.server).await?, self.undecided().await?].concat())
    }

    async fn is_replicating(&self) -> Result<bool, Fault> {
        match self.replica_lag().await {
            Err(fault) if fault.class() != ErrorClass::Unavailable => {
                let channels = self.server.table(MARIADB_CHANNELS).await?.pop();
                channels.map(|[_, running]| running != "0").ok_or(fault)
            }
            lag => Ok(lag?.is_some()),
        }
    }

    /// The database and name of each table that is locked for writing, if the server tells.
    async fn write_locks(&self) -> Result<Option<Vec<[String; 2]>>, Fault> {
        let ask =
            |query: &'static str| async move { unless_refused(self.server.table(query).await) };
        if ask(RECORDS_LOCKS).await?.is_none_or(|rows| rows.is_empty()) {
            return Ok(None);
        }
        let Some(mut locks) = ask(TABLE_LOCKS).await? else { return Ok(None) };
        locks.extend(ask(RUNNING_WRITES).await?.into_iter().flatten());
        Ok(Some(locks))
    }
}
