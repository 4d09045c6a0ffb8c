//! The source driven step by step, to put its reads and the log in a chosen order.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde_json::{Value as Json, json};
use spanferry::internal::db::driver::{SecretUrl, Settings};
use spanferry::internal::db::mysql;
use spanferry::internal::model::{Change, ErrorClass, Op, Version};
use spanferry::internal::source::{Feedback, Slice, Source, Work, live};
use tempfile::TempDir;

use super::alone;
use super::server::{Database, Flavor, MYSQL, Server, numbers};
use crate::support::{block_on, wait_for, wait_for_value};

on_both_servers!(
    every_order_of_read_update_delete_and_apply_converges,
    a_huge_transaction_passes_in_slices_and_has_the_same_versions_when_read_again,
);

const WEIGHT: usize = 1 << 20;

struct Stepped<'a> {
    database: &'a Database<'a>,
    source: Box<dyn Source>,
}

impl<'a> Stepped<'a> {
    fn open(database: &'a Database<'a>, state: &TempDir, position: Option<Json>) -> Self {
        let (settings, driver) = (database.settings(), database.driver());
        Self {
            database,
            source: block_on(alone::open(&settings, driver, state.path(), position, true)),
        }
    }

    fn save(&mut self) -> Json {
        let position = block_on(self.source.position()).unwrap();
        block_on(self.source.saved()).unwrap();
        position
    }

    fn step(&mut self) -> Slice {
        if self.source.awaits_save() {
            self.save();
        }
        match block_on(self.source.next(WEIGHT)) {
            Err(fault) if fault.class() == ErrorClass::Unavailable => Slice::default(),
            slice => slice.unwrap(),
        }
    }

    /// The next slice that has work. It stays unfinished.
    fn work(&mut self) -> Slice {
        wait_for_value("a slice", || {
            (0..50).map(|_| self.step()).find(|slice| !slice.work.is_empty())
        })
    }

    /// Its changes, and its pages' notes.
    fn read(&self, slice: Slice) -> (Vec<Change>, Vec<Vec<u8>>) {
        let fetcher = live::fetcher(vec![(self.database.settings(), self.database.driver())]);
        let (mut batches, mut notes) = (Vec::new(), Vec::new());
        for work in slice.work {
            match work {
                Work::Fetch(task) => {
                    let fetched = block_on(fetcher.fetch(&task)).unwrap();
                    batches.extend(fetched.batches);
                    notes.push(fetched.note);
                }
                Work::Changes(batch) => batches.push(batch),
                other => panic!("{other:?}"),
            }
        }
        (batches.into_iter().flat_map(|batch| batch.changes).collect(), notes)
    }

    /// Finishes slices until the source has settled, and gives their changes.
    fn settle(&mut self) -> Vec<Change> {
        let mut all = Vec::new();
        wait_for("the source to settle", || {
            let slice = self.step();
            let is_done = slice.caught_up && slice.settled;
            if !slice.work.is_empty() {
                let (changes, notes) = self.read(slice);
                all.extend(changes);
                self.source.feedback(Feedback::Finished(notes)).unwrap();
            }
            is_done
        });
        all
    }
}

/// What the guard leaves of one row.
fn guarded<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Option<String> {
    let (mut row, mut shadow) = (None, None::<&Version>);
    for change in changes {
        if shadow.is_none_or(|held| change.version.replaces(held)) {
            row = (change.op != Op::Delete).then(|| change.row.view().to_string());
            shadow = Some(&change.version).filter(|version| version.leaves_shadow()).or(shadow);
        }
    }
    row
}

fn every_order_of_read_update_delete_and_apply_converges(server: &Server) {
    let writes = ["UPDATE t SET v = 2", "DELETE FROM t"];
    for (count, expected) in [(1, Some("1, 2")), (2, None)] {
        for read_after in 0..=count {
            let database = server.database(
                "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1)",
            );
            let state = TempDir::new().unwrap();
            let mut stepped = Stepped::open(&database, &state, None);
            let (mut pages, mut changes) = (Some(stepped.work()), Vec::new());
            for written in 0..=count {
                if let Some(pages) = pages.take_if(|_| written == read_after) {
                    changes.extend(stepped.read(pages).0);
                }
                if let Some(write) = writes[..count].get(written) {
                    database.sql(write);
                    let logged = stepped.work();
                    changes.extend(stepped.read(logged).0);
                }
            }
            assert_eq!(changes.len(), count + usize::from(read_after < 2));
            // With three changes at most, rotations and their reverses are all the orders.
            for _ in 0..changes.len() {
                changes.rotate_left(1);
                assert_eq!(guarded(&changes).as_deref(), expected, "{changes:?}");
                assert_eq!(guarded(changes.iter().rev()).as_deref(), expected, "{changes:?}");
            }
        }
    }
}

