//! The guarded transaction of a [`Bulk`].
//!
//! A plain insert is alone under its key and removes nothing. So if its key has no shadow row, no floor
//! voids it and no delete above it can have taken it unlogged, the [guard](super::guard) has nothing
//! to compare it with, and lets it pass. This attempt makes the guard's reads, and commits those rows
//! with the shadow rows that the guard would write. It decides nothing else, and gives the rest back.

use super::guard::reaches;
use super::{Checks, Result, in_target, mutations};
use crate::db::target::{Cost, Read, Transaction};
use crate::model::{Feed, Mutation, Row, RowList, Shape, Timestamp, Version, VersionKind};
use crate::schema::cache::{Shadows, Tables};
use crate::schema::relations::Link;
use crate::schema::shadow;
use crate::sink::guarded::bulk::{Bulk, Insert};
use crate::sink::guarded::entry::Entry;

const USUAL_SHADOW_BYTES: usize = 40;

pub struct Inserted {
    /// `None` if all are undecided.
    pub committed_at: Option<Timestamp>,
    pub undecided: Vec<Entry>,
}

/// The position of its table, if that has its columns and the guard need not look at its parents.
pub fn table_for(tables: &Tables, bulk: &Bulk) -> Option<usize> {
    let table = in_target(tables, &bulk.header().layout).ok()?;
    let may_be_late = |link: &Link| link.unlogged || bulk.version().kind() == VersionKind::MySql;
    (!tables.relations[table].parents.iter().any(may_be_late)).then_some(table)
}

/// `table` is what [`table_for`] gives.
pub async fn attempt(
    mut transaction: Box<dyn Transaction>,
    tables: &Tables,
    shadows: &Shadows,
    (table, bulk): (usize, &Bulk),
    checks: &Checks,
) -> Result<Inserted> {
    let (shadow, table) = (&shadows.of_tables[table], &tables.schema.tables()[table]);
    let (header, leaves_shadow) = (bulk.header(), bulk.version().leaves_shadow());
    let mut keys = Vec::with_capacity(bulk.rows());
    bulk.writes().for_each(|insert| keys.push(insert.key()));
    // A first copy's commit is within one page.
    let read = if leaves_shadow { Read::Exactly } else { Read::Among }(shadow.lookup(&keys));
    let reading = guards(transaction.as_mut(), shadows, (&table.name, &header.shape), checks, read);
    let (floor, held) = match reading.await {
        Ok(found) => found,
        Err(error) => {
            transaction.rollback().await;
            return Err(error);
        }
    };

    // These are made only now, to be encoded while they are in the processor's cache.
    let (mut rows, mut shadow_rows) = (Vec::with_capacity(keys.len()), RowList::default());
    bulk.writes().for_each(|insert| rows.push(insert.row()));
    if leaves_shadow {
        shadow_rows = RowList::with_capacity(keys.len(), keys.len() * USUAL_SHADOW_BYTES);
        bulk.writes().for_each(|insert| {
            let (key, version) = (insert.key(), insert.version());
            shadow_rows.push(|it| shadow.push_row(it, key, Some(&version), None, None));
        });
    }
    let (held, mut undecided) = (shadow.parse(&held), Vec::new());
    let mut mutations = vec![
        Mutation::Upsert { table, columns: &header.layout.columns, rows },
        mutations::of_shadow(shadow, &shadow_rows),
    ];
    if !held.is_empty() || floor.is_some() {
        let passes = |it: Insert<'_>| {
            !held.contains_key(&it.key()) && reaches(&it.version(), floor.as_ref())
        };
        let mut passed = Vec::from_iter(bulk.writes().map(passes));
        // Of two claims to a unique value the newer goes, so they must meet in one attempt.
        if passed.contains(&false) && table.indexes.iter().any(|index| index.unique) {
            passed.fill(false);
        }
        undecided.extend(bulk.entries().zip(&passed).filter(|(_, it)| !**it).map(|(it, _)| it));
        for Mutation::Upsert { rows, .. } | Mutation::Delete { keys: rows, .. } in &mut mutations {
            let mut passed = passed.iter();
            rows.retain(|_| passed.next() == Some(&true));
        }
    }
    mutations.retain(|mutation| !mutation.rows().is_empty());
    let within_limits = mutations::within_limits(&mutations, Cost::default());
    let committed_at = super::conclude(transaction, within_limits, &mutations).await?;
    Ok(Inserted { committed_at, undecided })
}

/// Checks the fence, and gives the table's floor and the rows that `shadow_rows` finds.
async fn guards(
    transaction: &mut dyn Transaction,
    shadows: &Shadows,
    (table, shape): (&str, &Shape),
    checks: &Checks,
    shadow_rows: Read<'_>,
) -> Result<(Option<Version>, Vec<Row>)> {
    if let Some(fence) = checks.fence.as_ref().filter(|_| shape.feed == Feed::Live) {
        fence.check(transaction).await?;
    }
    let Some(floors) = &shadows.floors else {
        return Ok((None, shadow_rows.run(transaction).await?));
    };
    let key = shadow::floor_key(table, shape.shard.as_deref());
    let [floor, held] = transaction.read_beside(floors.lookup(&[key.view()]), shadow_rows).await?;
    Ok((floors.parse(&floor).into_values().next().and_then(|it| it.version), held))
}
