//! Two rows of the source that get one key in the target.

use crate::postgres::{Database, Migration};
use crate::support::Spanner;

fn lowered() -> Migration {
    let source = "CREATE TABLE notes (id text PRIMARY KEY, body text); INSERT INTO notes VALUES ('a', 'first')";
    let target = "CREATE TABLE notes (low STRING(9) NOT NULL, id STRING(9), body STRING(9)) PRIMARY KEY (low)";
    let job = Migration::between(Database::create(source), Spanner::create(target));
    job.configure("postgres", "[mapping]\ntables.notes.computed.low = 'id.lowerAscii()'");
    job.run();
    job
}

#[track_caller]
fn assert_after(job: &Migration, changes: &str, status: i32, row: &str) {
    job.source.execute(changes);
    job.call("run").expect(status);
    assert_eq!(job.target.rows("SELECT id, body FROM notes"), [row], "{changes}");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_second_row_is_a_letter_until_either_is_deleted() {
    let job = lowered();
    assert_after(&job, "INSERT INTO notes VALUES ('A', 'second')", 3, "a|first");
    assert_after(&job, "UPDATE notes SET body = 'again' WHERE id = 'A'", 3, "a|first");
    assert_after(&job, "DELETE FROM notes WHERE id = 'A'", 0, "a|first");
    assert_after(&job, "INSERT INTO notes VALUES ('A', 'third')", 3, "a|first");
    assert_after(&job, "DELETE FROM notes WHERE id = 'a'", 0, "A|third");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_row_may_be_respelled_or_replaced_under_its_key() {
    let job = lowered();
    assert_after(&job, "UPDATE notes SET id = 'A'", 0, "A|first");
    assert_after(&job, "TRUNCATE notes; INSERT INTO notes VALUES ('a', 'new')", 0, "a|new");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_key_that_leads_to_no_source_row_stops_only_a_copy_that_leaves_rows_behind() {
    let source = "CREATE TABLE notes (id text PRIMARY KEY); INSERT INTO notes VALUES ('A')";
    let target = "CREATE TABLE notes (id STRING(9) NOT NULL) PRIMARY KEY (id)";
    let job = Migration::between(Database::create(source), Spanner::create(target));
    job.configure("postgres", "[mapping]\ntables.notes.computed.id = 'id.lowerAscii()'");
    job.run();
    job.call("recopy notes").expect(0);
    job.run();
    assert_eq!(job.target.rows("SELECT id FROM notes"), ["a"]);
    job.source.execute("TRUNCATE notes");
    job.call("run").expect(1).says("empty the target's table");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_letters_of_a_refused_spelling_go_with_its_row() {
    let source = "CREATE TABLE notes (id text PRIMARY KEY); INSERT INTO notes VALUES ('3')";
    let target = "CREATE TABLE notes (id INT64 NOT NULL) PRIMARY KEY (id)";
    let job = Migration::between(Database::create(source), Spanner::create(target));
    job.run();
    for (change, status) in
        [("INSERT INTO notes VALUES ('03')", 3), ("DELETE FROM notes WHERE id = '03'", 0)]
    {
        job.source.execute(change);
        job.call("run").expect(status);
        assert_eq!(job.target.rows("SELECT id FROM notes"), ["3"]);
    }
}
