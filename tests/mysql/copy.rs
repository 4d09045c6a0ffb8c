//! The copy: resuming, keyless tables, failures, limits and shards.

use super::migration::{Migration, assert_says};
use super::server::{MARIADB, MYSQL, Server, numbers};
use crate::support::wait_for;

on_both_servers!(a_keyless_table_keeps_its_duplicates);

fn table(name: &str, rows: u32) -> String {
    format!(
        "CREATE TABLE {name} (id INT PRIMARY KEY, v INT); INSERT INTO {name} SELECT n, n FROM {};",
        numbers(rows)
    )
}

#[test]
#[ignore = "needs MySQL"]
fn a_killed_copy_resumes_and_reads_no_row_twice() {
    let job = Migration::new(&MYSQL, &(table("small", 5) + &table("large", 1_000)));
    job.configure("max_rows_per_second = 100\nmax_connections = 1\nnewest_first = true");
    let running = job.follow();
    wait_for("a part of the copy to be saved and shown", || {
        let status = job.status();
        let copying = status["progress"]["copying"].as_array().cloned().unwrap_or_default();
        let large = copying.iter().find(|table| table["table"] == "large");
        status["applied"].as_u64() > Some(50)
            && large.is_some_and(|large| large["rows"] != 0 && large["eta_seconds"].is_number())
    });
    drop(running);
    assert_eq!(job.target.rows("SELECT MAX(id), MIN(id) > 1 FROM large"), ["1000|true"]);

    // What has finished is not read again, so these do not arrive.
    job.source
        .sql("SET sql_log_bin = 0; UPDATE small SET v = 0; UPDATE large SET v = 0 WHERE id = 1000");
    job.configure("");
    assert_eq!(job.run()["read"], 1_005);
    assert_eq!(job.target.rows("SELECT COUNT(*), COUNTIF(id = v) FROM large"), ["1000|1000"]);
    assert_eq!(job.target.rows("SELECT COUNTIF(id = v) FROM small"), ["5"]);
}

#[test]
#[ignore = "needs MySQL"]
fn close_and_far_keys_are_each_read_once_from_either_end() {
    let far = "INSERT INTO t VALUES (-2147483648, 0), (5000, 0), (5001, 0), (2147483647, 0)";
    for newest_first in [false, true] {
        let job = Migration::new(&MYSQL, &(table("t", 90) + far));
        job.configure(&format!("page_rows = 4\nnewest_first = {newest_first}"));
        assert_eq!(job.converge("")["read"], 94);
    }
}

/// A copy that is held back has one cursor, as every copy of release 6ab4492 had.
#[test]
#[ignore = "needs MySQL"]
fn a_copy_that_began_with_one_cursor_goes_on_in_stripes_and_is_totalled_in_ranges() {
    let job = Migration::new(&MYSQL, &table("t", 1_000));
    job.configure("max_rows_per_second = 100");
    let running = job.follow();
    wait_for("a part of the copy to be saved", || job.status()["applied"].as_u64() > Some(0));
    drop(running);
    job.configure("page_rows = 30");
    assert_eq!(job.converge("")["read"], 1_000);
    let report = job.command(&["verify", "--json"]).expect(0).json();
    let sum = serde_json::json!({"name": "sum of v", "source": "500500", "target": "500500"});
    assert!(report["tables"][0]["totals"].as_array().unwrap().contains(&sum), "{report}");
}

#[test]
#[ignore = "needs MySQL"]
fn a_writers_locks_do_not_hold_the_copy_back() {
    let job = Migration::new(&MYSQL, &table("t", 50));
    job.configure("page_rows = 7");
    let mut writer = job.source.session();
    writer.sql("BEGIN; UPDATE t SET v = 0");
    job.converge("");
    writer.sql("COMMIT");
    job.converge("");
}

fn a_keyless_table_keeps_its_duplicates(server: &Server) {
    let job = Migration::new(
        server,
        "CREATE TABLE t (a INT UNIQUE, b VARCHAR(9));
         INSERT INTO t VALUES (NULL, 'same'), (NULL, 'same'), (1, 'x'), (2, 'y'), (3, 'z')",
    );
    assert_says(&job.command(&["check"]).expect(0), &["one connection reads it whole"]);
    job.converge("");
    job.converge("DELETE FROM t WHERE b = 'same' LIMIT 1; UPDATE t SET b = 'new' WHERE a = 2");
    let running = job.follow();
    job.source.sql("TRUNCATE t; INSERT INTO t VALUES (NULL, NULL), (NULL, NULL)");
    job.wait_until_equal(&running);
}

