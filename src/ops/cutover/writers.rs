//! Transactions that have written and are still open. Such a one could commit after the proof, so
//! a source that does not show them is not cut over.

use std::collections::BTreeSet;

use super::Halt;
use crate::model::{Engine, ErrorClass, Fault};
use crate::ops::verify::sides::{Shard, Sides};

type Rows = Vec<Vec<Option<String>>>;

/// Every role sees all locks, those of prepared transactions too. `TRUNCATE` takes the second kind.
const POSTGRES_LOCKS: &str = "SELECT DISTINCT n.nspname, c.relname FROM pg_locks l
    JOIN pg_class c ON c.oid = coalesce(pg_partition_root(l.relation), l.relation)
    JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE l.mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
        AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())";
const POSTGRES_STANDBY: &str = "SELECT 1 WHERE pg_is_in_recovery()";
/// MariaDB shows a replica's status only with a further grant, but this to everyone.
const MARIADB_CHANNELS: &str = "SHOW GLOBAL STATUS LIKE 'Slaves\\_running'";
/// InnoDB fills this table itself, whichever instruments and consumers are enabled. It has the
/// locks of prepared transactions, and those that a cascade from any parent has taken.
const MYSQL_LOCKS: &str = "SELECT DISTINCT object_schema, object_name
    FROM performance_schema.data_locks WHERE lock_type = 'TABLE' AND lock_mode IN ('IX', 'X')";
/// That table is empty, with no error, if the schema is off.
const MYSQL_RECORDS_LOCKS: &str = "SELECT 1 FROM DUAL WHERE @@performance_schema";
/// Statements that are still running on tables of other engines, where the server records them.
const MYSQL_STATEMENTS: &str = "SELECT DISTINCT object_schema, object_name
    FROM performance_schema.metadata_locks
    WHERE object_type = 'TABLE' AND lock_type LIKE 'SHARED%WRITE%'";
/// This takes `PROCESS`, and does not say which tables were written. A prepared transaction may
/// have no connection.
const INNODB_WRITERS: &str = "SELECT t.trx_id, t.trx_mysql_thread_id,
        p.db IS NULL OR p.db = DATABASE()
    FROM information_schema.innodb_trx t
    LEFT JOIN information_schema.processlist p ON p.id = t.trx_mysql_thread_id
    WHERE t.trx_rows_modified > 0";

#[derive(Default)]
pub struct Writers {
    /// Where tables are not told: the transactions of the first look, by shard. They count whatever
    /// database their session uses. Later ones are other applications', unless they use this one.
    first: Option<BTreeSet<(Option<String>, String)>>,
}

impl Writers {
    /// Their tables or connections, for people.
    pub async fn find(&mut self, sides: &Sides) -> Result<BTreeSet<String>, Halt> {
        let (mut open, mut seen) = (BTreeSet::new(), BTreeSet::new());
        for shard in &sides.shards {
            require_primary(sides, shard).await?;
            if let Some(locks) = locks(sides, shard).await? {
                open.extend(
                    locked(sides, shard, locks).map(|table| format!("{table}, uncommitted")),
                );
                continue;
            }
            let Some(transactions) = ask(shard, INNODB_WRITERS).await? else {
                return Err(hidden(
                    "`GRANT PROCESS ON *.*` to it; on MySQL with `performance_schema` on, \
                     `GRANT SELECT ON performance_schema.*` is enough",
                ));
            };
            for row in transactions {
                let Ok([Some(id), connection, is_ours]) = <[_; 3]>::try_from(row) else { continue };
                let id = (shard.name.clone(), id);
                if is_ours.as_deref() != Some("0")
                    || self.first.as_ref().is_none_or(|it| it.contains(&id))
                {
                    open.insert(match connection.filter(|connection| connection != "0") {
                        Some(connection) => format!("connection {connection}, uncommitted"),
                        None => "a prepared transaction; see `XA RECOVER`".to_owned(),
                    });
                }
                seen.insert(id);
            }
        }
        self.first.get_or_insert(seen);
        Ok(open)
    }
}

async fn require_primary(sides: &Sides, shard: &Shard) -> Result<(), Halt> {
    let remedy = match sides.engine() {
        Engine::Postgres if shard.driver.query(POSTGRES_STANDBY).await?.is_empty() => return Ok(()),
        Engine::Postgres => "stop the writers, let it catch up and promote it",
        _ if !is_replicating(shard).await? => return Ok(()),
        _ => {
            "point `url` at the primary; or stop the writers, let it catch up and run `STOP REPLICA`"
        }
    };
    Err(Halt::Obstacle(format!(
        "the source is a replica, which does not show its primary's open transactions; {remedy}"
    )))
}

async fn is_replicating(shard: &Shard) -> Result<bool, Fault> {
    match shard.driver.replica_lag().await {
        Err(fault) if fault.class() != ErrorClass::Unavailable => {
            let rows = shard.driver.query(MARIADB_CHANNELS).await?;
            let channels = rows.into_iter().flatten().nth(1).flatten();
            channels.map(|channels| channels != "0").ok_or(fault)
        }
        lag => Ok(lag?.is_some()),
    }
}

/// The schema and name of each table that is locked for writing; `None` if the server does not tell.
async fn locks(sides: &Sides, shard: &Shard) -> Result<Option<Rows>, Halt> {
    if sides.engine() == Engine::Postgres {
        let locks = ask(shard, POSTGRES_LOCKS).await?;
        let grant =
            "`GRANT SELECT ON pg_locks` and `GRANT EXECUTE ON FUNCTION pg_lock_status` to it";
        return locks.map(Some).ok_or_else(|| hidden(grant));
    }
    if ask(shard, MYSQL_RECORDS_LOCKS).await?.is_none_or(|rows| rows.is_empty()) {
        return Ok(None);
    }
    let Some(mut locks) = ask(shard, MYSQL_LOCKS).await? else { return Ok(None) };
    locks.extend(ask(shard, MYSQL_STATEMENTS).await?.into_iter().flatten());
    Ok(Some(locks))
}

/// The migrated tables among them. MySQL may spell them in another case.
fn locked<'a>(sides: &'a Sides, shard: &'a Shard, locks: Rows) -> impl Iterator<Item = &'a String> {
    let is_postgres = sides.engine() == Engine::Postgres;
    let fold = move |name: &str| if is_postgres { name.to_owned() } else { name.to_lowercase() };
    let mut names = BTreeSet::new();
    for lock in locks {
        let [Some(schema), Some(name)] = &lock[..] else { continue };
        names
            .extend([name.clone(), format!("{schema}.{name}")].map(|it| (fold(schema), fold(&it))));
    }
    let tables = shard.catalog.tables.iter();
    let tables = tables.filter(move |it| names.contains(&(fold(&it.schema), fold(&it.name))));
    tables.map(|table| &table.name).filter(|name| sides.member(&shard.name, name).is_some())
}

fn hidden(grant: &str) -> Halt {
    Halt::Obstacle(format!(
        "the source does not show open transactions to the job's user, and one could commit after \
         the proof; run {grant}"
    ))
}

/// `None` if the server refuses the query.
async fn ask(shard: &Shard, query: &str) -> Result<Option<Rows>, Fault> {
    match shard.driver.query(query).await {
        Err(fault) if fault.class() == ErrorClass::Unavailable => Err(fault),
        result => Ok(result.ok()),
    }
}
