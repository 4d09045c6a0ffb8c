//! Reading a page of a table, on any worker.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::codec::{decode, encode};
use crate::db::driver::{Driver, FirstRows, KeyRange, LiveError, Settings, Table};
use crate::model::{Batch, Fault, Inserts, Row, RowList, Version};
use crate::retry::patiently;
use crate::source::{Fetched, Fetcher};

/// What a [`Work::Fetch`](crate::source::Work) of a live source holds.
#[derive(Serialize, Deserialize)]
pub struct PageTask {
    pub id: u64,
    pub table: Arc<Table>,
    pub range: KeyRange,
    pub version: Version,
    pub place: String,
    pub most_rows: usize,
    pub most_bytes: usize,
}

/// A [`PageTask`]'s `id`, and what became of it.
pub type PageNote = (u64, Result<PageRead, String>);

#[derive(Serialize, Deserialize)]
pub struct PageRead {
    pub rows: u64,
    pub bytes: u64,
    /// The last key read, if a limit cut the page short.
    pub cut_at: Option<Row>,
}

/// Reads the pages of these shards.
pub fn fetcher(shards: Vec<(Settings, Arc<dyn Driver>)>) -> Arc<dyn Fetcher> {
    Arc::new(Pages(shards))
}

struct Pages(Vec<(Settings, Arc<dyn Driver>)>);

#[async_trait]
impl Fetcher for Pages {
    async fn fetch(&self, task: &[u8]) -> Result<Fetched, Fault> {
        let PageTask { id, table, range, version, place, most_rows, most_bytes } = decode(task)?;
        let (_, driver) =
            self.0.iter().find(|(settings, _)| settings.shard == table.shard).ok_or_else(|| {
                LiveError::Settings("the processes' pipeline files name different shards".into())
            })?;
        let first = FirstRows { table: &table, range: &range, rows: most_rows };
        let page = match patiently(|| driver.read_page(first, most_bytes)).await {
            Ok(page) => page,
            Err(fault) => {
                let note = encode::<PageNote>(&(id, Err(fault.to_string())))?;
                return Ok(Fetched { note, ..Fetched::default() });
            }
        };
        let last = page.rows.last().filter(|_| page.more);
        let read = PageRead {
            rows: page.rows.len() as u64,
            bytes: page.rows.size() as u64,
            cut_at: last.map(|row| row.pick(&table.key_columns())),
        };
        let batch = inserts(&table, page.rows, &version, &place);
        let batches = if batch.changes.is_empty() { Vec::new() } else { vec![batch] };
        Ok(Fetched { batches, note: encode::<PageNote>(&(id, Ok(read)))?, ..Fetched::default() })
    }
}

pub fn inserts(table: &Table, rows: RowList, version: &Version, place: &str) -> Batch {
    let changes = Inserts::new(rows, version.clone(), 1).into();
    Batch { shape: Arc::new(table.shape()), place: place.into(), changes }
}
