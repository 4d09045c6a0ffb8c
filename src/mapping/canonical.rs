//! One form for each value, so that equal values have equal bytes. Spanner prints JSON anew.

use std::borrow::Cow;
use std::fmt::Write;

use serde_json::value::RawValue;

use crate::format::json::Members;
use crate::mapping::convert::Decimal;
use crate::model::{Dialect, Row, RowBuilder, RowView, Value};

/// Deeper than Spanner nests.
const DEEPEST: usize = 100;

pub fn digest(row: RowView<'_>) -> u128 {
    xxhash_rust::xxh3::xxh3_128(row.packed())
}

pub fn row(row: RowView<'_>, dialect: Dialect) -> Row {
    let mut builder = RowBuilder::default();
    for value in row.iter() {
        match value {
            Value::Float(float) if float.is_nan() => builder.push(Value::Float(f64::NAN)),
            Value::Float32(float) if float.is_nan() => builder.push(Value::Float32(f32::NAN)),
            Value::Json(text) => {
                let mut out = String::with_capacity(text.len());
                let is_json = json(text.trim(), dialect, 0, &mut out).is_some();
                builder.push(Value::Json(if is_json { &out } else { text }));
            }
            Value::Array(elements) => {
                builder.push(Value::Array(self::row(elements, dialect).view()))
            }
            _ => builder.push(value),
        }
    }
    builder.finish()
}

fn json(text: &str, dialect: Dialect, depth: usize, out: &mut String) -> Option<()> {
    match text.bytes().next().filter(|_| depth < DEEPEST)? {
        b'{' => {
            let Members(mut members) = serde_json::from_str(text).ok()?;
            // Of a repeated key, GoogleSQL keeps the first value and PostgreSQL the last.
            if dialect == Dialect::PostgreSql {
                members.reverse();
            }
            members.sort_by(|one, other| one.0.cmp(&other.0));
            members.dedup_by(|later, first| later.0 == first.0);
            out.push('{');
            for (index, (name, value)) in members.into_iter().enumerate() {
                let comma = if index == 0 { "" } else { "," };
                write!(out, "{comma}{}:", serde_json::Value::from(name)).ok()?;
                json(value.get(), dialect, depth + 1, out)?;
            }
            out.push('}');
        }
        b'[' => {
            out.push('[');
            let elements: Vec<&RawValue> = serde_json::from_str(text).ok()?;
            for (index, value) in elements.iter().enumerate() {
                out.push_str(if index == 0 { "" } else { "," });
                json(value.get(), dialect, depth + 1, out)?;
            }
            out.push(']');
        }
        b'"' => write!(out, "{}", serde_json::from_str::<serde_json::Value>(text).ok()?).ok()?,
        b'-' | b'0'..=b'9' => {
            // GoogleSQL holds these as floats, and may print more digits than they need.
            let is_float = dialect == Dialect::GoogleSql && text.contains(['.', 'e', 'E']);
            let digits = match is_float {
                true => Cow::Owned(format!("{:e}", text.parse::<f64>().ok()?)),
                false => Cow::Borrowed(text),
            };
            let number = Decimal::parse(&digits)?;
            // PostgreSQL's widest numbers.
            if number.whole_digits() > 131_072 || number.scale() > 16_383 {
                return None;
            }
            number.write(out);
        }
        _ => out.push_str(text),
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn are_equal(dialect: Dialect, one: &str, other: &str) -> bool {
        let form = |text| row(Row::of([Value::Json(text)]).view(), dialect);
        form(one) == form(other)
    }

    #[test]
    fn json_is_compared_by_value() {
        let google = |one, other| are_equal(Dialect::GoogleSql, one, other);
        assert!(google(r#" {"b": [52.0, 1e2], "a": "\u00e9"}"#, r#"{"a":"é","b":[52,100.0]}"#));
        assert!(google(r#"{"a": 1, "a": 2}"#, r#"{"a":1}"#));
        assert!(!google("9007199254740993", "9007199254740992"));
        assert!(
            !google(r#"["1"]"#, "[1]") && !google("[1,2]", "[2,1]") && !google("[1,2]", "[12]")
        );
        assert!(are_equal(Dialect::PostgreSql, r#"{"a": 1, "a": 2}"#, r#"{"a": 2.00}"#));
        assert!(!are_equal(Dialect::PostgreSql, "0.100000000000000000001", "0.1"));
    }
}
