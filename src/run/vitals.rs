//! Makes a run's heartbeat from its status.
//!
//! The coordinator publishes the status, so that stands still whenever the coordinator waits, which
//! is when it matters most. This runs beside it, and adds what only a clock can tell: how old the
//! figures are, since when the run has waited, how far that has put it behind, and its rate.

use std::collections::{BTreeMap, VecDeque};

use super::heartbeat::Beat;
use super::status::Status;
use crate::model::{Timestamp, Wait, WaitKind};

/// Figures that are older than the first count towards the lag. From the second, the run is said
/// to wait.
const STALE_SECONDS: [f64; 2] = [2.0, 10.0];
const RATE_SECONDS: f64 = 6.0;
const SECONDS_BETWEEN_WARNINGS: f64 = 60.0;

/// What the run's sink says of itself, apart from the coordinator.
#[derive(Default)]
pub struct Writes {
    /// Why its commits wait.
    pub trouble: Option<String>,
    /// See [`Target::silent_since`](crate::db::target::Target::silent_since).
    pub silent_since: Option<Timestamp>,
    /// The rows that this process has committed, if the sink counts them as it goes.
    pub rows: Option<u64>,
}

#[derive(Default)]
pub struct Vitals {
    /// When each of the present waits was first seen.
    began: BTreeMap<WaitKind, Timestamp>,
    /// The last lag that was measured while nothing held the run up.
    last_lag: Option<(Timestamp, f64)>,
    /// The records done at each recent beat.
    done: VecDeque<(Timestamp, f64)>,
    warned_at: Option<Timestamp>,
}

impl Vitals {
    pub fn beat(&mut self, status: Status, writes: Writes, now: Timestamp) -> Beat {
        let rate = status.running.then(|| self.rate(&status, writes.rows, now)).flatten();
        let Status { paused, mut progress, mut metrics, as_of, .. } = status;
        metrics.records_per_second = rate;
        let age = as_of.map_or(0.0, |it| now.seconds_since(it));

        let mut waits = std::mem::take(&mut progress.waits);
        progress.warnings.extend(writes.trouble.clone());
        // The coordinator does not wait for commits, so its figures stay fresh meanwhile.
        let is_long = |since: &Timestamp| now.seconds_since(*since) > STALE_SECONDS[1];
        let silent_since = writes.silent_since.filter(is_long);
        if let Some(since) = silent_since.filter(|_| writes.trouble.is_none()) {
            waits.push(
                WaitKind::Reply.because("the job waits for a reply from its target").since(since),
            );
        }
        waits.extend(writes.trouble.map(|cause| WaitKind::Target.because(cause)));
        let is_held_up = waits.iter().any(|wait| wait.kind != WaitKind::Throttle);
        if let Some(as_of) = as_of.filter(|_| age > STALE_SECONDS[1] && !is_held_up) {
            let cause = "the job waits for a reply from its source, its target or its store";
            waits.push(WaitKind::Reply.because(cause).since(as_of));
        }
        let lag =
            progress.lag_seconds.map(|lag| lag + if age > STALE_SECONDS[0] { age } else { 0.0 });
        let silence = silent_since.map_or(0.0, |since| now.seconds_since(since));
        progress.lag_seconds = self.lag(lag.map(|lag| lag.max(silence)), is_held_up, now);
        progress.waits = self.dated(waits, now);
        for Wait { cause, .. } in progress.waits.iter().filter(|it| is_untold(it)) {
            if !progress.warnings.contains(cause) {
                progress.warnings.push(cause.clone());
            }
        }
        self.warn(&progress.waits, now);
        Beat { at: now, as_of, paused, progress, metrics, ..Beat::default() }
    }

    /// A source that is not read cannot tell how far it has gone on, so the lag grows with the clock.
    fn lag(&mut self, measured: Option<f64>, is_held_up: bool, now: Timestamp) -> Option<f64> {
        if !is_held_up {
            self.last_lag = measured.map(|lag| (now, lag)).or(self.last_lag);
            return measured;
        }
        let grown = self.last_lag.map(|(at, lag)| lag + now.seconds_since(at));
        measured.filter(|&lag| lag > 0.0).into_iter().chain(grown).reduce(f64::max)
    }

    /// Gives each wait its start. An outage counts from the second beat that sees it, since most
    /// pass at the next try.
    fn dated(&mut self, mut waits: Vec<Wait>, now: Timestamp) -> Vec<Wait> {
        self.began.retain(|kind, _| waits.iter().any(|wait| wait.kind == *kind));
        waits.retain_mut(|wait| {
            let began = *self.began.entry(wait.kind).or_insert(now);
            wait.since.get_or_insert(began);
            began < now || !matches!(wait.kind, WaitKind::Source | WaitKind::Target)
        });
        waits
    }

