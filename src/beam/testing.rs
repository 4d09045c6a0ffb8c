//! Testing a pipeline: a scripted stream in, exact contents out.

use std::fmt::Debug;
use std::io;
use std::net::TcpListener;
use std::sync::Arc;

use super::{
    BoxError, ClusterOptions, Collect, Element, Error, ErrorKind, PCollection, PTransform,
    Pipeline, Read, Resumption, RunOptions, Source, SourceOutput,
};

/// Runs a pipeline and returns one of its collections.
#[derive(Clone, Copy, Debug)]
pub struct TestPipeline {
    processes: usize,
    workers: usize,
}

impl TestPipeline {
    /// Runs on this many workers in one process.
    pub fn on_workers(workers: usize) -> Self {
        Self { processes: 1, workers }
    }

    /// Runs as a cluster with this many workers in each process. Threads stand in for the
    /// processes, and talk over loopback as real ones do, so elements are serialised.
    pub fn on_cluster(processes: usize, workers: usize) -> Self {
        Self { processes, workers }
    }

    /// Runs what `build` makes, once for each process, and returns the elements of its collection
    /// in no order.
    pub fn run<T: Element>(
        self,
        build: impl Fn(&Pipeline) -> PCollection<T>,
    ) -> Result<Vec<T>, Error> {
        self.run_with(&RunOptions::default(), build)
    }

    /// Like [`run`](Self::run), with the budget, runtime and checkpoints of `options`.
    pub fn run_with<T: Element>(
        self,
        options: &RunOptions,
        build: impl Fn(&Pipeline) -> PCollection<T>,
    ) -> Result<Vec<T>, Error> {
        let (mut pipelines, mut collected) = (Vec::new(), Vec::new());
        for _ in 0..self.processes.max(1) {
            let pipeline = Pipeline::new();
            collected.push(build(&pipeline).apply("collect", Collect));
            pipelines.push(pipeline);
        }
        self.run_all(options, &pipelines)?;
        Ok(collected.iter().flat_map(|part| part.take()).collect())
    }

    fn run_all(self, options: &RunOptions, pipelines: &[Pipeline]) -> Result<(), Error> {
        let options = options.clone().workers(self.workers);
        if let [alone] = pipelines {
            return alone.run(&options).map(drop);
        }
        let members = loopback_cluster(pipelines.len())
            .map_err(|error| Error::new(ErrorKind::System, error))?;
        let errors = std::thread::scope(|scope| {
            let running = pipelines.iter().zip(members).map(|(pipeline, member)| {
                let options = options.clone().cluster(member);
                scope.spawn(move || pipeline.run(&options))
            });
            let ended = Vec::from_iter(running).into_iter().map(|thread| thread.join());
            Vec::from_iter(ended.filter_map(|result| result.expect("a run catches panics").err()))
        });
        let first_hand =
            errors.into_iter().min_by_key(|error| error.kind() == ErrorKind::PeerFailed);
        first_hand.map_or(Ok(()), Err)
    }

    /// Runs what `build` makes on one worker, on four, and on two processes.
    ///
    /// # Panics
    /// Unless each run gives exactly the `expected` elements, in any order.
    #[track_caller]
    pub fn assert_elements<T: Element + Ord + Debug>(
        expected: impl IntoIterator<Item = T>,
        build: impl Fn(&Pipeline) -> PCollection<T>,
    ) {
        let mut expected = Vec::from_iter(expected);
        expected.sort();
        for runner in [Self::on_workers(1), Self::on_workers(4), Self::on_cluster(2, 2)] {
            let mut found = match runner.run(&build) {
                Ok(found) => found,
                Err(error) => panic!("{error}, on {runner:?}"),
            };
            found.sort();
            assert_eq!(found, expected, "on {runner:?}");
        }
    }
}

fn loopback_cluster(processes: usize) -> Result<Vec<ClusterOptions>, BoxError> {
    let listeners = (0..processes).map(|_| TcpListener::bind("127.0.0.1:0"));
    let listeners = listeners.collect::<io::Result<Vec<_>>>()?;
    let hosts = listeners.iter().map(|listener| Ok(listener.local_addr()?.to_string()));
    let hosts = hosts.collect::<io::Result<Vec<_>>>()?;
    let token = fastrand::u128(..).to_string();
    let members = listeners.into_iter().enumerate().map(|(process, listener)| {
        let mut member = ClusterOptions::new(hosts.clone(), process, &token)?;
        member.listener = Some(Arc::new(listener));
        Ok(member)
    });
    members.collect()
}

/// A source that follows a script of elements and watermarks, and then ends.
///
/// ```
/// # use spanferry::beam::*;
/// TestPipeline::assert_elements(['a', 'b'], |pipeline| {
///     pipeline.apply("letters", TestStream::new().emit(['a']).advance_to(1000).emit(['b']))
/// });
/// ```
#[derive(Clone, Debug)]
pub struct TestStream<T> {
    /// Each time, and what is emitted at it.
    script: Vec<(u64, Vec<T>)>,
    time: u64,
}

impl<T> Default for TestStream<T> {
    fn default() -> Self {
        Self { script: Vec::new(), time: 0 }
    }
}

impl<T> TestStream<T> {
    /// An empty script, at time 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Emits elements at the current time.
    pub fn emit(mut self, elements: impl IntoIterator<Item = T>) -> Self {
        self.script.push((self.time, elements.into_iter().collect()));
        self
    }

    /// Moves the watermark forward.
    pub fn advance_to(mut self, time: u64) -> Self {
        self.time = time;
        self
    }
}

impl<T: Element> Source for TestStream<T> {
    type Item = T;

    const RESUMPTION: Resumption = Resumption::Replay;

    async fn run(self, mut out: SourceOutput<T>) -> Result<(), BoxError> {
        for (time, elements) in self.script {
            out.advance_to(time).await;
            out.emit_all(elements, 0).await;
        }
        Ok(())
    }
}

impl<T: Element> PTransform<Pipeline> for TestStream<T> {
    type Output = PCollection<T>;

    fn expand(self, pipeline: Pipeline) -> PCollection<T> {
        Read::from(self).expand(pipeline)
    }
}
