//! Tells when a shard can be read in whole transactions.
//!
//! The usual reading fills in what the log leaves out from the source as it is now, which puts those
//! rows ahead of the log. The target is exact once the log has passed the last such read. Under
//! steady writes that never happens, so the shard **closes in**: it holds the log until no read is
//! pending, and goes on in whole transactions, which read nothing from the source.
//!
//! Those bring a row that is ahead back and forward again, and it is right once the log has passed
//! its read, as long as no other row takes anything from it. So until then the reading halts at a
//! partial row that changes its key, and at any cascade but that of a delete into a childless table.

use std::time::Duration;

use tokio::time::Instant;

use super::Shard;
use super::whole::Whole;
use crate::db::driver::LogPosition;
use crate::model::{Fault, Timestamp};
use crate::source::live::position::About;
use crate::source::live::references::References;
use crate::source::{Lapse, LapseKind, Point, Reading};

const HOLD: Duration = Duration::from_millis(500);
/// Cascades that hold a shard back for less than this are not worth a word.
const BRIEF: Duration = Duration::from_secs(3);

/// What a shard keeps for ordered mode.
#[derive(Default)]
pub struct Order {
    is_wanted: bool,
    pub whole: Option<Whole>,
    /// That of the catalog, and of whatever ended the last whole reading.
    pub unsettled: Lead,
    /// That of the values which the driver has filled in.
    pub filled: Lead,
    held_until: Option<Instant>,
    /// Since when cascades have been traced in this reading, and a table that they reach.
    tracing: Option<(Instant, String)>,
    /// A table that the job migrates and the log lacks.
    pub unlogged: Option<String>,
}

/// How far something is ahead of the log.
#[derive(Default)]
pub struct Lead {
    pub is_unknown: bool,
    until: Option<LogPosition>,
}

impl Shard {
    pub fn reading(&self) -> Reading {
        let (Order { whole, unsettled, filled, unlogged, .. }, scanner) =
            (&self.order, &self.scanner);
        let point = || {
            let time = scanner.behind.or(scanner.as_of.map(|it| Timestamp::new(it, 0)));
            self.point(time.unwrap_or_else(Timestamp::now))
        };
        let is_level = self.has_passed(filled) && self.rereads.is_settled();
        match (whole, unlogged) {
            (Some(Whole { halt: Some(lapse), .. }), _) => return Reading::Halted(lapse.clone()),
            // Until the log opens, the source may have been restored to before the position.
            (Some(whole), _)
                if scanner.is_open()
                    && whole.is_closing_in
                    && is_level
                    && self.pending().is_none() =>
            {
                return Reading::Exact(point());
            }
            (Some(_), _) => return Reading::Whole,
            (None, Some(table)) => {
                return Reading::Behind(Some(format!(
                    "the source's log lacks the table `{table}`"
                )));
            }
            (None, None) => {}
        }
        let is_near = scanner.is_open()
            && self.has_passed(unsettled)
            && self.unsaved_until.is_none()
            && self.rereads.hides_nothing(&self.db.cascades)
            && self.rereads.all().all(|request| request.not_before.is_none())
            && self.is_quiet()
            && self.inspector.is_empty()
            && self.plan().is_none();
        let is_at_rest = scanner.is_between_transactions() && self.pending().is_none();
        match is_near {
            true if is_at_rest && is_level => Reading::Exact(point()),
            true if self.db.context.follow => Reading::Near(is_at_rest.then(point)),
            _ => Reading::Behind(self.cascade_in_the_way()),
        }
    }

    fn cascade_in_the_way(&self) -> Option<String> {
        let (since, table) = self.order.tracing.as_ref()?;
        let is_tracing = !self.rereads.hides_nothing(&self.db.cascades)
            || self.rereads.all().any(|it| matches!(it.about, About::Children(_)));
        (is_tracing && since.elapsed() > BRIEF).then(|| format!(
            "the source's cascades keep reaching `{table}`. Its log leaves those rows out, so the \
             job reads them again; a short pause in the changes of their parents lets it catch up"
        ))
    }

    /// The first table stays, so that the reason does not change with each cascade.
    fn note_tracing(&mut self) {
        if self.order.whole.is_some() || self.plan().is_some() {
            self.order.tracing = None;
        } else if self.order.is_wanted && self.order.tracing.is_none() {
            let traced = self.rereads.all().find(|it| matches!(it.about, About::Children(_)));
            self.order.tracing = traced.map(|request| (Instant::now(), request.table.clone()));
        }
    }

    pub fn hold(&mut self) {
        self.order.held_until = Some(Instant::now() + HOLD);
    }

    pub(super) fn is_held(&self) -> bool {
        self.order.held_until.is_some_and(|it| Instant::now() < it)
            && self.scanner.is_between_transactions()
    }

    pub fn read_whole(&mut self, lineage: u32, resolves: bool, is_near: bool) {
        let references = References::of(&self.db.catalog, &self.db.cascades);
        let mut whole = Whole::new(references, resolves, is_near);
        whole.halt = (lineage != self.scanner.mark.lineage)
            .then(|| LapseKind::Copy.because("the job has started over in the log"));
        self.switch(Some(whole));
    }

    pub fn read_guarded(&mut self) {
        self.switch(None);
        self.order.unsettled.is_unknown = true;
    }

    fn switch(&mut self, whole: Option<Whole>) {
        self.scanner.is_exact = whole.is_some();
        (self.order.is_wanted, self.order.whole, self.order.held_until) = (true, whole, None);
        self.scanner.rewind();
        self.scanner.close();
    }

    fn has_passed(&self, lead: &Lead) -> bool {
        let reaches = |until| self.db.driver.reaches(&self.scanner.mark.position, until);
        !lead.is_unknown && lead.until.as_ref().is_none_or(reaches)
    }

    /// Finds out how far the log must be read before nothing is ahead of it.
    pub(super) async fn measure_leads(&mut self) -> Result<(), Fault> {
        self.note_tracing();
        let Order { is_wanted, unsettled, filled, .. } = &mut self.order;
        if *is_wanted && (unsettled.is_unknown || filled.is_unknown) {
            let head = self.db.driver.head().await?;
            for lead in [unsettled, filled].into_iter().filter(|it| it.is_unknown) {
                *lead = Lead { is_unknown: false, until: Some(head.clone()) };
            }
            self.extend(head, true);
        }
        Ok(())
    }

    /// What there is to do beside following the log.
    pub(super) fn pending(&self) -> Option<Lapse> {
        self.plan().or_else(|| {
            let table = &self.rereads.all().next()?.table;
            Some(LapseKind::Copy.because(format!("rows of `{table}` are read again")))
        })
    }

    /// The same, but for re-reads.
    fn plan(&self) -> Option<Lapse> {
        let plans = &self.plans;
        if self.adopt_by.is_some() || plans.alteration.is_some() {
            Some(LapseKind::SchemaChange.because("the source's schema or the mapping has changed"))
        } else if let Some(table) =
            plans.recopy.iter().chain(&plans.stale).chain(self.keyless.behind()).next()
        {
            Some(LapseKind::Copy.because(format!("`{table}` is copied again")))
        } else {
            (plans.restart || self.accepted_name.is_none() || !self.copier.is_empty())
                .then(|| LapseKind::Copy.because("the source's tables are copied"))
        }
    }

    pub(super) fn point(&self, time: Timestamp) -> Point {
        let mark = &self.scanner.mark;
        let position = mark.position.to_string();
        Point { lineage: mark.lineage, transaction: mark.transaction, position, time }
    }
}
