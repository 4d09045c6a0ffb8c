//! Each job's rate and lag over the last hour, so that a page shows what came before it was opened.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use super::jobs::Jobs;
use crate::beam::lock;

const BETWEEN_SAMPLES: Duration = Duration::from_secs(5);
const KEPT: Duration = Duration::from_secs(3_600);

/// A figure is missing where it was not known.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Sample {
    seconds_ago: f64,
    records_per_second: Option<f64>,
    lag_seconds: Option<f64>,
}

#[derive(Default)]
pub struct History(Mutex<BTreeMap<String, VecDeque<(Instant, Sample)>>>);

impl History {
    /// Samples the jobs without end.
    pub async fn keep(&self, jobs: &Jobs) -> std::convert::Infallible {
        loop {
            self.add(jobs).await;
            tokio::time::sleep(BETWEEN_SAMPLES).await;
        }
    }

    async fn add(&self, jobs: &Jobs) {
        let (shown, now) = (jobs.list().await, Instant::now());
        let mut all = lock(&self.0);
        all.retain(|name, _| shown.iter().any(|job| job.name == *name));
        for job in shown {
            let status = job.state.as_ref().ok().map(|state| &state.status);
            let sample = Sample {
                seconds_ago: 0.0,
                records_per_second: status.and_then(|it| it.metrics.records_per_second),
                lag_seconds: status.and_then(|it| it.progress.lag_seconds),
            };
            let samples = all.entry(job.name).or_default();
            samples.retain(|(at, _)| now - *at < KEPT);
            samples.push_back((now, sample));
        }
    }

    /// Oldest first.
    pub fn of(&self, name: &str) -> Vec<Sample> {
        let aged = |(at, sample): &(Instant, Sample)| Sample {
            seconds_ago: at.elapsed().as_millis() as f64 / 1e3,
            ..*sample
        };
        lock(&self.0).get(name).into_iter().flatten().map(aged).collect()
    }
}
