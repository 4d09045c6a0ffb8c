//! Paging reads every row once, by any kind of key and in either direction.

use spanferry::internal::db::driver::{Driver, FirstRows, KeyRange, Kind, Table};
use spanferry::internal::model::{Row, Value};

use super::server::{Flavor, Server};
use crate::support::block_on;

on_both_servers!(
    every_kind_of_key_is_paged_in_the_servers_order,
    random_keys_are_paged_once_and_found_again,
    rows_too_large_to_sort_are_paged,
    texts_have_one_key_if_their_collation_finds_them_equal,
    a_key_that_cannot_be_looked_up_is_an_error,
);

/// Columns with their key, and rows in the order of that key.
const KEYS: &[(&str, &str)] = &[
    (
        "a BIGINT UNSIGNED PRIMARY KEY",
        "(0), (9223372036854775808), (18446744073709551614), (18446744073709551615)",
    ),
    (
        "a VARCHAR(9) COLLATE utf8mb4_general_ci PRIMARY KEY",
        "(''), ('a''; --'), ('a\\\\'), ('bbbb'), ('é'), ('ZZZZ')",
    ),
    ("a VARCHAR(9) CHARSET latin1 PRIMARY KEY", "('10'), ('9'), ('é'), ('Z'), ('å')"),
    ("a VARBINARY(4) PRIMARY KEY", "(0x00), (0x0000), (0x27), (0xFF)"),
    ("a BINARY(2) PRIMARY KEY", "(0x00), (0x41), (0x4101)"),
    ("a TEXT, PRIMARY KEY (a(2))", "('abz'), ('aca'), ('b')"),
    ("a ENUM('a', 'z', 'b', '1') PRIMARY KEY", "('unknown'), ('a'), ('z'), ('b'), ('1')"),
    ("a SET('z', 'a') PRIMARY KEY", "(''), ('z'), ('a'), ('a,z')"),
    (
        "a DECIMAL(30, 1) PRIMARY KEY",
        "(-1), (10000000000000000000000.1), (10000000000000000000000.2)",
    ),
    ("a FLOAT PRIMARY KEY", "(-0.1), (0.1), (1.2345679)"),
    ("a BIT(9) PRIMARY KEY", "(0), (48), (256)"),
    ("a TIME(1) PRIMARY KEY", "('-100:00:00'), ('-00:00:00.1'), ('09:00:00'), ('100:00:00')"),
    (
        "a DATETIME(6) PRIMARY KEY",
        "(0), ('1969-01-01 00:00:00.000001'), ('1969-01-01 00:00:00.000002')",
    ),
    ("a TIMESTAMP NOT NULL PRIMARY KEY", "('2024-01-01 00:30:00'), ('2024-01-01 01:30:00')"),
    ("a INT, b CHAR(1), PRIMARY KEY (a, b)", "(-1, 'b'), (1, 'a'), (1, 'B'), (2, 'a')"),
    (
        "a INT, b DATE, PRIMARY KEY (a, b DESC)",
        "(1, '2024-01-02'), (1, '2024-01-01'), (2, '2024-01-03')",
    ),
    ("a INT, b ENUM('z', 'a'), PRIMARY KEY (b, a)", "(2, 'z'), (3, 'z'), (1, 'a')"),
    ("a INT NULL UNIQUE, b INT NOT NULL UNIQUE", "(NULL, 1), (2, 2), (1, 3)"),
];

/// Cuts ranges of one row, as the copier does, and reads each.
async fn page_by_page(driver: &dyn Driver, table: &Table) -> Vec<Row> {
    let (mut rest, mut rows) = (KeyRange::default(), Vec::new());
    loop {
        let through = driver.nth_key(FirstRows { table, range: &rest, rows: 1 }).await.unwrap();
        let range = KeyRange { after: rest.after, through: through.clone() };
        let first = FirstRows { table, range: &range, rows: 9 };
        let page = driver.read_page(first, 1 << 20).await.unwrap();
        assert_eq!(
            page.rows.len(),
            usize::from(through.is_some()),
            "{range:?} of {:?}",
            table.columns[0].declared
        );
        rows.extend(page.rows.into_rows());
        if through.is_none() {
            return rows;
        }
        rest = KeyRange { after: through, through: None };
    }
}

