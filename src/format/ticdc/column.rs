//! A column of a schema file, and the type that its values have.

use serde::{Deserialize, Serialize};

use crate::format::sql::labels;
use crate::model::Engine;

/// Its members are in the order of a schema file's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Column {
    #[serde(rename = "ColumnName")]
    pub name: String,
    /// In upper case and without sizes, such as `INT UNSIGNED`.
    #[serde(rename = "ColumnType")]
    pub type_name: String,
    /// It is read, but never written.
    #[serde(rename = "ColumnDefault", skip_serializing)]
    default: Option<serde_json::Value>,
    #[serde(rename = "ColumnPrecision", skip_serializing_if = "Option::is_none")]
    precision: Option<String>,
    #[serde(rename = "ColumnScale", skip_serializing_if = "Option::is_none")]
    scale: Option<String>,
    #[serde(rename = "ColumnNullable", skip_serializing_if = "Option::is_none")]
    nullable: Option<String>,
    #[serde(rename = "ColumnIsPk", skip_serializing_if = "Option::is_none")]
    is_key: Option<String>,
    #[serde(rename = "ColumnElems", skip_serializing_if = "Option::is_none")]
    pub labels: Option<Vec<String>>,
}

/// How a column's values are spelt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Integer,
    /// `BIT(1)`.
    Flag,
    Float,
    Double,
    Decimal,
    Text,
    Binary,
    Enum,
    Set,
    Date,
    /// With the digits of its fraction.
    DateTime(usize),
    Timestamp(usize),
    Json,
}

/// Each type's kind, its JDBC type, and its precision where none is declared.
const TYPES: [(&str, Kind, i32, Option<&str>); 29] = [
    ("TINYINT", Kind::Integer, -6, Some("4")),
    ("SMALLINT", Kind::Integer, 5, Some("6")),
    ("MEDIUMINT", Kind::Integer, 4, Some("9")),
    ("INT", Kind::Integer, 4, Some("11")),
    ("BIGINT", Kind::Integer, -5, Some("20")),
    ("YEAR", Kind::Integer, 12, Some("4")),
    ("BIT", Kind::Integer, -7, Some("1")),
    ("FLOAT", Kind::Float, 7, Some("12")),
    ("DOUBLE", Kind::Double, 8, Some("22")),
    ("DECIMAL", Kind::Decimal, 3, Some("10")),
    ("CHAR", Kind::Text, 1, Some("1")),
    ("VARCHAR", Kind::Text, 12, Some("65535")),
    ("TINYTEXT", Kind::Text, 2005, Some("255")),
    ("TEXT", Kind::Text, 2005, Some("65535")),
    ("MEDIUMTEXT", Kind::Text, 2005, Some("16777215")),
    ("LONGTEXT", Kind::Text, 2005, Some("4294967295")),
    ("BINARY", Kind::Binary, 2004, Some("1")),
    ("VARBINARY", Kind::Binary, 2004, Some("65535")),
    ("TINYBLOB", Kind::Binary, 2004, Some("255")),
    ("BLOB", Kind::Binary, 2004, Some("65535")),
    ("MEDIUMBLOB", Kind::Binary, 2004, Some("16777215")),
    ("LONGBLOB", Kind::Binary, 2004, Some("4294967295")),
    ("ENUM", Kind::Enum, 4, None),
    ("SET", Kind::Set, -7, None),
    ("DATE", Kind::Date, 91, None),
    ("TIME", Kind::Text, 92, None),
    ("DATETIME", Kind::DateTime(0), 93, None),
    ("TIMESTAMP", Kind::Timestamp(0), 93, None),
    ("JSON", Kind::Json, 12, None),
];

