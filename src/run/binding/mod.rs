//! Binds a job's state to its target.
//!
//! The target keeps a record of each state, with a mark that only rises. The record is written
//! before each checkpoint that covers new commits, and the checkpoint keeps its mark. So a target
//! whose mark is below the checkpoint's, or that has no record, may lack what the checkpoint counts
//! as applied. The record in turn names a checkpoint that was saved before it, so a state with a
//! lower mark is an older copy. A crash between the two writes is neither.
//!
//! A state that is only one checkpoint old can pass for such a crash, and is as harmless: the same
//! changes come again under the same versions. That ends where a source takes a new lineage, so
//! there the record is written once more before the source goes on.

mod admission;
mod error;
mod origin;
mod record;
mod reset;
mod running;
mod sample;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

pub use self::error::BindingError;
pub use self::origin::Origin;
pub use self::record::has_other_source;
use self::record::{Edit, Record, Records};
pub use self::reset::Reset;
pub use self::running::Binding;
use super::checkpoint::Head;
use crate::config::{PipelineFile, SourceSettings, TargetSettings};
use crate::connect::{self, live};
use crate::db::target::Lookup;
use crate::mapping::{ColumnSource, Mapping};
use crate::model::{Fault, Reason, Row, Table, Type, Value};
use crate::retry::patiently;
use crate::schema::cache::SchemaCache;
use crate::schema::shadow;
use crate::source::live::saved_positions;

/// A job, and a target that has tables.
#[derive(Clone)]
pub struct Binder {
    file: Arc<PipelineFile>,
    origins: Vec<Origin>,
    mapping: Arc<Mapping>,
    catalog: Arc<SchemaCache>,
}

/// The rows of a target's table that a table of a live source answers for.
struct Holding {
    source: String,
    table: Table,
    /// The column and the value that tell them from other shards' rows.
    shard: Option<(usize, String)>,
}

/// What ending a job leaves in its target.
pub struct Remains {
    /// The shadow tables that no job needs any more, and then perhaps the table of records.
    pub tables: Vec<Table>,
    /// The jobs that still use the shadow tables.
    pub users: Vec<String>,
    /// Whether a record still shows the job as going on.
    pub is_open: bool,
    /// Whether its record stays, since nothing else would keep it from being run anew.
    pub keeps_record: bool,
    own: Records,
}

impl Binder {
    pub fn new(
        file: &PipelineFile,
        mapping: Arc<Mapping>,
        catalog: Arc<SchemaCache>,
    ) -> Result<Self, Fault> {
        Ok(Self { file: Arc::new(file.clone()), origins: Origin::of(file)?, mapping, catalog })
    }

    /// It waits out an outage.
    pub async fn open(file: &PipelineFile) -> Result<Self, Fault> {
        let mapping = connect::mapping(file).await?;
        let catalog = connect::catalog(file, &mapping, connect::target(file).await?).await?;
        Self::new(file, mapping, catalog)
    }

    pub fn catalog(&self) -> &SchemaCache {
        &self.catalog
    }

    fn is_live(&self) -> bool {
        live::settings(&self.file).is_ok()
    }

    fn has_started(&self, head: &Head) -> bool {
        head.position.as_ref().is_some_and(|it| !self.is_live() || !saved_positions(it).is_empty())
    }

    /// The embedded target's file, and which file has that name now. SQLite would go on writing
    /// to one that was removed.
    fn embedded_file(&self) -> Option<(PathBuf, Option<u64>)> {
        let TargetSettings::Embedded(settings) = &self.file.target else { return None };
        let path = self.file.base.join(&settings.path);
        #[cfg(unix)]
        let inode = path.metadata().ok().as_ref().map(std::os::unix::fs::MetadataExt::ino);
        #[cfg(not(unix))]
        let inode = None;
        Some((path, inode))
    }

    async fn records(&self) -> Result<Option<Records>, Fault> {
        patiently(|| record::read(&self.catalog)).await
    }

    /// The target's tables that the ledger has changes of.
    fn written(&self, head: &Head) -> BTreeSet<String> {
        let schema = &self.catalog.current().schema;
        let tables = head.tally.tables.keys();
        tables
            .filter_map(|name| Some(self.mapping.find_table(name, schema)?.name.clone()))
            .collect()
    }

    /// The tables with letters whose remedy may be to delete rows by hand.
    fn mended_by_hand(&self, head: &Head) -> BTreeSet<String> {
        let schema = &self.catalog.current().schema;
        let asks = |(_, reason, count)| {
            count > 0 && matches!(reason, Reason::KeyWaits | Reason::MayRepeat)
        };
        let tables = head.tally.tables.iter().filter(|(_, counts)| counts.groups().any(asks));
        tables
            .filter_map(|(name, _)| Some(self.mapping.find_table(name, schema)?.name.clone()))
            .collect()
    }

    /// Asks the source. One of files has none.
    async fn holdings(&self) -> Result<Vec<Holding>, Fault> {
        let mut holdings = Vec::new();
        if !self.is_live() {
            return Ok(holdings);
        }
        let schema = self.catalog.current().schema.clone();
        for (_, driver) in live::drivers(&self.file)? {
            for source in &patiently(|| driver.catalog()).await?.tables {
                let Ok(Some(projection)) = self.mapping.project(&Arc::new(source.shape())) else {
                    continue;
                };
                let table = match projection.position_in(&schema) {
                    Some(at) => schema.tables()[at].clone(),
                    // One that the target lacks has no columns.
                    None => Table { name: projection.table.clone(), ..Table::default() },
                };
                let shard = projection.columns.iter().find_map(|column| match &column.source {
                    ColumnSource::Shard(id) => Some((table.position(&column.name)?, id.clone())),
                    _ => None,
                });
                holdings.push(Holding { source: source.name.clone(), table, shard });
            }
        }
        Ok(holdings)
    }

