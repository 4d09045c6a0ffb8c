//! The template's renames, from a file or from its two parameters.

use std::collections::HashMap;

use serde::Deserialize;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Overrides {
    renamed_tables: HashMap<String, String>,
    renamed_columns: HashMap<String, HashMap<String, String>>,
}

impl Overrides {
    pub fn parse(text: &str) -> Result<Self, String> {
        const FORM: &str =
            r#"{"renamedTables": {"old": "new"}, "renamedColumns": {"table": {"old": "new"}}}"#;
        serde_json::from_str(text).map_err(|error| format!("{error}; write it as {FORM}"))
    }

    /// Adds `[{old, new}, …]`.
    pub fn add_tables(&mut self, text: &str) -> Result<(), String> {
        let pairs = pairs(text).ok_or("write it as `[{old, new}, {old2, new2}]`")?;
        self.renamed_tables.extend(pairs.iter().map(|&(old, new)| (old.into(), new.into())));
        Ok(())
    }

    /// Adds `[{table.old, table.new}, …]`.
    pub fn add_columns(&mut self, text: &str) -> Result<(), String> {
        const FORM: &str = "write it as `[{table.old, table.new}]`, with the source's name of \
            the table on both sides";
        for (old, new) in pairs(text).ok_or(FORM)? {
            let ((table, old), (again, new)) =
                old.rsplit_once('.').zip(new.rsplit_once('.')).ok_or(FORM)?;
            if table != again {
                return Err(FORM.into());
            }
            self.renamed_columns.entry(table.into()).or_default().insert(old.into(), new.into());
        }
        Ok(())
    }

    pub fn table(&self, name: &str) -> Option<&str> {
        self.renamed_tables.get(name).map(String::as_str)
    }

    pub fn column(&self, table: &str, name: &str) -> Option<&str> {
        self.renamed_columns.get(table)?.get(name).map(String::as_str)
    }
}

fn pairs(text: &str) -> Option<Vec<(&str, &str)>> {
    let mut rest = text.trim().strip_prefix('[')?.strip_suffix(']')?.trim();
    let mut pairs = Vec::new();
    while !rest.is_empty() {
        let (pair, after) = rest.strip_prefix('{')?.split_once('}')?;
        let (old, new) = pair.split_once(',').map(|(old, new)| (old.trim(), new.trim()))?;
        if old.is_empty() || new.is_empty() || new.contains([',', '{']) {
            return None;
        }
        pairs.push((old, new));
        rest = after.trim_start().trim_start_matches(',').trim_start();
    }
    Some(pairs)
}
