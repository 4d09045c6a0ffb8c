//! A pipeline file for the parameters of Google's Datastream-to-Spanner template.

mod parameters;

use std::path::Path;

pub use parameters::Parameters;

use self::parameters::NEEDLESS;
use super::{PipelineError, PipelineFile, job_name_like, quote};
use crate::model::{Classify, ErrorClass};
use crate::source::datastream::Pattern;

#[derive(Debug, thiserror::Error)]
pub enum TemplateError {
    #[error("`{0}` is not KEY=VALUE")]
    NoPair(String),
    #[error("the template has no parameter `{name}`; did you mean `{likeliest}`?")]
    Unknown { name: String, likeliest: &'static str },
    #[error("parameter `{name}` {cause}")]
    Invalid { name: &'static str, cause: String },
}

impl TemplateError {
    fn invalid(name: &'static str, cause: impl Into<String>) -> Self {
        Self::Invalid { name, cause: cause.into() }
    }
}

impl Classify for TemplateError {
    fn class(&self) -> ErrorClass {
        ErrorClass::Usage
    }
}

/// A pipeline file, and what its user should know. The file repeats the notes as comments.
pub struct Translation {
    pub text: String,
    pub notes: Vec<String>,
}

const JAVA: [&str; 3] =
    ["transformationJarPath", "transformationClassName", "transformationCustomParameters"];

const RULES: &str = r#"# The template changes these values without a word. Remove a rule to get a dead letter instead.
rules = [
    "round",                 # NUMERIC keeps 9 digits after the point, and a float its nearest value
    "cut_fraction",          # 1.9 is 1 in an INT64
    "nonzero_is_true",       # 2 is true in a BOOL
    "drop_time",             # a timestamp is its day in UTC in a DATE
    "null_text",             # the text NULL is NULL in a column that holds no text
    "duplicate_json_keys",   # a repeated key keeps one of its values
    "drop_unknown_columns",  # a column that Spanner lacks is left out
    # Text goes into BYTES as hex, or as base64 from PostgreSQL. The template garbles other text;
    # this keeps it as UTF-8. Give "utf8" to a text column whose values can look like hex.
    "else_utf8","#;

pub fn translate(parameters: &Parameters) -> Result<Translation, TemplateError> {
    let mut writer = Writer { parameters, text: String::new(), notes: Vec::new() };
    let name =
        job_name_like(parameters.get("jobName").unwrap_or(parameters.required("databaseId")?));
    writer.line(format!("name = {}", quote(&name)));
    writer.source()?;
    writer.target()?;
    writer.mapping()?;
    writer.folders();
    writer.remarks()?;

    let Writer { text, mut notes, .. } = writer;
    let any_value = |_: &str| Some("unset".to_owned());
    if let Err(PipelineError::Invalid { problems, .. }) =
        PipelineFile::parse(&text, Path::new("."), &any_value)
    {
        let to_mend = problems
            .iter()
            .map(|problem| format!("MEND {}: {}; {}", problem.key, problem.cause, problem.remedy));
        notes.splice(..0, to_mend);
    }
    let mut head = "# From the parameters of Google's Datastream-to-Spanner template.\n\
        # Stop the Dataflow job, then: spanferry check FILE && spanferry run FILE --follow\n"
        .to_owned();
    for note in &notes {
        head += &format!("# - {}\n", note.replace(char::is_control, " "));
    }
    Ok(Translation { text: format!("{head}\n{text}"), notes })
}

/// The folder before a pattern's first wildcard, and the glob for the files within that.
fn split_pattern(pattern: &str) -> Result<(&str, Option<String>), &'static str> {
    let Some(wildcard) = pattern.find(['*', '?', '[']) else { return Ok((pattern, None)) };
    let (folder, files) = match pattern[..wildcard].rfind('/') {
        Some(end) => (&pattern[..end.max(1)], &pattern[end + 1..]),
        None => (".", pattern),
    };
    if folder == "gs:/" {
        return Err("has a wildcard in its bucket's name; name one bucket");
    }
    // These mean one thing to Beam, and another in `source.pattern`.
    let is_partly_deep = |part: &str| part != "**" && part.contains("**");
    if files.contains(['{', '}', '\\']) || files.split('/').any(is_partly_deep) {
        return Err("has braces, a backslash, or `**` within a name; write it as in `shop_*/**`");
    }
    let files = if files.ends_with('/') { format!("{files}**") } else { files.to_owned() };
    match Pattern::try_from(files.clone()) {
        Ok(_) => Ok((folder, Some(files))),
        Err(_) => Err("is no valid pattern; check its brackets"),
    }
}

struct Writer<'a> {
    parameters: &'a Parameters,
    text: String,
    notes: Vec<String>,
}

impl Writer<'_> {
    fn line(&mut self, line: impl AsRef<str>) {
        self.text += line.as_ref();
        self.text.push('\n');
    }

    fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// Writes a setting, if the parameter is given.
    fn copy(&mut self, key: &str, name: &str) {
        if let Some(value) = self.parameters.get(name) {
            self.line(format!("{key} = {}  # {name}", quote(value)));
        }
    }

    fn source(&mut self) -> Result<(), TemplateError> {
        self.line("\n[source]\nkind = \"datastream\"");
        match self.parameters.get("inputFilePattern") {
            Some(pattern) => {
                let (folder, files) = split_pattern(pattern)
                    .map_err(|cause| TemplateError::invalid("inputFilePattern", cause))?;
                self.line(format!("path = {}  # inputFilePattern", quote(folder)));
                if let Some(files) = files {
                    self.line(format!("pattern = {}  # inputFilePattern", quote(&files)));
                }
            }
            None if self.parameters.get("gcsPubSubSubscription").is_some() => {}
            None => {
                self.note("SET DATASTREAM_PATH, or source.path, to the gs://bucket/prefix that Datastream writes to.");
                self.line("path = \"${DATASTREAM_PATH}\"");
            }
        }
        self.copy("subscription", "gcsPubSubSubscription");
        self.copy("stream_name", "streamName");
        if self.parameters.get("gcsPubSubSubscription").is_none() {
            self.copy("start_time", "rfcStartDateTime");
        } else if self.parameters.get("rfcStartDateTime").is_some() {
            self.note("rfcStartDateTime is left out: with a subscription the template ignores it.");
        }
        Ok(())
    }

