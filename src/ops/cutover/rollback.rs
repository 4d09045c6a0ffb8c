//! What a cutover does for the way back.

use std::collections::BTreeSet;

use super::Halt;
use crate::config::PipelineFile;
use crate::connect::{self, rollback};
use crate::db::stream::Definition;
use crate::model::{Fault, Finding};
use crate::ops::verify::sides::Sides;
use crate::retry::patiently;
use crate::run::checkpoint::{Checkpoint, Head};
use crate::run::reverse::{RECEIPT, Receipt, Saved, WayBack};
use crate::run::state::Verification;
use crate::sink::rollback::position::Tables;

const SECONDS_A_DAY: u32 = 86_400;

pub struct Preparation {
    way: WayBack,
    definition: Definition,
    /// The key of the job's position rows.
    job: String,
}

/// What could not come back, and what would come back changed. It writes nothing.
pub async fn findings(file: &PipelineFile) -> Result<Vec<Finding>, Fault> {
    Ok(survey(file).await?.1)
}

async fn survey(file: &PipelineFile) -> Result<(Preparation, Vec<Finding>), Fault> {
    let way = WayBack::open(file).await?;
    let routes = way.sink.survey().await?;
    let mut findings = way.denials(&routes, true).await?;
    findings.extend(routes.findings(way.sink.shards()));
    let loose = if findings.iter().any(|it| it.is_problem) {
        Vec::new()
    } else {
        way.sink.loose_keys(&routes).await?
    };
    for (shard, key) in loose {
        let cause = "one of its ends stays behind, so it neither refuses nor cascades a change that \
            comes back";
        let remedy =
            "`cutback` reads its table, with the login of `rollback.url`, and stops at an orphan.";
        findings.push(Finding::warning(
            shard.place(&format!("foreign key {}", key.name)),
            cause,
            remedy,
        ));
    }
    for name in &rollback::settings(file)?.leave {
        let is_column = |(table, column)| {
            routes.schema.table(table).is_some_and(|it| it.position(column).is_some())
        };
        if routes.schema.table(name).is_none() && !name.rsplit_once('.').is_some_and(is_column) {
            let cause = format!("Spanner has no table or column `{name}`");
            findings.push(Finding::warning("rollback.leave", cause, "Correct it, or remove it."));
        }
    }
    let tables = BTreeSet::from_iter(routes.all().map(|route| route.plan.layout.table.clone()));
    let behind = way.others(&routes).map(|it| it.name.as_str()).filter(|it| !routes.leads_to(it));
    let behind = Vec::from_iter(behind).join(", ");
    findings.extend((!behind.is_empty()).then(|| {
        let cause =
            format!("no table of the source goes to Spanner's {behind}, so none comes back");
        Finding::warning("rollback", cause, "If that is meant, list them in `rollback.leave`.")
    }));
    let definition = Definition {
        tables,
        has_old_values: routes.all().any(|route| route.is_keyless()),
        retention_seconds: rollback::settings(file)?.retention_days * SECONDS_A_DAY,
    };
    let job = Head::read_or_new(file).await?.key();
    Ok((Preparation { way, definition, job }, findings))
}

/// Fails with every problem among the findings.
pub(super) fn require_none(what: &str, findings: &[Finding]) -> Result<(), Halt> {
    let problems = findings.iter().filter(|it| it.is_problem).map(|it| format!("\n  {it}"));
    match String::from_iter(problems) {
        problems if problems.is_empty() => Ok(()),
        problems => Err(Halt::Unfit(format!("{what}:{problems}\n"), None)),
    }
}

impl Preparation {
    /// `None` without `[rollback]`. It writes nothing.
    pub(super) async fn check(sides: &Sides) -> Result<Option<Self>, Halt> {
        if sides.file.rollback.is_none() {
            return Ok(None);
        }
        let (preparation, mut findings) = patiently(|| survey(&sides.file)).await?;
        for pair in sides.pairs.values().flatten().filter(|pair| pair.is_shared) {
            let remedy = "Move all shards with one job, or remove [rollback].";
            let place = format!("Spanner's table {}", pair.table.name);
            findings.push(Finding::problem(place, "another job writes it too", remedy));
        }
        require_none("not everything could come back", &findings)?;
        Ok(Some(preparation))
    }

    /// Makes the position rows. That is DDL in the source, so it comes before its log is watched.
    pub(super) async fn create_tables(&self) -> Result<(), Fault> {
        for shard in self.way.sink.shards() {
            patiently(|| Tables::create(&*shard.writer, &self.job)).await?;
        }
        Ok(())
    }

    /// One that an earlier attempt has left is kept, if it is as it should be.
    pub(super) async fn create_stream(&self) -> Result<(), Fault> {
        let stream = &self.way.stream;
        patiently(|| async {
            match stream.describe().await? {
                Some(held) if held == self.definition => Ok(()),
                Some(_) => stream.remove().await.and(stream.create(&self.definition).await),
                None => stream.create(&self.definition).await,
            }
        })
        .await
    }

    /// Stores Spanner's time as the way back's first position. The way there must be at rest.
    pub(super) async fn mark_start(&self, sides: &Sides) -> Result<(), Fault> {
        let (file, stream) = (sides.file.reversed(), &self.way.stream);
        let reading = async {
            let both = || async { tokio::try_join!(stream.now(), stream.describe()) };
            patiently(both).await
        };
        let claiming = async {
            let (state, identity) = (connect::state(&file).await?, connect::identity(&file));
            // The job may have been there and back before, and started over.
            tokio::try_join!(
                async { Ok(state.delete(RECEIPT).await?) },
                Verification::forget(&state)
            )?;
            let renew = |head: &mut Head| {
                (head.sealed, head.identity) = (false, identity.clone());
                head.origins.clear();
                Ok(())
            };
            Checkpoint::claim(&state, &identity, renew).await
        };
        let ((start, held), mut checkpoint) = tokio::try_join!(reading, claiming)?;
        if held.as_ref() != Some(&self.definition) {
            let cause = format!("the change stream `{}` was altered meanwhile", stream.name());
            return Err(crate::db::driver::LiveError::Failed(cause).into());
        }
        let saved = Saved::at_cutover(self.job.clone(), start, &self.definition, &sides.schema);
        checkpoint.head.progress = saved.progress(self.definition.retention_seconds);
        checkpoint.head.position = Some(saved.write());
        checkpoint.save().await
    }

    /// After a cutover that did not come about, the stream would only cost, and block DDL.
    pub(super) async fn withdraw(&self, file: &PipelineFile) -> Result<(), Fault> {
        // A receipt may yet be followed by its seal.
        if Receipt::read(file).await?.is_none() && self.way.stream.describe().await?.is_some() {
            self.way.stream.remove().await?;
        }
        Ok(())
    }
}
