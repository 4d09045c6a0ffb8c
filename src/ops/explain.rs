//! A job's dataflow as a graph, drawn without asking any server.

use crate::beam::Graph;
use crate::config::{PipelineFile, TargetSettings};
use crate::db::embedded;
use crate::model::Fault;
use crate::run::job::{self, Job};

pub async fn graph(mut file: PipelineFile) -> Result<Graph, Fault> {
    // The steps do not depend on the target's tables, so an empty one stands in.
    file.mapping.unlogged_cascades.clear();
    let job = Job::new(file);
    let parts = match job.file().target {
        TargetSettings::Storage(_) => job.open(1).await?,
        _ => job.open_on(embedded::in_memory("")?, 1).await?,
    };
    Ok(job::graph(parts))
}
