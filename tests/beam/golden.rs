//! Checkpoints that an earlier build stored are resumed.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use spanferry::beam::*;
use spanferry::job::io::*;

use super::checkpoints::{
    NEVER, OFTEN, Switch, copy_folder, is_saved, options, read, run, run_until,
};
use super::io::{albums, at, rows};
use super::kills::{KINDS, Paced, published, results, unkilled};
use super::sorted;
use super::triggers::Batches;
use crate::cluster::event;
use crate::support::{Project, block_on, wait_for};

/// A project with the stored state and output of this name. For a new format, `make` stores them.
fn restored(name: &str, make: impl FnOnce(&Project)) -> Project {
    let (project, golden) = (Project::new(), Path::new("tests/golden/pipeline-1").join(name));
    if !golden.exists() {
        make(&project);
        for folder in ["state", "out"].into_iter().filter(|it| project.path(it).exists()) {
            copy_folder(&project.path(folder), &golden.join(folder));
        }
        panic!("{golden:?} was missing, and is now made; commit it");
    }
    copy_folder(&golden, &project.path("."));
    project
}

/// Runs every kind of pipeline, and gives its results even if it fails.
fn run_every_kind(project: &Project, stops_after: Option<u64>) -> Vec<String> {
    let pipeline = Pipeline::new();
    let source = Paced { seed: 1, pause: Duration::ZERO, stops_after };
    let events = pipeline.apply("events", Read::from(source));
    let all = pipeline.apply("all", Flatten::of(KINDS.map(|kind| results(kind, &events))));
    let collected = all.apply("collect", Collect);
    let ran = pipeline.run(&options(project, Duration::from_millis(500)));
    assert_eq!(ran.is_ok(), stops_after.is_none(), "{ran:?}");
    collected.take()
}

#[test]
fn windows_keyed_state_and_changing_collections_are_resumed() {
    let project = restored("steps", |project| _ = run_every_kind(project, Some(24)));
    let mut found = run_every_kind(&Project::new(), Some(24));
    found.extend(run_every_kind(&project, None));
    assert_eq!(sorted(found), unkilled(1, &KINDS));
}

#[test]
fn files_that_were_read_or_staged_and_counters_are_resumed() {
    let copy = |project: &Project, names: &[&str]| {
        for name in names {
            project.write(&format!("in/{name}"), name);
            let file = File::open(project.path(&format!("in/{name}"))).unwrap();
            file.set_modified(UNIX_EPOCH + Duration::from_secs(1_700_000_000)).unwrap();
        }
        let pipeline = Pipeline::new();
        let counter = pipeline.counter("lines");
        (pipeline.apply("read", ReadText::from(&at(project, "in"))).elements)
            .apply("count", Map::new(move |line: String| (counter.add(1), line).1))
            .apply("write", WriteText::to(&at(project, "out")));
        pipeline.run(&options(project, NEVER)).unwrap().counters["lines"]
    };
    let project = restored("files", |project| {
        copy(project, &["a"]);
        // As after a kill between the commit and the publishing.
        let entries = fs::read_dir(project.path("out")).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        for name in names.filter(|name| name.starts_with("part-")) {
            let staged = project.path(&format!("out/.staged/{name}.tmp"));
            fs::rename(project.path(&format!("out/{name}")), staged).unwrap();
        }
        let owner = fs::read_to_string(project.path("out/.staged/txt.owner")).unwrap();
        project.write("out/.staged/txt.owner", owner.replace(r#""mark":1"#, r#""mark":0"#));
    });
    assert_eq!(copy(&project, &["a", "b"]), 2);
    assert_eq!(published(&at(&project, "out")), ["a", "b"]);
}

#[test]
fn a_position_a_waiting_change_and_processing_time_are_resumed() {
    let build = |pipeline: &Pipeline, project: &Project, follows: bool| {
        let file = albums(project);
        let source = if follows { read(&file).follow() } else { read(&file) };
        let changes = pipeline.apply("read", source).rows;
        changes.apply("write", block_on(WriteSpanner::open(&file)).unwrap());
        let album = |timestamp| {
            let one = Timestamped::new(timestamp, ((), 7_u32));
            FlatMap::new(move |it: RowChange| (it.table() == "albums").then_some(one))
        };
        let early = Trigger::after_watermark().early(Firing::AfterDelay(NEVER));
        let panes = (changes.apply("in a minute", album(60_000)))
            .apply("window", WindowInto::fixed(NEVER).triggering(early))
            .kept
            .apply("group", GroupByKey)
            .apply("values", Map::new(|pane: Paned<((), Vec<u32>)>| pane.value.1));
        let batches = StatefulParDo::saved(Batches(NEVER.as_millis() as u64));
        let batches = changes.apply("at once", album(0)).apply("batch", batches);
        let both = pipeline.apply("both", Flatten::of([panes, batches]));
        both.apply("flat", FlatMap::new(|values: Vec<u32>| values))
    };
    let project = restored("changes", |project| {
        project
            .write("input/a.jsonl", event("albums", 5, serde_json::json!({"id": 1, "album": 7})));
        run_until(
            &options(project, OFTEN),
            |pipeline| _ = build(pipeline, project, true),
            || wait_for("the waiting change", || is_saved(project, "a.jsonl#1")),
        );
    });
    project
        .write("input/b.jsonl", event("singers", 4, serde_json::json!({"id": 1, "name": "Ada"})));
    let values = run(&project, |pipeline| {
        pipeline.apply("switch", Read::from(Switch(None)));
        build(pipeline, &project, false)
    });
    assert_eq!(values.unwrap(), [7, 7]);
    assert_eq!(rows(&albums(&project), "albums"), ["1|7"]);
}
