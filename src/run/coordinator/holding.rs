//! Tells the processes of a cluster whose waiting changes each holds, and moves those when the
//! target's schema ties more tables together. [`repair`](crate::sink::guarded::repair) says why
//! that is right.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::Coordinator;
use super::letters::Treatment;
use crate::dead_letter::Filter;
use crate::model::Fault;
use crate::sink::guarded::repair::{Holders, Repaired, Signal, Tie, ties};

/// What the holders of waiting changes have told.
#[derive(Default)]
pub struct Holding {
    /// Every tie that a process has seen in this run. None is forgotten, so dealing anew ends even
    /// if the processes know different schemas.
    ties: BTreeSet<Tie>,
    /// Some of them are newer than the last deal.
    is_outdated: bool,
    /// When the first holder wants an epoch. `None` if no change waits in memory.
    next_pass: Option<Instant>,
    /// When the last one has rested from its pass.
    rested_at: Option<Instant>,
}

impl Holding {
    /// Takes the answers to one epoch's signal. Each holder gives one.
    pub fn note(&mut self, answers: &[Repaired]) {
        let now = Instant::now();
        self.next_pass = answers.iter().filter_map(|it| it.next_pass).min().map(|wait| now + wait);
        // A sole holder keeps its own time.
        let rests = answers.iter().filter(|_| answers.len() > 1).map(|it| now + it.rest);
        self.rested_at = rests.max();
        for tie in answers.iter().flat_map(|it| &it.parted) {
            self.is_outdated |= self.ties.insert(tie.clone());
        }
    }

    pub fn has_changes(&self) -> bool {
        self.next_pass.is_some()
    }

    pub fn is_resting(&self) -> bool {
        self.rested_at.is_some_and(|at| Instant::now() < at)
    }

    pub fn wants_epoch(&self) -> bool {
        self.next_pass.is_some_and(|due| due <= Instant::now()) && !self.is_resting()
    }
}

impl Coordinator {
    /// In a cluster, gives each table its holder. Changes that waited go to theirs through their
    /// letter files.
    pub(super) async fn deal_tables(&mut self) -> Result<(), Fault> {
        let Some(catalog) = self.parts.sink.catalog().filter(|_| self.processes > 1) else {
            return Ok(());
        };
        // No change may be on its way to a holder while they change.
        self.drain().await?;
        let (tables, holding) = (catalog.current(), &mut self.holding);
        holding.ties.extend(ties(&tables).map(|(child, parent)| (child.into(), parent.into())));
        holding.is_outdated = false;
        let names = tables.schema.tables().iter().map(|table| table.name.as_str());
        let holders =
            Holders::deal(names, &holding.ties, self.processes, self.workers / self.processes);
        let earlier = self.spilled.len();
        self.send_signal(Signal { holders: Some(Arc::new(holders)), ..Signal::default() }).await;
        self.drain().await?;
        let files = self.spilled.drain(earlier..).map(|filed| filed.file).collect();
        self.reopen(files, &Filter::default(), Treatment::Replay, Signal::default()).await?;
        self.drain().await
    }

    /// Deals the tables anew for as long as a holder knows a tie that the last deal parted. Says
    /// whether it did.
    pub(super) async fn join_tied_tables(&mut self) -> Result<bool, Fault> {
        let was_outdated = self.holding.is_outdated;
        while self.holding.is_outdated {
            tracing::info!("the target has a new tie between tables, so waiting changes are moved");
            self.deal_tables().await?;
            self.send_signal(Signal { thorough: true, ..Signal::default() }).await;
            self.drain().await?;
            self.resting.saw_moves();
        }
        Ok(was_outdated)
    }
}
