//! Output that goes with a checkpoint: it is made visible only then, and its place proves that it
//! belongs to this state.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;

use super::{Changes, Saved};
use crate::beam::engine::time::Time;
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::{BoxError, PCollection, PTransform};

/// How far a checkpoint has a step's output. A place keeps the mark that it has reached, so it shows
/// when it is another place, or when it or the state has gone back in time.
#[derive(Clone, Copy)]
pub struct Mark<'a> {
    /// Random for each state.
    pub state: &'a str,
    pub step: &'a str,
    /// How many checkpoints have had output of the step.
    pub number: u64,
    /// Names the output of the last of those, unless it is known to have been published.
    pub tokens: &'a [String],
}

/// Looks after a place of output, on process 0.
#[async_trait]
pub trait Publisher: Send + Sync {
    /// What it writes, for a checkpoint to know the step by.
    fn kind(&self) -> String;

    /// Fails unless a run may go on from `mark`. It changes nothing, as another may be running.
    async fn admit(&self, mark: Mark<'_>) -> Result<(), BoxError>;

    /// Takes the place over, and finishes or discards what earlier generations left.
    async fn recover(&self, mark: Mark<'_>, generation: u64) -> Result<(), BoxError>;

    /// Called before a checkpoint that has output commits.
    async fn prepare(&self, mark: Mark<'_>) -> Result<(), BoxError>;

    /// Called after it has.
    async fn publish(&self, mark: Mark<'_>) -> Result<(), BoxError>;
}

/// Hands each token to a publisher with its checkpoint. Without checkpoints it does nothing.
pub struct Publish(pub Arc<dyn Publisher>);

impl PTransform<PCollection<String>> for Publish {
    type Output = ();

    fn expand(self, tokens: PCollection<String>) {
        let staging = factory(|worker| Ok(Staging(worker.has_checkpoints().then(BTreeSet::new))));
        let ports = tokens.feed(staging).saves(Saved::on_first_worker(self.0.kind()));
        ports.needs(|needs| needs.publisher = Some(self.0)).output::<()>(None);
    }
}

struct Staging(Option<BTreeSet<String>>);

impl Operator for Staging {
    fn receive(&mut self, _: usize, _: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        if let Some(tokens) = &mut self.0 {
            tokens.extend(bundle.into_vec::<String>());
        }
        Ok(())
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        let tokens = self.0.as_mut().map(std::mem::take).unwrap_or_default();
        tokens.iter().try_for_each(|token| changes.put_encoded(token.as_bytes(), &[]))
    }
}
