//! The one task, on process 0, that feeds epochs into the dataflow and saves what comes back.
//!
//! An epoch's report arrives only when all its commits and letters are durable. So the ledger, the
//! source's position and the letter files agree after every report, and any of those moments can
//! be a checkpoint. [`checkpoint`](super::checkpoint) argues why a crash at any step is safe.

mod epochs;
mod holding;
mod letters;
mod ordering;
mod read_ahead;
mod rest;
mod saving;
mod serving;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::TryFutureExt;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::binding::{Binding, Origin};
use super::breaker::Breaker;
use super::checkpoint::{Checkpoint, Head};
use super::error::JobError;
use super::feed::Feed;
use super::heartbeat::Heart;
use super::job::RunOptions;
use super::messages::{Input, Report};
use super::parts::Parts;
use super::retries::Retries;
use super::status::{Metrics, Status};
use crate::beam::{self, BoxError, Epoch, SourceOutput};
use crate::model::{Fault, Timestamp, WaitKind};
use crate::retry::patiently;
use crate::run::filing::Filed;
use crate::sink::guarded::repair::{Settled, Signal};
use crate::source::live::Command;
use crate::source::{Context, Slice};

/// How long to wait for a report when the source has nothing to give: at first, and at most.
const IDLE: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(200)];

/// When a run ends by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Once the source's input has settled.
    #[default]
    Batch,
    /// Never.
    Follow,
    /// Once the requests are done. It opens the source only for one that needs it.
    Requests,
}

/// What a coordinator starts from.
pub struct Start {
    pub parts: Arc<Parts>,
    pub options: RunOptions,
    pub reports: mpsc::UnboundedReceiver<Epoch<Report>>,
}

impl beam::Source for Start {
    type Item = Input;

    async fn run(self, out: SourceOutput<Input>) -> Result<(), BoxError> {
        let parts = self.parts.clone();
        let admit = |head: &mut Head| {
            if self.options.only_after.is_some_and(|seen| seen != head.generation) {
                return Err(JobError::Fenced);
            } else if head.sealed && self.options.mode != Mode::Requests {
                return Err(JobError::Sealed);
            }
            head.check_identity(&parts.identity, &parts.state)?;
            Origin::check(&head.origins, &parts.origins)?;
            head.note_origins(&parts.origins);
            if self.options.mode != Mode::Requests {
                head.is_served = self.options.is_served;
            }
            Ok(())
        };
        let checkpoint = Checkpoint::claim(&parts.state, &parts.identity, admit).await?;
        let status = self.options.status.subscribe();
        let (generation, target) = (checkpoint.head.generation, parts.sink.catalog());
        let mut heart = Heart::new(parts.state.clone(), generation, status, target);
        let mut coordinator = Coordinator::new(self, out, checkpoint);
        let result = tokio::select! {
            result = coordinator.run() => result,
            fault = heart.beat() => Err(fault),
        };
        heart.stop().await;
        Ok(result?)
    }
}

struct Coordinator {
    parts: Arc<Parts>,
    mode: Mode,
    /// In all processes.
    workers: usize,
    processes: usize,
    stop: CancellationToken,
    status: watch::Sender<Status>,
    reports: mpsc::UnboundedReceiver<Epoch<Report>>,
    out: SourceOutput<Input>,
    feed: Option<Feed>,
    /// Its head is as of the last report, and so runs ahead of what is saved.
    checkpoint: Checkpoint,
    /// For a target that keeps a record of the job. A save that is under way has borrowed it.
    binding: Option<Binding>,
    /// The same, if the source is live.
    ordering: Option<ordering::Ordering>,
    in_flight: VecDeque<epochs::Flight>,
    next_epoch: u64,
    read_ahead: read_ahead::ReadAhead,
    idle: Duration,
    retries: Retries,
    /// Retry files whose changes are not in memory.
    spilled: Vec<Filed>,
    holding: holding::Holding,
    reloads: epochs::Reloads,
    saving: saving::Saving,
    resting: rest::Resting,
    serving: serving::Serving,
    breaker: Breaker,
    metrics: Metrics,
}

