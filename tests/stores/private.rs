//! What a job writes is its user's alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use spanferry::internal::format::ticdc::layout;
use spanferry::internal::sink::storage::Archive;

use crate::support::{Project, free_port, wait_for};

const PIPELINE: &str = "name = 'shop'\nsource = { kind = 'datastream', path = 'input' }\n\
    target = { kind = 'embedded', path = 'out/db/shop.db', schema = 'schema.sql' }\n\
    dead_letters.path = 'out/dlq'\nstate.path = 'out/state'";

fn tree(path: &Path) -> Vec<PathBuf> {
    let within = fs::read_dir(path).into_iter().flatten().flat_map(|it| tree(&it.unwrap().path()));
    within.chain([path.to_owned()]).collect()
}

/// The names of what the group or others have any access to.
fn open_to_others(folder: &Path) -> Vec<String> {
    let is_open =
        |path: &PathBuf| path.metadata().is_ok_and(|it| it.permissions().mode() & 0o77 != 0);
    let open = tree(folder).into_iter().filter(is_open);
    let mut names: Vec<_> =
        open.map(|path| path.file_name().unwrap().display().to_string()).collect();
    names.sort();
    names
}

fn open_up(folder: &Path) {
    for path in tree(folder) {
        fs::set_permissions(path, Permissions::from_mode(0o755)).unwrap();
    }
}

#[test]
fn a_job_writes_private_files_under_any_umask_and_closes_its_older_ones() {
    let project = Project::new();
    project.write("shop.toml", PIPELINE);
    project.write("schema.sql", "CREATE TABLE notes (id INT64) PRIMARY KEY (id)");
    project.write("input/bad.jsonl", "a private line\n");
    let mut command = Command::new("sh");
    command.args(["-c", r#"umask 0; exec "$0" run shop.toml --follow"#]);
    command.arg(env!("CARGO_BIN_EXE_spanferry")).current_dir(project.folder());
    let run = crate::support::Process::start(&command);
    wait_for("the letter", || project.path("out/dlq/severe").exists());
    assert!(project.path("out/db/shop.db-wal").exists());
    run.signal("TERM");
    run.wait();
    assert_eq!(open_to_others(&project.path("out")), [""; 0]);

    project.write("out/dlq/mine.txt", "");
    open_up(&project.path("out"));
    project.run(&["run", "shop.toml"]).expect(3);
    assert_eq!(open_to_others(&project.path("out")), ["db", "dlq", "mine.txt", "out", "state"]);
}

#[test]
fn explain_asks_no_source_and_changes_no_mode() {
    let project = Project::new();
    let url = format!("mysql://user@127.0.0.1:{}/shop", free_port());
    let storage = format!(
        "name = 'shop'\nsource = {{ kind = 'mysql', url = '{url}' }}\n\
         target = {{ kind = 'storage', path = 'out/feed', protocol = 'csv' }}\n\
         dead_letters.path = 'out/dlq'\nstate.path = 'out/state'"
    );
    project.write("out/feed/metadata", layout::metadata(1));
    project.write("out/dlq/severe/old.jsonl", "");
    open_up(&project.path("out"));
    let before = open_to_others(&project.path("out"));
    for text in [PIPELINE, storage.as_str()] {
        project.write("shop.toml", text);
        project.run(&["explain", "shop.toml"]).expect(0);
        assert_eq!(open_to_others(&project.path("out")), before);
    }
}

#[tokio::test]
async fn an_older_archive_is_closed_but_for_what_is_not_ours() {
    let project = Project::new();
    project.write("out/metadata", layout::metadata(1));
    for name in ["shop/t/meta/schema_1_0000000001.json", "shop/t/1/CDC000001.csv", "mine.txt"] {
        project.write(&format!("out/{name}"), "");
    }
    open_up(&project.path("out"));
    let open = async |more: &str| {
        let settings = toml::from_str(&format!("path = 'out'\nprotocol = 'csv'\n{more}")).unwrap();
        Archive::open(&settings, project.folder()).await
    };
    open("").await.unwrap().set_checkpoint(2).await.unwrap();
    assert_eq!(open_to_others(&project.path("out")), ["mine.txt", "out"]);
    let changed = open("csv.null = ''").await.err().unwrap().to_string();
    assert!(changed.starts_with("[target.csv] differs"), "{changed}");
}
