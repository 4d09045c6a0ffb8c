//! Tables without a key, whose changes find their rows by an index in the job's state.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::migration::{Migration, assert_says};
use super::server::{MYSQL, Server, numbers};
use crate::support::wait_for;

on_both_servers!(
    a_change_costs_itself_across_kills_in_both_modes,
    each_change_beside_the_copy_counts_once,
    what_the_log_does_not_give_in_full_costs_a_copy,
);

/// A hundred rows of each of three values, which is more than a checkpoint holds itself.
fn bag() -> String {
    format!(
        "CREATE TABLE bag (a INT, b VARCHAR(9)); INSERT INTO bag SELECT n % 3, NULL FROM {}",
        numbers(300)
    )
}

/// Four changes, to rows that have twins.
fn churn(n: u32) -> String {
    let (from, to) = (n % 3, (n + 1) % 3);
    format!(
        "INSERT INTO bag VALUES ({from}, NULL), ({to}, 'new'); BEGIN;
         UPDATE bag SET a = {to} WHERE a = {from} LIMIT 1;
         DELETE FROM bag WHERE a = {to} ORDER BY b DESC LIMIT 1; COMMIT"
    )
}

fn a_change_costs_itself_across_kills_in_both_modes(server: &Server) {
    let job = Migration::new(server, &bag());
    let (mut session, mut read) = (job.source.session(), 300);
    for mode in ["row", "transaction"] {
        job.set_consistency(mode);
        job.converge("");
        for _ in 0..2 {
            // It is killed with commits that its checkpoint lacks, which the next run reads again.
            let running = job.follow();
            (0..20).for_each(|n| drop(session.sql(&churn(n))));
            job.wait_until_equal(&running);
            (0..20).for_each(|n| drop(session.sql(&churn(n))));
            read += 160;
        }
        assert_eq!(job.converge("")["read"], read);
    }
    assert_eq!(job.lapses(), serde_json::json!({"start": 1}));
}

fn each_change_beside_the_copy_counts_once(server: &Server) {
    let job = Migration::new(server, &format!("{}; CREATE TABLE t (id INT PRIMARY KEY)", bag()));
    let (is_copied, mut session) = (AtomicBool::new(false), job.source.session());
    let running = std::thread::scope(|scope| {
        scope.spawn(|| {
            for n in (0..3_000).take_while(|_| !is_copied.load(Relaxed)) {
                session.sql(&format!("{}; DO SLEEP(0.01)", churn(n % 3)));
            }
        });
        let running = job.follow();
        wait_for("the copy", || running.output().contains("rows of `bag`"));
        is_copied.store(true, Relaxed);
        running
    });
    job.wait_until_equal(&running);
    running.signal("TERM");
    running.wait();

    // A transaction that begins before the copy and commits after it.
    session.sql("BEGIN; INSERT INTO bag VALUES (7, 'late'); DELETE FROM bag WHERE a = 1 LIMIT 1");
    job.command(&["recopy", "bag"]).expect(0);
    let read = job.converge("")["read"].as_u64().unwrap();
    session.sql("COMMIT");
    assert_eq!(job.converge("")["read"], read + 2);
}

fn what_the_log_does_not_give_in_full_costs_a_copy(server: &Server) {
    let job = Migration::new(
        server,
        "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1), (2);
         CREATE TABLE c (p INT, n INT, FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE);
         INSERT INTO c VALUES (1, 1), (1, 1), (2, 2);
         CREATE TABLE m (n INT) ENGINE = MyISAM; INSERT INTO m VALUES (1), (1)",
    );
    job.set_consistency("transaction");
    job.converge("");
    // The sink carries out the cascade, so the rows that the index had are gone.
    job.converge("DELETE FROM p WHERE id = 1; INSERT INTO p VALUES (1)");
    assert_eq!(job.lapses(), serde_json::json!({"start": 1}));
    job.converge("INSERT INTO c VALUES (1, 1); DELETE FROM c WHERE p = 1");
    job.converge(
        "SET binlog_row_image = MINIMAL; UPDATE c SET n = 3; INSERT INTO c (n) VALUES (4)",
    );
    job.converge("DELETE FROM m LIMIT 1");
    job.source.sql("ALTER TABLE c DROP n");
    job.command(&["schema", "--apply", "--yes"]).expect(0);
    job.converge("DELETE FROM c WHERE p = 2");
}

#[test]
#[ignore = "needs MySQL"]
fn a_damaged_index_costs_a_copy_and_leaves_nothing_behind() {
    let job = Migration::new(&MYSQL, &bag());
    job.converge("");
    let folder = job.project.path("test-state/source/keyless/shard");
    let objects = || Vec::from_iter(folder.read_dir().unwrap().map(|it| it.unwrap().path()));
    let [object] = &objects()[..] else { panic!("{:?}", objects()) };
    let mut bytes = std::fs::read(object).unwrap();
    bytes[23] ^= 1;
    std::fs::write(object, bytes).unwrap();
    std::fs::write(folder.join("1-0123456789abcdef-0"), "from a killed run").unwrap();

    job.source.sql("DELETE FROM bag LIMIT 1");
    assert_says(&job.command(&["run"]).expect(0), &["is missing or damaged"]);
    let read = job.converge("")["read"].as_u64().unwrap();
    assert!(objects().len() == 1 && !object.exists(), "{:?}", objects());
    assert_eq!(job.converge("DELETE FROM bag LIMIT 1")["read"], read + 1);
}
