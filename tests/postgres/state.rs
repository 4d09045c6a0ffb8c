//! What `status` says while the source cannot be read.

use serde_json::Value as Json;

use super::Migration;
use super::server::{Database, Server};
use crate::support::{Spanner, wait_for, wait_for_value};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";

#[track_caller]
fn waiting_for(it: &Migration, words: &str) -> Json {
    wait_for_value(words, || {
        let status = it.call("status --json");
        let is_told = status.code == 3 && status.json()["waiting"].to_string().contains(words);
        is_told.then(|| status.json())
    })
}

fn wait_until_well(it: &Migration) {
    wait_for("the job to follow", || {
        let status = it.call("status --json");
        status.code == 0 && status.json()["progress"]["lag_seconds"] == 0.0
    });
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_source_that_is_silent_or_refuses_is_a_wait_with_a_growing_lag() {
    let server = Server::alone();
    let source = Database { port: server.port, name: "postgres".into() };
    source.execute(TABLE);
    let it =
        Migration::between(source, Spanner::create("CREATE TABLE t (id INT64) PRIMARY KEY (id)"));
    let job = it.follow();
    wait_until_well(&it);
    let sender = it.slot("active_pid").remove(0);
    let signal =
        |name: &str| std::process::Command::new("kill").args([name, &sender]).status().unwrap();

    signal("-STOP");
    let status = waiting_for(&it, "sends nothing");
    assert!(status["progress"]["lag_seconds"].as_f64() > Some(5.0), "{status}");
    signal("-CONT");
    wait_until_well(&it);

    let _server = std::thread::scope(|scope| {
        let gate = format!("until [ -e {}/go ]; do sleep 0.1; done", server.data.display());
        let go = server.data.join("go");
        let restarting = scope.spawn(move || server.restart("fast", &gate));
        let lag =
            || waiting_for(&it, "cannot connect")["progress"]["lag_seconds"].as_f64().unwrap();
        let first = lag();
        wait_for("the lag to grow", || lag() > first + 1.0);
        std::fs::write(go, "").unwrap();
        restarting.join().unwrap()
    });
    assert!(job.output().contains("waiting for the source"), "{}", job.output());
    wait_until_well(&it);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_lock_on_a_scanned_table_is_not_blamed_on_the_log() {
    let it = Migration::new(&format!("{TABLE}; CREATE TABLE keyless (n int)"));
    let _job = it.follow();
    wait_until_well(&it);
    let mut holder = it.source.session();
    holder.send("BEGIN; LOCK TABLE keyless");
    let status = waiting_for(&it, "source");
    assert!(status["waiting"].to_string().contains("waits to read `public.keyless`"), "{status}");
    holder.end().unwrap();
    wait_until_well(&it);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_run_says_that_a_frozen_one_holds_the_slot() {
    let it = Migration::new(TABLE);
    let frozen = it.follow();
    wait_until_well(&it);
    frozen.signal("STOP");
    let second = it.start("run --follow");
    let status = waiting_for(&it, "An earlier run of the job still holds the slot");
    assert_eq!(status["progress"]["lag_seconds"], Json::Null);
    wait_for("the log to say so", || second.output().contains("pg_terminate_backend"));
    drop(frozen);
    wait_until_well(&it);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_next_step_leads_from_a_pause_to_the_cutover() {
    let it = Migration::with(TABLE, "schema_changes = 'pause'");
    let _job = it.follow();
    it.source.execute("CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)");
    assert!(waiting_for(&it, "schema_change")["paused"].is_string());
    let take_step = |stage: &str, command: &str| {
        let status = it.call("status --json").json();
        assert_eq!([&status["stage"], &status["next"]["command"]], [stage, command]);
        it.project.run(&Vec::from_iter(command.split(' ').skip(1))).expect(0);
    };
    take_step("following", "spanferry schema pipeline.toml --apply");
    it.wait_until_same("SELECT id FROM later");
    wait_for("the copy to end", || {
        let status = it.call("status --json").json();
        status["stage"] == "following" && status["activity"] == "running"
    });

    let part = "No difference in 1 of 2 tables. 1 was not compared.";
    it.call("verify --table t").expect(0).says(part).says("later: not compared");
    let page = std::fs::read_to_string(it.project.path("state/verify.html")).unwrap();
    assert!(page.contains(part) && !page.contains("equals"), "{page}");
    take_step("following", "spanferry verify pipeline.toml");
    take_step("verified", "spanferry cutover pipeline.toml");
    it.call("status").expect(0).says("stage:      cut over").says("spanferry cleanup");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_failure_stands_until_the_job_has_read_its_source_again() {
    let it = Migration::new(TABLE);
    it.run();
    it.source.execute(&format!("SELECT pg_drop_replication_slot('{}')", it.slot("slot_name")[0]));
    it.call("cutover").expect(1);
    let still_failed =
        || it.call("status").expect(3).says("Next: `spanferry recopy pipeline.toml --all`");
    still_failed();
    it.project.run(&["dlq", "discard", "pipeline.toml"]).expect(0);
    still_failed();
    it.call("recopy --all").expect(0);
    it.call("status").expect(0).says("Next: `spanferry run pipeline.toml --follow`");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_last_comparison_of_each_table_stands() {
    let it = Migration::new(&format!("{TABLE}; CREATE TABLE u (id int PRIMARY KEY)"));
    it.run();
    let status = |code| it.call("status --json").expect(code).json();
    it.call("verify").expect(0);
    assert_eq!(status(0)["stage"], "verified");
    it.call("recopy t").expect(0);
    assert_eq!(status(0)["verification"]["outdated"], true);

    it.target.execute("INSERT INTO u (id) VALUES (7)");
    it.call("cutover --quiet-for 0").expect(3);
    it.call("verify --table t").expect(0);
    let last = status(3)["verification"].take();
    assert_eq!(last["differing"], serde_json::json!({"u": 1}));
    assert_eq!([&last["rows"], &last["mismatches"]], [1, 0]);
    it.target.execute("DELETE FROM u WHERE id = 7");
    it.call("cutover --quiet-for 0").expect(0);
    assert_eq!(status(0)["verification"]["verdict"], "The target equals the source.");
    it.call("cleanup --yes").expect(0);
    assert_eq!(status(0)["next"], Json::Null);
}
