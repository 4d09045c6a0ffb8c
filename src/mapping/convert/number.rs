//! Values into `BOOL`, `INT64`, floats and `NUMERIC`.

use std::fmt::{Display, LowerExp, Write};
use std::str::FromStr;

use super::decimal::Decimal;
use super::loss::{Loss, Outcome};
use crate::mapping::{Rule, Rules};
use crate::model::Value;

/// The digits that a column holds before and after the point.
pub const NUMERIC: (i64, i64) = (29, 9);
pub const PG_NUMERIC: (i64, i64) = (131_072, 16_383);

/// A float counts as the shortest digits that give it back: 45.67, not 45.66999816894531.
fn digits<'a>(value: Value<'a>, buffer: &'a mut String) -> Outcome<&'a str> {
    buffer.clear();
    match value {
        Value::Decimal(text) | Value::Text(text) | Value::Json(text) => return Ok(text),
        Value::Bool(value) => return Ok(if value { "1" } else { "0" }),
        Value::Int(value) => buffer.push_str(itoa::Buffer::new().format(value)),
        Value::Float32(value) => _ = write!(buffer, "{value:e}"),
        Value::Float(value) => _ = write!(buffer, "{value:e}"),
        other => return Err(Loss::wrong_kind(other)),
    }
    Ok(buffer)
}

fn decimal(digits: &str) -> Outcome<Decimal<'_>> {
    Decimal::parse(digits).ok_or_else(|| Loss::new("the value is not a finite number"))
}

pub fn to_bool(value: Value<'_>, rules: Rules, buffer: &mut String) -> Outcome<bool> {
    if let Value::Bool(value) = value {
        return Ok(value);
    }
    let text = digits(value, buffer)?;
    let is_one_of = |words: [&str; 6]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    if is_one_of(["1", "true", "t", "yes", "y", "on"]) {
        return Ok(true);
    }
    if is_one_of(["0", "false", "f", "no", "n", "off"]) {
        return Ok(false);
    }
    let number = Decimal::parse(text).ok_or_else(|| Loss::new("the text is not true or false"))?;
    if number.is_zero() || Some(number) == Decimal::parse("1") || rules.has(Rule::NonzeroIsTrue) {
        Ok(!number.is_zero())
    } else {
        Err(Loss::new("the number is neither 0 nor 1; the `nonzero_is_true` rule allows that"))
    }
}

pub fn to_int(value: Value<'_>, rules: Rules, buffer: &mut String) -> Outcome<i64> {
    let out_of_range = || Loss::new("the number does not fit 64 bits; NUMERIC holds more");
    if let Value::Float(float) = value
        && float.fract() == 0.0
    {
        // Its shortest digits would be another integer.
        return i64::try_from(float as i128).map_err(|_| out_of_range());
    }
    let text = digits(value, buffer)?;
    if let Ok(whole) = text.parse() {
        return Ok(whole);
    }
    let (mut number, mut shortened, mut plain) = (decimal(text)?, String::new(), String::new());
    if number.scale() > 0 {
        if !rules.has(Rule::Round) && !rules.has(Rule::CutFraction) {
            let cause = "the number has a fraction; the `round` or `cut_fraction` rule allows that";
            return Err(Loss::new(cause));
        }
        number = number.shorten(0, !rules.has(Rule::CutFraction), &mut shortened);
    }
    if number.whole_digits() > 19 {
        return Err(out_of_range());
    }
    number.write(&mut plain);
    plain.parse().map_err(|_| out_of_range())
}

/// `f32` or `f64`.
pub trait Float: Copy + FromStr + LowerExp + Display + Into<f64> {
    /// Any decimal of this many digits comes back from a normal float.
    const DIGITS: usize;
    const SMALLEST_NORMAL: f64;
}

impl Float for f32 {
    const DIGITS: usize = f32::DIGITS as usize;
    const SMALLEST_NORMAL: f64 = f32::MIN_POSITIVE as f64;
}

impl Float for f64 {
    const DIGITS: usize = f64::DIGITS as usize;
    const SMALLEST_NORMAL: f64 = f64::MIN_POSITIVE;
}

/// Whether `float` prints as `number`, in its shortest form or to as many digits as that has.
pub fn prints_as<F: Float>(float: F, number: Decimal<'_>) -> bool {
    /// No float has more significant digits.
    const LONGEST: usize = 767;
    let is_number = |printed: String| Decimal::parse(&printed) == Some(number);
    number.is_zero()
        || (number.precision() <= F::DIGITS && float.into().abs() >= F::SMALLEST_NORMAL)
        || is_number(format!("{float:e}"))
        || is_number(format!("{float:.*e}", number.precision().min(LONGEST) - 1))
}

