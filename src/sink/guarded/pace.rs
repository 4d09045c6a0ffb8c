//! How many transactions run at once, and how many rows a second they write.
//!
//! The number grows while the target keeps up and halves when it pushes back, as TCP's window does.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::Instant;

use super::plan::MOST_ROWS;
use crate::beam::lock;

const FIRST_WINDOW: usize = 4;
/// A size that had to be cut doubles after this long. To try too early may cost a whole deadline.
const REGROWTH: Duration = Duration::from_secs(300);

/// Shared by all the workers of a process.
pub struct Pace {
    turns: Semaphore,
    window: Mutex<Window>,
    rate: Option<(f64, Mutex<Instant>)>,
    /// Commits that have been planned and are not done.
    pending: AtomicUsize,
    dry: Notify,
    /// The size to which commits were last cut, and when.
    cut: Mutex<Option<(usize, Instant)>>,
}

struct Window {
    size: f64,
    /// Up to here it grows by one for each commit, and beyond by one for each full window.
    threshold: f64,
    most: f64,
    permits: usize,
    shrunk_at: Instant,
}

/// Permission to run one transaction.
pub struct Turn<'a> {
    pace: &'a Pace,
    permit: Option<SemaphorePermit<'a>>,
    began: Instant,
}

impl Pace {
    pub fn new(most_transactions: usize, rows_per_second: Option<f64>) -> Self {
        let most = most_transactions.max(1);
        let permits = most.min(FIRST_WINDOW);
        let (size, most, now) = (permits as f64, most as f64, Instant::now());
        Self {
            turns: Semaphore::new(permits),
            window: Mutex::new(Window { size, threshold: most, most, permits, shrunk_at: now }),
            rate: rows_per_second.map(|rate| (rate.max(0.001), Mutex::new(now))),
            pending: AtomicUsize::new(0),
            dry: Notify::new(),
            cut: Mutex::default(),
        }
    }

    /// The most rows for one commit: under a rate limit, a quarter of a second's.
    pub fn most_rows(&self) -> usize {
        let by_rate = self.rate.as_ref().map_or(MOST_ROWS, |(rate, _)| (rate / 4.0) as usize);
        by_rate.clamp(1, MOST_ROWS).min(self.bearable_rows())
    }

    /// The most rows that the target is thought to take in one commit.
    pub fn bearable_rows(&self) -> usize {
        lock(&self.cut).map_or(usize::MAX, |(rows, at)| {
            rows.saturating_mul(1 << (at.elapsed().as_secs() / REGROWTH.as_secs()).min(30))
        })
    }

    /// A commit of twice as many rows kept failing.
    pub fn cut_to(&self, rows: usize) {
        let rows = rows.min(self.bearable_rows());
        *lock(&self.cut) = Some((rows, Instant::now()));
    }

    /// Counts a commit as pending until `work` ends.
    pub async fn tracking<T>(&self, work: impl Future<Output = T>) -> T {
        self.pending.fetch_add(1, Ordering::Relaxed);
        let result = work.await;
        if self.pending.fetch_sub(1, Ordering::Relaxed) - 1 <= lock(&self.window).permits {
            self.dry.notify_waiters();
        }
        result
    }

    /// Returns when a commit next ends with none left waiting for a turn.
    pub async fn runs_dry(&self) {
        self.dry.notified().await;
    }

    /// Whether a commit is pending for every turn, so that more would only take memory.
    pub fn is_backed_up(&self) -> bool {
        self.pending.load(Ordering::Relaxed) >= lock(&self.window).permits
    }

    pub fn limits_rate(&self) -> bool {
        self.rate.is_some()
    }

    /// Waits until the rate limit allows that many rows.
    pub async fn admit(&self, rows: usize) {
        if let Some((rate, free_at)) = &self.rate {
            let start = {
                let mut free_at = lock(free_at);
                let start = Instant::now().max(*free_at);
                *free_at = start + Duration::from_secs_f64(rows as f64 / rate);
                start
            };
            tokio::time::sleep_until(start).await;
        }
    }

    /// Waits until another transaction may run. Turns are given in the order of asking.
    pub async fn turn(&self) -> Turn<'_> {
        Turn { pace: self, permit: self.turns.acquire().await.ok(), began: Instant::now() }
    }
}

impl Turn<'_> {
    /// The target took the transaction.
    pub fn went_well(self) {
        let mut window = lock(&self.pace.window);
        // A window that is not in full use says nothing about a larger one.
        if self.pace.turns.available_permits() == 0 {
            let step = if window.size < window.threshold { 1.0 } else { 1.0 / window.size };
            window.size = (window.size + step).min(window.most);
        }
        let added = (window.size as usize).saturating_sub(window.permits);
        window.permits += added;
        self.pace.turns.add_permits(added);
    }

    /// The target pushed back. Transactions that began before the last cut do not cut again.
    pub fn was_pushed_back(self) {
        let mut window = lock(&self.pace.window);
        if self.began >= window.shrunk_at {
            window.size = (window.size / 2.0).max(1.0);
            (window.threshold, window.shrunk_at) = (window.size, Instant::now());
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut window = lock(&self.pace.window);
        if let Some(permit) = self.permit.take_if(|_| window.permits > window.size as usize) {
            window.permits -= 1;
            permit.forget();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    fn all_turns(pace: &Pace) -> Vec<Turn<'_>> {
        std::iter::from_fn(|| pace.turn().now_or_never()).collect()
    }

    #[test]
    fn the_window_grows_when_full_and_halves_once_for_a_burst_of_pushback() {
        let pace = Pace::new(16, None);
        let mut turns = all_turns(&pace);
        for _ in 0..40 {
            turns.remove(0).went_well();
            turns.extend(all_turns(&pace));
        }
        assert_eq!(turns.len(), 16);
        turns.into_iter().for_each(Turn::was_pushed_back);
        assert_eq!(all_turns(&pace).len(), 8);
    }
}
