//! Reads rows in the binary protocol, which alone gives floats exactly.

use std::net::Ipv6Addr;
use std::sync::Arc;

use mysql_common::constants::ColumnType::{self, *};

use super::charset::{Charset, Charsets};
use super::error::WireError;
use super::input::{Input, bit};
use super::server::{Conn, Field, Next, Server};
use super::types::{Cells, Clock, family};
use crate::db::driver::{Column, Kind};
use crate::model::{Cell, Fault, Row, RowList, Value};

/// The bits of a row's map of `NULL`s that come before the first column's.
const UNUSED_BITS: usize = 2;

/// The rows of a query as they arrive.
pub struct RowStream<'a> {
    server: &'a Server,
    conn: &'a mut Conn,
    forms: Vec<Form>,
    cells: Cells,
    is_over: bool,
}

/// How a column's values are sent, and what they mean.
enum Form {
    Integer { bytes: usize, is_unsigned: bool },
    Float,
    Double,
    Decimal,
    Bits { is_one_bit: bool },
    Date,
    DateTime,
    Time { digits: usize },
    Inet6,
    String { charset: Arc<Charset>, is_json: bool },
}

impl<'a> RowStream<'a> {
    /// `sql` must select `columns`.
    pub async fn of(
        server: &'a Server,
        charsets: &Charsets,
        conn: &'a mut Conn,
        sql: String,
        columns: &[&Column],
    ) -> Result<Self, Fault> {
        let fields = conn.select(sql, &[]).await.map_err(|error| server.fault(error))?;
        Self::over(server, charsets, conn, &fields, columns).await
    }

    /// The same for a query that has been sent.
    pub async fn over(
        server: &'a Server,
        charsets: &Charsets,
        conn: &'a mut Conn,
        fields: &[Field],
        columns: &[&Column],
    ) -> Result<Self, Fault> {
        let garbled = || server.fault(WireError::Garbled);
        if fields.is_empty() || fields.len() != columns.len() {
            return Err(garbled());
        }
        let mut forms = Vec::new();
        for (field, column) in fields.iter().zip(columns) {
            let integer = |bytes| Form::Integer { bytes, is_unsigned: field.is_unsigned };
            forms.push(match ColumnType::try_from(field.kind).map_err(|_| garbled())? {
                MYSQL_TYPE_TINY => integer(1),
                MYSQL_TYPE_SHORT | MYSQL_TYPE_YEAR => integer(2),
                MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG => integer(4),
                MYSQL_TYPE_LONGLONG => integer(8),
                MYSQL_TYPE_FLOAT => Form::Float,
                MYSQL_TYPE_DOUBLE => Form::Double,
                MYSQL_TYPE_NEWDECIMAL => Form::Decimal,
                MYSQL_TYPE_BIT => Form::Bits { is_one_bit: column.kind == Kind::Bool },
                MYSQL_TYPE_DATE => Form::Date,
                MYSQL_TYPE_DATETIME | MYSQL_TYPE_TIMESTAMP => Form::DateTime,
                MYSQL_TYPE_TIME => Form::Time { digits: field.decimals.into() },
                // The log's own types.
                MYSQL_TYPE_NEWDATE
                | MYSQL_TYPE_TIMESTAMP2
                | MYSQL_TYPE_DATETIME2
                | MYSQL_TYPE_TIME2 => return Err(garbled()),
                _ if family(&column.declared) == "inet6" => Form::Inet6,
                _ => Form::String {
                    charset: charsets.get(field.collation).await?,
                    is_json: column.kind == Kind::Json,
                },
            });
        }
        Ok(Self { server, conn, forms, cells: Cells::default(), is_over: false })
    }

    pub fn is_over(&self) -> bool {
        self.is_over
    }

