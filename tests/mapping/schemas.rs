//! Tables of one name in several schemas of the source.

use serde_json::json;

use super::job::{EMBEDDED, event, outcomes, pipeline, project, rows};
use crate::postgres::{Database, Migration};
use crate::support::{Project, Spanner};

const DDL: &str = "CREATE TABLE t (id INT64, name STRING(9)) PRIMARY KEY (id);
    CREATE TABLE other (id INT64, name STRING(9)) PRIMARY KEY (id)";
const RUN: &[&str] = &["run", "p.toml"];

/// A job that has applied a row of `a.t`, and has yet to read a newer one of `b.t` with its key.
fn second_schema(ddl: &str) -> Project {
    let project = project(ddl, "", &[event("a.t", "INSERT", 1, json!({"id": 1, "name": "a"}))]);
    assert_eq!(outcomes(&project, RUN, 0), [1, 0, 0, 0, 0]);
    project.write("input/b.jsonl", event("b.t", "INSERT", 2, json!({"id": 1, "name": "b"})));
    project
}

#[test]
fn a_second_schema_stops_the_job_until_the_mapping_places_it() {
    for (mapping, t, other) in [
        ("tables.'b.t'.rename = 'other'", &["1|a"], &["1|b"][..]),
        ("tables.'b.t'.rename = 't'", &["1|b"], &[]),
        ("merge_schemas = true", &["1|b"], &[]),
        ("drop_tables = ['a.*']", &["1|b"], &[]),
    ] {
        let project = second_schema(DDL);
        let error = project.run(RUN).expect(2).stderr;
        assert!(error.contains("`t` takes the rows of `a.t`, and those of `b.t`"), "{error}");
        assert_eq!(rows(&project, "target.db", "t"), ["1|a"]);

        project.write("p.toml", pipeline(EMBEDDED, mapping));
        assert_eq!(outcomes(&project, RUN, 0), [2, 0, 0, 0, 0], "{mapping}");
        assert_eq!(rows(&project, "target.db", "t"), t);
        assert_eq!(rows(&project, "target.db", "other"), other);
    }
}

#[test]
fn names_that_fold_together_and_second_streams_stop_the_job() {
    let second = |table| event(table, "INSERT", 2, json!({"id": 1, "name": "b"}));
    let west = second("a.t").replace("streams/shop", "streams/west");
    for (mapping, event, named) in [
        ("", second("a.T"), "`a.T`"),
        ("merge_schemas = true", second("b.T"), "`b.T`"),
        ("", second("A.t"), "`A.t`"),
        ("", west.clone(), "streams/west`"),
        ("shard_column = 'name'", second("b.t"), "`b.t`"),
    ] {
        let project = second_schema(DDL);
        project.write("p.toml", pipeline(EMBEDDED, mapping));
        project.write("input/b.jsonl", event);
        let error = project.run(RUN).expect(2).stderr;
        assert!(error.contains(&format!("{named} would overwrite them")), "{error}");
        assert_eq!(rows(&project, "target.db", "t"), ["1|a"]);
    }

    let project = second_schema(DDL);
    project.write("input/b.jsonl", west);
    let renamed = "path = 'input'\nstream_name = 'projects/1/locations/l/streams/shop'";
    project.write("p.toml", pipeline(EMBEDDED, "").replace("path = 'input'", renamed));
    assert_eq!(outcomes(&project, RUN, 0), [2, 0, 0, 0, 0]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn live_tables_whose_names_fold_together_never_both_arrive() {
    let source = Database::create(
        r#"CREATE TABLE t (id int PRIMARY KEY, name text); INSERT INTO t VALUES (1, 'a');
           CREATE TABLE "T" (id int PRIMARY KEY, name text); INSERT INTO "T" VALUES (2, 'b')"#,
    );
    let it = Migration::between(source, Spanner::create(DDL));
    it.call("run").expect(2).says("would overwrite them");
    assert!(it.target.rows("SELECT id FROM t").len() < 2);
}

#[test]
fn two_schemas_in_one_file_never_both_arrive() {
    let events = [("a.t", 1), ("b.t", 2)];
    let events = events.map(|(table, id)| event(table, "INSERT", id, json!({"id": id})));
    let project = project(DDL, "", &events);
    project.run(&["run", "p.toml", "--workers", "2"]).expect(2);
    assert!(rows(&project, "target.db", "t").len() < 2);
}

#[test]
fn a_schema_with_a_table_of_its_own_claims_no_other() {
    let named = "CREATE SCHEMA b; CREATE TABLE b.t (id INT64, name STRING(9)) PRIMARY KEY (id)";
    let project = second_schema(&format!("{DDL}; {named}"));
    assert_eq!(outcomes(&project, RUN, 0), [2, 0, 0, 0, 0]);
    assert_eq!(rows(&project, "target.db", "t"), ["1|a"]);
    assert_eq!(rows(&project, "target.db", "b.t"), ["1|b"]);
}

#[test]
fn namesakes_that_the_target_lacks_are_only_letters() {
    let events = ["a.gone", "b.gone"].map(|table| event(table, "INSERT", 1, json!({"id": 1})));
    assert_eq!(outcomes(&project(DDL, "", &events), RUN, 3), [0, 0, 0, 2, 0]);
}

#[test]
fn a_reset_frees_the_table() {
    let project = second_schema(DDL);
    std::fs::remove_file(project.path("input/events.jsonl")).unwrap();
    project.run(&["reset", "p.toml"]).expect(0);
    project.run(RUN).expect(0);
    assert_eq!(rows(&project, "target.db", "t"), ["1|b"]);
}

#[test]
fn a_claim_keeps_its_golden_name_and_form() {
    const CLAIM: &str = "test-state/claims/3989d60988198ae4350f2b1efaa6505e.json";
    let with_stream = include_str!("../golden/claim-1-stream.json").trim_end();
    assert_eq!(std::fs::read_to_string(second_schema(DDL).path(CLAIM)).unwrap(), with_stream);

    let golden = include_str!("../golden/claim-1.json").trim_end();
    let holder = project(DDL, "", &[event("a.t", "INSERT", 1, json!({"id": 1}))]);
    holder.write(CLAIM, golden);
    holder.run(RUN).expect(0);
    assert_eq!(std::fs::read_to_string(holder.path(CLAIM)).unwrap(), with_stream);

    let fresh = project(DDL, "", &[event("b.t", "INSERT", 2, json!({"id": 1, "name": "b"}))]);
    fresh.write(CLAIM, golden);
    assert!(fresh.run(RUN).expect(2).stderr.contains("`t` takes the rows of `a.t`"));
}
