//! One database's share of a live source: its copy, its log and its rows in doubt.

mod barrier;
mod log;
mod requests;
mod standing;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::standing::Save;
use super::accepted::AcceptedSchema;
use super::cascades::Cascades;
use super::copier::{Copier, News};
use super::draft::Draft;
use super::inspector::Inspector;
use super::position::{About, Effect, Mark, Plans, RereadRequest, Saved, TableCopy};
use super::reread_queue::{RereadQueue, Standing};
use super::scanner::Scanner;
use super::site::Site;
use super::throttle::Throttle;
use crate::db::driver::{Catalog, Connect, LiveError, LogPosition};
use crate::model::{ErrorClass, Fault, Timestamp};

const WARNINGS_EVERY: Duration = Duration::from_secs(30);
/// How often a batch run reads further into a busy log for the sake of changes that were made after
/// it began. What is left of those stays in the position for the next run.
const EXTENSIONS: u32 = 16;

/// Each slice costs commits of its own, and small ones never fill the budget. So with this many
/// unfinished, a trickle from the log gathers into one, and with the second nothing is given out.
const FLIGHTS: [usize; 2] = [3, 16];

pub struct Shard {
    pub site: Site,
    catalog: Arc<Catalog>,
    cascades: Cascades,
    outlines: AcceptedSchema,
    /// Where `outlines` are stored; `None` before the first start.
    outlines_name: Option<String>,
    /// Set while the catalog is ahead of the outlines: it is adopted when the log comes to its DDL,
    /// and here at the latest. No row is read from the source until then.
    adopt_by: Option<LogPosition>,
    plans: Plans,
    barrier: barrier::Barrier,

    scanner: Scanner,
    copier: Copier,
    doubts: RereadQueue,
    inspector: Inspector,

    /// Where each unfinished slice ends, oldest first.
    flights: VecDeque<Reach>,
    /// Where the finished slices end.
    reach: Reach,
    finished: u64,
    /// The last slice had pages, so more will be in flight whatever the log does.
    was_copying: bool,
    save: Save,
    /// A batch run reads the log until it has passed all of these.
    goals: Vec<LogPosition>,
    /// And these, for the sake of rows in doubt.
    further_goals: Vec<LogPosition>,
    extensions: u32,
    /// When a waiting row, by its table and digest, was last read again.
    doubted: HashMap<String, HashMap<u64, Instant>>,
    /// A read failed, perhaps because its table has changed.
    suspects_catalog: bool,
    warnings: (Vec<String>, Instant),
    /// See [`Admin::retention`](crate::db::driver::Admin::retention).
    retention: Option<u32>,
}

#[derive(Clone, Default)]
struct Reach {
    mark: Mark,
    /// Rows after the mark have been given out too.
    inside: bool,
    behind: Option<Timestamp>,
    as_of: Option<i64>,
}

impl Shard {
    pub async fn open(site: Site, connect: Connect<'_>, saved: Saved) -> Result<Self, Fault> {
        let Saved {
            mark,
            as_of,
            outlines: outlines_name,
            mut plans,
            copies,
            doubts: saved_doubts,
            ..
        } = saved;
        let catalog = Arc::new(site.driver.catalog().await?);
        let outlines = match &outlines_name {
            Some(name) => {
                AcceptedSchema::load(&site.context.state, name, &site.settings.shard).await?
            }
            None => AcceptedSchema::default(),
        };
        let (head, retention) = (site.driver.head().await?, site.driver.retention().await?);
        // A keyless table's read cannot be resumed.
        let is_keyless = |table: &str| outlines.get(table).is_some_and(|outline| outline.keyless);
        let broken =
            copies.iter().filter(|copy| !copy.unread.is_empty() && is_keyless(&copy.table));
        plans.recopy.extend(broken.map(|copy| copy.table.clone()));
        let doubts = RereadQueue::resume(&site, saved_doubts, &head).await?;
        let mut shard = Self {
            copier: Copier::new(copies, Throttle::new(&site.settings, connect)?),
            site,
            catalog: Arc::default(),
            cascades: Cascades::default(),
            adopt_by: (outlines != AcceptedSchema::of(&catalog)).then(|| head.clone()),
            outlines,
            outlines_name,
            plans,
            barrier: barrier::Barrier::default(),
            reach: Reach { mark: mark.clone(), as_of, ..Reach::default() },
            scanner: Scanner::new(mark, as_of),
            doubts,
            inspector: Inspector::default(),
            flights: VecDeque::new(),
            finished: 0,
            was_copying: false,
            save: Save::default(),
            goals: vec![head],
            further_goals: Vec::new(),
            extensions: 0,
            doubted: HashMap::new(),
            suspects_catalog: false,
            warnings: (Vec::new(), Instant::now()),
            retention,
        };
        shard.use_catalog(catalog);
        Ok(shard)
    }

