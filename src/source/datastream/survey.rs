//! What `check` learns of Datastream's files.

use std::{collections::HashSet, path::Path, time::Duration};

use tokio::time::Instant;

use super::listing::{Listing, age};
use super::pubsub::Subscription;
use super::reader::{Queued, Reader};
use super::{Settings, finder};
use crate::model::{Fault, Finding};
use crate::source::files::require_folder;
use crate::source::{Survey, Work};

const MOST_FILES: usize = 500;
/// About 100 events of each file.
const SAMPLE_WEIGHT: usize = 128 << 10;
const PATIENCE: Duration = Duration::from_secs(30);

/// Tries the folder and the subscription, and samples the newest file of each table.
pub async fn survey(settings: &Settings, base: &Path) -> Survey {
    let mut survey = Survey::default();
    if let Err(error) = sample(settings, base, &mut survey).await {
        let remedy = "Give the folder that Datastream writes to, and let the job list and read it.";
        survey.findings.push(Finding::problem("source.path", error, remedy));
    }
    if let Some(name) = &settings.subscription
        && let Err(error) = async { Subscription::open(name)?.probe().await }.await
    {
        let remedy = "Give a subscription to the bucket's OBJECT_FINALIZE notifications.";
        survey.findings.push(Finding::problem("source.subscription", error, remedy));
    }
    if settings.subscription.is_some() && settings.path.is_empty() {
        let cause = "Pub/Sub cannot show that it has nothing left, so only `run --follow` succeeds";
        let remedy = "Give the folder that Datastream writes to, which a batch run can list.";
        survey.findings.push(Finding::warning("source.path", cause, remedy));
    }
    survey
}

async fn sample(settings: &Settings, base: &Path, survey: &mut Survey) -> Result<(), Fault> {
    let Some(store) = finder::input(settings, base).await? else { return Ok(()) };
    require_folder(&store)?;
    let store = store.impatient();
    let mut files = Vec::new();
    for run in Listing::of(&store, settings, false).await?.runs {
        files.append(&mut run.unpacked()?);
    }
    files.sort_unstable_by(|one, other| age(one).cmp(&age(other)));
    if files.is_empty() {
        let cause = format!("{} has no files to read yet", store.location(""));
        let remedy = "Start the stream, or check `path`, `pattern` and `start_time`.";
        survey.findings.push(Finding::warning("source.path", cause, remedy));
    }
    let mut tables = HashSet::new();
    let newest = files.into_iter().rev().filter(|file| tables.insert(table(&file.name)));
    for file in newest.take(MOST_FILES).collect::<Vec<_>>() {
        let mut reader = Reader::for_sample(settings.stream_name.as_deref());
        let file = finder::File::new(&store, file);
        reader.queue(Queued { file, next_record: 1, is_rewritten: false });
        if let Some((Some(cut), _)) = reader.next(SAMPLE_WEIGHT, Instant::now() + PATIENCE).await? {
            survey.sample.push(Work::Chunk(cut.chunk));
        }
    }
    Ok(())
}

/// What precedes the `yyyy/mm/dd/hh/mm` folders. A file that has none stands for itself.
fn table(name: &str) -> String {
    let parts: Vec<&str> = name.split('/').collect();
    let is_number = |part: &&str| part.bytes().all(|byte| byte.is_ascii_digit());
    match &parts[..] {
        [table @ .., _, _, _, _, _, _] if parts[table.len()..][..5].iter().all(is_number) => {
            table.join("/")
        }
        _ => name.into(),
    }
}
