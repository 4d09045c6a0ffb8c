//! The `[source]` section for `kind = "ticdc"`.

use serde::Deserialize;

use crate::format::ticdc::{BinaryEncoding, CsvOptions, Encoding, Protocol, Unstated, Zone};
use crate::source::files::FilesError;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The folder or `gs://bucket/prefix` of the changefeed's sink URI.
    pub path: String,
    pub protocol: Protocol,
    /// The TiCDC server's time zone.
    #[serde(default)]
    pub time_zone: Option<Zone>,
    #[serde(default)]
    pub csv: StatedCsv,
    /// How long to wait for a file that is missing or partial.
    #[serde(default = "default_wait")]
    pub wait_seconds: u64,
    /// The versions of schema changes that a person has dealt with.
    #[serde(default)]
    pub skip_ddl: Vec<u64>,
}

/// As much of [`CsvOptions`] as the pipeline file states.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StatedCsv {
    delimiter: Option<String>,
    quote: Option<String>,
    null: Option<String>,
    #[serde(alias = "binary-encoding-method")]
    binary_encoding_method: Option<BinaryEncoding>,
    #[serde(alias = "output-old-value")]
    output_old_value: bool,
    #[serde(alias = "output-field-header")]
    output_field_header: bool,
}

fn default_wait() -> u64 {
    30
}

impl Settings {
    pub(super) fn encoding(&self) -> Result<Encoding, FilesError> {
        let (stated, usual) = (self.csv.clone(), CsvOptions::default());
        let unstated = Unstated {
            time_zone: self.time_zone.is_none(),
            delimiter: stated.delimiter.is_none(),
            quote: stated.quote.is_none(),
            null: stated.null.is_none(),
            binary_encoding_method: stated.binary_encoding_method.is_none(),
        };
        let csv = CsvOptions {
            delimiter: stated.delimiter.unwrap_or(usual.delimiter),
            quote: stated.quote.unwrap_or(usual.quote),
            null: stated.null.unwrap_or(usual.null),
            binary_encoding_method: stated.binary_encoding_method.unwrap_or_default(),
            output_old_value: stated.output_old_value,
            output_field_header: stated.output_field_header,
        };
        csv.validate().map_err(FilesError::Setting)?;
        let (protocol, time_zone) = (self.protocol, self.time_zone.unwrap_or_default());
        Ok(Encoding { protocol, csv, time_zone, unstated, ..Encoding::default() })
    }
}
