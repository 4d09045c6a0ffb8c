//! Foreign keys change rows that the log says nothing of.

use super::migration::{FILE, Migration};
use super::server::{MYSQL, Server, numbers};
use crate::support::wait_for;

on_both_servers!(
    every_action_is_followed_through_every_level,
    random_cascades_converge_through_a_slow_copy_and_kills,
    a_cascade_by_a_column_that_was_not_logged_is_found,
    children_are_found_by_the_sources_collation,
    random_histories_converge_when_the_job_is_behind,
);

/// `b` takes its key from `a`, `c` from `b`, and `d` refers to a value of `c` that is not its key.
const CHAIN: &str = "
    CREATE TABLE a (id INT PRIMARY KEY, name INT UNIQUE);
    CREATE TABLE b (a INT, n INT, PRIMARY KEY (a, n),
        FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE c (id INT PRIMARY KEY, a INT, n INT, code INT UNIQUE,
        FOREIGN KEY (a, n) REFERENCES b (a, n) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE d (id INT PRIMARY KEY, code INT,
        FOREIGN KEY (code) REFERENCES c (code) ON DELETE SET NULL ON UPDATE SET NULL);
    CREATE TABLE tree (id INT PRIMARY KEY, parent INT,
        FOREIGN KEY (parent) REFERENCES tree (id) ON DELETE CASCADE);";

fn chain(rows: u32) -> String {
    let numbers = numbers(rows);
    format!(
        "{CHAIN} INSERT INTO a SELECT n, n FROM {numbers}; INSERT INTO b SELECT n, 1 FROM {numbers};
         INSERT INTO c SELECT n, n, 1, n FROM {numbers}; INSERT INTO d SELECT n, n FROM {numbers};
         INSERT INTO tree SELECT n, NULLIF(n DIV 2, 0) FROM {numbers} ORDER BY n"
    )
}

/// With the target's foreign keys, with interleaving, and with nothing that would refuse a stale row.
fn targets<'a>(server: &'a Server, statements: &str) -> impl Iterator<Item = Migration<'a>> {
    [&["--interleave"][..], &["--phase", "tables"]].into_iter().map(move |options| {
        let job = Migration::bare(server.database(statements));
        job.command(&[&["schema", "--apply"], options].concat()).expect(0);
        job
    })
}

fn every_action_is_followed_through_every_level(server: &Server) {
    for job in targets(server, &chain(9)) {
        job.converge("");
        job.converge(
            "DELETE FROM a WHERE id = 1; UPDATE a SET id = 20 WHERE id = 2; UPDATE a SET id = 21 WHERE id = 20;
             UPDATE c SET code = 30 WHERE id = 3; DELETE FROM tree WHERE id = 2",
        );
        // Keys that come back at once must not bring their old children with them.
        job.converge(
            "DELETE FROM a WHERE id = 4; INSERT INTO a VALUES (4, 4); INSERT INTO b VALUES (4, 1);
             DELETE FROM a WHERE id = 5; INSERT INTO c VALUES (5, 6, 1, 5);
             SET foreign_key_checks = 0; DELETE FROM a WHERE id = 7; INSERT INTO a VALUES (7, 70)",
        );
        job.converge(
            "BEGIN; DELETE FROM tree WHERE id = 1; INSERT INTO tree VALUES (3, NULL); COMMIT",
        );
    }
}

fn a_cascade_by_a_column_that_was_not_logged_is_found(server: &Server) {
    for job in targets(server, &chain(3)) {
        job.converge("");
        job.converge("SET binlog_row_image = MINIMAL; UPDATE c SET code = 30 WHERE id = 3");
        assert_eq!(job.target.rows("SELECT code FROM d ORDER BY id"), ["1", "2", "NULL"]);
    }
}

