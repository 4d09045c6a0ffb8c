//! A target table, and the source tables that the mapping sends to it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::compare::Candidate;
use super::report::shown;
use crate::db::driver::{self, Driver, Kind};
use crate::db::target::{Scan, Target};
use crate::mapping::canonical::digest;
use crate::mapping::convert::{Converter, Plan};
use crate::mapping::{ColumnSource, Mapping, Rule};
use crate::model::{
    self, Batch, Change, Fault, Op, Reason, Row, RowBuilder, RowView, Schema, Shape, Tag, Type,
    Value, Version,
};
use crate::retry::patiently;
use crate::run::Ledger;
use crate::sink::guarded::compare;
use crate::sink::guarded::view::source_value;
use crate::source::live;

const LOSSY: [Rule; 8] = [
    Rule::Truncate,
    Rule::Round,
    Rule::CutFraction,
    Rule::DropTime,
    Rule::ClampDates,
    Rule::ZeroDatesToNull,
    Rule::NonzeroIsTrue,
    Rule::InvalidToNull,
];

/// Several texts spell the same bytes under these.
const DECODING: [Rule; 3] = [Rule::Hex, Rule::Base64, Rule::ElseUtf8];

pub struct Pair {
    pub target: Arc<dyn Target>,
    pub schema: Arc<Schema>,
    pub mapping: Arc<Mapping>,
    pub table: model::Table,
    pub shadow: Option<model::Table>,
    /// One for each source table in each shard. They write the same columns.
    pub members: Vec<Member>,
    /// The columns that their plans are without, since they do not come back.
    pub omitted: BTreeSet<String>,
    /// Another job writes the table too, so rows of other shards are not this one's to compare.
    pub is_shared: bool,
    /// What [`Pair::dropped_in`] gave when the command began.
    pub dropped: u64,
    /// The target's keys have proved not to lead to the source's rows, or pages to leave rows out.
    pub needs_scans: AtomicBool,
    /// Why nothing that was found of the table counts.
    pub failure: OnceLock<String>,
}

pub struct Member {
    pub driver: Arc<dyn Driver>,
    pub table: Arc<driver::Table>,
    pub plan: Plan,
}

/// A row of the source, by its member and its key there.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Origin {
    pub member: usize,
    pub key: Row,
}

/// What the target should hold for a row of the source.
pub struct Expected {
    pub origin: Origin,
    /// The target's key, unless that cannot be converted.
    pub key: Option<Row>,
    /// In the canonical form, or why it cannot be converted.
    pub row: Result<Row, String>,
}

impl Expected {
    pub fn candidate(&self) -> Candidate {
        Candidate { key: self.key.clone(), origin: Some(self.origin.clone()) }
    }

    pub fn digest(&self) -> u128 {
        self.row.as_ref().map_or_else(|cause| xxh3_128(cause.as_bytes()), |row| digest(row.view()))
    }
}

impl Member {
    pub fn shape(&self) -> &Arc<Shape> {
        &self.plan.projection.shape
    }

    /// The source's column that goes to this place in the layout.
    pub fn source_column(&self, at: usize) -> Option<&driver::Column> {
        self.table.columns.get(self.plan.columns[at].projected.source.position()?)
    }

    /// Whether a row may move to another key of the target, and leave the old one there unnoticed.
    pub fn may_strand_rows(&self) -> bool {
        !self.is_placed_by_key() && self.driver.to_log_old_rows(&self.table).is_some()
    }

    /// Whether the key of this row of the target names no other shard.
    fn has_shard_of(&self, row: &Row) -> bool {
        !self.plan.key().iter().zip(row.iter()).any(|(column, value)| {
            matches!((&column.projected.source, value), (ColumnSource::Shard(id), Value::Text(held)) if id != held)
        })
    }

    /// Where each column of the source's key stands in a row of the target.
    fn key_in_target(&self) -> Option<Vec<usize>> {
        let from = |column| {
            let mut planned = self.plan.columns.iter();
            planned.position(|it| it.projected.source.position() == Some(column))
        };
        self.table.key_columns().into_iter().map(from).collect()
    }

    /// Whether its key alone decides which row of the target a row becomes.
    pub fn is_placed_by_key(&self) -> bool {
        let key = self.table.key_columns();
        self.plan.key().iter().all(|it| it.projected.source.reads_only(&key))
    }
}

