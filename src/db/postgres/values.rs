//! Values from the text that PostgreSQL prints for them. The copy and the log share this.

use super::encoding::{self, Encoding};
use super::padding;
use super::revision::Revision;
use crate::db::driver::{Column, Kind};
use crate::format::sql::array_elements;
use crate::model::{Cell, Date, RowBuilder, Timestamp, Value};

/// Reads the cells of one column.
pub struct Decoder {
    kind: Kind,
    is_unpadded: bool,
}

impl Decoder {
    pub fn new(column: &Column, revision: &Revision) -> Self {
        Self { kind: column.kind.clone(), is_unpadded: revision.unpadded.contains(&column.name) }
    }

    /// Text that is not valid in its encoding stays bytes, which makes its row a dead letter.
    #[inline(always)]
    pub fn push(&self, row: &mut RowBuilder, encoding: &Encoding, cell: Option<&[u8]>) {
        let Some(stored) = cell else { return row.push(Value::Null) };
        let stored = if self.is_unpadded { padding::trim(stored) } else { stored };
        // The commonest cells need no decoding: ASCII is the same in every encoding of a server.
        match self.kind {
            Kind::Int if let Some(number) = small_number(stored) => {
                return row.push(Value::Int(number));
            }
            Kind::Text { .. } if stored.is_ascii() => return row.push_cell(Cell::Text(stored)),
            Kind::Decimal { .. } if stored.is_ascii() => {
                return row.push_cell(Cell::Decimal(stored));
            }
            Kind::Timestamp if let Some(instant) = Timestamp::parse_ascii(stored) => {
                return row.push(Value::Timestamp(instant));
            }
            Kind::Float if let Ok(float) = fast_float2::parse(stored) => {
                return row.push(Value::Float(float));
            }
            _ => {}
        }
        self.decode_and_push(row, encoding, stored);
    }

    #[inline(never)]
    fn decode_and_push(&self, row: &mut RowBuilder, encoding: &Encoding, stored: &[u8]) {
        match encoding.decode(stored) {
            Some(text) => push(row, &self.kind, Some(&text)),
            None => row.push(Value::Bytes(&encoding::mark_invalid(stored))),
        }
    }
}

/// Up to 18 digits, which cannot overflow.
#[inline]
fn small_number(digits: &[u8]) -> Option<i64> {
    let add =
        |sum: i64, digit: &u8| digit.is_ascii_digit().then(|| 10 * sum + i64::from(digit - b'0'));
    (1..=18).contains(&digits.len()).then(|| digits.iter().try_fold(0, add))?
}

/// Appends the value of a cell.
///
/// What its kind cannot hold stays text: `infinity`, a year BC, an array of several dimensions.
/// The mapping's rule for the column then decides, or the row becomes a dead letter.
#[inline]
fn push(row: &mut RowBuilder, kind: &Kind, cell: Option<&str>) {
    let Some(text) = cell else { return row.push(Value::Null) };
    let value = match kind {
        Kind::Bool => Some(Value::Bool(text == "t")),
        Kind::Int => text.parse().ok().map(Value::Int),
        Kind::Float32 => text.parse().ok().map(Value::Float32),
        Kind::Float => text.parse().ok().map(Value::Float),
        Kind::Decimal { .. } => Some(Value::Decimal(text)),
        Kind::Date => Date::parse(text).map(Value::Date),
        Kind::Timestamp => {
            Timestamp::parse(text.strip_suffix("+00").unwrap_or(text)).map(Value::Timestamp)
        }
        Kind::Json => Some(Value::Json(text)),
        Kind::Bytes { .. } => match text.strip_prefix("\\x").map(hex::decode) {
            Some(Ok(bytes)) => return row.push(Value::Bytes(&bytes)),
            // The number of a large object that is gone.
            _ => text.parse().ok().map(Value::Int),
        },
        Kind::Array(element) => match elements(element, text) {
            Some(elements) => return row.push(Value::Array(elements.view())),
            None => None,
        },
        _ => None,
    };
    row.push(value.unwrap_or(Value::Text(text)));
}

/// The elements of an array of one dimension that is counted from 1.
fn elements(kind: &Kind, text: &str) -> Option<RowBuilder> {
    let mut elements = RowBuilder::default();
    array_elements(text, |element| push(&mut elements, kind, element))?;
    Some(elements)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Row;

    fn decoded(kind: &Kind, text: &str) -> Row {
        let mut row = RowBuilder::default();
        push(&mut row, kind, Some(text));
        row.finish()
    }

    #[test]
    fn a_cell_that_skips_decoding_has_the_same_value() {
        let decimal = Kind::Decimal { precision: None, scale: 0 };
        let numbers =
            ["0", "-7", "999999999999999999", "9223372036854775807", "9223372036854775808"];
        let times = ["2024-02-29 23:59:59.5+00", "2024-02-29 00:00:00", "0044-03-15 12:00:00 BC"];
        let floats =
            ["1.5", "NaN", "-Infinity", "-0", "5e-324", "1.7976931348623157e+308", "1e999"];
        for kind in [Kind::Int, decimal, Kind::Text { length: None }, Kind::Float, Kind::Timestamp]
        {
            for text in numbers.into_iter().chain(times).chain(floats).chain(["", "é"]) {
                let (decoder, mut row) =
                    (Decoder { kind: kind.clone(), is_unpadded: false }, RowBuilder::default());
                decoder.push(&mut row, &Encoding::Utf8, Some(text.as_bytes()));
                assert_eq!(row.finish(), decoded(&kind, text), "{text}");
            }
        }
    }

    #[test]
    fn an_array_keeps_nulls_quotes_and_commas_apart() {
        let kind = Kind::Array(Box::new(Kind::Text { length: None }));
        let row = decoded(&kind, r#"{a,NULL,"NULL","","b,\"\\}"}"#);
        let texts = [Some("a"), None, Some("NULL"), Some(""), Some(r#"b,"\}"#)];
        let wanted = Row::of(texts.map(|text| text.map_or(Value::Null, Value::Text)));
        assert_eq!(row.view().get(0), Value::Array(wanted.view()));
        let column = Column { kind: kind.clone(), ..Column::default() };
        let literal = super::super::literals::literal(&column, row.view().get(0)).unwrap();
        assert_eq!(decoded(&kind, literal.trim_matches('\'')), row);
    }

    #[test]
    fn what_a_kind_cannot_hold_stays_text() {
        let integers = Kind::Array(Box::new(Kind::Int));
        for (kind, text) in [
            (&integers, "{{1,2},{3,4}}"),
            (&integers, "[0:1]={1,2}"),
            (&Kind::Date, "0044-03-15 BC"),
            (&Kind::Date, "15000-01-01"),
            (&Kind::Timestamp, "-infinity"),
            (&Kind::Timestamp, "0044-03-15 12:00:00+00 BC"),
            (&Kind::Timestamp, "0044-03-15 12:00:00 BC"),
            (&Kind::Timestamp, "15000-01-01 00:00:00+00"),
        ] {
            assert_eq!(decoded(kind, text), Row::of([Value::Text(text)]));
        }
    }
}
