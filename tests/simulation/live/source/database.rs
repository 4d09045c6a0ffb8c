//! Tables, and writes that keep their keys and foreign keys.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::sync::Arc;

use spanferry::internal::db::driver::{
    Action, Catalog, Column, ForeignKey, Table as Definition, is_own_table,
};
use spanferry::internal::model::{Row, Value};

pub type Cells = Vec<Value<'static>>;

#[derive(Clone)]
pub struct Table {
    pub definition: Arc<Definition>,
    /// By a number that a row keeps for life, and that no query shows.
    pub rows: BTreeMap<u64, Cells>,
}

/// It is cheap to clone, which is how a statement is rolled back and a backup is taken.
#[derive(Clone, Default)]
pub struct Database {
    pub tables: BTreeMap<String, Arc<Table>>,
}

/// An insert has no `before`, and a delete no `after`.
#[derive(Clone)]
pub struct Change {
    pub table: Arc<Definition>,
    pub before: Option<Cells>,
    pub after: Option<Cells>,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    Statement,
    /// A statement with foreign key checks off, which cascades nowhere.
    Unchecked,
    Cascade,
}

#[derive(Clone)]
pub struct Transaction {
    pub database: Database,
    pub changes: Vec<Change>,
}

/// The one collation ignores case and trailing spaces.
pub fn weight(text: &str) -> impl Iterator<Item = u8> {
    text.trim_end_matches(' ').bytes().map(|byte| byte.to_ascii_lowercase())
}

/// `None` if either is `NULL`.
pub fn compare(column: &Column, one: Value<'_>, other: Value<'_>) -> Option<Ordering> {
    match (one, other) {
        (Value::Null, _) | (_, Value::Null) => None,
        (Value::Int(one), Value::Int(other)) => Some(one.cmp(&other)),
        (Value::Text(one), Value::Text(other)) => Some(match column.collation {
            Some(_) => weight(one).cmp(weight(other)),
            None => one.cmp(other),
        }),
        _ => panic!("`{}` is compared between {one} and {other}", column.name),
    }
}

pub fn pick(cells: &Cells, columns: &[usize]) -> Cells {
    columns.iter().map(|&at| cells[at]).collect()
}

pub fn packed(cells: &Cells, columns: &[usize]) -> Row {
    Row::of(columns.iter().map(|&at| cells[at]))
}

impl Table {
    /// The rows whose `columns` equal `values`, as SQL compares them.
    pub fn matching<'a>(
        &'a self,
        columns: &'a [usize],
        values: &'a [Value<'a>],
    ) -> impl Iterator<Item = (u64, &'a Cells)> {
        let is_match = move |cells: &Cells| {
            columns.iter().zip(values).all(|(&at, &value)| {
                compare(&self.definition.columns[at], cells[at], value) == Some(Ordering::Equal)
            })
        };
        self.rows.iter().filter(move |(_, cells)| is_match(cells)).map(|(&id, cells)| (id, cells))
    }

    /// Where it has the columns that a foreign key refers to.
    pub fn referenced(&self, key: &ForeignKey) -> Vec<usize> {
        key.parent_columns.iter().map(|name| self.definition.position(name).unwrap()).collect()
    }

    /// Whether a row that it holds keeps to its `NOT NULL`s and unique keys.
    fn admits(&self, cells: &Cells) -> bool {
        let Definition { columns, key, indexes, .. } = &*self.definition;
        let keys = indexes.iter().map(|index| &index.parts).chain([key]);
        columns.iter().zip(cells).all(|(column, value)| column.nullable || !value.is_null())
            && keys.filter(|parts| !parts.is_empty()).all(|parts| {
                let columns: Vec<_> = parts.iter().map(|part| part.column).collect();
                self.matching(&columns, &pick(cells, &columns)).count() <= 1
            })
    }
}