#[test]
#[ignore = "needs MariaDB"]
fn every_table_is_tried_and_every_failure_is_reported() {
    let source = MARIADB.database(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY) WITH SYSTEM VERSIONING; INSERT INTO a VALUES (1);
         CREATE TABLE b (id INT PRIMARY KEY, body TEXT COMPRESSED); INSERT INTO b VALUES (2, 'x'); {}",
        table("c", 3)
    ));
    let job = Migration::bare(source);
    job.target.alter(
        "CREATE TABLE a (id INT64) PRIMARY KEY (id); CREATE TABLE b (id INT64, body STRING(MAX)) PRIMARY KEY (id);
         CREATE TABLE c (id INT64, v INT64) PRIMARY KEY (id)",
    );
    job.configure("fail_fast = true");
    assert_says(&job.command(&["run"]).expect(1), &["cannot copy `a`"]);

    job.configure("");
    let causes = ["cannot copy `a`", "DROP SYSTEM VERSIONING", "cannot copy `b`", "COMPRESSED"];
    assert_says(&job.command(&["run"]).expect(1), &causes);
    assert_eq!(job.target.rows("SELECT id FROM c ORDER BY id"), ["1", "2", "3"]);
    job.converge("ALTER TABLE a DROP SYSTEM VERSIONING; ALTER TABLE b MODIFY body TEXT");
}

#[test]
#[ignore = "needs MySQL"]
fn page_verification_finds_a_row_that_the_target_does_not_hold() {
    let tables = table("t", 30)
        + "CREATE TABLE j (id INT PRIMARY KEY, j JSON); INSERT INTO j VALUES (1, '{\"bb\": 1.0, \"c\": 2}')";
    let job = Migration::new(&MYSQL, &tables);
    job.configure("verify_pages = true\npage_rows = 7");
    job.run();

    // A shadow row from the future keeps the guard from writing one row.
    job.target.execute("UPDATE t SET v = 0 WHERE id = 9");
    job.target.execute("INSERT INTO shadow_t (id, log_lineage, log_transaction, log_row) VALUES (9, 4000000000, 1, 1)");
    assert_says(
        &job.command(&["recopy", "t"]).expect(1),
        &["1 copied rows of `t` are not in the target"],
    );
}

#[test]
#[ignore = "needs MySQL"]
fn a_users_query_holds_the_copy_back_but_not_the_log() {
    let job = Migration::new(&MYSQL, &table("t", 3));
    let load = MYSQL.database("CREATE TABLE busy (level INT); INSERT INTO busy VALUES (1)");
    job.configure(&format!("throttle_query = \"SELECT level FROM {}.busy\"", load.name));
    let running = job.follow();
    wait_for("the throttle", || {
        job.status()["progress"]["warnings"].to_string().contains("throttle_query")
    });
    job.source.sql("INSERT INTO t VALUES (9, 9)");
    wait_for("the logged row alone", || job.target.rows("SELECT id FROM t") == ["9"]);
    load.sql("UPDATE busy SET level = 0");
    job.wait_until_equal(&running);
    wait_for("the lag to show", || job.status()["progress"]["lag_seconds"] == 0.0);
}

#[test]
#[ignore = "needs MySQL and MariaDB"]
fn shards_merge_by_a_shard_column_and_never_touch_each_others_rows() {
    let tables = "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1), (2);
        CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE);
        INSERT INTO c VALUES (10, 1), (20, 2); CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (5)";
    let (job, west) = (Migration::bare(MYSQL.database(tables)), MARIADB.database(tables));
    job.write_source(&format!(
        "shards = [{{ name = \"east\", url = \"{}\" }}, {{ name = \"west\", url = \"{}\" }}]\n\
         [mapping]\nshard_column = \"shard\"",
        job.source.url(),
        west.url()
    ));
    job.command(&["schema", "--apply"]).expect(0);
    job.run();
    job.source.sql("DELETE FROM p WHERE id = 1; TRUNCATE t");
    west.sql("DELETE FROM p WHERE id = 2; INSERT INTO t VALUES (6)");
    job.run();
    job.command(&["recopy", "c"]).expect(0);
    assert_eq!(job.target.rows("SELECT shard, id FROM c ORDER BY id"), ["west|10", "east|20"]);
    assert_eq!(job.target.rows("SELECT shard, id FROM t ORDER BY id"), ["west|5", "west|6"]);
}
