//! One table's copy: in pages by its key, or whole if it has none.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::News;
use super::bounds::{Cut, Cutter, PageBounds, STRIPES, reversed};
use crate::db::driver::{KeyRange, LiveError, LogPosition, Snapshot, Table};
use crate::model::{Batch, Change, Fault, Op, Row, RowBuilder, Shape};
use crate::source::live::codec;
use crate::source::live::database::{Call, Database, result_of};
use crate::source::live::keyless::{Keyless, with_key};
use crate::source::live::pages::PageTask;
use crate::source::live::position::TableCopy;
use crate::source::live::throttle::Throttle;
use crate::source::{Draft, Work};

/// What a row is taken to weigh until the catalog or a page tells better.
const USUAL_ROW_BYTES: usize = 200;
/// A stripe has at least so many pages, and unless `page_rows` is smaller, so many rows in each.
/// Larger pages would make fewer commits, but too few to spread a middling table's writes.
const PAGES_A_STRIPE: usize = 3;
const SMALLEST_PAGE: usize = 20_000_usize.div_ceil(PAGES_A_STRIPE);
const PATIENCE: Duration = Duration::from_millis(20);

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
    /// The rows of a page at most, once the table is copied in stripes.
    stripe_page: Option<usize>,
    /// While it runs, the open range is its own, and gives no page.
    cutter: Option<Cutter>,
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
        let (flights, stripe_page, cutter) = Default::default();
        Self { state, flights, gate, began, whole, bounds, stripe_page, cutter, row_bytes, failure }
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
        if self.state.backwards { Arc::new(reversed(table)) } else { table.clone() }
    }

    /// Starts to cut the table into stripes, once it is known to be large.
    pub fn stripe(&mut self, db: &Database, table: &Arc<Table>) {
        // `newest_first` asks for an order, and a copy that is held back makes no hot spot.
        if self.stripe_page.is_some()
            || table.key.is_empty()
            || table.unsupported.is_some()
            || self.state.backwards
            || db.settings.max_rows_per_second.is_some()
        {
            return;
        }
        let by_size = table.estimated_bytes.map(|bytes| bytes / USUAL_ROW_BYTES as u64);
        let estimate = table.estimated_rows.filter(|&rows| rows > 0).or(by_size).unwrap_or(0);
        let estimate = estimate.max(2 * self.state.rows) as usize;
        let smallest =
            db.settings.page_rows.map_or(SMALLEST_PAGE, |it| it.get().min(SMALLEST_PAGE));
        let page = (estimate / STRIPES / PAGES_A_STRIPE).max(smallest);
        if estimate >= 2 * PAGES_A_STRIPE * page {
            self.stripe_page = Some(page);
            // An earlier run may have cut all of it.
            let open = self.state.unread.iter().find(|range| range.through.is_none());
            self.cutter = open.map(|open| {
                Cutter::start(
                    db.driver.clone(),
                    table.clone(),
                    open.after.clone(),
                    PAGES_A_STRIPE * page,
                )
            });
        }
    }

    /// Where the range that gives the next page stands in `unread`. Stripes take turns, and a new
    /// one goes first. Otherwise what has come back goes ahead of the rest.
    async fn next_range(&mut self) -> Option<usize> {
        let unread = &mut self.state.unread;
        let open = unread.iter().position(|range| range.through.is_none());
        if let Some((cutter, open)) = self.cutter.as_mut().zip(open) {
            match cutter.next(PATIENCE, unread.len() > 1).await {
                Cut::At(end) => {
                    let after = unread[open].after.replace(end.clone());
                    unread.insert(0, KeyRange { after, through: Some(end) });
                }
                Cut::NotYet => return unread.iter().position(|range| range.through.is_some()),
                Cut::Done => self.cutter = None,
            }
        }
        let last = unread.len().checked_sub(1)?;
        Some(if self.stripe_page.is_some() { 0 } else { last })
    }

    /// Says whether rows may be read.
    pub async fn begin(
        &mut self,
        db: &Database,
        table: &Table,
        scanned: &LogPosition,
        keyless: &mut Keyless,
    ) -> Result<bool, Fault> {
        if let Some(cause) = &table.unsupported {
            return Err(LiveError::Failed(cause.clone()).into());
        }
        if self.began.is_none() {
            if self.gate.is_none() && table.key.is_empty() {
                keyless.open(db, table);
            }
            if !db.driver.shows(self.gate.get_or_insert_with(|| scanned.clone())).await? {
                return Ok(false);
            }
            if self.state.again {
                let shape = Arc::new(table.shape());
                db.context.target.raise_floor(&shape, &self.state.version()).await?;
            }
            self.began = Some((Instant::now(), self.state.rows));
        }
        Ok(true)
    }

    fn place(&self, db: &Database) -> String {
        db.name(format_args!("copy {} of {}", self.state.lineage, self.state.table))
    }

    /// Adds a page, if it can, and says about how many rows that is.
    pub async fn read(
        &mut self,
        db: &Database,
        table: &Arc<Table>,
        page: u64,
        throttle: &Throttle,
        draft: &mut Draft,
    ) -> Result<usize, Fault> {
        let Some(at) = self.next_range().await else { return Ok(0) };
        let estimate = table.estimated_bytes.zip(table.estimated_rows);
        let estimate = estimate.and_then(|(bytes, rows)| bytes.checked_div(rows));
        let row_bytes = self.row_bytes.or(estimate.map(|bytes| bytes as usize));
        let row_bytes = row_bytes.unwrap_or(USUAL_ROW_BYTES);
        let row_weight = Change::OVERHEAD + 3 * row_bytes;
        let connections = db.settings.connections() * db.context.processes;
        let share = draft.whole_limit / db.context.workers.min(connections).max(1);
        let most = db.settings.page_rows.map_or(usize::MAX, |rows| rows.get());
        let most = most.min(self.stripe_page.unwrap_or(usize::MAX));
        let rows = (share / row_weight).min(most).min(throttle.page_rows()).max(1);

        let mut range = self.state.unread[at].clone();
        let table = self.walked(table);
        let end = self.bounds.end(&*db.driver, &table, &range, rows).await?;
        self.state.unread.remove(at);
        if let Some(end) = end.filter(|end| Some(end) != range.through.as_ref()) {
            let through = range.through.replace(end.clone());
            self.state.unread.push(KeyRange { after: Some(end), through });
        }
        let place = match &range.after {
            Some(key) => format!("{} after ({})", self.place(db), key.view()),
            None => self.place(db),
        };
        // The limits leave room for rows that are inserted meanwhile, or larger than expected.
        let (most_rows, most_bytes) = (2 * rows, (share / 3).max(2 * rows * row_bytes));
        let version = self.state.version();
        let task = PageTask { id: page, table, range, version, place, most_rows, most_bytes };
        draft.slice.work.push(Work::Fetch(codec::encode(&task)?));
        draft.slice.weight += (rows + 1) * row_weight;
        self.flights.push(Flight { slice: draft.number, page: Some(page), range: task.range });
        Ok(rows)
    }

    /// The same for a table without a key.
    pub async fn read_whole(
        &mut self,
        db: &Database,
        table: &Arc<Table>,
        keyless: &mut Keyless,
        draft: &mut Draft,
    ) -> Result<usize, Fault> {
        let place = self.place(db).into();
        let whole = self.whole.get_or_insert_with(|| {
            let ((sender, rows), (told, snapshot)) = (mpsc::channel(2), oneshot::channel());
            let (driver, table, shape) =
                (db.driver.clone(), table.clone(), Arc::new(table.shape()));
            let is_indexed = keyless.has(&table.name);
            let task = tokio::spawn(async move {
                match is_indexed {
                    true => driver.read_snapshot(&table, told, sender).await,
                    false => driver.read_all(&table, sender).await,
                }
            });
            WholeRead { shape, snapshot: Some(snapshot), rows, task: Call::new(task), count: 0 }
        });
        let Ok(rows) = tokio::time::timeout(PATIENCE, whole.rows.recv()).await else {
            return Ok(0);
        };
        if let Some(mut snapshot) = whole.snapshot.take() {
            keyless.begin_reading(db, &table.name, snapshot.try_recv().ok());
        }
        let Some(rows) = rows else {
            result_of(&mut whole.task).await?;
            self.whole = None;
            keyless.end_reading(&table.name, draft.newest());
            let flight = |range| Flight { slice: draft.newest(), page: None, range };
            self.flights.extend(self.state.unread.pop().map(flight));
            return Ok(0);
        };
        keyless.add_copied(db, &table.name, &rows, whole.count + 1).await;
        let (version, mut builder) = (self.state.version(), RowBuilder::default());
        let changes = rows.iter().map(|row| {
            whole.count += 1;
            let row = with_key(row, whole.count, &mut builder);
            Change::new(Op::Insert, version.clone(), row, whole.count)
        });
        let changes = changes.collect();
        draft.add_batch(Batch { shape: whole.shape.clone(), place, changes });
        self.state.rows += rows.len() as u64;
        Ok(rows.len())
    }
}

/// The one read of a table that has no key, which numbers its rows.
pub struct WholeRead {
    shape: Arc<Shape>,
    /// It comes before the first rows, or never.
    snapshot: Option<oneshot::Receiver<Snapshot>>,
    rows: mpsc::Receiver<Vec<Row>>,
    task: Call,
    count: u64,
}
