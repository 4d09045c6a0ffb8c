//! A position is good only in the log that it was read in.

use std::process::Command;

use spanferry::internal::db::driver::LogPosition;

use super::migration::{Migration, assert_says};
use super::server::{Database, Flavor, Server};
use super::statements::read_log;
use crate::support::{block_on, wait_for};

on_both_servers!(a_restored_or_reset_log_is_lost_and_a_purged_one_is_not);

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1)";

/// Logs that many transactions.
fn write(database: &Database<'_>, count: usize) {
    database.sql(&"UPDATE t SET v = v + 1;".repeat(count));
}

/// Reads as a new process would.
fn advance(database: &Database<'_>, from: &LogPosition) -> LogPosition {
    read_log(&*database.driver(), from).unwrap().1
}

#[track_caller]
fn assert_lost(database: &Database<'_>, from: &LogPosition) {
    let fault = read_log(&*database.driver(), from).map(drop).unwrap_err().to_string();
    assert!(fault.contains("spanferry recopy"), "{fault}");
}

fn start(database: &Database<'_>) -> LogPosition {
    block_on(database.driver().start(&Default::default())).unwrap()
}

fn a_restored_or_reset_log_is_lost_and_a_purged_one_is_not(server: &Server) {
    let server = Server::start(server.flavor, &[]);
    let database = server.database(TABLE);
    let (data, backup) = (server.folder().join("data"), server.folder().join("backup"));
    server.shut_down();
    assert!(Command::new("cp").arg("-a").args([&data, &backup]).status().unwrap().success());
    server.launch();

    // A position of the release has GTIDs alone, and gains its witness with nothing new to read.
    let bare = block_on(database.driver().head()).unwrap();
    let witnessed = advance(&database, &bare);
    assert!(witnessed.0.starts_with(&format!("{} #1 ", bare.0)), "{witnessed:?}");
    assert_eq!(witnessed.to_string(), bare.0);
    write(&database, 2);
    let started = start(&database);
    database.sql(
        "CREATE TABLE big (b LONGBLOB);
        INSERT INTO big VALUES (REPEAT('x', 900000)), (REPEAT('y', 900000)), ('z')",
    );
    let read = advance(&database, &advance(&database, &witnessed));

    server.crash();
    server.launch();
    // The position stays, and its witness may move to the new file.
    assert_eq!(advance(&database, &read).to_string(), read.to_string());
    wait_for("the purge", || {
        let logs = server.sql("SHOW BINARY LOGS");
        let last = logs.last().unwrap().split('|').next().unwrap();
        server.sql(&format!("PURGE BINARY LOGS TO '{last}'"));
        logs.len() == 1
    });
    write(&database, 1);
    advance(&database, &read);

    server.shut_down();
    std::fs::remove_dir_all(&data).unwrap();
    std::fs::rename(&backup, &data).unwrap();
    // `started` has read nothing, so it knows its file only by the second in which that was created.
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let stopped = now();
    wait_for("the next second", || now() > stopped);
    server.launch();
    for count in [1, 9] {
        write(&database, count);
        assert_lost(&database, &started);
        assert_lost(&database, &read);
    }

    // The same GTIDs, in a file of the same name and age, with transactions of the same size.
    let (reset, rewind) = match server.flavor {
        Flavor::MySql => ("RESET BINARY LOGS AND GTIDS", "RESET BINARY LOGS AND GTIDS TO 50"),
        Flavor::MariaDb => ("RESET MASTER", "RESET MASTER TO 50"),
    };
    server.sql(reset);
    let empty = start(&database);
    write(&database, 1);
    let read = advance(&database, &empty);
    for statement in [reset, rewind] {
        server.sql(statement);
        write(&database, 3);
        assert_lost(&database, &read);
    }

    let job = Migration::bare(server.database(TABLE));
    job.command(&["schema", "--apply"]).expect(0);
    let running = job.follow();
    job.wait_until_equal(&running);
    write(&job.source, 1);
    job.wait_until_equal(&running);
    server.sql(reset);
    write(&job.source, 30);
    assert_eq!(running.wait().code(), Some(1), "{}", running.output());
    assert_says(&job.command(&["run"]).expect(1), &["restored from a backup"]);
    job.command(&["recopy", "--all"]).expect(0);
    job.converge("");
}

