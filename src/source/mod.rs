//! Where changes come from.
//!
//! A job has one [`Source`], on process 0. It cuts its input into [`Slice`]s, each of which becomes
//! an epoch. The heavy part of a slice, decoding or fetching, is [`Work`] for any worker. A source
//! hears back only through [`Feedback`], and sees the target only as a [`TargetView`].

pub mod change_stream;
pub mod datastream;
mod draft;
mod files;
pub mod live;
pub mod ticdc;
mod view;
mod whole;

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use draft::Draft;
pub use view::*;
pub use whole::*;

use crate::format::Chunk;
use crate::model::{Batch, Fault, Finding, Row, Shape, Timestamp, Wait};
use crate::store::Store;

/// A share of a slice, for any worker of any process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    /// Whole records, not yet decoded.
    Chunk(Chunk),
    /// TiCDC's records, in commit order and not yet decoded.
    Lines(ticdc::Lines),
    /// Changes that the source has decoded itself.
    Changes(Batch),
    /// Something for the source's [`Fetcher`] to read, such as a page of a table.
    Fetch(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The same, for a fetcher that keeps something from one task to the next on this worker.
    FetchOn {
        worker: usize,
        #[serde(with = "serde_bytes")]
        task: Vec<u8>,
    },
    /// Changes for the ordered sink. Their slice has no others, and one [`Work::Run`].
    Whole(Batch),
    Run(Run),
}

/// The input of one epoch.
#[derive(Debug, Default)]
pub struct Slice {
    pub work: Vec<Work>,
    /// About how much memory its changes will take; see [`Change::weight`](crate::model::Change).
    pub weight: usize,
    /// Nothing is left to read as of a moment after the previous slices finished or this run
    /// began. A batch run ends on an empty slice that says so.
    pub caught_up: bool,
    /// No change that is older than one given so far is still to come, so a waiting delete may
    /// cascade. Only an ordered source can know this; files settle by being caught up.
    pub settled: bool,
    /// The target's schema may have changed, so it is read again before this slice is converted.
    pub reload_schema: bool,
    /// How far the log has been read with this slice, for a live source that has only one.
    pub log: Option<LogReach>,
}

/// What the job tells its source.
#[derive(Debug)]
pub enum Feedback {
    /// The oldest unfinished slice that had work is finished: each of its changes is committed or
    /// has a letter. The notes come from its fetches, in any order.
    Finished(Vec<Vec<u8>>),
    /// The ordered sink has not taken the oldest unfinished slice, which is to be given again.
    Returned(Lapse),
    /// These changes are stuck. A source that can read their rows again should. Each row has a
    /// value for every column of its shape.
    Reread(Vec<(Arc<Shape>, Row)>),
}

/// A place in a live source's log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LogReach {
    pub lineage: u32,
    /// The newest one begun.
    pub transaction: u64,
    /// More of it follows, whether or not this slice finishes.
    pub continues: bool,
    /// Rows that are being read again are still to come in this transaction's version.
    pub rereading: Option<u64>,
}

/// What a [`Fetcher`] read.
#[derive(Debug, Default)]
pub struct Fetched {
    pub batches: Vec<Batch>,
    /// See [`Work::Whole`].
    pub whole: Vec<Batch>,
    /// Each with the worker that is to decode it.
    pub chunks: Vec<(usize, Chunk)>,
    /// Comes back in [`Feedback::Finished`]: where the page ended, say, or that its table failed.
    pub note: Vec<u8>,
}

/// How far a source has come, for `status` and the progress bar.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// Bytes of files, or copied rows.
    pub done: u64,
    /// The same for all that is known of, where that can be told.
    pub total: Option<u64>,
    /// How far the finished input is behind the source's newest.
    pub lag_seconds: Option<f64>,
    /// The source's position, for people.
    pub position: Option<String>,
    /// The tables that are being copied. While there are any, no waiting change expires.
    pub copying: Vec<TableProgress>,
    /// What a person should know, each with its remedy.
    pub warnings: Vec<String>,
    /// Those of the warnings that need a person, though the job goes on.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
    /// What keeps it from going on.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<Wait>,
    /// The logs that expire; see [`Progress::warn_of_purges`].
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub retention: Vec<Retention>,
}

const DANGER: &str = "the log is in danger";

/// A log that its server purges by age, whoever still needs it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retention {
    pub shard: Option<String>,
    /// The job has applied what was logged before this, in seconds since 1970.
    pub needed_from: i64,
    pub kept_seconds: u32,
    /// It is a change stream of Spanner.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_stream: bool,
}

impl Progress {
    /// What still holds of it while the source is not open.
    pub fn at_rest(&self) -> Self {
        let mut warnings = self.warnings.clone();
        warnings.retain(|warning| self.waits.iter().all(|wait| wait.cause != *warning));
        Self { lag_seconds: None, waits: Vec::new(), warnings, ..self.clone() }
    }

    pub fn add_problem(&mut self, warning: String) {
        self.problems.push(warning.clone());
        self.warnings.push(warning);
    }

    pub fn tells_of_a_purge(warning: &str) -> bool {
        warning.starts_with(DANGER)
    }

