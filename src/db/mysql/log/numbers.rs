//! Decimals and times, which are packed alike in a row and in a JSON document.

use super::input::Input;
use crate::db::mysql::types::{Clock, Day};

/// The bytes that hold so many digits.
const BYTES_FOR_DIGITS: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// Groups of nine digits, with the shorter ones at the outer ends. The first bit is set unless the
/// number is negative, and then all bits are flipped.
pub fn decimal(
    input: &mut Input<'_>,
    precision: usize,
    scale: usize,
    text: &mut String,
) -> Option<()> {
    let whole = precision.checked_sub(scale)?;
    let negative = input.0.first()? & 0x80 == 0;
    let mut is_first = true;
    let mut group = |digits: usize| {
        let bits = 8 * BYTES_FOR_DIGITS[digits];
        let mut number = input.big(bits / 8)?;
        if bits > 0 && std::mem::take(&mut is_first) {
            number ^= 1 << (bits - 1);
        }
        Some(if negative { number ^ ((1 << bits) - 1) } else { number })
    };
    let append = |text: &mut String, number: u64, digits: usize| {
        let mut buffer = itoa::Buffer::new();
        let number = buffer.format(number);
        text.extend(std::iter::repeat_n('0', digits.saturating_sub(number.len())));
        text.push_str(number);
    };
    text.extend(negative.then_some('-'));
    let start = text.len();
    for digits in std::iter::once(whole % 9).chain(std::iter::repeat_n(9, whole / 9)) {
        match group(digits)? {
            0 if text.len() == start => {}
            number => append(text, number, if text.len() == start { 0 } else { digits }),
        }
    }
    text.extend((text.len() == start).then_some('0'));
    text.extend((scale > 0).then_some('.'));
    for digits in std::iter::repeat_n(9, scale / 9).chain([scale % 9]).filter(|&digits| digits > 0)
    {
        append(text, group(digits)?, digits);
    }
    Some(())
}

pub fn time(whole: u64, micros: u32) -> Clock {
    let whole = whole as u32;
    Clock { hours: whole >> 12 & 1023, minutes: whole >> 6 & 63, seconds: whole & 63, micros }
}

pub fn datetime(whole: u64, micros: u32) -> (Day, Clock) {
    let (months, day) = ((whole >> 22) as u32, (whole >> 17 & 31) as u32);
    ([months / 13, months % 13, day], time(whole & ((1 << 17) - 1), micros))
}
