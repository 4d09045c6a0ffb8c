//! Tells a row that differs from one that was only read while it changed.
//!
//! A row is a mismatch if each side is the same in two rounds, the job has applied the log past the
//! first before the second, and the row's shadow row is the same before the first and after the
//! second. The shadow row changes with every write, so it shows a value that changed and changed back.
//! Ordered commits and the way back write none, so there a mismatch must also look the same at many random moments.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use super::compare::{Candidate, Unequal, keys_of, look_up, trace};
use super::pair::Pair;
use super::report::{Kind, Mismatch};
use super::sides::{Sides, pause};
use crate::mapping::canonical::digest;
use crate::model::Fault;

/// A row that has changed in each of so many rounds is left to `cutover`.
const ROUNDS: usize = 4;
const GLANCES: usize = 20;
const LONGEST_BETWEEN_GLANCES: Duration = Duration::from_millis(100);
/// If so many rows keep differing, the table is wrong whatever the others do.
const MOST_GLANCED: usize = 2_000;

#[derive(Default)]
pub struct Rechecked {
    pub mismatches: Vec<Mismatch>,
    /// Rows of the target that no look-up found in the source; see [`Rechecked::confirm_extra`].
    pub unmatched: Vec<Unequal>,
    /// The rows that never held still.
    pub changing: Vec<Candidate>,
    /// Some of those did hold still, while the job had yet to copy or re-read rows of their table.
    pub is_unsettled: bool,
}

/// Digests of a row's shadow row, before and after the row was read.
type Versions = [Option<u128>; 2];

pub async fn recheck(
    sides: &Sides,
    pair: &Pair,
    rows: BTreeSet<Candidate>,
) -> Result<Rechecked, Fault> {
    let (mut found, mut earlier) = (Rechecked::default(), HashMap::new());
    let mut rows = Vec::from_iter(rows);
    for round in 1..=ROUNDS {
        // A table that the log lacks will not settle while it is written.
        let is_hopeless = found.is_unsettled && !pair.is_logged();
        if rows.is_empty() || is_hopeless || pair.failure.get().is_some() {
            break;
        }
        let is_followed = sides.catch_up().await?;
        let mut unequal = look_up_with_versions(pair, &rows).await?;
        let held_still = |(now, [_, after]): &(Unequal, Versions)| {
            earlier.get(&now.row) == Some(&(now.digests, *after))
        };
        let is_due = is_followed && unequal.iter().any(held_still);
        found.is_unsettled = is_due && !sides.await_settled(pair).await?;
        // A delete may wait for a keyless table of children, which is copied again only after a rest.
        let began = Instant::now();
        while is_due
            && round == ROUNDS
            && sides.totals(pair).await?.retry > 0
            && !sides.unsettled().await?.is_empty()
            && pause(began).await
        {}
        // A change that waits for another is given the remaining rounds.
        let is_final = is_due
            && !found.is_unsettled
            && (round == ROUNDS || sides.totals(pair).await?.retry == 0);
        if is_final {
            // The job may have mended them while it was waited for.
            unequal = look_up_with_versions(pair, &rows).await?;
        }
        let (mut sure, mut unsure): (Vec<_>, Vec<_>) =
            unequal.into_iter().partition(|it| !is_followed || (is_final && held_still(it)));
        for _ in (0..GLANCES).filter(|_| is_followed && sides.writes_no_shadows()) {
            if sure.is_empty() {
                break;
            }
            tokio::time::sleep(LONGEST_BETWEEN_GLANCES.mul_f64(fastrand::f64())).await;
            let rows = Vec::from_iter(sure.iter().take(MOST_GLANCED).map(|(it, _)| it.row.clone()));
            let now = HashMap::<_, _>::from_iter(
                look_up(pair, &rows).await?.into_iter().map(|it| (it.row, it.digests)),
            );
            unsure.extend(
                sure.extract_if(..rows.len(), |(it, _)| now.get(&it.row) != Some(&it.digests)),
            );
        }
        sure.dedup_by(|(one, _), (other, _)| one.row.key.is_some() && one.row.key == other.row.key);
        for (unequal, _) in sure {
            match unequal.mismatch.kind {
                Kind::Extra if pair.is_keyed() => found.unmatched.push(unequal),
                _ => found.mismatches.push(unequal.mismatch),
            }
        }
        rows = unsure.iter().map(|(it, _)| it.row.clone()).collect();
        earlier =
            unsure.into_iter().map(|(it, [before, _])| (it.row, (it.digests, before))).collect();
    }
    found.is_unsettled &= !rows.is_empty();
    Ok(Rechecked { changing: rows, ..found })
}

impl Rechecked {
    /// Scans the source once for the unmatched rows. Those that it does not have are extra.
    pub async fn confirm_extra(&mut self, pair: &Pair) -> Result<(), Fault> {
        let unmatched = std::mem::take(&mut self.unmatched);
        let traced = trace(pair, keys_of(unmatched.iter().map(|it| &it.row))).await?;
        let is_traced =
            |it: &Unequal| it.row.key.as_ref().is_some_and(|it| traced.contains_key(it));
        let (met, extra): (Vec<_>, Vec<_>) = unmatched.into_iter().partition(is_traced);
        let met: Vec<_> = met.into_iter().map(|it| it.row).collect();
        // Either they were inserted meanwhile, or their keys in the target do not lead to them.
        if look_up(pair, &met).await?.iter().any(|it| it.mismatch.kind == Kind::Extra) {
            pair.require_scans();
        }
        self.changing.extend(met);
        self.mismatches.extend(extra.into_iter().map(|it| it.mismatch));
        Ok(())
    }
}

async fn look_up_with_versions(
    pair: &Pair,
    rows: &[Candidate],
) -> Result<Vec<(Unequal, Versions)>, Fault> {
    let before = pair.read_shadows(&keys_of(rows)).await?;
    let unequal = look_up(pair, rows).await?;
    let after = pair.read_shadows(&keys_of(unequal.iter().map(|it| &it.row))).await?;
    let with_versions = |it: Unequal| {
        let versions =
            [&before, &after].map(|all| Some(digest(all.get(it.row.key.as_ref()?)?.view())));
        (it, versions)
    };
    Ok(unequal.into_iter().map(with_versions).collect())
}
