//! `spanferry reverse`.

use super::{Exit, run, terminal};
use crate::config::PipelineFile;
use crate::model::Fault;
use crate::run::reverse;
use crate::sink::rollback::RollbackError;

pub async fn run(args: run::CommonArgs) -> Result<Exit, Fault> {
    let there = PipelineFile::load(&args.pipeline).await?;
    let file = reverse::required(&there).await?;
    if crate::run::status(&file).await?.sealed {
        let message = "the way back has ended, by a cutback or a cleanup, and applies nothing more";
        return Err(RollbackError::Usage(message.into()).into());
    }
    #[cfg(feature = "server")]
    args.listen(&there).await?;
    // Its commits are in one line, so a second worker would have nothing to do.
    let options = args.options().workers(1);
    let (stop, status) = (options.stop.clone(), options.status.subscribe());
    let exit = run::run_file(file, &args.pipeline, options, args.json).await?;
    args.require_end(&stop)?;
    let status = status.borrow();
    let warnings = if status.sealed { &[][..] } else { &status.progress.warnings };
    warnings.iter().for_each(|warning| terminal::tell(format_args!("warning: {warning}")));
    Ok(if warnings.is_empty() { exit } else { Exit::Attention })
}
