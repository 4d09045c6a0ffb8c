//! One database's share of a live source: its copy, its log and its re-reads.

mod barrier;
mod deploys;
mod handle;
mod log;
mod order;
mod progress;
mod requests;
mod whole;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::progress::{Outage, Save};
pub use self::requests::Command;
use super::accepted::AcceptedSchema;
use super::cascades::Cascades;
use super::copier::Copier;
use super::database::Database;
use super::inspector::Inspector;
use super::keyless::Keyless;
use super::position::{About, Effect, Mark, Plans, RereadRequest, Saved, TableCopy};
use super::reread_queue::RereadQueue;
use super::scanner::Scanner;
use super::throttle::Throttle;
use crate::db::driver::{Catalog, Connect, LiveError, LogPosition, Table, Warning};
use crate::model::{ErrorClass, Fault, Timestamp};
use crate::source::{Draft, StaleRows};

const WARNINGS_EVERY: Duration = Duration::from_secs(30);
/// How often a batch run reads further into a busy log for the sake of changes that were made after
/// it began. What is left of those stays in the position for the next run.
const EXTENSIONS: u32 = 16;

/// Limits on unfinished slices, since small ones cost commits but never fill the memory budget. At
/// the first, a slow log is left to gather into one slice. At the second, nothing is given out.
const FLIGHTS: [usize; 2] = [3, 16];

pub struct Shard {
    pub db: Database,
    accepted: AcceptedSchema,
    /// Where `accepted` is stored; `None` before the first start.
    accepted_name: Option<String>,
    /// Set while the catalog is ahead of `accepted`. It is adopted when the log comes to its DDL,
    /// or at this position at the latest. No row is read from the source until then.
    adopt_by: Option<LogPosition>,
    plans: Plans,
    barrier: barrier::Barrier,
    deploys: deploys::Deploys,
    order: order::Order,

    scanner: Scanner,
    copier: Copier,
    rereads: RereadQueue,
    keyless: Keyless,
    inspector: Inspector,

    /// Where each unfinished slice ends, oldest first.
    flights: VecDeque<Reach>,
    /// Where the finished slices end.
    reach: Reach,
    finished: u64,
    /// The last slice had pages, so more will be in flight whatever the log does.
    was_copying: bool,
    save: Save,
    /// A run that was killed may have written changes up to here, beyond its last checkpoint.
    unsaved_until: Option<LogPosition>,
    /// A batch run reads the log until it has passed all of these.
    goals: Vec<LogPosition>,
    /// And these, which re-reads wait for.
    further_goals: Vec<LogPosition>,
    extensions: u32,
    /// When a waiting row, by its table and digest, was last read again.
    reread_at: HashMap<String, HashMap<u64, Instant>>,
    /// A read failed, perhaps because its table has changed.
    suspects_catalog: bool,
    warnings: (Vec<Warning>, Instant),
    outage: Option<Outage>,
    /// See [`Admin::retention`](crate::db::driver::Admin::retention).
    retention: Option<u32>,
}

/// Where in the log a slice ends.
#[derive(Clone, Default)]
struct Reach {
    mark: Mark,
    /// It ends inside a transaction: rows after the mark have been given out too.
    inside: bool,
    behind: Option<Timestamp>,
    as_of: Option<i64>,
}

