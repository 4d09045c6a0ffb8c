//! What happens to servers and jobs: bad settings, purged logs, failovers, outages and TLS.

use std::process::Command;

use super::migration::{Migration, assert_says};
use super::server::{Database, Flavor, MYSQL, Server};
use crate::support::{Project, program, wait_for};

on_both_servers!(
    bad_settings_a_purged_log_and_an_outage_lose_nothing,
    a_replica_serves_the_copy_and_then_takes_over,
    a_log_that_leaves_any_database_out_is_refused,
);

const TABLE: &str =
    "CREATE TABLE t (id INT PRIMARY KEY, v INT); INSERT INTO t VALUES (1, 1), (2, 2)";

fn bad_settings_a_purged_log_and_an_outage_lose_nothing(server: &Server) {
    let server = Server::start(server.flavor, &[]);
    let job = Migration::new(&server, TABLE);
    job.command(&["check"]).expect(0);
    server.sql(
        "SET GLOBAL binlog_row_image = MINIMAL, GLOBAL binlog_expire_logs_seconds = 3600;
         REVOKE REPLICATION SLAVE ON *.* FROM ferry@'127.0.0.1'",
    );
    let remedies = [
        "binlog_row_image = FULL",
        "binlog_expire_logs_seconds = 259200",
        "TO 'ferry'@'127.0.0.1'",
    ];
    assert_says(&job.command(&["check"]).expect(2), &remedies);
    assert_says(&job.command(&["run"]).expect(2), &remedies[..1]);
    server.sql(
        "SET GLOBAL binlog_row_image = FULL; GRANT REPLICATION SLAVE ON *.* TO ferry@'127.0.0.1'",
    );

    let running = job.follow();
    job.wait_until_equal(&running);
    wait_for("the retention warning", || {
        job.status()["progress"]["warnings"].to_string().contains("3600 s")
    });
    server.shut_down();
    server.launch();
    job.source.sql("INSERT INTO t VALUES (3, 3)");
    job.wait_until_equal(&running);
    drop(running);

    job.source.sql("DELETE FROM t WHERE id = 1; FLUSH BINARY LOGS; INSERT INTO t VALUES (4, 4)");
    wait_for("the purge", || {
        let logs = server.sql("SHOW BINARY LOGS");
        server.sql(&format!(
            "PURGE BINARY LOGS TO '{}'",
            logs.last().unwrap().split('|').next().unwrap()
        ));
        logs.len() == 1
    });
    assert_says(&job.command(&["run"]).expect(1), &["spanferry recopy"]);
    assert_eq!(job.target.rows("SELECT id FROM t ORDER BY id"), ["1", "2", "3"]);
    job.command(&["recopy", "t"]).expect(0);
    job.converge("UPDATE t SET v = 9");
}

fn a_log_that_leaves_any_database_out_is_refused(server: &Server) {
    let option = if server.flavor == Flavor::MySql { "binlog-ignore-db" } else { "binlog-do-db" };
    let server = Server::start(server.flavor, &[&format!("--{option}=named")]);
    server.sql(&format!("CREATE DATABASE named; USE named; {TABLE}"));
    let (named, other) =
        (Database { server: &server, name: "named".into() }, server.database(TABLE));
    for job in [named, other].map(Migration::bare) {
        job.command(&["schema", "--apply"]).expect(0);
        for command in ["check", "run"] {
            assert_says(
                &job.command(&[command]).expect(2),
                &[option, "out of the log", "TRUNCATE"],
            );
        }
    }
}

#[test]
#[ignore = "needs MySQL"]
fn status_warns_once_a_stopped_job_has_used_up_half_of_the_logs_retention() {
    let server = Server::start(Flavor::MySql, &[]);
    let job = Migration::new(&server, TABLE);
    let is_warned = || job.status()["progress"]["warnings"].to_string().contains("in danger");
    server.sql("SET GLOBAL binlog_expire_logs_seconds = 2");
    job.converge("");
    wait_for("the warning", is_warned);
    assert_says(&job.command(&["status"]), &["kept for 2 s", "binlog_expire_logs_seconds"]);

    // However old its last transaction is, a job that has caught up needs no old log.
    server.sql("SET GLOBAL binlog_expire_logs_seconds = 86400");
    job.converge("SET timestamp = 1000000000; UPDATE t SET v = 3");
    assert_eq!(job.status()["progress"]["retention"][0]["kept_seconds"], 86_400);
    assert!(!is_warned());
}

