//! A letter lasts only as long as the row that it is about.

use crate::postgres::{Database, Migration};
use crate::support::{Spanner, wait_for};

fn narrow(rows: &str) -> Migration {
    let source = format!(
        "CREATE TABLE notes (id text PRIMARY KEY, body text); INSERT INTO notes VALUES {rows}"
    );
    let target = "CREATE TABLE notes (id STRING(3) NOT NULL, body STRING(3)) PRIMARY KEY (id)";
    Migration::between(Database::create(&source), Spanner::create(target))
}

fn severe(job: &Migration, changes: &str) -> u64 {
    job.source.execute(changes);
    let run = job.call("run --json");
    let ledger = run.json();
    assert_eq!(run.code, if ledger["severe"] == 0 { 0 } else { 3 }, "{}", run.stderr);
    ledger["severe"].as_u64().unwrap()
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_letter_is_superseded_once_its_row_is_mended_deleted_or_truncated() {
    let job = narrow("('a', 'long'), ('b', 'long'), ('c', 'long'), ('d', 'ok')");
    assert_eq!(severe(&job, "SELECT 1"), 3);
    assert_eq!(severe(&job, "UPDATE notes SET body = 'new' WHERE id IN ('a', 'd')"), 2);
    assert_eq!(severe(&job, "DELETE FROM notes WHERE id = 'b'"), 1);
    assert_eq!(job.call("status --json").json()["superseded"], 2);
    assert_eq!(severe(&job, "TRUNCATE notes"), 0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn letters_of_keys_that_never_fitted_go_with_their_rows() {
    let job = narrow("('long1', 'x'), ('long2', 'y'), ('a', 'z')");
    assert_eq!(severe(&job, "SELECT 1"), 2);
    assert_eq!(severe(&job, "DELETE FROM notes WHERE id = 'long1'"), 1);
    assert_eq!(severe(&job, "UPDATE notes SET id = 'b' WHERE id = 'long2'"), 0);
    // The refused move must still take the row from its old key.
    assert_ne!(severe(&job, "UPDATE notes SET id = 'c', body = 'long' WHERE id = 'a'"), 0);
    assert_eq!(severe(&job, "UPDATE notes SET body = 'z' WHERE id = 'c'"), 0);
    assert_eq!(job.target.rows("SELECT id, body FROM notes ORDER BY id"), ["b|y", "c|z"]);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_following_job_drops_the_letter_by_itself() {
    let job = narrow("('a', 'long')");
    let _running = job.start("run --follow");
    wait_for("the letter", || job.call("status --json").json()["severe"] == 1);
    job.source.execute("UPDATE notes SET body = 'ok'");
    wait_for("it to go", || job.call("status --json").json()["severe"] == 0);
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_letter_stays_when_the_other_row_of_its_key_changes() {
    let job = narrow("('b', 'x')");
    job.configure("postgres", "[mapping.tables.notes]\ncomputed = { id = 'id.lowerAscii()' }");
    job.run();
    for changes in [
        "INSERT INTO notes VALUES ('a', 'one'), ('A', 'two')",
        "UPDATE notes SET body = 'new' WHERE id = 'a'",
    ] {
        job.source.execute(changes);
        assert_ne!(job.call("run --json").expect(3).json()["retry"], 0);
    }
}
