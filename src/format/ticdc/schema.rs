//! Schema files, with the checksum that their names carry.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::{RawValue, to_raw_value};

use super::Column;
use super::column::Kind;
use super::layout::{SchemaName, table_folder};
use crate::format::json::{self, Members};

/// A schema file nests four deep, but a default may be any JSON.
const DEEPEST: usize = 16;

/// A table's definition.
#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub database: String,
    /// Empty in a database's own schema file.
    pub name: String,
    pub columns: Vec<Column>,
    pub(super) kinds: Vec<Kind>,
}

/// For another process, which reads its rows. The columns travel as a schema file spells them, and
/// so without their defaults.
impl Serialize for Table {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let columns = serde_json::to_string(&self.columns).map_err(ser::Error::custom)?;
        (&self.database, &self.name, columns).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (database, name, columns) = <(String, String, String)>::deserialize(from)?;
        Ok(Self::new(&database, &name, serde_json::from_str(&columns).map_err(de::Error::custom)?))
    }
}

/// A definition from `version` on, and the statement that made it.
#[derive(Clone, Debug, PartialEq)]
pub struct SchemaFile {
    pub table: Table,
    pub version: u64,
    /// Empty if the table is only being introduced.
    pub query: String,
    pub ddl: Ddl,
}

/// TiDB's number for a kind of statement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Ddl(pub u32);

impl Ddl {
    pub const NONE: Self = Self(0);
    pub const DROP_DATABASE: Self = Self(2);
    pub const CREATE_TABLE: Self = Self(3);
    pub const DROP_TABLE: Self = Self(4);
    pub const TRUNCATE: Self = Self(11);
    pub const RENAME_TABLE: Self = Self(14);
    pub const DROP_PARTITION: Self = Self(20);
    pub const TRUNCATE_PARTITION: Self = Self(23);
    pub const RECOVER_TABLE: Self = Self(25);
    pub const EXCHANGE_PARTITION: Self = Self(42);
    pub const RENAME_TABLES: Self = Self(47);
    pub const CREATE_TABLES: Self = Self(60);
    /// An `ALTER TABLE` that may do several things.
    pub const ALTER_TABLE: Self = Self(61);
    pub const FLASHBACK_CLUSTER: Self = Self(62);

    /// Whether no statement of its kind changes a value: those on indexes, constraints, defaults,
    /// counters, comments, views, sequences, placement and the like, and dropping a column.
    pub fn keeps_rows(self) -> bool {
        matches!(
            self.0,
            1 | 6..=10 | 13 | 15..=19 | 21 | 22 | 24 | 26..=28 | 30..=36 | 38..=41 | 43..=46
                | 48..=59 | 65 | 67..=70 | 72
        )
    }

    /// Whether it removes or brings rows, whatever its text is.
    pub fn moves_rows(self) -> bool {
        matches!(
            self,
            Self::DROP_PARTITION
                | Self::TRUNCATE_PARTITION
                | Self::RECOVER_TABLE
                | Self::FLASHBACK_CLUSTER
        )
    }

    /// Whether no earlier row of the table outlives it.
    pub fn empties(self) -> bool {
        [Self::CREATE_TABLE, Self::CREATE_TABLES, Self::DROP_TABLE, Self::TRUNCATE].contains(&self)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Stored<'a> {
    table: String,
    schema: String,
    table_version: u64,
    #[serde(default)]
    query: String,
    #[serde(default, rename = "Type")]
    ddl: Ddl,
    #[serde(borrow)]
    table_columns: Option<Vec<&'a RawValue>>,
}

impl Table {
    pub fn new(database: &str, name: &str, columns: Vec<Column>) -> Self {
        let kinds = columns.iter().map(Column::kind).collect();
        Self { database: database.into(), name: name.into(), columns, kinds }
    }

    pub fn folder(&self) -> String {
        table_folder(&self.database, &self.name)
    }

    pub fn is_named_as(&self, other: &Self) -> bool {
        is_same_name(&self.name, &other.name) && is_same_name(&self.database, &other.database)
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| is_same_name(&column.name, name))
    }

    /// The positions of the primary key's columns.
    pub fn key(&self) -> Vec<usize> {
        (0..self.columns.len()).filter(|&index| self.columns[index].is_key()).collect()
    }

    pub fn checksum(&self) -> u32 {
        let texts = self.column_texts();
        self.checksum_of(texts.iter().map(|text| &**text).collect(), Escapes::Go)
    }

    fn column_texts(&self) -> Vec<Box<RawValue>> {
        self.columns.iter().filter_map(|column| to_raw_value(column).ok()).collect()
    }

