//! Holds the sources of a region to one time, so that there is always a time to cut at.
//!
//! A source may run ahead into its mailbox, but an element enters the pipeline only once every other
//! source of the region has reached its time. The gate and the sources' operators are all on worker
//! 0, so nothing enters while the gate decides.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use super::Changes;
use super::plan::Region;
use crate::beam::engine::time::{self, Frontier, STEP, Time};
use crate::beam::engine::{Step, Waker};
use crate::beam::lock;

/// Which of a source's elements may enter the pipeline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Permit {
    /// Those up to this time, and those at it.
    Through(Time),
    /// Only earlier ones, since this is a cut.
    Before(Time),
    /// Any, and the end of the input too.
    #[default]
    All,
}

/// How far a source has come, and what a checkpoint would say of it at each recent time.
#[derive(Default)]
pub struct Cursor {
    pub now: Time,
    pub has_ended: bool,
    pub permit: Permit,
    /// The time of the last element that entered.
    pub entered: Option<Time>,
    /// A checkpoint waits for its position.
    pub is_wanted: bool,
    recent: VecDeque<Activity>,
    /// All that came before those, and is not saved yet.
    settled: Activity,
}

#[derive(Default)]
struct Activity {
    time: Time,
    /// An element was emitted after the last position.
    is_ahead: bool,
    kept: HashMap<Vec<u8>, Vec<u8>>,
}

impl Cursor {
    pub fn note_element(&mut self, needs_position: bool) {
        self.current().is_ahead = needs_position;
    }

    /// Sets an entry of the source's state, which now covers all that it has emitted.
    pub fn keep(&mut self, key: Vec<u8>, value: Vec<u8>) {
        let current = self.current();
        current.kept.insert(key, value);
        current.is_ahead = false;
    }

    fn current(&mut self) -> &mut Activity {
        if self.recent.back().is_none_or(|last| last.time < self.now) {
            self.recent.push_back(Activity { time: self.now, ..Activity::default() });
        }
        self.recent.back_mut().expect("one was just added")
    }

    /// Whether its position covers all that it emitted before `cut`.
    pub fn can_cut(&self, cut: Time) -> bool {
        let before = self.recent.partition_point(|activity| activity.time < cut);
        !before.checked_sub(1).map_or(&self.settled, |last| &self.recent[last]).is_ahead
    }

    fn settle(&mut self) {
        let is_past = |activity: &mut Activity| match self.permit {
            Permit::Through(time) | Permit::Before(time) => activity.time < time,
            Permit::All => true,
        };
        while let Some(activity) = self.recent.pop_front_if(is_past) {
            self.settled.is_ahead = activity.is_ahead;
            self.settled.kept.extend(activity.kept);
        }
    }

    pub fn save(&mut self, changes: &mut Changes) -> Step {
        self.settle();
        self.settled.kept.drain().try_for_each(|(key, value)| changes.put_encoded(&key, &value))
    }
}

/// A source's mailbox, whatever its elements.
pub trait Lane: Send {
    fn cursor(&mut self) -> &mut Cursor;
}

pub struct Inlet {
    pub node: usize,
    pub lane: Arc<Mutex<dyn Lane>>,
    pub waker: Waker,
}

impl Inlet {
    fn with<T>(&self, work: impl FnOnce(&mut Cursor) -> T) -> T {
        work(lock(&self.lane).cursor())
    }
}

pub struct Gate {
    region: Region,
    inlets: Vec<Inlet>,
    /// The time that the sources hold.
    open: Time,
    /// Where it stays shut until the workers have saved their state.
    cut: Option<Time>,
    /// The last cut that was taken, and the last that is durable.
    taken: Time,
    durable: Time,
    /// Every source has ended, and the end of time has been let through.
    pub has_ended: bool,
}

impl Gate {
    pub fn new(region: Region, inlets: Vec<Inlet>, at: Time) -> Self {
        Self { region, inlets, open: at, cut: None, taken: at, durable: at, has_ended: false }
    }

    /// Opens as far as it may, and shuts at a cut if one is due and can be had. It says whether the
    /// region's end waits for a checkpoint.
    pub fn steer(&mut self, is_due: bool) -> bool {
        if self.cut.is_some() {
            return false;
        }
        self.align(is_due);
        let (earliest, end) = (self.earliest(), self.after_all());
        // What is deferred must be durable before the end of time lets it go.
        let awaits_checkpoint = earliest.is_none() && self.region.defers && self.durable < end;
        let limit = earliest.or(awaits_checkpoint.then_some(end)).filter(|_| !self.region.is_side);
        let Some(limit) = limit else {
            self.has_ended = earliest.is_none();
            self.cut = (is_due && self.has_ended).then_some(end);
            self.permit(Permit::All, false);
            return false;
        };
        self.cut = if is_due { self.latest_cut(limit) } else { None };
        self.open = self.cut.unwrap_or_else(|| self.open.max(self.leave_room_to_cut(limit)));
        let permit = self.cut.map_or(Permit::Through(self.open), Permit::Before);
        self.permit(permit, is_due && self.cut.is_none());
        awaits_checkpoint
    }

