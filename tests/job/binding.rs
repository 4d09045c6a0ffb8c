//! A source of files, its state and the embedded target, when they come apart.

use std::path::Path;
use std::sync::Arc;

use serde_json::json;
use spanferry::internal::db::embedded;
use spanferry::internal::db::target::Target;
use spanferry::internal::format::ticdc::{Ddl, Edit, Encoding, SchemaFile, layout};
use spanferry::internal::model::{Mutation, Row, Value};

use super::rig::{PIPELINE, deliver, scan};
use super::running::{NOTE, NOTES, follow, limit_rate, project, status};
use crate::support::{Finished, Project, block_on, show, wait_for};

const LINES: &str = "CREATE TABLE lines (id INT64 NOT NULL, line INT64 NOT NULL)
    PRIMARY KEY (id, line), INTERLEAVE IN PARENT notes ON DELETE CASCADE;";

pub fn call(project: &Project, words: &str) -> Finished {
    let mut words: Vec<_> = words.split(' ').collect();
    words.push("pipeline.toml");
    project.run(&words)
}

fn target(project: &Project) -> Arc<dyn Target> {
    let settings = toml::from_str("path = 'shop.db'\nschema = 'schema.sql'").unwrap();
    block_on(embedded::open(&settings, project.folder())).unwrap()
}

pub fn rows(project: &Project, table: &str) -> Vec<String> {
    show(&block_on(scan(target(project).as_ref(), table)))
}

pub fn tables(project: &Project) -> Vec<String> {
    let schema = block_on(target(project).schema()).unwrap();
    let mut names: Vec<_> = schema.tables().iter().map(|table| table.name.clone()).collect();
    names.sort();
    names
}

pub fn alter(project: &Project, statement: &str) {
    block_on(target(project).alter(&[statement.to_owned()])).unwrap();
}

fn empty(project: &Project, table: &str) {
    let target = target(project);
    block_on(async {
        let (schema, rows) = (target.schema().await.unwrap(), scan(target.as_ref(), table).await);
        let table = schema.table(table).unwrap();
        let keys = rows.iter().map(|row| row.view().split_at(table.key.len()).0).collect();
        target.begin().commit(&[Mutation::Delete { table, keys }]).await.unwrap();
    });
}

pub fn copy(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    let copied = std::process::Command::new("cp").arg("-R").args([from, to]).status();
    assert!(copied.unwrap().success());
}

fn remove_target(project: &Project) {
    for name in ["shop.db", "shop.db-wal", "shop.db-shm"] {
        let _ = std::fs::remove_file(project.path(name));
    }
}

fn migrated() -> Project {
    let project = project(NOTES, "");
    deliver(&project, NOTE, [(1, "1|a"), (2, "2|b")]);
    call(&project, "run").expect(0);
    project
}

#[test]
fn a_state_from_earlier_in_the_same_run_is_refused_however_often_it_is_tried() {
    let project = migrated();
    let job = follow(&project, 2);
    copy(&project.path("state"), &project.path("backup"));
    deliver(&project, NOTE, [(3, "3|c")]);
    wait_for("the change", || status(&project)["read"] == 3);
    job.signal("TERM");
    job.wait();
    copy(&project.path("backup"), &project.path("state"));
    for _ in 0..3 {
        call(&project, "run").expect(2).says("that is an older copy");
    }
    call(&project, "reset").expect(0);
    call(&project, "run").expect(0);
    assert_eq!(rows(&project, "notes"), ["1|a", "2|b", "3|c"]);
}

#[test]
fn of_two_states_only_the_later_goes_on() {
    let project = migrated();
    project.write("other.toml", PIPELINE.replace("'state'", "'other'"));
    project.run(&["run", "other.toml"]).expect(0);
    call(&project, "run").expect(2).says("from another `state.path`");
    call(&project, "cleanup --yes").expect(2).says("from another `state.path`");
    project.run(&["run", "other.toml"]).expect(0);
}

#[test]
fn a_target_from_a_backup_is_refused_even_after_a_kill() {
    let project = migrated();
    let job = follow(&project, 2);
    let backup = rusqlite::Connection::open(project.path("shop.db")).unwrap();
    backup.execute("VACUUM INTO ?1", [project.path("backup.db").to_str()]).unwrap();
    drop(backup);
    deliver(&project, NOTE, [(3, "2|new")]);
    wait_for("the change", || status(&project)["read"] == 3);
    job.signal("KILL");
    job.wait();
    remove_target(&project);
    std::fs::rename(project.path("backup.db"), project.path("shop.db")).unwrap();
    call(&project, "run").expect(2).says("the target lacks changes");
    call(&project, "reset").expect(0);
    call(&project, "run").expect(0);
    assert_eq!(rows(&project, "notes"), ["1|a", "2|new"]);
}

