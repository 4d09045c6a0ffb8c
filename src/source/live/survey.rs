//! What `check` learns from a live source.

use std::sync::Arc;

use super::pages::inserts;
use super::throttle::replicas;
use crate::db::driver::{Connect, FirstRows, KeyRange, Settings};
use crate::model::{Fault, Finding, Version};
use crate::source::{Survey, Work};

const SAMPLE_ROWS: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;

/// Looks at every shard, whatever is wrong with another.
pub async fn survey(settings: &Settings, connect: Connect<'_>, job: &str) -> Survey {
    let mut survey = Survey::default();
    let shards = settings.by_shard(job).unwrap_or_else(|error| {
        survey.problem("source", error, "mend the [source] section");
        Vec::new()
    });
    for settings in shards {
        let first = survey.findings.len();
        if let Err(fault) = look(&settings, connect, &mut survey).await {
            let remedy = "see that the server runs, and that `url` and [source.tls] are right";
            survey.problem("source.url", fault, remedy);
        }
        if let Some(shard) = &settings.shard {
            for finding in &mut survey.findings[first..] {
                finding.place = format!("{shard}: {}", finding.place);
            }
        }
    }
    survey
}

impl Survey {
    fn problem(&mut self, place: &str, cause: impl ToString, remedy: &str) {
        self.findings.push(Finding::problem(place, cause, remedy));
    }
}

async fn look(settings: &Settings, connect: Connect<'_>, survey: &mut Survey) -> Result<(), Fault> {
    let driver = connect(settings)?;
    let catalog = driver.catalog().await?;
    survey.findings.extend(driver.check(&catalog).await?);
    if catalog.tables.is_empty() {
        let remedy = "check the database in `url`, the user's grants, and `tables`";
        survey.problem("source.tables", "no table is selected", remedy);
    }
    if let Err(fault) = driver.throttle_value().await {
        survey.problem("source.throttle_query", fault, "mend the query");
    }
    for (url, replica) in replicas(settings, connect)? {
        if let Err(fault) = replica.replica_lag().await {
            let remedy = "mend that, or the copy cannot watch this replica's lag";
            survey.problem(&url.to_string(), fault, remedy);
        }
    }
    let leave_out = "mend that, or list the table in `exclude_tables`";
    for table in &catalog.tables {
        survey.shapes.push(Arc::new(table.shape()));
        if let Some(cause) = &table.unsupported {
            survey.problem(&table.name, cause, leave_out);
        } else if table.key.is_empty() {
            let cause = "it has no primary key and no unique index without NULLs, so one \
                connection reads it whole, and does so again after a change that the log does not \
                give in full";
            let remedy = format!("run `ALTER TABLE {} ADD PRIMARY KEY (…)`", table.sql_name);
            survey.findings.push(Finding::warning(&table.name, cause, remedy));
        } else {
            let first = FirstRows { table, range: &KeyRange::default(), rows: SAMPLE_ROWS };
            match driver.read_page(first, SAMPLE_BYTES).await {
                Ok(page) => {
                    let batch = inserts(table, page.rows, &Version::copied(0), &table.name);
                    survey.sample.push(Work::Changes(batch));
                }
                Err(fault) => survey.problem(&table.name, fault, leave_out),
            }
        }
    }
    Ok(())
}