impl Pair {
    pub fn plan(&self) -> &Plan {
        &self.members[0].plan
    }

    /// Whether a row of either side says where to find its counterpart.
    pub fn is_keyed(&self) -> bool {
        let is_traceable = |member: &Member| {
            member
                .key_in_target()
                .is_some_and(|key| key.iter().all(|&at| self.is_exact(member, at)))
        };
        !self.is_numbered()
            && !self.needs_scans.load(Ordering::Relaxed)
            && self.members.iter().all(is_traceable)
    }

    pub fn require_scans(&self) {
        self.needs_scans.store(true, Ordering::Relaxed);
    }

    /// Whether results that were found by look-ups are void, as the keys have since proved unfit.
    pub fn has_lost_keys(&self, was_keyed: bool) -> bool {
        self.failure.get().is_some() || was_keyed != self.is_keyed()
    }

    /// Whether the target's key alone says where its row comes from, so that no other can claim it.
    pub fn is_traced_by_key(&self) -> bool {
        self.is_keyed() && self.identifying_columns() == self.plan().key_len
    }

    /// Whether only one value of the source becomes each value of this column. Were `'01'` to become
    /// 1, its row would look like one that the source does not have, and a repair would delete it.
    fn is_exact(&self, member: &Member, at: usize) -> bool {
        let planned = &member.plan.columns[at];
        let rules = if at < member.plan.key_len {
            planned.projected.key_rules
        } else {
            planned.projected.rules
        };
        let is_parsed = member.source_column(at).is_some_and(|source| {
            let is_text = match self.table.columns[planned.position].kind {
                Type::String(_) => true,
                Type::Bytes(_) => DECODING.iter().all(|&rule| !rules.has(rule)),
                _ => false,
            };
            matches!(source.kind, Kind::Text { .. }) && source.declared != "uuid" && !is_text
        });
        let is_traceable = match planned.projected.spelling {
            Some(_) => planned.cast.can_unspell(),
            None => !is_parsed,
        };
        is_traceable && LOSSY.iter().all(|&rule| !rules.has(rule))
    }

    /// Whether the target's key is made up, so that rows are known only by their contents.
    pub fn is_numbered(&self) -> bool {
        let is_synthetic = |source: &ColumnSource| matches!(source, ColumnSource::Synthetic(_));
        self.members.iter().any(|member| member.table.key.is_empty())
            || self.plan().columns.iter().any(|it| is_synthetic(&it.projected.source))
    }

    /// The columns that hold the source's data, by their place in the layout.
    pub fn data_columns(&self) -> Vec<usize> {
        let is_data = |&at: &usize| match self.plan().columns[at].projected.source {
            ColumnSource::Column(column) => column < self.members[0].table.columns.len(),
            ColumnSource::Synthetic(_) => false,
            _ => true,
        };
        (0..self.plan().columns.len()).filter(is_data).collect()
    }

    /// Whether the log has its changes. If not, the job copies it again some time after each.
    pub fn is_logged(&self) -> bool {
        self.members.iter().all(|member| member.driver.logs(&member.table))
    }

    /// Whether a table of the source, by its name, goes here.
    pub fn is_fed_by(&self, table: &str) -> bool {
        self.members.iter().any(|member| member.table.name == table)
    }

    /// How many of its changes were skipped, other than by a filter. They leave no shadow row.
    pub fn dropped_in(&self, ledger: &Ledger) -> u64 {
        let letters = ledger.letters.iter().filter(|it| self.is_fed_by(&it.table));
        let dropped = letters.filter(|it| it.tag == Tag::Skipped && it.reason != Reason::Filtered);
        dropped.map(|it| it.count).sum()
    }

    /// Differs once the tables or the mapping do, or a change is dropped, so that an earlier result
    /// no longer holds.
    pub fn fingerprint(&self) -> String {
        let shapes: Vec<_> = self.members.iter().map(Member::shape).collect();
        let (mapping, layout) = (self.mapping.fingerprint(), &self.plan().layout);
        let text = serde_json::json!([mapping, shapes, layout, self.dropped]);
        format!("{:016x}", xxh3_64(text.to_string().as_bytes()))
    }

    /// The layout's columns, by their place in the target's table.
    pub fn columns(&self) -> Vec<usize> {
        self.plan().columns.iter().map(|column| column.position).collect()
    }

