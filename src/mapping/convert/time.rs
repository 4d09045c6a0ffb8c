//! Values into `DATE` and `TIMESTAMP`.

use super::loss::{Loss, Outcome};
use crate::mapping::{Rule, Rules};
use crate::model::{Date, Timestamp, Value};

/// 0001-01-01T00:00:00Z.
pub const FIRST: Timestamp = Timestamp::new(-62_135_596_800, 0);
/// The last microsecond of 9999, which both dialects hold.
const LAST: Timestamp = Timestamp::new(253_402_300_799, 999_999_000);

/// Where a value lies in Spanner's calendar.
enum Moment {
    At(Timestamp),
    /// MySQL's date with a zero year, month or day.
    Zero,
    Before,
    After,
}

fn moment(value: Value<'_>) -> Outcome<Moment> {
    let instant = match value {
        Value::Timestamp(instant) => instant,
        Value::Date(date) => date.midnight(),
        Value::Text(text) => {
            match Timestamp::parse(text).or_else(|| Date::parse(text).map(Date::midnight)) {
                Some(instant) => instant,
                None => {
                    return beyond_calendar(text)
                        .ok_or_else(|| Loss::new("the text is not a date or time in ISO 8601"));
                }
            }
        }
        other => return Err(Loss::wrong_kind(other)),
    };
    Ok(match instant {
        _ if instant.fits_spanner() => Moment::At(instant),
        _ if instant < FIRST => Moment::Before,
        _ => Moment::After,
    })
}

fn beyond_calendar(text: &str) -> Option<Moment> {
    let (is_negative, unsigned) = (text.starts_with('-'), text.trim_start_matches(['-', '+']));
    if unsigned.eq_ignore_ascii_case("infinity") {
        return Some(if is_negative { Moment::Before } else { Moment::After });
    }
    let mut parts = unsigned.split(['-', ' ', 'T']).map(|part| part.parse::<u64>().ok());
    let (year, month, day) = (parts.next()??, parts.next()??, parts.next()??);
    match () {
        _ if month > 12 || day > 31 => None,
        _ if is_negative || text.ends_with(" BC") => Some(Moment::Before),
        _ if month == 0 || day == 0 => Some(Moment::Zero),
        _ => (year > 9_999).then_some(Moment::After),
    }
}

/// Applies the rules for what the calendar lacks. `None` is `NULL`.
fn settle(moment: Moment, rules: Rules, nullable: bool) -> Outcome<Option<Timestamp>> {
    let clamps = rules.has(Rule::ClampDates);
    match moment {
        Moment::At(instant) => Ok(Some(instant)),
        Moment::Zero if rules.has(Rule::ZeroDatesToNull) && nullable => Ok(None),
        Moment::Zero | Moment::Before if clamps => Ok(Some(FIRST)),
        Moment::After if clamps => Ok(Some(LAST)),
        Moment::Zero if !nullable => Err(Loss::new(
            "the date has a zero month or day, and the column is NOT NULL; the `clamp_dates` rule \
             allows that",
        )),
        Moment::Zero => Err(Loss::new(
            "the date has a zero month or day; the `zero_dates_to_null` or `clamp_dates` rule \
             allows that",
        )),
        Moment::Before | Moment::After => Err(Loss::new(
            "the date is outside the years 1 to 9999; the `clamp_dates` rule allows that",
        )),
    }
}

pub fn to_timestamp(value: Value<'_>, rules: Rules, nullable: bool) -> Outcome<Value<'static>> {
    Ok(settle(moment(value)?, rules, nullable)?.map_or(Value::Null, Value::Timestamp))
}

pub fn to_date(value: Value<'_>, rules: Rules, nullable: bool) -> Outcome<Value<'static>> {
    let moment = moment(value)?;
    if let Moment::At(instant) = moment
        && instant.date().map(Date::midnight) != Some(instant)
        && !rules.has(Rule::DropTime)
    {
        return Err(Loss::new("the value has a time of day; the `drop_time` rule allows that"));
    }
    Ok(settle(moment, rules, nullable)?.and_then(Timestamp::date).map_or(Value::Null, Value::Date))
}
