//! The real binary against one transaction per event, on a stand-in that takes 10 ms a call.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "stand_in/mod.rs"]
pub mod stand_in;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use spanferry::internal::db::spanner;
use spanferry::internal::db::target::Lookup;
use spanferry::internal::model::{Mutation, Row, Value};

use self::stand_in::{Behaviour, StandIn};

const LATENCY: Duration = Duration::from_millis(10);
const EVENTS: u32 = 500_000;
const EVENTS_ONE_BY_ONE: u32 = 100;
const DDL: &str = "
    CREATE TABLE events (id INT64 NOT NULL, account INT64, note STRING(MAX)) PRIMARY KEY (id);
    CREATE TABLE shadow_events (id INT64 NOT NULL, `timestamp` INT64, log_file STRING(MAX),
        log_position INT64) PRIMARY KEY (id)";

pub fn run() {
    let baseline = tokio::runtime::Runtime::new().unwrap().block_on(one_transaction_per_event());
    println!("one transaction per event, {LATENCY:?} a call: {baseline:.0} rows/s");
    let input = tempfile::tempdir().unwrap();
    write_events(&input.path().join("events.jsonl"));
    for (latency, capacity) in [(LATENCY, None), (10 * LATENCY, None), (10 * LATENCY, Some(8))] {
        let target = StandIn::start(DDL, Behaviour { latency, capacity, ..Behaviour::default() });
        let rate = migrate(input.path(), &target);
        let counts = target.counts();
        assert_eq!((counts.rows, counts.too_large), (EVENTS.into(), 0));
        let room =
            capacity.map_or(String::new(), |most| format!(", room for {most} commits at once"));
        let ratio =
            if latency == LATENCY { format!(" ({:.0}x)", rate / baseline) } else { String::new() };
        println!(
            "spanferry run, {latency:?} a call{room}: {rate:.0} rows/s{ratio}; {} commits, up to {} \
             at once, {} pushed back",
            counts.commits, counts.most_commits_at_once, counts.pushed_back
        );
    }
}

/// What Google's template does on one connection: read the shadow row, then commit both rows.
async fn one_transaction_per_event() -> f64 {
    let stand_in = StandIn::start(DDL, Behaviour { latency: LATENCY, ..Behaviour::default() });
    let target = spanner::open(&stand_in.settings(), "baseline").await.unwrap();
    let schema = target.schema().await.unwrap();
    let [events, shadow] = ["events", "shadow_events"].map(|name| schema.table(name).unwrap());
    let [event_columns, shadow_columns] = [events, shadow]
        .map(|table| table.columns.iter().map(|column| column.name.clone()).collect::<Vec<_>>());
    let started = Instant::now();
    for id in (0..EVENTS_ONE_BY_ONE).map(|id| Value::Int(id.into())) {
        let (key, mut transaction) = (Row::of([id]), target.begin());
        let values = &[key.view()];
        let lookup = Lookup { table: shadow, by: &[0], values, columns: &[1, 2, 3], limit: None };
        transaction.read(lookup).await.unwrap();
        let row = Row::of([id, id, Value::Text("a note")]);
        let version = Row::of([id, id, Value::Text("binlog.000001"), id]);
        let mutations = [
            Mutation::Upsert { table: events, columns: &event_columns, rows: vec![row.view()] },
            Mutation::Upsert {
                table: shadow,
                columns: &shadow_columns,
                rows: vec![version.view()],
            },
        ];
        transaction.commit(&mutations).await.unwrap();
    }
    f64::from(EVENTS_ONE_BY_ONE) / started.elapsed().as_secs_f64()
}

fn write_events(path: &Path) {
    let mut file = BufWriter::new(File::create(path).unwrap());
    for id in 0..EVENTS {
        let event = serde_json::json!({
            "uuid": id.to_string(),
            "read_timestamp": "2025-01-01T00:00:01Z",
            "source_timestamp": "2025-01-01T00:00:00Z",
            "object": "shop_events",
            "read_method": "mysql-cdc-binlog",
            "source_metadata": {
                "table": "events", "database": "shop", "primary_keys": ["id"], "is_deleted": false,
                "log_file": "binlog.000001", "log_position": id, "change_type": "INSERT",
            },
            "payload": {"id": id, "account": id % 1_000, "note": "a note"},
        });
        writeln!(file, "{event}").unwrap();
    }
    file.flush().unwrap();
}

/// Rows a second, from the start of the process to its end.
fn migrate(input: &Path, target: &StandIn) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let source = format!("[source]\nkind = \"datastream\"\npath = {input:?}\n");
    let pipeline = format!("name = \"bench\"\n{source}{}", target.target_section());
    std::fs::write(folder.path().join("pipeline.toml"), pipeline).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_spanferry"));
    command.args(["run", "pipeline.toml"]).current_dir(&folder).envs(target.environment());
    let started = Instant::now();
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    f64::from(EVENTS) / started.elapsed().as_secs_f64()
}
