//! Copies tables in pages, parents first.
//!
//! The copier only walks each table's key to cut ranges; workers read them. A range stays unread
//! in the position until its slice has finished, so a kill costs the pages in flight and no more.

mod bounds;
mod table;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::table::{Copying, Flight};
use super::codec;
use super::database::Database;
use super::keyless::Keyless;
use super::pages::PageNote;
use super::position::TableCopy;
use super::throttle::Throttle;
use crate::db::driver::{Catalog, KeyRange, LogPosition, Table};
use crate::model::{ErrorClass, Fault};
use crate::source::{Draft, TableProgress};

/// How long a following job leaves a failed table alone.
const RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Copier {
    /// In the order in which they take turns.
    copies: VecDeque<Copying>,
    /// For each table, those that it refers to, however indirectly.
    ancestors: HashMap<String, HashSet<String>>,
    pub throttle: Throttle,
    pub news: News,
    pages: u64,
    /// The rows of the copies that have ended in this run.
    ended_rows: u64,
}

/// What the copier found out while it filled a slice or took its notes.
#[derive(Default)]
pub struct News {
    /// Keyless tables whose read broke off, and which must start again.
    pub broken: Vec<String>,
    /// The first failure, if there was one.
    pub failure: Option<String>,
    /// Ranges that are now in the target.
    pub copied: Vec<(Arc<Table>, KeyRange)>,
}

impl Copier {
    pub fn new(saved: Vec<TableCopy>, throttle: Throttle) -> Self {
        let copies = saved.into_iter().map(Copying::new).collect();
        let (ancestors, news) = Default::default();
        Self { copies, ancestors, throttle, news, pages: 0, ended_rows: 0 }
    }

    pub fn saved(&self) -> Vec<TableCopy> {
        let saved = self.copies.iter().map(|copy| {
            let mut state = copy.state.clone();
            state.unread.extend(copy.flights.iter().map(|flight| flight.range.clone()));
            state
        });
        saved.collect()
    }

    /// Takes up a catalog: forgets the tables that are gone, and gives failed ones another try.
    pub fn adopt(&mut self, catalog: &Catalog) {
        self.copies.retain(|copy| catalog.table(&copy.state.table).is_some());
        self.copies.iter_mut().for_each(|copy| copy.failure = None);
        let tables: HashMap<_, _> = catalog.tables.iter().map(|t| (t.name.as_str(), t)).collect();
        let ancestors = |name: &str| {
            let (mut found, mut next) = (HashSet::new(), vec![name]);
            while let Some(name) = next.pop() {
                let keys = tables.get(name).into_iter().flat_map(|table| &table.foreign_keys);
                let parents = keys.map(|key| key.parent.as_str());
                next.extend(parents.filter(|&parent| found.insert(parent.to_owned())));
            }
            found
        };
        self.ancestors = tables.keys().map(|&name| (name.to_owned(), ancestors(name))).collect();
    }

    /// Starts a table's copy, in place of one under way. No page may be in flight.
    pub fn start(&mut self, copy: TableCopy) {
        self.cancel(&copy.table);
        self.copies.push_back(Copying::new(copy));
    }

    pub fn cancel(&mut self, table: &str) {
        self.copies.retain(|copy| copy.state.table != table);
    }

    pub fn state_of(&mut self, table: &str) -> Option<&mut TableCopy> {
        self.copies.iter_mut().map(|copy| &mut copy.state).find(|state| state.table == table)
    }

    pub fn is_empty(&self) -> bool {
        self.copies.is_empty()
    }

    /// Whether a table that has not failed is still being copied.
    pub fn is_busy(&self) -> bool {
        self.copies.iter().any(|copy| copy.failure.is_none())
    }

    pub fn is_copying(&self, table: &str) -> bool {
        self.copies.iter().any(|copy| copy.state.table == table && copy.failure.is_none())
    }

    /// Whether pages are still to be read. The log is followed meanwhile, lest it be purged.
    pub fn is_reading(&self) -> bool {
        self.copies.iter().any(|copy| copy.failure.is_none() && !copy.is_read())
    }

    /// The rows copied and to be copied, given [`Copier::progress`].
    pub fn totals(&self, copying: &[TableProgress]) -> (u64, Option<u64>) {
        let done = copying.iter().map(|table| table.rows).sum::<u64>();
        let all =
            copying.iter().map(|table| table.estimated_rows.unwrap_or(table.rows)).sum::<u64>();
        (self.ended_rows + done, (!copying.is_empty()).then_some(self.ended_rows + all))
    }

    pub fn failures(&self) -> impl Iterator<Item = &str> {
        self.copies.iter().filter_map(|copy| Some(copy.failure.as_ref()?.0.as_str()))
    }

