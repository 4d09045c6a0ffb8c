//! A submitted job's paths stay where the server allows.

use std::os::unix::fs::symlink;

use super::{SCHEMA, Server, deliver, pipeline, project};
use crate::support::Project;

#[test]
fn no_path_of_a_submitted_job_leaves_the_folder_or_reaches_the_servers_own() {
    let (project, outside) = (project(), Project::new());
    let home = project.path("home").display().to_string();
    let project = project.env("XDG_STATE_HOME", &home);
    outside.write("schema.sql", SCHEMA);
    symlink(outside.folder(), project.path("link")).unwrap();
    symlink(outside.path("missing"), project.path("dangling")).unwrap();
    let server = Server::serve(&project, &["--allow-path", "gs://bucket/ours"]);
    let (good, out) = (pipeline("shop"), outside.folder().display().to_string());
    let input = |path: &str| good.replace("path = 'shop'", &format!("path = '{path}'"));
    let live = |kind: &str, keys: &str| {
        good.replace("'datastream'\npath = 'shop'", &format!("'{kind}'\n{keys}"))
    };
    let url = "url = 'postgres://me@127.0.0.1:1/d";
    for (wrong, key) in [
        (input(&out), "source.path"),
        (input(&format!("file://{out}")), "source.path"),
        (input("../other"), "source.path"),
        (input("link"), "source.path"),
        (input("link/../beside"), "source.path"),
        (input("registry"), "source.path"),
        (input("home"), "source.path"),
        (input("gs://bucket/ours-not"), "source.path"),
        (input("gs://bucket/ours/../theirs"), "source.path"),
        (
            good.replace("path = 'shop'", "subscription = 'projects/p/subscriptions/s'"),
            "source.path",
        ),
        (good.replace("shop.db", "dangling"), "target.path"),
        (good.replace("schema.sql", "link/schema.sql"), "target.schema"),
        (good.replace("schema.sql", "registry/registry.json"), "target.schema"),
        (good.clone() + "[state]\npath = '.'", "state.path"),
        (good.clone() + "[dead_letters]\npath = 'new/../link/dlq'", "dead_letters.path"),
        (good.clone() + "[mapping]\nsession_file = 'link/schema.sql'", "mapping.session_file"),
        (live("postgres", &format!("{url}'\ntls.ca = 'link/ca.pem'")), "source.tls.ca"),
        (live("postgres", &format!("{url}?sslrootcert=%2E%2E/ca.pem'")), "source.url"),
        (live("postgres", &format!("{url}'\ncopy_{url}?host={out}'")), "source.copy_url"),
        (live("mysql", "url = 'mysql://me@127.0.0.1:1/d?socket=link/socket'"), "source.url"),
    ] {
        let (status, reply) = server.call("POST", "", Some(&wrong));
        assert_eq!((status, reply["findings"][0]["place"].as_str()), (422, Some(key)), "{wrong}");
        let cause = reply["findings"][0]["cause"].as_str().unwrap();
        assert!(
            ["leads", "reaches", "notification"].iter().any(|it| cause.contains(it)),
            "{cause}"
        );
    }
    assert_eq!(outside.folder().read_dir().unwrap().count(), 1);
}

#[test]
fn a_link_that_appears_in_a_running_jobs_input_is_not_followed() {
    let (project, outside) = (project(), Project::new());
    let server = Server::serve(&project, &[]);
    server.create(&project, "shop");
    server.wait_until("shop", "/ledger/applied", 1);
    symlink(outside.write("diary.txt", "private\n"), project.path("shop/diary.txt")).unwrap();
    let failed = server.wait_until("shop", "/state", "failed");
    assert!(failed["error"].as_str().unwrap().contains("diary.txt cannot be used"), "{failed}");
    assert_eq!(failed["ledger"]["read"], 1);
}

#[test]
fn a_stored_job_runs_only_while_its_places_are_allowed() {
    let (project, outside) = (project(), Project::new());
    deliver(&outside, "shop", 1, "first");
    let input = outside.path("shop").display().to_string();
    let text = pipeline("shop").replace("path = 'shop'", &format!("path = '{input}'"));
    let jobs = serde_json::json!({"shop": {"pipeline": text, "state": "running"}});
    project.write("registry/registry.json", format!(r#"{{"format": 1, "jobs": {jobs}}}"#));

    let server = Server::serve(&project, &[]);
    let failed = server.wait_until("shop", "/state", "failed");
    assert!(failed["error"].as_str().unwrap().contains("--allow-path"), "{failed}");
    assert_eq!(server.call("GET", "/shop/letters", None).0, 422);
    server.process.signal("TERM");
    server.process.wait();

    let server = Server::serve(&project, &["--allow-path", &input]);
    server.call("POST", "/shop/resume", None);
    server.wait_until("shop", "/ledger/applied", 1);
}
