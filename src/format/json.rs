//! Reads and writes JSON without a tree. Members stay text until they are used, so no number is
//! rounded by passing through a float.

use std::{borrow::Cow, fmt};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;

use super::DEEPEST_NESTING;
use crate::model::{RowBuilder, Value};

/// A string, borrowed unless it has escapes.
#[derive(Debug, Deserialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

/// The members of an object, in their order.
#[derive(Debug, Default)]
pub struct Members<'a>(pub Vec<(Cow<'a, str>, &'a RawValue)>);

impl<'a> Members<'a> {
    pub fn get(&self, name: &str) -> Option<&'a RawValue> {
        self.0.iter().find(|(key, _)| key == name).map(|&(_, value)| value)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Members<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut members = Vec::with_capacity(16);
                while let Some((Text(name), value)) = map.next_entry()? {
                    members.push((name, value));
                }
                Ok(Members(members))
            }
        }
        from.deserialize_map(Visitor)
    }
}

/// The content of a JSON string, or `None` for any other value and for a lone surrogate.
pub fn string(value: &RawValue) -> Option<Cow<'_, str>> {
    unquote(value.get())
}

/// The same, for the text of one valid value.
#[inline]
pub fn unquote(value: &str) -> Option<Cow<'_, str>> {
    let rest = value.strip_prefix('"')?;
    match plain_size(rest.as_bytes()) + 1 == rest.len() {
        true => rest.strip_suffix('"').map(Cow::Borrowed),
        false => serde_json::from_str(value).ok().map(Cow::Owned),
    }
}

/// How many bytes precede the first quote, backslash or control character.
#[inline]
fn plain_size(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    // The lowest bit that this sets is in the first byte that is below `limit`.
    let below =
        |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word & ONES << 7;
    let equal = |word: u64, byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
    let (words, rest) = bytes.as_chunks();
    for (index, &word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(word);
        let found = below(word, b' ') | equal(word, b'"') | equal(word, b'\\');
        if found != 0 {
            return 8 * index + found.trailing_zeros() as usize / 8;
        }
    }
    8 * words.len() + rest.iter().take_while(|byte| !matches!(byte, ..b' ' | b'"' | b'\\')).count()
}

/// The valid value that stands at the very start of `text`. Most are a plain string or a whole
/// number, which take less time than it takes to set up a parser.
#[inline]
pub fn first_value(text: &str) -> Option<&str> {
    let plain = match text.as_bytes() {
        [b'"', rest @ ..] => Some(plain_size(rest))
            .filter(|&size| rest.get(size) == Some(&b'"'))
            .map(|size| size + 2),
        all @ [b'1'..=b'9', ..] => all
            .iter()
            .position(|byte| !byte.is_ascii_digit())
            .filter(|&end| !b".eE".contains(&all[end])),
        _ => None,
    };
    if let Some(size) = plain {
        return text.get(..size);
    }
    let value = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text)).ok()?.get();
    (value.as_ptr() == text.as_ptr()).then_some(value)
}

/// Appends the text of one valid value as JSON types it. A number keeps its digits, and a nested
/// value its text.
#[inline]
pub fn push(text: &str, row: &mut RowBuilder) -> Result<(), &'static str> {
    match text.as_bytes().first() {
        Some(b'"') => {
            row.push(Value::Text(&unquote(text).ok_or("it holds half of a UTF-16 surrogate pair")?))
        }
        Some(b'{' | b'[') if is_too_deep(text) => return Err("it nests more than 128 levels deep"),
        Some(b'{' | b'[') => row.push(Value::Json(text)),
        Some(b't') => row.push(Value::Bool(true)),
        Some(b'f') => row.push(Value::Bool(false)),
        Some(b'n') | None => row.push(Value::Null),
        Some(_) if text == "-0" => row.push(Value::Decimal(text)),
        Some(_) => row.push(text.parse().map_or(Value::Decimal(text), Value::Int)),
    }
    Ok(())
}

/// The bytes that stand outside strings, with their positions.
fn structure(text: &str) -> impl Iterator<Item = (usize, u8)> {
    let (mut in_string, mut is_escaped) = (false, false);
    text.bytes().enumerate().filter(move |&(_, byte)| {
        if byte == b'"' && !is_escaped {
            in_string = !in_string;
        }
        is_escaped = in_string && !is_escaped && byte == b'\\';
        !in_string
    })
}

fn is_too_deep(text: &str) -> bool {
    let mut depth = 0;
    structure(text).any(|(_, byte)| {
        match byte {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth -= 1,
            _ => {}
        }
        depth > DEEPEST_NESTING as isize
    })
}

/// Puts quotes round each bare `NaN` and `Infinity`, which many writers emit although JSON has
/// neither. Gives `None` if there is none.
pub fn quote_non_numbers(text: &str) -> Option<String> {
    let (mut quoted, mut done) = (String::new(), 0);
    for (at, _) in structure(text) {
        let starts_here = |word: &&str| text.as_bytes()[at..].starts_with(word.as_bytes());
        if at >= done
            && let Some(word) = ["NaN", "Infinity", "-Infinity"].into_iter().find(starts_here)
        {
            quoted.extend([&text[done..at], "\"", word, "\""]);
            done = at + word.len();
        }
    }
    (done > 0).then(|| quoted + &text[done..])
}

