//! What is done only when every earlier slice has finished: starting, following a schema change,
//! emptying a table and raising the lineage.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Shard;
use crate::db::driver::{Catalog, KeyRange, LiveError, LogPosition};
use crate::model::{Fault, Shape, Timestamp, Version, Wait, WaitKind};
use crate::source::live::accepted::{AcceptedSchema, Difference};
use crate::source::live::cascades::Cascades;
use crate::source::live::position::{About, Alteration, RereadRequest, TableCopy};
use crate::source::{Occasion, SchemaChange, StaleRows};

/// A lineage is at least the seconds since 2025, so that a job whose state was lost still outranks
/// the shadow rows of its earlier life.
const LINEAGE_EPOCH: i64 = 1_735_689_600;
const PAUSE_POLL: Duration = Duration::from_secs(1);
/// The least time between two copies of keyless tables, while following.
const KEYLESS_REST: Duration = Duration::from_secs(5);
/// The most such copies in a batch run.
const KEYLESS_ROUNDS: u32 = 2;

#[derive(Default)]
pub struct Barrier {
    /// The server that the log now comes from.
    pub failover: Option<String>,
    /// Logged shapes that the accepted schema does not have.
    pub unknown_shapes: HashSet<Arc<Shape>>,
    /// The target's schema may have changed since the last slice.
    pub reload_schema: bool,
    /// How often that has been so.
    pub deploys: u64,
    pub truncate: Option<(String, Version)>,
    introduced: bool,
    /// A new start that is not in the position yet.
    started: Option<LogPosition>,
    /// What the job is paused for, and when that was last tried.
    pub pause: Option<(Wait, Instant)>,
    keyless_rounds: u32,
    keyless_copied: Option<Instant>,
}

impl Barrier {
    pub fn note_deploy(&mut self) {
        (self.reload_schema, self.deploys) = (true, self.deploys + 1);
    }
}

impl Shard {
    pub(super) fn is_at_barrier(&self) -> bool {
        let Barrier { failover, truncate, introduced, .. } = &self.barrier;
        if failover.is_some() || truncate.is_some() || !introduced {
            return true;
        }
        self.scanner.is_between_transactions()
            && (self.must_adopt() || (self.adopt_by.is_none() && self.must_recopy()))
    }

    fn must_start(&self) -> bool {
        self.plans.restart || self.accepted_name.is_none()
    }

    fn must_adopt(&self) -> bool {
        let is_overdue = |goal| {
            self.rereads.is_full() || self.db.driver.reaches(&self.scanner.mark.position, goal)
        };
        self.must_start()
            || self.plans.alteration.is_some()
            || self.adopt_by.as_ref().is_some_and(is_overdue)
    }

    fn must_recopy(&self) -> bool {
        self.recopy_is_due() || self.stale_and_due().next().is_some()
    }

    fn recopy_is_due(&self) -> bool {
        let is_passed = |goal| self.db.driver.reaches(&self.scanner.mark.position, goal);
        !self.plans.recopy.is_empty() && self.plans.recopy_at.as_ref().is_none_or(is_passed)
    }

    /// Plans to copy tables again once the log has reached `head`.
    pub(super) fn plan_recopy(
        &mut self,
        tables: impl IntoIterator<Item = String>,
        head: LogPosition,
    ) {
        self.plans.recopy.extend(tables);
        self.plans.recopy_at = Some(head.clone());
        self.goals.push(head);
    }

    /// A keyless table that changes all the time would otherwise never finish a copy.
    fn stale_and_due(&self) -> impl Iterator<Item = &String> {
        let is_due = !self.plans.stale.is_empty()
            && match self.db.context.follow {
                true => self.barrier.keyless_copied.is_none_or(|at| at.elapsed() > KEYLESS_REST),
                // A batch run has few rounds, so it starts one only when all copies and re-reads are
                // done: until then, more tables may turn stale.
                false => {
                    self.barrier.keyless_rounds < KEYLESS_ROUNDS
                        && self.has_passed_goals()
                        && !self.copier.is_busy()
                        && !self.rereads.is_busy(&self.db, &self.scanner.mark.position)
                }
            };
        let is_free = |table: &&String| {
            !self.copier.is_copying(table)
                && self.rereads.all().all(|request| request.table != **table)
        };
        self.plans.stale.iter().filter(move |_| is_due).filter(is_free)
    }

