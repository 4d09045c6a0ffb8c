//! What an ordered source needs from the target, without knowing which target it is.

use std::sync::Arc;

use async_trait::async_trait;

use crate::model::{Batch, Fault, Row, Shape, Version};

/// Keys of a table, each with the values of its shape's `primary_key`.
#[derive(Debug, Default)]
pub struct KeyPage {
    pub keys: Vec<Row>,
    /// Where the next page starts; `None` after the last.
    pub next: Option<Row>,
}

/// A table's definition, from `version` on.
#[derive(Clone, Debug)]
pub struct SchemaChange {
    /// It has no columns if the table is gone.
    pub shape: Arc<Shape>,
    /// The definition until now; `None` if the table is new or only being introduced.
    pub before: Option<Arc<Shape>>,
    pub version: Version,
    /// The source's statement; empty if the table is only being introduced.
    pub statement: String,
}

impl SchemaChange {
    /// Whether it introduces a table ahead of the job's first copy.
    pub fn is_first(&self) -> bool {
        self.before.is_none() && self.version == Version::copied(self.version.lineage)
    }
}

/// What the target knows of a key.
#[derive(Clone, Debug, PartialEq)]
pub enum Newest {
    /// No older change of it is applied any more.
    Version(Version),
    /// No change of it has left a version.
    None,
    /// The target cannot hold such a key.
    Unfit,
    /// The key cannot be looked up.
    Unknown,
}

/// The target as a source sees it: tables and columns have the source's names, and the mapping is
/// applied behind this trait. A table that the mapping drops holds no rows.
#[async_trait]
pub trait Mirror: Send + Sync {
    /// The `wanted` columns of the rows whose columns `by` equal one of `values`: those that the
    /// target holds, and those that wait to be written to it.
    async fn rows_where(
        &self,
        table: &Arc<Shape>,
        by: &[usize],
        values: &[Row],
        wanted: &[usize],
    ) -> Result<Vec<Row>, Fault>;

    /// A page of the values of the columns `by` that no foreign key of the target has matched with a
    /// parent, byte for byte. The first page also has those of the rows that wait.
    async fn unchecked_references(
        &self,
        _table: &Arc<Shape>,
        _by: &[usize],
        _after: Option<Row>,
    ) -> Result<KeyPage, Fault> {
        Ok(KeyPage::default())
    }

    /// What the target knows of each row's key.
    async fn newest(&self, _table: &Arc<Shape>, rows: Vec<Row>) -> Result<Vec<Newest>, Fault> {
        Ok(vec![Newest::Unknown; rows.len()])
    }

    /// The name of the table that takes its rows, in lower case; `None` if the mapping drops it.
    fn destination(&self, table: &Arc<Shape>) -> Option<String> {
        Some(table.table.to_lowercase())
    }

    /// Whether the mapping keeps some of its rows, or all, out of the target.
    fn leaves_out_rows(&self, _table: &Arc<Shape>) -> bool {
        false
    }

    /// The table's columns that the target's key is made from; `None` if it has no such table.
    fn key_sources(&self, _table: &Arc<Shape>) -> Option<Vec<usize>> {
        None
    }

    /// From now on the guard drops every change of the table that is older than `floor`.
    async fn raise_floor(&self, table: &Arc<Shape>, floor: &Version) -> Result<(), Fault>;

    /// A page of the keys whose rows are older than `floor`, for the source to delete.
    async fn keys_below(
        &self,
        table: &Arc<Shape>,
        floor: &Version,
        after: Option<Row>,
    ) -> Result<KeyPage, Fault>;

    /// Tells of a table's definition before the first row that has it, and after all earlier rows
    /// have finished.
    async fn announce(&self, change: &SchemaChange) -> Result<(), Fault>;

    /// Tells that the table no longer has its foreign key on these columns. It returns once the
    /// target enforces none there either.
    async fn release(&self, _table: &Arc<Shape>, _columns: &[String]) -> Result<(), Fault> {
        Ok(())
    }

    /// Which of the batch's rows the target does not hold exactly, leaving aside those that have
    /// a letter. A target that cannot be read has none.
    async fn differing(&self, _batch: Batch) -> Result<Vec<Row>, Fault> {
        Ok(Vec::new())
    }
}
