//! Runs timely's communication over links of our own, which are authenticated, encrypted and watched.

mod calls;
mod handshake;
mod link;
mod mesh;
mod options;
mod tls;
mod wire;

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use timely::communication::allocator::ProcessBuilder;
use timely::communication::allocator::zero_copy::initialize::{
    CommsGuard, initialize_networking_from_sockets,
};
use timely::communication::{AllocatorBuilder, Hooks};

use super::engine::Run;
use super::{BoxError, Error, ErrorKind};
pub use calls::{Calls, Reply, Switchboard};
use handshake::Handshake;
use link::{Counts, Frame, Pipe};
use mesh::Mesh;
pub use options::ClusterOptions;

/// This process's part in a cluster that has formed.
pub struct Membership {
    run: Arc<Run>,
    name: String,
    pipes: Vec<Pipe>,
    timely_threads: CommsGuard,
    mesh_thread: JoinHandle<Counts>,
}

impl Membership {
    /// Waits for every peer, and gives an allocator for each worker. `shape` describes the graph.
    pub fn join(
        options: &ClusterOptions,
        shape: &str,
        run: &Arc<Run>,
    ) -> Result<(Self, Vec<AllocatorBuilder>), Error> {
        let handshake = Handshake::new(options, run.workers, shape).map_err(system)?;
        let (formed, forming) = crossbeam_channel::bounded(1);
        let (own_options, own_run) = (options.clone(), run.clone());
        // A thread of its own keeps the heartbeats going however busy the user's runtime is.
        let mesh_thread = thread::Builder::new().name("cluster".to_owned()).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let served = runtime.map_err(system).and_then(|runtime| {
                runtime.block_on(async {
                    let mut mesh = Mesh::listen(own_options, handshake).await?;
                    let _ = formed.send(Ok(mesh.form().await?));
                    Ok(mesh.serve(|error| own_run.fail(error)).await)
                })
            });
            served.map_err(|error| formed.send(Err(error))).unwrap_or_default()
        });
        let mesh_thread = mesh_thread.map_err(system)?;
        let sockets = forming.recv().map_err(system)??;
        if let Some(joined) = &options.on_join {
            joined();
        }
        if let Some(calls) = &options.calls {
            calls.connect(sockets.clone());
        }

        let pipes = sockets.iter().flatten().cloned().collect();
        let hooks = Hooks::default();
        let local = ProcessBuilder::new_typed_vector(run.workers, hooks.refill.clone(), None);
        let (allocators, timely_threads) =
            initialize_networking_from_sockets(local, sockets, options.process, run.workers, hooks)
                .map_err(system)?;
        let name = options.describe(options.process);
        let membership = Self { run: run.clone(), name, pipes, timely_threads, mesh_thread };
        Ok((membership, allocators.into_iter().map(AllocatorBuilder::Tcp).collect()))
    }

    /// Tells the peers how the run ended here, once its workers have stopped, and waits to hear the
    /// same from them. Gives the sum of their counters.
    pub fn leave(self) -> Counts {
        let Self { run, name, pipes, timely_threads, mesh_thread } = self;
        let failure = || {
            run.with_failure(|error| match error.kind() {
                ErrorKind::PeerLost => Frame::Lost(error.to_string()),
                ErrorKind::PeerFailed => Frame::Failed(error.to_string()),
                _ => Frame::Failed(format!("in {name}, {:.4000}", error.to_string())),
            })
        };
        let tell = |frame: Frame| pipes.iter().for_each(|pipe| pipe.send(frame.clone()));
        // Timely's threads end only when the peers' workers do, so a failure is told first.
        failure().into_iter().for_each(tell);
        drop(timely_threads);
        tell(failure().unwrap_or_else(|| Frame::Finished(run.counters.snapshot())));
        mesh_thread.join().unwrap_or_default()
    }
}

fn system(cause: impl Into<BoxError>) -> Error {
    Error::new(ErrorKind::System, format!("cannot start the cluster's links: {}", cause.into()))
}