    /// Each step can be taken again after an error, and none shows in the position before all have.
    pub(super) async fn cross(&mut self) -> Result<(), Fault> {
        if !self.barrier.introduced && !self.must_start() {
            for shape in self.accepted.shapes().cloned() {
                let (version, occasion) = (self.scanner.begun().1, Occasion::LaterRun);
                let change = SchemaChange { shape, before: None, version, occasion };
                self.db.context.target.announce(&change).await?;
            }
        }
        self.barrier.introduced = true;
        if let Some((table, floor)) = self.barrier.truncate.clone() {
            self.truncate(table, floor).await?;
            self.scanner.take_row();
            self.barrier.truncate = None;
            return Ok(());
        }
        let mut renumbers = false;
        if let Some(server) = self.barrier.failover.take() {
            tracing::info!("{}", self.db.name(format_args!("the log now comes from {server}")));
            self.scanner.mark.server = Some(server);
            self.scanner.rewind();
            renumbers = true;
        } else if self.must_adopt() {
            let has_just_tried =
                self.barrier.pause.as_ref().is_some_and(|(_, at)| at.elapsed() < PAUSE_POLL);
            if has_just_tried || self.deploys.is_altering() {
                return Ok(());
            }
            return match self.adopt().await {
                Err(fault)
                    if matches!(
                        fault.downcast_ref(),
                        Some(LiveError::Paused { .. } | LiveError::Renamed { .. })
                    ) =>
                {
                    self.pause(fault)
                }
                result => result,
            };
        }
        if renumbers || self.must_recopy() {
            self.renumber(true);
        }
        Ok(())
    }

    fn pause(&mut self, fault: Fault) -> Result<(), Fault> {
        if !self.db.context.follow {
            return Err(fault);
        }
        let wait = WaitKind::SchemaChange.because(self.db.name(&fault));
        if self.barrier.pause.as_ref().is_none_or(|(known, _)| known.cause != wait.cause) {
            tracing::warn!("{}", wait.cause);
        }
        self.barrier.pause = Some((Wait { remedy: fault.remedy, ..wait }, Instant::now()));
        Ok(())
    }

    async fn truncate(&mut self, table: String, floor: Version) -> Result<(), Fault> {
        let Some(known) = self.accepted.get(&table) else { return Ok(()) };
        if known.keyless {
            self.plans.stale.insert(table);
            return Ok(());
        }
        self.db.context.target.raise_floor(&known.shape, &floor).await?;
        // Every row that it has from here on is in the log.
        self.copier.cancel(&table);
        self.request_reread(RereadRequest::new(table, About::Below(StaleRows::below(floor))));
        Ok(())
    }

    /// Takes up the catalog as it is now, once the target fits it.
    async fn adopt(&mut self) -> Result<(), Fault> {
        let is_first = self.accepted_name.is_none();
        if self.must_start() && self.barrier.started.is_none() {
            self.scanner.close();
            self.barrier.started = Some(self.db.driver.start(&self.db.catalog).await?);
        }
        let catalog = Arc::new(self.db.driver.catalog().await?);
        // Logged rows outrank the copy, so none may be from before a rewrite of its table.
        if self.barrier.started.is_some() && self.is_rewritten_in(&catalog) {
            self.barrier.started = None;
            self.use_catalog(catalog);
            return Ok(());
        }
        let mut head = self.db.driver.head().await?;
        let version =
            if is_first { Version::copied(self.next_lineage()) } else { self.scanner.begun().1 };
        let (emptied, standing) = self.fit_target(&catalog).await?;
        let mut recopy = self.tell_differences(&catalog, is_first, version).await?;
        recopy.extend(emptied);
        let target = &*self.db.context.target;
        recopy.extend(self.accepted.written_otherwise(target));
        let accepted = AcceptedSchema::of(&catalog, target).with_standing(&standing);
        if is_first || accepted != self.accepted {
            let context = &self.db.context;
            let name = format!("tables/{}-{:016x}.json", context.generation, fastrand::u64(..));
            accepted.save(&context.state, &name).await?;
            self.accepted_name = Some(name);
        }

        if let Some(position) = self.barrier.started.take() {
            recopy.clear();
            self.plans.recopy.extend(catalog.tables.iter().map(|table| table.name.clone()));
            (self.goals, self.further_goals, head) = (Vec::new(), Vec::new(), position.clone());
            (self.scanner.mark.position, self.scanner.mark.server) = (position, None);
            // A restored server numbers its transactions lower.
            self.scanner.mark.transaction = 0;
            self.rereads.retain(|_| false);
            self.unsaved_until = None;
        }
        // A table that the log lacks changes all the time, and its copy must be left to finish.
        let is_unlogged = |name: &String| {
            let is_as_before = self.accepted.get(name).map(|it| &it.shape)
                == accepted.get(name).map(|it| &it.shape);
            is_as_before && catalog.table(name).is_some_and(|table| !self.db.driver.logs(table))
        };
        self.plans.stale.extend(recopy.extract_if(.., is_unlogged));
        recopy.append(&mut self.plans.recopy);
        recopy.retain(|table| accepted.get(table).is_some());
        if standing.has_approved {
            self.await_approved(head.clone());
        }
        if !recopy.is_empty() {
            self.plan_recopy(recopy, head);
        }
        self.plans.stale.retain(|table| accepted.get(table).is_some());
        let keeps_key = |table: &str| {
            let key = |accepted: &AcceptedSchema| {
                accepted.get(table).map(|at| at.shape.primary_key.clone())
            };
            key(&accepted) == key(&self.accepted)
        };
        self.rereads.retain(|request| keeps_key(&request.table));
        self.keyless.retain(|table| {
            let both = self.accepted.get(table).zip(accepted.get(table));
            both.is_some_and(|(old, new)| new.keyless && old.shape.columns == new.shape.columns)
        });
        self.inspector.clear();
        self.accepted = accepted;
        self.use_catalog(catalog);
        let restarted = std::mem::take(&mut self.plans.restart);
        // Only a lone process that has just started is sure to know the target's schema.
        if !is_first || self.barrier.pause.is_some() || self.db.context.processes > 1 {
            self.barrier.note_deploy();
        }
        (self.plans.alteration, self.adopt_by, self.barrier.pause) = (None, None, None);
        if is_first || restarted {
            self.renumber(restarted);
        }
        Ok(())
    }

