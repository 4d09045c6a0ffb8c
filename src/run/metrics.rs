//! What a run measures of itself.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How a run is going. Counts start with the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Metrics {
    /// For each of [`Metrics::COMMIT_BOUNDS`], the commits that took at most that many seconds.
    pub commits_within: [u64; 10],
    pub commits: u64,
    pub commit_seconds: f64,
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
