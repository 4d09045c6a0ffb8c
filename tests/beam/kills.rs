//! Pipelines that are killed at random points give the output of a run that was not.

use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use async_trait::async_trait;
use spanferry::beam::*;
use spanferry::job::io::{StatePath, WriteText};

use super::io::at;
use super::sorted;
use crate::support::{Project, wait_for};

const STEPS: u64 = 60;
const SECOND: Duration = Duration::from_secs(1);

/// A key and an amount.
type Event = Timestamped<(u8, i64)>;

/// Emits seeded events, some of them late, and moves its watermark on at most steps.
pub struct Paced {
    pub seed: u64,
    pub pause: Duration,
    /// It fails once a checkpoint has this many steps.
    pub stops_after: Option<u64>,
}

impl Source for Paced {
    type Item = Event;

    const RESUMPTION: Resumption = Resumption::Position;

    async fn run(self, mut out: SourceOutput<Event>) -> Result<(), BoxError> {
        for step in out.position()?.unwrap_or(0)..STEPS {
            // Times 900, 1200 and 1500 of every 1800 are one, so that some cuts fall within a time.
            let watermark = |step: u64| 300 * (step - (step % 6).saturating_sub(3));
            out.advance_to(watermark(step)).await;
            if self.stops_after == Some(step) {
                out.saved(watermark(step) - 1).await;
                return Err("stopped".into());
            }
            let mut random = fastrand::Rng::with_seed(self.seed << 32 | step);
            let mut event = || {
                let timestamp = (300 * step + random.u64(..4000)).saturating_sub(2000);
                Timestamped::new(timestamp, (random.u8(..12), random.i64(1..5)))
            };
            out.emit_all(Vec::from_iter((0..6).map(|_| event())), 1).await;
            out.set_position(&(step + 1))?;
            tokio::time::sleep(self.pause).await;
        }
        Ok(())
    }
}

/// Sums a key's amounts, and reports the sum half a second after each event.
#[derive(Clone)]
struct Balance;

impl StatefulDoFn for Balance {
    type Key = u8;
    type Value = i64;
    type State = i64;
    type Outputs = Output<(u8, u64, i64)>;

    fn process(
        &mut self,
        event: Timestamped<i64>,
        key: &mut KeyContext<u8, i64>,
        _: &mut Self::Outputs,
    ) -> Result<(), BoxError> {
        *key.state() += event.value;
        key.set_timer(event.timestamp + 500);
        Ok(())
    }

    fn on_timer(
        &mut self,
        time: u64,
        key: &mut KeyContext<u8, i64>,
        out: &mut Self::Outputs,
    ) -> Result<(), BoxError> {
        let sum = if time.is_multiple_of(5) { key.take_state() } else { *key.state() };
        out.emit((*key.key(), time, sum));
        Ok(())
    }
}

/// Adds a side input's sum to each amount.
#[derive(Clone, Default)]
struct Raise(i64);

impl DoFn for Raise {
    type Input = Event;
    type Outputs = Output<Event>;

    fn process(&mut self, mut event: Event, out: &mut Output<Event>) -> Result<(), BoxError> {
        event.value.1 += self.0;
        out.emit(event);
        Ok(())
    }
}

fn show<T: Element + std::fmt::Debug>(
    what: &'static str,
    it: PCollection<T>,
) -> PCollection<String> {
    it.apply("show", Map::new(move |element: T| format!("{what} {element:?}")))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Windowed,
    Sessions,
    Stateful,
    Differential,
}

pub const KINDS: [Kind; 4] = [Kind::Windowed, Kind::Sessions, Kind::Stateful, Kind::Differential];

