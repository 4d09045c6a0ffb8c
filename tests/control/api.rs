//! The real binary, serving real jobs.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::Value as Json;

use super::{SCHEMA, Server, deliver, pipeline, project};
use crate::stores::rig::GCS;
use crate::support::{Project, wait_for};

/// Whether the job's process, as this reply names it, is still running.
fn is_alive(job: &Json) -> bool {
    let state =
        Command::new("ps").args(["-o", "state=", "-p", &job["process"].to_string()]).output();
    state.unwrap().stdout.trim_ascii().first().is_some_and(|&state| state != b'Z')
}

#[test]
fn a_job_is_managed_from_the_command_line() {
    let project = project();
    let server = Server::serve(&project, &[]);
    let job =
        |words: &[&str]| project.run(&[&["job", "--server", &server.address], words].concat());
    deliver(&project, "shop", 1, "first");
    project.write("first.toml", pipeline("shop"));
    let dropping = pipeline("shop") + "[mapping]\ndrop_tables = ['notes']\n";
    project.write("second.toml", &dropping);

    job(&["create", "first.toml"]).expect(0);
    server.wait_until("shop", "/ledger/applied", 1);
    assert!(job(&["create", "first.toml"]).expect(2).stderr.contains("job shop exists"));
    assert!(job(&["update", "shop", "second.toml"]).expect(2).stderr.contains("pause it first"));
    let listed = job(&["list"]).expect(0).stdout;
    let row: Vec<&str> = listed.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row, ["shop", "running", "following", "1", "1", "0", "0", "0", "0"]);

    assert_eq!(job(&["pause", "shop", "--json"]).expect(0).json()["state"], "paused");
    job(&["update", "shop", "second.toml"]).expect(0);
    assert!(job(&["show", "shop"]).expect(0).stdout.ends_with(&dropping));
    deliver(&project, "shop", 2, "second");
    job(&["resume", "shop"]).expect(0);
    let running = server.wait_until("shop", "/ledger/skipped", 1);
    let metrics = server.send("GET", "/metrics", &[], String::new()).1;
    for line in [
        r#"spanferry_outcomes{pipeline="shop",table="notes",outcome="applied"} 1"#,
        r#"spanferry_letters{pipeline="shop",table="notes",tag="skipped",reason="dropped_table"} 1"#,
        r#"spanferry_job_state{pipeline="shop",state="running"} 1"#,
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} is not in\n{metrics}");
    }
    job(&["remove", "shop"]).expect(0);
    wait_for("the process to end", || !is_alive(&running));
    assert!(job(&["show", "shop"]).expect(2).stderr.contains("no job named"));
}

#[test]
fn a_refused_pipeline_changes_nothing_and_shows_no_variable() {
    let project = project().env("OPEN", "open@sesame").env("CLOSED", "schema.sql");
    let project = project.env("WORD", "sesame");
    let server = Server::serve(&project, &["--allow-env", "OPEN,WORD"]);
    server.create(&project, "shop");
    server.wait_until("shop", "/ledger/applied", 1);
    server.call("POST", "/shop/pause", None);
    let good = pipeline("shop");
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let place = format!("{}/d", listener.local_addr().unwrap());
    let live = |keys: &str| {
        let keys = keys.replace("PLACE", &place);
        good.replace("'datastream'\npath = 'shop'", &format!("'mysql'\n{keys}"))
    };
    for (wrong, told) in [
        ("name = ".to_owned(), "line 1"),
        (good.replace("embedded", "whitehole"), "no such kind"),
        (good.replace("shop.db", "other.db"), "other.db"),
        (good.replace("schema.sql", "${OPEN}.sql"), "${OPEN}.sql"),
        (good.replace("schema.sql", "${CLOSED}"), "--allow-env"),
        (good.replace("name = 'shop'", "name = '${WORD}'"), "Write the name itself"),
        (good.clone() + "[cutover]\nfreeze = ['true']", "cannot run commands"),
        (good.clone() + "[state]\npath = 'elsewhere'", "lose its checkpoint"),
        (live("url = 'mysql://me:pw@PLACE'"), "password would be stored"),
        (live("url = 'mysql://me:${OPEN}pw@PLACE'"), "password would be stored"),
        (live("url = 'mysql://me@PLACE?password=pw'"), "password would be stored"),
        (live("shards = [{ name = 'a', url = 'mysql://me:pw@PLACE' }]"), "source.shards.url"),
        (live("url = 'mysql://me@PLACE'\nthrottle_query = 'SELECT 0'"), "cannot run commands"),
        // The value is escaped as a password in the first, and cut at its `@` in the second.
        (good.replace("path = 'shop'", "path = 'none://:${OPEN}@'"), "none://:${OPEN}@"),
        (live("url = 'none://${OPEN}'"), "the URL of ${OPEN} is not"),
        (good.clone() + "[mapping.tables.notes]\nfilter = '${OPEN}'", "Write the value itself"),
        (good.replace("schema.sql", "/proc/self/comm"), "--allow-path"),
        (pipeline("other"), "keep the name"),
    ] {
        let (status, reply) = server.call("PUT", "/shop", Some(&wrong));
        let reply = reply.to_string();
        assert!(
            status == 422 && reply.contains(told) && !reply.contains("sesame"),
            "{status} {reply}"
        );
    }
    let sharing = pipeline("other") + "[state]\npath = 'shop-state'";
    assert_eq!(server.call("POST", "", Some(&sharing)).0, 422);
    assert_eq!(server.call("PUT", "/shop", Some(&"#".repeat(300_000))).0, 413);
    let stored = std::fs::read_to_string(project.path("registry/registry.json")).unwrap();
    assert_eq!(serde_json::from_str::<Json>(&stored).unwrap()["jobs"]["shop"]["pipeline"], good);
    assert_eq!(server.call("GET", "/shop", None).1["pipeline"], good);
}

