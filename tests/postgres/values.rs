//! Every type arrives the same by copy and by log, and every kind of key is paged.

use super::Migration;

/// A type, a literal, and what Spanner then shows.
pub const VALUES: &[(&str, &str, &str)] = &[
    ("boolean", "f", "false"),
    ("smallint", "-32768", "-32768"),
    ("bigint", "-9223372036854775808", "-9223372036854775808"),
    ("real", "1.5", "1.5"),
    ("float8", "0.30000000000000004", "0.30000000000000004"),
    ("float8", "NaN", "NaN"),
    ("float8", "-Infinity", "-Infinity"),
    ("real", "Infinity", "Infinity"),
    (
        "numeric(38,9)",
        "-12345678901234567890123456789.123456789",
        "-12345678901234567890123456789.123456789",
    ),
    ("numeric(40,12)", "0.000000000001", "0.000000000001"),
    ("char(4)", "ab", "ab  "),
    ("text", "東京 🙂 \\ ''", "東京 🙂 \\ '"),
    ("bytea", "\\x00ff", "AP8="),
    ("date", "0001-01-01", "0001-01-01"),
    ("timestamptz", "1900-01-01 00:00:00.000001+05:30", "1899-12-31T18:30:00.000001Z"),
    ("timestamp", "9999-12-31 23:59:59.999999", "9999-12-31T23:59:59.999999Z"),
    ("time", "24:00", "24:00:00"),
    ("interval", "1 year -2 days 00:00:03", "1 year -2 days +00:00:03"),
    ("inet", "::1/64", "::1/64"),
    ("bit(3)", "101", "101"),
    ("int4range", "[1,5]", "[1,6)"),
    ("json", r#"{"b": 52.0, "a": null}"#, r#"{"a":null,"b":52.0}"#),
    ("mood", "ok", "ok"),
    ("moods", "{ok,NULL}", r#"["ok",null]"#),
    ("pair", r#"(1,"a b")"#, r#"(1,"a b")"#),
    ("int[]", "{}", "[]"),
    ("bytea[]", r#"{"\\x01"}"#, r#"["AQ=="]"#),
    ("timestamptz[]", "{2025-01-01 01:00+01}", r#"["2025-01-01T00:00:00Z"]"#),
    ("box[]", "{(1,1),(0,0);(2,2),(1,1)}", "{(1,1),(0,0);(2,2),(1,1)}"),
];

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn values_are_the_same_by_copy_and_by_log_whatever_the_databases_settings() {
    let columns = VALUES.iter().enumerate().map(|(at, (kind, ..))| format!(", c{at} {kind}"));
    let literals: String = VALUES.iter().map(|(_, literal, _)| format!(", '{literal}'")).collect();
    let it = Migration::new(&format!(
        "CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE DOMAIN moods AS mood[];
         CREATE TYPE pair AS (n int, t text);
         CREATE TABLE t (id int PRIMARY KEY{}); INSERT INTO t VALUES (1{literals})",
        columns.collect::<String>()
    ));
    let odd = ["DateStyle = German", "IntervalStyle = iso_8601", "TimeZone = 'Asia/Kathmandu'"];
    for setting in odd.iter().chain(&["bytea_output = escape", "extra_float_digits = -3"]) {
        it.source.execute(&format!("ALTER DATABASE {} SET {setting}", it.source.name));
    }
    it.run();
    it.source.execute(&format!("INSERT INTO t VALUES (2{literals}); INSERT INTO t VALUES (3)"));
    it.run();
    let shown = VALUES.iter().map(|(.., shown)| *shown).collect::<Vec<_>>().join("|");
    let nulls = ["NULL"; VALUES.len()].join("|");
    assert_eq!(
        it.target.rows("SELECT * FROM t ORDER BY id"),
        [format!("1|{shown}"), format!("2|{shown}"), format!("3|{nulls}")]
    );
    assert_eq!(it.call("verify --json").expect(0).json()["rows"], 3);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_value_that_spanner_cannot_hold_is_a_letter_by_copy_and_by_log() {
    let insert = |first: u32| {
        format!(
            "INSERT INTO t SELECT {first} + row_number() OVER (), * FROM (VALUES
                ('-infinity'::timestamptz, NULL::date, NULL::numeric(5,2), NULL::int[]),
                ('0044-03-15 12:00 BC', NULL, NULL, NULL), (NULL, '15000-01-01', NULL, NULL),
                (NULL, NULL, 'NaN', NULL), (NULL, NULL, NULL, '{{{{1}},{{2}}}}'),
                (NULL, '2025-01-01', NULL, NULL)) v"
        )
    };
    let table =
        "CREATE TABLE t (id int PRIMARY KEY, at timestamptz, day date, n numeric(5,2), a int[])";
    let it = Migration::new(&format!("{table}; {}", insert(0)));
    assert_eq!(it.call("run --json").expect(3).json()["severe"], 5);
    it.source.execute(&insert(10));
    assert_eq!(it.call("run --json").expect(3).json()["severe"], 10);
    assert_eq!(it.target.rows("SELECT id FROM t ORDER BY id"), ["6", "16"]);
    let report = it.call("verify --json").expect(3).says("column `day` (DATE)").json();
    assert_eq!(report["tables"][0]["missing"], 10);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn every_kind_of_key_is_paged_in_the_servers_order() {
    const TABLES: &str = r#"
        CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
        CREATE TYPE letter AS ENUM ('a', 'z', 'b');
        CREATE TABLE words (k extensions.citext PRIMARY KEY);
        INSERT INTO words VALUES ('aaaa'), ('ZZZZ'), ('bbbb'), ('Cc'), ('o''\');
        CREATE TABLE pairs (k letter, b bytea, PRIMARY KEY (k, b));
        INSERT INTO pairs SELECT k, b FROM unnest(enum_range(NULL::letter)) k, unnest('{"\\x00","\\xff",""}'::bytea[]) b;
        CREATE TABLE mixed (f real, t timestamp, n numeric(4,2), c char(3), u uuid, PRIMARY KEY (f, t, n, c, u));
        INSERT INTO mixed SELECT f, '2025-01-01 00:00:00.5', n, 'a', md5('')::uuid FROM unnest('{0.1,0.2,Infinity}'::real[]) f, unnest('{1.50,2}'::numeric[]) n"#;
    for direction in ["", "newest_first = true"] {
        let it = Migration::with(TABLES, &format!("page_rows = 2\n{direction}"));
        let ledger = it.run();
        assert_eq!([&ledger["read"], &ledger["applied"]], [20, 20]);
        assert_eq!(
            it.target.rows("SELECT k FROM words ORDER BY k"),
            ["Cc", "ZZZZ", "aaaa", "bbbb", "o'\\"]
        );
        assert_eq!(it.call("verify --json").expect(0).json()["rows"], 20);
    }
}
