//! Ordered mode, with what MySQL's log leaves out.

use serde_json::{Value as Json, json};

use super::migration::{FILE, Migration};
use super::server::{Flavor, MARIADB, MYSQL, Server, numbers};
use crate::support::wait_for;

on_both_servers!(
    unlogged_cascades_and_swaps_keep_the_target_consistent,
    partial_rows_are_completed_as_of_their_transaction,
    a_column_that_the_log_cannot_spell_is_not_taken_for_unchanged,
    a_partial_row_that_sets_every_column_does_not_hide_its_cascade,
    what_the_log_does_not_tell_lapses_and_returns,
    a_reader_never_sees_half_a_transaction_across_kills,
);

const SHOP: &str = "
    CREATE TABLE p (id INT PRIMARY KEY, code VARCHAR(9) UNIQUE, note TEXT);
    CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE g (id INT PRIMARY KEY, c INT, FOREIGN KEY (c) REFERENCES c (id) ON DELETE SET NULL);
    INSERT INTO p VALUES (1, 'a', 'one'), (2, 'b', 'two'), (3, 'c', 'three');
    INSERT INTO c VALUES (10, 1), (11, 1), (20, 2), (30, 3);
    INSERT INTO g VALUES (100, 10), (200, 20), (300, 30)";

impl Migration<'_> {
    pub fn set_consistency(&self, mode: &str) {
        let file = std::fs::read_to_string(self.project.path(FILE)).unwrap();
        let lines = Vec::from_iter(file.lines().filter(|line| !line.starts_with("consistency")));
        let section = format!("[target]\nconsistency = \"{mode}\"");
        self.project.write(FILE, lines.join("\n").replace("[target]", &section));
    }

    /// How often it has lapsed, for a target that is consistent now.
    #[track_caller]
    pub fn lapses(&self) -> Json {
        let status = self.status();
        assert_eq!(status["consistent"], true, "{status}");
        assert_eq!(
            self.target.rows("SELECT DISTINCT consistent FROM spanferry_positions"),
            ["true"]
        );
        status["consistency"][""]["lapses"].clone()
    }
}

fn ordered<'a>(server: &'a Server, statements: &str) -> Migration<'a> {
    let job = Migration::new(server, statements);
    job.set_consistency("transaction");
    job.converge("");
    job
}

fn unlogged_cascades_and_swaps_keep_the_target_consistent(server: &Server) {
    let job = ordered(server, SHOP);
    let shadows =
        || ["p", "c", "g"].map(|it| job.target.rows(&format!("SELECT id FROM shadow_{it}")));
    let before = shadows();
    job.converge(
        "BEGIN; UPDATE p SET code = 'x' WHERE id = 1; UPDATE p SET code = 'a' WHERE id = 2;
         UPDATE p SET code = 'b' WHERE id = 1; COMMIT;
         BEGIN; UPDATE p SET id = 4 WHERE id = 1; INSERT INTO c VALUES (12, 4);
         INSERT INTO p VALUES (1, 'n', NULL); INSERT INTO c VALUES (13, 1); COMMIT;
         BEGIN; DELETE FROM p WHERE id = 2; INSERT INTO p VALUES (2, 'a', 'again'); COMMIT",
    );
    job.converge("UPDATE p SET id = 5 WHERE id = 4; DELETE FROM p WHERE id = 5");
    assert_eq!((job.lapses(), shadows()), (json!({"start": 1}), before));
    job.command(&["verify"]).expect(0);
}

fn partial_rows_are_completed_as_of_their_transaction(server: &Server) {
    let job = ordered(server, SHOP);
    job.converge(
        "SET SESSION binlog_row_image = MINIMAL; UPDATE p SET code = 'z' WHERE id = 1;
         UPDATE p SET id = 7 WHERE id = 1; UPDATE p SET note = NULL WHERE id = 2; DELETE FROM p WHERE id = 3;
         SET SESSION binlog_row_image = NOBLOB; UPDATE p SET id = 8, code = 'y' WHERE id = 7",
    );
    assert_eq!(job.lapses()["unlogged"].as_u64(), (server.flavor == Flavor::MariaDb).then_some(1));
    job.converge(
        "SET SESSION binlog_row_image = MINIMAL; REPLACE INTO p (id, code) VALUES (8, 'y')",
    );
}

