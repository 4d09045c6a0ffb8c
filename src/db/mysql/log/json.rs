//! MySQL's binary JSON, written as the very text that the server gives for it.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::encoding::decode_varint;

use super::numbers::{DECIMAL_ROOM, datetime, decimal, time};
use crate::db::mysql::input::Input;
use crate::db::mysql::types::write_day;

/// The server refuses a document that is nested more than 100 deep.
const DEEPEST: usize = 150;

/// `point` follows a double that is a whole number: `.0`, or on MySQL 5.7 nothing.
pub fn write(document: &[u8], point: &str, text: &mut String) -> Option<()> {
    match document.split_first() {
        Some((&kind, rest)) => value(kind, Input(rest), 0, point, text),
        // What a lenient server stores for a missing value that may not be NULL.
        None => write!(text, "null").ok(),
    }
}

fn value(
    kind: u8,
    mut input: Input<'_>,
    depth: usize,
    point: &str,
    text: &mut String,
) -> Option<()> {
    match kind {
        0..=3 if depth < DEEPEST => return container(kind, input, depth, point, text),
        4 => text.write_str(["null", "true", "false"].get(usize::from(input.byte()?))?),
        5 => write!(text, "{}", input.little(2)? as i16),
        6 => write!(text, "{}", input.little(2)?),
        7 => write!(text, "{}", input.little(4)? as i32),
        8 => write!(text, "{}", input.little(4)?),
        9 => write!(text, "{}", input.little(8)? as i64),
        10 => write!(text, "{}", input.little(8)?),
        11 => return double(f64::from_bits(input.little(8)?), point, text),
        12 => return string(sized(&mut input)?, text),
        15 => return opaque(input.byte()?, Input(sized(&mut input)?), text),
        _ => return None,
    }
    .ok()
}

/// A count, a size, an entry for each key and each value, and then what the entries point to.
fn container(
    kind: u8,
    whole: Input<'_>,
    depth: usize,
    point: &str,
    text: &mut String,
) -> Option<()> {
    let (is_object, width) = (kind < 2, if kind.is_multiple_of(2) { 2 } else { 4 });
    let at = |offset: u64| whole.0.get(usize::try_from(offset).ok()?..).map(Input);
    let mut entries = whole;
    let count = entries.little(width)? as usize;
    entries.take(width)?;
    let mut keys =
        Input(entries.take(if is_object { count.checked_mul(width + 2)? } else { 0 })?);
    text.push(if is_object { '{' } else { '[' });
    for index in 0..count {
        text.push_str(if index == 0 { "" } else { ", " });
        if is_object {
            string(at(keys.little(width)?)?.take(keys.little(2)? as usize)?, text)?;
            text.push_str(": ");
        }
        let (kind, mut entry) = (entries.byte()?, Input(entries.take(width)?));
        let is_inline = matches!(kind, 4..=6) || (width == 4 && matches!(kind, 7 | 8));
        value(
            kind,
            if is_inline { entry } else { at(entry.little(width)?)? },
            depth + 1,
            point,
            text,
        )?;
    }
    text.push(if is_object { '}' } else { ']' });
    Some(())
}

/// Bytes after their count, which has seven bits to a byte.
fn sized<'a>(input: &mut Input<'a>) -> Option<&'a [u8]> {
    let count = decode_varint(&mut input.0).ok()?;
    input.take(usize::try_from(count).ok()?)
}

fn string(bytes: &[u8], text: &mut String) -> Option<()> {
    text.push_str(&serde_json::to_string(std::str::from_utf8(bytes).ok()?).ok()?);
    Some(())
}

fn double(number: f64, point: &str, text: &mut String) -> Option<()> {
    let scientific = format!("{number:e}");
    let (digits, exponent) = scientific.split_once('e')?;
    let (digits, exponent) =
        (digits.bytes().filter(u8::is_ascii_digit).count(), exponent.parse::<i32>().ok()?);
    if exponent < -15 || (exponent >= 15 && digits as i32 <= exponent + 1) {
        text.write_str(&scientific).ok()
    } else {
        write!(text, "{number}{}", if number.fract() == 0.0 { point } else { "" }).ok()
    }
}

/// A value of one of SQL's own types, by the number of that type.
fn opaque(kind: u8, mut input: Input<'_>, text: &mut String) -> Option<()> {
    const TIMESTAMP: u8 = 7;
    const DATE: u8 = 10;
    const TIME: u8 = 11;
    const DATETIME: u8 = 12;
    const DECIMAL: u8 = 246;
    const VAR_STRING: u8 = 253;
    match kind {
        DECIMAL => {
            let (precision, scale) = (input.byte()?.into(), input.byte()?.into());
            let mut room = DECIMAL_ROOM;
            text.push_str(str::from_utf8(decimal(&mut input, precision, scale, &mut room)?).ok()?);
            Some(())
        }
        TIMESTAMP | DATE | TIME | DATETIME => {
            let packed = input.little(8)? as i64;
            let (whole, micros) =
                (packed.unsigned_abs() >> 24, packed.unsigned_abs() as u32 & 0xFF_FFFF);
            text.push_str(if packed < 0 { "\"-" } else { "\"" });
            let (day, clock) = datetime(whole, micros);
            match kind {
                TIME => time(whole, micros).write(6, text),
                DATE => write_day(day, text),
                _ => {
                    write_day(day, text);
                    text.push(' ');
                    clock.write(6, text);
                }
            }
            text.write_char('"').ok()
        }
        VAR_STRING if std::str::from_utf8(input.0).is_ok() => string(input.0, text),
        _ => {
            let lines: Vec<_> =
                input.0.chunks(57).map(|line| BASE64_STANDARD.encode(line)).collect();
            string(format!("base64:type{kind}:{}", lines.join("\n")).as_bytes(), text)
        }
    }
}
