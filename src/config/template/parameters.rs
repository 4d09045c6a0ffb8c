//! The template's parameters, as people pass them to gcloud.

use std::collections::BTreeMap;

use super::TemplateError;
use crate::config::nearest;

/// Those that become settings.
const TRANSLATED: &[&str] = &[
    "projectId",
    "instanceId",
    "databaseId",
    "inputFilePattern",
    "gcsPubSubSubscription",
    "streamName",
    "rfcStartDateTime",
    "spannerHost",
    "spannerPriority",
    "shadowTablePrefix",
    "shouldCreateShadowTables",
    "shadowTableSpannerInstanceId",
    "shadowTableSpannerDatabaseId",
    "deadLetterQueueDirectory",
    "runMode",
    "roundJsonDecimals",
    "sessionFilePath",
    "transformationContextFilePath",
    "sourceConfigURL",
    "schemaOverridesFilePath",
    "tableOverrides",
    "columnOverrides",
    "transformationJarPath",
    "transformationClassName",
    "transformationCustomParameters",
    // The earlier name of `sourceConfigURL`, and two options of Dataflow itself.
    "shardingContextFilePath",
    "tempLocation",
    "jobName",
];

/// Those that have no meaning here, and why.
pub const NEEDLESS: &[(&str, &str)] = &[
    ("inputFileFormat", "each file's format is recognised from its contents"),
    ("datastreamSourceType", "the database engine is recognised from the events"),
    ("dataStreamRootUrl", "Datastream's API is never called"),
    ("directoryWatchDurationInMinutes", "a late file is found however old its folder is"),
    ("fileReadConcurrency", "all workers read; see `run --workers`"),
    ("dlqGcsPubSubSubscription", "the job knows its own letters without notifications"),
    ("dlqRetryMinutes", "a waiting change is tried again as soon as related rows commit"),
    ("dlqMaxRetryCount", "a waiting change turns severe after 72 hours"),
    ("filteredEventsDirectory", "filtered events are kept under skipped/, with the letters"),
    ("failureInjectionParameter", "it serves the template's own tests"),
    ("numWorkers", DATAFLOW),
    ("maxNumWorkers", DATAFLOW),
    ("workerMachineType", DATAFLOW),
    ("autoscalingAlgorithm", DATAFLOW),
    ("enableStreamingEngine", DATAFLOW),
    ("numberOfWorkerHarnessThreads", DATAFLOW),
    ("diskSizeGb", DATAFLOW),
    ("experiments", DATAFLOW),
    ("labels", DATAFLOW),
    ("network", DATAFLOW),
    ("subnetwork", DATAFLOW),
    ("region", DATAFLOW),
    ("serviceAccount", DATAFLOW),
    ("stagingLocation", DATAFLOW),
    ("usePublicIps", DATAFLOW),
];
const DATAFLOW: &str = "it configures Dataflow itself";

/// Their values may hold `,name=` themselves.
const FREE_TEXT: &[&str] =
    &["transformationCustomParameters", "failureInjectionParameter", "experiments", "labels"];

/// The parameters that have a value.
#[derive(Debug, Default)]
pub struct Parameters(BTreeMap<&'static str, String>);

fn names() -> impl Iterator<Item = &'static str> {
    TRANSLATED.iter().copied().chain(NEEDLESS.iter().map(|(name, _)| *name))
}

impl Parameters {
    /// Each word is `KEY=VALUE`, or several joined by commas or by gcloud's `^DELIMITER^`.
    pub fn parse(words: &[String]) -> Result<Self, TemplateError> {
        let mut parameters = Self::default();
        for pair in words.iter().flat_map(|word| split(word.trim())) {
            let pair = pair.trim_matches(|letter: char| letter.is_whitespace() || letter == ',');
            if pair.is_empty() {
                continue;
            }
            let (given, value) =
                pair.split_once('=').ok_or_else(|| TemplateError::NoPair(pair.to_owned()))?;
            let given = given.trim();
            let name = names().find(|name| *name == given).ok_or_else(|| {
                let likeliest = nearest(given, names()).unwrap_or_default();
                TemplateError::Unknown { name: given.to_owned(), likeliest }
            })?;
            let value = unquote(value.trim());
            if !value.is_empty()
                && parameters.0.insert(name, value.to_owned()).is_some_and(|other| other != value)
            {
                return Err(TemplateError::invalid(name, "is given twice, with different values"));
            }
        }
        Ok(parameters)
    }

    pub fn default_to(&mut self, name: &'static str, value: Option<String>) {
        if let Some(value) = value {
            self.0.entry(name).or_insert(value);
        }
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn required(&self, name: &'static str) -> Result<&str, TemplateError> {
        self.get(name).ok_or(TemplateError::invalid(name, "is required"))
    }

    /// The value as `choices` spells it; case does not matter.
    pub fn choice(
        &self,
        name: &'static str,
        choices: &[&'static str],
    ) -> Result<Option<&'static str>, TemplateError> {
        let choose = |value: &str| {
            let choice = choices.iter().find(|choice| choice.eq_ignore_ascii_case(value));
            let cause = || format!("must be one of {}", choices.join(", "));
            choice.copied().ok_or_else(|| TemplateError::invalid(name, cause()))
        };
        self.get(name).map(choose).transpose()
    }

    pub fn flag(&self, name: &'static str) -> Result<Option<bool>, TemplateError> {
        Ok(self.choice(name, &["true", "false"])?.map(|value| value == "true"))
    }
}

fn split(word: &str) -> Vec<&str> {
    if let Some((delimiter, pairs)) = word.strip_prefix('^').and_then(|rest| rest.split_once('^')) {
        return pairs.split(delimiter).collect();
    }
    let (mut pairs, mut start) = (Vec::new(), 0);
    for (comma, _) in word.match_indices(',') {
        let Some((name, _)) = word[comma + 1..].split_once('=') else { break };
        let name = name.trim();
        let starts_pair =
            if FREE_TEXT.iter().any(|free| word[start..].trim_start().starts_with(free)) {
                names().any(|known| known == name)
            } else {
                name.bytes().all(|byte| byte.is_ascii_alphanumeric())
            };
        if starts_pair {
            pairs.push(&word[start..comma]);
            start = comma + 1;
        }
    }
    pairs.push(&word[start..]);
    pairs
}

fn unquote(value: &str) -> &str {
    let within = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or_else(|| within('\'')).unwrap_or(value)
}
