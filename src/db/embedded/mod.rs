//! A SQLite file that takes Spanner's DDL and enforces Spanner's rules.

mod catalog;
mod cells;
mod commit;
mod database;
mod ddl;
mod expression;
mod file;
mod formula;
mod lexer;
mod migrate;
mod numeric;
mod rows;
mod types;

use std::path::Path;
use std::sync::Arc;

use rusqlite::Connection;
use serde::Deserialize;

use self::database::Database;
use self::ddl::Declarations;
use self::file::{Access, File, explain};
pub use self::formula::Formula;
use super::target::{Consistency, Target, TargetError, default_shadow_prefix, yes};
use crate::model::{Classify, ErrorClass, Schema};
use crate::store;

/// The `[target]` section for the embedded target.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The SQLite file, which is made if it is missing.
    pub path: String,
    /// A file of Spanner's GoogleSQL DDL.
    pub schema: String,
    #[serde(default = "default_shadow_prefix")]
    pub shadow_prefix: String,
    #[serde(default = "yes")]
    pub create_shadow_tables: bool,
    pub max_rows_per_second: Option<u32>,
    #[serde(default)]
    pub consistency: Consistency,
}

/// Opens or makes the file, and brings it in line with the schema file.
pub async fn open(settings: &Settings, base: &Path) -> Result<Arc<dyn Target>, TargetError> {
    let (_, statements) = read_schema_file(settings, base).await?;
    let path = base.join(&settings.path);
    let unusable = |why: &dyn std::fmt::Display| {
        let path = path.display();
        TargetError::Settings(format!("cannot use {path} as the embedded target: {why}"))
    };
    // SQLite gives its logs the database's own mode, and keeps its temporary files private.
    store::private::create_file(&path).map_err(|error| unusable(&error))?;
    let file = database::blocking(|| File::new(Connection::open(&path)?));
    let file = file.map_err(|error| match error {
        TargetError::Unavailable { .. } => error,
        TargetError::Settings(why) => unusable(&why),
        _ => unusable(&format_args!("{error}; choose another target.path")),
    })?;
    restrict(&path);
    let database = Database::new(file, true);
    database.transact(Access::Write, |snapshot| snapshot.follow(&statements)).map_err(|error| {
        let (schema, path) = (&settings.schema, path.display());
        match explain(error, &format!("{schema} has changed, and {path} cannot follow")) {
            TargetError::Settings(why) => TargetError::Settings(format!(
                "{why}. Undo the edit, or remove {path} and the job's state to start over"
            )),
            other => other,
        }
    })?;
    Ok(Arc::new(database))
}

/// Makes private a database that is known to be ours, and the files beside it.
fn restrict(database: &Path) {
    let Ok(database) = database.canonicalize() else { return };
    for suffix in ["", "-wal", "-shm", "-journal"] {
        let mut name = database.clone().into_os_string();
        name.push(suffix);
        store::private::restrict(name.as_ref());
    }
}

/// A database that lasts as long as the value.
pub fn in_memory(ddl: &str) -> Result<Arc<dyn Target>, TargetError> {
    let statements = Declarations::default().apply(ddl);
    let statements = statements.map_err(|error| TargetError::Settings(error.to_string()))?;
    let database = Database::new(File::new(Connection::open_in_memory()?)?, false);
    database.transact(Access::Write, |snapshot| snapshot.follow(&statements))?;
    Ok(Arc::new(database))
}

/// The tables of the schema file, with what `schema --apply` and the job have added. It writes
/// nothing.
pub async fn declared_schema(settings: &Settings, base: &Path) -> Result<Schema, TargetError> {
    let (declared, statements) = read_schema_file(settings, base).await?;
    let altered = file::altered(&base.join(&settings.path));
    // `open` reports an edit that does not fit the additions.
    let whole = altered.and_then(|altered| file::declare(&[statements, altered].concat()).ok());
    Ok(whole.unwrap_or(declared).catalog().schema())
}

async fn read_schema_file(
    settings: &Settings,
    base: &Path,
) -> Result<(Declarations, Vec<String>), TargetError> {
    if settings.path.is_empty() || settings.path.starts_with("gs://") {
        let message = "target.path must name a local file, such as \"shop.db\"";
        return Err(TargetError::Settings(message.into()));
    }
    let ddl =
        store::read_text(&settings.schema, base).await.map_err(|error| match error.class() {
            ErrorClass::Unavailable => TargetError::unavailable(error.to_string()),
            _ => TargetError::Settings(format!("target.schema: {error}")),
        })?;
    let mut declarations = Declarations::default();
    let statements = declarations.apply(&ddl);
    let statements = statements
        .map_err(|error| TargetError::Settings(format!("{}, {error}", settings.schema)))?;
    Ok((declarations, statements))
}