#[test]
fn every_documented_call_needs_the_token() {
    let project = project();
    let server = Server::serve(&project, &[]);
    let document = server.send("GET", "/openapi.json", &[], String::new()).1;
    let document: Json = serde_json::from_str(&document).unwrap();
    for (path, methods) in document["paths"].as_object().unwrap() {
        let path = path.replace("{name}", "none");
        for method in methods.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            for headers in [&[][..], &[("authorization", "Bearer wrong")]] {
                assert_eq!(
                    server.send(&method, &format!("/api/v1{path}"), headers, String::new()).0,
                    401
                );
            }
            let (status, _) = server.call(&method, &path["/jobs".len()..], Some(""));
            assert!([200, 404, 422].contains(&status), "{method} {path}: {status}");
        }
    }
}

#[test]
fn without_a_token_a_server_makes_one_that_only_its_user_has() {
    let home = Project::new();
    let project = Project::new().env("XDG_STATE_HOME", home.folder().to_str().unwrap());
    let open = project.run(&["serve", "--state", "registry", "--listen", "0.0.0.0:0"]).expect(2);
    assert!(open.stderr.contains("set SPANFERRY_API_TOKEN"), "{open:?}");

    project.write("schema.sql", SCHEMA);
    project.write("shop.toml", pipeline("shop"));
    deliver(&project, "shop", 1, "first");
    for command in [["run", "shop.toml", "--follow"], ["serve", "--state", "registry"]] {
        let server = Server::start(&project, &command);
        assert_eq!(server.send("GET", "/healthz", &[], String::new()).0, 200);
        for headers in [&[][..], &[("authorization", "Bearer ")]] {
            assert_eq!(server.send("GET", "/api/v1/jobs", headers, String::new()).0, 401);
        }
        let file = home.path(&format!("spanferry/tokens/{}", server.address));
        let token = std::fs::read_to_string(&file).unwrap();
        assert_eq!((file.metadata().unwrap().mode() & 0o777, token.len()), (0o600, 64));
        assert!(!server.process.output().contains(&token));

        let by_name = server.address.replace("127.0.0.1", "localhost");
        let job = |verb| project.run(&["job", verb, "--server", &by_name]).expect(0).stdout;
        assert_eq!(job("list").contains("shop"), command[0] == "run");
        assert_eq!(job("page").trim(), format!("http://{}/#token={token}", server.address));
    }
}

