//! What the API does to jobs, apart from HTTP.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value as Json, json};

use super::admission::refuse_if_any;
use super::error::ControlError;
use super::registry::{self, Edit, Entry, Wanted};
use super::runner::{Run, Runner};
use crate::config::PipelineFile;
use crate::model::{Finding, Timestamp, Wait, WaitKind};
use crate::ops::check::check_for_start;
use crate::run::reverse;
use crate::run::state::{Facts, PIPELINE, Served, Starting, State};

/// One job's unreachable store must not hold up the list of all.
const STATUS_PATIENCE: Duration = Duration::from_secs(5);

pub enum Jobs {
    Served(Arc<Runner>),
    /// The one job of `run --listen`, which can only be looked at; its file's path; and when this
    /// process began.
    Own(Box<PipelineFile>, String, Timestamp),
}

/// A job as it is now.
pub struct Shown {
    pub name: String,
    /// What the server does about it: the API's `state`.
    pub process_state: &'static str,
    pub run: Run,
    pub state: Result<State, String>,
    entry: Option<Entry>,
}

fn entry<'a>(jobs: &'a registry::Jobs, name: &str) -> Result<&'a Entry, ControlError> {
    jobs.get(name).ok_or_else(|| ControlError::NoJob(name.to_owned()))
}

impl Jobs {
    pub fn runner(&self) -> Result<&Runner, ControlError> {
        match self {
            Self::Served(runner) => Ok(runner),
            Self::Own(..) => Err(ControlError::Forbidden(
                "`run --listen` only shows its job; `serve` manages jobs",
            )),
        }
    }

    pub fn redact(&self, json: &mut Json) {
        if let Self::Served(runner) = self {
            runner.secrets.hide_all(json);
        }
    }

    pub fn file(&self, name: &str) -> Result<PipelineFile, ControlError> {
        match self {
            Self::Own(file, ..) if file.name == name => Ok(PipelineFile::clone(file)),
            Self::Own(..) => Err(ControlError::NoJob(name.to_owned())),
            Self::Served(runner) => {
                runner.environment.reread(&entry(&runner.registry.view().jobs, name)?.pipeline)
            }
        }
    }

    /// The file of the direction that the job has now.
    pub async fn current_file(&self, name: &str) -> Result<PipelineFile, ControlError> {
        Ok(reverse::current(self.file(name)?).await?)
    }

    pub async fn list(&self) -> Vec<Shown> {
        let names: Vec<String> = match self {
            Self::Own(file, ..) => vec![file.name.clone()],
            Self::Served(runner) => runner.registry.view().jobs.keys().cloned().collect(),
        };
        // One that is removed meanwhile is left out.
        join_all(names.iter().map(|name| self.show(name))).await.into_iter().flatten().collect()
    }

    pub async fn show(&self, name: &str) -> Result<Shown, ControlError> {
        let facts = match self.file(name) {
            Ok(file) => match tokio::time::timeout(STATUS_PATIENCE, Facts::read(&file)).await {
                Ok(facts) => facts.map_err(|fault| fault.to_string()),
                Err(_) => Err("its state.path does not answer".to_owned()),
            },
            Err(error @ ControlError::NoJob(_)) => return Err(error),
            Err(error) => Err(error.to_string()),
        };
        let (entry, run, pipeline) = match self {
            Self::Own(_, path, _) => (None, None, path.as_str()),
            Self::Served(runner) => {
                let run = runner.runs.borrow().get(name).cloned();
                (Some(entry(&runner.registry.view().jobs, name)?.clone()), run, PIPELINE)
            }
        };
        let process_state = match (entry.as_ref().map(|entry| entry.state), &run) {
            (Some(Wanted::Failed), _) => "failed",
            (Some(Wanted::Finished), _) => "finished",
            (Some(Wanted::Paused), None) => "paused",
            (_, Some(Run { setback: Some(_), .. })) => "retrying",
            _ => "running",
        };
        let state = facts.map(|mut facts| {
            if let Self::Own(.., began) = self {
                // A process that shows its job has not stopped, so it may wait for its cluster.
                facts.starting.get_or_insert(Starting::since(*began));
            }
            let wait = |entry| why_no_run(entry, run.as_ref(), &facts);
            let server = entry.as_ref().map(|it| Served { wait: wait(it) });
            State::of(Facts { server, ..facts }, pipeline, Timestamp::now())
        });
        let (name, run) = (name.to_owned(), run.unwrap_or_default());
        Ok(Shown { name, process_state, run, state, entry })
    }

    /// Gives the new job's name, and what the check warns of.
    pub async fn create(&self, pipeline: &str) -> Result<(String, Vec<Finding>), ControlError> {
        let runner = self.runner()?;
        let file = runner.environment.read(pipeline)?;
        let created = |jobs: &registry::Jobs| {
            if jobs.contains_key(&file.name) {
                let message = format!("job {} exists; update or remove it", file.name);
                return Err(ControlError::Conflict(message));
            }
            Ok(Entry { pipeline: pipeline.to_owned(), state: Wanted::Running, error: None })
        };
        let warnings = store(runner, &file, &created).await?;
        Ok((file.name, warnings))
    }

    pub async fn update(&self, name: &str, pipeline: &str) -> Result<Vec<Finding>, ControlError> {
        let runner = self.runner()?;
        let updated = |jobs: &registry::Jobs| match entry(jobs, name)? {
            old if old.state == Wanted::Running || runner.runs.borrow().contains_key(name) => {
                Err(ControlError::Conflict(format!("job {name} is running; pause it first")))
            }
            old => Ok(Entry { pipeline: pipeline.to_owned(), ..old.clone() }),
        };
        updated(&runner.registry.view().jobs)?;
        let file = runner.environment.read(pipeline)?;
        if file.name != name {
            let message =
                format!("the pipeline names job {}, not {name}; keep the name", file.name);
            return Err(ControlError::Usage(message));
        }
        store(runner, &file, &updated).await
    }

