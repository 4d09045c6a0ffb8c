//! Everything that a run is made of, opened from a pipeline file.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};

use super::binding::{Binder, Origin};
use super::checkpoint::Identity;
use crate::config::PipelineFile;
use crate::connect::{self, live};
use crate::dead_letter::Folder;
use crate::mapping::Mapping;
use crate::mapping::step::Step;
use crate::model::Fault;
use crate::sink::Sink;
use crate::sink::guarded::claims::Claims;
use crate::sink::ordered::OrderedSink;
use crate::source::{Context, Fetcher, Source};
use crate::store::Store;

pub type OpenSource =
    Box<dyn Fn(Context) -> BoxFuture<'static, Result<Box<dyn Source>, Fault>> + Send + Sync>;

pub struct Parts {
    pub file: PipelineFile,
    pub identity: Identity,
    pub origins: Vec<Origin>,
    pub state: Store,
    pub letters: Folder,
    pub open_source: OpenSource,
    pub fetcher: Option<Arc<dyn Fetcher>>,
    /// Those of a live source. The job's checks share their connections with the `fetcher`.
    pub shards: Vec<live::Connected>,
    pub steps: Vec<Step>,
    /// For a target that has tables.
    pub claims: Option<Claims>,
    /// For a target that has tables.
    pub binder: Option<Binder>,
    pub sink: Arc<dyn Sink>,
    /// For a live source and a target that has tables, in either mode.
    pub ordered: Option<Arc<OrderedSink>>,
    /// The mapping's fingerprint.
    pub mapping: u64,
    /// Bytes of changes in flight.
    pub budget: usize,
    pub between_saves: Duration,
    /// Whether the source gives its changes in commit order.
    pub is_ordered: bool,
}

impl Parts {
    /// See [`Context::state`].
    pub fn source_state(&self) -> Store {
        self.state.child("source")
    }

    /// The parts around a sink. Nothing is read or written yet.
    pub async fn around(
        sink: Arc<dyn Sink>,
        file: &PipelineFile,
        mapping: &Mapping,
    ) -> Result<Self, Fault> {
        let (own, shards) = (file.clone(), live::any_drivers(file)?);
        Ok(Self {
            file: file.clone(),
            identity: connect::identity(file),
            origins: Origin::of(file)?,
            state: connect::state(file).await?,
            letters: connect::letters(file).await?,
            open_source: Box::new(move |context| connect::source(own.clone(), context).boxed()),
            fetcher: connect::fetcher(file, &shards),
            shards,
            steps: Vec::new(),
            claims: None,
            binder: None,
            sink,
            ordered: None,
            mapping: mapping.fingerprint(),
            budget: file.run.budget(),
            // GCS takes one write a second to an object.
            between_saves: Duration::from_secs(1),
            is_ordered: connect::is_ordered(file),
        })
    }
}
