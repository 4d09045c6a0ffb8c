//! How long Spanner has kept a call waiting.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::beam::lock;
use crate::model::Timestamp;

#[derive(Default)]
pub struct Silence(Mutex<Calls>);

#[derive(Default)]
struct Calls {
    /// When each call in flight began, by a number that counts up.
    began: BTreeMap<u64, Timestamp>,
    count: u64,
    /// When a call began that was never answered, unless another has been since.
    unanswered: Option<Timestamp>,
}

/// A call in flight. If it is only dropped, it proves nothing.
pub struct Awaited<'a>(&'a Silence, u64);

impl Silence {
    pub fn begin(&self, now: Timestamp) -> Awaited<'_> {
        let calls = &mut *lock(&self.0);
        calls.count += 1;
        calls.began.insert(calls.count, now);
        Awaited(self, calls.count)
    }

    pub fn since(&self) -> Option<Timestamp> {
        let calls = lock(&self.0);
        calls.began.values().next().into_iter().chain(&calls.unanswered).min().copied()
    }
}

impl Awaited<'_> {
    /// A wait goes on from one attempt to the next, until something is answered.
    pub fn end(self, is_answered: bool) {
        let calls = &mut *lock(&self.0.0);
        let began = calls.unanswered.or(calls.began.get(&self.1).copied());
        calls.unanswered = began.filter(|_| !is_answered);
    }
}

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        lock(&self.0.0).began.remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lasts_from_the_oldest_call_and_through_attempts_until_an_answer() {
        let (silence, at) = (Silence::default(), |seconds| Timestamp::new(seconds, 0));
        drop(silence.begin(at(0)));
        assert_eq!(silence.since(), None);
        let stuck = silence.begin(at(1));
        silence.begin(at(2)).end(true);
        assert_eq!(silence.since(), Some(at(1)));
        stuck.end(false);
        silence.begin(at(3)).end(false);
        let last = silence.begin(at(4));
        assert_eq!(silence.since(), Some(at(1)));
        last.end(true);
        assert_eq!(silence.since(), None);
    }
}
