//! Files, change sources, the Spanner writer and dead letters in a user's pipeline.

use std::io::Write;

use serde::{Deserialize, Serialize};
use spanferry::beam::*;
use spanferry::internal::db::target::Scan;
use spanferry::internal::run as open;
use spanferry::job::io::*;
use spanferry::job::{PipelineFile, Value};

use super::sorted;
use crate::support::{Project, block_on, show};

pub fn load(project: &Project) -> PipelineFile {
    block_on(PipelineFile::load(&at(project, "pipeline.toml"))).unwrap()
}

pub fn rows(file: &PipelineFile, table: &str) -> Vec<String> {
    block_on(async {
        let target = open::target(file).await.unwrap();
        let schema = target.schema().await.unwrap();
        let table = schema.table(table).unwrap();
        let columns = &Vec::from_iter(0..table.columns.len());
        show(&target.scan(Scan { table, columns, after: None, limit: 1000 }).await.unwrap())
    })
}

pub fn at(project: &Project, name: &str) -> String {
    project.path(name).display().to_string()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(text.as_bytes()).unwrap();
    packer.finish().unwrap()
}

fn lines_of(pattern: &str) -> Result<Vec<String>, Error> {
    TestPipeline::on_workers(2)
        .run(|pipeline| pipeline.apply("read", ReadText::from(pattern)).elements)
        .map(sorted)
}

#[test]
fn a_pattern_is_a_file_a_folder_or_a_glob() {
    let project = Project::new();
    for name in ["in/a.txt", "in/a[1].txt", "in/b.log", "in/deep/c.txt", "in/.hidden", "in2/d.txt"]
    {
        project.write(name, name);
    }
    let found = |pattern| lines_of(&at(&project, pattern)).unwrap().join(" ");
    assert_eq!(found("in/a.txt"), "in/a.txt");
    assert_eq!(found("in/a[1].txt"), "in/a[1].txt");
    assert_eq!(found("in"), "in/a.txt in/a[1].txt in/b.log in/deep/c.txt");
    assert_eq!(found("in/deep/"), "in/deep/c.txt");
    assert_eq!(found("in*/?.txt"), "in/a.txt in2/d.txt");
    assert_eq!(found("in/**/?.txt"), "in/a.txt in/deep/c.txt");
    project.write("data[1]/e.txt", "e");
    assert_eq!(found("data[1]/*.txt"), "e");
    // Tests run in the crate's folder.
    assert!(lines_of("Cargo.toml").unwrap().contains(&"[package]".to_owned()));
    let missing = at(&project, "i");
    assert_eq!(
        lines_of(&missing).unwrap_err().to_string(),
        format!(
            "transform `read` failed: no file matches `{missing}`; give a file, a folder or a glob"
        )
    );
}

#[test]
fn text_is_read_as_people_save_it_and_damage_is_set_aside() {
    let project = Project::new();
    project.write("in/windows", b"\xEF\xBB\xBFa\r\n\r\n\xFF\r\nb");
    project.write("in/empty", "");
    project.write("in/only a mark", b"\xFF\xFE");
    project.write("in/packed", [gzip("c\n"), gzip("d\n")].concat());
    project.write("in/cut", [gzip("e\n"), gzip("lost\n")[..5].to_vec()].concat());
    let utf16 = |text: &str| Vec::from_iter(text.encode_utf16());
    project.write(
        "in/notepad",
        utf16("\u{FEFF}f\r\né").into_iter().flat_map(u16::to_le_bytes).collect::<Vec<_>>(),
    );
    project.write(
        "in/big end",
        utf16("\u{FEFF}g\n").into_iter().flat_map(u16::to_be_bytes).collect::<Vec<_>>(),
    );
    assert_eq!(
        lines_of(&at(&project, "in")).unwrap(),
        ["", "a", "b", "c", "d", "e", "f", "g", "é"]
    );

    let expected =
        [(at(&project, "in/cut"), 2, vec![]), (at(&project, "in/windows"), 3, vec![0xFF])];
    TestPipeline::assert_elements(expected, |pipeline| {
        let unreadable = pipeline.apply("read", ReadText::from(&at(&project, "in"))).unreadable;
        unreadable.apply("places", Map::new(|bad: Unreadable| (bad.file, bad.record, bad.raw)))
    });
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Singer {
    id: i64,
    name: Option<String>,
}

const SINGER: &str = r#"{"type": "record", "name": "Singer", "fields": [
    {"name": "id", "type": "long"}, {"name": "name", "type": ["null", "string"]}]}"#;

