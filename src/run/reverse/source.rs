//! The way back's source: the change stream, and a watch on all that could make it untrue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::lookout::Lookout;
use super::saved::Saved;
use super::{Inspection, WayBack};
use crate::db::driver::LogPosition;
use crate::db::stream::CommitTime;
use crate::model::{Change, ErrorClass, Fault, Timestamp, Version, WaitKind};
use crate::run::error::JobError;
use crate::sink::rollback::{RollbackError, Shard, is_left};
use crate::source::change_stream::{Commit, Reader, StreamError};
use crate::source::{Context, Draft, Feedback, Progress, Resume, Slice, Source};

const FILLING_TIME: Duration = Duration::from_millis(100);
/// Each partition has a heartbeat every second.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
const BETWEEN_INSPECTIONS: Duration = Duration::from_secs(10);
/// Inspections take at most a tenth of the time.
const REST_PER_INSPECTION: u32 = 10;

/// What a request asks of the source.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Command {
    /// The sides were found equal after so many notices.
    Verified { noticed: u64 },
}

pub struct Reverse {
    way: Arc<WayBack>,
    reader: Reader,
    /// As of the finished slices.
    saved: Saved,
    /// The frontier after each slice in flight, or after the empty ones that followed it.
    ends: VecDeque<CommitTime>,
    /// When the oldest of those slices got its turn.
    writing_since: Instant,
    /// Spanner's time when the run began. A batch run reads no further.
    goal: CommitTime,
    follows: bool,
    /// One for each shard, with why it cannot read.
    lookouts: Vec<(Lookout, Option<String>)>,
    /// Where their logs ended once a batch run had written all.
    heads: Option<Vec<LogPosition>>,
    /// Their positions in the checkpoint that is being saved.
    saving: Vec<LogPosition>,
    inspecting: Option<AbortOnDropHandle<Result<Inspection, Fault>>>,
    /// When the last inspection began, and when the next is due.
    inspected: (Instant, Instant),
    /// What the last one found.
    problems: Vec<String>,
    retention_seconds: u32,
    /// The stream's outage, until it gives a record again.
    outage: Option<String>,
    /// Since when it has been asked for one in vain.
    silent_since: Option<Instant>,
    /// What ended a slice early, for the next call.
    failure: Option<Fault>,
    /// What ends the run once a checkpoint has its notice. The next run might not see the cause.
    halt: Option<Fault>,
    /// How many things had been noticed in the checkpoint that is being saved, and in the last one.
    noticed: (u64, u64),
}

fn name(shard: &Shard) -> String {
    shard.name.clone().unwrap_or_default()
}

impl Reverse {
    /// `logs` are the positions at which the way there ended.
    pub async fn open(
        way: Arc<WayBack>,
        context: Context,
        logs: Vec<(Option<String>, LogPosition)>,
    ) -> Result<Self, Fault> {
        let (mut saved, began) = (Saved::read(context.position.as_ref())?, Instant::now());
        let inspection = way.inspect().await?;
        if way.unwatched(&inspection, &saved).is_empty() {
            way.refuse(&inspection, &saved)?;
        }
        way.sink.claim(&saved.job).await?;
        let mut lookouts = Vec::new();
        for (shard, held) in way.sink.shards().iter().zip(way.sink.positions()) {
            let (commits, through) = saved.written.get(&name(shard)).copied().unwrap_or_default();
            if held.commits < commits || held.through < through {
                let place = shard.place("the old database");
                saved.through = saved.through.min(held.through).max(saved.start);
                saved.notice(format!("{place} went back in time, and its changes were sent again"));
            }
            let first = logs.iter().find(|(name, _)| *name == shard.name).map(|(_, it)| it.clone());
            let position = saved.logs.entry(name(shard)).or_insert(first.unwrap_or_default());
            lookouts.push((Lookout::start(shard.driver.clone(), position.clone()), None));
        }
        let (goal, stream) = (way.stream.now().await?, way.stream.name().to_owned());
        let retention_seconds = inspection.stream.as_ref().map_or(0, |it| it.retention_seconds);
        if goal.seconds_since(saved.through) > retention_seconds.into() {
            let cause = format!("it keeps them for {retention_seconds} s");
            return Err(StreamError::Lost { stream, from: saved.through, cause }.into());
        }
        let mut source = Self {
            reader: Reader::after(way.stream.clone(), saved.through),
            follows: context.follow,
            inspected: (began, began),
            ends: VecDeque::new(),
            writing_since: began,
            saving: Vec::new(),
            problems: Vec::new(),
            heads: None,
            inspecting: None,
            outage: None,
            silent_since: None,
            failure: None,
            halt: None,
            noticed: (0, 0),
            way,
            saved,
            goal,
            lookouts,
            retention_seconds,
        };
        source.take_inspection(&inspection)?;
        Ok(source)
    }

