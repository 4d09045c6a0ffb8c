//! Days and instants, with the text forms that Spanner uses.
//!
//! Formatting is done by hand because it runs for every cell of every commit.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::digits::{ZEROS, eight_digits, pairs_of_digits};

const SECONDS_A_DAY: i64 = 86_400;
const NANOS_A_SECOND: u32 = 1_000_000_000;
/// 0001-01-01 to 9999-12-31.
const SPANNER_DAYS: std::ops::RangeInclusive<i64> = -719_162..=2_932_896;

/// A day of the proleptic Gregorian calendar.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Date(i32);

/// An instant, to the nanosecond.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Timestamp {
    seconds: i64,
    nanos: u32,
}

impl Date {
    /// The day that lies `days` after 1970-01-01.
    pub const fn from_days(days: i32) -> Self {
        Self(days)
    }

    /// That day, if the calendar has it.
    #[inline]
    pub fn from_parts(year: i32, month: u32, day: u32) -> Option<Self> {
        chrono::NaiveDate::from_ymd_opt(year, month, day).map(|date| Self(date.to_epoch_days()))
    }

    /// Reads `YYYY-MM-DD`.
    pub fn parse(text: &str) -> Option<Self> {
        Self::parse_ascii(text.as_bytes())
    }

    #[inline]
    fn parse_ascii(text: &[u8]) -> Option<Self> {
        let &[y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2] = text else { return None };
        let year = number(&[y1, y2, y3, y4])?;
        Self::from_parts(year as i32, number(&[m1, m2])?, number(&[d1, d2])?)
    }

    /// Days since 1970-01-01.
    pub const fn days(self) -> i32 {
        self.0
    }

    /// Its first instant in UTC.
    pub fn midnight(self) -> Timestamp {
        Timestamp::new(i64::from(self.0) * SECONDS_A_DAY, 0)
    }

    /// Whether its year is 1 to 9999.
    pub fn fits_spanner(self) -> bool {
        SPANNER_DAYS.contains(&i64::from(self.0))
    }

    /// Appends `YYYY-MM-DD`.
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        write_day(i64::from(self.0), out);
    }
}

impl Timestamp {
    /// The instant that lies `seconds` and `nanos` after 1970-01-01T00:00:00Z.
    #[inline]
    pub const fn new(seconds: i64, nanos: u32) -> Self {
        if nanos < NANOS_A_SECOND {
            return Self { seconds, nanos };
        }
        let seconds = seconds.saturating_add((nanos / NANOS_A_SECOND) as i64);
        Self { seconds, nanos: nanos % NANOS_A_SECOND }
    }

    /// From microseconds since 1970.
    #[inline]
    pub const fn from_micros(micros: i64) -> Self {
        Self::new(micros.div_euclid(1_000_000), micros.rem_euclid(1_000_000) as u32 * 1_000)
    }

    /// From milliseconds since 1970.
    #[inline]
    pub const fn from_millis(millis: i64) -> Self {
        Self::new(millis.div_euclid(1_000), millis.rem_euclid(1_000) as u32 * 1_000_000)
    }

    /// This machine's clock.
    pub fn now() -> Self {
        let now = chrono::DateTime::<chrono::Utc>::from(crate::beam::simulation::now());
        Self::from_micros(now.timestamp_micros())
    }

    /// Reads ISO 8601 with `T` or a space, up to nine fraction digits, and `Z`, an offset or no
    /// zone, which means UTC.
    pub fn parse(text: &str) -> Option<Self> {
        Self::parse_ascii(text.as_bytes())
    }

    pub(crate) fn parse_ascii(text: &[u8]) -> Option<Self> {
        let (day, time) = text.split_at_checked(10)?;
        let [b'T' | b't' | b' ', h1, h2, b':', m1, m2, b':', s1, s2, rest @ ..] = time else {
            return None;
        };
        let hour = number(&[*h1, *h2]).filter(|&hour| hour < 24)?;
        let minute = number(&[*m1, *m2]).filter(|&minute| minute < 60)?;
        let second = number(&[*s1, *s2]).filter(|&second| second < 60)?;
        let (nanos, zone) = match rest {
            [b'.', rest @ ..] => {
                let (mut nanos, mut unit, mut zone) = (0, NANOS_A_SECOND, rest);
                while let [digit @ b'0'..=b'9', rest @ ..] = zone
                    && unit > 1
                {
                    unit /= 10;
                    (nanos, zone) = (nanos + unit * u32::from(digit - b'0'), rest);
                }
                (unit < NANOS_A_SECOND).then_some((nanos, zone))?
            }
            zone => (0, zone),
        };
        let seconds = i64::from(hour * 3_600 + minute * 60 + second) - offset_seconds(zone)?;
        Some(Self::new(Date::parse_ascii(day)?.midnight().seconds + seconds, nanos))
    }