fn singers() -> impl Iterator<Item = Singer> + Send {
    (0..3000).map(|id| Singer {
        id,
        name: (id % 3 > 0).then(|| format!("\"{id}\"\n{}", "é".repeat(60))),
    })
}

#[test]
fn json_lines_and_avro_come_back_as_they_were_written() {
    let project = Project::new();
    let (json, avro) = (at(&project, "json"), at(&project, "avro"));
    let write = |pipeline: &Pipeline| {
        let singers = pipeline.apply("singers", Create::of(singers())).apply("spread", Reshuffle);
        singers.apply("json", WriteJsonLines::to(&json));
        singers.apply("avro", WriteAvro::to(&avro, SINGER))
    };
    let files = TestPipeline::on_cluster(2, 2).run(write).unwrap();
    TestPipeline::assert_elements(singers(), |pipeline| {
        pipeline.apply("read", ReadJsonLines::from(&json)).elements
    });
    TestPipeline::assert_elements(singers(), |pipeline| {
        pipeline.apply("read", ReadAvro::from(&avro)).elements
    });

    let again = TestPipeline::on_workers(1).run(write).unwrap_err().to_string();
    assert!(
        again.ends_with("is from an earlier run; remove its parts, or write to another folder"),
        "{again}"
    );

    let whole = std::fs::read(&files[0]).unwrap();
    project.write("bad/cut", &whole[..whole.len() - 20]);
    project.write("bad/text", "not Avro");
    TestPipeline::assert_elements(
        [at(&project, "bad/cut"), at(&project, "bad/text")],
        |pipeline| {
            let unreadable =
                pipeline.apply("read", ReadAvro::<Singer>::from(&at(&project, "bad"))).unreadable;
            unreadable.apply("files", Map::new(|bad: Unreadable| bad.file))
        },
    );
}

#[test]
fn a_bad_line_far_into_a_file_becomes_a_letter_that_names_it() {
    let project = Project::new();
    project.write("in", format!("{}\nnot JSON\n7\n", "1234567\n".repeat(50_000)));
    let files = TestPipeline::on_workers(2).run(|pipeline| {
        let unreadable =
            pipeline.apply("read", ReadJsonLines::<u32>::from(&at(&project, "in"))).unreadable;
        unreadable.apply("file", WriteDeadLetters::to(&at(&project, "dlq")))
    });
    let [file] = &files.unwrap()[..] else { panic!("one file was expected") };
    assert!(file.starts_with(&at(&project, "dlq/severe/")));
    let letter: serde_json::Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_eq!(
        (&letter["origin"], &letter["raw"]),
        (&at(&project, "in#50002").into(), &"not JSON".into())
    );
}

pub fn albums(project: &Project) -> PipelineFile {
    project.write(
        "schema.sql",
        "CREATE TABLE singers (id INT64 NOT NULL, name STRING(4)) PRIMARY KEY (id);
         CREATE TABLE albums (id INT64 NOT NULL, album INT64 NOT NULL) PRIMARY KEY (id, album), INTERLEAVE IN PARENT singers ON DELETE CASCADE;",
    );
    project.write(
        "pipeline.toml",
        "name = 'albums'\n[source]\nkind = 'datastream'\npath = 'input'\n\
         [target]\nkind = 'embedded'\npath = 'albums.db'\nschema = 'schema.sql'\n\
         [mapping]\ndrop_tables = ['audit']",
    );
    load(project)
}

