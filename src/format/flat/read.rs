//! A flat event as a change.

use std::{borrow::Cow, collections::HashSet, sync::Arc};

use serde::Deserialize;
use serde_json::{Value as Json, value::RawValue};

use super::{ESCAPED_COLUMN, FORMAT, METADATA, cell};
use crate::format::datastream::envelope::{Envelope, Scalar, Slot, distinct};
use crate::format::json::{self, Members};
use crate::model::{Change, Engine, Feed, Row, RowBuilder, Shape, Version};

const MOST_SHAPES: usize = 4_096;
/// In seconds this is the year 5138, so a larger time is in microseconds, as in bulk-load records.
const LARGEST_SECONDS: i64 = 100_000_000_000;

/// Why a flat event cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FlatError {
    #[error("the event cannot be read: {0}")]
    Invalid(String),
    #[error("the event has format {0}, which a newer Spanferry wrote; upgrade to read it")]
    Newer(u64),
}

impl From<String> for FlatError {
    fn from(cause: String) -> Self {
        Self::Invalid(cause)
    }
}

/// Reads Spanferry's flat events exactly, and those of Google's templates as well as they tell.
#[derive(Clone, Debug, Default)]
pub struct Reader {
    shapes: HashSet<Arc<Shape>>,
}

/// `_metadata_spanferry`.
#[derive(Deserialize)]
struct Exact<'a> {
    feed: Feed,
    version: Version,
    record: u64,
    #[serde(default)]
    types: Vec<String>,
    unique_keys: Option<Vec<Vec<String>>>,
    #[serde(default)]
    kinds: Json,
    #[serde(borrow)]
    before: Option<Values<'a>>,
    #[serde(borrow)]
    details: Option<Values<'a>>,
}

#[derive(Deserialize)]
struct Values<'a> {
    #[serde(borrow)]
    values: Members<'a>,
    #[serde(default)]
    kinds: Json,
}

impl Reader {
    pub fn read(&mut self, text: &str) -> Result<(Arc<Shape>, Change), FlatError> {
        let mended;
        let members: Members<'_> = match serde_json::from_str(text) {
            Ok(members) => members,
            Err(error) => {
                mended = json::quote_non_numbers(text).ok_or_else(|| json::describe(&error))?;
                serde_json::from_str(&mended).map_err(|error| json::describe(&error))?
            }
        };
        let exact = members.get("_metadata_spanferry").map(exact).transpose()?;
        let (envelope, source_type) =
            (envelope(&members), string(&members, "_metadata_source_type"));
        let engine = match source_type.as_deref().map(str::to_ascii_lowercase).as_deref() {
            Some("tidb") => Engine::TiDb,
            source_type => {
                envelope.engine(source_type.unwrap_or(envelope.text(Slot::ReadMethod)))?
            }
        };
        let (columns, row) = values(&members, exact.as_ref().map_or(&Json::Null, |e| &e.kinds))?;
        distinct(&columns)?;
        let primary_key = members.get("_metadata_primary_keys");
        let shard = string(&members, "_metadata_shard_id");
        let is_true = |value: &RawValue| matches!(value.get(), "true" | "\"true\"");
        let mut shape = Shape {
            engine,
            schema: envelope.schema().into(),
            table: envelope.table()?.into(),
            columns,
            primary_key: primary_key
                .and_then(|names| serde_json::from_str(names.get()).ok())
                .unwrap_or_default(),
            stream: string(&members, "_metadata_stream").unwrap_or_default().into(),
            read_method: envelope.text(Slot::ReadMethod).into(),
            shard: shard.filter(|id| !id.is_empty()).map(Into::into),
            mapped: members.get("_metadata_spanner_mutation").is_some_and(is_true),
            ..Shape::default()
        };
        let change = match exact {
            Some(exact) => {
                let mut change = Change::new(envelope.op()?, exact.version, row, exact.record);
                if let Some(before) = exact.before {
                    let (names, before) = values(&before.values, &before.kinds)?;
                    // A person may have added, dropped or reordered columns.
                    let position = |column| names.iter().position(|name| name == column);
                    let at = shape.columns.iter().map(|name| position(name).unwrap_or(names.len()));
                    change.before = Some(match names == shape.columns {
                        true => before,
                        false => before.view().pick(&at.collect::<Vec<_>>()),
                    });
                }
                if let Some(details) = exact.details {
                    (shape.details, change.details) = values(&details.values, &details.kinds)?;
                }
                (shape.feed, shape.unique_keys) = (exact.feed, exact.unique_keys);
                if exact.types.len() == shape.columns.len() {
                    shape.types = exact.types;
                }
                change
            }
            None => {
                let seconds = seconds(&members, "_metadata_timestamp")
                    .ok_or_else(|| "`_metadata_timestamp` is missing or no number".to_owned())?;
                let version = envelope.version(engine, seconds, envelope.log_numbers(engine)?);
                let (mut change, mut details) =
                    (Change::new(envelope.op()?, version, row, 1), RowBuilder::default());
                envelope.push_details(engine, text.as_bytes(), &mut details);
                (shape.details, change.details) =
                    (Envelope::detail_names(engine), details.finish());
                change
            }
        };
        Ok((self.share(shape), Change { moves_key: envelope.moves_key(), ..change }))
    }

    fn share(&mut self, shape: Shape) -> Arc<Shape> {
        if let Some(known) = self.shapes.get(&shape) {
            return Arc::clone(known);
        }
        if self.shapes.len() == MOST_SHAPES {
            self.shapes.clear();
        }
        let shape = Arc::new(shape);
        self.shapes.insert(Arc::clone(&shape));
        shape
    }
}

