//! The operators and functions that give `NULL` for any `NULL` argument.

use std::cmp::Ordering;

use super::Datum::{self, Array, Bool, Bytes, Float, Int, Json, Null, Text};
use super::Undefined;
use crate::db::embedded::numeric::Numeric;
use crate::model::uuid_text;

/// `None` for arguments that it has no value for.
type Body = fn(&[Datum]) -> Option<Datum>;

/// A place in [`FUNCTIONS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function(usize);

const FUNCTIONS: &[(&str, Body)] = &[
    ("=", |all| compare(all, |order| order == Some(Ordering::Equal))),
    ("!= <>", |all| compare(all, |order| order != Some(Ordering::Equal))),
    ("<", |all| compare(all, |order| order.is_some_and(Ordering::is_lt))),
    ("<=", |all| compare(all, |order| order.is_some_and(Ordering::is_le))),
    (">", |all| compare(all, |order| order.is_some_and(Ordering::is_gt))),
    (">=", |all| compare(all, |order| order.is_some_and(Ordering::is_ge))),
    ("NOT", |all| if let [Bool(flag)] = all { Some(Bool(!flag)) } else { None }),
    ("+", |all| arithmetic(all, i64::checked_add, Numeric::plus, |left, right| left + right)),
    ("-", |all| arithmetic(all, i64::checked_sub, Numeric::minus, |left, right| left - right)),
    ("*", |all| arithmetic(all, i64::checked_mul, Numeric::times, |left, right| left * right)),
    ("/", divide),
    ("MOD", |all| integers(all, i64::checked_rem)),
    ("DIV", |all| integers(all, i64::checked_div)),
    ("ABS", absolute),
    ("GREATEST", |all| extreme(all, Ordering::Greater)),
    ("LEAST", |all| extreme(all, Ordering::Less)),
    ("CONCAT ||", concatenate),
    ("LOWER", |all| texts(all).map(|[text]| Text(text.to_lowercase()))),
    ("UPPER", |all| texts(all).map(|[text]| Text(text.to_uppercase()))),
    ("TRIM", |all| texts(all).map(|[text]| Text(text.trim().to_owned()))),
    ("LTRIM", |all| texts(all).map(|[text]| Text(text.trim_start().to_owned()))),
    ("RTRIM", |all| texts(all).map(|[text]| Text(text.trim_end().to_owned()))),
    ("STARTS_WITH", |all| texts(all).map(|[text, start]| Bool(text.starts_with(start)))),
    ("ENDS_WITH", |all| texts(all).map(|[text, end]| Bool(text.ends_with(end)))),
    ("STRPOS", |all| texts(all).map(|[text, part]| position(text, part))),
    ("REPLACE", |all| texts(all).map(|[text, from, to]| replace(text, from, to))),
    ("LIKE", |all| texts(all).map(|[text, pattern]| Bool(like(text, pattern)))),
    ("SUBSTR SUBSTRING", substring),
    ("LENGTH CHAR_LENGTH CHARACTER_LENGTH ARRAY_LENGTH", |all| {
        length(all, |text| text.chars().count())
    }),
    ("BYTE_LENGTH", |all| length(all, str::len)),
    ("ARRAY_TO_STRING", join),
    ("JSON_VALUE", json_value),
    ("GENERATE_UUID NEW_UUID", |_| Some(uuid())),
];

impl Function {
    pub fn named(name: &str) -> Option<Self> {
        let has_name = |names: &str| names.split(' ').any(|one| one.eq_ignore_ascii_case(name));
        FUNCTIONS.iter().position(|(names, _)| has_name(names)).map(Self)
    }

    pub fn call(self, arguments: &[Datum]) -> Result<Datum, Undefined> {
        let (names, body) = FUNCTIONS[self.0];
        if arguments.contains(&Null) {
            return Ok(Null);
        }
        body(arguments).ok_or_else(|| {
            let name = names.split(' ').next().unwrap_or(names);
            Undefined(format!("`{name}` overflows, divides by zero, or takes other arguments"))
        })
    }
}

fn compare(all: &[Datum], holds: fn(Option<Ordering>) -> bool) -> Option<Datum> {
    let [left, right] = all else { return None };
    Some(Bool(holds(left.compare(right).ok()?)))
}

fn integers(all: &[Datum], whole: fn(i64, i64) -> Option<i64>) -> Option<Datum> {
    if let [Int(left), Int(right)] = all { whole(*left, *right).map(Int) } else { None }
}

fn arithmetic(
    all: &[Datum],
    whole: fn(i64, i64) -> Option<i64>,
    exact: fn(Numeric, Numeric) -> Option<Numeric>,
    float: fn(f64, f64) -> f64,
) -> Option<Datum> {
    match all {
        [Int(_), Int(_)] => integers(all, whole),
        [left, right] => match left.numeric().zip(right.numeric()) {
            Some((left, right)) => exact(left, right).map(Datum::Numeric),
            None => Some(Float(float(left.float()?, right.float()?))),
        },
        _ => None,
    }
}

