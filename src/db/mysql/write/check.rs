//! What the way back needs of a MySQL server and of its login.

use std::sync::Arc;

use regex::Regex;

use super::VARIABLE;
use crate::db::driver::Table;
use crate::db::mysql::server::{Flavor, Server};
use crate::format::sql::quote;
use crate::model::{Fault, Finding};

/// Without `TRIGGER`, the server hides a table's triggers.
const ON_TABLES: [&str; 4] = ["SELECT", "INSERT", "DELETE", "TRIGGER"];
const ON_OWN_TABLES: [&str; 6] = ["SELECT", "INSERT", "UPDATE", "DELETE", "CREATE", "DROP"];
const STAGING: &str = "CREATE TEMPORARY TABLES";
/// No row is updated, so those triggers never fire.
const TRIGGERS: &str = "SELECT event_object_table, trigger_name, action_statement
    FROM information_schema.triggers
    WHERE event_object_schema = DATABASE() AND event_manipulation <> 'UPDATE'";
const WITHOUT_TRANSACTIONS: &str = "SELECT t.table_name, t.engine FROM information_schema.tables t
    JOIN information_schema.engines e ON e.engine = t.engine
    WHERE t.table_schema = DATABASE() AND e.transactions <> 'YES'";

pub async fn findings(
    server: &Server,
    tables: &[Arc<Table>],
    creates: bool,
) -> Result<Vec<Finding>, Fault> {
    let mut findings = Vec::new();
    let find = |name: &str| tables.iter().find(|table| table.name == name);
    let keyless = tables.iter().find(|table| table.key.is_empty());

    let grants = Grants::of(server.table("SHOW GRANTS").await?, &server.database);
    let mut lacking = Vec::new();
    let on_database = ON_OWN_TABLES.into_iter().filter(|_| creates).chain(keyless.map(|_| STAGING));
    lacking.extend(on_database.filter(|it| !grants.allow(it, None)));
    for privilege in ON_TABLES {
        let is_denied = tables.iter().any(|table| !grants.allow(privilege, Some(&table.name)));
        lacking.extend((is_denied && !lacking.contains(&privilege)).then_some(privilege));
    }
    if !lacking.is_empty() {
        let (lacking, user) = (lacking.join(", "), server.value("SELECT CURRENT_USER()").await?);
        let (name, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
        let [database, name, host] = [&*server.database, name, host].map(quote);
        let remedy = format!("GRANT {lacking} ON {database}.* TO {name}@{host};");
        findings.push(Finding::problem(
            "rollback.url",
            format!("its login lacks {lacking}"),
            remedy,
        ));
    }
    if server.value("SELECT @@read_only").await? != "0" {
        let remedy =
            "Keep the application out by its own login, and run SET GLOBAL read_only = OFF;";
        findings.push(Finding::problem("rollback.url", "the server is read-only", remedy));
    }

    for [table, trigger, body] in server.table(TRIGGERS).await? {
        if find(&table).is_some() && !body.to_lowercase().contains(VARIABLE) {
            findings.push(Finding::problem(
                format!("trigger {trigger}"),
                format!(
                    "MySQL cannot switch a trigger off, so it would fire again for each row of \
                     `{table}` that comes back"
                ),
                format!(
                    "Create it anew with its body inside IF {VARIABLE} IS NULL THEN … END IF, or \
                     run DROP TRIGGER {};",
                    quote(&trigger)
                ),
            ));
        }
    }
    for [table, engine] in server.table(WITHOUT_TRANSACTIONS).await? {
        findings.extend(find(&table).map(|it| {
            let remedy = format!("ALTER TABLE {} ENGINE = InnoDB;", it.sql_name);
            Finding::problem(
                format!("table {table}"),
                format!("{engine} has no transactions"),
                remedy,
            )
        }));
    }
    if let Some(table) = keyless
        && server.flavor().await? == Flavor::MySql
        && server.borrow().await?.server_version() < (8, 0, 13)
    {
        let cause = "rows come back to a table without a key only from MySQL 8.0.13 on";
        findings.push(Finding::problem(format!("table {}", table.name), cause, "Give it a key."));
    }
    Ok(findings)
}

/// The lines of `SHOW GRANTS` that concern one database. They include those of active roles.
struct Grants(Vec<Grant>);

struct Grant {
    is_revoked: bool,
    privileges: Vec<String>,
    /// `None` for all.
    table: Option<String>,
}

impl Grants {
    fn of(lines: Vec<[String; 1]>, database: &str) -> Self {
        const NAME: &str = r"(\*|`(?:[^`]|``)+`)";
        let form = Regex::new(&format!(r"^(GRANT|REVOKE) (.+?) ON {NAME}\.{NAME} (?:TO|FROM) "));
        let name =
            |quoted: &str| Some(quoted.strip_prefix('`')?.strip_suffix('`')?.replace("``", "`"));
        let grant = |[line]: &[String; 1]| {
            let (_, [verb, privileges, on, table]) = form.as_ref().ok()?.captures(line)?.extract();
            name(on).is_none_or(|pattern| is_like(database, &pattern)).then(|| Grant {
                is_revoked: verb == "REVOKE",
                privileges: privileges.split(", ").map(str::to_owned).collect(),
                table: name(table),
            })
        };
        Self(lines.iter().filter_map(grant).collect())
    }

    fn allow(&self, privilege: &str, table: Option<&str>) -> bool {
        let lines = self.0.iter().filter(|grant| {
            (grant.table.is_none() || grant.table.as_deref() == table)
                && grant.privileges.iter().any(|it| it == privilege || it == "ALL PRIVILEGES")
        });
        // A partial revoke follows the global grant that it narrows.
        lines.fold(false, |_, grant| !grant.is_revoked)
    }
}

/// A grant's database is a pattern of `LIKE`.
fn is_like(name: &str, pattern: &str) -> bool {
    let (mut expression, mut letters) = (String::from("^"), pattern.chars());
    while let Some(letter) = letters.next() {
        expression += &match letter {
            '%' => ".*".to_owned(),
            '_' => ".".to_owned(),
            '\\' => regex::escape(&String::from_iter(letters.next())),
            _ => regex::escape(&letter.to_string()),
        };
    }
    Regex::new(&(expression + "$")).is_ok_and(|it| it.is_match(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grants_count_by_pattern_table_and_partial_revoke() {
        let lines = [
            "GRANT SELECT, DELETE ON *.* TO `u`@`%`",
            "REVOKE DELETE ON `my_shop`.* FROM `u`@`%`",
            "GRANT INSERT ON `my\\_%`.* TO `u`@`%`",
            "GRANT ALL PRIVILEGES ON `other`.* TO `u`@`%`",
            "GRANT TRIGGER ON `my_shop`.`a``b` TO `u`@`%`",
        ];
        let grants = Grants::of(lines.map(|line| [line.to_owned()]).into(), "my_shop");
        let allowed = |table| ON_TABLES.map(|privilege| grants.allow(privilege, Some(table)));
        assert_eq!(allowed("a`b"), [true, true, false, true]);
        assert_eq!(allowed("c"), [true, true, false, false]);
    }
}
