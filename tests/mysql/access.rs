//! TLS and logins.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use spanferry::internal::db::driver::{Settings, TlsMode};
use spanferry::internal::db::mysql;

use super::migration::Migration;
use super::server::{Flavor, MARIADB, MYSQL, Server};
use crate::support::{Project, block_on, certificates, program, wait_for};

const TABLE: &str = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1)";

/// Reads the catalog with this body of a `[source]` section.
fn connect(section: &str, base: &Path) -> Result<(), String> {
    let settings: Settings = toml::from_str(section).unwrap();
    let read = async { mysql::driver(&settings, base)?.catalog().await };
    block_on(read).map(drop).map_err(|fault| fault.to_string())
}

#[test]
fn only_this_machine_or_a_stated_mode_goes_without_a_verified_certificate() {
    let mode = |host, in_url, section: Option<&str>| {
        let section = section.map(|keys| toml::from_str(keys).unwrap());
        TlsMode::choose(host, in_url, section.as_ref(), true).unwrap()
    };
    for host in ["127.0.0.1", "127.8.8.8", "[::1]", "::ffff:127.0.0.1", "LocalHost", "/run/db"] {
        assert_eq!(mode(host, None, None), TlsMode::Prefer, "{host}");
    }
    for host in ["192.0.2.1", "db.example", "localhost.example", "127.0.0.1.example", "0.0.0.0"] {
        assert_eq!(mode(host, None, None), TlsMode::VerifyFull, "{host}");
    }
    let (host, off) = ("db.example", Some(TlsMode::Disable));
    assert_eq!(mode(host, off, None), TlsMode::Disable);
    assert_eq!(mode(host, off, Some("")), TlsMode::VerifyFull);
    assert_eq!(mode(host, None, Some("mode = 'require'")), TlsMode::Require);
    assert_eq!(mode(host, None, Some("skip_host_check = true")), TlsMode::VerifyCa);
    assert!(TlsMode::choose(host, Some(TlsMode::VerifyCa), None, false).is_err());
}

#[test]
#[ignore = "needs MariaDB"]
fn tls_is_taken_when_offered_and_a_certificate_without_a_host_can_be_verified() {
    let project = Project::new();
    let authority = "-addext basicConstraints=critical,CA:TRUE";
    let leaf = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    for (name, more) in [("ca", authority), ("other", authority), ("server", leaf)] {
        let words = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 \
             -config /dev/null -subj /CN=project:{name} -keyout {name}.key -out {name}.pem {more}"
        );
        let mut openssl = Command::new(program("openssl"));
        openssl.args(words.split_whitespace()).current_dir(project.folder());
        assert!(openssl.output().unwrap().status.success());
    }
    let at = project.folder().display();
    let flags = [format!("--ssl-cert={at}/server.pem"), format!("--ssl-key={at}/server.key")];
    let server = Server::start(Flavor::MariaDb, &flags.each_ref().map(String::as_str));
    server.sql("ALTER USER ferry@'127.0.0.1' REQUIRE SSL");
    let source = server.database(TABLE);
    let url = format!("url = '{}'", source.url());
    let with = |tls: &str| connect(&format!("{url}\n[tls]\n{tls}"), project.folder());
    with("ca = 'ca.pem'\nskip_host_check = true").unwrap();
    with("mode = 'require'").unwrap();
    for (tls, told) in [
        ("", "give the server's authority as `ca`"),
        ("ca = 'ca.pem'", "`skip_host_check = true`"),
        ("ca = 'other.pem'\nskip_host_check = true", "UnknownIssuer"),
        ("mode = 'disable'", "must connect by TLS (`REQUIRE SSL`)"),
    ] {
        let error = with(tls).unwrap_err();
        assert!(error.contains(told) && !error.contains("password in"), "{tls}: {error}");
    }
    let wrong = format!("{}\ntls.mode = 'disable'", url.replace("word", ""));
    let error = connect(&wrong, project.folder()).unwrap_err();
    assert!(error.contains("Check the user and password") && !error.contains("SSL"), "{error}");

    project.write("schema.sql", "CREATE TABLE t (id INT64) PRIMARY KEY (id)");
    let target = "target = { kind = 'embedded', path = 't.db', schema = 'schema.sql' }";
    project.write("job.toml", format!("name = 'a'\n{target}\n[source]\nkind = 'mysql'\n{url}"));
    let _run = project.start(&["run", "job.toml", "--follow"]);
    let dumps = "SELECT id FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";
    wait_for("the log to be read by a user that needs TLS", || !server.sql(dumps).is_empty());
}

