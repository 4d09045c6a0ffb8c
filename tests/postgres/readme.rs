//! The README's own commands, with a source and a target of the test's.

use super::Database;
use crate::support::{Project, Spanner, wait_for};

const SOURCE: &str = "'postgres://ferry:${SOURCE_PASSWORD}@localhost/shop'";
const TARGET: &str = "projects/my-project/instances/main/databases/shop";

/// Gives the tables an owner who is no superuser, then does what the manual says. Roles are the
/// whole server's, so these get names of their own.
fn preparation(source: &Database) -> String {
    let manual = include_str!("../../docs/postgresql.md");
    let (block, _) = manual.split_once("```sql").unwrap().1.split_once("```").unwrap();
    let steps = block.replace("ferry", "newcomer").replace("shop_owner", "newcomers_app");
    let steps = steps.replace('…', "p@ss").replace("shop", &source.name);
    format!(
        "CREATE ROLE newcomers_app; ALTER TABLE people OWNER TO newcomers_app;
         ALTER TABLE orders OWNER TO newcomers_app; {steps}"
    )
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn four_commands_migrate_a_database() {
    let source = Database::create(
        "CREATE TABLE people (id serial PRIMARY KEY, mail text NOT NULL UNIQUE);
         CREATE TABLE orders (id bigserial PRIMARY KEY, person int REFERENCES people, total numeric(8,2));
         INSERT INTO people (mail) VALUES ('ann'), ('bob'); INSERT INTO orders (person, total) VALUES (2, 9.5)",
    );
    source.execute(&preparation(&source));
    let target = Spanner::create("");
    let project = Project::new().with_spanner(&target).env("SOURCE_PASSWORD", "p@ss");
    let readme = include_str!("../../README.md");
    let block = readme.split("```").find(|block| block.contains("spanferry init")).unwrap();
    let block = block.replace("\\\n", "").replace(TARGET, &target.path);
    let block = block.replace(SOURCE, &source.url("newcomer:${SOURCE_PASSWORD}"));
    let commands = block.lines().filter_map(|line| line.strip_prefix("spanferry "));
    let commands: Vec<Vec<&str>> = commands
        .map(|line| line.split(" #").next().unwrap().split_whitespace().collect())
        .collect();
    let [init, schema, run, cutover] = &commands[..] else { panic!("{commands:?}") };

    project.run(init).expect(0).says("Next: spanferry schema pipeline.toml --apply");
    let next =
        || project.run(&["status", "pipeline.toml", "--json"]).json()["next"]["command"].take();
    assert_eq!(next(), format!("spanferry {}", schema.join(" ")));
    project.run(schema).expect(0);
    assert_eq!(next(), format!("spanferry {}", run.join(" ")));
    let job = project.start(run);
    source.execute("UPDATE orders SET total = 11");
    wait_for("the copy to end", || {
        project.run(&["status", "pipeline.toml", "--json"]).json()["stage"] == "following"
    });
    project.run(cutover).expect(0);
    assert!(job.wait().success(), "{}", job.output());
    assert_eq!(
        target.rows("SELECT mail, total FROM people p JOIN orders ON person = p.id"),
        ["bob|11"]
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_rehearsal_needs_no_file_but_those_of_init() {
    let source = Database::create("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)");
    let project = Project::new();
    project.run(&["init", "--source", &source.url("postgres"), "--target", "embedded"]).expect(0);
    project.run(&["schema", "pipeline.toml", "--apply"]).expect(0);
    assert_eq!(project.run(&["run", "pipeline.toml", "--json"]).expect(0).json()["applied"], 1);
    project.run(&["verify", "pipeline.toml"]).expect(0);
    project.run(&["check", "pipeline.toml"]).expect(0);
}
