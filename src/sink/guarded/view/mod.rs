//! The target in a source's terms.

mod changes;
mod table;

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

pub use self::table::{MappedTable, Matcher, source_value};
use super::compare::{self, look_up};
use super::{Settings, record};
use crate::beam::lock;
use crate::db::driver::LiveError;
use crate::db::target::{Lookup, Scan};
use crate::mapping::convert::{Converter, Plan};
use crate::mapping::{Mapper, Mapping};
use crate::model::{
    Batch, Change, Fault, Op, Reason, Row, RowView, Shape, Version, VersionKind, WriteKind, Writes,
};
use crate::schema::cache::SchemaCache;
use crate::schema::shadow::{Shadow, floor_key};
use crate::sink::WaitingRows;
use crate::source::{HeldRows, KeyPage, Newest, Placement, Search, StaleRows};

const PAGE_KEYS: usize = 10_000;

pub struct TableView {
    pub(super) catalog: Arc<SchemaCache>,
    pub(super) mapping: Arc<Mapping>,
    pub(super) settings: Settings,
    pub(super) waiting: WaitingRows,
    /// The announced tables, by the target table that they go to.
    pub(super) sources: Mutex<HashMap<String, BTreeSet<String>>>,
}

impl TableView {
    /// `None` if no row of the table can be in the target.
    async fn view(&self, shape: &Arc<Shape>) -> Result<Option<MappedTable>, Fault> {
        Ok(MappedTable::of(shape, &self.mapping, self.catalog.guarded(VersionKind::Log).await?))
    }

    /// The same, if all the rows that the view shows came from this table and shard.
    async fn sole_view(&self, shape: &Arc<Shape>) -> Result<Option<MappedTable>, Fault> {
        let Some(view) = self.view(shape).await? else {
            let schema = &self.catalog.current().schema;
            let projection = self.mapping.project(shape).ok().flatten();
            let held = projection.filter(|it| it.position_in(schema).is_some());
            return match held.and_then(|it| Plan::new(&it, schema).err()) {
                Some(refusal) => Err(LiveError::Failed(format!(
                    "cannot remove the rows that `{}` no longer has: {}",
                    shape.table, refusal.message
                ))
                .into()),
                None => Ok(None),
            };
        };
        let name = &view.table().name;
        let cause = if shape.shard.is_some() && !view.has_shard() {
            "has no shard column to tell this shard's rows by"
        } else if self.is_shared(name) {
            "holds the rows of other tables too"
        } else if !view.has_shard() && self.has_other_source(name).await? {
            "holds the rows of another job too"
        } else {
            return Ok(Some(view));
        };
        Err(LiveError::Failed(format!(
            "cannot remove the rows that `{}` no longer has, since the target's `{name}` {cause}. \
             Empty that table yourself and start over with another [state] path, or leave such \
             rows with `spanferry reset --keep-rows` and find them with `verify`",
            shape.table
        ))
        .into())
    }

    /// Whether another job fills the table from another source than this job's.
    async fn has_other_source(&self, table: &str) -> Result<bool, Fault> {
        let records = record::read(&self.catalog).await?.unwrap_or_default().into_values();
        let (own, others): (Vec<_>, Vec<_>) = records.partition(|it| it.name == self.settings.job);
        let mut writers = others.iter().filter(|other| other.tables.contains(table));
        Ok(writers.any(|other| own.iter().all(|own| own.places != other.places)))
    }

    fn is_shared(&self, target: &str) -> bool {
        let sources = lock(&self.sources);
        sources.get(&target.to_lowercase()).is_some_and(|sources| sources.len() > 1)
    }

    fn note_source(&self, shape: &Arc<Shape>) {
        let mut sources = lock(&self.sources);
        if shape.columns.is_empty() {
            sources.values_mut().for_each(|sources| _ = sources.remove(&shape.table));
        } else if let Some(name) = self.destination(shape) {
            sources.entry(name).or_default().insert(shape.table.clone());
        }
    }

