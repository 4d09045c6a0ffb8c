//! What keeps a source from being archived faithfully.

use crate::config::{PipelineFile, TargetSettings};
use crate::connect::live;
use crate::db::driver::Action;
use crate::mapping::Mapping;
use crate::model::{Fault, Finding};

pub(super) const UNLOGGED_REMEDY: &str = "Let the application change these rows itself and drop \
    the key's action, drop the table in the mapping, or use a Spanner target.";

/// The problems of a job that has a storage target; none for any other.
pub async fn findings(file: &PipelineFile, mapping: &Mapping) -> Result<Vec<Finding>, Fault> {
    let TargetSettings::Storage(settings) = &file.target else { return Ok(Vec::new()) };
    let mut findings = Vec::new();
    let mut problem = |place: &str, cause: String, remedy: &str| {
        findings.push(Finding {
            is_problem: true,
            place: place.into(),
            cause,
            remedy: remedy.into(),
        });
    };
    if let Err(error) = settings.encoding() {
        problem("target", error.to_string(), "Correct that setting.");
    }
    let unlogged = "the source changes its rows through a cascade that it does not log, so the \
                    archive would lack those changes";
    for table in &file.mapping.unlogged_cascades {
        problem(table, unlogged.into(), UNLOGGED_REMEDY);
    }
    if live::settings(file).is_err() {
        let cause = "only a live source has the commit order that storage needs";
        problem("source.kind", cause.into(), "Use `mysql` or `postgres`.");
        return Ok(findings);
    }
    match &live::drivers(file)?[..] {
        [(_, driver)] => {
            // A driver knows its server once it has read the catalog.
            let catalog = driver.catalog().await?;
            for table in catalog.tables.iter().filter(|_| driver.hides_cascades()) {
                let is_kept = !matches!(mapping.project(&table.shape().into()), Ok(None));
                for key in table.foreign_keys.iter().filter(|_| is_kept) {
                    if (key.on_delete, key.on_update) != (Action::NoAction, Action::NoAction) {
                        problem(
                            &table.name,
                            format!("{unlogged} (`{}`)", key.name),
                            UNLOGGED_REMEDY,
                        );
                    }
                }
            }
        }
        _ => {
            let cause = "shards have no commit order in common";
            problem("source.shards", cause.into(), "Run a job for each, with a path of its own.");
        }
    }
    Ok(findings)
}