impl Column {
    /// The column for a type as `engine` declares it. A type that TiDB lacks becomes its nearest.
    pub fn declared(name: &str, engine: Engine, declared: &str, is_key: bool) -> Self {
        let (base, arguments, rest) = match (declared.split_once('('), declared.rsplit_once(')')) {
            (Some((base, _)), Some((head, rest))) => (base, head.get(base.len() + 1..), rest),
            _ => (declared, None, ""),
        };
        let words = format!("{base}{rest}").to_uppercase();
        let (bare, arguments) = match engine {
            Engine::Postgres => from_postgres(&words, arguments),
            _ => from_mysql(words.split(' ').next().unwrap_or_default(), arguments),
        };
        let (_, kind, _, usual) = entry(bare).unwrap_or(TYPES[0]);
        let mut sizes = arguments.into_iter().flat_map(|sizes| sizes.split(',')).map(str::trim);
        let (precision, scale) = match kind {
            Kind::Enum | Kind::Set => (None, None),
            _ if usual.is_none() => (None, sizes.next().filter(|&scale| scale != "0")),
            Kind::Decimal => (sizes.next().or(usual), sizes.next().or(Some("0"))),
            _ => (sizes.next().or(usual), sizes.next().filter(|&scale| scale != "0")),
        };
        let sign = if words.contains(" UNSIGNED") { " UNSIGNED" } else { "" };
        Self {
            name: name.into(),
            type_name: format!("{bare}{sign}"),
            default: None,
            precision: precision.map(Into::into),
            scale: scale.map(Into::into),
            nullable: is_key.then(|| "false".into()),
            is_key: is_key.then(|| "true".into()),
            labels: arguments.filter(|_| matches!(kind, Kind::Enum | Kind::Set)).map(labels),
        }
    }

    pub fn is_key(&self) -> bool {
        self.is_key.as_deref() == Some("true")
    }

    fn is_nullable(&self) -> bool {
        self.nullable.as_deref() != Some("false")
    }

    /// Whether adding it leaves `NULL` in the rows that are there.
    pub fn starts_as_null(&self) -> bool {
        self.is_nullable() && self.default.is_none()
    }

    /// Whether every value of `old` stays as it is when the column becomes this one.
    pub fn holds_all_of(&self, old: &Self) -> bool {
        let size = |size: &Option<String>| size.as_ref().and_then(|size| size.parse::<u64>().ok());
        let is_longer = size(&self.precision) >= size(&old.precision);
        let (is_same_type, is_same_scale) =
            (self.type_name == old.type_name, self.scale == old.scale);
        let is_unsigned = |column: &Self| column.type_name.ends_with(" UNSIGNED");
        let keeps_sign = is_unsigned(old) || !is_unsigned(self);
        let rank = |column: &Self| {
            let widths = ["TINYINT", "SMALLINT", "MEDIUMINT", "INT", "BIGINT"];
            widths.iter().position(|&width| width == column.bare_type())
        };
        // These pad, trim or parse what they are given.
        let is_fixed = |column: &Self| ["CHAR", "BINARY", "TIME"].contains(&column.bare_type());
        let fits = match (old.kind(), self.kind()) {
            _ if rank(old).is_some() && is_same_type => true,
            _ if rank(old).is_some() => keeps_sign && rank(self) > rank(old),
            (Kind::Enum, Kind::Enum) | (Kind::Set, Kind::Set) => {
                match (&old.labels, &self.labels) {
                    (Some(old), Some(new)) => new.starts_with(old),
                    (old, new) => old == new,
                }
            }
            (Kind::DateTime(old), Kind::DateTime(new))
            | (Kind::Timestamp(old), Kind::Timestamp(new)) => new >= old,
            (Kind::Decimal, Kind::Decimal) => {
                let fraction = |column: &Self| size(&column.scale).unwrap_or(0);
                let whole = |column: &Self| size(&column.precision)?.checked_sub(fraction(column));
                keeps_sign && fraction(self) >= fraction(old) && whole(self) >= whole(old)
            }
            (Kind::Text, Kind::Text) if is_same_type => is_same_scale && is_longer,
            // A TEXT's size is in bytes, and a VARCHAR's in characters of up to four.
            (Kind::Text, Kind::Text) if !is_fixed(self) && old.bare_type() != "TIME" => {
                let is_counted = |column: &Self| column.bare_type().ends_with("CHAR");
                let width = if is_counted(old) && !is_counted(self) { 4 } else { 1 };
                size(&self.precision) >= size(&old.precision).map(|size| size.saturating_mul(width))
            }
            (Kind::Binary, Kind::Binary) if !is_fixed(self) => is_longer,
            _ => is_same_type && is_same_scale && self.precision == old.precision,
        };
        // A key takes no NULL, so TiDB makes one only of a column that holds none.
        fits && (self.is_nullable() || !old.is_nullable() || self.is_key())
    }

