//! Decides whether a state may write to the target. It changes nothing.

use std::collections::BTreeSet;

use super::record::{self, Record, Records};
use super::sample::{self, Loss};
use super::{Binder, BindingError, Holding, names};
use crate::model::Fault;
use crate::retry::patiently;
use crate::run::checkpoint::Head;
use crate::run::error::JobError;
use crate::schema::shadow;

#[derive(Default)]
pub struct Admission {
    /// `None` if the target has no table for them.
    pub(super) records: Option<Records>,
    /// The records of this job's earlier states.
    pub(super) replaces: Vec<String>,
    /// Their rows are in the target, and the source may have deleted some since.
    pub(super) owes_copy: bool,
    pub(super) tables: BTreeSet<String>,
}

impl Binder {
    pub async fn admit(&self, head: &Head) -> Result<Admission, Fault> {
        let is_new = head.mark == 0 && !self.has_started(head) && !head.owes_copy;
        // A job writes its record before its rows, so they are read the other way round.
        let holdings = if is_new { self.holdings().await? } else { Vec::new() };
        let filled = self.filled(&holdings).await?;
        let mut admission = Admission { tables: names(&holdings), ..Admission::default() };
        admission.tables.extend(self.written(head));
        let found = self.records().await?;
        let none = Records::new();
        let records = found.as_ref().unwrap_or(&none);
        let is_namesake = |record: &Record| self.is_namesake(record, &admission.tables);
        match records.get(&record::key(head)) {
            Some(own) if own.sealed => return Err(JobError::Sealed.into()),
            Some(own) if own.saved > head.mark => {
                return Err(BindingError::OlderState(self.file.state.path.clone()).into());
            }
            Some(own) if own.mark < head.mark => return Err(BindingError::OlderTarget.into()),
            Some(_) => {}
            None if is_new => {
                let namesakes = records.iter().filter(|(_, record)| is_namesake(record));
                admission.replaces = namesakes.map(|(job, _)| job.clone()).collect();
                match self.is_live() {
                    true => {
                        admission.owes_copy =
                            self.admit_live(&filled, records, &admission.replaces)?
                    }
                    false => self.admit_files(records).await?,
                }
            }
            None if records.values().any(is_namesake) && !head.owes_copy => {
                return Err(BindingError::OtherState(self.file.name.clone()).into());
            }
            None if head.mark > 0 => return Err(BindingError::NoRecord.into()),
            None if head.owes_copy => {
                // It died while it took over from the job's earlier state.
                let namesakes = records.iter().filter(|(_, record)| is_namesake(record));
                admission.replaces = namesakes.map(|(job, _)| job.clone()).collect();
                self.refuse_ended(records, &admission.tables).await?;
            }
            None => {
                self.refuse_ended(records, &admission.tables).await?;
                self.require_shadows(head)?;
            }
        }
        Ok(Admission { records: found, ..admission })
    }

    pub(super) async fn filled<'a>(
        &self,
        holdings: &'a [Holding],
    ) -> Result<Vec<&'a Holding>, Fault> {
        let mut filled = Vec::new();
        for holding in holdings {
            if self.has_rows(&holding.table, holding.shard.as_ref()).await? {
                filled.push(holding);
            }
        }
        Ok(filled)
    }

    /// Every row that is there must be this job's or another shard's. Says whether any is this job's.
    fn admit_live(
        &self,
        filled: &[&Holding],
        records: &Records,
        earlier: &[String],
    ) -> Result<bool, BindingError> {
        let mut has_own = false;
        for Holding { table, shard, .. } in filled {
            let table = table.name.clone();
            let writers = records.iter().filter(|(_, record)| record.tables.contains(&table));
            if let Some((_, ended)) = writers.clone().find(|(_, record)| record.sealed) {
                return Err(BindingError::Ended { job: ended.name.clone(), table });
            }
            let (own, mut others): (Vec<_>, Vec<_>) =
                writers.partition(|(job, _)| earlier.contains(job));
            others.retain(|_| shard.is_none());
            let is_shard = |(_, other): &(&String, &Record)| {
                other.is_live && other.name != self.file.name && !self.is_beside(other)
            };
            match (own.is_empty(), others.first()) {
                (false, None) => has_own = true,
                (false, Some((_, other))) => {
                    return Err(BindingError::Shared { job: other.name.clone(), table });
                }
                (true, Some(_)) if others.iter().all(is_shard) => {}
                (true, _) => return Err(BindingError::Unexplained(table)),
            }
        }
        Ok(has_own)
    }

    /// Files may follow a bulk load or Google's template, so rows need no record. But shadow rows
    /// whose own rows are gone would drop the very changes that bring those back.
    async fn admit_files(&self, records: &Records) -> Result<(), Fault> {
        let all = self.catalog.current().schema.tables().iter().map(|it| it.name.clone()).collect();
        self.refuse_ended(records, &all).await?;
        let emptied = self.emptied(records).await?.into_iter();
        let known = self.catalog.current();
        let is_guarded = |name: &String| {
            known.schema.table(name).is_some()
                && shadow::find(&self.catalog.guarding.prefix, &known.whole, name).is_some()
        };
        match emptied.into_iter().find(is_guarded) {
            Some(table) => Err(BindingError::RowsLost(table).into()),
            None => Ok(()),
        }
    }

    /// The tables whose rows are gone, by any job's samples.
    pub(super) async fn emptied(&self, records: &Records) -> Result<BTreeSet<String>, Fault> {
        let mut emptied = BTreeSet::new();
        for job in records.iter().filter(|(_, record)| !record.sealed).map(|(job, _)| job) {
            let samples = record::samples(&self.catalog, job).await?;
            let names = samples.keys().cloned().collect();
            let look = patiently(|| sample::look(&self.catalog, &names, &samples)).await?;
            let losses = look.losses.into_iter().filter(|(_, loss)| *loss != Loss::Shadow);
            emptied.extend(losses.map(|(table, _)| table));
        }
        Ok(emptied)
    }

    /// Keeps a state without a record out of those tables that the application may have taken over.
    pub(super) async fn refuse_ended(
        &self,
        records: &Records,
        tables: &BTreeSet<String>,
    ) -> Result<(), Fault> {
        let known = self.catalog.current();
        // A live source's own shard is never another job's.
        let matters = |it: &&Record| it.sealed && (!self.is_live() || self.is_beside(it));
        for ended in records.values().filter(matters) {
            for table in ended.tables.intersection(tables).filter_map(|it| known.schema.table(it)) {
                if self.has_rows(table, None).await? {
                    let (job, table) = (ended.name.clone(), table.name.clone());
                    return Err(BindingError::Ended { job, table }.into());
                }
            }
        }
        Ok(())
    }

    /// All that can be asked of a job that has run without a record.
    pub(super) fn require_shadows(&self, head: &Head) -> Result<(), BindingError> {
        if head.tally.total().applied <= head.applied_before_reset {
            return Ok(());
        }
        let (known, prefix) = (self.catalog.current(), &self.catalog.guarding.prefix);
        let applied = head.tally.tables.iter().filter(|(_, counts)| counts.applied > 0);
        let mut bare =
            applied.filter_map(|(name, _)| match self.mapping.find_table(name, &known.schema) {
                _ if !known.has_shadows() => Some(name),
                // A live source has a table and its shadow dropped when the key changes.
                Some(table) if !self.is_live() => {
                    shadow::find(prefix, &known.whole, &table.name).is_none().then_some(&table.name)
                }
                _ => None,
            });
        bare.next().map_or(Ok(()), |table| Err(BindingError::NoShadow(table.clone())))
    }
}
