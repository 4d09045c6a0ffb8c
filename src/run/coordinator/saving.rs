//! Saves checkpoints: the target's record first, then new files, then the head, and only then is
//! anything removed or acknowledged.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::Coordinator;
use crate::dead_letter::Stamp;
use crate::model::{Fault, Timestamp};
use crate::run::error::JobError;
use crate::run::feed::Feed;
use crate::run::heartbeat::Beat;
use crate::run::status::Status;

const BETWEEN_PUBLISHES: Duration = Duration::from_millis(100);
const REMOVALS_AT_ONCE: usize = 16;

pub struct Saving {
    /// The last epoch that was reported, until it is saved.
    pub unsaved: Option<u64>,
    pub is_changed: bool,
    saved_at: Instant,
    published_at: Instant,
}

impl Saving {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { unsaved: None, is_changed: false, saved_at: now, published_at: now }
    }
}

impl Coordinator {
    pub(super) async fn save_if_due(&mut self) -> Result<(), Fault> {
        let is_awaited = self.feed.as_ref().is_some_and(|feed| feed.source.awaits_save());
        if is_awaited || self.saving.saved_at.elapsed() >= self.parts.between_saves {
            self.save().await?;
        } else if self.saving.published_at.elapsed() >= BETWEEN_PUBLISHES {
            self.publish();
        }
        Ok(())
    }

    /// Saves what has been reported, unless that ends inside a transaction of the source.
    pub(super) async fn save(&mut self) -> Result<(), Fault> {
        if self.feed.as_ref().is_none_or(Feed::at_boundary) {
            let is_awaited = self.feed.as_ref().is_some_and(|feed| feed.source.awaits_save());
            let mark = self.checkpoint.head.mark;
            self.save_head(is_awaited).await?;
            let head = &self.checkpoint.head;
            match self.binding.as_mut().filter(|_| !head.sealed) {
                Some(binding) if is_awaited => binding.confirm(head).await?,
                // While there is work, the next checkpoint's record does that.
                Some(binding) if head.mark == mark && self.in_flight.is_empty() => {
                    binding.try_confirm(head).await?;
                }
                _ => {}
            }
            self.remove_retired().await?;
            if let Some(feed) = &mut self.feed {
                feed.saved().await?;
            }
            self.close_requests().await?;
            self.saving.saved_at = Instant::now();
        }
        self.publish();
        Ok(())
    }

    async fn save_head(&mut self, is_awaited: bool) -> Result<(), Fault> {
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
        if let Some(binding) = &mut self.binding {
            let must_prove = is_awaited || self.serving.has_answers();
            self.saving.is_changed |= binding.cover(head, must_prove).await?;
        }
        if let Some(epoch) = self.saving.unsaved.take() {
            let stamp = Stamp { owner: head.owner(), epoch };
            if self.retries.write(&self.parts.letters, &stamp, &mut head.retired).await? {
                head.covered.insert(head.generation, epoch);
            }
            self.saving.is_changed = true;
        }
        if std::mem::take(&mut self.saving.is_changed) {
            self.checkpoint.save().await?;
        }
        Ok(())
    }

    /// Removes the files that the saved head retires.
    pub(super) async fn remove_retired(&mut self) -> Result<(), Fault> {
        let (store, retired) =
            (&self.parts.letters.0, std::mem::take(&mut self.checkpoint.head.retired));
        let removals: Vec<_> = retired.iter().map(|name| store.delete(name)).collect();
        Ok(futures::stream::iter(removals).buffer_unordered(REMOVALS_AT_ONCE).try_collect().await?)
    }

    pub(super) fn publish(&mut self) {
        let head = &self.checkpoint.head;
        let age = |since: Timestamp| (Timestamp::now().seconds() - since.seconds()).max(0) as f64;
        self.metrics.oldest_retry_seconds = self.retries.oldest().map(age);
        self.metrics.budget_used_bytes = self.out.used_bytes() as u64;
        self.metrics.counters = self.out.counters().snapshot();
        let progress = self.feed.as_ref().map(|feed| feed.source.progress());
        let beat = Beat {
            paused: self.breaker.tripped.map(|letters| JobError::Paused { letters }.to_string()),
            progress: progress.unwrap_or_else(|| head.progress.clone()),
            metrics: self.metrics.clone(),
            ..Beat::default()
        };
        self.status.send_replace(Status::of(head, Some(beat)));
        self.saving.published_at = Instant::now();
    }
}
