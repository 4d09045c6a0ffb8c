//! Notices a table that was emptied or made anew, which Spanner's schema does not show.
//!
//! A job deletes a row only by writing its shadow row, or that of a parent that it goes with. So a
//! sampled row whose shadow rows are as they were must still be there. A table counts as lost when
//! such a row is missing and no other such row is left. A shadow row is never deleted at all.
//! Ordered commits write none, but note each table that they delete from, which voids its sample.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use xxhash_rust::xxh3::xxh3_64;

use crate::db::driver::cells;
use crate::db::target::{Columns, Lookup, Scan, TargetError};
use crate::model::{Fault, Row, Table, Type, Value};
use crate::schema::cache::{SchemaCache, SchemaError, Tables};
use crate::schema::relations::Link;
use crate::schema::shadow;
use crate::sink::guarded::compare::look_up;
use crate::sink::guarded::record::{self, Content, Deleted};

const ROWS: usize = 8;
const TABLES_AT_ONCE: usize = 16;
const EXPIRING: &str = "SELECT table_name FROM information_schema.tables \
    WHERE row_deletion_policy_expression IS NOT NULL";

/// By the target's table.
pub type Samples = BTreeMap<String, Sample>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// The types of the table's key.
    key: Vec<Type>,
    /// How many parents a row can go with.
    links: usize,
    /// Each is a row, followed by the parents that it goes with.
    rows: Vec<Vec<Seen>>,
    /// A key of the shadow table.
    #[serde(with = "cells::optional")]
    shadowed: Option<Row>,
    /// As it was before the rows were read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    deleted: Option<Deleted>,
}

impl Content for Sample {
    const KIND: &str = "sample";
}

