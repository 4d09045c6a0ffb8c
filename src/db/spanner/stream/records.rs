//! Reads change records. The PostgreSQL dialect gives each as JSON, and GoogleSQL as nested structs,
//! which are written as the same JSON first.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use prost::Message;
use prost_types::value::Kind;
use serde::Deserialize;
use serde_json::value::RawValue;
use tonic::Status;

use crate::db::driver::Logged;
use crate::db::spanner::proto::{self, PartialResultSet};
use crate::db::spanner::results::{join, parse};
use crate::db::spanner::status::malformed;
use crate::db::stream::{CommitTime, DataRecord, Record};
use crate::format::json::{self, Members};
use crate::model::{Feed, Op, RowBuilder, Shape, Timestamp, Type, Value};

/// GoogleSQL's fields whose text is JSON.
const DOCUMENTS: [&str; 4] = ["type", "keys", "new_values", "old_values"];

#[derive(Default)]
pub struct Parser {
    /// That of the query's one column.
    kind: proto::Type,
    /// The start of a value that the next message goes on with.
    chunk: Option<prost_types::Value>,
    /// By table.
    shapes: HashMap<String, Vec<Typed>>,
}

/// A shape, with the types of its columns.
type Typed = (Arc<Shape>, Vec<Type>);

#[derive(Deserialize)]
struct Sent<'a> {
    #[serde(borrow)]
    data_change_record: Option<Data<'a>>,
    heartbeat_record: Option<Heartbeat>,
    child_partitions_record: Option<Children>,
}

#[derive(Deserialize)]
struct Data<'a> {
    commit_timestamp: String,
    server_transaction_id: String,
    #[serde(borrow)]
    record_sequence: &'a RawValue,
    #[serde(borrow)]
    number_of_records_in_transaction: &'a RawValue,
    table_name: String,
    mod_type: String,
    value_capture_type: String,
    #[serde(borrow)]
    column_types: Vec<Column<'a>>,
    #[serde(borrow)]
    mods: Vec<Mod<'a>>,
}

#[derive(Deserialize)]
struct Column<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow, rename = "type")]
    kind: Code<'a>,
    is_primary_key: bool,
}

#[derive(Deserialize)]
struct Code<'a> {
    #[serde(borrow)]
    code: Cow<'a, str>,
    #[serde(borrow)]
    array_element_type: Option<Box<Code<'a>>>,
}

#[derive(Deserialize)]
struct Mod<'a> {
    #[serde(borrow)]
    keys: Members<'a>,
    #[serde(borrow)]
    new_values: Option<Members<'a>>,
    #[serde(borrow)]
    old_values: Option<Members<'a>>,
}

#[derive(Deserialize)]
struct Heartbeat {
    timestamp: String,
}

#[derive(Deserialize)]
struct Children {
    start_timestamp: String,
    child_partitions: Vec<Child>,
}

#[derive(Deserialize)]
struct Child {
    token: String,
}

impl Parser {
    /// Adds the records that this message completes.
    pub fn receive(&mut self, message: &[u8], out: &mut VecDeque<Record>) -> Result<(), Status> {
        let mut message = PartialResultSet::decode(message).map_err(malformed)?;
        let columns = message.metadata.and_then(|it| it.row_type).unwrap_or_default().fields;
        if let Some(kind) = columns.into_iter().next().and_then(|column| column.r#type) {
            self.kind = kind;
        }
        if let Some(first) = message.values.first_mut()
            && let Some(start) = self.chunk.take()
        {
            let rest = std::mem::replace(first, start);
            if join(first, rest).is_some() {
                return Err(malformed("the chunks of a value do not match"));
            }
        }
        if message.chunked_value && !message.values.is_empty() {
            self.chunk = message.values.pop();
        }
        for value in message.values {
            for text in as_json(value, &self.kind) {
                out.push_back(self.record(&text)?);
            }
        }
        Ok(())
    }

    /// The types of the columns of a shape that it gave.
    pub fn types(&self, shape: &Arc<Shape>) -> &[Type] {
        let mut known = self.shapes.get(&shape.table).into_iter().flatten();
        known.find(|(it, _)| Arc::ptr_eq(it, shape)).map_or(&[], |(_, types)| types)
    }

