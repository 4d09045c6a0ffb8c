//! Event time: timestamps, and the windows that they fall in.
//!
//! An element is judged against the watermark at which its source emitted it, and not against the
//! moment that it reaches a worker. So what is late is the same on any number of workers.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::checkpoint::Saved;
use super::engine::Bundle;
use super::engine::time::{self, Time};
use super::{Element, PCollection, PTransform, Trigger, Triggered};

const MAX_WINDOWS_PER_ELEMENT: u64 = 10_000;

/// An element and when it happened, in milliseconds on the scale of its source's watermark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamped<T> {
    /// When it happened.
    pub timestamp: u64,
    /// The element.
    pub value: T,
}

impl<T> Timestamped<T> {
    /// `value`, which happened at `timestamp`.
    pub fn new(timestamp: u64, value: T) -> Self {
        Self { timestamp, value }
    }
}

/// A span of event time. It closes when the watermark reaches its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Window {
    /// Its first millisecond.
    pub start: u64,
    /// The first millisecond after it.
    pub end: u64,
}

impl Window {
    /// All of time. It closes when the input ends.
    pub(super) const GLOBAL: Self = Self { start: 0, end: u64::MAX };

    /// The last time at which an element may join it, and the time of its results.
    pub(super) fn closes(self) -> Time {
        if self.end == u64::MAX { time::END } else { time::last_step(self.end.saturating_sub(1)) }
    }
}

/// An element or a result, and its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Windowed<T> {
    /// The window.
    pub window: Window,
    /// The element.
    pub value: T,
}

impl<T> Windowed<T> {
    /// Another value in the same window.
    pub fn map<U>(self, function: impl FnOnce(T) -> U) -> Windowed<U> {
        Windowed { window: self.window, value: function(self.value) }
    }
}

/// Elements in windows that are still open. Grouping it groups within each window.
#[derive(Clone)]
pub struct WindowedCollection<T> {
    pub(super) elements: PCollection<Windowed<T>>,
    /// Whether overlapping windows of one key merge, as sessions do.
    pub(super) merges: bool,
}

impl<T: Element> WindowedCollection<T> {
    /// Adds a transform that reads this collection.
    pub fn apply<X: PTransform<Self>>(&self, name: &str, transform: X) -> X::Output {
        self.elements.pipeline().apply_to(self.clone(), name, transform)
    }

    /// Each element once for each of its windows.
    pub fn elements(&self) -> &PCollection<Windowed<T>> {
        &self.elements
    }
}

/// The tagged outputs of [`WindowInto`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Windowing<T> {
    /// What came while its window was open.
    pub on_time: WindowedCollection<T>,
    /// The rest, once for each window that it missed.
    pub late: PCollection<Windowed<Timestamped<T>>>,
}

/// Puts elements in windows by their timestamps.
///
/// ```
/// # use spanferry::beam::*;
/// # use std::time::Duration;
/// let count = |start, value| Windowed { window: Window { start, end: start + 1000 }, value };
/// TestPipeline::assert_elements([count(0, 2), count(1000, 1)], |pipeline| {
///     let clicks = TestStream::new()
///         .emit([Timestamped::new(10, 'a'), Timestamped::new(900, 'b')])
///         .advance_to(1000)
///         .emit([Timestamped::new(1200, 'c'), Timestamped::new(20, 'd')]); // 'd' is late
///     let seconds = WindowInto::fixed(Duration::from_secs(1));
///     let windows = pipeline.apply("clicks", clicks).apply("seconds", seconds);
///     windows.on_time.apply("count", Count::globally())
/// });
/// ```
#[derive(Clone, Copy, Debug)]
pub struct WindowInto {
    size: u64,
    /// None for sessions.
    period: Option<u64>,
}

impl WindowInto {
    /// Windows of one size that follow each other, from time 0.
    pub fn fixed(size: Duration) -> Self {
        Self::sliding(size, size)
    }

    /// Windows of one size that start every `period`. Those that would start before time 0 start there.
    pub fn sliding(size: Duration, period: Duration) -> Self {
        Self { size: milliseconds(size), period: Some(milliseconds(period)) }
    }

    /// For each key, a window that lasts until `gap` has passed without an element. Without a
    /// trigger, an element behind the watermark is late, since it could belong to a closed session.
    pub fn sessions(gap: Duration) -> Self {
        Self { size: milliseconds(gap), period: None }
    }

    /// Adds allowed lateness, or early and late panes.
    pub fn triggering(self, trigger: Trigger) -> Triggered {
        Triggered(self, trigger)
    }

    fn mistake(self) -> Option<String> {
        let period = self.period.unwrap_or(self.size);
        if self.size == 0 || period == 0 {
            Some("sizes, periods and gaps are at least a millisecond".to_owned())
        } else if period > self.size {
            Some("a period longer than the size would leave elements in no window".to_owned())
        } else if self.size / period > MAX_WINDOWS_PER_ELEMENT {
            Some(format!("an element may be in at most {MAX_WINDOWS_PER_ELEMENT} windows"))
        } else {
            None
        }
    }

