//! A checkpoint is refused where going on from it would be wrong: for another pipeline, other types,
//! or other places of input and output.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use spanferry::beam::*;
use spanferry::job::Value;
use spanferry::job::io::*;

use super::checkpoints::{copy_folder, head, read, run};
use super::io::{albums, at, load, rows};
use super::kills::published;
use crate::cluster::event;
use crate::support::{Project, block_on};

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, reason: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(reason), "{error}");
}

/// Keeps one value in the state of a grouping, until the run stops at its checkpoint.
fn hold<T: Portable>(project: &Project, value: T) -> Result<Vec<()>, Error> {
    struct Stops;

    impl Source for Stops {
        type Item = ();

        const RESUMPTION: Resumption = Resumption::Replay;

        async fn run(self, mut out: SourceOutput<()>) -> Result<(), BoxError> {
            out.emit((), 0).await;
            out.advance_to(1).await;
            out.saved(0).await;
            Err("it is saved".into())
        }
    }

    let value = std::sync::Arc::new(std::sync::Mutex::new(value));
    run(project, |pipeline| {
        let value = value.clone();
        (pipeline.apply("one", Read::from(Stops)))
            .apply("value", Map::new(move |()| ((), value.lock().unwrap().clone())))
            .apply("group", GroupByKey)
            .apply("drop", Map::new(|_: ((), Vec<T>)| ()))
    })
}

#[test]
fn a_type_that_changed_under_its_name_is_refused() {
    macro_rules! version {
        ($module:ident, $first:ident, $second:ident, $Number:ty, $($Variant:ident)?) => {
            mod $module {
                #[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
                pub struct State {
                    day: Option<chrono::NaiveDate>,
                    $first: u8,
                    $second: u8,
                    trees: Vec<(u8, Tree)>,
                }

                #[derive(Clone, serde::Serialize, serde::Deserialize)]
                enum Tree {
                    $($Variant,)?
                    Fork(Box<Tree>, Box<Tree>),
                    Leaf(u8, $Number),
                }
            }
        };
    }
    version!(first, a, b, u64,);
    version!(same, a, b, u64,);
    version!(swapped, b, a, u64,);
    version!(signed, a, b, i64,);
    version!(longer, a, b, u64, Bare);

    let (project, reason) = (Project::new(), "step `group` has other fields or variants");
    assert_refused(hold(&project, first::State::default()), "it is saved");
    assert_refused(hold(&project, swapped::State::default()), reason);
    assert_refused(hold(&project, signed::State::default()), reason);
    assert_refused(hold(&project, longer::State::default()), reason);
    assert_refused(hold(&project, same::State::default()), "it is saved");
}

#[test]
fn a_type_that_could_not_be_restored_is_not_saved() {
    #[derive(Clone, Serialize, Deserialize)]
    enum Rare {
        Plain,
        Loose { extra: BTreeMap<String, serde_json::Value> },
    }

    #[derive(Clone, Serialize, Deserialize)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        note: Option<u8>,
    }

    let project = Project::new();
    assert_refused(hold(&project, Rare::Plain), "`Vec<Rare>` cannot be read back from bincode");
    assert_refused(hold(&project, Sparse { note: None }), "remove `skip_serializing_if`");
    // Neither saved anything, so the mended pipeline may have the same state path.
    assert_refused(hold(&project, Some(1_u8)), "it is saved");
}

#[test]
fn a_position_of_another_type_is_refused() {
    struct At(bool);

    impl Source for At {
        type Item = ();

        const RESUMPTION: Resumption = Resumption::Position;

        async fn run(self, mut out: SourceOutput<()>) -> Result<(), BoxError> {
            if self.0 {
                return out.position::<i64>().map(drop);
            }
            out.position::<u64>()?;
            out.set_position(&6_u64)
        }
    }

    let project = Project::new();
    let go = |is_signed| run(&project, |it| it.apply("input", Read::from(At(is_signed))));
    go(false).unwrap();
    assert_refused(go(true), "its position in the checkpoint is of another type");
}

