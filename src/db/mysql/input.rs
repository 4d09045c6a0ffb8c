//! The bytes of a packet or an event. Every read gives `None` past their end.

#[derive(Clone, Copy)]
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    #[inline]
    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// A number whose lowest byte comes first.
    #[inline]
    pub fn little(&mut self, bytes: usize) -> Option<u64> {
        // One load and a mask cost less than a loop over the bytes.
        let word = self.0.first_chunk().filter(|_| (1..=8).contains(&bytes));
        let own = self.take(bytes)?;
        Some(match word {
            Some(word) => u64::from_le_bytes(*word) & u64::MAX >> (64 - 8 * bytes),
            None => own.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)),
        })
    }

    /// The same in two's complement, of 1 to 8 bytes.
    #[inline]
    pub fn signed(&mut self, bytes: usize) -> Option<i64> {
        let unused = 64 - 8 * bytes;
        Some((self.little(bytes)? << unused) as i64 >> unused)
    }

    /// A number whose highest byte comes first.
    #[inline]
    pub fn big(&mut self, bytes: usize) -> Option<u64> {
        Some(self.take(bytes)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// A number whose first byte tells its width.
    #[inline]
    pub fn packed(&mut self) -> Option<usize> {
        let number = match self.byte()? {
            252 => self.little(2)?,
            253 => self.little(3)?,
            254 => self.little(8)?,
            small => small.into(),
        };
        usize::try_from(number).ok()
    }

    /// Bytes after their count, which is `width` bytes wide.
    #[inline]
    pub fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let count = usize::try_from(self.little(width)?).ok()?;
        self.take(count)
    }

    /// Bytes after their packed count.
    #[inline]
    pub fn string(&mut self) -> Option<&'a [u8]> {
        let count = self.packed()?;
        self.take(count)
    }

    /// Bytes before a zero.
    pub fn terminated(&mut self) -> Option<&'a [u8]> {
        let bytes = self.take(memchr::memchr(0, self.0)?)?;
        self.byte().map(|_| bytes)
    }

    /// All that is left, as items that `read` takes one by one.
    pub fn all<T>(mut self, mut read: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.is_empty() {
            items.push(read(&mut self)?);
        }
        Some(items)
    }
}

/// Whether that bit is set, counting from the lowest of the first byte.
#[inline]
pub fn bit(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
