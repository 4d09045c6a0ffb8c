//! Which of two changes of a row wins, where the log and the clock do not plainly agree.

use serde_json::json;
use spanferry::internal::db::embedded;
use spanferry::internal::format::ticdc::{Ddl, Edit, Encoding, SchemaFile, layout};
use spanferry::internal::model::{Mutation, Row, Value};

use super::history::{DAY, Event, History, NONE, NOTES, arrivals, backfilled, logged, note};
use super::job::{EMBEDDED, outcomes, pipeline, project, rows};
use crate::support::{Project, block_on};
use crate::ticdc::{cells, table};

fn old(second: i64) -> Event {
    logged("INSERT", second, note("old"))
}

fn new(second: i64) -> Event {
    logged("UPDATE-INSERT", second, note("new"))
}

#[test]
fn an_order_that_can_be_told_holds_however_they_arrive() {
    let (repair, race) = (backfilled(DAY, note("new")), backfilled(12, note("old")));
    let delete = logged("DELETE", 1, note("old"));
    let cases = [
        ("a repeated backfill", old(1), repair.clone()),
        ("a backfill after a delete", delete.clone(), repair.clone()),
        ("the same from PostgreSQL", delete.clone().at_lsn(9), repair.clone().at_lsn(0)),
        ("the same from Oracle", delete.at_scn(9), repair.at_scn(99)),
        ("a backfill that races", race.clone(), new(10)),
        ("the same from PostgreSQL", race.at_lsn(0), new(10).at_lsn(9)),
        ("a backfill that agrees", logged("INSERT", 1, note("new")), backfilled(600, note("new"))),
        ("a wait for a lock", old(40), new(10).with("log_position", 9_000)),
        ("a corrected clock", old(11).at_lsn(1), new(10).at_lsn(2)),
        ("the same from Oracle", old(11).at_scn(1), new(10).at_scn(2)),
        ("a log long since restarted", old(1).with("log_file", "bin.000900"), new(7_200)),
    ];
    for (case, earlier, later) in cases {
        for (history, letters) in arrivals(NOTES, &earlier, &later) {
            assert_eq!((history.rows("notes"), letters), (vec!["1|new".into()], vec![]), "{case}");
        }
    }
}

#[test]
fn an_order_that_cannot_be_told_is_a_letter_however_they_arrive() {
    let cases = [
        (old(1).with("log_file", "bin.000900"), new(9), "severe order_unknown"),
        (old(1).with("log_position", 900_000), new(1_800), "severe order_unknown"),
        (old(1).with("log_file", "other.000001"), new(1), "severe order_unknown"),
        (old(7_200).at_lsn(1), new(10).at_lsn(2), "severe order_unknown"),
        (old(600).at_scn(1), new(10).at_scn(2), "severe order_unknown"),
        (old(1), new(1), "severe order_unknown"),
        (backfilled(1, note("old")), backfilled(1, note("new")), "severe order_unknown"),
        (old(1), backfilled(600, note("new")), "retry order_waits"),
    ];
    for (number, (one, other, letter)) in cases.into_iter().enumerate() {
        for (_, letters) in arrivals(NOTES, &one, &other) {
            assert!(letters.len() == 1 && letters[0].contains(letter), "{number}: {letters:?}");
        }
    }
}

#[test]
fn a_long_statement_is_told_from_a_restart_by_when_it_was_read() {
    let long = new(10).with("log_position", 900_000).read_at(700);
    let mut together = History::new(NOTES, "");
    assert_eq!(together.run(&[&old(600), &long]), NONE);
    assert_eq!(together.rows("notes"), ["1|new"]);

    let mut apart = History::new(NOTES, "");
    apart.run(&[&backfilled(600, note("old"))]);
    assert_eq!(apart.run(&[&long]), NONE);
    assert_eq!(apart.rows("notes"), ["1|new"]);
}

#[test]
fn the_end_of_an_old_log_that_is_read_late_does_not_replace_the_new_logs_change() {
    let mut history = History::new(NOTES, "");
    history.run(&[&new(120).with("log_position", 200).read_at(220)]);
    let before = old(1).with("log_position", 900_000).read_at(201);
    assert_eq!(history.run(&[&before]), ["1 retry order_waits notes"]);
    assert_eq!(history.rows("notes"), ["1|new"]);

    // Had it been a long statement, the row's next change would settle it.
    assert_eq!(history.run(&[&new(300).with("log_position", 900_100)]), NONE);
}

