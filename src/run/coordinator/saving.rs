//! Saves checkpoints: the target's record first, then new files, then the head, and only then is
//! anything removed or acknowledged.
//!
//! A save works on a copy of the head, in a task of its own, while epochs go on. Until it lands, a
//! crash finds the checkpoint before it, as if it had not been due yet. So only what reads or writes
//! the same things must wait for it: another save, and whatever lists the letters.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Coordinator;
use crate::dead_letter::{Folder, Stamp};
use crate::model::{Fault, Timestamp, WaitKind};
use crate::run::binding::Binding;
use crate::run::checkpoint::Checkpoint;
use crate::run::error::JobError;
use crate::run::feed::Feed;
use crate::run::heartbeat::Beat;
use crate::run::retries::Rewrite;
use crate::run::status::Status;

const BETWEEN_PUBLISHES: Duration = Duration::from_millis(100);
const REMOVALS_AT_ONCE: usize = 16;
/// A save that takes longer holds the source back, since all that is read meanwhile may be lost.
const LONGEST_LEAD: Duration = Duration::from_secs(20);

pub struct Saving {
    /// The last epoch that was reported, until it is saved.
    pub unsaved: Option<u64>,
    pub is_changed: bool,
    /// With the time at which it began.
    under_way: Option<(AbortOnDropHandle<Result<Save, Fault>>, Instant)>,
    saved_at: Instant,
    published_at: Instant,
}

impl Saving {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { unsaved: None, is_changed: false, under_way: None, saved_at: now, published_at: now }
    }
}

/// All that one save needs.
struct Save {
    checkpoint: Checkpoint,
    binding: Option<Binding>,
    letters: Folder,
    /// The waiting letters to write, and the last epoch that was reported.
    retries: Option<(Rewrite, u64)>,
    is_changed: bool,
    /// The source holds work back for it.
    is_awaited: bool,
    has_answers: bool,
    /// No epoch was in flight.
    is_idle: bool,
}

impl Save {
    async fn run(mut self) -> Result<Self, Fault> {
        let head = &mut self.checkpoint.head;
        let mark = head.mark;
        if let Some(binding) = &mut self.binding {
            self.is_changed |= binding.cover(head, self.is_awaited || self.has_answers).await?;
        }
        if let Some((rewrite, epoch)) = &mut self.retries
            && rewrite.write(&self.letters, &Stamp { owner: head.owner(), epoch: *epoch }).await?
        {
            head.covered.insert(head.generation, *epoch);
        }
        if self.is_changed {
            self.checkpoint.save().await?;
        }
        let head = &self.checkpoint.head;
        match self.binding.as_mut().filter(|_| !head.sealed) {
            Some(binding) if self.is_awaited => binding.confirm(head).await?,
            // While there is work, the next checkpoint's record does that.
            Some(binding) if head.mark == mark && self.is_idle => binding.try_confirm(head).await?,
            _ => {}
        }
        remove(&self.letters, &head.retired).await?;
        Ok(self)
    }
}

async fn remove(letters: &Folder, names: &[String]) -> Result<(), Fault> {
    let removals: Vec<_> = names.iter().map(|name| letters.0.delete(name)).collect();
    Ok(futures::stream::iter(removals).buffer_unordered(REMOVALS_AT_ONCE).try_collect().await?)
}

impl Coordinator {
    fn is_save_awaited(&self) -> bool {
        self.feed.as_ref().is_some_and(|feed| feed.source.awaits_save())
    }

    pub(super) async fn save_if_due(&mut self) -> Result<(), Fault> {
        let is_due = self.saving.saved_at.elapsed() >= self.parts.between_saves;
        match &self.saving.under_way {
            _ if self.is_save_awaited() => self.save().await?,
            Some((task, began)) if task.is_finished() || began.elapsed() >= LONGEST_LEAD => {
                self.finish_save().await?;
            }
            None if is_due && self.serving.has_answers() => self.save().await?,
            None if is_due => self.begin_save().await?,
            _ => {}
        }
        if self.saving.published_at.elapsed() >= BETWEEN_PUBLISHES {
            self.publish();
        }
        Ok(())
    }

