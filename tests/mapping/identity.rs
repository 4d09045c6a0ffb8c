//! One row of the source is one row of the target, whatever the target's key.

use serde_json::{Value as Json, json};

use super::history::{DAY, Event, History, NONE, NOTES, arrivals, backfilled, logged};
use super::job::{outcomes, pipeline};
use crate::support::{Project, Spanner};

const BY_OWNER: &str =
    "CREATE TABLE notes (owner INT64 NOT NULL, id INT64 NOT NULL) PRIMARY KEY (owner, id);";
const KEYLESS: &str =
    "CREATE TABLE notes (synth STRING(50) NOT NULL, body STRING(MAX)) PRIMARY KEY (synth);";
const SYNTHETIC: &str = "tables.notes.synthetic_key = 'synth'\n";

fn owned(kind: &str, second: i64, owner: u32) -> Event {
    logged(kind, second, json!({"id": 1, "owner": owner}))
}

fn keyless(event: Event) -> Event {
    event.of("notes", &[])
}

fn body(text: &str) -> Json {
    json!({"body": text})
}

#[test]
fn a_row_that_moves_under_a_wider_key_is_never_there_twice() {
    for later in [owned("UPDATE-INSERT", 2, 8), backfilled(DAY, json!({"id": 1, "owner": 8}))] {
        for (history, letters) in arrivals(BY_OWNER, &owned("INSERT", 1, 7), &later) {
            let rows = history.rows("notes");
            assert!(
                rows == ["8|1"] || letters == ["1 retry key_waits notes"],
                "{rows:?} {letters:?}"
            );
            assert_eq!(rows.len(), 1);
        }
    }
}

#[test]
fn a_key_that_is_used_again_under_another_owner_arrives_in_any_order() {
    let events = [owned("INSERT", 1, 7), owned("DELETE", 2, 7), owned("INSERT", 3, 8)];
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let mut history = History::new(BY_OWNER, "");
        let letters = order.map(|at| history.run(&[&events[at]]));
        assert_eq!(letters[2], NONE, "{order:?}");
        assert_eq!(history.rows("notes"), ["8|1"], "{order:?}");
    }
}

#[test]
fn a_stated_key_lets_both_rows_in() {
    let mut history = History::new(BY_OWNER, "");
    history.run(&[&owned("INSERT", 1, 7)]);
    assert_eq!(history.run(&[&owned("INSERT", 2, 8)]), ["1 retry key_waits notes"]);
    history.set("tables.notes.source_key = ['owner', 'id']");
    assert_eq!(history.run(&[]), NONE);
    assert_eq!(history.rows("notes"), ["7|1", "8|1"]);
}

#[test]
#[ignore = "needs the Spanner emulator"]
fn a_loaded_row_that_moves_waits_until_the_old_one_is_deleted() {
    let database = Spanner::create(BY_OWNER);
    database.execute("INSERT notes (owner, id) VALUES (7, 1)");
    let project = Project::new().with_spanner(&database);
    project.write(
        "p.toml",
        pipeline(&format!("kind = 'spanner'\ndatabase = '{}'", database.path), ""),
    );
    project.write("input/1.jsonl", owned("UPDATE-INSERT", 2, 8).0.to_string());
    assert_eq!(outcomes(&project, &["run", "p.toml"], 3), [0, 0, 1, 0, 0]);
    database.execute("DELETE notes WHERE owner = 7");
    assert_eq!(outcomes(&project, &["run", "p.toml"], 0), [1, 0, 0, 0, 0]);
    assert_eq!(database.rows("SELECT * FROM notes"), ["8|1"]);
    let indexes = "SELECT index_name FROM information_schema.indexes WHERE index_type = 'INDEX'";
    assert_eq!(database.rows(indexes), ["shadow_notes_by_source"]);
    project.run(&["cleanup", "p.toml", "--yes"]).expect(0);
}

