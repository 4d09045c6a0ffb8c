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
    if connect::table_settings(&file).is_some() {
        file.stand_ins.target = Some(embedded::in_memory("")?);
    }
    Ok(job::graph(Job::new(file).open(1).await?))
}