#[test]
fn a_single_run_only_shows_its_job() {
    let project = project();
    project.write("shop.toml", pipeline("shop"));
    deliver(&project, "shop", 1, "first");
    let run = Server::start(&project, &["run", "shop.toml", "--follow"]);
    assert_eq!(run.wait_until("shop", "/ledger/applied", 1)["pipeline"], Json::Null);
    assert_eq!(
        run.send("GET", "/healthz", &[], String::new()),
        (200, r#"{"role":"job"}"#.to_owned())
    );
    assert_eq!(run.call("POST", "/shop/pause", None).0, 403);
}

#[test]
fn a_crashed_job_starts_again_and_a_broken_one_waits_for_a_person() {
    let project = project();
    let server = Server::serve(&project, &[]);
    ["shop", "books"].into_iter().for_each(|name| server.create(&project, name));
    let [shop, books] = ["shop", "books"].map(|name| server.wait_until(name, "/ledger/applied", 1));
    let crash = |job: &Json| {
        Command::new("kill").args(["-KILL", &job["process"].to_string()]).status().unwrap()
    };

    crash(&shop);
    deliver(&project, "shop", 2, "second");
    let shop = server.wait_until("shop", "/ledger/applied", 2);
    assert_eq!((&shop["restarts"], &shop["state"]), (&1.into(), &"running".into()));
    assert_eq!(server.call("GET", "/books", None).1["process"], books["process"]);

    project.write("schema.sql", "CREATE NONSENSE");
    crash(&shop);
    let failed = server.wait_until("shop", "/state", "failed");
    assert!(failed["error"].as_str().unwrap().contains("schema.sql, line 1"), "{failed}");
    project.write("schema.sql", SCHEMA);
    deliver(&project, "shop", 3, "third");
    server.call("POST", "/shop/resume", None);
    assert_eq!(server.wait_until("shop", "/ledger/applied", 3)["error"], Json::Null);
}

#[test]
#[cfg(feature = "postgres")]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_job_that_is_cut_over_is_finished_and_stays_so() {
    let it = crate::postgres::Migration::new(
        "CREATE TABLE notes (id int PRIMARY KEY); INSERT INTO notes VALUES (1)",
    );
    let server = Server::listening(it.project.command(&["serve", "--state", "registry"]));
    let text = std::fs::read_to_string(it.project.path("pipeline.toml")).unwrap();
    let (status, reply) = server.call("POST", "", Some(&text));
    assert_eq!(status, 201, "{reply}");
    server.wait_until("shop", "/ledger/applied", 1);
    server.wait_until("shop", "/progress/copying", Json::Array(Vec::new()));
    it.call("verify").expect(0);
    it.call("cutover").expect(0);
    assert_eq!(server.wait_until("shop", "/state", "finished")["error"], Json::Null);

    it.source.execute("INSERT INTO notes VALUES (2)");
    assert_eq!(server.call("POST", "/shop/resume", None).0, 200);
    assert_eq!(server.wait_until("shop", "/state", "finished")["error"], Json::Null);
    assert_eq!(it.target.rows("SELECT id FROM notes"), ["1"]);
}

#[test]
fn a_standby_takes_over_from_a_server_that_dies_or_resigns() {
    take_over(project(), "registry");
}

#[test]
#[ignore = "needs the GCS emulator"]
fn a_standby_takes_over_a_registry_in_a_bucket() {
    take_over(project().env("STORAGE_EMULATOR_HOST", &GCS.url), "gs://test/takeover");
}

fn take_over(project: Project, state: &str) {
    let serve =
        |seconds| Server::start(&project, &["serve", "--state", state, "--lease-seconds", seconds]);
    let first = serve("5");
    first.create(&project, "shop");
    let before = first.wait_until("shop", "/ledger/applied", 1);
    let second = serve("600");
    let (status, refusal) = second.call("POST", "/shop/pause", None);
    assert!(status == 503 && refusal.to_string().contains(&first.address), "{refusal}");
    let shown = second.call("GET", "/shop", None).1;
    assert_eq!((&shown["pipeline"], &shown["process"]), (&before["pipeline"], &Json::Null));

    first.process.signal("KILL");
    wait_for("the job to die with its server", || !is_alive(&before));
    deliver(&project, "shop", 2, "second");
    second.wait_until("shop", "/ledger/applied", 2);

    let third = serve("10");
    second.process.signal("TERM");
    assert!(second.process.wait().success());
    deliver(&project, "shop", 3, "third");
    assert_eq!(third.wait_until("shop", "/ledger/applied", 3)["ledger"]["read"], 3);
}
