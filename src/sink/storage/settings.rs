//! The `[target]` section for `kind = "storage"`.

use serde::Deserialize;

use super::StorageError;
use crate::format::ticdc::{CsvOptions, DateSeparator, Encoding, Protocol, Terminator};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The folder or `gs://bucket/prefix` to write to.
    pub path: String,
    pub protocol: Protocol,
    #[serde(default)]
    pub date_separator: DateSeparator,
    #[serde(default)]
    pub terminator: Terminator,
    /// Keeps an update of a primary or unique key as one update.
    #[serde(default)]
    pub raw_updates: bool,
    /// canal-json's `old` leaves out the columns that did not change.
    #[serde(default)]
    pub only_updated_columns: bool,
    /// A file ends with the record that brings it to this size.
    #[serde(default = "default_file_bytes")]
    pub file_bytes: usize,
    /// How long logged changes may be gathered before they are written.
    #[serde(default = "default_flush_ms")]
    pub flush_ms: u64,
    /// The digits of a file's number.
    #[serde(default = "default_digits")]
    pub file_index_digits: usize,
    #[serde(default)]
    pub csv: CsvOptions,
}

fn default_file_bytes() -> usize {
    64 << 20
}

fn default_flush_ms() -> u64 {
    1_000
}

fn default_digits() -> usize {
    20
}

impl Settings {
    /// How rows are spelt, once the settings are known to be sound.
    pub fn encoding(&self) -> Result<Encoding, StorageError> {
        self.csv.validate().map_err(StorageError::Setting)?;
        if !(6..=20).contains(&self.file_index_digits) {
            return Err(StorageError::Setting("`target.file_index_digits` must be 6 to 20"));
        }
        if self.flush_ms > 600_000 {
            return Err(StorageError::Setting("`target.flush_ms` must be at most 600000"));
        }
        Ok(Encoding {
            protocol: self.protocol,
            csv: self.csv.clone(),
            terminator: self.terminator,
            only_updated_columns: self.only_updated_columns,
            ..Encoding::default()
        })
    }
}
