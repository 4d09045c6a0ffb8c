//! What the old database does not take, and what happens behind the job's back.

use super::{cut_over, cutback, says};
use crate::schema::rig::{Dialect, Engine, Source};

#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn a_value_is_never_changed_and_a_row_never_overwritten() {
    let source = Source::new(
        Engine::MySql,
        "CREATE TABLE tags (name VARCHAR(9) PRIMARY KEY, price DECIMAL(5,2), seen DATETIME, word VARCHAR(9) CHARSET latin1);
         INSERT INTO tags (name, price) VALUES ('a', 1), ('b', 2), ('c', 3)",
    );
    let job = cut_over(&source, Dialect::GoogleSql, "");
    // The application's schema may let in what MySQL takes for the same key.
    for index in
        job.catalog("index_name", "indexes", "table_name = 'tags' AND index_type = 'INDEX'")
    {
        job.target.alter(&format!("DROP INDEX {index}"));
    }
    job.target.execute("UPDATE tags SET price = CASE name WHEN 'b' THEN NUMERIC '2.005' ELSE price + 1 END WHERE TRUE");
    job.target.execute(
        "INSERT INTO tags (name, price, seen, word) VALUES ('A', 9, NULL, NULL),
         ('d', 4, '2027-01-01T00:00:00.5Z', NULL), ('e', 5, NULL, '東'), ('f', 6, NULL, 'é')",
    );
    let ledger = job.call("reverse --json").expect(3).json();
    assert_eq!([&ledger["read"], &ledger["applied"], &ledger["severe"]], [7, 3, 4]);
    let prices = || source.sql("SELECT name, price FROM tags ORDER BY name").join(" ");
    assert_eq!(prices(), "a|2.00 b|2.00 c|4.00 f|6.00");
    let dlq = |action| job.project.run(&["dlq", action, "pipeline.toml", "--json"]);
    says(says(dlq("show"), "`price` (decimal(5,2))"), "`seen` (datetime)");
    says(cutback(&job).expect(3), "does not equal Spanner");

    job.target.execute("DELETE FROM tags WHERE name IN ('A', 'e')");
    assert_eq!(job.call("reverse --json").expect(3).json()["severe"], 2);
    source.sql("ALTER TABLE tags MODIFY price DECIMAL(6,3), MODIFY seen DATETIME(6)");
    assert_eq!(dlq("replay").expect(0).json()["severe"], 0);
    assert_eq!(prices(), "a|2.000 b|2.005 c|4.000 d|4.000 f|6.000");
    cutback(&job).expect(0);
}

#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn what_stays_behind_is_neither_written_nor_compared() {
    let source = Source::new(
        Engine::MySql,
        "CREATE TABLE t (id BIGINT PRIMARY KEY, n BIGINT, pin BIGINT DEFAULT 0, seen BIGINT, word VARCHAR(9));
         CREATE TABLE drafts (id BIGINT PRIMARY KEY); CREATE TABLE tags (id BIGINT PRIMARY KEY);
         CREATE TABLE kept (id BIGINT PRIMARY KEY, t BIGINT,
             CONSTRAINT loose FOREIGN KEY (t) REFERENCES t (id) ON DELETE CASCADE);
         INSERT INTO t VALUES (1, 1, 11, 1, 'longer'), (2, 2, 22, 2, 'longer'), (3, 3, 3, 3, '');
         INSERT INTO tags VALUES (1); INSERT INTO kept VALUES (1, 3)",
    );
    let mapping = "[mapping]\ndrop_tables = ['kept']
        [mapping.tables.t]
        drop_columns = ['pin']
        computed.twice = 'n * 2'
        column_types.word = 'STRING(4)'
        column_rules.word = ['truncate']";
    let job = cut_over(&source, Dialect::GoogleSql, mapping);
    job.edit("[rollback]", "[rollback]\nleave = ['drafts', 't.seen']");
    job.target.execute("INSERT INTO drafts (id) VALUES (1)");
    job.target.execute("UPDATE t SET n = 5, seen = 5 WHERE id = 1");
    job.target.execute("DELETE FROM t WHERE id >= 2");
    job.target.execute("INSERT INTO t (id, n, seen) VALUES (2, 6, 6)");
    job.call("reverse").expect(0);
    assert_eq!(source.sql("SELECT * FROM t ORDER BY id"), ["1|5|11|1|longer", "2|6|0|NULL|NULL"]);
    assert_eq!(source.sql("SELECT COUNT(*) FROM drafts"), ["0"]);

    source.sql("ALTER TABLE t MODIFY n DECIMAL(30)");
    says(job.call("reverse").expect(3), "DDL may have changed values of `t`");
    source.sql("ALTER TABLE t MODIFY n BIGINT; DROP TABLE tags");
    says(cutback(&job).expect(3), "table tags: no table of the old database goes to it");
    job.edit("'drafts'", "'drafts', 'tags'");
    says(cutback(&job).expect(3), "foreign key loose: rows break it");
    source.sql("DELETE FROM kept");
    cutback(&job).expect(0);
    says(job.cutover().expect(1), "was cut back");
}

fn notices(engine: Engine) {
    let source = Source::new(
        engine,
        "CREATE TABLE t (id BIGINT PRIMARY KEY, n BIGINT); INSERT INTO t VALUES (1, 1)",
    );
    let job = cut_over(&source, Dialect::GoogleSql, "");
    job.target.execute("INSERT INTO t (id, n) VALUES (2, 2)");
    job.call("reverse").expect(0);

    source.sql("UPDATE t SET n = 7 WHERE id = 1");
    says(job.call("reverse").expect(3), "something else wrote to `t`");
    says(job.call("status").expect(3), "something else wrote to `t`");
    says(cutback(&job).expect(3), "id=1");
    job.target.execute("UPDATE t SET n = 1 WHERE id = 1");
    job.call("reverse").expect(3);
    job.call("verify").expect(0);
    job.call("reverse").expect(0);

    job.target.alter(
        "ALTER TABLE t ADD COLUMN more INT64; CREATE TABLE fresh (id INT64) PRIMARY KEY (id)",
    );
    job.target.execute("UPDATE t SET more = 5 WHERE id = 2");
    let mut reversed = job.call("reverse").expect(3);
    for words in
        ["`t` was altered", "t.more", "table fresh", "unknown_column", "to the old database, or"]
    {
        reversed = says(reversed, words);
    }
    source.sql("ALTER TABLE t ADD COLUMN more BIGINT");
    job.project.run(&["dlq", "replay", "pipeline.toml"]).expect(0);
    assert_eq!(source.sql("SELECT more FROM t ORDER BY id"), ["NULL", "5"]);
    says(cutback(&job).expect(3), "table fresh");

    let stream =
        job.target.rows("SELECT change_stream_name FROM information_schema.change_streams");
    job.target.alter(&format!("ALTER CHANGE STREAM {} SET FOR fresh", stream[0]));
    says(job.call("reverse").expect(2), "no longer has every change of `t`");
    says(job.call("status").expect(3), "lacked changes of `t`");
    job.target.alter(&format!("DROP CHANGE STREAM {}", stream[0]));
    says(job.call("reverse").expect(2), "it was dropped");
    says(job.call("status").expect(3), "Next: `spanferry cleanup");
}

#[test]
#[ignore = "needs MariaDB and the Spanner emulator"]
fn other_writers_and_schema_changes_are_shown_with_mariadb() {
    notices(Engine::MariaDb);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn other_writers_and_schema_changes_are_shown_with_postgresql() {
    notices(Engine::Postgres);
}
