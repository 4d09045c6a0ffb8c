//! The tables' definitions as the target last accepted them, and how a catalog differs from them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::db::driver::{Catalog, Column, Driver, ForeignKey, LiveError, Table};
use crate::model::{Engine, Fault, Feed, Shape};
use crate::source::Placement;
use crate::store::Store;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AcceptedSchema {
    tables: BTreeMap<String, AcceptedTable>,
    /// The [`Placement::recipe`] that each table's rows were written with, where that is known.
    recipes: BTreeMap<String, BTreeSet<u64>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AcceptedTable {
    /// [`StoredTable`] has its parts.
    #[serde(skip)]
    pub shape: Arc<Shape>,
    pub keyless: bool,
    nullable: Vec<bool>,
    revision: String,
    supported: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    references: Vec<Reference>,
}

/// A foreign key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Reference {
    columns: Vec<String>,
    parent: String,
    parent_columns: Vec<String>,
    /// Whether it changes children.
    acts: bool,
}

/// A table that is new, changed or gone.
pub struct Difference {
    pub before: Option<Arc<Shape>>,
    /// It has no columns if the table is gone.
    pub after: Arc<Shape>,
    /// Whether more than its revision has changed.
    pub is_redefined: bool,
    /// Whether it has values that the log has not given.
    pub needs_copy: bool,
    /// The columns of each foreign key that it no longer has.
    pub dropped_keys: Vec<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    tables: Vec<StoredTable>,
    #[serde(default)]
    recipes: BTreeMap<String, BTreeSet<u64>>,
}

#[derive(Serialize, Deserialize)]
struct StoredTable {
    engine: Engine,
    schema: String,
    name: String,
    columns: Vec<String>,
    types: Vec<String>,
    key: Vec<String>,
    unique_keys: Option<Vec<Vec<String>>>,
    #[serde(flatten)]
    rest: AcceptedTable,
}

impl AcceptedTable {
    fn of(table: &Table) -> Self {
        let reference = |key: &ForeignKey| Reference {
            columns: key.columns.iter().map(|&at| table.columns[at].name.clone()).collect(),
            parent: key.parent.clone(),
            parent_columns: key.parent_columns.clone(),
            acts: key.acts(),
        };
        Self {
            shape: Arc::new(table.shape()),
            keyless: table.key.is_empty(),
            nullable: table.columns.iter().map(|column| column.nullable).collect(),
            revision: table.revision.clone(),
            supported: table.unsupported.is_none(),
            references: table.foreign_keys.iter().map(reference).collect(),
        }
    }

    /// The columns of the foreign keys that are not among `kept`.
    fn dropped_keys(&self, kept: &[Reference]) -> Vec<Vec<String>> {
        let is_gone = |old: &&Reference| {
            kept.iter().all(|new| Reference { acts: old.acts, ..new.clone() } != **old)
        };
        self.references.iter().filter(is_gone).map(|old| old.columns.clone()).collect()
    }

    /// Whether the rows that were copied and logged so far are still the rows of `table`.
    fn holds_for(&self, table: &Table, now: &Self, driver: &dyn Driver) -> bool {
        let kept = table.columns.iter().all(|column| {
            match self.shape.columns.iter().position(|name| *name == column.name) {
                Some(position) => self.shape.types.get(position) == Some(&column.declared),
                None => column.nullable && column.default.is_none() && column.generated.is_none(),
            }
        });
        let column = |(name, declared): (&String, &String)| Column {
            name: name.clone(),
            declared: declared.clone(),
            ..Column::default()
        };
        let columns = self.shape.columns.iter().zip(&self.shape.types).take(self.nullable.len());
        let old = Table {
            name: table.name.clone(),
            columns: columns.map(column).collect(),
            revision: self.revision.clone(),
            ..Table::default()
        };
        // Cascades are traced by the newest catalog, which may not know the one that was at work.
        let is_traced = |old: &Reference| !old.acts || now.references.contains(old);
        kept && (!driver.hides_cascades() || self.references.iter().all(is_traced))
            && (&self.shape.primary_key, self.supported) == (&now.shape.primary_key, now.supported)
            && !driver.rewritten(&old, table)
    }
}

impl AcceptedSchema {
    pub fn of(catalog: &Catalog, mapping: &dyn Placement) -> Self {
        let tables = Self::tables_of(catalog);
        let recipes = tables.iter().map(|(name, it)| (name.clone(), mapping.recipe(&it.shape)));
        Self { recipes: recipes.collect(), tables }
    }

