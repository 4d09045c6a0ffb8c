//! Tables without a key, and the index that finds their rows.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value as Json, json};
use spanferry::internal::model::{Row, Value};
use spanferry::internal::source::live::keyless::{Index, entry};
use spanferry::internal::source::live::read_position;
use spanferry::internal::store::Store;
use tempfile::TempDir;

use crate::postgres::Migration;
use crate::support::{block_on, wait_for};

fn row(value: i64) -> Row {
    Row::of([Value::Int(value)])
}

#[test]
fn the_index_finds_the_lowest_number_through_writes_merges_and_restarts() {
    let (folder, mut random) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(1));
    let open = |runs, recent| Index::new(Store::local(folder.path()), "run".into(), runs, recent);
    let mut index = open(Vec::new(), BTreeSet::new());
    let (mut model, mut numbers) = (BTreeMap::<i64, BTreeSet<u64>>::new(), 1..);
    for round in 0..6 {
        // One value has so many rows that they span two objects.
        for number in numbers.by_ref().take(18_000) {
            let value = if random.bool() { 0 } else { random.i64(1..20_000) };
            model.entry(value).or_default().insert(number);
            index.toggle(entry(&row(value), number));
        }
        for _ in 0..300 {
            let [old, new] = [(); 2].map(|()| random.i64(-10_000..20_000).max(0));
            let number = block_on(index.find(&row(old))).unwrap();
            assert_eq!(number, model.entry(old).or_default().pop_first(), "{old} in {round}");
            let Some(number) = number else { continue };
            index.toggle(entry(&row(old), number));
            if random.bool() {
                model.entry(new).or_default().insert(number);
                index.toggle(entry(&row(new), number));
            }
        }
        // What is stored lacks a later change.
        let later = entry(&row(0), 0);
        index.toggle(later);
        let (runs, recent) = block_on(index.store([later], 0)).unwrap();
        assert_eq!(block_on(index.find(&row(0))).unwrap(), Some(0));
        index = open(runs, recent.into_iter().collect());
        wait_for("the merge", || block_on(index.merge()).map(|_| !index.is_merging()).unwrap());
    }
    let (runs, _) = block_on(index.store([], 0)).unwrap();
    assert!(runs.len() == 3 && runs.iter().any(|run| run.objects().count() == 4), "{runs:?}");
}

#[test]
fn the_index_keeps_its_golden_form() {
    let golden: Json =
        serde_json::from_str(include_str!("../golden/keyless-index-1.json")).unwrap();
    let shards = read_position(&golden["position"]).unwrap();
    assert_eq!(json!({"format": 1, "shards": shards}), golden["position"]);

    let folder = TempDir::new().unwrap();
    let entries = BTreeSet::from([entry(&row(7), 1), entry(&Row::of([Value::Text("a")]), 2)]);
    let mut index = Index::new(Store::local(folder.path()), String::new(), Vec::new(), entries);
    let (runs, _) = block_on(index.store([], 0)).unwrap();
    let object = std::fs::read(folder.path().join(format!("{}-0", runs[0].name))).unwrap();
    assert_eq!(hex::encode(object), golden["object"]);
}

const BAG: &str = "SELECT a, length(b) FROM bag ORDER BY 1, 2";

#[test]
#[ignore = "needs PostgreSQL"]
fn a_change_costs_itself_across_a_kill_in_both_modes() {
    let job = Migration::new(
        "CREATE TABLE t (id int PRIMARY KEY);
         CREATE TABLE bag (a int, b text, c char(4) DEFAULT 'c', d numeric DEFAULT 1.50,
             e jsonb DEFAULT '{\"k\": 1}', f float8 DEFAULT 0.1, g timestamptz DEFAULT '2020-01-01');
         ALTER TABLE bag REPLICA IDENTITY FULL, ALTER b SET STORAGE EXTERNAL;
         INSERT INTO bag SELECT n % 3, repeat('x', 3000) FROM generate_series(1, 30) n",
    );
    // The update leaves a large value unchanged.
    let churn = "INSERT INTO bag VALUES (1, 'new'), (1, 'new');
        UPDATE bag SET a = 2 WHERE ctid = (SELECT min(ctid) FROM bag WHERE a = 0);
        DELETE FROM bag WHERE ctid = (SELECT max(ctid) FROM bag WHERE a = 1)";
    let (file, mut read) =
        (std::fs::read_to_string(job.project.path("pipeline.toml")).unwrap(), 30);
    for mode in ["row", "transaction"] {
        let section = format!("[target]\nconsistency = '{mode}'");
        job.project.write("pipeline.toml", file.replace("[target]", &section));
        let running = job.follow();
        job.source.execute(churn);
        job.wait_until_same(BAG);
        job.source.execute(churn);
        drop(running);
        read += 8;
        assert_eq!(job.run()["read"], read);
        job.assert_same(BAG);
    }
    assert_eq!(job.call("status --json").json()["consistency"][""]["lapses"], json!({"start": 1}));
}

#[test]
#[ignore = "needs PostgreSQL"]
fn each_change_beside_the_copy_counts_once() {
    let job = Migration::new(
        "CREATE TABLE t (id int PRIMARY KEY);
         CREATE TABLE bag (a int, b text); ALTER TABLE bag REPLICA IDENTITY FULL;
         INSERT INTO bag SELECT n % 3, '' FROM generate_series(1, 30) n",
    );
    let running = job.follow();
    let mut writer = job.source.session();
    writer.send(
        "DO $$ BEGIN FOR n IN 1..6000 LOOP EXIT WHEN EXISTS (SELECT FROM t);
             INSERT INTO bag VALUES (n % 3, ''); COMMIT;
             DELETE FROM bag WHERE ctid = (SELECT min(ctid) FROM bag WHERE a = n % 3);
             PERFORM pg_sleep(0.01); COMMIT;
         END LOOP; END $$",
    );
    job.source.wait_for_session("wait_event = 'PgSleep'");
    job.call("recopy bag").expect(0);
    wait_for("the copy", || running.output().contains("rows of `bag`"));
    job.source.execute("INSERT INTO t VALUES (1)");
    writer.end().unwrap();
    job.source.execute("INSERT INTO bag VALUES (9, 'last')");
    job.wait_until_same(BAG);
    assert_eq!(running.output().matches("rows of `bag`").count(), 1, "{}", running.output());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_column_that_the_log_lacks_costs_a_copy() {
    let job = Migration::new(
        "CREATE TABLE bag (a int, b text GENERATED ALWAYS AS (md5(a::text)) STORED);
         ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1), (1)",
    );
    job.run();
    for change in ["INSERT INTO bag VALUES (2)", "DELETE FROM bag WHERE a = 1"] {
        job.source.execute(change);
        job.run();
        job.assert_same("SELECT a, b FROM bag ORDER BY a");
    }
}
