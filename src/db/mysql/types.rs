//! MySQL's types, and the one form that each value has whether it was copied or logged.

use std::fmt::Write;

use crate::db::driver::Kind;
use crate::format::sql::labels;
use crate::model::{Date, RowBuilder, RowList, Timestamp, Value};

/// The first word of a declared type.
pub fn family(declared: &str) -> &str {
    declared.split(['(', ' ']).next().unwrap_or_default()
}

/// The labels of an `ENUM` or a `SET`, unless one may be garbled: the catalog shows `?` for a
/// character that takes four bytes.
pub fn exact_labels(declared: &str) -> Option<Vec<String>> {
    Some(labels(declared)).filter(|all| !all.iter().any(|label| label.contains(['?', '\u{fffd}'])))
}

/// Whether each label tells its number. An empty label reads as no label does.
pub fn has_clear_labels(declared: &str) -> bool {
    exact_labels(declared).is_some_and(|all| !all.iter().any(String::is_empty))
}

/// `length` is what the catalog gives as the column's most characters or bytes.
pub fn kind(declared: &str, length: Option<u64>) -> Kind {
    let sizes = declared.split(['(', ')']).nth(1).unwrap_or_default();
    let mut sizes = sizes.split(',').map(|size| size.parse::<u32>().ok());
    let (size, scale) = (sizes.next().flatten(), sizes.next().flatten());
    let length = length.and_then(|length| u32::try_from(length.max(1)).ok());
    let unsigned_64 = Kind::Decimal { precision: Some(20), scale: 0 };
    match family(declared) {
        "bigint" if declared.contains("unsigned") => unsigned_64,
        "bit" if size == Some(64) => unsigned_64,
        "bit" if size == Some(1) => Kind::Bool,
        "tinyint" | "smallint" | "mediumint" | "int" | "bigint" | "year" | "bit" => Kind::Int,
        "decimal" => Kind::Decimal { precision: size, scale: scale.unwrap_or(0) },
        "float" => Kind::Float32,
        "double" => Kind::Float,
        "date" => Kind::Date,
        "datetime" | "timestamp" => Kind::Timestamp,
        "json" => Kind::Json,
        "char" | "varchar" => Kind::Text { length },
        "binary" | "varbinary" => Kind::Bytes { length },
        "time" => Kind::Text { length: Some("-838:59:59.000000".len() as u32) },
        "uuid" => Kind::Text { length: Some(36) },
        "tinytext" | "text" | "mediumtext" | "longtext" | "enum" | "set" | "inet4" | "inet6" => {
            Kind::Text { length: None }
        }
        // Blobs and vectors. A geometry is its SRID, then its WKB.
        _ => Kind::Bytes { length: None },
    }
}

/// A time of day or a span of time.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    pub hours: u32,
    pub minutes: u32,
    pub seconds: u32,
    pub micros: u32,
}

/// Year, month and day, any of which MySQL lets be zero.
pub type Day = [u32; 3];

impl Clock {
    /// With `digits` of the fraction, of which there are at most six.
    pub fn write(self, digits: usize, text: &mut String) {
        let Self { hours, minutes, seconds, micros } = self;
        let _ = write!(text, "{hours:02}:{minutes:02}:{seconds:02}");
        if (1..=6).contains(&digits) {
            let _ = write!(text, ".{:0digits$}", micros / 10_u32.pow(6 - digits as u32));
        }
    }
}

pub fn write_day([year, month, day]: Day, text: &mut String) {
    let _ = write!(text, "{year:04}-{month:02}-{day:02}");
}

/// Builds rows, with room to spell values in.
#[derive(Default)]
pub struct Cells {
    pub row: RowBuilder,
    pub text: String,
}

impl Cells {
    /// Adds the row that `build` makes to `rows`, unless it fails, and gives its size.
    #[inline]
    pub fn add_to(
        &mut self,
        rows: &mut RowList,
        build: impl FnOnce(&mut Self) -> Option<()>,
    ) -> Option<usize> {
        rows.try_push(|row| {
            std::mem::swap(row, &mut self.row);
            let built = build(self);
            std::mem::swap(row, &mut self.row);
            built
        })
    }

    pub fn unsigned(&mut self, number: u64) {
        match i64::try_from(number) {
            Ok(number) => self.row.push(Value::Int(number)),
            Err(_) => self.row.push(Value::Decimal(itoa::Buffer::new().format(number))),
        }
    }

    pub fn bits(&mut self, bytes: &[u8], is_one_bit: bool) {
        let number = bytes.iter().fold(0, |number: u64, &byte| number << 8 | u64::from(byte));
        if is_one_bit { self.row.push(Value::Bool(number != 0)) } else { self.unsigned(number) }
    }

    /// A day that the calendar lacks is text, so that the mapping decides what becomes of it.
    pub fn date(&mut self, day: Day) {
        match calendar(day) {
            Some(date) => self.row.push(Value::Date(date)),
            None => self.spell(|text| write_day(day, text)),
        }
    }

    /// A wall-clock time is taken as UTC.
    pub fn datetime(&mut self, day: Day, clock: Clock) {
        let Some(date) = calendar(day) else {
            return self.spell(|text| {
                write_day(day, text);
                text.push(' ');
                clock.write(if clock.micros == 0 { 0 } else { 6 }, text);
            });
        };
        let seconds = i64::from(clock.hours * 3_600 + clock.minutes * 60 + clock.seconds);
        self.instant(date.midnight().seconds() + seconds, clock.micros);
    }

    pub fn instant(&mut self, seconds: i64, micros: u32) {
        let nanos = micros.min(999_999) * 1_000;
        self.row.push(Value::Timestamp(Timestamp::new(seconds, nanos)));
    }

    pub fn time(&mut self, negative: bool, clock: Clock, digits: usize) {
        self.spell(|text| {
            text.extend(negative.then_some('-'));
            clock.write(digits, text);
        });
    }

    /// Adds the text that `write` gives.
    pub fn spell(&mut self, write: impl FnOnce(&mut String)) {
        self.text.clear();
        write(&mut self.text);
        self.row.push(Value::Text(&self.text));
    }
}

fn calendar([year, month, day]: Day) -> Option<Date> {
    Date::from_parts(year as i32, month, day).filter(|_| year > 0)
}
