//! MySQL deletes a parent, logs nothing of its children, and inserts the parent again.

use serde_json::json;

use super::history::{DAY, Event, History, NONE, NOTES, backfilled, logged, note};
use super::job::{project, rows};

const LINES: &str = "
CREATE TABLE lines (id INT64 NOT NULL, line INT64 NOT NULL) PRIMARY KEY (id, line),
  INTERLEAVE IN PARENT notes ON DELETE CASCADE;
CREATE TABLE words (id INT64 NOT NULL, line INT64 NOT NULL, word INT64 NOT NULL)
  PRIMARY KEY (id, line, word), INTERLEAVE IN PARENT lines ON DELETE CASCADE;";
const TAGS: &str = "
CREATE TABLE tags (tag INT64 NOT NULL, id INT64, FOREIGN KEY (id) REFERENCES notes (id) ON DELETE CASCADE) PRIMARY KEY (tag);
CREATE TABLE votes (tag INT64 NOT NULL, vote INT64 NOT NULL) PRIMARY KEY (tag, vote),
  INTERLEAVE IN PARENT tags ON DELETE CASCADE;";

fn parent(kind: &str, second: i64) -> Event {
    logged(kind, second, note("a"))
}

fn line(kind: &str, second: i64) -> Event {
    logged(kind, second, json!({"id": 1, "line": 1})).of("lines", &["id", "line"])
}

fn tag(kind: &str, second: i64, id: u32) -> Event {
    logged(kind, second, json!({"tag": 1, "id": id})).of("tags", &["tag"])
}

fn vote(second: i64) -> Event {
    logged("INSERT", second, json!({"tag": 1, "vote": 1})).of("votes", &["tag", "vote"])
}

/// The events in seeded orders, cut into runs at random. Each comes with its last letters.
fn shuffles(ddl: &str, events: &[Event]) -> impl Iterator<Item = (History, Vec<String>)> {
    (0..12).map(move |seed| {
        let (mut random, mut events) = (fastrand::Rng::with_seed(seed), Vec::from_iter(events));
        random.shuffle(&mut events);
        let mut history = History::new(&format!("{NOTES}{ddl}"), "");
        let runs = events.chunks(random.usize(1..=events.len()));
        let letters = runs.map(|run| history.run(run)).last().unwrap();
        (history, letters)
    })
}

#[test]
fn an_older_row_at_any_depth_is_gone_or_has_a_letter_until_its_table_is_listed() {
    let word = logged("INSERT", 3, json!({"id": 1, "line": 1, "word": 1}))
        .of("words", &["id", "line", "word"]);
    let replaced =
        [parent("INSERT", 1), line("INSERT", 2), parent("DELETE", 4), parent("INSERT", 5)];
    let deeper = [&replaced[..], &[word, line("INSERT", 6)]].concat();
    for (events, table) in [(&replaced[..], "lines"), (&deeper, "words")] {
        for (mut history, letters) in shuffles(LINES, events) {
            assert!(!letters.is_empty() || history.rows(table).is_empty(), "{table} kept its row");
            history.set("unlogged_cascades = ['lines', 'words']");
            assert_eq!(history.run(&[]), NONE);
            assert_eq!((history.rows("notes").len(), history.rows(table).len()), (1, 0));
        }
    }
}

#[test]
fn a_row_that_a_cascade_took_may_come_again_before_its_own_parent() {
    let word = logged("INSERT", 3, json!({"id": 1, "line": 1, "word": 1}))
        .of("words", &["id", "line", "word"]);
    let mapping = "unlogged_cascades = ['lines', 'words']";
    let mut history = History::new(&format!("{NOTES}{LINES}"), mapping);
    for event in [&parent("DELETE", 4), &word, &word, &line("INSERT", 2), &word] {
        assert_eq!(history.run(&[event]), NONE);
    }
    assert_eq!(["notes", "lines", "words"].map(|table| history.rows(table).len()), [0; 3]);
}

#[test]
fn children_whose_deletes_are_logged_make_no_letter() {
    let events = [
        parent("INSERT", 1),
        line("INSERT", 2),
        line("DELETE", 3),
        parent("DELETE", 4),
        parent("INSERT", 5),
        tag("INSERT", 6, 1),
    ];
    for (history, letters) in shuffles(&format!("{LINES}{TAGS}"), &events) {
        assert_eq!(letters, NONE);
        assert_eq!(["notes", "lines", "tags"].map(|table| history.rows(table).len()), [1, 0, 1]);
    }
}

