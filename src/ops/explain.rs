//! A job's dataflow as a graph, drawn without asking any server.

use crate::beam::Graph;
use crate::config::PipelineFile;
use crate::connect;
use crate::db::embedded;
use crate::model::Fault;
use crate::run::job::{self, Job};

pub async fn graph(mut file: PipelineFile) -> Result<Graph, Fault> {
    // The steps do not depend on the target's tables, so an empty one stands in.
    file.mapping.unlogged_cascades.clear();
    let job = Job::new(file);
    let parts = match connect::table_settings(job.file()) {
        None => job.open(1).await?,
        Some(_) => job.open_on(embedded::in_memory("")?, 1).await?,
    };
    Ok(job::graph(parts))
}
