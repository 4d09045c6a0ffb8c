//! What clients can put in the log.

use spanferry::internal::db::driver::{Event, Following, event_channel};
use tokio::sync::watch;

use super::migration::{Migration, assert_says};
use super::server::{Flavor, MYSQL, Server};
use crate::support::block_on;

on_both_servers!(
    key_changes_and_unique_swaps_converge,
    rows_that_are_logged_in_part_are_read_again,
    whatever_interrupts_a_run_of_inserts_keeps_its_place,
    a_statement_in_place_of_rows_stops_the_job_until_a_recopy,
    an_xa_transaction_counts_only_once_it_commits,
    rows_that_are_rolled_back_to_a_savepoint_do_not_stay,
    a_position_has_the_hash_of_the_files_bytes,
);

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9) UNIQUE, n INT UNSIGNED);
    INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2)";

fn copied(server: &Server) -> Migration<'_> {
    let job = Migration::new(server, TABLE);
    job.converge("");
    job
}

fn key_changes_and_unique_swaps_converge(server: &Server) {
    let job = copied(server);
    let ledger = job.converge("UPDATE t SET id = 1001 WHERE id = 1");
    assert_eq!((ledger["read"].as_u64(), ledger["applied"].as_u64()), (Some(3), Some(3)));
    job.converge(
        "UPDATE t SET name = 'parked' WHERE id = 2; UPDATE t SET name = 'b' WHERE id = 1001;
         UPDATE t SET name = 'a' WHERE id = 2",
    );
    job.converge("UPDATE t SET id = id + 1 ORDER BY id DESC; REPLACE INTO t VALUES (3, 'b', 9)");
}

fn whatever_interrupts_a_run_of_inserts_keeps_its_place(server: &Server) {
    let insert = |keys: std::ops::Range<i32>| {
        let rows = Vec::from_iter(keys.map(|id| format!("({id}, 'é{id}', NULLIF({id} % 7, 0))")));
        format!("INSERT INTO t VALUES {}", rows.join(", "))
    };
    // The emulator takes minutes for so many rows under a unique index.
    let job = Migration::new(server, &TABLE.replace(" UNIQUE", ""));
    job.converge("");
    assert_eq!(job.converge(&insert(10..3_010))["applied"], 3_002);
    let load = [
        insert(4_000..5_500),
        "UPDATE t SET n = 99 WHERE id IN (4000, 5499); DELETE FROM t WHERE id = 5498".into(),
        insert(5_498..5_499),
        insert(5_500..5_600),
        "SET binlog_row_image = MINIMAL; INSERT INTO t (id) VALUES (3), (4), (5)".into(),
    ];
    job.converge(&format!("BEGIN; {}; COMMIT", load.join(";")));
}

fn rows_that_are_logged_in_part_are_read_again(server: &Server) {
    copied(server).converge(
        "SET binlog_row_image = MINIMAL; INSERT INTO t (id, n) VALUES (3, 3230202323);
         UPDATE t SET n = 7 WHERE id = 1; UPDATE t SET id = 4 WHERE id = 2;
         INSERT INTO t (id) VALUES (5); DELETE FROM t WHERE id = 5",
    );
}

fn a_statement_in_place_of_rows_stops_the_job_until_a_recopy(server: &Server) {
    // Every job on a server must doubt such a statement, so this one is not shared.
    let server = Server::start(server.flavor, &[]);
    let job = copied(&server);
    job.source.sql("INSERT INTO t VALUES (3, 'c', 3); SET binlog_format = STATEMENT; DELETE FROM t WHERE id = 1");
    for _ in 0..2 {
        assert_says(&job.command(&["run"]).expect(1), &["binlog_format", "spanferry recopy"]);
    }
    assert_eq!(job.target.rows("SELECT id FROM t ORDER BY id"), ["1", "2", "3"]);
    job.command(&["recopy", "--all"]).expect(0);
    assert_eq!(job.target_rows(), job.source_rows());
}