    /// The next rows, until they are more than `bytes`.
    pub async fn page(&mut self, bytes: usize) -> Result<RowList, Fault> {
        let mut rows = RowList::default();
        let keep = |input: Input<'_>, forms: &[Form], cells: &mut Cells| {
            cells.add_to(&mut rows, |cells| unpack(input, forms, cells))
        };
        self.take(bytes, keep).await.map(|()| rows)
    }

    /// The same rows, each with memory of its own. Each counts as `overhead` larger than it is.
    pub async fn chunk(&mut self, bytes: usize, overhead: usize) -> Result<Vec<Row>, Fault> {
        let mut rows = Vec::new();
        let keep = |input: Input<'_>, forms: &[Form], cells: &mut Cells| {
            unpack(input, forms, cells)?;
            Some(rows.push_mut(cells.row.finish()).size() + overhead)
        };
        self.take(bytes, keep).await.map(|()| rows)
    }

    /// `keep` unpacks a row, and gives its size.
    async fn take(
        &mut self,
        bytes: usize,
        mut keep: impl FnMut(Input<'_>, &[Form], &mut Cells) -> Option<usize>,
    ) -> Result<(), Fault> {
        let Self { server, conn, forms, cells, is_over } = self;
        let mut size = 0;
        while !*is_over && size <= bytes {
            match conn.advance().map_err(|error| server.fault(error))? {
                Next::Item => {
                    let kept = keep(Input(conn.item()), forms, cells);
                    size += kept.ok_or_else(|| server.fault(WireError::Garbled))?;
                }
                Next::Unknown => conn.receive().await.map_err(|error| server.fault(error))?,
                Next::End => *is_over = true,
            }
        }
        Ok(())
    }

    pub async fn all(mut self) -> Result<Vec<Row>, Fault> {
        self.chunk(usize::MAX, 0).await
    }

    /// Passes over the rest, which frees the connection. Says whether there was any.
    pub async fn end(self) -> Result<bool, Fault> {
        let mut has_more = false;
        while !self.is_over && self.conn.next().await.map_err(|error| self.server.fault(error))? {
            has_more = true;
        }
        Ok(has_more)
    }
}

/// Adds to `cells` the row that is all of `input`.
fn unpack(mut input: Input<'_>, forms: &[Form], cells: &mut Cells) -> Option<()> {
    (input.byte()? == 0).then_some(())?;
    let nulls = input.take((UNUSED_BITS + forms.len()).div_ceil(8))?;
    for (form, at) in forms.iter().zip(UNUSED_BITS..) {
        if bit(nulls, at) { cells.row.push(Value::Null) } else { form.unpack(&mut input, cells)? }
    }
    input.is_empty().then_some(())
}

impl Form {
    #[inline]
    fn unpack(&self, input: &mut Input<'_>, cells: &mut Cells) -> Option<()> {
        match *self {
            Self::Integer { bytes, is_unsigned: true } => cells.unsigned(input.little(bytes)?),
            Self::Integer { bytes, .. } => cells.row.push(Value::Int(input.signed(bytes)?)),
            Self::Float => cells.row.push(Value::Float32(f32::from_bits(input.little(4)? as u32))),
            Self::Double => cells.row.push(Value::Float(f64::from_bits(input.little(8)?))),
            Self::Decimal => {
                let mut digits = input.string().filter(|digits| digits.is_ascii())?;
                // ZEROFILL pads a number on its way to a client.
                while let [b'0', b'0'..=b'9', ..] = digits {
                    digits = &digits[1..];
                }
                cells.row.push_cell(Cell::Decimal(digits));
            }
            Self::Bits { is_one_bit } => cells.bits(input.string()?, is_one_bit),
            Self::Date | Self::DateTime => {
                let mut parts = Input(input.counted(1)?);
                let day = match parts.is_empty() {
                    true => [0; 3],
                    false => [parts.little(2)? as u32, parts.byte()?.into(), parts.byte()?.into()],
                };
                match self {
                    Self::Date => cells.date(day),
                    _ => cells.datetime(day, clock(parts.0)?),
                }
            }
            Self::Time { digits } => {
                let mut parts = Input(input.counted(1)?);
                let (negative, days) = match parts.is_empty() {
                    true => (false, 0),
                    false => (parts.byte()? != 0, parts.little(4)? as u32),
                };
                let clock = clock(parts.0)?;
                let hours = days.checked_mul(24)?.checked_add(clock.hours)?;
                cells.time(negative, Clock { hours, ..clock }, digits);
            }
            Self::Inet6 => {
                let bytes = input.string()?;
                match String::from_utf8_lossy(bytes).parse::<Ipv6Addr>() {
                    Ok(address) => cells.row.push(Value::Text(&address.to_string())),
                    Err(_) => cells.row.push(Value::Bytes(bytes)),
                }
            }
            Self::String { ref charset, is_json } => charset.push(input.string()?, is_json, cells),
        }
        Some(())
    }
}

/// The server leaves out a fraction of zero, and all of a time of zero.
#[inline]
fn clock(bytes: &[u8]) -> Option<Clock> {
    let &[hours, minutes, seconds, ref fraction @ ..] = bytes else {
        return bytes.is_empty().then(Clock::default);
    };
    let micros =
        if fraction.is_empty() { 0 } else { u32::from_le_bytes(fraction.try_into().ok()?) };
    Some(Clock { hours: hours.into(), minutes: minutes.into(), seconds: seconds.into(), micros })
}
