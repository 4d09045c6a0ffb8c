//! Spanner's rules, which the embedded target must share with the emulator.

use spanferry::internal::db::embedded;
use spanferry::internal::db::target::RefusalCode::{
    AlreadyExists, FailedPrecondition, NotFound, OutOfRange,
};
use spanferry::internal::db::target::{Lookup, Scan, TargetError};
use spanferry::internal::model::{
    Date, Interleave, KeyPart, Mutation, OnDelete, Row, Timestamp, Type, Value,
};

use super::{Database, row};
use crate::support::{Spanner, block_on, show};

type Open = fn(&str) -> Database;

macro_rules! on_both {
    ($($rule:ident),* $(,)?) => {
        mod on_embedded {
            $(#[test] fn $rule() { super::$rule(super::open_embedded) })*
        }
        mod on_emulator {
            $(#[test] #[ignore = "needs the Spanner emulator"] fn $rule() { super::$rule(super::open_emulator) })*
        }
    };
}

// After the macro, which it uses.
mod expressions;

on_both!(
    every_type_comes_back,
    values_must_fit,
    unique_values_are_checked_at_commit,
    interleaving_is_checked_in_order,
    foreign_keys_are_checked_at_commit,
    foreign_keys_cascade,
    defaults_generated_columns_and_checks,
    expressions_agree,
    lookups_by_key_prefix_and_other_columns,
    scans_go_in_key_order,
    large_values_and_many_keys,
    a_transaction_reads_then_commits,
    the_schema_is_described,
    ddl_changes_tables_that_have_rows,
    a_renamed_table_keeps_its_rows_and_rules,
    each_statement_of_a_batch_meets_the_rows,
    wrong_ddl_is_refused,
);

fn open_embedded(ddl: &str) -> Database {
    Database::new(embedded::in_memory(ddl).unwrap())
}

fn open_emulator(ddl: &str) -> Database {
    // The database must outlive this function.
    Database::new(std::mem::ManuallyDrop::new(Spanner::create(ddl)).target())
}

const NO_ROWS: [&str; 0] = [];

fn every_type_comes_back(open: Open) {
    let db = open(
        "CREATE TABLE t (id INT64 NOT NULL, b BOOL, f FLOAT32, d FLOAT64, n NUMERIC, s STRING(MAX),
            y BYTES(MAX), day DATE, ts TIMESTAMP, j JSON, ints ARRAY<INT64>, floats ARRAY<FLOAT64>,
            blobs ARRAY<BYTES(9)>) PRIMARY KEY (id)",
    );
    let ints = Row::of([Value::Int(i64::MIN), Value::Null]);
    let floats = Row::of([f64::NAN, f64::NEG_INFINITY, 2.0, 1e300].map(Value::Float));
    let blobs = Row::of([Value::Bytes(b""), Value::Bytes(&[0, 255])]);
    let full = Row::of([
        Value::Int(1),
        Value::Bool(true),
        Value::Float32(0.1),
        Value::Float(f64::INFINITY),
        Value::Decimal("-99999999999999999999999999999.999999999"),
        Value::Text("東京 '\"\\\0"),
        Value::Bytes(&[0xFB; 200]),
        Value::Date(Date::parse("0001-01-01").unwrap()),
        Value::Timestamp(Timestamp::parse("9999-12-31T23:59:59.999999999Z").unwrap()),
        Value::Json(r#"{"a":[1,null,"é"]}"#),
        Value::Array(ints.view()),
        Value::Array(floats.view()),
        Value::Array(blobs.view()),
    ]);
    let empty = Row::of([Value::Int(2)].into_iter().chain([Value::Null; 12]));
    let table = db.table("t");
    let columns: Vec<String> = table.columns.iter().map(|column| column.name.clone()).collect();
    let rows = vec![full.view(), empty.view()];
    db.commit_mutations(&[Mutation::Upsert { table, columns: &columns, rows }]).unwrap();
    let all: Vec<usize> = (0..columns.len()).collect();
    let scan = Scan { table, columns: &all, after: None, limit: 9 };
    assert_eq!(block_on(db.target.scan(scan)).unwrap(), [full, empty]);
    let count = block_on(db.target.query(
        "SELECT COUNT(*), MAX(`s`) FROM `t` WHERE id = 2",
        &[Type::Int64, Type::String(None)],
    ));
    assert_eq!(show(&count.unwrap()), ["1|NULL"]);
}

fn values_must_fit(open: Open) {
    let db = open(
        "CREATE TABLE t (id INT64, must STRING(3) NOT NULL, n NUMERIC, j JSON) PRIMARY KEY (id)",
    );
    db.commit(&["t(id must) NULL|東京都", r#"t(ID must J) 1|a|{"b": 1.10, "a": 1, "a": 2}"#])
        .unwrap();
    for (step, code) in [
        ("t(id must) 2|four", FailedPrecondition),
        ("t(id must) 2|NULL", FailedPrecondition),
        ("t(id n) 1|5", FailedPrecondition),
        ("t(id must n) 2|a|0.0000000001", FailedPrecondition),
        ("t(id must n) 2|a|100000000000000000000000000000", FailedPrecondition),
        ("t(id must j) 2|a|{", FailedPrecondition),
        ("t(id must gone) 2|a|1", NotFound),
    ] {
        assert_eq!(db.commit(&["t(id must) 7|ok", step]), Err(code), "{step}");
    }
    db.commit(&["-t 404"]).unwrap();
    assert_eq!(db.rows("t"), ["NULL|東京都|NULL|NULL", r#"1|a|NULL|{"a":1,"b":1.1}"#]);
}

fn unique_values_are_checked_at_commit(open: Open) {
    let db = open(
        "CREATE TABLE t (id INT64, strict STRING(9), lax STRING(9)) PRIMARY KEY (id);
         CREATE UNIQUE INDEX by_strict ON t (strict);
         CREATE UNIQUE NULL_FILTERED INDEX by_lax ON t (lax)",
    );
    db.commit(&["t(id strict) 1|a", "t(id strict) 2|b", "t(id strict) 3|NULL"]).unwrap();
    assert_eq!(db.commit(&["t(id strict) 1|b"]), Err(AlreadyExists));
    assert_eq!(db.commit(&["t(id strict) 4|NULL"]), Err(AlreadyExists));
    db.commit(&["t(id strict) 1|b", "t(id strict) 2|a"]).unwrap();
    assert_eq!(db.rows("t"), ["1|b|NULL", "2|a|NULL", "3|NULL|NULL"]);
}

fn interleaving_is_checked_in_order(open: Open) {
    let db = open(
        "CREATE TABLE p (p STRING(9)) PRIMARY KEY (p);
         CREATE TABLE falls (p STRING(9), c INT64) PRIMARY KEY (p, c), INTERLEAVE IN PARENT p ON DELETE CASCADE;
         CREATE TABLE holds (p STRING(9), c INT64) PRIMARY KEY (p, c), INTERLEAVE IN PARENT p",
    );
    assert_eq!(db.commit(&["falls(p c) a|1", "p(p) a"]), Err(NotFound));
    db.commit(&["p(p) a", "falls(p c) a|1", "p(p) ab", "falls(p c) ab|1", "holds(p c) ab|1"])
        .unwrap();
    assert_eq!(db.commit(&["falls(p c) A|1"]), Err(NotFound));
    db.commit(&["-p a", "p(p) a"]).unwrap();
    assert_eq!(db.rows("falls"), ["ab|1"]);
    assert_eq!(db.commit(&["-p ab", "-holds ab|1"]), Err(FailedPrecondition));
    db.commit(&["-holds ab|1", "-p ab"]).unwrap();
    assert_eq!((db.rows("p"), db.rows("falls")), (vec!["a".to_owned()], vec![]));
}

fn foreign_keys_are_checked_at_commit(open: Open) {
    let db = open(
        "CREATE TABLE p (id INT64, code STRING(9)) PRIMARY KEY (id);
         CREATE TABLE c (id INT64, p INT64, code STRING(9), FOREIGN KEY (p) REFERENCES p (id),
            FOREIGN KEY (code) REFERENCES p (code)) PRIMARY KEY (id)",
    );
    assert_eq!(db.commit(&["c(id p) 1|1"]), Err(FailedPrecondition));
    db.commit(&["c(id p code) 1|1|x", "p(id code) 1|x", "c(id p) 2|NULL"]).unwrap();
    assert_eq!(db.commit(&["-p 1"]), Err(FailedPrecondition));
    assert_eq!(db.commit(&["p(id code) 1|y"]), Err(FailedPrecondition));
    assert_eq!(db.commit(&["p(id code) 2|x"]), Err(AlreadyExists));
    db.commit(&["-p 1", "-c 1"]).unwrap();
    assert_eq!(db.rows("c"), ["2|NULL|NULL"]);
}

fn foreign_keys_cascade(open: Open) {
    let db = open(
        "CREATE TABLE t (id INT64, up INT64, FOREIGN KEY (up) REFERENCES t (id) ON DELETE CASCADE)
            PRIMARY KEY (id)",
    );
    db.commit(&["t(id up) 1|NULL", "t(id up) 2|1", "t(id up) 3|2", "t(id up) 4|NULL"]).unwrap();
    assert_eq!(db.commit(&["t(id up) 5|NULL", "-t 5"]), Err(FailedPrecondition));
    // A row that only the cascade removed can be written back.
    db.commit(&["-t 2", "t(id up) 3|1"]).unwrap();
    assert_eq!(db.rows("t"), ["1|NULL", "3|1", "4|NULL"]);
    db.commit(&["-t 1"]).unwrap();
    assert_eq!(db.rows("t"), ["4|NULL"]);
}

fn defaults_generated_columns_and_checks(open: Open) {
    let db = open(
        "CREATE TABLE t (id INT64 NOT NULL, shard INT64 AS (MOD(id, 3)) STORED,
            size NUMERIC NOT NULL DEFAULT (NUMERIC '1.5'), twice NUMERIC AS (size * 2) STORED,
            CONSTRAINT small CHECK (size < 10)) PRIMARY KEY (shard, id);
         CREATE TABLE counted (id INT64, serial INT64 NOT NULL GENERATED BY DEFAULT AS IDENTITY
            (BIT_REVERSED_POSITIVE)) PRIMARY KEY (id);
         CREATE UNIQUE INDEX by_serial ON counted (serial)",
    );
    db.commit(&["t(shard id) 1|4", "t(shard id size) 2|5|9.25", "counted(id) 1", "counted(id) 2"])
        .unwrap();
    assert_eq!(db.commit(&["t(shard id size) 1|4|10"]), Err(OutOfRange));
    assert_eq!(db.commit(&["t(shard id twice) 1|4|1"]), Err(FailedPrecondition));
    assert_eq!(db.rows("t"), ["4|1|1.5|3", "5|2|9.25|18.5"]);
    db.commit(&["t(shard id size) 1|4|2", "-t 2|5"]).unwrap();
    assert_eq!(db.rows("t"), ["4|1|2|4"]);
}

fn expressions_agree(open: Open) {
    let cases = [
        ("INT64", "1 + 2 * -n - DIV(n, 2)", "-16"),
        ("FLOAT64", "n / 2", "3.5"),
        ("NUMERIC", "NUMERIC '2' / 3 * n", "4.666666669"),
        ("BOOL", "n BETWEEN 1 AND 7 AND NOT s IN ('x', \"y\")", "true"),
        ("BOOL", "n IN (1, none) OR none IS NOT NULL", "NULL"),
        ("BOOL", "s LIKE 'Z_ë%' AND s NOT LIKE '%\\\\_%'", "true"),
        ("STRING(MAX)", "UPPER(SUBSTR(s, 2, 2)) || '\\t' || CAST(n AS STRING)", "OË\t7"),
        ("STRING(MAX)", "ARRAY_TO_STRING([s, CAST(none AS STRING), TRIM(' b ')], '-')", "Zoë K-b"),
        ("STRING(MAX)", "CASE n WHEN 1 THEN 'one' WHEN 7 THEN 'seven' ELSE s END", "seven"),
        ("INT64", "COALESCE(NULLIF(n, 7), SAFE_CAST(s AS INT64), BYTE_LENGTH(s))", "6"),
        ("INT64", "IF(STARTS_WITH(s, 'Z'), GREATEST(LENGTH(s), ABS(-2)), 0)", "5"),
        ("STRING(MAX)", "JSON_VALUE(j, '$.a[1].b')", "deep"),
        ("TIMESTAMP", "IF(n > 0, TIMESTAMP '2024-07-01 00:00:00', NULL)", "2024-07-01T07:00:00Z"),
    ];
    let columns = cases
        .iter()
        .zip(0..)
        .map(|((kind, sql, _), at)| format!(", c{at} {kind} AS ({sql}) STORED"));
    let columns: String = columns.collect();
    let db = open(&format!(
        "CREATE TABLE t (id INT64, n INT64, none INT64, s STRING(9), j JSON{columns}) PRIMARY KEY (id)"
    ));
    db.commit(&[r#"t(id n s j) 1|7|Zoë K|{"a":[0,{"b":"deep"}]}"#]).unwrap();
    let row = db.rows("t").remove(0);
    assert_eq!(row.split('|').skip(5).collect::<Vec<_>>(), cases.map(|(_, _, value)| value));
}

pub fn check_lookups(db: &Database, table: &str) {
    let rows = ["1|1|x|1.5", "1|2|y|2", "2|1|x|2", "3|1|NULL|NULL"];
    let steps = rows.map(|row| format!("{table}(a b s n) {row}"));
    db.commit(&steps.each_ref().map(String::as_str)).unwrap();
    let find = |by, values, limit| db.find(table, by, values, limit);
    assert_eq!(find("a b", &["1|2", "9|9", "2|1"], None), ["1|2", "2|1"]);
    assert_eq!(find("a", &["1", "3"], None), ["1|1", "1|2", "3|1"]);
    assert_eq!(find("s", &["x", "' OR 1=1 --"], None), ["1|1", "2|1"]);
    assert_eq!(find("s", &["NULL"], None), ["3|1"]);
    assert_eq!(find("s n", &["x|1.5", "y|2", "NULL|NULL"], None), ["1|1", "1|2", "3|1"]);
    assert_eq!(find("b a", &["2|1"], None), ["1|2"]);
    assert_eq!(find("s", &[], None), NO_ROWS);
    let many: Vec<String> = (0..250).rev().map(|b| format!("y|{b}")).collect();
    let many: Vec<&str> = many.iter().map(String::as_str).collect();
    assert_eq!(db.find(table, "s b", &many, None), ["1|2"]);
    for (by, values) in [("a", &["1", "2"]), ("s", &["x", "y"]), ("s b", &["x|1", "y|2"])] {
        assert_eq!([0, 2, 9].map(|limit| find(by, values, Some(limit)).len()), [0, 2, 3], "{by}");
    }
}

fn lookups_by_key_prefix_and_other_columns(open: Open) {
    let db = open(
        "CREATE SCHEMA sales;
         CREATE TABLE sales.t (a INT64, b INT64, s STRING(MAX), n NUMERIC) PRIMARY KEY (a DESC, b)",
    );
    check_lookups(&db, "sales.t");
}

fn scans_go_in_key_order(open: Open) {
    let db = open("CREATE TABLE t (s STRING(9), n NUMERIC, f FLOAT64) PRIMARY KEY (s DESC, n, f)");
    let sorted = [
        "é|1|1", "ab|1|1", "a|NULL|1", "a|-10|1", "a|2|-inf", "a|2|-1.5", "a|2|0", "a|10|1",
        "NULL|1|1",
    ];
    let steps: Vec<String> = sorted.iter().rev().map(|key| format!("t(s n f) {key}")).collect();
    db.commit(&steps.iter().map(String::as_str).collect::<Vec<_>>()).unwrap();
    assert_eq!(db.rows("t"), sorted);
    for (at, key) in sorted.iter().enumerate() {
        let after = row(db.table("t"), &[0, 1, 2], key);
        let scan =
            Scan { table: db.table("t"), columns: &[0, 1, 2], after: Some(after.view()), limit: 2 };
        let page = block_on(db.target.scan(scan));
        assert_eq!(show(&page.unwrap()), sorted[at + 1..sorted.len().min(at + 3)]);
    }
}

fn large_values_and_many_keys(open: Open) {
    let db = open(
        "CREATE TABLE t (id STRING(MAX), s STRING(MAX), list ARRAY<STRING(MAX)>) PRIMARY KEY (id)",
    );
    let (table, long) = (db.table("t"), "é東".repeat(300_000));
    let list = Row::of([Value::Text(&long), Value::Null, Value::Text(""), Value::Text(&long)]);
    let keys: Vec<Row> =
        (0..400).map(|id| Row::of([Value::Text(&format!("{id:04000}"))])).collect();
    let row = Row::of([keys[399].view().get(0), Value::Text(&long), Value::Array(list.view())]);
    let columns = &["id", "s", "list"].map(str::to_owned);
    db.commit_mutations(&[Mutation::Upsert { table, columns, rows: vec![row.view()] }]).unwrap();
    let values = &keys.iter().map(Row::view).collect::<Vec<_>>();
    let lookup = Lookup { table, by: &[0], values, columns: &[0, 1, 2], limit: None };
    assert!(block_on(db.target.read(lookup)).unwrap() == [row]);
    assert!(db.commit(&[&format!("t(id) {}", "k".repeat(9_000))]).is_err());

    // A length takes a second byte on the wire from 128 on, and a third from 16,384.
    for size in (122..130).chain(16_378..16_386) {
        let (key, text) = (Row::of([Value::Text("sized")]), "s".repeat(size));
        db.commit(&[&format!("t(id s) sized|{text}")]).unwrap();
        let lookup = Lookup { table, by: &[0], values: &[key.view()], columns: &[1], limit: None };
        assert!(block_on(db.target.read(lookup)).unwrap() == [Row::of([Value::Text(&text)])]);
    }
}

fn a_transaction_reads_then_commits(open: Open) {
    let db = open("CREATE TABLE t (id INT64, n INT64) PRIMARY KEY (id)");
    db.commit(&["t(id n) 1|0"]).unwrap();
    let (table, key) = (db.table("t"), Row::of([Value::Int(1)]));
    let lookup = Lookup { table, by: &[0], values: &[key.view()], columns: &[1], limit: None };
    let increment = || async {
        let mut transaction = db.target.begin();
        let Value::Int(n) = transaction.read(lookup).await?[0].view().get(0) else { panic!() };
        tokio::task::yield_now().await;
        let (columns, row) = (&["id", "n"].map(str::to_owned), Row::of([1, n + 1].map(Value::Int)));
        transaction.commit(&[Mutation::Upsert { table, columns, rows: vec![row.view()] }]).await
    };
    let writer = || async {
        while let Err(error) = increment().await {
            assert!(matches!(error, TargetError::Aborted { .. }), "{error:?}");
        }
    };
    block_on(futures::future::join_all((0..6).map(|_| writer())));
    assert_eq!(db.rows("t"), ["1|6"]);
}

fn the_schema_is_described(open: Open) {
    let db = open(
        "CREATE SCHEMA s;
         CREATE TABLE s.p (a INT64 NOT NULL, b STRING(8) DEFAULT ('x'), tags ARRAY<BYTES(MAX)>,
            g INT64 AS (a + 1) STORED) PRIMARY KEY (b DESC, a);
         CREATE TABLE s.inner_rows (b STRING(8), a INT64 NOT NULL) PRIMARY KEY (b DESC, a),
            INTERLEAVE IN PARENT s.p ON DELETE CASCADE;
         CREATE TABLE c (id INT64, x INT64, y STRING(8), CONSTRAINT positive CHECK (x > 0),
            CONSTRAINT up FOREIGN KEY (y, x) REFERENCES s.p (b, a) ON DELETE CASCADE) PRIMARY KEY (id);
         CREATE UNIQUE NULL_FILTERED INDEX by_y ON c (y DESC) STORING (x);
         CREATE VIEW v SQL SECURITY INVOKER AS SELECT c.id FROM c",
    );
    assert_eq!(db.schema.tables().len(), 3);
    let (parent, child) = (db.table("S.P"), db.table("c"));
    let columns = parent.columns.iter();
    let columns = columns
        .map(|c| (&*c.name, c.kind.clone(), c.nullable, c.has_default(), c.generated.is_some()));
    let expected = [
        ("a", Type::Int64, false, false, false),
        ("b", Type::String(Some(8)), true, true, false),
        ("tags", Type::Array(Box::new(Type::Bytes(None))), true, false, false),
        ("g", Type::Int64, true, false, true),
    ];
    assert_eq!(columns.collect::<Vec<_>>(), expected);
    assert_eq!(
        parent.key,
        [KeyPart { column: 1, descending: true }, KeyPart { column: 0, descending: false }]
    );
    let inside = Interleave { parent: "s.p".into(), on_delete: Some(OnDelete::Cascade) };
    assert_eq!(db.table("s.inner_rows").interleave, Some(inside));
    let [key] = &child.foreign_keys[..] else { panic!("{child:?}") };
    let described =
        (&*key.name, &key.columns[..], &*key.parent, &key.parent_columns[..], key.on_delete);
    assert_eq!(described, ("up", &[2, 1][..], "s.p", &[1, 0][..], OnDelete::Cascade));
    let mut indexes: Vec<_> = child
        .indexes
        .iter()
        .map(|i| (&i.columns[..], &i.storing[..], i.unique, i.null_filtered))
        .collect();
    indexes.sort();
    assert_eq!(indexes, [(&[2][..], &[1][..], true, true), (&[2, 1], &[], false, true)]);
    let checks: Vec<_> =
        child.checks.iter().map(|check| (&*check.name, &*check.expression)).collect();
    assert_eq!(checks, [("positive", "x > 0")]);
    assert_eq!(parent.columns[1].default.as_deref(), Some("'x'"));
    let mut orders: Vec<_> =
        child.indexes.iter().map(|index| (index.is_managed, index.descending.clone())).collect();
    orders.sort();
    assert_eq!(orders, [(false, vec![true]), (true, vec![false, false])]);
    let views: Vec<_> = db.schema.views.iter().map(|view| (&*view.name, &*view.query)).collect();
    assert_eq!(views, [("v", "SELECT c.id FROM c")]);
}

fn ddl_changes_tables_that_have_rows(open: Open) {
    let mut db = open("CREATE TABLE t (old INT64, id INT64, s STRING(3)) PRIMARY KEY (id)");
    db.commit(&["t(id s) 1|abc", "t(id s) 2|abc"]).unwrap();
    for unfit in [
        "CREATE UNIQUE INDEX by_s ON t (s)",
        "ALTER TABLE t ALTER COLUMN s STRING(2)",
        "ALTER TABLE t ADD CONSTRAINT big CHECK (id > 1)",
    ] {
        let refusal = db.alter(unfit).unwrap_err();
        assert!(
            matches!(refusal, TargetError::Settings(_) | TargetError::Invalidated { .. }),
            "{unfit}"
        );
    }
    db.alter("ALTER TABLE t DROP COLUMN old").unwrap();
    db.alter("ALTER TABLE t ADD COLUMN n INT64 NOT NULL DEFAULT (5)").unwrap();
    db.alter("ALTER TABLE t ALTER COLUMN s STRING(MAX)").unwrap();
    db.commit(&["t(id s n) 2|longer|6"]).unwrap();
    assert_eq!(db.rows("t"), ["1|abc|5", "2|longer|6"]);
    let stale = db.table("t").clone();
    db.alter("DROP TABLE t").unwrap();
    let key = Row::of([Value::Int(1)]);
    assert_eq!(
        db.commit_mutations(&[Mutation::Delete { table: &stale, keys: vec![key.view()] }]),
        Err(NotFound)
    );
}

fn a_renamed_table_keeps_its_rows_and_rules(open: Open) {
    let mut db = open(
        "CREATE TABLE p (id INT64, s STRING(9)) PRIMARY KEY (id);
         CREATE UNIQUE INDEX by_s ON p (s);
         CREATE TABLE inside (id INT64, n INT64) PRIMARY KEY (id, n),
            INTERLEAVE IN PARENT p ON DELETE CASCADE",
    );
    db.commit(&["p(id s) 1|a", "inside(id n) 1|1"]).unwrap();
    db.alter("ALTER TABLE p RENAME TO q").unwrap();
    assert!(db.schema.table("p").is_none());
    assert_eq!(db.rows("q"), ["1|a"]);
    assert_eq!(db.commit(&["q(id s) 2|a"]), Err(AlreadyExists));
    db.commit(&["-q 1"]).unwrap();
    assert_eq!(db.rows("inside"), NO_ROWS);
}

fn each_statement_of_a_batch_meets_the_rows(open: Open) {
    let other = "CREATE TABLE u (id INT64) PRIMARY KEY (id)";
    let db = open(&format!("CREATE TABLE t (id INT64, s STRING(9)) PRIMARY KEY (id); {other}"));
    db.commit(&["t(id s) 1|a", "u(id) 1"]).unwrap();
    let batch = [
        "ALTER TABLE t DROP COLUMN s",
        "ALTER TABLE t ADD COLUMN s STRING(9)",
        "ALTER TABLE t ALTER COLUMN s SET DEFAULT ('b')",
        "ALTER TABLE t ADD COLUMN n INT64 NOT NULL DEFAULT (5)",
        "ALTER TABLE t ALTER COLUMN n DROP DEFAULT",
        "ALTER TABLE t ADD COLUMN g INT64 AS (n + id) STORED",
        "DROP TABLE u",
        other,
    ];
    block_on(db.target.alter(&batch.map(str::to_owned))).unwrap();
    let db = Database::new(db.target);
    assert_eq!([db.rows("t"), db.rows("u")].concat(), ["1|NULL|5|6"]);
}

fn wrong_ddl_is_refused(open: Open) {
    let mut db =
        open("CREATE TABLE p (id INT64, j JSON) PRIMARY KEY (id); CREATE INDEX taken ON p (id)");
    for wrong in [
        "CREATE TABLE P (id INT64) PRIMARY KEY (id)",
        "DROP TABLE missing",
        "CREATE TABLE t (order INT64) PRIMARY KEY (order)",
        "CREATE TABLE t (id STRING) PRIMARY KEY (id)",
        "CREATE TABLE t (id INT64, ID INT64) PRIMARY KEY (id)",
        "CREATE TABLE t (id INT64) PRIMARY KEY (other)",
        "CREATE TABLE t (other INT64) PRIMARY KEY (other), INTERLEAVE IN PARENT p",
        "CREATE TABLE t (id STRING(1), FOREIGN KEY (id) REFERENCES p (id)) PRIMARY KEY (id)",
        "CREATE TABLE t (id INT64, FOREIGN KEY (id) REFERENCES p (id) ON DELETE SET NULL) PRIMARY KEY (id)",
        "CREATE TABLE t (id INT64, a INT64 AS (b) STORED, b INT64 AS (a) STORED) PRIMARY KEY (id)",
        "CREATE TABLE nowhere.t (id INT64) PRIMARY KEY (id)",
        "CREATE INDEX taken ON p (id)",
        "CREATE INDEX by_j ON p (j)",
        "ALTER TABLE p DROP COLUMN id",
        "ALTER TABLE p ADD COLUMN must INT64 NOT NULL",
        "DROP TABLE p",
    ] {
        let error = db.alter(wrong).expect_err(wrong);
        assert!(matches!(error, TargetError::Settings(_)), "{wrong}: {error}");
    }
}