impl Database {
    pub fn catalog(&self) -> Catalog {
        let tables = self.tables.values().map(|table| table.definition.clone());
        let tables = tables.filter(|table| !is_own_table(&table.name)).collect();
        Catalog { tables, ..Catalog::default() }
    }

    pub fn table_mut(&mut self, name: &str) -> &mut Table {
        Arc::make_mut(self.tables.get_mut(name).unwrap())
    }

    /// The foreign keys that refer to a table, each after the name of its own.
    pub fn references(&self, parent: &str) -> Vec<(String, ForeignKey)> {
        let keys = self.tables.iter().flat_map(|(name, table)| {
            table.definition.foreign_keys.iter().map(move |key| (name, key))
        });
        let keys = keys.filter(|(_, key)| key.parent == parent);
        keys.map(|(name, key)| (name.clone(), key.clone())).collect()
    }

    fn has_parents(&self, table: &Definition, cells: &Cells) -> bool {
        table.foreign_keys.iter().all(|key| {
            let (parent, values) = (&self.tables[&key.parent], pick(cells, &key.columns));
            values.iter().any(Value::is_null)
                || parent.matching(&parent.referenced(key), &values).count() > 0
        })
    }
}

impl Transaction {
    pub fn begin(database: Database) -> Self {
        Self { database, changes: Vec::new() }
    }

    /// Inserts, updates or deletes the row of that number. `None` if a constraint refuses it, after
    /// which the transaction must be dropped.
    pub fn write(&mut self, name: &str, id: u64, after: Option<Cells>, cause: Cause) -> Option<()> {
        let table = self.database.table_mut(name);
        let before = match &after {
            Some(cells) => table.rows.insert(id, cells.clone()),
            None => table.rows.remove(&id),
        };
        after.iter().all(|cells| table.admits(cells)).then_some(())?;
        let change = Change { table: table.definition.clone(), before, after, cause };
        self.changes.push(change.clone());
        if cause == Cause::Unchecked {
            return Some(());
        }
        self.cascade(&change)?;
        let row = self.database.tables[name].rows.get(&id).filter(|_| cause == Cause::Statement);
        row.is_none_or(|cells| self.database.has_parents(&change.table, cells)).then_some(())
    }

    fn cascade(&mut self, Change { table, before, after, .. }: &Change) -> Option<()> {
        let Some(before) = before else { return Some(()) };
        for (child, key) in self.database.references(&table.name) {
            let referenced = self.database.tables[&table.name].referenced(&key);
            let old = pick(before, &referenced);
            let new = after.as_ref().map(|after| pick(after, &referenced));
            if new.as_ref() == Some(&old) {
                continue;
            }
            let values = match (if new.is_some() { key.on_update } else { key.on_delete }, new) {
                (Action::NoAction, _) => Err(()),
                (Action::Cascade, new) => Ok(new),
                _ => Ok(Some(vec![Value::Null; old.len()])),
            };
            let children = &self.database.tables[&child];
            let ids: Vec<_> = children.matching(&key.columns, &old).map(|(id, _)| id).collect();
            for id in ids {
                // An earlier child's own cascade may have taken it.
                let Some(cells) = self.database.tables[&child].rows.get(&id) else { continue };
                let after = values.as_ref().ok()?.as_ref().map(|values| {
                    let mut cells = cells.clone();
                    key.columns.iter().zip(values).for_each(|(&at, &value)| cells[at] = value);
                    cells
                });
                self.write(&child, id, after, Cause::Cascade)?;
            }
        }
        Some(())
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let show = |cells: &Option<Cells>| match cells {
            Some(cells) => format!("({})", Row::of(cells.iter().copied()).view()),
            None => "none".to_owned(),
        };
        write!(f, "{} {} -> {}", self.table.name, show(&self.before), show(&self.after))?;
        match self.cause {
            Cause::Statement => Ok(()),
            cause => write!(f, " [{cause:?}]"),
        }
    }
}