    fn take_inspection(&mut self, inspection: &Inspection) -> Result<(), Fault> {
        if let Err(fault) = self.way.refuse(inspection, &self.saved) {
            let unwatched = self.way.unwatched(inspection, &self.saved);
            let Some(table) = unwatched.first() else { return Err(fault) };
            let notice = format!("for a time, the change stream lacked changes of `{table}`");
            self.halt(notice, fault);
            return Ok(());
        }
        self.saved.compare(&inspection.routes.schema);
        let problems = self.way.problems(inspection, &self.saved);
        let problems = Vec::from_iter(problems.iter().map(ToString::to_string));
        problems
            .iter()
            .filter(|it| !self.problems.contains(it))
            .for_each(|it| tracing::warn!("{it}"));
        self.problems = problems;
        self.retention_seconds = inspection.stream.as_ref().map_or(0, |it| it.retention_seconds);
        let rest = BETWEEN_INSPECTIONS.max(REST_PER_INSPECTION * self.inspected.0.elapsed());
        self.inspected.1 = Instant::now() + rest;
        Ok(())
    }

    fn halt(&mut self, notice: String, fault: Fault) {
        self.saved.notice(notice);
        self.halt = Some(fault);
    }

    /// Takes in what the lookouts and the inspections have found.
    async fn look(&mut self) -> Result<(), Fault> {
        for (shard, (lookout, failure)) in self.way.sink.shards().iter().zip(&mut self.lookouts) {
            let (seen, place) = (lookout.take(), shard.place("the old database"));
            for table in &seen.written {
                self.saved.notice(format!("something else wrote to `{table}` in {place}"));
            }
            for table in &seen.rewritten {
                self.saved.notice(format!("DDL may have changed values of `{table}` in {place}"));
            }
            if let Some(cause) = seen.gap {
                self.saved.notice(format!("others may have written to {place} unseen: {cause}"));
            }
            if seen.is_altered {
                self.inspected.1 = Instant::now();
            }
            self.saved.logs.insert(name(shard), seen.position);
            *failure = seen.failure.map(|it| format!("others may write to {place} unseen: {it}"));
        }
        if let Some(task) = self.inspecting.take_if(|task| task.is_finished()) {
            match task.await.map_err(|_| JobError::Interrupted)? {
                Ok(inspection) => self.take_inspection(&inspection)?,
                // The sink or the reader tells of an outage.
                Err(fault) if fault.class() == ErrorClass::Unavailable => {
                    self.inspected.1 = Instant::now() + BETWEEN_INSPECTIONS;
                }
                Err(fault) => return Err(fault),
            }
        }
        if self.inspecting.is_none() && self.inspected.1 <= Instant::now() {
            let way = self.way.clone();
            self.inspected.0 = Instant::now();
            let task = tokio::spawn(async move { way.inspect().await });
            self.inspecting = Some(AbortOnDropHandle::new(task));
        }
        Ok(())
    }

    /// Whether all that others wrote before this run's last commit has been noticed, if it can be.
    async fn has_looked_out(&mut self) -> Result<bool, Fault> {
        let shards = self.way.sink.shards();
        let heads = match &self.heads {
            Some(heads) => heads,
            None => {
                let heads = futures::future::try_join_all(shards.iter().map(|it| it.driver.head()));
                self.heads.insert(heads.await?)
            }
        };
        Ok(shards.iter().zip(heads).zip(&self.lookouts).all(|((shard, head), (_, failure))| {
            let position = self.saved.logs.get(&name(shard));
            failure.is_some() || position.is_some_and(|it| shard.driver.reaches(it, head))
        }))
    }