#[test]
#[ignore = "needs MariaDB"]
fn a_server_without_tls_is_refused_unless_clear_text_is_accepted() {
    let url = format!("url = '{}'", MARIADB.database(TABLE).url());
    connect(&url, Path::new("")).unwrap();
    let error = connect(&format!("{url}\n[tls]"), Path::new("")).unwrap_err();
    assert!(error.contains("`mode = \"disable\"`"), "{error}");
}

#[test]
#[ignore = "needs MariaDB"]
fn a_user_logs_in_by_ed25519() {
    let url = MARIADB.database(TABLE).url().replace("ferry", "edwards");
    MARIADB.sql(
        "SET sql_log_bin = 0; INSTALL SONAME 'auth_ed25519';
         CREATE USER edwards@'127.0.0.1' IDENTIFIED VIA ed25519 USING PASSWORD('pass word');
         GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO edwards@'127.0.0.1'",
    );
    connect(&format!("url = '{url}'"), Path::new("")).unwrap();
    let wrong = connect(&format!("url = '{}'", url.replace("word", "")), Path::new(""));
    assert!(wrong.unwrap_err().contains("Access denied"));
}

#[test]
#[ignore = "needs MySQL"]
fn a_password_is_sent_whole_by_tls_a_socket_or_rsa() {
    let url = MYSQL.database(TABLE).url();
    let socket = format!("?socket={}'", MYSQL.folder().join("socket").display());
    let plugins = ["sha256_password", "caching_sha2_password"];
    for plugin in &plugins[..if MYSQL.is_5_7() { 1 } else { 2 }] {
        for (at, route) in
            ["'\ntls.mode = 'require'", "'\ntls.mode = 'disable'", &socket].iter().enumerate()
        {
            // The server has not cached a new user's password.
            let user = format!("{plugin}{at}");
            let host = if *route == socket { "localhost" } else { "127.0.0.1" };
            MYSQL.sql(&format!(
                "SET sql_log_bin = 0;
                 CREATE USER {user}@'{host}' IDENTIFIED WITH {plugin} BY 'pass word, longer than a nonce';
                 GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {user}@'{host}'"
            ));
            let wrong = format!("url = '{}{route}", url.replace("ferry", &user));
            let error = connect(&wrong, Path::new("")).unwrap_err();
            assert!(error.contains("Check the user and password"), "{wrong}: {error}");
            let right = wrong.replace("word@", "word,%20longer%20than%20a%20nonce@");
            for _ in 0..2 {
                connect(&right, Path::new("")).unwrap();
            }
        }
    }
}