#[test]
fn a_running_job_stops_when_its_target_is_removed() {
    let project = migrated();
    let job = follow(&project, 2);
    deliver(&project, NOTE, [(3, "3|c")]);
    wait_for("the change", || status(&project)["read"] == 3);
    remove_target(&project);
    assert_eq!(job.wait().code(), Some(2), "{}", job.output());
    assert!(job.output().contains("was removed or replaced"), "{}", job.output());
}

#[test]
fn an_emptied_table_is_noticed_with_or_without_the_state_and_filled_again_by_a_reset() {
    for loses_state in [false, true] {
        let project = project(&format!("{NOTES}{LINES}"), "");
        deliver(&project, NOTE, [(1, "1|a"), (2, "2|b")]);
        deliver(&project, "lines(id|line)", [(3, "1|7")]);
        call(&project, "run").expect(0);
        empty(&project, "notes");
        if loses_state {
            std::fs::remove_dir_all(project.path("state")).unwrap();
        }
        call(&project, "run").expect(2).says("has lost rows that no job deleted");
        call(&project, "reset").expect(0);
        call(&project, "run").expect(0);
        assert_eq!(rows(&project, "notes"), ["1|a", "2|b"]);
        assert_eq!(rows(&project, "lines"), ["1|7"]);
    }
}

#[test]
fn rows_that_were_deleted_on_purpose_can_stay_deleted() {
    let project = migrated();
    empty(&project, "notes");
    call(&project, "run").expect(2).says("reset --keep-rows");
    call(&project, "reset --keep-rows").expect(0);
    deliver(&project, NOTE, [(3, "3|c")]);
    call(&project, "run").expect(0);
    assert_eq!(rows(&project, "notes"), ["3|c"]);
}

#[test]
fn a_keyless_table_may_be_emptied_as_its_letters_say() {
    let ddl = "CREATE TABLE notes (synth STRING(50) NOT NULL, text STRING(3)) PRIMARY KEY (synth);";
    let project = project(ddl, "mapping.tables.notes.synthetic_key = 'synth'");
    let backfill = |day: u32| {
        let time = format!("2025-01-0{day}T00:00:00Z");
        let event = json!({
            "uuid": day.to_string(), "source_timestamp": time, "read_timestamp": time,
            "read_method": "mysql-backfill-fulldump",
            "source_metadata": {
                "database": "shop", "table": "notes", "primary_keys": [], "change_type": "INSERT",
                "log_file": "", "log_position": 0,
            },
            "payload": {"text": "a"},
        });
        project.write(&format!("input/{day}.jsonl"), format!("{event}\n"));
        call(&project, "run")
    };
    backfill(1).expect(0);
    backfill(2).expect(3);
    call(&project, "dlq discard").expect(0);
    empty(&project, "notes");
    backfill(3).expect(0);
    assert_eq!(rows(&project, "notes").len(), 1);
}

#[test]
fn a_dropped_partition_may_be_deleted_by_hand() {
    let project = project(NOTES, "");
    let configure = |skipped: &str| {
        let source = format!(
            "kind = 'ticdc', protocol = 'canal-json', wait_seconds = 0, skip_ddl = [{skipped}]"
        );
        project.write("pipeline.toml", PIPELINE.replace("kind = 'datastream'", &source));
    };
    let table = crate::ticdc::table("notes", &["id int", "text varchar(3)"]);
    for (version, ddl, query) in
        [(1, Ddl::NONE, ""), (5, Ddl::DROP_PARTITION, "ALTER TABLE notes DROP PARTITION old")]
    {
        let file = SchemaFile { table: table.clone(), version, query: query.into(), ddl };
        project.write(&format!("input/{}", file.name().path()), file.render());
    }
    let edit = Edit { before: None, after: Some(crate::ticdc::cells("1|a")), is_partial: false };
    let mut lines = Vec::new();
    Encoding::default().write(&table, &edit, 2, &mut lines);
    project.write("input/shop/notes/1/CDC000001.json", lines);
    project.write("input/shop/notes/1/meta/CDC.index", "CDC000001.json\n");
    project.write("input/metadata", layout::metadata(100));
    configure("");
    assert_ne!(call(&project, "run").code, 0);
    assert_eq!(rows(&project, "notes"), ["1|a"]);
    empty(&project, "notes");
    configure("5");
    call(&project, "run").expect(0);
    assert_eq!(rows(&project, "notes"), [""; 0]);
}