#[test]
fn a_backfill_that_is_ahead_of_the_log_waits_for_it() {
    let mut history = History::new(NOTES, "");
    history.run(&[&old(1)]);
    assert_eq!(history.run(&[&backfilled(600, note("new"))]), ["1 retry order_waits notes"]);
    assert_eq!(history.run(&[&new(300)]), NONE);
    assert_eq!(history.rows("notes"), ["1|new"]);
}

#[test]
fn a_backfill_between_two_late_changes_does_not_let_the_older_win() {
    let (older, newer) = (old(10).at_lsn(1).read_at(31), new(12).at_lsn(2).read_at(31));
    let events = [older, newer, backfilled(30, note("new")).at_lsn(0)];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut history = History::new(NOTES, "");
        let letters = order.map(|at| history.run(&[&events[at]]));
        assert_eq!(letters[2], NONE, "{order:?}");
        assert_eq!(history.rows("notes"), ["1|new"], "{order:?}");
    }
}

#[test]
fn a_file_orders_the_changes_of_one_position_and_repeats_are_superseded() {
    let (first, last, delete) = (old(1), new(1), logged("DELETE", 1, note("old")));
    for (file, left) in [
        (&[&first, &last][..], &["1|new"][..]),
        (&[&first, &last, &first], &["1|new"]),
        (&[&first, &delete], &[]),
    ] {
        let mut history = History::new(NOTES, "");
        history.deliver(file);
        for _ in 0..2 {
            assert_eq!(history.run(file), NONE);
            assert_eq!(history.rows("notes"), left);
        }
    }
}

