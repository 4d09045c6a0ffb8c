//! Tables that are not migrated, and what they do to those that are.

use super::migration::{Migration, assert_says};
use super::server::{MYSQL, Server};
use super::statements::copied_after;
use crate::support::block_on;

on_both_servers!(
    a_cascade_from_an_unmigrated_parent_arrives,
    only_what_can_reach_a_child_has_it_copied_again,
    a_merge_table_is_refused_and_writes_through_it_arrive,
    a_table_is_passed_over_only_on_evidence,
);

const ACTS: &str = "ON DELETE CASCADE ON UPDATE CASCADE";

fn a_cascade_from_an_unmigrated_parent_arrives(server: &Server) {
    let other = server.database(&format!(
        "CREATE TABLE g (id INT PRIMARY KEY); INSERT INTO g VALUES (1), (2);
         CREATE TABLE c (id INT PRIMARY KEY, g INT, FOREIGN KEY (g) REFERENCES g (id) {ACTS});
         INSERT INTO c VALUES (1, 1), (2, 1), (3, 1), (4, 2)"
    ));
    let other = &other.name;
    // The parent has the name of its child.
    let job = Migration::new(
        server,
        &format!(
            "CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES {other}.c (id) {ACTS});
             CREATE TABLE d (id INT PRIMARY KEY, c INT, FOREIGN KEY (c) REFERENCES c (id) {ACTS});
             INSERT INTO c VALUES (1, 2), (2, 1), (3, 3), (4, 4); INSERT INTO d SELECT id, id FROM c"
        ),
    );
    job.converge("");
    job.converge(&format!(
        "DELETE FROM {other}.c WHERE id = 1; UPDATE {other}.c SET id = 9 WHERE id = 2"
    ));
    job.converge(&format!("DELETE FROM {other}.g WHERE id = 2"));
    assert_eq!(job.target.rows("SELECT id, p FROM c ORDER BY id"), ["1|9", "3|3"]);
}

fn only_what_can_reach_a_child_has_it_copied_again(server: &Server) {
    let other = server.database(&format!(
        "CREATE TABLE g (id INT PRIMARY KEY, n INT); INSERT INTO g VALUES (1, 1), (2, 2);
         CREATE TABLE `p.q` (id INT PRIMARY KEY, code INT UNIQUE, g INT,
            FOREIGN KEY (g) REFERENCES g (id) {ACTS});
         INSERT INTO `p.q` VALUES (1, 1, 1), (2, 2, 1), (3, 3, 2)"
    ));
    let database = server.database(&format!(
        "CREATE TABLE c (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES {}.`p.q` (code) {ACTS});
         CREATE TABLE d (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES c (id) {ACTS});
         CREATE TABLE e (id INT PRIMARY KEY)",
        other.name
    ));
    for (statements, copied) in [
        ("INSERT INTO g VALUES (3, 3); UPDATE g SET n = 7; UPDATE g SET id = 8 WHERE id = 1", ""),
        ("DELETE FROM `p.q` WHERE id = 1; ALTER TABLE `p.q` ADD x INT", ""),
        ("DELETE FROM g WHERE id = 2", "c d"),
        ("SET binlog_row_image = MINIMAL; DELETE FROM `p.q`", "c d"),
        ("ALTER TABLE `p.q` DROP FOREIGN KEY `p.q_ibfk_1`", "c d"),
    ] {
        let statements = format!("USE {}; {statements}", other.name);
        assert_eq!(copied_after(&database, &statements), copied, "{statements}");
    }
}

#[test]
#[ignore = "needs MySQL"]
fn a_cascade_passes_through_an_excluded_table() {
    let job = Migration::bare(MYSQL.database(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY); INSERT INTO a VALUES (1), (2), (3);
         CREATE TABLE _b (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES a (id) {ACTS});
         CREATE TABLE c (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES _b (id) {ACTS});
         INSERT INTO _b SELECT id FROM a; INSERT INTO c SELECT id FROM a"
    )));
    job.configure("exclude_tables = [\"_b\"]");
    job.command(&["schema", "--apply"]).expect(0);
    job.converge("");
    job.converge("DELETE FROM _b WHERE id = 1");
    job.converge("UPDATE a SET id = 9 WHERE id = 2");
    assert_eq!(job.target.rows("SELECT id FROM c ORDER BY id"), ["3", "9"]);
}