#[test]
fn rows_that_another_job_or_its_cascade_deleted_raise_no_alarm() {
    let project = project(&format!("{NOTES}{LINES}"), "mapping.unlogged_cascades = ['lines']");
    deliver(&project, NOTE, [(1, "1|a")]);
    deliver(&project, "lines(id|line)", [(2, "1|7")]);
    call(&project, "run").expect(0);
    let other = std::fs::read_to_string(project.path("pipeline.toml")).unwrap();
    project.write("other.toml", other.replace("'state'", "'other'").replace("'shop'", "'other'"));
    deliver(&project, NOTE, [(-3, "1|a")]);
    project.run(&["run", "other.toml"]).expect(0);
    assert_eq!(rows(&project, "lines"), [""; 0]);
    call(&project, "run").expect(0);
}

#[test]
fn a_dropped_shadow_table_is_noticed() {
    let project = migrated();
    alter(&project, "DROP TABLE shadow_notes");
    deliver(&project, NOTE, [(1, "2|old")]);
    call(&project, "run").expect(2).says("the shadow table of `notes` is gone");
    call(&project, "reset").expect(0);
    call(&project, "run").expect(0);
    assert_eq!(rows(&project, "notes"), ["1|a", "2|b"]);
}

#[test]
fn another_folder_is_refused_but_the_job_may_move() {
    let project = migrated();
    std::fs::create_dir(project.path("elsewhere")).unwrap();
    project.write("other.toml", PIPELINE.replace("'input'", "'elsewhere'"));
    project.run(&["run", "other.toml"]).expect(2).says("a job that reads");
    project.run(&["reset", "other.toml"]).expect(2).says("stay in the target");

    let moved = Project::new();
    copy(project.folder(), &moved.path("job"));
    moved.run(&["run", "job/pipeline.toml"]).expect(0);
}

#[test]
fn shadow_tables_stay_until_the_last_job_is_cleaned_up() {
    let project = migrated();
    let west = PIPELINE.replace("'state'", "'west'").replace("'shop'", "'west'");
    project.write("west.toml", west);
    project.run(&["run", "west.toml"]).expect(0);
    call(&project, "cleanup --yes").expect(0).says("still use them: west");
    deliver(&project, NOTE, [(1, "2|old")]);
    project.run(&["run", "west.toml"]).expect(0);
    assert_eq!(rows(&project, "notes"), ["1|a", "2|b"]);
    project.run(&["cleanup", "west.toml", "--yes"]).expect(0);
    assert_eq!(tables(&project), ["notes", "spanferry_jobs"]);
    call(&project, "cleanup").expect(0).says("nothing to remove");
}

#[test]
fn after_a_cleanup_nothing_writes_unasked() {
    let project = migrated();
    deliver(&project, NOTE, [(3, "3|long")]);
    call(&project, "run").expect(3);
    call(&project, "cleanup --yes").expect(0);
    call(&project, "run").expect(1).says("applies nothing more");
    call(&project, "dlq replay").expect(1).says("applies nothing more");
    call(&project, "reset").expect(2).says("the application may have written");
    call(&project, "dlq discard").expect(0);
    std::fs::remove_dir_all(project.path("state")).unwrap();
    call(&project, "run").expect(2).says("are the application's now");
    call(&project, "reset").expect(2).says("the application may have written");
    call(&project, "reset --yes").expect(0);
    call(&project, "run").expect(3);
}

#[test]
fn a_checkpoint_from_before_records_carries_on_if_its_shadow_tables_are_there() {
    for keeps_shadows in [true, false] {
        let project = migrated();
        remove_record(&project);
        if keeps_shadows {
            assert_eq!(call(&project, "run --json").expect(0).json()["read"], 2);
            assert_eq!(tables(&project), ["notes", "shadow_notes", "spanferry_jobs"]);
        } else {
            alter(&project, "DROP TABLE shadow_notes");
            call(&project, "run").expect(2).says("no shadow table for `notes`");
        }
    }
}

/// As the state and the target of a release that kept no records.
fn remove_record(project: &Project) {
    let checkpoint = std::fs::read(project.path("state/checkpoint.json")).unwrap();
    let mut head: serde_json::Value = serde_json::from_slice(&checkpoint).unwrap();
    head.as_object_mut().unwrap().retain(|name, _| name != "mark" && name != "origins");
    project.write("state/checkpoint.json", head.to_string());
    alter(project, "DROP TABLE spanferry_jobs");
}

