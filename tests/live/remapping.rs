//! A mapping that changes between two runs.

use crate::postgres::{Database, Migration};
use crate::support::Spanner;

fn migration() -> Migration {
    let source = Database::create(
        "CREATE TABLE notes (id int PRIMARY KEY, body text);
         INSERT INTO notes VALUES (1, 'one'), (2, 'two')",
    );
    let target = Spanner::create(
        "CREATE TABLE notes (id INT64 NOT NULL, body STRING(MAX), loud STRING(MAX)) PRIMARY KEY (id);
         CREATE TABLE memos (id INT64 NOT NULL, body STRING(MAX)) PRIMARY KEY (id)",
    );
    Migration::between(source, target)
}

/// Gives how many changes the job has read so far.
fn run_with(job: &Migration, mapping: &str) -> u64 {
    job.configure("postgres", mapping);
    job.run()["read"].as_u64().unwrap()
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_table_is_copied_again_when_it_gets_another_destination() {
    let (job, dropped) = (migration(), "[mapping]\ndrop_tables = ['notes']");
    run_with(&job, dropped);
    run_with(&job, "");
    job.assert_same("SELECT id, body FROM notes ORDER BY id");

    job.source.execute("DELETE FROM notes WHERE id = 1; INSERT INTO notes VALUES (3, 'three')");
    run_with(&job, dropped);
    run_with(&job, "");
    job.assert_same("SELECT id, body FROM notes ORDER BY id");

    run_with(&job, "[mapping.tables.notes]\nrename = 'memos'");
    assert_eq!(job.target.rows("SELECT id, body FROM memos ORDER BY id"), ["2|two", "3|three"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_table_is_copied_again_when_its_filter_or_a_computed_column_changes() {
    let job = migration();
    let held = || job.target.rows("SELECT id, loud FROM notes ORDER BY id");
    let mapping = |filter: &str, loud: &str| {
        format!("[mapping.tables.notes]\nfilter = '{filter}'\ncomputed = {{ loud = '{loud}' }}")
    };
    run_with(&job, &mapping("id == 1", "body"));
    assert_eq!(held(), ["1|one"]);
    run_with(&job, &mapping("id == 2", "body"));
    assert_eq!(held(), ["2|two"]);
    let read = run_with(&job, &mapping("id == 2", "body + body"));
    assert_eq!(held(), ["2|twotwo"]);
    assert_eq!(run_with(&job, &mapping("id == 2", "body + body")), read);
}
