//! A log that names no columns: that of either server with its default `binlog_row_metadata`.

use std::sync::LazyLock;

use spanferry::internal::db::driver::{Event, Following, LogPosition, event_channel};
use tokio::sync::watch;

use super::migration::Migration;
use super::server::{Database, Flavor, Server};
use crate::support::block_on;

on_both_servers!(
    every_type_is_read_as_it_is_copied,
    rows_before_ddl_are_never_read_by_the_columns_after_it,
    a_job_converges_whether_it_follows_or_is_behind,
);

/// The server of the same flavor whose log names no columns.
pub fn without_names(like: &Server) -> &'static Server {
    static MYSQL: LazyLock<Server> =
        LazyLock::new(|| Server::start(Flavor::MySql, &["--loose-binlog-row-metadata=MINIMAL"]));
    static MARIADB: LazyLock<Server> =
        LazyLock::new(|| Server::start(Flavor::MariaDb, &["--binlog-row-metadata=NO_LOG"]));
    if like.flavor == Flavor::MySql { &MYSQL } else { &MARIADB }
}

fn every_type_is_read_as_it_is_copied(server: &Server) {
    super::values::every_type_is_read_alike_by_both_paths(without_names(server));
}

/// What the log gives for some changes that are all made before it is opened.
fn logged(database: &Database<'_>, changes: &str) -> Vec<String> {
    let driver = database.driver();
    let from: LogPosition = block_on(driver.start(&Default::default())).unwrap();
    database.sql(changes);
    let (catalog, head) = (block_on(driver.catalog()).unwrap(), block_on(driver.head()).unwrap());
    let ((sender, mut events), saved) = (event_channel(), watch::channel(from.clone()).1);
    let read = async {
        let mut lines = Vec::new();
        loop {
            match events.next().await {
                Some(Event::Rows { shape, changes }) => {
                    lines.extend(changes.into_vec().iter().map(|it| {
                        format!("{}({}) {}", shape.table, shape.columns.join(" "), it.row.view())
                    }))
                }
                Some(Event::Skipped { rows }) => lines.push(format!("{rows} skipped")),
                Some(Event::Unlogged { tables }) => {
                    lines.push(format!("copy {}", tables.join(" ")))
                }
                Some(Event::Commit { position }) if driver.reaches(&position, &head) => {
                    break lines;
                }
                Some(_) => {}
                None => std::future::pending().await,
            }
        }
    };
    let following =
        Following { from: &from, catalog: &catalog, events: sender, saved, is_exact: false };
    block_on(async {
        tokio::select! {
            ended = driver.follow(following) => panic!("{ended:?}"),
            lines = read => lines,
        }
    })
}