    /// Whole seconds since 1970, rounded down.
    pub const fn seconds(self) -> i64 {
        self.seconds
    }

    /// Nanoseconds past [`Timestamp::seconds`].
    pub const fn nanos(self) -> u32 {
        self.nanos
    }

    /// Its day in UTC, unless that is millions of years away.
    pub fn date(self) -> Option<Date> {
        i32::try_from(self.seconds.div_euclid(SECONDS_A_DAY)).ok().map(Date)
    }

    /// Whether its year is 1 to 9999.
    #[inline]
    pub fn fits_spanner(self) -> bool {
        let (first, last) = (SPANNER_DAYS.start(), SPANNER_DAYS.end());
        (first * SECONDS_A_DAY..(last + 1) * SECONDS_A_DAY).contains(&self.seconds)
    }

    /// Appends RFC 3339 in UTC, without trailing zeros in the fraction.
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        write_day(self.seconds.div_euclid(SECONDS_A_DAY), out);
        let mut time = [0; 20];
        let size = self.spell_time(&mut time);
        out.extend_from_slice(&time[..size]);
    }

    /// The same text and its length, if its year is 1 to 9999.
    #[inline]
    pub(crate) fn spell(self, text: &mut [u8; 30]) -> Option<usize> {
        let (day, time) = text.split_first_chunk_mut().filter(|_| self.fits_spanner())?;
        let (year, month, day_of_month) = calendar(self.seconds.div_euclid(SECONDS_A_DAY));
        *day = spell_day(year as u64, month, day_of_month);
        Some(day.len() + self.spell_time(time.first_chunk_mut()?))
    }

    /// From the `T` to the `Z`.
    #[inline(always)]
    fn spell_time(self, text: &mut [u8; 20]) -> usize {
        let second = self.seconds.rem_euclid(SECONDS_A_DAY) as u64;
        let (tenths, rest) = (self.nanos / 100_000_000, self.nanos % 100_000_000);
        let clock = (second / 3_600) | (second / 60 % 60) << 16 | (second % 60) << 32;
        let [h1, h2, m1, m2, s1, s2, ..] = (pairs_of_digits(clock) | ZEROS).to_le_bytes();
        let (tenths, rest) = (b'0' + tenths as u8, eight_digits(rest.into()));
        text[..11].copy_from_slice(&[b'T', h1, h2, b':', m1, m2, b':', s1, s2, b'.', tenths]);
        text[11..19].copy_from_slice(&(rest | ZEROS).to_le_bytes());
        let end = if self.nanos == 0 { 9 } else { 19 - rest.leading_zeros() as usize / 8 };
        text[end] = b'Z';
        end + 1
    }
}

