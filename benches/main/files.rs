//! The real binary, from Datastream's files into a target that discards.

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::process::Command;

use spanferry::internal::model::{Change, Op, Row, Shape, Timestamp, Value};
use tempfile::TempDir;

use crate::measure::{Cost, cost, median, on_one_core};
use crate::spanner::stand_in::{Behaviour, StandIn};
use crate::support::sample;

/// A debug build only shows that the benchmark works.
const SHRINK: u64 = if cfg!(debug_assertions) { 100 } else { 1 };
pub const EVENTS: u64 = 1_000_000 / SHRINK;
const EVENTS_A_FILE: u64 = EVENTS / 10;
/// Ten times the 512 MiB that a run must stay under.
const LARGE_INPUT: u64 = (5 << 30) / SHRINK;
const COLUMNS: [&str; 8] = ["id", "account", "kind", "note", "amount", "score", "at_time", "data"];

type Writer = fn(&Shape, &[Change]) -> Vec<u8>;
/// Makes an input of the given size.
type Maker = fn(u64) -> Input;

pub fn run() {
    let avro = Input::events(EVENTS, sample::avro, |number| number);
    let [one, two] = [1, 2].map(|workers| avro.migrate(workers));
    let json = Input::events(EVENTS, sample::json_lines, |number| number).migrate(2);
    let gzip = Input::events(EVENTS, gzipped_json, |number| number).migrate(2);
    for (name, cost) in [
        ("Avro, 1 worker", &one),
        ("Avro, 2 workers", &two),
        ("JSON, 2 workers", &json),
        ("gzipped JSON, 2 workers", &gzip),
    ] {
        let [per_cpu, rate] = [cost.cpu_seconds, cost.seconds].map(|time| EVENTS as f64 / time);
        println!(
            "{name}: {per_cpu:.0} events a CPU second, {rate:.0} a second, {:.0} MiB",
            cost.peak_mib
        );
    }
    println!("JSON against Avro, by CPU: {:.2}x", two.cpu_seconds / json.cpu_seconds);
    println!("gzipped JSON against Avro, by CPU: {:.2}x", two.cpu_seconds / gzip.cpu_seconds);
    println!("2 workers against 1: {:.2}x", one.seconds / two.seconds);
    let alone = on_one_core(|| avro.migrate(1));
    println!("2 workers on all cores against 1 on one core: {:.2}x", alone.seconds / two.seconds);
    let (large, bytes) = Input::large();
    println!("{} MiB of input: {:.0} MiB at the peak", bytes >> 20, large.migrate(2).peak_mib);
}

/// Each case at one size and at ten times that. The read-ahead reaches the memory budget after 30
/// slices, about 500,000 events, so the smaller sizes are past that, but for the files of one event.
pub fn scaling() {
    let cases: [(&str, u64, Maker); 7] = [
        ("events", EVENTS, |count| Input::events(count, sample::avro, |number| number)),
        ("events of one key", EVENTS, |count| Input::events(count, sample::avro, |_| 0)),
        ("files of one event", 10_000 / SHRINK, |count| Input::files(count, sample::json_lines, 1)),
        ("files of 100 events", 10_000 / SHRINK, |count| Input::files(count, sample::avro, 100)),
        ("tables", 100 / SHRINK, Input::tables),
        ("rows of 10 MiB", 40_u64.div_ceil(SHRINK), Input::wide_rows),
        ("waiting retries", 100_000 / SHRINK, Input::orphans),
    ];
    for (name, count, input) in cases {
        let [small, large] = [count, 10 * count].map(|count| input(count).migrate(2));
        println!(
            "{count} to {} {name}: {:.2} s to {:.2} s ({:.1}x), {:.0} MiB to {:.0} MiB ({:.2}x)",
            10 * count,
            small.seconds,
            large.seconds,
            large.seconds / small.seconds,
            small.peak_mib,
            large.peak_mib,
            large.peak_mib / small.peak_mib
        );
    }
}

/// A folder of files, and the tables that they are for.
pub struct Input {
    folder: TempDir,
    ddl: String,
    pub events: u64,
    /// The stand-in keeps no rows, so only the embedded target can refuse one.
    is_embedded: bool,
}

/// A pipeline file for an input, and its target.
pub struct Job {
    folder: TempDir,
    pub stand_in: StandIn,
}

impl Job {
    pub fn command(&self, workers: usize) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_spanferry"));
        command.args(["run", "pipeline.toml", "--json", "--workers", &workers.to_string()]);
        command.current_dir(&self.folder).envs(self.stand_in.environment());
        command
    }
}

fn gzipped_json(shape: &Shape, changes: &[Change]) -> Vec<u8> {
    let mut file = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    file.write_all(&sample::json_lines(shape, changes)).unwrap();
    file.finish().unwrap()
}

