//! What an ordered source needs from the target, without knowing which target it is.
//!
//! Tables and columns have the source's names here: the sink applies the mapping. A table that the
//! mapping drops holds no rows. The default methods are those of a target that holds nothing.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::db::driver::cells;
use crate::model::{Batch, Fault, Row, Shape, Version};
use crate::schema::deploy::{Deploy, Standing};

/// The target as a source sees it.
pub trait TargetView: Placement + HeldRows + TableEvents {}

impl<T: Placement + HeldRows + TableEvents> TargetView for T {}

/// Where the mapping puts a table's rows.
pub trait Placement: Send + Sync {
    /// The name of the table that takes its rows, in lower case; `None` if the mapping drops it.
    fn destination(&self, table: &Arc<Shape>) -> Option<String> {
        Some(table.table.to_lowercase())
    }

    /// A digest of each thing that the mapping makes of the table: its destination, its filter and
    /// each column. Rows that were written without one of these have to be copied again.
    fn recipe(&self, _table: &Arc<Shape>) -> BTreeSet<u64> {
        BTreeSet::new()
    }

    /// Whether the mapping keeps some of its rows, or all, out of the target.
    fn leaves_out_rows(&self, _table: &Arc<Shape>) -> bool {
        false
    }

    /// The table's columns that the target's key is made from; `None` if it has no such table.
    fn key_sources(&self, _table: &Arc<Shape>) -> Option<Vec<usize>> {
        None
    }
}

/// Looks up what the target holds.
#[async_trait]
pub trait HeldRows: Send + Sync {
    /// The rows of this table and shard that wait to be written, each with its own shape.
    async fn waiting(&self, _table: &Arc<Shape>) -> Result<Vec<(Arc<Shape>, Row)>, Fault> {
        Ok(Vec::new())
    }

    /// The rows that the target holds, and those that wait to be written to it.
    async fn rows_where(&self, _search: Search<'_>) -> Result<Vec<Row>, Fault> {
        Ok(Vec::new())
    }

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

    /// The next page of the keys whose rows are stale.
    async fn keys_below(&self, _table: &Arc<Shape>, _stale: &StaleRows) -> Result<KeyPage, Fault> {
        Ok(KeyPage::default())
    }

    /// What the target knows of each row's key.
    async fn newest(&self, _table: &Arc<Shape>, rows: Vec<Row>) -> Result<Vec<Newest>, Fault> {
        Ok(vec![Newest::Unknown; rows.len()])
    }

    /// Which of the batch's rows the target does not hold exactly, leaving aside those that have
    /// a letter. A target that cannot be read has none.
    async fn differing(&self, _batch: Batch) -> Result<Vec<Row>, Fault> {
        Ok(Vec::new())
    }
}

/// Tells the target what happens to a whole table. Every earlier row has finished by then.
#[async_trait]
pub trait TableEvents: Send + Sync {
    /// From now on the target drops every change of the table that is older than `floor`.
    async fn raise_floor(&self, _table: &Arc<Shape>, _floor: &Version) -> Result<(), Fault> {
        Ok(())
    }

    /// Gives a table's definition before the first row that has it.
    async fn announce(&self, _change: &SchemaChange) -> Result<(), Fault> {
        Ok(())
    }

    /// How far the target's schema has followed the source's; `None` if it has no schema.
    async fn standing(&self, _deploy: &Deploy) -> Result<Option<Standing>, Fault> {
        Ok(None)
    }

    /// Returns once the target takes the rows of this catalog. Until then, the error says what it lacks.
    async fn fit(&self, _deploy: &Deploy) -> Result<Standing, Fault> {
        Ok(Standing::default())
    }

    /// Adds the rules that have waited for the target's rows, and says why any was refused.
    async fn finish(&self, _deploy: &Deploy) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }
}

/// The `wanted` columns of the rows whose columns `by` equal one of `values`.
pub struct Search<'a> {
    pub table: &'a Arc<Shape>,
    pub by: &'a [usize],
    pub values: &'a [Row],
    pub wanted: &'a [usize],
}

/// Keys of a table, each with the values of its shape's `primary_key`.
#[derive(Debug, Default)]
pub struct KeyPage {
    pub keys: Vec<Row>,
    /// Where the next page starts; `None` after the last.
    pub next: Option<Row>,
}

/// A walk over the rows that a table had in the target before it was truncated or copied again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StaleRows {
    /// They are older than this.
    pub floor: Version,
    #[serde(with = "cells::optional")]
    pub after: Option<Row>,
}

impl StaleRows {
    pub fn below(floor: Version) -> Self {
        Self { floor, after: None }
    }

    /// The next keys, and the rest of the walk if there is any.
    pub async fn page(
        &self,
        target: &dyn HeldRows,
        table: &Arc<Shape>,
    ) -> Result<(Vec<Row>, Option<Self>), Fault> {
        let page = target.keys_below(table, self).await?;
        Ok((page.keys, page.next.map(|next| Self { floor: self.floor.clone(), after: Some(next) })))
    }
}

/// A table's definition, from `version` on.
#[derive(Clone, Debug)]
pub struct SchemaChange {
    /// It has no columns if the table is gone.
    pub shape: Arc<Shape>,
    /// The definition until now; `None` if the table is new or only being introduced.
    pub before: Option<Arc<Shape>>,
    pub version: Version,
    pub occasion: Occasion,
}

/// Why a table's definition is given.
#[derive(Clone, Debug, PartialEq)]
pub enum Occasion {
    /// The job is about to make its first copy.
    FirstRun,
    /// A later run begins, and nothing has changed.
    LaterRun,
    /// The source changed it, by this statement if the log gave one.
    Ddl(Option<String>),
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
