//! What a source that gives whole transactions tells the ordered sink, and what the job asks of it.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::db::driver::Action;
use crate::model::{Fault, Row, Shape, Timestamp};

/// A shard's name; `None` for a source that has only one database.
pub type ShardName = Option<String>;

/// A place in a shard's log, just after a transaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Point {
    pub lineage: u32,
    pub transaction: u64,
    /// In the engine's own notation, for people.
    pub position: String,
    /// When the source had the state that ends here.
    pub time: Timestamp,
}

/// What a slice of whole transactions holds beside its changes, whose versions name their place.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    pub shard: ShardName,
    /// Of each transaction that changed something, oldest first.
    pub ends: Vec<Point>,
    /// The tables of which some changes lack columns. An update has left those as they were, unless
    /// they are generated.
    pub partial: Vec<Definition>,
    pub cascades: Vec<Cascade>,
    /// Every foreign key that acts unlogged, if there are `cascades`.
    pub references: Arc<[Reference]>,
}

/// A table with all its columns.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    pub shape: Arc<Shape>,
    /// The positions of those that the source computes.
    pub generated: Vec<usize>,
}

/// A foreign key whose effects on children the log leaves out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reference {
    pub child: Definition,
    pub columns: Vec<usize>,
    pub parent: String,
    /// `None` if the job does not migrate the parent.
    pub parent_shape: Option<Arc<Shape>>,
    pub parent_columns: Vec<String>,
    pub on_delete: Action,
    pub on_update: Action,
    pub matching: Matching,
}

/// How the source finds a parent's children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Matching {
    /// They have the very same values, and take the parent's new ones as they are.
    Exact,
    /// The same, but other spellings match too, and no two parents share a spelling.
    Collated,
    /// In a way that only the source can tell.
    Opaque,
}

/// A logged change that may have reached children.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cascade {
    /// The change's place, as in its version.
    pub transaction: u64,
    pub row: u64,
    /// A place in [`Run::references`].
    pub reference: usize,
    /// The values that children refer to the parent by, and those after an update.
    pub old: Row,
    pub new: Option<Row>,
    /// Whether it may come to a [`Matching::Collated`] reference, at any depth.
    pub is_collated: bool,
}

/// Why the target stops showing whole transactions for a while.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lapse {
    pub kind: LapseKind,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LapseKind {
    /// The job begins, or comes from the other mode.
    Start,
    /// Tables or rows are read from the source.
    Copy,
    SchemaChange,
    Refusal,
    TooLarge,
    /// The log does not tell all that a transaction did.
    Unlogged,
    Replay,
    /// The pipeline file asks for the other mode.
    Setting,
}

impl LapseKind {
    pub fn because(self, reason: impl Into<String>) -> Lapse {
        Lapse { kind: self, reason: reason.into() }
    }
}

/// How a shard is being read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reading {
    /// In whole transactions.
    Whole,
    /// It was, and gives nothing more until it is told to [`Transactions::read_guarded`].
    Halted(Lapse),
    /// For the guarded sink. It names what keeps it from catching up, if that will not pass.
    Behind(Option<String>),
    /// The same, and it only keeps reading single rows ahead of the log. After [`Transactions::hold`]
    /// it comes to a point, from which whole transactions can close in on an exact one.
    Near(Option<Point>),
    /// Once its slices have finished without a letter, the target is as the source was at this point.
    Exact(Point),
}

/// A source that can give each shard's log as whole transactions. No slice of a shard may be
/// unfinished when its way of reading changes.
#[async_trait]
pub trait Transactions: Send {
    async fn readings(&mut self) -> Result<Vec<(ShardName, Reading)>, Fault>;

    /// A log may pass a change of the schema without a word. After this, the reading tells of it.
    async fn look_at_schema(&mut self, shard: &ShardName) -> Result<(), Fault>;

    fn tables(&self, shard: &ShardName) -> Vec<Arc<Shape>>;

    /// Leaves the log unread for a moment.
    fn hold(&mut self, shard: &ShardName);

    /// For a target that is as the source was at some point of this lineage, from the position on,
    /// or that `is_near` that.
    /// Unless the sink `resolves` partial rows and cascades, the reading halts at them.
    fn read_whole(&mut self, shard: &ShardName, lineage: u32, resolves: bool, is_near: bool);

    fn read_guarded(&mut self, shard: &ShardName);
}