    /// Saves what has been reported, unless that ends inside a transaction of the source.
    pub(super) async fn save(&mut self) -> Result<(), Fault> {
        self.finish_save().await?;
        self.begin_save().await?;
        if self.saving.under_way.is_some() {
            self.finish_save().await?;
            self.close_requests().await?;
        }
        self.publish();
        Ok(())
    }

    async fn begin_save(&mut self) -> Result<(), Fault> {
        if !self.feed.as_ref().is_none_or(Feed::at_boundary) {
            return Ok(());
        }
        let is_awaited = self.is_save_awaited();
        let head = &mut self.checkpoint.head;
        let total = head.tally.total();
        let (read, accounted) = (total.read, total.accounted());
        if read != accounted {
            return Err(JobError::Unbalanced { read, accounted }.into());
        }
        if let Some(feed) = &mut self.feed {
            let position = Some(feed.position().await?);
            self.saving.is_changed |= position != head.position;
            (head.position, head.progress) = (position, feed.source.progress());
            head.note_origins(&self.parts.origins);
        }
        let unsaved = self.saving.unsaved.take();
        let retries = unsaved.map(|epoch| (self.retries.rewrite(&mut head.retired), epoch));
        let save = Save {
            checkpoint: self.checkpoint.clone(),
            binding: self.binding.take(),
            letters: self.parts.letters.clone(),
            retries,
            is_changed: std::mem::take(&mut self.saving.is_changed) || unsaved.is_some(),
            is_awaited,
            has_answers: self.serving.has_answers(),
            is_idle: self.in_flight.is_empty(),
        };
        let task = AbortOnDropHandle::new(tokio::spawn(save.run()));
        self.saving.under_way = Some((task, Instant::now()));
        Ok(())
    }

    /// Waits for the save that is under way, if there is one.
    pub(super) async fn finish_save(&mut self) -> Result<(), Fault> {
        let Some((task, _)) = self.saving.under_way.take() else { return Ok(()) };
        let Save { mut checkpoint, binding, retries, .. } =
            task.await.map_err(|_| JobError::Interrupted)??;
        let (head, saved) = (&mut self.checkpoint.head, &checkpoint.head);
        (head.mark, head.saved_at) = (saved.mark, saved.saved_at);
        if let Some(&epoch) = saved.covered.get(&saved.generation) {
            let covered = head.covered.entry(saved.generation).or_default();
            *covered = epoch.max(*covered);
        }
        // Names are only ever added at the end.
        head.retired.drain(..saved.retired.len());
        std::mem::swap(head, &mut checkpoint.head);
        (self.checkpoint, self.binding) = (checkpoint, binding);
        if let Some((rewrite, _)) = retries {
            self.retries.written(rewrite);
        }
        if let Some(feed) = &mut self.feed {
            feed.saved().await?;
        }
        self.saving.saved_at = Instant::now();
        self.publish();
        Ok(())
    }

    /// Removes the files that the saved head retires. No save may be under way.
    pub(super) async fn remove_retired(&mut self) -> Result<(), Fault> {
        remove(&self.parts.letters, &std::mem::take(&mut self.checkpoint.head.retired)).await
    }

    pub(super) fn publish(&mut self) {
        let head = &self.checkpoint.head;
        let age = |since: Timestamp| (Timestamp::now().seconds() - since.seconds()).max(0) as f64;
        self.metrics.oldest_retry_seconds = self.retries.oldest().map(age);
        self.metrics.budget_used_bytes = self.out.used_bytes() as u64;
        self.metrics.counters = self.out.counters().snapshot();
        let progress = self.feed.as_ref().map(|feed| feed.source.progress());
        let mut progress = progress.unwrap_or_else(|| head.progress.at_rest());
        let paused = self.breaker.tripped.map(|letters| JobError::Paused { letters }.to_string());
        progress.waits.extend(paused.as_ref().map(|cause| WaitKind::Breaker.because(cause)));
        progress.waits.extend(self.wait_for_holder());
        let beat = Beat {
            at: Timestamp::now(),
            paused,
            progress,
            metrics: self.metrics.clone(),
            ..Beat::default()
        };
        self.status.send_replace(Status::of(head, Some(beat)));
        self.saving.published_at = Instant::now();
    }
}
