//! TiCDC's cloud-storage layout and its two protocols, for reading and for writing.

mod canal;
mod cell;
mod column;
mod csv;
pub mod layout;
mod manifest;
mod options;
mod records;
mod schema;

pub use column::Column;
pub use csv::Header;
pub use manifest::Manifest;
pub use options::{
    BinaryEncoding, CsvOptions, DateSeparator, Encoding, Protocol, Terminator, Unstated, Zone,
};
pub use records::{Edit, Record, RecordError, RecordReader};
pub use schema::{Ddl, SchemaFile, Table, is_same_name};