    /// How many of the layout's first columns say which row of the source a row came from.
    pub fn identifying_columns(&self) -> usize {
        let places = self.members.iter().filter_map(Member::key_in_target).flatten();
        places.map(|at| at + 1).fold(self.plan().key_len, usize::max)
    }

    pub fn key_of<'a>(&self, row: &'a Row) -> RowView<'a> {
        row.view().split_at(self.plan().key_len).0
    }

    pub fn origin_of(&self, member: usize, row: &Row) -> Origin {
        Origin { member, key: row.view().pick(&self.members[member].table.key_columns()) }
    }

    /// The rows of the source that a row of the target may have come from.
    pub fn origins_of<'a>(&'a self, row: &'a Row) -> impl Iterator<Item = Origin> {
        self.members.iter().enumerate().filter_map(move |(index, member)| {
            let places = member.key_in_target().filter(|_| member.has_shard_of(row))?;
            let mut key = RowBuilder::default();
            for at in places {
                let value =
                    source_value(member.shape(), &member.plan.columns[at], row.view().get(at))?;
                key.extend(value.view());
            }
            Some(Origin { member: index, key: key.finish() })
        })
    }

    /// Sends rows through the job's own mapping and conversion. Those that it filters out are gone.
    pub fn expect(&self, index: usize, rows: Vec<Row>) -> Vec<Expected> {
        let (mut expected, refused) = self.convert(index, Op::Insert, rows);
        let (rows, causes): (Vec<_>, Vec<_>) = refused.into_iter().unzip();
        let origins: Vec<_> = rows.iter().map(|row| self.origin_of(index, row)).collect();
        // A delete needs only the key.
        let keys = self.convert(index, Op::Delete, rows).0;
        let keys: HashMap<_, _> = keys.into_iter().map(|it| (it.origin, it.key)).collect();
        expected.extend(origins.into_iter().zip(causes).map(|(origin, cause)| Expected {
            key: keys.get(&origin).cloned().flatten(),
            origin,
            row: Err(cause),
        }));
        expected
    }

    /// What these rows of the source are now, for those that exist.
    pub async fn read_source(&self, origins: &[Origin]) -> Result<Vec<Expected>, Fault> {
        let mut expected = Vec::new();
        for (index, member) in self.members.iter().enumerate() {
            let (columns, keys) = (member.table.key_columns(), keys_in(origins, index));
            if !keys.is_empty() {
                let rows = patiently(|| member.driver.read_where(&member.table, &columns, &keys));
                expected.extend(self.expect(index, rows.await?));
            }
        }
        Ok(expected)
    }

    /// Those of these rows that a look-up finds in the source.
    pub async fn existing(&self, origins: &[Origin]) -> Result<HashSet<Origin>, Fault> {
        let mut found = HashSet::new();
        for (index, member) in self.members.iter().enumerate() {
            let keys = keys_in(origins, index);
            if !keys.is_empty() {
                let narrow = live::narrowed(&member.table, &member.table.key_columns());
                let columns = narrow.key_columns();
                let keys = patiently(|| member.driver.read_where(&narrow, &columns, &keys)).await?;
                found.extend(keys.into_iter().map(|key| Origin { member: index, key }));
            }
        }
        Ok(found)
    }

    /// The target's key for each of these rows that exists, reading as little as can be.
    pub async fn read_source_keys(
        &self,
        origins: &[Origin],
    ) -> Result<HashMap<Origin, Row>, Fault> {
        let needs_row = |it: &Member| it.plan.projection.has_filter() || !it.is_placed_by_key();
        let placed = if self.members.iter().any(needs_row) {
            self.read_source(origins).await?
        } else {
            let found = Vec::from_iter(self.existing(origins).await?);
            (0..self.members.len()).flat_map(|at| self.place(at, &keys_in(&found, at))).collect()
        };
        Ok(placed.into_iter().filter_map(|it| Some((it.origin, it.key?))).collect())
    }

    /// Where these keys of a member go, as far as they alone tell.
    pub fn place(&self, index: usize, keys: &[Row]) -> Vec<Expected> {
        let table = &self.members[index].table;
        let columns = table.key_columns();
        let widen = |key| live::widened(key, &columns, table.columns.len());
        self.place_rows(index, keys.iter().map(widen).collect())
    }

    /// Where these rows of a member go, for those whose key can be converted.
    pub fn place_rows(&self, index: usize, rows: Vec<Row>) -> Vec<Expected> {
        if rows.is_empty() { Vec::new() } else { self.convert(index, Op::Delete, rows).0 }
    }

    /// A row of the source, for people.
    pub fn show(&self, origin: &Origin) -> String {
        let Member { table, plan, .. } = &self.members[origin.member];
        let shard = table.shard.as_ref().map(|it| format!(" in shard {it}")).unwrap_or_default();
        let key = shown(&plan.projection.shape.primary_key, origin.key.view());
        format!("{key} of `{}`{shard}", table.name)
    }

    /// The target's rows that have these keys, in the canonical form, by key.
    pub async fn read_target(&self, keys: &[RowView<'_>]) -> Result<HashMap<Row, Row>, Fault> {
        let (dialect, columns) = (self.schema.dialect, self.columns());
        patiently(|| compare::held(&*self.target, dialect, &self.table, &columns, keys)).await
    }

    /// Each key's shadow row, which changes whenever the job writes that key.
    pub async fn read_shadows(&self, keys: &[RowView<'_>]) -> Result<HashMap<Row, Row>, Fault> {
        let Some(shadow) = &self.shadow else { return Ok(HashMap::new()) };
        let (dialect, key) = (self.schema.dialect, shadow.key_columns());
        let others = (0..shadow.columns.len()).filter(|column| !key.contains(column));
        let columns: Vec<_> = key.iter().copied().chain(others).collect();
        patiently(|| compare::held(&*self.target, dialect, shadow, &columns, keys)).await
    }

    /// Gives `each` every row of the source, by a read that spells no key.
    pub async fn scan_source(&self, mut each: impl FnMut(Expected)) -> Result<(), Fault> {
        for (index, member) in self.members.iter().enumerate() {
            let (sender, mut receiver) = tokio::sync::mpsc::channel::<Vec<Row>>(1);
            let converting = async {
                while let Some(mut rows) = receiver.recv().await {
                    if member.table.key.is_empty() {
                        let numbered = |row: &Row| Row::of(row.iter().chain([Value::Int(0)]));
                        rows = rows.iter().map(numbered).collect();
                    }
                    self.expect(index, rows).into_iter().for_each(&mut each);
                }
                Ok(())
            };
            tokio::try_join!(member.driver.read_all(&member.table, sender), converting)?;
        }
        Ok(())
    }

    /// `columns` begin with the key. It gives fewer than `limit` rows only at the table's end.
    pub async fn scan_target(
        &self,
        columns: &[usize],
        after: Option<&Row>,
        limit: usize,
    ) -> Result<Vec<Row>, Fault> {
        let (mut own, mut after) = (Vec::new(), after.cloned());
        let is_own =
            |row: &Row| !self.is_shared || self.members.iter().any(|it| it.has_shard_of(row));
        while own.len() < limit {
            let scan =
                Scan { table: &self.table, columns, after: after.as_ref().map(Row::view), limit };
            let rows = patiently(|| self.target.scan(scan)).await?;
            after = rows.get(limit - 1).map(|row| self.key_of(row).to_row());
            own.extend(rows.into_iter().filter(is_own));
            if after.is_none() {
                break;
            }
        }
        own.truncate(limit);
        Ok(own)
    }

    /// The rows that convert, and the others with their causes.
    fn convert(&self, index: usize, op: Op, rows: Vec<Row>) -> (Vec<Expected>, Vec<(Row, String)>) {
        let member = &self.members[index];
        let changes = rows.into_iter().map(|row| Change::new(op, Version::copied(0), row, 1));
        let (shape, place) = (member.shape().clone(), "verify".into());
        let batch = Batch { shape, place, changes: changes.collect() };
        let key = member.table.key_columns();
        let converter = Converter::without(self.omitted.clone());
        let (expected, mut rejected) =
            compare::expected(&self.mapping, &self.schema, converter, batch, |write, row| {
                let origin = Origin { member: index, key: write.change.row.view().pick(&key) };
                Some(Expected { origin, key: Some(write.key.to_row()), row: Ok(row) })
            });
        rejected.retain(|it| it.refusal.reason != Reason::Filtered);
        let refused = rejected.into_iter().map(|it| (it.change.row, it.refusal.message));
        (expected, refused.collect())
    }
}

fn keys_in(origins: &[Origin], member: usize) -> Vec<Row> {
    let own = origins.iter().filter(|origin| origin.member == member);
    model::distinct(own.map(|origin| origin.key.clone()))
}