    /// The ledger moves an epoch at a time, and a slow target takes many seconds over one. So the
    /// rows that unfinished epochs have committed count too.
    fn rate(&mut self, status: &Status, written: Option<u64>, now: Timestamp) -> Option<f64> {
        let reported = status.processes.first().map_or(0, |share| share.written);
        let unreported = written.map_or(0.0, |rows| rows as f64 - reported as f64);
        let done = status.ledger.totals.read as f64 + unreported;
        while self.done.get(1).is_some_and(|(at, _)| now.seconds_since(*at) >= RATE_SECONDS) {
            self.done.pop_front();
        }
        let first = self.done.front().copied().filter(|(at, _)| now.seconds_since(*at) > 0.0);
        self.done.push_back((now, done));
        first.map(|(at, before)| ((done - before).max(0.0) / now.seconds_since(at)).round())
    }

    fn warn(&mut self, waits: &[Wait], now: Timestamp) {
        let Some(wait) = waits.iter().find(|wait| is_untold(wait)) else {
            if self.warned_at.take().is_some() {
                tracing::info!("the job no longer waits");
            }
            return;
        };
        if self.warned_at.is_none_or(|at| now.seconds_since(at) > SECONDS_BETWEEN_WARNINGS) {
            let subject =
                if wait.kind == WaitKind::Source { "waiting for the source: " } else { "" };
            tracing::warn!("{subject}{}", wait.cause);
            self.warned_at = Some(now);
        }
    }
}

/// The other kinds of wait become a warning and a line of the log where they arise.
fn is_untold(wait: &Wait) -> bool {
    matches!(wait.kind, WaitKind::Source | WaitKind::Reply)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::checkpoint::Share;

    fn at(seconds: i64) -> Timestamp {
        Timestamp::new(seconds, 0)
    }

    fn status(as_of: i64, lag: Option<f64>, wait: Option<WaitKind>) -> Status {
        let mut status = Status { running: true, as_of: Some(at(as_of)), ..Status::default() };
        status.progress.lag_seconds = lag;
        status.progress.waits.extend(wait.map(|kind| kind.because("why")));
        status
    }

    #[test]
    fn lag_grows_while_the_source_is_not_read() {
        for (kind, lag) in [(WaitKind::Source, None), (WaitKind::SchemaChange, Some(0.0))] {
            let mut vitals = Vitals::default();
            let mut beat = |now, lag, wait| {
                vitals.beat(status(now, lag, wait), Writes::default(), at(now)).progress
            };
            beat(0, Some(1.0), None);
            assert_eq!(beat(2, lag, Some(kind)).waits.is_empty(), kind == WaitKind::Source);
            let later = beat(60, lag, Some(kind));
            assert_eq!(later.lag_seconds, Some(61.0));
            assert_eq!(later.waits, [kind.because("why").since(at(2))]);
            let mended = beat(62, Some(0.0), None);
            assert_eq!((mended.lag_seconds, mended.waits), (Some(0.0), Vec::new()));
        }
    }

    #[test]
    fn a_run_that_never_reached_its_source_has_no_lag() {
        let status = status(0, Some(0.0), Some(WaitKind::Source));
        let beat = Vitals::default().beat(status, Writes::default(), at(0));
        assert_eq!(beat.progress.lag_seconds, None);
    }

    #[test]
    fn a_status_that_stands_still_is_a_wait() {
        let beat = Vitals::default().beat(status(0, Some(1.0), None), Writes::default(), at(30));
        let [wait] = &beat.progress.waits[..] else { panic!("{beat:?}") };
        assert_eq!((wait.kind, wait.since), (WaitKind::Reply, Some(at(0))));
        assert_eq!(beat.progress.lag_seconds, Some(31.0));
        assert_eq!(beat.progress.warnings, [wait.cause.as_str()]);
    }

    #[test]
    fn a_silent_target_is_a_wait_although_the_status_is_fresh() {
        let mut vitals = Vitals::default();
        let mut beat = |now| {
            let writes = Writes { silent_since: Some(at(0)), ..Writes::default() };
            vitals.beat(status(now, Some(0.0), None), writes, at(now)).progress
        };
        assert_eq!(beat(2).waits, []);
        let later = beat(42);
        let [wait] = &later.waits[..] else { panic!("{later:?}") };
        assert_eq!((wait.kind, wait.since), (WaitKind::Reply, Some(at(0))));
        assert_eq!(later.lag_seconds, Some(42.0));
    }

    #[test]
    fn the_rate_is_even_although_the_ledger_moves_by_epochs() {
        let mut vitals = Vitals::default();
        for now in (0..40).step_by(2) {
            let (mut status, written) = (status(now, None, None), 100 * now as u64);
            let finished = written - written % 1_230;
            status.ledger.totals.read = finished;
            status.processes = vec![Share { read: finished, written: finished }];
            let beat =
                vitals.beat(status, Writes { rows: Some(written), ..Writes::default() }, at(now));
            assert_eq!(beat.metrics.records_per_second, (now > 0).then_some(100.0));
        }
    }
}
