//! Values as the parameters of a statement.

use chrono::{DateTime, Datelike, Timelike};
use mysql_common::Value as Sent;

use crate::db::driver::{Column, Kind};
use crate::db::mysql::types::family;
use crate::model::{Timestamp, Value};

/// What stands for a value that is compared with the column. The server would compare a bare
/// parameter with a `DECIMAL` as a float, and with bytes as text.
pub fn compared(column: &Column) -> String {
    match (&column.kind, family(&column.declared)) {
        (Kind::Decimal { scale, .. }, "decimal") => format!("CAST(? AS DECIMAL(65, {scale}))"),
        (Kind::Bytes { .. }, _) => "CAST(? AS BINARY)".to_owned(),
        _ => "?".to_owned(),
    }
}

/// The nearest to `value` that the column takes. Its caller reads back what was stored.
pub fn parameter(column: &Column, value: Value<'_>) -> Sent {
    let is_number = matches!(column.kind, Kind::Bool | Kind::Int | Kind::Decimal { .. });
    match (&column.kind, value) {
        (_, Value::Null) => Sent::NULL,
        (_, Value::Bytes(bytes)) => Sent::Bytes(bytes.to_vec()),
        (_, Value::Bool(truth)) if is_number => Sent::Int(truth.into()),
        (_, Value::Int(number)) if is_number => Sent::Int(number),
        (_, Value::Text(truth @ ("true" | "false"))) if is_number => {
            Sent::Int((truth == "true").into())
        }
        // A `BIT` would take text as its bytes.
        (_, Value::Text(text) | Value::Decimal(text) | Value::Json(text)) if is_number => {
            text.parse().map_or_else(|_| text.into(), Sent::UInt)
        }
        (Kind::Float32, Value::Float(number)) => Sent::Double((number as f32).into()),
        (Kind::Float32, Value::Text(text) | Value::Decimal(text)) => {
            text.parse::<f32>().map_or_else(|_| text.into(), |it| Sent::Double(it.into()))
        }
        (Kind::Float32, Value::Float32(number)) => Sent::Double(number.into()),
        (Kind::Float, Value::Float(number)) => Sent::Double(number),
        (Kind::Date | Kind::Timestamp, Value::Timestamp(at)) => instant(at),
        (Kind::Date | Kind::Timestamp, Value::Text(text)) => {
            Timestamp::parse(text).map_or_else(|| text.into(), instant)
        }
        (_, Value::Text(text) | Value::Decimal(text) | Value::Json(text)) => text.into(),
        (_, Value::Array(elements)) if family(&column.declared) == "set" => {
            let label = |it| if let Value::Text(text) = it { text } else { "" };
            Vec::from_iter(elements.iter().map(label)).join(",").into()
        }
        (_, Value::Array(_)) => {
            let mut text = Vec::new();
            crate::format::json::write_value(value, &mut text);
            Sent::Bytes(text)
        }
        _ => value.to_string().into(),
    }
}

fn instant(at: Timestamp) -> Sent {
    let Some(it) = DateTime::from_timestamp(at.seconds(), at.nanos()) else {
        return at.to_string().into();
    };
    let [month, day, hour, minute, second] =
        [it.month(), it.day(), it.hour(), it.minute(), it.second()].map(|part| part as u8);
    Sent::Date(it.year() as u16, month, day, hour, minute, second, at.nanos() / 1_000)
}
