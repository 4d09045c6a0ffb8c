//! What a job that ends leaves in its target.

use super::{Binder, BindingError, Survey};
use crate::model::{Fault, Table};
use crate::run::checkpoint::Head;
use crate::schema::shadow;
use crate::sink::guarded::record::{self, Edit, Record, Records};
use crate::sink::ordered::position;

pub struct Remains {
    /// The shadow tables that no job needs any more, and then perhaps the table of records.
    pub tables: Vec<Table>,
    /// The jobs that still use the shadow tables.
    pub users: Vec<String>,
    /// Whether a record still shows the job as going on.
    pub is_open: bool,
    /// Whether its record stays, since nothing else would keep it from being run anew.
    pub keeps_record: bool,
    /// Whether the table of records stays for the marks of users' pipelines.
    pub has_pipelines: bool,
    own: Records,
}

impl Binder {
    /// `sources` are tables that a live source has, beside those in the ledger.
    pub async fn remains(&self, head: Option<&Head>, sources: &[String]) -> Result<Remains, Fault> {
        let (known, prefix) = (self.catalog.current(), &self.catalog.guarding.prefix);
        let head = head.cloned().unwrap_or_default();
        let tables = sources.iter().filter_map(|source| self.target_of(source)).collect();
        let Survey { own, others, mut tables, .. } = self.survey(&head, tables).await?;
        let is_open = own.values().any(|record| !record.sealed);
        if is_open && !own.contains_key(&head.key()) && head.mark > 0 {
            return Err(BindingError::OtherState(self.file.name.clone()).into());
        }
        let sharing = others.values().filter(|it| it.shadow_prefix.eq_ignore_ascii_case(prefix));
        let users: Vec<_> =
            sharing.clone().filter(|it| !it.sealed).map(|it| it.name.clone()).collect();
        tables.extend(own.values().chain(sharing).flat_map(|record| record.tables.clone()));

        let mut unused = Vec::new();
        if users.is_empty() {
            unused.extend(tables.iter().filter_map(|name| known.shadow_of(name)));
            // A job that has no record may still set floors.
            let mut all = known.schema.tables().iter().filter_map(|it| known.shadow_of(&it.name));
            if all.all(|shadow| unused.iter().any(|it| it.name == shadow.name)) {
                unused.extend(known.shadow_of(&shadow::FLOORS.name));
            }
        }
        // A live source refuses a target with rows that no record explains. Files cannot, since
        // they may follow a bulk load.
        let keeps_record = !own.is_empty() && !self.is_live();
        let has_pipelines = record::has_pipelines(&self.catalog).await?;
        if self.is_live() && others.values().all(|other| other.sealed && other.is_live) {
            unused.extend(known.whole.table(shadow::POSITIONS));
            unused.extend(known.whole.table(shadow::RECORDS).filter(|_| !has_pipelines));
        }
        unused.retain(|_| self.catalog.guarding.create);
        let tables = unused.into_iter().cloned().collect();
        Ok(Remains { tables, users, is_open, keeps_record, has_pipelines, own })
    }

    /// Marks the job's records as sealed, and removes its other rows.
    pub async fn seal(&self, remains: &Remains) -> Result<(), Fault> {
        for (job, record) in &remains.own {
            let mut edit = Edit::default();
            edit.remove(&self.catalog, job).await?;
            let (writer, mark) = (fastrand::u32(..), record.mark + 1);
            edit.put(job, "", &Record { sealed: true, writer, mark, ..record.clone() });
            edit.commit(&self.catalog).await?;
        }
        position::remove_ended(&self.catalog).await
    }

    /// Removes the records of another job, which stops it if it still runs. Its rows stay.
    pub async fn forget(&self, name: &str) -> Result<(), Fault> {
        let (own, mut edit) = (Head::read_or_new(&self.file).await?.key(), Edit::default());
        let all = self.records().await?.unwrap_or_default().into_iter();
        let (records, others): (Records, Records) =
            all.partition(|(job, record)| record.name == name && *job != own);
        if records.is_empty() {
            return Err(BindingError::NoSuchJob(name.to_owned()).into());
        }
        // Positions in another source's log would outrank this job's at random. A live source
        // outranks them by its lineage.
        if !self.is_live() && self.catalog.guarding.create {
            let known = self.catalog.current();
            let foreign = records.values().filter(|record| !self.has_same_source(record));
            let is_unused = |table: &&String| others.values().all(|it| !it.tables.contains(*table));
            let tables = foreign.flat_map(|record| &record.tables).filter(is_unused);
            let shadows: Vec<_> = tables.filter_map(|it| known.shadow_of(it).cloned()).collect();
            self.catalog.drop_tables(&shadows).await?;
        }
        for job in records.keys() {
            edit.remove(&self.catalog, job).await?;
        }
        edit.commit(&self.catalog).await?;
        position::remove_ended(&self.catalog).await
    }
}
