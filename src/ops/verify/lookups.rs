//! A look-up that finds nothing proves nothing, since a key may not survive the trip back into SQL.
//!
//! So what a scan of the source gave must be found again by its key, or the table is not compared.
//! And a row of the target is extra only once a scan, which spells no key, has not met it.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::pair::{Expected, Origin, Pair};
use crate::model::{Fault, Row, RowView};

/// A row that comes and goes may be missed by a look-up between two scans, but not so many times.
const ROUNDS: usize = 8;

/// What the comparison has learnt of a pair's keys.
#[derive(Default)]
pub struct KeyChecks {
    needs_scans: AtomicBool,
    failure: OnceLock<String>,
}

impl KeyChecks {
    /// Whether the target's keys do not lead to the source's rows, or pages leave rows out.
    pub fn needs_scans(&self) -> bool {
        self.needs_scans.load(Ordering::Relaxed)
    }

    pub fn require_scans(&self) {
        self.needs_scans.store(true, Ordering::Relaxed);
    }

    /// Why nothing that was found of the table counts.
    pub fn failure(&self) -> Option<&String> {
        self.failure.get()
    }
}

/// Requires that a look-up finds each of these rows, for as long as `scan` gives it.
pub async fn find_again<Scan: Future<Output = Result<HashSet<Origin>, Fault>>>(
    pair: &Pair,
    mut scanned: Vec<Origin>,
    scan: impl Fn() -> Scan,
) -> Result<(), Fault> {
    for _ in 0..ROUNDS {
        let found = pair.existing(&scanned).await?;
        scanned.retain(|origin| !found.contains(origin));
        if scanned.is_empty() || pair.key_checks.failure().is_some() {
            return Ok(());
        }
        let still = scan().await?;
        scanned.retain(|origin| still.contains(origin));
    }
    if let Some(lost) = scanned.first() {
        pair.key_checks.failure.get_or_init(|| {
            format!(
                "the source has the row {}, and does not find it by that key. Give the table a key \
                 of another type, or list it in `exclude_tables` and move it yourself",
                pair.show(lost)
            )
        });
    }
    Ok(())
}

/// Searches the whole source for the rows that go to these keys of the target.
pub async fn trace(
    pair: &Pair,
    keys: Vec<RowView<'_>>,
) -> Result<HashMap<Row, Vec<Origin>>, Fault> {
    if keys.is_empty() {
        return Ok(HashMap::new());
    }
    let keys: HashSet<_> = keys.into_iter().collect();
    let search = || async {
        let mut found = HashMap::<_, Vec<_>>::new();
        let keep = |Expected { origin, key, .. }| {
            if let Some(key) = key.filter(|key| keys.contains(&key.view())) {
                found.entry(key).or_default().push(origin);
            }
        };
        pair.scan_source(keep).await.map(|()| found)
    };
    let found = search().await?;
    let again = || async { Ok(search().await?.into_values().flatten().collect()) };
    find_again(pair, found.values().flatten().cloned().collect(), again).await?;
    Ok(found)
}
