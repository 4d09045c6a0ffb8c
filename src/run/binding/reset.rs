//! Starts a job over, and says beforehand whose rows that could destroy.

use std::collections::BTreeSet;

use super::{Binder, BindingError, Origin, Survey, origin, table_names};
use crate::config::PipelineFile;
use crate::connect;
use crate::model::{Fault, Table};
use crate::run::checkpoint::{Checkpoint, Head};
use crate::run::reverse::{self, RECEIPT};
use crate::run::state::Verification;
use crate::sink::guarded::claims::{self, Destination};
use crate::sink::guarded::record::{self, Edit, Record, Records};

const SEALED: &str = "The job was cut over or cleaned up, so the application may have written to \
    the target since. Starting over overwrites or deletes those rows.";

pub struct Reset {
    /// For people. Any of them needs their consent.
    pub risks: BTreeSet<String>,
    file: PipelineFile,
    keeps_rows: bool,
    /// For a target that has tables.
    target: Option<TargetPlan>,
}

/// What a reset does in the target.
struct TargetPlan {
    binder: Binder,
    survey: Survey,
    /// The records that give way to the job's new one.
    replaced: Records,
    /// Shadow tables that have outlived their rows.
    stale: Vec<Table>,
}

impl Reset {
    /// Changes nothing. With `keeps_rows`, a live source is copied as if for the first time, and
    /// files are not read again, so they bring back no row that was deleted in the target.
    pub async fn plan(file: &PipelineFile, keeps_rows: bool) -> Result<Self, Fault> {
        if let Some(reversed) = reverse::begun(file).await?
            && !Head::read_or_new(&reversed).await?.sealed
        {
            return Err(BindingError::FlowsBack.into());
        }
        let head = Head::read_or_new(file).await?;
        let risks = BTreeSet::from_iter(head.sealed.then(|| SEALED.to_owned()));
        let mut reset = Self { risks, file: file.clone(), keeps_rows, target: None };
        if connect::table_settings(file).is_some() {
            reset.target = Some(reset.plan_target(Binder::open(file).await?, &head).await?);
        } else if keeps_rows {
            return Err(BindingError::NothingToKeep.into());
        }
        Ok(reset)
    }

    async fn plan_target(&mut self, binder: Binder, head: &Head) -> Result<TargetPlan, Fault> {
        let (known, mut destinations) =
            (binder.catalog.current(), binder.live_destinations().await?);
        let survey = binder.survey(head, table_names(&destinations)).await?;
        let Survey { has_table, records, own, others, tables, .. } = &survey;
        if self.keeps_rows && !has_table && !binder.catalog.guarding.create {
            return Err(BindingError::NoTable(record::ddl(known.whole.dialect)).into());
        }
        if !binder.is_live() {
            // Files may turn out to hold any table.
            let ended = records.values().filter(|it| it.sealed).flat_map(|it| &it.tables);
            let all = ended.chain(tables).filter_map(|name| known.schema.table(name));
            destinations = all.map(Destination::whole).collect();
        }
        let explains_rows = !own.is_empty()
            || (binder.ran_unrecorded(head)
                && head.identity == connect::identity(&self.file)
                && known.has_shadows());
        let (deletes, mut replaced) = (binder.is_live() && !self.keeps_rows, own.clone());
        for Destination { table, shard, .. } in binder.filled(&destinations).await? {
            let writes = |(_, record): &(&String, &Record)| record.tables.contains(&table.name);
            if let Some((job, ended)) = records.iter().filter(writes).find(|(_, it)| it.sealed) {
                self.risks.insert(match own.contains_key(job) {
                    true => SEALED.to_owned(),
                    false => format!(
                        "The job `{}` was cut over or cleaned up, so the application may have \
                         written to its tables since. Starting over overwrites or deletes those rows.",
                        ended.name
                    ),
                });
            }
            let sharing = others.iter().filter(writes).filter(|_| shard.is_none());
            for (job, other) in sharing.clone().filter(|_| deletes) {
                replaced.insert(job.clone(), other.clone());
                self.risks.insert(format!(
                    "The job `{}` writes the same tables. Its rows are deleted, and it stops.",
                    other.name
                ));
            }
            if !explains_rows && sharing.count() == 0 {
                let verb = if deletes { "overwritten or deleted" } else { "overwritten" };
                self.risks.insert(format!(
                    "`{}` holds rows that no record explains. They may be {verb}.",
                    table.name
                ));
            }
        }
        let mut plan = TargetPlan { binder, survey, replaced, stale: Vec::new() };
        if !plan.binder.is_live() {
            if let Err(BindingError::OtherSource { stored, .. }) =
                Origin::check(&head.origins, &plan.binder.origins)
            {
                self.risks.insert(format!(
                    "The rows that came from {stored} stay in the target, with their versions. \
                     That is right only if the new place has the changes of the same database."
                ));
            }
            if !self.keeps_rows {
                plan.binder.refuse_remapped_rows(&plan.survey.own).await?;
            }
            plan.find_stale(head, self.keeps_rows).await?;
        }
        Ok(plan)
    }