    fn tables_of(catalog: &Catalog) -> BTreeMap<String, AcceptedTable> {
        catalog.tables.iter().map(|table| (table.name.clone(), AcceptedTable::of(table))).collect()
    }

    pub fn matches(&self, catalog: &Catalog) -> bool {
        self.tables == Self::tables_of(catalog)
    }

    /// Whether the mapping makes anything else of a table than is on record.
    pub fn is_remapped(&self, mapping: &dyn Placement) -> bool {
        self.tables
            .iter()
            .any(|(name, it)| self.recipes.get(name) != Some(&mapping.recipe(&it.shape)))
    }

    /// The tables whose rows in the target lack something that the mapping now makes of them.
    pub fn written_otherwise(&self, mapping: &dyn Placement) -> impl Iterator<Item = String> {
        let is_outdated = |(name, written): &(&String, &BTreeSet<u64>)| {
            self.get(name).is_some_and(|it| !mapping.recipe(&it.shape).is_subset(written))
        };
        self.recipes.iter().filter(is_outdated).map(|(name, _)| name.clone())
    }

    pub fn get(&self, table: &str) -> Option<&AcceptedTable> {
        self.tables.get(table)
    }

    pub fn shapes(&self) -> impl Iterator<Item = &Arc<Shape>> {
        self.tables.values().map(|known| &known.shape)
    }

    /// Tables that are gone come last.
    pub fn differences(&self, catalog: &Catalog, driver: &dyn Driver) -> Vec<Difference> {
        let present = catalog.tables.iter().filter_map(|table| {
            let (before, now) = (self.get(&table.name), AcceptedTable::of(table));
            (before != Some(&now)).then(|| Difference {
                needs_copy: !before.is_some_and(|before| before.holds_for(table, &now, driver)),
                is_redefined: before.is_none_or(|before| {
                    (&before.shape, &before.nullable) != (&now.shape, &now.nullable)
                }),
                dropped_keys: before
                    .map_or_else(Vec::new, |before| before.dropped_keys(&now.references)),
                before: before.map(|before| before.shape.clone()),
                after: now.shape,
            })
        });
        let gone = self.tables.values().filter(|old| catalog.table(&old.shape.table).is_none());
        let gone = gone.map(|old| Difference {
            dropped_keys: old.dropped_keys(&[]),
            before: Some(old.shape.clone()),
            after: Arc::new(Shape {
                columns: Vec::new(),
                types: Vec::new(),
                primary_key: Vec::new(),
                unique_keys: None,
                ..Shape::clone(&old.shape)
            }),
            is_redefined: true,
            needs_copy: false,
        });
        present.chain(gone).collect()
    }

    pub async fn save(&self, store: &Store, name: &str) -> Result<(), Fault> {
        let table = |known: &AcceptedTable| {
            let Shape { engine, schema, table, columns, types, primary_key, unique_keys, .. } =
                Shape::clone(&known.shape);
            let (name, key, rest) = (table, primary_key, known.clone());
            StoredTable { engine, schema, name, columns, types, key, unique_keys, rest }
        };
        let tables = self.tables.values().map(table).collect();
        let stored = Stored { format: FORMAT, tables, recipes: self.recipes.clone() };
        Ok(store.write(name, serde_json::json!(stored).to_string().into()).await?)
    }

    pub async fn load(store: &Store, name: &str, shard: &Option<String>) -> Result<Self, Fault> {
        let damaged = |cause: String| {
            LiveError::Failed(format!(
                "cannot read the tables' definitions in {}: {cause}. Restore the file, or start \
                 over with another [state] path",
                store.location(name)
            ))
        };
        let (bytes, _) = store.read(name).await?.ok_or_else(|| damaged("it is missing".into()))?;
        let stored: Stored =
            serde_json::from_slice(&bytes).map_err(|error| damaged(error.to_string()))?;
        if stored.format != FORMAT {
            return Err(damaged(format!("its format is {}, not {FORMAT}", stored.format)).into());
        }
        let known = |table: StoredTable| {
            let shape = Arc::new(Shape {
                engine: table.engine,
                feed: Feed::Live,
                schema: table.schema,
                table: table.name.clone(),
                columns: table.columns,
                types: table.types,
                primary_key: table.key,
                unique_keys: table.unique_keys,
                shard: shard.clone(),
                ..Shape::default()
            });
            (table.name, AcceptedTable { shape, ..table.rest })
        };
        Ok(Self { tables: stored.tables.into_iter().map(known).collect(), recipes: stored.recipes })
    }
}
