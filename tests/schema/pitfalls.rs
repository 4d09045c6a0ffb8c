//! Schemas and deploys on which a simpler planner or translator loses something.

use super::rig::{Dialect, Engine, FOLLOW, Job, Source, assert_verdicts};

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_rename_does_not_take_a_column_or_a_table_out_from_under_the_mapping() {
    let source = Source::new(
        Engine::Postgres,
        "CREATE TABLE a (id int PRIMARY KEY, pw text); CREATE TABLE secrets (id int PRIMARY KEY);
         INSERT INTO a VALUES (1, 'hush'); INSERT INTO secrets VALUES (1)",
    );
    let mapping = "[mapping]\ndrop_tables = ['secrets']\ntables.a.drop_columns = ['pw']";
    let job = Job::copied(&source, Dialect::GoogleSql, &format!("{FOLLOW}\n{mapping}"));
    for (rename, old, new) in [
        ("a RENAME pw TO hash", "'pw'", "'hash'"),
        ("secrets RENAME TO creds", "'secrets'", "'creds'"),
    ] {
        source.sql(&format!("ALTER TABLE {rename}"));
        job.call("run").expect(1).says("[mapping]").says(new.trim_matches('\''));
        job.call("schema --apply --yes").expect(1).says("[mapping]");
        job.edit(old, new);
        job.run();
    }
    assert_eq!([job.columns("a"), job.columns("creds")], [vec!["id"], vec![]]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_renamed_table_is_no_rival_of_its_old_name_and_a_renamed_column_is_not_unknown() {
    let source = Source::new(
        Engine::Postgres,
        r#"CREATE TABLE "Members" (id int PRIMARY KEY, nick text); INSERT INTO "Members" VALUES (1, 'ann')"#,
    );
    let settings = format!("{FOLLOW}\n[mapping]\nrules = ['drop_unknown_columns']");
    let job = Job::copied(&source, Dialect::GoogleSql, &settings);
    job.converge(
        r#"ALTER TABLE "Members" RENAME TO members; INSERT INTO members VALUES (2, 'bob')"#,
    );
    job.converge("ALTER TABLE members RENAME nick TO alias");
    assert_eq!(job.columns("Members"), ["alias", "id"]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_users_columns_and_rules_go_only_with_consent() {
    let source = Source::new(
        Engine::Postgres,
        "CREATE TABLE t (id int PRIMARY KEY, email varchar(50), score int);
         INSERT INTO t VALUES (1, 'a', 1), (2, 'b', 2)",
    );
    let job = Job::copied(&source, Dialect::GoogleSql, FOLLOW);
    job.target.alter(
        "ALTER TABLE t ADD COLUMN email_lower STRING(MAX);
         ALTER TABLE t ADD COLUMN size INT64 AS (LENGTH(email)) STORED;
         CREATE UNIQUE INDEX own ON t (score)",
    );
    job.converge("CREATE UNIQUE INDEX one_email ON t (lower(email))");
    assert!(!job.generated("t").contains(&"email_lower".into()));

    source.sql("ALTER TABLE t ALTER email TYPE varchar(20)");
    job.call("run").expect(0).says("--apply");
    assert!(job.generated("t").contains(&"size".into()));

    source.sql("ALTER TABLE t ALTER score TYPE text");
    job.call("run").expect(1).says("--yes");
    // Two empty cells break the user's index, so it comes back after the copy.
    job.call("schema --apply --yes").expect(0).says("Applied 3 statements");
    job.converge("SELECT 1");
    assert!(job.indexed("t").contains(&"score".into()));
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_partial_index_computes_nothing_for_the_rows_that_it_leaves_out() {
    let source = Source::new(
        Engine::Postgres,
        r#"CREATE TABLE t (id int PRIMARY KEY, total int, qty int, weight real DEFAULT 1.1, code text COLLATE "C");
         CREATE UNIQUE INDEX each ON t ((total / qty)) WHERE qty <> 0;
         CREATE UNIQUE INDEX one_code ON t (lower(code));
         INSERT INTO t (id, total, qty, code) VALUES (1, 4, 0, 'É'), (2, 4, 2, 'é'), (3, 4, 0, 'a')"#,
    );
    let jobs = [Dialect::GoogleSql, Dialect::PostgreSql].map(|it| Job::copied(&source, it, ""));
    jobs.iter().for_each(|job| _ = job.cutover().expect(0));
    assert_verdicts(
        &jobs,
        "+ INSERT INTO t (id, total, qty) VALUES (4, 1, 0)
         - INSERT INTO t (id, total, qty) VALUES (5, 6, 3)
         - INSERT INTO t (id, code) VALUES (6, 'A')
         - INSERT INTO t (id, code) VALUES (7, 'é')",
    );
    jobs.iter().for_each(|job| job.assert_same("SELECT id FROM t WHERE weight > 1"));
}

#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn a_view_groups_as_the_collation_does_and_a_looser_check_is_no_check() {
    let source = Source::new(
        Engine::MySql,
        "CREATE TABLE t (id INT PRIMARY KEY, s VARCHAR(9), CONSTRAINT sane CHECK (id > 0));
         CREATE VIEW sizes AS SELECT COUNT(*) AS size, COUNT(DISTINCT s) AS names FROM t GROUP BY s;
         INSERT INTO t VALUES (1, 'ann'), (2, 'Ann')",
    );
    let job = Job::copied(&source, Dialect::GoogleSql, "");
    job.assert_same("SELECT size, names FROM sizes");
    job.target.alter(
        "ALTER TABLE t DROP CONSTRAINT sane; ALTER TABLE t ADD CONSTRAINT sane CHECK (id > -5)",
    );
    job.cutover().expect(3).says("the check");
    job.call("schema --apply").expect(0);
    job.cutover().expect(0);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn nothing_is_sent_while_a_name_is_one_that_spanner_refuses() {
    let source = Source::new(
        Engine::Postgres,
        r#"CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE "b-c" (id int PRIMARY KEY);
           CREATE TABLE d (id int PRIMARY KEY, n int, "n-n" int)"#,
    );
    let job = Job::bare(&source, Dialect::GoogleSql, "");
    job.call("schema --apply").expect(2).says("    b-c").says("    d.n-n");
    assert_eq!(job.columns("a"), [""; 0]);
    source.sql(r#"ALTER TABLE "b-c" RENAME TO b; ALTER TABLE d DROP "n-n""#);
    job.call("schema --apply").expect(0);
    source.sql(r#"ALTER TABLE a ADD good int, ADD "no good" int"#);
    job.call("schema --apply").expect(2).says("    a.no good");
    assert_eq!(job.columns("a"), ["id"]);
}
