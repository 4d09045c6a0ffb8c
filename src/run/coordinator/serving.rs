//! Carries out the requests that commands leave for the job.

use std::time::Duration;

use tokio::time::Instant;

use super::Coordinator;
use super::letters::Treatment;
use crate::model::{Fault, Tag};
use crate::run::error::JobError;
use crate::run::requests::{Inbox, Request};
use crate::source::LapseKind;

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Serving {
    looked_at: Option<Instant>,
    /// Requests that are done once the source has caught up.
    catching_up: Vec<String>,
    /// Requests that are done with the next checkpoint.
    done: Vec<String>,
}

impl Serving {
    pub fn awaits_source(&self) -> bool {
        !self.catching_up.is_empty()
    }

    pub fn expect_request(&mut self) {
        self.looked_at = None;
    }

    pub fn has_answers(&self) -> bool {
        !self.done.is_empty()
    }

    pub fn caught_up(&mut self) {
        self.done.append(&mut self.catching_up);
    }
}

impl Coordinator {
    pub(super) async fn serve(&mut self) -> Result<(), Fault> {
        if self.serving.looked_at.is_some_and(|at| at.elapsed() < BETWEEN_LOOKS) {
            return Ok(());
        }
        let inbox = Inbox(self.parts.state.clone());
        let mut requests = inbox.open().await?;
        requests.retain(|(name, _)| {
            !self.serving.done.contains(name) && !self.serving.catching_up.contains(name)
        });
        for (name, request) in requests {
            let catches_up = matches!(request, Request::CatchUp(_)) || self.asks_source(&request);
            match self.carry_out(request).await? {
                Ok(()) if catches_up => self.serving.catching_up.push(name),
                Ok(()) => self.serving.done.push(name),
                Err(fault) => {
                    tracing::warn!("a request was refused: {fault}");
                    inbox.refuse(&name, &fault).await?;
                }
            }
        }
        self.serving.looked_at = Some(Instant::now());
        Ok(())
    }

    /// A replay needs a live source, since an unlogged cascade may have removed a letter's row.
    fn asks_source(&self, request: &Request) -> bool {
        matches!(request, Request::Replay { .. }) && self.parts.file.source.live().is_some()
    }

    /// The inner error is the request's own, and leaves the job running.
    async fn carry_out(&mut self, request: Request) -> Result<Result<(), Fault>, Fault> {
        self.finish_save().await?;
        let head = &self.checkpoint.head;
        let may_write = match request {
            Request::Seal | Request::Lapse => false,
            // Waiting letters that it does not choose are tried again.
            Request::Discard(_) => head.tally.total().letters(Tag::Retry) > 0,
            _ => true,
        };
        if may_write && head.sealed {
            return Ok(Err(JobError::Sealed.into()));
        }
        if let (Request::Source(command) | Request::CatchUp(Some(command)), Some(binding)) =
            (&request, &self.binding)
            && let Err(fault) = binding.refuse_shared(command).await
        {
            return Ok(Err(fault));
        }
        let needs_source = matches!(request, Request::Source(_) | Request::CatchUp(_));
        if (needs_source || self.asks_source(&request))
            && self.feed.is_none()
            && let Err(fault) = self.open_source().await
        {
            return Ok(Err(fault));
        }
        let (filter, treatment) = match request {
            Request::Replay { mapping, .. } if mapping != self.parts.mapping => {
                return Ok(Err(JobError::OtherMapping.into()));
            }
            Request::Replay { filter, .. } => {
                if let Some(binder) = self.parts.binder.as_ref().filter(|_| self.binding.is_some())
                {
                    binder.accept_filters(&self.checkpoint.head, &filter).await?;
                }
                (filter, Treatment::Replay)
            }
            Request::Discard(filter) => (filter, Treatment::Discard),
            Request::CatchUp(None) => return Ok(Ok(())),
            Request::Source(command) | Request::CatchUp(Some(command)) => {
                let feed = self.feed.as_mut().ok_or(JobError::Interrupted)?;
                return Ok(feed.source.command(command).await);
            }
            Request::Lapse => {
                let lapse = LapseKind::SchemaChange.because("the target's schema is being changed");
                return self.lapse_all(lapse).await.map(Ok);
            }
            Request::Seal => {
                (self.checkpoint.head.sealed, self.saving.is_changed) = (true, true);
                return Ok(Ok(()));
            }
        };
        self.treat(&filter, treatment).await?;
        self.breaker.reset();
        Ok(Ok(()))
    }

    /// A checkpoint has just been saved.
    pub(super) async fn close_requests(&mut self) -> Result<(), Fault> {
        for name in std::mem::take(&mut self.serving.done) {
            Inbox(self.parts.state.clone()).close(&name).await?;
        }
        Ok(())
    }
}
