//! The head of a checkpoint: the pipeline's stateful steps, and the segments that hold their state.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Mark, Plan};
use crate::beam::engine::time::{self, Time};
use crate::beam::{Error, ErrorKind};

/// Of the head, and of what each operator puts in a segment.
const VERSION: u32 = 1;
/// Fewer segments than this are not worth merging.
const MERGED_AT_ONCE: usize = 8;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    version: u32,
    /// Random. Places of output know the state by it.
    pub id: String,
    /// The clock at the start of the first run, or of the first since the input last ended.
    pub began: u64,
    pub has_ended: bool,
    pub steps: BTreeMap<String, StepRecord>,
    /// Oldest first.
    pub segments: Vec<SegmentRecord>,
    pub counters: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepRecord {
    kind: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shapes: Vec<String>,
    pub cut: Moment,
    /// For a source, the time that it goes on at.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumes: Option<Moment>,
    /// For a step that publishes, see [`Mark::number`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<u64>,
    /// Output that this checkpoint covers, and that may not have been published yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unpublished: Vec<String>,
}

/// A time and a step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Moment(u64, u64);

impl From<Time> for Moment {
    fn from(time: Time) -> Self {
        Self(time::public(time), time as u64)
    }
}

impl From<Moment> for Time {
    fn from(Moment(time, step): Moment) -> Self {
        time::first_step(time) | Self::from(step)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SegmentRecord {
    pub name: String,
    pub bytes: u64,
}

impl Head {
    pub fn new(plan: &Plan) -> Self {
        let steps = plan.steps.iter().map(|(name, step)| {
            let (kind, shapes) = (step.saved.kind(), step.shapes.clone());
            (name.clone(), StepRecord { kind, shapes, ..StepRecord::default() })
        });
        Self {
            version: VERSION,
            id: format!("{:016x}", fastrand::u64(..)),
            began: 0,
            has_ended: true,
            steps: steps.collect(),
            segments: Vec::new(),
            counters: BTreeMap::new(),
        }
    }

    /// Notes that a run starts. `began` rises by a second at least, whatever the clock does.
    pub fn begin(&mut self) {
        if std::mem::take(&mut self.has_ended) {
            self.began = time::clock().max(self.began.saturating_add(1000));
        }
    }

    pub fn mark<'a>(&'a self, step: &'a str) -> Mark<'a> {
        let StepRecord { mark, unpublished, .. } = &self.steps[step];
        Mark { state: &self.id, step, number: mark.unwrap_or(0), tokens: unpublished }
    }

    /// Reads a stored head, and refuses one that the pipeline does not fit.
    pub fn admit(stored: serde_json::Value, plan: &Plan, location: &str) -> Result<Self, Error> {
        let invalid = |reason: String| Error::new(ErrorKind::Invalid, reason);
        if let Some(version) = stored["version"].as_u64().filter(|&it| it > VERSION.into()) {
            return Err(invalid(format!(
                "the checkpoint in {location} has format {version}, which this release cannot \
                 read; use a newer release"
            )));
        }
        let head: Self = serde_json::from_value(stored).map_err(|error| {
            invalid(format!(
                "the checkpoint in {location} cannot be read: {error}. Restore it, or start anew \
                 with another state path"
            ))
        })?;
        let gone = head.steps.keys().filter(|name| !plan.steps.contains_key(*name));
        let mut misfits = Vec::from_iter(gone.map(|name| format!("step `{name}` is gone")));
        for (name, step) in &plan.steps {
            let kind = step.saved.kind();
            misfits.push(match head.steps.get(name) {
                None => format!("step `{name}` is new"),
                Some(it) if it.kind != kind => {
                    format!("step `{name}` had {}, and has {kind}", it.kind)
                }
                Some(it) if it.shapes != step.shapes => {
                    format!("step `{name}` has other fields or variants in its {kind}")
                }
                Some(_) => continue,
            });
        }
        if misfits.is_empty() {
            return Ok(head);
        }
        // A first run that failed before it saved anything may be corrected.
        if head.segments.is_empty() && head.steps.values().all(|step| step.mark.is_none()) {
            return Ok(Self { steps: Self::new(plan).steps, ..head });
        }
        Err(invalid(format!(
            "the pipeline does not fit its checkpoint in {location}: {}. Undo that change, or \
             start anew with another state path",
            misfits.join("; ")
        )))
    }

    /// Where the segments begin that should be merged now. A segment joins only those that together
    /// are about as large, so a byte is written again only a logarithmic number of times.
    pub fn merge_from(&self) -> Option<usize> {
        let (mut from, mut bytes) = (self.segments.len().checked_sub(1)?, 0);
        for (index, segment) in self.segments.iter().enumerate().rev() {
            if segment.bytes <= bytes {
                from = index;
            }
            bytes += segment.bytes;
        }
        (self.segments.len() - from >= MERGED_AT_ONCE).then_some(from)
    }
}
