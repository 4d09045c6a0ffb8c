//! Every type goes there and comes back unchanged, with a key and without.

use super::{cut_over, cutback};
use crate::mysql::values::{CASES, MARIADB_CASES, MYSQL_CASES};
use crate::postgres::values::VALUES;
use crate::schema::rig::{Dialect, Engine, Source};

/// `columns` are types with literals. Each table has a row of them and a row of `NULL`s, which the
/// application copies and then deletes.
fn there_and_back(engine: Engine, dialect: Dialect, types: &str, columns: &[(&str, String)]) {
    let all = || columns.iter().enumerate();
    let given = || all().filter(|(_, (_, value))| value != "DEFAULT");
    let definitions = String::from_iter(all().map(|(at, (kind, _))| format!(", c{at} {kind}")));
    let names = String::from_iter(given().map(|(at, _)| format!(", c{at}")));
    let values = String::from_iter(given().map(|(_, (_, value))| format!(", {value}")));
    let source = Source::new(engine, "SELECT 1");
    source.sql(types);
    for (table, key) in [("keyed", "PRIMARY KEY"), ("keyless", "")] {
        source.sql(&format!(
            "CREATE TABLE {table} (id INT {key}{definitions});
             INSERT INTO {table} (id{names}) VALUES (1{values}); INSERT INTO {table} (id) VALUES (2)"
        ));
    }
    // `json` and MariaDB's `JSON` keep their spaces, and Spanner does not.
    let shown = String::from_iter(all().map(|(at, (kind, _))| match *kind {
        "json" => format!(", c{at}::jsonb"),
        "JSON" if engine == Engine::MariaDb => format!(", JSON_COMPACT(c{at})"),
        _ if engine == Engine::Postgres || kind.contains("FLOAT") => format!(", c{at}"),
        _ => format!(", c{at}, HEX(c{at})"),
    }));
    let rows = |table: &str| source.sql(&format!("SELECT id % 10{shown} FROM {table} ORDER BY id"));
    let before = ["keyed", "keyless"].map(rows);
    let job = cut_over(&source, dialect, "");
    for table in ["keyed", "keyless"] {
        let computed = job.generated(table);
        let mut own = job.columns(table);
        own.retain(|it| it.starts_with('c') && !computed.contains(it));
        let own = own.join(", ");
        job.target.execute(&format!(
            "INSERT INTO {table} (id, {own}) SELECT id + 10, {own} FROM {table}"
        ));
        job.target.execute(&format!("DELETE FROM {table} WHERE id < 10"));
    }
    let reversed = job.call("reverse --json");
    assert_eq!(reversed.code, 0, "{}{}", reversed.stderr, job.letters());
    assert_eq!(reversed.json()["applied"], 8);
    assert_eq!(["keyed", "keyless"].map(rows), before);
    assert_eq!(source.sql("SELECT MIN(id) FROM keyless"), ["11"]);
    cutback(&job).expect(0);
}

fn mysql_types(engine: Engine, own: &[(&'static str, &str, &str)]) {
    // Only a lax session writes an `ENUM`'s empty value.
    let cases = CASES.iter().chain(own).filter(|(_, value, _)| *value != "'unknown'");
    let columns = Vec::from_iter(cases.map(|(kind, value, _)| (*kind, value.to_string())));
    there_and_back(engine, Dialect::GoogleSql, "SELECT 1", &columns);
}

#[test]
#[ignore = "needs MySQL and the Spanner emulator"]
fn every_type_of_mysql() {
    mysql_types(Engine::MySql, &MYSQL_CASES[..1]);
}

#[test]
#[ignore = "needs MariaDB and the Spanner emulator"]
fn every_type_of_mariadb() {
    mysql_types(Engine::MariaDb, MARIADB_CASES);
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn every_type_of_postgresql_through_both_dialects() {
    let types = "CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE DOMAIN moods AS mood[];
        CREATE TYPE pair AS (n int, t text)";
    // A `NULL` among strings stops the emulator once a change stream watches its table.
    let cases = VALUES.iter().map(|(kind, value, _)| (*kind, value.replace("ok,NULL", "ok")));
    let more = [("uuid", "123e4567-e89b-12d3-a456-426614174000"), ("bigint[]", "{1,NULL}")];
    let cases = cases.chain(more.map(|(kind, value)| (kind, value.to_owned())));
    let columns = Vec::from_iter(cases.map(|(kind, value)| (kind, format!("'{value}'"))));
    for dialect in crate::schema::rig::DIALECTS {
        there_and_back(Engine::Postgres, dialect, types, &columns);
    }
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_mapping_is_undone() {
    let source = Source::new(
        Engine::Postgres,
        "CREATE SCHEMA crm; CREATE TABLE crm.people (id uuid PRIMARY KEY, zip text, hash text DEFAULT 'none',
            wakes time, waits interval, flag smallint, blob bytea, score numeric(6,2),
            shout text GENERATED ALWAYS AS (zip || '!') STORED);
         INSERT INTO crm.people VALUES ('123e4567-e89b-12d3-a456-426614174000', 'a', 'secret', '08:15:30.5', '26:00', 1, '\\x00ff', 1.5)",
    );
    let mapping =
        "[mapping]\nspellings = { uuid = 'hex', time = 'timestamp', interval = 'microseconds' }
        [mapping.tables.people]
        rename = 'Folk'
        rename_columns = { zip = 'postal_code' }
        drop_columns = ['hash']
        computed = { label = \"'x' + zip\" }
        column_types = { flag = 'BOOL', blob = 'STRING(MAX)', score = 'FLOAT64' }
        column_rules = { blob = ['base64'] }";
    let job = cut_over(&source, Dialect::GoogleSql, mapping);
    job.target.execute("UPDATE Folk SET postal_code = 'b', label = 'xb', flag = FALSE WHERE TRUE");
    job.target.execute(
        "INSERT INTO Folk (id, postal_code, label, wakes, waits, flag, blob, score) VALUES
         ('00000000000000000000000000000001', 'c', 'xc', '0001-01-01T23:00:00Z', -1, TRUE, 'AQ==', 0.25)",
    );
    cutback(&job).expect(0);
    assert_eq!(
        source.sql("SELECT * FROM crm.people ORDER BY id"),
        [
            "00000000-0000-0000-0000-000000000001|c|none|23:00:00|-00:00:00.000001|1|\\x01|0.25|c!",
            "123e4567-e89b-12d3-a456-426614174000|b|secret|08:15:30.5|26:00:00|0|\\x00ff|1.50|b!"
        ]
    );
}