#[test]
fn other_windows_panes_and_folds_are_refused_and_so_is_a_shared_name() {
    fn fold<F: CombineFn<u64, Output = u64>>(
        project: &Project,
        (seconds, trigger): (u64, Trigger),
        combine_fn: impl Fn() -> F,
    ) -> Result<Vec<u64>, Error> {
        run(project, |pipeline| {
            let windows = WindowInto::fixed(Duration::from_secs(seconds)).triggering(trigger);
            let events = pipeline.apply("events", Create::of([Timestamped::new(0, 1_u64)]));
            (events.apply("window", windows).kept)
                .apply("fold", CombineGlobally::new(combine_fn()))
                .apply("value", Map::new(|pane: Paned<u64>| pane.value))
        })
    }

    let (project, plain) = (Project::new(), Trigger::after_watermark());
    assert_eq!(fold(&project, (1, plain), || Sum).unwrap(), [1]);
    assert_refused(fold(&project, (5, plain), || Sum), "step `window` had windows of 1000 ms");
    assert_refused(fold(&project, (1, plain.accumulating()), || Sum), "with accumulating panes");
    assert_refused(fold(&project, (1, plain), || Fold::new(0, u64::max)), "step `fold` had Sum");
    fold(&project, (1, plain.allowed_lateness(Duration::from_secs(9))), || Sum).unwrap();

    let twice = run(&Project::new(), |pipeline| {
        let numbers = pipeline.apply("numbers", Create::of([1]));
        numbers.apply("count", Count::per_element());
        numbers.apply("count", Count::per_element())
    });
    assert_refused(twice, "`count` cannot run with checkpoints: another that has state");
}

#[test]
fn a_side_input_is_made_anew_in_each_run_and_a_replay_may_not_shrink() {
    #[derive(Clone, Default)]
    struct Beside(Vec<u64>);

    impl DoFn for Beside {
        type Input = u64;
        type Outputs = Output<(u64, Vec<u64>)>;

        fn process(&mut self, number: u64, out: &mut Self::Outputs) -> Result<(), BoxError> {
            out.emit((number, self.0.clone()));
            Ok(())
        }
    }

    let project = Project::new();
    let beside = |side: &PCollection<u64>| {
        let total = side.apply("total", CombineGlobally::new(Sum));
        ParDo::new(Beside::default()).side_input(&total, |beside, total| beside.0 = total)
    };
    let go = |numbers: u64, rates: &[u64]| {
        run(&project, |pipeline| {
            let rates = pipeline.apply("rates", Create::of(rates.to_vec()));
            pipeline.apply("numbers", Create::of(0..numbers)).apply("beside", beside(&rates))
        })
    };
    assert_eq!(go(1, &[3]).unwrap(), [(0, vec![3])]);
    assert_eq!(go(2, &[5, 1]).unwrap(), [(1, vec![6])]);
    assert_refused(go(1, &[5]), "it ended after 1 elements, but its checkpoint has 2");

    let mixed = run(&Project::new(), |pipeline| {
        let numbers = pipeline.apply("numbers", Create::of(0..3));
        numbers.apply("beside", beside(&numbers)).apply("count", Count::globally())
    });
    assert_refused(mixed, "give the side input a source of its own");
}

/// Writes the numbers below `end`.
fn write(project: &Project, end: u8, folders: &[&str]) -> Result<Vec<String>, Error> {
    run(project, |pipeline| {
        let lines = pipeline.apply("lines", Create::of((0..end).map(|it| it.to_string())));
        for (number, folder) in folders.iter().enumerate() {
            lines.apply(&format!("write {number}"), WriteText::to(folder));
        }
        lines
    })
}

#[test]
fn a_folder_has_one_writer() {
    let project = Project::new();
    let out = at(&project, "out");
    assert_refused(write(&project, 1, &[&out, &format!("{out}/")]), "step `write 0` writes to");
    write(&project, 0, &[&out]).unwrap();
    assert_refused(write(&Project::new(), 1, &[&out]), "or from another pipeline");
    assert_eq!(published(&out), [""; 0]);

    let unsaved = TestPipeline::on_workers(1).run(|pipeline| {
        let (lines, out) = (pipeline.apply("lines", Create::of(["a"])), at(&project, "plain"));
        lines.apply("one", WriteText::to(&out));
        lines.apply("other", WriteText::to(&out))
    });
    let error = unsaved.unwrap_err().to_string();
    assert!(error.contains("another writer's") || error.contains("earlier run"), "{error}");
}