fn a_partial_row_that_sets_every_column_does_not_hide_its_cascade(server: &Server) {
    let job = Migration::bare(server.database(
        "CREATE TABLE p (id INT PRIMARY KEY, code INT UNIQUE); INSERT INTO p VALUES (1, 1);
         CREATE TABLE c (id INT PRIMARY KEY, code INT, FOREIGN KEY (code) REFERENCES p (code) ON UPDATE CASCADE);
         INSERT INTO c VALUES (1, 1)",
    ));
    job.set_consistency("transaction");
    job.command(&["schema", "--apply", "--phase", "tables"]).expect(0);
    job.converge("");
    job.converge("SET SESSION binlog_row_image = MINIMAL; UPDATE p SET code = 2");
    assert_eq!(job.lapses(), json!({"start": 1, "unlogged": 1}));
}

#[test]
#[ignore = "needs MySQL"]
fn it_becomes_consistent_under_cascades_and_partial_rows_that_never_pause() {
    let job = Migration::new(
        &MYSQL,
        "CREATE TABLE p (id INT PRIMARY KEY, n INT, note TEXT); INSERT INTO p VALUES (0, 0, 'kept');
         CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE)",
    );
    job.set_consistency("transaction");
    let running = job.follow();
    let mut session = job.source.session();
    std::thread::scope(|scope| {
        let status = || job.command(&["status"]).stdout;
        let waiting =
            scope.spawn(move || wait_for("the mode", || status().contains("consistent: yes")));
        for n in (1..).take_while(|_| !waiting.is_finished()) {
            session.sql(&format!(
                "BEGIN; DELETE FROM p WHERE id > 0; INSERT INTO p VALUES ({n}, 0, ''); INSERT INTO c VALUES ({n}, {n});
                 COMMIT; SET SESSION binlog_row_image = MINIMAL; UPDATE p SET n = {n} WHERE id = 0;
                 SET SESSION binlog_row_image = FULL; DO SLEEP(0.01)"
            ));
        }
    });
    job.wait_until_equal(&running);
    assert_eq!(job.lapses(), json!({"start": 1}));
}

#[test]
#[ignore = "needs MySQL"]
fn cascades_that_keep_it_inconsistent_are_named() {
    let job = Migration::new(&MYSQL, SHOP);
    job.set_consistency("transaction");
    let mut session = job.source.session();
    let running = job.follow();
    std::thread::scope(|scope| {
        let shard = || job.status()["consistency"][""].take();
        // On a fast machine it may find a gap first.
        let is_told = move || {
            let shard = shard();
            shard["consistent"] == true || shard["reason"].to_string().contains("cascade")
        };
        let waiting = scope.spawn(move || wait_for("the reason", is_told));
        while !waiting.is_finished() {
            session.sql("UPDATE p SET id = id + 10 WHERE code = 'a'; DO SLEEP(0.005)");
        }
    });
    job.wait_until_equal(&running);
    wait_for("the mode", || job.status()["consistent"] == true);
}

fn a_column_that_the_log_cannot_spell_is_not_taken_for_unchanged(server: &Server) {
    let table =
        "CREATE TABLE t (id INT PRIMARY KEY, e ENUM('why?', 'no')); INSERT INTO t VALUES (1, 'no')";
    let job = ordered(super::unnamed::without_names(server), table);
    job.converge("UPDATE t SET e = 'why?'");
    assert_eq!(job.lapses(), json!({"start": 1, "unlogged": 1}));
}

fn what_the_log_does_not_tell_lapses_and_returns(server: &Server) {
    let job = ordered(server, &format!("{SHOP}; CREATE TABLE keyless (n INT) ENGINE = MyISAM"));
    job.converge("SET SESSION foreign_key_checks = 0; BEGIN; DELETE FROM p WHERE id = 1; INSERT INTO p VALUES (1, 'r', ''); COMMIT");
    job.converge("TRUNCATE g; INSERT INTO g VALUES (1, 10)");
    job.converge("INSERT INTO keyless VALUES (1), (1)");
    assert_eq!(job.lapses(), json!({"start": 1, "unlogged": 3}));
    job.source.sql("UPDATE p SET note = 'before'; ALTER TABLE p ADD more INT DEFAULT 3; UPDATE p SET more = id");
    job.command(&["schema", "--apply"]).expect(0);
    job.converge("");
    job.command(&["recopy", "c"]).expect(0);
    job.converge("DELETE FROM p WHERE id = 2");
    let lapses = job.lapses();
    assert_eq!([&lapses["schema_change"], &lapses["copy"]], [1, 1], "{lapses}");
}

