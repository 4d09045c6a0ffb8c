//! The `run` and `status` commands: signals, kills, fencing, and state that belongs elsewhere.

use serde_json::Value as Json;

use super::rig::{PIPELINE, deliver};
use crate::support::{Process, Project, wait_for, wait_for_value};

pub const NOTES: &str = "CREATE TABLE notes (id INT64 NOT NULL, text STRING(3)) PRIMARY KEY (id);";
pub const NOTE: &str = "notes(id|text)";

pub fn limit_rate(project: &Project, rows_per_second: u32) {
    let limited = format!("'schema.sql', max_rows_per_second = {rows_per_second}");
    project.write("pipeline.toml", PIPELINE.replace("'schema.sql'", &limited));
}

pub fn project(ddl: &str, more: &str) -> Project {
    let project = Project::new();
    project.write("pipeline.toml", format!("{PIPELINE}{more}"));
    project.write("schema.sql", ddl);
    project
}

/// Read, applied, superseded, retry, severe and skipped.
pub fn counts(ledger: &Json) -> [u64; 6] {
    ["read", "applied", "superseded", "retry", "severe", "skipped"]
        .map(|name| ledger[name].as_u64().unwrap())
}

pub fn status(project: &Project) -> Json {
    project.run(&["status", "pipeline.toml", "--json"]).json()
}

pub fn follow(project: &Project, read: u64) -> Process {
    let job = project.start(&["run", "pipeline.toml", "--follow", "--json"]);
    wait_for("the job to catch up", || {
        let status = status(project);
        status["running"] == true && status["read"] == read
    });
    job
}

#[test]
fn the_summary_gives_tables_reasons_and_the_next_step() {
    let project = project(NOTES, "");
    assert_eq!(
        project.run(&["status", "pipeline.toml"]).expect(0).stdout,
        "shop has not run yet.\nNext: `spanferry run pipeline.toml` starts the job. To find what \
         would go wrong, run `check` first.\n"
    );
    deliver(&project, NOTE, [(1, "1|a"), (2, "1|b"), (3, "2|long")]);
    let expected = "\
table  read  applied  superseded  retry  severe  skipped
notes     3        1           1      0       1        0
total     3        1           1      0       1        0

1 severe value_too_long in notes
    Widen the column or give it the `truncate` rule, then replay.

Next: see `spanferry dlq list pipeline.toml`, mend the causes, then `spanferry dlq replay pipeline.toml`.
";
    assert_eq!(project.run(&["run", "pipeline.toml"]).expect(3).stdout, expected);
    let shown = project.run(&["status", "pipeline.toml"]).expect(3).stdout;
    assert!(shown.starts_with("shop is not running.\n"), "{shown}");
    let counts = expected.split("Next:").next().unwrap();
    assert!(
        shown.contains(&format!("{counts}Next: `spanferry dlq list pipeline.toml`")),
        "{shown}"
    );
}

#[test]
fn status_shows_a_first_failure_and_no_other_job() {
    let project = project(NOTES, "");
    project.write("schema.sql", "CREATE NONSENSE");
    deliver(&project, NOTE, [(1, "1|a")]);
    project.run(&["run", "pipeline.toml"]).expect(2);
    project.run(&["status", "pipeline.toml"]).expect(3).says("has failed").says("schema.sql");
    project.write("schema.sql", NOTES);
    project.run(&["run", "pipeline.toml"]).expect(0);
    project.run(&["status", "pipeline.toml"]).expect(0);

    let file = std::fs::read_to_string(project.path("pipeline.toml")).unwrap();
    let own = file.replacen("shop", "other", 1);
    project.write("other.toml", own);
    project.run(&["status", "other.toml"]).expect(2).says("whose name is `shop`");
}

