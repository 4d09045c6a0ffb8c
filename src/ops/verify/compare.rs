//! Compares the target's row under a key with the source's rows that the mapping sends there.
//!
//! A look-up that finds nothing proves nothing, since a key may not survive the trip back into SQL.
//! So what a scan of the source gave must be found again by its key, or the table is not compared.
//! And a row of the target is extra only once a scan, which spells no key, has not met it.

use std::collections::{HashMap, HashSet};

use super::pair::{Expected, Origin, Pair};
use super::report::{Difference, Kind, Mismatch, Reread, shown};
use crate::mapping::canonical::digest;
use crate::model::{Fault, Row, RowView};

const ROWS_PER_LOOKUP: usize = 256;
/// A row that comes and goes may be missed by a look-up between two scans, but not so many times.
const ROUNDS: usize = 8;

/// A row to compare.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Candidate {
    /// The target's key, unless the source's cannot be converted.
    pub key: Option<Row>,
    /// The source's key, unless the row is known only from the target.
    pub origin: Option<Origin>,
}

/// A row that differed when it was read.
pub struct Unequal {
    pub row: Candidate,
    /// Of the source's side and the target's.
    pub digests: [Option<u128>; 2],
    pub mismatch: Mismatch,
}

impl Candidate {
    pub fn in_target(key: Row) -> Self {
        Self { key: Some(key), origin: None }
    }
}

pub fn keys_of<'a>(rows: impl IntoIterator<Item = &'a Candidate>) -> Vec<RowView<'a>> {
    rows.into_iter().filter_map(|row| Some(row.key.as_ref()?.view())).collect()
}

/// Reads these rows on both sides, and gives those that differ.
pub async fn look_up(pair: &Pair, rows: &[Candidate]) -> Result<Vec<Unequal>, Fault> {
    let traced = trace(pair, if pair.is_keyed() { Vec::new() } else { keys_of(rows) }).await?;
    let mut unequal = Vec::new();
    for rows in rows.chunks(ROWS_PER_LOOKUP) {
        let held = pair.read_target(&keys_of(rows)).await?;
        let mut origins: Vec<_> = rows.iter().filter_map(|row| row.origin.clone()).collect();
        origins.extend(held.values().flat_map(|row| pair.origins_of(row)));
        for key in rows.iter().filter_map(|row| row.key.as_ref()) {
            origins.extend(traced.get(key).into_iter().flatten().cloned());
            if pair.is_traced_by_key() {
                origins.extend(pair.origins_of(key));
            }
        }
        let mut expected = pair.read_source(&origins).await?;
        // Two spellings of one key may each have found its row.
        expected.sort_by(|one, other| one.origin.cmp(&other.origin));
        expected.dedup_by(|one, other| one.origin == other.origin && one.row == other.row);
        unequal.extend(compare(pair, rows, &expected, &held));
    }
    Ok(unequal)
}

/// Those of `rows` that differ, given what the source has for them and what the target holds. A row
/// is equal if neither side has it, or if exactly one row of the source becomes the target's.
pub fn compare(
    pair: &Pair,
    rows: &[Candidate],
    expected: &[Expected],
    held: &HashMap<Row, Row>,
) -> Vec<Unequal> {
    // A row whose key cannot be converted is known by its origin.
    let mut claims = HashMap::<_, Vec<_>>::new();
    for it in expected {
        claims.entry(it.key.as_ref().ok_or(Some(&it.origin))).or_default().push(it);
    }
    let mut unequal = Vec::new();
    for row in rows {
        let held = row.key.as_ref().and_then(|key| held.get(key));
        let claims = claims.get(&row.key.as_ref().ok_or(row.origin.as_ref()));
        let claims = claims.map_or(&[][..], Vec::as_slice);
        let mismatch = match *claims {
            [] if held.is_none() => continue,
            [claim] if held.is_some() && claim.row.as_ref().ok() == held => continue,
            [one, other, ..] => collision(pair, [one, other], held),
            _ => describe(pair, claims.first().copied(), held),
        };
        let wanted = claims.iter().map(|it| it.digest()).reduce(u128::wrapping_add);
        let digests = [wanted, held.map(|row| digest(row.view()))];
        unequal.push(Unequal { row: row.clone(), digests, mismatch });
    }
    unequal
}

/// No write can mend it, so nothing is read again.
fn collision(pair: &Pair, claims: [&Expected; 2], held: Option<&Row>) -> Mismatch {
    let [one, other] = claims.map(|it| pair.show(&it.origin));
    let cause = format!(
        "the source's rows {one} and {other} both become this one; give the target a key that \
         tells them apart"
    );
    let unmet = claims[usize::from(claims[0].row.as_ref().ok() == held)];
    Mismatch { cause: Some(cause), rereads: Vec::new(), ..describe(pair, Some(unmet), held) }
}

fn describe(pair: &Pair, expected: Option<&Expected>, held: Option<&Row>) -> Mismatch {
    let names = &pair.plan().layout.columns;
    let key = match (held, expected) {
        (Some(row), _) => shown(names, pair.key_of(row)),
        (_, Some(Expected { key: Some(key), .. })) => shown(names, key.view()),
        (_, Some(Expected { origin, .. })) => {
            shown(&pair.members[origin.member].shape().primary_key, origin.key.view())
        }
        (None, None) => String::new(),
    };
    let rows = expected.and_then(|it| it.row.as_ref().ok()).zip(held);
    let values = rows.into_iter().flat_map(|(wanted, held)| wanted.iter().zip(held.iter()));
    let differing =
        names.iter().zip(values).filter(|(_, (one, other))| Row::of([*one]) != Row::of([*other]));
    let origins: Vec<Origin> = match (expected, held) {
        (Some(expected), _) => vec![expected.origin.clone()],
        (None, held) => held.into_iter().flat_map(|row| pair.origins_of(row)).collect(),
    };
    let reread = |Origin { member, key }| Reread { member, key: Some(key) };
    Mismatch {
        kind: match (expected, held) {
            (_, None) => Kind::Missing,
            (None, _) => Kind::Extra,
            _ => Kind::Different,
        },
        key,
        columns: differing
            .map(|(name, (source, target))| Difference::of(name, source, target))
            .collect(),
        cause: expected.and_then(|it| it.row.clone().err()),
        rereads: origins.into_iter().map(reread).collect(),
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
        if scanned.is_empty() || pair.failure.get().is_some() {
            return Ok(());
        }
        let still = scan().await?;
        scanned.retain(|origin| still.contains(origin));
    }
    if let Some(lost) = scanned.first() {
        pair.failure.get_or_init(|| {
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
