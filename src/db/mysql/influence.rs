//! The tables whose logged changes stand for unlogged changes of migrated ones, beyond the cascades
//! among migrated tables.
//!
//! An unmigrated parent's rows name the children to read again. Above such a parent the trail is
//! lost, as the target does not hold its rows, so whatever can cascade into it has the children copied
//! again. So has a write through a `MERGE` table, which is logged under that table's name.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::definition::{self, Definition};
use super::error::is_missing;
use super::home::Home;
use super::server::Server;
use crate::db::driver::{
    Action, Catalog, Column, Event, ForeignKey, Logged, LoggedRows, Table, unless_refused,
};
use crate::format::sql::Name;
use crate::model::{ErrorClass, Fault, Op, Shape};

#[derive(Default)]
pub struct Influences {
    pub tables: Vec<Influence>,
    /// Migrated tables that a cascade may reach from a table that cannot be seen, with the cause.
    pub unseen: BTreeMap<String, String>,
}

/// What one table's changes do to migrated tables.
#[derive(Default)]
pub struct Influence {
    pub name: Name,
    /// Its name in foreign keys and the columns that they refer to, if it is an unmigrated parent.
    pub parent: Table,
    /// The migrated tables that it is a `MERGE` of.
    pub parts: BTreeSet<String>,
    /// Every migrated table that it can change in these ways.
    pub dependents: BTreeSet<String>,
    /// Migrated tables that are copied again after changes of a kind.
    untraced: Vec<(Changes, BTreeSet<String>)>,
}

/// Deletes, and updates of some columns.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Changes {
    deletes: bool,
    columns: Vec<String>,
}

impl Influences {
    pub async fn read(server: &Server, home: &Home, catalog: &Catalog) -> Result<Self, Fault> {
        let (mut influences, mut definitions) = (Self::default(), BTreeMap::new());
        for child in &catalog.tables {
            let keys = child.foreign_keys.iter();
            for key in keys.filter(|key| key.acts() && catalog.table(&key.parent).is_none()) {
                let reached = descendants(catalog, &child.name);
                let parent = home.parent(&key.parent);
                influences.entry(&parent).add_child(child, key, &reached);
                let changes = Changes {
                    deletes: key.on_delete != Action::NoAction,
                    columns: if_acts(key.on_update, &key.parent_columns),
                };
                match influences.ascend(server, &mut definitions, parent, changes, &reached).await {
                    Err(fault) if fault.class() != ErrorClass::Unavailable => {
                        let cause = format!(
                            "`{}` cascades from `{}`, which is not migrated, and what can change \
                             that cannot be seen: {fault}",
                            key.name, key.parent
                        );
                        influences.unseen.insert(child.name.clone(), cause);
                    }
                    result => result?,
                }
            }
        }
        influences.add_merges(server, home, catalog).await?;
        Ok(influences)
    }

    fn entry(&mut self, name: &Name) -> &mut Influence {
        let at = self.tables.iter().position(|it| it.name == *name).unwrap_or_else(|| {
            self.tables.push(Influence { name: name.clone(), ..Influence::default() });
            self.tables.len() - 1
        });
        &mut self.tables[at]
    }

    /// Adds whatever can cascade into such `changes` of `table`.
    async fn ascend(
        &mut self,
        server: &Server,
        definitions: &mut BTreeMap<Name, Definition>,
        table: Name,
        changes: Changes,
        reached: &BTreeSet<String>,
    ) -> Result<(), Fault> {
        let (mut next, mut seen) = (vec![(table, changes)], HashSet::new());
        while let Some((table, changes)) = next.pop() {
            if !definitions.contains_key(&table) {
                let definition = match definition::read(server, &table).await {
                    Err(fault) if is_missing(&fault) => Definition::default(),
                    result => result?,
                };
                definitions.insert(table.clone(), definition);
            }
            let definition = &definitions[&table];
            if definition.is_versioned {
                // Its deletes are logged as updates of this column.
                let ends = Changes { deletes: false, columns: vec!["row_end".to_owned()] };
                self.entry(&table).add_untraced(ends, reached);
            }
            for key in &definition.references {
                let is_watched = |name: &String| {
                    changes.columns.iter().any(|it| it.to_lowercase() == name.to_lowercase())
                };
                let touches = key.columns.iter().any(is_watched);
                let referred: &[String] = if touches { &key.parent_columns } else { &[] };
                let above = Changes {
                    deletes: match key.on_delete {
                        Action::NoAction => false,
                        Action::Cascade => changes.deletes,
                        _ => touches,
                    },
                    columns: if_acts(key.on_update, referred),
                };
                let matters = above.deletes || !above.columns.is_empty();
                if matters && seen.insert((key.parent.clone(), above.clone())) {
                    self.entry(&key.parent).add_untraced(above.clone(), reached);
                    next.push((key.parent.clone(), above));
                }
            }
        }
        Ok(())
    }

