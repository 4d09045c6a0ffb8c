//! `verify`.

use serde_json::json;

use super::{SHOP, named, while_written};
use crate::postgres::{Database, Migration};
use crate::support::{Spanner, wait_for};

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn each_fault_is_named_and_repaired() {
    let it = Migration::new(SHOP);
    it.run();
    it.target.execute("UPDATE people SET name = '<b>', visits = 9 WHERE id = 7");
    it.target.execute("DELETE FROM items WHERE person = 2 AND line = 1");
    it.target.execute("INSERT INTO items (person, line) VALUES (2, -1)");
    let report = it.call("verify --json").expect(3).json();
    assert_eq!(
        named(&report),
        [
            "items extra person=2, line=-1",
            "items missing person=2, line=1",
            "people different id=7"
        ]
    );
    assert_eq!(
        report["tables"][1]["listed"][0]["columns"],
        json!([
            {"column": "name", "source": "\"p7\"", "target": "\"<b>\""},
            {"column": "visits", "source": "0", "target": "9"},
        ])
    );
    let page = std::fs::read_to_string(it.project.path("state/verify.html")).unwrap();
    assert!(page.contains("&#60;b&#62;") && !page.contains("<b>") && !page.contains("http"));
    assert_eq!(it.call("verify --json --table people").expect(3).json()["mismatches"], 1);
    it.call("verify --table peple").expect(2).says("did you mean `people`");

    let report = it.call("verify --json --repair").expect(0).json();
    assert_eq!([&report["mismatches"], &report["repaired"], &report["rows"]], [0, 3, 150]);
    it.assert_same("SELECT id, name, visits FROM people ORDER BY id");
    it.assert_same("SELECT person, line FROM items ORDER BY person, line");
    let sum = json!({"name": "sum of price", "source": "150", "target": "150"});
    assert!(report["tables"][0]["totals"].as_array().unwrap().contains(&sum), "{report}");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn under_writes_it_finds_the_fault_and_nothing_else() {
    let it = Migration::new(SHOP);
    let _job = it.follow();
    it.target.execute("UPDATE people SET name = '?' WHERE id = 45");
    while_written(&it, || {
        assert_eq!(named(&it.call("verify --json").expect(3).json()), ["people different id=45"]);
        assert_eq!(it.call("verify --json --repair").expect(0).json()["repaired"], 1);
    });
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_mapping_is_honoured() {
    let source = Database::create(
        "CREATE TABLE t (id uuid PRIMARY KEY, n int, secret text); CREATE TABLE log (id int PRIMARY KEY);
         CREATE TABLE u (id int PRIMARY KEY, n int); INSERT INTO u VALUES (1, 1), (2, 2);
         INSERT INTO t SELECT md5(n::text)::uuid, n, 'x' FROM generate_series(1, 4) n",
    );
    let target = Spanner::create(
        "CREATE TABLE kept (id STRING(36), m INT64, twice INT64, own BOOL) PRIMARY KEY (id);
         CREATE TABLE u (id INT64, n INT64) PRIMARY KEY (id)",
    );
    let it = Migration::between(source, target);
    it.configure(
        "postgres",
        "[mapping]\ndrop_tables = ['log']\n[mapping.tables.t]\nrename = 'kept'\nfilter = 'n > 1'\n\
         drop_columns = ['secret']\nrename_columns = { n = 'm' }\ncomputed = { twice = 'n * 2' }\n\
         [mapping.tables.u]\ncomputed = { id = 'id + 100' }",
    );
    it.run();
    it.target.execute("UPDATE kept SET own = true WHERE true");
    it.call("verify").expect(0);
    let filtered = it.source.execute("SELECT id FROM t WHERE n = 1").remove(0);
    it.target.execute(&format!("INSERT INTO kept (id) VALUES ('{filtered}'), ('no uuid')"));
    it.target.execute("UPDATE u SET n = 0 WHERE id = 101");
    assert_eq!(
        named(&it.call("verify --json").expect(3).json()),
        [
            &format!("kept extra id=\"{filtered}\""),
            "kept extra id=\"no uuid\"",
            "u different id=101"
        ]
    );
    it.call("verify --repair --table t").expect(0);
    assert_eq!(it.target.rows("SELECT m, twice FROM kept ORDER BY m"), ["2|4", "3|6", "4|8"]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_table_without_a_key_is_compared_by_contents() {
    let it = Migration::new("CREATE TABLE t (word text); INSERT INTO t VALUES ('a'), ('a'), ('b')");
    it.run();
    it.target.execute(
        "UPDATE t SET word = 'b' WHERE synth_id = (SELECT MIN(synth_id) FROM t WHERE word = 'a')",
    );
    assert_eq!(
        named(&it.call("verify --json").expect(3).json()),
        ["t extra word=\"b\"", "t missing word=\"a\""]
    );
    it.call("verify --repair").expect(0);
    it.assert_same("SELECT word FROM t ORDER BY word");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_key_that_is_parsed_is_not_taken_for_an_extra_row() {
    let source =
        Database::create("CREATE TABLE t (id text PRIMARY KEY); INSERT INTO t VALUES ('01')");
    let it =
        Migration::between(source, Spanner::create("CREATE TABLE t (id INT64) PRIMARY KEY (id)"));
    it.configure("postgres", "[mapping.tables.t]\ncolumn_rules = { id = ['any_spelling'] }");
    it.run();
    assert_eq!(it.call("verify --json --repair").expect(0).json()["repaired"], 0);
    // Without the rule the source's row has no key, and may be this one.
    it.configure("postgres", "");
    it.call("verify --repair").expect(3);
    assert_eq!(it.target.rows("SELECT id FROM t"), ["1"]);
}

/// Each of them finds the row that it wants there.
#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn two_rows_that_become_one_are_a_mismatch() {
    let source = Database::create(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (5), (6);
         CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (5), (7);
         CREATE TABLE parsed (id text PRIMARY KEY); INSERT INTO parsed VALUES ('7'), ('007'), ('08');
         CREATE TABLE narrow (a int, b int, PRIMARY KEY (a, b)); INSERT INTO narrow VALUES (1, 1), (1, 2);
         CREATE TABLE cut (a int, b int, PRIMARY KEY (a, b)); INSERT INTO cut VALUES (1, 1), (1, 2)",
    );
    let target = Spanner::create(
        "CREATE TABLE t (id INT64) PRIMARY KEY (id); CREATE TABLE parsed (id INT64) PRIMARY KEY (id);
         CREATE TABLE narrow (a INT64, b INT64) PRIMARY KEY (a); CREATE TABLE cut (a INT64) PRIMARY KEY (a)",
    );
    for rows in [
        "t (id) VALUES (5), (6), (7)",
        "parsed (id) VALUES (7), (8)",
        "narrow (a, b) VALUES (1, 2)",
        "cut (a) VALUES (1)",
    ] {
        target.execute(&format!("INSERT INTO {rows}"));
    }
    let it = Migration::between(source, target);
    it.configure(
        "postgres",
        "[mapping.tables.u]\nrename = 't'\n[mapping.tables.parsed]\ncolumn_rules = { id = ['any_spelling'] }
         [mapping.tables.narrow]\nsource_key = ['a']
         [mapping.tables.cut]\nsource_key = ['a']\ndrop_columns = ['b']",
    );
    let found = it
        .call("verify --json --no-totals")
        .expect(3)
        .says("id=5 of `t` and id=5 of `u` both become");
    assert_eq!(
        named(&found.json()),
        ["cut different a=1", "narrow different a=1", "parsed different id=7", "t different id=5"]
    );
}

/// The index is searched in another order than it was built in, as after a change of collation.
#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_row_that_is_not_found_by_its_key_is_neither_extra_nor_equal() {
    let it = Migration::new(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 9)",
    );
    it.run();
    it.source.execute(&format!(
        "ALTER DATABASE {} SET enable_seqscan = off;
         UPDATE pg_index SET indoption = '3' WHERE indexrelid = 't_pkey'::regclass",
        it.source.name
    ));
    assert_eq!(it.source.execute("SELECT id FROM t WHERE id = 2"), [""; 0]);
    it.call("verify --repair").expect(3).says("does not find it by that key");
    assert_eq!(it.target.rows("SELECT COUNT(*) FROM t"), ["9"]);
    it.target.execute("DELETE FROM t WHERE true");
    it.call("verify --no-totals").expect(3).says("does not find it by that key");
    it.call("cutover").expect(3).says("`t` was not compared");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_killed_verification_goes_on_and_names_every_row() {
    let it = Migration::new(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 44000)",
    );
    let first = it.start("verify");
    wait_for("a save", || it.project.path("state/verify/unfinished.json").exists());
    drop(first);
    // The first rows were judged before the kill, and are not read again.
    it.source.execute("DELETE FROM t WHERE id = 1");
    let report = it.call("verify --json").expect(3).says("cut short").json();
    assert_eq!(report["resumed"], true);
    let page = std::fs::read_to_string(it.project.path("state/verify.html")).unwrap();
    assert!(page.contains("went on from a verification that was cut short"));
    assert!(page.contains("<code>--restart</code>") && !page.contains('`'));
    assert_eq!([&report["rows"], &report["mismatches"]], [44_000, 44_000]);
    let files = report["tables"][0]["overflow"].as_array().unwrap().iter();
    let files = files.map(|file| std::fs::read_to_string(file.as_str().unwrap()).unwrap());
    assert_eq!(
        named(&report).len() + files.map(|text| text.lines().count()).sum::<usize>(),
        44_000
    );
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_remapped_key_is_compared_by_column_and_repaired_under_writes() {
    let it = Migration::with(
        SHOP,
        "[mapping]\ndrop_tables = ['items']\n[mapping.tables.people]\ncomputed = { id = 'id + 100' }",
    );
    let job = it.follow();
    it.target.execute("UPDATE people SET name = '?' WHERE id = 145");
    it.target.execute("DELETE FROM people WHERE id = 146");
    it.target.execute("INSERT INTO people (id, visits) VALUES (7, 0)");
    while_written(&it, || {
        let report = it.call("verify --json").expect(3).says("\"column\"").json();
        assert_eq!(
            named(&report),
            ["people different id=145", "people extra id=7", "people missing id=146"]
        );
        let listed = report["tables"][0]["listed"].as_array().unwrap();
        let different = listed.iter().find(|it| it["kind"] == "different").unwrap();
        assert_eq!(different["columns"][0]["column"], "name");
        // No key of the source leads to the extra row.
        assert_eq!(
            named(&it.call("verify --json --repair").expect(3).json()),
            ["people extra id=7"]
        );
    });
    assert_eq!(job.exited(), None);
    assert_eq!(
        it.target.rows("SELECT name FROM people WHERE id IN (145, 146) ORDER BY id"),
        ["p45", "p46"]
    );
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_row_that_the_job_has_yet_to_copy_again_is_no_mismatch() {
    let it =
        Migration::new("CREATE UNLOGGED TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let _job = it.follow();
    for _ in 0..2 {
        it.source.execute("UPDATE t SET id = id + 1");
        it.call("verify").expect(0);
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn totals_cover_a_wide_table_in_either_dialect() {
    let columns: String = (0..450).map(|at| format!(", c{at} int DEFAULT {at}")).collect();
    let tables = format!(
        "CREATE TABLE t (id int PRIMARY KEY, word text{columns}); INSERT INTO t VALUES (1, 'né')"
    );
    for target in [Spanner::create(""), Spanner::create_postgresql("")] {
        let it = Migration::between(Database::create(&tables), target);
        it.call("schema --apply").expect(0);
        it.run();
        let report = it.call("verify --json").expect(0).json();
        let totals = report["tables"][0]["totals"].as_array().unwrap();
        for (name, sum) in [("sum of c449", "449"), ("characters of word", "2")] {
            assert!(
                totals.contains(&json!({"name": name, "source": sum, "target": sum})),
                "{name}"
            );
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn totals_are_added_up_from_ranges_of_any_key() {
    let tables = r"CREATE TABLE t (word text, day date, id int, n int, PRIMARY KEY (word, day, id));
        INSERT INTO t SELECT (ARRAY['it''s', 'É\;', 'a', 'B'])[1 + n % 4], DATE '2025-01-01' + n % 3, n, n
          FROM generate_series(1, 95) n";
    let by_hand = "CREATE TABLE t (word STRING(MAX), day DATE, id INT64, n INT64) \
        PRIMARY KEY (word DESC, day, id DESC)";
    for (target, is_made) in
        [(Spanner::create(by_hand), true), (Spanner::create_postgresql(""), false)]
    {
        let it = Migration::between(Database::create(tables), target);
        if !is_made {
            it.call("schema --apply").expect(0);
        }
        it.run();
        it.configure("postgres", "page_rows = 1");
        let report = it.call("verify --json").expect(0).json();
        let totals = report["tables"][0]["totals"].as_array().unwrap();
        for (name, sum) in [("rows", "95"), ("sum of n", "4560")] {
            assert!(
                totals.contains(&json!({"name": name, "source": sum, "target": sum})),
                "{report}"
            );
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn totals_count_characters_in_a_database_without_an_encoding() {
    let other = Database::create("");
    let source = Database { name: format!("{}_ascii", other.name), ..other };
    let create = format!("CREATE DATABASE {} ENCODING 'SQL_ASCII' TEMPLATE template0", source.name);
    other.execute(&create);
    source
        .execute("CREATE TABLE t (id int PRIMARY KEY, word text); INSERT INTO t VALUES (1, 'né')");
    let it = Migration::between(source, Spanner::create(""));
    it.call("schema --apply").expect(0);
    it.run();
    let report = it.call("verify --json").expect(0).json();
    let total = json!({"name": "characters of word", "source": "2", "target": "2"});
    assert!(report["tables"][0]["totals"].as_array().unwrap().contains(&total), "{report}");
}

/// Neither table is in the log, and the job copies each again some seconds after a change.
#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_table_that_never_settles_is_not_compared() {
    let it = Migration::new(
        "CREATE UNLOGGED TABLE keyed (id int PRIMARY KEY, n int); INSERT INTO keyed VALUES (1, 0);
         CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (0)",
    );
    let _job = it.follow();
    let mut writer = it.source.session();
    writer.send(
        "DO $$ BEGIN LOOP UPDATE keyed SET n = n + 1; UPDATE keyless SET n = n + 1; COMMIT;
         PERFORM pg_sleep(0.005); END LOOP; END $$",
    );
    it.source.wait_for_session("query LIKE 'DO %'");
    let verified = it.call("verify --json");
    it.source.execute(
        "SELECT pg_cancel_backend(pid) FROM pg_stat_activity
             WHERE datname = current_database() AND query LIKE 'DO %'",
    );
    writer.end().unwrap_err();
    for table in verified.expect(3).json()["tables"].as_array().unwrap() {
        assert!(table["error"].as_str().is_some_and(|it| it.contains("never settled")), "{table}");
    }
    it.call("verify").expect(0);
}

#[test]
#[cfg(feature = "server")]
#[ignore = "needs PostgreSQL, the Spanner emulator, Chromium and ChromeDriver"]
fn the_report_keeps_spaces_and_never_breaks_a_key() {
    let it = Migration::new(
        "CREATE TABLE t (id bigint PRIMARY KEY, body text);
         INSERT INTO t VALUES (1234567890123456789, 'a b ' || repeat('long', 25))",
    );
    it.run();
    it.target.execute("UPDATE t SET body = REPLACE(body, 'a b', 'a  b') WHERE TRUE");
    it.call("verify").expect(3);
    let address = format!("file://{}", it.project.path("state/verify.html").display());
    let page = crate::control::browser::Browser::open(&it.project, &address);
    page.resize(390, 800);
    let shown =
        "return [...document.querySelectorAll('code')].map((it) => it.innerText.split('long')[0])";
    assert_eq!(page.script(shown), json!(["id=1234567890123456789", "\"a b ", "\"a  b "]));
    assert_eq!(page.script("return document.querySelector('.key').getClientRects().length"), 1);
}