    /// A page of this shard's rows, each as its key in the target and its values in `columns`, and
    /// the key that the next page starts after.
    async fn page(
        &self,
        view: &MappedTable,
        columns: &[usize],
        after: Option<Row>,
    ) -> Result<(Vec<(Row, Row)>, Option<Row>), Fault> {
        let shard = view.matcher(&[])?;
        let (own_shard, key_size) = (shard.convert(Default::default()), view.table().key.len());
        let columns = [&view.table().key_columns(), &shard.positions(), columns].concat();
        let after = after.as_ref().map(Row::view);
        let scan = Scan { table: view.table(), columns: &columns, after, limit: PAGE_KEYS };
        let rows = self.catalog.target.scan(scan).await?;
        let parts = rows.iter().map(|row| row.view().split_at(key_size));
        let next = parts.clone().nth(PAGE_KEYS - 1).map(|(key, _)| key.to_row());
        let own = parts.filter_map(|(key, rest)| {
            let (shard, values) = rest.split_at(usize::from(view.has_shard()));
            (Some(shard) == own_shard.as_ref().map(Row::view))
                .then(|| (key.to_row(), values.to_row()))
        });
        Ok((own.collect(), next))
    }

    /// The versions that a shadow holds for these keys.
    async fn versions(
        &self,
        shadow: &Shadow,
        keys: Vec<RowView<'_>>,
    ) -> Result<HashMap<Row, Version>, Fault> {
        let rows = look_up(&*self.catalog.target, shadow.lookup(&keys)).await?;
        let held = shadow.parse(&rows).into_iter();
        Ok(held.filter_map(|(key, held)| Some((key.to_row(), held.version?))).collect())
    }
}

impl Placement for TableView {
    fn destination(&self, table: &Arc<Shape>) -> Option<String> {
        let Ok(projection) = self.mapping.project(table) else {
            return Some(table.table.to_lowercase());
        };
        let (projection, schema) = (projection?, &self.catalog.current().schema);
        let found = projection.position_in(schema).map(|at| &schema.tables()[at].name);
        Some(found.or(projection.named_table.as_ref()).unwrap_or(&projection.table).to_lowercase())
    }

    fn leaves_out_rows(&self, table: &Arc<Shape>) -> bool {
        self.mapping.project(table).is_ok_and(|it| it.is_none_or(|it| it.has_filter()))
    }

    fn key_sources(&self, table: &Arc<Shape>) -> Option<Vec<usize>> {
        self.mapping.key_sources(&self.catalog.current().schema, table)
    }

    fn recipe(&self, table: &Arc<Shape>) -> BTreeSet<u64> {
        self.mapping.recipe(table)
    }
}

#[async_trait]
impl HeldRows for TableView {
    async fn waiting(&self, table: &Arc<Shape>) -> Result<Vec<(Arc<Shape>, Row)>, Fault> {
        self.waiting.of(table).await
    }

    async fn rows_where(&self, search: Search<'_>) -> Result<Vec<Row>, Fault> {
        let Search { table, by, values, wanted } = search;
        let Some(view) = self.view(table).await? else { return Ok(Vec::new()) };
        let (matcher, picked) = (view.matcher(by)?, view.columns(wanted)?);
        let values: BTreeSet<_> =
            values.iter().filter_map(|row| matcher.convert(row.view())).collect();

        // A change leaves the waiting ones only after its commit, so these are looked at first.
        let names = |columns: &[usize]| -> Vec<_> {
            columns.iter().map(|&at| table.columns[at].clone()).collect()
        };
        let (by_names, wanted_names) = (names(by), names(wanted));
        let waiting = self.waiting.of(table).await?.into_iter().filter_map(|(shape, row)| {
            let own = matcher.convert(row.view().pick(&shape.positions(&by_names)?).view())?;
            values.contains(&own).then_some(row.view().pick(&shape.positions(&wanted_names)?))
        });
        let mut rows: Vec<_> = waiting.collect();

        let values: Vec<_> = values.iter().map(Row::view).collect();
        let (by, columns) = (&matcher.positions(), &picked.positions());
        let lookup = Lookup { table: view.table(), by, values: &values, columns, limit: None };
        for row in look_up(&*self.catalog.target, lookup).await? {
            rows.push(picked.restore(row.view())?);
        }
        Ok(rows)
    }

    async fn keys_below(&self, table: &Arc<Shape>, stale: &StaleRows) -> Result<KeyPage, Fault> {
        let Some(view) = self.sole_view(table).await? else { return Ok(KeyPage::default()) };
        let Some(shadow) = view.shadow() else { return Ok(KeyPage::default()) };
        // A key that cannot be traced to the source matters only if a row is left behind.
        let key = view.columns(&table.positions(&table.primary_key).unwrap_or_default());
        let columns = key.as_ref().map(|key| key.positions()).unwrap_or_default();
        let (rows, next) = self.page(&view, &columns, stale.after.clone()).await?;
        let held = self.versions(shadow, rows.iter().map(|(key, _)| key.view()).collect()).await?;
        let is_older =
            |key: &Row| held.get(key).is_none_or(|held| held.compare(&stale.floor).is_lt());
        let older: Vec<_> = rows.iter().filter(|(key, _)| is_older(key)).collect();
        if older.is_empty() {
            return Ok(KeyPage { keys: Vec::new(), next });
        }
        let key = key?;
        let keys =
            older.iter().map(|(_, own)| key.restore(own.view())).collect::<Result<_, _>>()?;
        Ok(KeyPage { keys, next })
    }