    fn bare_type(&self) -> &str {
        self.type_name.split(' ').next().unwrap_or_default()
    }

    pub(super) fn kind(&self) -> Kind {
        let digits = self.scale.as_ref().and_then(|scale| scale.parse().ok()).unwrap_or(0).min(9);
        match entry(self.bare_type()).map_or(Kind::Text, |entry| entry.1) {
            _ if self.bare_type() == "BIT" && self.precision.as_deref() == Some("1") => Kind::Flag,
            Kind::DateTime(_) => Kind::DateTime(digits),
            Kind::Timestamp(_) => Kind::Timestamp(digits),
            kind => kind,
        }
    }

    /// Its JDBC type. An unsigned `value` above the signed maximum has the next wider one.
    pub(super) fn sql_type(&self, value: Option<&str>) -> i32 {
        let is_above = |most: u64| value.and_then(|text| text.parse::<u64>().ok()) > Some(most);
        match self.type_name.strip_suffix(" UNSIGNED") {
            Some("TINYINT") if is_above(i8::MAX as u64) => 5,
            Some("SMALLINT") if is_above(i16::MAX as u64) => 4,
            Some("INT") if is_above(i32::MAX as u64) => -5,
            Some("BIGINT") if is_above(i64::MAX as u64) => 3,
            _ => entry(self.bare_type()).map_or(12, |entry| entry.2),
        }
    }

    /// Its type as MySQL declares it, such as `decimal(10,2)`.
    pub fn declaration(&self) -> String {
        let sizes: Vec<_> = self.precision.iter().chain(&self.scale).map(String::as_str).collect();
        let sizes = if sizes.is_empty() { String::new() } else { format!("({})", sizes.join(",")) };
        let bare = self.bare_type();
        format!("{bare}{sizes}{}", &self.type_name[bare.len()..]).to_lowercase()
    }
}

fn entry(bare: &str) -> Option<(&'static str, Kind, i32, Option<&'static str>)> {
    TYPES.into_iter().find(|entry| entry.0 == bare)
}

fn from_mysql<'a>(bare: &str, arguments: Option<&'a str>) -> (&'static str, Option<&'a str>) {
    let shapes = ["POINT", "LINESTRING", "POLYGON", "GEOMETRY", "COLLECTION", "VECTOR"];
    match entry(bare) {
        Some((bare, ..)) => (bare, arguments),
        None if shapes.iter().any(|shape| bare.ends_with(shape)) => ("LONGBLOB", None),
        None => ("LONGTEXT", None),
    }
}

fn from_postgres<'a>(words: &str, arguments: Option<&'a str>) -> (&'static str, Option<&'a str>) {
    match words {
        _ if words.ends_with("[]") => ("JSON", None),
        "BOOLEAN" => ("BIT", None),
        "SMALLINT" => ("SMALLINT", None),
        "INTEGER" => ("INT", None),
        "BIGINT" | "OID" => ("BIGINT", None),
        "REAL" => ("FLOAT", None),
        "DOUBLE PRECISION" => ("DOUBLE", None),
        "NUMERIC" => ("DECIMAL", arguments.or(Some("65,30"))),
        "CHARACTER" | "CHARACTER VARYING" if arguments.is_some() => ("VARCHAR", arguments),
        "UUID" => ("CHAR", Some("36")),
        "BYTEA" => ("LONGBLOB", None),
        "DATE" => ("DATE", None),
        "TIMESTAMP WITHOUT TIME ZONE" => ("DATETIME", arguments.or(Some("6"))),
        "TIMESTAMP WITH TIME ZONE" => ("TIMESTAMP", arguments.or(Some("6"))),
        "JSON" | "JSONB" => ("JSON", None),
        _ => ("LONGTEXT", None),
    }
}
