//! What a server must be set to, and the statement that sets it.

use std::collections::HashMap;

use super::error::GRANT;
use super::server::{Flavor, Server};
use crate::db::driver::{Catalog, LiveError, unless_refused};
use crate::model::{ErrorClass, Fault, Finding};

/// A log that is kept for less may not outlast a weekend's outage.
const ADVISED_RETENTION: u32 = 72 * 3_600;

pub async fn variables(server: &Server) -> Result<HashMap<String, String>, Fault> {
    let variables = server.table("SHOW GLOBAL VARIABLES").await?;
    Ok(variables.into_iter().map(|[name, value]| (name, value)).collect())
}

/// For how many seconds the log is kept, unless that is for good.
pub fn retention(variables: &HashMap<String, String>) -> Option<u32> {
    let seconds = |name: &str, unit: f64| {
        let count: f64 = variables.get(name)?.parse().ok()?;
        (count > 0.0).then_some((count * unit) as u32)
    };
    let purges = variables.get("binlog_expire_logs_auto_purge").is_none_or(|state| state == "ON");
    seconds("binlog_expire_logs_seconds", 1.0)
        .or(seconds("expire_logs_days", 86_400.0))
        .filter(|_| purges)
}

/// A filter goes by the database that a client is using, so even one that keeps this database's rows
/// drops its DDL and `TRUNCATE` when they are run from another.
async fn filters(server: &Server) -> Result<Option<Finding>, Fault> {
    // `access` tells of a missing privilege.
    let status = unless_refused(server.log_status().await)?.unwrap_or_default();
    let option = match status.first() {
        Some([_, _, only, _]) if !only.is_empty() => "binlog-do-db",
        Some([_, _, _, ignored]) if !ignored.is_empty() => "binlog-ignore-db",
        _ => return Ok(None),
    };
    let cause = format!(
        "it keeps changes out of the log, among them any DDL or TRUNCATE in `{}` by a client that \
         uses a database that it leaves out",
        server.database
    );
    Ok(Some(Finding::problem(option, cause, format!("restart the server without `--{option}`"))))
}

/// Fails with the problems among `findings`.
pub fn refuse(server: &Server, findings: Vec<Finding>) -> Result<(), LiveError> {
    let problems = findings.iter().filter(|found| found.is_problem);
    let problems: String = problems.map(|found| format!("\n{found}")).collect();
    if problems.is_empty() {
        return Ok(());
    }
    Err(LiveError::Settings(format!("{} is not set up to be followed:{problems}", server.url)))
}

/// The wrong settings that would leave changes out of the log silently. A wrong `binlog_*` setting
/// is noticed in the events themselves.
pub async fn gaps(server: &Server) -> Result<Vec<Finding>, Fault> {
    let mut findings = settings(server).await?;
    findings.retain(|found| !found.place.starts_with("binlog_"));
    Ok(findings)
}

