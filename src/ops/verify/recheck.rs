//! Tells a row that differs from one that was only read while it changed.
//!
//! What has not cancelled is retracted and read again. A row is a mismatch if both of its sides are
//! the same at two looks, between which the job applied the log past the first, and its shadow row
//! is the same before the first and after the second.

use std::collections::{BTreeSet, HashMap};

use super::balance::Balance;
use super::lookups::trace;
use super::pair::{Expected, Origin, Pair};
use super::reading::{Entries, Entry, Reading, Suspect};
use super::report::{Difference, Kind, Mismatch, Reread, shown};
use super::sides::Sides;
use crate::mapping::canonical::digest;
use crate::model::{Fault, Row, RowView};

/// A row that has changed at each of so many looks is left to `cutover`.
const LOOKS: usize = 4;
const ROWS_PER_LOOK: usize = 256;

#[derive(Default)]
pub struct Rechecked {
    pub mismatches: Vec<Mismatch>,
    /// Rows of the target that no look-up found in the source; see [`judge_strays`].
    pub strays: Vec<(Suspect, Mismatch)>,
    /// The rows that never held still.
    pub changing: Vec<Suspect>,
    /// Some of those did hold still, while the job had yet to mend or copy rows of their table.
    pub is_undecided: bool,
}

/// A row that differed at one look.
struct Sighting {
    /// The digests of the source's row and the target's.
    sides: [Option<u128>; 2],
    /// Those of its shadow row before and after the look.
    versions: [Option<u128>; 2],
    mismatch: Mismatch,
}

/// Judges all that the balance has left, and so empties it.
pub async fn recheck(
    sides: &Sides,
    pair: &Pair,
    balance: &mut Balance,
) -> Result<Rechecked, Fault> {
    let (mut verdict, mut earlier) = (Rechecked::default(), HashMap::new());
    for look in 1.. {
        let left = balance.left().await?;
        let suspects: BTreeSet<_> = left.iter().map(|(entry, _)| entry.row.clone()).collect();
        let suspects = Vec::from_iter(suspects);
        let mut entries: Entries = left.into_iter().map(|(entry, count)| (entry, -count)).collect();
        // A table that the log lacks has had its time, and will not settle while it is written.
        let is_hopeless = verdict.is_undecided && !pair.is_logged();
        if suspects.is_empty() || look > LOOKS || is_hopeless || pair.trust.failure().is_some() {
            verdict.is_undecided &= !suspects.is_empty();
            verdict.changing = suspects;
            balance.add(Reading::Known(entries)).await?;
            break;
        }
        let is_followed = sides.catch_up().await?;
        let mut sightings = sight_with_versions(pair, &suspects).await?;
        let held_still = |(row, now): &(Suspect, Sighting)| {
            earlier.get(row) == Some(&(now.sides, now.versions[1]))
        };
        let mut is_final = false;
        verdict.is_undecided = false;
        if is_followed && sightings.iter().any(held_still) {
            verdict.is_undecided = !sides.await_settled(pair).await?;
            // A change that waits for another is given the remaining looks.
            is_final =
                !verdict.is_undecided && (look == LOOKS || sides.totals(pair).await?.retry == 0);
        }
        if is_final {
            // The job may have mended them while it was waited for.
            sightings = sight_with_versions(pair, &suspects).await?;
        }
        let (sure, unsure): (Vec<_>, Vec<_>) =
            sightings.into_iter().partition(|it| !is_followed || (is_final && held_still(it)));
        for (row, Sighting { mismatch, .. }) in sure {
            match mismatch.kind {
                Kind::Extra if pair.is_keyed() => verdict.strays.push((row, mismatch)),
                _ => verdict.mismatches.push(mismatch),
            }
        }
        earlier = unsure.into_iter().map(|(row, it)| (row, (it.sides, it.versions[0]))).collect();
        for (row, &([source, target], _)) in &earlier {
            let entry = |digest, count| Some((Entry { row: row.clone(), digest: digest? }, count));
            entries.extend(entry(source, 1).into_iter().chain(entry(target, -1)));
        }
        balance.add(Reading::Known(entries)).await?;
    }
    Ok(verdict)
}