#[test]
#[ignore = "needs MySQL"]
fn certificates_of_version_1_are_verified_and_shown() {
    let keys = Project::new();
    let made = Command::new("sh")
        .args(["-c", certificates::VERSION_1])
        .current_dir(keys.folder())
        .output();
    assert!(made.as_ref().unwrap().status.success(), "{made:?}");
    let at = keys.folder().display();
    let flags = [("ca", "ca.crt"), ("cert", "server.crt"), ("key", "server.key")];
    let flags = flags.map(|(flag, file)| format!("--ssl-{flag}={at}/{file}"));
    let server = Server::start(Flavor::MySql, &flags.each_ref().map(String::as_str));
    server.sql("ALTER USER ferry@'127.0.0.1' REQUIRE SSL");
    let job = Migration::new(&server, TABLE);
    let url = format!("url = '{}'", job.source.url());
    let with = |tls: &str| connect(&format!("{url}\n[tls]\n{tls}"), keys.folder());
    with("mode = 'require'").unwrap();
    with("ca = 'ca.crt'\nskip_host_check = true").unwrap();
    for (tls, told) in [
        ("server_name = 'server.test'", "UnknownIssuer"),
        ("ca = 'other.crt'\nskip_host_check = true", "BadSignature"),
        ("ca = 'ca.crt'", "set `server_name`"),
        ("mode = 'disable'", "must connect by TLS"),
    ] {
        let error = with(tls).unwrap_err();
        assert!(error.contains(told), "{tls}: {error}");
    }

    server.sql("ALTER USER ferry@'127.0.0.1' REQUIRE X509; SET GLOBAL tls_version = 'TLSv1.2'; ALTER INSTANCE RELOAD TLS");
    assert!(with("mode = 'require'").unwrap_err().contains("`REQUIRE X509`"));
    job.configure(&format!(
        "[source.tls]\nca = '{at}/ca.crt'\nserver_name = 'server.test'\n\
         cert = '{at}/client.crt'\nkey = '{at}/client.key'"
    ));
    job.converge("");
    let running = job.follow();
    job.source.sql("INSERT INTO t VALUES (2)");
    job.wait_until_equal(&running);
    server.shut_down();
    server.launch();
    job.source.sql("INSERT INTO t VALUES (3)");
    job.wait_until_equal(&running);
}

#[test]
#[ignore = "needs MySQL"]
fn a_password_from_the_environment_may_hold_any_sign() {
    let mut job = Migration::new(&MYSQL, TABLE);
    MYSQL.sql(
        "SET sql_log_bin = 0; CREATE USER signs@'127.0.0.1' IDENTIFIED BY '100%41 %@/?#';
         GRANT SELECT, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO signs@'127.0.0.1'",
    );
    job.project = job.project.env("SECRET", "100%41 %@/?#");
    let url = job.source.url().replace("ferry:pass%20word", "signs:${SECRET}");
    job.write_source(&format!("url = '{url}'"));
    job.converge("");
}

/// A server that asks each caller to change to this plugin, and then sends a PARSEC salt.
fn asking_for(plugin: &'static str) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let greeting = [
        &b"\x0a8.0.0\0\x01\0\0\0aaaaaaaa\0\xff\xf7\x2d\x02\0\x0f\0\x15"[..],
        &[0; 10],
        b"aaaaaaaaaaaa\0mysql_native_password\0",
    ];
    let switch = [b"\xfe", plugin.as_bytes(), b"\0", &[7; 32]].concat();
    let packets = [greeting.concat(), switch, [&b"\x01P\0"[..], &[7; 18]].concat()];
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            for (packet, number) in packets.iter().zip([0, 2, 4]) {
                _ = socket.write_all(&[&[packet.len() as u8, 0, 0, number], &packet[..]].concat());
                _ = socket.read(&mut [0; 4_096]);
            }
        }
    });
    port
}

#[test]
fn no_authentication_plugin_causes_a_panic() {
    let project = Project::new();
    for (plugin, told) in [
        ("parsec", "Give the user a password"),
        ("dialog", "dialog"),
        ("sha256_password", "sha256_password"),
        ("mysql_clear_password", "mysql_clear_password"),
        ("mysql_old_password", "mysql_old_password"),
    ] {
        let url = format!("mysql://me@127.0.0.1:{}/shop", asking_for(plugin));
        let target = "target = { kind = 'embedded', path = 't.db', schema = 'schema.sql' }";
        let source = format!("source = {{ kind = 'mysql', url = '{url}' }}");
        project.write("job.toml", format!("name = 'a'\n{target}\n{source}"));
        let said = project.run(&["schema", "job.toml"]).expect(1).stderr;
        assert!(said.contains(told) && !said.contains("panicked"), "{said}");
    }
}
