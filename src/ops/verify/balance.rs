//! The dataflow: readings become entries of one changing collection, and what does not cancel
//! there comes back.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::reading::{Entries, Entry, Reading};
use crate::beam::{
    self, Accumulate, AsyncDoFn, AsyncParDo, BoxError, BoxFuture, Map, Output, Pipeline, Read,
    RunOptions, Source, SourceOutput, Update, Updates,
};
use crate::model::Fault;
use crate::run::error::JobError;

const READINGS_IN_FLIGHT: usize = 6;

pub struct Balance {
    readings: SourceOutput<Reading>,
    books: Arc<Mutex<Books>>,
    run: JoinHandle<Result<(), beam::Error>>,
    /// The dataflow ends when this is dropped.
    _open: oneshot::Sender<()>,
}

#[derive(Default)]
struct Books {
    left: BTreeMap<Entry, i64>,
    rows: u64,
}

/// A source that lends its output to whoever runs the pipeline.
struct Lend {
    to: oneshot::Sender<SourceOutput<Reading>>,
    closed: oneshot::Receiver<()>,
}

#[derive(Clone)]
struct ReadBothSides(Arc<Mutex<Books>>);

impl Balance {
    pub async fn open() -> Result<Self, Fault> {
        let ((to, lent), (open, closed)) = (oneshot::channel(), oneshot::channel());
        let books = Arc::<Mutex<Books>>::default();
        let pipeline = Pipeline::new();
        let kept = books.clone();
        pipeline
            .apply("ranges", Read::from(Lend { to, closed }))
            .apply("read both sides", AsyncParDo::new(ReadBothSides(books.clone())))
            .apply("balance", Accumulate)
            .apply("what does not cancel", Updates)
            .apply("keep", Map::new(move |update| lock(&kept).post(update)));
        // Each reading counts as one byte of the budget.
        let options = RunOptions::default().workers(1).budget(READINGS_IN_FLIGHT);
        let options = options.runtime(tokio::runtime::Handle::current());
        let mut run = tokio::task::spawn_blocking(move || pipeline.run(&options).map(drop));
        match lent.await {
            Ok(readings) => Ok(Self { readings, books, run, _open: open }),
            Err(_) => Err(failure(&mut run).await),
        }
    }

    /// Waits for room, but not for the reading.
    pub async fn add(&mut self, reading: Reading) -> Result<(), Fault> {
        tokio::select! {
            () = self.readings.room() => {}
            fault = failure(&mut self.run) => return Err(fault),
        }
        self.readings.emit(reading, 1).await;
        let next = self.readings.time() + 1;
        self.readings.advance_to(next).await;
        Ok(())
    }

    /// Waits for every reading, and gives what has not cancelled.
    pub async fn left(&mut self) -> Result<Entries, Fault> {
        if let Some(last) = self.readings.time().checked_sub(1) {
            tokio::select! {
                () = self.readings.finished(last) => {}
                fault = failure(&mut self.run) => return Err(fault),
            }
        }
        Ok(lock(&self.books).left.clone().into_iter().collect())
    }

    /// The same, and retracts it.
    pub async fn clear(&mut self) -> Result<Entries, Fault> {
        let left = self.left().await?;
        let retracted = left.iter().map(|(entry, count)| (entry.clone(), -count));
        self.add(Reading::Known(retracted.collect())).await?;
        Ok(left)
    }

    /// How many entries have not cancelled so far.
    pub fn size(&self) -> usize {
        lock(&self.books).left.len()
    }

    /// How many rows of the source were read since this was last asked.
    pub fn take_rows(&self) -> u64 {
        std::mem::take(&mut lock(&self.books).rows)
    }
}

/// Why the dataflow ended while it was still in use.
async fn failure(run: &mut JoinHandle<Result<(), beam::Error>>) -> Fault {
    let Ok(Err(error)) = run.await else { return JobError::Interrupted.into() };
    let message = error.to_string();
    match error.into_cause().map(|cause| cause.downcast::<Fault>()) {
        Some(Ok(fault)) => *fault,
        _ => JobError::Answered { message, is_usage: false }.into(),
    }
}

fn lock(books: &Mutex<Books>) -> MutexGuard<'_, Books> {
    books.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Books {
    fn post(&mut self, Update { value: row, diff, .. }: Update<Entry>) {
        let count = self.left.remove(&row).unwrap_or(0) + diff;
        self.left.extend((count != 0).then_some((row, count)));
    }
}

impl Source for Lend {
    type Item = Reading;

    async fn run(self, out: SourceOutput<Reading>) -> Result<(), BoxError> {
        if self.to.send(out).is_ok() {
            let _ = self.closed.await;
        }
        Ok(())
    }
}

impl AsyncDoFn for ReadBothSides {
    type Input = Reading;
    type Outputs = Output<(Entry, i64)>;

    fn concurrency(&self) -> usize {
        READINGS_IN_FLIGHT
    }

    fn process(&mut self, reading: Reading) -> BoxFuture<'static, Result<Self::Outputs, BoxError>> {
        let books = self.0.clone();
        Box::pin(async move {
            let (entries, rows) = reading.carry_out().await?;
            lock(&books).rows += rows;
            let mut out = Output::default();
            entries.into_iter().for_each(|entry| out.emit(entry));
            Ok(out)
        })
    }
}