impl Shard {
    pub async fn open(
        db: Database,
        connect: Connect<'_>,
        saved: Saved,
        was_killed: bool,
    ) -> Result<Self, Fault> {
        let Saved {
            mark, as_of, accepted: accepted_name, mut plans, copies, rereads, keyless, ..
        } = saved;
        let catalog = Arc::new(db.driver.catalog().await?);
        let accepted = match &accepted_name {
            Some(name) => AcceptedSchema::load(&db.context.state, name, &db.settings.shard).await?,
            None => AcceptedSchema::default(),
        };
        let (head, retention) = (db.driver.head().await?, db.driver.retention().await?);
        // A keyless table's read cannot be resumed.
        let is_keyless = |table: &str| accepted.get(table).is_some_and(|known| known.keyless);
        let broken =
            copies.iter().filter(|copy| !copy.unread.is_empty() && is_keyless(&copy.table));
        plans.recopy.extend(broken.map(|copy| copy.table.clone()));
        let is_remapped = accepted.is_remapped(&*db.context.target);
        let (rereads, journaled) = RereadQueue::resume(&db, rereads, &head).await?;
        let mut shard = Self {
            copier: Copier::new(copies, Throttle::new(&db.settings, connect)?),
            db,
            adopt_by: (is_remapped || !accepted.matches(&catalog)).then(|| head.clone()),
            accepted,
            accepted_name,
            plans,
            barrier: barrier::Barrier::default(),
            deploys: deploys::Deploys::default(),
            order: order::Order::default(),
            reach: Reach { mark: mark.clone(), as_of, ..Reach::default() },
            scanner: Scanner::new(mark, as_of),
            rereads,
            keyless: Keyless::default(),
            inspector: Inspector::default(),
            flights: VecDeque::new(),
            finished: 0,
            was_copying: false,
            save: Save::default(),
            unsaved_until: was_killed.then(|| head.clone()),
            goals: vec![head],
            further_goals: Vec::new(),
            extensions: 0,
            reread_at: HashMap::new(),
            suspects_catalog: false,
            warnings: (Vec::new(), Instant::now()),
            outage: None,
            retention,
        };
        shard.use_catalog(catalog);
        shard.keyless = Keyless::resume(&shard.db, keyless).await?;
        shard.note_standing(true).await?;
        journaled.into_iter().for_each(|request| shard.request_reread(request));
        Ok(shard)
    }

    fn use_catalog(&mut self, catalog: Arc<Catalog>) {
        if self.db.driver.hides_cascades() {
            self.db.cascades = Cascades::of(&catalog);
        }
        let is_written =
            |table: &Table| self.db.context.target.destination(&Arc::new(table.shape())).is_some();
        let unlogged = catalog.tables.iter().find(|it| !self.db.driver.logs(it) && is_written(it));
        // The catalog is as of now, whatever the log has yet to bring.
        (self.order.unsettled.is_unknown, self.order.unlogged) =
            (true, unlogged.map(|it| it.name.clone()));
        self.copier.adopt(&catalog);
        self.scanner.close();
        self.db.catalog = catalog;
    }

    /// Adds what there is to do. On an error, the draft keeps what it has, and is given out.
    async fn fill(&mut self, draft: &mut Draft, may_cross: bool) -> Result<(), Fault> {
        let mut result = Ok(());
        if self.outage.as_ref().is_none_or(Outage::has_rested) {
            result = self.gather(draft, may_cross).await;
            // To stop before a barrier does not show that it can be crossed.
            if may_cross || result.is_err() || !self.is_at_barrier() {
                self.note_outage(&result);
            }
        }
        // A batch run ends before its log sends a heartbeat.
        if self.is_caught_up() {
            self.scanner.note_end();
        }
        let reach = Reach {
            mark: self.scanner.mark.clone(),
            inside: self.scanner.rows_given() > 0 && self.order.whole.is_none(),
            behind: self.scanner.behind,
            as_of: self.scanner.as_of,
        };
        match self.flights.back_mut() {
            _ if !draft.slice.work.is_empty() => {
                draft.slice.reload_schema = std::mem::take(&mut self.barrier.reload_schema);
                self.flights.push_back(reach);
            }
            // The log has been idle since, but the target still lacks that slice.
            Some(newest) => *newest = Reach { behind: newest.behind.or(reach.behind), ..reach },
            None => self.reach = reach,
        }
        result.and(self.land(Vec::new()))
    }

    async fn gather(&mut self, draft: &mut Draft, may_cross: bool) -> Result<(), Fault> {
        if self.save.wanted {
            return Ok(());
        }
        self.watch().await?;
        self.finish_deploy().await?;
        self.keyless.merge(&self.db).await;
        if self.order.whole.is_some() {
            self.gather_whole(draft).await?;
        } else {
            self.gather_guarded(draft, may_cross).await?;
        }
        self.measure_leads().await
    }

