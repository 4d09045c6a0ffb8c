//! What a job has done and is doing, for people and for programs.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use super::checkpoint::{Consistency, Head, Share};
use super::heartbeat::Beat;
use crate::dead_letter::{Counts, Tally};
use crate::model::{Fault, Reason, Tag, Timestamp, WaitKind};
use crate::source::Progress;
use crate::store::Store;

/// Records by their outcome: `read` is the sum of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Totals {
    /// Records of the source, each counted once.
    pub read: u64,
    /// Committed to the target.
    pub applied: u64,
    /// The same or a newer version of the row was applied.
    pub superseded: u64,
    /// Letters that wait for another change.
    pub retry: u64,
    /// Letters that need a person.
    pub severe: u64,
    /// Letters that the user chose to drop.
    pub skipped: u64,
}

impl Totals {
    /// Each count with its name: `read`, then the outcomes.
    pub(crate) fn named(&self) -> [(&'static str, u64); 6] {
        [
            ("read", self.read),
            ("applied", self.applied),
            ("superseded", self.superseded),
            ("retry", self.retry),
            ("severe", self.severe),
            ("skipped", self.skipped),
        ]
    }
}

/// The letters of one tag, reason and table.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct LetterCount {
    /// Their folder.
    pub tag: Tag,
    /// Their cause.
    pub reason: Reason,
    /// The source's table; empty for input that could not be decoded.
    pub table: String,
    /// How many there are.
    pub count: u64,
}

/// What became of every record since the job's first run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Ledger {
    /// Of all tables.
    #[serde(flatten)]
    pub totals: Totals,
    /// Transactions that wrote to the target.
    pub commits: u64,
    /// By the source's table.
    pub tables: BTreeMap<String, Totals>,
    /// The letters that there are now.
    pub letters: Vec<LetterCount>,
}

impl Ledger {
    /// Whether `retry` or `severe` letters remain.
    pub fn needs_attention(&self) -> bool {
        self.totals.retry + self.totals.severe > 0
    }

    pub(crate) fn of(tally: &Tally) -> Self {
        let totals = |counts: &Counts| Totals {
            read: counts.read,
            applied: counts.applied,
            superseded: counts.superseded,
            retry: counts.letters(Tag::Retry),
            severe: counts.letters(Tag::Severe),
            skipped: counts.letters(Tag::Skipped),
        };
        let letters = tally.tables.iter().flat_map(|(table, counts)| {
            let group =
                |(tag, reason, count)| LetterCount { tag, reason, table: table.clone(), count };
            counts.groups().map(group)
        });
        let mut letters: Vec<_> = letters.collect();
        letters.sort_by_key(|group| (group.tag, group.reason));
        let tables = tally.tables.iter().map(|(table, counts)| (table.clone(), totals(counts)));
        let (totals, tables) = (totals(&tally.total()), tables.collect());
        Self { totals, commits: tally.commits, tables, letters }
    }
}

/// How a run is going. Counts start with the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    /// For each of [`Metrics::COMMIT_BOUNDS`], the commits that took at most that many seconds.
    pub commits_within: [u64; 10],
    pub commits: u64,
    pub commit_seconds: f64,
    /// Over the last few seconds.
    pub records_per_second: Option<f64>,
    pub budget_bytes: u64,
    pub budget_used_bytes: u64,
    /// How long the oldest change that waits in memory has waited.
    pub oldest_retry_seconds: Option<f64>,
    /// The counters of users' steps, on process 0.
    pub counters: BTreeMap<String, u64>,
}

impl Metrics {
    pub const COMMIT_BOUNDS: [f64; 10] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

    pub fn add_commit(&mut self, took: Duration) {
        let seconds = took.as_secs_f64();
        self.commits += 1;
        self.commit_seconds += seconds;
        for (count, bound) in self.commits_within.iter_mut().zip(Self::COMMIT_BOUNDS) {
            *count += u64::from(seconds <= bound);
        }
    }
}

/// A job as of its last checkpoint, with what its run last said of itself.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Status {
    #[serde(flatten)]
    pub ledger: Ledger,
    pub running: bool,
    /// Why the run reads no input, if it waits at a schema change or its breaker has tripped.
    pub paused: Option<String>,
    /// Whether the job was cut over.
    pub sealed: bool,
    /// Whether the target shows a state that the source had; with shards, one of each.
    pub consistent: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub consistency: BTreeMap<String, Consistency>,
    pub generation: u64,
    #[serde(serialize_with = "as_text")]
    pub saved_at: Option<Timestamp>,
    /// When the progress and the metrics were worked out.
    #[serde(serialize_with = "as_text")]
    pub as_of: Option<Timestamp>,
    /// The last heartbeat of a run that has not ended. Unless it is `running`, it has fallen silent.
    #[serde(skip)]
    pub heard_at: Option<Timestamp>,
    /// A server started the last run.
    #[serde(skip)]
    pub is_served: bool,
    pub progress: Progress,
    pub processes: Vec<Share>,
    pub metrics: Metrics,
    #[serde(skip)]
    pub position: Option<serde_json::Value>,
}

impl Status {
    pub async fn read(state: &Store) -> Result<Self, Fault> {
        Self::beside(Head::read(state).await?, state).await
    }

    /// For a checkpoint that has just been read.
    pub(super) async fn beside(head: Option<Head>, state: &Store) -> Result<Self, Fault> {
        let Some(head) = head else { return Ok(Self::default()) };
        let beat = Beat::last(state).await?.filter(|beat| beat.generation == head.generation);
        let heard_at = beat.as_ref().map(|beat| beat.at);
        Ok(Self { heard_at, ..Self::of(&head, beat.filter(Beat::is_recent)) })
    }

    pub(super) fn of(head: &Head, beat: Option<Beat>) -> Self {
        let running = beat.is_some();
        let mut beat = beat.unwrap_or_else(|| Beat {
            at: head.saved_at,
            progress: head.progress.at_rest(),
            ..Beat::default()
        });
        let pause = beat.progress.waits.iter().find(|wait| wait.kind == WaitKind::SchemaChange);
        let pause = pause.map(|wait| wait.cause.clone());
        if !head.sealed {
            beat.progress.warn_of_purges(Timestamp::now());
        }
        Self {
            ledger: Ledger::of(&head.tally),
            running,
            paused: beat.paused.or(pause),
            sealed: head.sealed,
            consistent: !head.consistency.is_empty()
                && head.consistency.values().all(|it| it.consistent),
            consistency: head.consistency.clone(),
            generation: head.generation,
            saved_at: Some(head.saved_at),
            as_of: beat.as_of.or(Some(beat.at)),
            heard_at: None,
            is_served: head.is_served,
            progress: beat.progress,
            processes: head.processes.clone(),
            metrics: beat.metrics,
            position: head.position.clone(),
        }
    }
}

fn as_text<S: Serializer>(time: &Option<Timestamp>, serializer: S) -> Result<S::Ok, S::Error> {
    time.map(|time| time.to_string()).serialize(serializer)
}