#[test]
fn a_checkpoint_from_before_records_does_not_carry_on_over_an_empty_table() {
    let rows_after = [("reset", &["1|a", "2|b", "3|c"][..]), ("reset --keep-rows", &["3|c"])];
    for (remedy, wanted) in rows_after {
        let project = migrated();
        remove_record(&project);
        empty(&project, "notes");
        for command in ["run", "dlq replay", "run"] {
            call(&project, command).expect(2).says("`notes` is empty");
        }
        call(&project, remedy).expect(0);
        deliver(&project, NOTE, [(3, "3|c")]);
        call(&project, "run").expect(0);
        assert_eq!(rows(&project, "notes"), wanted);
    }
}

fn set_mapping(project: &Project, mapping: &str) {
    project.write("pipeline.toml", format!("{PIPELINE}[mapping]\n{mapping}"));
}

fn with_memos(mapping: &str) -> Project {
    let project = project(&format!("{NOTES}{}", NOTES.replace("notes", "memos")), "");
    set_mapping(&project, mapping);
    deliver(&project, NOTE, [(1, "1|a"), (2, "2|b")]);
    project
}

#[test]
fn a_table_that_is_sent_elsewhere_is_refused_until_its_files_are_read_again() {
    for (table, is_older) in [("notes", false), ("'shop.notes'", false), ("notes", true)] {
        let project = with_memos("");
        call(&project, "run").expect(0);
        if is_older {
            remove_record(&project);
            call(&project, "run").expect(0);
        }
        set_mapping(&project, &format!("tables.{table}.rename = 'memos'"));
        call(&project, "run").expect(2).says("went to `notes`, so `memos` would lack them");
        call(&project, "reset").expect(0);
        call(&project, "run").expect(0);
        assert_eq!(rows(&project, "memos"), ["1|a", "2|b"]);

        set_mapping(&project, "");
        call(&project, "run").expect(2).says("went to `memos`");
        call(&project, "reset --keep-rows").expect(0);
        call(&project, "run").expect(0);
        set_mapping(&project, &format!("tables.{table}.rename = 'memos'"));
        call(&project, "run").expect(2).says("went to `notes`");
    }
}

#[test]
fn another_key_or_filter_is_refused_while_the_table_has_the_old_rows() {
    for (mapping, part) in [("computed.id = 'id + 10'", "key"), ("filter = 'id > 1'", "filter")] {
        let project = with_memos("");
        call(&project, "run").expect(0);
        set_mapping(&project, &format!("tables.notes.{mapping}"));
        for command in ["run", "reset --yes"] {
            call(&project, command).expect(2).says(&format!("another {part}"));
        }
        call(&project, "reset --keep-rows").expect(0);
        call(&project, "run").expect(0);
        assert_eq!(rows(&project, "notes"), ["1|a", "2|b"]);

        call(&project, "reset --yes").expect(0);
        set_mapping(&project, "");
        call(&project, "run").expect(2).says(&format!("another {part}"));
        std::fs::remove_dir_all(project.path("state")).unwrap();
        call(&project, "run").expect(2).says(&format!("another {part}"));
    }
}

#[test]
fn a_reset_while_a_table_goes_elsewhere_does_not_forget_the_key_of_its_rows() {
    for elsewhere in ["drop_tables = ['notes']", "tables.notes.rename = 'memos'"] {
        let project = with_memos("");
        call(&project, "run").expect(0);
        set_mapping(&project, elsewhere);
        for command in ["reset", "run"] {
            call(&project, command).expect(0);
        }
        set_mapping(&project, "tables.notes.computed.id = 'id + 10'");
        call(&project, "reset").expect(2).says("another key");
        call(&project, "run").expect(2);
        assert_eq!(rows(&project, "notes"), ["1|a", "2|b"]);
    }
}

#[test]
fn a_batch_run_that_is_stopped_does_not_report_success() {
    let project = with_memos("");
    limit_rate(&project, 2);
    deliver(&project, NOTE, (3..12).map(|id| (id, format!("{id}|c"))));
    let job = project.start(&["run", "pipeline.toml"]);
    wait_for("the job to start", || call(&project, "status --json").json()["running"] == true);
    job.signal("TERM");
    assert_eq!(job.wait().code(), Some(1), "{}", job.output());
    assert!(job.output().contains("stopped before its end"), "{}", job.output());
}

