//! Which table and columns a change goes to.

use serde_json::json;
use spanferry::internal::model::{
    Change, Dialect, Op, Position, Row, Shape, Table, Type, Value, Version,
};

use super::rig::{Rig, change, load, table, texts};
use crate::support::sample::shape;

fn rig(settings: &str, files: &[(&str, &str)], tables: Vec<Table>) -> Rig {
    Rig::of(load(settings, files).unwrap(), Dialect::GoogleSql, tables)
}

fn in_schema(schema: &str, table: &str) -> Shape {
    Shape { schema: schema.into(), ..shape(table, &["id"], &["id"]) }
}

/// `people` is renamed and sharded, `notes` has no key, and `audit` is dropped.
fn session() -> String {
    let named = |name: &str| json!({"Name": name});
    json!({
        "SrcSchema": {
            "t1": {"Name": "people", "Schema": "", "ColDefs": {"c1": named("id"), "c2": named("nick"), "c3": named("old")}},
            "t2": {"Name": "notes", "ColDefs": {"c4": named("body")}},
            "t3": {"Name": "audit", "ColDefs": null},
        },
        "SpSchema": {
            "t1": {"Name": "Persons", "ShardIdColumn": "c9", "ColDefs": {"c1": named("id"), "c2": named("alias"), "c9": named("shard")}},
            "t2": {"Name": "notes", "ShardIdColumn": "", "ColDefs": {"c4": named("body"), "c5": named("synth_id")}},
        },
        "SyntheticPKeys": {"t2": {"ColId": "c5", "Sequence": 0}},
    })
    .to_string()
}

#[test]
fn patterns_choose_the_tables() {
    let tables = ["orders", "order_log", "users"].map(|name| texts(name, &["id"]));
    let mut rig = Rig::new(
        "include_tables = ['order*', 'crm.*']\ndrop_tables = ['*_log', 'sh*']",
        tables.into(),
    );
    assert_eq!(rig.route(&in_schema("shop", "orders")), "orders(id) put id");
    assert_eq!(rig.route(&in_schema("shop", "order_log")), "dropped_table");
    assert_eq!(rig.route(&in_schema("shop", "users")), "dropped_table");
    assert_eq!(rig.route(&in_schema("crm", "users")), "users(id) put id");
}

#[test]
fn a_source_schema_is_a_named_schema_if_the_target_has_that_table() {
    let tables = ["t", "sales.t", "archive.old"].map(|name| texts(name, &["id"]));
    let mut rig = Rig::new("tables.'hr.t'.rename = 'archive.old'", tables.into());
    assert_eq!(rig.route(&in_schema("sales", "t")), "sales.t(id) put id");
    assert_eq!(rig.route(&in_schema("sales", "sales.t")), "sales.t(id) put id");
    assert_eq!(rig.route(&in_schema("public", "t")), "t(id) put id");
    assert_eq!(rig.route(&in_schema("hr", "t")), "archive.old(id) put id");
}

#[test]
fn columns_are_renamed_swapped_and_dropped() {
    let settings = "[tables.t]\nrename_columns = { a = 'b', b = 'a' }\ndrop_columns = ['c']";
    let mut rig = Rig::new(settings, vec![texts("t", &["x_id", "a", "b"])]);
    assert_eq!(
        rig.route(&shape("t", &["_id", "a", "b", "c"], &["_id"])),
        "t(x_id,a,b) put _id|b|a"
    );
    assert_eq!(rig.route(&shape("t", &["_id", "a", "B"], &["_id"])), "mapping_failed");
    assert_eq!(rig.route(&shape("t", &["_id", "x_id"], &["_id"])), "mapping_failed");
    let wider = shape("t", &["_id", "new"], &["_id"]);
    assert_eq!(rig.route(&wider), "unknown_column");
    let mut lenient = Rig::new("rules = ['drop_unknown_columns']", vec![texts("t", &["x_id"])]);
    assert_eq!(lenient.route(&wider), "t(x_id) put _id");
}

