//! Avro's primitive encodings.

use super::AvroError::{self, Cut, Invalid};

const NOT_UTF8: AvroError = Invalid("its text is not UTF-8");

/// The bytes that are still to be read.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    #[inline(always)]
    pub fn long(&mut self) -> Result<i64, AvroError> {
        if let [byte @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Ok(i64::from(byte >> 1) ^ -i64::from(byte & 1));
        }
        self.wide_long()
    }

    /// Takes a number of up to eight bytes as one word, and closes the gaps between its groups.
    #[inline(always)]
    fn wide_long(&mut self) -> Result<i64, AvroError> {
        let word = self.0.first_chunk().map_or(u64::MAX, |word| u64::from_le_bytes(*word));
        let ends = !word & u64::from_ne_bytes([0x80; 8]);
        if ends == 0 {
            let (number, rest) = Self::widest_long(self.0)?;
            self.0 = rest;
            return Ok(number);
        }
        self.0 = &self.0[ends.trailing_zeros() as usize / 8 + 1..];
        let word = word & (ends ^ (ends - 1));
        let word = word & 0x007F_007F_007F_007F | (word & 0x7F00_7F00_7F00_7F00) >> 1;
        let word = word & 0x0000_3FFF_0000_3FFF | (word & 0x3FFF_0000_3FFF_0000) >> 2;
        let zigzag = word & 0x0FFF_FFFF | (word & 0x0FFF_FFFF_0000_0000) >> 4;
        Ok((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
    }

    #[inline(never)]
    fn widest_long(bytes: &[u8]) -> Result<(i64, &[u8]), AvroError> {
        let mut zigzag = 0_u64;
        for (index, &byte) in bytes.iter().take(10).enumerate() {
            if index == 9 && byte > 1 {
                return Err(Invalid("a number has more than 64 bits"));
            }
            zigzag |= u64::from(byte & 0x7F) << (7 * index);
            if byte < 0x80 {
                return Ok(((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64), &bytes[index + 1..]));
            }
        }
        Err(Cut)
    }

    #[inline(always)]
    pub fn length(&mut self) -> Result<usize, AvroError> {
        if let [byte, rest @ ..] = self.0
            && byte & 0x81 == 0
        {
            self.0 = rest;
            return Ok(usize::from(byte >> 1));
        }
        usize::try_from(self.long()?).map_err(|_| Invalid("a length is negative"))
    }

    #[inline]
    pub fn take(&mut self, size: usize) -> Result<&'a [u8], AvroError> {
        self.0.split_off(..size).ok_or(Cut)
    }

    #[inline]
    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N], AvroError> {
        let (taken, rest) = self.0.split_first_chunk().ok_or(Cut)?;
        self.0 = rest;
        Ok(*taken)
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Result<&'a [u8], AvroError> {
        let size = self.length()?;
        self.take(size)
    }

    #[inline(always)]
    pub fn string(&mut self) -> Result<&'a str, AvroError> {
        str::from_utf8(self.bytes()?).map_err(|_| NOT_UTF8)
    }

    /// A string as its bytes, which are quicker to check.
    #[inline(always)]
    pub fn utf8(&mut self) -> Result<&'a [u8], AvroError> {
        let bytes = self.bytes()?;
        if is_ascii(bytes) || str::from_utf8(bytes).is_ok() { Ok(bytes) } else { Err(NOT_UTF8) }
    }

    /// How many items of an array or a map come next; 0 ends it.
    #[inline(always)]
    pub fn items(&mut self) -> Result<u64, AvroError> {
        let count = self.long()?;
        if count < 0 {
            self.length()?;
        }
        Ok(count.unsigned_abs())
    }

    /// What was read since `earlier`.
    pub fn since(self, earlier: Self) -> &'a [u8] {
        &earlier.0[..earlier.0.len() - self.0.len()]
    }
}

/// Faster than `<[u8]>::is_ascii`, which takes short texts a byte at a time.
#[inline(always)]
fn is_ascii(bytes: &[u8]) -> bool {
    let Some(last) = bytes.last_chunk() else {
        return bytes.iter().fold(0, |all, byte| all | byte) < 0x80;
    };
    let words = bytes.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
    let all = words.fold(u64::from_ne_bytes(*last), |all, word| all | word);
    all & u64::from_ne_bytes([0x80; 8]) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write_long(value: i64, out: &mut Vec<u8>) {
        let mut zigzag = ((value << 1) ^ (value >> 63)) as u64;
        while zigzag >= 0x80 {
            out.push(zigzag as u8 | 0x80);
            zigzag >>= 7;
        }
        out.push(zigzag as u8);
    }

    fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
        write_long(bytes.len() as i64, out);
        out.extend_from_slice(bytes);
    }

    #[test]
    fn a_stray_byte_is_found_anywhere_in_a_text() {
        for size in 1..40 {
            for at in 0..size {
                let (mut text, mut bytes) = (vec![b'a'; size], Vec::new());
                text[at] = 0xFF;
                write_bytes(&text, &mut bytes);
                assert_eq!(Input(&bytes).utf8(), Err(NOT_UTF8));
            }
        }
    }

    #[test]
    fn numbers_of_every_width_come_back_whatever_follows_them() {
        let powers =
            (0..63).flat_map(|bits| [1 << bits, (1 << bits) - 1, 0x5A3C_96E1_2D4B_78F3 >> bits]);
        for number in powers.flat_map(|number: i64| [number, !number]).chain([i64::MIN, i64::MAX]) {
            for after in [&[][..], &[0xFF; 9], &[0; 9]] {
                let mut bytes = Vec::new();
                write_long(number, &mut bytes);
                bytes.extend_from_slice(after);
                let mut input = Input(&bytes);
                assert_eq!((input.long(), input.0), (Ok(number), after));
            }
        }
    }
}
