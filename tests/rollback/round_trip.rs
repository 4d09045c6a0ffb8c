//! From the cutover to the cutback and beyond.

use super::{cut_over, cutback, says, writer};
use crate::schema::rig::{Dialect, Engine, Job, Source};
use crate::support::wait_for;

const SHOP: &str = "
    CREATE TABLE users (id {counter} PRIMARY KEY, email VARCHAR(40) NOT NULL UNIQUE);
    CREATE TABLE orders (id BIGINT PRIMARY KEY, owner BIGINT NOT NULL,
        FOREIGN KEY (owner) REFERENCES users (id) ON DELETE CASCADE);
    CREATE TABLE audit (what VARCHAR(40));
    INSERT INTO users (email) VALUES ('a'), ('b'), ('c');
    INSERT INTO orders VALUES (1, 1), (2, 2), (3, 3), (4, 3);
    INSERT INTO audit VALUES ('x'), ('x'), ('X');";
const MYSQL_TRIGGER: &str = "CREATE TRIGGER noted AFTER INSERT ON users FOR EACH ROW
    IF @spanferry IS NULL THEN INSERT INTO audit VALUES (NEW.email); END IF";
const POSTGRES_TRIGGER: &str = "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN INSERT INTO audit VALUES (NEW.email); RETURN NEW; END $$;
    CREATE TRIGGER noted AFTER INSERT ON users FOR EACH ROW EXECUTE FUNCTION note()";

fn round_trip(engine: Engine, dialect: Dialect, counter: &str, first: &str) {
    let source = Source::new(engine, &format!("{first}{}", SHOP.replace("{counter}", counter)));
    source.sql(source.pick(MYSQL_TRIGGER, POSTGRES_TRIGGER));
    let job = cut_over(&source, dialect, "");
    job.edit("[rollback]", "[rollback]\nfreeze = ['touch', 'frozen']");
    job.target
        .execute("UPDATE users SET email = CASE id WHEN 1 THEN 'b' ELSE 'a' END WHERE id < 3");
    job.target.execute("DELETE FROM users WHERE id = 3");
    let following = job.project.start(&["reverse", "pipeline.toml", "--follow"]);
    job.target.execute("INSERT INTO users (email) VALUES ('d')");
    job.target.execute("UPDATE audit SET what = 'y' WHERE what = 'X'");
    let rows = |sql: &str| source.sql(sql).join(" ");
    wait_for("the changes", || rows("SELECT what FROM audit ORDER BY what") == "x x y");
    assert_eq!(rows("SELECT email FROM users ORDER BY id"), "b a d");
    assert_eq!(rows("SELECT id FROM orders ORDER BY id"), "1 2");
    says(job.call("run").expect(1), "cut over");
    says(job.call("cleanup --yes").expect(2), "This ends the way back");

    job.target.execute("INSERT INTO orders (id, owner) VALUES (9, 1)");
    says(cutback(&job).expect(0), "Cut back");
    assert!(following.wait().success() && job.project.path("frozen").exists());
    assert_eq!(job.call("status --json").expect(0).json()["read"], 8);
    let highest: i64 = rows("SELECT MAX(id) FROM users").parse().unwrap();
    source.sql("INSERT INTO users (email) VALUES ('e')");
    assert!(rows("SELECT id FROM users WHERE email = 'e'").parse::<i64>().unwrap() > highest);
    says(job.call("reverse").expect(2), "has ended");

    let next = Job::bare(&source, dialect, "");
    let own =
        "SELECT COUNT(*) FROM information_schema.tables WHERE table_name LIKE 'spanferry_roll%'";
    assert!(!next.call("schema").expect(0).stdout.contains("spanferry_rollback"));
    says(job.call("cleanup --yes").expect(0), "change stream spanferry_back_");
    assert_eq!(job.target.rows("SELECT COUNT(*) FROM information_schema.change_streams"), ["0"]);
    assert_eq!(
        rows(&format!("{own} AND table_schema = {}", source.pick("DATABASE()", "'public'"))),
        "0"
    );
    next.call("schema --apply").expect(0);
    next.run();
    next.assert_equal("the cutback");
}

#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn swaps_cascades_triggers_and_counters_with_mysql() {
    round_trip(Engine::MySql, Dialect::GoogleSql, "BIGINT AUTO_INCREMENT", "");
}