fn every_kind_of_key_is_paged_in_the_servers_order(server: &Server) {
    let tables = KEYS.iter().zip(10..).map(|((columns, rows), at)| {
        let numbered: Vec<_> = rows[1..]
            .split("), (")
            .zip(1..)
            .map(|(row, place)| format!("({place}, {row}"))
            .collect();
        format!(
            "CREATE TABLE t{at} (place INT, {columns}); INSERT INTO t{at} VALUES {};",
            numbered.join("), ")
        )
    });
    let database = server.database(&format!("SET sql_mode = ''; {}", tables.collect::<String>()));
    let (driver, ignores_descending) = (database.driver(), server.is_5_7());
    block_on(async {
        for (table, (columns, listed)) in driver.catalog().await.unwrap().tables.iter().zip(KEYS) {
            if ignores_descending && columns.contains("DESC") {
                continue;
            }
            let mut rows = page_by_page(&*driver, table).await;
            let places: Vec<_> = rows.iter().map(|row| row.view().get(0).to_string()).collect();
            let expected: Vec<_> =
                (1..=listed.split("), (").count()).map(|place| place.to_string()).collect();
            assert_eq!(places, expected, "{columns}");

            let key = table.key_columns();
            for row in &rows {
                let found = driver.read_where(table, &key, &[row.view().pick(&key)]).await.unwrap();
                assert_eq!(found, std::slice::from_ref(row), "{columns}");
            }

            let mut backwards = Table::clone(table);
            backwards.key.iter_mut().for_each(|part| part.descending = !part.descending);
            rows.reverse();
            assert_eq!(page_by_page(&*driver, &backwards).await, rows, "{columns}");
        }
    });
}

