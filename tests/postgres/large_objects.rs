//! Columns that refer to large objects.

use super::Migration;

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_bytes_arrive_and_follow_every_change() {
    let it = Migration::new(
        "CREATE EXTENSION lo; CREATE DOMAIN scan AS oid;
         CREATE TABLE t (id int PRIMARY KEY, body scan, pages lo[], number oid);
         INSERT INTO t VALUES (1, lo_from_bytea(0, 'abc'), ARRAY[lo_from_bytea(0, 'a'), NULL], 23);
         CREATE TABLE later (id int PRIMARY KEY, body oid)",
    );
    it.run();
    assert_eq!(it.target.rows("SELECT * FROM t"), [r#"1|YWJj|["YQ==",null]|23"#]);
    it.source.execute(
        "SELECT lo_put(body, 0, 'x') FROM t; INSERT INTO later VALUES (1, lo_from_bytea(0, 'abc'))",
    );
    it.call("check").says("refers to large objects");
    it.run();
    assert_eq!(it.target.rows("SELECT body FROM t"), ["eGJj"]);
    assert_eq!(it.target.rows("SELECT body FROM later"), ["YWJj"]);
    it.call("verify").expect(0);
    it.source.execute("SELECT lo_unlink(pages[1]) FROM t");
    it.call("run").expect(3);
    it.project.run(&["dlq", "show", "pipeline.toml"]).says("the large object is gone");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_following_job_notices_a_columns_first_object() {
    let it = Migration::new("CREATE TABLE t (id int PRIMARY KEY, body oid)");
    let _job = it.follow();
    for (change, bytes) in [
        ("INSERT INTO t VALUES (1, lo_from_bytea(0, 'abc'))", "YWJj"),
        ("SELECT lo_put(body, 0, 'x') FROM t", "eGJj"),
    ] {
        it.source.execute(change);
        crate::support::wait_for(change, || it.target.rows("SELECT body FROM t") == [bytes]);
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn an_object_whose_bytes_have_no_place_is_refused_by_name() {
    let it = Migration::new(
        "CREATE TYPE file AS (name text, body oid);
         CREATE TABLE t (id int PRIMARY KEY, attached file); INSERT INTO t VALUES (1, ('a', lo_create(0)))",
    );
    it.call("run").expect(1).says("`attached` refers to large objects");
}