/// Appends anything that serde can write as JSON.
pub fn write(value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    // Writing to memory cannot fail, and no caller has a map with other keys than strings.
    let _ = serde_json::to_writer(out, value);
}

/// Appends a string with the escapes that Go uses, as TiCDC's files and checksums do.
pub fn write_go_string(text: &str, out: &mut Vec<u8>) {
    let is_special = |letter| {
        matches!(letter, '\0'..' ' | '"' | '\\' | '<' | '>' | '&' | '\u{2028}' | '\u{2029}')
    };
    out.push(b'"');
    let mut done = 0;
    for (at, letter) in text.char_indices().filter(|&(_, letter)| is_special(letter)) {
        let escape: Cow<'_, str> = match letter {
            '\t' => "\\t".into(),
            '\r' => "\\r".into(),
            '\n' => "\\n".into(),
            '"' => "\\\"".into(),
            '\\' => "\\\\".into(),
            _ => format!("\\u{:04x}", u32::from(letter)).into(),
        };
        out.extend_from_slice(&text.as_bytes()[done..at]);
        out.extend_from_slice(escape.as_bytes());
        done = at + letter.len_utf8();
    }
    out.extend_from_slice(&text.as_bytes()[done..]);
    out.push(b'"');
}

/// Appends `"name":`, after a comma unless it is the first of its object.
pub fn write_name(name: &str, out: &mut Vec<u8>) {
    if out.last() != Some(&b'{') {
        out.push(b',');
    }
    write(name, out);
    out.push(b':');
}

pub fn write_member(name: &str, value: &(impl Serialize + ?Sized), out: &mut Vec<u8>) {
    write_name(name, out);
    write(value, out);
}

/// Appends an array, each of whose elements `write` appends.
pub fn write_array<T>(
    elements: impl IntoIterator<Item = T>,
    out: &mut Vec<u8>,
    mut write: impl FnMut(T, &mut Vec<u8>),
) {
    out.push(b'[');
    for (index, element) in elements.into_iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(element, out);
    }
    out.push(b']');
}

/// Appends a value as JSON. What JSON has no type for becomes a string; bytes are base64.
pub fn write_value(value: Value<'_>, out: &mut Vec<u8>) {
    match value {
        Value::Null => out.extend_from_slice(b"null"),
        Value::Bool(value) => write(&value, out),
        Value::Int(value) => write(&value, out),
        Value::Float32(value) if value.is_finite() => write(&value, out),
        Value::Float32(value) => write_value(Value::Float(value.into()), out),
        Value::Float(value) if value.is_finite() => write(&value, out),
        Value::Float(value) if value.is_nan() => write("NaN", out),
        Value::Float(value) => write(if value > 0.0 { "Infinity" } else { "-Infinity" }, out),
        Value::Decimal(text) if is_number(text) => out.extend_from_slice(text.as_bytes()),
        Value::Json(text) if serde_json::from_str::<&RawValue>(text).is_ok() => {
            // Valid JSON has line ends only between its tokens.
            out.extend(text.bytes().filter(|byte| !matches!(byte, b'\r' | b'\n')));
        }
        Value::Decimal(text) | Value::Text(text) | Value::Json(text) => write(text, out),
        Value::Bytes(bytes) => write(&BASE64_STANDARD.encode(bytes), out),
        Value::Date(_) | Value::Timestamp(_) => write(&value.to_string(), out),
        Value::Array(elements) => write_array(elements.iter(), out, write_value),
    }
}

/// Whether `text` is a number as JSON writes it.
pub fn is_number(text: &str) -> bool {
    text.starts_with(|first: char| first == '-' || first.is_ascii_digit())
        && text.ends_with(|last: char| last.is_ascii_digit())
        && serde_json::from_str::<&RawValue>(text).is_ok()
}

/// An error of serde's, with its column in place of its line and column.
pub fn describe(error: &serde_json::Error) -> String {
    error.to_string().replace(" at line 1 column ", " at column ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_value_and_its_content_are_those_that_the_parser_finds() {
        let parts =
            ["\"", "\"", "\\", "n", "1", "0", ".", "e", "-", ",", " ", "\t", "é", "abcdefg", "#]!"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let text: String =
                (0..random.usize(..9)).map(|_| parts[random.usize(..parts.len())]).collect();
            let parsed = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(&text));
            let wanted = parsed.ok().map(RawValue::get).filter(|_| !text.starts_with([' ', '\t']));
            assert_eq!(first_value(&text), wanted, "{text}");
            let content = wanted.and_then(|value| serde_json::from_str::<String>(value).ok());
            assert_eq!(wanted.and_then(unquote).as_deref(), content.as_deref(), "{text}");
        }
    }
}