fn an_xa_transaction_counts_only_once_it_commits(server: &Server) {
    // Every job on a server sees its XA transactions, so this one is not shared.
    let server = Server::start(server.flavor, &[]);
    let job = copied(&server);
    let prepare = |id: u32| {
        format!(
            "XA START 'x{id}'; INSERT INTO t (id) VALUES ({id}); XA END 'x{id}'; XA PREPARE 'x{id}';"
        )
    };
    let ledger = job.converge(&format!(
        "{} XA ROLLBACK 'x3'; {} XA COMMIT 'x4';
         XA START 'y'; DELETE FROM t WHERE id = 1; XA END 'y'; XA COMMIT 'y' ONE PHASE",
        prepare(3),
        prepare(4)
    ));
    assert_eq!(ledger["read"], 4);
    let mut client = job.source.session();
    client.sql(&prepare(5));
    job.converge("");
    client.sql("XA COMMIT 'x5'");
    job.converge("");
}

fn rows_that_are_rolled_back_to_a_savepoint_do_not_stay(server: &Server) {
    let job = Migration::new(
        server,
        &format!("{TABLE}; CREATE TABLE m (id INT PRIMARY KEY) ENGINE = MyISAM"),
    );
    job.converge("");
    job.converge(
        "BEGIN; INSERT INTO m VALUES (1); INSERT INTO t (id) VALUES (3); SAVEPOINT s;
         INSERT INTO t (id) VALUES (4); ROLLBACK TO s; COMMIT",
    );
}

#[test]
#[ignore = "needs MySQL"]
fn compressed_transactions_and_tagged_gtids_are_read_and_resumed_from() {
    let job = copied(&MYSQL);
    job.converge("SET binlog_transaction_compression = ON; BEGIN; INSERT INTO t (id) VALUES (3); DELETE FROM t WHERE id = 1; COMMIT");
    job.converge("SET gtid_next = 'AUTOMATIC:tagged'; INSERT INTO t (id) VALUES (4)");
    assert_eq!(job.converge("INSERT INTO t (id) VALUES (5)")["read"], 6);
    assert!(job.status()["progress"]["position"].as_str().unwrap().contains(":tagged:1-1"));
}