    async fn gather_guarded(&mut self, draft: &mut Draft, may_cross: bool) -> Result<(), Fault> {
        if self.is_at_barrier() {
            return if may_cross && self.flights.is_empty() { self.cross().await } else { Ok(()) };
        }
        let [few, most] = FLIGHTS;
        if self.flights.len() >= most {
            return Ok(());
        }
        self.keyless.release(&self.db, &self.accepted, draft).await;
        // More of the log would only add to the changes that are held.
        if self.keyless.has_due() {
            return Ok(());
        }
        self.reread(draft).await?;
        // The log goes first, so that it is not purged while the copy takes all the room.
        let is_bulk = self.scanner.has_backlog() || self.scanner.rows_given() > 0;
        let goes_anyway = !draft.slice.work.is_empty() || self.was_copying;
        if self.flights.len() < few || is_bulk || goes_anyway {
            self.scan(draft).await?;
        }
        if !self.is_at_barrier() && self.adopt_by.is_none() && self.scanner.is_open() {
            let before = draft.slice.work.len();
            self.copy(draft).await?;
            self.was_copying = draft.slice.work.len() > before;
        }
        Ok(())
    }

    async fn watch(&mut self) -> Result<(), Fault> {
        if self.suspects_catalog {
            self.look_at_catalog().await?;
            self.suspects_catalog = false;
        }
        if self.scanner.is_open() && Instant::now() >= self.warnings.1 {
            let warnings = self.db.driver.warnings(&self.reach.mark.position).await;
            let warnings = warnings.unwrap_or_else(|fault| {
                // An outage that lasts becomes a wait.
                let is_problem = fault.class() != ErrorClass::Unavailable;
                vec![Warning { text: format!("cannot watch the log: {fault}"), is_problem }]
            });
            self.retention = self.db.driver.retention().await.unwrap_or(self.retention);
            // A batch run that has read enough would not hear that the server went back in time.
            let (driver, follows) = (&self.db.driver, self.db.context.follow);
            if !follows && !driver.reaches(&driver.head().await?, self.scanner.begun().0) {
                self.scanner.close();
            }
            if follows {
                self.note_standing(false).await?;
            }
            self.warnings = (warnings, Instant::now() + WARNINGS_EVERY);
        }
        Ok(())
    }

    /// Says whether the catalog is ahead of the accepted schema.
    pub async fn look_at_catalog(&mut self) -> Result<bool, Fault> {
        if self.adopt_by.is_none() && !self.accepted.matches(&self.db.driver.catalog().await?) {
            let head = self.db.driver.head().await?;
            self.goals.push(head.clone());
            self.adopt_by = Some(head);
        }
        Ok(self.adopt_by.is_some())
    }

    async fn reread(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        if self.adopt_by.is_some() {
            return Ok(());
        }
        let mut result = self.rereads.fill(&self.db, &self.scanner, self.finished, draft).await;
        if result.is_ok() && self.db.settings.verify_pages {
            result = self.inspect().await;
        }
        match result {
            Err(fault) if fault.class() == ErrorClass::Failed && self.look_at_catalog().await? => {
                Ok(())
            }
            result => result,
        }
    }

    async fn inspect(&mut self) -> Result<(), Fault> {
        if let Some(head) = self.inspector.first_look(&self.db).await? {
            self.extend(head, true);
        }
        if self.rereads.all().next().is_none() {
            self.inspector.second_look(&self.db, &self.reach.mark.position).await?;
        }
        Ok(())
    }

    async fn copy(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        self.goals.extend(self.copier.trail(&self.db).await?);
        if self.inspector.pages.len() > 4 * self.db.context.workers {
            return Ok(());
        }
        // A table is not copied while its stale rows are being deleted, or that would never end.
        let purging = self.rereads.all().filter(|request| matches!(request.about, About::Below(_)));
        let purging: Vec<_> = purging.map(|request| request.table.as_str()).collect();
        let held = |table: &str| purging.contains(&table) || self.plans.recopy.contains(table);
        let (scanned, _) = self.scanner.begun();
        let result = self.copier.fill(&self.db, scanned, &held, &mut self.keyless, draft).await;
        result.and(self.take_news())
    }

