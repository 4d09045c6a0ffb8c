//! A change stream over the wire, in GoogleSQL. Its records come from [`Partitions`].

use futures::stream::{BoxStream, StreamExt};
use prost::Message;
use prost_types::value::Kind;
use prost_types::{ListValue, Value as Sent};
use serde_json::{Map, Value as Json, json};
use spanferry::internal::db::spanner::proto::{self, TypeCode};
use spanferry::internal::db::stream::{ChangeStream, CommitTime, DataRecord, Definition, Record};
use spanferry::internal::model::{Op, Row, Timestamp, Value};
use tonic::Status;

use super::catalog;
use crate::support::partitions::Partitions;

/// The fields of a row, each with its own in brackets. `[` is an array of structs.
const ROW: &str = "[ data_change_record [ commit_timestamp record_sequence server_transaction_id \
    table_name column_types [ name type is_primary_key ] mods [ keys new_values old_values ] \
    mod_type value_capture_type number_of_records_in_transaction ] heartbeat_record [ timestamp ] \
    child_partitions_record [ start_timestamp child_partitions [ token ] ] ]";
/// A longer row is sent in two chunks.
const LONGEST_WHOLE: usize = 64 << 10;

/// Runs a statement of DDL if it is about a change stream, and says whether it was.
pub async fn alter(stream: &Partitions, sql: &str) -> bool {
    let between = |start, end| Some(sql.split_once(start)?.1.split_once(end)?.0);
    if let Some(tables) = between(" FOR ", " OPTIONS") {
        let hours: u32 = between("retention_period = '", "h'").unwrap().parse().unwrap();
        let definition = Definition {
            tables: tables.split(", ").map(|it| it.trim_matches('`').to_owned()).collect(),
            has_old_values: sql.contains("OLD_VALUES"),
            retention_seconds: hours * 3_600,
        };
        stream.create(&definition).await.unwrap();
    } else if sql.starts_with("DROP CHANGE STREAM") {
        stream.remove().await.unwrap();
    }
    sql.contains(" CHANGE STREAM ")
}

/// The stream's rows in one of the views about change streams.
pub async fn view(stream: &Partitions, sql: &str) -> proto::PartialResultSet {
    let columns = sql["SELECT ".len()..].split(" FROM ").next().unwrap().split(", ");
    let cells = match stream.describe().await.unwrap() {
        None => Vec::new(),
        Some(it) if sql.contains("change_stream_options") => {
            let retention = format!("{}s", it.retention_seconds);
            let all =
                ["value_capture_type", capture(it.has_old_values), "retention_period", &retention];
            all.map(str::to_owned).into()
        }
        Some(it) if sql.contains("change_stream_tables") => {
            it.tables.into_iter().flat_map(|table| [String::new(), table, "YES".into()]).collect()
        }
        Some(_) => vec![stream.name().to_owned()],
    };
    let (metadata, values) =
        (Some(catalog::metadata(columns)), cells.into_iter().map(text).collect());
    proto::PartialResultSet { metadata, values, ..Default::default() }
}

/// The messages of a partition's query, if the request is one.
pub fn query(
    stream: &Partitions,
    request: &[u8],
) -> Option<BoxStream<'static, Result<Vec<u8>, Status>>> {
    let request = proto::ExecuteSqlRequest::decode(request).ok()?;
    let (_, arguments) = request.sql.split_once(" FROM READ_")?;
    let argument = |name: &str| {
        let parameter =
            arguments.split_once(&format!("{name} => @"))?.1.split([',', ')']).next()?;
        match &request.params.as_ref()?.fields.get(parameter)?.kind {
            Some(Kind::StringValue(text)) => Some(text.clone()),
            _ => None,
        }
    };
    let from = CommitTime::of(Timestamp::parse(&argument("start_timestamp")?)?);
    let mut metadata = catalog::metadata(["ChangeRecord"].into_iter());
    metadata.row_type.as_mut()?.fields[0].r#type =
        Some(structs(&mut ROW.split_whitespace().skip(1)));
    let head = proto::PartialResultSet { metadata: Some(metadata), ..Default::default() };
    let records = stream.read(argument("partition_token"), from).flat_map(|record| {
        futures::stream::iter(match record {
            Ok(record) => messages(row(&record)).into_iter().map(Ok).collect(),
            Err(error) => vec![Err(Status::out_of_range(error.to_string()))],
        })
    });
    Some(futures::stream::iter([Ok(head.encode_to_vec())]).chain(records).boxed())
}

