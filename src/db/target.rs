//! Databases that take Spanner's mutations, behind one trait.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

pub use super::cost::{Cost, Tariff, cost};
use crate::model::{Classify, ErrorClass, Mutation, Row, RowView, Schema, Table, Timestamp, Type};

/// What one commit may hold, index entries included.
pub const MAX_MUTATIONS: usize = 80_000;
/// What one commit may hold, in bytes.
pub const MAX_COMMIT_BYTES: usize = 100 << 20;
/// What one key of a table or an index may hold, in bytes.
pub const MAX_KEY_BYTES: usize = 8 << 10;

/// Why a commit's contents were refused, by gRPC's code. Spanner's messages may change, so nothing
/// depends on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalCode {
    NotFound,
    AlreadyExists,
    FailedPrecondition,
    OutOfRange,
    InvalidArgument,
}

/// No call is retried inside a target: its caller decides by the variant.
#[derive(Clone, Debug, thiserror::Error)]
pub enum TargetError {
    /// The transaction lost a conflict, or was lost with its session. Begin another.
    #[error("the transaction was aborted: {message}")]
    Aborted { message: String, retry_after: Option<std::time::Duration> },
    /// Unreachable or overloaded. A commit may have happened all the same.
    #[error("the target is unavailable: {message}")]
    Unavailable { message: String, retry_after: Option<std::time::Duration> },
    /// It timed out or broke inside the server, which its size or its contents may have caused. A
    /// commit may have happened all the same.
    #[error("the target failed a call: {0}")]
    Broke(String),
    /// The request was refused, and nothing was written. The cause may be its contents, or a state
    /// in which the database takes no writes.
    #[error("{message}")]
    Refused { code: RefusalCode, message: String },
    #[error("the target no longer names this run as the job's writer")]
    Fenced,
    /// The settings or the DDL are wrong.
    #[error("{0}")]
    Settings(String),
    /// The rows break this statement of DDL. Those before it have taken effect.
    #[error("{message}")]
    Invalidated { sql: String, message: String },
    /// Refused credentials, a missing database, or anything else that waiting does not mend.
    #[error("{0}")]
    Failed(String),
}

impl TargetError {
    pub(super) fn aborted(message: &str) -> Self {
        Self::Aborted { message: message.to_owned(), retry_after: None }
    }

    pub(super) fn unavailable(message: String) -> Self {
        Self::Unavailable { message, retry_after: None }
    }

    /// For a call that no constraint applies to, so that only the database's state can fail a
    /// precondition.
    pub fn blaming_the_database(self) -> Self {
        match self {
            Self::Refused { code: RefusalCode::FailedPrecondition, message } => {
                Self::unavailable(message)
            }
            other => other,
        }
    }
}

impl Classify for TargetError {
    fn class(&self) -> ErrorClass {
        match self {
            Self::Aborted { .. } | Self::Unavailable { .. } | Self::Broke(_) => {
                ErrorClass::Unavailable
            }
            Self::Settings(_) | Self::Invalidated { .. } => ErrorClass::Usage,
            Self::Refused { .. } | Self::Fenced | Self::Failed(_) => ErrorClass::Failed,
        }
    }

    fn is_conflict(&self) -> bool {
        matches!(self, Self::Aborted { .. })
    }
}

/// What a read of the target may show while a job writes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Consistency {
    /// Each row as the source once had it.
    #[default]
    Row,
    /// A state that the source had.
    Transaction,
}

pub(super) fn default_shadow_prefix() -> String {
    "shadow_".to_owned()
}

pub(super) fn yes() -> bool {
    true
}

/// The rows of a table whose columns `by` equal one of `values`. `NULL` matches `NULL`.
///
/// By the key or a prefix of it, this is one read by key; otherwise it is a query.
#[derive(Clone, Copy, Debug)]
pub struct Lookup<'a> {
    pub table: &'a Table,
    pub by: &'a [usize],
    /// Distinct, and any number of them. Without any, Spanner is not asked.
    pub values: &'a [RowView<'a>],
    /// The columns to return.
    pub columns: &'a [usize],
    /// At most this many rows are wanted in all.
    pub limit: Option<usize>,
}