#[test]
fn a_job_that_got_its_record_after_its_last_change_refuses_another_key_or_filter() {
    for (mapping, part) in [("computed.id = 'id + 10'", "key"), ("filter = 'id > 1'", "filter")] {
        let project = with_memos("");
        call(&project, "run").expect(0);
        remove_record(&project);
        call(&project, "run").expect(0);
        set_mapping(&project, &format!("tables.notes.{mapping}"));
        call(&project, "dlq replay --tag skipped");
        call(&project, "run").expect(2).says(&format!("another {part}"));
    }
}

#[test]
fn another_shard_id_or_source_column_in_the_key_is_refused() {
    let ddl = "CREATE TABLE notes (shard STRING(9) NOT NULL, id INT64 NOT NULL, text STRING(3))
        PRIMARY KEY (shard, id);";
    let project = project(ddl, "");
    let shard = |id: &str| format!("shard_column = 'shard'\nshards = {{ shop = '{id}' }}");
    set_mapping(&project, &shard("e"));
    deliver(&project, NOTE, [(1, "1|a")]);
    call(&project, "run").expect(0);
    deliver(&project, NOTE, [(2, "1|b")]);
    let swapped = "tables.notes.rename_columns = { id = 'text', text = 'id' }";
    for mapping in
        [shard("w"), "shard_column = 'shard'".into(), format!("{}\n{swapped}", shard("e"))]
    {
        set_mapping(&project, &mapping);
        call(&project, "run").expect(2).says("another key");
    }
    set_mapping(&project, &shard("e").replace("}", ", other = 'o' }"));
    call(&project, "run").expect(0);
    assert_eq!(rows(&project, "notes"), ["e|1|b"]);
}

#[test]
fn another_shard_id_is_refused_where_the_key_is_computed_from_it() {
    let mapping = |id: &str| {
        format!("shards = {{ shop = '{id}' }}\ntables.notes.computed.id = 'id + int(source.shard)'")
    };
    let project = with_memos(&mapping("10"));
    call(&project, "run").expect(0);
    set_mapping(&project, &mapping("20"));
    call(&project, "run").expect(2).says("another key");
}

#[test]
fn a_replay_makes_up_for_a_wider_filter_only_if_all_was_skipped_and_is_replayed() {
    let (stable, replay) = ("filter_is_stable = true", "dlq replay --tag skipped --table notes");
    for (filter, more, exit) in
        [("id > 1", "", 3), ("text > 'a'", stable, 3), ("text > 'a'", "", 2)]
    {
        let project = with_memos(&format!("[mapping.tables.notes]\nfilter = \"{filter}\"\n{more}"));
        deliver(&project, NOTE, [(3, "3|too long")]);
        call(&project, "run").expect(3);
        set_mapping(&project, "");
        for command in ["dlq replay", "run"] {
            call(&project, command).expect(2).says("another filter");
        }
        call(&project, replay);
        call(&project, "run").expect(exit);
        assert_eq!(rows(&project, "notes").len(), if exit == 3 { 2 } else { 1 });
    }
}

#[test]
fn a_table_whose_changes_are_all_letters_may_be_sent_elsewhere() {
    let ddl =
        format!("{}{}", NOTES.replace("STRING(3)", "STRING(1)"), NOTES.replace("notes", "memos"));
    let project = project(&ddl, "");
    deliver(&project, NOTE, [(1, "1|abc")]);
    call(&project, "run").expect(3);
    set_mapping(&project, "tables.notes.rename = 'memos'");
    call(&project, "dlq replay").expect(0);
    call(&project, "run").expect(0);
    assert_eq!(rows(&project, "memos"), ["1|abc"]);
}

#[test]
fn a_table_whose_changes_are_all_severe_may_get_a_filter() {
    let project = with_memos("tables.notes.computed.text = '1 / 0'");
    call(&project, "run").expect(3);
    set_mapping(&project, "tables.notes.filter = 'id > 1'");
    for command in ["dlq replay", "run"] {
        call(&project, command).expect(0);
    }
    assert_eq!(rows(&project, "notes"), ["2|b"]);
}

#[test]
fn a_table_that_is_no_longer_dropped_needs_its_skipped_changes() {
    let replay = "dlq replay --tag skipped --table notes";
    for (dropped, remedy) in [("notes", replay), ("shop.*", replay), ("notes", "reset")] {
        let project = with_memos(&format!("drop_tables = ['{dropped}']"));
        for _ in 0..2 {
            call(&project, "run").expect(0);
        }
        set_mapping(&project, "");
        call(&project, "run").expect(2).says(replay);
        call(&project, remedy).expect(0);
        call(&project, "run").expect(0);
        assert_eq!(rows(&project, "notes"), ["1|a", "2|b"]);
    }
}