/// The results of one kind of pipeline, as text.
pub fn results(kind: Kind, events: &PCollection<Event>) -> PCollection<String> {
    let pipeline = events.pipeline();
    let lateness = Trigger::after_watermark().allowed_lateness(SECOND).accumulating();
    let count = |pane: Paned<(u8, u64)>| (pane.window, pane.pane, pane.value);
    let all = match kind {
        Kind::Windowed => {
            let sliding = events.apply("sliding", WindowInto::sliding(2 * SECOND, SECOND));
            let late = WindowInto::fixed(SECOND).triggering(lateness.early(Firing::AfterCount(2)));
            let panes = events.apply("fixed", late).kept.apply("panes", Count::per_key());
            let in_order =
                |lists: Windowed<(u8, Vec<i64>)>| lists.map(|(key, it)| (key, sorted(it)));
            let lists = sliding.on_time.apply("lists", GroupByKey);
            vec![
                show("sum", sliding.on_time.apply("sum", CombinePerKey::new(Sum))),
                show("list", lists.apply("sort", Map::new(in_order))),
                show("late", sliding.late),
                show("pane", panes.apply("count", Map::new(count))),
                show("all", events.apply("all", Count::globally())),
            ]
        }
        Kind::Sessions => {
            let sessions = WindowInto::sessions(SECOND);
            let plain = events.apply("sessions", sessions).on_time;
            let late = events.apply("late sessions", sessions.triggering(lateness)).kept;
            vec![
                show("session", plain.apply("total", CombinePerKey::new(Sum))),
                show("session pane", late.apply("session panes", Count::per_key())),
            ]
        }
        Kind::Stateful => {
            let rates = pipeline.apply("rates", Create::of([3, 4]));
            let rate = rates.apply("rate", CombineGlobally::new(Sum));
            let raise = ParDo::new(Raise::default())
                .side_input(&rate, |raise, rates: Vec<i64>| raise.0 = rates.iter().sum());
            let raised = events.apply("raise", raise);
            vec![show("balance", raised.apply("balance", StatefulParDo::saved(Balance)))]
        }
        Kind::Differential => {
            let upsert = |Timestamped { timestamp, value: (key, amount) }: Event| Upsert {
                key,
                version: (timestamp, amount),
                value: (amount > 1).then_some(amount),
            };
            let rows = events.apply("upserts", Map::new(upsert)).apply("rows", LatestPerKey);
            let names = TestStream::new().emit([((2, 'a'), 1), ((3, 'b'), 1)]).advance_to(9000);
            let names = pipeline.apply("names", names.emit([((2, 'a'), -1), ((4, 'c'), 1)]));
            let joined = (rows
                .apply("by amount", Map::new(|(key, amount): (u8, i64)| (amount, key))))
            .apply("join", Join::with(names.apply("current names", Accumulate)))
            .apply("name", Map::new(|(_, (_, name)): (i64, (u8, char))| name));
            vec![show(
                "named",
                joined.apply("tally", Count::per_element()).apply("updates", Updates),
            )]
        }
    };
    pipeline.apply("results", Flatten::of(all))
}

/// Counts down the calls of the store and the elements, and fails all once it reaches zero.
#[derive(Clone)]
struct Fuse(Arc<AtomicI64>);

impl Fuse {
    fn burn(&self, length: i64) -> Result<(), BoxError> {
        if self.0.fetch_sub(length, SeqCst) > 0 { Ok(()) } else { Err("killed".into()) }
    }

    async fn around<T>(
        &self,
        call: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, BoxError> {
        self.burn(3)?;
        let result = call.await;
        self.burn(3).and(result)
    }
}

impl DoFn for Fuse {
    type Input = Event;
    type Outputs = Output<Event>;

    fn process(&mut self, event: Event, out: &mut Output<Event>) -> Result<(), BoxError> {
        self.burn(1).map(|()| out.emit(event))
    }
}

struct Fused(StatePath, Fuse);

#[async_trait]
impl CheckpointStore for Fused {
    fn location(&self) -> String {
        self.0.location()
    }

    async fn head(&self) -> Result<Option<serde_json::Value>, BoxError> {
        self.0.head().await
    }

    async fn claim(&self) -> Result<u64, BoxError> {
        self.1.around(self.0.claim()).await
    }

    async fn commit(&self, generation: u64, head: serde_json::Value) -> Result<(), BoxError> {
        self.1.around(self.0.commit(generation, head)).await
    }

    async fn write(&self, name: &str, bytes: Vec<u8>) -> Result<(), BoxError> {
        self.1.around(self.0.write(name, bytes)).await
    }

    async fn read(&self, name: &str) -> Result<Option<Vec<u8>>, BoxError> {
        self.0.read(name).await
    }

    async fn list(&self) -> Result<Vec<String>, BoxError> {
        self.0.list().await
    }

