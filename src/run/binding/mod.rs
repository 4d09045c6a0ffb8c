//! Proves that a job's state and its target belong together, and that neither went back in time.
//!
//! # Why it is right
//!
//! The target keeps a [`Record`] for each state, with a mark that only rises. A run writes the record
//! after the commits that a checkpoint covers and before it saves that checkpoint, which stores the
//! same mark. The record also stores the mark of the checkpoint before it, as `saved`. So at any
//! moment, and after a crash between the two writes,
//!
//! ```text
//! record.saved <= checkpoint.mark <= record.mark
//! ```
//!
//! A target that was restored or made anew breaks the right half, or has no record. A state that was
//! restored breaks the left half. Each write of the record first checks, in the same transaction,
//! that it is still this run's, so no checkpoint is saved over a target that lacks its changes.
//!
//! A state that is exactly one checkpoint old passes for a crash, and is as harmless: the same changes
//! come again under the same versions. That ends when a source takes a new lineage, so the record is
//! then written once more before the source goes on.
//!
//! The mark cannot see one table. Three kinds of rows beside the record do: a `sample` shows that a
//! table was emptied, a `claim` that another job writes it, and a `route` that the mapping now sends
//! a table of the source elsewhere.

mod admission;
mod claim;
mod cleanup;
mod error;
mod origin;
mod reset;
mod route;
mod running;
mod sample;

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::OnceCell;

pub use self::cleanup::Remains;
pub use self::error::BindingError;
pub use self::origin::{Origin, lineage};
pub use self::reset::Reset;
use self::route::Routes;
pub use self::running::Binding;
use super::checkpoint::Head;
use crate::config::PipelineFile;
use crate::connect::{self, live};
use crate::mapping::Mapping;
use crate::model::{Fault, Shape, Table};
use crate::retry::patiently;
use crate::schema::cache::SchemaCache;
use crate::sink::guarded::claims::Destination;
use crate::sink::guarded::record::{self, Record, Records};
use crate::source::live::saved_positions;

/// A job, and a target that has tables.
#[derive(Clone)]
pub struct Binder {
    file: Arc<PipelineFile>,
    origins: Vec<Origin>,
    mapping: Arc<Mapping>,
    pub catalog: Arc<SchemaCache>,
    /// A live source's drivers, if the job has some already.
    shards: Option<Vec<live::Connected>>,
    /// The key of the running job's record; `None` if it keeps none.
    job: Arc<OnceCell<Option<String>>>,
}

/// What the target's records say of a state.
struct Survey {
    has_table: bool,
    records: Records,
    /// The state's own record, or else those of the job's earlier states, which it replaces.
    own: Records,
    others: Records,
    /// The target's tables that the job writes.
    tables: BTreeSet<String>,
    routes: Routes,
}

impl Binder {
    pub fn new(
        file: &PipelineFile,
        mapping: Arc<Mapping>,
        catalog: Arc<SchemaCache>,
    ) -> Result<Self, Fault> {
        let origins = Origin::of(file)?;
        let file = Arc::new(file.clone());
        Ok(Self { file, origins, mapping, catalog, shards: None, job: Arc::default() })
    }

    /// Has it use these drivers, rather than connect anew for each question.
    pub fn over(self, shards: &[live::Connected]) -> Self {
        Self { shards: Some(shards.to_vec()), ..self }
    }

    /// It waits out an outage.
    pub async fn open(file: &PipelineFile) -> Result<Self, Fault> {
        let mapping = connect::mapping(file).await?;
        let catalog = connect::catalog(file, &mapping, connect::target(file).await?).await?;
        Self::new(file, mapping, catalog)
    }

    fn is_live(&self) -> bool {
        self.file.source.live().is_some()
    }

    /// Whether the job has run without a record: under an earlier release, or for want of the table.
    fn ran_unrecorded(&self, head: &Head) -> bool {
        let is_start = |position| !self.is_live() || !saved_positions(position).is_empty();
        head.mark == 0 && head.position.as_ref().is_some_and(is_start)
    }

    async fn records(&self) -> Result<Option<Records>, Fault> {
        patiently(|| record::read(&self.catalog)).await
    }

    /// The target's table for a table of the source, unless it is dropped or missing.
    fn target_of(&self, source: &str) -> Option<String> {
        Some(self.mapping.find_table(source, &self.catalog.current().schema)?.name.clone())
    }

    fn destination(&self, shape: &Arc<Shape>) -> Option<Destination> {
        Destination::of(shape, &self.mapping, &self.catalog.current().schema)
    }

    /// Where each table of a live source goes. Files name their tables only as they arrive.
    async fn live_destinations(&self) -> Result<Vec<Destination>, Fault> {
        let mut all = Vec::new();
        for (_, driver) in self.shards.clone().map_or_else(|| live::any_drivers(&self.file), Ok)? {
            let tables = patiently(|| driver.catalog()).await?.tables.clone();
            all.extend(tables.iter().filter_map(|it| self.destination(&Arc::new(it.shape()))));
        }
        Ok(all)
    }

    async fn has_rows(&self, table: &Table) -> Result<bool, Fault> {
        Destination::whole(table).has_rows(&self.catalog).await
    }

    fn has_same_source(&self, record: &Record) -> bool {
        self.origins.iter().any(|origin| record.places.contains(&origin.place))
    }

    /// Whether the record is this job's, from this or another state.
    fn is_same_job(&self, record: &Record, tables: &BTreeSet<String>) -> bool {
        // Live jobs of one name may each take other tables of one database.
        let has_other_tables = self.is_live()
            && !(tables.is_empty() || record.tables.is_empty())
            && tables.is_disjoint(&record.tables);
        record.name == self.file.name && self.has_same_source(record) && !has_other_tables
    }

    /// `tables` are those of the target that the job writes, beside those that its ledger shows.
    async fn survey(&self, head: &Head, mut tables: BTreeSet<String>) -> Result<Survey, Fault> {
        let (records, key) = (self.records().await?, head.key());
        let (has_table, records) = (records.is_some(), records.unwrap_or_default());
        let routes = self.routes(head, &records).await?;
        tables.extend(self.written(head, &routes));
        let is_own = |(job, record): &(String, Record)| match records.contains_key(&key) {
            true => *job == key,
            false => self.is_same_job(record, &tables),
        };
        let (own, others) = records.clone().into_iter().partition(is_own);
        Ok(Survey { has_table, records, own, others, tables, routes })
    }

    /// The job's record as of this checkpoint, following on from those that it replaces.
    fn record<'a>(&self, head: &Head, earlier: impl IntoIterator<Item = &'a Record>) -> Record {
        let mut record = Record {
            name: self.file.name.clone(),
            places: self.origins.iter().map(|origin| origin.place.clone()).collect(),
            is_live: self.is_live(),
            shadow_prefix: self.catalog.guarding.prefix.clone(),
            tables: BTreeSet::new(),
            writer: fastrand::u32(..),
            mark: head.mark + 1,
            saved: head.mark,
            lineage: if self.is_live() { origin::lineage(head.position.as_ref()) } else { 0 },
            sealed: head.sealed,
            skip_ddl: self.file.source.skip_ddl(),
        };
        for earlier in earlier {
            record.tables.extend(earlier.tables.iter().cloned());
            record.mark = record.mark.max(earlier.mark + 1);
            record.lineage = record.lineage.max(earlier.lineage);
        }
        record
    }
}

/// The tables that the target has, of these destinations.
fn table_names(destinations: &[Destination]) -> BTreeSet<String> {
    destinations.iter().filter(|it| it.exists()).map(|it| it.table.name.clone()).collect()
}
