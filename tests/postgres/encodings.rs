//! Databases that do not store UTF-8.

use super::{Database, Migration};

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn a_byte_that_is_no_character_makes_a_letter_and_stops_nothing() {
    // In UTF-8, the bad bytes of WIN1252 would be a letter of the alphabet.
    for (encoding, good, bad) in [
        ("SQL_ASCII", "é", r"\351"),
        ("WIN1252", "€é", r"\303\201"),
        ("EUC_JP", "東京ｱ丂", r"\251\241"),
    ] {
        let insert = |n: u32| {
            format!(
                "INSERT INTO t VALUES (E'{n}{bad}', 'key'), ('{n}a', E'{bad}'), ('{n}{good}', '{good}');"
            )
        };
        let source = Database::create_with(
            &format!("ENCODING {encoding} TEMPLATE template0"),
            &format!(
                "CREATE TABLE t (k text PRIMARY KEY, body text CHECK (body <> E'x{bad}')); {}",
                insert(1)
            ),
        );
        let it = Migration::of(source, "page_rows = 1");
        assert_eq!(it.call("run --json").expect(3).json()["severe"], 2, "{encoding}");
        it.source.execute(&insert(2));
        assert_eq!(it.call("run --json").expect(3).json()["severe"], 4, "{encoding}");
        assert_eq!(
            it.target.rows("SELECT * FROM t ORDER BY k"),
            [1, 2].map(|n| format!("{n}{good}|{good}"))
        );
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn names_are_converted_and_a_bad_document_is_a_letter() {
    let source = Database::create_with(
        "ENCODING WIN1252 TEMPLATE template0",
        r#"CREATE TABLE t (id int PRIMARY KEY, "größe" text, document json)"#,
    );
    let it = Migration::of(source, "[mapping.tables.t]\nrename_columns = { 'größe' = 'size' }");
    it.run();
    it.source.execute(r#"INSERT INTO t VALUES (1, 'ß', '"é"'), (2, '', E'"\201"')"#);
    assert_eq!(it.call("run --json").expect(3).json()["severe"], 1);
    assert_eq!(it.target.rows("SELECT * FROM t"), [r#"1|ß|"é""#]);
}
