//! Reads a job's dead letters, as of its last checkpoint. It writes nothing.

use std::ops::ControlFlow;

use serde::Serialize;

use crate::config::PipelineFile;
use crate::connect;
use crate::dead_letter::{Filter, Letter};
use crate::format::flat;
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

/// A letter as a person reads it.
#[cfg(feature = "server")]
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    pub id: String,
    pub origin: String,
    pub table: String,
    /// As `id=7, line=2`, if the letter holds a row that has one.
    pub key: Option<String>,
    /// The column that the cause names.
    pub column: Option<String>,
    pub cause: String,
    pub remedy: &'static str,
    /// Each column's name and value.
    pub row: Vec<(String, String)>,
}

#[cfg(feature = "server")]
impl Summary {
    pub fn of(letter: Letter, is_way_back: bool) -> Self {
        let Letter { id, origin, table, refusal, .. } = letter.clone();
        let named = refusal.message.split_once("column `").and_then(|(_, it)| it.split_once('`'));
        let column = named.map(|(name, _)| name.to_owned());
        let (cause, remedy) = (refusal.message, refusal.reason.remedy_on(is_way_back));
        let mut summary = Self { id, origin, table, column, cause, remedy, ..Self::default() };
        if let Ok((shape, change)) = letter.reopen(&mut flat::Reader::default()) {
            let values = change.row.iter().map(|value| value.to_string());
            summary.row = shape.columns.iter().cloned().zip(values).collect();
            let part = |name: &String| {
                let (_, value) = summary.row.iter().find(|(column, _)| column == name)?;
                Some(format!("{name}={value}"))
            };
            let parts: Option<Vec<_>> = shape.primary_key.iter().map(part).collect();
            summary.key = parts.filter(|parts| !parts.is_empty()).map(|parts| parts.join(", "));
        }
        summary
    }
}
