//! Tables whose shadows cannot have the usual name.

use super::binding::{alter, call, rows, tables};
use super::rig::deliver;
use super::running::{NOTE, NOTES, project};
use crate::postgres::{Database, Migration};
use crate::support::Spanner;

#[test]
fn a_users_table_with_the_prefix_arrives_and_outlasts_a_cleanup() {
    let own = ["shadow_notes", "shadow_alone"];
    let ddl = own.map(|name| NOTES.replace("notes", name)).concat();
    let project = project(&format!("{NOTES}{ddl}"), "");
    deliver(&project, NOTE, [(2, "1|new")]);
    own.iter().for_each(|name| deliver(&project, &format!("{name}(id|text)"), [(3, "5|own")]));
    call(&project, "run").expect(0);
    deliver(&project, NOTE, [(1, "1|old")]);
    call(&project, "run").expect(0);
    call(&project, "cleanup --yes").expect(0);
    assert_eq!(tables(&project), ["notes", "shadow_alone", "shadow_notes", "spanferry_jobs"]);
    assert_eq!(rows(&project, "notes"), ["1|new"]);
    assert_eq!(own.map(|name| rows(&project, name)), [["5|own"]; 2]);
}

#[test]
fn two_tables_never_share_a_shadow() {
    let [dotted, flat] = ["a.b", "a__b"].map(|name| NOTES.replace("notes", name));
    let mapping = "mapping.tables.b.rename = 'a.b'";
    let project = project(&format!("CREATE SCHEMA a; {dotted}{flat}"), mapping);
    deliver(&project, "b(id|text)", [(2, "1|dot")]);
    call(&project, "run").expect(0);
    deliver(&project, "a__b(id|text)", [(1, "1|bar")]);
    call(&project, "run").expect(0);
    assert_eq!([rows(&project, "a.b"), rows(&project, "a__b")], [["1|dot"], ["1|bar"]]);
}

#[test]
fn a_later_table_does_not_take_anothers_shadow() {
    let flat = NOTES.replace("notes", "a__b");
    let project = project(&flat, "");
    deliver(&project, "a__b(id|text)", [(2, "1|new")]);
    call(&project, "run").expect(0);
    project
        .write("schema.sql", format!("{flat} CREATE SCHEMA a; {}", NOTES.replace("notes", "a.b")));
    deliver(&project, "a__b(id|text)", [(1, "1|old")]);
    let refusal = call(&project, "run").expect(2).says("could be the shadow of").stderr;
    let spare = refusal.split("` for `a.b`").next().unwrap().rsplit('`').next().unwrap();
    let columns = "id INT64 NOT NULL, timestamp INT64, log_file STRING(MAX), log_position INT64";
    alter(&project, &format!("CREATE TABLE {spare} ({columns}) PRIMARY KEY (id)"));
    call(&project, "run").expect(0);
    assert_eq!(rows(&project, "a__b"), ["1|new"]);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn long_names_with_one_start_fit_the_postgresql_dialect() {
    let names = ["a", "b"].map(|end| format!("{}{end}", "long_name_".repeat(6)));
    let each = |sql: &str| names.each_ref().map(|name| sql.replace("{}", name)).concat();
    let source = Database::create(&each(
        "CREATE TABLE {} (log_row int PRIMARY KEY, n int); INSERT INTO {} VALUES (1, 0);",
    ));
    let it = Migration::between(source, Spanner::create_postgresql(""));
    it.call("schema --apply").expect(0);
    it.run();
    it.source.execute(&each("UPDATE {} SET n = 1;"));
    it.run();
    names.iter().for_each(|name| it.assert_same(&format!("SELECT log_row, n FROM {name}")));
    it.call("cleanup --yes").expect(0);
    let tables =
        "SELECT table_name FROM information_schema.tables WHERE table_schema = 'public' ORDER BY 1";
    assert_eq!(it.target.rows(tables), names);
}