#[test]
fn a_document_that_the_target_respells_is_still_a_repeat() {
    let mut history = History::new(&NOTES.replace("STRING(MAX)", "JSON"), "");
    let event = logged("INSERT", 1, json!({"id": 1, "body": r#"{"b": 1.0, "a": [1e2]}"#}));
    history.run(&[&event]);
    assert_eq!(history.run(&[&event]), NONE);
}

#[test]
fn listing_the_restart_and_replaying_applies_the_later_change() {
    let events = [old(1).with("log_file", "bin.000900"), new(1_800)];
    let project = project(NOTES, "", &events.map(|event| format!("{}\n", event.0)));
    assert_eq!(outcomes(&project, &["run", "p.toml"], 3), [0, 0, 0, 2, 0]);
    assert_eq!(outcomes(&project, &["dlq", "replay", "p.toml"], 3), [0, 0, 0, 2, 0]);
    let restarts = "path = 'input'\nrestarts = ['2025-01-01T00:10:00Z']";
    project.write("p.toml", pipeline(EMBEDDED, "").replace("path = 'input'", restarts));
    assert_eq!(outcomes(&project, &["dlq", "replay", "p.toml"], 0), [1, 1, 0, 0, 0]);
    assert_eq!(rows(&project, "target.db", "notes"), ["1|new"]);
}

#[test]
fn a_change_that_ties_with_a_delete_does_not_bring_the_row_back() {
    let delete = logged("DELETE", 1, note("old"));
    let update = logged("UPDATE", 1, note("new"));
    let cases = [
        (old(1), delete.clone()),
        (new(1), delete.clone()),
        (old(1).at_lsn(9), delete.clone().at_lsn(9)),
        (update.clone().at_lsn(9), delete.clone().at_lsn(9)),
        (update.at_scn(9), delete.at_scn(9)),
    ];
    for (write, delete) in cases {
        let mut history = History::new(NOTES, "");
        assert_eq!(history.run(&[&write, &delete]), NONE);
        assert_eq!(history.run(&[&write]), ["1 severe order_unknown notes"]);
        assert_eq!(history.rows("notes"), NONE);
    }
}

#[test]
fn an_update_at_the_position_of_a_childs_delete_is_a_letter_unless_a_cascade_took_the_row() {
    let ddl = format!(
        "{NOTES} CREATE TABLE lines (id INT64 NOT NULL, line INT64 NOT NULL) PRIMARY KEY (id, line), \
         INTERLEAVE IN PARENT notes ON DELETE CASCADE;"
    );
    let line = |kind| logged(kind, 2, json!({"id": 1, "line": 1})).of("lines", &["id", "line"]);
    let mut deleted = History::new(&ddl, "");
    deleted.run(&[&old(1), &line("DELETE")]);
    assert_eq!(deleted.run(&[&line("UPDATE-INSERT")]), ["1 severe order_unknown lines"]);

    let mut early = History::new(&ddl, "");
    early.run(&[&line("DELETE")]);
    assert_eq!(early.run(&[&line("UPDATE-INSERT")]), ["1 severe order_unknown lines"]);

    let mut cascaded = History::new(&ddl, "");
    cascaded.run(&[&old(1), &line("UPDATE-INSERT")]);
    cascaded.run(&[&logged("DELETE", 3, note("old"))]);
    cascaded.run(&[&old(4)]);
    assert_eq!(cascaded.run(&[&line("UPDATE-INSERT")]), NONE);
    assert_eq!([deleted.rows("lines"), cascaded.rows("lines")], [NONE, NONE]);
}

#[test]
fn a_file_that_tells_that_the_insert_followed_the_delete_brings_the_row_back() {
    let (mut history, delete) = (History::new(NOTES, ""), logged("DELETE", 1, note("gone")));
    history.run(&[&delete]);
    assert_eq!(history.run(&[&delete, &old(1)]), NONE);
    assert_eq!(history.rows("notes"), ["1|old"]);
}

#[test]
fn a_later_position_that_was_read_first_is_of_another_log() {
    let before = old(1).with("log_position", 900_000).read_at(201);
    let after = new(120).with("log_position", 200).read_at(220);
    for file in [[&before, &after], [&after, &before]] {
        assert_eq!(History::new(NOTES, "").run(&file), ["2 severe order_unknown notes"]);
    }
}

#[test]
fn a_new_mapping_is_a_letter_until_the_table_is_emptied_and_read_again() {
    let project = project(NOTES, "tables.notes.drop_columns = ['body']", &[old(1).0.to_string()]);
    project.run(&["run", "p.toml"]).expect(0);
    project.write("p.toml", pipeline(EMBEDDED, ""));
    project.run(&["reset", "p.toml", "--yes"]).expect(0);
    project.run(&["run", "p.toml"]).expect(3);

    block_on(async {
        let settings = toml::from_str("path = 'target.db'\nschema = 'schema.sql'").unwrap();
        let target = embedded::open(&settings, project.folder()).await.unwrap();
        let (schema, key) = (target.schema().await.unwrap(), Row::of([Value::Int(1)]));
        let (table, keys) = (schema.table("notes").unwrap(), vec![key.view()]);
        target.begin().commit(&[Mutation::Delete { table, keys }]).await.unwrap();
    });
    project.run(&["reset", "p.toml", "--yes"]).expect(0);
    project.run(&["run", "p.toml"]);
    project.run(&["dlq", "replay", "p.toml"]).expect(0);
    assert_eq!(rows(&project, "target.db", "notes"), ["1|old"]);
}

#[test]
fn a_changefeed_that_is_read_again_mends_the_rows_of_an_old_mapping() {
    let (project, table) = (Project::new(), table("notes", &["id int", "body varchar(9)"]));
    let (edit, mut data) = (Edit { after: Some(cells("1|a")), ..Edit::default() }, Vec::new());
    Encoding::default().write(&table, &edit, 2, &mut data);
    let schema = SchemaFile { table, version: 1, query: String::new(), ddl: Ddl::NONE };
    project.write(&format!("input/{}", schema.name().path()), schema.render());
    project.write("input/shop/notes/1/CDC000001.json", data);
    project.write("input/shop/notes/1/meta/CDC.index", "CDC000001.json\n");
    project.write("input/metadata", layout::metadata(100));
    project.write("schema.sql", NOTES);
    let source = "'ticdc'\nprotocol = 'canal-json'\nwait_seconds = 0";
    let file = |mapping: &str| pipeline(EMBEDDED, mapping).replace("'datastream'", source);

    project.write("p.toml", file("tables.notes.drop_columns = ['body']"));
    project.run(&["run", "p.toml"]).expect(0);
    assert_eq!(rows(&project, "target.db", "notes"), ["1|NULL"]);
    project.write("p.toml", file(""));
    project.run(&["reset", "p.toml", "--yes"]).expect(0);
    project.run(&["run", "p.toml"]).expect(0);
    assert_eq!(rows(&project, "target.db", "notes"), ["1|a"]);
}
