//! Values into `JSON`, and JSON arrays into elements.
//!
//! Spanner parses a document and prints it again. What that would change, a repeated key or a
//! number that does not survive as a 64-bit integer or float, is found here first.

use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_64;

use super::decimal::Decimal;
use super::loss::{Loss, Outcome};
use super::{grisu, number};
use crate::format::json;
use crate::mapping::{Rule, Rules};
use crate::model::{Reason, RowBuilder, Type, Value};

/// Spanner's limit on nesting.
const MAX_DEPTH: usize = 80;

/// Appends a value as JSON. Bytes are base64.
pub fn write(value: Value<'_>, out: &mut String) {
    let mut bytes = std::mem::take(out).into_bytes();
    append(value, &mut bytes, &mut String::new());
    *out = String::from_utf8(bytes).expect("JSON is written from whole strings");
}

/// Floats are spelt as they are in a text column. A document stays as it is, for [`Inspector`].
fn append(value: Value<'_>, out: &mut Vec<u8>, digits: &mut String) {
    digits.clear();
    match value {
        Value::Float32(float) if float.is_finite() => number::write_float(float, digits),
        Value::Float(float) if float.is_finite() => number::write_float(float, digits),
        Value::Json(document) => out.extend_from_slice(document.as_bytes()),
        Value::Array(elements) => {
            return json::write_array(elements.iter(), out, |one, out| append(one, out, digits));
        }
        other => json::write_value(other, out),
    }
    out.extend_from_slice(digits.as_bytes());
}

/// The elements of a JSON array, if that is what the text is.
pub fn push_elements(text: &str, keep_json: bool, out: &mut RowBuilder) -> Outcome<()> {
    let not_array = |_| {
        Loss::new("the text is not a JSON array; the `split_commas` rule reads a list of words")
    };
    for element in serde_json::from_str::<Vec<&RawValue>>(text).map_err(not_array)? {
        match element.get() {
            "null" => out.push(Value::Null),
            raw if keep_json || raw.starts_with(['{', '[']) => out.push(Value::Json(raw)),
            raw @ ("true" | "false") => out.push(Value::Bool(raw == "true")),
            raw if raw.starts_with('"') => {
                out.push(Value::Text(&serde_json::from_str::<String>(raw).map_err(not_array)?));
            }
            digits => out.push(Value::Decimal(digits)),
        }
    }
    Ok(())
}

/// Reads documents for one column, reusing its buffers.
#[derive(Clone, Debug, Default)]
pub struct Inspector {
    /// The hashes of the keys of the objects that are open.
    keys: Vec<u64>,
    /// Where each open object or array starts in `keys`.
    open: Vec<usize>,
    mended: String,
}

impl Inspector {
    /// The document, with the rules applied. `is_jsonb` says that numbers of any width are kept.
    pub fn inspect<'a>(
        &'a mut self,
        text: &'a str,
        rules: Rules,
        is_jsonb: bool,
    ) -> Outcome<&'a str> {
        if text.len() > Type::MAX_BYTES as usize {
            let cause = format!(
                "the document has {} bytes, which is more than any column holds, and no rule \
                 shortens a document; drop the column, or shorten it in the source",
                text.len()
            );
            let cause = cause.into();
            return Err(Loss { reason: Reason::ValueTooLong, cause });
        }
        serde_json::from_str::<IgnoredAny>(text)
            .map_err(|error| Loss::new(format!("the text is not JSON: {error}")))?;
        self.keys.clear();
        self.open.clear();
        self.mended.clear();
        let (bytes, mut at, mut copied, mut last_string) = (text.as_bytes(), 0, 0, "");
        while let Some(&byte) = bytes.get(at) {
            let start = at;
            at += 1;
            match byte {
                b'"' => {
                    at = string_end(bytes, at);
                    last_string = &text[start..at];
                }
                b':' => self.keys.push(hash_key(last_string)),
                b'{' | b'[' if self.open.len() == MAX_DEPTH => {
                    return Err(Loss::new("the document nests deeper than 80 levels"));
                }
                b'{' | b'[' => self.open.push(self.keys.len()),
                b'}' | b']' => self.close(rules)?,
                b'-' | b'0'..=b'9' if !is_jsonb => {
                    let in_number = |byte: &&u8| byte.is_ascii_digit() || b"+-.eE".contains(byte);
                    at += bytes[at..].iter().take_while(in_number).count();
                    if let Some(mended) = mend_number(&text[start..at], rules)? {
                        self.mended.push_str(&text[copied..start]);
                        self.mended.push_str(&mended);
                        copied = at;
                    }
                }
                _ => {}
            }
        }
        if copied == 0 {
            return Ok(text);
        }
        self.mended.push_str(&text[copied..]);
        Ok(&self.mended)
    }

    fn close(&mut self, rules: Rules) -> Outcome<()> {
        let start = self.open.pop().unwrap_or(0);
        let keys = &mut self.keys[start..];
        keys.sort_unstable();
        if keys.windows(2).any(|pair| pair[0] == pair[1]) && !rules.has(Rule::DuplicateJsonKeys) {
            return Err(Loss::new(
                "an object repeats a key, of which Spanner keeps one value; the \
                 `duplicate_json_keys` rule allows that",
            ));
        }
        self.keys.truncate(start);
        Ok(())
    }
}

/// Just past the closing quote of a string whose contents start at `at`.
fn string_end(bytes: &[u8], mut at: usize) -> usize {
    while let Some(found) = bytes.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest)) {
        if bytes[at + found] == b'"' {
            return at + found + 1;
        }
        at += found + 2;
    }
    bytes.len()
}

fn hash_key(quoted: &str) -> u64 {
    let unescaped = quoted.contains('\\').then(|| serde_json::from_str::<String>(quoted).ok());
    xxh3_64(unescaped.flatten().as_deref().unwrap_or(quoted.trim_matches('"')).as_bytes())
}

/// What replaces a number that Spanner would not give back; `None` if it would.
fn mend_number(digits: &str, rules: Rules) -> Outcome<Option<String>> {
    if digits.parse::<i64>().is_ok() || digits.parse::<u64>().is_ok() {
        return Ok(None);
    }
    let printed = digits.parse::<f64>().ok().filter(|float| float.is_finite());
    let printed = printed.map(grisu::print);
    if printed.as_deref().is_some_and(|printed| Decimal::parse(printed) == Decimal::parse(digits)) {
        Ok(None)
    } else if rules.has(Rule::QuoteJsonNumbers) {
        Ok(Some(format!("\"{digits}\"")))
    } else if rules.has(Rule::RoundJson) && printed.is_some() {
        Ok(printed)
    } else {
        Err(Loss::new(
            "the document has a number that Spanner's floats do not give back; the `round_json` or \
             `quote_json_numbers` rule allows that",
        ))
    }
}