/// The same target, behind a live source that has three singers.
#[cfg(feature = "mysql")]
pub fn singers_in_mysql(
    project: &Project,
) -> (crate::mysql::server::Database<'static>, PipelineFile) {
    let source = crate::mysql::server::MYSQL.database(
        "CREATE TABLE singers (id BIGINT PRIMARY KEY, name VARCHAR(4)); \
         INSERT INTO singers VALUES (1, 'Ada'), (2, 'Bo'), (3, 'Cy')",
    );
    let text = albums(project).text.replace(
        "kind = 'datastream'\npath = 'input'",
        &format!("kind = 'mysql'\nurl = '{}'\npage_rows = 2", source.url()),
    );
    project.write("pipeline.toml", text);
    (source, load(project))
}

/// Each change's outcome: "success", or its letter's tag and reason.
fn outcomes(
    file: &PipelineFile,
    changes: impl Fn(&Pipeline) -> PCollection<RowChange>,
) -> Vec<String> {
    let outcomes = TestPipeline::on_workers(3).run(|pipeline| {
        let written = changes(pipeline).apply("write", block_on(WriteSpanner::open(file)).unwrap());
        let successes = |commit: Committed| {
            vec!["success".to_owned(); (commit.applied + commit.superseded) as usize]
        };
        let name =
            |letter: DeadLetter| format!("{} {}", letter.tag().name(), letter.reason().code());
        let letters = [written.retry, written.severe, written.skipped]
            .map(|letters| letters.apply("name", Map::new(name)));
        pipeline.apply(
            "all",
            Flatten::of(
                letters
                    .into_iter()
                    .chain([written.success.apply("count", FlatMap::new(successes))]),
            ),
        )
    });
    sorted(outcomes.unwrap())
}

#[test]
fn every_change_that_a_pipeline_makes_has_one_outcome() {
    let project = Project::new();
    let file = albums(&project);
    let singer = |version, id, name| {
        RowChange::upsert("singers", version, [("id", Value::Int(id)), ("name", Value::Text(name))])
    };
    let album =
        |id| RowChange::upsert("albums", 0, [("id", Value::Int(id)), ("album", Value::Int(1))]);
    let changes = TestStream::new()
        .emit([album(1), album(2), album(9), singer(5, 2, "Bo"), singer(0, 3, "too long")])
        .advance_to(1)
        .emit([singer(1, 1, "Ada"), singer(4, 2, "Old"), singer(1, 4, "Di")])
        .advance_to(2)
        .emit([RowChange::delete("singers", 2, [("id", Value::Int(4))])]);
    let found = outcomes(&file, |pipeline| pipeline.apply("changes", changes.clone()));
    assert_eq!(
        found,
        [["retry missing_parent", "severe value_too_long"].as_slice(), &["success"; 7]].concat()
    );
    assert_eq!(rows(&file, "singers"), ["1|Ada", "2|Bo"]);
    assert_eq!(rows(&file, "albums"), ["1|1", "2|1"]);

    // A later run wins although its versions start again, and its last pass lets a delete cascade.
    let changes = [singer(0, 2, "New"), RowChange::delete("singers", 0, [("id", Value::Int(1))])];
    assert_eq!(
        outcomes(&file, |pipeline| pipeline.apply("changes", Create::of(changes.clone()))),
        ["success"; 2]
    );
    assert_eq!(
        (rows(&file, "singers"), rows(&file, "albums")),
        (vec!["2|New".into()], vec!["2|1".into()])
    );
}

#[test]
fn a_sources_changes_keep_their_versions_and_follow_the_mapping() {
    let project = Project::new();
    let file = albums(&project);
    let event = |table, position, name| {
        crate::cluster::event(table, position, serde_json::json!({"id": 1, "name": name}))
    };
    project.write(
        "input/a.jsonl",
        [
            event("singers", 9, "New"),
            event("audit", 5, "-"),
            "{broken\n".into(),
            event("singers", 2, "Old"),
        ]
        .concat(),
    );
    let read =
        |pipeline: &Pipeline| pipeline.apply("read", block_on(ReadChanges::open(&file)).unwrap());

    assert_eq!(
        outcomes(&file, |pipeline| read(pipeline).rows),
        ["skipped dropped_table", "success", "success"]
    );
    assert_eq!(rows(&file, "singers"), ["1|New"]);
    TestPipeline::assert_elements([at(&project, "input/a.jsonl#3")], |pipeline| {
        read(pipeline)
            .severe
            .apply("origins", Map::new(|letter: DeadLetter| letter.origin().to_owned()))
    });
}