    async fn fill(&mut self, draft: &mut Draft) -> Result<(), Fault> {
        let (until, place) = (Instant::now() + FILLING_TIME, Arc::from(""));
        while draft.has_room() && (self.follows || self.reader.frontier() < self.goal) {
            let Ok(commits) = timeout_at(until, self.reader.advance()).await else {
                // After a slice with work, the job may be slow to ask again.
                let since = self.silent_since.unwrap_or(until);
                self.silent_since = draft.slice.work.is_empty().then_some(since);
                break;
            };
            for Commit { at, changes } in commits? {
                for ((shape, logged), number) in changes.into_iter().zip(1..) {
                    if is_left(&self.way.leave, &shape.table) {
                        continue;
                    }
                    let version = Version::logged(0, at.0, number);
                    let change = Change::new(logged.op, version, logged.row, number);
                    draft.add(&shape, &place, [Change { before: logged.before, ..change }]);
                }
            }
            (self.outage, self.silent_since) = (None, None);
            if Instant::now() >= until {
                break;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Source for Reverse {
    async fn next(&mut self, weight: usize) -> Result<Slice, Fault> {
        let mut draft = Draft::new(0, weight);
        if self.halt.is_none() {
            self.look().await?;
        }
        if self.halt.is_some() {
            tokio::time::sleep(FILLING_TIME).await;
            let is_saved = self.noticed.1 == self.saved.noticed;
            return self.halt.take_if(|_| is_saved).map_or(Ok(draft.slice), Err);
        }
        if self.failure.is_none() {
            self.failure = self.fill(&mut draft).await.err();
        }
        let (mut slice, frontier) = (draft.slice, self.reader.frontier());
        if !slice.work.is_empty() {
            if self.ends.is_empty() {
                self.writing_since = Instant::now();
            }
            self.ends.push_back(frontier);
            return Ok(slice);
        }
        if let Some(fault) = self.failure.take() {
            if let Some(StreamError::Broken { at, .. }) = fault.downcast_ref() {
                self.halt(format!("the change stream contradicted itself at {at}"), fault);
                return Ok(slice);
            }
            self.outage = Some(fault.to_string());
            return Err(fault);
        }
        *self.ends.back_mut().unwrap_or(&mut self.saved.through) = frontier;
        slice.caught_up = frontier >= self.goal
            && (self.follows || (self.ends.is_empty() && self.has_looked_out().await?));
        Ok(slice)
    }

    fn feedback(&mut self, feedback: Feedback) -> Result<(), Fault> {
        if let Feedback::Finished(_) = feedback {
            self.saved.through = self.ends.pop_front().ok_or(JobError::Interrupted)?;
            self.writing_since = Instant::now();
        }
        Ok(())
    }

    async fn command(&mut self, command: serde_json::Value) -> Result<(), Fault> {
        let unknown = |_| RollbackError::Usage("the way back takes no such command".into());
        let Command::Verified { noticed } = serde_json::from_value(command).map_err(unknown)?;
        if noticed == self.saved.noticed {
            self.saved.notices.clear();
        }
        Ok(())
    }

    async fn close(&mut self) -> Result<(), Fault> {
        let lookouts = std::mem::take(&mut self.lookouts).into_iter();
        let positions = Vec::from_iter(lookouts.map(|(it, _)| it.saved.borrow().clone()));
        for (shard, position) in self.way.sink.shards().iter().zip(positions) {
            // The next run confirms it.
            if let Err(fault) = shard.driver.confirm(&position).await {
                tracing::debug!("{fault}");
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Resume for Reverse {
    async fn position(&mut self) -> Result<serde_json::Value, Fault> {
        let shards = self.way.sink.shards();
        let written = self.way.sink.positions().into_iter().map(|it| (it.commits, it.through));
        self.saved.written = shards.iter().map(name).zip(written).collect();
        self.noticed.0 = self.saved.noticed;
        let logs = shards.iter().map(|shard| self.saved.logs.get(&name(shard)).cloned());
        self.saving = logs.map(Option::unwrap_or_default).collect();
        Ok(self.saved.write())
    }

    async fn saved(&mut self) -> Result<(), Fault> {
        self.noticed.1 = self.noticed.0;
        for ((lookout, _), position) in self.lookouts.iter().zip(self.saving.drain(..)) {
            lookout.saved.send_replace(position);
        }
        Ok(())
    }

    fn progress(&self) -> Progress {
        let mut progress = self.saved.progress(self.retention_seconds);
        progress.lag_seconds = Some(Timestamp::now().seconds_since(self.saved.through.timestamp()));
        let failures = self.lookouts.iter().filter_map(|(_, failure)| failure.clone());
        progress.warnings.extend(self.problems.iter().cloned().chain(failures));
        let silence = self.silent_since.filter(|since| since.elapsed() > LONGEST_SILENCE);
        let cause = self.outage.as_deref().or(silence.map(|_| "the change stream sends nothing"));
        progress.waits.extend(cause.map(|cause| WaitKind::Source.because(cause)));
        progress.waits.extend(self.way.sink.trouble().map(|cause| WaitKind::Target.because(cause)));
        if !self.ends.is_empty() && self.writing_since.elapsed() > LONGEST_SILENCE {
            let cause =
                "a commit waits for the old database: it does not answer, or a row is locked";
            progress.waits.push(WaitKind::Reply.because(cause));
        }
        progress
    }
}
