//! Keeps jobs with different sources out of one table, where equal keys would overwrite each other.
//!
//! Before a job's first write to a table, or to one shard's part of it, a single transaction reads
//! the other jobs' claims and writes its own. So of two jobs, the later one sees the earlier.

use async_trait::async_trait;

use super::{Binder, BindingError};
use crate::model::{Batch, Fault};
use crate::retry::patiently;
use crate::run::checkpoint::Head;
use crate::sink::guarded::claims::{Claimant, Destination, JobClaims};
use crate::sink::guarded::record::{self, Content, Edit, Record, Update};

impl Content for Claimant {
    const KIND: &str = "claim";
}

#[async_trait]
impl JobClaims for Binder {
    async fn claim(&self, batch: &Batch) -> Result<(), Fault> {
        let Some(job) = self.job.get_or_try_init(|| self.find_job()).await? else { return Ok(()) };
        let (own, to) = (Claimant::of(&batch.shape), self.destination(&batch.shape));
        // The table's rows wait for this, so the reads go together, and then the writes.
        let unclaimed = async {
            let Some(to) = to.filter(Destination::exists) else { return Ok(None) };
            let name = to.name();
            let held = record::get::<Claimant>(&self.catalog, job, &name);
            let (held, has_rows) = tokio::try_join!(held, to.has_rows(&self.catalog))?;
            Ok(held.is_none().then_some((to, has_rows)))
        };
        let (route, unclaimed) = tokio::try_join!(self.new_route(job, batch), unclaimed)?;
        let claiming = async {
            let Some((to, has_rows)) = &unclaimed else { return Ok(()) };
            patiently(|| self.try_claim(job, &own, to, *has_rows)).await
        };
        let (noted, claimed) = tokio::join!(self.note_route(job, batch, route), claiming);
        noted.and(claimed)
    }
}

impl Binder {
    /// For a process that runs no coordinator. Its first batch comes after the record is written.
    async fn find_job(&self) -> Result<Option<String>, Fault> {
        let (job, records) = (Head::read_or_new(&self.file).await?.key(), self.records().await?);
        match records.map(|records| records.contains_key(&job)) {
            Some(false) => Err(BindingError::UnsharedState.into()),
            found => Ok(found.map(|_| job)),
        }
    }

    async fn try_claim(
        &self,
        job: &str,
        own: &Claimant,
        to: &Destination,
        has_rows: bool,
    ) -> Result<(), Fault> {
        let mut update = Update::begin(&self.catalog).await;
        let mut others = update.records().await?;
        let is_known = others.remove(job).is_some_and(|it| it.tables.contains(&to.table.name));
        // A job that has ended counts only while the table holds rows that this job has not met.
        others.retain(|_, other| !other.sealed || (has_rows && !is_known));
        let claims = update.of_jobs::<Claimant>(&others, &to.name()).await?;
        let checked = others.iter().try_for_each(|(job, other)| {
            self.check_claim(to, other, claims.get(job).map(|held| own.has_origin_of(held)))
        });
        if let Err(refusal) = checked {
            update.rollback().await;
            return Err(refusal.into());
        }
        let mut edit = Edit::default();
        edit.put(job, &to.name(), own);
        update.commit(&edit).await
    }

    /// Refuses a table that `other` fills from another source. If `other` has a claim to it,
    /// `is_alike` says whether that names this job's schema, stream and shard.
    pub(super) fn check_claim(
        &self,
        to: &Destination,
        other: &Record,
        is_alike: Option<bool>,
    ) -> Result<(), BindingError> {
        // A record outlasts its claims, and lists a live source's tables before it has any.
        let writes = is_alike.is_some()
            || (to.shard_in_key().is_none() && other.tables.contains(&to.table.name));
        let is_same = self.has_same_source(other) && is_alike != Some(false);
        if !writes || is_same || to.has_own_shard_column || self.file.mapping.merge_schemas {
            return Ok(());
        }
        let (job, place) = (other.name.clone(), other.places.join(", "));
        Err(BindingError::Claimed { job, place, table: to.table.name.clone() })
    }
}