#[test]
#[ignore = "needs MySQL"]
fn a_child_whose_parent_cannot_be_seen_is_refused() {
    let other = MYSQL.database("CREATE TABLE p (id INT PRIMARY KEY)");
    let job = Migration::bare(MYSQL.database(&format!(
        "CREATE TABLE c (id INT PRIMARY KEY, FOREIGN KEY (id) REFERENCES {}.p (id) {ACTS})",
        other.name
    )));
    let name = &job.source.name;
    MYSQL.sql(&format!(
        "CREATE USER {name}; GRANT SELECT ON {name}.* TO {name};
         GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {name}"
    ));
    job.write_source(&format!("url = \"mysql://{name}@127.0.0.1:{}/{name}\"", MYSQL.port));
    job.command(&["schema", "--apply"]).expect(0);
    assert_says(&job.command(&["run"]).expect(1), &["cannot be seen", "GRANT SELECT"]);
}

fn a_merge_table_is_refused_and_writes_through_it_arrive(server: &Server) {
    let job = Migration::new(
        server,
        "CREATE TABLE part (id INT PRIMARY KEY) ENGINE = MyISAM; INSERT INTO part VALUES (1);
         CREATE TABLE _all (id INT PRIMARY KEY) ENGINE = MERGE UNION = (part) INSERT_METHOD = LAST",
    );
    assert_says(&job.command(&["run"]).expect(1), &["MERGE", "exclude_tables"]);
    job.configure("exclude_tables = [\"_all\"]");
    job.converge("");
    job.converge("INSERT INTO _all VALUES (2); DELETE FROM _all WHERE id = 1");
    job.converge("UPDATE _all SET id = 3; DROP TABLE _all");
}

fn a_table_is_passed_over_only_on_evidence(server: &Server) {
    let database = server.database(
        "CREATE TABLE t (id INT PRIMARY KEY); CREATE TABLE _t_gho LIKE t; CREATE TABLE _t_old LIKE t;
         CREATE TABLE _t_ghc (id INT PRIMARY KEY, last_update TIMESTAMP, hint CHAR(9), value TEXT);
         CREATE TABLE _prices_old LIKE t",
    );
    let catalog = block_on(database.driver().catalog()).unwrap();
    assert_eq!(Vec::from_iter(catalog.tables.iter().map(|it| &it.name)), ["_prices_old", "t"]);

    let job = Migration::bare(database);
    job.command(&["schema", "--apply"]).expect(0);
    for command in ["check", "run"] {
        assert_says(&job.command(&[command]).expect(2), &["_t_old", "exclude_tables"]);
    }
    job.configure("tables = [\"*\", \"_t_old\"]");
    job.command(&["schema", "--apply"]).expect(0);
    job.converge("INSERT INTO _t_old VALUES (1)");
    // pt-online-schema-change leaves no mark that this user can see, and its work stops no job.
    let running = job.follow();
    job.source
        .sql("CREATE TABLE _t_new LIKE t; INSERT INTO _t_new VALUES (2); INSERT INTO t VALUES (3)");
    job.wait_until_equal(&running);
    job.source.sql("RENAME TABLE t TO __t_old, _t_new TO t");
    job.wait_until_equal(&running);
    running.signal("TERM");
    running.wait();

    // What it leaves may as well be the user's, so nothing succeeds until the user has said.
    job.source.sql("INSERT INTO t VALUES (4)");
    assert_says(&job.command(&["run"]).expect(2), &["__t_old", "exclude_tables"]);
    assert_eq!(job.target_rows(), ["t: 2", "t: 4"]);
    assert_says(&job.command(&["verify"]).expect(3), &["__t_old: not compared"]);
    job.configure("tables = [\"*\", \"_t_old\"]\nexclude_tables = [\"__t_old\"]");
    job.converge("");
    job.command(&["verify"]).expect(0);
}