impl Coordinator {
    fn new(start: Start, out: SourceOutput<Input>, mut checkpoint: Checkpoint) -> Self {
        let Start { parts, options, reports } = start;
        let RunOptions { mode, workers, processes, stop, status, .. } = options;
        checkpoint.head.processes.clear();
        Self {
            breaker: Breaker::new(parts.file.dead_letters.pause_after),
            read_ahead: read_ahead::ReadAhead::of(&parts),
            idle: IDLE[0],
            metrics: Metrics { budget_bytes: parts.budget as u64, ..Metrics::default() },
            parts,
            mode,
            workers: workers * processes,
            processes,
            stop,
            status,
            reports,
            out,
            feed: None,
            checkpoint,
            binding: None,
            ordering: None,
            in_flight: VecDeque::new(),
            next_epoch: 0,
            retries: Retries::default(),
            spilled: Vec::new(),
            holding: holding::Holding::default(),
            reloads: epochs::Reloads::new(),
            saving: saving::Saving::new(),
            resting: rest::Resting::new(),
            serving: serving::Serving::default(),
        }
    }

    async fn run(&mut self) -> Result<(), Fault> {
        self.publish();
        // A sealed job only answers requests, and leaves the target alone.
        let is_sealed = self.checkpoint.head.sealed;
        if !is_sealed {
            match self.stop.clone().run_until_cancelled(self.bind()).await {
                Some(bound) => bound?,
                None => return Ok(()),
            }
        }
        let fence = self.binding.as_ref().map(Binding::fence);
        self.out.emit(Input::Owner(self.checkpoint.head.owner(), fence), 0).await;
        if !is_sealed {
            if self.mode != Mode::Requests {
                self.open_source().await?;
            }
            self.deal_tables().await?;
            // A save must not remove files while they are listed.
            self.finish_save().await?;
            self.take_up_letters().await?;
        }
        // A source that looks for a cascade's children must find them in the target or waiting.
        self.drain().await?;
        // What was read before the source failed is still finished and saved.
        let ending = self.read().await?;
        self.drain().await?;
        if ending.is_ok() && !self.checkpoint.head.sealed && !self.stop.is_cancelled() {
            self.steer(true).await?;
        }
        self.save().await?;
        let unbound = self.unbind().await;
        let closed = match &mut self.feed {
            Some(feed) => feed.source.close().await,
            None => Ok(()),
        };
        ending.and(closed).and(unbound)
    }

    async fn bind(&mut self) -> Result<(), Fault> {
        let Some(binder) = &self.parts.binder else { return Ok(()) };
        self.binding = Binding::begin(binder, &mut self.checkpoint, &self.parts.state).await?;
        self.claim_positions().await?;
        match &mut self.binding {
            Some(binding) if self.mode != Mode::Requests => {
                binding.check_first(&self.checkpoint.head).await
            }
            _ => Ok(()),
        }
    }

    /// Checks the target's tables a last time, and confirms the last checkpoint in its record.
    async fn unbind(&mut self) -> Result<(), Fault> {
        let (Some(binding), head) = (&mut self.binding, &self.checkpoint.head) else {
            return Ok(());
        };
        let looked = match self.mode == Mode::Requests || head.sealed {
            true => Ok(()),
            false => binding.check_last(self.stop.is_cancelled()).await,
        };
        // `cleanup` may be dropping a sealed job's record already, and the seal says enough.
        if !head.sealed {
            binding.try_confirm(head).await?;
        }
        looked
    }

