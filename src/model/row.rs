//! Rows packed into one allocation.
//!
//! Each value is a tag and its bytes. Equal values pack to equal bytes, and the first values of a
//! row are a prefix of it, so a key is compared, hashed and sorted as a byte slice. Numbers, times
//! and text sort close enough to Spanner's order to keep a commit within one range of keys.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::packed::Packed;
use super::{Date, Timestamp, Value};

const NULL: u8 = 0;
const BOOL: u8 = 1;
const INT: u8 = 2;
const FLOAT32: u8 = 3;
const FLOAT: u8 = 4;
const DECIMAL: u8 = 5;
const TEXT: u8 = 6;
const BYTES: u8 = 7;
const DATE: u8 = 8;
const TIMESTAMP: u8 = 9;
const JSON: u8 = 10;
const ARRAY: u8 = 11;
/// Ends a text. UTF-8 never holds this byte.
const END: u8 = 0xFF;

/// A sequence of values.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Row(pub(super) Packed);

/// Borrowed values of a [`Row`]; iterate it to read them.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowView<'a>(&'a [u8]);

/// Builds rows one after another in a buffer that it reuses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RowBuilder(#[serde(with = "serde_bytes")] Vec<u8>);

impl Row {
    /// A row of these values.
    pub fn of<'a>(values: impl IntoIterator<Item = Value<'a>>) -> Self {
        let mut builder = RowBuilder::default();
        values.into_iter().for_each(|value| builder.push(value));
        Self(Packed::Own(builder.0.into_boxed_slice()))
    }

    /// All of its values.
    #[inline]
    pub fn view(&self) -> RowView<'_> {
        RowView(self.0.bytes())
    }

    /// Its values in order.
    pub fn iter(&self) -> Values<'_> {
        self.view().iter()
    }

    /// Whether any of its values is `NULL`.
    pub(crate) fn has_null(&self) -> bool {
        self.iter().any(|value| value.is_null())
    }

    /// The packed size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.0.len()
    }
}

impl<'a> RowView<'a> {
    /// Its values in order.
    pub fn iter(self) -> Values<'a> {
        Values(self.cells())
    }

    /// The value at `index`, or `NULL` past the end. Walks the row: iterate to read many.
    pub fn get(self, index: usize) -> Value<'a> {
        self.cells().nth(index).map_or(Value::Null, Cell::value)
    }

    /// Its first `count` values, and the rest.
    pub fn split_at(self, count: usize) -> (Self, Self) {
        let mut rest = self.cells();
        rest.by_ref().take(count).for_each(drop);
        (Self(&self.0[..self.0.len() - rest.0.len()]), Self(rest.0))
    }

    /// Its first `count` values, and the next if that is an integer.
    #[inline(always)]
    pub(crate) fn int_after(self, count: usize) -> Option<(Self, i64)> {
        let (first, rest) = if count == 0 { (Self(&[]), self) } else { self.split_at(count) };
        let [INT, number @ ..] = *rest.0.first_chunk::<9>()? else { return None };
        Some((first, i64::from_be_bytes(number) ^ i64::MIN))
    }

    /// A row of the values at `positions`, in that order.
    pub fn pick(self, positions: &[usize]) -> Row {
        Row::of(positions.iter().map(|&position| self.get(position)))
    }

    /// The values between two of its packed sizes.
    #[inline]
    pub(crate) fn between(self, sizes: Range<usize>) -> Self {
        Self(&self.0[sizes])
    }

    /// An owned copy.
    #[inline]
    pub fn to_row(self) -> Row {
        Row(Packed::Own(self.0.into()))
    }

    /// Whether it has no values.
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The packed bytes. They are no stored format: they may differ between releases.
    pub(crate) fn packed(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub(crate) fn cells(self) -> Cells<'a> {
        Cells(self.0)
    }
}