#[test]
fn sigterm_finishes_and_a_later_run_fences_an_earlier_one() {
    let project = project(NOTES, "");
    deliver(&project, NOTE, [(1, "1|a")]);
    let first = follow(&project, 1);
    deliver(&project, NOTE, [(2, "2|b")]);
    let second = follow(&project, 2);
    assert_eq!(first.wait().code(), Some(1));
    assert!(
        first.output().contains("a later run of this job has taken over"),
        "{}",
        first.output()
    );
    second.signal("TERM");
    assert_eq!(second.wait().code(), Some(0));
    assert_eq!(
        (status(&project)["running"].clone(), status(&project)["read"].clone()),
        (false.into(), 2.into())
    );
}

#[test]
fn a_kill_at_any_moment_leaves_each_record_counted_once() {
    let project = project(NOTES, "run = { memory_mib = 1 }");
    for round in 0..4 {
        let ids = round * 1_500..(round + 1) * 1_500;
        deliver(
            &project,
            NOTE,
            ids.map(|id| (id + 1, format!("{id}|{}", if id % 100 == 0 { "long" } else { "ok" }))),
        );
        let job = project.start(&["run", "pipeline.toml", "--follow"]);
        wait_for("the run to start", || status(&project)["generation"] == round + 1);
        job.signal("KILL");
        job.wait();
    }
    let [read, applied, superseded, _, severe, _] =
        counts(&project.run(&["run", "pipeline.toml", "--json"]).expect(3).json());
    assert_eq!((read, applied + superseded, severe), (6_000, 5_940, 60));
    assert_eq!(project.run(&["dlq", "show", "pipeline.toml"]).stdout.lines().count(), 60);
}

#[test]
fn a_checkpoint_is_not_taken_for_another_targets() {
    let project = project(NOTES, "");
    deliver(&project, NOTE, [(1, "1|a")]);
    project.run(&["run", "pipeline.toml"]).expect(0);
    project.write("other.toml", PIPELINE.replace("shop.db", "other.db"));
    let refusal = project.run(&["run", "other.toml"]).expect(2).stderr;
    assert!(refusal.contains("whose target is `shop.db`, not `other.db`"), "{refusal}");

    for name in ["shop.db", "shop.db-wal", "shop.db-shm"] {
        let _ = std::fs::remove_file(project.path(name));
    }
    let refusal = project.run(&["run", "pipeline.toml"]).expect(2).stderr;
    assert!(refusal.contains("the target has no record of this job"), "{refusal}");
}

#[test]
fn a_lost_checkpoint_removes_no_letter_and_a_broken_one_stops_the_job() {
    let project = project(NOTES, "");
    deliver(&project, NOTE, [(1, "1|long")]);
    project.run(&["run", "pipeline.toml"]).expect(3);
    project.write("state/checkpoint.json", "{");
    let refusal = project.run(&["run", "pipeline.toml"]).expect(1).stderr;
    assert!(refusal.contains("checkpoint.json cannot be read"), "{refusal}");

    std::fs::remove_dir_all(project.path("state")).unwrap();
    std::fs::remove_dir_all(project.path("input")).unwrap();
    deliver(&project, NOTE, [(2, "2|ok")]);
    assert_eq!(project.run(&["run", "pipeline.toml", "--json"]).expect(3).json()["severe"], 1);
    assert_eq!(project.run(&["dlq", "show", "pipeline.toml"]).stdout.lines().count(), 1);
}

#[test]
fn a_rate_limit_makes_commits_small() {
    let project = project(NOTES, "");
    limit_rate(&project, 40);
    deliver(&project, NOTE, (1..=30).map(|id| (id, format!("{id}|ok"))));
    assert_eq!(
        project.run(&["run", "pipeline.toml", "--json", "--workers", "1"]).expect(0).json()["commits"],
        3
    );
}

#[test]
fn a_rate_limit_makes_epochs_short_so_that_checkpoints_and_a_stop_do_not_wait_long() {
    let project = project(NOTES, "");
    limit_rate(&project, 100);
    deliver(&project, NOTE, (1..=6_000).map(|id| (id, format!("{id}|ok"))));
    let _job = project.start(&["run", "pipeline.toml"]);
    let saved = wait_for_value("a checkpoint", || {
        status(&project)["applied"].as_u64().filter(|&applied| applied > 0)
    });
    assert!(saved <= 4_000, "{saved}");
}
