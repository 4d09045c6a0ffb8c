//! The way back, from the emulator and the stand-in into real servers.

#![cfg(all(feature = "mysql", feature = "postgres"))]

mod letters;
mod readiness;
mod round_trip;
mod stream;
mod values;

use crate::schema::rig::{Dialect, Job, Source};
use crate::support::Finished;

/// A `[rollback]` section, with a login that may do anything in the source's database.
fn section(source: &Source) -> String {
    format!("[rollback]\nurl = '{}'", writer(source))
}

fn writer(source: &Source) -> String {
    let Source::MySql(database) = source else { return source.url() };
    let (name, user) = (&database.name, format!("w{}@'127.0.0.1'", database.name));
    database.server.sql(&format!(
        "SET sql_log_bin = 0; CREATE USER IF NOT EXISTS {user} IDENTIFIED BY 'pass word';
         GRANT ALL ON {name}.* TO {user}"
    ));
    database.url().replace("ferry", &format!("w{name}"))
}

/// A job that has been cut over. `mapping` goes before `[rollback]`.
#[track_caller]
fn cut_over<'a>(source: &'a Source, dialect: Dialect, mapping: &str) -> Job<'a> {
    let job = Job::copied(source, dialect, &format!("{mapping}\n{}", section(source)));
    says(job.cutover().expect(0), "spanferry reverse");
    job
}

fn cutback(job: &Job<'_>) -> Finished {
    job.call("cutback --quiet-for 0 --timeout 120")
}

#[track_caller]
fn says(finished: Finished, words: &str) -> Finished {
    let said = format!("{}{}", finished.stdout, finished.stderr);
    assert!(said.contains(words), "`{words}` is not in:\n{said}");
    finished
}