#[test]
fn a_session_file_renames_drops_and_shards() {
    let settings = "session_file = 's.json'\ntransformation_context_file = 'c.json'";
    let files = [("s.json", &*session()), ("c.json", r#"{"SchemaToShardId": {"shop": "L1"}}"#)];
    let mut rig = rig(settings, &files, vec![texts("Persons", &["id", "alias", "shard"])]);
    let people = shape("people", &["id", "nick", "old"], &["id"]);
    assert_eq!(rig.route(&people), "Persons(id,alias,shard) put id|nick|L1");
    assert_eq!(rig.route(&Shape { schema: "other".into(), ..people }), "mapping_failed");
    assert_eq!(rig.route(&in_schema("shop", "audit")), "dropped_table");
    assert_eq!(rig.route(&in_schema("shop", "Persons")), "unknown_table");
    let loaded = Shape { mapped: true, ..shape("Persons", &["id", "shard"], &[]) };
    assert_eq!(rig.route(&loaded), "Persons(id,shard) put id|shard");
}

#[test]
fn text_that_a_session_file_declares_is_not_read_as_hex() {
    let typed = |name: &str, kind: &str| json!({"Name": name, "Type": {"Name": kind}});
    let columns = json!({"c1": typed("id", "varchar"), "c2": typed("body", "text"), "c3": typed("raw", "blob")});
    let tables = json!({"t1": {"Name": "t", "ColDefs": columns}});
    let session = json!({"SrcSchema": tables, "SpSchema": tables}).to_string();
    let names = ["id", "body", "raw"];
    for (rules, written) in [("[]", "0x6162|0x6162|0xab"), ("['hex']", "0xab|0xab|0xab")] {
        let settings = format!("session_file = 's.json'\nrules = {rules}");
        let target = table("t", 1, &names.map(|name| (name, Type::Bytes(None))));
        let mut rig = rig(&settings, &[("s.json", &session)], vec![target]);
        let put =
            rig.run(&shape("t", &names, &["id"]), change(Op::Insert, &[Value::Text("ab"); 3]));
        assert_eq!(put, format!("t(id,body,raw) put {written}"));
    }
}

#[test]
fn a_synthetic_key_is_the_same_on_every_read() {
    let tables = vec![texts("notes", &["synth_id", "body"])];
    let mut rig = rig("session_file = 's.json'", &[("s.json", &session())], tables);
    let plain = shape("notes", &["body"], &[]);
    let note = |op, record| Change { record, ..change(op, &[Value::Text("hi")]) };
    let with_uuid = Shape { details: vec!["uuid".into()], ..plain.clone() };
    let told = Change { details: Row::of([Value::Text("u-1")]), ..note(Op::Insert, 1) };
    assert_eq!(rig.run(&with_uuid, told), "notes(synth_id,body) put u-1|hi");
    let [first, again, second] = [1, 1, 2].map(|record| rig.run(&plain, note(Op::Insert, record)));
    assert!(first == again && first != second && first.ends_with("|hi"), "{first} {second}");
    assert_eq!(rig.run(&plain, note(Op::Update, 1)), "missing_key");
    assert_eq!(rig.run(&plain, note(Op::Delete, 1)), "missing_key");
}

#[test]
fn backfill_rows_that_share_a_uuid_get_synthetic_keys_of_their_own() {
    let tables = vec![texts("notes", &["synth_id", "body"])];
    let mut rig = rig("tables.notes.synthetic_key = 'synth_id'", &[], tables);
    let shape = Shape { details: vec!["uuid".into()], ..shape("notes", &["body"], &[]) };
    let [first, again, twin, of_another_file] =
        [(1, "a"), (1, "a"), (2, "a"), (1, "b")].map(|(record, body)| {
            let version = Version::at(Position::Postgres { seconds: 1, lsn: 0 });
            let change = Change::new(Op::Insert, version, Row::of([Value::Text(body)]), record);
            let put = rig.run(&shape, Change { details: Row::of([Value::Text("u")]), ..change });
            put.split_once('|').unwrap().0.to_owned()
        });
    assert_eq!(first, again);
    assert!(first != twin && first != of_another_file && twin != of_another_file);
}

#[test]
fn both_forms_of_overrides_rename() {
    let file = r#"{"renamedTables": {"a": "b"}, "renamedColumns": {"a": {"x": "y"}}}"#;
    for settings in [
        "overrides_file = 'o.json'",
        "table_overrides = '[{a, b},{c,d}]'\ncolumn_overrides = '[ {a.x, a.y} ]'",
    ] {
        let mut rig = rig(settings, &[("o.json", file)], vec![texts("b", &["id", "y"])]);
        assert_eq!(rig.route(&shape("a", &["id", "x"], &["id"])), "b(id,y) put id|x");
    }
}

#[test]
fn shards_are_found_by_stream_and_database() {
    let hocon = r#"
        # Two servers.
        shardConfigs = [
          { streamId = shop, dbName: db1, logicalShardId = "L 1", password = ${?SECRET} } // first
          {
            streamId = "projects/1/locations/x/streams/other"
            dbName = db1
            logicalShardId = 2
            properties { url = """jdbc://a"b""" }
          },
        ]
        shardConfigs += { dbName = db2, logicalShardId = any stream }"#;
    let sharded = table("t", 2, &["shard", "id"].map(|name| (name, Type::String(None))));
    let settings = "shard_column = 'shard'\nshards_file = 's.conf'\nshards = { db1 = 'last' }";
    let mut rig = rig(settings, &[("s.conf", hocon)], vec![sharded.clone()]);
    for (stream, database, expected) in [
        ("a/shop", "db1", "L 1"),
        ("other", "db1", "2"),
        ("shop", "db2", "any stream"),
        ("x", "db1", "last"),
    ] {
        let shape = Shape { stream: stream.into(), ..in_schema(database, "t") };
        assert_eq!(rig.route(&shape), format!("t(shard,id) put {expected}|id"));
    }
    let live = Shape { shard: Some("east".into()), ..in_schema("db1", "t") };
    assert_eq!(rig.route(&live), "t(shard,id) put east|id");
    let mut unlisted = Rig::new("shard_column = 'shard'", vec![sharded]);
    assert_eq!(unlisted.route(&in_schema("db7", "t")), "t(shard,id) put db7|id");
}

#[test]
fn every_mistake_is_reported_at_once() {
    let settings = "session_file = 's.json'\nshards_file = 's.conf'\ndrop_tables = ['[a']\n\
        column_overrides = '[{a.x, b.y}]'\nrules = ['hex', 'utf8']\ntables.t.filter = 'a >'";
    let files = [("s.json", "{}"), ("s.conf", "shardConfigs = [\n{ dbName }]")];
    let problems = load(settings, &files).unwrap_err().problems;
    let keys: Vec<_> = problems.iter().map(|problem| problem.key.as_str()).collect();
    assert_eq!(
        keys,
        [
            "session_file",
            "column_overrides",
            "shards_file",
            "rules",
            "tables.t.filter",
            "drop_tables"
        ]
    );
    assert_eq!(problems[2].cause, "s.conf: line 2: expected `:` or `=` after a key");
}

#[test]
fn a_damaged_shard_file_is_refused_or_read_but_never_hangs() {
    let whole =
        r#"{ shardConfigs: [{ dbName = "é", a = """x""", logicalShardId = L${x}, b += [1] }] }"#;
    for (cut, _) in whole.char_indices() {
        assert!(load("shards_file = 's'", &[("s", &whole[..cut])]).is_err());
    }
    assert!(load("shards_file = 's'", &[("s", &"[".repeat(100_000))]).is_err());
}

#[test]
fn the_fingerprint_covers_the_files() {
    let of = |file| load("overrides_file = 'o'", &[("o", file)]).unwrap().fingerprint();
    assert_eq!(of("{}"), of("{}"));
    assert_ne!(of("{}"), of(r#"{"renamedTables": {"a": "b"}}"#));
}
