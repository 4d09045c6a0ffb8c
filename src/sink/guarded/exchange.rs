//! Sends each write to the worker that owns the key of its interleave root, so that a parent and
//! its children meet.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::bulk::{self, Span};
use super::collapse::{List, Sortable};
use super::entry::Entry;
use crate::beam::{
    BoxError, DoFn, Exchange, Output, PCollection, PTransform, ParDo, WorkerContext,
};
use crate::model::{Part, RowView, Write, Writes};
use crate::schema::cache::SchemaCache;
use crate::schema::relations::Relations;

/// Ids of one worker differ from all others' in their high bits.
pub const IDS_A_WORKER: u64 = 1 << 44;

/// The writes of one batch that are for one worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "Parcel", from = "Parcel")]
pub struct Share {
    worker: u64,
    writes: Arc<Writes>,
    pub list: List,
}

/// A share on its way to another process, without the rest of its batch.
#[derive(Serialize, Deserialize)]
struct Parcel {
    worker: u64,
    writes: Arc<Writes>,
    /// `None` for a [`List::Plain`].
    ids: Option<Vec<Option<u64>>>,
}

impl From<Share> for Parcel {
    fn from(Share { worker, writes, list }: Share) -> Self {
        let (picked, ids) = match list {
            List::Plain(spans) => {
                (writes.pick(spans.iter().flat_map(|span| span.range.clone())), None)
            }
            List::Any(entries) => {
                let entries = entries.iter().map(|sortable| &sortable.entry);
                let ids = entries.clone().map(Entry::id).collect();
                (writes.pick(entries.map(Entry::index)), Some(ids))
            }
        };
        Self { worker, writes: Arc::new(picked), ids }
    }
}

impl From<Parcel> for Share {
    fn from(Parcel { worker, writes, ids }: Parcel) -> Self {
        let entry = |(index, id)| Entry::new(writes.clone(), index, id).into();
        let list = match ids {
            None => List::Plain(vec![Span { writes: writes.clone(), range: 0..writes.len() }]),
            Some(ids) => List::Any(ids.into_iter().enumerate().map(entry).collect()),
        };
        Self { worker, writes, list }
    }
}

pub struct ExchangeByKey(pub Arc<SchemaCache>);

impl PTransform<PCollection<Writes>> for ExchangeByKey {
    type Output = PCollection<Share>;

    fn expand(self, writes: PCollection<Writes>) -> PCollection<Share> {
        let split = Split { schemas: self.0, worker: 0, workers: 1, id: 0 };
        writes
            .apply("split", ParDo::new(split))
            .apply("send", Exchange::by(|share: &Share| share.worker))
    }
}

/// A hash that rows share if they go to one worker. `name` is the hash of the table's name.
///
/// Outside an interleave the key's last byte does not count, so integers go in runs of 256. Rows
/// that were decoded together then stay together in memory, which nearly halves their cost. An
/// interleave's root may have few rows with many children each, so all of its key counts.
fn partition(key: RowView<'_>, name: u64, relations: Option<&Relations>) -> u64 {
    match relations.filter(|table| table.is_interleaved) {
        Some(table) => xxh3_64(key.split_at(table.root_key_columns).0.packed()),
        None => xxh3_64_with_seed(key.packed().split_last().map_or(&[], |(_, run)| run), name),
    }
}

#[derive(Clone)]
struct Split {
    schemas: Arc<SchemaCache>,
    worker: u64,
    workers: u64,
    id: u64,
}

impl DoFn for Split {
    type Input = Writes;
    type Outputs = Output<Share>;

    fn setup(&mut self, worker: &WorkerContext) -> Result<(), BoxError> {
        (self.worker, self.workers) = (worker.index() as u64, worker.peers() as u64);
        self.id = (self.worker + 1) * IDS_A_WORKER;
        Ok(())
    }

    fn process(&mut self, writes: Writes, out: &mut Output<Share>) -> Result<(), BoxError> {
        let writes = Arc::new(writes);
        let (tables, header) = (self.schemas.current(), &writes.header);
        let relations =
            tables.schema.position(&header.layout.table).map(|table| &tables.relations[table]);
        let name = xxh3_64(header.layout.table.as_bytes());
        let workers = self.workers;
        let owner = |at: usize| (partition(writes.key(at), name, relations) % workers) as usize;
        let lists = match bulk::is_plain(&writes) {
            true => self.spans(&writes, owner),
            false => self.entries(&writes, owner),
        };
        let shares = lists.into_iter().zip(0..).filter(|(list, _)| list.table().is_some());
        out.extend(shares.map(|(list, worker)| Share { worker, writes: writes.clone(), list }));
        Ok(())
    }
}

/// Each gives a list for every worker. A copied page stays where it is, so that its commits each hold
/// one range of keys. `owner` places the other writes, by their index.
impl Split {
    fn spans(&self, writes: &Arc<Writes>, owner: impl Fn(usize) -> usize) -> Vec<List> {
        let mut shares = vec![Vec::<Span>::new(); self.workers as usize];
        let span = |range| Span { writes: writes.clone(), range };
        if writes.version(0).is_copy() {
            shares[self.worker as usize].push(span(0..writes.len()));
        } else {
            for index in 0..writes.len() {
                let spans = &mut shares[owner(index)];
                match spans.last_mut() {
                    Some(last) if last.range.end == index => last.range.end += 1,
                    _ => spans.push(span(index..index + 1)),
                }
            }
        }
        shares.into_iter().map(List::Plain).collect()
    }

    fn entries(&mut self, writes: &Arc<Writes>, owner: impl Fn(usize) -> usize) -> Vec<List> {
        let is_page = writes.changes().first().is_some_and(|change| change.version.is_copy());
        let room = |worker| match is_page {
            true if worker == self.worker => writes.len(),
            true => 0,
            false => writes.len() / self.workers as usize * 5 / 4,
        };
        let mut shares: Vec<Vec<Sortable>> =
            (0..self.workers).map(room).map(Vec::with_capacity).collect();
        for (index, Write { part, change, .. }) in writes.iter().enumerate() {
            self.id += u64::from(part == Part::OldKey);
            let id = (part != Part::Whole).then_some(self.id);
            let to = if change.version.is_copy() { self.worker as usize } else { owner(index) };
            shares[to].push(Entry::new(writes.clone(), index, id).into());
        }
        shares.into_iter().map(List::Any).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Row, Value};

    #[test]
    fn near_keys_of_one_table_meet_and_so_do_a_root_and_its_children() {
        let of = |name: u64, is_interleaved: bool, key: &[i64]| {
            let table = Relations { is_interleaved, root_key_columns: 1, ..Relations::default() };
            let key = Row::of(key.iter().copied().map(Value::Int));
            partition(key.view(), name, Some(&table))
        };
        assert_eq!(of(0, false, &[256]), of(0, false, &[511]));
        assert_ne!(of(0, false, &[511]), of(0, false, &[512]));
        assert_ne!(of(0, false, &[1]), of(1, false, &[1]));
        assert_eq!(of(0, true, &[1]), of(1, true, &[1, 999]));
        assert_ne!(of(0, true, &[1]), of(0, true, &[2]));
    }
}