fn a_reader_never_sees_half_a_transaction_across_kills(server: &Server) {
    let job = ordered(
        server,
        &format!(
            "CREATE TABLE accounts (id INT PRIMARY KEY, balance INT); CREATE TABLE transfers (id INT PRIMARY KEY);
             INSERT INTO accounts SELECT n * 1000, 0 FROM {}",
            numbers(20)
        ),
    );
    let (mut session, mut seen) = (job.source.session(), 0);
    for round in 0..3 {
        let running = job.follow();
        for n in round * 30..(round + 1) * 30 {
            let [from, to] = [n % 20 + 1, n * 7 % 20 + 1].map(|id| id * 1000);
            session.sql(&format!(
                "BEGIN; UPDATE accounts SET balance = balance - {n} - 1 WHERE id = {from}; INSERT INTO transfers VALUES ({n});
                 UPDATE accounts SET balance = balance + {n} + 1 WHERE id = {to}; COMMIT"
            ));
        }
        wait_for("some transfers", || {
            assert_eq!(running.exited(), None);
            let books = job.target.rows(
                "SELECT (SELECT SUM(balance) FROM accounts), (SELECT COUNT(*) FROM transfers)",
            );
            let count: i32 = books[0].strip_prefix("0|").expect(&books[0]).parse().unwrap();
            assert!(count >= std::mem::replace(&mut seen, count));
            count > round * 30
        });
    }
    assert_eq!(job.converge("")["read"], 20 + 3 * 90);
    assert_eq!(job.lapses(), json!({"start": 1}));
}

#[test]
#[ignore = "needs MySQL"]
fn a_job_changes_between_the_modes_with_no_new_copy() {
    let job = Migration::new(&MYSQL, SHOP);
    let copied = job.converge("")["read"].as_u64().unwrap();
    for (round, mode) in (1..).zip(["transaction", "transaction", "row", "transaction", "row"]) {
        job.set_consistency(mode);
        let ledger = job.converge(&format!("UPDATE p SET note = 'round {round}' WHERE id = 1"));
        assert_eq!(ledger["read"], copied + round);
        let marked = job.target.rows("SELECT consistent FROM spanferry_positions") == ["true"];
        assert_eq!([job.status()["consistent"] == true, marked], [mode == "transaction"; 2]);
    }
}

#[test]
#[ignore = "needs MySQL and MariaDB"]
fn each_shard_is_consistent_by_itself() {
    let (job, west) = (Migration::bare(MYSQL.database(SHOP)), MARIADB.database(SHOP));
    job.write_source(&format!(
        "shards = [{{ name = 'east', url = '{}' }}, {{ name = 'west', url = '{}' }}]\n[mapping]\nshard_column = 'shard'",
        job.source.url(),
        west.url()
    ));
    job.set_consistency("transaction");
    job.command(&["schema", "--apply"]).expect(0);
    job.run();
    job.source.sql("DELETE FROM p WHERE id < 3");
    west.sql("TRUNCATE g; DELETE FROM p WHERE id > 1");
    job.run();
    assert_eq!(
        job.target.rows("SELECT shard, id FROM c ORDER BY id"),
        ["west|10", "west|11", "east|30"]
    );
    let shards = &job.status()["consistency"];
    assert_eq!(shards["east"]["lapses"], json!({"start": 1}));
    assert_eq!(shards["west"]["lapses"], json!({"start": 1, "unlogged": 1}));
    let query = "SELECT shard FROM spanferry_positions WHERE consistent ORDER BY shard";
    assert_eq!(job.target.rows(query), ["east", "west"]);
    job.command(&["verify"]).expect(0);
}
