//! Everything that a run is made of, opened from a pipeline file.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};

use super::binding::{Binder, Origin};
use super::checkpoint::Identity;
use crate::config::PipelineFile;
use crate::connect;
use crate::dead_letter::Folder;
use crate::mapping::Mapping;
use crate::mapping::step::Step;
use crate::model::Fault;
use crate::sink::Sink;
use crate::sink::guarded::claims::Claims;
use crate::source::{Context, Fetcher, Source};
use crate::store::Store;

pub type OpenSource =
    Box<dyn Fn(Context) -> BoxFuture<'static, Result<Box<dyn Source>, Fault>> + Send + Sync>;

pub struct Parts {
    pub identity: Identity,
    pub origins: Vec<Origin>,
    pub base: PathBuf,
    pub state: Store,
    pub letters: Folder,
    pub open_source: OpenSource,
    pub fetcher: Option<Arc<dyn Fetcher>>,
    pub steps: Vec<Step>,
    /// For a target that has tables.
    pub claims: Option<Claims>,
    /// For a target that has tables.
    pub binder: Option<Binder>,
    pub sink: Arc<dyn Sink>,
    /// The mapping's fingerprint.
    pub mapping: u64,
    /// Bytes of changes in flight.
    pub budget: usize,
    /// Whether each commit leaves a line under `success/`.
    pub audits: bool,
    pub pause_after: u64,
    pub between_saves: Duration,
    /// See [`Version::count_restarts`](crate::model::Version::count_restarts).
    pub restarts: Vec<i64>,
    /// Whether the source gives its changes in commit order.
    pub is_ordered: bool,
}

impl Parts {
    /// The parts around a sink. Nothing is read or written yet.
    pub async fn around(
        sink: Arc<dyn Sink>,
        file: &PipelineFile,
        mapping: &Mapping,
    ) -> Result<Self, Fault> {
        file.restrict_earlier_files();
        let own = file.clone();
        Ok(Self {
            identity: connect::identity(file),
            origins: Origin::of(file)?,
            base: file.base.clone(),
            state: connect::state(file).await?,
            letters: connect::letters(file).await?,
            open_source: Box::new(move |context| connect::source(own.clone(), context).boxed()),
            fetcher: connect::fetcher(file).await?,
            steps: Vec::new(),
            claims: None,
            binder: None,
            sink,
            mapping: mapping.fingerprint(),
            budget: file.run.memory_mib << 20,
            audits: file.dead_letters.success,
            pause_after: file.dead_letters.pause_after,
            // GCS takes one write a second to an object.
            between_saves: Duration::from_secs(1),
            restarts: connect::restarts(file),
            is_ordered: connect::is_ordered(file),
        })
    }
}
