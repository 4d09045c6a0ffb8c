//! Serde for rows in checkpoints. Packed bytes may differ between releases, so each value is stored
//! with its type.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::model::{Date, Row, RowBuilder, RowView, Timestamp, Value};

/// Floats are kept as their bits, since JSON has no `NaN`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Cell {
    Null,
    Bool(bool),
    Int(i64),
    Float32(u32),
    Float(u64),
    Decimal(String),
    Text(String),
    Bytes(Vec<u8>),
    Date(i32),
    Timestamp(i64, u32),
    Json(String),
    Array(Vec<Cell>),
}

fn spell(row: RowView<'_>) -> Vec<Cell> {
    let cell = |value| match value {
        Value::Null => Cell::Null,
        Value::Bool(value) => Cell::Bool(value),
        Value::Int(value) => Cell::Int(value),
        Value::Float32(value) => Cell::Float32(value.to_bits()),
        Value::Float(value) => Cell::Float(value.to_bits()),
        Value::Decimal(text) => Cell::Decimal(text.to_owned()),
        Value::Text(text) => Cell::Text(text.to_owned()),
        Value::Bytes(bytes) => Cell::Bytes(bytes.to_owned()),
        Value::Date(date) => Cell::Date(date.days()),
        Value::Timestamp(instant) => Cell::Timestamp(instant.seconds(), instant.nanos()),
        Value::Json(text) => Cell::Json(text.to_owned()),
        Value::Array(elements) => Cell::Array(spell(elements)),
    };
    row.iter().map(cell).collect()
}

fn pack(cells: &[Cell]) -> Row {
    let mut row = RowBuilder::default();
    for cell in cells {
        match cell {
            Cell::Null => row.push(Value::Null),
            Cell::Bool(value) => row.push(Value::Bool(*value)),
            Cell::Int(value) => row.push(Value::Int(*value)),
            Cell::Float32(bits) => row.push(Value::Float32(f32::from_bits(*bits))),
            Cell::Float(bits) => row.push(Value::Float(f64::from_bits(*bits))),
            Cell::Decimal(text) => row.push(Value::Decimal(text)),
            Cell::Text(text) => row.push(Value::Text(text)),
            Cell::Bytes(bytes) => row.push(Value::Bytes(bytes)),
            Cell::Date(days) => row.push(Value::Date(Date::from_days(*days))),
            Cell::Timestamp(seconds, nanos) => {
                row.push(Value::Timestamp(Timestamp::new(*seconds, *nanos)));
            }
            Cell::Json(text) => row.push(Value::Json(text)),
            Cell::Array(elements) => row.push(Value::Array(pack(elements).view())),
        }
    }
    row.finish()
}

/// For `#[serde(with)]` on an `Option<Row>`.
pub mod optional {
    use super::*;

    pub fn serialize<S: Serializer>(row: &Option<Row>, to: S) -> Result<S::Ok, S::Error> {
        row.as_ref().map(|row| spell(row.view())).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Row>, D::Error> {
        Ok(Option::<Vec<Cell>>::deserialize(from)?.as_deref().map(pack))
    }
}

/// For `#[serde(with)]` on a `Vec<Row>`.
pub mod many {
    use super::*;

    pub fn serialize<S: Serializer>(rows: &[Row], to: S) -> Result<S::Ok, S::Error> {
        to.collect_seq(rows.iter().map(|row| spell(row.view())))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Row>, D::Error> {
        Ok(Vec::<Vec<Cell>>::deserialize(from)?.iter().map(|cells| pack(cells)).collect())
    }
}
