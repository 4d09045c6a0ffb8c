//! What `cutover` must know of MySQL: unlogged cascades, and transactions that are still open.

#![cfg(feature = "mysql")]

use super::{HELD, in_the_freeze, named};
use crate::mysql::server::{Database, Flavor, MYSQL, Server};
use crate::support::{Finished, Project, Spanner, program};

/// The shared server's `ferry` sees no open transactions, so this gives a user who does.
fn watcher(source: &Database<'_>) -> String {
    let user = format!("{}@'127.0.0.1'", source.name);
    source.server.sql(&format!(
        "SET sql_log_bin = 0; CREATE USER {user} IDENTIFIED BY 'pass word';
         GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT, PROCESS ON *.* TO {user}"
    ));
    source.url().replace("ferry", &source.name)
}

/// A job that has copied the database into bare tables. `more` ends its pipeline file.
fn copied(url: &str, more: &str) -> (Project, Spanner) {
    let target = Spanner::create("");
    let (project, database) = (Project::new().with_spanner(&target), &target.path);
    let file = format!(
        "name = 'test'\n[target]\nkind = 'spanner'\ndatabase = '{database}'\n\
         [source]\nkind = 'mysql'\nurl = '{url}'\n{more}"
    );
    project.write("pipeline.toml", file);
    project.run(&["schema", "pipeline.toml", "--apply", "--phase", "tables"]).expect(0);
    project.run(&["run", "pipeline.toml"]).expect(0);
    (project, target)
}

fn cut_over(project: &Project, more: &str) -> Finished {
    let words =
        format!("cutover pipeline.toml --json --quiet-for 0 --allow-schema-differences {more}");
    project.run(&Vec::from_iter(words.split(' ')))
}

#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn children_that_a_cascade_changes_in_the_freeze_are_compared() {
    let source = MYSQL.database(
        "CREATE TABLE p (id INT PRIMARY KEY); INSERT INTO p VALUES (1), (2);
         CREATE TABLE c (id INT PRIMARY KEY, p INT UNIQUE, FOREIGN KEY (p) REFERENCES p (id) ON UPDATE CASCADE);
         CREATE TABLE g (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES c (p) ON UPDATE CASCADE);
         INSERT INTO c VALUES (10, 1), (20, 2); INSERT INTO g VALUES (100, 1), (101, 1), (200, 2)",
    );
    let (client, socket) = (program("mysql"), MYSQL.folder().join("socket"));
    let freeze = format!(
        "[cutover]\nfreeze = [{client:?}, '--no-defaults', '-uroot', '-S', {socket:?}, '-e', \
         'UPDATE p SET id = 3 WHERE id = 1', '{}']",
        source.name
    );
    let (project, target) = copied(&watcher(&source), &freeze);
    let outcome = cut_over(&project, "--timeout 120").expect(0).json();
    // The parent's two keys, its child and two grandchildren.
    assert_eq!(outcome["rechecked"], 5);
    assert_eq!(target.rows("SELECT id, p FROM g ORDER BY id"), ["100|3", "101|3", "200|2"]);
}