impl Sample {
    /// The next check takes the table's rows as they are.
    pub fn forget_rows(&mut self) {
        self.rows.clear();
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Seen {
    table: String,
    #[serde(with = "cells::optional")]
    key: Option<Row>,
    /// A digest of its shadow row.
    version: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Table,
    Rows,
    Shadow,
}

#[derive(Default)]
pub struct Checked {
    pub losses: BTreeMap<String, Loss>,
    /// The samples that differ now, those of tables with losses too.
    pub samples: Samples,
}

/// Compares these tables with their samples.
pub async fn check(
    catalog: &SchemaCache,
    names: &BTreeSet<String>,
    samples: &Samples,
) -> Result<Checked, Fault> {
    if names.is_empty() {
        return Ok(Checked::default());
    }
    let (began, mut tables) = (Instant::now(), catalog.current());
    let mut checked = Reader { catalog, tables: &tables }.check(names, samples).await?;
    if checked.losses.is_empty() {
        return Ok(checked);
    }
    // Another process may have made a shadow table, or be between its two commits.
    tables = catalog.read_after(began).await?;
    checked = Reader { catalog, tables: &tables }.check(names, samples).await?;
    for table in checked.losses.keys() {
        // A shadow that cannot be told from another table is not lost.
        shadow::place(&catalog.guarding.prefix, &tables.whole, table).map_err(SchemaError::from)?;
    }
    if checked.losses.values().any(|loss| *loss == Loss::Rows) {
        // A target without SQL has no row deletion policy either.
        let expiring = catalog.target.query(EXPIRING, &[Type::String(None)]).await;
        let expires = |table: &str| {
            let bare = Value::Text(table.rsplit('.').next().unwrap_or(table));
            expiring.iter().flatten().any(|row| row.view().get(0) == bare)
        };
        checked.losses.retain(|table, loss| *loss != Loss::Rows || !expires(table));
    }
    // A missing parent explains a child's loss only if the parent's own is explained.
    let emptied = checked.losses.iter().filter(|(_, loss)| **loss == Loss::Rows);
    let mut emptied: Vec<_> =
        emptied.filter_map(|(name, _)| tables.schema.position(name)).collect();
    while let Some(parent) = emptied.pop() {
        for link in tables.relations[parent].children.iter().filter(|it| it.removes_children()) {
            let name = &tables.schema.tables()[link.child].name;
            if samples.get(name).is_some_and(|sample| !sample.rows.is_empty())
                && checked.losses.insert(name.clone(), Loss::Rows) != Some(Loss::Rows)
            {
                emptied.push(link.child);
            }
        }
    }
    Ok(checked)
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    catalog: &'a SchemaCache,
    tables: &'a Tables,
}

impl Reader<'_> {
    async fn check(self, names: &BTreeSet<String>, samples: &Samples) -> Result<Checked, Fault> {
        let before = record::list::<Deleted>(self.catalog, "").await?;
        let deleted = &before;
        let each = names.iter().map(|name| async move {
            let mut old = samples.get(name).cloned();
            old.iter_mut()
                .filter(|it| it.deleted.as_ref() != deleted.get(name))
                .for_each(Sample::forget_rows);
            self.check_table(name, old.as_ref()).await
        });
        let each = futures::stream::iter(each.collect::<Vec<_>>());
        let found: Vec<_> = each.buffered(TABLES_AT_ONCE).try_collect().await?;
        let mut checked = Checked::default();
        let has_losses = found.iter().any(|(loss, _)| *loss == Some(Loss::Rows));
        let after = if has_losses { record::list(self.catalog, "").await? } else { before.clone() };
        for (name, (loss, sample)) in names.iter().zip(found) {
            let loss =
                loss.filter(|loss| *loss != Loss::Rows || after.get(name) == before.get(name));
            checked.losses.extend(loss.map(|loss| (name.clone(), loss)));
            let sample =
                sample.map(|sample| Sample { deleted: before.get(name).copied(), ..sample });
            let sample = sample.filter(|sample| Some(sample) != samples.get(name));
            checked.samples.extend(sample.map(|sample| (name.clone(), sample)));
        }
        Ok(checked)
    }

    async fn check_table(
        self,
        name: &str,
        old: Option<&Sample>,
    ) -> Result<(Option<Loss>, Option<Sample>), TargetError> {
        let had_rows = old.is_some_and(|old| !old.rows.is_empty());
        let gone = Ok((had_rows.then_some(Loss::Table), None));
        let Some(at) = self.tables.schema.position(name) else { return gone };
        let checking = async {
            let (loss, is_fresh) = match old {
                Some(old) => self.compare(name, at, old).await?,
                None => (None, false),
            };
            let shadowed = old.and_then(|old| old.shadowed.clone()).filter(|_| loss.is_none());
            Ok((loss, if is_fresh { None } else { Some(self.sample(at, shadowed).await?) }))
        };
        match checking.await {
            // It, or its shadow, was dropped since the schema was read.
            Err(TargetError::Refused { .. }) => gone,
            found => found,
        }
    }

    /// Also says whether the sample is still as good as a new one.
    async fn compare(
        self,
        name: &str,
        at: usize,
        old: &Sample,
    ) -> Result<(Option<Loss>, bool), TargetError> {
        let table = &self.tables.schema.tables()[at];
        if key_types(table) != old.key {
            return Ok(((!old.rows.is_empty()).then_some(Loss::Rows), false));
        }
        let mut keys = BTreeMap::<&str, Vec<Row>>::new();
        for seen in old.rows.iter().flatten() {
            keys.entry(&seen.table).or_default().extend(seen.key.clone());
        }
        // The table's own rows are read first, so that whatever deleted one shows in the versions.
        let own: Vec<_> =
            keys.remove(name).into_iter().flatten().chain(old.shadowed.clone()).collect();
        let (mut present, mut versions) = (HashMap::new(), HashMap::new());
        for (name, keys) in [(name, own)].into_iter().chain(keys) {
            let Some(table) = self.tables.schema.table(name) else { continue };
            present.insert(name, self.present(table, &keys).await?);
            versions.insert(name, self.versions(table, &keys).await?);
        }
        let version = |table: &str, key: &Row| versions.get(table)?.get(key).copied();
        let is_present = |Seen { table, key, .. }: &Seen| {
            present.get(&**table).zip(key.as_ref()).is_some_and(|(all, key)| all.contains(key))
        };
        let is_unchanged = |seen: &Seen| {
            seen.key.as_ref().is_some_and(|it| version(&seen.table, it) == seen.version)
        };
        let (kept, missing): (Vec<_>, Vec<_>) = (old.rows.iter())
            .filter(|row| row.iter().all(is_unchanged) && row.iter().skip(1).all(is_present))
            .filter_map(|row| row.first())
            .partition(|row| is_present(row));
        if kept.is_empty() && !missing.is_empty() {
            return Ok((Some(Loss::Rows), false));
        }
        if old.shadowed.as_ref().is_some_and(|key| version(name, key).is_none()) {
            return Ok((Some(Loss::Shadow), false));
        }
        let is_fresh = kept.len() > ROWS / 2 && old.links == self.links(at).count();
        Ok((None, is_fresh && (old.shadowed.is_some() || self.shadowed(table).await?.is_none())))
    }

    async fn sample(self, at: usize, shadowed: Option<Row>) -> Result<Sample, TargetError> {
        let (table, target) = (&self.tables.schema.tables()[at], &self.catalog.target);
        let mut columns = Columns(table.key_columns());
        let links: Vec<_> = self.links(at).map(|link| (link, columns.add(&link.columns))).collect();
        let mut sample = Sample { key: key_types(table), links: links.len(), ..Sample::default() };
        if table.key.is_empty() {
            return Ok(sample);
        }
        let shadowing =
            async { if shadowed.is_some() { Ok(shadowed) } else { self.shadowed(table).await } };
        let scanning = target.scan(Scan { table, columns: &columns.0, after: None, limit: ROWS });
        let (found, shadowed) = tokio::try_join!(scanning, shadowing)?;
        let keys: Vec<_> = found.iter().map(|row| key_of(table, row)).collect();
        let mut rows: Vec<_> =
            self.seen(table, &keys).await?.into_iter().map(|it| vec![it]).collect();
        for (link, places) in links {
            let parent = &self.tables.schema.tables()[link.parent];
            for (row, seen) in found.iter().zip(&mut rows) {
                let value = row.view().pick(&places);
                if !link.interleaved && value.has_null() {
                    continue;
                }
                let mut keys = vec![value];
                if !link.to_key {
                    let key = parent.key_columns();
                    keys = self.read(parent, &link.parent_columns, &keys, &key).await?;
                }
                if keys.is_empty() {
                    seen.push(Seen { table: parent.name.clone(), key: None, version: None });
                } else {
                    seen.extend(self.seen(parent, &keys).await?);
                }
            }
        }
        // Only a row that outlasted the reading of its versions is known to go with them.
        let still = self.read(table, &table.key_columns(), &keys, &columns.0).await?;
        let rows = found.iter().zip(rows).filter(|(row, _)| still.contains(row));
        sample.rows = rows.map(|(_, seen)| seen).collect();
        sample.shadowed = shadowed;
        Ok(sample)
    }

    fn links(&self, at: usize) -> impl Iterator<Item = &Link> {
        self.tables.relations[at].parents.iter().filter(|link| link.removes_children())
    }

    fn shadow(&self, table: &Table) -> Option<&Table> {
        self.tables.shadow_of(&table.name).filter(|shadow| key_types(shadow) == key_types(table))
    }

    async fn shadowed(self, table: &Table) -> Result<Option<Row>, TargetError> {
        let Some(shadow) = self.shadow(table) else { return Ok(None) };
        let first = Scan { table: shadow, columns: &shadow.key_columns(), after: None, limit: 1 };
        Ok(self.catalog.target.scan(first).await?.pop())
    }

    async fn seen(self, table: &Table, keys: &[Row]) -> Result<Vec<Seen>, TargetError> {
        let versions = self.versions(table, keys).await?;
        let seen = keys.iter().map(|key| {
            let version = versions.get(key).copied();
            Seen { table: table.name.clone(), key: Some(key.clone()), version }
        });
        Ok(seen.collect())
    }

    async fn present(self, table: &Table, keys: &[Row]) -> Result<HashSet<Row>, TargetError> {
        let key = table.key_columns();
        Ok(self.read(table, &key, keys, &key).await?.into_iter().collect())
    }

    async fn versions(self, table: &Table, keys: &[Row]) -> Result<HashMap<Row, u64>, TargetError> {
        let Some(shadow) = self.shadow(table) else { return Ok(HashMap::new()) };
        let key = shadow.key_columns();
        let others = (0..shadow.columns.len()).filter(|at| !key.contains(at));
        let columns: Vec<_> = key.iter().copied().chain(others).collect();
        let digest = |row: &Row| {
            let version = row.iter().skip(key.len()).filter(|value| !value.is_null());
            (key_of(shadow, row), xxh3_64(Row::of(version).view().to_string().as_bytes()))
        };
        Ok(self.read(shadow, &key, keys, &columns).await?.iter().map(digest).collect())
    }

    async fn read(
        self,
        table: &Table,
        by: &[usize],
        values: &[Row],
        columns: &[usize],
    ) -> Result<Vec<Row>, TargetError> {
        let fitting = values.iter().filter(|value| value.iter().count() == by.len());
        let values: Vec<_> = fitting.map(Row::view).collect();
        let lookup = Lookup { table, by, values: &values, columns, limit: None };
        look_up(&*self.catalog.target, lookup).await
    }
}

fn key_of(table: &Table, row: &Row) -> Row {
    row.view().split_at(table.key.len()).0.to_row()
}

/// Without their lengths, which may grow.
fn key_types(table: &Table) -> Vec<Type> {
    let kinds = table.key.iter().map(|part| match &table.columns[part.column].kind {
        Type::String(_) => Type::String(None),
        Type::Bytes(_) => Type::Bytes(None),
        other => other.clone(),
    });
    kinds.collect()
}
