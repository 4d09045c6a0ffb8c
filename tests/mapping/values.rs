//! Every value arrives exactly, by a rule, or not at all.

use spanferry::internal::model::Value::{self, *};
use spanferry::internal::model::{
    self, Batch, Dialect, Engine, Feed, Inserts, Op, Reason, Row, Shape, Table, Type, Version,
};

use super::rig::{Rig, change, load, table, update};
use crate::support::sample::shape;
use crate::support::{Spanner, show};

const NO: &str = "unconvertible";
const STRING: Type = Type::String(None);
const BYTES: Type = Type::Bytes(None);

fn one_column() -> Shape {
    shape("t", &["id", "v"], &["id"])
}

fn target(kind: &Type) -> Vec<Table> {
    vec![table("t", 1, &[("id", Type::Int64), ("v", kind.clone())])]
}

/// Each case is the rules, a value, and what arrives or the reason's code.
#[track_caller]
fn assert_in(dialect: Dialect, shape: &Shape, kind: Type, cases: &[(&str, Value<'_>, &str)]) {
    for (rules, value, expected) in cases {
        let settings = format!("rules = {:?}", rules.split_whitespace().collect::<Vec<_>>());
        let mut rig = Rig::of(load(&settings, &[]).unwrap(), dialect, target(&kind));
        let arrived = match rig.outcome(shape, change(Op::Insert, &[Int(1), *value])) {
            Ok(written) => show(&[written.row(0).pick(&[1])]).remove(0),
            Err(refusal) => refusal.reason.code().to_owned(),
        };
        assert_eq!(arrived, *expected, "{value:?} into {kind:?} with [{rules}]");
    }
}

#[track_caller]
fn assert_into(kind: Type, cases: &[(&str, Value<'_>, &str)]) {
    assert_in(Dialect::GoogleSql, &one_column(), kind, cases);
}

fn instant(text: &str) -> Value<'static> {
    Timestamp(model::Timestamp::parse(text).unwrap())
}

#[test]
fn booleans() {
    assert_into(
        Type::Bool,
        &[
            ("", Int(1), "true"),
            ("", Int(0), "false"),
            ("", Int(2), NO),
            ("nonzero_is_true", Int(-128), "true"),
            ("", Text("Yes"), "true"),
            ("", Text("f"), "false"),
            ("", Text("01"), "true"),
            ("", Decimal("1.00"), "true"),
            ("nonzero_is_true", Text("maybe"), NO),
        ],
    );
}

#[test]
fn integers() {
    assert_into(
        Type::Int64,
        &[
            ("", Decimal("-9223372036854775808"), "-9223372036854775808"),
            ("round", Decimal("9223372036854775808"), NO),
            ("", Decimal("1.20e2"), "120"),
            ("", Decimal("1e99999999999999999999"), NO),
            ("", Text("+7"), "7"),
            ("", Text("7 apples"), NO),
            ("", Text(""), NO),
            ("", Bool(true), "1"),
            ("", Float(4611686018427387904.0), "4611686018427387904"),
            ("", Float(9223372036854775808.0), NO),
            ("", Float(f64::NAN), NO),
            ("", Float(1.5), NO),
            ("round", Float(-1.5), "-2"),
            ("round", Decimal("-0.4"), "0"),
            ("round cut_fraction", Decimal("1.9"), "1"),
            ("", Text("NULL"), NO),
            ("null_text", Text("null"), "NULL"),
            ("invalid_to_null", Text("n/a"), "NULL"),
            ("", Bytes(&[1, 0]), NO),
        ],
    );
    let bits = Shape { types: vec!["int".into(), "bit(16)".into()], ..one_column() };
    assert_in(Dialect::GoogleSql, &bits, Type::Int64, &[("", Bytes(&[1, 0]), "256")]);
}

#[test]
fn floats() {
    assert_into(
        Type::Float64,
        &[
            ("", Float32(45.67), "45.67"),
            ("", Decimal("0.1"), "0.1"),
            ("", Decimal("0.10000000000000001"), "0.1"),
            ("", Decimal("0.10000000000000002000001"), NO),
            ("round", Decimal("0.100000000000000000001"), "0.1"),
            ("", Int(1 << 60), "1152921504606847000"),
            ("", Int((1 << 53) + 1), NO),
            ("", Text("-Infinity"), "-inf"),
            ("", Text("NaN"), "NaN"),
            ("round", Decimal("1e400"), NO),
            ("", Decimal("1e-400"), NO),
            ("", Float(-0.0), "-0"),
        ],
    );
    assert_into(
        Type::Float32,
        &[
            ("", Float(45.67), "45.67"),
            ("", Float(f64::from(45.67_f32)), "45.67"),
            ("", Float(45.670001234), NO),
            ("round", Float(45.670000001), "45.67"),
            ("round", Float(1e39), NO),
            ("", Int(16_777_217), NO),
        ],
    );
}

#[test]
fn numerics() {
    let widest = "99999999999999999999999999999.999999999";
    assert_into(
        Type::Numeric,
        &[
            ("", Decimal("0012.3400"), "12.34"),
            ("", Decimal("-0.00"), "0"),
            ("", Decimal("-.5"), "-0.5"),
            ("", Decimal("1.5E3"), "1500"),
            ("", Decimal("15e-9"), "0.000000015"),
            ("", Decimal("18446744073709551615"), "18446744073709551615"),
            ("", Decimal(widest), widest),
            ("round", Decimal(&format!("{widest}5")), NO),
            ("", Decimal("1e29"), NO),
            ("", Decimal("1.1234567891"), NO),
            ("round", Decimal("1.1234567894"), "1.123456789"),
            ("round", Decimal("-9.9999999995"), "-10"),
            ("round", Decimal("0.0000000005"), "0.000000001"),
            ("round", Decimal("-0.00000000009"), "0"),
            ("", Float(0.1), "0.1"),
            ("", Decimal("NaN"), NO),
        ],
    );
    assert_in(
        Dialect::PostgreSql,
        &one_column(),
        Type::PgNumeric,
        &[
            ("round", Decimal("1.12345678910"), "1.1234567891"),
            ("", Decimal("NaN"), "NaN"),
            ("", Decimal("Infinity"), NO),
        ],
    );
}

#[test]
fn numerics_agree_with_integer_arithmetic() {
    let mut rig = Rig::new("rules = ['round']", target(&Type::Numeric));
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..3_000 {
        let digits = random.i128(-999..=999) * 10_i128.pow(random.u32(..6)) - random.i128(0..=1);
        let scale = random.u32(..16);
        let unit = 10_i128.pow(scale);
        let nanos = (digits.abs() * 1_000_000_000 * 2 + unit) / (2 * unit);
        let plain = format!("{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000);
        let sign = if digits < 0 && nanos > 0 { "-" } else { "" };
        let expected = plain.trim_end_matches('0').trim_end_matches('.');
        let row = change(Op::Insert, &[Int(1), Decimal(&format!("{digits}e-{scale}"))]);
        assert_eq!(rig.run(&one_column(), row), format!("t(id,v) put 1|{sign}{expected}"));
    }
}

#[test]
fn strings() {
    let array = Row::of([Int(1), Null, Text("a\"b")]);
    assert_into(
        STRING,
        &[
            ("null_text", Text("NULL!"), "NULL!"),
            ("", Decimal("1.50"), "1.50"),
            ("time_micros", Int(29_730_000_000), "08:15:30"),
            ("time_micros", Int(-3_020_399_000_005), "-838:59:59.000005"),
            ("", Float32(45.67), "45.67"),
            ("", Float32(3.4e38), "3.4E+38"),
            ("", Float(-1.5e-7), "-1.5E-7"),
            ("", Float(f64::INFINITY), "Infinity"),
            ("", instant("2024-02-08 08:15:30.50"), "2024-02-08T08:15:30.5Z"),
            ("", Json("{\"a\": 1}"), "{\"a\": 1}"),
            ("", Array(array.view()), r#"[1,null,"a\"b"]"#),
            ("", Bytes(b"hi"), "aGk="),
            ("hex", Bytes(b"hi"), "6869"),
            ("utf8", Bytes(b"hi"), "hi"),
            ("utf8", Bytes(&[0xFF]), NO),
        ],
    );
    assert_into(
        Type::String(Some(2)),
        &[
            ("", Text("東京"), "東京"),
            ("", Text("東京都"), "value_too_long"),
            ("truncate", Text("東京都"), "東京"),
        ],
    );
}

#[test]
fn bytes() {
    assert_into(
        BYTES,
        &[
            ("", Text("6869"), "0x6869"),
            ("", Text("7FF"), "0x07ff"),
            ("", Text("hi"), NO),
            ("", Text("é1"), NO),
            ("else_utf8", Text("hi"), "0x6869"),
            ("utf8", Text("ab"), "0x6162"),
            ("base64", Text("aGk="), "0x6869"),
            ("", Int(102), "0x66"),
            ("", Int(128), "0x0080"),
            ("", Int(0), "0x00"),
            ("", Int(-129), "0xff7f"),
        ],
    );
    assert_into(
        Type::Bytes(Some(1)),
        &[
            ("", Bytes(b"h"), "0x68"),
            ("", Bytes(b"hi"), "value_too_long"),
            ("truncate", Bytes(b"hi"), "0x68"),
        ],
    );
    let postgres = Shape { engine: Engine::Postgres, ..one_column() };
    let stated = [("base64", Text("abcd"), "0x69b71d"), ("hex", Text("abcd"), "0xabcd")];
    assert_in(Dialect::GoogleSql, &postgres, BYTES, &stated);
    let assumed = [("else_utf8", Text("abcd"), NO), ("else_utf8", Text("aGk="), "0x6869")];
    assert_in(Dialect::GoogleSql, &postgres, BYTES, &assumed);
    let assumed = [("else_utf8", Text("abcd"), NO), ("else_utf8", Text("ab"), "0xab")];
    assert_in(
        Dialect::GoogleSql,
        &Shape { engine: Engine::Oracle, ..one_column() },
        BYTES,
        &assumed,
    );
    for (shape, expected) in [
        (postgres.clone(), NO),
        (Shape { engine: Engine::Oracle, ..one_column() }, NO),
        (Shape { mapped: true, ..postgres }, "0xabcd"),
        (Shape { feed: Feed::Live, ..one_column() }, "0x61626364"),
    ] {
        assert_in(Dialect::GoogleSql, &shape, BYTES, &[("", Text("abcd"), expected)]);
    }
}

#[test]
fn dates_and_times() {
    assert_into(
        Type::Timestamp,
        &[
            ("", Text("2024-02-08 10:15:30+02"), "2024-02-08T08:15:30Z"),
            ("", Text("2024-02-08"), "2024-02-08T00:00:00Z"),
            ("", Int(0), NO),
            ("", Text("0000-00-00 00:00:00"), NO),
            ("zero_dates_to_null", Text("0000-00-00 00:00:00"), "NULL"),
            ("clamp_dates", Text("2024-00-10"), "0001-01-01T00:00:00Z"),
            ("zero_dates_to_null", Text("infinity"), NO),
            ("clamp_dates", Text("infinity"), "9999-12-31T23:59:59.999999Z"),
            ("clamp_dates", Text("0044-03-15 12:00:00+00 BC"), "0001-01-01T00:00:00Z"),
            ("clamp_dates zero_dates_to_null", Text("2023-02-30"), NO),
            ("", Timestamp(model::Timestamp::new(i64::MAX, 0)), NO),
        ],
    );
    assert_into(
        Type::Date,
        &[
            ("", instant("2024-02-08T00:00:00Z"), "2024-02-08"),
            ("", instant("1969-12-31T23:00:00Z"), NO),
            ("drop_time", instant("1969-12-31T23:00:00Z"), "1969-12-31"),
            ("clamp_dates", Text("15000-01-01"), "9999-12-31"),
            ("clamp_dates", Text("-infinity"), "0001-01-01"),
        ],
    );
}

#[test]
fn json() {
    let exact = r#"{"a": [18446744073709551615, -0.0, 1.10, 1e300], "b": {"a": "\"1.00000000000000000001:"}}"#;
    let wide = r#"{"x": 1.00000000000000000001, "y": 2}"#;
    assert_into(
        Type::Json,
        &[
            ("", Json(exact), exact),
            ("", Text("[1,"), NO),
            ("", Json(wide), NO),
            ("round_json", Json(wide), r#"{"x": 1e0, "y": 2}"#),
            ("quote_json_numbers", Json(wide), r#"{"x": "1.00000000000000000001", "y": 2}"#),
            ("round_json", Json("1e999"), NO),
            ("", Json("297.3344693281405"), NO),
            ("round_json", Json("297.3344693281405"), "29733446932814047e-14"),
            ("", Json(r#"{"a": 1, "b": {}, "\u0061": 2}"#), NO),
            ("duplicate_json_keys", Json(r#"{"a":1,"a":2}"#), r#"{"a":1,"a":2}"#),
            ("", Json(&("[".repeat(100_000) + &"]".repeat(100_000))), NO),
            ("", Bool(true), "true"),
            ("", instant("2024-02-08T00:00:00Z"), "\"2024-02-08T00:00:00Z\""),
        ],
    );
    assert_in(Dialect::PostgreSql, &one_column(), Type::Json, &[("", Json(wide), wide)]);
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_rounded_json_number_is_one_that_spanner_takes_as_exact() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut floats = vec![1e23, f64::MAX, f64::MIN_POSITIVE, 5e-324];
    floats.extend((-1_022..1_024).map(|power| 2_f64.powi(power)));
    floats.extend(
        (0..5_000).map(|_| f64::from_bits(random.u64(..))).filter(|float| float.is_finite()),
    );
    floats.extend((0..5_000).map(|_| random.f64() * 1_000.0));
    let spanner = Spanner::create("CREATE TABLE t (id INT64) PRIMARY KEY (id)");
    let mut rig = Rig::new("rules = ['round_json']", target(&Type::Json));
    for floats in floats.chunks(4_000) {
        let document = change(Op::Insert, &[Int(1), Json(&format!("{floats:?}"))]);
        let written = rig.outcome(&one_column(), document).unwrap();
        let rounded = written.row(0).get(1);
        let back =
            spanner.rows(&format!("SELECT PARSE_JSON('{rounded}', wide_number_mode => 'exact')"));
        assert_eq!(serde_json::from_str::<Vec<f64>>(&back[0]).unwrap(), floats);
    }
}

#[test]
fn uuids_and_arrays() {
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    assert_into(
        Type::Uuid,
        &[
            ("", Text(&uuid.to_uppercase()), uuid),
            ("", Bytes(&hex::decode(uuid.replace('-', "")).unwrap()), uuid),
            ("", Text("a0ee"), NO),
        ],
    );
    let flat = Row::of([Text("1"), Null]);
    let nested = Row::of([Array(flat.view())]);
    assert_into(
        Type::Array(Box::new(Type::Int64)),
        &[
            ("", Array(flat.view()), "[1, NULL]"),
            ("", Json("[1, null, \"3\"]"), "[1, NULL, 3]"),
            ("", Json("[1.5]"), NO),
            ("", Array(nested.view()), NO),
        ],
    );
    assert_into(
        Type::Array(Box::new(Type::String(Some(1)))),
        &[
            ("", Text("a,c"), NO),
            ("split_commas", Text("a,c"), r#"["a", "c"]"#),
            ("split_commas", Text(""), "[]"),
            ("", Json(r#"["ab"]"#), "value_too_long"),
        ],
    );
}

#[test]
fn a_refusal_names_the_column_and_the_cause_but_not_the_value() {
    let mut rig = Rig::new("", target(&Type::String(Some(3))));
    let refusal =
        rig.outcome(&one_column(), change(Op::Insert, &[Int(1), Text("secret")])).unwrap_err();
    assert_eq!(refusal.message, "column `v` (STRING(3)): the value has 6 characters");
}

#[test]
fn a_zero_date_is_offered_null_only_where_the_column_takes_it() {
    for nullable in [true, false] {
        let mut tables = target(&Type::Date);
        tables[0].columns[1].nullable = nullable;
        let zero = change(Op::Insert, &[Int(1), Text("0000-00-00")]);
        let message = Rig::new("", tables).outcome(&one_column(), zero).unwrap_err().message;
        assert_eq!(message.contains("zero_dates_to_null"), nullable, "{message}");
        assert!(message.contains("clamp_dates"), "{message}");
    }
}

#[test]
fn narrower_rules_lie_over_wider_ones_and_keys_take_only_their_own() {
    let columns = ["id", "a", "b"].map(|name| (name, Type::String(Some(2))));
    let run = |settings: &str, values: [&str; 3]| {
        Rig::new(settings, vec![table("t", 1, &columns)])
            .run(&shape("t", &["id", "a", "b"], &["id"]), change(Op::Insert, &values.map(Text)))
    };
    let all_but_b = "rules = ['truncate']\ntables.t.column_rules.b = ['exact']";
    assert_eq!(run(all_but_b, ["1", "abc", "b"]), "t(id,a,b) put 1|ab|b");
    assert_eq!(run(all_but_b, ["1", "a", "bcd"]), "value_too_long");
    assert_eq!(run(all_but_b, ["123", "a", "b"]), "value_too_long");
    assert_eq!(run("tables.t.rules = ['truncate']", ["1", "a", "bcd"]), "t(id,a,b) put 1|a|bc");
    assert_eq!(
        run("tables.t.column_rules.id = ['truncate']", ["123", "a", "b"]),
        "t(id,a,b) put 12|a|b"
    );
}

#[test]
fn a_key_takes_one_spelling_of_each_value() {
    let declared = Shape {
        feed: Feed::Live,
        types: vec!["varchar(40)".into()],
        ..shape("t", &["id"], &["id"])
    };
    let (undeclared, uuid) = (shape("t", &["id"], &["id"]), "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11");
    let upper = uuid.to_uppercase();
    for (shape, kind, usual, others) in [
        (&undeclared, Type::Int64, "7", &["007", "+7", "7.0", "7e0"][..]),
        (&undeclared, Type::Numeric, "7.50", &["07.5", "+7.5"]),
        (&undeclared, Type::Float64, "0.1", &["0.10000000000000001"]),
        (&declared, Type::Numeric, "7.5", &["7.50", "75e-1"]),
        (&declared, Type::Bool, "true", &["t", "TRUE", "1"]),
        (&declared, Type::Uuid, uuid, &[&upper]),
        (&declared, Type::Date, "2024-02-08", &["2024-02-08 00:00:00"]),
        (&declared, Type::Timestamp, "2024-02-08T08:00:00Z", &["2024-02-08T09:00:00+01:00"]),
    ] {
        let run = |settings, text| {
            let mut rig = Rig::new(settings, vec![table("t", 1, &[("id", kind.clone())])]);
            rig.run(shape, change(Op::Insert, &[Text(text)]))
        };
        assert!(run("", usual).starts_with("t(id) put "), "{usual}");
        for other in others {
            assert_eq!(run("rules = ['any_spelling', 'round']", other), "keys_meet", "{other}");
            assert_eq!(run("tables.t.column_rules.id = ['any_spelling']", other), run("", usual));
        }
    }
}

#[test]
fn a_key_must_hold_the_sources_key_or_a_unique_one() {
    let by_v = || vec![table("t", 1, &[("v", STRING), ("id", Type::Int64)])];
    let insert = |v| change(Op::Insert, &[Int(1), v]);
    let live = Shape { feed: Feed::Live, unique_keys: Some(Vec::new()), ..one_column() };
    for shape in [&one_column(), &live] {
        assert_eq!(Rig::new("", by_v()).run(shape, insert(Text("a"))), "keys_meet");
        let mut stated = Rig::new("tables.t.source_key = ['v']", by_v());
        assert_eq!(stated.run(shape, insert(Text("a"))), "t(v,id) put a|1");
    }
    let unique = Shape { unique_keys: Some(vec![vec!["v".into()]]), ..live };
    assert_eq!(Rig::new("", by_v()).run(&unique, insert(Text("a"))), "t(v,id) put a|1");
    assert_eq!(Rig::new("", by_v()).run(&unique, insert(Null)), "null_not_allowed");
}

#[test]
fn a_delete_converts_its_key_alone() {
    let mut rig = Rig::new("", target(&Type::Date));
    let wider = shape("t", &["id", "v", "extra"], &["id"]);
    let values = [Text("7"), Text("soon"), Null];
    assert_eq!(rig.run(&wider, change(Op::Delete, &values)), "t(id,v) delete 7");
    assert_eq!(rig.run(&wider, change(Op::Insert, &values)), "unknown_column");
}

#[test]
fn only_a_change_of_the_converted_key_is_split() {
    let mut rig = Rig::new("", vec![table("t", 1, &[("id", Type::Float64), ("v", STRING)])]);
    let mut run = |old, new| rig.run(&one_column(), update(&[old, Text("a")], &[new, Text("b")]));
    assert_eq!(run(Int(1), Int(2)), "t(id,v) delete 1, put 2|b");
    assert_eq!(run(Decimal("1.0"), Decimal("1.00")), "t(id,v) put 1|b");
    assert_eq!(run(Float(0.0), Float(-0.0)), "t(id,v) put 0|b");
}

#[test]
fn an_old_row_that_tells_only_its_key_is_not_taken_for_nulls() {
    let mut rig = Rig::new("", vec![table("t", 2, &[("v", STRING), ("id", Type::Int64)])]);
    let shape = Shape { engine: Engine::Postgres, ..one_column() };
    let moved = update(&[Int(1), Null], &[Int(2), Text("a")]);
    assert_eq!(rig.run(&shape, moved), "t(v,id) delete a|1, put a|2");
    assert_eq!(rig.run(&shape, change(Op::Delete, &[Int(1), Null])), "missing_key");
}

#[test]
fn not_null_generated_and_oversized_keys() {
    let mut t = table("t", 1, &[("id", STRING), ("v", STRING), ("derived", STRING)]);
    t.columns[1].nullable = false;
    t.columns[2].generated = Some("v".into());
    let mut rig = Rig::new("", vec![t]);
    assert_eq!(rig.route(&shape("t", &["derived", "V", "id"], &["id"])), "t(id,v) put id|V");
    assert_eq!(rig.route(&shape("t", &["id"], &["id"])), "null_not_allowed");
    assert_eq!(rig.route(&shape("t", &["v"], &["v"])), "missing_key");
    assert_eq!(rig.run(&one_column(), change(Op::Insert, &[Text("1"), Null])), "null_not_allowed");
    let mut with_key_of = |size| {
        let row = change(Op::Insert, &[Text(&"k".repeat(size)), Text("")]);
        rig.outcome(&one_column(), row).err().map(|refusal| refusal.reason)
    };
    assert_eq!((with_key_of(8_192), with_key_of(8_193)), (None, Some(Reason::RowTooLarge)));
}

#[test]
fn plans_follow_the_schema() {
    let mut rig = Rig::new("", vec![]);
    assert_eq!(rig.route(&one_column()), "unknown_table");
    rig.set_tables(vec![table("T", 1, &[("ID", STRING), ("v", STRING)])]);
    assert_eq!(rig.route(&one_column()), "T(ID,v) put id|v");
}

#[test]
fn bare_inserts_are_converted_as_any_others_and_stay_bare() {
    let columns = [("id", Type::Int64), ("amount", Type::Numeric)];
    let mut rig = Rig::new("", vec![table("t", 1, &columns)]);
    let rows = [(1, "1.25"), (2, "2.50"), (3, "3")];
    let rows = rows.map(|(id, amount)| Row::of([Value::Int(id), Value::Decimal(amount)]));
    let inserts = Inserts::new(rows.iter().map(Row::view).collect(), Version::logged(1, 5, 7), 1);
    let shape = crate::support::sample::shape("t", &["id", "amount"], &["id"]).into();
    let writes = rig.convert(Batch { shape, place: "log".into(), changes: inserts.into() });
    let line = |at| format!("{}: {}", writes.key(at), writes.row(at));
    assert_eq!([0, 1, 2].map(line), ["1: 1, 1.25", "2: 2, 2.5", "3: 3, 3"]);
    assert_eq!(*writes.version(2), Version::logged(1, 5, 9));
    assert!(writes.changes().are_bare());
    assert_eq!(writes.change(1).row, rows[1]);
}
