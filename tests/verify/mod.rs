//! `verify`, `cutover` and `cleanup`, on real servers.

mod compare;
mod cutover;
mod freeze;
mod mysql;

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value as Json;

use crate::postgres::Migration;
use crate::support::{Finished, Project, wait_for};

/// A freeze that lasts until the test lets it end.
const HELD: &str =
    "[cutover]\nfreeze = ['sh', '-c', 'touch frozen; until [ -e go ]; do sleep 0.05; done']\n";

const SHOP: &str = "
    CREATE TABLE people (id serial PRIMARY KEY, name text, visits int NOT NULL DEFAULT 0, seen timestamptz);
    CREATE TABLE items (person int REFERENCES people, line int, price numeric(6,2), PRIMARY KEY (person, line));
    INSERT INTO people (name, seen) SELECT 'p' || n, '2025-01-01Z' FROM generate_series(1, 50) n;
    INSERT INTO items SELECT id, line, 1.5 FROM people, generate_series(1, 2) line";

/// Each mismatch as `table kind key`.
fn named(report: &Json) -> Vec<String> {
    let text = |value: &Json| value.as_str().unwrap().to_owned();
    let of_table = |table: &Json| -> Vec<String> {
        let name = |it: &Json| [&table["table"], &it["kind"], &it["key"]].map(text).join(" ");
        table["listed"].as_array().unwrap().iter().map(name).collect()
    };
    let mut names: Vec<_> =
        report["tables"].as_array().unwrap().iter().flat_map(of_table).collect();
    names.sort();
    names
}

/// Runs a cutover whose pipeline file has [`HELD`], and does something during its freeze.
fn in_the_freeze(project: &Project, action: impl FnOnce()) -> Finished {
    struct Go<'a>(&'a Project);
    impl Drop for Go<'_> {
        fn drop(&mut self) {
            self.0.write("go", "");
        }
    }
    let words =
        "cutover pipeline.toml --json --quiet-for 0 --timeout 200 --allow-schema-differences";
    std::thread::scope(|scope| {
        let cutover = scope.spawn(|| project.run(&Vec::from_iter(words.split(' '))));
        let go = Go(project);
        wait_for("the freeze", || project.path("frozen").exists() || cutover.is_finished());
        assert!(!cutover.is_finished(), "{:#?}", cutover.join());
        action();
        drop(go);
        let finished = cutover.join().unwrap();
        for name in ["frozen", "go"] {
            std::fs::remove_file(project.path(name)).unwrap();
        }
        finished
    })
}

/// Does something while rows of the shop come, go, and flip between two values.
fn while_written<T>(it: &Migration, action: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let round =
        "UPDATE people SET visits = 1 - visits WHERE id < 30; INSERT INTO items VALUES (40, 3);
        SELECT pg_sleep(0.02); DELETE FROM items WHERE line = 3; SELECT pg_sleep(0.02);";
    let (stopped, source) = (AtomicBool::new(false), &it.source);
    std::thread::scope(|scope| {
        let _stop = Stop(&stopped);
        scope.spawn(|| {
            while !stopped.load(Ordering::Relaxed) {
                source.execute(&round.repeat(10));
            }
        });
        action()
    })
}