/// The job never sees the planted rows, so only the foreign keys lead to them.
#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn what_a_cascade_leaves_behind_is_found_at_any_depth() {
    let refers = |column: &str, parent: &str| {
        format!("FOREIGN KEY ({column}) REFERENCES {parent} ON DELETE CASCADE")
    };
    let source = MYSQL.database(&format!(
        "CREATE TABLE users (login VARCHAR(9) PRIMARY KEY);
         CREATE TABLE posts (id INT PRIMARY KEY, code INT UNIQUE, login VARCHAR(9), {});
         CREATE TABLE tree (id INT PRIMARY KEY, code INT, up INT, {}, {});
         CREATE TABLE bag (node INT, {});
         INSERT INTO users VALUES ('ops'), ('web');
         INSERT INTO posts VALUES (1, 11, 'Ops'), (2, 12, 'web');
         INSERT INTO tree VALUES (1, 11, NULL), (2, NULL, 1), (3, NULL, 2), (4, 12, NULL)",
        refers("login", "users (login)"),
        refers("code", "posts (code)"),
        refers("up", "tree (id)"),
        refers("node", "tree (id)"),
    ));
    let (project, target) = copied(&watcher(&source), HELD);
    // The run ends before anything is planted, or its own search for children could find it.
    let apply = |statements: &str| {
        source.sql(statements);
        project.run(&["run", "pipeline.toml"]).expect(0);
        assert!(target.rows("SELECT id FROM tree").is_empty());
    };
    let outcome = in_the_freeze(&project, || {
        apply("DELETE FROM posts WHERE id = 2; DELETE FROM users WHERE login = 'ops'");
        target.execute("INSERT INTO posts (id, code, login) VALUES (7, 17, 'Ops')");
        target.execute(
            "INSERT INTO tree (id, code, up) VALUES (8, 17, NULL), (9, NULL, 8), (10, NULL, 4)",
        );
    });
    let found = named(&outcome.expect(3).json());
    for row in ["posts extra id=7", "tree extra id=8", "tree extra id=9", "tree extra id=10"] {
        assert!(found.iter().any(|it| it == row), "no {row} in {found:?}");
    }

    project.run(&["verify", "pipeline.toml", "--repair"]).expect(0);
    source.sql("INSERT INTO posts VALUES (3, 13, 'web'); INSERT INTO tree VALUES (5, 13, NULL)");
    let outcome = in_the_freeze(&project, || {
        apply("DELETE FROM users");
        target.execute("INSERT INTO bag (node, synth_id) VALUES (5, 1)");
    });
    assert_eq!(named(&outcome.expect(3).json()), ["bag extra node=5"]);
}

#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn a_table_that_is_passed_over_stands_in_the_way() {
    let source = MYSQL.database("CREATE TABLE t (id INT PRIMARY KEY)");
    let (project, _target) = copied(&watcher(&source), "");
    source.sql("CREATE TABLE _t_old LIKE t");
    cut_over(&project, "--dry-run").expect(3).says("passes over the source's `_t_old`");
    let file = std::fs::read_to_string(project.path("pipeline.toml")).unwrap();
    project.write("pipeline.toml", file + "exclude_tables = ['_t_old']");
    cut_over(&project, "--dry-run").expect(0);
}

#[test]
#[ignore = "needs MySQL, MariaDB and the Spanner emulator"]
fn an_open_or_prepared_transaction_stands_in_the_way() {
    let deaf = [
        "--performance-schema=ON",
        "--performance-schema-instrument=%=OFF",
        "--performance-schema-consumer-global-instrumentation=OFF",
    ];
    for (flavor, flags, open, prepared) in [
        (Flavor::MySql, &deaf[..], "(t, uncommitted)", "(t, uncommitted)"),
        (Flavor::MariaDb, &[], "(connection ", "a prepared transaction"),
    ] {
        let server = Server::start(flavor, flags);
        let source = server.database("CREATE TABLE t (id INT PRIMARY KEY)");
        let (project, target) = copied(&source.url(), "");
        if flavor == Flavor::MariaDb {
            cut_over(&project, "--dry-run").expect(3).says("GRANT PROCESS");
            server.sql("GRANT PROCESS ON *.* TO ferry@'127.0.0.1'");
        }
        // Its session uses another database.
        let (mut writer, table) = (server.session(), format!("{}.t", source.name));
        writer.sql(&format!("USE mysql; XA START 'x'; INSERT INTO {table} VALUES (1)"));
        cut_over(&project, "--timeout 8").expect(3).says(open);
        writer.sql("XA END 'x'; XA PREPARE 'x'");
        drop(writer);
        cut_over(&project, "--timeout 8").expect(3).says(prepared);
        server.sql("XA COMMIT 'x'");
        cut_over(&project, "--timeout 120").expect(0);
        assert_eq!(target.rows("SELECT id FROM t"), ["1"]);
    }
}
