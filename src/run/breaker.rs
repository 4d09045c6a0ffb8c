//! Stops the input when severe letters come too fast, so that one new column cannot dead-letter a
//! whole table overnight.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(60);

pub struct Breaker {
    /// Letters within the window; 0 is no limit.
    limit: u64,
    recent: VecDeque<(Instant, u64)>,
    /// The letters that tripped it.
    pub tripped: Option<u64>,
}

impl Breaker {
    pub fn new(limit: u64) -> Self {
        Self { limit, recent: VecDeque::new(), tripped: None }
    }

    pub fn count(&mut self, severe: u64, now: Instant) {
        if severe == 0 || self.limit == 0 {
            return;
        }
        self.recent.retain(|(at, _)| now.duration_since(*at) < WINDOW);
        self.recent.push_back((now, severe));
        let letters = self.recent.iter().map(|(_, letters)| letters).sum();
        if letters > self.limit {
            self.tripped = Some(letters);
        }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.limit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_letters_of_the_last_minute_trip_it() {
        let (mut breaker, start) = (Breaker::new(10), Instant::now());
        breaker.count(10, start);
        breaker.count(10, start + WINDOW);
        assert_eq!(breaker.tripped, None);
        breaker.count(1, start + WINDOW + Duration::from_secs(1));
        assert_eq!(breaker.tripped, Some(11));
    }
}
