//! `spanferry serve`.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::Exit;
use super::run::stop_on_signal;
use crate::control::{self, ControlError, Environment, Listener, TOKEN_VARIABLE};
use crate::model::Fault;
use crate::store::Store;

pub const USUAL_ADDRESS: &str = "127.0.0.1:8787";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder or gs://bucket/prefix that keeps the jobs
    #[arg(long, value_name = "PATH")]
    state: String,
    /// Any address but loopback needs SPANFERRY_API_TOKEN
    #[arg(long, value_name = "ADDR", default_value = USUAL_ADDRESS)]
    listen: String,
    /// Variables that ${NAME} may read in a submitted pipeline
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    allow_env: Vec<String>,
    /// Folders, files and gs://bucket/prefix that a submitted pipeline may use, beside the current
    /// folder
    #[arg(long, value_name = "PATH")]
    allow_path: Vec<String>,
    /// How long this server may be silent before a standby takes over
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
    lease_seconds: u16,
}

pub async fn run(args: Args) -> Result<Exit, Fault> {
    if args.allow_env.iter().any(|name| name == TOKEN_VARIABLE) {
        let message = format!("no pipeline may read {TOKEN_VARIABLE}; take it out of --allow-env");
        return Err(ControlError::Usage(message).into());
    }
    let base = std::env::current_dir()
        .map_err(|error| ControlError::Usage(format!("cannot use the current folder: {error}")))?;
    let listener = Listener::bind(&args.listen).await?;
    let state = Store::open(&args.state, &base).await?;
    let boundary = control::boundary(&base, &args.allow_path, &args.state)?;
    let environment = Environment { base, allowed: args.allow_env, boundary };
    let (stop, lease) = (CancellationToken::new(), Duration::from_secs(args.lease_seconds.into()));
    stop_on_signal(stop.clone());
    control::serve(listener, &state, lease, environment, stop).await?;
    Ok(Exit::Done)
}