    /// Pauses or resumes. A pause returns once the job's process has gone.
    pub async fn turn(&self, name: &str, state: Wanted) -> Result<(), ControlError> {
        let change = |jobs: &mut registry::Jobs| {
            let turned = Entry { state, error: None, ..entry(jobs, name)?.clone() };
            jobs.insert(name.to_owned(), turned);
            Ok(())
        };
        self.edit_and_settle(name, &change).await
    }

    /// Its checkpoint, its letters and the target stay as they are.
    pub async fn remove(&self, name: &str) -> Result<(), ControlError> {
        let change = |jobs: &mut registry::Jobs| {
            jobs.remove(name).map(drop).ok_or_else(|| ControlError::NoJob(name.to_owned()))
        };
        self.edit_and_settle(name, &change).await
    }

    async fn edit_and_settle(&self, name: &str, change: Edit<'_>) -> Result<(), ControlError> {
        let runner = self.runner()?;
        runner.registry.edit(change).await?;
        let is_running = |entry: &Entry| entry.state == Wanted::Running;
        let is_wanted = || runner.registry.view().jobs.get(name).is_some_and(is_running);
        runner.stopped(&|running| running == name && !is_wanted()).await;
        Ok(())
    }
}

/// Checks a pipeline and stores its entry. The check is slow, so it holds no lock, and what
/// depends on the other jobs is tried both before it and again at the write.
async fn store(
    runner: &Runner,
    file: &PipelineFile,
    entry: &(dyn Fn(&registry::Jobs) -> Result<Entry, ControlError> + Sync),
) -> Result<Vec<Finding>, ControlError> {
    let change = |jobs: &mut registry::Jobs| {
        let entry = entry(jobs)?;
        runner.environment.check_places(file, jobs)?;
        jobs.insert(file.name.clone(), entry);
        Ok(())
    };
    runner.registry.check_leads()?;
    change(&mut registry::Jobs::clone(&runner.registry.view().jobs))?;
    let findings = check_for_start(file).await;
    refuse_if_any(findings.clone())?;
    runner.registry.edit(&change).await.map(|()| findings)
}

/// What the server knows of a job that has no run, and its stored state cannot tell.
fn why_no_run(entry: &Entry, run: Option<&Run>, facts: &Facts) -> Option<Wait> {
    let heard_at = facts.current().heard_at;
    match (entry.state, run) {
        (Wanted::Failed, _) => Some(WaitKind::Failed.because(entry.error.as_deref().unwrap_or(""))),
        (Wanted::Paused, None) => Some(WaitKind::Resume.because("it was paused on its server")),
        (_, Some(Run { setback: Some(why), since, .. })) => {
            let cause = format!("the server is about to start it again: {why}");
            Some(Wait { since: *since, ..WaitKind::Restart.because(cause) })
        }
        // A heartbeat from before the process started is the last one's.
        (_, Some(Run { since, .. }))
            if since.is_none() || heard_at.is_none_or(|at| Some(at) < *since) =>
        {
            let unnoted = || Starting::since(since.unwrap_or_else(Timestamp::now));
            Some(facts.starting.clone().unwrap_or_else(unnoted).wait())
        }
        _ => None,
    }
}

impl Shown {
    pub fn to_json(&self, jobs: &Jobs) -> Json {
        let failure = self.entry.as_ref().and_then(|entry| entry.error.as_ref());
        let error = failure.or(self.run.setback.as_ref()).or(self.state.as_ref().err());
        let state = self.state.as_ref().ok();
        let status = state.map(|state| &state.status);
        let letters = status.iter().flat_map(|status| &status.ledger.letters);
        let is_way_back = state.is_some_and(State::is_way_back);
        let remedies: serde_json::Map<_, _> = letters
            .map(|group| {
                (group.reason.code().to_owned(), group.reason.remedy_on(is_way_back).into())
            })
            .collect();
        let waiting = state.map_or(&[][..], |state| &state.waiting);
        let mut shown = json!({
            "name": self.name,
            "state": self.process_state,
            "stage": state.map(|state| state.stage),
            "activity": state.map(|state| state.activity),
            "waiting": waiting,
            "warnings": state.map_or(&[][..], |state| &state.warnings),
            "problems": state.map_or(&[][..], |state| &state.problems),
            "needs_attention": state.is_none_or(|state| state.needs_attention),
            "age_seconds": state.and_then(|state| state.age_seconds),
            "next": state.map(|state| &state.next),
            "verification": state.map(|state| &state.verification),
            "pipeline": self.entry.as_ref().map(|entry| &entry.pipeline),
            "error": error,
            "restarts": self.run.restarts,
            "process": self.run.process,
            "ledger": status.map(|status| &status.ledger),
            "progress": status.map(|status| &status.progress),
            "records_per_second": status.and_then(|status| status.metrics.records_per_second),
            "held": waiting.iter().find(|it| it.kind == WaitKind::Breaker).map(|it| &it.cause),
            "consistent": status.is_some_and(|status| status.consistent),
            "consistency": status.map(|status| &status.consistency),
            "remedies": remedies,
        });
        for free_text in
            ["error", "waiting", "warnings", "problems", "held", "progress", "consistency"]
        {
            jobs.redact(&mut shown[free_text]);
        }
        shown
    }
}