#[test]
fn rows_that_meet_under_a_key_that_may_lose_are_letters() {
    let row = |id: &str, second| logged("INSERT", second, json!({"id": id, "body": id}));
    let cases = [
        ("NUMERIC", "", row("7.0", 1), row("7", 2)),
        ("BYTES(1)", "", row("ab", 1), row("AB", 2)),
        ("TIMESTAMP", "", row("2024-01-01 00:00:00", 1), row("2024-01-01T00:00:00Z", 2)),
        ("STRING(1)", "tables.notes.column_rules.id = ['truncate']", row("ab", 1), row("ac", 2)),
        ("STRING(1)", "tables.notes.computed.id = 'id.lowerAscii()'", row("a", 1), row("A", 2)),
        ("STRING(1)", "", keyless(row("a", 1)), keyless(row("a", 2))),
    ];
    for (kind, mapping, one, other) in cases {
        let ddl = NOTES.replace("INT64", kind);
        let mut apart = History::new(&ddl, mapping);
        assert_eq!(apart.run(&[&one]), NONE, "{kind}");
        assert_eq!(apart.run(&[&other]), ["1 retry key_waits notes"], "{kind}");
        assert_ne!(History::new(&ddl, mapping).run(&[&one, &other]), NONE, "{kind}");
    }
}

const LOWERED: &str = "tables.notes.computed.id = 'id.lowerAscii()'";

fn cased(kind: &str, second: i64, id: &str) -> Event {
    logged(kind, second, json!({"id": id, "body": format!("{id}{second}")}))
}

/// The events in every order, each in a run of its own, with the letters at the end.
fn in_every_order(events: &[Event]) -> Vec<(Vec<String>, Vec<String>)> {
    let mut orders = vec![Vec::new()];
    for event in events {
        let with_it = |order: Vec<_>| {
            (0..=order.len()).map(move |at| [&order[..at], &[event], &order[at..]].concat())
        };
        orders = orders.into_iter().flat_map(with_it).collect();
    }
    let run = |order: Vec<&Event>| {
        let mut history = History::new(&NOTES.replace("INT64", "STRING(1)"), LOWERED);
        let letters = order.iter().map(|event| history.run(&[event])).last().unwrap();
        (history.rows("notes"), letters)
    };
    orders.into_iter().map(run).collect()
}

#[test]
fn no_change_of_a_second_row_overwrites_or_hides_the_first() {
    let events = [cased("INSERT", 1, "a"), cased("INSERT", 2, "A"), cased("UPDATE-INSERT", 3, "A")];
    for (rows, letters) in in_every_order(&events) {
        let waiting = if rows == ["a|a1"] { 2 } else { 1 };
        assert!(rows == ["a|a1"] || rows == ["a|A3"], "{rows:?}");
        assert_eq!(letters, [format!("{waiting} retry key_waits notes")]);
    }
}

#[test]
fn the_delete_of_a_second_row_leaves_the_first() {
    let events = [cased("INSERT", 1, "a"), cased("INSERT", 2, "A"), cased("DELETE", 3, "A")];
    let outcomes = in_every_order(&events);
    for (rows, letters) in &outcomes {
        assert!(
            rows == &["a|a1"] || letters == &["1 retry key_waits notes"],
            "{rows:?} {letters:?}"
        );
    }
    assert!(outcomes.iter().any(|(_, letters)| letters.is_empty()));
}

#[test]
fn rows_that_have_one_key_in_turn_arrive_in_any_order() {
    let events = [
        cased("INSERT", 1, "a"),
        cased("DELETE", 2, "a"),
        cased("INSERT", 3, "A"),
        cased("INSERT", 1, "a"),
    ];
    for outcome in in_every_order(&events) {
        assert_eq!(outcome, (vec!["a|A3".into()], vec![]));
    }
}

#[test]
fn a_delete_under_another_spelling_is_not_dropped() {
    let mut history = History::new(&NOTES.replace("INT64", "STRING(1)"), LOWERED);
    history.run(&[&cased("INSERT", 1, "a").at_lsn(1)]);
    history.run(&[&cased("UPDATE", 2, "A").at_lsn(2)]);
    assert_eq!(history.run(&[&cased("DELETE", 3, "A").at_lsn(3)]), ["2 retry key_waits notes"]);
}

#[test]
fn a_row_that_returns_at_its_deletes_position_is_not_overwritten() {
    let mut history = History::new(&NOTES.replace("INT64", "STRING(1)"), LOWERED);
    let (left, back) = (cased("UPDATE-DELETE", 5, "a"), cased("UPDATE-INSERT", 5, "a"));
    assert_ne!(history.run(&[&left, &back, &cased("INSERT", 7, "A")]), NONE);
    assert_ne!(history.rows("notes"), ["a|A7"]);
}

