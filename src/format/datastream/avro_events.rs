//! Events as Avro records, read by a plan that is compiled once for each schema.

use std::{
    sync::Arc,
    sync::atomic::{AtomicU64, Ordering},
};

use foldhash::HashMap;

use super::Collector;
use super::assembler::{Assembler, Lists};
use super::blocks::corrupt;
use super::envelope::{Envelope, Role, Scalar};
use crate::format::Block;
use crate::format::avro::{AvroError, Field, Integer, Node, NodeId, Reader, Schema, Shortcut};
use crate::model::{RowBuilder, Value};

const MOST_PLANS: usize = 1_024;

/// The plans of the schemas met so far.
#[derive(Clone, Default)]
pub struct Plans(HashMap<Arc<str>, Arc<Plan>>);

impl Plans {
    /// The error is the cause, for a letter.
    pub(super) fn get(&mut self, schema: &str) -> Result<Arc<Plan>, String> {
        if let Some(plan) = self.0.get(schema) {
            return Ok(Arc::clone(plan));
        }
        let plan = Arc::new(Plan::compile(schema)?);
        if self.0.len() == MOST_PLANS {
            self.0.clear();
        }
        self.0.insert(Arc::clone(&plan.text), Arc::clone(&plan));
        Ok(plan)
    }
}

pub(super) struct Plan {
    pub text: Arc<str>,
    pub columns: Vec<String>,
    schema: Schema,
    steps: Vec<(NodeId, Step)>,
    /// One for each column.
    shortcuts: Vec<Shortcut>,
    /// Tells this plan's shapes from all others.
    id: u64,
}

/// What to do with the next value.
#[derive(Clone, Copy)]
enum Step {
    Field(Role),
    /// `source_metadata` starts. A step for each of its fields follows.
    Enter,
    /// The whole `payload`, whose first column has this index.
    Payload(usize),
}

/// What the last record said. Most of an envelope repeats, and equal bytes are not read again.
struct Recent<'a> {
    envelope: Envelope<'a>,
    lists: EncodedLists<'a>,
    /// Its bytes, unless it was invalid.
    record: Option<&'a [u8]>,
    /// Where in them each step ended.
    ends: Vec<usize>,
}