    fn take_news(&mut self) -> Result<(), Fault> {
        let news = std::mem::take(&mut self.copier.news);
        self.plans.stale.extend(news.broken);
        self.plans.stale.append(&mut self.keyless.stale);
        self.inspector.pages.extend(news.copied);
        self.suspects_catalog |= news.failure.is_some();
        match news.failure {
            Some(failure) if self.db.settings.fail_fast => Err(LiveError::Failed(failure).into()),
            _ => Ok(()),
        }
    }

    pub fn finished(&mut self, notes: Vec<Vec<u8>>) -> Result<(), Fault> {
        if let Some(reach) = self.flights.pop_front() {
            self.reach = reach;
            self.finished += 1;
        }
        self.land(notes)
    }

    /// Ends whatever waited for the finished slices.
    fn land(&mut self, notes: Vec<Vec<u8>>) -> Result<(), Fault> {
        if self.scanner.is_open() {
            let finished = &self.reach.mark.position;
            self.unsaved_until.take_if(|head| self.db.driver.reaches(finished, head));
        }
        self.copier.finished(&self.db, self.finished, &notes)?;
        self.keyless.finish(&self.db, self.finished, &self.reach.mark);
        let (follow_ups, head) = self.rereads.finished(self.finished);
        follow_ups.into_iter().for_each(|request| self.request_reread(request));
        head.into_iter().for_each(|head| self.extend(head, true));
        // Whole transactions may be returned, and then have to be read again.
        let passed = if self.order.whole.is_some() { &self.reach.mark } else { &self.scanner.mark };
        self.rereads.pass(&self.db, &passed.position);
        for copy in self.copier.end(&self.db, &self.reach.mark.position) {
            self.clean_up_after(&copy);
        }
        self.take_news()
    }

    fn clean_up_after(&mut self, copy: &TableCopy) {
        let keyless = self.accepted.get(&copy.table).is_some_and(|known| known.keyless);
        let stale = StaleRows::below(copy.version());
        if copy.again {
            let about = match keyless {
                true => About::Surplus { stale, rows: copy.rows },
                false => About::Below(stale),
            };
            self.request_reread(RereadRequest::new(copy.table.clone(), about));
        }
        // A cascade may have taken rows before they were copied, and the log may have brought their
        // descendants. Nothing leads to those, so all that the target has of them is read again.
        let below: Vec<_> = self.db.cascades.below(&copy.table).filter(|_| copy.cascaded).collect();
        below.into_iter().for_each(|table| self.request_reread(RereadRequest::of_every_row(table)));
    }

    fn request_reread(&mut self, request: RereadRequest) {
        let Some(known) = self.accepted.get(&request.table) else { return };
        if let About::Children(children) = &request.about {
            // The target does not hold the table's rows as they were, so none leads to its children.
            let target = &self.db.context.target;
            let is_left_out = children.effect == Some(Effect::Deleted)
                && self.db.cascades.passes_through(&request.table)
                && target.leaves_out_rows(&known.shape);
            if known.keyless || is_left_out || self.plans.recopy.contains(&request.table) {
                let is_written = |table: &String| {
                    self.accepted
                        .get(table)
                        .is_some_and(|it| target.destination(&it.shape).is_some())
                };
                self.plans.stale.extend(self.db.cascades.below(&request.table).filter(is_written));
            } else if let Some(copy) = self.copier.state_of(&request.table) {
                copy.cascaded |= children.effect != Some(Effect::Updated);
            }
        }
        if known.keyless && !matches!(request.about, About::Surplus { .. }) {
            self.plans.stale.insert(request.table);
            return;
        }
        if let Some(position) = &request.not_before {
            self.extend(position.clone(), request.is_late);
        }
        self.rereads.add(request);
    }

    /// Lets a batch run read the log up to `goal`. An optional one is dropped after too many.
    fn extend(&mut self, goal: LogPosition, is_optional: bool) {
        let reaches = |held: &LogPosition| self.db.driver.reaches(held, &goal);
        let mut known = self.goals.iter().chain(&self.further_goals);
        let is_new = !reaches(&self.scanner.mark.position) && !known.any(reaches);
        if is_new && (self.db.context.follow || !is_optional || self.extensions < EXTENSIONS) {
            self.extensions = self.extensions.saturating_add(is_optional.into());
            self.further_goals.push(goal);
        }
    }
}
