//! Columns that refer to large objects, whose bytes arrive in place of their numbers.
//!
//! Nothing in the catalog tells such an `oid` from a plain number, so the column's values decide.
//! No change of an object is in the log, so a table that refers to any is scanned for changes.

use super::error::PostgresError;
use super::{Postgres, sql};
use crate::db::driver::{Column, Kind};

const DECLARED: &str = "large object";

/// Where a column's type has an `oid`.
#[derive(Clone, Copy, PartialEq)]
pub enum Nesting {
    Plain,
    Array,
    /// In a composite, or an array of several dimensions.
    Deep,
}

/// What the numbers in a column are.
#[derive(Clone, Copy, PartialEq)]
pub enum Contents {
    /// It has none yet.
    Empty,
    /// None of them names a large object.
    Numbers,
    Objects,
}

impl Postgres {
    pub(super) async fn contents(
        &self,
        table: &str,
        column: &str,
        nesting: Nesting,
    ) -> Result<Contents, PostgresError> {
        let column = sql::name(column);
        let number = match nesting {
            Nesting::Plain => format!("t.{column}::oid"),
            Nesting::Array => format!("unnest(t.{column})::oid"),
            Nesting::Deep => format!("(regexp_matches(t.{column}::text, '\\d{{1,10}}', 'g'))[1]"),
        };
        let numbers = format!("(SELECT {number}::int8 FROM {table} t) numbers(n)");
        let query = format!(
            "SELECT CASE
                WHEN EXISTS (SELECT FROM {numbers} JOIN pg_largeobject_metadata m ON m.oid::int8 = n)
                    THEN 'objects'
                WHEN EXISTS (SELECT FROM {numbers} WHERE n IS NOT NULL) THEN 'numbers' END"
        );
        Ok(match self.scan(query).await?.as_str() {
            "objects" => Contents::Objects,
            "numbers" => Contents::Numbers,
            _ => Contents::Empty,
        })
    }
}

/// Makes the column give its objects' bytes.
pub fn adopt(column: &mut Column) {
    let bytes = Kind::Bytes { length: None };
    (column.declared, column.kind) = match column.kind {
        Kind::Array(_) => (format!("{DECLARED}[]"), Kind::Array(Box::new(bytes))),
        _ => (DECLARED.to_owned(), bytes),
    };
}

pub fn is_adopted(column: &Column) -> bool {
    column.declared.starts_with(DECLARED)
}

/// What to select for such a column of the table `t`. An object that is gone stays a number.
pub fn expression(column: &Column) -> String {
    let bytes = |number: &str| {
        format!(
            "coalesce((SELECT lo_get(m.oid)::text FROM pg_largeobject_metadata m \
             WHERE m.oid = {number}), {number}::text)"
        )
    };
    let name = format!("t.{}", sql::name(&column.name));
    match column.kind {
        Kind::Array(_) => format!(
            "CASE WHEN array_ndims({name}) = 1 AND array_lower({name}, 1) = 1 THEN ARRAY(
                SELECT {} FROM unnest({name}) WITH ORDINALITY u(number, place) ORDER BY u.place
            )::text ELSE {name}::text END",
            bytes("u.number")
        ),
        _ => bytes(&name),
    }
}