    fn target(&mut self) -> Result<(), TemplateError> {
        let parameters = self.parameters;
        let database = |instance: &str, database: &str| {
            let project = parameters.get("projectId").unwrap_or_default();
            let path =
                quote(&format!("projects/{project}/instances/{instance}/databases/{database}"));
            path.replacen("projects//", "projects/${GOOGLE_CLOUD_PROJECT}/", 1)
        };
        if parameters.get("projectId").is_none() {
            self.note("SET GOOGLE_CLOUD_PROJECT, or give projectId.");
        }
        let path = database(parameters.required("instanceId")?, parameters.required("databaseId")?);
        self.line(format!("\n[target]\nkind = \"spanner\"\ndatabase = {path}"));
        let shadow = ["shadowTableSpannerInstanceId", "shadowTableSpannerDatabaseId"];
        match shadow.map(|name| parameters.get(name)) {
            [Some(instance), Some(name)] => {
                let path = database(instance, name);
                self.line(format!("shadow_database = {path}  # {}", shadow[1]));
            }
            [None, None] => {}
            _ => {
                let cause = format!("goes with `{}`", shadow[1]);
                return Err(TemplateError::invalid(shadow[0], cause));
            }
        }
        if let Some(prefix) = parameters.get("shadowTablePrefix") {
            let prefix = format!("{}_", prefix.strip_suffix('_').unwrap_or(prefix));
            self.line(format!("shadow_prefix = {}  # shadowTablePrefix", quote(&prefix)));
        }
        if let Some(create) = parameters.flag("shouldCreateShadowTables")? {
            self.line(format!("create_shadow_tables = {create}  # shouldCreateShadowTables"));
        }
        if let Some(priority) = parameters.choice("spannerPriority", &["high", "medium", "low"])? {
            self.line(format!("priority = \"{priority}\"  # spannerPriority"));
        }
        self.copy("endpoint", "spannerHost");
        self.line("exclude_from_change_streams = true  # as the template does");
        Ok(())
    }

    fn mapping(&mut self) -> Result<(), TemplateError> {
        self.line("\n[mapping]");
        self.copy("session_file", "sessionFilePath");
        self.copy("overrides_file", "schemaOverridesFilePath");
        self.copy("table_overrides", "tableOverrides");
        self.copy("column_overrides", "columnOverrides");
        let is_current = self.parameters.get("sourceConfigURL").is_some();
        let shards = if is_current { "sourceConfigURL" } else { "shardingContextFilePath" };
        self.copy("shards_file", shards);
        self.copy("transformation_context_file", "transformationContextFilePath");
        if JAVA.iter().any(|name| self.parameters.get(name).is_some()) {
            self.line("requires_step = true  # remove this if the mapping replaces the Java class");
        }
        self.line("# As in the template, tables of one name in several databases share a table.");
        self.line("merge_schemas = true");
        self.line(RULES);
        if self.parameters.flag("roundJsonDecimals")? == Some(true) {
            self.line("    \"round_json\",            # roundJsonDecimals");
        }
        self.line("]");
        self.line(
            "# MySQL logs nothing for ON DELETE CASCADE. List the child tables that have it:",
        );
        self.line("# unlogged_cascades = [\"order_lines\"]");
        Ok(())
    }

    fn folders(&mut self) {
        let by_default = self.parameters.get("tempLocation");
        let by_default = by_default.map(|temp| format!("{}/dlq", temp.trim_end_matches('/')));
        let given = self.parameters.get("deadLetterQueueDirectory").or(by_default.as_deref());
        if given.is_none() {
            self.note(
                "SET dead_letters.path to <tempLocation>/dlq to take over the template's letters.",
            );
        }
        let letters = given.unwrap_or("dlq").trim_end_matches('/');
        let (path, state) = (quote(letters), quote(&format!("{letters}/state")));
        self.line(format!("\n[dead_letters]\npath = {path}  # deadLetterQueueDirectory"));
        self.line(format!("\n[state]\npath = {state}  # the checkpoint"));
    }

    fn remarks(&mut self) -> Result<(), TemplateError> {
        let parameters = self.parameters;
        let java: Vec<_> = JAVA.into_iter().filter(|name| parameters.get(name).is_some()).collect();
        if !java.is_empty() {
            self.note(format!(
                "REWRITE the Java transformation ({}) before running: it cannot run here. \
                 Filters, computed columns or a step in Rust take its \
                 place; see docs/mapping.md.",
                java.join(", ")
            ));
        }
        if parameters.get("sessionFilePath").is_some() {
            self.note(
                "If the session file has synthetic keys, SET source.start_time: events that the \
                 template may have applied become dead letters; see docs/switching.md.",
            );
        }
        match parameters.choice("runMode", &["regular", "retryDLQ", "retryAllDLQ"])? {
            Some("regular") => self.note("runMode regular is `spanferry run FILE --follow`."),
            Some(mode) => self.note(format!("runMode {mode} is `spanferry dlq replay FILE`.")),
            None => {}
        }
        for (name, why) in NEEDLESS.iter().filter(|(name, _)| parameters.get(name).is_some()) {
            self.note(format!("{name} has no meaning here: {why}."));
        }
        Ok(())
    }
}
