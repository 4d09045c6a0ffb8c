//! `status`, the API and the metrics tell the same of a job that is not well.

use serde_json::Value as Json;

use super::{SCHEMA, Server, deliver, event, pipeline, project};
use crate::support::{Project, wait_for, wait_for_value};

fn metric(server: &Server, start: &str) -> Option<f64> {
    let all = server.send("GET", "/metrics", &[], String::new()).1;
    let line = all.lines().find(|line| line.starts_with(&format!("spanferry_{start}")))?;
    line.rsplit(' ').next()?.parse().ok()
}

fn status(project: &Project, code: i32) -> Json {
    project.run(&["status", "shop.toml", "--json"]).expect(code).json()
}

/// A file of so many notes.
fn deliver_many(project: &Project, count: u32, text: &str) {
    let events = (1..=count).map(|id| event("notes", id, text) + "\n");
    project.write("shop/many.jsonl", events.collect::<String>());
}

fn limited_to(rate: u32) -> String {
    pipeline("shop") + &format!("max_rows_per_second = {rate}\n")
}

#[test]
fn a_frozen_job_and_a_failed_one_have_no_lag_and_need_a_person() {
    let project = project();
    project.write("shop.toml", pipeline("shop"));
    let server = Server::serve(&project, &[]);
    server.create(&project, "shop");
    let job = server.wait_until("shop", "/progress/lag_seconds", 0.0);
    assert_eq!(status(&project, 0)["activity"], "running");
    let signal = |name: &str| {
        let process = job["process"].to_string();
        assert!(
            std::process::Command::new("kill").args([name, &process]).status().unwrap().success()
        );
    };

    signal("-STOP");
    for shown in [server.wait_until("shop", "/activity", "silent"), status(&project, 3)] {
        assert_eq!(shown["waiting"][0]["kind"], "silent");
        assert!(shown["age_seconds"].as_f64() > Some(9.0), "{shown}");
        assert_eq!(shown["progress"]["lag_seconds"], Json::Null);
    }
    assert_eq!([metric(&server, "needs_attention"), metric(&server, "lag")], [Some(1.0), None]);

    project.write("schema.sql", "CREATE NONSENSE");
    signal("-KILL");
    server.wait_until("shop", "/activity", "failed");
    let shown = project.run(&["status", "shop.toml"]).expect(3).stdout;
    assert!(
        shown.starts_with("shop has failed.") && shown.contains("schema.sql, line 1"),
        "{shown}"
    );
    assert!(shown.contains("Next: `spanferry job resume shop`"), "{shown}");
    project.write("schema.sql", SCHEMA);
    server.call("POST", "/shop/resume", None);
    assert_eq!(server.wait_until("shop", "/activity", "running")["needs_attention"], false);
    assert_eq!(status(&project, 0)["waiting"], Json::Array(Vec::new()));
}

#[test]
fn the_breaker_is_a_pause_with_a_remedy_and_a_growing_lag() {
    let project = project();
    let text = pipeline("shop") + "[dead_letters]\npause_after = 1";
    project.write("shop.toml", &text);
    let server = Server::serve(&project, &[]);
    deliver(&project, "shop", 9, "first");
    server.call("POST", "", Some(&text));
    server.wait_until("shop", "/progress/lag_seconds", 0.0);
    deliver_many(&project, 2, "far too long");
    server.wait_until("shop", "/activity", "paused");
    wait_for("the lag to grow", || metric(&server, "lag") > Some(3.0));
    assert_eq!(status(&project, 3)["next"]["command"], "spanferry dlq list shop.toml");
    assert!(metric(&server, r#"waiting_seconds{pipeline="shop",kind="breaker"}"#).is_some());
}

#[test]
fn a_limited_target_shows_its_rate_before_any_epoch_has_ended() {
    let project = project();
    deliver_many(&project, 2_000, "a");
    let server = Server::serve(&project, &[]);
    assert_eq!(server.call("POST", "", Some(&limited_to(20))).0, 201);
    let job = wait_for_value("a rate near the limit", || {
        let job = server.call("GET", "/shop", None).1;
        job["records_per_second"].as_f64().filter(|it| (10.0..=25.0).contains(it)).map(|_| job)
    });
    assert_eq!(job["ledger"]["read"], 0);
}

#[test]
fn a_replay_that_outlasts_its_job_is_not_finished_by_the_server() {
    let project = project();
    deliver_many(&project, 300, "far too long");
    let server = Server::serve(&project, &[]);
    assert_eq!(server.call("POST", "", Some(&limited_to(2))).0, 201);
    server.wait_until("shop", "/ledger/severe", 300);
    server.call("POST", "/shop/pause", None);
    project.write("schema.sql", SCHEMA.replace("(8)", "(MAX)"));
    server.call("POST", "/shop/resume", None);
    server.wait_until("shop", "/activity", "running");
    let rows = || -> u32 {
        let database = rusqlite::Connection::open(project.path("shop.db")).unwrap();
        database.query_row("SELECT count(*) FROM notes", [], |row| row.get(0)).unwrap()
    };

    std::thread::scope(|scope| {
        let replay = scope.spawn(|| server.call("POST", "/shop/replay", None));
        wait_for("the replay to begin", || rows() > 0);
        let paused = server.call("POST", "/shop/pause", None).1;
        assert_eq!([&paused["state"], &paused["activity"]], ["paused"; 2]);
        let written = rows();
        let (status, reply) = replay.join().unwrap();
        assert!(status == 409 && reply.to_string().contains("when it is resumed"), "{reply}");
        assert_eq!(rows(), written);
    });
}

#[test]
fn a_server_takes_the_demo_and_warns_of_its_bad_row() {
    let demo = Project::new().env("SPANFERRY_API_TOKEN", super::TOKEN);
    demo.run(&["demo", "."]).expect(0);
    let server = Server::serve(&demo, &[]);
    let created = demo.run(&["job", "create", "pipeline.toml", "--server", &server.address]);
    assert!(created.expect(0).stderr.contains("warning: table orders: column `note`"));
    server.wait_until("demo", "/activity", "running");
}
