//! A progress bar on a terminal, and a log line now and then anywhere else.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{HumanCount, ProgressBar, ProgressStyle};
use tokio::sync::watch;

use super::summary::copy_progress;
use crate::model::{Timestamp, WaitKind};
use crate::run::{Status, Totals};

const BETWEEN_LINES: Duration = Duration::from_secs(10);
const FRESH_SECONDS: f64 = 3.0;
const BETWEEN_FRAMES: Duration = Duration::from_millis(150);

/// Shows `status` until `work` ends.
pub async fn shown<T>(status: watch::Receiver<Status>, work: impl Future<Output = T>) -> T {
    let bar = std::io::stderr().is_terminal().then(ProgressBar::no_length);
    let watching = async {
        let (mut logged, mut logged_at) = (Totals::default(), Instant::now());
        loop {
            tokio::time::sleep(if bar.is_some() { BETWEEN_FRAMES } else { BETWEEN_LINES }).await;
            let status = status.borrow().clone();
            let totals = status.ledger.totals;
            if let Some(bar) = &bar {
                draw(bar, &status);
            } else if totals != logged {
                let Totals { read, applied, superseded, retry, severe, skipped } = totals;
                let seconds = logged_at.elapsed().as_secs().max(1);
                let per_second =
                    (logged.read > 0).then(|| read.saturating_sub(logged.read) / seconds);
                let lag_seconds = measured_lag(&status);
                tracing::info!(
                    read,
                    applied,
                    superseded,
                    retry,
                    severe,
                    skipped,
                    per_second,
                    lag_seconds,
                    "progress"
                );
                (logged, logged_at) = (totals, Instant::now());
            }
        }
    };
    let result = tokio::select! {
        result = work => result,
        never = watching => never,
    };
    bar.inspect(ProgressBar::finish_and_clear);
    result
}

/// The last one says nothing while the run is held up.
fn measured_lag(status: &Status) -> Option<f64> {
    let is_fresh =
        status.as_of.is_some_and(|at| Timestamp::now().seconds_since(at) < FRESH_SECONDS);
    let flows = status.progress.waits.iter().all(|wait| wait.kind == WaitKind::Throttle);
    status.progress.lag_seconds.filter(|_| is_fresh && flows)
}

fn draw(bar: &ProgressBar, status: &Status) {
    let (progress, totals) = (&status.progress, status.ledger.totals);
    let layout = match progress.total.filter(|&total| progress.done < total) {
        Some(total) => {
            bar.set_length(total);
            bar.set_position(progress.done);
            "{bar:24} {percent:>3}% {eta:>4} {wide_msg}"
        }
        None => "{spinner} {wide_msg}",
    };
    if let Ok(style) = ProgressStyle::with_template(layout) {
        bar.set_style(style);
    }
    let is_shown =
        |&(name, count): &(&str, u64)| name == "read" || (name != "superseded" && count > 0);
    let counts = totals.named().into_iter().filter(is_shown);
    let mut parts: Vec<_> =
        counts.map(|(name, count)| format!("{} {name}", HumanCount(count))).collect();
    let lag = measured_lag(status);
    match progress.waits.iter().any(|wait| wait.kind == WaitKind::Source) {
        true => parts.push("waiting for the source".into()),
        false => parts.extend(lag.map(|lag| format!("{lag:.0} s behind"))),
    }
    parts.extend(progress.copying.first().map(|it| format!("copying {}", copy_progress(it))));
    parts.extend(status.paused.as_ref().map(|_| "paused".to_owned()));
    bar.set_message(parts.join(", "));
    bar.tick();
}
