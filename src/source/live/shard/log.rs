//! Turns the log's events into changes, doubts and barriers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Shard;
use crate::db::driver::{Event, Logged};
use crate::model::{Change, Fault, Shape};
use crate::source::live::draft::Draft;
use crate::source::live::position::{About, Alteration, RereadRequest};

/// Once the log has given rows, it is read this much longer, so that a trickle shares commits.
const LINGER: Duration = Duration::from_millis(20);

/// Names the records of one slice by where its reading began.
struct Origin {
    place: Arc<str>,
    records: u64,
}

impl Shard {
    pub(super) async fn scan(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        let copying = self.copier.is_busy();
        let limit = draft.weight + if copying { draft.limit / 2 } else { draft.limit };
        let mark = &self.scanner.mark;
        let place = self.site.name(format_args!("log {} after {}", mark.lineage, mark.position));
        let mut origin = Origin { place: place.into(), records: self.scanner.rows_given() };
        let (mut deadline, mut events) = (None, 0_u32);
        let mut is_full = self.doubts.is_full();
        loop {
            // A slice should end between transactions, since only there can the job be saved.
            let between = self.scanner.is_between_transactions();
            let limit = if between { limit } else { limit + draft.limit / 4 };
            events += 1;
            if draft.weight > limit || (between && events % 64 == 0 && draft.is_late()) {
                break;
            }
            if (between || events == 1) && !self.reads_on() {
                break;
            }
            if is_full && self.adopt_by.is_none() {
                break;
            }
            let patience = deadline.or_else(|| (!between).then(|| Instant::now() + LINGER));
            let patience = if between { patience } else { patience.map(|end| end + LINGER) };
            let Some(event) = self.scanner.next(&self.site, &self.catalog, patience).await? else {
                break;
            };
            match event {
                Event::Opened { server, .. } => self.barrier_at_failover(server),
                Event::Begin { position, number, time } => {
                    self.scanner.begin(position, number, time)
                }
                Event::Rows { shape, changes } => {
                    is_full = self.take_rows(&shape, changes, &mut origin, draft)
                        && self.doubts.is_full();
                    if deadline.is_none() && !copying {
                        deadline = Some(Instant::now() + LINGER);
                    }
                }
                Event::Skipped { rows } => (0..rows).for_each(|_| drop(self.scanner.take_row())),
                Event::Truncate { table } => {
                    self.barrier_at_truncate(table);
                    break;
                }
                Event::Unlogged { tables } => self.plans.stale.extend(tables),
                Event::Altered { statement, rewritten, dropped } => {
                    self.plans.recopy.extend(rewritten);
                    self.plans.alteration = Some(Alteration { statement, dropped });
                }
                Event::Commit { position } => self.scanner.commit(position),
                Event::Heartbeat { position } => self.scanner.heartbeat(position),
                Event::CatalogChanged => {
                    // The log ends here, and brings a transaction that was under way again.
                    self.scanner.rewind();
                    self.plans.alteration.get_or_insert_default();
                }
            }
            if self.barrier.failover.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// A batch run stops at its goals, or it would never end on a busy source.
    fn reads_on(&mut self) -> bool {
        let scanned = &self.scanner.mark.position;
        if self.site.context.follow {
            for goals in [&mut self.goals, &mut self.further_goals] {
                goals.retain(|goal| !self.site.driver.reaches(scanned, goal));
            }
        }
        let has_enough = !self.site.context.follow
            && self.scanner.is_open()
            && !self.copier.is_reading()
            && self.has_passed_goals();
        !has_enough && !self.is_at_barrier()
    }

    /// Says whether they raised doubts.
    fn take_rows(
        &mut self,
        logged: &Arc<Shape>,
        mut changes: Vec<Logged>,
        origin: &mut Origin,
        draft: &mut Draft,
    ) -> bool {
        let mut versions = Vec::with_capacity(changes.len());
        changes.retain(|_| self.scanner.take_row().map(|version| versions.push(version)).is_some());
        let first_record = origin.records + 1;
        origin.records += changes.len() as u64;

        // A parent need not be migrated itself.
        let is_in_path = self.cascades.passes_through(&logged.table);
        let wary =
            is_in_path.then(|| self.doubts.wariness(&self.cascades, &logged.table)).flatten();
        let mut doubts = self.cascades.doubts(logged, &changes, wary);
        self.plans.stale.extend(self.cascades.untraced(logged, &changes));
        match self.outlines.get(&logged.table).cloned() {
            // A table that has yet to be adopted will be copied then.
            None => {}
            Some(outline) if outline.keyless => _ = self.plans.stale.insert(logged.table.clone()),
            // The coming copy shows these changes, and the target may no longer fit them.
            Some(_) if self.plans.recopy.contains(&logged.table) => {}
            Some(outline)
                if logged.columns == outline.shape.columns
                    && !(wary.is_some() && self.cascades.looks_past_key(&outline.shape)) =>
            {
                let changes = changes.into_iter().zip(versions).zip(first_record..);
                let changes = changes.map(|((Logged { op, row, before }, version), record)| {
                    Change { before, ..Change::new(op, version, row, record) }
                });
                draft.add(&outline.shape, &origin.place, changes.collect());
            }
            // The table has other columns by now, or these rows would hide what a cascade has yet to
            // find. So they are read as they are now.
            Some(outline) => {
                self.suspects_catalog |= logged.columns != outline.shape.columns
                    && self.barrier.strangers.insert(logged.clone());
                if let Some(key) = logged.positions(&outline.shape.primary_key) {
                    let rows = changes.iter().flat_map(|it| it.before.iter().chain([&it.row]));
                    let about = About::Keys(rows.map(|row| row.view().pick(&key)).collect());
                    let mut doubt = RereadRequest::new(logged.table.clone(), about);
                    if is_in_path {
                        doubt.then = self.cascades.children_of(logged, &changes, wary.unwrap_or(0));
                    }
                    doubts.push(doubt);
                }
            }
        }
        if doubts.is_empty() {
            return false;
        }
        // Only the log ends a rest. In a cycle of foreign keys, a re-read would end its own for ever.
        self.cascades.below(&logged.table).for_each(|table| _ = self.doubted.remove(&table));
        let scanned = &self.scanner.mark.position;
        let is_late = self.goals.iter().all(|goal| self.site.driver.reaches(scanned, goal));
        doubts.into_iter().for_each(|doubt| self.put_in_doubt(RereadRequest { is_late, ..doubt }));
        true
    }
}
