//! The records of a data file, in either protocol.

use std::{collections::HashMap, sync::Arc};

use super::{Encoding, Protocol, Table, canal, csv};
use crate::model::{Engine, Feed, Op, Row, RowBuilder, Shape};

/// A change to write. Its rows hold what [`Encoding::push_text`] gives.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Edit {
    /// `None` for an insert.
    pub before: Option<Row>,
    /// `None` for a delete.
    pub after: Option<Row>,
    /// `before` tells only the primary key.
    pub is_partial: bool,
}

/// A change that was read.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub commit_ts: u64,
    pub op: Op,
    pub shape: Arc<Shape>,
    pub row: Row,
    pub before: Option<Row>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RecordError {
    /// The changefeed writes no commit timestamps, so none of its rows can be ordered.
    NoCommitTs,
    /// What the record means depends on this key of `[source]`, which nobody has stated.
    Unstated { key: &'static str, cause: String },
    /// This record is undecodable.
    Invalid(String),
}

impl<T: Into<String>> From<T> for RecordError {
    fn from(cause: T) -> Self {
        Self::Invalid(cause.into())
    }
}

impl Encoding {
    /// Appends a change with its terminator.
    pub fn write(&self, table: &Table, edit: &Edit, commit_ts: u64, out: &mut Vec<u8>) {
        match self.protocol {
            Protocol::CanalJson => canal::write(self, table, edit, commit_ts, out),
            Protocol::Csv => csv::write(self, table, edit, commit_ts, out),
        }
    }

    /// What a file starts with.
    pub fn header(&self, table: &Table) -> Vec<u8> {
        let has_header = self.protocol == Protocol::Csv && self.csv.output_field_header;
        if has_header { csv::header(self, table) } else { Vec::new() }
    }

    /// Whether an update tells its old row.
    pub fn tells_old_rows(&self) -> bool {
        self.protocol == Protocol::CanalJson || self.csv.output_old_value
    }

    /// The size of the first record with its terminator, if `bytes` hold all of it.
    pub fn record_size(&self, bytes: &[u8]) -> Option<usize> {
        let end = match (self.protocol, self.csv.quote.as_bytes()) {
            // A header is not quoted, whatever its names hold.
            (Protocol::Csv, &[quote]) if !csv::is_header(bytes) => {
                let mut is_quoted = false;
                memchr::memchr2_iter(quote, b'\n', bytes).find(|&at| {
                    is_quoted ^= bytes[at] == quote;
                    bytes[at] == b'\n' && !is_quoted
                })
            }
            _ => memchr::memchr(b'\n', bytes),
        };
        end.map(|end| end + 1)
    }

    /// A record's commit timestamp, if that can be found without reading the rest.
    pub fn skim(&self, record: &[u8]) -> Option<u64> {
        let found = match self.protocol {
            Protocol::CanalJson => canal::skim(record),
            Protocol::Csv => csv::skim(&self.csv, line(record).ok()?),
        };
        found.filter(|&commit_ts| is_timestamp(commit_ts))
    }

    /// The database and the table of the first row in `bytes` that names them.
    pub fn table_named_in(&self, mut bytes: &[u8]) -> Option<(String, String)> {
        let mut records = std::iter::from_fn(|| bytes.split_off(..self.record_size(bytes)?));
        records.find_map(|record| match self.protocol {
            Protocol::CanalJson => canal::table_named(line(record).ok()?),
            Protocol::Csv => csv::table_named(&self.csv, line(record).ok()?),
        })
    }
}

fn is_timestamp(commit_ts: u64) -> bool {
    (1..=i64::MAX as u64).contains(&commit_ts)
}

/// A record without its terminator.
fn line(bytes: &[u8]) -> Result<&str, &'static str> {
    let text = str::from_utf8(bytes).map_err(|_| "the record is not UTF-8")?;
    let text = text.strip_suffix('\n').unwrap_or(text);
    Ok(text.strip_suffix('\r').unwrap_or(text).trim_start_matches('\u{FEFF}'))
}