    async fn open_source(&mut self) -> Result<(), Fault> {
        let head = &self.checkpoint.head;
        let context = Context {
            job: head.identity.name.clone(),
            base: self.parts.file.base.clone(),
            position: head.position.clone(),
            state: self.parts.source_state(),
            generation: head.generation,
            started: Timestamp::now(),
            follow: self.mode == Mode::Follow,
            workers: self.workers,
            processes: self.processes,
            budget: self.parts.budget,
            target: self.parts.sink.view(self.retries.rows.clone()),
        };
        let note = |fault: &Fault| {
            self.status.send_modify(|it| it.progress.waits = vec![WaitKind::Source.because(fault)]);
        };
        let opening = patiently(|| (self.parts.open_source)(context.clone()).inspect_err(note));
        if let Some(source) = self.stop.run_until_cancelled(opening).await {
            let mut source = source?;
            if self.checkpoint.head.owes_copy {
                source.command(Command::Reset.to_json()).await?;
                // The next checkpoint has the position that shows it.
                self.checkpoint.head.owes_copy = false;
            }
            self.feed = Some(Feed::new(source, self.parts.sink.batching()));
            self.choose_readings().await?;
        }
        Ok(())
    }

    /// Feeds the source's slices until the run ends. The inner result says why it did.
    async fn read(&mut self) -> Result<Result<(), Fault>, Fault> {
        while !self.stop.is_cancelled() {
            self.collect(Duration::ZERO).await?;
            if let Some(binding) = self.binding.as_mut().filter(|_| self.mode != Mode::Requests)
                && binding.watch(&self.checkpoint.head).await?
            {
                self.serving.expect_request();
            }
            self.join_tied_tables().await?;
            self.serve().await?;
            if self.checkpoint.head.sealed
                || (self.mode == Mode::Requests && !self.serving.awaits_source())
            {
                break;
            }

            self.make_room().await?;
            self.steer(false).await?;
            let slice = match (&mut self.feed, self.breaker.tripped) {
                (_, Some(letters)) if self.mode != Mode::Follow => {
                    return Ok(Err(JobError::Paused { letters }.into()));
                }
                (Some(feed), None) => match feed.next(self.read_ahead.epoch).await {
                    Ok(slice) => slice,
                    // A stop must not hide the error.
                    Err(fault) => tokio::select! {
                        biased;
                        waited = feed.wait_out(fault) => match waited {
                            Ok(()) => continue,
                            failed => return Ok(failed),
                        },
                        () = self.stop.cancelled() => break,
                    },
                },
                _ => Slice::default(),
            };
            if self.take_slice(slice).await? && self.mode == Mode::Batch {
                break;
            }
        }
        Ok(Ok(()))
    }

    /// Says whether the job is at rest: nothing is left that it could do without new input.
    async fn take_slice(&mut self, slice: Slice) -> Result<bool, Fault> {
        // A spilled change may be the one that moves a child out of a cascade's reach.
        let settled = match (slice.settled, slice.caught_up) {
            _ if !self.spilled.is_empty() => Settled::No,
            (true, _) => Settled::Wholly,
            (_, true) if slice.work.is_empty() => Settled::Listed,
            _ => Settled::No,
        };
        let signal = Signal { settled, ..Signal::default() };
        if slice.caught_up || slice.settled {
            self.resting.saw_the_end();
        }
        if slice.reload_schema {
            self.reloads.ask();
        }
        if !slice.work.is_empty() {
            self.resting.saw_input();
            self.idle = IDLE[0];
            self.send_work(slice.work, slice.weight, signal).await;
            return Ok(false);
        }
        if slice.caught_up && self.in_flight.is_empty() && self.rest().await? {
            self.serving.caught_up();
            if self.mode != Mode::Follow {
                return Ok(true);
            }
        }
        if self.in_flight.is_empty() && self.holding.wants_epoch() {
            self.send_signal(signal).await;
        }
        // A report ends this wait early. If none is due, the wait is short, as `Source::next`
        // blocks.
        self.idle = if self.in_flight.is_empty() { IDLE[0] } else { IDLE[1].min(2 * self.idle) };
        self.collect(self.idle).await?;
        Ok(false)
    }
}
