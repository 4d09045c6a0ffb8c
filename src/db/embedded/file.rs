//! The SQLite file: its format, the DDL that it remembers, and its transactions.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};

use super::catalog::Definitions;
use super::commit::Commit;
use super::ddl::{self, Declarations};
use super::migrate::{Drops, Migration};
use super::rows::Rows;
use crate::db::target::TargetError;
use crate::model::{Mutation, Table, Timestamp};

/// "SpFy".
const APPLICATION_ID: i32 = 0x5370_4679;
const FORMAT_VERSION: i32 = 1;

/// `clock` is the last commit's time in microseconds, and `revision` counts schema changes.
/// `declared` and `altered` are JSON lists of statements: the schema file's, and those run since.
const STATE_TABLE: &str = "CREATE TABLE __state (clock INTEGER, sequence INTEGER, \
    revision INTEGER, declared TEXT, altered TEXT); INSERT INTO __state VALUES (0, 0, 0, '[]', '[]')";

pub struct File {
    sqlite: Connection,
    catalog: Definitions,
    revision: i64,
}

/// The database within one SQLite transaction.
pub struct Snapshot<'a> {
    pub sqlite: &'a Connection,
    pub catalog: &'a Definitions,
    /// It moves with every commit and schema change, by any process.
    pub clock: i64,
    /// How many values all sequences have given.
    pub sequence: Cell<i64>,
}

#[derive(Clone, Copy)]
pub enum Access {
    Read,
    Write,
}

impl File {
    pub fn new(sqlite: Connection) -> Result<Self, TargetError> {
        sqlite.busy_timeout(Duration::from_secs(10))?;
        sqlite.set_prepared_statement_cache_capacity(1_024);
        let number = |sql: &str| sqlite.query_row(sql, [], |row| row.get::<_, i32>(0));
        sqlite.execute_batch("BEGIN IMMEDIATE")?;
        if number("SELECT count(*) FROM sqlite_schema")? == 0 {
            sqlite.execute_batch(&format!(
                "PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; \
                 {STATE_TABLE}"
            ))?;
        }
        sqlite.execute_batch("COMMIT")?;
        match (number("PRAGMA application_id")?, number("PRAGMA user_version")?) {
            (APPLICATION_ID, FORMAT_VERSION) => {}
            (APPLICATION_ID, version) => {
                return Err(TargetError::Settings(format!(
                    "it has format version {version}, and this release reads {FORMAT_VERSION}; \
                     use the release that wrote it"
                )));
            }
            _ => {
                let message = "it is another program's database; choose another target.path";
                return Err(TargetError::Settings(message.into()));
            }
        }
        // With a write-ahead log, someone who looks at the rows does not hold up the job.
        sqlite.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
        Ok(Self { sqlite, catalog: Definitions::default(), revision: 0 })
    }

    /// Keeps what `work` wrote only if it succeeds.
    pub fn transact<T>(
        &mut self,
        access: Access,
        work: impl FnOnce(&Snapshot<'_>) -> Result<T, TargetError>,
    ) -> Result<T, TargetError> {
        let result = self.begin(access).and_then(|snapshot| work(&snapshot));
        let result = result.and_then(|done| self.run("COMMIT").map(|()| done));
        if !self.sqlite.is_autocommit() {
            self.run("ROLLBACK")?;
        }
        result
    }

    fn run(&self, sql: &str) -> Result<(), TargetError> {
        self.sqlite.prepare_cached(sql)?.execute([])?;
        Ok(())
    }

    fn begin(&mut self, access: Access) -> Result<Snapshot<'_>, TargetError> {
        self.run(match access {
            Access::Read => "BEGIN",
            Access::Write => "BEGIN IMMEDIATE",
        })?;
        let state = "SELECT clock, sequence, revision FROM __state";
        let (clock, sequence, revision): (i64, i64, i64) =
            self.sqlite.prepare_cached(state)?.query_row([], |row| row.try_into())?;
        if revision != self.revision {
            let (declared, altered) = remembered(&self.sqlite)?;
            self.catalog = declare(&[declared, altered].concat())?.catalog();
            self.revision = revision;
        }
        let Self { sqlite, catalog, .. } = self;
        Ok(Snapshot { sqlite, catalog, clock, sequence: sequence.into() })
    }
}

