//! Foreign keys between `char(n)` and other text.

use super::Migration;

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn both_ends_of_a_foreign_key_agree_on_padding() {
    let it = Migration::new(
        "CREATE TABLE states (code char(5) PRIMARY KEY); CREATE TABLE words (word text PRIMARY KEY);
         CREATE TABLE sizes (size char(3) PRIMARY KEY);
         CREATE TABLE t (id int PRIMARY KEY, loose varchar(5) REFERENCES states, short char(3) REFERENCES states,
             alike char(5) REFERENCES states, word char(4) REFERENCES words, size char(3) REFERENCES sizes);
         INSERT INTO states VALUES ('NY'); INSERT INTO words VALUES ('a'); INSERT INTO sizes VALUES ('S');
         INSERT INTO t VALUES (1, 'NY', 'NY', 'NY', 'a', 'S')",
    );
    it.run();
    it.source.execute(
        "INSERT INTO states VALUES ('TX'); INSERT INTO t VALUES (2, 'TX ', 'TX', 'TX', 'a', 'S')",
    );
    it.run();
    assert_eq!(
        it.target.rows("SELECT * FROM t ORDER BY id"),
        ["1|NY|NY|NY|a|S  ", "2|TX|TX|TX|a|S  "]
    );
    it.call("verify").expect(0);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn rows_that_arrived_padded_are_replaced_and_not_doubled() {
    let it = Migration::new(
        "CREATE TABLE states (code char(3) PRIMARY KEY); INSERT INTO states VALUES ('NY');
         CREATE TABLE towns (id int PRIMARY KEY, state varchar(3)); INSERT INTO towns VALUES (1, 'NY');
         CREATE TABLE taxes (state char(3) PRIMARY KEY REFERENCES states ON DELETE CASCADE);
         INSERT INTO taxes VALUES ('NY')",
    );
    it.run();
    assert_eq!(it.target.rows("SELECT * FROM states"), ["NY "]);
    it.source.execute("ALTER TABLE towns ADD FOREIGN KEY (state) REFERENCES states");
    it.run();
    for table in ["states", "taxes"] {
        assert_eq!(it.target.rows(&format!("SELECT * FROM {table}")), ["NY"]);
    }
    it.call("schema --apply").expect(0);
    it.call("verify").expect(0);
}