fn exact(value: &RawValue) -> Result<Exact<'_>, FlatError> {
    #[derive(Deserialize)]
    struct Format {
        format: u64,
    }
    let invalid = |error| format!("`_metadata_spanferry`: {}", json::describe(&error));
    match serde_json::from_str(value.get()).map_err(invalid)? {
        Format { format } if format > FORMAT.into() => Err(FlatError::Newer(format)),
        _ => Ok(serde_json::from_str(value.get()).map_err(invalid)?),
    }
}

fn string<'a>(members: &Members<'a>, name: &str) -> Option<Cow<'a, str>> {
    members.get(name).and_then(json::string)
}

fn seconds(members: &Members<'_>, name: &str) -> Option<i64> {
    let time: i64 = members.get(name)?.get().trim_matches('"').parse().ok()?;
    Some(if time > LARGEST_SECONDS { time / 1_000_000 } else { time })
}

fn envelope<'a>(members: &Members<'a>) -> Envelope<'a> {
    let mut envelope = Envelope::default();
    for (name, value) in &members.0 {
        if let Some(slot) = name.strip_prefix("_metadata_").and_then(Slot::named) {
            envelope.set(slot, Scalar::from_json(value.get()));
        }
    }
    let read_seconds = seconds(members, "_metadata_read_timestamp");
    let read_millis = read_seconds.map(|seconds| Scalar::Int(seconds.saturating_mul(1_000)));
    envelope.set(Slot::ReadTimestamp, read_millis.unwrap_or_default());
    envelope
}

fn values(members: &Members<'_>, kinds: &Json) -> Result<(Vec<String>, Row), String> {
    let (mut names, mut row) = (Vec::new(), RowBuilder::default());
    for (name, value) in &members.0 {
        let name = match name.strip_prefix(ESCAPED_COLUMN) {
            Some(column) if column.starts_with(METADATA) => column,
            _ if name.starts_with(METADATA) => continue,
            _ => name,
        };
        cell::read(value, &kinds[name], &mut row)
            .map_err(|cause| format!("column `{name}`: {cause}"))?;
        names.push(name.to_owned());
    }
    Ok((names, row.finish()))
}
