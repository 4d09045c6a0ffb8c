//! The flat event, as Spanferry and as Google's templates write it.

use spanferry::internal::format::flat::{self, FlatError};
use spanferry::internal::model::{
    Change, Date, Engine, Feed, Op, Position, Row, Shape, Timestamp, Value, Version,
};

const GOLDEN: &str = include_str!("golden/flat-1.json");

fn every_value() -> (Shape, Change) {
    let elements = Row::of([Value::Decimal("1.50"), Value::Null, Value::Bytes(b"\xFF")]);
    let values = [
        Value::Int(i64::MIN),
        Value::Null,
        Value::Bool(true),
        Value::Float32(45.67),
        Value::Float(1.0),
        Value::Float(f64::NEG_INFINITY),
        Value::Decimal("0.10"),
        Value::Text("two\nlines"),
        Value::Bytes(b"\0\xFF"),
        Value::Date(Date::from_days(1)),
        Value::Date(Date::from_days(i32::MAX)),
        Value::Timestamp(Timestamp::new(1, 5)),
        Value::Timestamp(Timestamp::new(i64::MIN, 5)),
        Value::Json("{\"a\":\n1.0}"),
        Value::Array(elements.view()),
    ];
    let mut columns: Vec<_> = (1..values.len()).map(|number| format!("c{number}")).collect();
    columns.insert(1, "_metadata_table".into());
    let shape = Shape {
        feed: Feed::Live,
        schema: "shop".into(),
        table: "all".into(),
        types: vec!["t".into(); values.len()],
        columns,
        primary_key: vec!["c1".into()],
        unique_keys: Some(vec![vec!["c2".into()]]),
        details: vec!["uuid".into()],
        shard: Some("east".into()),
        ..Shape::default()
    };
    let mut change = Change::new(Op::Update, Version::logged(1, 2, 3), Row::of(values), 4);
    change.before = Some(Row::of(
        values.map(|value| if let Value::Date(_) = value { value } else { Value::Null }),
    ));
    change.details = Row::of([Value::Text("u")]);
    (shape, change)
}

fn written(shape: &Shape, change: &Change) -> String {
    let mut text = Vec::new();
    flat::write(shape, change, &mut text);
    String::from_utf8(text).unwrap()
}

fn read(text: &str) -> (Shape, Change) {
    let (shape, change) = flat::Reader::default().read(text).unwrap();
    (Shape::clone(&shape), change)
}

#[test]
fn format_1_stays_as_it_is() {
    let (shape, change) = every_value();
    assert_eq!(written(&shape, &change), GOLDEN.trim_end());
    assert_eq!(read(GOLDEN), (shape, change));
    let newer = GOLDEN.replace("\"format\":1", "\"format\":2");
    assert_eq!(flat::Reader::default().read(&newer), Err(FlatError::Newer(2)));
}

#[test]
fn every_engine_and_position_comes_back() {
    for (engine, feed, position) in [
        (
            Engine::MySql,
            Feed::Datastream,
            Position::MySql { seconds: 1, file: "b.1".into(), offset: 4 },
        ),
        (Engine::Postgres, Feed::Datastream, Position::Postgres { seconds: 1, lsn: u64::MAX }),
        (
            Engine::Oracle,
            Feed::Datastream,
            Position::Oracle { seconds: 1, scn: 2, rs_id: "r".into(), ssn: 3 },
        ),
        (Engine::TiDb, Feed::Ticdc, Version::reread(0, 445_644_800_000_000_007).position),
    ] {
        let (mut shape, mut change) = every_value();
        (shape.engine, shape.feed, change.version.position) = (engine, feed, position);
        assert_eq!(read(&written(&shape, &change)), (shape, change));
    }
}

#[test]
fn a_value_that_a_person_has_edited_is_read_as_it_stands() {
    let (_, change) =
        read(&GOLDEN.replacen("\"1970-01-02\"", "\"soon\"", 1).replacen("\"0.10\"", "null", 1));
    assert_eq!(
        (change.row.view().get(6), change.row.view().get(9)),
        (Value::Null, Value::Text("soon"))
    );
}

#[test]
fn the_templates_events_are_read() {
    let (shape, change) = read(
        r#"{"id":7,"price":45.67,"_metadata_stream":"s","_metadata_timestamp":1704638079,"_metadata_source_type":"mysql",
        "_metadata_table":"t","_metadata_schema":"db","_metadata_change_type":"UPDATE-DELETE","_metadata_primary_keys":["id"],
        "_metadata_log_file":"b.1","_metadata_log_position":"40","_metadata_uuid":"u","_metadata_source":{"table":"t"},
        "_metadata_retry_count":3,"_metadata_error":"x","_metadata_shard_id":""}"#,
    );
    assert_eq!(shape.shard, None);
    assert_eq!(
        (&*shape.schema, &*shape.stream, shape.columns.join(","), shape.primary_key.concat()),
        ("db", "s", "id,price".into(), "id".into())
    );
    assert_eq!(
        (change.op, change.row),
        (Op::Delete, Row::of([Value::Int(7), Value::Decimal("45.67")]))
    );
    assert_eq!(
        change.version.position,
        Position::MySql { seconds: 1_704_638_079, file: "b.1".into(), offset: 40 }
    );
    assert_eq!(change.details.view().get(0), Value::Text("u"));

    let (shape, change) = read(
        r#"{"Id":7,"_metadata_timestamp":1704638079000123,"_metadata_table":"T","_metadata_change_type":"UPDATE-INSERT",
        "_metadata_shard_id":"east","_metadata_spanner_mutation":true}"#,
    );
    assert_eq!((shape.mapped, shape.shard.as_deref()), (true, Some("east")));
    assert_eq!(
        change.version.position,
        Position::MySql { seconds: 1_704_638_079, file: "".into(), offset: -1 }
    );
}
