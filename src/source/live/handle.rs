//! A shard as its source drives it, whether that is in this process or in another.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Command, Saved};
use crate::model::{Fault, Row, Shape};
use crate::source::{Lapse, LogReach, Progress, Reading, ShardName, Slice};

#[async_trait]
pub trait Handle: Send + Sync + 'static {
    fn name(&self) -> &ShardName;

    /// What there is to do. The work is given out even if an error came after it.
    async fn next(&mut self, turn: Turn) -> (Slice, Result<(), Fault>);

    /// Returns once the log has an event to take. It is cancel-safe.
    async fn arrival(&mut self);

    /// The oldest unfinished slice has finished.
    fn finished(&mut self, notes: Vec<Vec<u8>>) -> Result<(), Fault>;

    fn tell(&mut self, notice: Notice);

    /// Makes every answer reflect all that the shard has been told. Only [`Fact::AtBoundary`],
    /// [`Fact::AwaitingSave`] and its tables are sure to do so without.
    async fn sync(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn is(&self, fact: Fact) -> bool;

    fn reading(&self) -> Reading;

    fn progress(&self) -> Progress;

    /// For a sink that follows one log.
    fn log_reach(&self) -> Option<LogReach>;

    fn tables(&self) -> Vec<Arc<Shape>>;

    fn changes_unlogged(&self, table: &str) -> bool;

    /// How often it may have changed the target's schema in this run.
    fn deploys(&self) -> u64;

    /// The stored schemas that are still needed.
    fn schemas_in_use(&self) -> Vec<String>;

    async fn command(&mut self, command: &Command) -> Result<(), Fault>;

    async fn look_at_schema(&mut self) -> Result<(), Fault>;

    async fn position(&mut self) -> Result<Saved, Fault>;

    /// Says whether the durable position names another accepted schema than before.
    async fn saved(&mut self) -> Result<bool, Fault>;

    /// Removes the objects that the durable position has made needless.
    async fn tidy(&mut self) -> Result<(), Fault>;

    /// Closes the log, and says what could not be copied.
    async fn close(&mut self) -> Result<Vec<String>, Fault>;
}

/// A shard's turn to fill a slice.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Turn {
    /// Of the whole slice.
    pub weight: usize,
    /// How many shards are expected to share that.
    pub sharers: usize,
    /// Otherwise the shard stops before a barrier.
    pub may_cross: bool,
}

/// What a shard is told, and does not answer.
#[derive(Serialize, Deserialize)]
pub enum Notice {
    /// See [`Feedback::Returned`](crate::source::Feedback).
    Returned(Lapse),
    /// See [`Feedback::Reread`](crate::source::Feedback).
    Stuck(Arc<Shape>, Vec<Row>),
    /// For these three, see [`Transactions`](crate::source::Transactions).
    Hold,
    ReadWhole {
        lineage: u32,
        resolves: bool,
        is_near: bool,
    },
    ReadGuarded,
}

/// What may be true of a shard.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    Settled,
    CaughtUp,
    /// It waits for nothing but its log.
    Resting,
    /// Its next step is to cross a barrier.
    Crossing,
    AtBoundary,
    AwaitingSave,
    /// It has objects to remove.
    Untidy,
    /// Its position covers all that this run and earlier ones have written.
    CoveringTarget,
}

impl Fact {
    pub const ALL: [Self; 8] = [
        Self::Settled,
        Self::CaughtUp,
        Self::Resting,
        Self::Crossing,
        Self::AtBoundary,
        Self::AwaitingSave,
        Self::Untidy,
        Self::CoveringTarget,
    ];
}