/// Reads the records of one file.
pub struct RecordReader {
    pub(super) encoding: Arc<Encoding>,
    pub(super) table: Arc<Table>,
    /// What a CSV header has said.
    pub header: Option<csv::Header>,
    pub(super) row: RowBuilder,
    positions: HashMap<String, usize>,
    /// The shape for each set of columns met. A record lacks virtual columns, and may lack more.
    shapes: Vec<(Vec<usize>, Arc<Shape>)>,
}

impl RecordReader {
    pub fn new(encoding: Arc<Encoding>, table: Arc<Table>) -> Self {
        let positions = table.columns.iter().map(|column| column.name.clone()).zip(0..).collect();
        let (row, shapes) = (RowBuilder::default(), Vec::new());
        Self { encoding, table, header: None, row, positions, shapes }
    }

    pub fn protocol(&self) -> Protocol {
        self.encoding.protocol
    }

    /// Reads a record with its terminator. A header or a blank line gives `None`.
    pub fn read(&mut self, bytes: &[u8]) -> Result<Option<Record>, RecordError> {
        let text = line(bytes)?;
        self.row.clear();
        let record = match self.encoding.protocol {
            _ if text.trim().is_empty() => None,
            Protocol::CanalJson => canal::read(self, text)?,
            Protocol::Csv => csv::read(self, text)?,
        };
        match record {
            Some(Record { commit_ts, .. }) if !is_timestamp(commit_ts) => {
                Err(format!("{commit_ts} is no commit timestamp").into())
            }
            record => Ok(record),
        }
    }

    /// Judges what follows a file's last line end, as when an editor has saved the file without its
    /// last one. If that is no record, it says why. If the record's last value could go on, as `12`
    /// may be left of `123`, it gives the commit timestamp.
    pub fn check_unended(&mut self, bytes: &[u8]) -> Result<Option<u64>, &'static str> {
        let read = self.read(bytes);
        let (Ok(text), false) = (line(bytes), matches!(read, Err(RecordError::Invalid(_)))) else {
            return Err(match bytes.trim_ascii_end().contains(&b'\r') && !bytes.contains(&b'\n') {
                true => "ends its lines with CR alone, where it needs LF or CRLF",
                false => "ends in the middle of a record",
            });
        };
        let is_closed = self.encoding.protocol == Protocol::CanalJson
            || text.trim().is_empty()
            || bytes.ends_with(b"\r")
            || csv::is_closed(&self.encoding.csv, text);
        match read {
            _ if is_closed => Ok(None),
            Ok(Some(record)) => Ok(Some(record.commit_ts)),
            _ => Err("ends in a header, or in the middle of a record"),
        }
    }

    /// The commit timestamp of a file's first row, if `bytes` reach that far.
    pub fn first_commit_ts(mut self, mut bytes: &[u8]) -> Option<u64> {
        loop {
            let size = self.encoding.record_size(bytes).unwrap_or(bytes.len());
            let record = bytes.split_off(..size).filter(|record| !record.is_empty())?;
            if let Some(record) = self.read(record).ok()? {
                return Some(record.commit_ts);
            }
        }
    }

    pub(super) fn position(&self, column: &str) -> Result<usize, String> {
        let unknown = || format!("the table's schema file has no column `{column}`");
        self.positions.get(column).copied().ok_or_else(unknown)
    }

    /// The shape of a row that has the columns at `positions`.
    pub(super) fn shape(&mut self, positions: &[usize]) -> Arc<Shape> {
        if let Some((_, shape)) = self.shapes.iter().find(|(known, _)| known == positions) {
            return Arc::clone(shape);
        }
        let shape = Arc::new(self.table.shape(positions));
        self.shapes.truncate(15);
        self.shapes.insert(0, (positions.to_vec(), Arc::clone(&shape)));
        shape
    }
}

impl Table {
    /// The shape of rows that have the columns at `positions`.
    pub fn shape(&self, positions: &[usize]) -> Shape {
        let columns = || positions.iter().map(|&position| &self.columns[position]);
        Shape {
            engine: Engine::TiDb,
            feed: Feed::Ticdc,
            schema: self.database.clone(),
            table: self.name.clone(),
            columns: columns().map(|column| column.name.clone()).collect(),
            types: columns().map(|column| column.declaration()).collect(),
            primary_key: self.key().into_iter().map(|at| self.columns[at].name.clone()).collect(),
            ..Shape::default()
        }
    }
}
