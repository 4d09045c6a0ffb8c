//! What a live source holds, in terms that every engine shares.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{Engine, Feed, KeyPart, Shape};

/// The column that numbers the rows of a table with no usable key.
pub const SYNTHETIC_KEY: &str = "synth_id";

/// The tables that the settings select, and what else the database defines.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub tables: Vec<Arc<Table>>,
    pub views: Vec<View>,
    /// Those that are more than the counter of one column.
    pub sequences: Vec<Sequence>,
    pub objects: Vec<Object>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct View {
    pub schema: String,
    /// Spelled as a [`Table::name`] is.
    pub name: String,
    pub columns: Vec<String>,
    /// As the server prints it; `None` if the job's user may not see it.
    pub query: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Sequence {
    pub schema: String,
    /// Spelled as a [`Table::name`] is.
    pub name: String,
    /// Its name in SQL: qualified and quoted.
    pub sql_name: String,
}

/// Something that does not carry over to Spanner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    /// `trigger`, `routine`, `event` or the like.
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub engine: Engine,
    /// MySQL's database, or PostgreSQL's schema.
    pub schema: String,
    /// Its name in shapes, mappings and commands. No other table of the catalog has it.
    pub name: String,
    /// Its name in SQL: qualified and quoted.
    pub sql_name: String,
    /// The shard that it was read from.
    pub shard: Option<String>,
    /// In the order of a row's values, invisible ones included.
    pub columns: Vec<Column>,
    /// What identifies a row: the primary key, or else a unique index without NULLs. If empty, the
    /// table is keyless.
    pub key: Vec<KeyPart>,
    /// MySQL: whether `key` is a unique index. DDL may drop one and add it back between two
    /// readings of the catalog, and rows may share a key in between.
    pub is_keyed_by_index: bool,
    /// Every index but the one that `key` is.
    pub indexes: Vec<Index>,
    pub foreign_keys: Vec<ForeignKey>,
    pub checks: Vec<Check>,
    pub estimated_rows: Option<u64>,
    pub estimated_bytes: Option<u64>,
    /// The driver's own fingerprint of how the table is stored. It changes whenever values may have
    /// changed with no rows logged, and the table is then copied again. Empty if the log reports
    /// all such changes.
    pub revision: String,
    /// Why the table cannot be migrated, with the remedy. Its copy fails with these words.
    pub unsupported: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    /// As the source spells it: `int unsigned`, `numeric(5,2)`.
    pub declared: String,
    pub kind: Kind,
    pub nullable: bool,
    /// The default, as the server's SQL.
    pub default: Option<String>,
    /// The default is there, but the server does not show it exactly.
    pub is_default_garbled: bool,
    /// `ON UPDATE CURRENT_TIMESTAMP`.
    pub stamps_updates: bool,
    /// Those of an enum, or of MySQL's `SET`; `None` if it has none, or they cannot be read exactly.
    pub labels: Option<Vec<String>>,
    /// The expression that computes it. Its values are read all the same.
    pub generated: Option<String>,
    /// The source counts it up: `AUTO_INCREMENT`, an identity, or a default that is a sequence's
    /// next value.
    pub auto_increment: bool,
    /// Set if the source compares its text otherwise than by bytes.
    pub collation: Option<String>,
    /// Trailing spaces do not count when its text is compared.
    pub pads: bool,
    pub casing: Casing,
}

/// Which letters `lower` and `upper` change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Casing {
    /// Each letter by itself, into one letter.
    #[default]
    Simple,
    /// Only `A` to `Z`, as under PostgreSQL's locale `C`.
    Ascii,
    /// By all of Unicode's rules, as ICU and Spanner do.
    Full,
}

/// A `CHECK` that every row of its table is known to pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    /// As the server's SQL.
    pub expression: String,
    /// For a rule of a domain, the column that `VALUE` stands for.
    pub subject: Option<usize>,
}

/// Which values a column gives. A value outside its kind, such as a zero date, is text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Bool,
    #[default]
    Int,
    Float32,
    Float,
    /// `BIGINT UNSIGNED` is one with 20 digits; those of its values that fit are `Value::Int`.
    Decimal {
        precision: Option<u32>,
        scale: u32,
    },
    /// At most `length` characters.
    Text {
        length: Option<u32>,
    },
    Bytes {
        length: Option<u32>,
    },
    Date,
    Timestamp,
    Json,
    Array(Box<Kind>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub unique: bool,
    /// It has a condition or an expression, so rows may share `parts` even if it is unique.
    #[serde(default)]
    pub is_partial: bool,
    pub parts: Vec<KeyPart>,
    /// What keeps it from being a plain index of whole columns: `FULLTEXT`, `a prefix of a
    /// column`, `an expression`. `parts` then has those of its parts that are columns.
    pub unsupported: Option<String>,
    /// All its parts, if it is an ordinary index but for expressions, prefixes, a condition or a
    /// hash. Empty for a plain one, and for one of another kind.
    pub terms: Vec<Term>,
    /// The rows that it holds, as the server's SQL.
    pub condition: Option<String>,
    /// `NULLS NOT DISTINCT`.
    pub nulls_are_equal: bool,
}

