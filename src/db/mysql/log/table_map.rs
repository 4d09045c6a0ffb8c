//! The event that describes a table as it was when the rows after it were logged.

use std::borrow::Cow;
use std::sync::Arc;

use super::columns::{ListedColumn, Past};
use super::values::{Label, Meaning, Packing};
use crate::db::driver::{Kind, LiveError, Table};
use crate::db::mysql::charset::{Charset, Charsets};
use crate::db::mysql::input::{Input, bit};
use crate::db::mysql::server::Flavor;
use crate::db::mysql::types::{exact_labels, family};
use crate::model::{Fault, Shape};

/// The numbers of column types.
mod code {
    pub const TINY: u8 = 1;
    pub const SHORT: u8 = 2;
    pub const LONG: u8 = 3;
    pub const FLOAT: u8 = 4;
    pub const DOUBLE: u8 = 5;
    pub const LONG_LONG: u8 = 8;
    pub const MEDIUM: u8 = 9;
    pub const DATE: u8 = 10;
    pub const YEAR: u8 = 13;
    pub const VARCHAR: u8 = 15;
    pub const BIT: u8 = 16;
    pub const TIMESTAMP: u8 = 17;
    pub const DATETIME: u8 = 18;
    pub const TIME: u8 = 19;
    pub const VECTOR: u8 = 242;
    pub const JSON: u8 = 245;
    pub const DECIMAL: u8 = 246;
    pub const ENUM: u8 = 247;
    pub const SET: u8 = 248;
    pub const BLOB: u8 = 252;
    pub const STRING: u8 = 254;
    pub const GEOMETRY: u8 = 255;
}

const UTF8MB4: u16 = 45;

/// A table's columns in the log.
pub struct Layout {
    /// Has the visible ones.
    pub shape: Arc<Shape>,
    pub columns: Vec<LoggedColumn>,
    pub keyless: bool,
    pub names: Names,
}

/// Where the names of a layout's columns are from.
#[derive(Clone, Copy, PartialEq)]
pub enum Names {
    Log,
    Catalog,
    /// Its rows can only be counted.
    Unknown,
}

pub struct LoggedColumn {
    pub packing: Packing,
    /// It is left out: the server keeps it only for an index, or its labels are not known.
    pub hidden: bool,
}

/// A table map's columns.
pub struct Description<'a>(Vec<Described<'a>>);

#[derive(Clone, Default)]
struct Described<'a> {
    code: u8,
    sizes: [usize; 2],
    name: &'a str,
    unsigned: Option<bool>,
    collation: Option<u16>,
    labels: Vec<Cow<'a, [u8]>>,
    is_left_out: bool,
    omits_point: bool,
}

/// The table's id, database and name, and the rest of the event.
pub fn header(event: &[u8]) -> Option<(u64, &[u8], &[u8], Input<'_>)> {
    let mut input = Input(event);
    let id = input.little(6)?;
    input.take(2)?;
    let mut name = || input.counted(1).filter(|_| input.byte().is_some());
    Some((id, name()?, name()?, input))
}

impl<'a> Description<'a> {
    pub fn read(body: Input<'a>, table: &Table, flavor: Flavor) -> Result<Self, LiveError> {
        let described = describe(body, flavor);
        described.map(Self).ok_or_else(|| unreadable(table, "in a form that is not understood"))
    }

    pub fn has_names(&self) -> bool {
        self.0.iter().all(|column| !column.name.is_empty())
    }

    /// `past` is what the catalog tells, for a description without names.
    pub async fn layout(
        self,
        table: &Table,
        past: Option<Past<'a>>,
        charsets: &Charsets,
    ) -> Result<Layout, Fault> {
        if self.has_names() {
            return layout(self.0, table, Names::Log, charsets).await;
        }
        match past.and_then(|past| self.completed(table, past)) {
            Some(described) => layout(described, table, Names::Catalog, charsets).await,
            None => Ok(counting(&self.0).ok_or_else(|| unreadable(table, "with an unknown type"))?),
        }
    }

