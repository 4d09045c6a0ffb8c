//! The pipeline file: what a job reads, where it writes, and how.

mod environment;
mod error;
mod kinds;
mod locations;
mod reader;
mod rollback;
mod stand_ins;
pub mod template;

use std::fmt;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

pub(crate) use error::nearest;
pub use error::{PipelineError, Problem};

pub use self::kinds::{SourceSettings, TargetSettings};
use self::reader::Reader;
pub use self::rollback::RollbackSettings;
use crate::mapping;
use crate::store::read_text;

/// A pipeline file, read and checked.
#[derive(Clone)]
pub struct PipelineFile {
    /// The job's name.
    pub name: String,
    /// The folder where relative paths start.
    pub base: PathBuf,
    /// The file as it was written, with `${NAME}` not replaced.
    pub text: String,
    #[doc(hidden)]
    pub source: SourceSettings,
    #[doc(hidden)]
    pub target: TargetSettings,
    #[doc(hidden)]
    pub mapping: mapping::Settings,
    #[doc(hidden)]
    pub dead_letters: DeadLetterSettings,
    #[doc(hidden)]
    pub state: StateSettings,
    #[doc(hidden)]
    pub run: RunSettings,
    #[doc(hidden)]
    pub cutover: CutoverSettings,
    #[doc(hidden)]
    pub rollback: Option<RollbackSettings>,
    /// See [`PipelineFile::reversed`].
    #[doc(hidden)]
    pub is_reversed: bool,
    #[doc(hidden)]
    pub stand_ins: stand_ins::StandIns,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DeadLetterSettings {
    pub path: String,
    /// Whether each commit leaves an audit line under `success/`.
    pub success: bool,
    /// The job pauses past this many severe letters a minute; 0 is never.
    pub pause_after: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StateSettings {
    pub path: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RunSettings {
    /// The budget for changes in flight.
    pub memory_mib: usize,
}

/// Programs with their arguments, which stop and restart the source's writers.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CutoverSettings {
    pub freeze: Option<Vec<String>>,
    pub unfreeze: Option<Vec<String>>,
}

impl Default for DeadLetterSettings {
    fn default() -> Self {
        Self { path: String::new(), success: false, pause_after: 10_000 }
    }
}

impl RunSettings {
    /// In bytes.
    pub fn budget(&self) -> usize {
        self.memory_mib << 20
    }
}

impl Default for RunSettings {
    fn default() -> Self {
        Self { memory_mib: 128 }
    }
}

impl PipelineFile {
    /// Reads a local file or a `gs://` object. `${NAME}` comes from this process's environment.
    pub async fn load(location: &str) -> Result<Self, PipelineError> {
        let text = read_text(location, Path::new("")).await?;
        let folder = Path::new(location).parent().filter(|_| !location.contains("://"));
        let folder = folder.filter(|folder| folder != &Path::new("")).unwrap_or(Path::new("."));
        let base = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
        let mut parsed = Self::parse(&text, &base, &|name| std::env::var(name).ok());
        if let Err(PipelineError::Invalid { file, .. }) = &mut parsed {
            *file = location.into();
        }
        parsed
    }

    /// Reads a file's text. Relative paths start at `base`, and `env` gives each `${NAME}`.
    pub fn parse(
        text: &str,
        base: &Path,
        env: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, PipelineError> {
        let mut reader = Reader::new(text.trim_start_matches('\u{feff}'), env)?;
        let name: Option<String> = reader.required("name", "add a line such as name = \"shop\"");
        let source = reader.kind("source", &["datastream", "ticdc", "mysql", "postgres"]);
        let source = source.and_then(|kind| match kind {
            "datastream" => reader.section("source").map(SourceSettings::Datastream),
            "ticdc" => reader.section("source").map(SourceSettings::Ticdc),
            "mysql" => reader.section("source").map(SourceSettings::MySql),
            _ => reader.section("source").map(SourceSettings::Postgres),
        });
        let target = reader.kind("target", &["spanner", "embedded", "storage"]);
        let target = target.and_then(|kind| match kind {
            "spanner" => reader.section("target").map(TargetSettings::Spanner),
            "embedded" => reader.section("target").map(TargetSettings::Embedded),
            _ => reader.section("target").map(TargetSettings::Storage),
        });
        let mapping = reader.section("mapping").unwrap_or_default();
        let dead_letters = reader.section("dead_letters").unwrap_or_default();
        let state = reader.section("state").unwrap_or_default();
        let run = reader.section("run").unwrap_or_default();
        let cutover = reader.section("cutover").unwrap_or_default();
        let rollback = reader.section("rollback");
        reader.refuse_other_keys();
        let (Some(name), Some(source), Some(target)) = (name, source, target) else {
            return Err(reader.into_error());
        };

        let (base, text, stand_ins) = (base.to_owned(), text.to_owned(), Default::default());
        let mut file = Self {
            name,
            base,
            text,
            source,
            target,
            mapping,
            dead_letters,
            state,
            run,
            cutover,
            rollback,
            is_reversed: false,
            stand_ins,
        };
        for (path, kind) in [(&mut file.dead_letters.path, "dlq"), (&mut file.state.path, "state")]
        {
            if path.is_empty() {
                *path = format!("{}-{kind}", file.name);
            }
        }
        file.validate(&mut reader);
        if reader.is_clean() { Ok(file) } else { Err(reader.into_error()) }
    }

    fn validate(&self, reader: &mut Reader<'_>) {
        if !is_job_name(&self.name) {
            let remedy = "use up to 63 letters, digits, `-`, `_` and `.`, starting with a letter \
                or digit";
            reader.refuse("name", "this is no name for a job", remedy);
        }
        if !(1..=1 << 20).contains(&self.run.memory_mib) {
            reader.refuse("run.memory_mib", "this is out of range", "give 1 to 1048576");
        }
        let CutoverSettings { freeze, unfreeze } = &self.cutover;
        let back = self.reversed().cutover;
        for (key, command) in [
            ("cutover.freeze", freeze),
            ("cutover.unfreeze", unfreeze),
            ("rollback.freeze", &back.freeze),
            ("rollback.unfreeze", &back.unfreeze),
        ] {
            if command.as_ref().is_some_and(Vec::is_empty) {
                reader.refuse(key, "the command is empty", "list a program and its arguments");
            }
        }
        if let TargetSettings::Spanner(target) = &self.target
            && let Err(error) = target.validate()
        {
            let message = error.to_string();
            let (cause, remedy) = message.split_once("; ").unwrap_or((&message, "mend it"));
            let (key, cause) = cause.split_once(' ').unwrap_or(("target", cause));
            reader.refuse(key, &format!("it {cause}"), remedy);
        }
        if self.source.live().is_none() && self.target.folder().is_some() {
            let cause = "`storage` needs a live source, `mysql` or `postgres`";
            reader.refuse("target.kind", cause, "choose another source or target");
        }
        if self.target.is_ordered() && self.source.live().is_none() {
            let cause = "whole transactions need a live source, `mysql` or `postgres`: files spread \
                a transaction over tables, and do not say when all of it has arrived";
            reader.refuse("target.consistency", cause, "remove it, or choose another source");
        } else if self.target.is_ordered() && self.mapping.merge_schemas {
            let cause = "with `merge_schemas` another job may write the same rows, and only their \
                shadow rows keep the two apart";
            reader.refuse("target.consistency", cause, "remove one, or use a `shard_column`");
        }
        self.validate_rollback(reader);
        let Some(input) = self.source.path() else { return };
        for (key, path) in
            [("dead_letters.path", &self.dead_letters.path), ("state.path", &self.state.path)]
        {
            if self.resolve(path).starts_with(self.resolve(input)) {
                let cause =
                    format!("`{path}` lies within `source.path`, and would be read as input");
                reader.refuse(key, &cause, "keep it outside the input's folder");
            }
        }
    }

    /// A location in a form that can be compared, without asking any store.
    fn resolve(&self, location: &str) -> PathBuf {
        let path =
            if location.contains("://") { location.into() } else { self.base.join(location) };
        path.components().fold(PathBuf::new(), |mut resolved, part| {
            match part {
                Component::CurDir => {}
                Component::ParentDir if resolved.file_name().is_some() => _ = resolved.pop(),
                part => resolved.push(part),
            }
            resolved
        })
    }
}

/// A name goes into paths, URLs and replication slots.
pub(crate) fn is_job_name(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|letter: char| letter.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// A job's name, made of what `text` has of one.
pub(crate) fn job_name_like(text: &str) -> String {
    let words = text.split(|letter: char| !letter.is_ascii_alphanumeric());
    let mut name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    name.truncate(63);
    if name.is_empty() { "job".into() } else { name }
}

/// A TOML string that reads back as `text`, even if that holds `${`.
pub(crate) fn quote(text: &str) -> String {
    toml::Value::from(text.replace("${", "$${")).to_string()
}

/// Leaves out the text and the settings, which may hold secrets.
impl fmt::Debug for PipelineFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PipelineFile").field("name", &self.name).finish_non_exhaustive()
    }
}