fn a_replica_serves_the_copy_and_then_takes_over(server: &Server) {
    let (primary, replica) = (Server::start(server.flavor, &[]), Server::start(server.flavor, &[]));
    // The primary's files and offsets run far ahead of the replica's.
    primary.sql("FLUSH BINARY LOGS; FLUSH BINARY LOGS");
    let keyless = "CREATE TABLE bag (n INT); INSERT INTO bag VALUES (1), (1), (1)";
    let mut job = Migration::new(&primary, &format!("{keyless}; {TABLE}"));
    let promoted = Database { server: &replica, name: job.source.name.clone() };
    let caught_up = |expected: &str| {
        let sql = format!("SELECT SUM(v) FROM {}.t", promoted.name);
        wait_for("the replica", || {
            replica.session().try_sql(&sql).is_ok_and(|rows| rows == [expected])
        });
    };
    if server.flavor == Flavor::MariaDb {
        replica.sql("SET sql_log_bin = 0; GRANT SLAVE MONITOR ON *.* TO ferry@'127.0.0.1'");
    }
    replica.replicate(&primary);
    caught_up("3");
    replica.sql("STOP REPLICA");
    job.source.sql("INSERT INTO t VALUES (3, 3)");

    job.configure(&format!("copy_url = \"{}\"\nmax_replica_lag_seconds = 5", promoted.url()));
    let running = job.follow();
    wait_for("the throttle", || {
        job.status()["progress"]["warnings"].to_string().contains("is not replicating")
    });
    assert_eq!(job.target.rows("SELECT id FROM t"), [""; 0]);
    replica.sql("START REPLICA");
    job.source.sql("UPDATE t SET v = 10");
    job.wait_until_equal(&running);
    running.signal("TERM");
    running.wait();
    // A copy that has not ended would start over after the failover.
    job.run();

    job.source.sql("DELETE FROM bag LIMIT 1; UPDATE t SET v = 20 WHERE id = 1");
    caught_up("40");
    primary.shut_down();
    replica.sql("STOP REPLICA");
    job.source = promoted;
    job.configure("");
    // Six rows were copied and seven changed, and none is read twice.
    let changes = "UPDATE t SET v = 30 WHERE id = 2; UPDATE bag SET n = 2 LIMIT 1";
    assert_eq!(job.converge(changes)["read"], 13);
}

#[test]
#[ignore = "needs MySQL"]
fn recopy_and_reset_bring_what_the_log_never_had() {
    let job = Migration::new(&MYSQL, &format!("{TABLE}; CREATE TABLE u (id INT PRIMARY KEY)"));
    job.converge("");
    job.converge("UPDATE t SET v = 5");
    assert_says(&job.command(&["recopy", "missing"]).expect(2), &["no table `missing`"]);

    let running = job.follow();
    wait_for("the job to run", || job.status()["running"] == true);
    job.source.sql("SET sql_log_bin = 0; DELETE FROM t WHERE id = 1; UPDATE t SET v = 6");
    job.command(&["recopy", "t"]).expect(0);
    job.wait_until_equal(&running);
    running.signal("TERM");
    running.wait();

    job.source.sql("SET sql_log_bin = 0; UPDATE t SET id = 7; INSERT INTO u VALUES (1)");
    job.command(&["reset"]).expect(0);
    job.converge("");
}

#[test]
#[ignore = "needs MySQL"]
fn a_job_whose_state_is_lost_outranks_its_old_shadow_rows() {
    let job = Migration::new(&MYSQL, TABLE);
    job.converge("");
    job.converge("UPDATE t SET v = 3; UPDATE t SET v = 4; UPDATE t SET v = 5");
    let began = std::time::Instant::now();
    wait_for("the clock to move on", || began.elapsed().as_secs() >= 1);
    job.configure("[state]\npath = \"other\"");
    job.converge("UPDATE t SET v = 6");
    job.converge("UPDATE t SET v = 7");
}

#[test]
#[ignore = "needs MySQL"]
fn a_bad_url_is_explained_without_its_password() {
    let job = Migration::bare(MYSQL.database(TABLE));
    let port = MYSQL.port;
    for (url, code, words) in [
        (format!("mysql://ferry:pass word?x@127.0.0.1:{port}/db"), 2, "Percent-encode"),
        (format!("mysql://ferry:pass%20word@127.0.0.1:{port}"), 2, "/database"),
        (format!("mysql://ferry:pass%20word2@127.0.0.1:{port}/db"), 1, "user and password"),
        (MYSQL.url("missing"), 1, "Unknown database"),
    ] {
        job.write_source(&format!("url = \"{url}\""));
        assert_says(&job.command(&["run"]).expect(code), &[words]);
    }
}

#[test]
#[ignore = "needs MySQL"]
fn tls_verifies_the_server_and_presents_the_clients_certificate() {
    let keys = Project::new();
    let certify = |name: &str, more: &str| {
        let words = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -config /dev/null \
             -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
        );
        let mut openssl = Command::new(program("openssl"));
        let made =
            openssl.args(words.split_whitespace()).current_dir(keys.folder()).output().unwrap();
        assert!(made.status.success(), "{made:?}");
    };
    for authority in ["ca", "other"] {
        certify(authority, "-addext basicConstraints=critical,CA:TRUE");
    }
    for name in ["server", "client"] {
        certify(name, &format!("-CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:{name}.test"));
    }
    let at = keys.folder().display();
    let flags = [
        format!("--ssl-ca={at}/ca.pem"),
        format!("--ssl-cert={at}/server.pem"),
        format!("--ssl-key={at}/server.key"),
    ];
    let server = Server::start(Flavor::MySql, &flags.each_ref().map(String::as_str));
    let job = Migration::new(&server, TABLE);
    server.sql("ALTER USER ferry@'127.0.0.1' REQUIRE X509");

    let (name, client) = (
        "server_name = \"server.test\"",
        format!("cert = \"{at}/client.pem\"\nkey = \"{at}/client.key\""),
    );
    for (tls, words) in [
        (format!("ca = \"{at}/other.pem\"\n{name}\n{client}"), "UnknownIssuer"),
        (format!("ca = \"{at}/ca.pem\"\n{client}"), "not valid for name"),
        (format!("ca = \"{at}/ca.pem\"\n{name}"), "`REQUIRE X509`"),
    ] {
        job.configure(&format!("[source.tls]\n{tls}"));
        assert_says(&job.command(&["run"]).expect(1), &[words]);
    }
    job.configure(&format!("[source.tls]\nca = \"{at}/ca.pem\"\n{name}\n{client}"));
    job.converge("");
    job.converge("DELETE FROM t WHERE id = 1");
}