    /// `None` unless the catalog agrees with all that the log does say.
    fn completed(&self, table: &Table, past: Past<'a>) -> Option<Vec<Described<'a>>> {
        let mut described = self.0.clone();
        let (listed, hidden) = described.split_at_mut_checked(past.columns.len())?;
        past.hidden.is_none_or(|count| count == hidden.len()).then_some(())?;
        hidden.iter().all(|column| column.code == code::LONG_LONG).then_some(())?;
        hidden.iter_mut().for_each(|column| column.is_left_out = true);
        for (column, listed) in listed.iter_mut().zip(past.columns) {
            column.complete(listed)?;
            column.omits_point = past.omits_point;
        }
        // A row that lacks a column is read again, which takes its key.
        let has = |name: &str| listed.iter().any(|it| it.name == name && !it.is_left_out);
        table.key.iter().all(|part| has(&table.columns[part.column].name)).then_some(described)
    }
}

impl<'a> Described<'a> {
    fn complete(&mut self, listed: &'a ListedColumn) -> Option<()> {
        let ListedColumn { name, declared, collation } = listed;
        let family = family(declared);
        codes(family).contains(&self.code).then_some(())?;
        self.name = name;
        if family.ends_with("int") {
            let unsigned = declared.contains("unsigned");
            (*self.unsigned.get_or_insert(unsigned) == unsigned).then_some(())?;
        }
        if !matches!(self.code, code::ENUM | code::SET) {
            self.collation = self.collation.or(*collation);
        } else if let Some(labels) = collation.and(exact_labels(declared)) {
            self.labels = labels.into_iter().map(|label| label.into_bytes().into()).collect();
            self.collation = Some(UTF8MB4);
        } else {
            self.is_left_out = true;
        }
        Some(())
    }
}

/// The types that the log may give a column of that family.
fn codes(family: &str) -> &'static [u8] {
    use code::*;
    match family {
        "tinyint" => &[TINY],
        "smallint" => &[SHORT],
        "mediumint" => &[MEDIUM],
        "int" => &[LONG],
        "bigint" => &[LONG_LONG],
        "year" => &[YEAR],
        "bit" => &[BIT],
        "decimal" => &[DECIMAL],
        "float" => &[FLOAT],
        "double" => &[DOUBLE],
        "date" => &[DATE],
        "time" => &[TIME],
        "datetime" => &[DATETIME],
        "timestamp" => &[TIMESTAMP],
        "enum" => &[ENUM],
        "set" => &[SET],
        "json" => &[JSON],
        "char" | "binary" | "uuid" | "inet4" | "inet6" => &[STRING],
        "varchar" | "varbinary" => &[VARCHAR],
        "vector" => &[VECTOR, VARCHAR],
        _ if family.ends_with("text") || family.ends_with("blob") => &[BLOB],
        _ => &[GEOMETRY],
    }
}

fn unreadable(table: &Table, cause: &str) -> LiveError {
    LiveError::LogLost(format!("the log describes `{}` {cause}", table.name))
}

async fn layout(
    described: Vec<Described<'_>>,
    table: &Table,
    names: Names,
    charsets: &Charsets,
) -> Result<Layout, Fault> {
    let mut shape = table.shape();
    let synthetic =
        table.key.is_empty().then(|| shape.columns.pop().zip(shape.types.pop())).flatten();
    (shape.columns, shape.types) = (Vec::new(), Vec::new());
    let mut columns = Vec::new();
    for column in described {
        let known = table.position(column.name).map(|at| &table.columns[at]);
        let declared = known.map_or("", |known| &known.declared);
        let is_of_index = ["DB_ROW_HASH_", "!hidden!"].iter().any(|it| column.name.starts_with(it));
        let hidden = column.is_left_out || (known.is_none() && is_of_index);
        if !hidden {
            shape.columns.push(column.name.to_owned());
            shape.types.push(declared.to_owned());
        }
        let charset = match column.collation {
            Some(collation) => charsets.get(collation).await?,
            None => Arc::new(Charset::Binary),
        };
        let is_json = known.is_some_and(|known| known.kind == Kind::Json);
        let packing = packing(&column, charset, family(declared), is_json).ok_or_else(|| {
            unreadable(
                table,
                &format!("with the unknown type {} for `{}`", column.code, column.name),
            )
        })?;
        columns.push(LoggedColumn { packing, hidden });
    }
    if let Some((name, kind)) = synthetic {
        shape.columns.push(name);
        shape.types.push(kind);
    }
    Ok(Layout { shape: Arc::new(shape), columns, keyless: table.key.is_empty(), names })
}

/// The layout that a table map gives without a server to name its character sets.
#[cfg(fuzzing)]
pub fn binary_layout(body: Input<'_>, flavor: Flavor) -> Option<Layout> {
    let described = describe(body, flavor)?;
    let columns = described.iter().map(|column| {
        let packing = packing(column, Arc::new(Charset::Binary), column.name, false)?;
        Some(LoggedColumn { packing, hidden: false })
    });
    Some(Layout { columns: columns.collect::<Option<_>>()?, ..counting(&described)? })
}

