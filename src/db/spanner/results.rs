//! Turns a stream of `PartialResultSet`s into rows.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use prost::Message;
use prost_types::value::Kind;
use tonic::Status;

use super::proto::{MultiplexedSessionPrecommitToken, ResultSetMetadata};
use super::status::malformed;
use super::wire::{Field, take_field, value_field};
use crate::model::{Date, Row, RowBuilder, Timestamp, Type, Value};

/// What one read or query has returned so far.
#[derive(Default)]
pub struct Results {
    pub rows: Vec<Row>,
    /// The columns' names, in lower case, if no types were given.
    pub names: Vec<String>,
    /// The transaction that the call began.
    pub transaction: Option<Vec<u8>>,
    pub precommit_tokens: Vec<MultiplexedSessionPrecommitToken>,
    types: Vec<Type>,
    row: RowBuilder,
    filled: usize,
    /// The start of a value that the next message goes on with.
    chunk: Option<prost_types::Value>,
    /// The newest token that came between two rows, and how many rows came before it.
    resume: Option<(Vec<u8>, usize)>,
}

impl Results {
    /// With no types, any columns are taken, and values stay as they travel.
    pub fn new(types: Vec<Type>) -> Self {
        Self { types, ..Self::default() }
    }

    pub fn receive(&mut self, mut message: &[u8]) -> Result<(), Status> {
        // Whether the last value is whole is known only at the end of the message.
        let (mut last, mut chunked, mut resume_token) = (None, false, &[][..]);
        while !message.is_empty() {
            match take_field(&mut message).ok_or_else(|| malformed("a field is cut short"))? {
                (1, Field::Bytes(metadata)) => self.describe(metadata)?,
                (2, Field::Bytes(value)) => {
                    if let Some(earlier) = last.replace(value) {
                        self.finish_value(earlier)?;
                    }
                }
                (3, Field::Number(flag)) => chunked = flag != 0,
                (4, Field::Bytes(token)) => resume_token = token,
                (8, Field::Bytes(token)) => {
                    self.precommit_tokens.push(Message::decode(token).map_err(malformed)?);
                }
                _ => {}
            }
        }
        match last {
            Some(value) if chunked => self.chunk = Some(self.joined(value)?),
            Some(value) => self.finish_value(value)?,
            None => {}
        }
        if !resume_token.is_empty() && self.end().is_ok() {
            self.resume = Some((resume_token.to_vec(), self.rows.len()));
        }
        Ok(())
    }

    /// Drops what came after the newest resume token, and gives that. Each is given once.
    pub fn rewind(&mut self) -> Option<Vec<u8>> {
        let (token, rows) = self.resume.take()?;
        self.rows.truncate(rows);
        self.row.clear();
        (self.filled, self.chunk) = (0, None);
        Some(token)
    }

    /// Refuses a stream that ended inside a row.
    pub fn end(&self) -> Result<(), Status> {
        let whole = self.filled == 0 && self.chunk.is_none();
        whole.then_some(()).ok_or_else(|| malformed("it ends inside a row"))
    }

    fn describe(&mut self, metadata: &[u8]) -> Result<(), Status> {
        let metadata = ResultSetMetadata::decode(metadata).map_err(malformed)?;
        if let Some(transaction) = metadata.transaction.filter(|begun| !begun.id.is_empty()) {
            self.transaction = Some(transaction.id);
            self.precommit_tokens.extend(transaction.precommit_token);
        }
        let fields = metadata.row_type.unwrap_or_default().fields;
        if self.types.is_empty() {
            self.types = vec![Type::Other(String::new()); fields.len()];
            self.names = fields.iter().map(|field| field.name.to_lowercase()).collect();
        } else if fields.len() != self.types.len() {
            let (got, wanted) = (fields.len(), self.types.len());
            return Err(malformed(format_args!("it has {got} columns, not {wanted}")));
        }
        Ok(())
    }