struct EncodedLists<'a> {
    plan: &'a Plan,
    primary_keys: Option<(NodeId, &'a [u8])>,
    sort_keys: Option<(NodeId, &'a [u8])>,
}

impl Plan {
    fn compile(text: &str) -> Result<Self, String> {
        static PLANS: AtomicU64 = AtomicU64::new(0);
        let schema =
            Schema::parse(text).map_err(|cause| format!("the Avro schema is invalid: {cause}"))?;
        let foreign = |name| format!("the Avro schema is not Datastream's: it has no `{name}`");
        let envelope_step = |field: &Field| (field.node, Step::Field(Role::named(&field.name)));
        let (mut steps, mut columns, mut shortcuts) = (Vec::new(), Vec::new(), Vec::new());
        let Node::Record(fields, _) = &schema.nodes[schema.root] else {
            return Err(foreign("payload"));
        };
        for field in fields {
            match (&*field.name, schema.fields(field.node)) {
                ("source_metadata", Some(inner)) => {
                    steps.push((field.node, Step::Enter));
                    steps.extend(inner.iter().map(envelope_step));
                }
                ("payload", Some(inner)) => {
                    steps.push((field.node, Step::Payload(columns.len())));
                    columns.extend(inner.iter().map(|column| column.name.clone()));
                    shortcuts
                        .extend(inner.iter().map(|column| Shortcut::new(&schema, column.node)));
                }
                _ => steps.push(envelope_step(field)),
            }
        }
        if !steps.iter().any(|(_, step)| matches!(step, Step::Payload(_))) {
            return Err(foreign("payload"));
        }
        if !steps.iter().any(|(_, step)| matches!(step, Step::Enter)) {
            return Err(foreign("source_metadata"));
        }
        Role::skip_overruled(steps.iter_mut().filter_map(|(_, step)| match step {
            Step::Field(role) => Some(role),
            _ => None,
        }));
        let id = PLANS.fetch_add(1, Ordering::Relaxed);
        Ok(Self { text: text.into(), columns, schema, steps, shortcuts, id })
    }

    /// Splits a block between its records, into parts of about `size` bytes.
    pub fn split(&self, block: &Block, size: usize) -> Result<Vec<Block>, AvroError> {
        let mut reader = Reader::new(&self.schema, &block.bytes);
        let (mut parts, mut start, mut records) = (Vec::new(), reader.input, 0);
        for number in 1..=block.records {
            reader.skip(self.schema.root)?;
            records += 1;
            let part = reader.input.since(start);
            if part.len() >= size || number == block.records {
                let bytes = block.bytes.slice_ref(part);
                parts.push(Block { records, offset: block.offset, bytes });
                (start, records) = (reader.input, 0);
            }
        }
        reader.finish().map(|()| parts)
    }

    pub fn decode(&self, blocks: &[Block], assembler: &mut Assembler, out: &mut Collector<'_>) {
        let mut first = out.chunk.first_record;
        let mut recent = Recent {
            envelope: Envelope::default(),
            lists: EncodedLists { plan: self, primary_keys: None, sort_keys: None },
            record: None,
            ends: vec![0; self.steps.len()],
        };
        for block in blocks {
            // Most blocks have no checksum, so after a flaw the block's earlier records cannot be
            // trusted either.
            if let Err(cause) = self.decode_block(block, first, &mut recent, assembler, out) {
                out.forget_from(first);
                out.refuse(first, corrupt(block.records, block.offset, cause), &block.bytes);
            }
            first += block.records;
        }
    }

    fn decode_block<'a>(
        &'a self,
        block: &'a Block,
        first: u64,
        recent: &mut Recent<'a>,
        assembler: &mut Assembler,
        out: &mut Collector<'_>,
    ) -> Result<(), AvroError> {
        let mut reader = Reader::new(&self.schema, &block.bytes);
        for record in first..first + block.records {
            let start = reader.input;
            assembler.row.clear();
            let decoded =
                self.read_record(&mut reader, recent, &mut assembler.row).and_then(|event| {
                    assembler.finish(&mut recent.envelope, &recent.lists, (event, record), out)
                });
            if let Err(message) = decoded {
                reader.input = start;
                reader.skip(self.schema.root)?;
                out.refuse(record, message, reader.input.since(start));
            }
        }
        reader.finish()
    }

    /// Gives the record's bytes.
    #[inline(always)]
    fn read_record<'a>(
        &'a self,
        reader: &mut Reader<'a>,
        recent: &mut Recent<'a>,
        row: &mut RowBuilder,
    ) -> Result<&'a [u8], String> {
        let (start, last) = (reader.input, recent.record.take());
        // The steps that ended before `alike` in the last record have the same bytes in this one,
        // where they stand `shift` bytes later.
        let alike_from = |here: &[u8], there: usize| {
            last.map_or(0, |last| there + common_prefix(here, &last[there..]) + 1)
        };
        let (mut alike, mut shift, mut at) = (alike_from(start.0, 0), 0_usize, 0);
        for (&(id, step), end) in self.steps.iter().zip(&mut recent.ends) {
            let last_end = *end;
            if last_end < alike && !matches!(step, Step::Payload(_)) {
                at = last_end.wrapping_add(shift);
            } else {
                reader.input.0 = &start.0[at..];
                match step {
                    Step::Field(role) => {
                        read_field(reader, id, role, &mut recent.envelope, &mut recent.lists)
                            .map_err(|cause| format!("the event's envelope is invalid: {cause}"))?
                    }
                    Step::Enter => _ = self.enter(reader, id, "source_metadata")?,
                    Step::Payload(first) => {
                        let count = self.enter(reader, id, "payload")?.len();
                        let pushed = reader.push_all(&self.shortcuts[first..first + count], row);
                        pushed.map_err(|(index, cause)| {
                            format!("column `{}`: {cause}", self.columns[first + index])
                        })?;
                    }
                }
                at = start.0.len() - reader.input.0.len();
                (alike, shift) = (alike_from(reader.input.0, last_end), at.wrapping_sub(last_end));
            }
            *end = at;
        }
        let record;
        (record, reader.input.0) = start.0.split_at(at);
        Ok(recent.record.insert(record))
    }

    /// The fields of a record that must not be null.
    #[inline(always)]
    fn enter<'a>(
        &self,
        reader: &mut Reader<'a>,
        id: NodeId,
        name: &str,
    ) -> Result<&'a [Field], String> {
        match (reader.resolve(id), self.schema.fields(id)) {
            (Ok(Node::Record(found, _)), Some(fields)) if std::ptr::eq(&**found, fields) => {
                Ok(found)
            }
            _ => Err(format!("the event has no `{name}`")),
        }
    }
}