    fn kind(self, trigger: Option<Trigger>) -> String {
        let panes = match trigger {
            None => "",
            Some(trigger) if trigger.accumulates => " with accumulating panes",
            Some(_) => " with discarding panes",
        };
        match self.period {
            None => format!("sessions with a gap of {} ms{panes}", self.size),
            Some(period) => format!("windows of {} ms every {period} ms{panes}", self.size),
        }
    }

    /// Hands `place` each window of the element.
    fn assign<T: Clone>(
        self,
        element: Timestamped<T>,
        mut place: impl FnMut(Window, Timestamped<T>),
    ) {
        let timestamp = element.timestamp;
        let start = self.period.map_or(timestamp, |period| timestamp - timestamp % period);
        let latest = Window { start, end: start.saturating_add(self.size) };
        if let Some(period) = self.period {
            let mut back = period;
            while back < self.size - (timestamp - start) {
                let end = start.saturating_add(self.size - back);
                place(Window { start: start.saturating_sub(back), end }, element.clone());
                back = back.saturating_add(period);
            }
        }
        place(latest, element);
    }
}

pub(super) fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

impl<T: Element> PTransform<PCollection<Timestamped<T>>> for WindowInto {
    type Output = Windowing<T>;

    fn expand(self, input: PCollection<Timestamped<T>>) -> Windowing<T> {
        self.sort(&input, None, ["on_time", "late"])
    }
}

impl WindowInto {
    /// Parts the elements whose windows have not expired from the rest, in outputs of these names.
    pub(super) fn sort<T: Element>(
        self,
        input: &PCollection<Timestamped<T>>,
        trigger: Option<Trigger>,
        [kept, dropped]: [&'static str; 2],
    ) -> Windowing<T> {
        if let Some(mistake) = self.mistake() {
            input.pipeline().reject(mistake);
        }
        let (merges, is_fixed) = (self.period.is_none(), self.period == Some(self.size));
        let ports = input.per_bundle(move |time, elements, out| {
            let (mut on_time, mut late) = (Vec::with_capacity(elements.len()), Vec::new());
            // Neighbours mostly share a fixed window, so the last one that was on time is tried first.
            let mut last = Window { start: 0, end: 0 };
            for element in elements {
                if (last.start..last.end).contains(&element.timestamp) {
                    on_time.push(Windowed { window: last, value: element.value });
                    continue;
                }
                self.assign(element, |window, element| {
                    let is_late = match trigger {
                        Some(trigger) => trigger.expires(window) < time,
                        None if merges => window.start < time::public(time),
                        None => window.closes() < time,
                    };
                    if is_late {
                        late.push(Windowed { window, value: element });
                    } else {
                        last = if is_fixed { window } else { last };
                        on_time.push(Windowed { window, value: element.value });
                    }
                });
            }
            out.bundle(0, time, Bundle::of(on_time));
            out.bundle(1, time, Bundle::of(late));
            Ok(())
        });
        // It has no entries, but those of the groupings after it hold only for these windows.
        let ports = ports.saves(Saved::on_first_worker(self.kind(trigger)));
        let on_time = WindowedCollection { elements: ports.output(Some(kept)), merges };
        Windowing { on_time, late: ports.output(Some(dropped)) }
    }
}

/// Lets the results of a windowed grouping be grouped again in the windows that they have. An
/// element whose window has closed ends the run.
///
/// ```
/// # use spanferry::beam::*;
/// # use std::time::Duration;
/// let users = Windowed { window: Window { start: 0, end: 1000 }, value: 2 };
/// TestPipeline::assert_elements([users], |pipeline| {
///     let visits = Create::of(['a', 'b', 'a'].map(|user| Timestamped::new(5, user)));
///     let seconds = WindowInto::fixed(Duration::from_secs(1));
///     let users = pipeline.apply("visits", visits).apply("seconds", seconds).on_time.apply("users", Distinct);
///     users.apply("again", KeepWindows).apply("count", Count::globally())
/// });
/// ```
pub struct KeepWindows;

impl<T: Element> PTransform<PCollection<Windowed<T>>> for KeepWindows {
    type Output = WindowedCollection<T>;

    fn expand(self, input: PCollection<Windowed<T>>) -> WindowedCollection<T> {
        let ports = input.per_bundle(|time, elements, out| {
            if let Some(closed) = elements.iter().find(|element| element.window.closes() < time) {
                let Window { start, end } = closed.window;
                return Err(format!("the window from {start} to {end} has closed").into());
            }
            out.bundle(0, time, Bundle::of(elements));
            Ok(())
        });
        WindowedCollection { elements: ports.output(None), merges: false }
    }
}
