//! Tells which transactions of the log a consistent read shows, without a lock.

use super::MySql;
use super::gtid::Gtids;
use super::server::{Conn, Flavor, Server, first};
use crate::db::driver::{Committed, Snapshot, Table};
use crate::model::Fault;

const ISOLATION: &str = "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ";
const START: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT";
/// How often MySQL is asked for a snapshot at a moment when nothing commits.
const TRIES: usize = 50;
/// MariaDB's flag for `XA COMMIT`, which becomes visible after its place in the log has passed.
const COMPLETED_XA: u32 = 128;

/// Starts a transaction on a connection to [`MySql::reader`]. `None` if the table's reads do not
/// keep to its snapshot, or the server does not tell of that.
pub async fn start(
    source: &MySql,
    conn: &mut Conn,
    table: &Table,
) -> Result<Option<Snapshot>, Fault> {
    let server = source.reader();
    let definition = format!("SHOW CREATE TABLE {}", table.sql_name);
    let [_, definition] = first(server.query_on(conn, &definition).await?.1.concat());
    if !definition.contains("\n) ENGINE=InnoDB") {
        return Ok(None);
    }
    server.query_on(conn, ISOLATION).await?;
    let bounds = match server.flavor().await? {
        Flavor::MySql => Some(of_mysql(server, conn).await?),
        Flavor::MariaDb if source.replica.is_some() => {
            let statements = format!("SELECT @@GLOBAL.gtid_slave_pos; {START}");
            let [applied] = values(server, conn, &statements).await?;
            Some((Gtids::parse(&applied)?, source.server.head().await?))
        }
        Flavor::MariaDb => of_mariadb(server, conn).await?.map(|it| (it.clone(), it)),
    };
    Ok(bounds.map(|(shown, end)| Snapshot { shown: shown.to_string(), end: end.position() }))
}

/// The transactions that the snapshot shows, and those that it may. One has its GTID as owned before
/// it is visible, and as executed only after.
async fn of_mysql(server: &Server, conn: &mut Conn) -> Result<(Gtids, Gtids), Fault> {
    let executed = Gtids::head_query(Flavor::MySql);
    let statements = format!("{executed}; {START}; SELECT @@GLOBAL.gtid_owned; {executed}");
    let mut bounds = <(Gtids, Gtids)>::default();
    for _ in 0..TRIES {
        let [before, owned, after] = values(server, conn, &statements).await?;
        bounds = (Gtids::parse(&before)?, Gtids::parse(&after)?);
        bounds.1.append(Gtids::parse(&without_owners(&owned))?);
        if bounds.0.includes(&bounds.1) {
            break;
        }
    }
    Ok(bounds)
}

/// Each GTID in `gtid_owned` is followed by `#` and its thread.
fn without_owners(owned: &str) -> String {
    let mut parts = owned.split('#');
    let first = parts.next().unwrap_or_default();
    let rest = parts.map(|part| part.trim_start_matches(|it: char| it.is_ascii_digit()));
    [first].into_iter().chain(rest).collect()
}

async fn of_mariadb(server: &Server, conn: &mut Conn) -> Result<Option<Gtids>, Fault> {
    let status = "SHOW STATUS LIKE 'binlog\\_snapshot\\_%'";
    server.query_on(conn, START).await?;
    let place = server.query_on(conn, status).await?.1;
    // Another session that asks at the same moment may overwrite the answer.
    if server.query_on(conn, status).await?.1 != place {
        return Ok(None);
    }
    let [_, file, _, offset] = first(place.concat());
    let Ok(offset) = offset.parse::<u64>() else { return Ok(None) };
    let gtids = format!("SELECT BINLOG_GTID_POS(x'{}', {offset})", hex::encode(file));
    let gtids = server.query_on(conn, &gtids).await?.1.concat().pop().flatten();
    Ok(gtids.map(|it| Gtids::parse(&it)).transpose()?)
}

/// The values of statements that are sent together, so that little can commit between them.
async fn values<const N: usize>(
    server: &Server,
    conn: &mut Conn,
    statements: &str,
) -> Result<[String; N], Fault> {
    Ok(first(server.query_on(conn, statements).await?.1.concat()))
}

pub fn is_in(snapshot: &Snapshot, committed: &Committed) -> Option<bool> {
    let position = Gtids::parse(&committed.position.0).ok()?;
    let has = |gtids: &str| {
        let mut gtids = Gtids::parse(gtids).ok()?;
        // A replica may lack earlier transactions, so only this one is looked for.
        if position.suit(Flavor::MySql) {
            gtids.append(Gtids::parse(&committed.before.0).ok()?);
        }
        Some(gtids.includes(&position))
    };
    match has(&snapshot.end.0)? {
        true => (has(&snapshot.shown)? && committed.tag & COMPLETED_XA == 0).then_some(true),
        false => Some(false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::db::driver::LogPosition;

    #[test]
    fn a_transaction_that_was_committing_is_in_doubt_whatever_came_before_it() {
        let at = |numbers: &str| LogPosition(format!("a:{numbers}"));
        assert_eq!(without_owners("a:6#12:7#130,\nb:t:1#9"), "a:6:7,\nb:t:1");
        let snapshot = Snapshot { shown: at("1-2:4").0, end: at("1-2:4-5") };
        let shown = [2, 3, 4, 5, 6].map(|number| {
            let [before, position] = [number - 1, number].map(|last| at(&format!("1-{last}")));
            is_in(&snapshot, &Committed { before, position, tag: 0 })
        });
        assert_eq!(shown, [Some(true), Some(false), Some(true), None, Some(false)]);
    }
}
