//! Reads the log as whole transactions, for the ordered sink.
//!
//! This reading changes nothing of the shard but its place in the log. So at anything that it or the
//! sink cannot take, it halts, goes back to the end of the last transaction that stands, and leaves
//! the rest to the usual reading.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::log::LINGER;
use super::{FLIGHTS, Shard};
use crate::db::driver::{Event, Logged};
use crate::model::{Change, Fault, Shape, Timestamp};
use crate::source::live::references::{References, definition};
use crate::source::{Cascade, Draft, Lapse, LapseKind, Run, Work};

/// While so many slices are unfinished, a slow log is left to gather into the next.
const FEW_FLIGHTS: usize = 2;

#[derive(Default)]
pub struct Whole {
    resolves: bool,
    /// Some rows of the target are ahead of the log; see `order`.
    pub is_closing_in: bool,
    references: References,
    /// Those of partial rows, so that equal ones share a batch.
    shapes: HashSet<Arc<Shape>>,
    open: Transaction,
    pub halt: Option<Lapse>,
    /// The sink has returned a slice, and will return all that follow it.
    was_returned: bool,
}

/// What has arrived of the transaction under way.
#[derive(Default)]
struct Transaction {
    time: Timestamp,
    changes: Vec<(Arc<Shape>, Vec<Change>)>,
    cascades: Vec<Cascade>,
    partial: Vec<String>,
    weight: usize,
    is_unchecked: bool,
    is_widened: bool,
}

impl Whole {
    pub fn new(references: References, resolves: bool, is_closing_in: bool) -> Self {
        Self { references, resolves, is_closing_in, ..Self::default() }
    }
}

impl Shard {
    /// The sink has not taken the oldest unfinished slice, or only its first transactions.
    pub fn returned(&mut self, lapse: Lapse) {
        self.finished += u64::from(self.flights.pop_front().is_some());
        let Some(whole) = self.order.whole.as_mut().filter(|it| !it.was_returned) else { return };
        (whole.halt, whole.was_returned) = (Some(lapse), true);
        let reached = self.scanner.mark.position.clone();
        self.unsaved_until.take_if(|it| self.db.driver.reaches(&reached, it));
        self.unsaved_until.get_or_insert(reached);
        self.scanner.go_back(self.reach.mark.clone(), self.reach.as_of);
    }

    /// Adds whole transactions to the draft, also when it ends with an error.
    pub(super) async fn gather_whole(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        let Some(mut whole) = self.order.whole.take() else { return Ok(()) };
        let mut run = Run { shard: self.db.settings.shard.clone(), ..Run::default() };
        let result = self.scan_whole(&mut whole, &mut run, draft).await;
        if whole.halt.is_some() {
            self.scanner.rewind();
            self.scanner.close();
        }
        if !run.ends.is_empty() {
            if !run.cascades.is_empty() {
                run.references = whole.references.all.clone();
            }
            let work = std::mem::take(&mut draft.slice.work).into_iter().map(|work| match work {
                Work::Changes(batch) => Work::Whole(batch),
                other => other,
            });
            draft.slice.work = work.chain([Work::Run(run)]).collect();
        }
        self.order.whole = Some(whole);
        result
    }

