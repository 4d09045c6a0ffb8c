//! Decimal digits, several at a time.

/// The ASCII of zero in each byte.
pub const ZEROS: u64 = u64::from_ne_bytes([b'0'; 8]);

/// Of a number below 10⁸: a digit a byte, the first in the lowest. Each step halves all the groups
/// of digits at once.
#[inline(always)]
pub fn eight_digits(number: u64) -> u64 {
    let fours = (number / 10_000) | (number % 10_000) << 32;
    let hundreds = (fours * 10_486) >> 20 & 0x7F_0000_007F;
    pairs_of_digits(hundreds | (fours - 100 * hundreds) << 16)
}

/// The same for four numbers below 100, of 16 bits each.
#[inline(always)]
pub fn pairs_of_digits(numbers: u64) -> u64 {
    let tens = (numbers * 103) >> 10 & 0xF_000F_000F_000F;
    tens | (numbers - 10 * tens) << 8
}

/// For a log's positions. Each transaction has two written, and `format!` takes several times as long.
#[inline]
pub fn push_number(text: &mut String, before: &str, number: u64) {
    text.push_str(before);
    text.push_str(itoa::Buffer::new().format(number));
}