#[inline(always)]
fn number<const N: usize>(digits: &[u8; N]) -> Option<u32> {
    let valid = digits.iter().all(u8::is_ascii_digit);
    valid.then(|| digits.iter().fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0')))
}

fn offset_seconds(zone: &[u8]) -> Option<i64> {
    let (sign, hours, minutes) = match *zone {
        [] | [b'Z' | b'z'] => return Some(0),
        [sign, h1, h2] => (sign, [h1, h2], *b"00"),
        [sign, h1, h2, m1, m2] | [sign, h1, h2, b':', m1, m2] => (sign, [h1, h2], [m1, m2]),
        _ => return None,
    };
    let hours = number(&hours).filter(|&hours| hours < 24)?;
    let size = i64::from(hours * 3_600 + number(&minutes).filter(|&minutes| minutes < 60)? * 60);
    match sign {
        b'+' => Some(size),
        b'-' => Some(-size),
        _ => None,
    }
}

/// Counts in eras of 400 years that start on 1 March, so that leap days come last.
#[inline(always)]
fn calendar(days: i64) -> (i64, u32, u32) {
    let shifted = days + 719_468;
    let (era, of_era) = (shifted.div_euclid(146_097), shifted.rem_euclid(146_097) as u32);
    let (century, of_century) = ((4 * of_era + 3) / 146_097, (4 * of_era + 3) % 146_097);
    let (year_of_century, of_year) = ((of_century | 3) / 1_461, (of_century | 3) % 1_461 / 4);
    // The high half counts months and the low half days, as Neri and Schneider showed.
    let scaled = 2_141 * of_year + 197_913;
    let (month, day) = (scaled >> 16, (scaled & 0xFFFF) / 2_141 + 1);
    let (month, is_next_year) = if month > 12 { (month - 12, 1) } else { (month, 0) };
    (era * 400 + i64::from(100 * century + year_of_century + is_next_year), month, day)
}

/// For a year of four digits.
#[inline(always)]
fn spell_day(year: u64, month: u32, day: u32) -> [u8; 10] {
    let pairs = (year / 100) | (year % 100) << 16 | u64::from(month) << 32 | u64::from(day) << 48;
    let [y1, y2, y3, y4, m1, m2, d1, d2] = (pairs_of_digits(pairs) | ZEROS).to_le_bytes();
    [y1, y2, y3, y4, b'-', m1, m2, b'-', d1, d2]
}

fn write_day(days: i64, out: &mut Vec<u8>) {
    match calendar(days) {
        (year @ 0..=9999, month, day) => out.extend_from_slice(&spell_day(year as u64, month, day)),
        (year, month, day) => out.extend(format!("{year:+05}-{month:02}-{day:02}").bytes()),
    }
}

fn show(f: &mut fmt::Formatter<'_>, write: impl FnOnce(&mut Vec<u8>)) -> fmt::Result {
    let mut text = Vec::with_capacity(32);
    write(&mut text);
    f.write_str(&String::from_utf8_lossy(&text))
}

impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(f, |out| self.write(out))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        show(f, |out| self.write(out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn days_print_as_chrono_prints_them() {
        for days in (SPANNER_DAYS.step_by(97)).chain(0..=146_097) {
            let date = Date::from_days(days as i32);
            let expected = chrono::NaiveDate::from_epoch_days(days as i32).unwrap().to_string();
            assert_eq!(date.to_string(), expected);
            assert_eq!(Date::parse(&expected), Some(date));
        }
    }

    #[test]
    fn instants_are_read_in_any_zone_and_printed_in_utc() {
        for (text, utc) in [
            ("2024-02-08T08:15:30.000Z", "2024-02-08T08:15:30Z"),
            ("2024-02-08 08:15:30.000056", "2024-02-08T08:15:30.000056Z"),
            ("1970-01-01T00:30:00.5+01:00", "1969-12-31T23:30:00.5Z"),
            ("0001-01-01 00:00:00-02", "0001-01-01T02:00:00Z"),
        ] {
            assert_eq!(Timestamp::parse(text).unwrap().to_string(), utc);
        }
    }

    #[test]
    fn instants_print_as_chrono_prints_them_and_are_read_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50_000 {
            let seconds = random.i64(SPANNER_DAYS) * SECONDS_A_DAY + random.i64(0..SECONDS_A_DAY);
            let unit = 10_u32.pow(random.u32(..10));
            let instant = Timestamp::new(seconds, random.u32(..NANOS_A_SECOND) / unit * unit);
            let theirs = chrono::DateTime::from_timestamp(seconds, instant.nanos).unwrap();
            let theirs = theirs.to_rfc3339_opts(chrono::SecondsFormat::Nanos, true);
            let digits = theirs.trim_end_matches('Z').trim_end_matches('0');
            let (theirs, mut text) = (format!("{}Z", digits.trim_end_matches('.')), [0; 30]);
            let size = instant.spell(&mut text).unwrap();
            assert_eq!((&text[..size], &instant.to_string()), (theirs.as_bytes(), &theirs));
            assert_eq!(Timestamp::parse(&theirs), Some(instant));
        }
    }

    #[test]
    fn what_is_no_instant_is_refused() {
        for text in [
            "soon",
            "0000-00-00 00:00:00",
            "2023-02-29T00:00:00Z",
            "2024-01-01T24:00:00Z",
            "2024-01-01T00:00:00.1234567891Z",
            "2024-01-01T00:00:00.Z",
            "2024-01-0東T00:00:00Z",
        ] {
            assert_eq!(Timestamp::parse(text), None, "{text}");
        }
    }

    #[test]
    fn far_instants_print_without_overflow() {
        assert!(Timestamp::new(i64::MAX, 0).to_string().starts_with("+292277026596-"));
        assert!(!Timestamp::new(i64::MIN, 0).fits_spanner());
    }
}
