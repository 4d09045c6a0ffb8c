//! Writes changes as Datastream does.

use serde_json::{Value as Json, json};
use spanferry::internal::format::datastream::change_type;
use spanferry::internal::format::json::{write_member, write_name, write_value};
use spanferry::internal::model::{
    Change, Engine, Op, Position, Row, Shape, Timestamp, Value, Version, lsn_text,
};

/// 2025-01-01.
const START: i64 = 1_735_689_600;
const MAGIC: &[u8] = b"Obj\x01";
const MARKER: &[u8; 16] = b"spanferry sample";
const BLOCK_SIZE: usize = 64 << 10;

/// A table of the MySQL database `shop`.
pub fn shape(table: &str, columns: &[&str], primary_key: &[&str]) -> Shape {
    let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    Shape {
        schema: "shop".into(),
        table: table.into(),
        columns: owned(columns),
        primary_key: owned(primary_key),
        stream: "projects/1/locations/us-central1/streams/shop".into(),
        read_method: "mysql-cdc-binlog".into(),
        ..Shape::default()
    }
}

/// The change at `position` in MySQL's log; a higher position is newer.
pub fn change(op: Op, position: u64, row: Row) -> Change {
    let version = Version::at(Position::MySql {
        seconds: START + (position / 10_000) as i64,
        file: compact_str::format_compact!("mysql-bin.{:06}", 1 + position / 1_000_000),
        offset: 4 + (position % 1_000_000) as i64 * 100,
    });
    Change::new(op, version, row, position)
}

/// A file of JSON lines.
pub fn json_lines(shape: &Shape, changes: &[Change]) -> Vec<u8> {
    let mut out = Vec::new();
    for change in changes {
        let members = |members: &mut dyn Iterator<Item = (&str, Value<'_>)>, out: &mut Vec<u8>| {
            out.push(b'{');
            for (name, value) in members {
                write_name(name, out);
                write_value(value, out);
            }
        };
        with_envelope(shape, change, |event, metadata| {
            members(&mut event.iter().copied(), &mut out);
            write_name("source_metadata", &mut out);
            members(&mut metadata.iter().copied(), &mut out);
        });
        write_member("is_deleted", &(change.op == Op::Delete), &mut out);
        out.push(b'}');
        write_name("payload", &mut out);
        members(&mut shape.columns.iter().map(String::as_str).zip(change.row.iter()), &mut out);
        out.extend_from_slice(b"}}\n");
    }
    out
}

/// An uncompressed Avro file. The values of a column must have one type, and the changes one form
/// of position.
pub fn avro(shape: &Shape, changes: &[Change]) -> Vec<u8> {
    let Some(first) = changes.first() else { return Vec::new() };
    let record =
        |name: &str, fields: Vec<Json>| json!({"type": "record", "name": name, "fields": fields});
    let field = |name: &str, kind: Json| json!({"name": name, "type": kind});
    let fields = |members: &Members<'_>| -> Vec<Json> {
        members.iter().map(|&(name, value)| field(name, avro_type(value))).collect()
    };
    let columns = shape.columns.iter().enumerate().map(|(index, name)| {
        let mut values = changes.iter().map(|change| change.row.view().get(index));
        let example = values.find(|value| !value.is_null()).unwrap_or(Value::Null);
        field(name, json!(["null", avro_type(example)]))
    });
    let payload = field("payload", record("payload", columns.collect()));
    let schema = with_envelope(shape, first, |event, metadata| {
        let metadata = field("source_metadata", record("source_metadata", fields(metadata)));
        record("change", [fields(event), vec![metadata, payload]].concat())
    });

    let (mut out, mut block, mut records) = (MAGIC.to_vec(), Vec::new(), 0);
    write_long(1, &mut out);
    write_bytes(b"avro.schema", &mut out);
    write_bytes(schema.to_string().as_bytes(), &mut out);
    write_long(0, &mut out);
    out.extend_from_slice(MARKER);
    for (index, change) in changes.iter().enumerate() {
        with_envelope(shape, change, |event, metadata| {
            event.iter().chain(metadata).for_each(|&(_, value)| write_avro(value, &mut block));
        });
        change.row.iter().for_each(|value| write_nullable(value, &mut block));
        records += 1;
        if block.len() >= BLOCK_SIZE || index + 1 == changes.len() {
            write_long(std::mem::take(&mut records), &mut out);
            write_bytes(&block, &mut out);
            out.extend_from_slice(MARKER);
            block.clear();
        }
    }
    out
}

type Members<'a> = [(&'a str, Value<'a>)];