    fn record(&mut self, text: &[u8]) -> Result<Record, Status> {
        let sent: Sent<'_> = serde_json::from_slice(text).map_err(|error| {
            malformed(format_args!("a change record: {}", json::describe(&error)))
        })?;
        match sent {
            Sent { data_change_record: Some(data), .. } => self.data(data).map(Record::Data),
            Sent { heartbeat_record: Some(it), .. } => Ok(Record::Heartbeat(time(&it.timestamp)?)),
            Sent { child_partitions_record: Some(it), .. } => Ok(Record::Children {
                start: time(&it.start_timestamp)?,
                tokens: it.child_partitions.into_iter().map(|child| child.token).collect(),
            }),
            _ => Err(malformed("a change record is of an unknown kind")),
        }
    }

    fn data(&mut self, data: Data<'_>) -> Result<DataRecord, Status> {
        let op = match &*data.mod_type {
            "INSERT" => Op::Insert,
            "UPDATE" => Op::Update,
            "DELETE" => Op::Delete,
            other => return Err(malformed(format_args!("a change is of the kind {other}"))),
        };
        let capture = &data.value_capture_type;
        if !capture.starts_with("NEW_ROW") {
            return Err(malformed(format_args!("the stream has {capture}, not whole rows")));
        }
        let has_before = op == Op::Update && capture == "NEW_ROW_AND_OLD_VALUES";
        let types = Vec::from_iter(data.column_types.iter().map(|it| it.kind.as_type()));
        let (mut changes, mut builder) = (Vec::new(), RowBuilder::default());
        for Mod { keys, new_values, old_values } in &data.mods {
            let values = if op == Op::Delete { old_values } else { new_values };
            // A column that the record leaves out is not `NULL`.
            let given = data.column_types.iter().zip(&types).filter_map(|(column, kind)| {
                let value = keys.get(&column.name).or_else(|| values.as_ref()?.get(&column.name));
                Some((column, kind, value?))
            });
            let given = Vec::from_iter(given);
            let mut row = |over: Option<&Members<'_>>| {
                for &(column, kind, value) in &given {
                    let value = over.and_then(|old| old.get(&column.name)).unwrap_or(value);
                    push(&mut builder, kind, value);
                }
                builder.finish()
            };
            let before = has_before.then(|| row(old_values.as_ref()));
            let change = Logged { op, row: row(None), before };
            changes.push((self.shape(&data.table_name, &given), change));
        }
        Ok(DataRecord {
            at: time(&data.commit_timestamp)?,
            transaction: data.server_transaction_id,
            sequence: number(data.record_sequence)?,
            records: number(data.number_of_records_in_transaction)?,
            changes,
        })
    }

    fn shape(&mut self, table: &str, given: &[(&Column<'_>, &Type, &RawValue)]) -> Arc<Shape> {
        let names = || given.iter().map(|(column, ..)| &*column.name);
        let types = || given.iter().map(|(_, kind, _)| *kind);
        let mut known = self.shapes.get(table).into_iter().flatten();
        let known = known.find(|(it, own)| it.columns.iter().eq(names()) && own.iter().eq(types()));
        if let Some((shape, _)) = known {
            return shape.clone();
        }
        let key = given.iter().filter(|(column, ..)| column.is_primary_key);
        let shape = Arc::new(Shape {
            feed: Feed::Live,
            table: table.to_owned(),
            columns: names().map(str::to_owned).collect(),
            primary_key: key.map(|(column, ..)| column.name.to_string()).collect(),
            read_method: "change-stream".into(),
            mapped: true,
            ..Shape::default()
        });
        let own = self.shapes.entry(table.to_owned()).or_default();
        own.push((shape.clone(), types().cloned().collect()));
        shape
    }
}

impl Code<'_> {
    fn as_type(&self) -> Type {
        match (&*self.code, &self.array_element_type) {
            ("ARRAY", Some(element)) => Type::Array(Box::new(element.as_type())),
            ("BOOL", _) => Type::Bool,
            ("INT64", _) => Type::Int64,
            ("FLOAT32", _) => Type::Float32,
            ("FLOAT64", _) => Type::Float64,
            ("NUMERIC", _) => Type::Numeric,
            ("BYTES", _) => Type::Bytes(None),
            ("DATE", _) => Type::Date,
            ("TIMESTAMP", _) => Type::Timestamp,
            ("JSON", _) => Type::Json,
            _ => Type::String(None),
        }
    }
}

