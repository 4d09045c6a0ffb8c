//! `demo` and `init`.

use std::path::Path;

use spanferry::job::PipelineFile;

use super::job::{EMBEDDED, outcomes, pipeline, rows};
use crate::support::Project;

#[test]
fn the_demo_shows_each_outcome_and_its_advice_resolves_them() {
    let project = Project::new();
    for _ in 0..2 {
        assert_eq!(outcomes(&project, &["demo", "my shöp"], 0), [8, 3, 1, 1, 2]);
    }
    let file = "my shöp/pipeline.toml";
    let advice = project.run(&["demo", "my shöp"]).stderr;
    assert!(advice.contains("cp 'my shöp/late/new_customer.jsonl' 'my shöp/input'"), "{advice}");
    std::fs::copy(
        project.path("my shöp/late/new_customer.jsonl"),
        project.path("my shöp/input/new.jsonl"),
    )
    .unwrap();
    assert_eq!(outcomes(&project, &["run", file], 3), [10, 3, 0, 1, 2]);
    let text = std::fs::read_to_string(project.path(file)).unwrap();
    project.write(file, text.replace("# column_rules", "column_rules"));
    assert_eq!(outcomes(&project, &["dlq", "replay", file], 0), [11, 3, 0, 0, 2]);
    assert_eq!(
        rows(&project, "my shöp/shop.db", "orders")[2..],
        [
            "103|3|7.25|2025-03-01T09:11:00Z|Leave it with the fl",
            "104|4|99.99|2025-03-01T09:13:00Z|NULL",
        ]
    );
}

#[test]
fn the_demo_touches_nobody_elses_files() {
    for (name, text) in
        [("pipeline.toml", pipeline(EMBEDDED, "")), ("input/mine.json", "{}".into())]
    {
        let project = Project::new();
        project.write(name, text);
        assert!(project.run(&["demo", "."]).expect(2).stderr.contains("is not the demo's"));
        assert_eq!(std::fs::read_dir(project.folder()).unwrap().count(), 1);
    }
}

#[test]
fn every_file_of_init_is_valid_with_its_examples_too() {
    let project = Project::new();
    for source in ["datastream", "ticdc", "mysql", "postgres"] {
        for target in ["spanner", "embedded", "storage"] {
            let done = project.run(&["init", "-", "--source", source, "--target", target]);
            if matches!((source, target), ("datastream" | "ticdc", "storage")) {
                done.expect(2);
                continue;
            }
            let text = done.expect(0).stdout;
            for text in [text.replace("\n# ", "\n"), text] {
                PipelineFile::parse(&text, Path::new("."), &|_| Some("x".into())).unwrap();
            }
        }
    }
}

#[test]
fn a_storage_target_takes_no_source_of_files() {
    for source in ["kind = 'datastream'", "kind = 'ticdc', protocol = 'csv'"] {
        let text = format!(
            "name = 'a'\nsource = {{ {source}, path = 'input' }}\n\
             target = {{ kind = 'storage', path = 'feed', protocol = 'csv' }}"
        );
        let error = PipelineFile::parse(&text, Path::new("."), &|_| None).err().unwrap();
        assert!(error.to_string().contains("needs a live source"), "{error}");
    }
}

#[test]
fn init_stores_no_password_and_leaves_no_file_that_is_wrong() {
    let (project, url) = (Project::new(), "mysql://app:sesame@db/shop");
    for (source, target) in [(url, "projects/p"), ("oracle://app:sesame@db", "embedded")] {
        let told = project.run(&["init", "--source", source, "--target", target]).expect(2).stderr;
        assert!(!told.contains("sesame") && !project.path("pipeline.toml").exists(), "{told}");
    }
    let told = project.run(&["init", "--source", url, "--target", "embedded"]).expect(0).stderr;
    let text = std::fs::read_to_string(project.path("pipeline.toml")).unwrap();
    assert!(text.contains("name = \"shop\"") && text.contains("app:${SOURCE_PASSWORD}@db/shop"));
    assert!(told.contains("SOURCE_PASSWORD") && project.path("schema.sql").exists(), "{told}");
}

#[test]
fn bash_completes_commands_and_options() {
    let script = Project::new().run(&["completions", "bash"]).expect(0).stdout;
    let ask = r#"COMP_WORDS=(spanferry cutover --dr); COMP_CWORD=2
        _spanferry spanferry --dr cutover; echo "${COMPREPLY[@]}""#;
    let project = Project::new();
    let script = project.write("ask", format!("{script}\n{ask}"));
    let bash = std::process::Command::new("bash").arg(script).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&bash.stdout), "--dry-run\n");
}

#[test]
fn init_never_replaces_a_file() {
    let project = Project::new();
    project.run(&["init", "--name", "first"]).expect(0);
    project.run(&["init", "--name", "second"]).expect(2);
    assert!(
        std::fs::read_to_string(project.path("pipeline.toml"))
            .unwrap()
            .contains("name = \"first\"")
    );
}
