//! Values as SQLite holds them, and what Spanner demands of each.

use std::fmt;

use rusqlite::types::{Assign, ToSql, ValueRef};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value as Json;

use super::numeric::Numeric;
use crate::model::{Date, Dialect, RowBuilder, Timestamp, Type, Value};

/// Why a column of this type cannot take the value, as the end of a sentence.
pub fn objection(kind: &Type, value: Value<'_>) -> Option<String> {
    let too_long = |size: usize, most: u32, unit: &str| {
        (size > most as usize).then(|| format!("has {size} {unit}, and the limit is {most}"))
    };
    let fits = match (kind, value) {
        (Type::String(most), Value::Text(text)) => {
            let most = most.unwrap_or(Type::MAX_CHARACTERS);
            return too_long(text.chars().count(), most, "characters");
        }
        (Type::Bytes(most), Value::Bytes(bytes)) => {
            return too_long(bytes.len(), most.unwrap_or(Type::MAX_BYTES), "bytes");
        }
        (Type::Array(of), Value::Array(elements)) => {
            let size = elements.packed().len();
            let element = elements.iter().find_map(|element| objection(of, element));
            return element.or_else(|| too_long(size, Type::MAX_BYTES, "bytes"));
        }
        (Type::Json, Value::Json(text)) if serde_json::from_str::<Normal>(text).is_ok() => {
            return too_long(text.len(), Type::MAX_BYTES, "bytes");
        }
        (Type::Numeric, Value::Decimal(text)) => Numeric::parse(text).is_some(),
        (Type::Date, Value::Date(date)) => date.fits_spanner(),
        (Type::Timestamp, Value::Timestamp(instant)) => instant.fits_spanner(),
        (Type::Uuid, Value::Text(text)) => {
            text.split('-').map(str::len).eq([8, 4, 4, 4, 12])
                && text.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
        }
        (_, Value::Null)
        | (Type::Bool, Value::Bool(_))
        | (Type::Int64, Value::Int(_))
        | (Type::Float32, Value::Float32(_))
        | (Type::Float64, Value::Float(_)) => true,
        _ => false,
    };
    (!fits).then(|| format!("is no valid {}", Dialect::GoogleSql.spell(kind)))
}

/// The column type that makes SQLite keep each value as it is given.
pub fn affinity(kind: &Type) -> &'static str {
    match kind {
        Type::Bool | Type::Int64 => "INTEGER",
        // `REAL` would lose the sign of zero.
        Type::Float32 | Type::Float64 | Type::Bytes(_) => "BLOB",
        _ => "TEXT",
    }
}

/// A value on its way into SQLite.
pub enum Stored<'a> {
    Borrowed(ValueRef<'a>),
    Text(String),
}

impl ToSql for Stored<'_> {
    fn to_sql(&self, place: Assign) -> rusqlite::Result<()> {
        match self {
            Self::Borrowed(value) => value.to_sql(place),
            Self::Text(text) => text.to_sql(place),
        }
    }
}