    async fn add_merges(
        &mut self,
        server: &Server,
        home: &Home,
        catalog: &Catalog,
    ) -> Result<(), Fault> {
        let listing = "SELECT table_schema, table_name FROM information_schema.tables WHERE";
        let own = format!("{listing} table_schema = DATABASE() AND engine = 'MyISAM' LIMIT 1");
        if server.query(&own).await?.is_empty() {
            return Ok(());
        }
        for [database, table] in server.table(&format!("{listing} engine = 'MRG_MyISAM'")).await? {
            let name = Name { database, table };
            // One that cannot be opened cannot be written.
            let parts =
                unless_refused(definition::read(server, &name).await)?.unwrap_or_default().parts;
            for table in &catalog.tables {
                if parts.iter().any(|part| home.same_table(part, &home.table(&table.name))) {
                    let merge = self.entry(&name);
                    merge.parts.insert(table.name.clone());
                    merge.dependents.insert(table.name.clone());
                }
            }
        }
        Ok(())
    }
}

impl Influence {
    fn add_child(&mut self, child: &Table, key: &ForeignKey, reached: &BTreeSet<String>) {
        self.parent.name.clone_from(&key.parent);
        self.parent.shard.clone_from(&child.shard);
        for (name, &at) in key.parent_columns.iter().zip(&key.columns) {
            if self.parent.position(name).is_none() {
                let column = Column { name: name.clone(), ..child.columns[at].clone() };
                self.parent.columns.push(column);
            }
        }
        self.dependents.extend(reached.iter().cloned());
    }

    fn add_untraced(&mut self, changes: Changes, reached: &BTreeSet<String>) {
        self.untraced.push((changes, reached.clone()));
        self.dependents.extend(reached.iter().cloned());
    }

    /// Adds the tables that its logged rows leave to be copied again, and gives the rows that lead to
    /// children. `rows` is `None` if they could not be decoded.
    pub fn follow(
        &self,
        op: Op,
        rows: Option<&(Arc<Shape>, LoggedRows)>,
        unlogged: &mut BTreeSet<String>,
    ) -> Option<Event> {
        unlogged.extend(self.parts.iter().cloned());
        // An insert sets off no cascade, and only inserts come as bare rows.
        if op == Op::Insert {
            return None;
        }
        let names: Vec<_> = self.parent.columns.iter().map(|it| it.name.clone()).collect();
        let found =
            rows.and_then(|(shape, changes)| Some((shape, changes, shape.positions(&names)?)));
        let Some((shape, LoggedRows::Any(changes), referred)) = found else {
            unlogged.extend(self.dependents.iter().cloned());
            return None;
        };
        let alters = |change: &Logged, columns: &[usize]| {
            let before = change.before.as_ref();
            before.is_none_or(|it| it.view().pick(columns) != change.row.view().pick(columns))
        };
        for (kind, reached) in &self.untraced {
            let is_of_kind = match (op, shape.positions(&kind.columns)) {
                (Op::Delete, _) => kind.deletes,
                (_, Some(columns)) => changes.iter().any(|change| alters(change, &columns)),
                (_, None) => true,
            };
            unlogged.extend(reached.iter().filter(|_| is_of_kind).cloned());
        }
        let narrow = |change: &Logged| Logged {
            op,
            row: change.row.view().pick(&referred),
            before: change.before.as_ref().map(|row| row.view().pick(&referred)),
        };
        let changes = changes.iter().filter(|it| !referred.is_empty() && alters(it, &referred));
        let changes: Vec<_> = changes.map(narrow).collect();
        (!changes.is_empty()).then(|| {
            let types = self.parent.columns.iter().map(|it| it.declared.clone()).collect();
            let (table, primary_key) = (self.parent.name.clone(), Vec::new());
            let shape = Shape { table, columns: names, types, primary_key, ..Shape::clone(shape) };
            Event::Rows { shape: Arc::new(shape), changes: changes.into() }
        })
    }
}

fn if_acts(action: Action, columns: &[String]) -> Vec<String> {
    if action == Action::NoAction { Vec::new() } else { columns.to_vec() }
}

/// A table, and the migrated tables that its cascades reach.
pub fn descendants(catalog: &Catalog, table: &str) -> BTreeSet<String> {
    let (mut found, mut next) = (BTreeSet::new(), vec![table]);
    while let Some(parent) = next.pop() {
        if found.insert(parent.to_owned()) {
            let refers = |key: &ForeignKey| key.acts() && key.parent == parent;
            let children = catalog.tables.iter().filter(|it| it.foreign_keys.iter().any(refers));
            next.extend(children.map(|child| child.name.as_str()));
        }
    }
    found
}