/// A key column's type, the prefix of it that the key holds, and a maker of values for it.
type KeyType = (String, &'static str, Box<dyn Fn(&mut fastrand::Rng) -> String>);

fn key_types(flavor: Flavor) -> Vec<KeyType> {
    fn made(declared: &str, make: impl Fn(&mut fastrand::Rng) -> String + 'static) -> KeyType {
        (declared.to_owned(), "", Box::new(make))
    }
    fn among(declared: &str, values: &'static str) -> KeyType {
        let values: Vec<_> = values.split('|').collect();
        made(declared, move |random| format!("'{}'", random.choice(&values).unwrap()))
    }
    fn text(declared: &str, start: usize, letters: &'static str) -> KeyType {
        let letters: Vec<_> = letters.chars().collect();
        made(declared, move |random| {
            let end = (0..random.usize(..4)).map(|_| *random.choice(&letters).unwrap());
            format!(
                "CONCAT(REPEAT('p', {start}), _utf8mb4 X'{}')",
                hex::encode(String::from_iter(end))
            )
        })
    }
    fn codes(declared: &str, codes: &'static str) -> KeyType {
        let codes: Vec<_> = codes.split(' ').collect();
        made(declared, move |random| {
            let codes = (0..random.usize(1..4)).map(|_| *random.choice(&codes).unwrap());
            format!("X'{}'", String::from_iter(codes))
        })
    }
    let prefixed = |prefix, (declared, _, make): KeyType| (declared, prefix, make);
    let below = |end: u64| move |random: &mut fastrand::Rng| random.u64(..end).to_string();
    let wide =
        |random: &mut fastrand::Rng| (u64::MAX / random.u64(1..4) - random.u64(..9)).to_string();
    let members: Vec<_> = (0..64).map(|at| format!("'m{at}'")).collect();
    let letters = "aAbßsé \t'\\\0";
    let mut types = vec![
        made("INT", |random| random.i32(-9..9).to_string()),
        made("BIGINT UNSIGNED", wide),
        made("BIT(64)", wide),
        made("BIT(1)", below(2)),
        made("BIT(12)", below(4_096)),
        made("FLOAT", |random| {
            format!("{:e}", (random.f32() - 0.5) * 10_f32.powi(random.i32(-30..30)))
        }),
        made("FLOAT(7, 3)", |random| (random.f32() * 99.0).to_string()),
        made("DOUBLE", |random| {
            format!("{:e}", (random.f64() - 0.5) * 10_f64.powi(random.i32(-300..300)))
        }),
        made("DOUBLE(12, 4)", |random| (random.f64() * 99.0).to_string()),
        made("DECIMAL(65, 30)", |random| format!("-{}.{:030}", "9".repeat(35), random.u8(..))),
        made("DECIMAL(6, 2) ZEROFILL", |random| (random.f32() * 99.0).to_string()),
        among("YEAR", "0000|1901|1970|2000|2069|2155"),
        among("TIME(6)", "-838:59:59|-100:00:00|-00:00:00.000001|0|09:00:00|100:00:00.5|838:59:59"),
        among(
            "DATE",
            "0000-00-00|0000-01-01|2024-00-00|2024-02-00|2024-02-29|2024-02-31|9999-12-31",
        ),
        among("DATETIME(3)", "0|2024-00-00 01:02:03.004|2024-02-31 00:00:00|0001-01-01|2024-03-01"),
        among("TIMESTAMP(6)", "0|1970-01-01 02:00:01|2024-10-27 02:30:00.000001|2038-01-19"),
        made("ENUM('z', '2', 'a', '1', 'it''s', 'a\\\\b')", below(7)),
        made("ENUM('👍', 'b', '🎉', '?') CHARSET utf8mb4 COLLATE utf8mb4_bin", below(5)),
        made("ENUM('é', 'a', 'A') CHARSET latin1", below(4)),
        made("ENUM('z', 'a') CHARSET binary", below(3)),
        made("SET('z', '🎉', 'a', '👍') CHARSET utf8mb4 COLLATE utf8mb4_bin", below(16)),
        made(&format!("SET({})", members.join(", ")), wide),
        codes("BINARY(3)", "00 20 41 FF"),
        codes("VARBINARY(3)", "00 20 41 FF"),
        prefixed("(2)", codes("BLOB", "00 20 41 FF")),
        text("VARCHAR(4)", 0, letters),
        text("CHAR(4) COLLATE utf8mb4_general_ci", 0, letters),
        text("VARCHAR(4) COLLATE utf8mb4_bin", 0, "aA \t🎉👍"),
        text("VARCHAR(4) COLLATE latin1_german2_ci", 0, letters),
        text("VARCHAR(4) COLLATE utf16_unicode_ci", 0, letters),
        text("VARCHAR(4) CHARSET gbk", 0, "a中文\\"),
        // Of the two codes for each of these characters, the server would never choose these.
        codes("VARCHAR(4) CHARSET cp932", "41 B1 8790 EEE0 FA54 889F"),
        text("VARCHAR(240) COLLATE utf8mb4_unicode_ci", 236, letters),
        prefixed("(2)", text("VARCHAR(9) COLLATE utf8mb4_unicode_ci", 0, letters)),
        prefixed("(240)", text("TEXT COLLATE utf8mb4_unicode_ci", 237, letters)),
    ];
    if flavor == Flavor::MariaDb {
        types.extend([
            made("UUID", |random| {
                let (time, version, node) = (random.u8(..), random.u8(1..8), random.u8(..));
                format!("'{time:08x}-0000-{version}000-8000-{node:012x}'")
            }),
            among("INET4", "0.0.0.0|9.0.0.1|10.0.0.1|255.255.255.255"),
            among("INET6", "::|::1|::1.2.3.4|::ffff:1.2.3.4|2001:db8::|ffff::"),
        ]);
    }
    types
}

/// A key as a target may hold it, whose columns have other types.
fn as_held(table: &Table, key: &Row) -> Row {
    let texts: Vec<_> = key.iter().map(|value| value.to_string()).collect();
    let kinds = table.key.iter().map(|part| &table.columns[part.column].kind);
    Row::of(key.iter().zip(&texts).zip(kinds).map(|((value, text), kind)| match value {
        Value::Float32(_) => Value::Float(text.parse().unwrap()),
        Value::Int(_) if matches!(kind, Kind::Decimal { .. }) => Value::Decimal(text),
        Value::Bool(truth) => Value::Int(truth.into()),
        Value::Text(_) | Value::Bytes(_) => value,
        _ => Value::Text(text),
    }))
}

/// Cuts ranges as the copier does, and reads each in pages that may end before it.
async fn in_random_pages(
    driver: &dyn Driver,
    table: &Table,
    random: &mut fastrand::Rng,
) -> Vec<Row> {
    let (mut after, mut rows) = (None, Vec::<Row>::new());
    while rows.len() < 100 {
        let mut range = KeyRange { after, through: None };
        let first = FirstRows { table, range: &range, rows: random.usize(1..7) };
        range.through = driver.nth_key(first).await.unwrap();
        let first = FirstRows { table, range: &range, rows: random.usize(1..7) };
        let page = driver.read_page(first, 1 << 20).await.unwrap();
        let last = page.rows.last().filter(|_| page.more);
        after = last.map(|row| row.pick(&table.key_columns())).or(range.through);
        rows.extend(page.rows.into_rows());
        if after.is_none() {
            break;
        }
    }
    rows
}

fn random_keys_are_paged_once_and_found_again(server: &Server) {
    let mut random = fastrand::Rng::with_seed(4);
    let (types, database) = (key_types(server.flavor), server.database(""));
    let mut session = database.session();
    session.sql("SET sql_mode = 'ALLOW_INVALID_DATES'");
    let mut definitions = Vec::new();
    for (at, own) in types.iter().chain(&types).enumerate() {
        let mut key = vec![own];
        if at >= types.len() {
            let other = if random.bool() { &types[0] } else { random.choice(&types).unwrap() };
            key.insert(random.usize(..2), other);
        }
        // A MyISAM table is not stored in the order of its key, so the server sorts its rows.
        let engine = if at < types.len() && random.bool() { "MyISAM" } else { "InnoDB" };
        let columns = key.iter().zip(0..).map(|(it, at)| format!("k{at} {} NOT NULL", it.0));
        let parts = key.iter().zip(0..).map(|(it, at)| {
            format!(
                "k{at}{}{}",
                it.1,
                if engine == "InnoDB" && random.bool() { " DESC" } else { "" }
            )
        });
        let (columns, parts) =
            (Vec::from_iter(columns).join(", "), Vec::from_iter(parts).join(", "));
        let definition = format!("(n INT, {columns}, PRIMARY KEY ({parts})) ENGINE = {engine}");
        let rows = (0..20).map(|n| {
            format!("({n}, {})", Vec::from_iter(key.iter().map(|it| it.2(&mut random))).join(", "))
        });
        let (name, rows) = (format!("t{at:03}"), Vec::from_iter(rows).join(", "));
        session.sql(&format!(
            "CREATE TABLE {name} {definition}; INSERT IGNORE INTO {name} VALUES {rows}"
        ));
        definitions.push((definition, session.sql(&format!("SELECT n FROM {name} ORDER BY n"))));
    }
    let (driver, mut faults) = (database.driver(), Vec::new());
    block_on(async {
        let catalog = driver.catalog().await.unwrap();
        assert_eq!(catalog.tables.len(), definitions.len());
        for (table, (definition, numbers)) in catalog.tables.iter().zip(&definitions) {
            assert!(numbers.len() > 1, "{definition}");
            let mut backwards = Table::clone(table);
            backwards.key.iter_mut().for_each(|part| part.descending = !part.descending);
            let (key, mut rows) = (table.key_columns(), Vec::new());
            for table in [table, &backwards] {
                rows = in_random_pages(&*driver, table, &mut random).await;
                let mut read = Vec::from_iter(rows.iter().map(|it| it.view().get(0).to_string()));
                read.sort_by_key(|number| number.parse::<u8>().unwrap());
                if read != *numbers {
                    faults.push(format!("{definition}: paged {read:?} of {numbers:?}"));
                }
            }
            let keys = Vec::from_iter(rows.iter().map(|row| row.view().pick(&key)));
            let held = Vec::from_iter(keys.iter().map(|key| as_held(table, key)));
            let batches = keys.chunks(1).zip(rows.chunks(1)).chain([(&held[..], &rows[..])]);
            for (keys, rows) in batches {
                let found = driver.read_where(table, &key, keys).await.unwrap();
                let lost = rows.iter().filter(|row| !found.contains(row));
                faults.extend(lost.map(|row| format!("{definition}: lost {}", row.view())));
            }
        }
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn rows_too_large_to_sort_are_paged(server: &Server) {
    let fill = |table: &str| {
        format!(
            "INSERT INTO {table} VALUES ('c', '[]'), ('a', JSON_ARRAY(REPEAT('x', 9000000))), ('b', '[]')"
        )
    };
    let database = server.database(&format!(
        "SET sql_log_bin = 0;
         CREATE TABLE p (path VARCHAR(300), body JSON, PRIMARY KEY (path(100))); {};
         CREATE TABLE q (path VARCHAR(9) PRIMARY KEY, body JSON) ENGINE = MyISAM; {}",
        fill("p"),
        fill("q")
    ));
    let driver = database.driver();
    block_on(async {
        for table in driver.catalog().await.unwrap().tables {
            let first = FirstRows { table: &table, range: &KeyRange::default(), rows: 9 };
            let page = driver.read_page(first, usize::MAX).await.unwrap();
            let paths = Vec::from_iter(page.rows.iter().map(|row| row.get(0)));
            assert_eq!(paths, ["a", "b", "c"].map(Value::Text));
        }
    });
}

fn a_key_that_cannot_be_looked_up_is_an_error(server: &Server) {
    let database = server.database("CREATE TABLE t (n BIGINT PRIMARY KEY, d DATE, s CHAR(9))");
    let driver = database.driver();
    block_on(async {
        let table = &driver.catalog().await.unwrap().tables[0];
        for (column, value) in [
            (0, Value::Float(1e18)),
            (0, Value::Text("seven")),
            (1, Value::Int(20_240_101)),
            (1, Value::Text("yesterday")),
            (2, Value::Float(1.5)),
        ] {
            let fault = driver.read_where(table, &[column], &[Row::of([value])]).await.unwrap_err();
            assert!(fault.to_string().contains("cannot look up"), "{fault}");
        }
    });
}

fn texts_have_one_key_if_their_collation_finds_them_equal(server: &Server) {
    let database = server.database(
        "CREATE TABLE t (a CHAR(9) COLLATE utf8mb4_unicode_ci, b CHAR(9) COLLATE latin1_general_cs)",
    );
    let driver = database.driver();
    block_on(async {
        let table = &driver.catalog().await.unwrap().tables[0];
        for (column, ignores_case) in table.columns.iter().zip([true, false]) {
            let keys = driver.collation_keys(column, &["Ops", "ops", "", "中"]).await.unwrap();
            assert_eq!((keys.len(), keys[0] == keys[1]), (4, ignores_case));
            assert_ne!(keys[1], keys[2]);
        }
    });
}
