//! The event that describes a table as it was when the rows after it were logged.

use std::sync::Arc;

use super::input::{Input, bit};
use super::values::{Label, Meaning, Packing};
use crate::db::driver::{Kind, LiveError, Table};
use crate::db::mysql::charset::{Charset, Charsets};
use crate::db::mysql::server::Flavor;
use crate::db::mysql::types::family;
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

/// A table's columns in the log.
pub struct Layout {
    /// Has the visible ones.
    pub shape: Arc<Shape>,
    pub columns: Vec<LoggedColumn>,
    pub keyless: bool,
}

pub struct LoggedColumn {
    pub packing: Packing,
    /// The server keeps it for an index, and shows it nowhere else.
    pub hidden: bool,
}

#[derive(Default)]
struct Described<'a> {
    code: u8,
    sizes: [usize; 2],
    name: &'a str,
    unsigned: bool,
    collation: Option<u16>,
    labels: Vec<&'a [u8]>,
}

/// The table's id, database and name, and the rest of the event.
pub fn header(event: &[u8]) -> Option<(u64, &[u8], &[u8], Input<'_>)> {
    let mut input = Input(event);
    let id = input.little(6)?;
    input.take(2)?;
    let mut name = || input.counted(1).filter(|_| input.byte().is_some());
    Some((id, name()?, name()?, input))
}

pub async fn layout(
    body: Input<'_>,
    table: &Table,
    flavor: Flavor,
    charsets: &Charsets,
) -> Result<Layout, Fault> {
    let unreadable =
        |cause: &str| LiveError::LogLost(format!("the log describes `{}` {cause}", table.name));
    let described =
        describe(body, flavor).ok_or_else(|| unreadable("in a form that is not understood"))?;
    let mut shape = table.shape();
    let synthetic =
        table.key.is_empty().then(|| shape.columns.pop().zip(shape.types.pop())).flatten();
    (shape.columns, shape.types) = (Vec::new(), Vec::new());
    let mut columns = Vec::new();
    for column in described {
        if column.name.is_empty() {
            let cause = "without column names; set `binlog_row_metadata` to FULL";
            return Err(unreadable(cause).into());
        }
        let known = table.position(column.name).map(|at| &table.columns[at]);
        let declared = known.map_or("", |known| &known.declared);
        let hidden = known.is_none()
            && ["DB_ROW_HASH_", "!hidden!"].iter().any(|start| column.name.starts_with(start));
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
            unreadable(&format!("with the unknown type {} for `{}`", column.code, column.name))
        })?;
        columns.push(LoggedColumn { packing, hidden });
    }
    if let Some((name, kind)) = synthetic {
        shape.columns.push(name);
        shape.types.push(kind);
    }
    Ok(Layout { shape: Arc::new(shape), columns, keyless: table.key.is_empty() })
}

/// The layout that a table map gives without a server to name its character sets.
#[cfg(fuzzing)]
pub fn binary_layout(body: Input<'_>, flavor: Flavor) -> Option<Layout> {
    let described = describe(body, flavor)?;
    let columns = described.iter().map(|column| {
        let packing = packing(column, Arc::new(Charset::Binary), column.name, false)?;
        Some(LoggedColumn { packing, hidden: false })
    });
    let names = vec![String::new(); described.len()];
    let shape = Arc::new(Shape { columns: names.clone(), types: names, ..Shape::default() });
    Some(Layout { shape, columns: columns.collect::<Option<_>>()?, keyless: false })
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
                1 => column.unsigned = bit(value.0, at ^ 7),
                2 | 10 => column.collation = Some(usual as u16),
                3 | 11 => column.collation = Some(value.packed()? as u16),
                4 => column.name = std::str::from_utf8(value.string()?).ok()?,
                _ => {
                    column.labels =
                        (0..value.packed()?).map(|_| value.string()).collect::<Option<_>>()?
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
    let integer = |bytes| Packing::Integer { bytes, unsigned: column.unsigned };
    let is_binary = matches!(*charset, Charset::Binary);
    let label = |bytes: &&[u8]| -> Label {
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
        ENUM => Packing::Enum { bytes: size, labels },
        SET => Packing::Set { bytes: size, labels },
        JSON => Packing::Json { width: size },
        _ => return None,
    })
}