#[test]
fn a_folder_and_a_state_go_on_only_together() {
    let project = Project::new();
    let [out, moved, old] = ["out", "moved", "old"].map(|name| at(&project, name));
    write(&project, 1, &[&out]).unwrap();
    copy_folder(&project.path("out"), &project.path("old"));
    copy_folder(&project.path("state"), &project.path("old state"));
    write(&project, 2, &[&out]).unwrap();

    fs::rename(&out, &moved).unwrap();
    assert_refused(write(&project, 3, &[&out]), "lacks output that the checkpoint counts on");
    assert_refused(write(&project, 3, &[&old]), "lacks output that the checkpoint counts on");
    assert_eq!(head(&project)["generation"], 2);
    write(&project, 3, &[&moved]).unwrap();
    assert_eq!(published(&moved), ["0", "1", "2"]);

    copy_folder(&project.path("old state"), &project.path("state"));
    assert_refused(write(&project, 3, &[&moved]), "is ahead of the checkpoint");
}

#[test]
fn a_renamed_file_is_not_read_again() {
    let project = Project::new();
    let lines = |pattern| {
        run(&project, |it| it.apply("read", ReadText::from(&at(&project, pattern))).elements)
    };
    fs::create_dir_all(project.path("in/2024")).unwrap();
    assert_eq!(lines("in/2024/*.txt").unwrap(), [""; 0]);
    project.write("in/2024/a.txt", "a");
    assert_eq!(lines("in/2024/*.txt").unwrap(), ["a"]);
    assert_refused(lines("in/*/*.txt"), "2024/a.txt has the size and time of `a.txt`");
    assert_refused(lines("in/2042/*.txt"), "there is no folder");
    assert_refused(lines("in/2024/a.txt/*.txt"), "there is no folder");
    fs::rename(project.path("in/2024/a.txt"), project.path("in/2024/b.txt")).unwrap();
    assert_refused(lines("in/2024/*.txt"), "b.txt has the size and time of `a.txt`");
}

#[test]
fn another_source_of_changes_is_refused() {
    let project = Project::new();
    let text = albums(&project).text;
    let tables = |folder: &str| {
        project.write(&format!("{folder}/a.jsonl"), event("t", 1, serde_json::json!({"id": 1})));
        project.write("pipeline.toml", text.replace("'input'", &format!("'{folder}'")));
        let (file, table) = (load(&project), |it: RowChange| it.table().to_owned());
        run(&project, |it| it.apply("read", read(&file)).rows.apply("table", Map::new(table)))
    };
    assert_eq!(tables("input").unwrap(), ["t"]);
    assert_refused(tables("other"), "/input, not ");
}

#[test]
fn a_resumed_run_keeps_the_order_of_versions_and_needs_its_own_target() {
    /// Gives one row. With the flag, it fails once a checkpoint has seen that written.
    struct One(RowChange, bool);

    impl Source for One {
        type Item = RowChange;

        const RESUMPTION: Resumption = Resumption::Afresh;

        async fn run(self, mut out: SourceOutput<RowChange>) -> Result<(), BoxError> {
            out.emit(self.0, 1).await;
            if !self.1 {
                return Ok(());
            }
            loop {
                let (time, commits) = (out.time(), out.counters().counter("commits").get());
                out.advance_to(time + 1).await;
                out.saved(time).await;
                if commits > 0 {
                    return Err("stopped".into());
                }
            }
        }
    }

    let project = Project::new();
    let file = albums(&project);
    let write = |version, name, stops| {
        let columns = [("id", Value::Int(1)), ("name", Value::Text(name))];
        let ran = run(&project, |pipeline| {
            let (row, commits) =
                (RowChange::upsert("singers", version, columns), pipeline.counter("commits"));
            (pipeline.apply("row", Read::from(One(row, stops))))
                .apply("write", block_on(WriteSpanner::open(&file)).unwrap())
                .success
                .apply("count", Map::new(move |_: Committed| commits.add(1)))
        });
        ran.map(|_| rows(&file, "singers"))
    };
    assert_refused(write(10, "New", true), "stopped");
    copy_folder(&project.path("state"), &project.path("old state"));
    assert_eq!(write(5, "Old", false).unwrap(), ["1|New"]);
    assert_eq!(write(1, "Next", false).unwrap(), ["1|Next"], "the input had ended");
    let id = head(&project)["head"]["id"].as_str().unwrap().to_owned();
    let record = format!(r#"pipeline|{id}|write #5|{{"format":1,"mark":3}}"#);
    assert_eq!(rows(&file, "spanferry_jobs"), [record]);

    copy_folder(&project.path("old state"), &project.path("state"));
    assert_refused(write(2, "Back", false), "the target is ahead of the checkpoint");
    for name in ["albums.db", "albums.db-wal", "albums.db-shm"] {
        _ = fs::remove_file(project.path(name));
    }
    assert_refused(write(2, "Lost", false), "`write` failed: the target lacks rows");
}
