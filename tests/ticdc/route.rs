//! A live database into storage and on into a target, and the same straight into one.

use spanferry::internal::db::embedded;

use super::rows;
use crate::support::{Finished, Project, block_on};

pub struct Route {
    pub project: Project,
    /// The body of the `[source]` section for the database.
    database: String,
}

impl Route {
    /// The target's tables are the database's as they are now.
    pub fn from(kind: &str, url: &str) -> Self {
        let route =
            Self { project: Project::new(), database: format!("kind = '{kind}'\nurl = '{url}'") };
        route.write_schema();
        route
    }

    /// `source` is the body of that section, or empty for the database.
    pub fn command(&self, command: &str, name: &str, source: &str, target: &str) -> Finished {
        let source = if source.is_empty() { &self.database } else { source };
        self.project
            .write("job.toml", format!("name = '{name}'\n[source]\n{source}\n[target]\n{target}"));
        self.project.run(&[command, "job.toml"])
    }

    /// The rows of `things` once the source is in an embedded target of that name.
    pub fn rows(&self, name: &str, source: &str) -> Vec<String> {
        let target = format!("path = '{name}.db'\nschema = 'schema.sql'");
        self.command("run", name, source, &format!("kind = 'embedded'\n{target}")).expect(0);
        block_on(async {
            let settings = toml::from_str(&target).unwrap();
            rows(&embedded::open(&settings, self.project.folder()).await.unwrap(), "things").await
        })
    }

    pub fn through_storage(&self, protocol: &str) -> Vec<String> {
        self.through_storage_with(protocol, "")
    }

    /// `more` ends the file of the job that writes.
    pub fn through_storage_with(&self, protocol: &str, more: &str) -> Vec<String> {
        let feed = format!("path = '{protocol}'\nprotocol = '{protocol}'");
        let target = format!("kind = 'storage'\nflush_ms = 10\n{feed}\n{more}");
        self.command("run", &format!("to-{protocol}"), "", &target).expect(0);
        self.rows(&format!("from-{protocol}"), &format!("kind = 'ticdc'\n{feed}"))
    }

    /// Both protocols give what the direct way does, which is `count` rows.
    #[track_caller]
    pub fn assert_same_every_way(&self, count: usize) {
        let direct = self.rows("direct", "");
        assert_eq!(direct.len(), count);
        for protocol in ["canal-json", "csv"] {
            assert_eq!(self.through_storage(protocol), direct, "{protocol}");
        }
    }

    pub fn write_schema(&self) {
        let target = "kind = 'embedded'\npath = 'unused'\nschema = 'schema.sql'";
        self.project.write("schema.sql", self.command("schema", "schema", "", target).stdout);
    }
}
