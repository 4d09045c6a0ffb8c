//! What `check` learns of a changefeed's files.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use super::Settings;
use super::commit::Commits;
use super::listing::Listing;
use super::merge::Merge;
use super::stream::{Cursor, Decoded, Item};
use crate::model::{Fault, Finding, Op};
use crate::source::files::require_folder;
use crate::source::{Draft, Survey};
use crate::store::Store;

const SAMPLE_RECORDS: usize = 100;

/// Checks the schema files and indexes, and samples the newest file of each table.
pub async fn survey(settings: &Settings, base: &Path) -> Survey {
    let mut survey = Survey::default();
    if let Err(error) = look(settings, base, &mut survey).await {
        let remedy = "Give the folder and the options of the changefeed's sink.";
        survey.findings.push(Finding::problem("source", error, remedy));
    }
    survey
}

async fn look(settings: &Settings, base: &Path, survey: &mut Survey) -> Result<(), Fault> {
    let (encoding, store) =
        (settings.encoding()?, Store::open(&settings.path, base).await?.impatient());
    require_folder(&store)?;
    let listing = Listing::new(store.clone(), None, encoding.clone());
    let Some(mut listing) = listing.refreshed(true).await? else { return Ok(()) };
    if listing.checkpoint.is_none() {
        let cause =
            format!("there is no {} yet, so no row can be read", store.location("metadata"));
        let remedy = "Start the changefeed, or check `path`.";
        survey.findings.push(Finding::warning("source.path", cause, remedy));
    }
    let by_name: BTreeMap<_, _> = std::mem::take(&mut listing.indexes).into_iter().collect();
    let newest: BTreeMap<_, _> =
        by_name.into_iter().map(|entry| (entry.1.definition.table.folder(), entry)).collect();
    for (name, index) in newest.into_values() {
        let cursors = BTreeMap::from([(name.clone(), Cursor::at_file(index.newest))]);
        let mut merge = Merge::new(store.clone(), encoding.clone(), cursors);
        listing.indexes = [(name, index)].into();
        merge.adopt(&listing);
        let (mut commits, mut draft) = (Commits::default(), Draft::new(1, usize::MAX));
        for _ in 0..SAMPLE_RECORDS {
            merge.peek().await?;
            let Some(item) = merge.take() else { break };
            if let Item::Decoded(Decoded { content: Ok(record), .. }) = &item
                && !survey.shapes.contains(&record.shape)
                && record.op != Op::Delete
            {
                survey.shapes.push(Arc::clone(&record.shape));
            }
            commits.add(item);
            commits.give(None, usize::MAX, &mut draft);
        }
        survey.sample.append(&mut draft.slice.work);
    }
    Ok(())
}