#[test]
fn a_child_that_is_inserted_again_waits_for_the_rows_below_it() {
    let mut history = History::new(&format!("{NOTES}{TAGS}"), "");
    history.run(&[&parent("INSERT", 1), &tag("INSERT", 2, 1), &vote(3)]);
    assert_ne!(
        history.run(&[&parent("DELETE", 4), &parent("INSERT", 5), &tag("INSERT", 6, 1)]),
        NONE
    );
    assert_eq!(history.run(&[&vote(7)]), NONE);
}

#[test]
fn a_move_that_comes_after_its_row_was_removed_with_children_is_a_letter() {
    let mut history =
        History::new(&format!("{NOTES}{TAGS}"), "unlogged_cascades = ['tags', 'votes']");
    let other = logged("INSERT", 1, json!({"id": 2}));
    history.run(&[&parent("INSERT", 1), &other, &tag("INSERT", 2, 1), &vote(3)]);
    assert_eq!(history.run(&[&parent("DELETE", 5)]), NONE);
    assert_eq!(history.run(&[&tag("UPDATE-INSERT", 4, 2)]), ["1 retry cascade_waits tags"]);
}

#[test]
fn discarding_the_delete_that_waits_keeps_the_new_row() {
    let lines = |events: [Event; 2]| events.map(|event| format!("{}\n", event.0));
    let first = lines([parent("INSERT", 1), line("INSERT", 2)]);
    let project = project(&format!("{NOTES}{LINES}"), "", &first);
    project.run(&["run", "p.toml"]).expect(0);
    let replace = lines([parent("DELETE", 4), logged("INSERT", 5, note("b"))]);
    project.write("input/later.jsonl", replace.concat());
    project.run(&["run", "p.toml"]).expect(3);
    let shown = project.run(&["dlq", "show", "p.toml"]).stdout;
    assert!(shown.contains("the letter of the DELETE, and no other"), "{shown}");
    project.run(&["dlq", "discard", "p.toml", "--reason", "cascade_waits"]);
    project.run(&["run", "p.toml"]).expect(0);
    assert_eq!(rows(&project, "target.db", "notes"), ["1|b"]);
    assert_eq!(rows(&project, "target.db", "lines"), ["1|1"]);
}

#[test]
fn a_child_does_not_pass_to_the_row_that_takes_its_parents_old_key() {
    let mut history = History::new(&format!("{NOTES}{TAGS}"), "unlogged_cascades = ['tags']");
    history.run(&[&parent("INSERT", 1), &tag("INSERT", 2, 1)]);
    let moved = logged("UPDATE-INSERT", 4, json!({"id": 2, "body": "a"}));
    let heir = logged("INSERT", 5, note("b"));
    let letters = history.run(&[&parent("UPDATE-DELETE", 4), &moved, &heir]);
    assert!(letters.iter().any(|it| it.ends_with("retry cascade_waits notes")), "{letters:?}");

    let followed = backfilled(DAY, json!({"tag": 1, "id": 2})).of("tags", &["tag"]);
    assert_eq!(history.run(&[&followed]), NONE);
    assert_eq!(history.rows("notes"), ["1|b", "2|a"]);
    assert_eq!(history.rows("tags"), ["1|2"]);
}

#[test]
fn a_late_child_does_not_pass_to_the_row_that_took_its_parents_old_key() {
    let moved = logged("UPDATE-INSERT", 4, json!({"id": 2, "body": "a"}));
    for (action, mapping) in
        [("CASCADE", ""), ("CASCADE", "unlogged_cascades = ['tags']"), ("NO ACTION", "")]
    {
        let mut history =
            History::new(&format!("{NOTES}{}", TAGS.replace("CASCADE", action)), mapping);
        history.run(&[&parent("INSERT", 1)]);
        history.run(&[&parent("UPDATE-DELETE", 4), &moved]);
        assert_eq!(history.run(&[&logged("INSERT", 5, note("b"))]), NONE);
        assert_eq!(
            history.run(&[&tag("INSERT", 2, 1)]),
            ["1 retry cascade_waits tags"],
            "{action}"
        );
        assert_eq!(history.rows("tags"), NONE);

        let followed = backfilled(DAY, json!({"tag": 1, "id": 2})).of("tags", &["tag"]);
        assert_eq!(history.run(&[&followed]), NONE);
        assert_eq!(history.rows("tags"), ["1|2"]);
    }
}

