//! Names and literals as PostgreSQL spells them.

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