impl<'a> Snapshot<'a> {
    pub fn rows(&self, table: &'a Table) -> Rows<'a> {
        Rows { sqlite: self.sqlite, table }
    }

    pub fn commit(&self, mutations: &[Mutation<'_>]) -> Result<Timestamp, TargetError> {
        let now = Timestamp::now().max(Timestamp::from_micros(self.clock + 1));
        let clock = now.seconds() * 1_000_000 + i64::from(now.nanos() / 1_000);
        let mut commit = Commit::new(self, self.catalog, now);
        mutations.iter().try_for_each(|mutation| commit.apply(mutation))?;
        commit.settle()?;
        let mut save = self.sqlite.prepare_cached("UPDATE __state SET clock = ?, sequence = ?")?;
        save.execute([clock, self.sequence.get()])?;
        Ok(now)
    }

    /// Runs statements on top of the schema file's.
    pub fn alter(&self, statements: &[String]) -> Result<(), TargetError> {
        let (declared, mut altered) = remembered(self.sqlite)?;
        let mut before = declare(&[&declared[..], &altered].concat())?;
        before.guards_views = true;
        let reached = self.migrate_by_steps(before, statements, &[]);
        reached.map_err(|error| explain(error, "the embedded target refused DDL"))?;
        altered.extend_from_slice(statements);
        self.remember(&declared, &altered)
    }

    /// Follows the schema file. Statements appended to it are run; any other edit is applied as
    /// the difference that it makes, unless that loses data.
    pub fn follow(&self, statements: &[String]) -> Result<(), TargetError> {
        let (declared, altered) = remembered(self.sqlite)?;
        match statements.strip_prefix(&declared[..]) {
            Some([]) => return Ok(()),
            Some(added) if !declared.is_empty() => {
                self.migrate_by_steps(declare(&declared)?, added, &altered)?;
            }
            _ => {
                let new = declare(&[statements, &altered[..]].concat())?.catalog();
                let (old, drops) = (self.catalog, Drops::Implied);
                Migration { snapshot: self, old, new: &new, renames: &[], drops }.run()?;
            }
        }
        self.remember(statements, &altered)
    }

    /// Runs the added statements between those declared so far and those that come after.
    fn migrate_by_steps(
        &self,
        mut so_far: Declarations,
        added: &[String],
        after: &[String],
    ) -> Result<(), TargetError> {
        let mut reached: Option<Definitions> = None;
        for step in ddl::steps(added) {
            so_far.renames.clear();
            so_far = declare_more(so_far, &step)?;
            let new = declare_more(so_far.clone(), after)?.catalog();
            let (old, renames) = (reached.as_ref().unwrap_or(self.catalog), &so_far.renames[..]);
            // A rename asks for no loss.
            let drops = if renames.is_empty() { Drops::Asked } else { Drops::Implied };
            Migration { snapshot: self, old, new: &new, renames, drops }.run()?;
            reached = Some(new);
        }
        Ok(())
    }

    fn remember(&self, declared: &[String], altered: &[String]) -> Result<(), TargetError> {
        let [declared, altered] = [declared, altered].map(|all| serde_json::json!(all).to_string());
        self.sqlite.execute(
            "UPDATE __state SET clock = clock + 1, revision = revision + 1, sequence = ?, \
             declared = ?, altered = ?",
            (self.sequence.get(), declared, altered),
        )?;
        Ok(())
    }
}

/// Turns a refusal of a schema change into an error of the settings, which starts with `what`.
pub fn explain(error: TargetError, what: &str) -> TargetError {
    match error {
        TargetError::Settings(why) => TargetError::Settings(format!("{what}: {why}")),
        TargetError::Refused { message, .. } => {
            TargetError::Settings(format!("{what}: a stored row does not fit it. {message}"))
        }
        other => other,
    }
}

/// What has been run on top of the schema file, if the database is there. It changes nothing.
pub fn altered(path: &Path) -> Option<Vec<String>> {
    // A read-only connection could not remove the log files that it makes.
    let sqlite = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE).ok()?;
    remembered(&sqlite).ok().map(|(_, altered)| altered)
}

fn remembered(sqlite: &Connection) -> Result<(Vec<String>, Vec<String>), TargetError> {
    let (declared, altered): (String, String) =
        sqlite.query_row("SELECT declared, altered FROM __state", [], |row| row.try_into())?;
    let read = |list: &str| {
        serde_json::from_str(list).map_err(|error| {
            TargetError::Failed(format!(
                "the embedded database's DDL is damaged ({error}); remove it"
            ))
        })
    };
    Ok((read(&declared)?, read(&altered)?))
}

pub fn declare(statements: &[String]) -> Result<Declarations, TargetError> {
    declare_more(Declarations::default(), statements)
}

fn declare_more(
    mut declarations: Declarations,
    statements: &[String],
) -> Result<Declarations, TargetError> {
    for statement in statements {
        declarations.apply(statement).map_err(|error| {
            let start: String = statement.chars().take(60).collect();
            TargetError::Settings(format!("in {start:?}, {error}"))
        })?;
    }
    Ok(declarations)
}