fn children_are_found_by_the_sources_collation(server: &Server) {
    let job = Migration::bare(server.database(
        "CREATE TABLE users (login VARCHAR(9) COLLATE utf8mb4_unicode_ci PRIMARY KEY,
             code VARCHAR(9) COLLATE utf8mb4_bin UNIQUE);
         CREATE TABLE tokens (id INT PRIMARY KEY, login VARCHAR(9) COLLATE utf8mb4_unicode_ci,
             code VARCHAR(9) COLLATE utf8mb4_bin,
             FOREIGN KEY (login) REFERENCES users (login) ON DELETE CASCADE ON UPDATE CASCADE,
             FOREIGN KEY (code) REFERENCES users (code) ON DELETE SET NULL);
         INSERT INTO users VALUES ('ops', 'o'), ('zoë', 'z'), ('strasse', 's'), ('web', 'w');
         INSERT INTO tokens VALUES (1, 'Ops', NULL), (2, 'ops ', NULL), (3, 'ZOE', NULL),
             (4, 'Straße', NULL), (5, 'web', 'o '), (6, 'WEB', NULL)",
    ));
    job.command(&["schema", "--apply", "--phase", "tables"]).expect(0);
    job.converge("");
    job.converge("DELETE FROM users WHERE login IN ('ops', 'strasse')");
    job.converge(
        "DELETE FROM users WHERE login = 'zoë'; UPDATE users SET login = 'www' WHERE code = 'w'",
    );
    assert_eq!(job.target.rows("SELECT login, code FROM tokens"), ["www|NULL", "www|NULL"]);
}

