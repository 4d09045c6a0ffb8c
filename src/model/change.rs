//! Changes as a source gives them, under the source's names.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Changes, Row, Timestamp, Version};

/// What happened to a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Op {
    /// It was inserted, copied or read again.
    Insert,
    /// It was updated.
    Update,
    /// It was deleted.
    Delete,
}

/// The database that a change was made in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    #[default]
    MySql,
    #[serde(rename = "postgresql")]
    Postgres,
    Oracle,
    TiDb,
}

/// How a change was delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Feed {
    /// In Datastream's files, which may spell bytes as hex or base64 text.
    #[default]
    Datastream,
    /// From the database itself.
    Live,
    /// In TiCDC's files.
    Ticdc,
}

/// What a run of changes has in common. Plans are compiled once for each distinct shape.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub engine: Engine,
    pub feed: Feed,
    /// MySQL's database, or the schema elsewhere.
    pub schema: String,
    pub table: String,
    /// The names of the values of [`Change::row`].
    pub columns: Vec<String>,
    /// Each column's type as the source declares it, such as `varchar(16)`. Empty if unknown.
    pub types: Vec<String>,
    pub primary_key: Vec<String>,
    /// The other unique keys; `None` if the source does not tell them.
    pub unique_keys: Option<Vec<Vec<String>>>,
    /// The names of the values of [`Change::details`].
    pub details: Vec<String>,
    /// Datastream's `stream_name`.
    pub stream: String,
    /// Datastream's `read_method`.
    pub read_method: String,
    /// The shard, where the source itself knows it.
    pub shard: Option<String>,
    /// The names are already the target's, so the mapping does not apply.
    pub mapped: bool,
}

/// One record of the source.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub op: Op,
    pub version: Version,
    /// A value for each of the shape's columns: the new row, or the old one for a delete. What a
    /// delete does not tell is `NULL`.
    pub row: Row,
    /// The old row of an update, where the source tells it. It has at least the key.
    pub before: Option<Row>,
    /// For a delete: the row lives on under another key, as Datastream's `UPDATE-DELETE` says.
    pub moves_key: bool,
    /// Its number within [`Batch::place`], counted from 1.
    pub record: u64,
    /// What else the source says of it, such as `uuid` or `tx_id`.
    pub details: Row,
    /// Set if it comes from a dead letter, so that it is not counted as read again.
    pub redelivery: Option<Box<Redelivery>>,
    /// Set if a user's step edited it. A letter holds the original.
    pub original: Option<Box<Original>>,
}

/// What a change keeps from its dead letter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Redelivery {
    pub id: String,
    pub origin: String,
    /// When it first had to wait, if it was waiting.
    pub waiting_since: Option<Timestamp>,
}

/// A change's row before a user's step edited it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Original {
    pub shape: Arc<Shape>,
    pub row: Row,
    pub before: Option<Row>,
}

/// Changes of one shape from one place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub shape: Arc<Shape>,
    /// The file or log position. With a record's number it names that record alone.
    pub place: Arc<str>,
    pub changes: Changes,
}

impl Shape {
    /// Its table without its schema, which a live PostgreSQL source adds outside `public`.
    pub fn bare_table(&self) -> &str {
        let rest = self.table.strip_prefix(&self.schema);
        rest.and_then(|rest| rest.strip_prefix('.')).unwrap_or(&self.table)
    }

    /// Where each of `names` stands among the columns, if all are there.
    pub fn positions(&self, names: &[String]) -> Option<Vec<usize>> {
        names.iter().map(|name| self.columns.iter().position(|column| column == name)).collect()
    }
}

impl Change {
    /// A change with no old row and no details.
    #[inline]
    pub fn new(op: Op, version: Version, row: Row, record: u64) -> Self {
        Self {
            op,
            version,
            row,
            before: None,
            moves_key: false,
            record,
            details: Row::default(),
            redelivery: None,
            original: None,
        }
    }

    /// Where it was first read, given the place of its batch.
    pub fn origin(&self, place: &str) -> String {
        match &self.redelivery {
            Some(letter) => letter.origin.clone(),
            None => format!("{place}#{}", self.record),
        }
    }

    /// About how many bytes it takes on its way through a job, with its converted copy.
    pub fn weight(&self) -> usize {
        let before = self.before.as_ref().map_or(0, Row::size);
        Self::weight_of(1, self.row.size()) + before + self.details.size()
    }

    /// The weight of so many inserts, whose rows have this packed size in all.
    pub fn weight_of(count: usize, size: usize) -> usize {
        count * Self::OVERHEAD + 3 * size
    }

    /// The part of [`Change::weight`] that does not depend on the values.
    pub const OVERHEAD: usize = 640;
}
