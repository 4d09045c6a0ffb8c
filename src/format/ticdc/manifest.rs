//! What Spanferry's own archives say of themselves, which TiCDC's files leave unsaid.
//!
//! Having one also means that `TIMESTAMP` values are in UTC, and that a statement which changes
//! rows unlisted is followed by a `TRUNCATE` and a copy.

use serde::{Deserialize, Serialize};

use super::CsvOptions;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub csv: CsvOptions,
}

impl Manifest {
    /// It lies beside `metadata`, where other consumers do not look.
    pub const NAME: &str = "spanferry.json";

    pub fn new(csv: CsvOptions) -> Self {
        Self { format: FORMAT, csv }
    }

    pub fn render(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// The error is the cause.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let json: serde_json::Value =
            serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        if json["format"].as_u64() > Some(FORMAT.into()) {
            return Err("a newer Spanferry wrote it".into());
        }
        let manifest = Self::deserialize(json).map_err(|error| error.to_string())?;
        manifest.csv.validate()?;
        Ok(manifest)
    }
}