fn rows_before_ddl_are_never_read_by_the_columns_after_it(server: &Server) {
    let server = without_names(server);
    let table = "CREATE TABLE t (id INT PRIMARY KEY, a INT, b INT, e ENUM('x', 'y'))";
    let row = |id| format!("INSERT INTO t (id, a, b, e) VALUES ({id}, 10, 20, 'x')");
    let (old, copy) = (r#"t(id a b e) 1, 10, 20, "x""#, "1 skipped; copy t");
    let same = r#"t(id a b e) 2, 10, 20, "x""#;
    let hidden = match server.flavor {
        _ if server.is_5_7() => "ALTER TABLE t ADD c INT",
        Flavor::MySql => "CREATE INDEX i ON t ((a + id)); ALTER TABLE t ADD c INT",
        Flavor::MariaDb => {
            "ALTER TABLE t ADD UNIQUE (id, a) USING HASH; ALTER TABLE t ADD c BIGINT"
        }
    };
    for (ddl, before, after) in [
        ("ALTER TABLE t ADD c INT AFTER id", old, r#"t(id c a b e) 2, NULL, 10, 20, "x""#),
        ("FLUSH BINARY LOGS; CREATE INDEX i ON t (a)", old, same),
        ("ALTER TABLE t MODIFY a INT AFTER b", copy, r#"t(id b a e) 2, 20, 10, "x""#),
        ("ALTER TABLE t MODIFY e ENUM('y', 'x')", copy, same),
        ("ALTER TABLE t DROP a, ADD a INT AFTER b", copy, r#"t(id b a e) 2, 20, 10, "x""#),
        ("CREATE TABLE u LIKE t; RENAME TABLE t TO v, u TO t; DROP TABLE v", copy, same),
        (hidden, old, r#"t(id a b e c) 2, 10, 20, "x", NULL"#),
        // Only the number of columns tells of this one.
        (
            "SET sql_log_bin = 0; ALTER TABLE t ADD c INT FIRST; SET sql_log_bin = 1",
            copy,
            r#"t(c id a b e) NULL, 2, 10, 20, "x""#,
        ),
    ] {
        let lines = logged(&server.database(table), &format!("{}; {ddl}; {}", row(1), row(2)));
        assert_eq!(lines.join("; "), format!("{before}; {after}"), "{ddl}");
    }

    // The catalog shows such a label as `?`.
    let database = server.database(
        "CREATE TABLE t (id INT PRIMARY KEY, e ENUM('😀', '🙂'), n INT) COLLATE utf8mb4_bin;
         CREATE TABLE k (e ENUM('😀', '🙂') PRIMARY KEY) COLLATE utf8mb4_bin",
    );
    let lines =
        logged(&database, "INSERT INTO t VALUES (1, '🙂', 3); INSERT INTO k VALUES (1), (2)");
    assert_eq!(lines, ["t(id n) 1, 3", "2 skipped", "copy k"]);
}

fn a_job_converges_whether_it_follows_or_is_behind(server: &Server) {
    let job = Migration::new(
        without_names(server),
        "CREATE TABLE p (id INT UNSIGNED PRIMARY KEY, a INT, b INT, e ENUM('why?', 'no'));
         CREATE TABLE c (id INT PRIMARY KEY, p INT UNSIGNED,
             FOREIGN KEY (p) REFERENCES p (id) ON DELETE CASCADE);
         INSERT INTO p VALUES (1, 1, 2, 'no'), (2, 3, 4, 'no'); INSERT INTO c VALUES (1, 1), (2, 2)",
    );
    job.configure("schema_changes = 'follow'");
    job.converge("");
    job.converge("INSERT INTO p VALUES (4000000000, 5, 6, 'why?')");
    job.converge(
        "UPDATE p SET a = 7; DELETE FROM p WHERE id = 1; ALTER TABLE p MODIFY a INT AFTER b;
         UPDATE p SET b = 8 WHERE id = 2",
    );
    let running = job.follow();
    for change in [
        "INSERT INTO c VALUES (3, 2)",
        "UPDATE c SET id = 4 WHERE id = 3; ALTER TABLE c ADD n INT FIRST; UPDATE c SET n = id + 1",
        "UPDATE p SET a = 9",
        &unlogged("MODIFY b INT AFTER a", "b = 10"),
        "ALTER TABLE p ADD f ENUM('x', 'y'); UPDATE p SET f = 'x'",
        &unlogged("MODIFY f ENUM('z', 'y', 'x')", "f = 'y'"),
        &unlogged("ADD d INT", "d = 11"),
    ] {
        job.source.sql(change);
        job.wait_until_equal(&running);
    }
    drop(running);
    job.converge(&format!("UPDATE p SET a = 12; {}", unlogged("MODIFY a INT AFTER b", "d = 13")));
    if server.flavor == Flavor::MariaDb {
        job.converge("UPDATE c SET n = 14; ALTER TABLE c ADD COLUMN IF NOT EXISTS n INT");
    }
}

fn unlogged(clause: &str, assignment: &str) -> String {
    format!(
        "SET sql_log_bin = 0; ALTER TABLE p {clause}; SET sql_log_bin = 1; UPDATE p SET {assignment}"
    )
}