    async fn has_rows(
        &self,
        table: &Table,
        shard: Option<&(usize, String)>,
    ) -> Result<bool, Fault> {
        if table.columns.is_empty() {
            return Ok(false);
        }
        let target = &self.catalog.target;
        let Some((column, id)) = shard else {
            return Ok(!patiently(|| target.scan(table, &[0], None, 1)).await?.is_empty());
        };
        let id = Row::of([match (&table.columns[*column].kind, id.parse()) {
            (Type::Int64, Ok(number)) => Value::Int(number),
            _ => Value::Text(id),
        }]);
        let (by, values) = (&[*column], &[id.view()]);
        let lookup = Lookup { table, by, values, columns: by, limit: Some(1) };
        Ok(!patiently(|| target.read(lookup)).await?.is_empty())
    }

    /// Whether the job reads the same source as this one.
    fn is_beside(&self, record: &Record) -> bool {
        self.origins.iter().any(|origin| record.places.contains(&origin.place))
    }

    /// Whether the record is of this job, whichever state it had.
    fn is_namesake(&self, record: &Record, tables: &BTreeSet<String>) -> bool {
        let is_apart = self.is_live()
            && !(tables.is_empty() || record.tables.is_empty())
            && tables.is_disjoint(&record.tables);
        record.name == self.file.name && self.is_beside(record) && !is_apart
    }

    /// The job's record as of this checkpoint, following on from those that it replaces.
    fn record<'a>(&self, head: &Head, earlier: impl IntoIterator<Item = &'a Record>) -> Record {
        let mut record = Record {
            name: self.file.name.clone(),
            places: self.origins.iter().map(|origin| origin.place.clone()).collect(),
            is_live: self.is_live(),
            shadow_prefix: self.catalog.guarding.prefix.clone(),
            tables: self.written(head),
            writer: fastrand::u32(..),
            mark: head.mark + 1,
            saved: head.mark,
            lineage: if self.is_live() { origin::lineage(head.position.as_ref()) } else { 0 },
            sealed: head.sealed,
            skip_ddl: match &self.file.source {
                SourceSettings::Ticdc(own) => own.skip_ddl.iter().copied().collect(),
                _ => BTreeSet::new(),
            },
        };
        for earlier in earlier {
            record.tables.extend(earlier.tables.iter().cloned());
            record.mark = record.mark.max(earlier.mark + 1);
            record.lineage = record.lineage.max(earlier.lineage);
        }
        record
    }

    /// `sources` are tables that a live source has, beside those in the ledger.
    pub async fn remains(&self, head: Option<&Head>, sources: &[String]) -> Result<Remains, Fault> {
        let (known, prefix) = (self.catalog.current(), &self.catalog.guarding.prefix);
        let mut tables = head.map(|head| self.written(head)).unwrap_or_default();
        let sources = sources.iter().filter_map(|it| self.mapping.find_table(it, &known.schema));
        tables.extend(sources.map(|table| table.name.clone()));
        let (records, key) = (self.records().await?.unwrap_or_default(), head.map(record::key));
        let is_bound = key.as_ref().is_some_and(|key| records.contains_key(key));
        let (own, others): (Records, Records) = records.into_iter().partition(|(job, record)| {
            if is_bound { Some(job) == key.as_ref() } else { self.is_namesake(record, &tables) }
        });
        let is_open = own.values().any(|record| !record.sealed);
        if is_open && !is_bound && head.is_some_and(|head| head.mark > 0) {
            return Err(BindingError::OtherState(self.file.name.clone()).into());
        }
        let sharing = others.values().filter(|it| it.shadow_prefix.eq_ignore_ascii_case(prefix));
        let users: Vec<_> =
            sharing.clone().filter(|it| !it.sealed).map(|it| it.name.clone()).collect();
        tables.extend(own.values().chain(sharing).flat_map(|record| record.tables.clone()));

        let shadow_of = |name: &str| shadow::find(prefix, &known.whole, name);
        let mut unused = Vec::new();
        if users.is_empty() {
            unused.extend(tables.iter().filter_map(|name| shadow_of(name)));
            // A job that has no record may still set floors.
            let mut all = known.schema.tables().iter().filter_map(|table| shadow_of(&table.name));
            if all.all(|shadow| unused.iter().any(|it| it.name == shadow.name)) {
                unused.extend(shadow_of(&shadow::floors().name));
            }
        }
        // A live source refuses a target with rows that no record explains. Files cannot, since
        // they may follow a bulk load.
        let keeps_record = !own.is_empty() && !self.is_live();
        if self.is_live() && others.values().all(|other| other.sealed && other.is_live) {
            unused.extend(known.whole.table(shadow::RECORDS));
        }
        unused.retain(|_| self.catalog.guarding.create);
        let tables = unused.into_iter().cloned().collect();
        Ok(Remains { tables, users, is_open, keeps_record, own })
    }

    /// Marks the job's records as sealed, and removes the keys that it sampled.
    pub async fn seal(&self, remains: &Remains) -> Result<(), Fault> {
        for (job, record) in &remains.own {
            let mut edit = Edit::default();
            edit.remove(&self.catalog, std::slice::from_ref(job)).await?;
            let (writer, mark) = (fastrand::u32(..), record.mark + 1);
            edit.put(job, &Record { sealed: true, writer, mark, ..record.clone() });
            patiently(|| edit.commit(&self.catalog, job, |_| true)).await?;
        }
        Ok(())
    }
}

fn names(holdings: &[Holding]) -> BTreeSet<String> {
    let held = holdings.iter().filter(|holding| !holding.table.columns.is_empty());
    held.map(|holding| holding.table.name.clone()).collect()
}