/// The type of an array of structs, whose `[` has been read.
fn structs<'a>(words: &mut impl Iterator<Item = &'a str>) -> proto::Type {
    let of = |code: TypeCode| proto::Type { code: code.into(), ..Default::default() };
    let mut fields = Vec::<proto::struct_type::Field>::new();
    while let Some(word) = words.next().filter(|word| *word != "]") {
        match (word, fields.last_mut()) {
            ("[", Some(field)) => field.r#type = Some(structs(words)),
            _ => fields.push(proto::struct_type::Field {
                name: word.into(),
                r#type: Some(of(TypeCode::String)),
            }),
        }
    }
    let element =
        proto::Type { struct_type: Some(proto::StructType { fields }), ..of(TypeCode::Struct) };
    proto::Type { array_element_type: Some(Box::new(element)), ..of(TypeCode::Array) }
}

fn text(text: impl ToString) -> Sent {
    Kind::StringValue(text.to_string()).into()
}

fn list(values: impl IntoIterator<Item = Sent>) -> Sent {
    Kind::ListValue(ListValue { values: values.into_iter().collect() }).into()
}

fn capture(has_old_values: bool) -> &'static str {
    if has_old_values { "NEW_ROW_AND_OLD_VALUES" } else { "NEW_ROW" }
}

/// The three kinds of record, of which one is filled.
fn row(record: &Record) -> [Sent; 3] {
    let (place, fields) = match record {
        Record::Data(data) => (0, data_record(data)),
        Record::Heartbeat(at) => (1, list([text(at)])),
        Record::Children { start, tokens } => {
            (2, list([text(start), list(tokens.iter().map(|token| list([text(token)])))]))
        }
    };
    let mut fields = Some(fields);
    [0, 1, 2].map(|kind| list(fields.take_if(|_| kind == place)))
}

/// Chunks join where the last element of one list meets the first of the next.
fn messages(kinds: [Sent; 3]) -> Vec<Vec<u8>> {
    let message = |kinds: Vec<Sent>, chunked_value| {
        let values = vec![list([list(kinds)])];
        proto::PartialResultSet { values, chunked_value, ..Default::default() }.encode_to_vec()
    };
    let [data, heartbeat, children] = kinds;
    match data.encoded_len() > LONGEST_WHOLE {
        true => {
            vec![message(vec![data, list([])], true), message(vec![heartbeat, children], false)]
        }
        false => vec![message(vec![data, heartbeat, children], false)],
    }
}

/// A column's type is that of its first value.
fn data_record(DataRecord { at, transaction, sequence, records, changes }: &DataRecord) -> Sent {
    let (shape, op) = (&changes[0].0, changes[0].1.op);
    let is_key = |name: &String| shape.primary_key.contains(name);
    let columns = shape.columns.iter().enumerate().map(|(at, name)| {
        let mut values = changes.iter().map(|(_, change)| change.row.view().get(at));
        let code = match values.find(|value| !value.is_null()) {
            Some(Value::Int(_)) => "INT64",
            Some(Value::Decimal(_)) => "NUMERIC",
            Some(Value::Timestamp(_)) => "TIMESTAMP",
            _ => "STRING",
        };
        list([text(name), text(json!({"code": code})), Kind::BoolValue(is_key(name)).into()])
    });
    let object = |row: Option<&Row>, of_key: bool| {
        let cells = shape.columns.iter().zip(row.iter().flat_map(|row| row.iter()));
        let cell = |value| match value {
            Value::Null => Json::Null,
            Value::Text(text) => text.into(),
            other => other.to_string().into(),
        };
        let own = cells.filter(|(name, _)| is_key(name) == of_key);
        text(Json::from(Map::from_iter(own.map(|(name, value)| (name.clone(), cell(value))))))
    };
    let mods = changes.iter().map(|(_, change)| {
        let new = Some(&change.row).filter(|_| op != Op::Delete);
        list([object(Some(&change.row), true), object(new, false), object(None, false)])
    });
    list([
        text(at),
        text(format!("{sequence:08}")),
        text(transaction),
        text(&shape.table),
        list(columns),
        list(mods),
        text(format!("{op:?}").to_uppercase()),
        text(capture(false)),
        text(records),
    ])
}