/// Scans the source once for these rows of the target. Those that it does not have are extra.
pub async fn judge_strays(
    pair: &Pair,
    strays: Vec<(Suspect, Mismatch)>,
) -> Result<Rechecked, Fault> {
    let traced = trace(pair, keys_of(strays.iter().map(|(row, _)| row))).await?;
    let is_traced = |row: &Suspect| row.key.as_ref().is_some_and(|key| traced.contains_key(key));
    let (met, extra): (Vec<_>, Vec<_>) = strays.into_iter().partition(|(row, _)| is_traced(row));
    let changing: Vec<_> = met.into_iter().map(|(row, _)| row).collect();
    // Either they were inserted meanwhile, or their keys in the target do not lead to them.
    if sight(pair, &changing).await?.iter().any(|(_, it)| it.mismatch.kind == Kind::Extra) {
        pair.trust.withdraw();
    }
    let mismatches = extra.into_iter().map(|(_, mismatch)| mismatch).collect();
    Ok(Rechecked { mismatches, changing, ..Rechecked::default() })
}

/// Those of the suspects that differ now, whatever the cause.
pub async fn differing(pair: &Pair, suspects: &[Suspect]) -> Result<Vec<Suspect>, Fault> {
    Ok(sight(pair, suspects).await?.into_iter().map(|(row, _)| row).collect())
}

pub fn keys_of<'a>(suspects: impl IntoIterator<Item = &'a Suspect>) -> Vec<RowView<'a>> {
    suspects.into_iter().filter_map(|it| Some(it.key.as_ref()?.view())).collect()
}

async fn sight_with_versions(
    pair: &Pair,
    suspects: &[Suspect],
) -> Result<Vec<(Suspect, Sighting)>, Fault> {
    let before = pair.read_versions(&keys_of(suspects)).await?;
    let mut sightings = sight(pair, suspects).await?;
    let keys = keys_of(sightings.iter().map(|(row, _)| row));
    let after = pair.read_versions(&keys).await?;
    for (row, sighting) in &mut sightings {
        sighting.versions = [&before, &after].map(|held| held.get(row.key.as_ref()?).copied());
    }
    Ok(sightings)
}

async fn sight(pair: &Pair, suspects: &[Suspect]) -> Result<Vec<(Suspect, Sighting)>, Fault> {
    let traced = trace(pair, if pair.is_keyed() { Vec::new() } else { keys_of(suspects) }).await?;
    let mut sightings = Vec::new();
    for suspects in suspects.chunks(ROWS_PER_LOOK) {
        let traced = suspects.iter().filter_map(|it| traced.get(it.key.as_ref()?)).flatten();
        let origins = suspects.iter().filter_map(|it| it.origin.as_ref()).chain(traced);
        let origins = origins.cloned().collect();
        sightings.extend(look_at(pair, suspects, origins).await?);
    }
    Ok(sightings)
}

async fn look_at(
    pair: &Pair,
    suspects: &[Suspect],
    mut origins: Vec<Origin>,
) -> Result<Vec<(Suspect, Sighting)>, Fault> {
    let held = pair.read_target(&keys_of(suspects)).await?;
    origins.extend(held.values().flat_map(|row| pair.origins_of(row)));
    if pair.is_traced_by_key() {
        let keys = suspects.iter().filter_map(|it| it.key.as_ref());
        origins.extend(keys.flat_map(|key| pair.origins_of(key)));
    }
    let mut expected = pair.read_source(&origins).await?;
    // Two spellings of one key may each have found its row.
    expected.sort_by(|one, other| one.origin.cmp(&other.origin));
    expected.dedup_by(|one, other| one.origin == other.origin && one.row == other.row);

    let sight = |suspect: &Suspect| {
        let held = suspect.key.as_ref().and_then(|key| held.get(key));
        let is_it = |it: &&Expected| {
            it.key == suspect.key
                && (it.key.is_some() || suspect.origin.as_ref() == Some(&it.origin))
        };
        let claims: Vec<_> = expected.iter().filter(is_it).collect();
        let mismatch = match claims[..] {
            [] if held.is_none() => return None,
            [claim] if held.is_some() && claim.row.as_ref().ok() == held => return None,
            [one, other, ..] => collision(pair, [one, other], held),
            _ => describe(pair, claims.first().copied(), held),
        };
        let wanted = claims.iter().map(|it| it.digest()).reduce(u128::wrapping_add);
        let sides = [wanted, held.map(|row| digest(row.view()))];
        Some((suspect.clone(), Sighting { sides, versions: [None; 2], mismatch }))
    };
    Ok(suspects.iter().filter_map(sight).collect())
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