    /// Warns of each log that the job is behind by over half the time that it is kept. It goes by
    /// the clock, as a job that has stopped falls behind too.
    pub fn warn_of_purges(&mut self, now: Timestamp) {
        self.warnings.retain(|warning| !Self::tells_of_a_purge(warning));
        self.problems.retain(|warning| !Self::tells_of_a_purge(warning));
        for Retention { shard, needed_from, kept_seconds, is_stream } in self.retention.clone() {
            let (behind, kept) =
                (now.seconds().saturating_sub(needed_from), i64::from(kept_seconds));
            if behind > kept / 2 {
                let shard = shard.as_ref().map_or_else(String::new, |name| format!(" on {name}"));
                let end = Timestamp::new(needed_from.saturating_add(kept), 0);
                let setting = match is_stream {
                    true => "the change stream's `retention_period`",
                    false => {
                        "`binlog_expire_logs_seconds` (on RDS and Aurora, `binlog retention hours`)"
                    }
                };
                self.add_problem(format!(
                    "{DANGER}{shard}: the job is {behind} s behind and the log is kept for {kept} s, \
                     so changes that it needs can be purged from {end} on. Let the job catch up, or \
                     raise {setting}"
                ));
            }
        }
    }
}

/// How far one table's copy has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TableProgress {
    pub table: String,
    pub rows: u64,
    pub estimated_rows: Option<u64>,
    pub eta_seconds: Option<f64>,
    pub error: Option<String>,
}

/// What a source is opened with, beside its own settings.
#[derive(Clone)]
pub struct Context {
    /// The job's name.
    pub job: String,
    /// The pipeline file's folder, where relative paths start.
    pub base: std::path::PathBuf,
    /// What [`Resume::position`] gave for the last checkpoint, if there is one.
    pub position: Option<serde_json::Value>,
    /// A place of the source's own, for what is too large for its position.
    pub state: Store,
    /// Rises with each start of the job. Name objects in `state` by it, as an earlier run may
    /// still be writing.
    pub generation: u64,
    /// When this run began.
    pub started: Timestamp,
    /// Whether the run goes on without end.
    pub follow: bool,
    /// Workers in all processes, to share a slice among.
    pub workers: usize,
    pub processes: usize,
    /// The weight that the job may have in flight. It bounds what a source holds back.
    pub budget: usize,
    /// The target, in the source's terms.
    pub target: Arc<dyn TargetView>,
}

/// A source of changes. The job calls it from one task, so no two calls overlap.
///
/// An error of the class `Unavailable` is waited out, and the call is made again. The pauses grow
/// only until a call passes, so a source that connects in the background must pace that itself.
#[async_trait]
pub trait Source: Resume {
    /// The next slice, of about `weight` at most. It returns within about 100 ms, with no work if
    /// there is none yet, and is never cancelled. A slice with no work is no epoch.
    async fn next(&mut self, weight: usize) -> Result<Slice, Fault>;

    fn feedback(&mut self, feedback: Feedback) -> Result<(), Fault>;

    /// Whether the table's rows can change with no change to say so. A letter may then be about a row
    /// that is gone, and calls for [`Feedback::Reread`].
    fn changes_unlogged(&self, _table: &Shape) -> bool {
        false
    }

    /// For a source that can give whole transactions.
    fn transactions(&mut self) -> Option<&mut dyn Transactions> {
        None
    }

    /// Takes a command such as `recopy`. Its effect must show in the next position, and it may be
    /// given again after a crash.
    async fn command(&mut self, _command: serde_json::Value) -> Result<(), Fault> {
        Ok(())
    }

    /// The run is over and its last checkpoint is saved. An error here is the run's result: a
    /// table that could not be copied, say.
    async fn close(&mut self) -> Result<(), Fault> {
        Ok(())
    }
}

/// What a checkpoint needs of a source.
#[async_trait]
pub trait Resume: Send {
    /// Whether the finished slices end where a later run can resume without reading any of them
    /// again. The job saves a checkpoint only then, which keeps the ledger exact.
    fn at_boundary(&self) -> bool {
        true
    }

    /// Where to resume: after the finished slices, and before all others. It is asked for about
    /// once a second, and carries its format's version.
    async fn position(&mut self) -> Result<serde_json::Value, Fault>;

    /// The position last given is durable. Only now may the source confirm it to anyone.
    async fn saved(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    /// Whether it holds work back until [`Resume::saved`], so that a checkpoint is due at once.
    fn awaits_save(&self) -> bool {
        false
    }

    fn progress(&self) -> Progress;
}

/// Carries out [`Work::Fetch`] and [`Work::FetchOn`]. Every process has one. It waits out an outage by itself.
#[async_trait]
pub trait Fetcher: Send + Sync {
    async fn fetch(&self, task: &[u8]) -> Result<Fetched, Fault>;
}

/// What a source can tell `check`, without writing anything.
#[derive(Debug, Default)]
pub struct Survey {
    pub findings: Vec<Finding>,
    /// Its tables, where it knows them without reading changes.
    pub shapes: Vec<Arc<Shape>>,
    /// A little input of each table, as [`Work::Chunk`] or [`Work::Changes`].
    pub sample: Vec<Work>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_in_danger_once_half_its_time_has_passed() {
        let log = Retention {
            shard: Some("east".into()),
            needed_from: 60,
            kept_seconds: 3_600,
            is_stream: false,
        };
        let mut progress = Progress { retention: vec![log], ..Progress::default() };
        progress.warn_of_purges(Timestamp::new(1_860, 0));
        assert_eq!(progress.warnings, [""; 0]);
        for now in [1_861, 2_060] {
            progress.warn_of_purges(Timestamp::new(now, 0));
        }
        let [warning] = &progress.warnings[..] else { panic!("{:?}", progress.warnings) };
        assert_eq!(progress.problems, progress.warnings);
        for words in ["on east", "2000 s behind", "from 1970-01-01T01:01:00Z on"] {
            assert!(warning.contains(words), "{warning}");
        }
    }
}