#[test]
#[ignore = "needs MariaDB and the Spanner emulator"]
fn swaps_cascades_triggers_and_counters_with_mariadb() {
    round_trip(
        Engine::MariaDb,
        Dialect::GoogleSql,
        "BIGINT DEFAULT NEXTVAL(ids)",
        "CREATE SEQUENCE ids;",
    );
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn swaps_cascades_triggers_and_counters_with_postgresql() {
    round_trip(Engine::Postgres, Dialect::PostgreSql, "BIGINT GENERATED ALWAYS AS IDENTITY", "");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_job_that_starts_over_has_a_new_way_back() {
    let source = Source::new(
        Engine::Postgres,
        "CREATE TABLE t (id bigint PRIMARY KEY); CREATE TABLE kept (t bigint REFERENCES t);
         INSERT INTO t VALUES (0); INSERT INTO kept VALUES (0), (NULL)",
    );
    let job = cut_over(&source, Dialect::GoogleSql, "[mapping]\ndrop_tables = ['kept']");
    says(job.call("reset --yes").expect(2), "the job flows back");
    job.target.execute("INSERT INTO t (id) VALUES (1)");
    job.target.execute("DELETE FROM t WHERE id = 0");
    says(cutback(&job).expect(3), "foreign key kept_t_fkey: rows break it");
    source.sql("DELETE FROM kept WHERE t = 0");
    cutback(&job).expect(0);
    job.call("cleanup --yes").expect(0);

    job.call("reset --yes").expect(0);
    job.run();
    job.cutover().expect(0);
    job.target.execute("INSERT INTO t (id) VALUES (2)");
    cutback(&job).expect(0);
    assert_eq!(source.sql("SELECT id FROM t ORDER BY id"), ["1", "2"]);
}

#[test]
#[cfg(feature = "server")]
#[ignore = "needs PostgreSQL, the Spanner emulator, Chromium and ChromeDriver"]
fn a_server_goes_on_with_the_way_back() {
    let table = "CREATE TABLE notes (id bigint PRIMARY KEY, stars smallint)";
    let source = Source::new(Engine::Postgres, table);
    let job = Job::copied(&source, Dialect::GoogleSql, &super::section(&source));
    let file = std::fs::read_to_string(job.project.path("pipeline.toml")).unwrap();
    let file = file.replace(&source.url(), "${OLD}");
    let mut command = job.project.command(&["serve", "--state", "registry", "--allow-env", "OLD"]);
    command.env("OLD", source.url());
    let (server, name) = (crate::control::Server::listening(command), job.target.name());
    let (status, reply) = server.call("POST", "", Some(&file));
    assert_eq!(status, 201, "{reply}");
    wait_for("its run", || job.call("status --json").json()["running"] == true);
    job.cutover().expect(0);

    job.target.execute("INSERT INTO notes (id, stars) VALUES (1, 5), (2, 99999)");
    assert_eq!(server.wait_until(name, "/ledger/severe", 1)["stage"], "flowing_back");
    assert_eq!(source.sql("SELECT * FROM notes"), ["1|5"]);
    let letters = server.call("GET", &format!("/{name}/letters"), None).1;
    assert_eq!(letters["letters"].as_array().map(Vec::len), Some(1), "{letters}");
    assert_eq!(server.call("POST", &format!("/{name}/pause"), None).0, 200);
    let (status, reply) = server.call("PUT", &format!("/{name}"), Some(&file));
    assert_eq!(status, 200, "{reply}");
    let page = server.page(&job.project);
    page.wait_for_text("#consistency", "The old database is not consistent");
    page.click("#turn", "Resume");

    job.target.execute("DELETE FROM notes WHERE id = 2");
    server.wait_until(name, "/ledger/read", 3);
    job.project.run(&["dlq", "discard", "pipeline.toml"]).expect(0);
    cutback(&job).expect(0);
    server.wait_until(name, "/stage", "cut_back");
    page.wait_for_text("#verification", "The target equals the source");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn each_row_returns_to_its_shard() {
    let table = "CREATE TABLE notes (id bigint PRIMARY KEY, body text); INSERT INTO notes VALUES (1, 'old');
        CREATE TABLE audit (what text)";
    let shards = ["east", "west"].map(|name| (name, Source::new(Engine::Postgres, table)));
    let job = Job::bare(&shards[0].1, Dialect::GoogleSql, "[mapping]\nshard_column = 'shard'");
    let list = |section: &str| {
        let entry = |(name, source): &(&str, Source)| {
            format!("{{ name = '{name}', url = '{}' }}", writer(source))
        };
        format!("{section}shards = [{}]\n", shards.each_ref().map(entry).join(", "))
    };
    job.edit(&format!("url = '{}'", shards[0].1.url()), &(list("") + &list("[rollback]\n")));
    job.call("schema --apply").expect(0);
    job.run();
    job.cutover().expect(0);
    job.target.execute("UPDATE notes SET body = shard WHERE TRUE");
    job.target.execute("INSERT INTO notes (shard, id) VALUES ('west', 2), ('north', 1)");
    job.target.execute("INSERT INTO audit (shard, what) VALUES ('north', 'lost')");
    assert_eq!(job.call("reverse --json").expect(3).json()["severe"], 2);
    let rows = shards.each_ref().map(|(_, source)| source.sql("SELECT * FROM notes ORDER BY id"));
    assert_eq!(rows, [&["1|east"][..], &["1|west", "2|NULL"]]);
    job.target.execute("DELETE FROM notes WHERE shard = 'north'");
    job.target.execute("DELETE FROM audit WHERE TRUE");
    job.call("reverse").expect(3);
    job.project.run(&["dlq", "discard", "pipeline.toml"]).expect(0);
    cutback(&job).expect(0);
}
