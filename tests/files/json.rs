//! Events as JSON.

use spanferry::internal::model::{Engine, Op, Position, Value};

use super::{decode, read};

fn event(method: &str, time: &str, metadata: &str, payload: &str) -> String {
    format!(
        r#"{{"payload":{payload},"read_method":"{method}","source_timestamp":{time},"source_metadata":{{"table":"t"{metadata}}}}}"#
    )
}

fn mysql(payload: &str) -> String {
    event("mysql-cdc-binlog", "1000", "", payload)
}

#[test]
fn values_keep_their_digits_and_their_text() {
    let payload = r#"{"a":12345678901234567890.123456789,"b":-7,"c":1e400,"d":"\u00e9\n","e":{"x":[1.10]},"f":null,"g":true,"h":NaN,"i":"NaN"}"#;
    let decoded = decode(mysql(payload).as_bytes());
    let expected = [
        Value::Decimal("12345678901234567890.123456789"),
        Value::Int(-7),
        Value::Decimal("1e400"),
        Value::Text("é\n"),
        Value::Json(r#"{"x":[1.10]}"#),
        Value::Null,
        Value::Bool(true),
        Value::Text("NaN"),
        Value::Text("NaN"),
    ];
    assert_eq!(decoded.batches[0].changes[0].row.iter().collect::<Vec<_>>(), expected);
}

#[test]
fn each_engine_has_its_position() {
    let cases = [
        (
            event(
                "mysql-cdc-binlog",
                "\"1970-01-01 00:00:09.5\"",
                r#","log_file":"b.1","log_position":"4","change_type":"update-delete""#,
                "{}",
            ),
            (
                Engine::MySql,
                Op::Delete,
                Position::MySql { seconds: 9, file: "b.1".into(), offset: 4 },
            ),
        ),
        (
            event(
                "mysql-backfill-fulldump",
                "9000",
                r#","log_file":null,"log_position":null,"change_type":null"#,
                "{}",
            ),
            (
                Engine::MySql,
                Op::Insert,
                Position::MySql { seconds: 9, file: "".into(), offset: -1 },
            ),
        ),
        (
            event(
                "postgres-cdc-wal",
                "9000",
                r#","lsn":"16/CB002DB0","change_type":"UPDATE""#,
                "{}",
            ),
            (Engine::Postgres, Op::Update, Position::Postgres { seconds: 9, lsn: 0x16_CB00_2DB0 }),
        ),
        (
            event("postgresql-backfill", "9000", r#","lsn":"""#, "{}"),
            (Engine::Postgres, Op::Insert, Position::Postgres { seconds: 9, lsn: 0 }),
        ),
        (
            event("oracle-cdc-logminer", "9000", r#","scn":8.0,"rs_id":" 0x0a.01 ","ssn":2"#, "{}"),
            (
                Engine::Oracle,
                Op::Insert,
                Position::Oracle { seconds: 9, scn: 8, rs_id: "0x0a.01".into(), ssn: 2 },
            ),
        ),
    ];
    for (line, expected) in cases {
        let batch = decode(line.as_bytes()).batches.remove(0);
        let change = &batch.changes[0];
        assert_eq!((batch.shape.engine, change.op, change.version.position.clone()), expected);
    }
}

#[test]
fn a_bad_line_names_its_cause_and_the_rest_goes_on() {
    let deep = format!("{{\"a\":{}{}}}", "[".repeat(129), "]".repeat(129));
    let cases = [
        (
            "{\"payload\": {\"cut".into(),
            "the line is no JSON event: EOF while parsing a string at column 17",
        ),
        (mysql("null"), "the event has no `payload`"),
        (mysql(r#"{"a":1,"a":2}"#), "the column `a` appears twice"),
        (mysql(r#"{"a":"\ud800"}"#), "column `a`: it holds half of a UTF-16 surrogate pair"),
        (mysql(&deep), "column `a`: it nests more than 128 levels deep"),
        (event("mysql", "\"soon\"", "", "{}"), "`source_timestamp` is \"soon\", not a time"),
        (event("mysql", "null", "", "{}"), "the event has no `source_timestamp`"),
        (
            event("mysql", "1", r#","change_type":"MERGE""#, "{}"),
            "`change_type` is \"MERGE\", not INSERT, UPDATE or DELETE",
        ),
        (
            event("mysql", "1", r#","log_position":1.5"#, "{}"),
            "`log_position` is \"1.5\", not a whole number",
        ),
        (
            event("postgresql-cdc", "1", r#","lsn":"16""#, "{}"),
            "`lsn` is \"16\", not like 16/CB002DB0",
        ),
        (
            event("sqlserver-cdc", "1", "", "{}"),
            "the event was read by `sqlserver-cdc`, but only MySQL, PostgreSQL and Oracle are supported",
        ),
    ];
    for (line, cause) in cases {
        let file = [mysql(r#"{"a":1}"#), line.clone(), mysql(r#"{"a":3}"#)].join("\n");
        assert_eq!(read(file.as_bytes()), ["1", &format!("! {cause}"), "3"]);
        assert_eq!(decode(file.as_bytes()).undecodable[0].raw, line);
    }
}

#[test]
fn events_that_are_alike_share_a_batch_and_keep_their_line_numbers() {
    let lines = [r#"{"a":1}"#, r#"{"b":2}"#, r#"{"a":3}"#].map(mysql);
    let batches = decode(lines.join("\n\n").as_bytes()).batches;
    let found: Vec<_> = batches
        .iter()
        .map(|batch| {
            (
                batch.shape.columns.concat(),
                batch.changes.iter().map(|change| change.record).collect(),
            )
        })
        .collect();
    assert_eq!(found, [("a".to_owned(), vec![1, 5]), ("b".to_owned(), vec![3])]);
    let again = decode(lines[2].as_bytes()).batches.remove(0);
    assert_eq!(
        again.changes[0].details, batches[0].changes[1].details,
        "a made-up uuid must be stable"
    );
    assert_ne!(again.changes[0].details, batches[0].changes[0].details);
}

#[test]
fn a_line_takes_nothing_from_the_lines_before_it() {
    const PIECES: [&[&str]; 19] = [
        &[r#"{"uuid":"#, r#" { "uuid" : "#],
        &[r#""a""#, r#""ab""#, "null", r#""\u0061""#, r#" "a""#],
        &[r#","read_method":"#],
        &[r#""mysql-cdc-binlog""#, r#""oracle-cdc""#, "null"],
        &[r#","source_timestamp":"#],
        &["1000", "10000", r#""1970-01-01T00:00:07Z""#, "01", "1."],
        &[r#","sort_keys":"#],
        &[r#"[1,2,"0x1",3]"#, r#"[1,2,"0x2",4]"#, "[1,", "null"],
        &[r#","table":"#],
        &[r#""overruled""#, r#""other""#],
        &[r#","source_metadata":{"table":"#],
        &[r#""t""#, r#""u""#, "\"\"", r#""t","scn":5"#, r#""t","lsn":"1/2""#],
        &[r#","primary_keys":"#],
        &[r#"["a"]"#, r#"["b"]"#, "7"],
        &[
            r#"},"payload":{"a":"#,
            r#"},"payload":{"z":1,"y":2,"x":3},"payload":{"a":"#,
            r#"},"payload":{"z":9,"y":2,"x":4},"payload":{"a":"#,
        ],
        &["1", "12", "-0", "NaN", r#""1""#, r#"{"b":1}"#, r#""\ud800""#, "tru"],
        &[r#","b":"#, r#","c":"#, r#","a":"#],
        &["1", "1e3", "null", r#""}}""#],
        &["}}", "} }", "}}}", "}", r#"},"payload":null}"#],
    ];
    for seed in 0..20 {
        let (mut random, mut file) = (fastrand::Rng::with_seed(seed), String::new());
        let mut line = PIECES.map(|choices| choices[0]);
        for _ in 0..300 {
            for (piece, choices) in line.iter_mut().zip(PIECES) {
                match random.u32(..24) {
                    0 => *piece = choices[random.usize(..choices.len())],
                    1..4 => *piece = choices[0],
                    _ => {}
                }
            }
            file += &(line.concat() + "\n");
        }
        let decoded = decode(file.as_bytes());
        assert!(decoded.batches.len() > 2 && !decoded.undecodable.is_empty(), "seed {seed}");
        super::properties::datastream(file.as_bytes());
    }
}

#[test]
fn the_old_half_of_a_key_change_says_so_also_in_its_letter() {
    for (change_type, moves_key) in [("UPDATE-DELETE", true), ("DELETE", false)] {
        let line = event("mysql", "1", &format!(r#","change_type":"{change_type}""#), "{}");
        assert_eq!(decode(line.as_bytes()).batches[0].changes[0].moves_key, moves_key);
        super::properties::datastream(line.as_bytes());
    }
}
