//! A value as the template writes it, and the kind that tells its type where JSON does not.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::{Value as Kind, value::RawValue};

use crate::format::json;
use crate::model::{Date, RowBuilder, Timestamp, Value};

/// `hex` is how the template expects bytes from any source but PostgreSQL.
pub fn write(value: Value<'_>, hex: bool, out: &mut Vec<u8>) {
    match value {
        Value::Decimal(text) | Value::Json(text) => json::write(text, out),
        Value::Bytes(bytes) if hex => json::write(&hex::encode(bytes), out),
        Value::Date(date) if !date.fits_spanner() => json::write(&date.days(), out),
        Value::Timestamp(instant) if !instant.fits_spanner() => {
            json::write(&(instant.seconds(), instant.nanos()), out);
        }
        Value::Array(elements) => {
            json::write_array(elements.iter(), out, |element, out| write(element, hex, out));
        }
        _ => json::write_value(value, out),
    }
}

pub fn needs_kind(value: Value<'_>) -> bool {
    !matches!(value, Value::Null | Value::Bool(_) | Value::Int(_) | Value::Text(_))
}

/// A name, `null` where JSON tells the type, or for an array the kinds of its elements.
pub fn write_kind(value: Value<'_>, hex: bool, out: &mut Vec<u8>) {
    let name = match value {
        Value::Null | Value::Bool(_) | Value::Int(_) | Value::Text(_) => None,
        Value::Float32(_) => Some("float32"),
        Value::Float(_) => Some("float"),
        Value::Decimal(_) => Some("decimal"),
        Value::Bytes(_) => Some(if hex { "hex" } else { "base64" }),
        Value::Date(_) => Some("date"),
        Value::Timestamp(_) => Some("timestamp"),
        Value::Json(_) => Some("json"),
        Value::Array(elements) => {
            return json::write_array(elements.iter(), out, |element, out| {
                write_kind(element, hex, out);
            });
        }
    };
    json::write(&name, out);
}

/// Appends a value to `row`. One that a person has edited out of its kind is read as plain JSON.
pub fn read(value: &RawValue, kind: &Kind, row: &mut RowBuilder) -> Result<(), &'static str> {
    if let Kind::Array(kinds) = kind
        && let Ok(values) = serde_json::from_str::<Vec<&RawValue>>(value.get())
    {
        let mut elements = RowBuilder::default();
        for (index, value) in values.into_iter().enumerate() {
            read(value, kinds.get(index).unwrap_or(&Kind::Null), &mut elements)?;
        }
        row.push(Value::Array(elements.view()));
        return Ok(());
    }
    match kind.as_str().and_then(|kind| read_typed(value, kind, row)) {
        Some(()) => Ok(()),
        None => json::push(value.get(), row),
    }
}

fn read_typed(value: &RawValue, kind: &str, row: &mut RowBuilder) -> Option<()> {
    let (string, bytes);
    string = json::string(value);
    row.push(match (kind, string.as_deref()) {
        ("float32", text) => Value::Float32(text.unwrap_or(value.get()).parse().ok()?),
        ("float", text) => Value::Float(text.unwrap_or(value.get()).parse().ok()?),
        ("decimal", Some(text)) => Value::Decimal(text),
        ("json", Some(text)) => Value::Json(text),
        ("hex" | "base64", Some(text)) => {
            bytes = match kind {
                "hex" => hex::decode(text).ok()?,
                _ => BASE64_STANDARD.decode(text).ok()?,
            };
            Value::Bytes(&bytes)
        }
        ("date", Some(text)) => Value::Date(Date::parse(text)?),
        ("date", None) => Value::Date(Date::from_days(value.get().parse().ok()?)),
        ("timestamp", Some(text)) => Value::Timestamp(Timestamp::parse(text)?),
        ("timestamp", None) => {
            let (seconds, nanos) = serde_json::from_str(value.get()).ok()?;
            Value::Timestamp(Timestamp::new(seconds, nanos))
        }
        _ => return None,
    });
    Some(())
}