/// A layout that tells only where each row ends.
fn counting(described: &[Described<'_>]) -> Option<Layout> {
    let columns = described.iter().map(|column| {
        let column = Described { is_left_out: true, ..column.clone() };
        let packing = packing(&column, Arc::new(Charset::Binary), "", false)?;
        Some(LoggedColumn { packing, hidden: false })
    });
    let names = vec![String::new(); described.len()];
    let shape = Arc::new(Shape { columns: names.clone(), types: names, ..Shape::default() });
    let columns = columns.collect::<Option<_>>()?;
    Some(Layout { shape, columns, keyless: false, names: Names::Unknown })
}

fn describe(mut body: Input<'_>, flavor: Flavor) -> Option<Vec<Described<'_>>> {
    use code::*;
    let codes = body.string()?;
    let mut sizes = Input(body.string()?);
    body.take(codes.len().div_ceil(8))?;
    let column = |&code: &u8| {
        let mut size = |bytes| sizes.little(bytes).map(|size| size as usize);
        let (code, sizes) = match code {
            FLOAT | DOUBLE | TIMESTAMP | DATETIME | TIME | VECTOR | JSON | BLOB | GEOMETRY => {
                (code, [size(1)?, 0])
            }
            VARCHAR => (code, [size(2)?, 0]),
            BIT | DECIMAL => (code, [size(1)?, size(1)?]),
            // The first byte is the real type, and lends two bits to a length above 255.
            STRING => {
                let (real, length) = (size(1)?, size(1)?);
                (real as u8 | 0x30, [length | ((real & 0x30) ^ 0x30) << 4, 0])
            }
            _ => (code, [0, 0]),
        };
        Some(Described { code, sizes, ..Described::default() })
    };
    let mut columns: Vec<_> = codes.iter().map(column).collect::<Option<_>>()?;

    // Each of the fields that follow lists only the columns that it can apply to.
    const NUMBERS: &[u8] = &[TINY, SHORT, MEDIUM, LONG, LONG_LONG, FLOAT, DOUBLE, DECIMAL, YEAR];
    let strings: &[u8] = match flavor {
        Flavor::MySql => &[STRING, VARCHAR, BLOB, VECTOR],
        Flavor::MariaDb => &[STRING, VARCHAR, BLOB, GEOMETRY],
    };
    while !body.is_empty() {
        let (field, mut value) = (body.byte()?, Input(body.string()?));
        let codes = match field {
            1 => NUMBERS,
            2 | 3 => strings,
            4 => &[],
            5 => &[SET],
            6 => &[ENUM],
            10 | 11 => &[ENUM, SET],
            _ => continue,
        };
        let applies =
            |column: &&mut Described<'_>| codes.is_empty() || codes.contains(&column.code);
        let mut columns: Vec<_> = columns.iter_mut().filter(applies).collect();
        let usual = if matches!(field, 2 | 10) { value.packed()? } else { 0 };
        for (at, column) in columns.iter_mut().enumerate() {
            match field {
                1 => column.unsigned = Some(bit(value.0, at ^ 7)),
                2 | 10 => column.collation = Some(usual as u16),
                3 | 11 => column.collation = Some(value.packed()? as u16),
                4 => column.name = std::str::from_utf8(value.string()?).ok()?,
                _ => {
                    column.labels = (0..value.packed()?)
                        .map(|_| value.string().map(Cow::from))
                        .collect::<Option<_>>()?
                }
            }
        }
        if matches!(field, 2 | 10) {
            for (at, collation) in value.all(|value| value.packed().zip(value.packed()))? {
                columns.get_mut(at)?.collation = Some(collation as u16);
            }
        }
    }
    Some(columns)
}

fn packing(
    column: &Described<'_>,
    charset: Arc<Charset>,
    family: &str,
    is_json: bool,
) -> Option<Packing> {
    use code::*;
    let [size, second] = column.sizes;
    let integer = |bytes| Packing::Integer { bytes, unsigned: column.unsigned == Some(true) };
    let is_binary = matches!(*charset, Charset::Binary);
    let label = |bytes: &Cow<'_, [u8]>| -> Label {
        let text =
            charset.decode(bytes, &mut String::new()).filter(|_| !is_binary).map(str::to_owned);
        text.ok_or_else(|| bytes.to_vec())
    };
    let labels = column.labels.iter().map(label).collect();
    let width = if size > 255 { 2 } else { 1 };
    Some(match column.code {
        TINY => integer(1),
        SHORT => integer(2),
        MEDIUM => integer(3),
        LONG => integer(4),
        LONG_LONG => integer(8),
        YEAR => Packing::Year,
        BIT => {
            Packing::Bits { bytes: second + size.div_ceil(8), is_one_bit: (second, size) == (0, 1) }
        }
        DECIMAL => Packing::Decimal { precision: size, scale: second },
        FLOAT => Packing::Float,
        DOUBLE => Packing::Double,
        DATE => Packing::Date,
        TIME => Packing::Time { digits: size },
        DATETIME => Packing::DateTime { digits: size },
        TIMESTAMP => Packing::Timestamp { digits: size },
        STRING if is_binary => {
            let meaning = match (family, size) {
                ("uuid", 16) => Meaning::Uuid,
                ("inet4", 4) => Meaning::Inet4,
                ("inet6", 16) => Meaning::Inet6,
                _ => Meaning::Bytes,
            };
            Packing::Padded { width, length: size, meaning }
        }
        STRING | VARCHAR => Packing::String { width, charset, is_json },
        BLOB | GEOMETRY | VECTOR => Packing::String { width: size, charset, is_json },
        ENUM | SET if column.is_left_out => (1..=8).contains(&size).then(|| integer(size))?,
        ENUM => Packing::Enum { bytes: size, labels },
        SET => Packing::Set { bytes: size, labels },
        JSON => Packing::Json { width: size, point: if column.omits_point { "" } else { ".0" } },
        _ => return None,
    })
}
