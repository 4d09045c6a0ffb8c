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