/// A value whose text is known to be UTF-8. Passing it on as bytes saves checking that again.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cell<'a> {
    Decimal(&'a [u8]),
    Text(&'a [u8]),
    Json(&'a [u8]),
    Other(Value<'a>),
}

impl<'a> Cell<'a> {
    pub const NULL: Self = Self::Other(Value::Null);

    #[inline(always)]
    pub fn value(self) -> Value<'a> {
        match self {
            Self::Decimal(text) => str::from_utf8(text).map_or(Value::Null, Value::Decimal),
            Self::Text(text) => str::from_utf8(text).map_or(Value::Null, Value::Text),
            Self::Json(text) => str::from_utf8(text).map_or(Value::Null, Value::Json),
            Self::Other(value) => value,
        }
    }
}

impl RowBuilder {
    /// Appends a value.
    #[inline(always)]
    pub fn push(&mut self, value: Value<'_>) {
        match value {
            Value::Null => self.0.push(NULL),
            Value::Bool(value) => self.fixed(BOOL, [u8::from(value)]),
            Value::Int(value) => self.fixed(INT, (value ^ i64::MIN).to_be_bytes()),
            Value::Float32(value) => self.fixed(FLOAT32, value.to_be_bytes()),
            Value::Float(value) => self.fixed(FLOAT, value.to_be_bytes()),
            Value::Decimal(text) => self.text(DECIMAL, text.as_bytes()),
            Value::Text(text) => self.text(TEXT, text.as_bytes()),
            Value::Json(text) => self.text(JSON, text.as_bytes()),
            Value::Bytes(bytes) => self.counted(BYTES, bytes),
            Value::Array(elements) => self.counted(ARRAY, elements.0),
            Value::Date(date) => self.fixed(DATE, (date.days() ^ i32::MIN).to_be_bytes()),
            Value::Timestamp(instant) => {
                let mut bytes = [0; 12];
                bytes[..8].copy_from_slice(&(instant.seconds() ^ i64::MIN).to_be_bytes());
                bytes[8..].copy_from_slice(&instant.nanos().to_be_bytes());
                self.fixed(TIMESTAMP, bytes);
            }
        }
    }

    #[inline(always)]
    pub(crate) fn push_cell(&mut self, cell: Cell<'_>) {
        match cell {
            Cell::Decimal(text) => self.text(DECIMAL, text),
            Cell::Text(text) => self.text(TEXT, text),
            Cell::Json(text) => self.text(JSON, text),
            Cell::Other(value) => self.push(value),
        }
    }

    /// Appends all the values of another row.
    #[inline]
    pub fn extend(&mut self, values: RowView<'_>) {
        self.0.extend_from_slice(values.0);
    }

    /// The packed size so far, in bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The values so far.
    pub fn view(&self) -> RowView<'_> {
        RowView(&self.0)
    }

    /// The values between two of its sizes.
    #[inline]
    pub(crate) fn between(&self, sizes: Range<usize>) -> RowView<'_> {
        RowView(&self.0[sizes])
    }

    /// Makes room for this many more packed bytes.
    pub(crate) fn reserve(&mut self, size: usize) {
        self.0.reserve(size);
    }

    /// Gives back its room, if much of that is unused.
    pub(super) fn trim(&mut self) {
        if self.0.capacity() - self.0.len() > self.0.len().min(64 << 10) {
            self.0.shrink_to_fit();
        }
    }

    /// Goes back to an earlier size.
    pub(super) fn truncate(&mut self, size: usize) {
        self.0.truncate(size);
    }

    /// Drops the values so far.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The row so far; the builder starts a new one.
    #[inline]
    pub fn finish(&mut self) -> Row {
        let row = self.view().to_row();
        self.clear();
        row
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self, tag: u8, bytes: [u8; N]) {
        let mut packed = [tag; 13];
        packed[1..=N].copy_from_slice(&bytes);
        self.0.extend_from_slice(&packed[..=N]);
    }

    #[inline(always)]
    fn text(&mut self, tag: u8, text: &[u8]) {
        self.0.push(tag);
        self.0.extend_from_slice(text);
        self.0.push(END);
    }

    fn counted(&mut self, tag: u8, bytes: &[u8]) {
        self.fixed(tag, (bytes.len() as u64).to_be_bytes());
        self.0.extend_from_slice(bytes);
    }
}

/// The items in order, each once.
pub(crate) fn distinct<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items.dedup();
    items
}

/// Iterates the values of a row.
#[derive(Clone, Debug)]
pub struct Values<'a>(Cells<'a>);

impl<'a> Iterator for Values<'a> {
    type Item = Value<'a>;

    #[inline]
    fn next(&mut self) -> Option<Value<'a>> {
        self.0.next().map(Cell::value)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Cells<'a>(&'a [u8]);

impl<'a> Cells<'a> {
    /// The packed size of those that are left.
    #[inline(always)]
    pub fn size(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    #[inline(always)]
    fn text(&mut self) -> Option<&'a [u8]> {
        let (text, rest) = self.0.split_at_checked(text_size(self.0)?)?;
        self.0 = rest.get(1..)?;
        Some(text)
    }

