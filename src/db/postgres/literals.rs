//! Values back into SQL, whether the source gave them or the target holds them.

use std::fmt::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::value::RawValue;

use super::error::PostgresError;
use super::{encoding, sql};
use crate::db::driver::{Column, Kind};
use crate::model::Value;

const UUID_BYTES: usize = 16;

/// The type that a column and its literals must be cast to before they are compared.
///
/// A bare literal takes the type of its operator. That is no type at all for a composite or a
/// domain over an enum, and `oid` for the likes of `regclass`. Other built-in types are left bare,
/// since a cast would round or cut the literal to the column's size.
pub fn cast(column: &Column) -> Option<&str> {
    let declared = column.declared.as_str();
    (schema(column).is_some() || declared.starts_with("reg")).then_some(declared)
}

/// The schema of a type that is not built in, as SQL.
pub fn schema(column: &Column) -> Option<&str> {
    let mut is_quoted = false;
    let is_dot = |letter| {
        is_quoted ^= letter == '"';
        letter == '.' && !is_quoted
    };
    column.declared.split_once(is_dot).map(|(schema, _)| schema)
}

/// The literal that equals `value` in this column. If the server then refuses it, no row has it.
pub fn literal(column: &Column, value: Value<'_>) -> Result<String, PostgresError> {
    let is_string = ["text", "character"].iter().any(|it| column.declared.starts_with(it));
    let spelled = match (&column.kind, value) {
        (_, Value::Null) => return Ok("NULL".to_owned()),
        (_, Value::Bytes(bytes)) if column.declared == "uuid" && bytes.len() == UUID_BYTES => {
            Some(hex::encode(bytes))
        }
        (Kind::Text { .. } | Kind::Json | Kind::Array(_), Value::Bytes(bytes)) => {
            match std::str::from_utf8(bytes) {
                Ok(plain) => text(&column.kind, Value::Text(plain)),
                Err(_) => return Ok(escaped(encoding::unmark(bytes))),
            }
        }
        // Many strings give the same number or instant.
        (_, Value::Float32(_) | Value::Float(_) | Value::Timestamp(_)) if is_string => None,
        (kind, value) => text(kind, value),
    };
    spelled.map(|text| sql::literal(&text)).ok_or_else(|| PostgresError::Unfit {
        cause: format!(
            "rows cannot be looked up by `{}` ({}), since the target holds it as a type that does \
             not tell the source's value",
            column.name, column.declared
        ),
        remedy: "Give the column the type that `spanferry schema` prints".into(),
    })
}

fn escaped(bytes: &[u8]) -> String {
    let mut literal = String::from("E'");
    bytes.iter().for_each(|byte| _ = write!(literal, "\\x{byte:02x}"));
    literal + "'"
}

/// `None` if it cannot be told which value of this kind is meant.
pub fn text(kind: &Kind, value: Value<'_>) -> Option<String> {
    Some(match (kind, value) {
        (Kind::Bytes { .. }, Value::Bytes(bytes)) => format!("\\x{}", hex::encode(bytes)),
        (Kind::Bytes { .. }, Value::Text(plain)) => format!("\\x{}", hex::encode(plain)),
        (Kind::Array(kind), Value::Array(elements)) => {
            let element = |value: Value<'_>| match value {
                Value::Null => Some(None),
                value => text(kind, value).map(Some),
            };
            array(elements.iter().map(element).collect::<Option<_>>()?)
        }
        // An array in a key of the target is JSON.
        (Kind::Array(kind), Value::Text(plain) | Value::Json(plain)) => {
            match serde_json::from_str::<Vec<&RawValue>>(plain) {
                Ok(elements) => array(elements.iter().map(|it| from_json(kind, it)).collect()),
                Err(_) => plain.to_owned(),
            }
        }
        (Kind::Bytes { .. } | Kind::Array(_), _) | (_, Value::Bytes(_) | Value::Array(_)) => {
            return None;
        }
        (Kind::Int | Kind::Bool, Value::Decimal(digits)) if digits.contains('.') => {
            digits.trim_end_matches('0').trim_end_matches('.').to_owned()
        }
        (_, Value::Text(plain)) => plain.to_owned(),
        (Kind::Date | Kind::Timestamp, Value::Date(_) | Value::Timestamp(_)) => value.to_string(),
        (Kind::Date | Kind::Timestamp, _) => return None,
        (Kind::Int | Kind::Decimal { .. } | Kind::Float32 | Kind::Float, Value::Bool(truth)) => {
            u8::from(truth).to_string()
        }
        _ => value.to_string(),
    })
}

/// An element's text; `None` for `NULL`.
fn from_json(kind: &Kind, element: &RawValue) -> Option<String> {
    let raw = Some(element.get()).filter(|&raw| raw != "null")?;
    let plain = serde_json::from_str::<String>(raw).ok().filter(|_| *kind != Kind::Json);
    let Some(plain) = plain else { return Some(raw.to_owned()) };
    match kind {
        Kind::Bytes { .. } if let Ok(bytes) = BASE64_STANDARD.decode(&plain) => {
            text(kind, Value::Bytes(&bytes))
        }
        _ => Some(plain),
    }
}

fn array(elements: Vec<Option<String>>) -> String {
    let quoted = |text: String| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));
    let elements = elements.into_iter().map(|it| it.map_or("NULL".to_owned(), quoted));
    format!("{{{}}}", elements.collect::<Vec<_>>().join(","))
}