pub fn store(value: Value<'_>) -> Stored<'_> {
    let text = Stored::Text;
    let borrowed = match value {
        Value::Null => ValueRef::Null,
        Value::Bool(flag) => ValueRef::Integer(flag.into()),
        Value::Int(number) => ValueRef::Integer(number),
        Value::Float32(number) => return store(Value::Float(number.into())),
        // SQLite would turn it into `NULL`.
        Value::Float(number) if number.is_nan() => ValueRef::Text(b"NaN"),
        Value::Float(number) => ValueRef::Real(number),
        Value::Text(text) => ValueRef::Text(text.as_bytes()),
        Value::Bytes(bytes) => ValueRef::Blob(bytes),
        Value::Decimal(digits) => {
            let exact = Numeric::parse(digits);
            return text(exact.map_or(digits.to_owned(), |exact| exact.to_string()));
        }
        Value::Json(document) => {
            let normal = serde_json::from_str(document).map(|Normal(json)| json.to_string());
            return text(normal.unwrap_or_else(|_| document.to_owned()));
        }
        Value::Date(_) | Value::Timestamp(_) => return text(value.to_string()),
        Value::Array(elements) => {
            return text(elements.iter().map(element).collect::<Json>().to_string());
        }
    };
    Stored::Borrowed(borrowed)
}

/// An array is a JSON list of what its elements are stored as, with bytes in hex.
fn element(value: Value<'_>) -> Json {
    match store(value) {
        Stored::Text(text) => text.into(),
        Stored::Borrowed(ValueRef::Integer(number)) => number.into(),
        Stored::Borrowed(ValueRef::Real(number)) if number.is_finite() => number.into(),
        Stored::Borrowed(ValueRef::Real(number)) => number.to_string().into(),
        Stored::Borrowed(ValueRef::Text(text)) => String::from_utf8_lossy(text).into(),
        Stored::Borrowed(ValueRef::Blob(bytes)) => hex::encode(bytes).into(),
        _ => Json::Null,
    }
}

/// Appends a stored value to a row. `None` if it is not of that type.
pub fn load(row: &mut RowBuilder, kind: &Type, stored: ValueRef<'_>) -> Option<()> {
    let value = match (kind, stored) {
        (_, ValueRef::Null) => Value::Null,
        (Type::Bool, ValueRef::Integer(flag)) => Value::Bool(flag != 0),
        (Type::Int64, ValueRef::Integer(number)) => Value::Int(number),
        (Type::Float32, ValueRef::Real(number)) => Value::Float32(number as f32),
        (Type::Float64, ValueRef::Real(number)) => Value::Float(number),
        (Type::Bytes(_), ValueRef::Blob(bytes)) => Value::Bytes(bytes),
        (_, ValueRef::Text(text)) => return load_text(row, kind, std::str::from_utf8(text).ok()?),
        _ => return None,
    };
    row.push(value);
    Some(())
}

fn load_text(row: &mut RowBuilder, kind: &Type, text: &str) -> Option<()> {
    match kind {
        Type::Float32 | Type::Float64 => load(row, kind, ValueRef::Real(text.parse().ok()?))?,
        Type::Bytes(_) => row.push(Value::Bytes(&hex::decode(text).ok()?)),
        Type::Numeric => row.push(Value::Decimal(text)),
        Type::Date => row.push(Value::Date(Date::parse(text)?)),
        Type::Timestamp => row.push(Value::Timestamp(Timestamp::parse(text)?)),
        Type::Json => row.push(Value::Json(text)),
        Type::String(_) | Type::Uuid | Type::Other(_) => row.push(Value::Text(text)),
        Type::Array(of) => {
            let mut elements = RowBuilder::default();
            for element in serde_json::from_str::<Vec<Json>>(text).ok()? {
                let stored = match &element {
                    Json::String(text) => ValueRef::Text(text.as_bytes()),
                    Json::Number(number) if number.is_f64() => ValueRef::Real(number.as_f64()?),
                    Json::Number(number) => ValueRef::Integer(number.as_i64()?),
                    _ => ValueRef::Null,
                };
                load(&mut elements, of, stored)?;
            }
            row.push(Value::Array(elements.view()));
        }
        Type::Bool | Type::Int64 | Type::PgNumeric => return None,
    }
    Some(())
}

/// Appends one part of a key, as bytes that sort as Spanner sorts it. No part starts with 0xFF.
pub fn write_key_part(out: &mut Vec<u8>, value: Value<'_>, descending: bool) {
    let start = out.len();
    out.push(if value.is_null() { 1 } else { 2 });
    let signed = |out: &mut Vec<u8>, number: i64| out.extend((number ^ i64::MIN).to_be_bytes());
    let escaped = |out: &mut Vec<u8>, bytes: &[u8]| {
        for run in bytes.split_inclusive(|&byte| byte == 0) {
            out.extend_from_slice(run);
            out.extend(run.ends_with(&[0]).then_some(0xFF));
        }
        out.extend([0, 1]);
    };
    match value {
        Value::Bool(flag) => out.push(flag.into()),
        Value::Int(number) => signed(out, number),
        Value::Float(number) if number.is_nan() => signed(out, i64::MIN),
        Value::Float(number) => {
            let size = number.abs().to_bits().cast_signed();
            signed(out, if number < 0.0 { -size } else { size });
        }
        Value::Decimal(digits) => {
            let billionths = Numeric::parse(digits).map_or(i128::MIN, Numeric::billionths);
            out.extend((billionths ^ i128::MIN).to_be_bytes());
        }
        Value::Text(text) => escaped(out, text.as_bytes()),
        Value::Bytes(bytes) => escaped(out, bytes),
        Value::Date(date) => signed(out, date.days().into()),
        Value::Timestamp(instant) => {
            signed(out, instant.seconds());
            out.extend(instant.nanos().to_be_bytes());
        }
        Value::Null | Value::Float32(_) | Value::Json(_) | Value::Array(_) => {}
    }
    if descending {
        out[start..].iter_mut().for_each(|byte| *byte = !*byte);
    }
}

/// JSON as Spanner keeps it: keys are sorted, and the first of two equal ones stays.
struct Normal(Json);

impl<'de> Deserialize<'de> for Normal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Normalizer).map(Self)
    }
}

struct Normalizer;

macro_rules! visit_scalars {
    ($($method:ident: $scalar:ty),*) => {
        $(fn $method<E>(self, scalar: $scalar) -> Result<Json, E> { Ok(scalar.into()) })*
    };
}

impl<'de> Visitor<'de> for Normalizer {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Json, A::Error> {
        let elements = std::iter::from_fn(|| list.next_element().transpose());
        elements.map(|element| element.map(|Normal(json)| json)).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Json, A::Error> {
        let mut object = serde_json::Map::new();
        while let Some((key, Normal(value))) = entries.next_entry::<String, _>()? {
            object.entry(key).or_insert(value);
        }
        object.sort_keys();
        Ok(Json::Object(object))
    }
}
