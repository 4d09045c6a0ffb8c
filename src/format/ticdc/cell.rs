//! A value as the text that a protocol has for it, and back. Each error is a cause, for a letter.

use std::fmt::Write;

use base64::{Engine as _, prelude::BASE64_STANDARD};
use chrono::{DateTime, LocalResult, TimeZone};

use super::column::Kind;
use super::{BinaryEncoding, Encoding, Protocol, RecordError, Table};
use crate::format::json;
use crate::model::{Date, RowBuilder, Timestamp, Value};

const NO_LABELS: &str = "its schema file lists no labels, so only the csv protocol tells its value";

impl Encoding {
    /// Appends the text of a value of the column at `index`, or `NULL`.
    pub fn push_text(
        &self,
        table: &Table,
        index: usize,
        value: Value<'_>,
        row: &mut RowBuilder,
    ) -> Result<(), &'static str> {
        let (kind, is_csv) = (table.kinds[index], self.protocol == Protocol::Csv);
        let labels = table.columns[index].labels.as_deref().unwrap_or_default();
        let place = |label| labels.iter().position(|known| known == label).ok_or("it is no label");
        let mut spelt = String::new();
        let text = match (kind, value) {
            (_, Value::Null) => {
                row.push(Value::Null);
                return Ok(());
            }
            (Kind::Binary, Value::Bytes(bytes)) => self.spell_bytes(bytes, &mut spelt),
            (Kind::Binary, Value::Text(text)) => self.spell_bytes(text.as_bytes(), &mut spelt),
            (Kind::Enum | Kind::Set, Value::Text(text)) if !is_csv => {
                let number = match kind {
                    Kind::Enum if text.is_empty() => place(text).map_or(0, |at| at as u64 + 1),
                    Kind::Enum => place(text)? as u64 + 1,
                    _ if text.is_empty() => 0,
                    _ => text.split(',').try_fold(0, |bits, label| {
                        let bit = 1_u64.checked_shl(place(label)? as u32);
                        bit.map(|bit| bits | bit).ok_or("its set has more than 64 labels")
                    })?,
                };
                spelt = number.to_string();
                &spelt
            }
            (_, Value::Bytes(bytes)) => str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?,
            (_, Value::Decimal(text) | Value::Text(text) | Value::Json(text)) => text,
            (_, Value::Bool(value)) => ["0", "1"][usize::from(value)],
            (_, Value::Timestamp(instant)) => spell_time(instant, kind, &mut spelt),
            (_, Value::Array(all)) if all.iter().any(|one| one == Value::Json("null")) => {
                return Err("in a JSON array, its element `null` would be read as NULL");
            }
            (_, Value::Array(_)) => {
                let mut array = Vec::new();
                json::write_value(value, &mut array);
                spelt = String::from_utf8_lossy(&array).into_owned();
                &spelt
            }
            _ => {
                let _ = write!(spelt, "{value}");
                &spelt
            }
        };
        if is_csv && self.csv.reads_as_null(text, kind) {
            return Err("it would be read as NULL; choose another `csv.null`");
        }
        row.push(Value::Text(text));
        Ok(())
    }

    fn spell_bytes<'a>(&self, bytes: &[u8], out: &'a mut String) -> &'a str {
        *out = match (self.protocol, self.csv.binary_encoding_method) {
            (Protocol::CanalJson, _) => bytes.iter().copied().map(char::from).collect(),
            (Protocol::Csv, BinaryEncoding::Base64) => BASE64_STANDARD.encode(bytes),
            (Protocol::Csv, BinaryEncoding::Hex) => hex::encode(bytes),
        };
        out
    }

    /// Appends the value that `text` stands for. Text that is not of the column's type, such as a
    /// zero date, stays text for the converter to judge.
    pub(super) fn push_value(
        &self,
        table: &Table,
        index: usize,
        text: Option<&str>,
        row: &mut RowBuilder,
    ) -> Result<(), RecordError> {
        let Some(text) = text else {
            row.push(Value::Null);
            return Ok(());
        };
        let column = &table.columns[index];
        let refused = |cause| format!("column `{}`: {cause}", column.name);
        let unstated = |key, cause| Err(RecordError::Unstated { key, cause: refused(cause) });
        let (bytes, spelt);
        let typed = match table.kinds[index] {
            Kind::Flag if matches!(text, "0" | "1") => Some(Value::Bool(text == "1")),
            Kind::Integer | Kind::Flag => (text.parse().ok().map(Value::Int))
                .or_else(|| text.parse::<u64>().ok().map(|_| Value::Decimal(text))),
            Kind::Float => text.parse().ok().map(Value::Float32),
            Kind::Double => text.parse().ok().map(Value::Float),
            Kind::Decimal => Some(Value::Decimal(text)),
            Kind::Json => Some(Value::Json(text)),
            Kind::Date => Date::parse(text).map(Value::Date),
            Kind::DateTime(_) => Timestamp::parse(text).map(Value::Timestamp),
            Kind::Timestamp(_) if self.unstated.time_zone && Timestamp::parse(text).is_some() => {
                return unstated("time_zone", "TiCDC writes a TIMESTAMP in its server's zone");
            }
            Kind::Timestamp(_) => match Timestamp::parse(text).map(|local| self.in_utc(local)) {
                Some(None) => {
                    spelt = format!("{text} (not one instant in {})", self.time_zone.0);
                    Some(Value::Text(&spelt))
                }
                instant => instant.flatten().map(Value::Timestamp),
            },
            Kind::Binary if self.unstated.binary_encoding_method && self.may_be_hex(text) => {
                return unstated("csv.binary_encoding_method", "it may be hex or base64");
            }
            Kind::Binary => {
                bytes = self.read_bytes(text).map_err(refused)?;
                Some(Value::Bytes(&bytes))
            }
            kind @ (Kind::Enum | Kind::Set) if self.protocol == Protocol::CanalJson => {
                let labels = column.labels.as_deref().ok_or_else(|| refused(NO_LABELS))?;
                spelt = label(kind, labels, text).ok_or_else(|| refused("it names no label"))?;
                Some(Value::Text(&spelt))
            }
            Kind::Text | Kind::Enum | Kind::Set => None,
        };
        row.push(typed.unwrap_or(Value::Text(text)));
        Ok(())
    }

    fn may_be_hex(&self, text: &str) -> bool {
        self.protocol == Protocol::Csv
            && !text.is_empty()
            && text.len().is_multiple_of(2)
            && text.bytes().all(|byte| byte.is_ascii_hexdigit())
    }

    fn read_bytes(&self, text: &str) -> Result<Vec<u8>, &'static str> {
        match (self.protocol, self.csv.binary_encoding_method) {
            (Protocol::CanalJson, _) => {
                let bytes = text.chars().map(u8::try_from).collect::<Result<_, _>>();
                bytes.map_err(|_| "it holds a character that stands for no byte")
            }
            (Protocol::Csv, BinaryEncoding::Base64) => (BASE64_STANDARD.decode(text))
                .map_err(|_| "it is not base64; check `csv.binary_encoding_method`"),
            (Protocol::Csv, BinaryEncoding::Hex) => {
                hex::decode(text).map_err(|_| "it is not hex; check `csv.binary_encoding_method`")
            }
        }
    }

    /// Gives `None` for a time that the zone has twice, or skips.
    fn in_utc(&self, local: Timestamp) -> Option<Timestamp> {
        let local_time = DateTime::from_timestamp(local.seconds(), 0)?.naive_utc();
        match self.time_zone.0.from_local_datetime(&local_time) {
            LocalResult::Single(time) => Some(Timestamp::new(time.timestamp(), local.nanos())),
            _ => None,
        }
    }
}

fn label(kind: Kind, labels: &[String], number: &str) -> Option<String> {
    match (kind, number.parse::<u64>().ok()?) {
        (_, 0) => Some(String::new()),
        (Kind::Enum, number) => labels.get(number as usize - 1).cloned(),
        (_, bits) => {
            let members = (0..64).filter(|bit| bits >> bit & 1 == 1);
            let members = members.map(|bit| labels.get(bit).map(String::as_str));
            Some(members.collect::<Option<Vec<_>>>()?.join(","))
        }
    }
}

/// `2023-11-14 22:13:20.500`, with at least the column's digits of fraction.
fn spell_time(instant: Timestamp, kind: Kind, out: &mut String) -> &str {
    *out = instant.to_string().replace('T', " ").trim_end_matches('Z').to_owned();
    if let Kind::DateTime(digits @ 1..) | Kind::Timestamp(digits @ 1..) = kind {
        out.extend((instant.nanos() == 0).then_some('.'));
        let written = out.rsplit('.').next().map_or(0, str::len);
        out.extend(std::iter::repeat_n('0', digits.saturating_sub(written)));
    }
    out
}