fn divide(all: &[Datum]) -> Option<Datum> {
    match all {
        [_, divisor] if divisor.float() == Some(0.0) => None,
        [Int(left), Int(right)] => Some(Float(*left as f64 / *right as f64)),
        _ => arithmetic(all, i64::checked_div, Numeric::over, |left, right| left / right),
    }
}

fn absolute(all: &[Datum]) -> Option<Datum> {
    match all {
        [Int(number)] => number.checked_abs().map(Int),
        [Float(number)] => Some(Float(number.abs())),
        [Datum::Numeric(number)] => Some(Datum::Numeric(number.abs())),
        _ => None,
    }
}

fn extreme(all: &[Datum], wanted: Ordering) -> Option<Datum> {
    let best = all.iter().try_fold(all.first()?, |best, next| {
        Some(if next.compare(best).ok()? == Some(wanted) { next } else { best })
    });
    best.cloned()
}

fn text(datum: &Datum) -> Option<&str> {
    if let Text(text) = datum { Some(text) } else { None }
}

fn texts<const N: usize>(all: &[Datum]) -> Option<[&str; N]> {
    all.iter().map(text).collect::<Option<Vec<_>>>()?.try_into().ok()
}

fn concatenate(all: &[Datum]) -> Option<Datum> {
    let (first, rest) = all.split_first()?;
    rest.iter().try_fold(first.clone(), |joined, next| match (joined, next) {
        (Text(joined), Text(next)) => Some(Text(joined + next)),
        (Bytes(joined), Bytes(next)) => Some(Bytes([&joined[..], next].concat())),
        _ => None,
    })
}

fn position(text: &str, part: &str) -> Datum {
    Int(text.find(part).map_or(0, |at| text[..at].chars().count() as i64 + 1))
}

fn replace(text: &str, from: &str, to: &str) -> Datum {
    Text(if from.is_empty() { text.to_owned() } else { text.replace(from, to) })
}

fn like(text: &str, pattern: &str) -> bool {
    // `matched[n]` says whether the pattern so far matches the first `n` characters.
    let text: Vec<char> = text.chars().collect();
    let mut matched = vec![false; text.len() + 1];
    matched[0] = true;
    let mut pattern = pattern.chars();
    while let Some(mark) = pattern.next() {
        if mark == '%' {
            let first = matched.iter().position(|&so_far| so_far).unwrap_or(matched.len());
            matched[first..].fill(true);
            continue;
        }
        let wanted = if mark == '\\' { pattern.next() } else { Some(mark) };
        for (at, &character) in text.iter().enumerate().rev() {
            matched[at + 1] = matched[at] && (mark == '_' || wanted == Some(character));
        }
        matched[0] = false;
    }
    matched[text.len()]
}

fn substring(all: &[Datum]) -> Option<Datum> {
    let (text, start, count) = match all {
        [Text(text), Int(start)] => (text, *start, usize::MAX),
        [Text(text), Int(start), Int(count)] => (text, *start, usize::try_from(*count).ok()?),
        _ => return None,
    };
    let skipped = if start < 0 { text.chars().count() as i64 + start } else { start - 1 };
    Some(Text(text.chars().skip(skipped.max(0) as usize).take(count).collect()))
}

fn length(all: &[Datum], of_text: fn(&str) -> usize) -> Option<Datum> {
    match all {
        [Text(text)] => Some(Int(of_text(text) as i64)),
        [Bytes(bytes)] => Some(Int(bytes.len() as i64)),
        [Array(elements)] => Some(Int(elements.len() as i64)),
        _ => None,
    }
}

fn join(all: &[Datum]) -> Option<Datum> {
    let [Array(elements), Text(separator), for_null @ ..] = all else { return None };
    let parts =
        elements.iter().filter_map(|element| text(element).or_else(|| text(for_null.first()?)));
    Some(Text(parts.collect::<Vec<_>>().join(separator)))
}

fn json_value(all: &[Datum]) -> Option<Datum> {
    let (document, path) = match all {
        [Json(document) | Text(document)] => (document, "$"),
        [Json(document) | Text(document), Text(path)] => (document, path.as_str()),
        _ => return None,
    };
    let pointer = path.strip_prefix('$')?.replace(['.', '['], "/").replace([']', '"'], "");
    let document: serde_json::Value = serde_json::from_str(document).unwrap_or_default();
    Some(match document.pointer(&pointer) {
        Some(serde_json::Value::String(text)) => Text(text.clone()),
        Some(scalar) if scalar.is_number() || scalar.is_boolean() => Text(scalar.to_string()),
        _ => Null,
    })
}

fn uuid() -> Datum {
    let version_and_variant = (0xF << 76) | (0b11 << 62);
    let bits = (fastrand::u128(..) & !version_and_variant) | (4 << 76) | (0b10 << 62);
    Text(uuid_text(&bits.to_be_bytes()))
}
