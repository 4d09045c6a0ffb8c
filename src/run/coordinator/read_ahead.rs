//! How much an epoch weighs, and how much may be in flight.

use crate::connect::table_settings;
use crate::model::Change;
use crate::run::parts::Parts;

/// The budget is shared by this many epochs, so that reading, converting and committing overlap.
/// More would make commits smaller, and much of a job's CPU is spent for each commit.
const EPOCHS_IN_FLIGHT: usize = 8;
/// Under a rate limit an epoch takes about this long, since checkpoints and a stop wait for it.
const EPOCH_SECONDS: usize = 20;
/// An epoch that takes as long as so many has waited behind too many others.
const LONGEST_QUEUE: f64 = 3.0;

pub struct ReadAhead {
    /// The weight that the source is asked for at a time.
    pub epoch: usize,
    /// The weight that may be in flight.
    allowed: usize,
    budget: usize,
    is_limited: bool,
    /// How many epochs had been reported when the sink last ran dry.
    dry_after: u64,
}

impl ReadAhead {
    pub fn of(parts: &Parts) -> Self {
        // The limit is on writes to Spanner, which the way back only reads.
        let settings = table_settings(&parts.file).filter(|_| !parts.file.is_reversed);
        Self::new(parts.budget, settings.and_then(|it| it.max_rows_per_second))
    }

    fn new(budget: usize, rows_per_second: Option<u32>) -> Self {
        let weight = |rate| (rate as usize).saturating_mul(EPOCH_SECONDS * Change::OVERHEAD);
        let epoch =
            rows_per_second.map_or(usize::MAX, weight).min(budget / EPOCHS_IN_FLIGHT).max(1);
        // Under a limit it may never grow, and the commits may all be another process's or sink's.
        let allowed = if rows_per_second.is_some() { 2 * epoch } else { epoch };
        Self { epoch, allowed, budget, is_limited: rows_per_second.is_some(), dry_after: 0 }
    }

    pub fn has_room(&self, in_flight: usize) -> bool {
        in_flight < self.allowed
    }

    /// Whether one more epoch may be read once the sink is about to run dry. So reading overlaps
    /// committing, but starts no sooner than a slow target needs it.
    pub fn has_spare_room(&self, in_flight: usize) -> bool {
        !self.is_limited && in_flight < self.budget.min(self.allowed + self.epoch)
    }

    /// After an epoch that was in flight for so many seconds. If the rate limit is what keeps epochs
    /// so long, more of them would only make a stop wait.
    pub fn adapt(&mut self, seconds: f64, is_backed_up: bool) {
        let epochs = if self.is_limited { seconds / EPOCH_SECONDS as f64 } else { 0.0 };
        if epochs > LONGEST_QUEUE {
            self.halve();
        } else if epochs < 0.5 && !is_backed_up {
            self.allowed = self.budget.min(self.allowed + self.epoch);
        }
    }

    /// It grows only if epochs are being reported, since repair or another process may be behind.
    pub fn ran_dry(&mut self, reported: u64, is_backed_up: bool) {
        if std::mem::replace(&mut self.dry_after, reported) < reported {
            self.adapt(0.0, is_backed_up);
        }
    }

    pub fn halve(&mut self) {
        self.allowed = self.epoch.max(self.allowed / 2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_that_is_backed_up_gets_one_epoch_and_one_more_as_it_runs_dry() {
        let mut ahead = ReadAhead::new(800, None);
        (0..9).for_each(|_| ahead.adapt(1.0, true));
        assert_eq!([99, 100].map(|weight| ahead.has_room(weight)), [true, false]);
        assert_eq!([199, 200].map(|weight| ahead.has_spare_room(weight)), [true, false]);
        [0, 0, 1, 1, 1].into_iter().for_each(|reported| ahead.ran_dry(reported, false));
        assert_eq!([199, 200].map(|weight| ahead.has_room(weight)), [true, false]);
    }

    #[test]
    fn it_grows_to_the_budget_unless_a_rate_limit_keeps_epochs_long() {
        const BUDGET: usize = 128 << 20;
        let two_epochs = 4_000 * Change::OVERHEAD;
        for (rate, seconds, most) in
            [(None, 20.0, BUDGET), (Some(100), 0.3, BUDGET), (Some(100), 20.0, two_epochs)]
        {
            let mut ahead = ReadAhead::new(BUDGET, rate);
            (0..200).for_each(|_| ahead.adapt(seconds, false));
            assert!(ahead.has_room(most - 1) && !ahead.has_room(most), "{rate:?} {seconds}");
            assert!(!ahead.has_spare_room(most));
            ahead.adapt(90.0, true);
            assert_eq!(ahead.has_room(most / 2), rate.is_none());
        }
    }
}
