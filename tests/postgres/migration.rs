//! A PostgreSQL database, a Spanner database, and the pipeline file between them.

use serde_json::Value as Json;

use super::server::Database;
use crate::support::{Finished, Process, Project, Spanner, wait_for};

pub struct Migration {
    pub source: Database,
    pub target: Spanner,
    pub project: Project,
}

impl Migration {
    /// The target gets the tables that `schema` gives it.
    pub fn new(sql: &str) -> Self {
        Self::with(sql, "")
    }

    /// `settings` go on from the `[source]` section.
    pub fn with(sql: &str, settings: &str) -> Self {
        Self::of(Database::create(sql), settings)
    }

    pub fn of(source: Database, settings: &str) -> Self {
        let migration = Self::between(source, Spanner::create(""));
        migration.configure("postgres", settings);
        migration.call("schema --apply").expect(0);
        migration
    }

    pub fn between(source: Database, target: Spanner) -> Self {
        let migration = Self { source, project: Project::new().with_spanner(&target), target };
        migration.configure("postgres", "");
        migration
    }

    pub fn configure(&self, login: &str, settings: &str) {
        self.configure_url(&self.source.url(login), settings);
    }

    pub fn configure_url(&self, url: &str, settings: &str) {
        let database = &self.target.path;
        let file = format!(
            "name = 'shop'\n[target]\nkind = 'spanner'\ndatabase = '{database}'\n\
             [state]\npath = 'state'\n[source]\nkind = 'postgres'\nurl = '{url}'\n{settings}\n"
        );
        self.project.write("pipeline.toml", file);
    }

    /// A command with its options, without the pipeline file.
    pub fn call(&self, words: &str) -> Finished {
        self.project.run(&arguments(words))
    }

    pub fn start(&self, words: &str) -> Process {
        self.project.start(&arguments(words))
    }

    /// Runs the job until it has caught up, and gives its ledger.
    #[track_caller]
    pub fn run(&self) -> Json {
        self.call("run --json --workers 2").expect(0).json()
    }

    /// Follows the log, once the copy has finished.
    pub fn follow(&self) -> Process {
        self.run();
        let job = self.start("run --follow --workers 2");
        wait_for("the job to start", || self.call("status --json").json()["running"] == true);
        job
    }

    /// A query that both dialects understand gives the same rows on both sides.
    #[track_caller]
    pub fn assert_same(&self, query: &str) {
        assert_eq!(self.target.rows(query), self.source.execute(query));
    }

    #[track_caller]
    pub fn wait_until_same(&self, query: &str) {
        let wanted = self.source.execute(query);
        wait_for(query, || self.target.try_rows(query).as_ref() == Ok(&wanted));
    }

    /// A column of this database's row in `pg_replication_slots`.
    pub fn slot(&self, column: &str) -> Vec<String> {
        self.source.execute(&format!(
            "SELECT {column} FROM pg_replication_slots WHERE database = current_database() AND NOT temporary"
        ))
    }
}

fn arguments(words: &str) -> Vec<&str> {
    let mut arguments: Vec<_> = words.split(' ').collect();
    arguments.insert(1, "pipeline.toml");
    arguments
}

impl Finished {
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(
            self.stdout.contains(words) || self.stderr.contains(words),
            "no {words:?} in {self:#?}"
        );
        self
    }
}