    fn joined(&mut self, value: &[u8]) -> Result<prost_types::Value, Status> {
        let next = prost_types::Value::decode(value).map_err(malformed)?;
        let Some(mut start) = self.chunk.take() else { return Ok(next) };
        match join(&mut start, next) {
            None => Ok(start),
            Some(_) => Err(malformed("the chunks of a value do not match")),
        }
    }

    fn finish_value(&mut self, value: &[u8]) -> Result<(), Status> {
        if self.chunk.is_some() {
            let whole = self.joined(value)?.encode_to_vec();
            return self.finish_value(&whole);
        }
        let kind = self.types.get(self.filled).ok_or_else(|| malformed("it has no columns"))?;
        push(&mut self.row, kind, value)
            .ok_or_else(|| malformed(format_args!("column {} is no {kind:?}", self.filled + 1)))?;
        self.filled += 1;
        if self.filled == self.types.len() {
            self.rows.push(self.row.finish());
            self.filled = 0;
        }
        Ok(())
    }
}

/// Appends a chunk to the start of its value. Gives the chunk back if they are of other kinds.
pub fn join(
    start: &mut prost_types::Value,
    next: prost_types::Value,
) -> Option<prost_types::Value> {
    match (&mut start.kind, next.kind) {
        (Some(Kind::StringValue(start)), Some(Kind::StringValue(rest))) => start.push_str(&rest),
        (Some(Kind::ListValue(start)), Some(Kind::ListValue(rest))) => {
            let mut rest = rest.values.into_iter();
            let apart = match (start.values.last_mut(), rest.next()) {
                (Some(last), Some(first)) => join(last, first),
                (_, first) => first,
            };
            start.values.extend(apart.into_iter().chain(rest));
        }
        (_, kind) => return Some(prost_types::Value { kind }),
    }
    None
}

/// Decodes the body of a `Value`.
fn push(row: &mut RowBuilder, kind: &Type, mut value: &[u8]) -> Option<()> {
    let (field, contents) = take_field(&mut value)?;
    match (u8::try_from(field).ok()?, contents) {
        (value_field::NULL, _) => row.push(Value::Null),
        (value_field::BOOL, Field::Number(flag)) => row.push(Value::Bool(flag != 0)),
        (value_field::NUMBER, Field::Number(bits)) => row.push(float(kind, f64::from_bits(bits))),
        (value_field::STRING, Field::Bytes(text)) => match kind {
            Type::Bytes(_) => row.push(Value::Bytes(&STANDARD.decode(text).ok()?)),
            _ => row.push(parse(kind, std::str::from_utf8(text).ok()?)?),
        },
        (value_field::LIST, Field::Bytes(mut list)) => {
            let of = if let Type::Array(of) = kind { of } else { kind };
            let mut elements = RowBuilder::default();
            while !list.is_empty() {
                let (_, Field::Bytes(element)) = take_field(&mut list)? else { return None };
                push(&mut elements, of, element)?;
            }
            row.push(Value::Array(elements.view()));
        }
        _ => return None,
    }
    Some(())
}

/// A value that travels as text.
pub fn parse<'a>(kind: &Type, text: &'a str) -> Option<Value<'a>> {
    Some(match kind {
        Type::Int64 => Value::Int(text.parse().ok()?),
        Type::Float32 | Type::Float64 => float(kind, text.parse().ok()?),
        Type::Numeric | Type::PgNumeric if text.contains('.') && !text.contains(['e', 'E']) => {
            Value::Decimal(text.trim_end_matches('0').trim_end_matches('.'))
        }
        Type::Numeric | Type::PgNumeric => Value::Decimal(text),
        Type::Date => Value::Date(Date::parse(text)?),
        Type::Timestamp => Value::Timestamp(Timestamp::parse(text)?),
        Type::Json => Value::Json(text),
        Type::String(_) | Type::Uuid | Type::Other(_) => Value::Text(text),
        Type::Bool | Type::Bytes(_) | Type::Array(_) => return None,
    })
}

fn float(kind: &Type, number: f64) -> Value<'static> {
    if *kind == Type::Float32 { Value::Float32(number as f32) } else { Value::Float(number) }
}
