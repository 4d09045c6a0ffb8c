//! What commands do to a job, whether it is running or not.

use std::time::Duration;

use super::checkpoint::Head;
use super::coordinator::Mode;
use super::error::JobError;
use super::heartbeat::{self, Pulse};
use super::job::{Job, RunOptions};
use super::requests::{Inbox, Request};
use super::state::Failure;
use super::status::{Ledger, Status};
use crate::config::PipelineFile;
use crate::connect;
use crate::dead_letter::Filter;
use crate::model::{Fault, Tag};

const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

/// The job as of its last checkpoint. It writes nothing.
pub async fn status(file: &PipelineFile) -> Result<Status, Fault> {
    Status::read(&connect::state(file).await?).await
}

/// Has the running job carry out the request; if none is running, runs the job for just that.
pub async fn submit(file: &PipelineFile, request: Request) -> Result<Status, Fault> {
    Job::new(file.clone()).submit(request).await
}

/// Has the running job carry out the request, and never runs it here. If that run stops first, the
/// request stays for the next one.
#[cfg(feature = "server")]
pub async fn hand_over(file: &PipelineFile, request: Request) -> Result<(), Fault> {
    let state = connect::state(file).await?;
    let inbox = Inbox(state.clone());
    let (name, mut pulse) = (inbox.post(&request).await?, Pulse::default());
    loop {
        // In this order, a run that finishes the request and then stops has not left it undone.
        let is_alive = pulse.is_alive(&state).await?;
        if inbox.is_done(&name).await? {
            return Ok(());
        } else if !is_alive {
            return Err(JobError::Unfinished.into());
        }
        tokio::time::sleep(BETWEEN_LOOKS).await;
    }
}

impl Job {
    /// Sends every letter of these tags through the job again, with today's mapping, steps and
    /// schema. If the job is running, that run does it.
    pub async fn replay(&self, tags: &[Tag]) -> Result<Ledger, Fault> {
        Ok(self.replay_matching(Filter::of(tags)).await?.ledger)
    }

    pub(crate) async fn replay_matching(&self, filter: Filter) -> Result<Status, Fault> {
        let mapping = connect::mapping(&self.file).await?.fingerprint();
        self.submit(Request::Replay { filter, mapping }).await
    }

    async fn submit(&self, request: Request) -> Result<Status, Fault> {
        let state = connect::state(&self.file).await?;
        if let Some(head) = Head::read(&state).await? {
            head.check_identity(&connect::identity(&self.file), &state)?;
        }
        let inbox = Inbox(state.clone());
        let (name, mut pulse) = (inbox.post(&request).await?, Pulse::default());
        let mut is_done = inbox.is_done(&name).await?;
        while !is_done {
            let seen = Head::read_or_new(&self.file).await?.generation;
            is_done = if pulse.is_alive(&state).await? {
                tokio::time::sleep(BETWEEN_LOOKS).await;
                inbox.is_done(&name).await?
            } else {
                self.run_for(&request, &name, &inbox, seen).await?
            };
        }
        Status::read(&state).await
    }

    /// Runs the job for a request, and says whether that is done. A run that has started since
    /// generation `seen` is left to do it, as it would otherwise be stopped for good.
    ///
    /// Taking the checkpoint would void the note of why the last run failed. That is right only if
    /// this one has caught up with the source.
    async fn run_for(
        &self,
        request: &Request,
        name: &str,
        inbox: &Inbox,
        seen: u64,
    ) -> Result<bool, Fault> {
        let earlier = Failure::read(&inbox.0, seen).await?;
        let options =
            RunOptions { mode: Mode::Requests, only_after: Some(seen), ..RunOptions::default() };
        let ran = self.run(&options).await;
        let generation = options.status.borrow().generation;
        let is_fenced = |fault: &Fault| matches!(fault.downcast_ref(), Some(JobError::Fenced));
        if generation == 0 && ran.as_ref().is_err_and(is_fenced) {
            // Its first heartbeat follows its claim.
            tokio::time::sleep(heartbeat::INTERVAL).await;
            return inbox.is_done(name).await;
        }
        let has_failed = ran.is_err();
        let result = match ran {
            Ok(_) => inbox.is_done(name).await,
            // The user sees this fail, and would not expect a later run to do it.
            Err(fault) => inbox.close(name).await.and(Err(fault)),
        };
        let failure = match &result {
            Ok(true) if matches!(request, Request::CatchUp(_)) => None,
            // Any other refusal is about the request, and not about the job.
            Err(fault) if has_failed || fault.remedy.is_some() => Failure::of(fault),
            _ => earlier,
        };
        if let Some(failure) = failure.filter(|_| generation > 0) {
            failure.note(&self.file, generation).await;
        }
        result
    }
}
