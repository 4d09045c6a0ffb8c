//! Makes changes of decoded events, and gives events that are alike the same shape.

use std::sync::Arc;

use foldhash::HashMap;

use super::Collector;
use super::envelope::{Envelope, Scalar, Slot, distinct};
use crate::model::{Change, Engine, Feed, Op, RowBuilder, Shape};

/// Input with ever new shapes must not fill memory.
const MOST_SHAPES: usize = 4_096;

/// The parts of an event that stay encoded, since they are seldom needed.
pub trait Lists {
    /// Appends bytes that differ whenever [`Lists::names`] do.
    fn identify(&self, key: &mut Vec<u8>);

    /// The names of its columns and of its primary key.
    fn names(&self) -> Result<(Vec<String>, Vec<String>), String>;

    fn sort_keys(&self) -> Vec<Scalar<'_>>;
}

#[derive(Clone, Default)]
pub struct Assembler {
    /// The decoder puts the event's values here.
    pub row: RowBuilder,
    key: Vec<u8>,
    last_shape: Arc<Shape>,
    shapes: HashMap<Vec<u8>, Arc<Shape>>,
}

/// No part of a key holds the byte that ends one, as it is UTF-8.
pub fn add_to_key(part: &str, key: &mut Vec<u8>) {
    key.extend_from_slice(part.as_bytes());
    key.push(0xFF);
}

impl Assembler {
    /// Gives `out` the change of the event whose bytes and number these are.
    #[inline(always)]
    pub(super) fn finish(
        &mut self,
        envelope: &mut Envelope<'_>,
        lists: &impl Lists,
        (event, record): (&[u8], u64),
        out: &mut Collector<'_>,
    ) -> Result<(), String> {
        let engine = envelope.engine(envelope.text(Slot::ReadMethod))?;
        envelope.table()?;
        let Some(time) = envelope.instant(Slot::SourceTimestamp) else {
            return Err(envelope.wrong(Slot::SourceTimestamp, "a time"));
        };
        let op = envelope.op()?;
        let completed = envelope.lacks_sort_keys().then(|| with_sort_keys(envelope, lists));
        let whole = completed.as_deref().unwrap_or(envelope);
        let numbers = whole.log_numbers(engine)?;
        if !whole.has_last_shape || self.last_shape.engine != engine {
            self.last_shape = self.shape(whole, lists, engine, out.chunk.stream.as_deref())?;
        }
        let row = out.rows.keep(self.row.view());
        self.row.clear();
        whole.push_details(engine, event, &mut self.row);
        let details = out.rows.keep(self.row.view());
        let moves_key = op == Op::Delete && whole.moves_key();
        let changes = out.changes(&self.last_shape);
        let version = whole.version(engine, time.seconds(), numbers);
        changes.push(Change { details, moves_key, ..Change::new(op, version, row, record) });
        drop(completed);
        envelope.has_last_shape = true;
        Ok(())
    }

    #[inline(never)]
    fn shape(
        &mut self,
        envelope: &Envelope<'_>,
        lists: &dyn Lists,
        engine: Engine,
        stream: Option<&str>,
    ) -> Result<Arc<Shape>, String> {
        let (schema, table) = (envelope.schema(), envelope.table()?);
        let stream = stream.unwrap_or(envelope.text(Slot::Stream));
        let read_method = envelope.text(Slot::ReadMethod);
        self.key.clear();
        self.key.push(engine as u8);
        for part in [schema, table, stream, read_method] {
            add_to_key(part, &mut self.key);
        }
        lists.identify(&mut self.key);
        if let Some(shape) = self.shapes.get(&self.key) {
            return Ok(Arc::clone(shape));
        }
        let (columns, primary_key) = lists.names()?;
        distinct(&columns)?;
        let shape = Arc::new(Shape {
            engine,
            feed: Feed::Datastream,
            schema: schema.into(),
            table: table.into(),
            columns,
            primary_key,
            details: Envelope::detail_names(engine),
            stream: stream.into(),
            read_method: read_method.into(),
            ..Shape::default()
        });
        if self.shapes.len() == MOST_SHAPES {
            self.shapes.clear();
        }
        self.shapes.insert(self.key.clone(), Arc::clone(&shape));
        Ok(shape)
    }
}

#[cold]
fn with_sort_keys<'a>(envelope: &Envelope<'a>, lists: &'a dyn Lists) -> Box<Envelope<'a>> {
    let mut completed = Box::new(envelope.clone());
    completed.take_sort_keys(lists.sort_keys());
    completed
}
