//! The Beam layer, through its public API.

mod changing;
mod checkpoints;
mod examples;
mod flow;
mod golden;
mod grouping;
mod io;
mod kills;
mod refusals;
mod splittable;
mod triggers;

use spanferry::beam::{Element, PCollection, Pipeline, TestPipeline, TestStream};

/// Each watermark, and what is emitted at it.
type Script<T> = Vec<(u64, Vec<T>)>;

fn stream<T: Clone>(script: &Script<T>) -> TestStream<T> {
    let step = |stream: TestStream<T>, (time, elements): &(u64, Vec<T>)| {
        stream.advance_to(*time).emit(elements.clone())
    };
    script.iter().fold(TestStream::new(), step)
}

/// Runs on a layout that the seed picks, and sorts the result.
fn run_sorted<T: Element + Ord>(seed: u64, build: impl Fn(&Pipeline) -> PCollection<T>) -> Vec<T> {
    let runner = match seed % 5 {
        0 => TestPipeline::on_cluster(2, 2),
        workers => TestPipeline::on_workers(workers as usize),
    };
    sorted(runner.run(build).unwrap())
}

fn sorted<T: Ord>(elements: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut elements = Vec::from_iter(elements);
    elements.sort();
    elements
}
