//! Turns the log's events into changes, re-reads and barriers.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Shard;
use crate::db::driver::{Event, Logged, LoggedRows};
use crate::model::{Change, Fault, Inserts, Shape};
use crate::source::Draft;
use crate::source::live::position::{About, Alteration, RereadRequest};

/// Once the log has given rows, it is read this much longer, so that a trickle shares commits.
pub(super) const LINGER: Duration = Duration::from_millis(20);

/// Names the records of one slice by where its reading began.
struct Origin {
    place: Arc<str>,
    records: u64,
}

impl Shard {
    pub(super) async fn scan(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        let copying = self.copier.is_busy();
        let limit = draft.slice.weight + if copying { draft.limit / 2 } else { draft.limit };
        let mark = &self.scanner.mark;
        let place = self.db.name(format_args!("log {} after {}", mark.lineage, mark.position));
        let mut origin = Origin { place: place.into(), records: self.scanner.rows_given() };
        let (mut deadline, mut events) = (None, 0_u32);
        let mut is_full = self.rereads.is_full();
        loop {
            // A slice should end between transactions, since only there can the job be saved.
            let between = self.scanner.is_between_transactions();
            let limit = if between { limit } else { limit + draft.whole_limit / 4 };
            events += 1;
            if draft.slice.weight > limit || (between && events % 64 == 0 && draft.is_late()) {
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
            let Some(event) = self.scanner.next(&self.db, patience).await? else {
                break;
            };
            match event {
                Event::Opened { server, is_restarted } => {
                    if is_restarted {
                        self.mistrust_unproven();
                    }
                    match &self.scanner.mark.server {
                        Some(known) if *known != server => self.barrier.failover = Some(server),
                        _ => self.scanner.mark.server = Some(server),
                    }
                }
                Event::Begin { position, number, tag, time } => {
                    if self.scanner.rows_given() == 0 {
                        self.keyless.go_back(&self.db, &self.scanner.mark);
                    }
                    self.scanner.begin(position, number, tag, time)
                }
                Event::Rows { shape, changes } => {
                    is_full = self.take_rows(&shape, changes, &mut origin, draft).await
                        && self.rereads.is_full();
                    if deadline.is_none() && !copying {
                        deadline = Some(Instant::now() + LINGER);
                    }
                }
                Event::Skipped { rows } => drop(self.scanner.take_rows(rows as usize)),
                Event::Inexact => self.order.filled.is_unknown = true,
                Event::Unchecked | Event::Widened | Event::Reversed => {}
                Event::Truncate { table } => {
                    match self.scanner.peek_row() {
                        Some(floor) => self.barrier.truncate = Some((table, floor)),
                        None => drop(self.scanner.take_row()),
                    }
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

    /// A server that has restarted may have been restored from a backup. Its log is proven up to the
    /// position, so only what the target has from beyond it can be lost: a killed run's writes, part
    /// of a transaction, rows that were read again, and the pages of a copy that has not ended.
    /// Nothing tells which rows those were.
    fn mistrust_unproven(&mut self) {
        let was_killed = self.unsaved_until.take().is_some();
        let tables: Vec<_> =
            if was_killed || self.scanner.rows_given() > 0 || self.rereads.has_read_ahead {
                self.accepted.shapes().map(|shape| shape.table.clone()).collect()
            } else {
                self.copier.saved().into_iter().map(|copy| copy.table).collect()
            };
        if !tables.is_empty() {
            let cause = format_args!(
                "the server has restarted, and may have lost changes that the target has; copying \
                 {} tables again",
                tables.len()
            );
            tracing::warn!("{}", self.db.name(cause));
            self.scanner.rewind();
            self.plans.recopy.extend(tables);
        }
    }

    /// A batch run stops at its goals, or it would never end on a busy source.
    pub(super) fn reads_on(&mut self) -> bool {
        let scanned = &self.scanner.mark.position;
        if self.db.context.follow {
            for goals in [&mut self.goals, &mut self.further_goals] {
                goals.retain(|goal| !self.db.driver.reaches(scanned, goal));
            }
        }
        let has_enough = !self.db.context.follow
            && self.scanner.is_open()
            && !self.copier.is_reading()
            && self.has_passed_goals();
        !has_enough && !self.is_at_barrier() && !self.is_held()
    }

    /// The changes of a keyless table that can go now, with their keys. After `None` the table must
    /// be copied again.
    pub(super) async fn give_keys(
        &mut self,
        logged: &Shape,
        place: &Arc<str>,
        changes: Vec<Change>,
    ) -> Option<Vec<Change>> {
        let table = &logged.table;
        let is_whole =
            self.accepted.get(table).is_some_and(|it| it.shape.columns == logged.columns);
        if !is_whole || self.plans.stale.contains(table) || self.plans.recopy.contains(table) {
            self.keyless.forget(table);
        }
        self.keyless.take(&self.db, &self.scanner, (table, place), changes).await
    }

    /// The table's shape, if inserts of this logged one go on as they are and call for nothing else.
    /// An insert matters to a cascade only if that passes through its table.
    fn shape_of_bare(&self, logged: &Shape) -> Option<Arc<Shape>> {
        let known = self.accepted.get(&logged.table)?;
        let is_bare = !known.keyless
            && !self.plans.recopy.contains(&logged.table)
            && logged.columns == known.shape.columns
            && !self.db.cascades.passes_through(&logged.table);
        is_bare.then(|| known.shape.clone())
    }

    /// Says whether they call for re-reads.
    async fn take_rows(
        &mut self,
        logged: &Arc<Shape>,
        changes: LoggedRows,
        origin: &mut Origin,
        draft: &mut Draft,
    ) -> bool {
        let mut changes = match changes {
            LoggedRows::Inserted(rows)
                if let Some((shape, first)) =
                    self.shape_of_bare(logged).zip(self.scanner.peek_row()) =>
            {
                let first_record = origin.records + 1;
                origin.records += rows.len() as u64;
                drop(self.scanner.take_rows(rows.len()));
                draft.add_inserts(&shape, &origin.place, Inserts::new(rows, first, first_record));
                return false;
            }
            changes => changes.into_vec(),
        };
        let versions = self.scanner.take_rows(changes.len());
        changes.drain(..changes.len() - versions.len());
        let first_record = origin.records + 1;
        origin.records += changes.len() as u64;

        // A parent need not be migrated itself.
        let is_in_path = self.db.cascades.passes_through(&logged.table);
        let mut open_depth = is_in_path
            .then(|| self.rereads.open_cascade_depth(&self.db.cascades, &logged.table))
            .flatten();
        let mut requests = self.db.cascades.requests(logged, &changes, open_depth);
        // In a table that refers to itself, one of these changes may open a cascade for the next.
        if is_in_path && open_depth.is_none() && changes.len() > 1 {
            let back =
                requests.iter().filter(|it| self.db.cascades.leads(&it.table, &logged.table));
            open_depth = back.filter_map(RereadRequest::cascade_depth).min();
            if open_depth.is_some() {
                requests = self.db.cascades.requests(logged, &changes, open_depth);
            }
        }
        self.plans.stale.extend(self.db.cascades.untraced(logged, &changes));
        let versioned = |changes: Vec<Logged>| {
            let changes = changes.into_iter().zip(versions).zip(first_record..);
            changes.map(|((Logged { op, row, before }, version), record)| Change {
                before,
                ..Change::new(op, version, row, record)
            })
        };
        match self.accepted.get(&logged.table).cloned() {
            // A table that has yet to be adopted will be copied then.
            None => {}
            Some(known) if known.keyless => {
                let changes = versioned(changes).collect();
                match self.give_keys(logged, &origin.place, changes).await {
                    Some(keyed) => draft.add(&known.shape, &origin.place, keyed),
                    None => _ = self.plans.stale.insert(logged.table.clone()),
                }
            }
            // The coming copy shows these changes, and the target may no longer fit them.
            Some(_) if self.plans.recopy.contains(&logged.table) => {}
            Some(known)
                if logged.columns == known.shape.columns
                    && !(open_depth.is_some() && self.db.cascades.looks_past_key(&known.shape)) =>
            {
                draft.add(&known.shape, &origin.place, versioned(changes));
            }
            // The table has other columns by now, or these rows would hide what a cascade has yet to
            // find. So they are read as they are now.
            Some(known) => {
                self.suspects_catalog |= logged.columns != known.shape.columns
                    && self.barrier.unknown_shapes.insert(logged.clone());
                if let Some(key) = logged.positions(&known.shape.primary_key) {
                    let rows = changes.iter().flat_map(|it| it.before.iter().chain([&it.row]));
                    let about = About::Keys(rows.map(|row| row.view().pick(&key)).collect());
                    let mut request = RereadRequest::new(logged.table.clone(), about);
                    if is_in_path {
                        request.then =
                            self.db.cascades.children_of(logged, &changes, open_depth.unwrap_or(0));
                    }
                    requests.push(request);
                }
            }
        }
        if requests.is_empty() {
            return false;
        }
        // Stuck rows below may be read again at once. Only a logged change allows that: in a cycle of
        // foreign keys, each re-read would allow the next without end.
        self.db.cascades.below(&logged.table).for_each(|table| _ = self.reread_at.remove(&table));
        let scanned = &self.scanner.mark.position;
        let is_late = self.goals.iter().all(|goal| self.db.driver.reaches(scanned, goal));
        requests
            .into_iter()
            .for_each(|request| self.request_reread(RereadRequest { is_late, ..request }));
        true
    }
}
