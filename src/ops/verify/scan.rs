//! The first pass over a table with keys, which finds the rows that may differ.
//!
//! The two sides order keys differently, so each is paged in its own order, and the other is asked
//! for the keys that were met.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::ROWS_PER_PAGE;
use super::compare::{Candidate, compare, keys_of};
use super::lookups::find_again;
use super::pair::{Expected, Pair};
use crate::db::driver::KeyRange;
use crate::model::{Fault, Row};
use crate::retry::patiently;

const PAGE_BYTES: usize = 4 << 20;

/// The rows that may differ, and how many rows of the source were read.
pub type Scanned = Result<(Vec<Candidate>, u64), Fault>;

/// Compares a range of a member's keys with the target's rows for them.
pub async fn source_range(pair: Arc<Pair>, index: usize, mut range: KeyRange) -> Scanned {
    let (member, mut candidates, mut count) = (&pair.members[index], Vec::new(), 0);
    let origin_of = |row: &Row| pair.origin_of(index, row);
    loop {
        // Rows that were added since the range was cut make it longer.
        let (rest, limit) = (range.clone(), 2 * ROWS_PER_PAGE);
        let read =
            || patiently(|| member.driver.read_page(&member.table, &rest, limit, PAGE_BYTES));
        let page = read().await?;
        range.after = page.rows.last().map(|row| origin_of(row).key);
        count += page.rows.len() as u64;
        let expected = pair.expect(index, page.rows);
        let rows: Vec<_> = expected.iter().map(Expected::candidate).collect();
        let held = pair.read_target(&keys_of(&rows)).await?;
        let unequal = compare(&pair, &rows, &expected, &held);
        // These will be looked up, and one that is not found then counts as deleted.
        let origins = unequal.iter().filter_map(|it| it.row.origin.clone()).collect();
        let again = || async { Ok(read().await?.rows.iter().map(origin_of).collect()) };
        find_again(&pair, origins, again).await?;
        candidates.extend(unequal.into_iter().map(|it| it.row));
        if !page.more {
            return Ok((candidates, count));
        }
    }
}

/// Finds those of the target's rows that no row of the source becomes, or more than one.
pub async fn target_page(pair: Arc<Pair>, rows: Vec<Row>) -> Scanned {
    let origins: Vec<_> = rows.iter().flat_map(|row| pair.origins_of(row)).collect();
    let known = pair.read_source_keys(&origins).await?;
    let mut claims = HashMap::<_, Vec<_>>::new();
    known.iter().for_each(|(origin, key)| claims.entry(key.view()).or_default().push(origin));
    let keys = rows.iter().map(|row| pair.key_of(row));
    let mut keys: Vec<_> =
        keys.filter(|key| !claims.contains_key(key)).map(|it| it.to_row()).collect();

    // Where the rows that claim one key are not all alike, the source's pass has found one already.
    let rivals = claims.into_values().filter(|claims| claims.len() > 1).flatten().cloned();
    let mut forms = HashMap::<_, HashSet<_>>::new();
    for rival in pair.read_source(&Vec::from_iter(rivals)).await? {
        forms.entry(rival.key.clone()).or_default().insert(rival.digest());
    }
    keys.extend(forms.into_iter().filter_map(|(key, forms)| key.filter(|_| forms.len() == 1)));
    Ok((keys.into_iter().map(Candidate::in_target).collect(), 0))
}
