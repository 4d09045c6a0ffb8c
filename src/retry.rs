//! The one backoff.

use std::time::Duration;

use tokio::sync::watch;

use crate::model::{ErrorClass, Fault};

tokio::task_local! {
    static OUTAGES: watch::Sender<Option<String>>;
}

/// The emulator gives up a dead process's transaction only after many tries.
const LONGEST_AFTER_CONFLICT: Duration = Duration::from_millis(100);

/// The pauses between failures in a row. Each is about twice the last, and its jitter keeps writers
/// that failed together from returning together.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    failures: u32,
}

impl Default for Backoff {
    /// For an outage.
    fn default() -> Self {
        Self::between(Duration::from_millis(50), Duration::from_secs(10))
    }
}

impl Backoff {
    pub const fn between(first: Duration, longest: Duration) -> Self {
        Self { first, longest, failures: 0 }
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// The next failure is a first one.
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Counts a failure, and gives the pause that follows it.
    pub fn pause(&mut self) -> Duration {
        self.exact_pause().mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// The same without jitter, for a schedule that users are told.
    pub fn exact_pause(&mut self) -> Duration {
        let pause = self.first.saturating_mul(1 << self.failures.min(20)).min(self.longest);
        self.failures = self.failures.saturating_add(1);
        pause
    }

    /// Counts a failure, and sleeps for the pause that follows it.
    pub async fn sleep(&mut self) {
        tokio::time::sleep(self.pause()).await;
    }

    /// Sleeps for [`Backoff::pause_after`].
    pub async fn wait_out(&mut self, fault: &Fault) {
        tokio::time::sleep(self.pause_after(fault)).await;
    }

    /// Like [`Backoff::pause`], but logs the fault from the third failure on. Conflicts are tried
    /// again sooner, and so are logged more rarely.
    pub fn pause_after(&mut self, fault: &Fault) -> Duration {
        let _ = OUTAGES.try_with(|outages| outages.send_replace(Some(fault.to_string())));
        if self.failures >= 2 && (!fault.is_conflict || self.failures.is_multiple_of(50)) {
            tracing::warn!("{fault}; waiting, and trying again");
        }
        let longest = if fault.is_conflict { LONGEST_AFTER_CONFLICT } else { self.longest };
        self.pause().min(longest)
    }
}

/// Sends each fault that `work` waits out, however deep in it.
pub async fn telling_outages<T>(
    outages: watch::Sender<Option<String>>,
    work: impl Future<Output = T>,
) -> T {
    OUTAGES.scope(outages, work).await
}

/// Makes a call again for as long as it fails with an outage.
pub async fn patiently<T, E: Into<Fault>, Call: Future<Output = Result<T, E>>>(
    mut call: impl FnMut() -> Call,
) -> Result<T, Fault> {
    let mut backoff = Backoff::default();
    loop {
        match call().await.map_err(Into::into) {
            Err(fault) if fault.class() == ErrorClass::Unavailable => {
                backoff.wait_out(&fault).await
            }
            result => return result,
        }
    }
}
