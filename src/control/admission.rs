//! What a submitted pipeline may do, and whether it can run.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::error::ControlError;
use super::registry::{self, Jobs};
use super::secrets::{Secrets, passwords};
use super::token;
use crate::config::{PipelineError, PipelineFile};
use crate::model::Finding;
use crate::ops::check;
use crate::store::{Boundary, Place};

/// What submitted pipelines are read with.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Environment {
    /// Where relative paths start.
    pub base: PathBuf,
    /// The variables that `${NAME}` may read.
    pub allowed: Vec<String>,
    /// Where paths may lead.
    pub boundary: Boundary,
}

impl Environment {
    fn parse(&self, text: &str) -> Result<PipelineFile, PipelineError> {
        let allowed = |name: &str| self.allowed.iter().any(|allowed| allowed == name);
        PipelineFile::parse(text, &self.base, &|name| {
            std::env::var(name).ok().filter(|_| allowed(name))
        })
    }

    /// Reads a stored pipeline. A server with another boundary may have admitted it, and its
    /// links may have changed since.
    pub(super) fn reread(&self, text: &str) -> Result<PipelineFile, ControlError> {
        let file = self.parse(text).map_err(|error| ControlError::Usage(error.to_string()))?;
        match self.strays(&file).first() {
            Some(stray) => Err(ControlError::Usage(stray.to_string())),
            None => Ok(file),
        }
    }

    /// A problem for each path that leaves the boundary.
    fn strays(&self, file: &PipelineFile) -> Vec<Finding> {
        let stray = |(key, place): (String, _)| {
            let (cause, remedy) = self.boundary.admit(place).err()?.split_once("; ").unzip();
            let cause = cause.unwrap_or("it is refused");
            Some(Finding::problem(&key, cause, remedy.unwrap_or_default()))
        };
        let mut strays: Vec<_> = file.places().into_iter().filter_map(stray).collect();
        if file.source.live().is_none() && file.source.path().is_none() {
            let cause = "without it, a notification could name any object";
            let remedy = "give the folder that Datastream writes to";
            strays.push(Finding::problem("source.path", cause, remedy));
        }
        strays
    }

    pub(super) fn secrets(&self) -> Secrets {
        let value = |name: &String| Some((name.clone(), std::env::var(name).ok()?));
        Secrets::of(self.allowed.iter().filter_map(value))
    }

    /// Reads a pipeline, and refuses what a server must not run. It reaches no other system.
    pub(super) fn read(&self, text: &str) -> Result<PipelineFile, ControlError> {
        let file = self.parse(text).map_err(|error| {
            let mut findings = check::unreadable(error);
            let remedy = "Set it for the server, and name it in `serve --allow-env`.";
            for finding in findings.iter_mut().filter(|it| it.cause.contains("is not set")) {
                finding.remedy = remedy.into();
            }
            ControlError::Refused(findings)
        })?;
        let written: toml::Table = text.trim_start_matches('\u{feff}').parse().unwrap_or_default();
        let mut problems = Vec::new();
        if written.get("name").and_then(toml::Value::as_str) != Some(&file.name) {
            let remedy = "Write the name itself.";
            problems.push(Finding::problem("name", "it reads a variable", remedy));
        }
        for (section, command, hooks) in [
            ("cutover", "cutover", &file.cutover),
            ("rollback", "cutback", &file.reversed().cutover),
        ] {
            if hooks.freeze.is_some() || hooks.unfreeze.is_some() {
                let cause = "a submitted pipeline cannot run commands";
                let remedy = format!(
                    "Leave `freeze` and `unfreeze` out here, and keep them in the file that you \
                     give to `{command}`."
                );
                problems.push(Finding::problem(section, cause, remedy));
            }
        }
        for (key, value) in &written {
            visit(key, value, &mut |key, text| problems.extend(unfit(key, text)));
        }
        problems.extend(self.strays(&file));
        if file.target.endpoint().is_some_and(|endpoint| !is_googles(endpoint)) {
            let cause = "the server's credentials would go to a host that is not Google's";
            let remedy = "Use a host under googleapis.com.";
            problems.push(Finding::problem("target.endpoint", cause, remedy));
        }
        refuse_if_any(problems).map(|()| file)
    }

