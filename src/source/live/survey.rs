//! What `check` learns from a live source.

use std::sync::Arc;

use super::throttle::replicas;
use crate::db::driver::{Connect, Driver, KeyRange, Settings, Table};
use crate::model::{Batch, Change, Fault, Finding, Op, Version};
use crate::source::{Survey, Work};

const SAMPLE_ROWS: usize = 100;
const SAMPLE_BYTES: usize = 1 << 20;

/// Looks at every shard, whatever is wrong with another.
pub async fn survey(settings: &Settings, connect: Connect<'_>, job: &str) -> Survey {
    let mut survey = Survey::default();
    let shards = settings.by_shard(job).unwrap_or_else(|error| {
        survey.findings.push(problem("source", error.to_string(), "mend the [source] section"));
        Vec::new()
    });
    for settings in shards {
        let first = survey.findings.len();
        if let Err(fault) = look(&settings, connect, &mut survey).await {
            let remedy = "see that the server runs, and that `url` and [source.tls] are right";
            survey.findings.push(problem("source.url", fault.to_string(), remedy));
        }
        if let Some(shard) = &settings.shard {
            for finding in &mut survey.findings[first..] {
                finding.place = format!("{shard}: {}", finding.place);
            }
        }
    }
    survey
}

fn problem(place: &str, cause: String, remedy: &str) -> Finding {
    Finding { is_problem: true, place: place.to_owned(), cause, remedy: remedy.to_owned() }
}

async fn look(settings: &Settings, connect: Connect<'_>, survey: &mut Survey) -> Result<(), Fault> {
    let driver = connect(settings)?;
    let catalog = driver.catalog().await?;
    survey.findings.extend(driver.check(&catalog).await?);
    if catalog.tables.is_empty() {
        let remedy = "check the database in `url`, the user's grants, and `tables`";
        survey.findings.push(problem("source.tables", "no table is selected".into(), remedy));
    }
    if let Err(fault) = driver.throttle_value().await {
        survey.findings.push(problem("source.throttle_query", fault.to_string(), "mend the query"));
    }
    for (url, replica) in replicas(settings, connect)? {
        if let Err(fault) = replica.replica_lag().await {
            let remedy = "mend that, or the copy cannot watch this replica's lag";
            survey.findings.push(problem(&url.to_string(), fault.to_string(), remedy));
        }
    }
    let leave_out = "mend that, or list the table in `exclude_tables`";
    for table in &catalog.tables {
        survey.shapes.push(Arc::new(table.shape()));
        if let Some(cause) = &table.unsupported {
            survey.findings.push(problem(&table.name, cause.clone(), leave_out));
        } else if table.key.is_empty() {
            survey.findings.push(Finding {
                is_problem: false,
                place: table.name.clone(),
                cause:
                    "it has no primary key and no unique index without NULLs, so the whole table \
                    is copied again whenever it changes"
                        .to_owned(),
                remedy: format!("run `ALTER TABLE {} ADD PRIMARY KEY (…)`", table.sql_name),
            });
        } else {
            match sample(&*driver, table).await {
                Ok(batch) => survey.sample.push(Work::Changes(batch)),
                Err(fault) => {
                    survey.findings.push(problem(&table.name, fault.to_string(), leave_out))
                }
            }
        }
    }
    Ok(())
}

async fn sample(driver: &dyn Driver, table: &Table) -> Result<Batch, Fault> {
    let page = driver.read_page(table, &KeyRange::default(), SAMPLE_ROWS, SAMPLE_BYTES).await?;
    let changes = page.rows.into_iter().zip(1..);
    let changes =
        changes.map(|(row, record)| Change::new(Op::Insert, Version::copied(0), row, record));
    Ok(Batch {
        shape: Arc::new(table.shape()),
        place: table.name.as_str().into(),
        changes: changes.collect(),
    })
}
