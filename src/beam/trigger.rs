//! Triggers: when a window's results come, beside the moment that the watermark reaches its end.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::engine::time::Time;
use super::window::milliseconds;
use super::{Element, PCollection, PTransform, Timestamped, Window, WindowInto, Windowed};

/// When a window gives a pane. One is always due when the watermark reaches the window's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trigger {
    pub(super) early: Option<Firing>,
    pub(super) late: Firing,
    pub(super) lateness: u64,
    pub(super) accumulates: bool,
}

/// A rule for early or late panes, which holds again after each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Firing {
    /// When this many elements have come since the last pane: `AfterPane.elementCountAtLeast`.
    AfterCount(u64),
    /// This long, by the clock, after the first element since the last pane:
    /// `AfterProcessingTime.pastFirstElementInPane`.
    AfterDelay(Duration),
}

impl Trigger {
    /// No early panes and no lateness. Each pane has only what came since the one before.
    pub fn after_watermark() -> Self {
        Self { early: None, late: Firing::AfterCount(1), lateness: 0, accumulates: false }
    }

    /// Gives panes before the watermark reaches the window's end.
    #[must_use]
    pub fn early(mut self, firing: Firing) -> Self {
        self.early = Some(firing);
        self
    }

    /// Sets when late elements give a pane; by default each does.
    #[must_use]
    pub fn late(mut self, firing: Firing) -> Self {
        self.late = firing;
        self
    }

    /// Keeps a window until the watermark is this far past its end. Elements that no pane has had by
    /// then make a last one.
    #[must_use]
    pub fn allowed_lateness(mut self, lateness: Duration) -> Self {
        self.lateness = milliseconds(lateness);
        self
    }

    /// Has each pane hold all of the window's elements so far.
    #[must_use]
    pub fn accumulating(mut self) -> Self {
        self.accumulates = true;
        self
    }

    /// The last time at which an element may join `window`.
    pub(super) fn expires(self, window: Window) -> Time {
        Window { end: window.end.saturating_add(self.lateness), ..window }.closes()
    }
}

/// How a pane stands to the watermark's reaching its window's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Timing {
    /// Before it.
    Early,
    /// At it. It comes even if no element has since the last early pane.
    OnTime,
    /// After it.
    Late,
}

/// Which of a key's results in a window this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Pane {
    /// From 0. A session that grows or merges is a new window, and starts again.
    pub index: u64,
    /// Why it came.
    pub timing: Timing,
    /// It came as the window expired. A window that has nothing new by then gives no such pane.
    pub is_last: bool,
}

impl Pane {
    /// That of a window without a trigger.
    pub(super) const ONLY: Self = Self { index: 0, timing: Timing::OnTime, is_last: true };
}

/// A result of grouping a [`TriggeredCollection`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Paned<T> {
    /// The window.
    pub window: Window,
    /// The pane.
    pub pane: Pane,
    /// The result.
    pub value: T,
}

/// Elements in windows that have not expired. Grouping it gives a result for each pane.
#[derive(Clone)]
pub struct TriggeredCollection<T> {
    pub(super) elements: PCollection<Windowed<T>>,
    pub(super) merges: bool,
    pub(super) trigger: Trigger,
}

impl<T: Element> TriggeredCollection<T> {
    /// Adds a transform that reads this collection.
    pub fn apply<X: PTransform<Self>>(&self, name: &str, transform: X) -> X::Output {
        self.elements.pipeline().apply_to(self.clone(), name, transform)
    }
}

/// The tagged outputs of [`Triggered`].
#[derive(Clone)]
#[non_exhaustive]
pub struct Triggering<T> {
    /// What came on time, or within the allowed lateness.
    pub kept: TriggeredCollection<T>,
    /// The rest, once for each window that it missed.
    pub dropped: PCollection<Windowed<Timestamped<T>>>,
}

/// Puts elements in windows that have a trigger. Made by [`WindowInto::triggering`].
///
/// ```
/// # use spanferry::beam::*;
/// # use std::time::Duration;
/// TestPipeline::assert_elements([(Timing::OnTime, 1), (Timing::Late, 2)], |pipeline| {
///     let clicks = TestStream::new()
///         .emit([Timestamped::new(10, 'a')])
///         .advance_to(1000)
///         .emit([Timestamped::new(20, 'b')]);
///     let trigger = Trigger::after_watermark().allowed_lateness(Duration::from_secs(5)).accumulating();
///     let seconds = WindowInto::fixed(Duration::from_secs(1)).triggering(trigger);
///     let counts = pipeline.apply("clicks", clicks).apply("seconds", seconds).kept.apply("count", Count::globally());
///     counts.apply("timing", Map::new(|count: Paned<u64>| (count.pane.timing, count.value)))
/// });
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Triggered(pub(super) WindowInto, pub(super) Trigger);

impl<T: Element> PTransform<PCollection<Timestamped<T>>> for Triggered {
    type Output = Triggering<T>;

    fn expand(self, input: PCollection<Timestamped<T>>) -> Triggering<T> {
        let Self(windows, trigger) = self;
        if [trigger.early, Some(trigger.late)].contains(&Some(Firing::AfterCount(0))) {
            input.pipeline().reject("a pane comes after at least one element");
        }
        let sorted = windows.sort(&input, Some(trigger), ["kept", "dropped"]);
        let (elements, merges) = (sorted.on_time.elements, sorted.on_time.merges);
        Triggering { kept: TriggeredCollection { elements, merges, trigger }, dropped: sorted.late }
    }
}