/// A part of an index.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Term {
    pub value: Indexed,
    pub descending: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Indexed {
    Column(usize),
    /// So many of a column's characters or bytes.
    Prefix(usize, u32),
    /// As the server's SQL.
    Expression(String),
}

/// What a source has renamed between two readings of its catalog.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Renames {
    /// Each table's old name, by its new one.
    pub tables: BTreeMap<String, String>,
    /// Each column's old name, by its table's new name and its own.
    pub columns: BTreeMap<(String, String), String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub name: String,
    pub columns: Vec<usize>,
    /// The parent's [`Table::name`]. It need not be in the catalog.
    pub parent: String,
    pub parent_columns: Vec<String>,
    pub on_delete: Action,
    pub on_update: Action,
}

/// What a foreign key does to children. `RESTRICT` is `NoAction`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    #[default]
    NoAction,
    Cascade,
    SetNull,
    SetDefault,
}

impl Catalog {
    pub fn table(&self, name: &str) -> Option<&Arc<Table>> {
        self.tables.iter().find(|table| table.name == name)
    }

    /// Differs between two catalogs that define anything otherwise.
    pub fn digest(&self) -> u64 {
        let tables = Vec::from_iter(self.tables.iter().map(|table| table.digest()));
        digest(&(tables, &self.views, &self.sequences))
    }
}

impl ForeignKey {
    /// Whether it changes children when their parent changes.
    pub fn acts(&self) -> bool {
        (self.on_delete, self.on_update) != (Action::NoAction, Action::NoAction)
    }

    /// Its `ON DELETE` and `ON UPDATE` in SQL, each after a space.
    pub fn actions(&self) -> String {
        let spell = |(event, action)| match action {
            Action::NoAction => String::new(),
            Action::Cascade => format!(" ON {event} CASCADE"),
            Action::SetNull => format!(" ON {event} SET NULL"),
            Action::SetDefault => format!(" ON {event} SET DEFAULT"),
        };
        [("DELETE", self.on_delete), ("UPDATE", self.on_update)].map(spell).concat()
    }
}

impl Table {
    /// The position of the column of that name.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// The positions of the key's columns, in key order.
    pub fn key_columns(&self) -> Vec<usize> {
        self.key.iter().map(|part| part.column).collect()
    }

    /// Differs between two tables whose columns or rules differ.
    pub fn digest(&self) -> u64 {
        let Self { name, columns, key, indexes, foreign_keys, checks, .. } = self;
        digest(&(name, columns, key, indexes, foreign_keys, checks))
    }

    /// The shape of its changes. A keyless table's ends in [`SYNTHETIC_KEY`], which no driver reads.
    pub fn shape(&self) -> Shape {
        let names = |parts: &[KeyPart]| -> Vec<String> {
            parts.iter().map(|part| self.columns[part.column].name.clone()).collect()
        };
        let unique = self.indexes.iter().filter(|index| index.unique && !index.is_partial);
        let mut shape = Shape {
            engine: self.engine,
            feed: Feed::Live,
            schema: self.schema.clone(),
            table: self.name.clone(),
            columns: self.columns.iter().map(|column| column.name.clone()).collect(),
            types: self.columns.iter().map(|column| column.declared.clone()).collect(),
            primary_key: names(&self.key),
            unique_keys: Some(unique.map(|index| names(&index.parts)).collect()),
            shard: self.shard.clone(),
            ..Shape::default()
        };
        if self.key.is_empty() {
            let mut name = SYNTHETIC_KEY.to_owned();
            while shape.columns.iter().any(|column| column.eq_ignore_ascii_case(&name)) {
                name.push('_');
            }
            shape.columns.push(name.clone());
            shape.types.push("bigint".to_owned());
            shape.primary_key.push(name);
        }
        shape
    }
}

fn digest(definition: &impl Serialize) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&serde_json::to_vec(definition).unwrap_or_default())
}
