//! Spanner DDL for a live source's tables, with notes on all that does not carry over.
//!
//! Types are chosen so that every value arrives unchanged. Foreign keys are added after all tables
//! exist, so that cycles need no care.

mod constraints;
mod design;
mod names;
mod types;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;

pub use types::{fits_numeric, key_type, spanner_type};

use crate::db::driver::{Object, Table};
use crate::model::{Dialect, KeyPart, Schema};
use design::Design;
use names::Names;

/// A source table, and where the mapping sends it.
#[derive(Clone, Debug)]
pub struct Placement {
    pub source: Arc<Table>,
    /// The target table.
    pub name: String,
    pub columns: Vec<Placed>,
    /// The mapping keeps only some of its rows.
    pub filtered: bool,
}

/// A column of the target table.
#[derive(Clone, Debug)]
pub struct Placed {
    pub name: String,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// The source table's column at this position.
    Column(usize),
    /// The row's number in a table without a key.
    Ordinal,
    Shard,
    /// A key that the mapping makes up.
    Synthetic,
    /// An expression, which may stand in for the source's column at `replaces`.
    Computed {
        replaces: Option<usize>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub dialect: Dialect,
    /// Interleaves each table whose key starts with a foreign key to its parent's key.
    pub interleave: bool,
    /// Decimal columns of no declared precision that hold values too wide for `NUMERIC`, by the
    /// source's table and position.
    pub wide: BTreeSet<(String, usize)>,
}

/// When a statement is best applied. The copy runs faster before the last two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Tables,
    Indexes,
    Constraints,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Statement {
    pub phase: Phase,
    /// The target table that it is for.
    pub table: String,
    /// The schema, table, index or foreign key that it creates.
    pub creates: String,
    /// Without a closing semicolon.
    pub sql: String,
    #[serde(skip)]
    pub rule: Option<Rule>,
}

/// What a statement makes its table enforce, by the target's names.
#[derive(Clone, Debug, PartialEq)]
pub enum Rule {
    Unique { columns: Vec<String> },
    Reference { columns: Vec<String>, parent: String, parent_columns: Vec<String> },
}

#[derive(Clone, Debug, Default)]
pub struct Script {
    /// In an order that Spanner accepts.
    pub statements: Vec<Statement>,
    pub notes: Notes,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Note {
    pub message: String,
    /// The source's tables, columns or other objects that it is true of.
    pub places: Vec<String>,
}

/// What the DDL leaves out or changes, grouped by cause.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub struct Notes(pub Vec<Note>);

impl Notes {
    pub fn add(&mut self, message: impl AsRef<str>, place: impl fmt::Display) {
        let (message, place) = (message.as_ref(), place.to_string());
        match self.0.iter_mut().find(|note| note.message == message) {
            Some(note) => note.places.push(place),
            None => self.0.push(Note { message: message.to_owned(), places: vec![place] }),
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.places.iter().try_for_each(|place| write!(f, "\n    {place}"))
    }
}

/// The DDL for these tables. Of several that share a target table, the first defines it.
pub fn convert(placements: &[Placement], objects: &[Object], options: &Options) -> Script {
    let mut notes = Notes::default();
    let mut designs = design::tables(placements, options, &mut notes);
    let mut names = Names::beside(&designs, options.dialect, &mut notes);
    let links = constraints::links(&mut designs, options, &mut notes);
    designs.sort_by_key(|design| design.depth);

    let dialect = options.dialect;
    let mut statements = Vec::new();
    let mut schemas = BTreeSet::new();
    for design in &designs {
        if let Some((schema, _)) = design.name().split_once('.')
            && schemas.insert(schema.to_lowercase())
        {
            let sql = format!("CREATE SCHEMA IF NOT EXISTS {}", dialect.quote(schema));
            statements.push(design.statement(Phase::Tables, schema, sql));
        }
        statements.push(design.statement(Phase::Tables, design.name(), design.create(dialect)));
    }
    for design in &designs {
        statements.extend(constraints::indexes(design, dialect, &mut names, &mut notes));
    }
    statements.extend(links.iter().map(|link| link.add(dialect, &mut names, &mut notes)));
    for Object { kind, name } in objects {
        notes.add(format!("Not carried over ({kind}):"), name);
    }
    Script { statements, notes }
}

impl Script {
    /// The statements whose table, index or foreign key `target` does not have yet.
    pub fn missing_from<'a>(&'a self, target: &'a Schema) -> impl Iterator<Item = &'a Statement> {
        self.statements.iter().filter(|statement| {
            let Some(table) = target.table(&statement.table) else { return true };
            let is_it = |name: &str| {
                let name = name.rsplit('.').next().unwrap_or(name);
                name.eq_ignore_ascii_case(&statement.creates)
            };
            match statement.phase {
                Phase::Tables => false,
                Phase::Indexes => !table.indexes.iter().any(|index| is_it(&index.name)),
                Phase::Constraints => !table.foreign_keys.iter().any(|key| is_it(&key.name)),
            }
        })
    }
}

impl Design<'_> {
    fn names(&self, parts: &[KeyPart]) -> Vec<String> {
        parts.iter().map(|part| self.columns[part.column].name.clone()).collect()
    }

    fn statement(&self, phase: Phase, creates: &str, sql: String) -> Statement {
        Statement { phase, table: self.name().into(), creates: creates.into(), sql, rule: None }
    }
}

#[cfg(test)]
mod tests;