    /// Adds pages to the draft. `scanned` is how far the log has been read, and `held` says which
    /// tables must wait.
    pub async fn fill(
        &mut self,
        db: &Database,
        scanned: &LogPosition,
        held: &(dyn Fn(&str) -> bool + Sync),
        keyless: &mut Keyless,
        draft: &mut Draft,
    ) -> Result<(), Fault> {
        let (mut passed, mut served) = (0, false);
        // One page goes even if the log has filled the slice, or a backlog there would stop the copy.
        while passed < self.copies.len() && (!served || draft.has_room() && !draft.is_late()) {
            let is_ready = self.is_ready(&self.copies[0], db) && !held(&self.copies[0].state.table);
            if is_ready && !self.throttle.allows(db).await? {
                break;
            }
            self.copies.rotate_left(1);
            passed += 1;
            let Some(copy) = self.copies.back_mut().filter(|_| is_ready) else { continue };
            let Some(table) = db.catalog.table(&copy.state.table) else { continue };
            self.pages += 1;
            copy.failure = None;
            served = true;
            // Where rows refer to their own table, the older ones are mostly the parents.
            if !self.ancestors.get(&table.name).is_some_and(|all| all.contains(&table.name)) {
                copy.stripe(db, table);
            }
            let read = match copy.begin(db, table, scanned, keyless).await {
                Ok(true) if table.key.is_empty() => {
                    copy.read_whole(db, table, keyless, draft).await
                }
                Ok(true) => copy.read(db, table, self.pages, &self.throttle, draft).await,
                waits => waits.map(|_| 0),
            };
            match read {
                Ok(0) => {}
                Ok(rows) => {
                    self.throttle.spend(rows);
                    passed = 0;
                }
                Err(fault) => {
                    if copy.whole.take().is_some() {
                        keyless.forget(&table.name);
                        self.news.broken.push(table.name.clone());
                    }
                    if fault.class() == ErrorClass::Unavailable {
                        return Err(fault);
                    }
                    copy.fail(db, &fault.to_string(), &mut self.news);
                }
            }
        }
        Ok(())
    }

    /// Tables of one foreign-key cycle are copied together.
    fn is_ready(&self, copy: &Copying, db: &Database) -> bool {
        let descends = |table: &Copying, from: &Copying| {
            let ancestors = self.ancestors.get(&table.state.table);
            ancestors.is_some_and(|ancestors| ancestors.contains(&from.state.table))
        };
        let precedes = |other: &Copying| {
            other.failure.is_none()
                && !other.is_read()
                && descends(copy, other)
                && !descends(other, copy)
        };
        let rested = |(_, at): &(String, Instant)| db.context.follow && at.elapsed() > RETRY_AFTER;
        // Each whole read keeps a connection until it ends, so they go one at a time.
        let another_is_whole =
            || copy.began.is_none() && self.copies.iter().any(|c| c.whole.is_some());
        !copy.state.unread.is_empty()
            && copy.failure.as_ref().is_none_or(rested)
            && !another_is_whole()
            && (copy.began.is_some() || !self.copies.iter().any(precedes))
    }

    pub fn finished(&mut self, db: &Database, slice: u64, notes: &[Vec<u8>]) -> Result<(), Fault> {
        let notes = notes.iter().map(|note| codec::decode::<PageNote>(note));
        let mut outcomes = notes.collect::<Result<HashMap<_, _>, _>>()?;
        for copy in &mut self.copies {
            let landed: Vec<_> =
                copy.flights.extract_if(.., |flight| flight.slice <= slice).collect();
            for Flight { page, mut range, .. } in landed {
                let Some(page) = page else { continue };
                match outcomes.remove(&page).unwrap_or_else(|| Err("a page went unread".into())) {
                    Ok(read) => {
                        copy.state.rows += read.rows;
                        if let Some(bytes) = read.bytes.checked_div(read.rows) {
                            copy.row_bytes = Some(bytes as usize);
                        }
                        if let Some(key) = read.cut_at {
                            let through = range.through.replace(key.clone());
                            copy.state.unread.push(KeyRange { after: Some(key), through });
                        }
                        if db.settings.verify_pages {
                            let table = db.catalog.table(&copy.state.table);
                            self.news.copied.extend(table.map(|table| (copy.walked(table), range)));
                        }
                    }
                    Err(cause) => {
                        copy.state.unread.push(range);
                        copy.fail(db, &cause, &mut self.news);
                    }
                }
            }
        }
        Ok(())
    }

    /// Gives the tables whose last page has finished a position for the log to pass, and returns it.
    pub async fn trail(&mut self, db: &Database) -> Result<Option<LogPosition>, Fault> {
        let is_due = |copy: &Copying| copy.is_read() && copy.state.until.is_none();
        if !self.copies.iter().any(is_due) {
            return Ok(None);
        }
        let head = db.driver.head().await?;
        for copy in self.copies.iter_mut().filter(|copy| is_due(copy)) {
            copy.state.until = Some(head.clone());
        }
        Ok(Some(head))
    }

    /// Ends the copies whose position the finished slices have passed.
    pub fn end(&mut self, db: &Database, finished: &LogPosition) -> Vec<TableCopy> {
        let mut ended = Vec::new();
        self.copies.retain(|Copying { state, .. }| {
            let passed =
                state.until.as_ref().is_some_and(|until| db.driver.reaches(finished, until));
            if passed {
                tracing::info!("copied {} rows of `{}`", state.rows, db.name(&state.table));
                self.ended_rows += state.rows;
                ended.push(state.clone());
            }
            !passed
        });
        ended
    }

    pub fn progress(&self, db: &Database) -> Vec<TableProgress> {
        let progress = self.copies.iter().map(|copy| {
            let rows = copy.state.rows;
            let estimate =
                db.catalog.table(&copy.state.table).and_then(|table| table.estimated_rows);
            let estimate =
                if copy.is_read() { Some(rows) } else { estimate.map(|all| all.max(rows)) };
            let pace = copy.began.filter(|(_, before)| rows > *before);
            let pace = pace.map(|(at, before)| at.elapsed().as_secs_f64() / (rows - before) as f64);
            TableProgress {
                table: db.name(&copy.state.table),
                rows,
                estimated_rows: estimate,
                eta_seconds: pace.zip(estimate).map(|(pace, all)| pace * (all - rows) as f64),
                error: copy.failure.as_ref().map(|(cause, _)| cause.clone()),
            }
        });
        let mut progress: Vec<_> = progress.collect();
        progress.sort_by(|one, other| one.table.cmp(&other.table));
        progress
    }
}