/// Two jobs, `east` and `west`, whose folders each have a row with the key 1.
fn two_sources(ddl: &str, mappings: [&str; 2]) -> Project {
    let project = project(ddl, "");
    for ((name, position), mapping) in [("east", 2), ("west", 1)].into_iter().zip(mappings) {
        deliver(&project, NOTE, [(position, format!("1|{}", &name[..1]))]);
        std::fs::rename(project.path("input"), project.path(name)).unwrap();
        let file = PIPELINE.replace("'shop'", &format!("'{name}'"));
        let file = file.replace("'input'", &format!("'{name}'"));
        let file = file.replace("'state'", &format!("'{name}-state'"));
        project.write(&format!("{name}.toml"), format!("{file}[mapping]\n{mapping}"));
    }
    project.run(&["run", "east.toml"]).expect(0);
    project
}

#[test]
fn a_second_source_stays_out_of_a_table_until_the_first_job_is_forgotten() {
    let project = two_sources(NOTES, ["", ""]);
    for loses_state in [false, true] {
        if loses_state {
            std::fs::remove_dir_all(project.path("east-state")).unwrap();
        }
        project.run(&["run", "east.toml"]).expect(0);
        project
            .run(&["run", "west.toml"])
            .expect(2)
            .says("the job `east` fills the target's `notes`");
        assert_eq!(rows(&project, "notes"), ["1|e"]);
    }
    project.run(&["cleanup", "west.toml", "--forget", "east"]).expect(2);
    project.run(&["cleanup", "west.toml", "--forget", "west", "--yes"]).expect(2).says("no record");
    project.run(&["cleanup", "west.toml", "--forget", "east", "--yes"]).expect(0);
    project.run(&["run", "west.toml"]).expect(0);
    assert_eq!(rows(&project, "notes"), ["1|w"]);
    project.run(&["run", "east.toml"]).expect(2).says("no record of this job");
}

#[test]
fn two_sources_share_a_table_by_distinct_shard_ids_or_when_told_to() {
    let sharded = "CREATE TABLE notes (shard STRING(9) NOT NULL, id INT64 NOT NULL, text STRING(3))
        PRIMARY KEY (shard, id);";
    let shard = |id: &str| format!("shard_column = 'shard'\nshards = {{ shop = '{id}' }}");
    let project = two_sources(sharded, [&shard("e"), &shard("w")]);
    project.run(&["run", "west.toml"]).expect(0);
    assert_eq!(rows(&project, "notes"), ["e|1|e", "w|1|w"]);

    for same in [&*shard("e"), "shard_column = 'shard'"] {
        let project = two_sources(sharded, [same, same]);
        project.run(&["run", "west.toml"]).expect(2).says("its own shard id");
    }
    two_sources(NOTES, ["merge_schemas = true"; 2]).run(&["run", "west.toml"]).expect(0);

    let both = format!("{NOTES}{}", NOTES.replace("notes", "memos"));
    let project = two_sources(&both, ["tables.'shop.notes'.rename = 'memos'", ""]);
    project.run(&["run", "west.toml"]).expect(0);
    assert_eq!([rows(&project, "memos"), rows(&project, "notes")], [["1|e"], ["1|w"]]);
}

#[test]
fn the_golden_records_are_understood_and_later_ones_refused() {
    let project = migrated();
    let put = |content: &str| {
        let target = target(&project);
        let schema = block_on(target.schema()).unwrap();
        let table = schema.table("spanferry_jobs").unwrap();
        let columns = ["kind", "job", "table_name", "content"].map(str::to_owned);
        let rows: Vec<_> =
            content.lines().map(|line| Row::of(line.splitn(4, '|').map(Value::Text))).collect();
        let rows = rows.iter().map(Row::view).collect();
        block_on(target.begin().commit(&[Mutation::Upsert { table, columns: &columns, rows }]))
            .unwrap();
    };
    empty(&project, "spanferry_jobs");
    std::fs::remove_dir_all(project.path("state")).unwrap();
    let golden = include_str!("../golden/records-1.txt");
    // Its sample has the row 9, which the table lacks.
    put(golden);
    call(&project, "run").expect(2).says("`notes` has lost rows");
    put(&golden.replace("\"format\":1", "\"format\":2"));
    call(&project, "run").expect(1).says("has format 2");
}
