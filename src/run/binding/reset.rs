//! Starts a job over, and says beforehand whose rows that could destroy.

use std::collections::BTreeSet;

use super::record::{self, Edit, Record, Records};
use super::{Binder, BindingError, Holding, Origin, names, origin};
use crate::config::PipelineFile;
use crate::connect::{self, live};
use crate::model::{Fault, Table};
use crate::retry::patiently;
use crate::run::checkpoint::{Checkpoint, Head};
use crate::schema::shadow;
use crate::sink::guarded::claims;

const SEALED: &str = "The job was cut over or cleaned up, so the application may have written to \
    the target since. Starting over overwrites or deletes those rows.";

pub struct Reset {
    /// For people. Any of them needs their consent.
    pub risks: Vec<String>,
    file: PipelineFile,
    keeps_rows: bool,
    /// For a target that has tables.
    binder: Option<Binder>,
    records: Option<Records>,
    tables: BTreeSet<String>,
    /// The records that give way to the job's new one.
    replaces: BTreeSet<String>,
    /// Shadow tables that have outlived their rows.
    stale: Vec<Table>,
}

impl Reset {
    /// Changes nothing. With `keeps_rows`, a live source is copied as if for the first time, and
    /// files are not read again, so they bring back no row that was deleted in the target.
    pub async fn plan(file: &PipelineFile, keeps_rows: bool) -> Result<Self, Fault> {
        let has_tables = connect::table_settings(file).is_some();
        if keeps_rows && !has_tables {
            return Err(BindingError::NothingToKeep.into());
        }
        let identity = connect::identity(file);
        let head = Head::read(&connect::state(file).await?).await?;
        let head = head.unwrap_or_else(|| Head { identity, ..Head::default() });
        let mut reset = Self {
            risks: Vec::from_iter(head.sealed.then(|| SEALED.to_owned())),
            file: file.clone(),
            keeps_rows,
            binder: None,
            records: None,
            tables: BTreeSet::new(),
            replaces: BTreeSet::new(),
            stale: Vec::new(),
        };
        if has_tables {
            let binder = Binder::open(file).await?;
            reset.survey(&binder, &head).await?;
            reset.binder = Some(binder);
        }
        Ok(reset)
    }

    async fn survey(&mut self, binder: &Binder, head: &Head) -> Result<(), Fault> {
        let (known, key) = (binder.catalog.current(), record::key(head));
        let mut holdings = binder.holdings().await?;
        self.records = binder.records().await?;
        if self.keeps_rows && self.records.is_none() && !binder.catalog.guarding.create {
            return Err(BindingError::NoTable(record::ddl(known.whole.dialect)).into());
        }
        let records = self.records.clone().unwrap_or_default();
        self.tables = binder.written(head).into_iter().chain(names(&holdings)).collect();
        let is_own = |job: &String, record: &Record| {
            *job == key || (!records.contains_key(&key) && binder.is_namesake(record, &self.tables))
        };
        let (own, others): (Records, Records) =
            records.clone().into_iter().partition(|(job, record)| is_own(job, record));
        self.replaces = own.keys().cloned().collect();
        if !binder.is_live() {
            // Files may turn out to hold any table.
            let ended = records.values().filter(|it| it.sealed).flat_map(|it| &it.tables);
            let tables = ended.chain(&self.tables).collect::<BTreeSet<_>>().into_iter();
            let holding = |table: &Table| Holding {
                source: String::new(),
                table: table.clone(),
                shard: None,
            };
            holdings = tables.filter_map(|name| known.schema.table(name)).map(holding).collect();
        }
        // A job that ran before there were records, or that may not keep one.
        let is_unrecorded = head.mark == 0
            && binder.has_started(head)
            && head.identity == connect::identity(&self.file)
            && known.has_shadows();
        let sweeps = binder.is_live() && !self.keeps_rows;
        let mut risks = BTreeSet::new();
        for Holding { table, shard, .. } in binder.filled(&holdings).await? {
            let writes = |record: &&Record| record.tables.contains(&table.name);
            let name = &table.name;
            if let Some(ended) = records.values().filter(writes).find(|record| record.sealed) {
                risks.insert(match own.values().any(|own| own == ended) {
                    true => SEALED.to_owned(),
                    false => format!(
                        "The job `{}` was cut over or cleaned up, so the application may have \
                         written to its tables since. Starting over overwrites or deletes those rows.",
                        ended.name
                    ),
                });
            }
            let sharing = others.iter().filter(|(_, other)| writes(other) && shard.is_none());
            for (job, other) in sharing.clone().filter(|_| sweeps) {
                self.replaces.insert(job.clone());
                risks.insert(format!(
                    "The job `{}` writes the same tables. Its rows are deleted, and it stops.",
                    other.name
                ));
            }
            if own.is_empty() && !is_unrecorded && sharing.count() == 0 {
                let verb = if sweeps { "overwritten or deleted" } else { "overwritten" };
                risks.insert(format!(
                    "`{name}` holds rows that no record explains. They may be {verb}."
                ));
            }
        }
        if !binder.is_live() {
            if let Err(BindingError::OtherSource { stored, .. }) =
                Origin::check(&head.origins, &binder.origins)
            {
                risks.insert(format!(
                    "The rows that came from {stored} stay in the target, with their versions. \
                     That is right only if the new place has the changes of the same database."
                ));
            }
            self.find_stale(binder, head, &records).await?;
        }
        self.risks.retain(|risk| !risks.contains(risk));
        self.risks.extend(risks);
        Ok(())
    }

