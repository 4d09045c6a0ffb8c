//! What checkpoints store, and how the sources and sinks go on from them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use spanferry::beam::*;
use spanferry::job::io::*;
use spanferry::job::{PipelineFile, Value};

use super::io::{albums, at, rows};
use super::kills::published;
use super::sorted;
use crate::cluster::event;
use crate::support::{Project, block_on, wait_for};

pub const OFTEN: Duration = Duration::from_millis(20);
pub const NEVER: Duration = Duration::from_secs(3600);

pub fn options(project: &Project, interval: Duration) -> RunOptions {
    let state = StatePath::new(&at(project, "state"));
    RunOptions::default().workers(2).checkpoints(Checkpoints::to(state).every(interval))
}

pub fn run<T: Element + Ord>(
    project: &Project,
    build: impl Fn(&Pipeline) -> PCollection<T>,
) -> Result<Vec<T>, Error> {
    TestPipeline::on_workers(2).run_with(&options(project, OFTEN), build).map(sorted)
}

pub fn head(project: &Project) -> serde_json::Value {
    let bytes = std::fs::read(project.path("state/pipeline.json")).unwrap_or(b"{}".into());
    serde_json::from_slice(&bytes).unwrap()
}

/// Whether a segment of the checkpoint holds this text.
pub fn is_saved(project: &Project, text: &str) -> bool {
    let segments = head(project)["head"]["segments"].as_array().cloned().unwrap_or_default();
    segments.iter().any(|it| {
        let path = project.path(&format!("state/segments/{}", it["name"].as_str().unwrap()));
        String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).contains(text)
    })
}

pub fn copy_folder(from: &Path, to: &Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()));
        } else {
            std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
        }
    }
}

/// Fails once its flag is set. Without one, it ends.
pub struct Switch(pub Option<Arc<AtomicBool>>);

impl Source for Switch {
    type Item = ();

    const RESUMPTION: Resumption = Resumption::Afresh;

    async fn run(self, mut out: SourceOutput<()>) -> Result<(), BoxError> {
        let Some(is_off) = self.0 else { return Ok(()) };
        while !is_off.load(SeqCst) {
            out.advance_to(out.time() + 1).await;
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Err("switched off".into())
    }
}

/// Runs a pipeline while `meanwhile` does, and then has it fail.
pub fn run_until(options: &RunOptions, build: impl Fn(&Pipeline), meanwhile: impl FnOnce()) {
    let (pipeline, is_off) = (Pipeline::new(), Arc::new(AtomicBool::new(false)));
    pipeline.apply("switch", Read::from(Switch(Some(is_off.clone()))));
    build(&pipeline);
    let options = options.clone();
    let running = std::thread::spawn(move || pipeline.run(&options));
    let waited = std::panic::catch_unwind(std::panic::AssertUnwindSafe(meanwhile));
    is_off.store(true, SeqCst);
    let error = running.join().unwrap().unwrap_err().to_string();
    assert!(error.ends_with("switched off"), "{error}");
    waited.unwrap();
}

/// Gives each key's sum so far.
#[derive(Clone)]
struct Running<S>(std::marker::PhantomData<S>);

impl<S: Portable + Sync + Default + std::ops::AddAssign + From<u8>> StatefulDoFn for Running<S> {
    type Key = u32;
    type Value = u8;
    type State = S;
    type Outputs = Output<(u32, S)>;