    async fn delete(&self, name: &str) -> Result<(), BoxError> {
        self.1.around(self.0.delete(name)).await
    }
}

fn events(pipeline: &Pipeline, seed: u64, pause: u64, fuse: &Fuse) -> PCollection<Event> {
    let source = Paced { seed, pause: Duration::from_millis(pause), stops_after: None };
    pipeline.apply("events", Read::from(source)).apply("fuse", ParDo::new(fuse.clone()))
}

fn endless() -> Fuse {
    Fuse(Arc::new(AtomicI64::new(i64::MAX)))
}

pub fn unkilled(seed: u64, kinds: &[Kind]) -> Vec<String> {
    let of = |&kind: &Kind| {
        let build = |pipeline: &Pipeline| results(kind, &events(pipeline, seed, 0, &endless()));
        TestPipeline::on_workers(1).run(build).unwrap()
    };
    sorted(kinds.iter().flat_map(of))
}

/// The lines of the finished files in a folder.
pub fn published(folder: &str) -> Vec<String> {
    let files = std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let parts =
        files.filter(|file| file.file_name().unwrap().to_str().unwrap().starts_with("part-"));
    let text: String = parts.map(|file| std::fs::read_to_string(file).unwrap()).collect();
    sorted(text.lines().map(String::from))
}

#[test]
fn a_pipeline_that_fails_at_random_points_gives_each_result_once() {
    let seeds = std::env::var("SPANFERRY_HISTORIES").map_or(12, |count| count.parse().unwrap());
    let mut resumed = 0;
    for seed in 0..seeds {
        let (kind, project) = (KINDS[seed as usize % KINDS.len()], Project::new());
        let (out, mut random) = (at(&project, "out"), fastrand::Rng::with_seed(seed));
        let expected = unkilled(seed, &[kind]);
        for attempt in 0.. {
            let length = if attempt < 12 { random.i64(1..300) } else { i64::MAX };
            let fuse = Fuse(Arc::new(AtomicI64::new(length)));
            let store = Fused(StatePath::new(&at(&project, "state")), fuse.clone());
            let options =
                RunOptions::default().checkpoints(Checkpoints::to(store).every(Duration::ZERO));
            let layout = TestPipeline::on_cluster(random.usize(1..=2), random.usize(1..=3));
            let ran = layout.run_with(&options, |pipeline| {
                let results = results(kind, &events(pipeline, seed, 4, &fuse));
                let counter = pipeline.counter("results");
                let count = move |line: String| (counter.add(1), line).1;
                results.apply("count", Map::new(count)).apply("write", WriteText::to(&out))
            });
            match ran {
                Ok(_) => break,
                Err(error) => {
                    assert!(error.to_string().ends_with("killed"), "seed {seed}: {error}")
                }
            }
            resumed += u64::from(!published(&out).is_empty());
        }
        assert_eq!(published(&out), expected, "seed {seed}, {kind:?}");
        let head: serde_json::Value =
            serde_json::from_slice(&std::fs::read(project.path("state/pipeline.json")).unwrap())
                .unwrap();
        assert_eq!(head["head"]["counters"]["results"], expected.len(), "seed {seed}, {kind:?}");
    }
    assert!(resumed >= seeds, "only {resumed} runs were killed after a checkpoint");
}

/// A process of the test below. It is given its folder, its place and the hosts.
fn be_a_process(task: &str) {
    let [folder, process, hosts] = Vec::from_iter(task.split('\n'))[..] else { panic!("{task}") };
    let hosts = hosts.split(',').map(String::from).collect();
    let cluster = ClusterOptions::new(hosts, process.parse().unwrap(), "a token").unwrap();
    let state = Checkpoints::to(StatePath::new(&format!("{folder}/state"))).every(SECOND / 20);
    let options = RunOptions::default().workers(2).cluster(cluster).checkpoints(state);
    let ran = Pipeline::run_resuming(&options, |pipeline| {
        let events = events(pipeline, 7, 100, &endless());
        let all = pipeline.apply("all", Flatten::of(KINDS.map(|kind| results(kind, &events))));
        all.apply("write", WriteText::to(&format!("{folder}/out")));
        Ok(())
    });
    ran.unwrap();
}

struct Reaped(Child);

impl Drop for Reaped {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[test]
fn a_cluster_waits_for_a_killed_process_and_resumes() {
    if let Ok(task) = std::env::var("SPANFERRY_TEST_INNER") {
        return be_a_process(&task);
    }
    let project = Project::new();
    let listeners = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let hosts = listeners.map(|listener| listener.local_addr().unwrap().to_string()).join(",");
    let start = |process: usize| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "beam::kills::a_cluster_waits_for_a_killed_process_and_resumes"]);
        command.env("SPANFERRY_TEST_INNER", format!("{}\n{process}\n{hosts}", at(&project, ".")));
        Reaped(command.arg("--nocapture").stdout(Stdio::null()).spawn().unwrap())
    };
    let (mut processes, out) = ([0, 1].map(start), at(&project, "out"));
    for victim in [1, 0, 1] {
        let before = published(&out).len();
        wait_for("a checkpoint", || published(&out).len() > before);
        processes[victim].0.kill().unwrap();
        processes[victim] = start(victim);
    }
    for Reaped(process) in &mut processes {
        wait_for("the end", || process.try_wait().unwrap().is_some());
        assert!(process.wait().unwrap().success());
    }
    assert_eq!(published(&out), unkilled(7, &KINDS));
}