    /// Files give their changes under the same versions again, so a shadow row that has lost its
    /// row would keep that row out.
    async fn find_stale(
        &mut self,
        binder: &Binder,
        head: &Head,
        records: &Records,
    ) -> Result<(), Fault> {
        let mut emptied =
            if self.keeps_rows { BTreeSet::new() } else { binder.emptied(records).await? };
        let went_back = records.get(&record::key(head)).map_or(0, |own| own.mark) < head.mark;
        if went_back && connect::keeps_shadows_apart(&self.file) {
            emptied.extend(self.tables.iter().cloned());
        }
        let (known, guarding) = (binder.catalog.current(), &binder.catalog.guarding);
        for name in &emptied {
            let Some(shadow) = shadow::find(&guarding.prefix, &known.whole, name) else { continue };
            if !binder.has_rows(shadow, None).await? {
                continue;
            }
            if !guarding.create {
                return Err(BindingError::StaleShadow(shadow.name.clone()).into());
            }
            self.stale.push(shadow.clone());
            // They have lost their rows too, and must not take this job's for them.
            let sharing = records.iter().filter(|(_, it)| !it.sealed && it.tables.contains(name));
            self.replaces.extend(sharing.map(|(job, _)| job.clone()));
        }
        Ok(())
    }

    /// Fences any run, lifts a seal, and binds the state to the file's source and target. Files
    /// are read again by the next run, and a live source is copied again.
    pub async fn carry_out(self) -> Result<(), Fault> {
        let (state, identity) = (connect::state(&self.file).await?, connect::identity(&self.file));
        let (origins, is_live) = (Origin::of(&self.file)?, live::settings(&self.file).is_ok());
        let records = self.records.as_ref().into_iter().flatten();
        let replaced = records.filter(|(job, _)| self.replaces.contains(*job)).map(|(_, it)| it);
        let lineage = replaced.clone().map(|record| record.lineage).max().unwrap_or(0);
        let admit = |head: &mut Head| {
            head.identity.target.clone_from(&identity.target);
            let goes_on = self.keeps_rows && Origin::check(&head.origins, &origins).is_ok();
            head.origins.clear();
            head.applied_before_reset = head.tally.total().applied;
            (head.sealed, head.owes_copy) = (false, is_live && !self.keeps_rows);
            let lineage = lineage.max(origin::lineage(head.position.as_ref()));
            head.position.take_if(|_| if is_live { self.keeps_rows } else { !goes_on });
            if is_live {
                origin::outrank(&mut head.position, &origins, lineage);
            }
            Ok(())
        };
        let mut checkpoint = Checkpoint::claim(&state, &identity, admit).await?;
        claims::forget(&state).await?;
        let Some(binder) = &self.binder else { return Ok(()) };
        let catalog = &*binder.catalog;
        let drops =
            self.stale.iter().flat_map(|it| shadow::drop_ddl(catalog.current().whole.dialect, it));
        let drops: Vec<_> = drops.collect();
        if !drops.is_empty() {
            patiently(|| catalog.target.alter(&drops)).await?;
        }
        if self.records.is_none() && !catalog.guarding.create {
            checkpoint.head.mark = 0;
            return checkpoint.save().await;
        }
        if self.records.is_none() {
            record::create(catalog).await?;
        }
        let (job, mut edit) = (record::key(&checkpoint.head), Edit::default());
        let mut record = binder.record(&checkpoint.head, replaced);
        record.tables.extend(self.tables.iter().cloned());
        // A run that was fenced just now may have written a few more marks.
        let current = binder.records().await?.unwrap_or_default();
        record.mark = record.mark.max(current.get(&job).map_or(0, |own| own.mark + 1));
        edit.remove(catalog, &Vec::from_iter(self.replaces.iter().cloned())).await?;
        edit.put(&job, &record);
        patiently(|| edit.commit(catalog, &job, |_| true)).await?;
        checkpoint.head.mark = record.mark;
        checkpoint.save().await?;
        // No copy of the state from before the reset may go on.
        let mut edit = Edit::default();
        edit.put(&job, &Record { mark: record.mark + 1, saved: record.mark, ..record.clone() });
        patiently(|| edit.commit(catalog, &job, |held| held == Some(&record))).await.map(drop)
    }
}