    fn use_catalog(&mut self, catalog: Arc<Catalog>) {
        if self.site.driver.hides_cascades() {
            self.cascades = Cascades::of(&catalog);
        }
        self.copier.adopt(&catalog);
        self.scanner.close();
        self.catalog = catalog;
    }

    pub fn draft(&self, weight: usize) -> Draft {
        Draft::new(self.finished + self.flights.len() as u64 + 1, weight)
    }

    /// Adds what there is to do. On an error, the draft keeps what it has, and is given out.
    pub async fn fill(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        let result = self.gather(draft).await;
        // A batch run ends before its log sends a heartbeat.
        if self.is_caught_up() {
            self.scanner.note_end();
        }
        let reach = Reach {
            mark: self.scanner.mark.clone(),
            inside: self.scanner.rows_given() > 0,
            behind: self.scanner.behind,
            as_of: self.scanner.as_of,
        };
        match self.flights.back_mut() {
            _ if !draft.work.is_empty() => self.flights.push_back(reach),
            Some(newest) => *newest = reach,
            None => self.reach = reach,
        }
        result.and(self.land(Vec::new()))
    }

    async fn gather(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        if self.save.wanted {
            return Ok(());
        }
        self.watch().await?;
        if self.is_at_barrier() {
            return if self.flights.is_empty() { self.cross().await } else { Ok(()) };
        }
        let [few, most] = FLIGHTS;
        if self.flights.len() >= most {
            return Ok(());
        }
        self.answer(draft).await?;
        // The log goes first, so that it is not purged while the copy takes all the room.
        let is_bulk = self.scanner.has_backlog() || self.scanner.rows_given() > 0;
        let goes_anyway = !draft.work.is_empty() || self.was_copying;
        if self.flights.len() < few || is_bulk || goes_anyway {
            self.scan(draft).await?;
        }
        if !self.is_at_barrier() && self.adopt_by.is_none() && self.scanner.is_open() {
            let before = draft.work.len();
            self.copy(draft).await?;
            self.was_copying = draft.work.len() > before;
        }
        Ok(())
    }

    async fn watch(&mut self) -> Result<(), Fault> {
        if self.suspects_catalog {
            self.look_at_catalog().await?;
            self.suspects_catalog = false;
        }
        if self.scanner.is_open() && Instant::now() >= self.warnings.1 {
            let warnings = self.site.driver.warnings(&self.reach.mark.position).await;
            let warnings =
                warnings.unwrap_or_else(|fault| vec![format!("cannot watch the log: {fault}")]);
            self.retention = self.site.driver.retention().await.unwrap_or(self.retention);
            self.warnings = (warnings, Instant::now() + WARNINGS_EVERY);
        }
        Ok(())
    }

    /// Says whether the catalog is ahead of the outlines.
    async fn look_at_catalog(&mut self) -> Result<bool, Fault> {
        if self.adopt_by.is_none()
            && AcceptedSchema::of(&self.site.driver.catalog().await?) != self.outlines
        {
            let head = self.site.driver.head().await?;
            self.goals.push(head.clone());
            self.adopt_by = Some(head);
        }
        Ok(self.adopt_by.is_some())
    }

