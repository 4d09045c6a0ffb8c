//! Sends epochs into the dataflow, and takes their reports.

use std::mem::take;
use std::time::Duration;

use tokio::time::Instant;

use super::Coordinator;
use crate::beam::Epoch;
use crate::dead_letter::Tally;
use crate::model::{Fault, Tag, Timestamp, Wait, WaitKind};
use crate::run::checkpoint::Share;
use crate::run::error::JobError;
use crate::run::messages::{Input, Report};
use crate::run::read::{Assignment, Task};
use crate::sink::guarded::repair::Signal;
use crate::source::{Feedback, Work};

/// The target's schema is read this often: a new index changes what a commit costs, with no error
/// to show it.
const BETWEEN_RELOADS: Duration = Duration::from_secs(60);
/// And this often while severe letters come, whose column may have been widened meanwhile.
const BETWEEN_RELOADS_ON_LETTERS: Duration = Duration::from_secs(5);
/// While it waits for reports, the coordinator still looks at its checkpoint, as often as one may be
/// saved.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long repair may take in a cluster before the job is said to wait for it.
const HOLDER_SECONDS: f64 = 10.0;

/// An epoch that has not been reported yet.
#[derive(Default)]
pub struct Flight {
    pub is_from_source: bool,
    pub weight: usize,
    pub sent_at: Option<Timestamp>,
    /// The letter files that it replaces.
    pub retires: Vec<String>,
    /// Their letters.
    pub replaces: Tally,
    /// Those of their letters that the ledger did not have.
    pub adopts: Tally,
    /// Those that newer changes have made needless.
    pub superseded: Tally,
}

/// Counts the times that every process is to read the target's schema again.
pub struct Reloads {
    count: u64,
    asked_at: Instant,
}

impl Reloads {
    pub fn new() -> Self {
        Self { count: 0, asked_at: Instant::now() }
    }

    pub fn ask(&mut self) {
        *self = Self { count: self.count + 1, asked_at: Instant::now() };
    }

    fn ask_after(&mut self, interval: Duration) {
        if self.asked_at.elapsed() >= interval {
            self.ask();
        }
    }
}

impl Coordinator {
    pub(super) async fn send_work(&mut self, work: Vec<Work>, weight: usize, signal: Signal) {
        self.reloads.ask_after(BETWEEN_RELOADS);
        for work in work {
            self.assign(Task::Source(work)).await;
        }
        self.close_epoch(Flight { is_from_source: true, ..Flight::default() }, weight, signal)
            .await;
    }

    /// An epoch with nothing but a signal for repair.
    pub(super) async fn send_signal(&mut self, signal: Signal) {
        self.close_epoch(Flight::default(), 0, signal).await;
    }

    pub(super) async fn assign(&mut self, task: Task) {
        self.out.emit(Input::Assignment(Assignment { task, reloads: self.reloads.count }), 0).await;
    }

    pub(super) async fn close_epoch(&mut self, flight: Flight, weight: usize, signal: Signal) {
        // A change expires only when nothing that it could be waiting for is known to be unread.
        let patient = !self.resting.is_caught_up();
        let signal = Signal { patient, resting: self.holding.is_resting(), ..signal };
        self.out.emit(Input::Signal(signal), weight).await;
        self.in_flight.push_back(Flight { weight, sent_at: Some(Timestamp::now()), ..flight });
        self.next_epoch += 1;
        self.out.advance_to(self.next_epoch).await;
    }

    /// Only its own process knows why a holder of waiting changes does not answer.
    pub(super) fn wait_for_holder(&self) -> Option<Wait> {
        let oldest = self.in_flight.front().filter(|it| !it.is_from_source && self.processes > 1);
        let is_late = |at: &Timestamp| Timestamp::now().seconds_since(*at) > HOLDER_SECONDS;
        let cause = "a process is still retrying the changes that wait; its log says why";
        Some(WaitKind::Reply.because(cause).since(oldest?.sent_at.filter(is_late)?))
    }

    fn weight_in_flight(&self) -> usize {
        self.in_flight.iter().map(|flight| flight.weight).sum()
    }

    /// Waits until there is room for another epoch.
    pub(super) async fn make_room(&mut self) -> Result<(), Fault> {
        let sink = self.parts.sink.clone();
        while !self.read_ahead.has_room(self.weight_in_flight()) {
            let (before, oldest) = (self.in_flight.len(), self.in_flight.front());
            let sent_at = oldest.and_then(|flight| flight.sent_at);
            let has_spare_room = self.read_ahead.has_spare_room(self.weight_in_flight());
            let report = tokio::select! {
                biased;
                report = self.next_report(PATIENCE) => report?,
                () = sink.runs_dry(), if has_spare_room => {
                    let reported = self.next_epoch - before as u64;
                    self.read_ahead.ran_dry(reported, sink.is_backed_up());
                    break;
                }
            };
            self.take_reports(report).await?;
            if self.in_flight.len() < before {
                let seconds = sent_at.map_or(0.0, |at| Timestamp::now().seconds_since(at));
                self.read_ahead.adapt(seconds, sink.is_backed_up());
            }
        }
        self.out.room().await;
        Ok(())
    }

    /// Waits until every epoch is reported.
    pub(super) async fn drain(&mut self) -> Result<(), Fault> {
        while !self.in_flight.is_empty() {
            self.collect(PATIENCE).await?;
        }
        Ok(())
    }