#[test]
fn only_a_shadow_that_needs_a_key_history_gains_one() {
    let shadow = "CREATE TABLE shadow_notes (id STRING(1) NOT NULL, timestamp INT64, \
        log_file STRING(MAX), log_position INT64) PRIMARY KEY (id);";
    let mut history = History::new(&(NOTES.replace("INT64", "STRING(1)") + shadow), "");
    history.run(&[&cased("INSERT", 1, "a")]);
    assert_eq!(history.rows("shadow_notes"), ["a|1735689601|bin.000001|100"]);

    history.set(LOWERED);
    history.keep_rows();
    assert_eq!(history.run(&[&cased("UPDATE-INSERT", 2, "a")]), NONE);
    // The digest outlives a release, so this is its golden form.
    let stored = r#"a|1735689602|bin.000001|200|{"owner":[3,16629034431890738719]}"#;
    assert_eq!(history.rows("shadow_notes"), [stored]);
    assert_eq!(history.run(&[&cased("UPDATE-INSERT", 3, "A")]), ["1 retry key_waits notes"]);
    assert_eq!(history.rows("notes"), ["a|a2"]);
}

#[test]
fn a_later_backfill_replaces_a_row_only_if_it_is_known_to_be_the_same() {
    let row = |second, body| backfilled(second, json!({"id": "a", "body": body}));
    let ddl = NOTES.replace("INT64", "STRING(1)");
    let mut keyed = History::new(&ddl, LOWERED);
    keyed.run(&[&row(1, "old")]);
    assert_eq!(keyed.run(&[&row(9, "new")]), NONE);
    assert_eq!(keyed.rows("notes"), ["a|new"]);

    let mut unkeyed = History::new(&ddl, "");
    unkeyed.run(&[&keyless(row(1, "old"))]);
    assert_eq!(unkeyed.run(&[&keyless(row(DAY, "new"))]), ["1 retry key_waits notes"]);
    unkeyed.set("tables.notes.source_key = ['id']");
    assert_eq!(unkeyed.run(&[]), NONE);
    assert_eq!(unkeyed.rows("notes"), ["a|new"]);
}

#[test]
fn a_keyless_table_takes_one_backfill_with_its_twins_and_the_log_after_it() {
    let mut history = History::new(KEYLESS, SYNTHETIC);
    let first = [1, 2].map(|second| keyless(backfilled(100 + second, body("a"))));
    let later = keyless(logged("INSERT", 200, body("a")));
    for _ in 0..2 {
        assert_eq!(history.run(&[&first[0], &first[1], &later]), NONE);
    }
    let (again, earlier) = (backfilled(DAY, body("a")), logged("INSERT", 99, body("a")));
    assert_eq!(history.run(&[&keyless(again), &keyless(earlier)]), ["2 severe may_repeat notes"]);
    assert_eq!(history.rows("notes").len(), 3);

    history.set(&format!("{SYNTHETIC}tables.notes.allow_duplicates = true"));
    history.run(&[&keyless(backfilled(2 * DAY, body("a")))]);
    assert_eq!(history.rows("notes").len(), 4);
}

#[test]
fn a_backfill_does_not_repeat_a_row_that_the_log_gave_and_the_history_keeps_its_form() {
    let mut history = History::new(KEYLESS, SYNTHETIC);
    history.run(&[&keyless(logged("INSERT", 1, body("a")))]);
    let rows = ["a", "b"].map(|text| keyless(backfilled(9, body(text))));
    assert_eq!(history.run(&[&rows[0], &rows[1]]), ["1 severe may_repeat notes"]);
    assert_eq!(history.rows("notes").len(), 2);

    let claims = std::fs::read_dir(history.project.path("test-state/claims")).unwrap().flatten();
    let saved = claims.filter(|file| file.file_name().to_string_lossy().starts_with("keyless-"));
    let saved: Vec<_> = saved.map(|file| std::fs::read_to_string(file.path()).unwrap()).collect();
    assert_eq!(saved, [include_str!("../golden/keyless-1.json").trim_end()]);
}

#[test]
fn rows_from_before_the_job_are_not_added_again() {
    let mut history = History::new(KEYLESS, SYNTHETIC);
    let own = keyless(logged("INSERT", 10, body("a")));
    history.run(&[&own]);
    std::fs::remove_dir_all(history.project.path("test-state/claims")).unwrap();
    let [before, after] = [9, 11].map(|second| keyless(logged("INSERT", second, body("b"))));
    assert_eq!(history.run(&[&own, &before, &after]), ["1 severe may_repeat notes"]);
    assert_eq!(history.rows("notes").len(), 2);
}

