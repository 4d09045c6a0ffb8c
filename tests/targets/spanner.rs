//! What only the Spanner target does, on the emulator.

use spanferry::internal::db::spanner::{self, Emulator, Settings};
use spanferry::internal::db::target::{Lookup, RefusalCode, TargetError};
use spanferry::internal::model::{Dialect, Mutation, OnDelete, Row, Type, Value};

use super::{Database, rules};
use crate::support::{Spanner, block_on, free_port};

const TABLE: &str = "CREATE TABLE t (id INT64, n INT64) PRIMARY KEY (id)";

fn open(settings: &Settings) -> Database {
    Database::new(block_on(spanner::open(settings, "test")).unwrap())
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn the_postgresql_dialect_is_described_and_queried() {
    let server = Spanner::create_postgresql(
        r#"CREATE SCHEMA sales;
           CREATE TABLE sales."Items" (a bigint, b bigint, s varchar(20) DEFAULT 'x', n numeric, PRIMARY KEY (a, b));
           CREATE TABLE p (id bigint PRIMARY KEY, j jsonb, tags text[], at timestamptz NOT NULL, f real, y bytea);
           CREATE TABLE c (id bigint PRIMARY KEY, p bigint, twice bigint GENERATED ALWAYS AS (p * 2) STORED,
               CONSTRAINT up FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE, CONSTRAINT positive CHECK (p > 0))
               INTERLEAVE IN PARENT p ON DELETE CASCADE;
           CREATE UNIQUE INDEX by_twice ON c (twice) WHERE twice IS NOT NULL"#,
    );
    let db = Database::new(server.target());
    assert_eq!(db.schema.dialect, Dialect::PostgreSql);
    let kinds: Vec<Type> = db.table("p").columns.iter().map(|column| column.kind.clone()).collect();
    let tags = Type::Array(Box::new(Type::String(None)));
    assert_eq!(
        kinds,
        [Type::Int64, Type::Json, tags, Type::Timestamp, Type::Float32, Type::Bytes(None)]
    );
    let child = db.table("c");
    assert_eq!(
        child.interleave.as_ref().map(|inside| (&*inside.parent, inside.on_delete)),
        Some(("p", Some(OnDelete::Cascade)))
    );
    assert_eq!(
        child.foreign_keys.iter().map(|key| (&*key.parent, &key.columns[..])).collect::<Vec<_>>(),
        [("p", &[1][..])]
    );
    assert_eq!(child.checks.iter().map(|check| &check.name).collect::<Vec<_>>(), ["positive"]);
    assert_eq!(child.foreign_keys[0].on_delete, OnDelete::Cascade);
    assert!(child.columns[2].generated.is_some());
    assert!(
        child
            .indexes
            .iter()
            .any(|index| index.name == "by_twice" && index.unique && index.null_filtered)
    );
    rules::check_lookups(&db, "sales.Items");
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_missing_database_stops_the_job() {
    let server = Spanner::create("");
    let settings = Settings { database: format!("{}-missing", server.path), ..server.settings() };
    let target = block_on(spanner::open(&settings, "test")).unwrap();
    for error in [
        block_on(target.schema()).unwrap_err(),
        block_on(target.alter(&[TABLE.into()])).unwrap_err(),
    ] {
        assert!(
            matches!(&error, TargetError::Failed(why) if why.contains("has no database")),
            "{error:?}"
        );
    }
}

#[test]
fn an_unreachable_server_is_an_outage() {
    let closed = format!("127.0.0.1:{}", free_port());
    let emulator = Some(Emulator { grpc: closed.clone(), rest: closed });
    let settings = crate::support::spanner_settings("projects/p/instances/i/databases/d", emulator);
    let target = block_on(spanner::open(&settings, "test")).unwrap();
    assert_eq!(target.most_transactions(), 1);
    for error in [
        block_on(target.schema()).unwrap_err(),
        block_on(target.alter(&[TABLE.into()])).unwrap_err(),
    ] {
        assert!(
            matches!(&error, TargetError::Unavailable { message, .. } if message.contains("refused")),
            "{error:?}"
        );
    }
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn ddl_outlasts_an_abandoned_transaction() {
    let spanner = Spanner::create(TABLE);
    let mut db = Database::new(spanner.target());
    let (key, mut abandoned) = (Row::of([Value::Int(1)]), db.target.begin());
    let lookup = Lookup {
        table: db.table("t"),
        by: &[0],
        values: &[key.view()],
        columns: &[1],
        limit: None,
    };
    block_on(abandoned.read(lookup)).unwrap();
    db.alter("ALTER TABLE t ADD COLUMN s STRING(1)").unwrap();
    assert!(matches!(block_on(abandoned.commit(&[])), Err(TargetError::Aborted { .. })));
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn shadow_tables_can_live_in_another_database() {
    let (data, shadow) = (Spanner::create("CREATE SCHEMA s"), Spanner::create(""));
    let mut db = open(&Settings { shadow_database: Some(shadow.path.clone()), ..data.settings() });
    db.alter("CREATE TABLE s.t (id INT64, n INT64 NOT NULL) PRIMARY KEY (id)").unwrap();
    db.alter("CREATE TABLE IF NOT EXISTS `s`.`shadow_t` (id INT64, n INT64) PRIMARY KEY (id)")
        .unwrap();
    let (table, shadows) = (db.table("s.t"), db.table("s.shadow_t"));
    let (key, columns) = (Row::of([Value::Int(1)]), &["id", "n"].map(str::to_owned));
    let guard =
        Lookup { table: shadows, by: &[0], values: &[key.view()], columns: &[1], limit: None };
    let guarded = || {
        let mut transaction = db.target.begin();
        block_on(transaction.read(guard)).unwrap();
        transaction
    };
    let [first, stale, null] =
        [Value::Int(5), Value::Int(6), Value::Null].map(|n| Row::of([Value::Int(1), n]));
    let both = |row| {
        [table, shadows].map(|table| Mutation::Upsert {
            table,
            columns,
            rows: vec![Row::view(row)],
        })
    };
    let stored = || (data.rows("SELECT * FROM s.t"), shadow.rows("SELECT * FROM s.shadow_t"));

    block_on(guarded().commit(&both(&first))).unwrap();
    let refused = block_on(guarded().commit(&both(&null)));
    assert!(matches!(
        refused,
        Err(TargetError::Refused { code: RefusalCode::FailedPrecondition, .. })
    ));
    assert_eq!(stored(), (vec!["1|5".to_owned()], vec!["1|5".to_owned()]));

    let overtaken = guarded();
    shadow.execute("UPDATE s.shadow_t SET n = 7 WHERE id = 1");
    assert!(matches!(block_on(overtaken.commit(&both(&stale))), Err(TargetError::Aborted { .. })));
    assert_eq!(stored(), (vec!["1|5".to_owned()], vec!["1|7".to_owned()]));
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn each_dialect_takes_the_hint_that_names_an_index() {
    let index = "CREATE INDEX by_n ON t (n)";
    let google =
        Spanner::create(&format!("CREATE TABLE t (id INT64, n INT64) PRIMARY KEY (id); {index}"));
    let postgresql = Spanner::create_postgresql(&format!(
        "CREATE TABLE t (id bigint PRIMARY KEY, n bigint); {index}"
    ));
    for (database, from) in
        [(google, "`t`@{FORCE_INDEX=`by_n`}"), (postgresql, r#""t" /*@ FORCE_INDEX="by_n" */"#)]
    {
        let count = |from: &str| database.try_rows(&format!("SELECT COUNT(*) FROM {from} AS t"));
        assert_eq!(count(from).unwrap(), ["0"]);
        count(&from.replace("by_n", "other")).unwrap_err();
    }
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_read_of_one_range_finds_every_key_that_it_is_asked_for() {
    each_key_is_found_in_a_range("STRING(9)", ["a|-1", "a|2", "ab|0", "é|0", "NULL|5", "Z|NULL"]);
    each_key_is_found_in_a_range("INT64", ["-9|-1", "-9|2", "0|0", "256|0", "NULL|5", "1|NULL"]);
}

fn each_key_is_found_in_a_range(kind: &str, keys: [&str; 6]) {
    let ddl = format!("CREATE TABLE t (word {kind}, n INT64) PRIMARY KEY (word, n)");
    let spanner = Spanner::create(&ddl);
    let db = Database::new(spanner.target());
    let rows = keys.map(|key| super::row(db.table("t"), &[0, 1], key));
    for (key, row) in keys.iter().zip(&rows) {
        db.commit(&[&format!("t(word n) {key}")]).unwrap();
        for other in &rows {
            let values = &[row.min(other).view(), row.max(other).view()];
            let lookup =
                Lookup { table: db.table("t"), by: &[0, 1], values, columns: &[0, 1], limit: None };
            let found = block_on(async {
                let mut transaction = db.target.begin();
                let found = transaction.read_among(lookup).await.unwrap();
                transaction.rollback().await;
                found
            });
            assert!(found.contains(row), "{key} beside {}", other.view());
        }
        db.commit(&[&format!("-t {key}")]).unwrap();
    }
}