    /// Refuses a pipeline that does not fit the other jobs, or its own earlier form.
    pub(super) fn check_places(
        &self,
        file: &PipelineFile,
        jobs: &Jobs,
    ) -> Result<(), ControlError> {
        let place = |file: &PipelineFile| file.base.join(&file.state.path);
        let others = jobs.values().filter_map(|entry| self.parse(&entry.pipeline).ok());
        let clash =
            |other: PipelineFile| match (other.name == file.name, place(&other) == place(file)) {
                (false, true) => {
                    let cause = format!("job {} keeps its checkpoint there", other.name);
                    Some(Finding::problem("state.path", cause, "Give each job its own."))
                }
                (true, same_state)
                    if !same_state || other.dead_letters.path != file.dead_letters.path =>
                {
                    let cause = "the job would lose its checkpoint or its letters";
                    let remedy = "Keep both paths, or remove the job and create it anew.";
                    Some(Finding::problem("state.path, dead_letters.path", cause, remedy))
                }
                _ => None,
            };
        refuse_if_any(others.filter_map(clash).collect())
    }
}

/// Where submitted jobs may read and write: the current folder and `others`, without what is the
/// server's own.
pub fn boundary(base: &Path, others: &[String], state: &str) -> Result<Boundary, ControlError> {
    let place = |location: &str| {
        Place::of(location, base).ok_or_else(|| {
            ControlError::Usage(format!("{location} is no plain path or gs://bucket/prefix"))
        })
    };
    let mut allowed = others.iter().map(|other| place(other)).collect::<Result<Vec<_>, _>>()?;
    // A service manager starts a program in the root folder unless it is told otherwise.
    allowed.extend(Place::local(base).filter(|_| base.parent().is_some()));

    let mut registry = place(state)?;
    if allowed.iter().any(|allowed| registry.holds(allowed)) {
        registry = place(&format!("{}/{}", state.trim_end_matches('/'), registry::NAME))?;
    }
    let own = token::folders().into_iter().chain(["/proc".into()]);
    let reserved = own.filter_map(|path| Place::local(&base.join(path))).chain([registry]);
    Ok(Boundary { allowed, reserved: reserved.collect() })
}

pub(super) fn refuse_if_any(findings: Vec<Finding>) -> Result<(), ControlError> {
    match findings.iter().any(|finding| finding.is_problem) {
        true => Err(ControlError::Refused(findings)),
        false => Ok(()),
    }
}

/// Calls `each` with every string, and its dotted key.
fn visit(key: &str, value: &toml::Value, each: &mut dyn FnMut(&str, &str)) {
    match value {
        toml::Value::String(text) => each(key, text),
        toml::Value::Array(all) => all.iter().for_each(|one| visit(key, one, each)),
        toml::Value::Table(all) => {
            all.iter().for_each(|(name, one)| visit(&format!("{key}.{name}"), one, each));
        }
        _ => {}
    }
}

/// Why a server must refuse this string, judged before its variables are expanded.
fn unfit(key: &str, text: &str) -> Option<Finding> {
    let is_variable = |text: &str| text.starts_with("${") && text.find('}') == Some(text.len() - 1);
    let (cause, remedy) = match key.split_once('.')? {
        ("source", "throttle_query") => (
            "a submitted pipeline cannot run commands, in the source's SQL either",
            "Use `max_rows_per_second` or `max_replica_lag_seconds`.",
        ),
        ("source" | "rollback", _) if !passwords(text).all(is_variable) => (
            "its password would be stored and shown",
            "Write ${NAME} in its place, and name that variable in `serve --allow-env`.",
        ),
        ("mapping", key) if key.ends_with("_file") && !key.contains('.') => return None,
        // An expression or a new name would carry the value into rows, letters and metrics.
        ("mapping", _) if text.replace("$${", "").contains("${") => (
            "in a submitted mapping, only a file's path may read a variable",
            "Write the value itself.",
        ),
        _ => return None,
    };
    Some(Finding::problem(key, cause, remedy))
}

fn is_googles(endpoint: &str) -> bool {
    url::Url::parse(endpoint)
        .is_ok_and(|url| url.domain().is_some_and(|host| host.ends_with(".googleapis.com")))
}