/// Stored positions rest on this being what is hashed.
fn a_position_has_the_hash_of_the_files_bytes(server: &Server) {
    const ANNOTATION: u8 = 160;
    let checksum = if server.sql("SELECT @@binlog_checksum") == ["NONE"] { 0 } else { 4 };
    let source = server.database("CREATE TABLE t (id INT PRIMARY KEY)");
    let driver = source.driver();
    let catalog = block_on(driver.catalog()).unwrap();
    let start = block_on(driver.start(&catalog)).unwrap();
    source.sql("INSERT INTO t VALUES (1), (2)");
    let ((events, mut told), saved) = (event_channel(), watch::channel(start.clone()).1);
    let committed = async {
        while !matches!(told.next().await, Some(Event::Rows { .. })) {}
        let Some(Event::Commit { position }) = told.next().await else { panic!("no commit") };
        position.0
    };
    let following = Following { from: &start, catalog: &catalog, events, saved, is_exact: false };
    let position = block_on(async {
        tokio::select! {
            ended = driver.follow(following) => panic!("{ended:?}"),
            position = committed => position,
        }
    });
    let [.., from, to, stored, _, file] = position.split(' ').collect::<Vec<_>>()[..] else {
        panic!("{position}")
    };
    let log = std::fs::read(server.folder().join("data").join(file)).unwrap();
    let (mut events, mut hash) = (&log[from.parse().unwrap()..to.parse().unwrap()], 0);
    assert!(!events.is_empty(), "{position}");
    while !events.is_empty() {
        let [seconds, size] =
            [0, 9].map(|at| u32::from_le_bytes(events[at..at + 4].try_into().unwrap()));
        let event = events.split_off(..size as usize).unwrap();
        if event[4] != ANNOTATION {
            let data = &event[19..event.len() - checksum];
            hash = xxhash_rust::xxh3::xxh3_64_with_seed(data, hash ^ u64::from(seconds));
        }
    }
    assert_eq!(stored, format!("{hash:x}"), "{position}");
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs MySQL"]
fn a_compressed_transaction_is_not_unpacked_whole() {
    const MEGABYTES: u32 = 200;
    let flags = ["--binlog-transaction-compression=ON", "--binlog-checksum=NONE"];
    let server = Server::start(Flavor::MySql, &flags);
    a_position_has_the_hash_of_the_files_bytes(&server);
    let job = Migration::new(
        &server,
        &format!("{TABLE}; CREATE TABLE _bulk (b LONGBLOB) ENGINE = BLACKHOLE"),
    );
    server.sql(
        "CREATE USER ferry@localhost IDENTIFIED BY 'pass word';
         GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO ferry@localhost",
    );
    let (url, socket) = (job.source.url(), server.folder().join("socket"));
    let routes = [
        format!("url = '{url}'\ntls.mode = 'require'"),
        format!("url = '{url}'\ntls.mode = 'disable'"),
        format!("url = '{url}?socket={}'", socket.display()),
    ];
    for (id, route) in (3..).zip(routes) {
        job.write_source(&format!("exclude_tables = ['_bulk']\n{route}"));
        // The next login is a full one, with the password.
        server.sql("FLUSH PRIVILEGES");
        let running = job.follow();
        job.source.sql(&format!("INSERT INTO t (id) VALUES (-{id})"));
        job.wait_until_equal(&running);
        let before = peak_megabytes(&running);
        job.source.sql(&format!(
            "BEGIN; INSERT INTO _bulk SELECT REPEAT('x', 1 << 20) FROM {};
             INSERT INTO t (id) VALUES ({id}); COMMIT",
            super::server::numbers(MEGABYTES)
        ));
        job.wait_until_equal(&running);
        let growth = peak_megabytes(&running) - before;
        assert!(growth < MEGABYTES / 2, "{growth} MB by {route}: {}", running.output());
    }
    let last = server.sql("SHOW BINARY LOGS").pop().unwrap();
    let size: u32 = last.split('|').nth(1).unwrap().parse().unwrap();
    assert!(size < 1 << 20, "the server did not compress: {last}");
}

#[cfg(target_os = "linux")]
fn peak_megabytes(process: &crate::support::Process) -> u32 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<u32>().unwrap() >> 10
}

#[test]
#[ignore = "needs MySQL"]
fn a_partial_json_update_gives_the_whole_document() {
    let job = Migration::new(
        &MYSQL,
        "CREATE TABLE t (id INT PRIMARY KEY, j JSON, n INT);
         INSERT INTO t VALUES (1, JSON_OBJECT('a', 1, 'long', REPEAT('x', 200)), 1)",
    );
    job.run();
    job.source.sql("SET binlog_row_value_options = PARTIAL_JSON; UPDATE t SET j = JSON_SET(j, '$.a', 2), n = 2");
    job.run();
    let held =
        job.target.rows("SELECT JSON_VALUE(j, '$.a'), LENGTH(JSON_VALUE(j, '$.long')), n FROM t");
    assert_eq!(held, ["2|200|2"]);
}

#[test]
#[ignore = "needs MariaDB"]
fn mariadbs_compressed_events_are_read() {
    let flags =
        ["--log-bin-compress=ON", "--log-bin-compress-min-len=10", "--binlog-checksum=NONE"];
    let server = Server::start(Flavor::MariaDb, &flags);
    let job = Migration::new(&server, "CREATE TABLE t (id INT PRIMARY KEY, body TEXT)");
    job.converge("INSERT INTO t VALUES (1, 'copied')");
    job.converge(
        "TRUNCATE TABLE t; INSERT INTO t VALUES (2, REPEAT('x', 900)), (3, REPEAT('z', 900));
         UPDATE t SET body = REPEAT('y', 900) WHERE id = 2; DELETE FROM t WHERE id = 3",
    );
    a_position_has_the_hash_of_the_files_bytes(&server);
}