fn a_huge_transaction_passes_in_slices_and_has_the_same_versions_when_read_again(server: &Server) {
    const ROWS: usize = 60_000;
    let database = server.database("CREATE TABLE t (id INT PRIMARY KEY, pad VARCHAR(500))");
    let state = TempDir::new().unwrap();
    let mut stepped = Stepped::open(&database, &state, None);
    stepped.settle();
    let before = stepped.save();
    // A new file starts its offsets anew, and the later row must still win.
    database.sql(&format!(
        "INSERT INTO t SELECT n, REPEAT('x', 500) FROM {}; FLUSH BINARY LOGS; DELETE FROM t WHERE id = 1",
        numbers(ROWS as u32)
    ));
    let read_all = |stepped: &mut Stepped<'_>, cuts_connection: bool| {
        let mut versions: Vec<Version> = Vec::new();
        while versions.len() <= ROWS {
            let slice = stepped.work();
            assert!(slice.weight < 2 * WEIGHT, "{}", slice.weight);
            if versions.is_empty() && cuts_connection {
                let readers = format!(
                    "SELECT id FROM information_schema.processlist WHERE db = '{}' AND command LIKE 'Binlog%'",
                    database.name
                );
                server.sql(&format!("KILL {}", server.sql(&readers)[0]));
            }
            versions.extend(stepped.read(slice).0.into_iter().map(|change| change.version));
            stepped.source.feedback(Feedback::Finished(Vec::new())).unwrap();
            assert!(versions.len() >= ROWS || !stepped.source.at_boundary());
        }
        versions
    };
    let first = read_all(&mut stepped, true);
    assert_eq!(first.len(), ROWS + 1);
    assert!(first.windows(2).all(|pair| pair[1].replaces(&pair[0])));
    assert!(first == read_all(&mut Stepped::open(&database, &state, Some(before)), false));
}

#[test]
#[ignore = "needs MySQL"]
fn the_start_is_saved_before_the_first_row() {
    let database = MYSQL.database("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)");
    let state = TempDir::new().unwrap();
    let mut stepped = Stepped::open(&database, &state, None);
    for _ in 0..20 {
        assert!(block_on(stepped.source.next(WEIGHT)).unwrap().work.is_empty());
    }
    assert!(stepped.source.awaits_save());
    let position = stepped.save();
    database.sql("UPDATE t SET id = 2");
    let changes = Stepped::open(&database, &state, Some(position)).settle();
    let rows: HashMap<_, _> =
        changes.iter().map(|change| (change.op, change.row.view().to_string())).collect();
    assert_eq!(rows, HashMap::from([(Op::Insert, "2".into()), (Op::Update, "2".into())]));
}

/// Semi-synchronous replication logs a commit, and shows it only once a replica has answered.
#[test]
#[ignore = "needs MySQL and MariaDB"]
fn a_transaction_that_is_logged_but_not_yet_visible_is_waited_for() {
    for (flavor, hold, release) in [
        (
            Flavor::MySql,
            "INSTALL PLUGIN rpl_semi_sync_source SONAME 'semisync_source.so';
             SET GLOBAL rpl_semi_sync_source_timeout = 600000, GLOBAL rpl_semi_sync_source_enabled = ON",
            "SET GLOBAL rpl_semi_sync_source_enabled = OFF",
        ),
        (
            Flavor::MariaDb,
            "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, GLOBAL rpl_semi_sync_master_timeout = 600000,
             GLOBAL rpl_semi_sync_master_enabled = ON",
            "SET GLOBAL rpl_semi_sync_master_enabled = OFF",
        ),
    ] {
        let server = Server::start(flavor, &[]);
        let database = server.database(
            "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1);
             CREATE TABLE c (p INT PRIMARY KEY, FOREIGN KEY (p) REFERENCES p (id) ON UPDATE CASCADE);
             INSERT INTO c VALUES (1)",
        );
        let state = TempDir::new().unwrap();
        let mut stepped = Stepped::open(&database, &state, None);
        stepped.settle();
        server.sql(hold);
        std::thread::scope(|scope| {
            scope.spawn(|| database.sql("UPDATE p SET id = 2"));
            let logged = stepped.work();
            let mut rows: Vec<_> = stepped.read(logged).0.iter().map(|change| change.row.view().to_string()).collect();
            // From 9.6 on, MySQL logs the child too.
            rows.dedup();
            stepped.source.feedback(Feedback::Finished(Vec::new())).unwrap();
            let stale = database.sql("SELECT p FROM c");
            let waits = (0..10).map(|_| stepped.step()).all(|slice| slice.work.is_empty() && !slice.settled);
            server.sql(release);
            assert_eq!((rows, stale, waits), (vec!["2".into()], vec!["1".into()], true));
        });
        let rows: Vec<_> = stepped.settle().iter().map(|change| change.row.view().to_string()).collect();
        assert_eq!(rows, ["2"]);
    }
}

