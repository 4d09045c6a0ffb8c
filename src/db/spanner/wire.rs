//! Protocol buffers by hand, for the parts of a message that hold rows.
//!
//! Encoded messages merge when they are joined, so prost writes the small fields of a request and
//! these functions append the rows, with no allocation for a value.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::encoding::{decode_varint, encode_varint, encoded_len_varint};

use crate::model::digits::{ZEROS, eight_digits};
use crate::model::{Cell, Cells, Mutation, RowBuilder, RowView, Table, Value};

/// The fields of `google.protobuf.Value`.
pub mod value_field {
    pub const NULL: u8 = 1;
    pub const NUMBER: u8 = 2;
    pub const STRING: u8 = 3;
    pub const BOOL: u8 = 4;
    pub const LIST: u8 = 6;
}

const VARINT: u8 = 0;
const FIXED64: u8 = 1;
const DELIMITED: u8 = 2;
const FIXED32: u8 = 5;
/// The most that an element of a list takes while both its lengths are one byte.
const SHORT_CELL: usize = 2 + 0x7F;

/// Appends a length-delimited field, numbered below 16, that holds what `write` appends.
#[inline(always)]
pub fn nested(out: &mut Vec<u8>, field: u8, write: impl FnOnce(&mut Vec<u8>)) {
    nested_of_about(0, out, field, write);
}

/// The same. If the length takes as many bytes as `size` would, the contents need not be moved.
#[inline(always)]
fn nested_of_about(size: usize, out: &mut Vec<u8>, field: u8, write: impl FnOnce(&mut Vec<u8>)) {
    let kept = encoded_len_varint(size as u64);
    let start = out.len() + 1 + kept;
    out.extend_from_slice(&[field << 3 | DELIMITED; 11]);
    out.truncate(start);
    write(out);
    let size = out.len() - start;
    if !fill_short_length(&mut out[start - kept..start], size) {
        set_length(out, start - kept, start);
    }
}

/// Writes the length if it takes just that room, of one byte or two.
#[inline(always)]
fn fill_short_length(room: &mut [u8], size: usize) -> bool {
    match (room, size) {
        ([only], ..0x80) => *only = size as u8,
        ([low, high], 0x80..0x4000) => (*low, *high) = (size as u8 | 0x80, (size >> 7) as u8),
        _ => return false,
    }
    true
}

/// Puts the length of all that follows `start` at `at`, and moves that to where the length ends.
fn set_length(out: &mut Vec<u8>, at: usize, start: usize) {
    let size = out.len() - start;
    let end = at + encoded_len_varint(size as u64);
    if end != start {
        out.resize(out.len().max(end + size), 0);
        out.copy_within(start..start + size, end);
        out.truncate(end + size);
    }
    encode_varint(size as u64, &mut &mut out[at..end]);
}

#[inline]
fn text(out: &mut Vec<u8>, field: u8, text: &str) {
    nested(out, field, |out| out.extend_from_slice(text.as_bytes()));
}

/// Appends a field that is a `ListValue`.
fn list(out: &mut Vec<u8>, field: u8, row: RowView<'_>) {
    lists(out, field, &[row]);
}