    pub fn is_drained(&self, frontier: Frontier) -> bool {
        match (self.cut, frontier.0) {
            (Some(cut), Some(reached)) => !self.has_ended && reached >= cut,
            (cut, _) => cut.is_some(),
        }
    }

    /// Opens again. It gives the cut, and the time at which each source's node would go on.
    pub fn reopen(&mut self) -> (Time, Vec<(usize, Time)>) {
        let cut = self.cut.take().unwrap_or(self.open);
        self.taken = cut;
        // A source that idles at time 9 behind a cut at 5 goes on at 9: its position is after its
        // move there, so a later run would not repeat that.
        let resumes = |cursor: &mut Cursor| {
            let next = cursor.recent.front().map_or(cursor.now, |activity| activity.time);
            cut.max(time::first_step(time::public(next)))
        };
        (cut, self.inlets.iter().map(|inlet| (inlet.node, inlet.with(resumes))).collect())
    }

    /// The last cut is durable. It gives the frontier that this covers.
    pub fn committed(&mut self) -> Frontier {
        self.durable = self.taken;
        Frontier(Some(self.durable))
    }

    /// The time of the source that is furthest behind; none once all have ended.
    fn earliest(&self) -> Option<Time> {
        let now = |inlet: &Inlet| inlet.with(|cursor| (!cursor.has_ended).then_some(cursor.now));
        self.inlets.iter().filter_map(now).min()
    }

    fn nows(&self) -> impl Iterator<Item = Time> {
        self.inlets.iter().map(|inlet| inlet.with(|cursor| cursor.now))
    }

    /// Where a later run begins, if this one's sources have ended.
    fn after_all(&self) -> Time {
        let latest = self.nows().max().unwrap_or(0);
        if self.region.whole_times {
            time::first_step(time::public(latest).saturating_add(1))
        } else {
            latest.saturating_add(STEP)
        }
    }

    /// Brings the sources that are at the earliest time to one step of it, and for a cut to a new one.
    fn align(&self, is_due: bool) {
        let Some(earliest) = self.earliest() else { return };
        let is_level = |now: &Time| time::public(*now) == time::public(earliest);
        let mut step = self.nows().filter(is_level).max().unwrap_or(earliest);
        if is_due && !self.region.whole_times && !self.region.is_side && self.can_cut(step + STEP) {
            step += STEP;
        }
        for inlet in &self.inlets {
            inlet.with(|cursor| {
                if !cursor.has_ended {
                    cursor.now = cursor.now.max(step);
                }
            });
        }
    }

    fn can_cut(&self, cut: Time) -> bool {
        self.inlets.iter().all(|inlet| inlet.with(|cursor| cursor.can_cut(cut)))
    }

    fn latest_cut(&self, limit: Time) -> Option<Time> {
        let (mut times, mut entered) = (vec![limit], None);
        for inlet in &self.inlets {
            inlet.with(|cursor| {
                times.extend(cursor.recent.iter().map(|it| it.time).filter(|&time| time < limit));
                entered = entered.max(cursor.entered);
            });
        }
        times.sort_unstable();
        let floor = |time| time::first_step(time::public(time));
        let mut cuts =
            times.into_iter().rev().map(|it| if self.region.whole_times { floor(it) } else { it });
        // The frontier is at 0 from the start, so reaching 0 shows nothing.
        cuts.find(|&cut| cut >= self.open.max(1) && Some(cut) > entered && self.can_cut(cut))
    }

    /// Where only the start of a time can be a cut, the gate waits there until it has been one, unless
    /// an element or a position follows. A source that idles at time 7 still takes steps for the
    /// clock. If those opened the gate, no cut could be had before time 8.
    fn leave_room_to_cut(&self, limit: Time) -> Time {
        let start = time::first_step(time::public(limit));
        let is_active = |cursor: &mut Cursor| {
            cursor.recent.iter().any(|activity| (start..=limit).contains(&activity.time))
        };
        let may_wait = self.region.whole_times && self.taken < start && self.open <= start;
        if may_wait && !self.inlets.iter().any(|it| it.with(is_active)) { start } else { limit }
    }

    fn permit(&self, permit: Permit, is_wanted: bool) {
        for inlet in &self.inlets {
            let is_new = inlet.with(|cursor| {
                let is_new = std::mem::replace(&mut cursor.permit, permit) != permit;
                cursor.is_wanted = is_wanted;
                cursor.settle();
                is_new
            });
            if is_new {
                inlet.waker.wake();
            }
        }
    }
}
