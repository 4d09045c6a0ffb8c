//! What happens between `schema` and a job's first position.

use crate::postgres::Migration;

#[test]
#[ignore = "needs PostgreSQL"]
fn what_was_added_before_the_first_run_is_added_to_the_target() {
    let job = Migration::with("CREATE TABLE notes (id int PRIMARY KEY)", "schema_changes = 'add'");
    job.source.execute(
        "ALTER TABLE notes ADD body text; INSERT INTO notes VALUES (1, 'one');
         CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (2)",
    );
    job.run();
    assert_eq!(job.target.rows("SELECT id, body FROM notes"), ["1|one"]);
    assert_eq!(job.target.rows("SELECT id FROM later"), ["2"]);
}