pub fn to_float<F: Float>(value: Value<'_>, rules: Rules, buffer: &mut String) -> Outcome<F> {
    let text = digits(value, buffer)?;
    let float: F = text.parse().map_err(|_| Loss::new("the text is not a number"))?;
    let is_exact = match (Decimal::parse(text), value) {
        // NaN and the infinities.
        (None, _) => true,
        _ if float.into().is_infinite() => return Err(Loss::new("the number is too large")),
        (_, Value::Int(whole)) => float.into() as i128 == i128::from(whole),
        (Some(number), _) => prints_as(float, number),
    };
    if is_exact || rules.has(Rule::Round) {
        Ok(float)
    } else {
        Err(Loss::new("the number has more digits than it holds; the `round` rule allows that"))
    }
}

/// What [`write_numeric`] gives, if that is a start of `text` and fits either dialect.
#[inline]
pub fn plain_numeric(text: &[u8]) -> Option<&[u8]> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let whole = unsigned.iter().take_while(|byte| byte.is_ascii_digit()).count();
    let scale = match &unsigned[whole..] {
        [] => 0,
        [b'.', fraction @ ..] if fraction.iter().all(u8::is_ascii_digit) => {
            fraction.iter().rposition(|&digit| digit != b'0').map_or(0, |last| last + 1)
        }
        _ => return None,
    };
    let sign = text.len() - unsigned.len();
    let has_needless_start = unsigned.first() == Some(&b'0') && (whole > 1 || sign > scale);
    let fits = (1..=NUMERIC.0).contains(&(whole as i64)) && scale as i64 <= NUMERIC.1;
    (fits && !has_needless_start).then(|| &text[..sign + whole + scale + usize::from(scale > 0)])
}

/// Appends plain digits, without needless zeros.
pub fn write_numeric(
    value: Value<'_>,
    limits @ (most_whole, most_scale): (i64, i64),
    rules: Rules,
    out: &mut String,
) -> Outcome<()> {
    if let Value::Int(whole) = value {
        out.push_str(itoa::Buffer::new().format(whole));
        return Ok(());
    }
    let (mut printed, mut shortened) = (String::new(), String::new());
    let text = digits(value, &mut printed)?;
    if limits == PG_NUMERIC && text.eq_ignore_ascii_case("NaN") {
        out.push_str("NaN");
        return Ok(());
    }
    let mut number = decimal(text)?;
    if number.scale() > most_scale {
        if !rules.has(Rule::Round) {
            return Err(Loss::new(format!(
                "the number has {} digits after the point, and it holds {most_scale}; the `round` \
                 rule allows that",
                number.scale()
            )));
        }
        number = number.shorten(most_scale, true, &mut shortened);
    }
    if number.whole_digits() > most_whole {
        return Err(Loss::new(format!(
            "the number has {} digits before the point, and it holds {most_whole}",
            number.whole_digits()
        )));
    }
    number.write(out);
    Ok(())
}

/// Appends the shortest digits that give the float back; with an exponent, as in `3.4E+38`, only
/// when it is very large or very small.
pub fn write_float(float: impl Float, out: &mut String) {
    let wide: f64 = float.into();
    if wide.is_infinite() {
        out.push_str(if wide < 0.0 { "-Infinity" } else { "Infinity" });
    } else if wide.abs() >= 1e21 {
        out.push_str(&format!("{float:e}").replace('e', "E+"));
    } else if wide != 0.0 && wide.abs() < 1e-6 {
        out.push_str(&format!("{float:e}").replace('e', "E"));
    } else {
        _ = write!(out, "{float}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_way_to_a_numeric_agrees_with_the_long_one() {
        let mut texts = vec![String::new()];
        for _ in 0..6 {
            let longer = texts
                .iter()
                .flat_map(|text| "-+.0e17".chars().map(move |next| format!("{text}{next}")));
            texts = longer.chain([String::new()]).collect();
        }
        texts.extend((27..32).map(|digits| "9".repeat(digits)));
        texts.extend((7..12).map(|digits| format!("0.{}00", "9".repeat(digits))));
        for text in &texts {
            if let Some(short) = plain_numeric(text.as_bytes()) {
                let mut long = String::new();
                write_numeric(Value::Decimal(text), NUMERIC, Rules::default(), &mut long).unwrap();
                assert_eq!(short, long.as_bytes(), "{text}");
            }
        }
        assert_eq!(plain_numeric(b"-0.50"), Some(&b"-0.5"[..]));
    }
}
