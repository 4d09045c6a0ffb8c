//! The slot, and where the log and the copy meet.

use super::server::SERVER;
use super::{Database, Migration};
use crate::support::{Spanner, wait_for};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";
const ALL: &str = "SELECT * FROM t ORDER BY id";

fn log_end(database: &Database) -> String {
    database.execute("SELECT pg_current_wal_lsn()").remove(0)
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn an_idle_slot_follows_writes_to_other_databases() {
    let it = Migration::new(TABLE);
    it.run();
    let elsewhere = Database::create(TABLE);
    let has_passed = |end: &str| it.slot(&format!("confirmed_flush_lsn >= '{end}'")) == ["t"];
    let end = log_end(&elsewhere);
    it.run();
    assert!(has_passed(&end));
    let _job = it.follow();
    elsewhere.execute("INSERT INTO t VALUES (2)");
    let end = log_end(&elsewhere);
    wait_for("the slot to move", || has_passed(&end));
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_held_back_job_keeps_answering_and_confirms_only_its_checkpoint() {
    let it = Migration::with(TABLE, "[run]\nmemory_mib = 16");
    it.source
        .execute(&format!("ALTER DATABASE {} SET wal_sender_timeout = '1900ms'", it.source.name));
    let file = std::fs::read_to_string(it.project.path("pipeline.toml")).unwrap();
    it.project.write("pipeline.toml", file.replace("[state]", "max_rows_per_second = 20\n[state]"));
    let job = it.follow();
    wait_for("the log to open", || it.slot("active") == ["t"]);
    let reader = it.slot("active_pid");
    let before = it.source.execute(
        "INSERT INTO t SELECT generate_series(2, 2000) RETURNING pg_current_wal_insert_lsn()",
    );
    let replied = format!(
        "SELECT 1 FROM pg_stat_replication WHERE pid = {} AND now() - backend_start > '5s'",
        reader[0]
    );
    wait_for("the server's timeout to pass", || !it.source.execute(&replied).is_empty());
    drop(job);
    assert_eq!(it.slot(&format!("confirmed_flush_lsn <= '{}'", before[before.len() - 1])), ["t"]);
    it.project.write("pipeline.toml", file);
    assert_eq!(it.run()["read"], 2000);
    it.assert_same(ALL);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_transaction_that_is_open_at_the_start_arrives() {
    let it = Migration::new(TABLE);
    let mut writer = it.source.session();
    writer.send("BEGIN; INSERT INTO t VALUES (2)");
    it.source.wait_for_session("state = 'idle in transaction' AND backend_xid IS NOT NULL");
    let job = it.start("run");
    wait_for("the job to wait", || job.output().contains("waiting for transactions"));
    writer.send("COMMIT");
    writer.end().unwrap();
    assert!(job.wait().success());
    it.source.execute("SET synchronous_commit = off; INSERT INTO t VALUES (3)");
    it.run();
    assert_eq!(it.target.rows(ALL), ["1", "2", "3"]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_slot_or_publication_that_is_lost_points_to_recopy() {
    let it = Migration::new(TABLE);
    it.run();
    let name = it.slot("slot_name").remove(0);
    for loss in [
        format!("SELECT pg_drop_replication_slot('{name}')"),
        format!("SELECT pg_replication_slot_advance('{name}', pg_current_wal_lsn())"),
        format!("DROP PUBLICATION {name}"),
    ] {
        it.source.execute(&format!("UPDATE t SET id = id + 1; {loss}"));
        it.call("run").expect(1).says("spanferry recopy");
        it.call("recopy --all").expect(0);
        it.run();
        it.assert_same(ALL);
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_table_that_left_the_publication_is_copied_again() {
    let it = Migration::new(TABLE);
    it.run();
    it.source.execute(&format!(
        "ALTER PUBLICATION {} DROP TABLE t; UPDATE t SET id = 2",
        it.slot("slot_name")[0]
    ));
    it.run();
    it.source.execute("INSERT INTO t VALUES (3)");
    it.run();
    assert_eq!(it.target.rows(ALL), ["2", "3"]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn cut_connections_are_opened_again() {
    let it = Migration::new(TABLE);
    let _job = it.follow();
    for id in 2..4 {
        it.source.execute(&format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
             WHERE application_name = 'spanferry' AND datname = current_database();
             INSERT INTO t VALUES ({id})"
        ));
        it.wait_until_same(ALL);
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_replica_is_copied_from_only_once_it_shows_the_start() {
    let it = Migration::new(&format!(
        "{TABLE}; CREATE TABLE bag (n int); ALTER TABLE bag REPLICA IDENTITY FULL;
         INSERT INTO bag VALUES (1), (1)"
    ));
    let server = SERVER.replica();
    let replica = Database { port: server.port, name: it.source.name.clone() };
    replica.execute("SELECT pg_wal_replay_pause()");
    it.source.execute("INSERT INTO t VALUES (2)");
    it.configure("postgres", &format!("copy_url = '{}'", replica.url("postgres")));
    let job = it.start("run");
    replica.wait_for_session("application_name = 'spanferry'");
    replica.execute("SELECT pg_wal_replay_resume()");
    assert!(job.wait().success());
    assert_eq!(it.target.rows(ALL), ["1", "2"]);

    // This transaction begins before a copy and commits after it.
    let mut late = it.source.session();
    late.send("BEGIN; INSERT INTO bag VALUES (2)");
    it.source.wait_for_session("state = 'idle in transaction' AND backend_xid IS NOT NULL");
    it.source.execute("INSERT INTO t VALUES (3)");
    it.call("recopy bag").expect(0);
    late.send("COMMIT");
    late.end().unwrap();
    assert_eq!(it.run()["read"], 8);
    it.assert_same("SELECT n FROM bag ORDER BY n");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn status_warns_of_a_slot_that_nears_its_limit() {
    let server = SERVER.replica();
    let source = Database { port: server.port, name: "postgres".into() };
    source.execute(&format!("SELECT pg_promote(); {TABLE}"));
    let it =
        Migration::between(source, Spanner::create("CREATE TABLE t (id INT64) PRIMARY KEY (id)"));
    it.run();
    // An open transaction keeps the slot from letting go of the log.
    let mut holder = it.source.session();
    holder.send("BEGIN; INSERT INTO t VALUES (2)");
    it.source.wait_for_session("state = 'idle in transaction' AND backend_xid IS NOT NULL");
    it.source.execute("ALTER SYSTEM SET max_slot_wal_keep_size = '64MB'; SELECT pg_reload_conf()");
    it.source
        .execute(&"INSERT INTO t SELECT max(id) + 10 FROM t; SELECT pg_switch_wal();".repeat(4));
    it.run();
    it.call("status").expect(3).says("raise max_slot_wal_keep_size");
    it.source.execute(
        &"INSERT INTO t SELECT max(id) + 10 FROM t; SELECT pg_switch_wal(); CHECKPOINT;".repeat(3),
    );
    it.call("run").expect(1).says("has lost log").says("spanferry recopy");
    holder.end().unwrap();
    it.call("recopy --all").expect(0);
    it.run();
    it.assert_same(ALL);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_backlog_in_the_log_does_not_hold_the_copy_up() {
    let it = Migration::with(
        &format!(
            "{TABLE}; INSERT INTO t SELECT generate_series(2, 200); CREATE TABLE busy (id int PRIMARY KEY)"
        ),
        "max_rows_per_second = 20",
    );
    let stamp = |table| {
        format!("ALTER TABLE {table} ADD COLUMN written TIMESTAMP DEFAULT (CURRENT_TIMESTAMP())")
    };
    it.target.alter(&["t", "busy"].map(stamp).join(";"));
    let job = it.start("run");
    wait_for("a part of the copy to be saved", || {
        it.call("status --json").json()["applied"].as_u64() > Some(0)
    });
    drop(job);
    it.source.execute("INSERT INTO busy SELECT generate_series(1, 30000)");
    // One event of the log then fills a slice.
    it.configure("postgres", "[run]\nmemory_mib = 2");
    assert_eq!(it.run()["applied"], 30_200);
    let is_sooner = "SELECT (SELECT MAX(written) FROM t) < (SELECT MAX(written) FROM busy)";
    assert_eq!(it.target.rows(is_sooner), ["true"]);
}
