//! Differential dataflow's operators, over rows of bytes.
//!
//! Keys and values are bincode, so its large generic operators are compiled once, and users' types
//! need no order. Two values are the same if their bytes are.

use std::sync::Arc;

use differential_dataflow::{AsCollection, VecCollection};
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::progress::operate::FrontierInterest;

use crate::beam::engine::time::{self, Time};
use crate::beam::engine::{Bundle, Stream};
use crate::beam::recipe::Kind;
use crate::beam::{BoxError, Element, PCollection, Portable};

/// A key and a value.
pub type Row = (Vec<u8>, Vec<u8>);
pub type Rows = PCollection<(Row, i64)>;

type Collection<'scope> = VecCollection<'scope, Time, Row, i64>;

pub fn encode<T: Element, K: Portable, V: Portable>(
    updates: &PCollection<(T, i64)>,
    split: fn(T) -> (K, V),
) -> Rows {
    let encoded = updates.per_bundle(move |time, updates, out| {
        let rows = updates.into_iter().map(|(element, diff)| {
            let (key, value) = split(element);
            Ok(((bincode::serialize(&key)?, bincode::serialize(&value)?), diff))
        });
        out.bundle(0, time, Bundle::of(rows.collect::<bincode::Result<Vec<(Row, i64)>>>()?));
        Ok(())
    });
    encoded.output(None)
}

/// Gets a row's key, value, time and change.
type Reader<T> = fn(&[u8], &[u8], u64, i64) -> Result<T, BoxError>;

pub fn decode<T: Element>(rows: &Rows, read: Reader<T>) -> PCollection<T> {
    let decoded = rows.per_bundle(move |time, rows, out| {
        let elements =
            rows.iter().map(|((key, value), diff)| read(key, value, time::public(time), *diff));
        out.bundle(0, time, Bundle::of(elements.collect::<Result<_, _>>()?));
        Ok(())
    });
    decoded.output(None)
}

/// Sums the changes of each row at each time, and drops those that cancel.
pub fn consolidate(rows: &Rows) -> Rows {
    add(&[rows], |mut inputs| inputs.remove(0).consolidate())
}

/// The value of a joined row is the two values, one after the other, which is their pair's bincode.
pub fn join(left: &Rows, right: &Rows) -> Rows {
    add(&[left, right], |mut inputs| {
        let (left, right) = (inputs.remove(0), inputs.remove(0));
        left.join_map(right, |key, left, right| (key.clone(), [left.as_slice(), right].concat()))
    })
}

/// Gives the value of a key that has these values, each so many times.
pub type Reducer = dyn Fn(&[u8], &[(&Vec<u8>, i64)]) -> Vec<u8> + Send + Sync;

pub fn reduce(rows: &Rows, reducer: Arc<Reducer>) -> Rows {
    add(&[rows], move |mut inputs| {
        let reducer = reducer.clone();
        inputs.remove(0).reduce(move |key, values, out| out.push((reducer(key, values), 1)))
    })
}

fn add(
    inputs: &[&Rows],
    operator: impl for<'scope> Fn(Vec<Collection<'scope>>) -> Collection<'scope> + Send + Sync + 'static,
) -> Rows {
    let edges: Vec<_> = inputs.iter().map(|rows| &rows.edge).collect();
    let kind = Kind::Native(Arc::new(move |streams| {
        leave(operator(streams.into_iter().map(enter).collect()))
    }));
    inputs[0].pipeline().add(&edges, kind).needs(|needs| needs.whole_times = true).output(None)
}

/// All changes of one public time take effect together, at its last step.
fn enter(stream: Stream<'_>) -> Collection<'_> {
    let mut builder = OperatorBuilder::new("enter".to_owned(), stream.scope());
    let mut input = builder.new_input(stream, Pipeline);
    builder.set_notify_for(0, FrontierInterest::Never);
    let (mut output, updates) = builder.new_output::<Vec<(Row, Time, i64)>>();
    builder.build(|_| {
        move |_| {
            input.for_each(|arrival, bundle| {
                let time = *arrival.least().expect("every bundle is sent at a time");
                let time = time::last_step(time::public(time));
                let rows = std::mem::take(bundle).into_vec::<(Row, i64)>();
                let mut updates = rows.into_iter().map(|(row, diff)| (row, time, diff)).collect();
                output.activate().give(&arrival.delayed(&time, 0), &mut updates);
            });
        }
    });
    updates.as_collection()
}

fn leave(collection: Collection<'_>) -> Stream<'_> {
    let mut builder = OperatorBuilder::new("leave".to_owned(), collection.scope());
    let mut input = builder.new_input(collection.inner, Pipeline);
    builder.set_notify_for(0, FrontierInterest::Never);
    let (mut output, stream) = builder.new_output::<Bundle>();
    builder.build(|_| {
        move |_| {
            input.for_each(|arrival, updates| {
                updates.sort_by_key(|&(_, time, _)| time);
                for same_time in updates.chunk_by_mut(|a, b| a.1 == b.1) {
                    let capability = arrival.delayed(&same_time[0].1, 0);
                    let rows =
                        same_time.iter_mut().map(|(row, _, diff)| (std::mem::take(row), *diff));
                    output
                        .activate()
                        .give(&capability, &mut Bundle::of::<(Row, i64)>(rows.collect()));
                }
                updates.clear();
            });
        }
    });
    stream
}