#[test]
#[ignore = "needs MySQL"]
fn another_server_must_have_the_same_transaction_under_the_last_gtid() {
    let database = super::server::MYSQL.database(TABLE);
    let from = start(&database);
    write(&database, 1);
    let read = advance(&database, &from);
    let mut fields: Vec<_> = read.0.split(' ').map(str::to_owned).collect();
    assert_eq!((fields.len(), fields[1].as_str()), (9, "#1"), "{read:?}");
    fields[2] = "another".into();
    advance(&database, &LogPosition(fields.join(" ")));
    fields[7].push('0');
    assert_lost(&database, &LogPosition(fields.join(" ")));
}

#[test]
#[ignore = "needs MariaDB"]
fn a_transaction_that_a_crash_cut_short_does_not_stop_the_job() {
    const COMMIT_BYTES: u64 = 31;
    let server = Server::start(Flavor::MariaDb, &[]);
    let job = Migration::new(&server, TABLE);
    job.converge("");
    // At the end of an event, and within one.
    for cut in [COMMIT_BYTES, COMMIT_BYTES + 5] {
        write(&job.source, 1);
        let last = server.sql("SHOW MASTER STATUS").remove(0);
        job.source.sql("BEGIN; INSERT INTO t VALUES (7, 7); INSERT INTO t VALUES (8, 8); COMMIT");
        let end = server.sql("SHOW MASTER STATUS")[0].split('|').nth(1).unwrap().parse::<u64>();
        job.source.sql("SET sql_log_bin = 0; DELETE FROM t WHERE id > 1; FLUSH ENGINE LOGS");
        server.crash();
        let path = server.folder().join("data").join(last.split('|').next().unwrap());
        let file = std::fs::File::options().write(true).open(path).unwrap();
        file.set_len(end.unwrap() - cut).unwrap();
        server.launch();
        job.converge("UPDATE t SET v = v + 1");
    }
}

#[test]
#[ignore = "needs MySQL and MariaDB"]
fn a_restart_empties_a_memory_table_in_the_target_too() {
    for flavor in [Flavor::MySql, Flavor::MariaDb] {
        let server = Server::start(flavor, &[]);
        let job = Migration::new(&server, &format!("{TABLE}; ALTER TABLE t ENGINE = MEMORY"));
        let running = job.follow();
        job.wait_until_equal(&running);
        server.shut_down();
        server.launch();
        wait_for("the rows to go", || job.target.rows("SELECT id FROM t").is_empty());
    }
}

/// The restored log is the job's up to its checkpoint, so nothing in it shows the restore.
#[test]
#[ignore = "needs MariaDB"]
fn a_backup_from_before_a_killed_jobs_last_write_has_the_tables_copied_again() {
    let server = Server::start(Flavor::MariaDb, &[]);
    let job = Migration::new(&server, TABLE);
    // It is tried until the kill comes between the write and the next checkpoint.
    let is_unsaved = |id| {
        let saved = job.run()["read"].clone();
        let (running, end) = (job.follow(), server.sql("SHOW MASTER STATUS").remove(0));
        wait_for("the job to start", || job.status()["running"] == true);
        job.source.sql(&format!("INSERT INTO t VALUES ({id}, 0)"));
        job.wait_until_equal(&running);
        drop(running);
        (job.status()["read"] == saved).then_some((id, end))
    };
    let (id, end) = (2..20).find_map(is_unsaved).unwrap();
    // This leaves what a backup from just before the write holds.
    job.source
        .sql(&format!("SET sql_log_bin = 0; DELETE FROM t WHERE id = {id}; FLUSH ENGINE LOGS"));
    server.crash();
    let end: Vec<_> = end.split('|').collect();
    let file = std::fs::File::options().write(true).open(server.folder().join("data").join(end[0]));
    file.unwrap().set_len(end[1].parse().unwrap()).unwrap();
    server.launch();
    job.converge("UPDATE t SET v = v + 1");
}
