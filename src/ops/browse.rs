//! Reads a job's dead letters, as of its last checkpoint. It writes nothing.

use std::ops::ControlFlow;

use crate::config::PipelineFile;
use crate::connect;
use crate::dead_letter::{Filter, Letter};
use crate::model::Fault;
use crate::run::checkpoint::{Head, Standing};

/// Gives `visit` each letter that matches, a file at a time.
pub async fn letters(
    file: &PipelineFile,
    filter: &Filter,
    mut visit: impl FnMut(Letter) -> ControlFlow<()>,
) -> Result<(), Fault> {
    let (folder, head) = (connect::letters(file).await?, Head::read_or_new(file).await?);
    for &tag in &filter.tags {
        for file in folder.list(tag).await? {
            if matches!(head.standing(&file), Standing::Void | Standing::Foreign) {
                continue;
            }
            let mut matching =
                folder.read(&file).await?.into_iter().filter(|letter| filter.matches(letter));
            if matching.try_for_each(&mut visit).is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}