/// A lookup, and which of a [`Transaction`]'s reads serves it.
#[derive(Clone, Copy, Debug)]
pub enum Read<'a> {
    Exactly(Lookup<'a>),
    Among(Lookup<'a>),
}

impl Read<'_> {
    pub async fn run(
        self,
        within: &mut (impl Transaction + ?Sized),
    ) -> Result<Vec<Row>, TargetError> {
        match self {
            Self::Exactly(lookup) => within.read(lookup).await,
            Self::Among(lookup) => within.read_among(lookup).await,
        }
    }
}

/// Up to `limit` rows in the table's own order, starting after the key `after`.
#[derive(Clone, Copy, Debug)]
pub struct Scan<'a> {
    pub table: &'a Table,
    pub columns: &'a [usize],
    pub after: Option<RowView<'a>>,
    pub limit: usize,
}

/// Columns to read, each once.
pub struct Columns(pub Vec<usize>);

impl Columns {
    /// Gives their places in the rows.
    pub fn add(&mut self, columns: &[usize]) -> Vec<usize> {
        let place = |column: &usize| {
            self.0.iter().position(|known| known == column).unwrap_or_else(|| {
                self.0.push(*column);
                self.0.len() - 1
            })
        };
        columns.iter().map(place).collect()
    }
}

/// What the attempts at one piece of work share: for each session, the transaction that was last
/// aborted. The next one inherits its priority for locks, so it wins in the end.
#[derive(Clone, Debug, Default)]
pub struct Attempts(pub(super) Arc<Mutex<HashMap<String, Vec<u8>>>>);

/// A database with Spanner's rules.
///
/// Values come back in the form that [`Write`](crate::model::Write) describes.
#[async_trait]
pub trait Target: Send + Sync {
    /// Its tables as they are now.
    async fn schema(&self) -> Result<Schema, TargetError>;

    /// Runs DDL in its own dialect, and returns once that has taken effect.
    async fn alter(&self, statements: &[String]) -> Result<(), TargetError>;

    /// Waits for DDL that is still running, such as that of a command which was interrupted.
    async fn await_ddl(&self) -> Result<(), TargetError> {
        Ok(())
    }

    /// A read-write transaction. It starts with its first call, and is rolled back if dropped.
    fn begin(&self) -> Box<dyn Transaction>;

    /// The same, as one of several attempts.
    fn begin_attempt(&self, _attempts: &Attempts) -> Box<dyn Transaction> {
        self.begin()
    }

    /// Reads the newest committed rows, without locks.
    async fn read(&self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError>;

    async fn scan(&self, scan: Scan<'_>) -> Result<Vec<Row>, TargetError>;

    /// Runs a read-only query whose columns have these types.
    async fn query(&self, sql: &str, columns: &[Type]) -> Result<Vec<Row>, TargetError>;

    /// How many read-write transactions it can usefully run at once.
    fn most_transactions(&self) -> usize;

    /// Since when it has kept a read or a commit waiting, if it is.
    fn silent_since(&self) -> Option<Timestamp> {
        None
    }
}

/// Reads under locks, then one commit.
#[async_trait]
pub trait Transaction: Send {
    async fn read(&mut self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError>;

    /// The same, by whole keys that are sorted, are neighbours, and that hardly any row has. It may
    /// also give rows that lie between them.
    async fn read_among(&mut self, lookup: Lookup<'_>) -> Result<Vec<Row>, TargetError> {
        self.read(lookup).await
    }

    /// Both reads, which may share a round trip once an earlier one has begun the transaction.
    async fn read_beside(
        &mut self,
        small: Lookup<'_>,
        main: Read<'_>,
    ) -> Result<[Vec<Row>; 2], TargetError> {
        Ok([self.read(small).await?, main.run(self).await?])
    }

    /// Applies the mutations in order, all or none, and returns the commit's time.
    async fn commit(self: Box<Self>, mutations: &[Mutation<'_>]) -> Result<Timestamp, TargetError>;

    /// Frees its locks before returning.
    async fn rollback(self: Box<Self>);
}
