//! Names, literals and log positions as PostgreSQL spells them.

use super::error::PostgresError;
use crate::model::Dialect;
use crate::source::live::LogPosition;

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

pub fn lsn(position: &LogPosition) -> Result<u64, PostgresError> {
    let half = |hex| u32::from_str_radix(hex, 16).ok().map(u64::from);
    let halves = position.0.split_once('/').and_then(|(high, low)| half(high).zip(half(low)));
    halves.map(|(high, low)| high << 32 | low).ok_or_else(|| {
        PostgresError::Settings(format!(
            "the job's position {position} is no LSN; `spanferry reset` starts the job over"
        ))
    })
}

pub fn position(lsn: u64) -> LogPosition {
    LogPosition(crate::model::lsn_text(lsn))
}
