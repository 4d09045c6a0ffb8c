//! One table's copy.

use std::sync::Arc;

use tokio::time::Instant;

use super::News;
use crate::db::driver::{KeyRange, LiveError, LogPosition, Table};
use crate::model::{Change, Fault};
use crate::source::Draft;
use crate::source::Work;
use crate::source::live::database::Database;
use crate::source::live::keyless::WholeRead;
use crate::source::live::page_bounds::PageBounds;
use crate::source::live::pages::{self, PageTask};
use crate::source::live::position::TableCopy;
use crate::source::live::throttle::Throttle;

/// What a row is taken to weigh until the catalog or a page tells better.
const USUAL_ROW_BYTES: usize = 200;

pub struct Copying {
    /// Its `unread` lacks the ranges in flight.
    pub state: TableCopy,
    pub flights: Vec<Flight>,
    /// The first page waits until this is visible: the log will not give what precedes it.
    gate: Option<LogPosition>,
    /// When the first page of this run went out, and how many rows were done by then.
    pub began: Option<(Instant, u64)>,
    pub whole: Option<WholeRead>,
    bounds: PageBounds,
    pub row_bytes: Option<usize>,
    pub failure: Option<(String, Instant)>,
}

pub struct Flight {
    pub slice: u64,
    /// `None` for the end of a keyless table.
    pub page: Option<u64>,
    pub range: KeyRange,
}

impl Copying {
    pub fn new(state: TableCopy) -> Self {
        let (gate, began, whole, bounds, row_bytes, failure) = Default::default();
        Self { state, flights: Vec::new(), gate, began, whole, bounds, row_bytes, failure }
    }

    pub fn is_read(&self) -> bool {
        self.state.unread.is_empty() && self.flights.is_empty()
    }

    pub fn fail(&mut self, db: &Database, cause: &str, news: &mut News) {
        let message = format!("cannot copy `{}`: {cause}", db.name(&self.state.table));
        if self.failure.is_none() {
            tracing::warn!("{message}");
        }
        news.failure.get_or_insert_with(|| message.clone());
        self.failure = Some((message, Instant::now()));
    }

    /// The table with its key in the order of this copy.
    pub fn walked(&self, table: &Arc<Table>) -> Arc<Table> {
        if !self.state.backwards {
            return table.clone();
        }
        let mut table = Table::clone(table);
        table.key.iter_mut().for_each(|part| part.descending = !part.descending);
        Arc::new(table)
    }

    /// Adds a page, if it can, and says about how many rows that is.
    pub async fn read(
        &mut self,
        db: &Database,
        table: &Arc<Table>,
        scanned: &LogPosition,
        page: u64,
        throttle: &Throttle,
        draft: &mut Draft,
    ) -> Result<usize, Fault> {
        if let Some(cause) = &table.unsupported {
            return Err(LiveError::Failed(cause.clone()).into());
        }
        if self.began.is_none() {
            if !db.driver.shows(self.gate.get_or_insert_with(|| scanned.clone())).await? {
                return Ok(0);
            }
            if self.state.again {
                let shape = Arc::new(table.shape());
                db.context.target.raise_floor(&shape, &self.state.version()).await?;
            }
            self.began = Some((Instant::now(), self.state.rows));
        }
        let place = db.name(format_args!("copy {} of {}", self.state.lineage, table.name));
        if table.key.is_empty() {
            return self.read_whole(db, table, &place, draft).await;
        }
        let Some(range) = self.state.unread.last_mut() else { return Ok(0) };
        let estimate = table.estimated_bytes.zip(table.estimated_rows);
        let estimate = estimate.and_then(|(bytes, rows)| bytes.checked_div(rows));
        let row_bytes = self.row_bytes.or(estimate.map(|bytes| bytes as usize));
        let row_bytes = row_bytes.unwrap_or(USUAL_ROW_BYTES);
        let row_weight = Change::OVERHEAD + 3 * row_bytes;
        let share = draft.limit / db.context.workers.clamp(1, db.settings.connections());
        let most = db.settings.page_rows.map_or(usize::MAX, |rows| rows.get());
        let rows = (share / row_weight).min(most).min(throttle.page_rows()).max(1);

        let mut range = range.clone();
        let table = self.walked(table);
        let end = self.bounds.end(&*db.driver, &table, &range, rows).await?;
        self.state.unread.pop();
        if let Some(end) = end.filter(|end| Some(end) != range.through.as_ref()) {
            let through = range.through.replace(end.clone());
            self.state.unread.push(KeyRange { after: Some(end), through });
        }
        let place = match &range.after {
            Some(key) => format!("{place} after ({})", key.view()),
            None => place,
        };
        // The limits leave room for rows that are inserted meanwhile, or larger than expected.
        let (most_rows, most_bytes) = (2 * rows, (share / 3).max(2 * rows * row_bytes));
        let version = self.state.version();
        let task = PageTask { id: page, table, range, version, place, most_rows, most_bytes };
        draft.slice.work.push(Work::Fetch(pages::encode(&task)?));
        draft.slice.weight += (rows + 1) * row_weight;
        self.flights.push(Flight { slice: draft.number, page: Some(page), range: task.range });
        Ok(rows)
    }

    async fn read_whole(
        &mut self,
        db: &Database,
        table: &Arc<Table>,
        place: &str,
        draft: &mut Draft,
    ) -> Result<usize, Fault> {
        let start = || WholeRead::start(db.driver.clone(), table.clone());
        match self.whole.get_or_insert_with(start).next(&self.state.version(), place).await? {
            Some(batch) => {
                let rows = batch.changes.len();
                self.state.rows += rows as u64;
                draft.add_batch(batch);
                Ok(rows)
            }
            None => {
                self.whole = None;
                let flight = |range| Flight { slice: draft.newest(), page: None, range };
                self.flights.extend(self.state.unread.pop().map(flight));
                Ok(0)
            }
        }
    }
}
