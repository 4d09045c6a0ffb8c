//! What happens between `schema` and a job's first position.

use crate::postgres::{Database, Migration};
use crate::support::{Spanner, wait_for};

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

#[test]
#[ignore = "needs PostgreSQL"]
fn rows_logged_before_a_rewrite_do_not_outrank_a_first_copy_that_was_paused() {
    let notes = "CREATE TABLE notes (id int PRIMARY KEY, n int); INSERT INTO notes VALUES (1, 0)";
    let it = Migration::with(notes, "schema_changes = 'add'");
    it.source.execute("ALTER TABLE notes ADD must int NOT NULL DEFAULT 0");
    let job = it.start("run --follow");
    wait_for("the pause", || job.output().contains("the job is paused"));
    it.source.execute("UPDATE notes SET n = 1");
    it.source.execute("ALTER TABLE notes ALTER n TYPE int USING n + 10");
    it.target.alter("ALTER TABLE notes ADD COLUMN must INT64");
    it.source.execute("INSERT INTO notes VALUES (2, 0)");
    it.wait_until_same("SELECT id, n FROM notes ORDER BY id");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_target_keyed_by_a_partial_unique_index_is_refused() {
    let source = Database::create(
        "CREATE TABLE users (id int PRIMARY KEY, login text NOT NULL, gone bool);
         CREATE UNIQUE INDEX living ON users (login) WHERE NOT gone;
         INSERT INTO users VALUES (1, 'ann', true), (2, 'ann', false)",
    );
    let target = "CREATE TABLE users (id INT64, login STRING(MAX), gone BOOL) PRIMARY KEY (login)";
    Migration::between(source, Spanner::create(target)).call("run").expect(2).says("`living`");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_keyless_table_under_a_wider_key_than_its_number_is_refused() {
    let source = Database::create("CREATE TABLE audit (owner int)");
    let target = "CREATE TABLE audit (owner INT64, synth_id INT64) PRIMARY KEY (owner, synth_id)";
    Migration::between(source, Spanner::create(target))
        .call("run")
        .expect(2)
        .says("`owner` beside");
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_table_keyed_by_a_unique_index_is_made_anew_when_that_becomes_partial() {
    let source = Database::create(
        "CREATE TABLE users (id int PRIMARY KEY, login text NOT NULL, gone bool);
         ALTER TABLE users REPLICA IDENTITY FULL; CREATE UNIQUE INDEX logins ON users (login);
         INSERT INTO users VALUES (1, 'ann', true)",
    );
    let target = "CREATE TABLE users (id INT64, login STRING(MAX), gone BOOL) PRIMARY KEY (login)";
    let it = Migration::between(source, Spanner::create(target));
    let job = it.follow();
    it.source.execute(
        "BEGIN; DROP INDEX logins; CREATE UNIQUE INDEX living ON users (login) WHERE NOT gone; COMMIT;
         INSERT INTO users VALUES (2, 'ann', false)",
    );
    wait_for("the job to ask for the source's key", || job.output().contains("PRIMARY KEY (`id`)"));
    it.call("verify").expect(3).says("lacks part of the source's key");
}
