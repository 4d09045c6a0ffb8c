//! What the way back needs of a PostgreSQL server and of its login.

use std::sync::Arc;

use super::{AS_REPLICA, OPEN_SCHEMAS, is_counted, name, sequence};
use crate::db::driver::Table;
use crate::db::postgres::error::PostgresError;
use crate::db::postgres::pool::Pool;
use crate::db::postgres::{large_objects, sql};
use crate::model::Finding;

const DENIED: &str = "42501";
const LOGIN: &str = "rollback.url";

/// Each row is a place, a cause and a remedy. `tables` has each table's `oid`. To lock a row takes
/// `UPDATE`.
const TABLES: &str = "
    SELECT 'rollback.url', 'its login may not write ' || string_agg(oid::regclass::text, ', '),
        format('GRANT SELECT, INSERT, UPDATE, DELETE ON %s TO %I;',
            string_agg(oid::regclass::text, ', '), current_user)
    FROM tables, LATERAL (SELECT bool_and(has_table_privilege(oid, it))
        FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) it) may(write)
    WHERE NOT write HAVING count(*) > 0
  UNION ALL
    SELECT 'rollback.url', format('policies hide rows of %s from its login', oid::regclass),
        format('ALTER ROLE %I BYPASSRLS;', current_user)
    FROM tables WHERE row_security_active(oid)
  UNION ALL
    SELECT 'trigger ' || tgname, format('it fires for replicas too, and so would fire again for '
            'each row of %s that comes back', tgrelid::regclass),
        format('ALTER TABLE %s ENABLE TRIGGER %I;', tgrelid::regclass, tgname)
    FROM pg_trigger JOIN tables ON tables.oid = coalesce(pg_partition_root(tgrelid), tgrelid)
    WHERE tgenabled IN ('A', 'R') AND tgtype & (4 | 8) > 0
  UNION ALL
    SELECT 'rule ' || rulename, format('it applies for replicas too, and so would rewrite the '
            'changes of %s that come back', ev_class::regclass),
        format('ALTER TABLE %s ENABLE RULE %I;', ev_class::regclass, rulename)
    FROM pg_rewrite JOIN tables ON tables.oid = ev_class WHERE ev_enabled IN ('A', 'R')";
/// The same for the constraints that a trigger enforces, which is off too. Spanner has its own
/// unique indexes, but nothing like an exclusion: a fourth value says that a warning is enough.
const DEFERRABLE: &str = "
    SELECT 'constraint ' || conname,
        format('it is deferrable, so nothing checks it for the rows of %s that come back', conrelid::regclass),
        format('ALTER TABLE %s DROP CONSTRAINT %I, ADD CONSTRAINT %2$I %s;', conrelid::regclass, conname,
            regexp_replace(pg_get_constraintdef(c.oid), ' DEFERRABLE( INITIALLY DEFERRED)?$', '')),
        nullif(contype, 'x')
    FROM pg_constraint c JOIN tables ON tables.oid = conrelid
    WHERE condeferrable AND contype IN ('p', 'u', 'x')";
/// The same for `counters`, which has each counted column's sequence and whether it is a `bigint`.
const COUNTERS: &str = "
    SELECT 'rollback.url', 'its login may not set ' || string_agg(oid::text, ', '),
        format('GRANT SELECT, UPDATE ON SEQUENCE %s TO %I;', string_agg(oid::text, ', '), current_user)
    FROM counters
    WHERE NOT (has_sequence_privilege(oid, 'UPDATE') AND has_sequence_privilege(oid, 'SELECT, USAGE'))
    HAVING count(*) > 0
  UNION ALL
    SELECT 'sequence ' || oid::text, 'it cannot be set past the 64-bit keys that Spanner gives',
        format('ALTER SEQUENCE %s AS bigint NO MAXVALUE;', oid)
    FROM counters JOIN pg_sequence ON seqrelid = oid
    WHERE is_wide AND seqincrement > 0 AND seqmax < 9223372036854775807";

pub async fn findings(
    pool: &Pool,
    tables: &[Arc<Table>],
    creates: bool,
) -> Result<Vec<Finding>, PostgresError> {
    let (user, mut findings) = (sql::name(&pool.value("SELECT current_user").await?), Vec::new());
    if pool.value("SHOW transaction_read_only").await? == "on" {
        let remedy = format!(
            "Name the primary, and run ALTER ROLE {user} SET default_transaction_read_only = off;"
        );
        findings.push(Finding::problem(LOGIN, "its login can only read", remedy));
    }
    match pool.query(&format!("{AS_REPLICA}; SELECT")).await {
        Err(error) if error.has_code(&[DENIED]) => findings.push(Finding::problem(
            LOGIN,
            "its login may not switch triggers and foreign keys off",
            format!(
                "GRANT SET ON PARAMETER session_replication_role TO {user}; before PostgreSQL 15 \
                 that takes a superuser"
            ),
        )),
        result => drop(result?),
    }
    if creates && pool.value(OPEN_SCHEMAS).await?.is_empty() {
        let remedy = format!("GRANT CREATE ON SCHEMA public TO {user};");
        findings.push(Finding::problem(LOGIN, "its login may not create a table", remedy));
    }
    let schemas = sql::list(tables.iter().map(|table| sql::literal(&table.schema)));
    let closed = format!(
        "SELECT quote_ident(nspname) FROM pg_namespace \
         WHERE nspname = ANY (ARRAY[{schemas}]::text[]) AND NOT has_schema_privilege(oid, 'USAGE')"
    );
    let closed = pool.value(&closed).await?;
    if !closed.is_empty() {
        let remedy = format!("GRANT USAGE ON SCHEMA {closed} TO {user};");
        findings.push(Finding::problem(LOGIN, format!("its login may not use {closed}"), remedy));
        return Ok(findings);
    }

    let (mut names, mut counters) = (Vec::new(), Vec::new());
    for table in tables {
        names.push(format!("({}::regclass::oid)", sql::literal(name(table))));
        for column in &table.columns {
            let is_wide = column.declared == "bigint";
            counters.extend(
                is_counted(column).then(|| format!("({}, {is_wide})", sequence(table, column))),
            );
            findings.extend(large_objects::is_adopted(column).then(|| {
                let place = format!("column {}.{}", table.name, column.name);
                let remedy = "Move their bytes to a `bytea` column, and drop this one.";
                Finding::problem(place, "large objects are not written back", remedy)
            }));
        }
    }
    let queries = [
        ("tables(oid)", names.clone(), TABLES),
        ("tables(oid)", names, DEFERRABLE),
        ("counters(oid, is_wide)", counters, COUNTERS),
    ];
    for (name, rows, query) in queries.into_iter().filter(|(_, rows, _)| !rows.is_empty()) {
        let query = format!("WITH {name} AS (VALUES {}) {query}", sql::list(rows));
        for row in pool.query(&query).await? {
            if let [Some(place), Some(cause), Some(remedy), harmless @ ..] = &row[..] {
                let is_problem = harmless.iter().all(Option::is_none);
                findings.push(Finding { is_problem, ..Finding::problem(place, cause, remedy) });
            }
        }
    }
    Ok(findings)
}
