//! What could not come back is refused before the cutover, with a statement that mends it.

use super::{says, section};
use crate::schema::rig::{Dialect, Engine, Job, Source};
use crate::support::wait_for;

/// The remedies of the problems that `check` finds.
fn remedies(job: &Job<'_>) -> Vec<String> {
    let found = job.call("check --json").json();
    let problems =
        found["findings"].as_array().unwrap().iter().filter(|it| it["is_problem"] == true);
    problems.map(|it| it["remedy"].as_str().unwrap().to_owned()).collect()
}

/// The login is one that only reads, and each remedy is run as it is printed.
fn mend(source: &Source, login: &str, causes: &[&str]) {
    let job = Job::copied(source, Dialect::GoogleSql, &format!("[rollback]\nurl = '{login}'"));
    says(job.call("reverse").expect(2), "has not been cut over");
    let mut refused = job.cutover().expect(3);
    for cause in causes {
        refused = says(refused, cause);
    }
    let running = job.follow();
    let next = || job.call("status --json").json()["next"]["command"].take();
    wait_for("`check` to be next", || next() == "spanferry check pipeline.toml");
    running.signal("TERM");
    assert!(running.wait().success());
    // A grant shows the triggers.
    for _ in 0..2 {
        for remedy in remedies(&job) {
            let statement = remedy.rsplit("run ").next().unwrap();
            source.sql(&statement[..=statement.rfind(';').unwrap()]);
        }
    }
    assert_eq!(remedies(&job), [""; 0]);
    assert!(
        !job.project.path(&format!("{}-state/verify/refusal.json", job.target.name())).exists()
    );
    assert_eq!(job.target.rows("SELECT COUNT(*) FROM information_schema.change_streams"), ["0"]);
    job.call("schema --apply").expect(0);
    job.run();
    job.cutover().expect(0);
    job.target.execute("INSERT INTO users (name) VALUES ('new')");
    job.target.execute("INSERT INTO orders (id, owner) SELECT 7, id FROM users WHERE name = 'new'");
    super::cutback(&job).expect(0);
    assert_eq!(source.sql("SELECT name FROM users JOIN orders ON owner = users.id"), ["new"]);
}

#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn the_statements_that_mysql_needs_are_given() {
    let source = Source::new(
        Engine::MySql,
        "CREATE TABLE users (id INT UNSIGNED AUTO_INCREMENT PRIMARY KEY, name VARCHAR(9)) ;
         CREATE TABLE orders (id INT PRIMARY KEY, owner INT UNSIGNED DEFAULT 0,
             placed DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP,
             FOREIGN KEY (owner) REFERENCES users (id) ON DELETE CASCADE);
         CREATE TABLE flat (id INT PRIMARY KEY) ENGINE = MyISAM;
         CREATE TRIGGER loud BEFORE INSERT ON users FOR EACH ROW SET NEW.name = UPPER(NEW.name)",
    );
    let causes = [
        "lacks INSERT, UPDATE",
        "do not fit users.id, orders.owner",
        "not fit orders.placed",
        "MyISAM has no",
    ];
    mend(&source, &source.url(), &causes);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_statements_that_postgresql_needs_are_given() {
    let source = Source::new(
        Engine::Postgres,
        "CREATE TABLE users (id serial PRIMARY KEY, name text);
         CREATE TABLE orders (id int PRIMARY KEY, owner int REFERENCES users);
         ALTER TABLE users ADD UNIQUE (name) DEFERRABLE, ADD EXCLUDE (id WITH =) DEFERRABLE;
         CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS
             $$ BEGIN NEW.name = upper(NEW.name); RETURN NEW; END $$;
         CREATE TRIGGER loud BEFORE INSERT ON users FOR EACH ROW EXECUTE FUNCTION shout();
         ALTER TABLE users ENABLE ALWAYS TRIGGER loud; CREATE ROLE returner LOGIN PASSWORD 'pw'",
    );
    let causes = [
        "may not write",
        "may not switch triggers",
        "fires for replicas",
        "users_id_excl: it is deferrable",
        "users.id, orders.owner",
    ];
    mend(&source, &source.url().replace("postgres@", "returner:pw@"), &causes);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_mapping_without_an_inverse_and_another_database_are_refused() {
    let tables = "CREATE TABLE a (id int PRIMARY KEY, name text); CREATE TABLE b (id int PRIMARY KEY, pin text NOT NULL)";
    let [source, other] = [(); 2].map(|()| Source::new(Engine::Postgres, tables));
    let mapping = "[mapping.tables]\na.computed.name = 'name + name'\nb.drop_columns = ['pin']";
    let job = Job::bare(&source, Dialect::GoogleSql, &format!("{mapping}\n{}", section(&other)));
    job.call("schema --apply").expect(0);
    job.target.alter("ALTER TABLE b ADD COLUMN extra INT64");
    let mut found = job.call("check").expect(2);
    for cause in ["has no inverse", "NOT NULL without a default", "b.extra", "another database"] {
        found = says(found, cause);
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_target_that_is_gone_is_told_of_once() {
    let source = Source::new(Engine::Postgres, "CREATE TABLE t (id bigint PRIMARY KEY)");
    let job = Job::copied(&source, Dialect::GoogleSql, &section(&source));
    let (path, checkpoint) =
        (&job.target.path, format!("{}-state/checkpoint.json", job.target.name()));
    let saved = std::fs::read_to_string(job.project.path(&checkpoint)).unwrap();
    job.project.write(&checkpoint, saved.replace(path, &format!("{path}x")));
    job.edit(path, &format!("{path}x"));
    let said = job.call("cleanup --yes").expect(1).stderr;
    assert_eq!(said.matches("the target was not cleaned up").count(), 1, "{said}");
}