/// Gives `use_them` the fields of the event and those of its `source_metadata`.
fn with_envelope<T>(
    shape: &Shape,
    change: &Change,
    use_them: impl FnOnce(&Members<'_>, &Members<'_>) -> T,
) -> T {
    let time = Value::Timestamp(Timestamp::new(change.version.seconds().unwrap_or(START), 0));
    let keys = Row::of(shape.primary_key.iter().map(|name| Value::Text(name)));
    let schema = if shape.engine == Engine::MySql { "database" } else { "schema" };
    let mut metadata = vec![
        ("table", Value::Text(&shape.table)),
        (schema, Value::Text(&shape.schema)),
        ("primary_keys", Value::Array(keys.view())),
        ("change_type", Value::Text(change_type(shape.engine, change))),
    ];
    let lsn_as_text;
    match &change.version.position {
        Position::MySql { file, offset, .. } => {
            metadata
                .extend([("log_file", Value::Text(file)), ("log_position", Value::Int(*offset))]);
        }
        Position::Postgres { lsn, .. } => {
            lsn_as_text = lsn_text(*lsn);
            metadata.push(("lsn", Value::Text(&lsn_as_text)));
        }
        Position::Oracle { scn, rs_id, ssn, .. } => metadata.extend([
            ("scn", Value::Int(*scn)),
            ("rs_id", Value::Text(rs_id)),
            ("ssn", Value::Int(*ssn)),
        ]),
        Position::Log(_) => {}
    }
    let sort_keys = Row::of(metadata[4..].iter().map(|&(_, value)| value));
    let identity = bincode::serialize(&(&sort_keys, &change.row, change.op)).unwrap();
    let mut uuid = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(&identity));
    [20, 16, 12, 8].into_iter().for_each(|at| uuid.insert(at, '-'));
    let object = format!("{}_{}", shape.schema, shape.table);
    let event = [
        ("uuid", Value::Text(&uuid)),
        ("read_timestamp", time),
        ("source_timestamp", time),
        ("object", Value::Text(&object)),
        ("read_method", Value::Text(&shape.read_method)),
        ("stream_name", Value::Text(&shape.stream)),
        ("schema_key", Value::Text("4cf566b2ebe53e2b0e226688d9968fa9495faa2c")),
    ];
    use_them(&event, &metadata)
}

fn avro_type(example: Value<'_>) -> Json {
    let logical = |kind: &str, name: &str| json!({"type": kind, "logicalType": name});
    match example {
        Value::Null | Value::Text(_) => json!("string"),
        Value::Bool(_) => json!("boolean"),
        Value::Int(_) => json!("long"),
        Value::Float32(_) => json!("float"),
        Value::Float(_) => json!("double"),
        Value::Bytes(_) => json!("bytes"),
        Value::Decimal(_) => logical("string", "number"),
        Value::Json(_) => logical("string", "json"),
        Value::Date(_) => logical("int", "date"),
        Value::Timestamp(_) => logical("long", "timestamp-micros"),
        Value::Array(elements) => {
            let example = elements.iter().find(|value| !value.is_null()).unwrap_or(Value::Null);
            json!({"type": "array", "items": ["null", avro_type(example)]})
        }
        other => panic!("{other:?} has no Avro type"),
    }
}

fn write_nullable(value: Value<'_>, out: &mut Vec<u8>) {
    write_long(i64::from(!value.is_null()), out);
    write_avro(value, out);
}

fn write_avro(value: Value<'_>, out: &mut Vec<u8>) {
    match value {
        Value::Null => {}
        Value::Bool(value) => out.push(value.into()),
        Value::Int(value) => write_long(value, out),
        Value::Float32(value) => out.extend_from_slice(&value.to_le_bytes()),
        Value::Float(value) => out.extend_from_slice(&value.to_le_bytes()),
        Value::Bytes(bytes) => write_bytes(bytes, out),
        Value::Decimal(text) | Value::Text(text) | Value::Json(text) => {
            write_bytes(text.as_bytes(), out);
        }
        Value::Date(date) => write_long(date.days().into(), out),
        Value::Timestamp(instant) => {
            write_long(instant.seconds() * 1_000_000 + i64::from(instant.nanos() / 1_000), out);
        }
        Value::Array(elements) => {
            if !elements.is_empty() {
                write_long(elements.iter().count() as i64, out);
                elements.iter().for_each(|element| write_nullable(element, out));
            }
            write_long(0, out);
        }
        other => panic!("{other:?} has no Avro form"),
    }
}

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