    /// Whether a table in the log has been made or rewritten since the catalog in use was read.
    fn is_rewritten_in(&self, catalog: &Catalog) -> bool {
        let before = AcceptedSchema::of(&self.db.catalog, &*self.db.context.target);
        let is_logged = |name| catalog.table(name).is_some_and(|it| self.db.driver.logs(it));
        let since = before.differences(catalog, &*self.db.driver);
        since.iter().any(|it| it.needs_copy && is_logged(&it.after.table))
    }

    /// Tells the target how the catalog differs from the accepted schema, and gives the tables
    /// to copy.
    async fn tell_differences(
        &self,
        catalog: &Arc<Catalog>,
        is_first: bool,
        version: Version,
    ) -> Result<BTreeSet<String>, Fault> {
        let Alteration { statement, dropped } = self.plans.alteration.clone().unwrap_or_default();
        let is_back = |(table, column): &(String, String)| {
            // A statement may spell a column in any case.
            let mut columns = catalog.table(table).into_iter().flat_map(|table| &table.columns);
            columns.any(|held| held.name.to_lowercase() == column.to_lowercase())
        };
        let mut recopy: BTreeSet<_> =
            dropped.into_iter().filter(is_back).map(|(table, _)| table).collect();
        let selection = self.db.settings.selection()?;
        let mut differences = self.accepted.differences(catalog, &*self.db.driver);
        differences.retain(|it| !it.after.columns.is_empty() || selection.has(&it.after.table));
        // A new table may refer to a new column of an old one.
        differences.sort_by_key(|it| (it.after.columns.is_empty(), it.before.is_none()));
        // No cascade through a key that is gone can be traced, to any depth.
        let cascades = Cascades::of(catalog);
        let cut = differences.iter().filter(|it| it.needs_copy && it.has_lost_a_key);
        for difference in cut.filter(|_| self.db.driver.hides_cascades()) {
            recopy.extend(cascades.below(&difference.after.table));
        }
        let occasion = match is_first {
            true => Occasion::FirstRun,
            false => Occasion::Ddl(Some(statement).filter(|text| !text.is_empty())),
        };
        for Difference { before, after: shape, is_redefined, needs_copy, .. } in differences {
            recopy.extend(needs_copy.then(|| shape.table.clone()));
            if is_redefined {
                let (version, occasion) = (version.clone(), occasion.clone());
                let change = SchemaChange { shape, before, version, occasion };
                self.db.context.target.announce(&change).await?;
            }
        }
        Ok(recopy)
    }

    fn next_lineage(&self) -> u32 {
        let clock = u32::try_from(Timestamp::now().seconds() - LINEAGE_EPOCH).unwrap_or(0);
        clock.max(self.scanner.mark.lineage + 1)
    }

    /// Raises the lineage and starts the planned copies. Nothing is given out until that is saved.
    fn renumber(&mut self, again: bool) {
        let lineage = self.next_lineage();
        self.keyless.go_back(&self.db, &self.scanner.mark);
        let stale: Vec<_> = self.stale_and_due().cloned().collect();
        if !stale.is_empty() {
            self.barrier.keyless_rounds += 1;
            self.barrier.keyless_copied = Some(Instant::now());
        }
        let mut tables = BTreeSet::from_iter(stale);
        if self.recopy_is_due() {
            tables.append(&mut self.plans.recopy);
            self.plans.recopy_at = None;
        }
        let is_purge = |request: &RereadRequest| {
            matches!(request.about, About::Below(_) | About::Surplus { .. })
        };
        self.rereads.retain(|request| !(is_purge(request) && tables.contains(&request.table)));
        self.inspector.clear();
        for table in tables {
            let Some(known) = self.accepted.get(&table) else { continue };
            if known.keyless {
                self.keyless.plan(&self.db, &table);
            }
            self.plans.stale.remove(&table);
            let cascaded = self.copier.state_of(&table).is_some_and(|earlier| earlier.cascaded);
            self.copier.start(TableCopy {
                lineage,
                again,
                backwards: self.db.settings.newest_first,
                rows: 0,
                unread: vec![KeyRange::default()],
                cascaded,
                until: None,
                table,
            });
        }
        self.scanner.mark.lineage = lineage;
        self.save.wanted = true;
    }
}
