//! A run of inserts is read and committed without a change for each row. Whatever interrupts it must
//! keep its place.

use crate::postgres::{Database, Migration};
use crate::support::Spanner;

#[test]
#[ignore = "needs PostgreSQL"]
fn whatever_interrupts_a_run_of_inserts_keeps_its_place() {
    let job = Migration::with(
        "CREATE TYPE mood AS ENUM ('calm', 'glad');
         CREATE TABLE t (id int PRIMARY KEY, body text, mood mood);
         CREATE TABLE parts (id int PRIMARY KEY, body text) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF parts FOR VALUES FROM (0) TO (50);
         CREATE TABLE high (body text, id int PRIMARY KEY);
         ALTER TABLE parts ATTACH PARTITION high FOR VALUES FROM (50) TO (100)",
        "schema_changes = 'follow'",
    );
    job.run();
    let insert = |first, last| {
        format!(
            "INSERT INTO t SELECT n, nullif(repeat('é', n % 200), ''), 'calm'
             FROM generate_series({first}, {last}) n"
        )
    };
    let load = [
        insert(1, 40),
        "TRUNCATE t".into(),
        insert(21, 2_500),
        "UPDATE t SET body = 'new' WHERE id > 2495; DELETE FROM t WHERE id IN (30, 2490)".into(),
        insert(2_490, 2_490),
        insert(2_501, 2_560),
        "INSERT INTO parts SELECT n, 'part ' || n FROM generate_series(0, 99) n".into(),
        insert(2_561, 2_600),
        "UPDATE t SET id = 1, mood = 'glad' WHERE id = 2600".into(),
    ];
    let same = || {
        job.assert_same("SELECT id, body, mood FROM t ORDER BY id");
        job.assert_same("SELECT id, body FROM parts ORDER BY id");
    };
    job.source.execute(&format!("BEGIN; {}; COMMIT", load.join(";")));
    job.run();
    same();

    // The log has the old label, and the catalog the new one.
    job.source.execute(&insert(3_000, 3_040));
    job.source.execute("ALTER TYPE mood RENAME VALUE 'calm' TO 'still'");
    job.run();
    same();
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_refused_row_among_many_becomes_a_letter_with_its_own_values_and_version() {
    let insert = |first, last| {
        format!(
            "INSERT INTO t SELECT n, CASE n % 1000 WHEN 700 THEN 'long' ELSE 'ok' END
             FROM generate_series({first}, {last}) n"
        )
    };
    let source = format!("CREATE TABLE t (id int PRIMARY KEY, body text); {}", insert(1, 1_500));
    let target = "CREATE TABLE t (id INT64 NOT NULL, body STRING(3)) PRIMARY KEY (id)";
    let job = Migration::between(Database::create(&source), Spanner::create(target));
    assert_eq!(job.call("run --json").expect(3).json()["severe"], 1);
    job.source.execute(&insert(2_001, 5_000));
    let ledger = job.call("run --json").expect(3).json();
    assert_eq!([&ledger["applied"], &ledger["severe"]], [4_496, 4]);
    let misplaced = "SELECT COUNT(*) FROM shadow_t WHERE id - log_row != 2000";
    assert_eq!(job.target.rows(misplaced), ["0"]);

    job.target.alter("ALTER TABLE t ALTER COLUMN body STRING(9)");
    job.project.run(&["dlq", "replay", "pipeline.toml"]).expect(0);
    job.assert_same("SELECT id, body FROM t ORDER BY id");
    assert_eq!(job.target.rows(misplaced), ["0"]);
}
