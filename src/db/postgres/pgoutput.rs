//! The messages of the `pgoutput` plugin, protocol version 1, in which only committed transactions
//! are sent, whole and in commit order.

use bytes::Buf;

use super::error::PostgresError;
use super::position::Transaction;
use super::wire::{cut_short, take_name};
use crate::model::{Op, Timestamp};

/// PostgreSQL counts microseconds from 2000-01-01.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    Begin {
        commit_lsn: u64,
        transaction: Transaction,
    },
    Commit {
        end_lsn: u64,
    },
    Relation(Relation<'a>),
    Change(Change<'a>),
    Truncate {
        relations: Vec<u32>,
    },
    /// The way back wrote this transaction.
    Reversed,
    /// The name of a type or an origin, or a message of another program.
    Remark,
}

#[derive(Debug, PartialEq)]
pub struct Change<'a> {
    pub relation: u32,
    pub op: Op,
    /// The old row of an update, if the server sends it.
    pub old: Option<Vec<Cell<'a>>>,
    /// The new row, or the old one for a delete.
    pub row: Vec<Cell<'a>>,
}

/// The columns that later rows of a table have.
#[derive(Clone, Debug, PartialEq)]
pub struct Relation<'a> {
    pub oid: u32,
    pub columns: Vec<RelationColumn<'a>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RelationColumn<'a> {
    pub name: &'a [u8],
    pub type_oid: u32,
    /// It is in the replica identity, so the log gives its old value.
    pub identifies: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell<'a> {
    /// In an old row, also any value outside the replica identity.
    Null,
    /// A value that is stored out of line, and that an update left as it was.
    Unchanged,
    /// In the database's encoding.
    Text(&'a [u8]),
}

pub fn instant(micros: u64) -> Timestamp {
    Timestamp::from_micros((micros as i64).saturating_add(EPOCH_MICROS))
}

pub fn parse(mut from: &[u8]) -> Result<Message<'_>, PostgresError> {
    Ok(match from.try_get_u8()? {
        b'B' => {
            let (commit_lsn, time, xid) =
                (from.try_get_u64()?, from.try_get_u64()?, from.try_get_u32()?.into());
            Message::Begin { commit_lsn, transaction: Transaction { xid, time } }
        }
        b'C' => {
            let (_flags, _commit_lsn) = (from.try_get_u8()?, from.try_get_u64()?);
            Message::Commit { end_lsn: from.try_get_u64()? }
        }
        b'R' => Message::Relation(relation(from)?),
        b'I' => change(Op::Insert, from)?,
        b'U' => change(Op::Update, from)?,
        b'D' => change(Op::Delete, from)?,
        b'T' => {
            let (count, _options) = (from.try_get_u32()?, from.try_get_u8()?);
            let relations = (0..count).map(|_| from.try_get_u32()).collect::<Result<_, _>>()?;
            Message::Truncate { relations }
        }
        b'M' => {
            let (_flags, _lsn) = (from.try_get_u8()?, from.try_get_u64()?);
            let is_own = take_name(&mut from)? == super::write::MARK.as_bytes();
            if is_own { Message::Reversed } else { Message::Remark }
        }
        b'Y' | b'O' => Message::Remark,
        tag => return Err(unknown("message", tag)),
    })
}

fn relation(mut from: &[u8]) -> Result<Relation<'_>, PostgresError> {
    let oid = from.try_get_u32()?;
    let (_schema, _name, _identity) =
        (take_name(&mut from)?, take_name(&mut from)?, from.try_get_u8()?);
    let mut columns = Vec::new();
    for _ in 0..from.try_get_u16()? {
        let identifies = from.try_get_u8()? & 1 == 1;
        let (name, type_oid, _modifier) =
            (take_name(&mut from)?, from.try_get_u32()?, from.try_get_u32()?);
        columns.push(RelationColumn { name, type_oid, identifies });
    }
    Ok(Relation { oid, columns })
}

fn change(op: Op, mut from: &[u8]) -> Result<Message<'_>, PostgresError> {
    const OLD: &[u8] = b"KO";
    const NEW: &[u8] = b"N";
    let relation = from.try_get_u32()?;
    let has_old = op == Op::Update && !from.starts_with(NEW);
    let old = has_old.then(|| tuple(&mut from, OLD)).transpose()?;
    let row = tuple(&mut from, if op == Op::Delete { OLD } else { NEW })?;
    Ok(Message::Change(Change { relation, op, old, row }))
}

/// The cells of a row, which must start with one of `tags`.
fn tuple<'a>(from: &mut &'a [u8], tags: &[u8]) -> Result<Vec<Cell<'a>>, PostgresError> {
    let tag = from.try_get_u8()?;
    if !tags.contains(&tag) {
        return Err(unknown("tuple", tag));
    }
    let count = from.try_get_u16()?;
    let mut cells = Vec::with_capacity(count.into());
    for _ in 0..count {
        cells.push(take_logged_cell(from).ok_or_else(|| match from.first() {
            None | Some(b't') => cut_short(),
            Some(tag) => unknown("cell", *tag),
        })?);
    }
    Ok(cells)
}

/// If the message is an insert: its table, and how many cells are there for [`take_logged_cell`].
#[inline]
pub fn insert(message: &[u8]) -> Option<(u32, usize, &[u8])> {
    let &[b'I', a, b, c, d, b'N', high, low, ref cells @ ..] = message else { return None };
    Some((u32::from_be_bytes([a, b, c, d]), u16::from_be_bytes([high, low]).into(), cells))
}

/// Takes nothing if the cell is cut short or of an unknown kind.
#[inline(always)]
pub fn take_logged_cell<'a>(from: &mut &'a [u8]) -> Option<Cell<'a>> {
    let cell;
    (cell, *from) = match *from {
        [b't', a, b, c, d, rest @ ..] => {
            let size = u32::from_be_bytes([*a, *b, *c, *d]) as usize;
            let (text, rest) = rest.split_at_checked(size)?;
            (Cell::Text(text), rest)
        }
        [b'n', rest @ ..] => (Cell::Null, rest),
        [b'u', rest @ ..] => (Cell::Unchanged, rest),
        _ => return None,
    };
    Some(cell)
}

fn unknown(what: &str, tag: u8) -> PostgresError {
    PostgresError::Protocol(format!("a pgoutput {what} of the unknown kind {:?}", char::from(tag)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: &[u8] = b"U\0\0\0\x07K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u";

    #[test]
    fn an_update_tells_blanks_from_unchanged_values() {
        let old = vec![Cell::Text(b"1"), Cell::Null];
        let new = vec![Cell::Text(b"2"), Cell::Unchanged];
        let update = Change { relation: 7, op: Op::Update, old: Some(old), row: new };
        assert_eq!(parse(UPDATE).unwrap(), Message::Change(update));
    }

    #[test]
    fn a_cut_or_unknown_message_is_an_error() {
        assert!((0..UPDATE.len()).all(|size| parse(&UPDATE[..size]).is_err()));
        assert!(parse(b"S\0\0\0\x01").unwrap_err().to_string().contains("unknown kind 'S'"));
    }
}
