//! Keeps one process of a cluster running across the loss of a peer.
//!
//! Timely cannot reconnect, so the job runs in a child, which is this executable with the same
//! arguments. A child that loses a peer exits, and its successor resumes from the checkpoint.
//!
//! The child's standard input is a pipe from the supervisor. A byte on it asks the child to stop.
//! Its end means that the supervisor was killed, and the child dies with it.

use std::io::{self, Read};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::error::JobError;
use crate::beam::ClusterOptions;
use crate::model::Fault;

/// The exit status with which a child asks to be started again: `EX_TEMPFAIL`.
pub const PEER_LOST: u8 = 75;

/// In a child, how many came before it.
const RESTARTS_VARIABLE: &str = "SPANFERRY_SUPERVISED_RESTARTS";

/// How long a process other than 0 stays after a request to stop. When the whole cluster is
/// stopped at once, process 0 needs the others to finish the epochs in flight.
const GRACE: Duration = Duration::from_secs(5);

/// Whether a supervisor started this process.
#[cfg(feature = "server")]
pub fn is_child() -> bool {
    std::env::var_os(RESTARTS_VARIABLE).is_some()
}

/// In the child, gives the options to run with. The supervisor never returns them: it exits with
/// the status of its last child. `stop` is the request to finish what is in flight and exit; it
/// passes from the supervisor to the child.
pub async fn enter(
    hosts: Vec<String>,
    process: usize,
    fingerprint: &str,
    stop: CancellationToken,
) -> Result<ClusterOptions, Fault> {
    let options = ClusterOptions::from_env(hosts, process).map_err(JobError::ClusterOptions)?;
    let Ok(restarts) = std::env::var(RESTARTS_VARIABLE) else {
        std::process::exit(supervise(&stop).await?.into());
    };
    obey_supervisor(stop.clone()).map_err(JobError::Child)?;

    let has_joined = Arc::new(AtomicBool::new(false));
    tokio::spawn(exit_when_stopped(process, has_joined.clone(), stop));
    let options = options.fingerprint(fingerprint).rejoining(restarts != "0");
    Ok(options.on_join(move || has_joined.store(true, Ordering::SeqCst)))
}

async fn supervise(stop: &CancellationToken) -> Result<u8, Fault> {
    let program = std::env::current_exe().map_err(JobError::Child)?;
    let mut restarts = 0_u64;
    loop {
        let mut child = Command::new(&program)
            .args(std::env::args_os().skip(1))
            .env(RESTARTS_VARIABLE, restarts.to_string())
            .stdin(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(JobError::Child)?;
        let mut input = child.stdin.take().expect("standard input was piped");
        let status = match stop.run_until_cancelled(child.wait()).await {
            Some(status) => status,
            None => {
                // It fails only if the child has already gone.
                let _ = input.write_all(b"\n").await;
                child.wait().await
            }
        };
        let status = status.map_err(JobError::Child)?;
        match status.code().and_then(|code| u8::try_from(code).ok()) {
            Some(PEER_LOST) | None if stop.is_cancelled() => return Ok(0),
            Some(PEER_LOST) => info!("starting again from the checkpoint, once every peer is back"),
            Some(code) => return Ok(code),
            None => return Err(JobError::Killed(status).into()),
        }
        restarts += 1;
    }
}

/// In a child: a byte on standard input cancels `stop`, and the end of that input ends the process.
pub fn obey_supervisor(stop: CancellationToken) -> io::Result<()> {
    std::thread::Builder::new().name("leash".to_owned()).spawn(move || {
        while io::stdin().read_exact(&mut [0]).is_ok() {
            stop.cancel();
        }
        std::process::exit(1);
    })?;
    Ok(())
}

/// Process 0 of a running cluster stops by draining the pipeline. Any other has nothing to save.
async fn exit_when_stopped(process: usize, has_joined: Arc<AtomicBool>, stop: CancellationToken) {
    stop.cancelled().await;
    if has_joined.load(Ordering::SeqCst) {
        if process == 0 {
            return;
        }
        tokio::time::sleep(GRACE).await;
    }
    std::process::exit(0);
}
