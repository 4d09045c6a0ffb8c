//! Output that is staged at once, and made visible only with the checkpoint that covers it.

use std::sync::Arc;

use async_trait::async_trait;

use super::{Changes, Saved};
use crate::beam::engine::time::Time;
use crate::beam::engine::{Bundle, Emitter, Operator, Step};
use crate::beam::pipeline::factory;
use crate::beam::{BoxError, PCollection, PTransform};

/// Makes staged output visible, on process 0. A token names one piece of it.
#[async_trait]
pub trait Publisher: Send + Sync {
    /// Where it publishes. A checkpoint that was made for another place is refused.
    fn place(&self) -> String;

    /// Fails unless `publish` will find all of these. It is called before their checkpoint commits.
    async fn check(&self, tokens: &[String]) -> Result<(), BoxError>;

    /// After a crash it is called again, with tokens that may have been published.
    async fn publish(&self, tokens: &[String]) -> Result<(), BoxError>;

    /// Discards what earlier generations staged. `is_new` if there is no checkpoint.
    async fn recover(&self, generation: u64, is_new: bool) -> Result<(), BoxError>;
}

/// Has each token published with its checkpoint. Without checkpoints it does nothing.
pub struct Publish(pub Arc<dyn Publisher>);

impl PTransform<PCollection<String>> for Publish {
    type Output = ();

    fn expand(self, tokens: PCollection<String>) {
        let staging =
            factory(|worker| Ok(Staging(worker.has_checkpoints().then(Changes::default))));
        let ports = tokens.feed(staging).needs(|needs| {
            needs.saved = Some(Saved::on_first_worker(format!("output to {}", self.0.place())));
            needs.publisher = Some(self.0);
        });
        ports.output::<()>(None);
    }
}

struct Staging(Option<Changes>);

impl Operator for Staging {
    fn receive(&mut self, _: usize, _: Time, bundle: Bundle, _: &mut Emitter) -> Step {
        let Some(staged) = &mut self.0 else { return Ok(()) };
        bundle.into_vec::<String>().iter().try_for_each(|it| staged.put_encoded(it.as_bytes(), &[]))
    }

    fn save(&mut self, changes: &mut Changes) -> Step {
        changes.append(self.0.replace(Changes::default()).unwrap_or_default());
        Ok(())
    }
}