#[test]
fn an_event_without_a_uuid_is_known_by_its_position_and_values() {
    let mut event = keyless(logged("INSERT", 1, body("a")));
    event.0["uuid"] = Json::Null;
    let mut history = History::new(KEYLESS, SYNTHETIC);
    history.run(&[&event]);
    assert_eq!(history.run(&[&event.clone().read_at(9)]), NONE);
    assert_eq!(history.rows("notes").len(), 1);
    assert_eq!(
        History::new(KEYLESS, SYNTHETIC).run(&[&event, &event]),
        ["2 severe keys_meet notes"]
    );
}

#[test]
fn a_delete_does_not_hide_another_row_under_its_key() {
    let ddl = NOTES.replace("INT64", "NUMERIC");
    let row = |kind, second, id: &str| logged(kind, second, json!({"id": id, "body": id}));
    let (one, other) = (row("INSERT", 1, "1.1"), row("INSERT", 3, "1.10"));
    let mut together = History::new(&ddl, "");
    assert_eq!(together.run(&[&one, &other, &row("DELETE", 4, "1.10")]), NONE);
    assert_eq!(together.rows("notes"), ["1.1|1.1"]);

    let mut in_turn = History::new(&ddl, "");
    assert_eq!(in_turn.run(&[&one, &row("DELETE", 2, "1.1"), &other]), NONE);
    assert_eq!(in_turn.rows("notes"), ["1.1|1.10"]);
}

#[test]
fn a_row_that_is_inserted_while_the_backfill_runs_goes_in_once() {
    let copy = keyless(backfilled(1, body("b")));
    let [insert, other] = ["b", "c"].map(|text| keyless(logged("INSERT", 5, body(text))));
    let start = keyless(backfilled(1, body("a")));
    for order in [[&start, &copy, &insert], [&start, &insert, &copy], [&insert, &start, &copy]] {
        let mut history = History::new(KEYLESS, SYNTHETIC);
        history.run(&order);
        assert_eq!(history.run(&[&other]), ["1 severe may_repeat notes"]);
        assert_eq!(history.rows("notes").len(), 3);
    }
}

#[test]
fn a_busy_keyless_table_takes_its_backfill_and_its_log_in_either_order() {
    let row = |number: i64| body(&number.to_string());
    let copies: Vec<_> =
        (0..3_000).map(|at| keyless(backfilled(10 + at / 1_000, row(at)))).collect();
    let inserts = (0..3_000).map(|at| keyless(logged("INSERT", 10 + at / 100, row(-1 - at))));
    let inserts: Vec<_> = inserts.collect();
    for order in [[&copies, &inserts], [&inserts, &copies]] {
        let mut history = History::new(KEYLESS, SYNTHETIC);
        for events in order {
            assert_eq!(history.run(&Vec::from_iter(events)), NONE);
        }
        let repeat = keyless(logged("INSERT", 11, row(2_999)));
        assert_eq!(history.run(&[&repeat]), ["1 severe may_repeat notes"]);
    }
}

#[test]
fn a_keyless_backfill_goes_on_after_a_reset_and_beside_another_shards_rows() {
    let ddl = KEYLESS.replace("body", "shard STRING(9), body");
    let project = super::job::project(&ddl, "", &[]);
    let run = |job: &str, database: &str, text: &str| {
        let file = pipeline(
            super::job::EMBEDDED,
            &format!("{SYNTHETIC}shard_column = 'shard'\nmerge_schemas = true"),
        );
        project.write(
            "p.toml",
            file.replace("'test'", &format!("'{job}'")).replace("'input'", &format!("'{job}'")),
        );
        let event = keyless(backfilled(1, body(text))).with("database", database);
        project.write(&format!("{job}/{text}.jsonl"), event.0.to_string());
        project.run(&["run", "p.toml"]).expect(0);
    };
    run("east", "a", "one");
    project.run(&["reset", "p.toml"]).expect(0);
    run("east", "a", "two");
    run("west", "b", "three");
    assert_eq!(super::job::rows(&project, "target.db", "notes").len(), 3);
}