    /// Takes the reports that have come, waiting up to `patience` for the first, and saves a
    /// checkpoint when one is due.
    pub(super) async fn collect(&mut self, patience: Duration) -> Result<(), Fault> {
        let first = self.next_report(patience).await?;
        self.take_reports(first).await
    }

    /// It is cancel-safe.
    async fn next_report(&mut self, patience: Duration) -> Result<Option<Epoch<Report>>, JobError> {
        if patience.is_zero() {
            return Ok(self.reports.try_recv().ok());
        }
        let report = tokio::time::timeout(patience, self.reports.recv()).await.ok();
        report.map(|report| report.ok_or(JobError::Interrupted)).transpose()
    }

    async fn take_reports(&mut self, mut next: Option<Epoch<Report>>) -> Result<(), Fault> {
        while let Some(report) = next {
            self.find_letters(&report).await?;
            self.absorb(report)?;
            self.save_if_due().await?;
            next = self.reports.try_recv().ok();
        }
        self.save_if_due().await
    }

    /// No checkpoint may count letters that only another machine's disk holds.
    async fn find_letters(&mut self, report: &Epoch<Report>) -> Result<(), Fault> {
        let store = &self.parts.letters.0;
        for element in report.elements.iter().filter(|_| self.processes > 1) {
            if let Report::Filed(filed) = element
                && store.find(&filed.file.name).await?.is_none()
            {
                let location = store.location(&filed.file.name);
                return Err(JobError::UnsharedLetters { location }.into());
            }
        }
        Ok(())
    }

    fn absorb(&mut self, report: Epoch<Report>) -> Result<(), Fault> {
        let flight = self.in_flight.pop_front().ok_or(JobError::Interrupted)?;
        let is_returned = |it: &Report| matches!(it, Report::Returned(_));
        if report.elements.iter().any(is_returned) {
            return self.give_back(report);
        }
        let head = &mut self.checkpoint.head;
        for (table, adopted) in &flight.adopts.tables {
            head.tally.table(table).read += adopted.accounted();
        }
        head.tally.add(&flight.adopts);
        head.tally.remove_letters(&flight.replaces);
        head.tally.add(&flight.superseded);
        head.retired.extend(flight.retires);
        let (mut notes, mut answers, mut severe) = (Vec::new(), Vec::new(), 0);
        let spilled = self.spilled.len();
        for element in report.elements {
            match element {
                Report::Begun | Report::Returned(_) => {}
                Report::Note(note) => notes.push(note),
                Report::Read(process, read) => {
                    share(&mut head.processes, process).read += read.total().read;
                    head.tally.add(&read);
                }
                Report::Success(process, success) => {
                    share(&mut head.processes, process).written += success.rows;
                    success.commit.inspect(|(_, took)| self.metrics.add_commit(*took));
                    self.resting.saw_resolved(success.tally.total().accounted());
                    head.tally.add(&success.tally);
                }
                Report::Repaired(mut repaired) => {
                    let (released, held) = (take(&mut repaired.released), take(&mut repaired.held));
                    self.retries.update(released, held, &mut head.tally);
                    answers.push(repaired);
                }
                Report::Filed(filed) => {
                    head.tally.add(&filed.letters);
                    head.covered.insert(head.generation, report.time);
                    severe += filed.letters.total().letters(Tag::Severe);
                    self.spilled.extend((filed.file.tag == Tag::Retry).then_some(filed));
                }
            }
        }
        self.holding.note(&answers);
        let stuck: Vec<_> = answers.into_iter().flat_map(|repaired| repaired.stuck).collect();
        // Repair is full, so more epochs would only queue before it.
        if self.spilled.len() > spilled {
            self.read_ahead.halve();
        }
        self.saving.unsaved = Some(report.time);
        if severe > 0 {
            self.reloads.ask_after(BETWEEN_RELOADS_ON_LETTERS);
        }
        // A retry that finds its rows written commits nothing, so no commit tells of the target's return.
        if flight.is_from_source && self.in_flight.is_empty() {
            self.parts.sink.catalog().inspect(|catalog| catalog.note_trouble(None));
        }
        if let Some(feed) = &mut self.feed {
            if flight.is_from_source {
                feed.feedback(Feedback::Finished(notes))?;
                let was_tripped = self.breaker.tripped.is_some();
                self.breaker.count(severe, Instant::now());
                if let Some(letters) = self.breaker.tripped.filter(|_| !was_tripped) {
                    tracing::error!("{}", JobError::Paused { letters });
                }
            }
            if !stuck.is_empty() {
                feed.feedback(Feedback::Reread(stuck))?;
            }
        }
        Ok(())
    }

    /// The epoch's changes will be read and counted again, and its letters filed again.
    fn give_back(&mut self, report: Epoch<Report>) -> Result<(), Fault> {
        for element in report.elements {
            match (element, &mut self.feed) {
                (Report::Filed(filed), _) => self.checkpoint.head.retired.push(filed.file.name),
                (Report::Returned(lapse), Some(feed)) => {
                    feed.feedback(Feedback::Returned(lapse))?
                }
                _ => {}
            }
        }
        Ok(())
    }
}

fn share(shares: &mut Vec<Share>, process: usize) -> &mut Share {
    shares.resize(shares.len().max(process + 1), Share::default());
    &mut shares[process]
}
