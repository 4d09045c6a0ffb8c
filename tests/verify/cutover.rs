//! `cutover` and `cleanup`.

use super::{SHOP, while_written};
use crate::postgres::{Database, Migration};
use crate::support::{Spanner, wait_for};

const PEOPLE: &str = "SELECT id, name, visits FROM people ORDER BY id";

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn it_drains_fences_and_cleans_up() {
    let it = Migration::new(SHOP);
    let last_write = format!(
        "psql -c \\\"INSERT INTO people (name) VALUES ('last')\\\" {}",
        it.source.url("postgres")
    );
    let last_write = last_write.replace("psql", crate::support::program("psql").to_str().unwrap());
    it.configure(
        "postgres",
        &format!(
            "[cutover]\nfreeze = ['sh', '-c', \"{last_write}\"]\nunfreeze = ['touch', 'thawed']"
        ),
    );
    let job = it.follow();
    it.source.execute("UPDATE people SET visits = 2");
    it.wait_until_same(PEOPLE);
    wait_for("a checkpoint", || it.call("status --json").json()["read"] == 200);
    it.call("verify").expect(0);
    it.source.execute("UPDATE people SET visits = 3 WHERE id < 4");
    it.wait_until_same(PEOPLE);
    let trial = it.call("cutover --dry-run --json").expect(0).json();
    assert_eq!((&trial["cut_over"], &trial["rechecked"]), (&false.into(), &0.into()));
    it.call("cleanup --yes").expect(2).says("the job is running");

    let outcome = it.call("cutover --json").expect(0).json();
    assert_eq!((&outcome["cut_over"], &outcome["rechecked"]), (&true.into(), &1.into()));
    assert_eq!(
        outcome["sequences"][0],
        "ALTER TABLE `people` ALTER COLUMN `id` ALTER IDENTITY SET SKIP RANGE 1, 4294967346"
    );
    assert!(job.wait().success() && !it.project.path("thawed").exists());
    it.assert_same(PEOPLE);
    it.target.execute("INSERT INTO people (name, visits) VALUES ('first', 0)");
    it.call("run").expect(1).says("cut over");

    let tables =
        "SELECT table_name FROM information_schema.tables WHERE table_schema = '' ORDER BY 1";
    it.call("cleanup")
        .expect(0)
        .says("shadow table shadow_people")
        .says("replication slot spanferry_shop_");
    assert_eq!(it.slot("plugin"), ["pgoutput"]);
    it.call("cleanup --yes").expect(0);
    assert_eq!(it.target.rows(tables), ["items", "people"]);
    assert_eq!(
        [it.slot("plugin"), it.source.execute("SELECT * FROM pg_publication")],
        [[""; 0]; 2]
    );
    it.call("cleanup").expect(0).says("nothing to remove");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn writers_that_go_on_leave_the_migration_running() {
    let it = Migration::with(SHOP, "[cutover]\nfreeze = ['true']\nunfreeze = ['touch', 'thawed']");
    let job = it.follow();
    it.call("verify").expect(0);
    while_written(&it, || it.call("cutover --timeout 5").expect(3).says("Not cut over"));
    assert!(it.project.path("thawed").exists() && job.exited().is_none());

    let mut writer = it.source.session();
    writer.send("BEGIN; UPDATE people SET name = 'late' WHERE id = 1");
    it.source.wait_for_session("state = 'idle in transaction' AND backend_xid IS NOT NULL");
    it.call("cutover --timeout 8 --quiet-for 0").expect(3).says("people, uncommitted");
    writer.send("COMMIT");
    writer.end().unwrap();
    it.wait_until_same(PEOPLE);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_signal_or_a_failed_freeze_unfreezes() {
    let it = Migration::with(SHOP, "[cutover]\nfreeze = ['false']\nunfreeze = ['touch', 'thawed']");
    it.run();
    it.call("cutover").expect(1).says("the freeze command `false` failed");
    std::fs::remove_file(it.project.path("thawed")).unwrap();
    it.configure(
        "postgres",
        "[cutover]\nfreeze = ['touch', 'frozen']\nunfreeze = ['touch', 'thawed']",
    );
    let cutover = it.start("cutover --quiet-for 50");
    wait_for("the freeze", || it.project.path("frozen").exists());
    cutover.signal("INT");
    assert_eq!(cutover.wait().code(), Some(1));
    assert!(it.project.path("thawed").exists());
    it.run();
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn no_earlier_verification_is_trusted() {
    let it = Migration::new(SHOP);
    it.run();
    it.call("verify").expect(0);
    for name in ["latest", "unfinished"] {
        it.project.write(&format!("state/verify/{name}.json"), "left by another release");
    }
    it.target.execute("UPDATE people SET visits = 2 WHERE id = 5");
    it.call("cutover").expect(3).says("different id=5: visits");
    it.call("verify --repair").expect(0);
    it.call("cutover --quiet-for 0").expect(0);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn letters_stand_in_the_way_and_a_named_sequence_is_moved() {
    let source = Database::create(
        "CREATE TABLE t (id int PRIMARY KEY, word text); INSERT INTO t VALUES (7, 'long')",
    );
    let target = Spanner::create(
        "CREATE SEQUENCE ids OPTIONS (sequence_kind = 'bit_reversed_positive');
         CREATE TABLE t (id INT64 DEFAULT (GET_NEXT_SEQUENCE_VALUE(SEQUENCE ids)), word STRING(2)) PRIMARY KEY (id)",
    );
    let it = Migration::between(source, target);
    it.call("cutover").expect(3).says("has never run");
    it.call("run").expect(3);
    it.target.alter("ALTER TABLE t ALTER COLUMN word STRING(MAX)");
    it.target.execute("INSERT INTO t (id, word) VALUES (7, 'long')");
    it.call("cutover").expect(3).says("1 severe letters remain");
    it.project.run(&["dlq", "discard", "pipeline.toml", "--reason", "value_too_long"]).expect(0);
    it.call("cutover --quiet-for 0").expect(0);
    let skip = "SELECT option_value FROM information_schema.sequence_options WHERE option_name = 'skip_range_max'";
    assert_eq!(it.target.rows(skip), ["4294967303"]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_change_that_was_discarded_since_the_verification_is_a_difference() {
    let it =
        Migration::new("CREATE TABLE t (id int PRIMARY KEY, day date); INSERT INTO t VALUES (1)");
    it.run();
    it.call("verify").expect(0);
    it.source.execute("UPDATE t SET day = 'infinity'");
    it.call("run").expect(3);
    it.project.run(&["dlq", "discard", "pipeline.toml", "--reason", "unconvertible"]).expect(0);
    it.call("cutover --quiet-for 0").expect(3).says("different id=1");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_job_that_was_only_cleaned_up_is_not_called_cut_over() {
    let it = Migration::new(SHOP);
    it.run();
    assert_eq!(it.call("cutover --quiet-for 0 --json").expect(0).json()["earlier"], false);
    it.call("cutover").expect(0).says("nothing was compared");
    it.call("reset --yes").expect(0);
    it.run();
    it.call("cleanup --yes").expect(0).says("was not cut over");
    it.call("cutover").expect(1).says("cleaned up before anything proved");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_freeze_compares_only_the_changed_rows_of_filtered_and_remapped_shards() {
    let (east, west) = (Database::create(SHOP), Database::create(SHOP));
    let it = Migration::between(east, Spanner::create(""));
    let change =
        "UPDATE people SET visits = id % 2 WHERE id < 3; DELETE FROM items WHERE person = 9";
    let (east_url, west_url) = (it.source.url("postgres"), west.url("postgres"));
    let (database, psql) = (&it.target.path, crate::support::program("psql"));
    let file = format!(
        "name = 'shop'\n[target]\nkind = 'spanner'\ndatabase = '{database}'\n[source]\nkind = 'postgres'
         shards = [{{ name = 'east', url = '{east_url}' }}, {{ name = 'west', url = '{west_url}' }}]
         [mapping]\nshard_column = 'shard'\n[mapping.tables.people]\nfilter = 'visits == 0'
         [mapping.tables.items]\ncomputed = {{ line = 'line + 10' }}
         [cutover]\nfreeze = [{psql:?}, '-Xqc', '{change}', '{west_url}']"
    );
    it.project.write("pipeline.toml", file);
    it.call("schema --apply").expect(0);
    let _job = it.follow();
    it.target.execute("UPDATE people SET name = '?' WHERE shard = 'west' AND id = 5");
    it.target.execute("INSERT INTO people (shard, id, visits) VALUES ('east', 51, 0)");
    west.execute("INSERT INTO people (name) VALUES ('only here')");
    let report = it.call("verify --json").expect(3).json();
    let people = &report["tables"][1];
    assert_eq!([&report["mismatches"], &people["extra"], &people["different"]], [2, 1, 1]);
    it.call("verify --repair").expect(0);
    it.call("verify").expect(0);
    assert_eq!(it.call("cutover --quiet-for 0 --json").expect(0).json()["rechecked"], 4);
    let counts = "SELECT shard, COUNT(*), MAX(id) FROM people GROUP BY shard ORDER BY shard";
    assert_eq!(it.target.rows(counts), ["east|50|50", "west|50|51"]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_row_that_moved_without_its_old_key_in_the_log_is_foreseen_and_mended() {
    let it = Migration::between(
        Database::create(
            "CREATE TABLE t (id int PRIMARY KEY, p int NOT NULL); INSERT INTO t VALUES (1, 1)",
        ),
        Spanner::create("CREATE TABLE t (p INT64, id INT64) PRIMARY KEY (p, id)"),
    );
    let remedy = r#"ALTER TABLE ONLY "public"."t" REPLICA IDENTITY FULL"#;
    it.call("check").expect(2).says(remedy);
    it.call("run").expect(2).says(remedy);
    it.source.execute(remedy);
    it.run();
    it.call("verify").expect(0);
    it.source.execute("ALTER TABLE t REPLICA IDENTITY DEFAULT; UPDATE t SET p = 2");
    it.call("cutover --dry-run").expect(0);
    assert_eq!(it.target.rows("SELECT p, id FROM t"), ["2|1"]);
    it.source.execute(&format!("{remedy}; UPDATE t SET p = 3"));
    it.call("check").expect(0);
    it.call("cutover --quiet-for 0").expect(0);
    assert_eq!(it.target.rows("SELECT p, id FROM t"), ["3|1"]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_target_must_have_the_sources_rules_by_any_name() {
    let source = Database::create(
        "CREATE TABLE p (id int PRIMARY KEY, login text UNIQUE, n int); CREATE INDEX ON p (n);
         CREATE TABLE c (id int REFERENCES p, line int, PRIMARY KEY (id, line));
         CREATE TABLE d (id int PRIMARY KEY, p int REFERENCES p); INSERT INTO p VALUES (1)",
    );
    let target = Spanner::create(
        "CREATE TABLE p (id INT64, login STRING(MAX), n INT64) PRIMARY KEY (id);
         CREATE INDEX p_login_key ON p (login);
         CREATE TABLE c (id INT64, line INT64) PRIMARY KEY (id, line), INTERLEAVE IN PARENT p;
         CREATE TABLE d (id INT64, p INT64) PRIMARY KEY (id)",
    );
    let it = Migration::between(source, target);
    it.run();
    it.call("cutover")
        .expect(3)
        .says("lacks a unique index on `p` (login), a foreign key from `d` (p) to `p`;");
    it.call("cutover --dry-run --allow-schema-differences").expect(0);
    it.target.alter(
        "CREATE UNIQUE NULL_FILTERED INDEX own ON p (login);
         ALTER TABLE d ADD CONSTRAINT also_own FOREIGN KEY (p) REFERENCES p (id)",
    );
    it.call("cutover --quiet-for 0").expect(0);
}
