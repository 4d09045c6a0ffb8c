//! The handle of a shard in this process, which is the shard itself.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Command, Shard};
use crate::model::{Fault, Shape};
use crate::source::live::Saved;
use crate::source::live::handle::{Fact, Handle, Notice, Turn};
use crate::source::{Draft, LogReach, Progress, Reading, ShardName, Slice};

#[async_trait]
impl Handle for Shard {
    fn name(&self) -> &ShardName {
        &self.db.settings.shard
    }

    async fn next(&mut self, turn: Turn) -> (Slice, Result<(), Fault>) {
        let mut draft = Draft::new(self.finished + self.flights.len() as u64 + 1, turn.weight);
        draft.limit = turn.weight.div_ceil(turn.sharers);
        let result = self.fill(&mut draft, turn.may_cross).await;
        (draft.slice, result)
    }

    async fn arrival(&mut self) {
        self.scanner.arrival().await;
    }

    fn finished(&mut self, notes: Vec<Vec<u8>>) -> Result<(), Fault> {
        Self::finished(self, notes)
    }

    fn tell(&mut self, notice: Notice) {
        match notice {
            Notice::Returned(lapse) => self.returned(lapse),
            Notice::Stuck(shape, rows) => {
                rows.iter().for_each(|row| self.reread_stuck(&shape, row))
            }
            Notice::Hold => self.hold(),
            Notice::ReadWhole { lineage, resolves, is_near } => {
                self.read_whole(lineage, resolves, is_near);
            }
            Notice::ReadGuarded => self.read_guarded(),
        }
    }

    fn is(&self, fact: Fact) -> bool {
        match fact {
            Fact::Settled => self.is_settled(),
            Fact::CaughtUp => self.is_caught_up(),
            Fact::Resting => self.is_resting(),
            Fact::Crossing => self.flights.is_empty() && self.is_at_barrier(),
            Fact::AtBoundary => self.is_at_boundary(),
            Fact::AwaitingSave => self.save.wanted,
            Fact::Untidy => self.is_untidy(),
            Fact::CoveringTarget => self.covers_target(),
        }
    }

    fn reading(&self) -> Reading {
        Self::reading(self)
    }

    fn progress(&self) -> Progress {
        Self::progress(self)
    }

    fn log_reach(&self) -> Option<LogReach> {
        Some(Self::log_reach(self))
    }

    fn tables(&self) -> Vec<Arc<Shape>> {
        self.accepted.shapes().cloned().collect()
    }

    fn changes_unlogged(&self, table: &str) -> bool {
        self.db.cascades.reaches(table)
    }

    fn deploys(&self) -> u64 {
        self.barrier.deploys
    }

    fn schemas_in_use(&self) -> Vec<String> {
        Self::schemas_in_use(self).cloned().collect()
    }

    async fn command(&mut self, command: &Command) -> Result<(), Fault> {
        Self::command(self, command).await
    }

    async fn look_at_schema(&mut self) -> Result<(), Fault> {
        self.look_at_catalog().await.map(drop)
    }

    async fn position(&mut self) -> Result<Saved, Fault> {
        Self::position(self).await
    }

    async fn saved(&mut self) -> Result<bool, Fault> {
        Ok(Self::saved(self))
    }

    async fn tidy(&mut self) -> Result<(), Fault> {
        Self::tidy(self).await
    }

    async fn close(&mut self) -> Result<Vec<String>, Fault> {
        // The next run confirms it too.
        if let Err(fault) = Self::close(self).await {
            tracing::warn!("cannot confirm the position to the source: {fault}");
        }
        Ok(self.failures().collect())
    }
}
