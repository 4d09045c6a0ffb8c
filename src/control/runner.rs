//! Keeps a child process running for each job that the registry wants run.

use std::collections::BTreeMap;
use std::io;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::admission::Environment;
use super::registry::{Registry, Role, View, Wanted};
use super::secrets::Secrets;
use super::token::TOKEN_VARIABLE;
use super::worker::{Ending, Order};
use crate::model::Timestamp;
use crate::retry::Backoff;

/// How long a job has to finish its epochs. Killing it loses nothing but time.
const GRACE: Duration = Duration::from_secs(20);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A job that has a process, or is about to get another.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// Why its last process ended, while it waits to be started again.
    pub setback: Option<String>,
    pub restarts: u32,
    pub process: Option<u32>,
    /// When that process started, or the last one ended.
    pub since: Option<Timestamp>,
}

pub struct Runner {
    pub registry: Registry,
    pub environment: Environment,
    pub secrets: Secrets,
    pub runs: watch::Sender<BTreeMap<String, Run>>,
    /// The server is stopping.
    pub closing: CancellationToken,
}

impl Runner {
    /// Starts every job that is wanted and has no run. Each run ends itself.
    pub async fn start_wanted(self: Arc<Self>) {
        let (mut views, mut runs) = (self.registry.watch(), self.runs.subscribe());
        loop {
            let view = views.borrow_and_update().clone();
            for (name, entry) in view.jobs.iter() {
                if self.wants(&view, name, &entry.pipeline)
                    && !self.runs.borrow().contains_key(name)
                {
                    self.runs.send_modify(|runs| drop(runs.insert(name.clone(), Run::default())));
                    tokio::spawn(self.clone().keep_running(name.clone(), entry.pipeline.clone()));
                }
            }
            tokio::select! {
                _ = views.changed() => {}
                _ = runs.changed() => {}
            }
        }
    }

    /// Returns once no job that `matches` has a process.
    pub async fn stopped(&self, matches: &(dyn Fn(&str) -> bool + Sync)) {
        let _ = self.runs.subscribe().wait_for(|runs| !runs.keys().any(|name| matches(name))).await;
    }

    fn wants(&self, view: &View, name: &str, pipeline: &str) -> bool {
        let entry = view.jobs.get(name).filter(|entry| entry.pipeline == pipeline);
        view.leads()
            && !self.closing.is_cancelled()
            && entry.is_some_and(|entry| entry.state == Wanted::Running)
    }

    async fn unwanted(&self, name: &str, pipeline: &str) {
        let mut views = self.registry.watch();
        self.closing
            .run_until_cancelled(views.wait_for(|view| !self.wants(view, name, pipeline)))
            .await;
    }

    async fn lease_lost(&self) {
        let mut views = self.registry.watch();
        loop {
            let Role::Leader { until } = views.borrow_and_update().role else { return };
            if tokio::time::timeout_at(until, views.changed()).await.is_err() {
                return;
            }
        }
    }

    fn note(&self, name: &str, change: impl FnOnce(&mut Run)) {
        self.runs.send_modify(|runs| runs.get_mut(name).map_or((), change));
    }

    async fn keep_running(self: Arc<Self>, name: String, pipeline: String) {
        let mut backoff = Backoff::between(FIRST_PAUSE, LONGEST_PAUSE);
        while self.wants(&self.registry.view(), &name, &pipeline) {
            let started = Instant::now();
            let ending = self.run_once(&name, &pipeline).await;
            let ending = ending.unwrap_or_else(|error| {
                Ending::Passing(format!("cannot run its process: {error}"))
            });
            if !self.wants(&self.registry.view(), &name, &pipeline) {
                break;
            }
            let setback = match ending {
                Ending::Passing(why) => Some(why),
                Ending::Finished => self.conclude(&name, Wanted::Finished, None).await,
                Ending::Failed(why) => self.conclude(&name, Wanted::Failed, Some(why)).await,
            };
            let Some(why) = setback.map(|why| self.secrets.hide(&why)) else { break };
            if started.elapsed() > LONGEST_PAUSE {
                backoff.reset();
            }
            let pause = backoff.exact_pause();
            tracing::warn!("job {name} starts again in {} s: {why}", pause.as_secs());
            self.note(&name, |run| {
                let (restarts, since) = (run.restarts + 1, Some(Timestamp::now()));
                *run = Run { setback: Some(why), restarts, process: None, since }
            });
            let _ = tokio::time::timeout(pause, self.unwanted(&name, &pipeline)).await;
        }
        self.runs.send_modify(|runs| drop(runs.remove(&name)));
    }

    /// Stores how a job ended. Gives the reason if that cannot be done.
    async fn conclude(&self, name: &str, state: Wanted, error: Option<String>) -> Option<String> {
        let error = error.map(|why| self.secrets.hide(&why));
        error.iter().for_each(|why| tracing::error!("job {name} failed: {why}"));
        let change = |jobs: &mut super::registry::Jobs| {
            if let Some(entry) = jobs.get_mut(name).filter(|entry| entry.state == Wanted::Running) {
                (entry.state, entry.error) = (state, error.clone());
            }
            Ok(())
        };
        self.registry.edit(&change).await.err().map(|error| error.to_string())
    }

    async fn run_once(self: &Arc<Self>, name: &str, pipeline: &str) -> io::Result<Ending> {
        let mut child = Command::new(std::env::current_exe()?)
            .args(["job", "work", name])
            .env_remove(TOKEN_VARIABLE)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let (process, since) = (child.id(), Some(Timestamp::now()));
        self.note(name, |run| *run = Run { setback: None, process, since, ..*run });
        let (mut input, log) = child.stdin.take().zip(child.stderr.take()).expect("both are piped");
        tokio::spawn(self.clone().relay_log(name.to_owned(), log));

        let order = Order { pipeline: pipeline.to_owned(), environment: self.environment.clone() };
        let order = serde_json::to_string(&order)? + "\n";
        // A write fails only if the child has gone, which the wait shows.
        let command = async {
            let _ = input.write_all(order.as_bytes()).await;
            self.unwanted(name, pipeline).await;
            let _ = input.write_all(b"\n").await;
            sleep(GRACE).await;
        };
        let output = tokio::select! {
            output = child.wait_with_output() => output?,
            () = command => return Ok(Ending::Passing("it did not stop in time".into())),
            () = self.lease_lost() => return Ok(Ending::Passing("the server lost its lease".into())),
        };
        let crashed = |_| Ending::Passing(format!("its process ended with {}", output.status));
        Ok(serde_json::from_slice(&output.stdout).unwrap_or_else(crashed))
    }

    async fn relay_log(self: Arc<Self>, name: String, log: tokio::process::ChildStderr) {
        let mut lines = BufReader::new(log).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            let line = format!("[{name}] {}\n", self.secrets.hide(&String::from_utf8_lossy(&line)));
            let _ = io::Write::write_all(&mut io::stderr(), line.as_bytes());
        }
    }
}