/// Keys are carried down two levels, deletes come by two paths, and `e` refers past its parent's key.
const WEB: &str = "
    CREATE TABLE a (id INT PRIMARY KEY);
    CREATE TABLE side (id INT PRIMARY KEY);
    CREATE TABLE b (a INT, n INT, side INT, PRIMARY KEY (a, n),
        FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE ON UPDATE CASCADE,
        FOREIGN KEY (side) REFERENCES side (id) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE c (a INT, n INT, code INT UNIQUE, x INT, PRIMARY KEY (a, n),
        FOREIGN KEY (a, n) REFERENCES b (a, n) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE e (id INT PRIMARY KEY, code INT,
        FOREIGN KEY (code) REFERENCES c (code) ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE f (id INT PRIMARY KEY, e INT, FOREIGN KEY (e) REFERENCES e (id) ON DELETE SET NULL);";

fn random_histories_converge_when_the_job_is_behind(server: &Server) {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let seed = setting("SEED", 1);
    println!("SEED={seed}");
    let mut chance = fastrand::Rng::with_seed(seed);
    for job in targets(server, WEB) {
        job.converge("");
        let mut writer = job.source.session();
        for _ in 0..setting("ROUNDS", 4) {
            for _ in 0..chance.usize(40..150) {
                let [x, y, z] = [(); 3].map(|()| chance.u32(1..=4));
                let (n, code) = (chance.u32(0..2), chance.u32(1..=9));
                let statements = [
                    format!("INSERT INTO a VALUES ({x})"),
                    format!("INSERT INTO side VALUES ({x})"),
                    format!("INSERT INTO b SELECT id, {n}, {z} FROM a WHERE id <> {x} LIMIT {y}"),
                    format!("INSERT IGNORE INTO b SELECT id, {n}, {z} FROM a"),
                    format!("INSERT IGNORE INTO c SELECT a, n, {code} + 9 * a + 50 * n, 0 FROM b"),
                    format!("INSERT IGNORE INTO e SELECT (code + {x}) % 12, code FROM c"),
                    format!("REPLACE INTO f SELECT id % 5, id FROM e WHERE id % 4 = {x} - 1"),
                    format!("UPDATE a SET id = {x} WHERE id = {y}"),
                    format!("UPDATE side SET id = {x} WHERE id = {y}"),
                    format!("UPDATE b SET n = {n}, side = {z} WHERE a = {x}"),
                    format!("UPDATE c SET x = x + 1 WHERE a <> {x}"),
                    format!("UPDATE c SET code = code + 100 WHERE a = {x} AND n = {n}"),
                    format!("DELETE FROM {} WHERE id = {x}", ["a", "side"][n as usize]),
                ];
                // Many break a constraint, which leaves the source as it was.
                let _ = writer.try_sql(&statements[chance.usize(..statements.len())]);
            }
            job.converge("");
        }
    }
}

#[test]
#[ignore = "needs MySQL"]
fn a_grandchild_written_between_a_key_change_and_a_delete_goes() {
    let rows = "INSERT INTO a VALUES (1), (5); INSERT INTO side VALUES (1), (5);
        INSERT INTO b VALUES (1, 0, 1), (5, 0, 5); INSERT INTO c VALUES (1, 0, 1, 0), (5, 0, 5, 0)";
    for job in targets(&MYSQL, &format!("{WEB} {rows}")) {
        job.converge("");
        job.converge(
            "UPDATE a SET id = id + 1; UPDATE c SET x = 1;
             DELETE FROM a WHERE id = 2; DELETE FROM side WHERE id = 5",
        );
        assert_eq!(job.target.rows("SELECT COUNT(*) FROM c"), ["0"]);
    }
}

#[test]
#[ignore = "needs MySQL"]
fn children_outlast_a_parent_that_is_deleted_unchecked_and_loaded_again() {
    let job = Migration::new(&MYSQL, &chain(2));
    job.converge("");
    job.source.sql("SET foreign_key_checks = 0; DELETE FROM a");
    job.command(&["run"]).expect(3);
    job.converge("INSERT INTO a VALUES (1, 10), (2, 20)");
    assert_eq!(job.target.rows("SELECT COUNT(*) FROM c"), ["2"]);
}

#[test]
#[ignore = "needs MySQL"]
fn the_letter_of_a_row_that_a_cascade_removed_brings_nothing_back() {
    let job = Migration::bare(MYSQL.database(
        "CREATE TABLE a (id INT PRIMARY KEY);
         CREATE TABLE b (id INT PRIMARY KEY, a INT, body TEXT, price DECIMAL(5, 2), seen DATETIME,
             FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE);
         INSERT INTO a VALUES (1), (2);
         INSERT INTO b VALUES (1, 1, 'long', 1.5, NOW()), (2, 2, 'long', 2, NOW())",
    ));
    job.target.alter(
        "CREATE TABLE a (id INT64) PRIMARY KEY (id);
         CREATE TABLE b (id INT64, a INT64, body STRING(3), price NUMERIC, seen TIMESTAMP) PRIMARY KEY (id)",
    );
    let severe = || job.command(&["run", "--json"]).expect(3).json()["severe"].clone();
    assert_eq!([severe(), severe()], [2, 2]);
    job.source.sql("DELETE FROM a WHERE id = 1");
    assert_eq!(severe(), 1);
    job.target.alter("ALTER TABLE b ALTER COLUMN body STRING(MAX)");
    job.project.run(&["dlq", "replay", FILE]).expect(0);
    assert_eq!(job.target.rows("SELECT id FROM b"), ["2"]);
}

#[test]
#[ignore = "needs MySQL"]
fn a_cascade_through_rows_that_were_never_copied_is_found() {
    for job in targets(&MYSQL, &chain(3)) {
        job.configure("throttle_query = \"SELECT COUNT(*) FROM a WHERE id = 1\"");
        let running = job.follow();
        wait_for("the throttle", || {
            job.status()["progress"]["warnings"].to_string().contains("throttle_query")
        });
        job.source.sql("INSERT INTO c VALUES (9, 1, 1, 9); INSERT INTO d VALUES (9, 9); DELETE FROM a WHERE id = 1");
        job.wait_until_equal(&running);
        drop(running);
        job.converge("");
    }
}

#[test]
#[ignore = "needs MySQL"]
fn a_sweep_keeps_a_row_with_null_in_the_targets_key() {
    let job = Migration::bare(MYSQL.database(
        "CREATE TABLE a (id INT PRIMARY KEY);
         CREATE TABLE b (id INT PRIMARY KEY, a INT, FOREIGN KEY (a) REFERENCES a (id) ON DELETE CASCADE);
         CREATE TABLE c (id INT PRIMARY KEY, b INT, FOREIGN KEY (b) REFERENCES b (id) ON DELETE CASCADE);
         INSERT INTO a VALUES (1), (2); INSERT INTO b VALUES (1, 1), (2, 2);
         INSERT INTO c VALUES (1, 1), (2, 2), (3, NULL)",
    ));
    job.target.alter(
        "CREATE TABLE a (id INT64) PRIMARY KEY (id); CREATE TABLE b (id INT64, a INT64) PRIMARY KEY (id);
         CREATE TABLE c (id INT64, b INT64) PRIMARY KEY (b, id)",
    );
    // A cascade through a table that is being copied has all of `c` read again.
    job.configure("throttle_query = \"SELECT COUNT(*) FROM a WHERE id = 1\"");
    let running = job.follow();
    wait_for("the throttle", || {
        job.status()["progress"]["warnings"].to_string().contains("throttle_query")
    });
    job.source.sql("INSERT INTO c VALUES (8, NULL), (9, 1); DELETE FROM a WHERE id = 1");
    job.wait_until_equal(&running);
    drop(running);
    job.converge("");
}

#[test]
#[ignore = "needs MySQL"]
fn a_run_ends_though_a_row_that_moved_within_a_tree_is_a_letter() {
    let job = Migration::bare(MYSQL.database(
        "CREATE TABLE tree (id INT PRIMARY KEY, parent INT, body TEXT,
             FOREIGN KEY (parent) REFERENCES tree (id) ON DELETE CASCADE);
         INSERT INTO tree VALUES (1, NULL, 'a'), (2, NULL, 'b'), (3, 1, 'c'), (4, 3, 'd')",
    ));
    job.target.alter("CREATE TABLE tree (id INT64, parent INT64, body STRING(3)) PRIMARY KEY (id)");
    job.converge("");
    job.source.sql("UPDATE tree SET parent = 2, body = 'long' WHERE id = 3");
    job.command(&["run"]).expect(3);
    job.converge("UPDATE tree SET body = 'c' WHERE id = 3");
}

#[test]
#[ignore = "needs MySQL"]
fn a_cycle_of_foreign_keys_is_copied_and_renumbered() {
    let job = Migration::new(
        &MYSQL,
        "SET foreign_key_checks = 0;
         CREATE TABLE store (id INT PRIMARY KEY, manager INT NOT NULL UNIQUE,
             FOREIGN KEY (manager) REFERENCES staff (id) ON UPDATE CASCADE);
         CREATE TABLE staff (id INT PRIMARY KEY, store INT NOT NULL,
             FOREIGN KEY (store) REFERENCES store (id) ON UPDATE CASCADE);
         CREATE TABLE visits (store INT, FOREIGN KEY (store) REFERENCES store (id) ON UPDATE CASCADE);
         INSERT INTO store VALUES (1, 1), (2, 2); INSERT INTO staff VALUES (1, 1), (2, 2), (3, 1);
         INSERT INTO visits VALUES (1), (1), (2)",
    );
    job.converge("");
    job.converge("UPDATE store SET id = 9 WHERE id = 1; UPDATE staff SET id = 8 WHERE id = 2");
}

fn random_cascades_converge_through_a_slow_copy_and_kills(server: &Server) {
    const KEYS: u32 = 40;
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("SEED={seed}");
    let mut chance = fastrand::Rng::with_seed(seed);
    for job in targets(server, &chain(KEYS)) {
        job.configure("page_rows = 5\nmax_rows_per_second = 60");
        let mut writer = job.source.session();
        for _ in 0..4 {
            let (read, running) = (job.status()["read"].as_u64(), job.follow());
            wait_for("the job to save some work", || {
                assert_eq!(running.exited(), None);
                for _ in 0..25 {
                    let [x, y, z, code] = [(); 4].map(|()| chance.u32(1..=KEYS));
                    let statements = [
                        format!("INSERT INTO a VALUES ({x}, {y})"),
                        format!("INSERT INTO b VALUES ({x}, {y} % 2)"),
                        format!("INSERT INTO b VALUES ({y}, {z} % 2)"),
                        format!("INSERT INTO c VALUES ({x}, {y}, {z} % 2, {code})"),
                        format!("REPLACE INTO c VALUES ({x}, {y}, {z} % 2, {code})"),
                        format!("REPLACE INTO d SELECT {x}, code FROM c WHERE id = {y}"),
                        format!("REPLACE INTO tree VALUES ({x}, NULLIF({x} DIV 2, 0))"),
                        format!("UPDATE a SET id = {x} WHERE id = {y}"),
                        format!("UPDATE a SET name = {x} WHERE id = {y}"),
                        format!("UPDATE c SET code = {code} WHERE id = {y}"),
                        format!("DELETE FROM a WHERE id = {x} AND {z} % 3 = 0"),
                    ];
                    // Many break a constraint, which leaves the source as it was.
                    let _ = writer.try_sql(&statements[chance.usize(..statements.len())]);
                }
                job.status()["read"].as_u64() > read
            });
        }
        job.configure("");
        job.converge("");
    }
}

#[test]
#[ignore = "needs MySQL"]
fn a_cascade_passes_through_rows_that_the_mapping_leaves_out() {
    for mapping in ["[mapping]\ndrop_tables = ['b']", "[mapping.tables.b]\nfilter = 'a != 1'"] {
        let job = Migration::bare(MYSQL.database(&chain(2)));
        job.configure(mapping);
        job.command(&["schema", "--apply", "--phase", "tables"]).expect(0);
        job.run();
        job.source.sql("DELETE FROM a WHERE id = 1");
        job.run();
        assert_eq!(job.target.rows("SELECT id FROM c"), ["2"], "{mapping}");
    }
}
