//! What the job does once it has caught up: it drops the letters that no longer matter, tries the
//! spilled changes again, and lets the input settle, so that waiting deletes may cascade.

use std::time::Duration;

use tokio::time::Instant;

use super::letters::Treatment;
use super::{Coordinator, Mode};
use crate::dead_letter::Filter;
use crate::model::{Fault, Reason, Tag};
use crate::run::filing::Filed;
use crate::sink::guarded::repair::{Settled, Signal};

/// Files that are being followed have settled after this long without a new one.
const QUIET: Duration = Duration::from_secs(5);

/// Spilled changes are tried this often even if nothing has happened, so that they expire.
const BETWEEN_RETRIES: Duration = Duration::from_secs(3_600);
/// Under `--follow`, those retries take at most a fifth of the time.
const REST_PER_RETRY: u32 = 4;

pub struct Resting {
    input_at: Instant,
    caught_up_at: Option<Instant>,
    /// Something was read or resolved since the spilled changes were last tried.
    wants_retry: bool,
    /// The same, since the input last settled.
    wants_settling: bool,
    /// The same, since the severe letters were last looked at.
    wants_review: bool,
    review_at: Instant,
    rested_at: Instant,
    settled_at: Instant,
}

impl Resting {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            input_at: now,
            caught_up_at: None,
            wants_retry: true,
            wants_settling: true,
            wants_review: true,
            review_at: now,
            rested_at: now,
            settled_at: now,
        }
    }

    pub fn saw_input(&mut self) {
        (self.input_at, self.wants_settling, self.wants_review) = (Instant::now(), true, true);
    }

    pub fn saw_the_end(&mut self) {
        self.caught_up_at = Some(Instant::now());
    }

    pub fn saw_resolved(&mut self, changes: u64) {
        self.wants_retry |= changes > 0;
        self.wants_settling |= changes > 0;
        self.wants_review |= changes > 0;
    }

    /// Waiting changes have met that were apart when they were last tried.
    pub fn saw_moves(&mut self) {
        (self.wants_retry, self.wants_settling) = (true, true);
    }

    /// Whether the source has lately had nothing more to give.
    pub fn is_caught_up(&self) -> bool {
        self.caught_up_at.is_some_and(|at| at.elapsed() < QUIET)
    }
}

impl Coordinator {
    /// Takes the next step, with nothing in flight. Says whether none was left.
    pub(super) async fn rest(&mut self) -> Result<bool, Fault> {
        let is_unhurried = self.mode == Mode::Follow && !self.serving.awaits_source();
        if self.join_tied_tables().await? || self.review(is_unhurried).await? {
            return Ok(false);
        }
        if !self.holding.has_changes() && self.spilled.is_empty() {
            return Ok(true);
        }
        let (began, resting) = (Instant::now(), &mut self.resting);
        if !self.spilled.is_empty()
            && (resting.wants_retry || began > resting.rested_at + BETWEEN_RETRIES)
        {
            if !is_unhurried || began >= resting.rested_at {
                resting.wants_retry = false;
                self.retry_waiting(|_| true, Signal::default()).await?;
                self.resting.rested_at = Instant::now() + REST_PER_RETRY * began.elapsed();
            }
            return Ok(false);
        }
        if !resting.wants_settling {
            return Ok(true);
        }
        let settled = if !is_unhurried || resting.input_at.elapsed() >= QUIET {
            resting.wants_settling = false;
            if is_unhurried { Settled::Quiet } else { Settled::Wholly }
        } else if resting.settled_at.elapsed() >= QUIET {
            Settled::Listed
        } else {
            return Ok(false);
        };
        resting.settled_at = began;
        let has_deletes = |filed: &Filed| {
            filed.letters.total().groups().any(|(_, reason, _)| reason == Reason::CascadeWaits)
        };
        self.retry_waiting(has_deletes, Signal { settled, thorough: true, ..Signal::default() })
            .await?;
        Ok(false)
    }

    /// Looks at the severe letters if that is due, and says whether it was.
    async fn review(&mut self, is_unhurried: bool) -> Result<bool, Fault> {
        let began = Instant::now();
        if (is_unhurried && began < self.resting.review_at)
            || !std::mem::take(&mut self.resting.wants_review)
        {
            return Ok(false);
        }
        // A letter holds its change as it was before a user's step, which may give it another key.
        let is_possible = self.parts.is_ordered && self.parts.steps.is_empty();
        if !is_possible || self.checkpoint.head.tally.total().letters(Tag::Severe) == 0 {
            return Ok(false);
        }
        self.supersede_outdated().await?;
        self.resting.review_at = Instant::now() + QUIET.max(REST_PER_RETRY * began.elapsed());
        Ok(true)
    }

    /// Tries the chosen spilled files, and then all that waits in memory.
    async fn retry_waiting(
        &mut self,
        chosen: fn(&Filed) -> bool,
        signal: Signal,
    ) -> Result<(), Fault> {
        let files =
            self.spilled.extract_if(.., |filed| chosen(filed)).map(|filed| filed.file).collect();
        self.reopen(files, &Filter::default(), Treatment::Replay, signal.clone()).await?;
        self.send_signal(Signal { thorough: true, ..signal }).await;
        self.drain().await
    }
}
