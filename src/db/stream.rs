//! A change stream of Spanner, as the records of its partitions.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

use super::driver::Logged;
use super::target::TargetError;
use crate::model::{Shape, Timestamp};

const NANOS_A_SECOND: u64 = 1_000_000_000;

/// A time by Spanner's clock, in nanoseconds since 1970.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct CommitTime(pub u64);

/// What a stream records, and for how long.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Definition {
    /// Those whose every change it has, with whole new rows.
    pub tables: BTreeSet<String>,
    /// It also has the old rows.
    pub has_old_values: bool,
    pub retention_seconds: u32,
}

/// What the query of a partition gives, in the order of commits.
#[derive(Clone, Debug)]
pub enum Record {
    Data(DataRecord),
    /// The partition has given all up to this time, and all at it.
    Heartbeat(CommitTime),
    /// These partitions take over from `start` on. Only this ends a partition.
    Children {
        start: CommitTime,
        tokens: Vec<String>,
    },
}

/// Some changes of one transaction.
#[derive(Clone, Debug)]
pub struct DataRecord {
    pub at: CommitTime,
    pub transaction: String,
    /// Its place among the transaction's records, in all partitions.
    pub sequence: u64,
    /// How many of those there are.
    pub records: u64,
    /// Under Spanner's names. A delete has the old values that the stream keeps, and an update has
    /// its whole old row if the stream keeps those.
    pub changes: Vec<(Arc<Shape>, Logged)>,
}

/// One named stream, which need not exist. No call is retried inside it.
#[async_trait]
pub trait ChangeStream: Send + Sync {
    fn name(&self) -> &str;

    /// `None` if there is no such stream.
    async fn describe(&self) -> Result<Option<Definition>, TargetError>;

    async fn create(&self, definition: &Definition) -> Result<(), TargetError>;

    async fn remove(&self) -> Result<(), TargetError>;

    /// A time that no commit so far is after, and that every later commit is.
    async fn now(&self) -> Result<CommitTime, TargetError>;

    /// One query of a partition, from this time on and including it. Without a token it names the
    /// partitions at that time. It may end at any point, with or without an error.
    fn read(
        &self,
        token: Option<String>,
        from: CommitTime,
    ) -> BoxStream<'static, Result<Record, TargetError>>;
}

impl CommitTime {
    pub fn of(instant: Timestamp) -> Self {
        let seconds = u64::try_from(instant.seconds()).unwrap_or(0);
        Self(seconds.saturating_mul(NANOS_A_SECOND).saturating_add(instant.nanos().into()))
    }

    pub fn timestamp(self) -> Timestamp {
        Timestamp::new((self.0 / NANOS_A_SECOND) as i64, (self.0 % NANOS_A_SECOND) as u32)
    }

    /// The last time before it.
    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// 0 if `earlier` is later.
    pub fn seconds_since(self, earlier: Self) -> f64 {
        self.0.saturating_sub(earlier.0) as f64 / NANOS_A_SECOND as f64
    }
}

impl fmt::Display for CommitTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.timestamp().fmt(f)
    }
}
