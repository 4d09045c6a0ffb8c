//! The options of a changefeed that decide what its files look like.

use serde::{Deserialize, Serialize};

/// All that decides how rows are spelt in data files.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Encoding {
    pub protocol: Protocol,
    pub csv: CsvOptions,
    /// For writing. Either one is read.
    pub terminator: Terminator,
    /// For reading. Times are written in UTC, which has no hour twice.
    pub time_zone: Zone,
    /// For writing canal-json: `old` leaves out the columns that did not change.
    pub only_updated_columns: bool,
    /// For reading.
    pub unstated: Unstated,
}

/// The options that nobody has stated. TiCDC's default stands in for one, until a record could
/// mean something else under another.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Unstated {
    pub time_zone: bool,
    pub delimiter: bool,
    pub quote: bool,
    pub null: bool,
    pub binary_encoding_method: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Protocol {
    #[default]
    CanalJson,
    Csv,
}

impl Protocol {
    /// Ends the name of a data file.
    pub fn extension(self) -> &'static str {
        match self {
            Self::CanalJson => "json",
            Self::Csv => "csv",
        }
    }
}

/// How data files are grouped in folders by the time of their writing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DateSeparator {
    None,
    Year,
    Month,
    #[default]
    Day,
}

/// What ends each record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Terminator {
    #[default]
    #[serde(rename = "\r\n", alias = "crlf")]
    CrLf,
    #[serde(rename = "\n", alias = "lf")]
    Lf,
}

impl Terminator {
    pub fn bytes(self) -> &'static [u8] {
        match self {
            Self::CrLf => b"\r\n",
            Self::Lf => b"\n",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BinaryEncoding {
    #[default]
    Base64,
    Hex,
}

/// The zone that `TIMESTAMP` values are written in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Zone(pub chrono_tz::Tz);

impl From<Zone> for String {
    fn from(zone: Zone) -> Self {
        zone.0.name().into()
    }
}

impl TryFrom<String> for Zone {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let unknown = |_| format!("`{name}` is no time zone; write one such as \"Asia/Tokyo\"");
        name.parse().map(Self).map_err(unknown)
    }
}

/// TiCDC's `[sink.csv]`, under its names with `_` or `-`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CsvOptions {
    pub delimiter: String,
    /// One character, or none for backslash escapes.
    pub quote: String,
    pub null: String,
    #[serde(alias = "binary-encoding-method")]
    pub binary_encoding_method: BinaryEncoding,
    #[serde(alias = "output-old-value")]
    pub output_old_value: bool,
    #[serde(alias = "output-field-header")]
    pub output_field_header: bool,
}

impl Default for CsvOptions {
    fn default() -> Self {
        Self {
            delimiter: ",".into(),
            quote: "\"".into(),
            null: "\\N".into(),
            binary_encoding_method: BinaryEncoding::default(),
            output_old_value: false,
            output_field_header: false,
        }
    }
}

impl CsvOptions {
    /// Refuses options under which a field could be read in two ways.
    pub fn validate(&self) -> Result<(), &'static str> {
        let Self { delimiter, quote, null, .. } = self;
        let is_mark = |byte: u8| !byte.is_ascii_alphanumeric() && !b"\r\n\\.+-".contains(&byte);
        let clashes = |text: &str| text.bytes().any(|byte| quote.as_bytes().contains(&byte));
        if !(1..=3).contains(&delimiter.len()) || !delimiter.bytes().all(is_mark) {
            Err("`csv.delimiter` must be 1 to 3 bytes that no number or line end holds")
        } else if quote.len() > 1 || !quote.bytes().all(is_mark) || clashes(delimiter) {
            Err("`csv.quote` must be empty, or one ASCII mark that the delimiter lacks")
        } else if clashes(null) || null.contains(['\r', '\n']) || null.contains(delimiter) {
            Err("`csv.null` must not hold the quote, the delimiter or a line end")
        } else {
            Ok(())
        }
    }
}