    async fn answer(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        if self.adopt_by.is_some() {
            return Ok(());
        }
        let standing = Standing {
            catalog: &self.catalog,
            cascades: &self.cascades,
            scanned: &self.scanner.mark.position,
            begun: self.scanner.begun(),
            finished: self.finished,
        };
        let mut result = self.doubts.fill(&self.site, standing, draft).await;
        if result.is_ok() && self.site.settings.verify_pages {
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
        if let Some(head) = self.inspector.first_look(&self.site).await? {
            self.extend(head, true);
        }
        if self.doubts.all().next().is_none() {
            self.inspector.second_look(&self.site, &self.reach.mark.position).await?;
        }
        Ok(())
    }

    async fn copy(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        self.goals.extend(self.copier.trail(&self.site).await?);
        if self.inspector.pages.len() > 4 * self.site.context.workers {
            return Ok(());
        }
        // A sweep would chase the rows that a copy adds.
        let swept = self.doubts.all().filter(|doubt| matches!(doubt.about, About::Below { .. }));
        let swept: Vec<_> = swept.map(|doubt| doubt.table.as_str()).collect();
        let held = |table: &str| swept.contains(&table) || self.plans.recopy.contains(table);
        let (scanned, mut news) = (&self.scanner.mark.position, News::default());
        let result =
            self.copier.fill(&self.site, &self.catalog, scanned, &held, draft, &mut news).await;
        result.and(self.hear(news))
    }

    fn hear(&mut self, news: News) -> Result<(), Fault> {
        self.plans.stale.extend(news.broken);
        self.inspector.pages.extend(news.copied);
        self.suspects_catalog |= news.failure.is_some();
        match news.failure {
            Some(failure) if self.site.settings.fail_fast => Err(LiveError::Failed(failure).into()),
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
        let mut news = News::default();
        self.copier.finished(&self.site, &self.catalog, self.finished, notes, &mut news)?;
        let (sequels, head) = self.doubts.finished(self.finished);
        sequels.into_iter().for_each(|doubt| self.put_in_doubt(doubt));
        head.into_iter().for_each(|head| self.extend(head, true));
        self.doubts.pass(&self.site, &self.scanner.mark.position);
        for copy in self.copier.end(&self.site, &self.reach.mark.position) {
            self.sweep_after(&copy);
        }
        self.hear(news)
    }

    fn sweep_after(&mut self, copy: &TableCopy) {
        let keyless = self.outlines.get(&copy.table).is_some_and(|outline| outline.keyless);
        let (floor, after) = (copy.version(), None);
        if copy.again {
            let about = match keyless {
                true => About::Surplus { floor, after, rows: copy.rows },
                false => About::Below { floor, after },
            };
            self.put_in_doubt(RereadRequest::new(copy.table.clone(), about));
        }
        // A cascade may have taken rows before they were copied, and the log may have brought their
        // descendants. Nothing leads to those, so all that the target has of them is read again.
        let below: Vec<_> = self.cascades.below(&copy.table).filter(|_| copy.cascaded).collect();
        below.into_iter().for_each(|table| self.put_in_doubt(RereadRequest::of_every_row(table)));
    }

    fn put_in_doubt(&mut self, doubt: RereadRequest) {
        let Some(outline) = self.outlines.get(&doubt.table) else { return };
        if let About::Children(children) = &doubt.about {
            // The target does not hold the table's rows as they were, so none leads to its children.
            let mirror = &self.site.context.mirror;
            let is_left_out = children.effect == Some(Effect::Deleted)
                && self.cascades.passes_through(&doubt.table)
                && mirror.leaves_out_rows(&outline.shape);
            if outline.keyless || is_left_out || self.plans.recopy.contains(&doubt.table) {
                let is_written = |table: &String| {
                    self.outlines
                        .get(table)
                        .is_some_and(|it| mirror.destination(&it.shape).is_some())
                };
                self.plans.stale.extend(self.cascades.below(&doubt.table).filter(is_written));
            } else if let Some(copy) = self.copier.state_of(&doubt.table) {
                copy.cascaded |= children.effect != Some(Effect::Updated);
            }
        }
        if outline.keyless && !matches!(doubt.about, About::Surplus { .. }) {
            self.plans.stale.insert(doubt.table);
            return;
        }
        if let Some(position) = &doubt.not_before {
            self.extend(position.clone(), doubt.is_late);
        }
        self.doubts.add(doubt);
    }

    /// Lets a batch run read the log up to `goal`. An optional one is dropped after too many.
    fn extend(&mut self, goal: LogPosition, is_optional: bool) {
        let reaches = |held: &LogPosition| self.site.driver.reaches(held, &goal);
        let mut known = self.goals.iter().chain(&self.further_goals);
        let is_new = !reaches(&self.scanner.mark.position) && !known.any(reaches);
        if is_new && (self.site.context.follow || !is_optional || self.extensions < EXTENSIONS) {
            self.extensions = self.extensions.saturating_add(is_optional.into());
            self.further_goals.push(goal);
        }
    }
}