#[test]
fn a_late_grandchild_waits_too_and_a_child_of_the_new_row_does_not() {
    let mut history =
        History::new(&format!("{NOTES}{}", LINES.replace("CASCADE", "NO ACTION")), "");
    let taken = [parent("UPDATE-DELETE", 4), parent("INSERT", 5), line("INSERT", 6)];
    assert_eq!(history.run(&taken.each_ref()), NONE);
    let word = logged("INSERT", 3, json!({"id": 1, "line": 1, "word": 1}));
    let word = word.of("words", &["id", "line", "word"]);
    assert_eq!(history.run(&[&word]), ["1 retry cascade_waits words"]);
}

#[test]
fn a_delete_takes_no_child_that_the_session_file_says_the_source_keeps() {
    let key = |action| json!([{"ReferTableId": "t1", "OnDelete": action}]);
    let cases = [
        (key("CASCADE"), false),
        (key(""), false),
        (key("NO ACTION"), true),
        (key("SET NULL"), true),
        (json!(null), true),
    ];
    for (keys, is_kept) in cases {
        let tables = json!({"t1": {"Name": "notes"}, "t2": {"Name": "lines", "Schema": "shop", "ForeignKeys": keys}});
        let mut history = History::new(&format!("{NOTES}{LINES}"), "session_file = 's.json'");
        history
            .project
            .write("s.json", json!({"SrcSchema": tables, "SpSchema": tables}).to_string());
        history.run(&[&parent("INSERT", 1), &line("INSERT", 2)]);
        let letters = history.run(&[&parent("DELETE", 4)]);
        assert_eq!(
            letters,
            Vec::from_iter(is_kept.then_some("1 retry cascade_waits notes")),
            "{keys}"
        );
        assert_eq!(history.rows("lines").len(), usize::from(is_kept), "{keys}");
        assert_eq!(history.run(&[&line("DELETE", 3)]), NONE);
        assert_eq!(history.rows("notes"), NONE);
    }
}

/// The label's move ties all five changes into one commit, which has no old child to write back.
#[test]
fn a_new_child_outlasts_the_delete_of_the_row_whose_value_its_parent_takes_over() {
    let ddl = "CREATE TABLE owners (id INT64 NOT NULL, code STRING(9)) PRIMARY KEY (id);
        CREATE UNIQUE INDEX codes ON owners (code);
        CREATE TABLE pets (id INT64 NOT NULL, owner INT64, code STRING(9),
            FOREIGN KEY (owner) REFERENCES owners (id) ON DELETE CASCADE,
            FOREIGN KEY (code) REFERENCES owners (code) ON DELETE CASCADE) PRIMARY KEY (id);
        CREATE TABLE labels (id INT64 NOT NULL, pet INT64,
            FOREIGN KEY (pet) REFERENCES pets (id)) PRIMARY KEY (id);";
    let event =
        |kind, lsn: u32, table, row| logged(kind, lsn.into(), row).of(table, &["id"]).at_lsn(lsn);
    let owner = |kind, lsn, id: i64| event(kind, lsn, "owners", json!({"id": id, "code": "e"}));
    let pet =
        |kind, lsn, id: i64| event(kind, lsn, "pets", json!({"id": id, "owner": id, "code": "e"}));
    let label = |kind, lsn, pet: i64| event(kind, lsn, "labels", json!({"id": 1, "pet": pet}));
    let mut history = History::new(ddl, "");
    history.run(&[&owner("INSERT", 1, 4), &pet("INSERT", 2, 4), &label("INSERT", 3, 4)]);
    let (old_pet, old_owner) = (pet("DELETE", 4, 4), owner("DELETE", 5, 4));
    let (new_owner, new_pet) = (owner("INSERT", 6, 5), pet("INSERT", 7, 5));
    let moved = label("UPDATE", 8, 5);
    assert_eq!(history.run(&[&old_pet, &old_owner, &new_owner, &new_pet, &moved]), NONE);
    assert_eq!([history.rows("pets"), history.rows("labels")], [["5|5|e"], ["1|5"]]);
}
