//! For every type of key: what was read can be found again, and paging visits each row once.

use std::path::Path;

use spanferry::internal::db::driver::{Driver, FirstRows, KeyRange, SecretUrl, Settings, Table};
use spanferry::internal::db::postgres;
use spanferry::internal::db::target::Scan;
use spanferry::internal::model::{Row, Value};

use super::{Database, Migration};
use crate::support::block_on;

const TYPES: &str = r#"
    CREATE SCHEMA "odd.one"; CREATE EXTENSION citext SCHEMA "odd.one";
    CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    CREATE TYPE letter AS ENUM ('z', 'a', 'b c', 'NULL'); CREATE DOMAIN initial AS letter;
    CREATE TYPE pair AS (n int, t text); CREATE DOMAIN couple AS pair;
    CREATE DOMAIN span AS int4range; CREATE DOMAIN list AS int[]; CREATE DOMAIN word AS "odd.one".citext;"#;

/// A type, and some of its values with `|` between them. Spanner can hold those before a `||`.
const KEYS: &[(&str, &str)] = &[
    ("bool", "t|f"),
    ("int8", "-9223372036854775808|0|9223372036854775807"),
    ("real", "NaN|Infinity|-Infinity|-0|0.1|1.2345679|1e-45|3.4028235e38"),
    ("float8", "NaN|-Infinity|-0|0.1|0.30000000000000004|5e-324|1e308"),
    ("numeric", "1.50|-0.001|100|10||NaN|Infinity|1e-40"),
    ("numeric(40, 12)", "1.5|0|-100"),
    ("money", "-1.5|1000.25|0"),
    ("char(4)", "|a|a b|B|a\t"),
    ("varchar(4)", "a|a |o'\\|é|Z"),
    (r#""char""#, "a|Z"),
    (r#""odd.one".citext"#, "aa|ZZ|Bb|c"),
    ("word", "aa|ZZ|Bb"),
    ("text COLLATE caseless", "aa|ZZ|Bb|é"),
    ("bytea", r"|\x00|\x0000|\x27|\xff"),
    ("uuid", "ffffffff-0000-0000-0000-000000000000|00000000-0000-0000-0000-0000000000ff"),
    ("inet", "10.0.0.1|9.0.0.1|10.0.0.1/8|::1"),
    ("cidr", "10.0.0.0/8|10.0.0.0/16|::/0"),
    ("macaddr", "08:00:2b:01:02:03|ff:00:00:00:00:00"),
    ("interval", "1 day|25:00|-1 year +2 days|0.000001 s"),
    ("bit(3)", "101|010"),
    ("varbit", "|0|00|1"),
    ("time", "24:00|00:00:00.000001|09:00"),
    ("timetz", "12:00+01|11:00+00|23:00-11:30"),
    ("date", "0001-01-01|2025-01-01||infinity|0044-03-15 BC|15000-01-01"),
    ("timestamp", "0001-01-01|1969-12-31 23:59:59.999999||-infinity|0044-03-15 12:00 BC"),
    ("timestamptz(3)", "2025-01-01 00:00:00.001+05:30|1800-01-01||infinity|0044-03-15 12:00 BC"),
    ("jsonb", r#"null|1.50|"a"|[1, 2]|{"a": {"b": "'"}}|true"#),
    ("letter", "z|a|b c|NULL"),
    ("initial", "z|a|b c"),
    ("pair", r#"(1,a)|(1,)|(,)|(1,"")|(10,"a,""b")|(9,z)"#),
    ("couple", "(1,a)|(10,)|(9,z)"),
    ("int4range", "empty|[1,5]|(,3)|[10,)"),
    ("span", "empty|[9,10)|[10,11)"),
    ("tstzrange", "[2025-01-01,infinity)|(,)"),
    ("int4multirange", "{}|{[1,2),[5,6)}|{[10,11)}"),
    ("int[]", "{}|{1,2}|{10}|{9,NULL}|{{1,2},{3,4}}|[0:1]={1,2}"),
    ("list", "{}|{10}|{9}"),
    ("text[]", r#"{NULL}|{"NULL"}|{""}|{"a,\"b\\",é}"#),
    ("char(2)[]", "{a}|{ab,b}"),
    ("real[]", "{0.1}|{NaN,-Infinity}|{1e30}"),
    ("numeric[]", "{1.50}|{NaN}"),
    ("bool[]", "{t}|{f,NULL}"),
    ("bytea[]", r#"{"\\x00ff"}|{""}"#),
    ("timestamptz[]", "{2025-01-01 00:00:00.5+01}|{infinity}"),
    ("jsonb[]", r#"{"\"a\""}|{"{\"b\": 1}",2}"#),
    ("letter[]", r#"{z}|{a,"NULL"}"#),
    ("initial[]", "{z}|{a}"),
    ("pair[]", r#"{"(1,a)"}|{"(,)"}"#),
    ("oid", "1|4294967295"),
    ("regclass", "pg_class|pg_type"),
    ("pg_lsn", "0/A|1/0"),
];

/// A table that is keyed by these of [`KEYS`], with every combination of their values.
fn table(name: usize, parts: &[usize], only_held: bool) -> String {
    let list = |spell: &dyn Fn(usize, &str, &str) -> String| {
        let spelled =
            parts.iter().enumerate().map(|(at, &key)| spell(at, KEYS[key].0, KEYS[key].1));
        spelled.collect::<Vec<_>>().join(", ")
    };
    let values = list(&|at, kind, values| {
        let values = if only_held { values.split("||").next().unwrap() } else { values };
        let (values, kind) =
            (values.replace("||", "|"), kind.trim_end_matches(" COLLATE caseless"));
        let values: Vec<_> = values.split('|').map(|it| format!("($v${it}$v$::{kind})")).collect();
        format!("(VALUES {}) v{at}", values.join(", "))
    });
    let columns = list(&|at, kind, _| format!("c{at} {kind} NOT NULL"));
    let key = list(&|at, _, _| format!("c{at}{}", if at == 1 { " DESC" } else { "" }));
    format!(
        "CREATE TABLE t{name} ({columns}); CREATE UNIQUE INDEX ON t{name} ({key});
         INSERT INTO t{name} SELECT * FROM {values};"
    )
}

fn sorted(mut rows: Vec<Row>) -> Vec<Row> {
    rows.sort();
    rows
}

/// Cuts ranges as the copier does, and reads each in pages.
async fn page_through(driver: &dyn Driver, table: &Table, random: &mut fastrand::Rng) -> Vec<Row> {
    let (mut after, mut rows) = (None, Vec::new());
    loop {
        let rest = KeyRange { after, through: None };
        let first = FirstRows { table, range: &rest, rows: random.usize(1..9) };
        let through = driver.nth_key(first).await.unwrap();
        let mut range = KeyRange { through: through.clone(), ..rest };
        loop {
            let first = FirstRows { table, range: &range, rows: random.usize(1..4) };
            let page = driver.read_page(first, usize::MAX).await.unwrap();
            range.after = page.rows.last().map(|row| row.to_row());
            rows.extend(page.rows.into_rows());
            assert!(rows.len() < 1000, "paging {:?} does not end", table.columns);
            if !page.more {
                break;
            }
        }
        after = through;
        if after.is_none() {
            return rows;
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn every_key_is_found_again_and_paged_once() {
    let mut random = fastrand::Rng::with_seed(13);
    let mut keys: Vec<_> = (0..KEYS.len()).map(|key| vec![key]).collect();
    for first in 0..KEYS.len() {
        let more: Vec<_> = (0..random.usize(1..3)).map(|_| random.usize(..KEYS.len())).collect();
        keys.push([vec![first], more].concat());
    }
    let tables: String = keys.iter().enumerate().map(|(name, it)| table(name, it, false)).collect();
    let source = Database::create(&format!("{TYPES} {tables}"));
    let settings = Settings { url: SecretUrl::new(source.url("postgres")), ..Settings::default() };
    let driver = postgres::driver(&settings, Path::new(""), None).unwrap();
    block_on(async {
        let catalog = driver.catalog().await.unwrap();
        assert_eq!(catalog.tables.len(), keys.len());
        for mut table in catalog.tables.iter().map(|table| Table::clone(table)) {
            let types = table.shape().types;
            let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
            driver.read_all(&table, sender).await.unwrap();
            let all = sorted(receiver.recv().await.unwrap());
            let some = sorted(all.iter().filter(|_| random.bool()).cloned().collect());
            for rows in [&all, &some, &all[..1].to_vec()] {
                let found = driver.read_where(&table, &table.key_columns(), rows).await;
                assert_eq!(&sorted(found.unwrap()), rows, "{types:?}");
            }
            for descending in [false, true] {
                table.key.iter_mut().for_each(|part| part.descending = descending);
                assert_eq!(
                    sorted(page_through(&*driver, &table, &mut random).await),
                    all,
                    "{types:?}"
                );
            }
        }
    });
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn every_key_is_found_as_the_target_holds_it() {
    let tables: String = (0..KEYS.len()).map(|key| table(key, &[key], true)).collect();
    let it = Migration::new(&format!("{TYPES} {tables}"));
    it.run();
    let settings =
        Settings { url: SecretUrl::new(it.source.url("postgres")), ..Settings::default() };
    let (driver, target) =
        (postgres::driver(&settings, Path::new(""), None).unwrap(), it.target.target());
    block_on(async {
        let schema = target.schema().await.unwrap();
        for table in driver.catalog().await.unwrap().tables {
            let copy = schema.table(&table.name).unwrap();
            let scan = Scan { table: copy, columns: &[0], after: None, limit: 100 };
            let held = target.scan(scan).await.unwrap();
            let first = FirstRows { table: &table, range: &KeyRange::default(), rows: 100 };
            let all = driver.read_page(first, usize::MAX).await.unwrap();
            let found = driver.read_where(&table, &[0], &held).await.unwrap();
            assert_eq!(
                sorted(found),
                sorted(all.rows.into_rows()),
                "{}",
                table.columns[0].declared
            );
        }
    });
    it.call("verify").expect(0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_key_is_absent_only_if_no_row_can_have_it() {
    let source = Database::create(&format!(
        "{TYPES} CREATE TABLE t (n int2 PRIMARY KEY, l letter, v varchar(2)); INSERT INTO t VALUES (1, 'a', 'ab');
         CREATE TABLE u (k text COLLATE caseless NOT NULL); CREATE UNIQUE INDEX ON u (k COLLATE \"C\")"
    ));
    let settings = Settings { url: SecretUrl::new(source.url("postgres")), ..Settings::default() };
    let driver = postgres::driver(&settings, Path::new(""), None).unwrap();
    let tables = block_on(driver.catalog()).unwrap().tables;
    let count = |column: usize, values: &[Value<'_>]| {
        let values: Vec<_> = values.iter().map(|&value| Row::of([value])).collect();
        block_on(driver.read_where(&tables[0], &[column], &values)).map(|rows| rows.len()).ok()
    };
    assert_eq!(count(0, &[Value::Int(1 << 40), Value::Decimal("1.00")]), Some(1));
    assert_eq!(count(1, &[Value::Text("renamed"), Value::Text("a")]), Some(1));
    assert_eq!(count(2, &[Value::Text("abc"), Value::Text("ab\0")]), Some(0));
    assert_eq!(count(0, &[Value::Bytes(&[1])]), None);
    // That index lets in `a` beside `A`, which no page could tell apart.
    assert!(tables[1].key.is_empty());
}
