//! Tables whose rows cannot be looked up on the other side, such as those without a key.
//!
//! Both sides are read whole. A row of the source counts +1 and a row of the target -1, so equal
//! rows cancel. To bound the memory, that is done once for each share of the rows, by their hash.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::ROWS_PER_PAGE;
use super::compare::Candidate;
use super::pair::{Expected, Pair};
use super::report::{Kind, Mismatch, shown};
use super::sides::{Sides, pause};
use crate::db::driver::{Aggregate, KeyRange};
use crate::mapping::canonical::{self, digest};
use crate::model::{Fault, Row, RowView, Value};
use crate::retry::patiently;

const ROWS_PER_SHARE: u64 = 200_000;
/// A table that has changed between rounds so many times is left to `cutover`.
const CHANGES: usize = 2;
/// However long they take, so many rounds are given to a table.
const ROUNDS: usize = 4;

pub enum Contents {
    Compared(Vec<Mismatch>),
    /// The table never held still.
    Changing,
    /// The job's copy of it did not end.
    Copying,
}

/// The rows whose hash leaves `number` when it is divided by `of`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub number: u64,
    pub of: u64,
}

/// A row, and a digest of its values.
type Entry = (Candidate, u128);
/// The entries that have not cancelled, with their counts.
type Counts = BTreeMap<Entry, i64>;

/// How many rows the source has, and into how many shares they are cut.
pub async fn measure(pair: &Pair) -> Result<(u64, u64), Fault> {
    let mut rows = 0;
    for member in &pair.members {
        let count = patiently(|| {
            member.driver.aggregate(&member.table, KeyRange::ALL, &[(Aggregate::Rows, 0)])
        });
        rows += count.await?.iter().flatten().filter_map(|it| it.parse::<u64>().ok()).sum::<u64>();
    }
    Ok((rows, rows.div_ceil(ROWS_PER_SHARE).max(1)))
}

impl Share {
    /// The rows that may differ, of a table that has a key in the target.
    pub async fn candidates(self, pair: &Pair) -> Result<Vec<Candidate>, Fault> {
        let (counts, _) = self.add_source(pair).await?;
        Ok(self.subtract_target(pair, counts).await?.into_keys().map(|(row, _)| row).collect())
    }

    /// Compares rows that are known only by their contents.
    ///
    /// No one row of such a table can be checked again, so under writes it never settles. It is
    /// waited for only as long as the source's rows stay the same.
    pub async fn compare_contents(self, sides: &Sides, pair: &Pair) -> Result<Contents, Fault> {
        let (started, mut rounds, mut changes) = (Instant::now(), 0, 0);
        let (mut earlier, mut is_copying, mut is_stuck) = (None, true, true);
        loop {
            let (counts, source) = self.add_source(pair).await?;
            let is_followed = sides.catch_up().await?;
            let is_settled = rounds > 0 && sides.is_settled(pair).await?;
            let left = self.subtract_target(pair, counts).await?;
            let now = (source, left, sides.totals(pair).await?.read);
            if now.1.is_empty() || !is_followed || (is_settled && earlier.as_ref() == Some(&now)) {
                return Ok(Contents::Compared(now.1.into_iter().flat_map(describe).collect()));
            }
            is_copying &= sides.is_copying(pair).await?;
            if let Some(earlier) = &earlier {
                changes += usize::from(earlier.0 != source);
                // A difference that nothing has moved is not one of timing.
                is_stuck &= *earlier == now;
            }
            (earlier, rounds) = (Some(now), rounds + 1);
            if changes == CHANGES {
                return Ok(Contents::Changing);
            } else if !pause(started).await && rounds >= ROUNDS {
                return Ok(if is_copying || is_stuck {
                    Contents::Copying
                } else {
                    Contents::Changing
                });
            }
        }
    }

    /// Also gives a checksum of the source's rows.
    async fn add_source(self, pair: &Pair) -> Result<(Counts, u128), Fault> {
        let mut counts = Counts::new();
        pair.scan_source(|row| self.count(&mut counts, source_entry(pair, row), 1)).await?;
        let terms = counts.iter().map(|((_, digest), &count)| digest.wrapping_mul(count as u128));
        let checksum = terms.fold(0, u128::wrapping_add);
        Ok((counts, checksum))
    }

    async fn subtract_target(self, pair: &Pair, mut counts: Counts) -> Result<Counts, Fault> {
        let (columns, mut after) = (pair.columns(), None);
        loop {
            let rows = pair.scan_target(&columns, after.as_ref(), ROWS_PER_PAGE / 4).await?;
            let Some(last) = rows.last() else { return Ok(counts) };
            after = Some(pair.key_of(last).to_row());
            for row in &rows {
                let row = canonical::row(row.view(), pair.schema.dialect);
                self.count(&mut counts, entry(pair, row.view()), -1);
            }
        }
    }

    fn count(self, counts: &mut Counts, entry: Entry, change: i64) {
        let hash = entry.0.key.as_ref().map_or(0, |key| digest(key.view()));
        if hash as u64 % self.of == self.number {
            let count = counts.remove(&entry).unwrap_or(0) + change;
            counts.extend((count != 0).then_some((entry, count)));
        }
    }
}

fn source_entry(pair: &Pair, expected: Expected) -> Entry {
    let (digest, Expected { origin, key, row }) = (expected.digest(), expected);
    match row {
        Ok(row) => entry(pair, row.view()),
        Err(cause) if pair.is_numbered() => {
            (named(&format!("a row that cannot be converted: {cause}")), digest)
        }
        Err(_) => (Candidate { origin: key.is_none().then_some(origin), key }, digest),
    }
}

fn entry(pair: &Pair, row: RowView<'_>) -> Entry {
    if !pair.is_numbered() {
        return (Candidate::in_target(row.split_at(pair.plan().key_len).0.to_row()), digest(row));
    }
    let (names, columns) = (&pair.plan().layout.columns, pair.data_columns());
    let names: Vec<_> = columns.iter().map(|&column| names[column].clone()).collect();
    let data = row.pick(&columns);
    (named(&shown(&names, data.view())), digest(data.view()))
}

/// Nothing is looked up by such a key, so it holds what a report calls the row.
fn named(name: &str) -> Candidate {
    Candidate::in_target(Row::of([Value::Text(name)]))
}

fn describe(((row, _), count): (Entry, i64)) -> impl Iterator<Item = Mismatch> {
    let key = match row.key.as_ref().map(|key| key.view().get(0)) {
        Some(Value::Text(name)) => name.to_owned(),
        _ => String::new(),
    };
    let kind = if count > 0 { Kind::Missing } else { Kind::Extra };
    let mismatch = Mismatch { kind, key, columns: Vec::new(), cause: None, rereads: Vec::new() };
    std::iter::repeat_n(mismatch, count.unsigned_abs() as usize)
}
