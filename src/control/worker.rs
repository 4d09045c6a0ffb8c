//! The child process that runs one job of a server.
//!
//! It reads one line of JSON, its [`Order`], from standard input, and then stops on any
//! further byte there, or exits if the pipe closes. It writes one line, its [`Ending`], to standard
//! output.

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::admission::Environment;
use super::error::ControlError;
use crate::model::{ErrorClass, Fault};
use crate::run::error::JobError;
use crate::run::{Job, RunOptions, reverse, supervisor};

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub pipeline: String,
    pub environment: Environment,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Ending {
    /// The job was cut over with no way back, or cut back.
    Finished,
    /// It may do better if it is started again.
    Passing(String),
    Failed(String),
}

/// Follows the ordered pipeline until `stop`, or until the server says so. After a cutover with
/// `[rollback]`, it goes on with the way back.
pub async fn work(stop: CancellationToken) -> Ending {
    match follow(&stop).await {
        Ok(()) if stop.is_cancelled() => Ending::Passing("its process was told to stop".into()),
        Ok(()) => Ending::Finished,
        // It was cut over while it had no process.
        Err(fault) if matches!(fault.downcast_ref(), Some(JobError::Sealed)) => Ending::Finished,
        Err(fault) if fault.class() == ErrorClass::Unavailable => {
            Ending::Passing(fault.to_string())
        }
        Err(fault) => Ending::Failed(fault.to_string()),
    }
}

async fn follow(stop: &CancellationToken) -> Result<(), Fault> {
    let unordered =
        |error: std::io::Error| ControlError::Usage(format!("only `serve` starts this: {error}"));
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).map_err(unordered)?;
    let order: Order = serde_json::from_str(&line).map_err(|error| unordered(error.into()))?;
    supervisor::obey_supervisor(stop.clone()).map_err(unordered)?;
    let file = order.environment.reread(&order.pipeline)?;
    order.environment.boundary.enforce();
    let options =
        RunOptions { stop: stop.clone(), is_served: true, ..RunOptions::default().follow() };
    if reverse::begun(&file).await?.is_none() {
        let ended = Job::new(file.clone()).run(&options).await;
        if stop.is_cancelled() || reverse::begun(&file).await?.is_none() {
            return ended.map(drop);
        }
    }
    Job::new(file.reversed()).run(&options.workers(1)).await.map(drop)
}
