//! Time as timely sees it: the public `u64`, then a step within it.
//!
//! Steps let a source that stays at one time, as a batch source does, get its budget back: the
//! frontier passes its earlier steps, while whatever waits for the whole time holds only the last.

pub type Time = u128;

/// When the results of a whole bounded collection are emitted.
pub const END: Time = Time::MAX;

/// From one step of a source to its next. The times between are the step's parts, for its splits.
pub const STEP: Time = 1 << 24;

pub fn last_part(time: Time) -> Time {
    time | (STEP - 1)
}

pub fn first_step(time: u64) -> Time {
    Time::from(time) << 64
}

pub fn last_step(time: u64) -> Time {
    first_step(time) | Time::from(u64::MAX)
}

pub fn public(time: Time) -> u64 {
    (time >> 64) as u64
}

/// Processing time: milliseconds since 1970.
pub fn clock() -> u64 {
    let elapsed = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    elapsed.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The earliest time that may still arrive; none once the input has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frontier(pub Option<Time>);

impl Frontier {
    pub fn has_passed(self, time: Time) -> bool {
        self.0.is_none_or(|earliest| earliest > time)
    }

    pub fn has_ended(self) -> bool {
        self.0.is_none()
    }
}

pub fn earliest(a: Option<Time>, b: Option<Time>) -> Option<Time> {
    a.into_iter().chain(b).min()
}

/// The hold of an operator that emits by the clock, or by some other event outside the pipeline. It
/// follows the input's frontier, and the operator emits only at a time that this has just passed. So
/// nothing is emitted while the frontier stands still, as it does at a checkpoint's cut.
#[derive(Default)]
pub struct Trail(Option<Time>);

impl Trail {
    /// Holds `time`, at which the operator may emit now.
    pub fn touch(&mut self, time: Time) {
        self.0 = earliest(self.0, Some(time));
    }

    /// The time to emit at, if there is one.
    pub fn passed(&self, frontier: Frontier) -> Option<Time> {
        self.0.filter(|&held| frontier.has_passed(held))
    }

    pub fn follow(&mut self, frontier: Frontier, is_needed: bool) {
        self.0 = self.0.zip(frontier.0).map(|(held, now)| held.max(now)).filter(|_| is_needed);
    }

    pub fn hold(&self) -> Option<Time> {
        self.0
    }
}
