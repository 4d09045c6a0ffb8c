//! A collection from an iterator.

use crate::beam::engine::BUNDLE_ELEMENTS;
use crate::beam::{
    BoxError, Element, PCollection, PTransform, Pipeline, Read, Resumption, Source, SourceOutput,
};

/// Makes a bounded collection, at time 0, on worker 0. The iterator is read as the budget allows.
/// With checkpoints, it must give the same elements in the same order in every run.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements([1, 2, 3], |pipeline| pipeline.apply("numbers", Create::of(1..=3)));
/// ```
pub struct Create<T>(Box<dyn Iterator<Item = T> + Send>);

impl<T> Create<T> {
    /// A transform that gives `elements`.
    pub fn of(elements: impl IntoIterator<Item = T, IntoIter: Send + 'static>) -> Self {
        Self(Box::new(elements.into_iter()))
    }
}

impl<T: Element> PTransform<Pipeline> for Create<T> {
    type Output = PCollection<T>;

    fn expand(self, pipeline: Pipeline) -> PCollection<T> {
        Read::from(self).expand(pipeline)
    }
}

impl<T: Element> Source for Create<T> {
    type Item = T;

    const RESUMPTION: Resumption = Resumption::Replay;

    async fn run(mut self, mut out: SourceOutput<T>) -> Result<(), BoxError> {
        loop {
            out.room().await;
            let bundle: Vec<T> = self.0.by_ref().take(BUNDLE_ELEMENTS).collect();
            if bundle.is_empty() {
                return Ok(());
            }
            let bytes = size_of_val(bundle.as_slice());
            out.emit_all(bundle, bytes).await;
        }
    }
}
