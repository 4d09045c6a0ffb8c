//! As much of TiDB's DDL as it takes to tell what a statement leaves alone.

use std::ops::Range;

use crate::format::sql::{Cursor, Dialect, Name, Token, tokens_in};
use crate::format::ticdc::is_same_name;

/// One of the things that an `ALTER TABLE` does.
#[derive(Debug, PartialEq)]
pub enum Clause {
    /// It touches no value.
    Harmless,
    /// A column that is `NULL` in every row.
    AddsEmpty(String),
    /// Only the column's two definitions tell what it does.
    Modifies,
    Unknown,
}

/// What `ADD` can be followed by, other than a column or a partition.
const CONSTRAINTS: [&str; 8] =
    ["CHECK", "CONSTRAINT", "FOREIGN KEY", "FULLTEXT", "INDEX", "KEY", "PRIMARY KEY", "UNIQUE"];
/// How the clauses start that change an index, a default or an option, or only remove something.
const HARMLESS: [&str; 9] = [
    "ALGORITHM",
    "ALTER",
    "AUTO_INCREMENT",
    "COMMENT",
    "DROP",
    "LOCK",
    "RENAME INDEX",
    "RENAME KEY",
    "SHARD_ROW_ID_BITS",
];
/// Any of these gives a new column a value in the rows that are there.
const FILLING: [&str; 8] =
    ["AS", "AUTO_INCREMENT", "AUTO_RANDOM", "DEFAULT", "NOT", "PRIMARY", "SERIAL", "STORED"];

pub struct Statement(Vec<(Token, Range<usize>)>);

impl Statement {
    pub fn new(query: &str) -> Self {
        Self(tokens_in(query, Dialect { is_tidb: true, ..Dialect::default() }))
    }

    /// The parts between its commas and semicolons.
    fn parts(&self) -> impl Iterator<Item = Cursor<'_>> {
        let statements = Cursor(&self.0).split(';').into_iter();
        statements.flat_map(Cursor::list).filter(|part| !part.is_empty())
    }

    pub fn clauses(&self) -> Vec<Clause> {
        let of_part = |(index, mut part): (usize, Cursor<'_>)| {
            let is_start = part.take("ALTER TABLE") && part.table("").is_some();
            if is_start || index > 0 { clauses(part) } else { vec![Clause::Unknown] }
        };
        self.parts().enumerate().flat_map(of_part).collect()
    }

    /// Each table that it renames, with its new name. A bare name is in `database`.
    pub fn renames(&self, database: &str) -> Vec<(Name, Name)> {
        let rename = |mut part: Cursor<'_>| {
            let is_alter = part.take("ALTER TABLE");
            part.take_any(&["RENAME TABLE", "RENAME TABLES"]);
            let old = part.table(database)?;
            (!is_alter || part.take("RENAME")).then_some(())?;
            (part.take_any(&["TO", "AS"]) || is_alter).then_some(())?;
            Some((old, part.table(database)?))
        };
        self.parts().filter_map(rename).collect()
    }

    /// Whether it drops a column of this name, or renames one.
    pub fn removes(&self, name: &str) -> bool {
        (0..self.0.len()).any(|start| {
            let mut rest = Cursor(&self.0[start..]);
            rest.take_any(&["DROP", "CHANGE", "RENAME"])
                && column(&mut rest).is_some_and(|column| is_same_name(column, name))
        })
    }
}

/// One clause, or one for each column of `ADD COLUMN (a …, b …)`.
fn clauses(mut part: Cursor<'_>) -> Vec<Clause> {
    let clause = if part.has("PARTITION") {
        Clause::Unknown
    } else if part.take("ADD") {
        part.take("COLUMN");
        part.take("IF NOT EXISTS");
        let additions = part.group().map_or_else(|| vec![part], Cursor::list);
        return additions.into_iter().map(addition).collect();
    } else if part.take_any(&HARMLESS) {
        Clause::Harmless
    } else if part.take("MODIFY") {
        Clause::Modifies
    } else if part.take("CHANGE")
        && let (Some(old), Some(new)) = (column(&mut part), part.name())
        && is_same_name(old, new)
    {
        Clause::Modifies
    } else {
        Clause::Unknown
    };
    vec![clause]
}

/// What follows `ADD`: a constraint, or a column's name and definition.
fn addition(mut rest: Cursor<'_>) -> Clause {
    if rest.take_any(&CONSTRAINTS) {
        return Clause::Harmless;
    }
    let Some(name) = rest.name() else { return Clause::Unknown };
    while !rest.is_empty() {
        // Parentheses hold sizes, labels or a check, whose words say nothing of the column's value.
        if rest.take("DEFAULT NULL") || rest.group().is_some() {
            continue;
        }
        if rest.take_any(&FILLING) {
            return Clause::Unknown;
        }
        rest.value();
    }
    Clause::AddsEmpty(name.to_owned())
}

fn column<'a>(rest: &mut Cursor<'a>) -> Option<&'a str> {
    rest.take("COLUMN");
    rest.take("IF EXISTS");
    rest.name()
}
