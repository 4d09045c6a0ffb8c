//! The copy against `pg_dump`, and a cutover against one on ten times the rows.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/postgres/migration.rs"]
mod migration;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/postgres/server.rs"]
mod server;

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use spanferry::internal::db::driver::{SecretUrl, Settings};
use spanferry::internal::db::postgres;

use self::migration::Migration;
use self::server::Database;
use crate::live::{ROWS, compare, drain};
use crate::support::{block_on, program};

const CUTOVER_ROWS: u32 = if cfg!(debug_assertions) { 200 } else { 5_000 };
/// So many rows change between the verification and the cutover, and again in the freeze.
const CHANGED_ROWS: u32 = 100;

pub fn run() {
    copy();
    let [small, large] = [CUTOVER_ROWS, 10 * CUTOVER_ROWS].map(cutover);
    let [whole, frozen] = [0, 1].map(|at| large[at] / small[at]);
    println!("cutover on ten times the rows: {whole:.2}x as long, {frozen:.2}x the downtime");
}

fn events(rows: u32) -> String {
    format!(
        "CREATE TABLE events (id bigint PRIMARY KEY, account int, kind varchar(16),
             note varchar(200), amount numeric(12, 2), score float8, at_time timestamp);
         INSERT INTO events SELECT n, n % 977, 'click', lpad(n::text, 80, '0'), n / 100.0, n / 7.0,
             timestamp '2025-01-01' + n * interval '1001 microseconds'
         FROM generate_series(1, {rows}) n;
         VACUUM ANALYZE events"
    )
}

/// Ours reads, maps and converts each row for Spanner, and commits nothing.
fn copy() {
    let url = Database::create(&events(ROWS)).url("postgres") + "?sslmode=disable";
    let settings =
        Settings { url: SecretUrl::new(&url), job: "bench".into(), ..Settings::default() };
    let driver = postgres::driver(&settings, Path::new(""), None).unwrap();
    let mut dump = Command::new(program("pg_dump"));
    compare("copy", "pg_dump", dump.args(["--data-only", "--table=events", &url]), || {
        let state = tempfile::tempdir().unwrap();
        block_on(drain(&settings, driver.clone(), state.path(), None)).0
    });
}

/// The seconds that the whole command takes beside a following job, and those of the freeze.
fn cutover(rows: u32) -> [f64; 2] {
    let it = Migration::new(&events(rows));
    let change = format!("UPDATE events SET account = -account WHERE id <= {CHANGED_ROWS}");
    let (psql, url) = (program("psql"), it.source.url("postgres"));
    it.configure(
        "postgres",
        &format!("[cutover]\nfreeze = [{psql:?}, '-Xqc', '{change}', '{url}']"),
    );
    let _job = it.follow();
    it.call("verify").expect(0);
    it.source.execute(&change);
    let began = Instant::now();
    let outcome = it.call("cutover --json").expect(0).json();
    let (whole, frozen) =
        (began.elapsed().as_secs_f64(), outcome["frozen_seconds"].as_f64().unwrap());
    println!("cutover of {rows} rows: {whole:.2} s, of which {frozen:.2} s frozen");
    [whole, frozen]
}