    /// `texts` are the columns as a file has them, with members that [`Column`] lacks.
    fn checksum_of(&self, texts: Vec<&RawValue>, escapes: Escapes) -> u32 {
        let mut sorted: Vec<_> =
            self.columns.iter().map(|column| &column.name).zip(texts).collect();
        sorted.sort_by_key(|&(name, _)| name);
        let sorted: Vec<_> = sorted.into_iter().map(|(_, text)| text).collect();
        let mut out = self.start_document(0);
        json::write_member("TableColumns", &sorted, &mut out);
        crc32fast::hash(&self.end_document(out, escapes))
    }

    fn start_document(&self, format: u32) -> Vec<u8> {
        let mut out = vec![b'{'];
        json::write_member("Table", &self.name, &mut out);
        json::write_member("Schema", &self.database, &mut out);
        json::write_member("Version", &format, &mut out);
        out
    }

    fn end_document(&self, mut compact: Vec<u8>, escapes: Escapes) -> Vec<u8> {
        json::write_member("TableColumnsTotal", &self.columns.len(), &mut compact);
        compact.push(b'}');
        let mut out = Vec::new();
        if let Ok(document) = serde_json::from_slice(&compact) {
            indent(document, 0, escapes, &mut out);
        }
        out
    }
}

/// TiDB's names are the same in any case.
pub fn is_same_name(one: &str, other: &str) -> bool {
    one.chars().flat_map(char::to_lowercase).eq(other.chars().flat_map(char::to_lowercase))
}

impl SchemaFile {
    /// Reads a file, and holds it against its name. The error is the cause.
    pub fn parse(name: &SchemaName, bytes: &[u8]) -> Result<Self, String> {
        let stored: Stored<'_> =
            serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
        let texts = stored.table_columns.unwrap_or_default();
        let columns = texts.iter().map(|text| serde_json::from_str(text.get()));
        let columns = columns.collect::<Result<_, _>>().map_err(|error| error.to_string())?;
        let table = Table::new(&stored.schema, &stored.table, columns);
        let is_named = |escapes| table.checksum_of(texts.clone(), escapes) == name.checksum;
        let is_sound = is_named(Escapes::Go) || is_named(Escapes::Kept);
        match stored.table_version {
            version if version != name.version => {
                Err(format!("it holds version {version}, which is not the one in its name"))
            }
            _ if !is_sound => {
                let checksum = table.checksum_of(texts, Escapes::Go);
                Err(format!("its checksum is {checksum:010}, which is not the one in its name"))
            }
            version => Ok(Self { table, version, query: stored.query, ddl: stored.ddl }),
        }
    }

    pub fn name(&self) -> SchemaName {
        let Self { table, version, .. } = self;
        SchemaName { folder: table.folder(), version: *version, checksum: table.checksum() }
    }

    pub fn render(&self) -> Vec<u8> {
        let mut out = self.table.start_document(1);
        json::write_member("TableVersion", &self.version, &mut out);
        json::write_member("Query", &self.query, &mut out);
        json::write_member("Type", &self.ddl.0, &mut out);
        let columns = Some(self.table.column_texts()).filter(|columns| !columns.is_empty());
        json::write_member("TableColumns", &columns, &mut out);
        self.table.end_document(out, Escapes::Go)
    }
}

/// How the strings of a document are spelt for its checksum.
#[derive(Clone, Copy, PartialEq)]
enum Escapes {
    Go,
    /// A column's stay as its file has them. Go's releases differ on `\b` and `\f`, and a binary
    /// default that is not UTF-8 has `\ufffd`, which reading it does not keep.
    Kept,
}

/// Appends JSON as Go's `MarshalIndent` spells it, which is what the checksum is taken of.
fn indent(value: &RawValue, depth: usize, escapes: Escapes, out: &mut Vec<u8>) {
    let text = value.get();
    let is_kept = escapes == Escapes::Kept && depth > 1;
    let (brackets, items): (_, Vec<_>) =
        if let Some(text) = json::string(value).filter(|_| !is_kept) {
            return json::write_go_string(&text, out);
        } else if depth == DEEPEST {
            return out.extend_from_slice(text.as_bytes());
        } else if let Ok(Members(members)) = serde_json::from_str(text) {
            (b"{}", members.into_iter().map(|(name, value)| (Some(name), value)).collect())
        } else if let Ok(elements) = serde_json::from_str::<Vec<&RawValue>>(text) {
            (b"[]", elements.into_iter().map(|value| (None, value)).collect())
        } else {
            return out.extend_from_slice(text.as_bytes());
        };
    let new_line = |depth: usize, out: &mut Vec<u8>| {
        out.push(b'\n');
        out.resize(out.len() + 4 * depth, b' ');
    };
    out.push(brackets[0]);
    for (index, (name, value)) in items.iter().enumerate() {
        out.extend((index > 0).then_some(b','));
        new_line(depth + 1, out);
        if let Some(name) = name {
            json::write_go_string(name, out);
            out.extend_from_slice(b": ");
        }
        indent(value, depth + 1, escapes, out);
    }
    if !items.is_empty() {
        new_line(depth, out);
    }
    out.push(brackets[1]);
}