    fn process(
        &mut self,
        amount: Timestamped<u8>,
        key: &mut KeyContext<u32, S>,
        out: &mut Self::Outputs,
    ) -> Result<(), BoxError> {
        *key.state() += amount.value.into();
        out.emit((*key.key(), key.state().clone()));
        Ok(())
    }
}

fn running<S>() -> Running<S> {
    Running(std::marker::PhantomData)
}

/// One for each of the keys below `keys`, and then `more` for key 0.
fn amounts(pipeline: &Pipeline, keys: u32, more: usize) -> PCollection<Timestamped<(u32, u8)>> {
    let keys = (0..keys).chain(std::iter::repeat_n(0, more));
    pipeline.apply("amounts", Create::of(keys.map(|key| Timestamped::new(0, (key, 1)))))
}

#[test]
fn a_pipeline_that_does_not_fit_is_refused_by_name_and_fences_nobody() {
    let project = Project::new();
    let sum = |name, more| {
        run(&project, |it| amounts(it, 1, more).apply(name, StatefulParDo::saved(running::<u64>())))
    };
    assert_eq!(sum("sum", 0).unwrap(), [(0, 1)]);

    let renamed = sum("total", 1).unwrap_err();
    assert_eq!(renamed.kind(), ErrorKind::Invalid);
    assert!(renamed.to_string().contains("step `sum` is gone; step `total` is new"), "{renamed}");
    let retyped =
        run(&project, |it| amounts(it, 1, 1).apply("sum", StatefulParDo::saved(running::<i64>())));
    let wanted =
        "step `sum` had keyed state of (u32, u8, u64), and has keyed state of (u32, u8, i64)";
    assert!(retyped.as_ref().unwrap_err().to_string().contains(wanted), "{retyped:?}");
    let unsaved =
        run(&project, |it| amounts(it, 1, 1).apply("sum", StatefulParDo::new(running::<u64>())));
    assert!(unsaved.unwrap_err().to_string().starts_with("transform `sum` cannot run with"));
    assert_eq!(head(&project)["generation"], 1);
    assert_eq!(sum("sum", 1).unwrap(), [(0, 2)]);

    let (segment, stored) = (head(&project)["head"]["segments"][0]["name"].clone(), head(&project));
    let path = format!("state/segments/{}", segment.as_str().unwrap());
    let mut bytes = std::fs::read(project.path(&path)).unwrap();
    bytes[30] ^= 1;
    project.write(&path, bytes);
    assert!(sum("sum", 2).unwrap_err().to_string().contains("is missing or damaged"));
    project.write(
        "state/pipeline.json",
        stored.to_string().replace(r#""version":1"#, r#""version":2"#),
    );
    assert!(sum("sum", 2).unwrap_err().to_string().contains("has format 2"));
}

#[test]
fn a_source_that_cannot_resume_is_refused() {
    struct Unknown<const SAYS_SO: bool>;

    impl<const SAYS_SO: bool> Source for Unknown<SAYS_SO> {
        type Item = u8;

        const RESUMPTION: Resumption =
            if SAYS_SO { Resumption::Never } else { Resumption::Position };

        async fn run(self, mut out: SourceOutput<u8>) -> Result<(), BoxError> {
            out.emit(1, 1).await;
            Ok(())
        }
    }

    let never = run(&Project::new(), |it| it.apply("input", Read::from(Unknown::<true>)));
    assert!(never.unwrap_err().to_string().starts_with("transform `input` cannot run with"));
    let silent = run(&Project::new(), |it| it.apply("input", Read::from(Unknown::<false>)));
    assert!(silent.unwrap_err().to_string().contains("after its last `set_position`"));
}

#[test]
fn a_checkpoint_holds_only_what_changed_and_segments_are_merged() {
    let project = Project::new();
    for more in 0..20 {
        let sums = run(&project, |it| {
            amounts(it, 5000, more).apply("sum", StatefulParDo::saved(running::<u64>()))
        });
        assert!(more == 0 || sums.unwrap() == [(0, more as u64 + 1)]);
    }
    let segments = head(&project)["head"]["segments"].as_array().unwrap().clone();
    let (first, later): (Vec<_>, Vec<_>) =
        segments.iter().partition(|it| it["name"].as_str().unwrap().starts_with("1-"));
    let bytes =
        |all: Vec<&serde_json::Value>| all.iter().map(|it| it["bytes"].as_u64().unwrap()).sum();
    let (first, later): (u64, u64) = (bytes(first), bytes(later));
    assert!(first > 50_000 && later < 1500 && segments.len() < 12, "{segments:?}");
    assert_eq!(std::fs::read_dir(project.path("state/segments")).unwrap().count(), segments.len());
}

#[test]
fn what_waits_for_the_clock_outlives_the_run() {
    /// Emits one element, and with `stops` fails once a checkpoint has it. Otherwise it waits for
    /// both results.
    struct One {
        stops: bool,
    }

    impl Source for One {
        type Item = Timestamped<((), u32)>;

        const RESUMPTION: Resumption = Resumption::Replay;

        async fn run(self, mut out: SourceOutput<Self::Item>) -> Result<(), BoxError> {
            out.emit(Timestamped::new(0, ((), 7)), 0).await;
            out.advance_to(1).await;
            if self.stops {
                out.saved(0).await;
                return Err("stopped".into());
            }
            let results = out.counters().counter("results");
            tokio::task::spawn_blocking(move || wait_for("results", || results.get() == 2)).await?;
            Ok(())
        }
    }

    let (project, delay) = (Project::new(), Duration::from_secs(3));
    let wait = |stops| {
        run(&project, |pipeline| {
            let one = pipeline.apply("one", Read::from(One { stops }));
            let trigger = Trigger::after_watermark().early(Firing::AfterDelay(delay));
            let windows = one.apply("window", WindowInto::fixed(NEVER).triggering(trigger)).kept;
            let early =
                |it: Paned<((), Vec<u32>)>| (it.pane.timing == Timing::Early).then_some(it.value.1);
            let panes = windows.apply("group", GroupByKey).apply("early", FlatMap::new(early));
            let batches = StatefulParDo::saved(super::triggers::Batches(delay.as_millis() as u64));
            let counter = pipeline.counter("results");
            (pipeline.apply("both", Flatten::of([panes, one.apply("batch", batches)])))
                .apply("count", Map::new(move |values: Vec<u32>| (counter.add(1), values).1))
        })
    };
    assert!(wait(true).unwrap_err().to_string().ends_with("stopped"));
    assert_eq!(wait(false).unwrap(), [[7], [7]]);
}

#[test]
fn a_followed_folder_is_copied_once_and_a_later_run_fences_the_first() {
    let project = Project::new();
    let (input, out) = (at(&project, "in/*.txt"), at(&project, "out"));
    let copy = |pipeline: &Pipeline, follows| {
        let files = ReadText::from(&input);
        let lines = pipeline.apply("read", if follows { files.follow() } else { files }).elements;
        lines.apply("write", WriteText::to(&out))
    };
    let deliver = |name: &str| {
        project.write("in/draft", name);
        std::fs::rename(project.path("in/draft"), project.path(&format!("in/{name}.txt"))).unwrap();
    };
    let start = |interval| {
        let (pipeline, options) = (Pipeline::new(), options(&project, interval));
        copy(&pipeline, true);
        std::thread::spawn(move || pipeline.run(&options))
    };
    project.write("in/draft", "");
    let first = start(OFTEN);
    deliver("a");
    wait_for("the first file", || published(&out) == ["a"]);
    run(&project, |it| copy(it, false)).unwrap();
    deliver("b");
    let fenced = first.join().unwrap().unwrap_err();
    assert!(fenced.to_string().contains("a later run has taken over"), "{fenced}");
    assert_eq!(published(&out), ["a"]);

    std::fs::remove_file(project.path("in/a.txt")).unwrap();
    run(&project, |it| copy(it, false)).unwrap();
    assert_eq!(published(&out), ["a", "b"]);
    assert_eq!(std::fs::read_dir(project.path("out/.staged")).unwrap().count(), 1, "its owner");

    project.write("in/b.txt", "b\nmore");
    let changed = run(&project, |it| copy(it, false)).unwrap_err().to_string();
    assert!(changed.contains("b.txt changed after it was read"), "{changed}");
    let lost = run(&Project::new(), |it| copy(it, false)).unwrap_err().to_string();
    assert!(lost.contains("is from an earlier run"), "{lost}");
}

#[test]
fn a_batch_run_goes_on_in_the_middle_of_a_file() {
    go_on_in_the_middle_of_a_file(false);
}

#[test]
fn an_incremental_reader_does_so_before_a_step_that_needs_whole_times() {
    go_on_in_the_middle_of_a_file(true);
}

fn go_on_in_the_middle_of_a_file(whole_times: bool) {
    let project = Project::new();
    let lengths = 1_000_000..1_000_030;
    project.write("in/a", String::from_iter(lengths.clone().map(|it| "x".repeat(it) + "\n")));
    let copy = |fails: bool| {
        let (pipeline, out) = (Pipeline::new(), at(&project, "out"));
        let (read, folder) = (pipeline.counter("lines"), out.clone());
        let measure = move |line: String| {
            if fails {
                std::thread::sleep(10 * OFTEN);
                assert!(published(&folder).is_empty(), "killed");
            }
            read.add(1);
            line.len().to_string()
        };
        let files = ReadText::from(&at(&project, "in"));
        let lines =
            pipeline.apply("read", if whole_times { files.incremental() } else { files }).elements;
        let lengths = lines.apply("measure", Map::new(measure));
        lengths.apply("write", WriteText::to(&out));
        if whole_times {
            lengths.apply("gather", PerEpoch);
        }
        pipeline.run(&options(&project, OFTEN).budget(1))
    };
    assert!(copy(true).unwrap_err().to_string().ends_with("killed"));
    assert!((1..30).contains(&published(&at(&project, "out")).len()));
    std::fs::rename(project.path("in/a"), project.path("a")).unwrap();
    assert!(copy(false).unwrap_err().to_string().contains("in/a was read only in part"));
    std::fs::rename(project.path("a"), project.path("in/a")).unwrap();
    assert_eq!(copy(false).unwrap().counters["lines"], 30);
    assert_eq!(published(&at(&project, "out")), Vec::from_iter(lengths.map(|it| it.to_string())));
}

pub fn read(file: &PipelineFile) -> ReadChanges {
    block_on(ReadChanges::open(file)).unwrap()
}

#[test]
fn changes_are_not_read_again_and_one_that_waits_outlives_the_run() {
    let project = Project::new();
    let file = albums(&project);
    let seen = std::sync::Mutex::new(Vec::new());
    let copy = |pipeline: &Pipeline| {
        let changes = pipeline.apply("read", read(&file).follow()).rows;
        changes.apply("write", block_on(WriteSpanner::open(&file)).unwrap());
        let tables = changes.apply("table", Map::new(|it: RowChange| it.table().to_owned()));
        seen.lock().unwrap().push(tables.apply("collect", Collect));
    };
    project.write("input/a.jsonl", event("albums", 5, serde_json::json!({"id": 1, "album": 7})));
    run_until(&options(&project, OFTEN), copy, || {
        wait_for("the waiting change", || is_saved(&project, "a.jsonl#1"))
    });
    assert_eq!(rows(&file, "albums"), [""; 0]);

    project
        .write("input/b.jsonl", event("singers", 4, serde_json::json!({"id": 1, "name": "Ada"})));
    run_until(&options(&project, OFTEN), copy, || {
        wait_for("the album", || rows(&file, "albums") == ["1|7"])
    });
    let seen = Vec::from_iter(seen.lock().unwrap().iter().map(Collected::take));
    assert_eq!(seen, [["albums"], ["singers"]]);
}

#[test]
fn the_target_never_shows_what_a_restart_takes_back() {
    /// Gives its rows, each at a time of its own, and then only moves on.
    struct Rows(Vec<i64>, Arc<AtomicBool>);

    impl Source for Rows {
        type Item = RowChange;

        const RESUMPTION: Resumption = Resumption::Afresh;

        async fn run(self, mut out: SourceOutput<RowChange>) -> Result<(), BoxError> {
            for id in self.0 {
                out.emit(RowChange::upsert("singers", 0, [("id", Value::Int(id))]), 1).await;
            }
            loop {
                let time = out.time();
                out.advance_to(time + 1).await;
                out.finished(time).await;
                self.1.store(true, SeqCst);
                tokio::time::sleep(OFTEN).await;
            }
        }
    }

    let project = Project::new();
    let (file, is_through) = (albums(&project), Arc::new(AtomicBool::new(false)));
    let write = |id| {
        let (file, is_through) = (&file, is_through.clone());
        move |pipeline: &Pipeline| {
            let rows = pipeline.apply("rows", Read::from(Rows(vec![id], is_through.clone())));
            rows.apply("write", block_on(WriteSpanner::open(file)).unwrap());
        }
    };
    run_until(&options(&project, NEVER), write(1), || {
        wait_for("the row", || is_through.load(SeqCst))
    });
    run_until(&options(&project, OFTEN), write(2), || {
        wait_for("a row", || !rows(&file, "singers").is_empty())
    });
    assert_eq!(rows(&file, "singers"), ["2|NULL"]);
}

#[test]
#[cfg(feature = "mysql")]
#[ignore = "needs MySQL"]
fn a_live_source_goes_on_in_its_log() {
    let project = Project::new();
    let (source, file) = super::io::singers_in_mysql(&project);
    let describe = |change: RowChange| format!("{:?} {}", change.op(), change.get("id").unwrap());
    let changes = || {
        run(&project, |it| it.apply("read", read(&file)).rows.apply("describe", Map::new(describe)))
    };
    assert_eq!(changes().unwrap(), ["Insert 1", "Insert 2", "Insert 3"]);
    source.sql("DELETE FROM singers WHERE id = 1; UPDATE singers SET name = 'B' WHERE id = 2");
    assert_eq!(changes().unwrap(), ["Delete 1", "Update 2"]);
    assert_eq!(changes().unwrap(), [""; 0]);
}

#[test]
#[cfg(feature = "mysql")]
#[ignore = "needs MySQL"]
fn the_cleanup_of_a_migration_leaves_a_pipelines_mark() {
    let project = Project::new();
    let (_source, file) = super::io::singers_in_mysql(&project);
    project.run(&["run", "pipeline.toml"]).expect(0);
    let write = |pipeline: &Pipeline| {
        let row = RowChange::upsert("albums", 0, [("id", Value::Int(1)), ("album", Value::Int(7))]);
        let rows = pipeline.apply("rows", Create::of([row]));
        let written = rows.apply("write", block_on(WriteSpanner::open(&file)).unwrap());
        written.severe.apply("origins", Map::new(|it: DeadLetter| it.origin().to_owned()))
    };
    assert_eq!(run(&project, write).unwrap(), [""; 0]);
    let cleaned = project.run(&["cleanup", "pipeline.toml", "--yes"]).expect(0);
    assert!(cleaned.stderr.contains("stays for the pipelines"), "{}", cleaned.stderr);
    assert_eq!(run(&project, write).unwrap(), [""; 0]);
    assert_eq!(rows(&file, "albums"), ["1|7"]);
}
