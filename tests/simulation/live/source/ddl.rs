//! Changes of the schema, and statements that change rows without logging them.

use std::sync::Arc;

use fastrand::Rng;
use spanferry::internal::db::driver::{Column, Table as Definition};
use spanferry::internal::model::{Engine, Value};

use super::database::{Database, Table};
use super::schema;

/// Columns come and go under this one name, so that one is often dropped and added again.
const EXTRA: &str = "x";

/// What MySQL's driver makes of a statement in the log.
#[derive(Clone, Default)]
pub struct Ddl {
    pub statement: String,
    pub rewritten: Vec<String>,
    pub dropped: Vec<(String, String)>,
}

impl Ddl {
    fn keeping_values(statement: String) -> Self {
        Self { statement, ..Self::default() }
    }

    fn rewriting(table: &str, statement: String) -> Self {
        Self { statement, rewritten: vec![table.to_owned()], dropped: Vec::new() }
    }
}

/// `serial` is a number that has not been used before.
pub fn create_table(random: &mut Rng, engine: Engine, database: &mut Database, serial: u64) -> Ddl {
    let definition = Arc::new(schema::table(random, engine, database, serial));
    let statement = schema::describe(&definition);
    let table = Table { definition, rows: Default::default() };
    database.tables.insert(table.definition.name.clone(), Arc::new(table));
    Ddl::keeping_values(statement)
}

/// Alters or drops a table, unless the statement that it thinks of does not suit it.
pub fn alter(
    random: &mut Rng,
    database: &mut Database,
    name: &str,
    serial: u64,
    may_drop: bool,
) -> Option<Ddl> {
    let is_leaf = database.references(name).is_empty();
    let is_last = database.tables.len() == 1;
    let Table { definition, rows } = database.table_mut(name);
    let (table, alter) = (Arc::make_mut(definition), format!("ALTER TABLE {name}"));
    match (random.u8(..8), table.position(EXTRA)) {
        (0..=3, None) => {
            let default = random.bool().then_some(serial as i64);
            let column = schema::number(EXTRA, true);
            table.columns.push(Column { default: default.map(|it| it.to_string()), ..column });
            rows.values_mut().for_each(|row| row.push(default.map_or(Value::Null, Value::Int)));
            Some(match default {
                Some(value) => Ddl::rewriting(name, format!("{alter} ADD x DEFAULT {value}")),
                None => Ddl::keeping_values(format!("{alter} ADD x")),
            })
        }
        (0..=3, Some(at)) if may_drop => {
            table.columns.remove(at);
            rows.values_mut().for_each(|row| _ = row.remove(at));
            revise(table, serial);
            let dropped = vec![(name.to_owned(), EXTRA.to_owned())];
            Some(Ddl { dropped, ..Ddl::keeping_values(format!("{alter} DROP x")) })
        }
        (4 | 5, _) => {
            let at = table.position("v")?;
            rows.retain(|_, _| !is_leaf || random.u8(..4) > 0);
            rows.values_mut().for_each(|row| row[at] = Value::Int(-(serial as i64)));
            revise(table, serial);
            Some(Ddl::rewriting(name, format!("RENAME TABLE {name}_new TO {name}")))
        }
        (6, _) if may_drop => {
            // One within the key may be the target's interleaving, which cannot be undone.
            let key = table.foreign_keys.pop_if(|key| key.columns[0] >= table.key.len())?;
            Some(Ddl::rewriting(name, format!("{alter} DROP CONSTRAINT {}", key.name)))
        }
        (7, _) if may_drop && is_leaf && !is_last => {
            database.tables.remove(name);
            Some(Ddl::keeping_values(format!("DROP TABLE {name}")))
        }
        _ => None,
    }
}

/// PostgreSQL logs no DDL, so its catalog tells when values have changed.
fn revise(table: &mut Definition, serial: u64) {
    if table.engine == Engine::Postgres {
        table.revision = serial.to_string();
    }
}
