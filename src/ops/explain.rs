//! A job's dataflow as a graph, drawn without asking any server.

use crate::beam::Graph;
use crate::config::PipelineFile;
use crate::connect;
use crate::db::embedded;
use crate::model::Fault;
use crate::run::job::{self, Job};
use crate::run::parts::Parts;

pub async fn graph(mut file: PipelineFile) -> Result<Graph, Fault> {
    let mapping = connect::mapping(&file).await?;
    if let Some(sink) = connect::sink::to_draw(&file, &mapping)? {
        return Ok(job::graph(Parts::around(sink, &file, &mapping).await?));
    }
    // The steps do not depend on the target's tables, so an empty one stands in.
    file.mapping.unlogged_cascades.clear();
    file.stand_ins.target = Some(embedded::in_memory("")?);
    Ok(job::graph(Job::new(file).open(1).await?))
}
