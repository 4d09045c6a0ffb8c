//! What the API does with a job's dead letters.

use std::ops::ControlFlow;

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::error::ControlError;
use super::jobs::Jobs;
use crate::config::PipelineFile;
use crate::connect;
use crate::dead_letter::Filter;
use crate::model::{Reason, Tag};
use crate::ops::browse::{self, Summary};
use crate::run::error::JobError;
use crate::run::{self, Request};

const MAX_LETTERS: usize = 100;

/// Which letters a call is about.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    tag: Option<Tag>,
    reason: Option<Reason>,
    table: Option<String>,
    id: Option<String>,
    offset: Option<usize>,
    limit: Option<usize>,
}

#[derive(Clone, Copy)]
pub enum Treatment {
    Replay,
    Discard,
}

impl Selection {
    fn filter(&self) -> Filter {
        Filter {
            tags: vec![self.tag.unwrap_or(Tag::Severe)],
            reasons: Vec::from_iter(self.reason),
            tables: Vec::from_iter(self.table.clone()),
            ids: Vec::from_iter(self.id.clone()),
        }
    }
}

pub async fn page(jobs: &Jobs, name: &str, selection: Selection) -> Result<Json, ControlError> {
    let limit = selection.limit.unwrap_or(20).clamp(1, MAX_LETTERS);
    let (mut passed, mut lines, mut summaries) = (0, Vec::new(), Vec::new());
    let file = jobs.current_file(name).await?;
    browse::letters(&file, &selection.filter(), |letter| {
        passed += 1;
        if passed > selection.offset.unwrap_or(0) {
            // As text, since a JSON reader would round the row's wide numbers.
            lines.push(letter.line());
            summaries.push(Summary::of(letter, file.is_reversed));
        }
        if lines.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })
    .await?;
    let mut body = json!({"letters": lines, "summaries": summaries});
    jobs.redact(&mut body);
    Ok(body)
}

/// Has the job's own process do it, so that nothing is written once that has gone. Says how many
/// letters were chosen, and how many of that choice there are afterwards.
pub async fn treat(
    jobs: &Jobs,
    name: &str,
    selection: Selection,
    treatment: Treatment,
) -> Result<Json, ControlError> {
    let (file, filter) = (jobs.current_file(name).await?, selection.filter());
    let request = match treatment {
        Treatment::Discard if filter.tags == [Tag::Skipped] => {
            let message = "skipped letters are discarded already; give tag=severe or tag=retry";
            return Err(ControlError::Usage(message.into()));
        }
        Treatment::Discard => Request::Discard(filter.clone()),
        Treatment::Replay => {
            let mapping = connect::mapping(&file).await?.fingerprint();
            Request::Replay { filter: filter.clone(), mapping }
        }
    };
    if !jobs.show(name).await?.state.is_ok_and(|state| state.status.running) {
        return Err(ControlError::Conflict(format!("job {name} is not running; resume it first")));
    }
    let chosen = count(&file, &filter).await?;
    run::hand_over(&file, request).await.map_err(|fault| match fault.downcast_ref() {
        Some(JobError::Unfinished) => ControlError::Conflict(fault.to_string()),
        _ => fault.into(),
    })?;
    Ok(json!({"chosen": chosen, "remaining": count(&file, &filter).await?}))
}

async fn count(file: &PipelineFile, filter: &Filter) -> Result<u64, ControlError> {
    let mut count = 0;
    browse::letters(file, filter, |_| {
        count += 1;
        ControlFlow::Continue(())
    })
    .await?;
    Ok(count)
}
