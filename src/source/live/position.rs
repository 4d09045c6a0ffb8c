//! What a checkpoint keeps of a live source.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::keyless::SavedIndex;
use crate::db::driver::{KeyRange, LiveError, LogPosition, cells};
use crate::model::{Row, Version};
use crate::source::StaleRows;

const FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
struct Position {
    format: u32,
    shards: Vec<Saved>,
}

/// One shard, or the one database.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Saved {
    pub shard: Option<String>,
    pub mark: Mark,
    /// For a log that expires: a time before which all that it has precedes `mark`, in seconds
    /// since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_of: Option<i64>,
    /// The object that holds the tables' definitions; `None` before the first start.
    #[serde(rename = "outlines")]
    pub accepted: Option<String>,
    pub plans: Plans,
    /// A table that has none is copied.
    pub copies: Vec<TableCopy>,
    #[serde(rename = "doubts")]
    pub rereads: Vec<RereadRequest>,
    /// The keyless tables whose changes can be given keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub keyless: BTreeMap<String, SavedIndex>,
}

/// A place between two transactions, with the numbers that versions go on from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub lineage: u32,
    /// The number of the transaction before it.
    pub transaction: u64,
    pub position: LogPosition,
    pub server: Option<String>,
}

/// What is to be done at the next barrier.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plans {
    /// Give up the position, and copy every table.
    pub restart: bool,
    pub recopy: BTreeSet<String>,
    /// Those are copied once the log has come this far. A logged row wins over a copied one, so
    /// none may follow that is older than whatever changed its table unlogged.
    pub recopy_at: Option<LogPosition>,
    /// Tables with changes that cannot be traced to keys. They are copied again, but not at once.
    pub stale: BTreeSet<String>,
    pub alteration: Option<Alteration>,
}

/// Why the catalog must be read again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Alteration {
    /// Empty if the log gave none.
    pub statement: String,
    /// Columns that it dropped, with their tables.
    pub dropped: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableCopy {
    pub table: String,
    pub lineage: u32,
    /// The target may hold older rows, so this copy sets a floor and then deletes what is below it.
    pub again: bool,
    pub backwards: bool,
    /// How many have finished.
    pub rows: u64,
    pub unread: Vec<KeyRange>,
    /// A cascade passed through the table meanwhile.
    pub cascaded: bool,
    /// The log's head after the last page. The copy ends when the log has passed it.
    pub until: Option<LogPosition>,
}

/// Rows of a table that may have changed without being logged.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RereadRequest {
    pub table: String,
    pub about: About,
    /// It is taken up once the log has come this far.
    pub not_before: Option<LogPosition>,
    /// Further requests, due once this one is answered and the log has passed that answer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub then: Vec<RereadRequest>,
    /// It comes from a change made after a batch run began, so that run may leave it for the next.
    #[serde(skip)]
    pub is_late: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum About {
    Keys(#[serde(with = "cells::many")] Vec<Row>),
    /// Keys whose changes wait, with the digests of their rows. A row that the source still has
    /// just so is left to wait.
    Waiting {
        #[serde(with = "cells::many")]
        keys: Vec<Row>,
        digests: Vec<u64>,
    },
    Children(Children),
    /// Those that a `TRUNCATE` or a new copy has left behind in the target.
    Below(StaleRows),
    /// The same for a keyless table that now has `rows` rows.
    Surplus {
        #[serde(flatten)]
        stale: StaleRows,
        rows: u64,
    },
}

/// The rows whose foreign key had one of the `old` values, or has one of the `new`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Children {
    pub columns: Vec<String>,
    #[serde(with = "cells::many")]
    pub old: Vec<Row>,
    #[serde(with = "cells::many")]
    pub new: Vec<Row>,
    /// The columns that an update changed; empty for all of `columns`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changed: Vec<String>,
    /// What the cascade did to them; `None` if there may have been none.
    pub effect: Option<Effect>,
    /// How many foreign keys lie between them and the logged change.
    pub depth: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Deleted,
    Updated,
}

impl RereadRequest {
    pub fn new(table: String, about: About) -> Self {
        Self { table, about, not_before: None, then: Vec::new(), is_late: false }
    }

    /// About all that the target has of the table.
    pub fn of_every_row(table: String) -> Self {
        Self::new(table, About::Below(StaleRows::below(Version::reread(u32::MAX, 0))))
    }

    /// How far below a logged change its rows are, if they may lie in the path of its cascade.
    pub fn cascade_depth(&self) -> Option<u8> {
        match &self.about {
            About::Children(children) => Some(children.depth),
            About::Below(_) => Some(0),
            _ => None,
        }
    }
}

impl TableCopy {
    pub fn version(&self) -> Version {
        if self.again { Version::recopied(self.lineage) } else { Version::copied(self.lineage) }
    }
}

pub fn write(shards: Vec<Saved>) -> Result<serde_json::Value, LiveError> {
    serde_json::to_value(Position { format: FORMAT, shards })
        .map_err(|error| LiveError::Failed(format!("cannot write the source's position: {error}")))
}

pub fn read(position: &serde_json::Value) -> Result<Vec<Saved>, LiveError> {
    let unreadable = |cause: String| {
        LiveError::Failed(format!(
            "the checkpoint holds no position of a live source that this release can read \
             ({cause}). Use the release and source that wrote it, or another [state] path"
        ))
    };
    if position["format"] != FORMAT {
        return Err(unreadable(format!("its format is {}, not {FORMAT}", position["format"])));
    }
    Ok(Position::deserialize(position).map_err(|error| unreadable(error.to_string()))?.shards)
}

/// How far each shard's log has come in a checkpoint's position.
pub fn saved_positions(position: &serde_json::Value) -> Vec<(Option<String>, LogPosition)> {
    let started = read(position).into_iter().flatten().filter(|saved| saved.accepted.is_some());
    started.map(|saved| (saved.shard, saved.mark.position)).collect()
}
