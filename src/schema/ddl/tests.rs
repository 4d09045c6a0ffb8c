use super::*;
use crate::db::driver::{Action, Column, ForeignKey, Index, Kind};
use crate::model::KeyPart;

fn parts(columns: &[usize]) -> Vec<KeyPart> {
    columns.iter().map(|&column| KeyPart { column, descending: false }).collect()
}

/// A table whose first `key` columns are its key, and whose others are nullable.
fn table(name: &str, key: usize, columns: &[(&str, Kind)]) -> Table {
    let column = |(position, (name, kind)): (usize, &(&str, Kind))| Column {
        name: name.to_string(),
        kind: kind.clone(),
        nullable: position >= key,
        ..Column::default()
    };
    let columns = columns.iter().enumerate().map(column).collect();
    Table { name: name.into(), columns, key: parts(&Vec::from_iter(0..key)), ..Table::default() }
}

fn index(name: &str, unique: bool, columns: &[usize]) -> Index {
    Index { is_partial: false, name: name.into(), unique, parts: parts(columns), unsupported: None }
}

fn refers(column: usize, parent: &str, parent_column: &str) -> ForeignKey {
    ForeignKey {
        name: format!("to_{parent}"),
        columns: vec![column],
        parent: parent.into(),
        parent_columns: vec![parent_column.into()],
        on_delete: Action::Cascade,
        on_update: Action::NoAction,
    }
}

fn placed(table: Table) -> Placement {
    let place = |(position, column): (usize, &Column)| Placed {
        name: column.name.clone(),
        origin: Origin::Column(position),
    };
    let columns = table.columns.iter().enumerate().map(place).collect();
    Placement { name: table.name.clone(), columns, source: Arc::new(table), filtered: false }
}

fn sql(script: &Script) -> Vec<String> {
    let flat = |sql: &str| sql.split_whitespace().collect::<Vec<_>>().join(" ");
    script.statements.iter().map(|statement| flat(&statement.sql).replace(['`', '"'], "")).collect()
}

fn places(script: &Script, message: &str) -> Vec<String> {
    let notes = script.notes.0.iter().filter(|note| note.message.contains(message));
    notes.flat_map(|note| note.places.clone()).collect()
}

fn decimal(precision: u32, scale: u32) -> Kind {
    Kind::Decimal { precision: Some(precision), scale }
}

#[test]
fn types_and_unique_indexes_lose_nothing_in_either_dialect() {
    let columns = [("id", decimal(20, 0)), ("wide", decimal(65, 30)), ("doc", Kind::Json)];
    let mut table = table("sales.t", 1, &columns);
    table.indexes = vec![index("by_wide", true, &[1]), index("by_doc", false, &[2])];
    let tables = [placed(table)];
    let script = convert(&tables, &[], &Options::default());
    assert_eq!(
        sql(&script),
        [
            "CREATE SCHEMA IF NOT EXISTS sales",
            "CREATE TABLE sales.t ( id NUMERIC NOT NULL, wide STRING(MAX), doc JSON ) PRIMARY KEY (id)",
            "CREATE UNIQUE NULL_FILTERED INDEX sales.by_wide ON sales.t (wide)",
        ]
    );
    assert_eq!(
        places(&script, "(index)"),
        ["sales.t: by_doc (Spanner cannot index a column's type)"]
    );
    let options = Options { dialect: Dialect::PostgreSql, ..Options::default() };
    assert_eq!(
        sql(&convert(&tables, &[], &options))[1..],
        [
            "CREATE TABLE sales.t ( id character varying(2621440) NOT NULL, \
             wide character varying(2621440), doc jsonb, PRIMARY KEY (id) )",
            "CREATE UNIQUE INDEX by_wide ON sales.t (wide) WHERE wide IS NOT NULL",
        ]
    );
}

#[test]
fn clashing_and_odd_index_names_are_replaced() {
    let tables = ["a", "b"].map(|name| {
        let mut table = table(name, 1, &[("id", Kind::Int), ("n", Kind::Int)]);
        table.indexes = ["by_n", "A", "x;--y"].map(|name| index(name, false, &[1])).into();
        placed(table)
    });
    let script = convert(&tables, &[], &Options::default());
    let names: Vec<_> = script.statements[2..].iter().map(|statement| &statement.creates).collect();
    assert_eq!(names, ["by_n", "a_A", "a_x___y", "b_by_n", "b_A", "b_x___y"]);
}

#[test]
fn interleaving_puts_parents_first_and_leaves_a_cycle_its_foreign_key() {
    let mut child = table("a", 2, &[("id", Kind::Int), ("line", Kind::Int)]);
    child.foreign_keys = vec![refers(0, "b", "id")];
    let [mut one, mut other] = ["b", "c"].map(|name| table(name, 1, &[("id", Kind::Int)]));
    one.foreign_keys = vec![refers(0, "c", "id")];
    other.foreign_keys = vec![refers(0, "b", "id")];
    let options = Options { interleave: true, ..Options::default() };
    assert_eq!(
        sql(&convert(&[child, one, other].map(placed), &[], &options)),
        [
            "CREATE TABLE c ( id INT64 NOT NULL ) PRIMARY KEY (id)",
            "CREATE TABLE b ( id INT64 NOT NULL ) PRIMARY KEY (id), \
             INTERLEAVE IN PARENT c ON DELETE CASCADE",
            "CREATE TABLE a ( id INT64 NOT NULL, line INT64 NOT NULL ) PRIMARY KEY (id, line), \
             INTERLEAVE IN PARENT b ON DELETE CASCADE",
            "ALTER TABLE c ADD CONSTRAINT to_b FOREIGN KEY (id) REFERENCES b (id) ON DELETE CASCADE",
        ]
    );
}

#[test]
fn a_foreign_key_that_would_refuse_the_sources_rows_is_reported() {
    let parent = table("p", 1, &[("id", Kind::Int), ("group", Kind::Int)]);
    let mut child = table("c", 1, &[("id", Kind::Int), ("n", decimal(20, 0))]);
    child.foreign_keys = vec![refers(0, "p", "group"), refers(1, "p", "id"), refers(0, "q", "id")];
    let script = convert(&[parent, child].map(placed), &[], &Options::default());
    assert_eq!(script.statements.len(), 2);
    assert_eq!(
        places(&script, "(foreign key)"),
        [
            "c: to_p (the columns that it refers to are not unique)",
            "c: to_p (its columns and its parent's differ in type)",
            "c: to_q (its parent is not migrated)",
        ]
    );
}

#[test]
fn the_shard_leads_every_key() {
    let mut table = table("t", 1, &[("id", Kind::Int), ("boss", Kind::Int)]);
    table.indexes = vec![index("one_each", true, &[1])];
    table.foreign_keys = vec![refers(1, "t", "id")];
    let mut placement = placed(table);
    placement.columns.push(Placed { name: "shard".into(), origin: Origin::Shard });
    assert_eq!(
        sql(&convert(&[placement], &[], &Options::default())),
        [
            "CREATE TABLE t ( id INT64 NOT NULL, boss INT64, shard STRING(50) NOT NULL ) \
             PRIMARY KEY (shard, id)",
            "CREATE UNIQUE NULL_FILTERED INDEX one_each ON t (shard, boss)",
            "ALTER TABLE t ADD CONSTRAINT to_t FOREIGN KEY (shard, boss) REFERENCES t (shard, id) \
             ON DELETE CASCADE",
        ]
    );
}
