//! Element-wise work with the user's own function object.

use super::side_input::{AfterSides, SideInput};
use crate::beam::engine::time::{self, Time};
use crate::beam::engine::{BUNDLE_ELEMENTS, Bundle, Emitter, Operator, Step};
use crate::beam::output::flush;
use crate::beam::pipeline::factory;
use crate::beam::recipe::Kind;
use crate::beam::{BoxError, Element, Outputs, PCollection, PTransform, Portable, WorkerContext};

/// Processes one element at a time. Each worker has its own clone, and must not block on I/O:
/// that is what [`AsyncDoFn`](super::AsyncDoFn) is for. Any error ends the run.
pub trait DoFn: Clone + Send + Sync + 'static {
    /// The elements that it takes.
    type Input: Element;
    /// Where it puts its results.
    type Outputs: Outputs;

    /// Called once on each worker, before anything else.
    fn setup(&mut self, _worker: &WorkerContext) -> Result<(), BoxError> {
        Ok(())
    }

    /// Called before each bundle: some elements that share one time.
    fn start_bundle(&mut self, _time: u64) -> Result<(), BoxError> {
        Ok(())
    }

    /// Called for each element. What it emits has the element's time.
    fn process(&mut self, element: Self::Input, out: &mut Self::Outputs) -> Result<(), BoxError>;

    /// Called after each bundle, to emit what `process` has kept back.
    fn finish_bundle(&mut self, _out: &mut Self::Outputs) -> Result<(), BoxError> {
        Ok(())
    }

    /// Called once on each worker when the input has ended. After a failure, only `Drop` runs.
    fn teardown(&mut self) -> Result<(), BoxError> {
        Ok(())
    }
}

/// Applies a [`DoFn`] to every element.
///
/// ```
/// use spanferry::beam::*;
///
/// #[derive(Clone)]
/// struct Parse;
///
/// impl DoFn for Parse {
///     type Input = &'static str;
///     type Outputs = Output<u32>;
///
///     fn process(&mut self, text: &'static str, out: &mut Output<u32>) -> Result<(), BoxError> {
///         out.emit(text.parse()?);
///         Ok(())
///     }
/// }
///
/// TestPipeline::assert_elements([1, 20], |pipeline| {
///     pipeline.apply("texts", Create::of(["1", "20"])).apply("parse", ParDo::new(Parse))
/// });
/// ```
pub struct ParDo<F: DoFn> {
    do_fn: F,
    sides: Vec<SideInput<Doing<F>>>,
}

impl<F: DoFn> ParDo<F> {
    /// A transform that runs `do_fn`.
    pub fn new(do_fn: F) -> Self {
        Self { do_fn, sides: Vec::new() }
    }

    /// Has `install` give each worker's `DoFn` all of `side`, after `setup` and before the first
    /// element. The side input must be bounded, and its sources are not held to the budget.
    /// Checkpoints have nothing of it, so each run makes it anew.
    ///
    /// ```
    /// # use spanferry::beam::*;
    /// #[derive(Clone, Default)]
    /// struct Share {
    ///     total: u32,
    /// }
    ///
    /// impl DoFn for Share {
    ///     type Input = u32;
    ///     type Outputs = Output<u32>;
    ///
    ///     fn process(&mut self, part: u32, percent: &mut Output<u32>) -> Result<(), BoxError> {
    ///         percent.emit(part * 100 / self.total);
    ///         Ok(())
    ///     }
    /// }
    ///
    /// TestPipeline::assert_elements([25, 75], |pipeline| {
    ///     let parts = pipeline.apply("parts", Create::of([1, 3]));
    ///     let total = parts.apply("total", CombineGlobally::new(Sum));
    ///     let share = ParDo::new(Share::default()).side_input(&total, |share, total| share.total = total[0]);
    ///     parts.apply("share", share)
    /// });
    /// ```
    pub fn side_input<S: Portable>(
        mut self,
        side: &PCollection<S>,
        install: impl Fn(&mut F, Vec<S>) + Send + Sync + 'static,
    ) -> Self {
        let install = move |doing: &mut Doing<F>, elements| install(&mut doing.do_fn, elements);
        self.sides.push(SideInput::new(side.clone(), install));
        self
    }
}

impl<F: DoFn> PTransform<PCollection<F::Input>> for ParDo<F> {
    type Output = <F::Outputs as Outputs>::Collections;

    fn expand(self, input: PCollection<F::Input>) -> Self::Output {
        let (sides, installs): (Vec<_>, Vec<_>) =
            self.sides.into_iter().map(SideInput::connect).unzip();
        let doing = factory(move |worker| {
            let mut do_fn = self.do_fn.clone();
            do_fn.setup(worker)?;
            Ok(AfterSides::new(Doing { do_fn, outputs: F::Outputs::default() }, &installs))
        });
        let inputs: Vec<_> = [&input.edge].into_iter().chain(&sides).collect();
        let ports = input.pipeline().add(&inputs, Kind::Local(doing));
        F::Outputs::declare(&ports.needs(|needs| needs.sides = sides.len()))
    }
}

struct Doing<F: DoFn> {
    do_fn: F,
    outputs: F::Outputs,
}

impl<F: DoFn> Operator for Doing<F> {
    fn receive(&mut self, _: usize, time: Time, bundle: Bundle, out: &mut Emitter) -> Step {
        self.do_fn.start_bundle(time::public(time))?;
        for element in bundle.into_vec() {
            self.do_fn.process(element, &mut self.outputs)?;
            if self.outputs.buffered() >= BUNDLE_ELEMENTS {
                flush(&mut self.outputs, time, out);
            }
        }
        self.do_fn.finish_bundle(&mut self.outputs)?;
        flush(&mut self.outputs, time, out);
        Ok(())
    }

    fn finish(&mut self) -> Step {
        self.do_fn.teardown()
    }
}
