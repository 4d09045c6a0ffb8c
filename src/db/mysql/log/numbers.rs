//! Decimals and times, which are packed alike in a row and in a JSON document.

use crate::db::mysql::input::Input;
use crate::db::mysql::types::{Clock, Day};

/// The bytes that hold so many digits.
const BYTES_FOR_DIGITS: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

/// Zeros for the 81 digits that a server can hold, with a sign, a point and a zero before that.
pub const DECIMAL_ROOM: [u8; 84] = [b'0'; 84];

/// Groups of nine digits, with the shorter ones at the outer ends. The first bit is set unless the
/// number is negative, and then all bits are flipped.
///
/// Gives ASCII, which is written in a new [`DECIMAL_ROOM`].
pub fn decimal<'a>(
    input: &mut Input<'_>,
    precision: usize,
    scale: usize,
    room: &'a mut [u8; DECIMAL_ROOM.len()],
) -> Option<&'a [u8]> {
    let point = 2 + precision.checked_sub(scale)?;
    let text = room.get_mut(..point + 1 + scale)?;
    let negative = input.0.first()? & 0x80 == 0;
    let (flipped, mut sign) = (if negative { u32::MAX } else { 0 }, 1 << 31);
    let mut group = |digits: &mut [u8]| {
        let bytes = BYTES_FOR_DIGITS[digits.len()];
        let flips = (flipped ^ std::mem::take(&mut sign)) >> (32 - 8 * bytes);
        let (mut number, mut digits) = (input.big(bytes)? as u32 ^ flips, digits.iter_mut());
        while number > 0 {
            *digits.next_back()? += (number % 10) as u8;
            number /= 10;
        }
        Some(())
    };
    text[2..point].rchunks_mut(9).rev().try_for_each(&mut group)?;
    text[point + 1..].chunks_mut(9).try_for_each(group)?;
    text[point] = b'.';
    let first = text[..point].iter().position(|&digit| digit != b'0').unwrap_or(point - 1);
    text[first - 1] = b'-';
    Some(&text[first - usize::from(negative)..if scale > 0 { text.len() } else { point }])
}

pub fn time(whole: u64, micros: u32) -> Clock {
    let whole = whole as u32;
    Clock { hours: whole >> 12 & 1023, minutes: whole >> 6 & 63, seconds: whole & 63, micros }
}

pub fn datetime(whole: u64, micros: u32) -> (Day, Clock) {
    let (months, day) = ((whole >> 22) as u32, (whole >> 17 & 31) as u32);
    ([months / 13, months % 13, day], time(whole & ((1 << 17) - 1), micros))
}
