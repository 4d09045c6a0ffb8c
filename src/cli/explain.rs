//! `spanferry explain`.

use super::{Exit, terminal};
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::ops::explain;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The pipeline file
    pipeline: String,
    /// Print DOT, for Graphviz, in place of Mermaid
    #[arg(long)]
    dot: bool,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    let graph = explain::graph(PipelineFile::load(&args.pipeline).await?).await?;
    terminal::print(if args.dot { graph.dot() } else { graph.mermaid() }.trim_end());
    Ok(Exit::Done)
}
