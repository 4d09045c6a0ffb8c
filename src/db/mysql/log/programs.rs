//! The triggers, functions and views by which a statement can write tables that it does not name.

use std::collections::HashSet;

use crate::db::mysql::gtid::Gtids;
use crate::db::mysql::home::is_garbled;
use crate::db::mysql::server::Server;
use crate::format::sql::{Name, quote};
use crate::model::Fault;

/// Names are in lower case, so they may match too much but never too little.
pub struct Programs {
    /// What the server had logged when they were read.
    pub head: Gtids,
    grants: Vec<String>,
    /// Functions and views, of any database.
    callable: HashSet<String>,
    /// Tables that have triggers, of any database.
    triggered: HashSet<String>,
}

impl Programs {
    pub async fn read(server: &Server) -> Result<Self, Fault> {
        let callable = "SELECT routine_name FROM information_schema.routines \
            WHERE routine_schema <> 'sys' AND routine_type <> 'PROCEDURE' \
            UNION ALL SELECT table_name FROM information_schema.tables \
            WHERE table_schema NOT IN ('sys', 'mysql') AND table_type = 'VIEW'";
        let triggered = "SELECT event_object_table FROM information_schema.triggers";
        let grants = server.table("SHOW GRANTS").await?.into_iter().map(|[it]| it).collect();
        let (callable, triggered) =
            (names(server, callable).await?, names(server, triggered).await?);
        Ok(Self { head: server.head().await?, grants, callable, triggered })
    }

    /// Whether a statement with these words is sure to write nothing but its `targets`.
    pub fn confine(&self, targets: &[Name], words: &[String]) -> bool {
        let has_no_trigger = |Name { database, table }: &Name| {
            // The server allows none in its own database.
            database == "mysql"
                || (["*".to_owned(), quote(database)].iter().any(|on| self.allows("TRIGGER", on))
                    && !self.triggered.contains(&table.to_lowercase()))
        };
        self.allows("SELECT", "*")
            && !words.iter().any(|word| self.callable.contains(word) || is_garbled(word))
            && targets.iter().all(has_no_trigger)
    }

    /// Whether the user has the privilege. Without it the server hides triggers or routines, and an
    /// empty listing proves nothing.
    fn allows(&self, privilege: &str, database: &str) -> bool {
        let on = format!(" ON {database}.* TO ");
        let lists = self.grants.iter().filter_map(|it| it.strip_prefix("GRANT ")?.split_once(&on));
        let mut held = lists.flat_map(|(list, _)| list.split(", "));
        held.any(|held| held == privilege || held == "ALL PRIVILEGES")
            && !self.grants.iter().any(|grant| grant.starts_with("REVOKE"))
    }
}

async fn names(server: &Server, sql: &str) -> Result<HashSet<String>, Fault> {
    Ok(server.table(sql).await?.into_iter().map(|[name]| name.to_lowercase()).collect())
}
