//! What commands do to a job, whether it is running or not.

use std::time::Duration;

use super::checkpoint::Head;
use super::coordinator::Mode;
use super::heartbeat::Pulse;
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
            return Err(super::error::JobError::Unfinished.into());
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
            is_done = if pulse.is_alive(&state).await? {
                tokio::time::sleep(BETWEEN_LOOKS).await;
                inbox.is_done(&name).await?
            } else {
                self.run_for(&request, &name, &inbox).await?
            };
        }
        Status::read(&state).await
    }

    /// Runs the job for a request, and says whether that is done.
    ///
    /// Taking the checkpoint would void the note of why the last run failed. That is right only if
    /// this one has caught up with the source.
    async fn run_for(&self, request: &Request, name: &str, inbox: &Inbox) -> Result<bool, Fault> {
        let before = Head::read_or_new(&self.file).await?.generation;
        let earlier = Failure::read(&inbox.0, before).await?;
        let options = RunOptions { mode: Mode::Requests, ..RunOptions::default() };
        let ran = self.run(&options).await;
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
        let generation = options.status.borrow().generation;
        if let Some(failure) = failure.filter(|_| generation > 0) {
            failure.note(&self.file, generation).await;
        }
        result
    }
}
