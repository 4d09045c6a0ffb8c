//! One cell of a row.

use super::{Date, RowView, Timestamp};

/// One cell, borrowed from the [`Row`](super::Row) that holds it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Value<'a> {
    /// SQL's `NULL`.
    Null,
    /// True or false.
    Bool(bool),
    /// A whole number. Larger ones are [`Value::Decimal`].
    Int(i64),
    /// A 32-bit float.
    Float32(f32),
    /// A 64-bit float.
    Float(f64),
    /// An exact number as its digits. A source may use an exponent, or write `NaN`.
    Decimal(&'a str),
    /// Text. Times of day, intervals and dates outside the calendar are text too.
    Text(&'a str),
    /// Raw bytes.
    Bytes(&'a [u8]),
    /// A day.
    Date(Date),
    /// An instant.
    Timestamp(Timestamp),
    /// The text of a JSON document.
    Json(&'a str),
    /// The elements of an array.
    Array(RowView<'a>),
}

impl Value<'_> {
    /// Whether this is SQL's `NULL`.
    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }
}

/// The 16 bytes of a UUID as text: in lower case, with hyphens.
pub fn uuid_text(bytes: &[u8]) -> String {
    let mut text = hex::encode(bytes);
    [8, 13, 18, 23].into_iter().for_each(|at| text.insert(at, '-'));
    text
}

/// For people, in messages and reports: text is quoted and bytes are hex.
impl std::fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Value::Null => f.write_str("NULL"),
            Value::Bool(value) => value.fmt(f),
            Value::Int(value) => value.fmt(f),
            Value::Float32(value) => value.fmt(f),
            Value::Float(value) => value.fmt(f),
            Value::Decimal(text) | Value::Json(text) => f.write_str(text),
            Value::Text(text) => write!(f, "{text:?}"),
            Value::Bytes(bytes) => write!(f, "0x{}", hex::encode(bytes)),
            Value::Date(date) => date.fmt(f),
            Value::Timestamp(instant) => instant.fmt(f),
            Value::Array(elements) => write!(f, "[{elements}]"),
        }
    }
}
