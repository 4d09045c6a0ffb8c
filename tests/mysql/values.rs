//! Every type gives the same value by the copy and by the log.

use spanferry::internal::db::driver::{Event, FirstRows, Following, KeyRange, event_channel};
use spanferry::internal::model::{Op, Row};
use tokio::sync::watch;

use super::migration::{Migration, assert_says};
use super::server::{Flavor, MARIADB, MYSQL, Server};
use crate::support::block_on;

on_both_servers!(
    every_type_is_read_alike_by_both_paths,
    every_type_reaches_spanner_by_both_paths,
    values_that_spanner_cannot_hold_follow_a_declared_rule,
);

/// A type, a value in SQL, and how the value shows.
type Case = (&'static str, &'static str, &'static str);

pub const CASES: &[Case] = &[
    ("YEAR", "0", "0"),
    ("YEAR", "2155", "2155"),
    ("BIT(1)", "1", "true"),
    ("TINYINT(1)", "2", "2"),
    ("TINYINT", "-128", "-128"),
    ("TINYINT UNSIGNED", "255", "255"),
    ("SMALLINT", "-32768", "-32768"),
    ("MEDIUMINT", "-5", "-5"),
    ("MEDIUMINT UNSIGNED", "16777215", "16777215"),
    ("INT UNSIGNED", "3230202323", "3230202323"),
    ("INT(8) ZEROFILL", "42", "42"),
    ("BIGINT", "-9223372036854775808", "-9223372036854775808"),
    ("BIGINT UNSIGNED", "18446744073709551615", "18446744073709551615"),
    ("BIT(10)", "b'1000000001'", "513"),
    ("BIT(64)", "18446744073709551615", "18446744073709551615"),
    ("DECIMAL(5,2)", "-0.05", "-0.05"),
    ("DECIMAL(5,5)", "0.5", "0.50000"),
    ("DECIMAL(18,9)", "-100000000.000000001", "-100000000.000000001"),
    ("DECIMAL(10,0)", "0", "0"),
    ("DECIMAL(8,2) ZEROFILL", "0.5", "0.50"),
    (
        "DECIMAL(65,30)",
        "-12345678901234567890000000001234567.000000000123456789012345678901",
        "-12345678901234567890000000001234567.000000000123456789012345678901",
    ),
    ("FLOAT", "1.2345679", "1.2345679"),
    ("DOUBLE", "0.30000000000000004", "0.30000000000000004"),
    ("DATE", "'9999-12-31'", "9999-12-31"),
    ("DATETIME", "'1000-01-01 00:00:01'", "1000-01-01T00:00:01Z"),
    ("DATETIME(3)", "'2024-02-29 23:59:59.125'", "2024-02-29T23:59:59.125Z"),
    ("DATETIME(6)", "'1969-12-31 23:59:59.000001'", "1969-12-31T23:59:59.000001Z"),
    ("TIMESTAMP(6) NULL", "'2024-06-01 02:00:00.123456'", "2024-06-01T00:00:00.123456Z"),
    ("TIME", "'-838:59:59'", "\"-838:59:59\""),
    ("TIME(1)", "'-00:00:00.5'", "\"-00:00:00.5\""),
    ("TIME(2)", "'-01:02:03.04'", "\"-01:02:03.04\""),
    ("TIME(4)", "'100:00:00.0001'", "\"100:00:00.0001\""),
    ("TIME(6)", "'-16:08:04.010123'", "\"-16:08:04.010123\""),
    ("CHAR(100)", "'東京 🙂  '", "\"東京 🙂\""),
    ("VARCHAR(10)", "'a '", "\"a \""),
    ("VARCHAR(300) CHARSET latin1", "'é€'", "\"é€\""),
    ("TINYTEXT CHARSET cp1251", "'жук'", "\"жук\""),
    ("TEXT CHARSET sjis", "'表ｱ\\\\'", "\"表ｱ\\\\\""),
    ("VARCHAR(9) CHARSET ujis", "'東é'", "\"東é\""),
    ("VARCHAR(9) CHARSET gbk", "'a汉'", "\"a汉\""),
    ("CHAR(9) CHARSET utf16", "'🙂a'", "\"🙂a\""),
    ("MEDIUMTEXT CHARSET utf32", "'🙂'", "\"🙂\""),
    ("LONGTEXT", "''", "\"\""),
    ("BINARY(4)", "0x41", "0x41000000"),
    ("VARBINARY(4)", "0xFF00", "0xff00"),
    ("LONGBLOB", "0x00", "0x00"),
    ("POINT", "POINT(1, 0)", "0x000000000101000000000000000000f03f0000000000000000"),
    ("VARCHAR(4) CHARSET latin2", "'ł'", "\"ł\""),
    ("ENUM('active','it''s')", "2", "\"it's\""),
    ("ENUM('é','b') CHARSET latin1", "1", "\"é\""),
    ("ENUM('a')", "'unknown'", "\"\""),
    (r"ENUM('a\\b','c\nd')", "1", r#""a\\b""#),
    (r"SET('a\\b','c\nd')", "2", r#""c\nd""#),
    ("SET('a','b','c')", "'c,a'", "\"a,c\""),
    ("JSON", "'{\"a\": 52.0, \"b\": [null, true]}'", "{\"a\": 52.0, \"b\": [null, true]}"),
    ("INT AS (c4 * 2) VIRTUAL", "DEFAULT", "-256"),
    ("INT AS (c4 * 3) STORED", "DEFAULT", "-384"),
    ("INT INVISIBLE", "7", "7"),
    ("INT", "NULL", "NULL"),
];

/// Spanner holds none of these.
const OUTSIDE_THE_CALENDAR: &[Case] = &[
    ("DATE", "'0000-00-00'", "\"0000-00-00\""),
    ("DATE", "'2024-00-10'", "\"2024-00-10\""),
    ("DATETIME", "'0000-00-00 00:00:00'", "\"0000-00-00 00:00:00\""),
    ("TIMESTAMP(3) NULL", "0", "\"0000-00-00 00:00:00\""),
];

pub const MYSQL_CASES: &[Case] = &[
    ("VARCHAR(9) CHARSET gb18030", "'汉🙂'", "\"汉🙂\""),
    (
        "JSON",
        "'[1e15, 1e14, 1234567890123456.5, 1e-15, 1.5e-16, -0.0, 70000, -70000, 18446744073709551615]'",
        "[1e15, 100000000000000.0, 1234567890123456.5, 0.000000000000001, 1.5e-16, -0.0, 70000, -70000, 18446744073709551615]",
    ),
    (
        "JSON",
        "JSON_ARRAY(-1.50, DATE '2024-01-02', TIME '-01:02:03.5', TIMESTAMP '2024-01-02 03:04:05', x'FF', CONCAT('\"é', CHAR(1, 10 USING utf8mb4)))",
        "[-1.50, \"2024-01-02\", \"-01:02:03.500000\", \"2024-01-02 03:04:05.000000\", \"base64:type15:/w==\", \"\\\"é\\u0001\\n\"]",
    ),
];

pub const MARIADB_CASES: &[Case] = &[
    ("UUID", "'123e4567-e89b-12d3-a456-426614174000'", "\"123e4567-e89b-12d3-a456-426614174000\""),
    ("INET6", "'2001:db8::'", "\"2001:db8::\""),
    ("INET4", "'10.0.0.0'", "\"10.0.0.0\""),
    ("VARCHAR(4) COLLATE utf8mb4_uca1400_ai_ci", "'é'", "\"é\""),
];

fn create(cases: &[Case]) -> String {
    let columns = cases.iter().zip(0..).map(|((declared, ..), at)| format!(", c{at} {declared}"));
    format!("CREATE TABLE t (id INT PRIMARY KEY{})", columns.collect::<String>())
}

fn insert(id: u32, cases: &[Case]) -> String {
    let names: String = (0..cases.len()).map(|at| format!(", c{at}")).collect();
    let values: String = cases.iter().map(|(_, value, _)| format!(", {value}")).collect();
    format!("SET sql_mode = ''; INSERT INTO t (id{names}) VALUES ({id}{values})")
}

/// The one row of `t` after an insert, as the copy reads it and as the log has it when it is
/// inserted and deleted.
fn by_both_paths(server: &Server, create: &str, insert: &str) -> Row {
    let database = server.database(create);
    let driver = database.driver();
    let catalog = block_on(driver.catalog()).unwrap();
    let start = block_on(driver.start(&catalog)).unwrap();
    database.sql(insert);
    let first = FirstRows { table: &catalog.tables[0], range: &KeyRange::default(), rows: 9 };
    let page = block_on(driver.read_page(first, 9)).unwrap();
    database.sql("DELETE FROM t");
    let (sender, mut events) = event_channel();
    let read = async {
        let mut logged = Vec::new();
        while logged.len() < 2 {
            if let Some(Event::Rows { shape, changes }) = events.next().await {
                assert_eq!(*shape, catalog.tables[0].shape());
                logged.extend(changes.into_vec().into_iter().map(|change| (change.op, change.row)));
            }
        }
        logged
    };
    let saved = watch::channel(start.clone()).1;
    let following =
        Following { from: &start, catalog: &catalog, events: sender, saved, is_exact: false };
    let logged = block_on(async {
        tokio::select! {
            ended = driver.follow(following) => panic!("{ended:?}"),
            logged = read => logged,
        }
    });
    let [copied] = <[Row; 1]>::try_from(page.rows.into_rows()).unwrap();
    for (_, row) in &logged {
        row.iter().zip(copied.iter()).for_each(|(logged, copied)| assert_eq!(logged, copied));
    }
    assert_eq!(logged, [(Op::Insert, copied.clone()), (Op::Delete, copied.clone())]);
    copied
}

pub fn every_type_is_read_alike_by_both_paths(server: &Server) {
    let own = if server.flavor == Flavor::MySql { MYSQL_CASES } else { MARIADB_CASES };
    let mut cases = [CASES, OUTSIDE_THE_CALENDAR, own].concat();
    let is_old = server.is_5_7();
    cases.retain(|case| !(is_old && case.0.contains("INVISIBLE")));
    let row = by_both_paths(server, &create(&cases), &insert(1, &cases));
    let shown: Vec<_> = cases
        .iter()
        .zip(row.iter().skip(1))
        .map(|(case, value)| (case.0, value.to_string()))
        .collect();
    let printed = |case: &Case| match case.0 {
        "JSON" if is_old => case.2.replace(".0,", ",").replace("type15", "type16"),
        _ => case.2.to_owned(),
    };
    let expected: Vec<_> = cases.iter().map(|case| (case.0, printed(case))).collect();
    shown.iter().zip(&expected).for_each(|(shown, expected)| assert_eq!(shown, expected));
    assert_eq!(shown, expected);

    let members: Vec<_> = (1..=64).map(|member| format!("'m{member}'")).collect();
    let create = format!("CREATE TABLE t (id INT PRIMARY KEY, s SET({}))", members.join(","));
    let row = by_both_paths(server, &create, "INSERT INTO t VALUES (1, 'm64,m1')");
    assert_eq!(row.view().to_string(), "1, \"m1,m64\"");
}

#[test]
#[ignore = "needs MySQL"]
fn a_large_json_document_and_hidden_columns_are_read_alike() {
    let create = "SET sql_generate_invisible_primary_key = ON; CREATE TABLE t (j JSON, n INT, INDEX ((n + 1)))";
    let insert =
        "INSERT INTO t VALUES (JSON_OBJECT('k', JSON_ARRAY(REPEAT('x', 70000), 70000, TRUE)), 5)";
    let expected = format!("1, {{\"k\": [\"{}\", 70000, true]}}, 5", "x".repeat(70_000));
    assert_eq!(by_both_paths(&MYSQL, create, insert).view().to_string(), expected);
}

#[test]
#[ignore = "needs MariaDB"]
fn the_hash_behind_a_long_unique_key_is_left_out() {
    let create = "CREATE TABLE t (id INT PRIMARY KEY, body TEXT, UNIQUE (body))";
    let row = by_both_paths(&MARIADB, create, "INSERT INTO t VALUES (1, 'a')");
    assert_eq!(row.view().to_string(), "1, \"a\"");
}

fn every_type_reaches_spanner_by_both_paths(server: &Server) {
    let job = Migration::new(server, &format!("{}; {}", create(CASES), insert(1, CASES)));
    job.run();
    job.source.sql(&insert(2, CASES));
    assert_eq!(job.run()["applied"], 2);
    let rows = job.target.rows("SELECT * FROM t ORDER BY id");
    assert_eq!(rows[0].strip_prefix("1|"), rows[1].strip_prefix("2|"));
    let wide = job.target.rows("SELECT c3, c12, c20, c27, c32 FROM t WHERE id = 2");
    let expected = ["2", CASES[12].2, CASES[20].2, CASES[27].2, "-16:08:04.010123"];
    assert_eq!(wide, [expected.join("|")]);
}

fn values_that_spanner_cannot_hold_follow_a_declared_rule(server: &Server) {
    let rows = |first: u32| {
        format!(
            "SET sql_mode = ''; INSERT INTO t VALUES ({first}1, 0, NULL, NULL),
             ({first}2, '2024-01-01', 1.1234567891, NULL), ({first}3, '2024-01-01', NULL, '[297.3344693281405]')"
        )
    };
    let create =
        "CREATE TABLE t (id INT PRIMARY KEY, moment DATETIME NOT NULL, d DECIMAL(20,10), j JSON)";
    let job = Migration::bare(server.database(&format!("{create}; {}", rows(1))));
    job.target
        .alter("CREATE TABLE t (id INT64, moment TIMESTAMP, d NUMERIC, j JSON) PRIMARY KEY (id)");
    job.command(&["run"]).expect(3);
    job.source.sql(&rows(2));
    assert_says(&job.command(&["run"]).expect(3), &["unconvertible"]);
    assert_eq!(job.target.rows("SELECT id FROM t WHERE MOD(id, 10) < 3"), [""; 0]);

    job.configure("[mapping]\nrules = [\"zero_dates_to_null\", \"round\", \"quote_json_numbers\"]");
    job.project.run(&["dlq", "replay", super::migration::FILE]).expect(0);
    let rows = job.target.rows("SELECT moment, d, JSON_VALUE(j, '$[0]') FROM t ORDER BY id");
    let day = "2024-01-01T00:00:00Z";
    let expected = [
        "NULL|NULL|NULL".into(),
        format!("{day}|1.123456789|NULL"),
        format!("{day}|NULL|297.3344693281405"),
    ];
    assert_eq!(rows, [expected.clone(), expected].concat());
}