    /// Fences any run, lifts a seal, and binds the state to the file's source and target. Files
    /// are read again by the next run, and a live source is copied again.
    pub async fn carry_out(self) -> Result<(), Fault> {
        let (state, identity) = (connect::state(&self.file).await?, connect::identity(&self.file));
        let (origins, is_live) = (Origin::of(&self.file)?, self.file.source.live().is_some());
        let replaced = self.target.iter().flat_map(|target| target.replaced.values());
        let lineage = replaced.map(|record| record.lineage).max().unwrap_or(0);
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
        let checkpoint = Checkpoint::claim(&state, &identity, admit).await?;
        state.delete(RECEIPT).await?;
        claims::forget(&state).await?;
        Verification::forget(&state).await?;
        match self.target {
            Some(target) => target.carry_out(checkpoint).await,
            None => Ok(()),
        }
    }
}

impl TargetPlan {
    /// Files give their changes under the same versions again, so a shadow row that has lost its
    /// row would keep that row out.
    async fn find_stale(&mut self, head: &Head, keeps_rows: bool) -> Result<(), Fault> {
        let (binder, mut emptied) = (&self.binder, BTreeSet::new());
        if !keeps_rows {
            emptied = binder.emptied(&self.survey.records).await?;
        }
        let known = binder.catalog.current();
        let went_back = self.survey.records.get(&head.key()).map_or(0, |own| own.mark) < head.mark;
        for table in self.survey.tables.iter().filter_map(|name| known.schema.table(name)) {
            // A job without a record has no samples.
            let is_empty = !keeps_rows && head.mark == 0 && !binder.has_rows(table).await?;
            if is_empty || (went_back && connect::keeps_shadows_apart(&binder.file)) {
                emptied.insert(table.name.clone());
            }
        }
        for name in &emptied {
            let Some(shadow) = known.shadow_of(name) else { continue };
            if !binder.has_rows(shadow).await? {
                continue;
            }
            if !binder.catalog.guarding.create {
                return Err(BindingError::StaleShadow(shadow.name.clone()).into());
            }
            self.stale.push(shadow.clone());
            // Other jobs have lost their rows too, and must not take this job's for them.
            let shares = |(_, it): &(String, Record)| !it.sealed && it.tables.contains(name);
            self.replaced.extend(self.survey.records.clone().into_iter().filter(shares));
        }
        Ok(())
    }

    async fn carry_out(self, mut checkpoint: Checkpoint) -> Result<(), Fault> {
        let (binder, catalog) = (&self.binder, &*self.binder.catalog);
        catalog.drop_tables(&self.stale).await?;
        if !self.survey.has_table && !catalog.guarding.create {
            checkpoint.head.mark = 0;
            return checkpoint.save().await;
        }
        if !self.survey.has_table {
            record::create(catalog).await?;
        }
        let (head, job, mut edit) = (&checkpoint.head, checkpoint.head.key(), Edit::default());
        // A run that was fenced just now may have written a few more marks.
        let latest = record::get::<Record>(catalog, &job, "").await?;
        let mut record = binder.record(head, self.replaced.values().chain(&latest));
        record.tables.extend(self.survey.tables);
        for job in self.replaced.keys() {
            edit.remove(catalog, job).await?;
        }
        edit.put(&job, "", &record);
        binder.renew_routes(head, &self.survey.routes, true, &mut edit);
        edit.commit(catalog).await?;
        checkpoint.head.mark = record.mark;
        checkpoint.save().await?;
        // No copy of the state from before the reset may go on.
        let mut edit = Edit::default();
        edit.put(&job, "", &Record { mark: record.mark + 1, saved: record.mark, ..record.clone() });
        edit.commit_if(catalog, &job, "", |held| held == Some(&record)).await.map(drop)
    }
}
