//! What a cutover requires that a comparison of rows cannot show.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Halt, Options};
use crate::config::PipelineFile;
use crate::db::driver::OpenWrites;
use crate::model::{Fault, Remedy};
use crate::ops::schema::{self, Schemas};
use crate::ops::verify::sides::Sides;
use crate::retry::patiently;
use crate::run::status;
use crate::schema::plan::Step;

const LONGEST_DEPLOY: Duration = Duration::from_secs(40);
const POLL: Duration = Duration::from_millis(100);

/// What can be refused before any row is read.
pub async fn require_all(
    sides: &Sides,
    differences: &[Step],
    options: &Options,
) -> Result<(), Halt> {
    Writers::default().find(sides).await?;
    require_every_table(sides).await?;
    if !options.allow_schema_differences {
        require_rules(differences)?;
    }
    if !sides.schema.unfinished.is_empty() {
        return Err(Halt::Obstacle(format!(
            "Spanner is still building or validating {}; `spanferry schema --apply` waits for that",
            sides.schema.unfinished.join(", ")
        )));
    }
    for pair in sides.pairs.values().flatten() {
        if !sides.await_copy(pair).await? {
            return Err(Halt::Obstacle(format!("the job is still copying `{}`", pair.table.name)));
        }
    }
    Ok(())
}

/// Each table of the source must be migrated, or left out by the pipeline file in so many words.
async fn require_every_table(sides: &Sides) -> Result<(), Halt> {
    let mut passed_over = BTreeSet::new();
    for shard in &sides.shards {
        for table in shard.driver.passed_over(&shard.catalog).await? {
            let is_dropped = matches!(sides.mapping.project(&Arc::new(table.shape())), Ok(None));
            passed_over.extend((!is_dropped).then(|| format!("`{}`", table.name)));
        }
    }
    if passed_over.is_empty() {
        return Ok(());
    }
    let obstacle = format!(
        "the job passes over the source's {}, and `spanferry check` says why; list each in \
         `tables` to migrate it, or in `exclude_tables` to leave it behind",
        Vec::from_iter(passed_over).join(", ")
    );
    Err(Halt::Unfit(obstacle, None))
}

/// The target must have all that the application would miss of the wanted schema, by any name.
fn require_rules(differences: &[Step]) -> Result<(), Halt> {
    let lacking = Vec::from_iter(differences.iter().filter_map(|step| step.lack.as_deref()));
    if lacking.is_empty() {
        return Ok(());
    }
    let obstacle = format!(
        "the target lacks {}; `spanferry schema --apply` creates them, and \
         `--allow-schema-differences` accepts a schema of your own design",
        lacking.join(", ")
    );
    Err(Halt::Unfit(obstacle, Some(Remedy::Schema)))
}

/// Gives a running job some time to take a deploy that has just been made.
pub async fn await_deploy(file: &PipelineFile) -> Result<Schemas, Fault> {
    let (schemas, began) = (patiently(|| Schemas::open(file, false)).await?, Instant::now());
    while began.elapsed() < LONGEST_DEPLOY && schemas.is_deploying().await? {
        let job = status(file).await?;
        if !job.running || schema::is_paused(&job, 1) {
            break;
        }
        tokio::time::sleep(POLL).await;
    }
    // The job may have finished since the target's schema was read.
    schemas.deployer.cache.read_now().await?;
    Ok(schemas)
}

/// The rules were checked, and the job's notes follow the cascades, by the schema as it was then.
pub async fn require_same_target(sides: &Sides) -> Result<(), Halt> {
    let now = patiently(|| sides.target.schema()).await?;
    for old in sides.pairs.values().flatten().map(|pair| &pair.table) {
        let is_same = now.table(&old.name).is_some_and(|new| {
            (&new.key, &new.interleave, &new.foreign_keys)
                == (&old.key, &old.interleave, &old.foreign_keys)
                && old.indexes.iter().all(|index| !index.unique || new.indexes.contains(index))
        });
        if !is_same {
            let obstacle =
                format!("the target's `{}` was altered meanwhile; start again", old.name);
            return Err(Halt::Obstacle(obstacle));
        }
    }
    Ok(())
}

/// Transactions that have written and are still open. One of them could commit after the proof,
/// so a source that does not show them is not cut over.
#[derive(Default)]
pub struct Writers {
    /// Where the server does not name tables: the transactions that were open at the first call, by
    /// shard. They count whatever database their session uses. Later ones count only if it is this.
    first: Option<BTreeSet<(Option<String>, String)>>,
}

impl Writers {
    /// Their tables or connections, for people.
    pub async fn find(&mut self, sides: &Sides) -> Result<BTreeSet<String>, Halt> {
        let (mut open, mut seen) = (BTreeSet::new(), BTreeSet::new());
        for shard in &sides.shards {
            match shard.driver.open_writes(&shard.catalog).await? {
                OpenWrites::Tables(mut tables) => {
                    tables.retain(|table| sides.member(&shard.name, table).is_some());
                    open.extend(tables.iter().map(|table| format!("{table}, uncommitted")));
                }
                OpenWrites::Transactions(transactions) => {
                    for transaction in transactions {
                        let id = (shard.name.clone(), transaction.id);
                        let is_first = self.first.as_ref().is_none_or(|first| first.contains(&id));
                        if is_first || !transaction.is_elsewhere {
                            open.insert(transaction.description);
                        }
                        seen.insert(id);
                    }
                }
                OpenWrites::Replica { remedy } => {
                    return Err(Halt::Obstacle(format!(
                        "the source is a replica, which does not show its primary's open \
                         transactions; {remedy}"
                    )));
                }
                OpenWrites::Hidden { grant } => {
                    return Err(Halt::Obstacle(format!(
                        "the source does not show open transactions to the job's user, and one \
                         could commit after the proof; run {grant}"
                    )));
                }
            }
        }
        self.first.get_or_insert(seen);
        Ok(open)
    }
}