/// The same for each row. `out` runs ahead of what is written, so a short cell needs one look for room.
fn lists(out: &mut Vec<u8>, field: u8, rows: &[RowView<'_>]) {
    let mut end = out.len();
    for row in rows {
        room_at(out, end)[0] = field << 3 | DELIMITED;
        let length = end + 1;
        let start = length + encoded_len_varint(row.packed().len() as u64);
        end = start;
        let mut cells = row.cells();
        while cells.size() > 0 {
            room_at(out, end);
            end += short_cells(&mut cells, &mut out[end..]);
            if cells.size() > 0 && out.len() >= end + SHORT_CELL {
                out.truncate(end);
                any_cell(out, cells.next().unwrap_or(Cell::NULL));
                end = out.len();
            }
        }
        if !fill_short_length(&mut out[length..start], end - start) {
            out.truncate(end);
            set_length(out, length, start);
            end = out.len();
        }
    }
    out.truncate(end);
}

/// Writes the next cells while they are short and `out` has room, and gives their size.
#[inline(always)]
fn short_cells(cells: &mut Cells<'_>, mut out: &mut [u8]) -> usize {
    let room = out.len();
    while let Some(next) = out.first_chunk_mut() {
        let mut rest = cells.clone();
        let Some(size) = rest.next().and_then(|cell| short_cell(cell, next)) else { break };
        (*cells, out) = (rest, &mut out[size..]);
    }
    room - out.len()
}

#[inline(always)]
fn room_at(out: &mut Vec<u8>, at: usize) -> &mut [u8; SHORT_CELL] {
    if out.len() < at + SHORT_CELL {
        out.resize(at + 16 * SHORT_CELL, 0);
    }
    out[at..].first_chunk_mut().expect("room was made for it")
}

#[inline(never)]
fn any_cell(out: &mut Vec<u8>, cell: Cell<'_>) {
    match cell {
        Cell::Decimal(text) | Cell::Text(text) | Cell::Json(text) => {
            let size = text.len() as u64;
            out.push(1 << 3 | DELIMITED);
            encode_varint(1 + encoded_len_varint(size) as u64 + size, out);
            out.push(value_field::STRING << 3 | DELIMITED);
            encode_varint(size, out);
            out.extend_from_slice(text);
        }
        Cell::Other(other) => nested(out, 1, |out| value(out, other)),
    }
}

/// Writes what [`any_cell`] would and gives its size, if it is one of the commonest.
#[inline(always)]
fn short_cell(cell: Cell<'_>, room: &mut [u8; SHORT_CELL]) -> Option<usize> {
    use value_field::{NULL, NUMBER, STRING};
    const ELEMENT: u8 = 1 << 3 | DELIMITED;
    let (head, body) = room.split_first_chunk_mut::<4>()?;
    let size = match cell {
        Cell::Decimal(text) | Cell::Text(text) | Cell::Json(text) => {
            body.get_mut(..text.len())?.copy_from_slice(text);
            text.len()
        }
        Cell::Other(Value::Int(number)) => spell_int(number, body.first_chunk_mut()?)?,
        Cell::Other(Value::Timestamp(instant)) => instant.spell(body.first_chunk_mut()?)?,
        Cell::Other(Value::Float(number)) if number.is_finite() => {
            room[..3].copy_from_slice(&[ELEMENT, 9, NUMBER << 3 | FIXED64]);
            room[3..11].copy_from_slice(&number.to_le_bytes());
            return Some(11);
        }
        Cell::Other(Value::Null) => {
            *head = [ELEMENT, 2, NULL << 3 | VARINT, 0];
            return Some(4);
        }
        Cell::Other(_) => return None,
    };
    *head = [ELEMENT, size as u8 + 2, STRING << 3 | DELIMITED, size as u8];
    Some(head.len() + size)
}

/// Keys and versions make integers the commonest cell. This takes a third of `itoa`'s instructions.
#[inline(always)]
fn spell_int(number: i64, text: &mut [u8; 16]) -> Option<usize> {
    const EIGHT_DIGITS: u64 = 100_000_000;
    let (digits, size) = match number as u64 {
        small @ ..EIGHT_DIGITS => {
            let digits = eight_digits(small);
            let zeros = (digits | 1 << 56).trailing_zeros() / 8;
            (u128::from((digits | ZEROS) >> (8 * zeros)), 8 - zeros)
        }
        large if large < EIGHT_DIGITS * EIGHT_DIGITS => {
            let [high, low] = [large / EIGHT_DIGITS, large % EIGHT_DIGITS].map(eight_digits);
            let zeros = high.trailing_zeros() / 8;
            ((u128::from(low | ZEROS) << 64 | u128::from(high | ZEROS)) >> (8 * zeros), 16 - zeros)
        }
        _ => return None,
    };
    *text = digits.to_le_bytes();
    Some(size as usize)
}

/// Appends the body of a `Value`, in Spanner's encoding of each type.
pub fn value(out: &mut Vec<u8>, cell: Value<'_>) {
    use value_field::{BOOL, LIST, NULL, STRING};
    match cell {
        Value::Null => out.extend_from_slice(&[NULL << 3 | VARINT, 0]),
        Value::Bool(flag) => out.extend_from_slice(&[BOOL << 3 | VARINT, u8::from(flag)]),
        Value::Int(number) => text(out, STRING, itoa::Buffer::new().format(number)),
        Value::Float32(number) => float(out, number.into()),
        Value::Float(number) => float(out, number),
        Value::Decimal(string) | Value::Text(string) | Value::Json(string) => {
            text(out, STRING, string);
        }
        Value::Date(date) => nested(out, STRING, |out| date.write(out)),
        Value::Timestamp(instant) => nested(out, STRING, |out| instant.write(out)),
        Value::Bytes(bytes) => nested(out, STRING, |out| {
            let start = out.len();
            out.resize(start + bytes.len().div_ceil(3) * 4, 0);
            STANDARD.encode_slice(bytes, &mut out[start..]).expect("room was made for it");
        }),
        Value::Array(elements) => list(out, LIST, elements),
    }
}

fn float(out: &mut Vec<u8>, number: f64) {
    if number.is_finite() {
        out.push(value_field::NUMBER << 3 | FIXED64);
        out.extend_from_slice(&number.to_le_bytes());
    } else if number.is_nan() {
        text(out, value_field::STRING, "NaN");
    } else {
        text(out, value_field::STRING, if number > 0.0 { "Infinity" } else { "-Infinity" });
    }
}

/// Appends `CommitRequest.mutations`, each with all of its rows.
pub fn mutations(out: &mut Vec<u8>, mutations: &[Mutation<'_>]) {
    const MUTATIONS: u8 = 4;
    const INSERT_OR_UPDATE: u8 = 3;
    const DELETE: u8 = 5;
    let packed = |it: &Mutation<'_>| it.rows().iter().map(|row| row.packed().len()).sum::<usize>();
    let sizes: Vec<usize> = mutations.iter().map(packed).collect();
    let room = out.len() + sizes.iter().sum::<usize>() * 3 / 2;
    if out.capacity() < room {
        // Growing it in place would copy all of its capacity.
        let mut larger = Vec::with_capacity(room + room / 8);
        larger.extend_from_slice(out);
        *out = larger;
    }
    for (mutation, size) in mutations.iter().zip(sizes).filter(|(it, _)| !it.rows().is_empty()) {
        nested_of_about(size, out, MUTATIONS, |out| match mutation {
            Mutation::Upsert { table, columns, rows } => {
                nested_of_about(size, out, INSERT_OR_UPDATE, |out| {
                    upsert(out, table, columns, rows)
                });
            }
            Mutation::Delete { table, keys } => nested_of_about(size, out, DELETE, |out| {
                text(out, 1, &table.name);
                nested_of_about(size, out, 2, |out| key_set::keys(out, keys));
            }),
        });
    }
}

/// Appends the body of a `Mutation.Write`.
fn upsert(out: &mut Vec<u8>, table: &Table, columns: &[String], rows: &[RowView<'_>]) {
    let is_generated = |place: usize| {
        table.key.get(place).is_some_and(|part| table.columns[part.column].generated.is_some())
    };
    let sent: Vec<usize> = (0..columns.len()).filter(|&place| !is_generated(place)).collect();
    text(out, 1, &table.name);
    sent.iter().for_each(|&place| text(out, 2, &columns[place]));
    if sent.len() == columns.len() {
        return lists(out, 3, rows);
    }
    let mut picked = RowBuilder::default();
    for &row in rows {
        picked.clear();
        let cells = row.cells().enumerate().filter(|&(place, _)| !is_generated(place));
        cells.for_each(|(_, cell)| picked.push_cell(cell));
        list(out, 3, picked.view());
    }
}

/// Bodies of a `KeySet`.
pub mod key_set {
    use super::{RowView, VARINT, list, lists, nested};

    const RANGES: u8 = 2;
    const START_CLOSED: u8 = 1;
    const START_OPEN: u8 = 2;
    const END_CLOSED: u8 = 3;
    /// Fewer keys than this take less room than their range.
    const SHORTEST_RANGE: usize = 3;

    pub fn keys(out: &mut Vec<u8>, keys: &[RowView<'_>]) {
        lists(out, 1, keys);
    }

    /// The same set, with a range for each run of keys that count up by one in the last of their
    /// `columns`, which must be ascending. No other key lies in such a range, and it costs Spanner
    /// one seek and one lock.
    pub fn keys_and_runs(out: &mut Vec<u8>, all: &[RowView<'_>], columns: usize) {
        let follows = |one: &RowView<'_>, next: &RowView<'_>| {
            let (Some(one), Some(next)) = (one.int_after(columns - 1), next.int_after(columns - 1))
            else {
                return false;
            };
            one.1.checked_add(1) == Some(next.1) && (columns == 1 || one.0 == next.0)
        };
        let mut single = Vec::new();
        for run in all.chunk_by(follows) {
            match run.len() {
                ..SHORTEST_RANGE => single.extend_from_slice(run),
                count => range(out, run[0], run[count - 1]),
            }
        }
        keys(out, &single);
    }

    pub fn prefixes(out: &mut Vec<u8>, prefixes: &[RowView<'_>]) {
        prefixes.iter().for_each(|prefix| range(out, *prefix, *prefix));
    }

    pub fn range(out: &mut Vec<u8>, first: RowView<'_>, last: RowView<'_>) {
        nested(out, RANGES, |out| {
            list(out, START_CLOSED, first);
            list(out, END_CLOSED, last);
        });
    }

    /// Every key after this one, or all.
    pub fn after(out: &mut Vec<u8>, key: Option<RowView<'_>>) {
        match key {
            Some(key) => nested(out, RANGES, |out| {
                list(out, START_OPEN, key);
                list(out, END_CLOSED, RowView::default());
            }),
            None => out.extend_from_slice(&[3 << 3 | VARINT, 1]),
        }
    }
}

/// The contents of one field.
#[derive(Clone, Copy, Debug)]
pub enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Takes the next field, with its number, off the front of a message. `None` if it is malformed.
#[inline]
pub fn take_field<'a>(message: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let key = decode_varint(message).ok()?;
    let contents = match key as u8 & 7 {
        VARINT => Field::Number(decode_varint(message).ok()?),
        FIXED64 => Field::Number(u64::from_le_bytes(message.split_off(..8)?.try_into().ok()?)),
        FIXED32 => Field::Bytes(message.split_off(..4)?),
        DELIMITED => {
            let size = usize::try_from(decode_varint(message).ok()?).ok()?;
            Field::Bytes(message.split_off(..size)?)
        }
        _ => return None,
    };
    Some((key >> 3, contents))
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::{ListValue, value::Kind};

    use super::*;
    use crate::model::{Row, Timestamp};

    fn as_prost_writes(texts: &[String]) -> Vec<u8> {
        let value =
            |text: &String| prost_types::Value { kind: Some(Kind::StringValue(text.clone())) };
        let list = ListValue { values: texts.iter().map(value).collect() };
        [vec![1 << 3 | DELIMITED], list.encode_length_delimited_to_vec()].concat()
    }

    fn written(row: &Row) -> Vec<u8> {
        let (mut out, mut twice) = (Vec::new(), Vec::new());
        list(&mut out, 1, row.view());
        lists(&mut twice, 1, &[row.view(); 2]);
        assert_eq!(twice, out.repeat(2));
        out
    }

    #[test]
    fn integers_keep_their_digits() {
        let powers = (0..19).map(|power| 10_i64.pow(power));
        let edges = powers.flat_map(|power| [power - 1, power, power + 1, -power]);
        let halves =
            (0..10_000).flat_map(|half| [half, half * 10_000 + 9_999, half * 1_0001_0001_0001]);
        for number in edges.chain(halves).chain([i64::MIN, i64::MAX]) {
            assert_eq!(
                written(&Row::of([Value::Int(number)])),
                as_prost_writes(&[number.to_string()])
            );
        }
    }

    #[test]
    fn a_short_cell_is_what_the_general_way_writes() {
        let instants = [(0, 0), (-1, 1), (253_402_300_799, 999_999_999), (253_402_300_800, 0)];
        let instants = instants.map(|(at, nanos)| Value::Timestamp(Timestamp::new(at, nanos)));
        let floats = [0.0, -0.0, 1.5, f64::NAN, f64::NEG_INFINITY].map(Value::Float);
        let values = instants.into_iter().chain(floats).chain([Value::Null, Value::Bool(true)]);
        let (row, mut general) = (Row::of(values.cycle().take(200)), Vec::new());
        nested(&mut general, 1, |out| row.view().cells().for_each(|cell| any_cell(out, cell)));
        assert_eq!(written(&row), general);
        assert_eq!(written(&Row::default()), as_prost_writes(&[]));
    }

    #[test]
    fn only_keys_that_leave_no_gap_become_a_range() {
        let key = |group, number: Option<i64>| {
            Row::of([Value::Text(group), number.map_or(Value::Null, Value::Int)])
        };
        let numbers = [-1, 0, 1, 3, 4, 6, i64::MAX - 1, i64::MAX, i64::MIN, 7, 8].map(Some);
        let mut all = Vec::from_iter([None].into_iter().chain(numbers).map(|it| key("a", it)));
        all.extend((9..13).map(|number| key("b", Some(number))));
        let all = Vec::from_iter(all.iter().map(Row::view));
        let (mut found, mut wanted) = (Vec::new(), Vec::new());
        key_set::keys_and_runs(&mut found, &all, 2);
        key_set::range(&mut wanted, all[1], all[3]);
        key_set::range(&mut wanted, all[12], all[15]);
        key_set::keys(&mut wanted, &[&all[..1], &all[4..12]].concat());
        assert_eq!(found, wanted);
    }

    #[test]
    fn a_length_is_right_whether_the_row_grows_or_shrinks_on_the_wire() {
        for size in (0..300).chain(16_300..16_400) {
            for ints in [0, 12, 2_000] {
                let text = "x".repeat(size);
                let row =
                    Row::of([Value::Text(&text)].into_iter().chain(vec![Value::Int(7); ints]));
                let texts = [vec![text.clone()], vec!["7".to_owned(); ints]].concat();
                assert_eq!(written(&row), as_prost_writes(&texts));
            }
        }
    }
}