pub async fn settings(server: &Server) -> Result<Vec<Finding>, Fault> {
    let flavor = server.flavor().await?;
    let variables = variables(server).await?;
    let value = |name: &str| variables.get(name).map(String::as_str);
    let set = |name: &str, value: &str| match flavor {
        Flavor::MySql => format!("run `SET PERSIST {name} = {value}`"),
        Flavor::MariaDb => {
            format!("run `SET GLOBAL {name} = {value}`, and add that to the option file")
        }
    };
    let restart = |name: &str| format!("restart the server with `--{}`", name.replace('_', "-"));
    let gtid_steps = "run `SET PERSIST enforce_gtid_consistency = ON`, then `SET PERSIST gtid_mode` to \
        OFF_PERMISSIVE, ON_PERMISSIVE and ON in turn";
    let mut needs = vec![
        ("log_bin", "ON", restart("log_bin")),
        ("binlog_format", "ROW", set("binlog_format", "ROW")),
        ("binlog_row_image", "FULL", set("binlog_row_image", "FULL")),
        ("binlog_row_metadata", "FULL", set("binlog_row_metadata", "FULL")),
    ];
    if flavor == Flavor::MySql {
        needs.push(("gtid_mode", "ON", gtid_steps.to_owned()));
    }
    // MariaDB shows its replication only with one more privilege.
    let has_replicated = value("gtid_slave_pos").is_some_and(|position| !position.is_empty());
    if replica_status(server).await.map_or(has_replicated, |channels| !channels.is_empty()) {
        let is_new = value("log_replica_updates").is_some();
        let name = if is_new { "log_replica_updates" } else { "log_slave_updates" };
        needs.push((name, "ON", restart(name)));
    }
    let unmet = needs.into_iter().filter(|(name, needed, _)| value(name) != Some(needed));
    let unmet = unmet.map(|(name, needed, remedy)| match value(name) {
        Some(value) => {
            Finding::problem(name, format!("it is {value}, and must be {needed}"), remedy)
        }
        None => {
            let remedy = "upgrade to MySQL 8.0 or MariaDB 10.5";
            Finding::problem(name, "the server is too old to have this setting", remedy)
        }
    });
    let mut findings: Vec<_> = unmet.collect();
    findings.extend(filters(server).await?);

    let name = "binlog_row_value_options";
    if let Some(options) = value(name).filter(|options| !options.is_empty()) {
        let cause = format!("it is {options}, so each row with a changed JSON value is read again");
        findings.push(Finding::warning(name, cause, set(name, "''")));
    }
    let name = "binlog_expire_logs_seconds";
    if let Some(kept) = retention(&variables).filter(|&kept| kept < ADVISED_RETENTION) {
        let cause = format!(
            "the log is kept for {kept} s; after a longer outage every table must be copied again"
        );
        findings.push(Finding::warning(name, cause, set(name, &ADVISED_RETENTION.to_string())));
    }
    Ok(findings)
}

/// Tries what each privilege allows, since roles make the grants themselves hard to read.
pub async fn access(server: &Server, catalog: &Catalog) -> Result<Vec<Finding>, Fault> {
    let user = server.value("SELECT CURRENT_USER()").await?;
    let (name, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
    let remedy = format!("run `{GRANT} '{name}'@'{host}'`");
    let mut findings = Vec::new();
    let mut judge = |privilege: &str, trial: Result<(), Fault>| match trial {
        Err(fault) if fault.class() == ErrorClass::Unavailable => Err(fault),
        Err(fault) if fault.to_string().contains("denied") => {
            let cause = format!("{user} lacks this privilege");
            findings.push(Finding::problem(privilege, cause, &remedy));
            Ok(())
        }
        _ => Ok(()),
    };
    judge("REPLICATION CLIENT", server.query("SHOW BINARY LOGS").await.map(drop))?;
    judge("REPLICATION SLAVE", super::log::may_be_read(server).await)?;
    for table in &catalog.tables {
        let read = server.query(&format!("SELECT * FROM {} LIMIT 0", table.sql_name)).await;
        judge(&format!("SELECT on {}", table.name), read.map(drop))?;
    }
    Ok(findings)
}

/// How many seconds behind each of its primaries the server is, where it knows.
pub async fn replica_status(server: &Server) -> Result<Vec<Option<f64>>, Fault> {
    let flavor = server.flavor().await?;
    let mut conn = server.borrow().await?;
    let sql = match flavor {
        Flavor::MariaDb => "SHOW ALL SLAVES STATUS",
        Flavor::MySql if conn.server_version() < (8, 0, 22) => "SHOW SLAVE STATUS",
        Flavor::MySql => "SHOW REPLICA STATUS",
    };
    let (names, channels) = server.query_on(&mut conn, sql).await?;
    let column = names.iter().position(|name| name.starts_with("Seconds_Behind_"));
    Ok(channels.iter().map(|channel| channel.get(column?)?.as_ref()?.parse().ok()).collect())
}