/// Any value may come bare or as a string. One that is not of its type stays text.
fn push(row: &mut RowBuilder, kind: &Type, value: &RawValue) {
    let string = json::string(value);
    match (kind, string.as_deref().unwrap_or(value.get())) {
        (_, "null") if string.is_none() => row.push(Value::Null),
        (Type::Bool, truth @ ("true" | "false")) => row.push(Value::Bool(truth == "true")),
        (Type::Bytes(_), text) if let Ok(bytes) = BASE64_STANDARD.decode(text) => {
            row.push(Value::Bytes(&bytes));
        }
        (Type::Array(of), text) if let Ok(all) = serde_json::from_str::<Vec<&RawValue>>(text) => {
            let mut elements = RowBuilder::default();
            all.into_iter().for_each(|element| push(&mut elements, of, element));
            row.push(Value::Array(elements.view()));
        }
        (_, text) => row.push(parse(kind, text).unwrap_or(Value::Text(text))),
    }
}

fn time(text: &str) -> Result<CommitTime, Status> {
    let instant = Timestamp::parse(text).ok_or_else(|| malformed("a record's time is none"))?;
    Ok(CommitTime::of(instant))
}

fn number(value: &RawValue) -> Result<u64, Status> {
    value.get().trim_matches('"').parse().map_err(|_| malformed("a record's count is none"))
}

/// The records of one row. GoogleSQL's is an array of structs, with an array for each kind.
fn as_json(value: prost_types::Value, kind: &proto::Type) -> Vec<Vec<u8>> {
    if let Some(Kind::StringValue(text)) = value.kind {
        return vec![text.into_bytes()];
    }
    let mut records = Vec::new();
    for (kinds, kind) in elements(&value, kind) {
        for (name, list, kind) in fields(kinds, kind) {
            for (record, kind) in elements(list, kind) {
                let mut out = vec![b'{'];
                json::write_name(name, &mut out);
                write(record, kind, false, &mut out);
                out.push(b'}');
                records.push(out);
            }
        }
    }
    // Anything else is refused as a record of an unknown kind.
    if records.is_empty() { vec![b"{}".to_vec()] } else { records }
}

fn write(value: &prost_types::Value, kind: &proto::Type, is_document: bool, out: &mut Vec<u8>) {
    match &value.kind {
        Some(Kind::StringValue(text)) if is_document => out.extend_from_slice(text.as_bytes()),
        Some(Kind::StringValue(text)) => json::write(text, out),
        Some(Kind::BoolValue(truth)) => json::write(truth, out),
        Some(Kind::NumberValue(number)) => json::write(number, out),
        Some(Kind::ListValue(_)) if kind.struct_type.is_some() => {
            out.push(b'{');
            for (name, value, kind) in fields(value, kind) {
                json::write_name(name, out);
                write(value, kind, DOCUMENTS.contains(&name), out);
            }
            out.push(b'}');
        }
        Some(Kind::ListValue(_)) => {
            json::write_array(elements(value, kind), out, |(it, kind), out| {
                write(it, kind, false, out);
            });
        }
        _ => out.extend_from_slice(b"null"),
    }
}

fn items(value: &prost_types::Value) -> &[prost_types::Value] {
    if let Some(Kind::ListValue(list)) = &value.kind { &list.values } else { &[] }
}

fn elements<'a>(
    value: &'a prost_types::Value,
    kind: &'a proto::Type,
) -> impl Iterator<Item = (&'a prost_types::Value, &'a proto::Type)> {
    items(value).iter().filter_map(|item| Some((item, kind.array_element_type.as_deref()?)))
}

fn fields<'a>(
    value: &'a prost_types::Value,
    kind: &'a proto::Type,
) -> impl Iterator<Item = (&'a str, &'a prost_types::Value, &'a proto::Type)> {
    let fields = kind.struct_type.iter().flat_map(|it| &it.fields).zip(items(value));
    fields.filter_map(|(field, value)| Some((field.name.as_str(), value, field.r#type.as_ref()?)))
}