    #[inline(always)]
    fn counted(&mut self) -> Option<&'a [u8]> {
        let size = usize::try_from(u64::from_be_bytes(self.fixed()?)).ok()?;
        self.0.split_off(..size)
    }
}

/// Most texts are short, and their end is found sooner than `memchr` starts.
#[inline(always)]
fn text_size(packed: &[u8]) -> Option<usize> {
    const ONES: u128 = u128::from_ne_bytes([1; 16]);
    const SHORT: usize = 128;
    let (blocks, rest) = packed.as_chunks::<16>();
    for (index, block) in blocks.iter().take(SHORT / 16).enumerate() {
        // The compiler makes one vector comparison of this.
        if block.iter().fold(false, |is_found, &byte| is_found | (byte == END)) {
            let word = u128::from_le_bytes(*block);
            let ends = word & (!word).wrapping_sub(ONES) & ONES << 7;
            return Some(16 * index + ends.trailing_zeros() as usize / 8);
        }
    }
    match packed.get(SHORT..) {
        Some(long) => Some(SHORT + memchr::memchr(END, long)?),
        None => Some(16 * blocks.len() + rest.iter().position(|&byte| byte == END)?),
    }
}

impl<'a> Iterator for Cells<'a> {
    type Item = Cell<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Cell<'a>> {
        let [tag] = self.fixed()?;
        Some(Cell::Other(match tag {
            DECIMAL => return self.text().map(Cell::Decimal),
            TEXT => return self.text().map(Cell::Text),
            JSON => return self.text().map(Cell::Json),
            NULL => Value::Null,
            BOOL => Value::Bool(self.fixed()? != [0]),
            INT => Value::Int(i64::from_be_bytes(self.fixed()?) ^ i64::MIN),
            FLOAT32 => Value::Float32(f32::from_be_bytes(self.fixed()?)),
            FLOAT => Value::Float(f64::from_be_bytes(self.fixed()?)),
            BYTES => Value::Bytes(self.counted()?),
            ARRAY => Value::Array(RowView(self.counted()?)),
            DATE => Value::Date(Date::from_days(i32::from_be_bytes(self.fixed()?) ^ i32::MIN)),
            TIMESTAMP => {
                let seconds = i64::from_be_bytes(self.fixed()?) ^ i64::MIN;
                Value::Timestamp(Timestamp::new(seconds, u32::from_be_bytes(self.fixed()?)))
            }
            _ => return None,
        }))
    }
}

impl fmt::Display for RowView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().enumerate().try_for_each(|(index, value)| match index {
            0 => write!(f, "{value}"),
            _ => write!(f, ", {value}"),
        })
    }
}

impl fmt::Debug for RowView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_comes_back() {
        let elements = Row::of([Value::Int(1), Value::Null, Value::Text("")]);
        let values = [
            Value::Null,
            Value::Bool(true),
            Value::Int(i64::MIN),
            Value::Float32(1.5),
            Value::Float(-2.25),
            Value::Decimal("-1.50"),
            Value::Text("東京\0ÿ"),
            Value::Bytes(&[0xFF, 0]),
            Value::Date(Date::from_days(-3)),
            Value::Timestamp(Timestamp::new(-1, 999)),
            Value::Json("{}"),
            Value::Array(elements.view()),
        ];
        let row = Row::of(values);
        assert_eq!(row.iter().collect::<Vec<_>>(), values);
        assert_eq!(row.view().cells().map(Cell::value).collect::<Vec<_>>(), values);
    }

    #[test]
    fn a_text_of_any_length_ends_where_it_should() {
        for length in 0..140 {
            let text = "þ\u{7F}".chars().cycle().take(length).collect::<String>();
            for values in [&[Value::Text(&text)][..], &[Value::Text(&text), Value::Int(-1)]] {
                assert_eq!(Row::of(values.iter().copied()).iter().collect::<Vec<_>>(), values);
            }
        }
    }

    #[test]
    fn a_key_is_a_prefix_and_integers_sort() {
        let row = Row::of([Value::Int(7), Value::Text("a"), Value::Null]);
        let key = Row::of([Value::Int(7), Value::Text("a")]);
        assert_eq!(row.view().split_at(2).0, key.view());
        assert!(Row::of([Value::Int(-1)]) < Row::of([Value::Int(0)]));
        assert!(Row::of([Value::Int(255)]) < Row::of([Value::Int(256)]));
    }
}