    async fn scan_whole(
        &mut self,
        whole: &mut Whole,
        run: &mut Run,
        draft: &mut Draft,
    ) -> Result<(), Fault> {
        whole.halt = whole.halt.take().or_else(|| self.pending());
        let most = if self.scanner.has_backlog() { FLIGHTS[1] } else { FEW_FLIGHTS };
        if whole.halt.is_some() || self.flights.len() >= most {
            return Ok(());
        } else if self.is_at_barrier() {
            // With nothing pending, it only introduces the tables.
            return self.cross().await;
        }
        let mark = &self.scanner.mark;
        let place: Arc<str> =
            self.db.name(format_args!("log {} after {}", mark.lineage, mark.position)).into();
        let (mut deadline, mut records) = (None, 0);
        for events in 1_u32.. {
            let is_full = draft.slice.weight > draft.limit || (events % 64 == 0 && draft.is_late());
            if is_full || (self.scanner.is_between_transactions() && !self.reads_on()) {
                break;
            }
            let Some(event) = self.scanner.next(&self.db, deadline).await? else { break };
            match event {
                Event::Commit { position } => {
                    whole.halt = self.key_transaction(whole, &place).await.err();
                    if whole.halt.is_some() {
                        break;
                    }
                    let Transaction { time, changes, cascades, partial, .. } =
                        std::mem::take(&mut whole.open);
                    self.scanner.commit(position);
                    if changes.is_empty() && cascades.is_empty() {
                        continue;
                    }
                    deadline.get_or_insert_with(|| Instant::now() + LINGER);
                    for (shape, changes) in changes {
                        let numbered = changes.into_iter().map(|change| {
                            records += 1;
                            Change { record: records, ..change }
                        });
                        draft.add(&shape, &place, numbered);
                    }
                    for table in partial {
                        if run.partial.iter().all(|known| known.shape.table != table) {
                            run.partial
                                .extend(self.db.catalog.table(&table).map(|it| definition(it)));
                        }
                    }
                    draft.slice.weight += cascades.len() * Change::OVERHEAD;
                    run.cascades.extend(cascades);
                    run.ends.push(self.point(time));
                }
                event => whole.halt = self.take(whole, event).err(),
            }
            if whole.halt.is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Gives the keys of their rows to the changes of keyless tables in the transaction that ends.
    async fn key_transaction(&mut self, whole: &mut Whole, place: &Arc<str>) -> Result<(), Lapse> {
        // The sink carries these out, and tells no index which rows they reach.
        for cascade in &whole.open.cascades {
            let child = &whole.references.all[cascade.reference].child.shape.table;
            self.keyless.retain(|table| !self.db.cascades.leads(child, table));
        }
        for (shape, changes) in &mut whole.open.changes {
            if self.accepted.get(&shape.table).is_some_and(|known| known.keyless) {
                let keyed = self.give_keys(shape, place, std::mem::take(changes)).await;
                *changes = keyed.ok_or_else(|| copied_again(&shape.table))?;
            }
        }
        Ok(())
    }

    /// Takes any event but a commit, or says why it cannot.
    fn take(&mut self, whole: &mut Whole, event: Event) -> Result<(), Lapse> {
        let unlogged = |what: &str| Err(LapseKind::Unlogged.because(what));
        match event {
            Event::Opened { server, is_restarted } => {
                let known = self.scanner.mark.server.get_or_insert_with(|| server.clone());
                if *known != server || (is_restarted && self.unsaved_until.is_some()) {
                    return Err(LapseKind::Copy.because("the source has restarted or failed over"));
                }
                self.scanner.rewind();
            }
            Event::Begin { position, number, tag, time } => {
                self.keyless.go_back(&self.db, &self.scanner.mark);
                self.scanner.begin(position, number, tag, time);
                whole.open = Transaction { time, ..Transaction::default() };
            }
            Event::Rows { shape, changes } => self.hold_rows(whole, shape, changes.into_vec())?,
            Event::Skipped { rows } => drop(self.scanner.take_rows(rows as usize)),
            Event::Unchecked => whole.open.is_unchecked = true,
            Event::Widened => whole.open.is_widened = true,
            Event::Reversed => {}
            Event::Heartbeat { position } => self.scanner.heartbeat(position),
            Event::Commit { .. } => {}
            Event::Inexact => return unlogged("the log lacks values that a transaction wrote"),
            Event::Unlogged { tables } => {
                return unlogged(&format!("the log lacks changes of `{}`", tables.join("`, `")));
            }
            Event::Truncate { table } => return unlogged(&format!("`{table}` was truncated")),
            Event::Altered { .. } | Event::CatalogChanged => {
                return Err(LapseKind::SchemaChange.because("the source's schema has changed"));
            }
        }
        if whole.open.is_unchecked && !whole.open.cascades.is_empty() {
            unlogged("a parent was changed with foreign key checks off")
        } else if whole.open.weight > self.db.context.budget / 2 {
            Err(LapseKind::TooLarge.because("a transaction takes over half of `run.memory_mib`"))
        } else {
            Ok(())
        }
    }

    fn hold_rows(
        &mut self,
        whole: &mut Whole,
        logged: Arc<Shape>,
        rows: Vec<Logged>,
    ) -> Result<(), Lapse> {
        let table = &logged.table;
        let unlogged = |what: &str| LapseKind::Unlogged.because(format!("`{table}` {what}"));
        // A parent need not be migrated itself.
        let known = self.accepted.get(table);
        let is_partial = std::mem::take(&mut whole.open.is_widened)
            || known.is_some_and(|it| !it.keyless && logged.columns != it.shape.columns);
        let key = logged.positions(&logged.primary_key).unwrap_or_default();
        let moves = |it: &Logged| {
            it.before.as_ref().is_some_and(|old| old.view().pick(&key) != it.row.view().pick(&key))
        };
        if whole.is_closing_in && is_partial && rows.iter().any(moves) {
            return Err(unlogged("keeps changing keys in rows that are logged in part"));
        }
        let shape = match known {
            Some(known) if known.keyless => {
                match self.db.context.target.destination(&known.shape) {
                    Some(_) if is_partial || logged.columns != known.shape.columns => {
                        return Err(copied_again(table));
                    }
                    Some(_) => Some(known.shape.clone()),
                    None => None,
                }
            }
            Some(known) if is_partial => {
                let is_part = known.shape.positions(&logged.columns).is_some()
                    && logged.positions(&known.shape.primary_key).is_some();
                if !is_part || !whole.resolves {
                    return Err(unlogged("has a change that lacks columns"));
                }
                let (columns, types) = (logged.columns.clone(), logged.types.clone());
                let shape = Arc::new(Shape { columns, types, ..Shape::clone(&known.shape) });
                whole.shapes.insert(shape.clone());
                whole.open.partial.push(table.clone());
                whole.shapes.get(&shape).cloned()
            }
            known => known.map(|known| known.shape.clone()),
        };
        let (is_parent, mut changes) = (!self.db.cascades.from(table).is_empty(), Vec::new());
        for change in rows {
            let Some(version) = self.scanner.take_row() else { continue };
            if is_parent {
                let place = version.place().unwrap_or_default();
                let cascades = whole.references.cascades(&logged, is_partial, &change, place);
                let cascades = cascades.filter(|it| whole.resolves || it.is_empty());
                let cascades =
                    cascades.ok_or_else(|| unlogged("has a cascade that is read again"))?;
                if whole.is_closing_in && !cascades.iter().all(|it| whole.references.is_shallow(it))
                {
                    return Err(unlogged(
                        "keeps setting off cascades that need a pause to be traced",
                    ));
                }
                whole.open.weight += cascades.len() * Change::OVERHEAD;
                whole.open.cascades.extend(cascades);
            }
            let Logged { op, row, before } = change;
            changes.push(Change { before, ..Change::new(op, version, row, 0) });
        }
        if let Some(shape) = shape {
            whole.open.weight += changes.iter().map(Change::weight).sum::<usize>();
            whole.open.changes.push((shape, changes));
        }
        Ok(())
    }
}

fn copied_again(table: &str) -> Lapse {
    LapseKind::Unlogged.because(format!("`{table}` has no key, and is copied again after a change"))
}
