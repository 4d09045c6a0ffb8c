//! Reads the sections of a TOML document one by one, and goes on after each mistake.
//!
//! A problem gives its line's number and key but never the line, which may hold a password.

use std::ops::Range;

use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::environment::{Unexpanded, expand};
use super::{PipelineError, Problem, nearest};

/// Past this many, the file is probably no pipeline file at all.
const MAX_PROBLEMS: usize = 50;
const REFERENCE: &str = "see docs/pipeline-file.md";

/// Gives the value of each `${NAME}`.
type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Default)]
pub struct Reader<'a> {
    text: &'a str,
    root: DeTable<'a>,
    /// Every key's dotted path, with the stretch from the key to the end of its value.
    places: Vec<(String, Range<usize>)>,
    /// The variables that were read, with their values.
    variables: Vec<(String, String)>,
    /// The top-level keys that were asked for.
    known: Vec<&'static str>,
    problems: Vec<Problem>,
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str, env: Env<'_>) -> Result<Self, PipelineError> {
        let mut reader = Self { text, ..Self::default() };
        match DeTable::parse(text) {
            Ok(root) => {
                let mut root = root.into_inner();
                reader.visit_table("", &mut root, env);
                Ok(Self { root, ..reader })
            }
            Err(error) => {
                let cause = format!("this is not TOML: {}", error.message());
                let remedy = "text goes in quotes, and in single quotes if it has backslashes";
                reader.note(error.span().map(|span| span.start), "", &cause, remedy);
                Err(reader.into_error())
            }
        }
    }

    fn visit_table(&mut self, path: &str, table: &mut DeTable<'a>, env: Env<'_>) {
        for (key, value) in table.iter_mut() {
            let path = format!("{path}.{}", key.get_ref());
            let path = path.trim_start_matches('.');
            self.places.push((path.to_owned(), key.span().start..value.span().end));
            self.visit(path, value, env);
        }
    }

    fn visit(&mut self, path: &str, value: &mut Spanned<DeValue<'a>>, env: Env<'_>) {
        let at = Some(value.span().start);
        match value.get_mut() {
            DeValue::Table(table) => self.visit_table(path, table, env),
            DeValue::Array(values) => {
                values.iter_mut().for_each(|value| self.visit(path, value, env))
            }
            DeValue::String(text) => {
                let mut read = |name: &str| {
                    env(name).inspect(|value| self.variables.push((name.into(), value.clone())))
                };
                match expand(text, &mut read) {
                    Ok(expanded) => *text = expanded.into(),
                    Err(Unexpanded::Unset(name)) => {
                        let cause = format!("the environment variable {name} is not set");
                        self.note(at, path, &cause, "export it before running");
                    }
                    Err(Unexpanded::Malformed) => {
                        let remedy = "write `${NAME}`, or `$${` for the characters themselves";
                        self.note(at, path, "`${` names no variable", remedy);
                    }
                }
            }
            _ => {}
        }
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &'static str, remedy: &str) -> Option<T> {
        if !self.root.contains_key(key) {
            self.note(None, key, "it is missing", remedy);
        }
        self.section(key)
    }

    /// Takes `kind` out of a section, which must have one.
    pub fn kind(&mut self, section: &'static str, kinds: &[&'static str]) -> Option<&'static str> {
        self.known.push(section);
        let given = match self.root.get_mut(section).map(Spanned::get_mut) {
            Some(DeValue::Table(table)) => table.remove("kind"),
            _ => None,
        };
        let choices = kinds.iter().map(|kind| format!("\"{kind}\"")).collect::<Vec<_>>().join(", ");
        let Some(given) = given else {
            let remedy = format!("give [{section}] a `kind`: one of {choices}");
            self.refuse(section, "it has no `kind`", &remedy);
            return None;
        };
        let given = given.get_ref().as_str().unwrap_or_default();
        let kind = kinds.iter().copied().find(|kind| *kind == given);
        if kind.is_none() {
            let likeliest = nearest(given, kinds.iter().copied()).unwrap_or_default();
            let remedy = format!("did you mean \"{likeliest}\"? The kinds are {choices}");
            self.refuse(&format!("{section}.kind"), "there is no such kind", &remedy);
        }
        kind
    }

    /// `None` if it is absent or beyond repair. Each unknown key is noted and left out.
    pub fn section<T: DeserializeOwned>(&mut self, name: &'static str) -> Option<T> {
        self.known.push(name);
        let mut value = self.root.remove(name)?;
        let mut suggested = Vec::new();
        while self.problems.len() < MAX_PROBLEMS {
            let error = match T::deserialize(value.clone().into_deserializer()) {
                Ok(section) => return Some(section),
                Err(error) => error,
            };
            let at = error.span().unwrap_or(value.span()).start;
            if !self.explain(name, at, error.message(), &mut suggested)
                || !remove_at(value.get_mut(), at)
            {
                break;
            }
        }
        None
    }

    /// Notes serde's message in our words. False if reading on would only repeat it.
    fn explain(
        &mut self,
        section: &str,
        at: usize,
        message: &str,
        suggested: &mut Vec<String>,
    ) -> bool {
        let around = self.places.iter().filter(|(_, span)| span.contains(&at));
        let key =
            around.max_by_key(|(_, span)| span.start).map_or(section, |(key, _)| key).to_owned();
        let mut quoted = message.split('`').skip(1).step_by(2);
        let word = quoted.next().unwrap_or_default();
        if message.starts_with("missing field") {
            if !suggested.iter().any(|suggestion| suggestion == word) {
                self.note(Some(at), &key, &format!("`{word}` is missing"), "add it");
            }
            return false;
        }
        let (cause, remedy) = match nearest(word, quoted.clone()) {
            Some(likeliest) if message.starts_with("unknown field") => {
                suggested.push(likeliest.to_owned());
                (format!("unknown key `{word}`"), format!("did you mean `{likeliest}`?"))
            }
            Some(likeliest) if message.starts_with("unknown variant") => {
                let choices = quoted.collect::<Vec<_>>().join(", ");
                let remedy = format!("did you mean \"{likeliest}\"? The choices are {choices}");
                ("there is no such choice".to_owned(), remedy)
            }
            _ => (self.without_values(message), REFERENCE.to_owned()),
        };
        suggested.extend(key.rsplit('.').next().map(str::to_owned));
        self.note(Some(at), &key, &cause, &remedy);
        true
    }

    /// serde quotes the value that it did not expect.
    fn without_values(&self, message: &str) -> String {
        match message.rsplit_once(", expected ") {
            Some((_, expected)) if message.starts_with("invalid ") => {
                format!("expected {expected}")
            }
            _ => (self.variables.iter().filter(|(_, value)| !value.is_empty()))
                .fold(message.to_owned(), |text, (name, value)| {
                    text.replace(value, &format!("${{{name}}}"))
                }),
        }
    }

    pub fn refuse_other_keys(&mut self) {
        for (key, _) in std::mem::take(&mut self.root) {
            let key = key.get_ref().as_ref();
            if !self.known.contains(&key) && self.problems.len() < MAX_PROBLEMS {
                let likeliest = nearest(key, self.known.iter().copied()).unwrap_or_default();
                let remedy = format!("did you mean `{likeliest}`?");
                self.refuse(key, &format!("unknown key `{key}`"), &remedy);
            }
        }
    }

    /// Notes a problem at a dotted key.
    pub fn refuse(&mut self, key: &str, cause: &str, remedy: &str) {
        let at = self.places.iter().find(|(path, _)| path == key).map(|(_, span)| span.start);
        self.note(at, key, cause, remedy);
    }

    fn note(&mut self, at: Option<usize>, key: &str, cause: &str, remedy: &str) {
        let line_of = |at| self.text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1;
        let (key, cause, remedy) = (key.into(), cause.into(), remedy.into());
        self.problems.push(Problem { line: at.map(line_of), key, cause, remedy });
    }

    pub fn is_clean(&self) -> bool {
        self.problems.is_empty()
    }

    pub fn into_error(mut self) -> PipelineError {
        self.problems.sort_by_key(|problem| problem.line.unwrap_or(usize::MAX));
        PipelineError::Invalid { file: "the pipeline file".into(), problems: self.problems }
    }
}

/// Removes the innermost entry whose key or value covers the offset.
fn remove_at(value: &mut DeValue<'_>, at: usize) -> bool {
    match value {
        DeValue::Array(values) => values.iter_mut().any(|value| remove_at(value.get_mut(), at)),
        DeValue::Table(table) => {
            if table.iter_mut().any(|(_, value)| remove_at(value.get_mut(), at)) {
                return true;
            }
            let covering = table
                .iter()
                .find(|(key, value)| key.span().contains(&at) || value.span().contains(&at));
            let key = covering.map(|(key, _)| key.clone());
            key.is_some_and(|key| table.remove(&key).is_some())
        }
        _ => false,
    }
}
