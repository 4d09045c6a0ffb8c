//! A user's own `DoFn`, between decoding and the mapping.
//!
//! The batch stays here while its events are with the step. So whatever the step emits, each
//! change has exactly one outcome, and a letter holds the change as it was before.

mod event;

use std::sync::Arc;

pub use event::Event;

use crate::beam::{self, BoxError, DoFn, Output, PCollection, PTransform, ParDo, WorkerContext};
use crate::model::{Batch, Original, Reason, Refusal, Rejected, Row, Shape};

beam::outputs! {
    pub struct Stepping => Stepped { batches: Batch, rejected: Rejected }
}

/// A user's `DoFn` as a transform of batches, with its type erased.
#[derive(Clone)]
pub struct Step(Arc<dyn Fn(PCollection<Batch>) -> Stepped + Send + Sync>);

impl Step {
    pub fn new(do_fn: impl DoFn<Input = Event, Outputs = Output<Event>>) -> Self {
        Self(Arc::new(move |batches| {
            ParDo::new(OverBatches { do_fn: do_fn.clone(), time: 0 }).expand(batches)
        }))
    }
}

impl PTransform<PCollection<Batch>> for Step {
    type Output = Stepped;

    fn expand(self, batches: PCollection<Batch>) -> Stepped {
        (self.0)(batches)
    }
}

/// Gives the user's `DoFn` each batch as one bundle.
#[derive(Clone)]
struct OverBatches<F> {
    do_fn: F,
    time: u64,
}

impl<F: DoFn<Input = Event, Outputs = Output<Event>>> DoFn for OverBatches<F> {
    type Input = Batch;
    type Outputs = Stepping;

    fn setup(&mut self, worker: &WorkerContext) -> Result<(), BoxError> {
        self.do_fn.setup(worker)
    }

    fn start_bundle(&mut self, time: u64) -> Result<(), BoxError> {
        self.time = time;
        Ok(())
    }

    fn process(&mut self, batch: Batch, out: &mut Stepping) -> Result<(), BoxError> {
        if batch.shape.mapped {
            out.batches.emit(batch);
            return Ok(());
        }
        let (batch, mut events) = (Arc::new(batch), Output::default());
        self.do_fn.start_bundle(self.time)?;
        for (index, change) in batch.changes.iter().enumerate() {
            if change.before.is_some() {
                self.do_fn.process(Event::new(&batch, index, true), &mut events)?;
            }
            self.do_fn.process(Event::new(&batch, index, false), &mut events)?;
        }
        self.do_fn.finish_bundle(&mut events)?;
        let results = results(&batch, events.into_vec())?;
        emit(Arc::unwrap_or_clone(batch), results, out);
        Ok(())
    }

    fn teardown(&mut self) -> Result<(), BoxError> {
        self.do_fn.teardown()
    }
}

/// What the step made of a change that goes on.
struct Edited {
    shape: Arc<Shape>,
    row: Row,
    before: Option<Row>,
}

/// For each change: its edited form, `None` if it is untouched, or why it goes no further.
type Results = Vec<Result<Option<Edited>, Refusal>>;

fn results(batch: &Arc<Batch>, events: Vec<Event>) -> Result<Results, BoxError> {
    let mut emitted = vec![[None, None]; batch.changes.len()];
    for mut event in events {
        if !Arc::ptr_eq(&event.batch, batch) {
            return Err("the step kept an event past its bundle; emit it in `finish_bundle`".into());
        }
        let slot = &mut emitted[event.index][usize::from(event.is_old_row)];
        if slot.is_some() {
            event.fail("the step emitted this event more than once");
        }
        *slot = Some(event);
    }
    let mut shapes = vec![batch.shape.clone()];
    let results = emitted.into_iter().zip(&batch.changes).map(|([new, old], change)| {
        let new: Event =
            new.ok_or_else(|| Refusal::new(Reason::Filtered, "the step dropped it"))?;
        // An old row that the step skips was never written, so there is no old key to delete.
        let old =
            old.filter(|old| old.refusal.as_ref().is_none_or(|no| no.reason != Reason::Filtered));
        if let Some(refusal) = new.refusal.clone().or_else(|| old.as_ref()?.refusal.clone()) {
            return Err(refusal);
        }
        let keeps_old_row =
            old.as_ref().map_or(change.before.is_none(), |old| old.edits.is_empty());
        if new.edits.is_empty() && keeps_old_row {
            return Ok(None);
        }
        let shape = shape_of(&new, &mut shapes);
        let before = old.map(|old| old.values_for(&shape.columns));
        Ok(Some(Edited { row: new.values_for(&shape.columns), before, shape }))
    });
    Ok(results.collect())
}

/// The shape among `known` that has the event's columns, or a new one.
fn shape_of(event: &Event, known: &mut Vec<Arc<Shape>>) -> Arc<Shape> {
    if let Some(shape) = known.iter().find(|shape| event.columns().eq(&shape.columns)) {
        return shape.clone();
    }
    let original = &event.batch.shape;
    let columns: Vec<_> = event.columns().map(str::to_owned).collect();
    let type_of = |column: &String| {
        let declared =
            original.columns.iter().zip(&original.types).find(|(name, _)| *name == column);
        declared.map(|(_, kind)| kind.clone()).unwrap_or_default()
    };
    let types =
        if original.types.is_empty() { Vec::new() } else { columns.iter().map(type_of).collect() };
    let shape = Arc::new(Shape { columns, types, ..Shape::clone(original) });
    known.push(shape.clone());
    shape
}

/// Emits each run of changes that have one shape as a batch, which keeps their order.
fn emit(Batch { shape, place, changes }: Batch, results: Results, out: &mut Stepping) {
    let mut batches: Vec<Batch> = Vec::new();
    for (mut change, result) in changes.into_iter().zip(results) {
        let new_shape = match result {
            Ok(None) => shape.clone(),
            Ok(Some(edited)) => {
                let row = std::mem::replace(&mut change.row, edited.row);
                let before = std::mem::replace(&mut change.before, edited.before);
                change.original.get_or_insert_with(|| {
                    Box::new(Original { shape: shape.clone(), row, before })
                });
                edited.shape
            }
            Err(refusal) => {
                out.rejected.emit(Rejected::new(&shape, &place, change, refusal));
                continue;
            }
        };
        match batches.last_mut().filter(|batch| Arc::ptr_eq(&batch.shape, &new_shape)) {
            Some(batch) => batch.changes.push(change),
            None => batches.push(Batch {
                shape: new_shape,
                place: place.clone(),
                changes: vec![change].into(),
            }),
        }
    }
    out.batches.extend(batches);
}
