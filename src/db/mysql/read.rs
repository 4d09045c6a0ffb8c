//! Reads rows in the binary protocol, which alone gives floats exactly.

use std::net::Ipv6Addr;
use std::sync::Arc;

use mysql_async::consts::ColumnType;
use mysql_async::prelude::Queryable;
use mysql_async::{BinaryProtocol, Conn, QueryResult, Value as Sent};

use super::charset::{Charset, Charsets};
use super::server::Server;
use super::types::{Cells, Clock, family};
use crate::db::driver::{Column, Kind};
use crate::model::{Fault, Row, Value};

/// The rows of a query as they arrive.
pub struct RowStream<'a> {
    server: &'a Server,
    result: QueryResult<'a, 'static, BinaryProtocol>,
    forms: Vec<Form>,
    cells: Cells,
}

/// What a column's values mean, where their type on the wire does not tell.
enum Form {
    String { charset: Arc<Charset>, is_json: bool },
    Decimal,
    Bits { is_one_bit: bool },
    Date,
    Time { digits: usize },
    Inet6,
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
        let result = conn.exec_iter(sql, ()).await.map_err(|error| server.fault(error))?;
        Self::over(server, charsets, result, columns).await
    }

    /// The same for a query that has been sent.
    pub async fn over(
        server: &'a Server,
        charsets: &Charsets,
        result: QueryResult<'a, 'static, BinaryProtocol>,
        columns: &[&Column],
    ) -> Result<Self, Fault> {
        let mut forms = Vec::new();
        for (sent, column) in result.columns().iter().flat_map(|all| all.iter()).zip(columns) {
            forms.push(match sent.column_type() {
                ColumnType::MYSQL_TYPE_NEWDECIMAL => Form::Decimal,
                ColumnType::MYSQL_TYPE_BIT => Form::Bits { is_one_bit: column.kind == Kind::Bool },
                ColumnType::MYSQL_TYPE_DATE => Form::Date,
                ColumnType::MYSQL_TYPE_TIME => Form::Time { digits: sent.decimals().into() },
                _ if family(&column.declared) == "inet6" => Form::Inet6,
                _ => Form::String {
                    charset: charsets.get(sent.character_set()).await?,
                    is_json: column.kind == Kind::Json,
                },
            });
        }
        Ok(Self { server, result, forms, cells: Cells::default() })
    }

    pub async fn next(&mut self) -> Result<Option<Row>, Fault> {
        let sent = self.result.next().await.map_err(|error| self.server.fault(error))?;
        Ok(sent.map(|sent| {
            for (at, form) in self.forms.iter().enumerate() {
                push(sent.as_ref(at).unwrap_or(&Sent::NULL), form, &mut self.cells);
            }
            self.cells.row.finish()
        }))
    }

    /// Passes over the rest, which frees the connection.
    pub async fn end(self) -> Result<(), Fault> {
        self.result.drop_result().await.map_err(|error| self.server.fault(error))
    }
}

fn push(sent: &Sent, form: &Form, cells: &mut Cells) {
    match (sent, form) {
        (Sent::NULL, _) => cells.row.push(Value::Null),
        (Sent::Int(number), _) => cells.row.push(Value::Int(*number)),
        (Sent::UInt(number), _) => cells.unsigned(*number),
        (Sent::Float(number), _) => cells.row.push(Value::Float32(*number)),
        (Sent::Double(number), _) => cells.row.push(Value::Float(*number)),
        (&Sent::Date(year, month, day, hours, minutes, seconds, micros), _) => {
            let day = [year.into(), month.into(), day.into()];
            let (hours, minutes, seconds) = (hours.into(), minutes.into(), seconds.into());
            match form {
                Form::Date => cells.date(day),
                _ => cells.datetime(day, Clock { hours, minutes, seconds, micros }),
            }
        }
        (&Sent::Time(negative, days, hours, minutes, seconds, micros), _) => {
            let hours = days.saturating_mul(24).saturating_add(hours.into());
            let clock = Clock { hours, minutes: minutes.into(), seconds: seconds.into(), micros };
            cells.time(negative, clock, if let Form::Time { digits } = form { *digits } else { 6 });
        }
        (Sent::Bytes(bytes), Form::String { charset, is_json }) => {
            charset.push(bytes, *is_json, cells)
        }
        (Sent::Bytes(bytes), Form::Bits { is_one_bit }) => cells.bits(bytes, *is_one_bit),
        (Sent::Bytes(bytes), Form::Decimal) => {
            // ZEROFILL pads a number on its way to a client.
            let padding =
                bytes.windows(2).take_while(|pair| pair[0] == b'0' && pair[1] != b'.').count();
            let digits = std::str::from_utf8(&bytes[padding..]);
            cells.row.push(digits.map_or(Value::Bytes(bytes), Value::Decimal));
        }
        (Sent::Bytes(bytes), _) => match String::from_utf8_lossy(bytes).parse::<Ipv6Addr>() {
            Ok(address) => cells.row.push(Value::Text(&address.to_string())),
            Err(_) => cells.row.push(Value::Bytes(bytes)),
        },
    }
}