fn event(number: u64, key: u64, note: &str, data: Value<'_>) -> Change {
    let [key, account] = [key, number % 977].map(|number| Value::Int(number as i64));
    let (amount, time) =
        (Value::Decimal("12.50"), Value::Timestamp(Timestamp::new(1_735_689_600, 0)));
    let row = [
        key,
        account,
        Value::Text("click"),
        Value::Text(note),
        amount,
        Value::Float(1.5),
        time,
        data,
    ];
    sample::change(Op::Insert, number, Row::of(row))
}

fn plain(numbers: Range<u64>, key: fn(u64) -> u64) -> Vec<Change> {
    numbers
        .map(|number| event(number, key(number), &format!("{number:080}"), Value::Null))
        .collect()
}

impl Input {
    fn new(tables: u64) -> Self {
        let table = |number| {
            format!(
                "CREATE TABLE t{number} (id INT64 NOT NULL, account INT64, kind STRING(16), note STRING(MAX), \
                 amount NUMERIC, score FLOAT64, at_time TIMESTAMP, data BYTES(MAX)) PRIMARY KEY (id);"
            )
        };
        Self {
            folder: TempDir::new().unwrap(),
            ddl: (0..tables).map(table).collect(),
            events: 0,
            is_embedded: false,
        }
    }

    fn add(&mut self, table: u64, write: Writer, changes: &[Change]) {
        let file = write(&sample::shape(&format!("t{table}"), &COLUMNS, &["id"]), changes);
        fs::write(self.folder.path().join(self.events.to_string()), file).unwrap();
        self.events += changes.len() as u64;
    }

    fn events(count: u64, write: Writer, key: fn(u64) -> u64) -> Self {
        let mut input = Self::new(1);
        for first in (0..count).step_by(EVENTS_A_FILE as usize) {
            input.add(0, write, &plain(first..count.min(first + EVENTS_A_FILE), key));
        }
        input
    }

    /// One file of wide rows under many names, and the bytes of them all.
    fn large() -> (Self, u64) {
        let (mut input, note) = (Self::new(1), "n".repeat(2_000));
        let changes: Vec<_> =
            (0..EVENTS_A_FILE).map(|number| event(number, number, &note, Value::Null)).collect();
        input.add(0, sample::avro, &changes);
        let first = input.folder.path().join("0");
        let size = first.metadata().unwrap().len();
        let copies = LARGE_INPUT.div_ceil(size);
        (1..copies).for_each(|copy| {
            fs::hard_link(&first, first.with_file_name(copy.to_string())).unwrap()
        });
        input.events *= copies;
        (input, copies * size)
    }

    pub fn files(count: u64, write: Writer, events: u64) -> Self {
        let mut input = Self::new(1);
        (0..count).for_each(|file| {
            input.add(0, write, &plain(file * events..(file + 1) * events, |number| number))
        });
        input
    }

    fn tables(count: u64) -> Self {
        let mut input = Self::new(count);
        (0..count)
            .for_each(|table| input.add(table, sample::avro, &plain(0..10_000, |number| number)));
        input
    }

    fn wide_rows(count: u64) -> Self {
        let (mut input, data) = (Self::new(1), vec![7; 10 << 20]);
        (0..count).for_each(|number| {
            input.add(0, sample::avro, &[event(number, number, "", Value::Bytes(&data))])
        });
        input
    }

    fn orphans(count: u64) -> Self {
        let mut input = Self::events(count, sample::avro, |number| number);
        let child = input.ddl.replace(';', ", INTERLEAVE IN PARENT parents");
        input.ddl = format!("CREATE TABLE parents (id INT64 NOT NULL) PRIMARY KEY (id); {child}");
        Self { is_embedded: true, ..input }
    }

    fn migrate(&self, workers: usize) -> Cost {
        median(|| self.migrate_once(workers))
    }

    pub fn job(&self) -> Job {
        let (job, stand_in) =
            (TempDir::new().unwrap(), StandIn::start(&self.ddl, Behaviour::default()));
        let target = match self.is_embedded {
            true => "[target]\nkind = 'embedded'\npath = 'bench.db'\nschema = 'schema.sql'".into(),
            false => stand_in.target_section(),
        };
        let source = format!("[source]\nkind = 'datastream'\npath = {:?}", self.folder.path());
        fs::write(job.path().join("pipeline.toml"), format!("name = 'bench'\n{source}\n{target}"))
            .unwrap();
        fs::write(job.path().join("schema.sql"), &self.ddl).unwrap();
        Job { folder: job, stand_in }
    }

    fn migrate_once(&self, workers: usize) -> Cost {
        let job = self.job();
        let cost = cost(&mut job.command(workers));
        let ledger: serde_json::Value = serde_json::from_str(&cost.stdout).unwrap();
        assert_eq!(
            (ledger["read"].as_u64(), ledger["severe"].as_u64()),
            (Some(self.events), Some(0))
        );
        cost
    }
}
