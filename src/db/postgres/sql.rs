//! Names and literals as PostgreSQL spells them.

use crate::db::driver::{Aggregate, Column};
use crate::model::Dialect;

pub fn name(name: &str) -> String {
    Dialect::PostgreSql.quote(name)
}

/// Every session has `standard_conforming_strings` on, so only the quote is special.
pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// An aggregate's SQL, with `{}` for the column, unless the server's value is not the driver's.
pub fn aggregate(aggregate: Aggregate, column: &Column) -> Option<&'static str> {
    let family = column.declared.split('(').next().unwrap_or_default();
    match (aggregate, family) {
        (Aggregate::Rows, _) => aggregate.standard_sql(),
        // The driver gives a large object's bytes, where the server sees its number.
        _ if super::large_objects::is_adopted(column) => None,
        (Aggregate::Sum, "oid" | "bit") => None,
        // In a database of the encoding SQL_ASCII, `char_length` counts bytes. Text that refers to a
        // `char(n)` arrives without trailing spaces.
        (Aggregate::TrimmedCharacters, "character varying" | "text")
            if !column.declared.ends_with(']') =>
        {
            Some("SUM(length(convert_to(rtrim({}), 'UTF8'), 'UTF8'))")
        }
        (Aggregate::Bytes, "bytea") => Some("SUM(OCTET_LENGTH({}))"),
        (Aggregate::Microseconds, _) => Some("SUM(extract(epoch FROM {}) * 1000000)"),
        (Aggregate::Days, _) => Some("SUM({} - DATE '1970-01-01')"),
        _ => aggregate.standard_sql(),
    }
}