    async fn unchecked_references(
        &self,
        table: &Arc<Shape>,
        by: &[usize],
        after: Option<Row>,
    ) -> Result<KeyPage, Fault> {
        let Some(view) = self.view(table).await? else { return Ok(KeyPage::default()) };
        let (mut keys, mut next, picked) = (BTreeSet::new(), None, view.columns(by)?);
        if after.is_none() {
            let names: Vec<_> = by.iter().map(|&at| table.columns[at].clone()).collect();
            let values =
                |(shape, row): (Arc<Shape>, Row)| Some(row.view().pick(&shape.positions(&names)?));
            keys.extend(self.waiting.of(table).await?.into_iter().filter_map(values));
        }
        if !view.checks(&picked.positions()) {
            let rows;
            (rows, next) = self.page(&view, &picked.positions(), after).await?;
            for (_, values) in rows.iter().filter(|(_, it)| !it.has_null()) {
                keys.insert(picked.restore(values.view())?);
            }
        }
        Ok(KeyPage { keys: keys.into_iter().collect(), next })
    }

    async fn newest(&self, table: &Arc<Shape>, rows: Vec<Row>) -> Result<Vec<Newest>, Fault> {
        let mut newest = vec![Newest::Unknown; rows.len()];
        let Some(view) = self.view(table).await? else { return Ok(newest) };
        let Some((shadow, floors)) = view.shadow().zip(view.floors()) else { return Ok(newest) };
        // A delete needs only its key converted.
        let delete = |(row, number)| Change::new(Op::Delete, Version::copied(0), row, number);
        let changes = rows.into_iter().zip(0..).map(delete).collect();
        let batch = Batch { shape: table.clone(), place: "".into(), changes };
        let (Some(mapped), _) = Mapper::new(self.mapping.clone()).map(batch) else {
            return Ok(newest);
        };
        let (writes, rejected) = Converter::default().convert(mapped, view.schema());
        for rejected in rejected {
            if matches!(
                rejected.refusal.reason,
                Reason::Unconvertible | Reason::ValueTooLong | Reason::KeysMeet
            ) {
                newest[rejected.change.record as usize] = Newest::Unfit;
            }
        }
        let writes: Vec<_> = writes.iter().flat_map(Writes::iter).collect();
        let held = self.versions(shadow, writes.iter().map(|write| write.key).collect()).await?;
        let floor = floor_key(&view.table().name, table.shard.as_deref());
        let floor = self.versions(floors, vec![floor.view()]).await?.into_values().next();
        for write in writes {
            let known = held.get(&write.key.to_row()).into_iter().chain(&floor);
            let known = known.max_by(|one, other| one.compare(other)).cloned();
            newest[write.change.record as usize] = known.map_or(Newest::None, Newest::Version);
        }
        Ok(newest)
    }

    async fn differing(&self, mut batch: Batch) -> Result<Vec<Row>, Fault> {
        let Some(view) = self.view(&batch.shape).await? else { return Ok(Vec::new()) };
        let waiting: HashSet<_> =
            self.waiting.of(&batch.shape).await?.into_iter().map(|(_, row)| row).collect();
        batch.changes.retain(|change| !waiting.contains(&change.row));
        let (expected, _) = compare::expected(
            &self.mapping,
            view.schema(),
            Converter::default(),
            batch,
            |write, row| {
                (write.kind == WriteKind::Upsert)
                    .then(|| (write.change.row.clone(), write.key.to_row(), row))
            },
        );
        let keys: Vec<_> = expected.iter().map(|(_, key, _)| key.view()).collect();
        let (target, dialect) = (&*self.catalog.target, view.schema().dialect);
        let held = compare::held(target, dialect, view.table(), &view.written(), &keys).await?;
        let differing = expected.into_iter().filter(|(_, key, row)| held.get(key) != Some(row));
        Ok(differing.map(|(source, ..)| source).collect())
    }
}
