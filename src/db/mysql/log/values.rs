//! Values as the log packs them.
//!
//! They are decoded here and not by `mysql_common`, which gets negative `MEDIUMINT` and `TIME`
//! and the year zero wrong.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use super::json;
use super::numbers::{DECIMAL_ROOM, datetime, decimal, time};
use crate::db::mysql::charset::Charset;
use crate::db::mysql::input::Input;
use crate::db::mysql::types::{Cells, Clock};
use crate::model::{Cell, Value, uuid_text};

/// How one column is packed. A value with a `width` follows a count that is so many bytes wide.
///
/// `Padded` is a `BINARY(length)`: like `String`, but logged without its trailing zeros.
pub enum Packing {
    Integer { bytes: usize, unsigned: bool },
    Year,
    Bits { bytes: usize, is_one_bit: bool },
    Decimal { precision: usize, scale: usize },
    Float,
    Double,
    Date,
    Time { digits: usize },
    DateTime { digits: usize },
    Timestamp { digits: usize },
    String { width: usize, charset: Arc<Charset>, is_json: bool },
    Padded { width: usize, length: usize, meaning: Meaning },
    Enum { bytes: usize, labels: Vec<Label> },
    Set { bytes: usize, labels: Vec<Label> },
    Json { width: usize, point: &'static str },
}

/// The real type of a column that MariaDB logs as `BINARY`.
pub enum Meaning {
    Bytes,
    Uuid,
    Inet4,
    Inet6,
}

/// A label of an `ENUM` or a `SET`: its text, or its bytes if they are not valid text.
pub type Label = Result<String, Vec<u8>>;

impl Packing {
    /// Moves one value from `input` to `cells`.
    #[inline]
    pub fn unpack(&self, input: &mut Input<'_>, cells: &mut Cells) -> Option<()> {
        match *self {
            Self::Integer { bytes, unsigned: true } => cells.unsigned(input.little(bytes)?),
            Self::Integer { bytes, unsigned: false } => {
                cells.row.push(Value::Int(input.signed(bytes)?));
            }
            Self::Year => {
                cells.unsigned(input.little(1).map(|year| if year == 0 { 0 } else { year + 1900 })?)
            }
            Self::Bits { bytes, is_one_bit } => cells.bits(input.take(bytes)?, is_one_bit),
            Self::Decimal { precision, scale } => {
                let mut room = DECIMAL_ROOM;
                cells.row.push_cell(Cell::Decimal(decimal(input, precision, scale, &mut room)?));
            }
            Self::Float => cells.row.push(Value::Float32(f32::from_bits(input.little(4)? as u32))),
            Self::Double => cells.row.push(Value::Float(f64::from_bits(input.little(8)?))),
            Self::Date => {
                let date = input.little(3)? as u32;
                cells.date([date >> 9, date >> 5 & 15, date & 31]);
            }
            Self::Time { digits } => {
                let (negative, whole, micros) = fractional(input, 3, digits)?;
                cells.time(negative, time(whole, micros), digits);
            }
            Self::DateTime { digits } => {
                let (_, whole, micros) = fractional(input, 5, digits)?;
                let (day, clock) = datetime(whole, micros);
                cells.datetime(day, clock);
            }
            Self::Timestamp { digits } => {
                let (seconds, bytes) = (input.big(4)?, digits.div_ceil(2));
                match (seconds, micros(input.big(bytes)?, bytes)?) {
                    (0, 0) => cells.datetime([0; 3], Clock::default()),
                    (_, micros) => cells.instant(seconds as i64, micros),
                }
            }
            Self::String { width, ref charset, is_json } => {
                charset.push(input.counted(width)?, is_json, cells)
            }
            Self::Padded { width, length, ref meaning } => {
                let mut bytes = input.counted(width)?.to_vec();
                bytes.resize(length.max(bytes.len()), 0);
                meaning.push(&bytes, cells)?;
            }
            Self::Enum { bytes, ref labels } => {
                match (input.little(bytes)? as usize).checked_sub(1) {
                    // What a lenient server stores for a label that it does not know.
                    None => cells.row.push(Value::Text("")),
                    Some(at) => cells.row.push(match labels.get(at)? {
                        Ok(label) => Value::Text(label),
                        Err(bytes) => Value::Bytes(bytes),
                    }),
                }
            }
            Self::Set { bytes, ref labels } => {
                let members = input.little(bytes)?;
                (members.checked_shr(labels.len() as u32).unwrap_or(0) == 0).then_some(())?;
                let chosen =
                    labels.iter().take(64).zip(0..).filter(|(_, at)| members >> at & 1 == 1);
                let chosen = chosen
                    .map(|(label, _)| label.as_ref().map_or_else(Vec::as_slice, String::as_bytes));
                let joined = chosen.collect::<Vec<_>>().join(&b',');
                let text =
                    std::str::from_utf8(&joined).ok().filter(|_| labels.iter().all(Label::is_ok));
                cells.row.push(text.map_or(Value::Bytes(&joined), Value::Text));
            }
            Self::Json { width, point } => {
                cells.text.clear();
                json::write(input.counted(width)?, point, &mut cells.text)?;
                cells.row.push(Value::Json(&cells.text));
            }
        }
        Some(())
    }
}

impl Meaning {
    fn push(&self, bytes: &[u8], cells: &mut Cells) -> Option<()> {
        let text = match self {
            Self::Bytes => None,
            Self::Uuid => Some(uuid_text(<&[u8; 16]>::try_from(bytes).ok()?)),
            Self::Inet4 => Some(Ipv4Addr::from(<[u8; 4]>::try_from(bytes).ok()?).to_string()),
            Self::Inet6 => Some(Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_string()),
        };
        cells.row.push(text.as_deref().map_or(Value::Bytes(bytes), Value::Text));
        Some(())
    }
}

/// A time whose whole part is `bytes` wide. With its fraction it is one number, offset to sort.
fn fractional(input: &mut Input<'_>, bytes: usize, digits: usize) -> Option<(bool, u64, u32)> {
    let fraction = digits.div_ceil(2).min(3);
    let bits = 8 * (bytes + fraction);
    let number = i128::from(input.big(bytes + fraction)?) - (1 << (bits - 1));
    let size = number.unsigned_abs() as u64;
    let (whole, part) = (size >> (8 * fraction), size & ((1 << (8 * fraction)) - 1));
    Some((number < 0, whole, micros(part, fraction)?))
}

/// Each byte of a fraction holds two digits.
fn micros(fraction: u64, bytes: usize) -> Option<u32> {
    u32::try_from(fraction * [0, 10_000, 100, 1].get(bytes)?).ok()
}