#[inline(always)]
fn read_field<'a>(
    reader: &mut Reader<'a>,
    id: NodeId,
    role: Role,
    envelope: &mut Envelope<'a>,
    lists: &mut EncodedLists<'a>,
) -> Result<(), AvroError> {
    if let Role::Keep(slot) = role {
        envelope.set(slot, scalar(reader, id)?);
        return Ok(());
    }
    let start = reader.input;
    reader.skip(id)?;
    let list = Some((id, reader.input.since(start)));
    match role {
        Role::PrimaryKeys => (lists.primary_keys, envelope.has_last_shape) = (list, false),
        Role::SortKeys => lists.sort_keys = list,
        Role::Skip | Role::Keep(_) => {}
    }
    Ok(())
}

/// How many bytes both start with.
#[inline(always)]
fn common_prefix(one: &[u8], other: &[u8]) -> usize {
    let mut size = 0;
    for (one, other) in one.as_chunks().0.iter().zip(other.as_chunks().0) {
        match u128::from_le_bytes(*one) ^ u128::from_le_bytes(*other) {
            0 => size += 16,
            difference => return size + difference.trailing_zeros() as usize / 8,
        }
    }
    size + one[size..].iter().zip(&other[size..]).take_while(|(one, other)| one == other).count()
}

impl EncodedLists<'_> {
    fn list<T>(&self, at: Option<(NodeId, &[u8])>, convert: impl Fn(Value<'_>) -> T) -> Vec<T> {
        let mut list = RowBuilder::default();
        let read = at.map(|(id, bytes)| Reader::new(&self.plan.schema, bytes).push(id, &mut list));
        match (read, list.view().get(0)) {
            (Some(Ok(())), Value::Array(elements)) => elements.iter().map(convert).collect(),
            _ => Vec::new(),
        }
    }
}

impl Lists for EncodedLists<'_> {
    fn identify(&self, key: &mut Vec<u8>) {
        // Those of a JSON event never start with this byte.
        key.push(0xFE);
        key.extend_from_slice(&self.plan.id.to_le_bytes());
        key.extend_from_slice(self.primary_keys.unwrap_or_default().1);
    }

    fn names(&self) -> Result<(Vec<String>, Vec<String>), String> {
        let primary_key = self.list(self.primary_keys, |key| match key {
            Value::Text(name) => name.to_owned(),
            other => other.to_string(),
        });
        Ok((self.plan.columns.clone(), primary_key))
    }

    fn sort_keys(&self) -> Vec<Scalar<'_>> {
        self.list(self.sort_keys, |key| match key {
            Value::Int(number) => Scalar::Int(number),
            Value::Text(text) => Scalar::Text(text.to_owned().into()),
            _ => Scalar::Absent,
        })
    }
}

/// The early envelope has its times as plain integers, in milliseconds too.
#[inline(always)]
fn scalar<'a>(reader: &mut Reader<'a>, id: NodeId) -> Result<Scalar<'a>, AvroError> {
    let node = reader.resolve(id)?;
    Ok(match node {
        Node::Null => Scalar::Absent,
        Node::String(_) => Scalar::Text(reader.input.string()?.into()),
        Node::Integer(Integer::Plain | Integer::TimestampMillis) => {
            Scalar::Int(reader.input.long()?)
        }
        _ => {
            let mut row = RowBuilder::default();
            reader.push_resolved(node, &mut row)?;
            Scalar::Text(match row.view().get(0) {
                Value::Text(text) => text.to_owned().into(),
                other => other.to_string().into(),
            })
        }
    })
}
