//! The reads that feed the balance: a source row counts +1, and a target row -1.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::lookups::find_again;
use super::pair::{Expected, Origin, Pair};
use crate::db::driver::KeyRange;
use crate::mapping::canonical::digest;
use crate::model::{Fault, Row};
use crate::retry::patiently;

const PAGE_BYTES: usize = 4 << 20;

/// A row as either side knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Suspect {
    /// The target's key.
    pub key: Option<Row>,
    /// Missing for a row that was met in the target.
    pub origin: Option<Origin>,
}

/// Equal rows of the two sides make equal entries, which cancel.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Entry {
    pub row: Suspect,
    pub digest: u128,
}

pub type Entries = Vec<(Entry, i64)>;

/// The two sides order keys differently, so each is walked in its own order, and the other is
/// asked for the keys that were met.
#[derive(Clone)]
pub enum Reading {
    /// A range of a member's keys, and the target's rows for them.
    Range { pair: Arc<Pair>, member: usize, range: KeyRange },
    /// Rows of the target, of which those count that not just one row of the source becomes.
    Strays { pair: Arc<Pair>, rows: Vec<Row> },
    /// Entries that are known already, or retracted.
    Known(Entries),
}

impl Reading {
    /// Its entries, and how many rows of the source it read.
    pub async fn carry_out(self) -> Result<(Entries, u64), Fault> {
        match self {
            Self::Range { pair, member, range } => read_range(&pair, member, range).await,
            Self::Strays { pair, rows } => Ok((find_strays(&pair, &rows).await?, 0)),
            Self::Known(entries) => Ok((entries, 0)),
        }
    }
}

async fn read_range(
    pair: &Pair,
    index: usize,
    mut range: KeyRange,
) -> Result<(Entries, u64), Fault> {
    let member = &pair.members[index];
    let key = member.table.key_columns();
    let (mut entries, mut count) = (Vec::new(), 0);
    let origin_of = |row: &Row| Origin { member: index, key: row.view().pick(&key) };
    loop {
        // Rows that were added since the range was cut make it longer.
        let (rest, limit) = (range.clone(), 2 * super::ROWS_PER_READING);
        let read =
            || patiently(|| member.driver.read_page(&member.table, &rest, limit, PAGE_BYTES));
        let page = read().await?;
        range.after = page.rows.last().map(|row| origin_of(row).key);
        count += page.rows.len() as u64;
        let expected = pair.expect(index, page.rows);
        let keys: Vec<_> = expected.iter().filter_map(|it| Some(it.key.as_ref()?.view())).collect();
        let held = pair.read_target(&keys).await?;
        let (mut claimed, mut differing) = (HashSet::new(), Vec::new());
        for expected in expected {
            let (wanted, held) =
                (expected.digest(), expected.key.as_ref().and_then(|key| held.get(key)));
            // A row of the target cancels one row of the source, and no more.
            let held = held.map(|row| digest(row.view()));
            let held = held.filter(|&held| held != wanted || claimed.insert(held));
            differing.extend((held != Some(wanted)).then(|| expected.origin.clone()));
            let row = Suspect { key: expected.key, origin: Some(expected.origin) };
            entries.extend(held.map(|digest| (Entry { row: row.clone(), digest }, -1)));
            entries.push((Entry { row, digest: wanted }, 1));
        }
        // These will be looked up, and one that is not found then counts as deleted.
        let again = || async { Ok(read().await?.rows.iter().map(origin_of).collect()) };
        find_again(pair, differing, again).await?;
        if !page.more {
            return Ok((entries, count));
        }
    }
}

async fn find_strays(pair: &Pair, rows: &[Row]) -> Result<Entries, Fault> {
    let origins: Vec<_> = rows.iter().flat_map(|row| pair.origins_of(row)).collect();
    let known = pair.read_source_keys(&origins).await?;
    let mut claims = HashMap::<_, Vec<_>>::new();
    known.iter().for_each(|(origin, key)| claims.entry(key.view()).or_default().push(origin));
    let keys = rows.iter().map(|row| pair.key_of(row));
    let mut strays: Vec<_> =
        keys.filter(|key| !claims.contains_key(key)).map(|it| it.to_row()).collect();

    // Of several rows that claim one key, any that differs from the target's was met in its range.
    let rivals = claims.into_values().filter(|claims| claims.len() > 1).flatten().cloned();
    let mut forms = HashMap::<_, HashSet<_>>::new();
    for rival in pair.read_source(&Vec::from_iter(rivals)).await? {
        let (digest, Expected { key, .. }) = (rival.digest(), rival);
        forms.entry(key).or_default().insert(digest);
    }
    strays.extend(forms.into_iter().filter_map(|(key, forms)| key.filter(|_| forms.len() == 1)));
    let entry = |key| (Entry { row: Suspect { key: Some(key), origin: None }, digest: 0 }, -1);
    Ok(strays.into_iter().map(entry).collect())
}