#[test]
#[ignore = "needs MySQL"]
fn a_log_that_cannot_be_opened_is_tried_ever_more_rarely() {
    let database = MYSQL.database("CREATE TABLE t (id INT PRIMARY KEY)");
    let state = TempDir::new().unwrap();
    let mut stepped = Stepped::open(&database, &state, None);
    stepped.settle();
    let position = Some(stepped.save());
    // Queries take the one connection that this user may have.
    MYSQL.sql(
        "SET sql_log_bin = 0; CREATE USER lone@'127.0.0.1' IDENTIFIED BY 'pass word' WITH MAX_USER_CONNECTIONS 1;
         GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO lone@'127.0.0.1'",
    );
    let url = SecretUrl::new(database.url().replace("ferry", "lone"));
    let settings =
        Settings { url, max_connections: Some(1.try_into().unwrap()), ..database.settings() };
    let driver = mysql::driver(&settings, state.path()).unwrap();
    stepped.source = block_on(alone::open(&settings, driver, state.path(), position, true));
    let (began, mut failures) = (Instant::now(), 0);
    wait_for("seven failures", || {
        failures += (0..4).filter(|_| block_on(stepped.source.next(WEIGHT)).is_err()).count();
        failures >= 7
    });
    // The sum of the six shortest pauses. A slow machine only adds to it.
    assert!(began.elapsed() >= Duration::from_millis(1_575), "{:?}", began.elapsed());
    assert!(stepped.source.progress().waits[0].cause.contains("max_user_connections"));

    MYSQL.sql("SET sql_log_bin = 0; ALTER USER lone@'127.0.0.1' WITH MAX_USER_CONNECTIONS 0");
    database.sql("INSERT INTO t VALUES (1)");
    let slice = stepped.work();
    assert_eq!(stepped.read(slice).0.len(), 1);
    assert_eq!(stepped.source.progress().waits, []);
}

#[test]
fn the_position_keeps_its_golden_form() {
    let golden: Json = serde_json::from_str(include_str!("golden/position.json")).unwrap();
    let shards = live::read_position(&golden).unwrap();
    assert_eq!(json!({"format": 1, "shards": shards}), golden);
    let key = shards[0].copies[0].unread[0].after.as_ref().unwrap();
    assert_eq!(
        key.view().to_string(),
        r#"NULL, true, -1, 1.5, NaN, 1.50, "a", 0x00ff, 1970-01-02, 1970-01-01T00:00:01.5Z, {}, [1]"#
    );
    let newer = live::read_position(&json!({"format": 2, "shards": []})).unwrap_err();
    assert!(newer.to_string().contains("its format is 2, not 1"), "{newer}");
}

#[test]
#[ignore = "needs MySQL"]
fn the_tables_definitions_keep_their_golden_form() {
    let database = MYSQL.database("CREATE TABLE t (id INT PRIMARY KEY, name VARCHAR(9) UNIQUE); INSERT INTO t VALUES (1, 'a')");
    let state = TempDir::new().unwrap();
    let mut stepped = Stepped::open(&database, &state, None);
    stepped.settle();
    let position = stepped.save();
    let path = state.path().join(position["shards"][0]["outlines"].as_str().unwrap());
    let mut stored: Json = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let golden = include_str!("golden/tables.json").replace("shop", &database.name);
    assert_eq!(stored.as_object_mut().unwrap().remove("recipes"), Some(json!({"t": []})));
    assert_eq!(stored, serde_json::from_str::<Json>(&golden).unwrap());

    // A file without recipes leads to no new copy.
    std::fs::write(path, golden).unwrap();
    assert_eq!(Stepped::open(&database, &state, Some(position)).settle(), []);
}

#[test]
#[ignore = "needs MySQL"]
fn the_journal_of_rereads_keeps_its_golden_form_and_is_taken_up() {
    let database =
        MYSQL.database("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1), (2)");
    let state = TempDir::new().unwrap();
    let mut stepped = Stepped::open(&database, &state, None);
    stepped.settle();
    let position = stepped.save();
    let entry = state.path().join("doubts/shard/1-0.json");
    std::fs::create_dir_all(entry.parent().unwrap()).unwrap();
    let golden = r#"{"format":1,"doubts":[{"table":"t","about":{"keys":[[{"int":2}],[{"int":3}]]},"not_before":null}]}"#;
    std::fs::write(&entry, golden).unwrap();

    let mut stepped = Stepped::open(&database, &state, Some(position));
    let changes = stepped.settle();
    let changes: Vec<_> =
        changes.iter().map(|change| (change.op, change.row.view().to_string())).collect();
    assert_eq!(changes, [(Op::Delete, "3".into()), (Op::Insert, "2".into())]);
    stepped.save();
    assert!(!entry.exists());
}
