//! `serve`: the lease, the jobs' processes and the API, from start to stop.

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::access::Listener;
use super::admission::Environment;
use super::error::ControlError;
use super::jobs::Jobs;
use super::registry::{Registry, Role};
use super::routes;
use super::runner::Runner;
use crate::store::Store;

/// Serves until `stop`; then lets the jobs finish their epochs, and hands the lease on.
pub async fn serve(
    listener: Listener,
    state: &Store,
    lease: Duration,
    environment: Environment,
    stop: CancellationToken,
) -> Result<(), ControlError> {
    // `state` is open already, so it alone is not held to the boundary.
    environment.boundary.clone().enforce();
    let registry = Registry::new(state, listener.address.to_string(), lease);
    let (secrets, runs) = (environment.secrets(), Default::default());
    let runner = Arc::new(Runner { registry, environment, secrets, runs, closing: stop });
    let answer = async {
        // Callers wait in the socket's queue, so that none is turned away by a server about to lead.
        let _ = runner.registry.watch().wait_for(|view| view.role != Role::Undecided).await;
        if let Role::Standby { leader } = runner.registry.view().role {
            tracing::info!("standing by for the server on {leader}");
        }
        routes::answer(listener, Jobs::Served(runner.clone())).await
    };
    let drained = async {
        runner.closing.cancelled().await;
        runner.stopped(&|_| true).await;
    };
    tokio::select! {
        error = runner.registry.keep() => return Err(error),
        error = answer => return Err(error),
        () = runner.clone().start_wanted() => {}
        () = drained => {}
    }
    runner.registry.resign().await
}