#[test]
#[cfg(feature = "mysql")]
#[ignore = "needs MySQL"]
fn a_live_source_gives_its_copy_and_then_its_log() {
    let project = Project::new();
    let (source, file) = singers_in_mysql(&project);
    let read = || block_on(ReadChanges::open(&file)).unwrap();
    assert_eq!(outcomes(&file, |pipeline| pipeline.apply("read", read()).rows), ["success"; 3]);
    assert_eq!(rows(&file, "singers"), ["1|Ada", "2|Bo", "3|Cy"]);

    let pipeline = Pipeline::new();
    let describe = |change: RowChange| format!("{:?} {}", change.op(), change.get("id").unwrap());
    let changes = pipeline.apply("read", read().follow()).rows;
    let collected = changes.apply("describe", Map::new(describe)).apply("collect", Collect);
    let running = std::thread::spawn(move || pipeline.run(&RunOptions::default().workers(2)));
    let next = |count| {
        let mut seen = Vec::new();
        crate::support::wait_for("changes", || {
            seen.extend(collected.take());
            seen.len() >= count || running.is_finished()
        });
        sorted(seen)
    };
    assert_eq!(next(3), ["Insert 1", "Insert 2", "Insert 3"]);
    source
        .sql("UPDATE singers SET id = 4 WHERE id = 1; UPDATE singers SET name = 'B' WHERE id = 2");
    assert_eq!(next(3), ["Delete 1", "Insert 4", "Update 2"]);

    source.sql("TRUNCATE singers");
    crate::support::wait_for("the run to end", || running.is_finished());
    let error = running.join().unwrap().unwrap_err().to_string();
    assert!(error.contains("run the pipeline again to start from a fresh copy"), "{error}");
}

/// The emulator is named by the environment, so the test runs itself again in another process.
#[test]
#[ignore = "needs the GCS emulator"]
fn files_go_to_a_bucket_and_come_back() {
    if std::env::var_os("SPANFERRY_TEST_INNER").is_none() {
        let inner = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--ignored", "--exact", "beam::io::files_go_to_a_bucket_and_come_back"])
            .env("SPANFERRY_TEST_INNER", "1")
            .env("STORAGE_EMULATOR_HOST", &crate::stores::rig::GCS.url)
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&inner.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let written = TestPipeline::on_workers(2).run(|pipeline| {
        let singers = pipeline.apply("singers", Create::of(singers())).apply("spread", Reshuffle);
        singers.apply("write", WriteJsonLines::to("gs://test/beam/singers"))
    });
    assert_eq!(written.unwrap().len(), 2);
    for pattern in ["gs://test/beam/singers", "gs://test/beam/*/part-*.jsonl"] {
        TestPipeline::assert_elements(singers(), |pipeline| {
            pipeline.apply("read", ReadJsonLines::from(pattern)).elements
        });
    }

    // With its state in the bucket too, a second run finds nothing new.
    let options = RunOptions::default().checkpoints(StatePath::new("gs://test/beam-state"));
    let copy = || {
        TestPipeline::on_cluster(2, 1).run_with(&options, |pipeline| {
            let lines = pipeline.apply("read", ReadText::from("gs://test/beam/singers")).elements;
            lines.apply("write", WriteText::to("gs://test/beam-copy"))
        })
    };
    assert!(!copy().unwrap().is_empty() && copy().unwrap().is_empty());
    TestPipeline::assert_elements(singers(), |pipeline| {
        pipeline.apply("read", ReadJsonLines::from("gs://test/beam-copy")).elements
    });
}
